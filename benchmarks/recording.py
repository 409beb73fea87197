"""What recording adds to a PyTorch training step, beside msprobe's dumper. PEER_PYTHON is a Python that has msprobe."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.corpus import print_table

# Layers, width and tokens. In the first the cost is per call, in the second per element.
SIZES = {"12 layers of width 64": (12, 64, 64), "2 layers of width 768": (2, 768, 256)}
SETTINGS = (("statistics", "L1"), ("statistics", "mix"), ("tensor", "L1"))
REPEATS = 15  # the cost is a small difference between two noisy times


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            part.unflatten(-1, (-1, 32)).transpose(1, 2) for part in self.project(self.norm(x)).chunk(3, -1)
        )
        weights = torch.softmax(query @ key.transpose(2, 3) / 32**0.5, -1)
        x = x + self.mix((weights @ value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def build(layers: int, width: int, tokens: int) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(512, width), *(Block(width) for _ in range(layers)), nn.Linear(width, 512))
    text = torch.randint(512, (2, tokens // 2))

    def step() -> torch.Tensor:
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(text).flatten(0, 1), text.flatten())
        loss.backward()
        return loss

    return model, step


def peer_recorder(folder: str, model: nn.Module, task: str, level: str) -> Callable[[], AbstractContextManager]:
    from msprobe.pytorch import PrecisionDebugger  # type: ignore[import-not-found]

    debugger = PrecisionDebugger(dump_path=folder, task=task, level=level)

    @contextmanager
    def recording() -> Iterator[None]:
        debugger.start(model=model)
        yield
        debugger.stop()
        debugger.step()

    return recording


def measure(tool: str, size: str, task: str, level: str) -> tuple[float, int]:
    """The seconds that the tool adds to the fastest step, and the records that it writes."""
    model, step = build(*SIZES[size])

    def fastest(around: Callable[[], AbstractContextManager]) -> float:
        times = []
        for _ in range(REPEATS):
            start = time.process_time()
            with around():
                step()
            times.append(time.process_time() - start)
        return min(times)

    plain = fastest(nullcontext)
    with tempfile.TemporaryDirectory() as folder:
        if tool == "msprobe":
            seconds = fastest(peer_recorder(folder, model, task, level))
        else:
            from checker import record

            seconds = fastest(partial(record, folder, model, task=task, level=level))
        return seconds - plain, len(json.loads(next(Path(folder).rglob("dump.json")).read_text())["data"])


def in_own_process(python: str, *arguments: str) -> tuple[float, int]:
    """msprobe never takes its hooks off again."""
    command = [python, "-m", "benchmarks.recording", *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, check=True)
    return json.loads(next(line for line in output.stdout.splitlines() if line.startswith(b"=")).removeprefix(b"="))


def main() -> None:
    rows = []
    for size in SIZES:
        for setting in SETTINGS:
            ours, records = in_own_process(sys.executable, "apicheck", size, *setting)
            cells = [f"{ours * 1000:.0f} ms, {records} records", "", ""]
            if peer := os.environ.get("PEER_PYTHON"):
                theirs, records = in_own_process(peer, "msprobe", size, *setting)
                cells[1:] = f"{theirs * 1000:.0f} ms, {records} records", f"{ours / theirs:.2f}"
            rows.append([size, ", ".join(setting), *cells])
    print_table(["Transformer", "Task and level", "CPU time that `record` adds", "That msprobe adds", "Ratio"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        print("=" + json.dumps(measure(*sys.argv[1:])))
    else:
        main()
