"""A job process: it carries out the server's orders one at a time. `processes.py` is the other end."""

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Generator, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from checker.errors import ApicheckError
from checker.judge.task import Task
from checker.records import Environment
from checker.workers.pool import WorkerPool

from .work import carry_out

_BATCH = 1024  # the most cases of one job that the server holds


class BorrowedPool(WorkerPool):
    """Has the server's workers do the work, and so starts none of its own."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def warm(self, framework: str, device: str = "auto") -> Environment:
        return self._ask("warm", framework, device)

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any] | None, None, None]:
        longest_first = sorted(range(len(tasks)), key=lambda index: -tasks[index].case.cost)
        for start in range(0, len(tasks), _BATCH):
            batch = longest_first[start : start + _BATCH]
            # Pickled one by one, so that the server can answer requests between them.
            self._connection.send(("run", [pickle.dumps(tasks[index]) for index in batch]))
            left = len(batch)
            while left:
                finished = self._ask("next")  # None while the server waits
                if finished is None:
                    yield None
                else:
                    left -= 1
                    yield batch[finished[0]], finished[1]

    def _ask(self, *request: str) -> Any:
        self._connection.send(request)
        answer = self._connection.recv()
        if isinstance(answer, ApicheckError):
            raise answer
        return answer


def _end_with_server() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)  # this process leads its group


def main() -> None:
    threading.Thread(target=_end_with_server, daemon=True).start()
    os.nice(5)  # requests come first
    with suppress(OSError):  # if a dump is too large for the host, the system should end this process, not the server
        Path("/proc/self/oom_score_adj").write_text("900")
    for module in ("checker.reports.files", "checker.reports.journal"):  # `check` would load them in the first job
        import_module(module)
    connection = Connection(int(sys.argv[1]))
    pool = BorrowedPool(connection)
    with suppress(EOFError, OSError):
        while True:
            order = connection.recv()
            connection.send(("began",))
            outcome: Any
            try:
                outcome = carry_out(order, pool, lambda done, total: connection.send(("progress", done, total)))
            except (ApicheckError, OSError) as error:
                outcome = error
            except Exception:
                outcome = RuntimeError(traceback.format_exc())
            connection.send(("ended", outcome))
