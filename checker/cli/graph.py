"""`apicheck graph`."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dump", type=Path, metavar="DUMP", help="dump.json(.gz), a rank, step or dump folder, or a zip or tar of one")
    add("-o", "--out", type=Path, metavar="DIR", help="results folder (default: apicheck-results)")
    add("--results", type=Path, metavar="DIR", help="colour the nodes by the verdicts of this `apicheck run`")
    add("--expand", action="append", default=[], metavar="GLOB", help="never fold these modules or calls; '*' for all")


def execute(args: argparse.Namespace) -> int:
    from checker.analysis.graph import draw_graph

    conclusion = draw_graph(args.dump, args.out, results=args.results, expand=args.expand)
    print(conclusion.text())
    return int(conclusion.found)
