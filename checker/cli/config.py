"""`apicheck config`."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", type=Path, metavar="A", help="a file that checker.snapshot wrote")
    add("second", type=Path, metavar="B", help="the snapshot of the other run")
    add("-o", "--out", type=Path, metavar="DIR", help="where the results go (default: apicheck-results)")
    add("--strict", action="store_true", help="output paths, addresses and run names count too")


def execute(args: argparse.Namespace) -> int:
    from checker.analysis.config import compare_snapshots

    conclusion = compare_snapshots(args.first, args.second, args.out, strict=args.strict)
    print(conclusion.text())
    return int(conclusion.found)
