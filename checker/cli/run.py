"""`apicheck run`."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from checker.options import STANDARDS, TARGETS, Options
from checker.records import Run
from checker.reports.folder import DEFAULT_FOLDER
from checker.reports.summary import summarise
from checker.reports.terminal import format_summary


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "apicheck run DUMP [-o DIR] [options]"
    add = parser.add_argument
    add("dump", type=Path, metavar="DUMP", help="dump.json(.gz), a rank, step or dump folder, or a zip or tar of one")
    add("-o", "--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="results folder (default: %(default)s)")
    add("--resume", action="store_true", help="finish the interrupted run in the results folder")
    add("--device", help="auto (default: the accelerator if there is one), cpu, npu, npu:0,1, cuda or cuda:0")
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    """The options that msprobe's command lines take as well."""
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress bar")

    add = parser.add_argument_group("what to check").add_argument
    add("--target", choices=TARGETS, help="replay with this framework (default: the dump's own)")
    add("--replay", action="store_true", help="run the device even where the dump holds its outputs")
    add("--include", action="append", metavar="GLOB", help="only calls whose name or API matches; repeatable")
    add("--exclude", action="append", metavar="GLOB", help="no calls whose name or API matches; repeatable")
    add("--no-merge", dest="merge", action="store_false", help="replay every call, even those that are alike")
    add("--seed", type=int, metavar="N", help="of the synthesised inputs (default: 0)")
    add("--probe", metavar="LIST", help="values,shapes to add to the layout probe; or all, or none")
    add("--reference", dest="references", action="append", metavar="FILE", help="Python file with your own operators")

    add = parser.add_argument_group("the verdict").add_argument
    add("--standard", choices=STANDARDS, help="the pass rule (default: budget)")
    add("--strict", action="store_true", help="warnings fail too")
    add("--min-coverage", type=float, metavar="F", help="exit 2 if a smaller share of calls is judged (default: 0.9)")
    add("--baseline", metavar="FILE", help="an earlier summary.json: only new findings fail")
    add("--save-error-data", action="store_true", help="save the tensors of failing calls in error_data/")

    add = parser.add_argument_group("resources").add_argument
    add("--workers", type=int, metavar="N", help="worker processes (default: one per core or device)")
    add("--timeout", type=float, metavar="S", help="seconds for one device call (default: 20, more if it is large)")
    add("--max-memory", type=float, metavar="GIB", help="for all workers together (default: by what is free)")
    add("--ray", metavar="ADDRESS", help="replay on this Ray cluster")


def execute(args: argparse.Namespace) -> int:
    return print_summary(run_check(args, "Add --resume to the same command to finish the run."))


def print_summary(run: Run) -> int:
    summary = summarise(run)
    print(format_summary(summary, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
    return summary.exit_status


def run_check(args: argparse.Namespace, how_to_resume: str, on_start: Callable[[], None] = lambda: None) -> Run:
    from tqdm import tqdm

    from checker.pipeline import check

    given = {field.name: getattr(args, field.name) for field in fields(Options)}
    options = {name: value for name, value in given.items() if value is not None}
    bar: tqdm | None = None

    def show_progress(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            on_start()
            live = sys.stderr.isatty()  # a log gets a line now and then
            bar = tqdm(total=total, initial=done, unit="call", disable=args.quiet, mininterval=0.1 if live else 10)
        bar.total = total
        bar.update(done - bar.n)

    try:
        return check(args.dump, args.out, resume=args.resume, on_progress=show_progress, **options)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(how_to_resume) from None
    finally:
        if bar is not None:
            bar.close()
