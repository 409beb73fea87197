"""`apicheck compare`."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", type=Path, metavar="TARGET", help="the dump under suspicion: a file, folder or archive")
    add("golden", type=Path, metavar="GOLDEN", help="the dump of the same step that is trusted")
    add("-o", "--out", type=Path, metavar="DIR", help="results folder (default: apicheck-results)")
    add("--tolerance", type=float, metavar="F", help="the relative error that counts as agreement (default: by dtype)")


def execute(args: argparse.Namespace) -> int:
    from checker.analysis.compare import compare

    conclusion = compare(args.target, args.golden, args.out, tolerance=args.tolerance)
    print(conclusion.text())
    return int(conclusion.found)
