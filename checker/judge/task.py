"""What a worker is sent, and what comes back if it dies. Imports no framework."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from checker.options import Options
from checker.plan.case import Case


class Step(NamedTuple):
    """A device call that a worker has begun."""

    about: Any  # for the task's own use
    limit: float  # in seconds
    began: float


@dataclass
class Lost:
    """A worker ended before it answered, or none could take the task."""

    message: str
    step: Step | None = None  # the device call that it was in
    signal: str = ""  # or the exit status, if it crashed
    resources: bool = False  # the machine's doing, not the kernel's
    killed: bool = False  # from outside, so another try may well succeed
    kept: list[Any] = field(default_factory=list)  # what the task had given to `Session.keep`


class Worker(Protocol):
    """The coordinator's hold on a worker process."""

    def attempt(self, task: "Task") -> Any:
        """What `task.run` returns there, or Lost."""

    def restart(self) -> None:
        """The next attempt gets a fresh process."""

    @property
    def history(self) -> Sequence["Task"]:
        """The last tasks that the process has run."""


@dataclass
class Task(ABC):
    """A subclass imports frameworks only inside `run`, since the coordinator holds it too."""

    case: Case
    options: Options
    framework: str | None  # what the device runs; None: no device is needed

    @abstractmethod
    def run(self, session: Any) -> Any:
        """Inside a worker, with its `Session`."""

    def see_through(self, worker: Worker) -> Any:
        """In the coordinator: gets the task's result, in as many attempts as that takes."""
        return worker.attempt(self)

    @property
    def chain(self) -> Hashable:
        """Small tasks of one chain run in their order in one process. None: any order will do."""
        return None
