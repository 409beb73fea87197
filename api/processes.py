"""Job processes, as the server sees them.

Reading a large dump takes gigabytes and holds the GIL for seconds, so each job is coordinated by a process of its own
that borrows the server's workers. Stopping a job is killing that process.
"""

import asyncio
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from checker.errors import ApicheckError
from checker.workers.pool import WorkerPool

from .work import Order

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.job_process import main; main()"
_MOST_IDLE = 8
_MOST_IDLE_MEMORY = 200 * 2**20  # Python seldom gives memory back, so a process that grew is not used again


class ProcessDied(Exception):
    def __str__(self) -> str:
        return "the job's process was killed"


class _JobProcess:
    def __init__(self, store_lock: int) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno(), store_lock],
                stdin=subprocess.PIPE,  # it ends when this closes, however the server goes
                start_new_session=True,  # Ctrl-C is the server's to handle
            )
            self.connection = Connection(ours.detach())

    def converse(self, order: Order, pool: WorkerPool, on_progress: Callable[..., Any], limit: float | None) -> Any:
        """Sends the order, and answers the process's calls until it has the outcome."""
        running: Generator[Any, None, None] = pool.run([])
        deadline = None
        try:
            self.connection.send(order)
            while deadline is None or self.connection.poll(max(deadline - time.monotonic(), 0)):
                match self.connection.recv():
                    case ("began",) if limit:
                        deadline = time.monotonic() + limit
                    case "progress", done, total:
                        on_progress(done, total)
                    case "warm", framework, device:
                        self._answer(pool.warm, framework, device)
                    case "run", tasks:
                        running.close()
                        running = pool.run([pickle.loads(task) for task in tasks])
                    case ("next",):
                        self._answer(next, running)
                    case "ended", outcome:
                        return outcome
        except (EOFError, OSError):
            pass
        finally:
            running.close()
        return ProcessDied()

    def _answer(self, function: Callable[..., Any], *arguments: Any) -> None:
        try:
            answer = function(*arguments)
        except ApicheckError as error:
            answer = error
        self.connection.send(answer)

    @property
    def reusable(self) -> bool:
        return self.child.poll() is None and psutil.Process(self.child.pid).memory_info().rss < _MOST_IDLE_MEMORY

    def stop(self) -> None:
        """With its process group, which may hold a graph's layout program."""
        if self.child.returncode is None:  # after that its number may be another's
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)

    def kill(self) -> None:
        with self.child:  # closes the pipe and waits
            self.stop()


class JobProcesses:
    """Keeps processes that have done their imports, so that a job starts at once."""

    def __init__(self, pool: WorkerPool, store_lock: int) -> None:
        self._pool, self._store_lock = pool, store_lock
        self._idle = [_JobProcess(store_lock)]

    async def run(
        self, order: Order, on_progress: Callable[[int, int], Any] = lambda *_: None, limit: float | None = None
    ) -> dict[str, Any]:
        """Raises what the order raised, or ProcessDied, as it also does after `limit` seconds of work."""
        self._idle = [process for process in self._idle if process.child.poll() is None]
        process = self._idle.pop() if self._idle else _JobProcess(self._store_lock)
        outcome: dict[str, Any] | Exception = ProcessDied()
        try:
            outcome = await asyncio.to_thread(process.converse, order, self._pool, on_progress, limit)
        finally:
            if not isinstance(outcome, ProcessDied) and process.reusable and len(self._idle) < _MOST_IDLE:
                self._idle.append(process)
            else:
                process.stop()  # its thread then sees the end of the connection, and withdraws its cases
                self._idle = self._idle or [_JobProcess(self._store_lock)]
                await asyncio.to_thread(_clear_away, process, order)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        for process in self._idle:
            process.kill()


def _clear_away(process: _JobProcess, order: Order) -> None:
    process.kill()
    shutil.rmtree(order.scratch, ignore_errors=True)
