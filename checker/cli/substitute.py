"""`apicheck substitute`."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from checker.cli.launching import launch
from checker.frameworks import NAMES
from checker.training.launch import Note, Stage
from checker.training.substitution import load_user_references
from checker.training.substitution.choice import Tally, refuse_unknown


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "apicheck substitute GLOB... [options] -- COMMAND"
    add = parser.add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    add("globs", nargs="+", metavar="GLOB", help="the calls whose name or API matches run on the bench")
    add("--module", **repeatable, metavar="GLOB", help="only in modules whose path or class matches; repeatable")
    add("--exclude", **repeatable, metavar="GLOB", help="these calls stay on the device; repeatable")
    add("--reference", dest="references", **repeatable, metavar="FILE", help="Python file with your own operators")


def execute(args: argparse.Namespace) -> int:
    references = list(map(os.path.abspath, args.references))
    load_user_references(references)
    if args.command_line:
        refuse_unknown(args.globs, NAMES[:2])

    def added_up(notes: Sequence[Note]) -> list[Note]:
        """A glob may be meant for one stage of a pipeline, so it is enough that one rank has used it."""
        tally = Tally(args.globs)
        for note in notes:
            tally.add_text(note.text)
        lines = [Note(Stage.FINISHED, line) for line in tally.lines()]
        return lines + [Note(Stage.FINISHED, line, 2) for line in tally.idle().splitlines()]

    options = {"globs": args.globs, "modules": args.module, "exclude": args.exclude, "references": references}
    return launch("substitute", options, args, "nothing was substituted", added_up)
