"""A slot is one place where a task can run: a core or a device, with the worker process that holds it."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from checker.errors import Cancelled, DeviceError
from checker.judge.task import Lost, Task
from checker.records import Environment
from checker.workers.forkserver import ForkServer, Imports
from checker.workers.log import WorkerLog

BENCH_TIMEOUT = 3600.0
_START_TIMEOUT = 600.0
_POLL = 0.2
GIB = 2**30


Stop = Callable[[], bool]  # whether the work has been cancelled
_MOST_REMEMBERED = 64  # tasks of a worker's history


class ForkServers:
    """One for each set of imports, started on first use and again if it dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._servers: dict[Imports, ForkServer] | None = {}

    def get(self, framework: str | None, kind: str) -> ForkServer:
        with self._lock:
            if self._servers is None:
                raise Cancelled("the workers were shut down")
            # Work that needs no device can use whichever is already running.
            key = Imports.needed(framework, kind) if framework else next(iter(self._servers), Imports.TORCH)
            if key not in self._servers or not self._servers[key].alive:
                if key in self._servers:
                    self._servers[key].close()
                self._servers[key] = ForkServer(key)
            return self._servers[key]

    def close(self) -> None:
        with self._lock:
            servers, self._servers = self._servers or {}, None
        for server in servers.values():
            server.close()


class _Process:
    def __init__(self, server: ForkServer) -> None:
        self.server, self.log = server, WorkerLog()
        self.pid, self.connection = server.fork(self.log.file.fileno())
        self.environment: Environment | None = None

    def end(self) -> int:
        self.connection.close()
        code = self.server.end(self.pid)
        self.log.catch_up()
        self.log.file.close()
        return code

    def private_memory(self) -> int:
        with suppress(psutil.Error):
            memory = psutil.Process(self.pid).memory_info()
            return memory.rss - getattr(memory, "shared", 0)
        return 0


class Slot:
    def __init__(self, servers: ForkServers, kind: str, index: int) -> None:
        self._servers, self.kind, self.index = servers, kind, index
        self._workers: dict[str | None, _Process] = {}
        self._idle_memory = 0
        self.histories: dict[str | None, deque[Task]] = {}  # kept by `HeldSlot`

    def describe(self, framework: str, cancelled: Stop) -> Environment:
        environment = self._worker(framework, cancelled).environment
        assert environment is not None
        return environment

    def attempt(self, task: Task, threads: int, memory: int, cancelled: Stop) -> Any:
        """What the task returns, or Lost. The worker may grow by `memory` bytes."""
        self._worker(task.framework, cancelled)
        return self._exchange(task.framework, (task, threads), BENCH_TIMEOUT, memory, cancelled)

    def restart(self, framework: str | None) -> int:
        """Ends the worker, so that the next task gets a new one."""
        return self._workers.pop(framework).end() if framework in self._workers else 0

    def close(self) -> None:
        for framework in list(self._workers):
            self.restart(framework)

    def _worker(self, framework: str | None, cancelled: Stop) -> _Process:
        for last_try in (False, True):
            if framework in self._workers:
                break
            if self.kind != "cpu":  # one process to a device
                self.close()
            try:
                worker = self._workers[framework] = _Process(self._servers.get(framework, self.kind))
            except DeviceError:
                if last_try:
                    raise
                continue
            answer = self._exchange(framework, (framework, self.kind, self.index), _START_TIMEOUT, 2**62, cancelled)
            if not isinstance(answer, Lost):
                worker.environment, self._idle_memory = answer, worker.private_memory()
            elif last_try:
                raise DeviceError(f"{framework} cannot open {self.kind}:{self.index}: {answer.message}")
        return self._workers[framework]

    def _exchange(self, framework: str | None, request: Any, timeout: float, memory: int, cancelled: Stop) -> Any:
        worker = self._workers[framework]
        log = worker.log
        log.clear()
        try:
            worker.connection.send(request)
            while not worker.connection.poll(_POLL):
                log.catch_up()
                if cancelled():
                    self.restart(framework)
                    raise Cancelled("the run was cancelled")
                if lost := self._overdue(worker, timeout, memory):
                    self.restart(framework)
                    return replace(lost, kept=log.kept)
            kind, content = worker.connection.recv()
        except (EOFError, OSError):
            return _death(self.restart(framework), log)
        if kind == "done":
            return content
        self.restart(framework)
        raise content

    def _overdue(self, worker: _Process, timeout: float, memory: int) -> Lost | None:
        step, now = worker.log.step, time.monotonic()
        if step and now > step.began + step.limit:
            return Lost(f"the device hung: no answer in {step.limit:.3g} s (--timeout)", step)
        if not step and now > worker.log.changed + timeout:
            return Lost(f"no answer in {timeout:.0f} s", resources=True)
        if worker.private_memory() - self._idle_memory > memory:
            who = "the device's call" if step else "it"
            return Lost(f"{who} needs more than the limit of {memory / GIB:.3g} GiB (--max-memory)", resources=True)
        return None


def _death(code: int, log: WorkerLog) -> Lost:
    if code == -signal.SIGKILL:
        message = "the worker was killed, as the system does when memory runs out"
        return Lost(message, resources=True, killed=True, kept=log.kept)
    ending = signal.Signals(-code).name if code < 0 else f"exit status {code}"
    return Lost(f"the {'device' if log.step else 'bench'} crashed with {ending}", log.step, ending, kept=log.kept)


@dataclass
class HeldSlot:
    """A slot while one task has it: the `Worker` that the task is seen through with."""

    slot: Slot
    framework: str | None
    threads: int
    memory: int
    cancelled: Stop

    @property
    def history(self) -> deque[Task]:
        return self.slot.histories.setdefault(self.framework, deque(maxlen=_MOST_REMEMBERED))

    def attempt(self, task: Task) -> Any:
        if task.case.memory > self.memory:
            needed, limit = min(task.case.memory, 2**99) / GIB, self.memory / GIB
            return Lost(f"it needs about {needed:.3g} GiB; the limit is {limit:.3g} GiB (--max-memory)", resources=True)
        answer = self.slot.attempt(task, self.threads, self.memory, self.cancelled)
        if isinstance(answer, Lost):
            self.history.clear()
        else:
            self.history.append(task)
        return answer

    def restart(self) -> None:
        self.slot.restart(self.framework)
        self.history.clear()
