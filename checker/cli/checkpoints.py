"""`apicheck checkpoints`."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", type=Path, metavar="A", help="a .pt, .safetensors or .ckpt file, or a sharded checkpoint's folder")
    add("second", type=Path, metavar="B", help="the checkpoint to compare it with")
    add("-o", "--out", type=Path, metavar="DIR", help="where the results go (default: apicheck-results)")
    add("--tolerance", type=float, default=0.0, metavar="F", help="the relative L2 distance to accept (default: 0)")


def execute(args: argparse.Namespace) -> int:
    from checker.analysis.checkpoints.compare import compare_checkpoints

    conclusion = compare_checkpoints(args.first, args.second, args.out, tolerance=args.tolerance)
    print(conclusion.text())
    return int(conclusion.found)
