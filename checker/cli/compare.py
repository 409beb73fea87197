"""`apicheck compare`."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", type=Path, metavar="TARGET", help="the dump under suspicion: a file, folder or archive")
    add("golden", type=Path, metavar="GOLDEN", help="the dump of the same step that is trusted")
    add("-o", "--out", type=Path, metavar="DIR", help="results folder (default: apicheck-results)")
    add("--tolerance", type=float, metavar="F", help="the relative error that counts as agreement (default: by dtype)")
    add("--exclude", action="append", metavar="GLOB", help="pass over these calls, modules or parameters; repeatable")
    add(
        "--level",
        choices=("mix", "L0", "L1"),
        default="mix",
        help="L0: modules only; L1: API calls only (default: mix)",
    )
    add("--map", action="append", metavar="A=B", help="the target's module or API A is the golden dump's B; repeatable")
    add("--mapping", type=Path, metavar="FILE", help="a YAML or JSON file of such names, `A: B`")


def execute(args: argparse.Namespace) -> int:
    from checker.analysis.compare import compare
    from checker.analysis.compare.selection import parse_mapping, read_mapping

    mapping = (read_mapping(args.mapping) if args.mapping else {}) | parse_mapping(args.map or ())
    options = {"tolerance": args.tolerance, "exclude": args.exclude or (), "level": args.level, "mapping": mapping}
    conclusion = compare(args.target, args.golden, args.out, **options)
    print(conclusion.text())
    return int(conclusion.found)
