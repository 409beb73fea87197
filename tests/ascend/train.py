"""Trains the small Llama on the NPU under each of apicheck's tools: python -m tests.ascend.train FRAMEWORK FOLDER"""

import os
import sys
from importlib import import_module
from pathlib import Path

import checker

framework, folder = sys.argv[1], Path(sys.argv[2])
model, optimizer, step = import_module(f"tests.ascend.llama_{framework}").prepare()
checker.seed_all(0, deterministic=True)
for task in ("statistics", "tensor"):
    with checker.record(folder / task, model, task=task):
        print(step())
with checker.snapshot(folder / "snapshot.json", model, optimizer):
    print(step())

monitor = checker.Monitor(model, optimizer, out=folder / "monitor")
print(step())
Path(os.environ["RIG_FAULTS"]).write_text("Silu:infinite")
with checker.record(folder / "overflowing", model):
    step()
monitor.close()
