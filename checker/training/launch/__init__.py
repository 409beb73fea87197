"""Starts our tools inside a command that the user has not edited. Imports no framework.

The launcher puts `startup/` on the command's PYTHONPATH. Each Python that the command starts then runs the
`sitecustomize` there, which calls `attach` whenever a framework has been imported.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from enum import IntEnum
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from checker.errors import ApicheckError
from checker.frameworks import imported

VARIABLE = "APICHECK_LAUNCH"  # a JSON list of `Launch`, since one launcher's command may be another launcher
_STARTUP = Path(__file__).absolute().with_name("startup")

_attached: set[str] = set()  # the frameworks


class Stage(IntEnum):
    """How far a process has come. The notes of the furthest stage are what the launcher says in the end."""

    PYTHON = 1  # `sitecustomize` writes this one and the last by their numbers
    IMPORTED = 2
    STARTED = 3
    ENDED_IDLE = 4
    WORKED = 5
    FINISHED = 6
    FAILED = 7


class Note(NamedTuple):
    stage: int
    text: str  # before WORKED: why nothing was done, should no process come further
    status: int = 0  # the launcher's exit status, if the command succeeds


@dataclass
class Launch:
    tool: str  # a module of this package, which has `attach(launch, framework)`
    options: dict[str, Any]
    notes: str  # the file in which the command's processes tell the launcher what they did

    def environment(self, users: Mapping[str, str]) -> dict[str, str]:
        launches = [*json.loads(users.get(VARIABLE) or "[]"), asdict(self)]
        folders = [folder for folder in [users.get("PYTHONPATH")] if folder]
        return {**users, VARIABLE: json.dumps(launches), "PYTHONPATH": os.pathsep.join([str(_STARTUP), *folders])}

    def tell(self, stage: Stage, text: str, status: int = 0) -> None:
        # The launcher is gone if the command has left this process running in the background.
        with suppress(OSError), open(os.open(self.notes, os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(json.dumps(Note(stage, text, status)) + "\n")

    def read_notes(self) -> list[Note]:
        return [Note(*json.loads(line)) for line in Path(self.notes).read_text().split("\n")[:-1]]

    @contextmanager
    def telling_errors(self) -> Iterator[None]:
        """The error still ends the job, which would otherwise run for hours without the tool."""
        try:
            yield
        except ApicheckError as error:
            self.tell(Stage.FAILED, str(error), 2)
            raise


def attach() -> None:
    if os.environ.get("MS_ROLE") == "MS_SCHED":  # msrun's scheduler runs the script too, and trains nothing
        return
    for framework in imported():
        if framework.name not in _attached:
            _attached.add(framework.name)
            for fields in json.loads(os.environ.get(VARIABLE) or "[]"):
                launch = Launch(**fields)
                import_module(f"{__name__}.{launch.tool}").attach(launch, framework)


def at_exit(finish: Callable[[], None]) -> None:
    """Unlike `atexit`, this also runs in multiprocessing's children, and while threads can still be started."""
    process, waiting = os.getpid(), [finish]

    def run() -> None:
        if os.getpid() == process:
            waiting.pop()()  # lets the model go: MindSpore's cells complain if they outlive their module

    threading._register_atexit(run)  # type: ignore[attr-defined]


def is_raising() -> bool:
    """At exit: whether an exception is what ends the process."""
    return hasattr(sys, "last_value")
