"""A job process: it carries out the server's orders one at a time. `processes.py` is the other end."""

import os
import pickle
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
from checker.plan.case import Task
from checker.records import Environment

from .work import carry_out

_BATCH = 1024  # the most cases of one job that the server holds


class BorrowedPool:
    """What `check` uses of a WorkerPool, forwarded to the server's."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def warm(self, framework: str, device: str = "auto") -> Environment:
        return self._ask("warm", framework, device)

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any] | None, None, None]:
        longest_first = sorted(range(len(tasks)), key=lambda index: -tasks[index].case.cost)
        for start in range(0, len(tasks), _BATCH):
            batch = longest_first[start : start + _BATCH]
            # Pickled one by one, so that the server can answer requests between them.
            self._connection.send(("run", [pickle.dumps(tasks[index]) for index in batch]))
            while (item := self._ask("next")) is not StopIteration:
                yield item and (batch[item[0]], item[1])

    def _ask(self, *request: str) -> Any:
        self._connection.send(request)
        answer = self._connection.recv()
        if isinstance(answer, ApicheckError):
            raise answer
        return answer


def _end_with_server() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_server, daemon=True).start()
    os.nice(5)  # requests come first
    with suppress(OSError):  # if a dump is too large for the host, the system should end this process, not the server
        Path("/proc/self/oom_score_adj").write_text("900")
    for module in ("checker.reports.files", "checker.reports.journal"):  # `check` would load them in the first job
        import_module(module)
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, OSError):
        while True:
            order = connection.recv()
            connection.send(("began",))
            outcome: Any
            try:
                outcome = carry_out(
                    order, BorrowedPool(connection), lambda *calls: connection.send(("progress", *calls))
                )
            except (ApicheckError, OSError) as error:
                outcome = error
            except Exception:
                outcome = RuntimeError(traceback.format_exc())
            connection.send(("ended", outcome))
