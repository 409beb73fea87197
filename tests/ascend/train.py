"""Trains the small Llama on the NPU under each of apicheck's tools: python -m tests.ascend.train FRAMEWORK FOLDER"""

import sys
from importlib import import_module
from pathlib import Path

import checker

framework, folder = sys.argv[1], Path(sys.argv[2])
model, optimizer, step = import_module(f"tests.ascend.llama_{framework}").prepare()
for task in ("statistics", "tensor"):
    with checker.record(folder / task, model, task=task):
        print(step())
