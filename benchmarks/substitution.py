"""What `checker.substitute` adds to a PyTorch training step, and how long `checker.impact` takes."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO

import torch
from torch import nn

import checker
from benchmarks.corpus import print_table
from benchmarks.recording import SIZES, build

REPEATS = 5


def seconds(work: Callable[[], object], repeats: int = REPEATS) -> str:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times):.2f} s"


def measure(model: nn.Module, step: Callable[[], torch.Tensor]) -> list[str]:
    row = [seconds(step)]
    for glob in ("gelu", "*"):
        with checker.substitute(glob):
            row.append(seconds(step))
    with tempfile.TemporaryDirectory() as folder:
        for suspects in (["gelu", "softmax"], None):
            row.append(seconds(partial(checker.impact, step, model, suspects, out=folder), repeats=1))
    return row


def main() -> None:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        rows = [[name, *measure(*build(*size))] for name, size in SIZES.items()]
    print_table(["Model", "Step", "One API substituted", "All", "impact, two suspects", "impact, none"], rows)


if __name__ == "__main__":
    main()
