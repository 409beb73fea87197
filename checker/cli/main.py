"""The `apicheck` command. A command's module is imported only when it is chosen."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from checker import __version__
from checker.cli.process import forgiving_streams, orderly_stops
from checker.errors import ApicheckError
from checker.reports.text import one_line
from checker.versions import require_supported_torch

COMMANDS = {
    "run": "check every API call of a dump",
    "record": "dump the steps of a training command, with no edit of its script",
    "monitor": "write statistics of each step of a training command, and alert on NaN and spikes",
    "substitute": "run chosen APIs of a training command on the bench, to train past a wrong kernel",
    "serve": "serve the checks over HTTP",
    "apis": "list the APIs that can be checked",
    "diff": "show what was fixed and what broke between two runs",
    "overflow": "find where NaN or infinity first appears in a dump",
    "compare": "find where two dumps begin to differ",
    "graph": "draw the backward graph of a dump",
    "config": "compare the settings of two training jobs",
    "checkpoints": "compare two checkpoints",
}
MSPROBE_COMMANDS = ("acc_check", "multi_acc_check", "run_ut", "multi_run_ut")
LAUNCHERS = ("record", "monitor", "substitute")  # they run the user's own command, which follows `--`


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="apicheck",
        description="Find the operator at fault in a MindSpore or PyTorch training step.",
        epilog=f"msprobe's command lines work too: {', '.join(MSPROBE_COMMANDS)}. "
        "Exit status: 0 nothing found, 1 something found, 2 could not do the job.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"apicheck {__version__}")
    # Older msprobe needs the framework before the command; the dump itself says which it is.
    parser.add_argument("-f", "--framework", dest="msprobe_framework", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    chosen = next((word for word in argv if word in COMMANDS or word in MSPROBE_COMMANDS), None)
    for name in (*COMMANDS, *MSPROBE_COMMANDS):
        if name in COMMANDS:
            command = commands.add_parser(name, help=COMMANDS[name], description=COMMANDS[name], allow_abbrev=False)
        else:
            command = commands.add_parser(name, description="`apicheck run` with msprobe's options")
        if name == chosen:
            require_supported_torch()
            module = import_module(f"checker.cli.{name if name in COMMANDS else 'legacy'}")
            module.configure(command)
            command.set_defaults(execute=module.execute)
    if not argv:
        parser.print_help(sys.stderr)
        parser.exit(2)
    if chosen in LAUNCHERS:
        end = argv.index("--") if "--" in argv else len(argv)
        return parser.parse_args(argv[:end], argparse.Namespace(command_line=argv[end + 1 :]))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    users_environment = dict(os.environ)
    # Or `import torch` loads an installed torch_npu, which fails unless CANN's set_env.sh has been sourced.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    words = list(sys.argv[1:] if argv is None else argv)
    with forgiving_streams() as out, orderly_stops():
        status = _execute(words, users_environment)
        out.flush()
        if out.error and not isinstance(out.error, BrokenPipeError):  # a reader such as `head` may leave early
            print(f"apicheck: cannot write to standard output: {out.error.strerror}", file=sys.stderr)
            if words[0] == "apis":  # the others have an exit status that is their verdict
                return 2
        return status


def _execute(words: list[str], users_environment: dict[str, str]) -> int:
    try:
        args = _parse(words)
        args.environment = users_environment
        return args.execute(args)
    except ApicheckError as error:
        print("apicheck: " + "\n".join(map(one_line, str(error).split("\n"))), file=sys.stderr)
    except KeyboardInterrupt as interrupt:
        print(f"\napicheck: interrupted. {interrupt}".rstrip(), file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception:  # Python's own exit status, 1, would read as a finding
        print(*map(one_line, traceback.format_exc().splitlines()), sep="\n", file=sys.stderr)
        print("apicheck: internal error; please report it with the lines above.", file=sys.stderr)
    return 2
