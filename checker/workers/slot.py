"""A slot is one place where a task can run: a core or a device, with the worker process that holds it."""

import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from checker.errors import Cancelled, DeviceError
from checker.plan.case import Step, Task
from checker.records import Environment
from checker.workers.forkserver import ForkServer
from checker.workers.steps import StepReader

BENCH_TIMEOUT = 3600.0
_START_TIMEOUT = 600.0
_POLL = 0.2
GIB = 2**30


@dataclass
class Lost:
    """A worker that ended before it answered."""

    message: str
    step: Step | None  # the device call that it was in
    resources: bool = False  # the machine's doing, not the kernel's
    killed: bool = False  # from outside, so another try may well succeed


class ForkServers:
    """One for each set of imports, started on first use and again if it dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._servers: dict[bool, ForkServer] | None = {}

    def get(self, framework: str | None) -> ForkServer:
        with self._lock:
            if self._servers is None:
                raise Cancelled("the workers were shut down")
            # Work that needs no device can use whichever is already running.
            key = framework != "pytorch" if framework else next(iter(self._servers), False)
            if key not in self._servers or not self._servers[key].alive:
                if key in self._servers:
                    self._servers[key].close()
                self._servers[key] = ForkServer(with_mindspore=key)
            return self._servers[key]

    def close(self) -> None:
        with self._lock:
            servers, self._servers = self._servers or {}, None
        for server in servers.values():
            server.close()


class _Worker:
    def __init__(self, server: ForkServer) -> None:
        self.server, self.used = server, False
        ours, theirs = socket.socketpair()
        self.steps = StepReader(ours)
        with theirs:
            self.pid, self.connection = server.fork(theirs)
        self.environment: Environment | None = None

    def end(self) -> int:
        self.connection.close()
        self.steps.close()
        return self.server.end(self.pid)

    def private_memory(self) -> int:
        with suppress(psutil.Error):
            memory = psutil.Process(self.pid).memory_info()
            return memory.rss - getattr(memory, "shared", 0)
        return 0


class Slot:
    def __init__(self, servers: ForkServers, kind: str, index: int) -> None:
        self._servers, self.kind, self.index = servers, kind, index
        self._workers: dict[str | None, _Worker] = {}
        self._idle_memory = 0

    def describe(self, framework: str, cancelled: Callable[[], bool] = bool) -> Environment:
        environment = self._worker(framework, cancelled).environment
        assert environment is not None
        return environment

    def is_fresh(self, framework: str | None) -> bool:
        return framework not in self._workers or not self._workers[framework].used

    def attempt(self, task: Task, threads: int, memory: int, cancelled: Callable[[], bool]) -> Any:
        """What the task's entry returns, or Lost. The worker may grow by `memory` bytes."""
        worker = self._worker(task.framework, cancelled)
        worker.used = True
        return self._exchange(task.framework, (task, threads), BENCH_TIMEOUT, memory, cancelled)

    def restart(self, framework: str | None) -> int:
        """Ends the worker, so that the next task gets a new one."""
        return self._workers.pop(framework).end() if framework in self._workers else 0

    def close(self) -> None:
        for framework in list(self._workers):
            self.restart(framework)

    def _worker(self, framework: str | None, cancelled: Callable[[], bool]) -> _Worker:
        for last_try in (False, True):
            if framework in self._workers:
                break
            if self.kind != "cpu":  # one process to a device
                self.close()
            try:
                worker = self._workers[framework] = _Worker(self._servers.get(framework))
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

    def _exchange(
        self, framework: str | None, request: Any, timeout: float, memory: int, cancelled: Callable[[], bool]
    ) -> Any:
        worker, started = self._workers[framework], time.monotonic()
        steps = worker.steps
        try:
            worker.connection.send(request)
            while not cancelled():
                answered = worker.connection.poll(_POLL)
                steps.catch_up()
                if answered:
                    kind, content = worker.connection.recv()
                    if kind == "done":
                        return content
                    self.restart(framework)
                    raise content
                if steps.step and time.monotonic() > steps.since + steps.limit:
                    self.restart(framework)
                    return Lost(f"the device hung: no answer in {steps.limit:.3g} s (--timeout)", steps.step)
                if not steps.step and time.monotonic() > max(started, steps.since) + timeout:
                    self.restart(framework)
                    return Lost(f"no answer in {timeout:.0f} s", None, resources=True)
                if worker.private_memory() - self._idle_memory > memory:
                    self.restart(framework)
                    return Lost(f"it needs more than the limit of {memory / GIB:.3g} GiB (--max-memory)", None, True)
        except (EOFError, OSError):
            code = self.restart(framework)
            if code == -signal.SIGKILL:
                message = "the worker was killed, as the system does when memory runs out"
                return Lost(message, None, resources=True, killed=True)
            ending = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            return Lost(f"the {'device' if steps.step else 'bench'} crashed with {ending}", steps.step)
        self.restart(framework)
        raise Cancelled("the run was cancelled")
