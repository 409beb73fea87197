"""`apicheck record`."""

import argparse
import os
import re
from pathlib import Path

from checker.cli.launching import launch
from checker.errors import OptionError, OutputError
from checker.reports.folder import output_errors
from checker.training.record import LEVELS, TASKS

_AS_GIVEN = ("steps", "task", "level", "check", "ranks", "include", "exclude", "keep_compiled", "functions")
_MOST_NUMBERS = 10_000  # they travel in the environment, where a variable has at most 128 KiB


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "apicheck record [-o DIR] [--steps 0,100] [--task T] [--check] -- COMMAND"
    add = parser.add_argument
    add("-o", "--out", type=Path, default="dump", metavar="DIR", help="the dump's folder (default: %(default)s)")
    add("--steps", type=_numbers, metavar="LIST", help="such as 0,100 or 5-7 (default: all); each ends with an update")
    add("--task", choices=TASKS, help="what to keep of each call (default: statistics)")
    add("--level", choices=LEVELS, help="L0: modules; L1: APIs; mix: both (default: mix, or L1 with --check)")
    add("--check", action="store_true", help="judge the calls while they run, and keep only those that fail")
    add("--ranks", type=_numbers, metavar="LIST", help="such as 0,7 (default: all)")
    add("--include", action="append", metavar="GLOB", help="only calls whose name or API matches; repeatable")
    add("--exclude", action="append", metavar="GLOB", help="no calls whose name or API matches; repeatable")
    add("--keep-compiled", action="store_true", help="leave MindSpore's jit and GRAPH_MODE compiled, and unjudged")
    add("--function", action="append", dest="functions", metavar="PATH", help="also record this function; repeatable")
    add("--reference", action="append", metavar="FILE", help="with --check: Python file with your own operators")


def execute(args: argparse.Namespace) -> int:
    if args.check and args.task not in (None, "tensor"):
        raise OptionError(f"--check judges real tensors, so it cannot go with --task {args.task}")
    if args.reference and not args.check:
        raise OptionError("--reference needs --check; without it, give the file to `apicheck run`")
    if args.command_line:
        with output_errors(args.out):
            args.out.mkdir(parents=True, exist_ok=True)
    _refuse_taken_steps(args)
    options = {name: getattr(args, name) for name in _AS_GIVEN}
    options |= {"path": str(args.out.absolute()), "references": list(map(os.path.abspath, args.reference or ()))}
    return launch("record", {name: value for name, value in options.items() if value}, args, "nothing was recorded")


def _refuse_taken_steps(args: argparse.Namespace) -> None:
    """The command would find this out too, but only once it has loaded its model."""
    for step in args.steps or ():
        for rank in args.ranks or ("*",):
            if taken := next(args.out.glob(f"step{step}/rank{rank}"), None):
                raise OutputError(f"{taken} holds an earlier dump; record into another folder")


def _numbers(text: str) -> list[int]:
    spans = [re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
    if len(ranges) < len(spans) or not all(ranges):
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 0,100 or 5-7, not {text!r}")
    if sum(map(len, ranges)) > _MOST_NUMBERS:
        raise argparse.ArgumentTypeError(f"at most {_MOST_NUMBERS:,} can be named; leave the option out for all")
    return [number for span in ranges for number in span]
