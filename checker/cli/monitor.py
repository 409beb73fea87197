"""`apicheck monitor`."""

import argparse
import os
from pathlib import Path
from typing import Any

from checker.cli.launching import launch
from checker.reports.folder import output_errors
from checker.training.monitor.config import parse, read_keys
from checker.training.monitor.output import default_folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "apicheck monitor [-o DIR] [--config FILE] -- COMMAND"
    add = parser.add_argument
    add("-o", "--out", type=Path, default=default_folder(), metavar="DIR", help="output folder (default: %(default)s)")
    add("--config", type=Path, metavar="FILE", help="JSON with what to record; it is read again when it changes")
    add("--keep-compiled", action="store_true", help="leave a MindSpore step under jit or in GRAPH_MODE compiled")


def execute(args: argparse.Namespace) -> int:
    if args.config:
        parse(read_keys(args.config))
    if args.command_line:
        with output_errors(args.out):
            args.out.mkdir(parents=True, exist_ok=True)
    options: dict[str, Any] = {"out": os.path.abspath(args.out), "config": args.config and os.path.abspath(args.config)}
    if args.keep_compiled:
        options["keep_compiled"] = True
    return launch("monitor", options, args, "nothing was monitored")
