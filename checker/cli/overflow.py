"""`apicheck overflow`."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dump", type=Path, metavar="DUMP", help="dump.json(.gz), a rank, step or dump folder, or a zip or tar of one")
    add("-o", "--out", type=Path, metavar="DIR", help="results folder (default: apicheck-results)")
    add("--replay", action="store_true", help="run the call again, to tell the model's fault from the kernel's")
    add("--device", default="auto", help="for the replay: auto (default), cpu, npu, npu:0, cuda or cuda:0")


def execute(args: argparse.Namespace) -> int:
    from checker.analysis.overflow import find_overflow

    conclusion = find_overflow(args.dump, args.out, replay=args.replay, device=args.device)
    print(conclusion.text())
    return int(conclusion.found)
