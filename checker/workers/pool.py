"""Spreads tasks over slots: longest first, within the memory limit, and fairly among checks that run at once."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from checker.devices.host import accelerator_for, usable_cores, usable_memory
from checker.errors import Cancelled, DeviceError
from checker.judge.task import Task
from checker.options import Options
from checker.records import Environment
from checker.versions import require_supported_torch
from checker.workers.slot import GIB, ForkServers, HeldSlot, Slot, Stop

if TYPE_CHECKING:
    from checker.workers.cluster import Cluster

HEARTBEAT = 0.2
_MEMORY_SHARE = 0.75
_WORKER_MEMORY = GIB // 4
# Threads wait for each other, so a small case is quicker without them, above all on a host that is busy training.
_COST_PER_THREAD = 4e6
_MOST_THREADS = 32
_OVERLOAD = 2  # processes that are ready to run, for each core
# A chain holds its worker, so it is kept short enough that the others do not wait for it.
_LONGEST_CHAIN = 8
_SPARE = ("cpu", -1)  # serves a check that finds every other slot held by another one

SlotKey = tuple[str, int]


@dataclass
class _Work:
    """What one slot does in a row: each part with its index, given the slot, its threads and a test for cancelling."""

    parts: list[tuple[int, Callable[[Slot, int, Stop], Any]]]
    memory: int = 0
    cost: float = 0.0
    is_huge: bool = False


@dataclass
class _Batch:
    keys: Sequence[SlotKey]
    waiting: deque[_Work]
    results: queue.SimpleQueue[tuple[int, Any]] = field(default_factory=queue.SimpleQueue)
    running: list[SlotKey] = field(default_factory=list)
    seconds: float = 0.0  # of service so far
    cancelled: bool = False
    cost: float = 0.0  # of the work that is not finished


def _join(address: str, workers: int | None) -> "Cluster":
    if not find_spec("ray"):
        raise DeviceError("--ray needs the package ray, here and on every node; install it with pip")
    from checker.workers.cluster import Cluster

    return Cluster(address, workers)


def _is_host_overloaded() -> bool:
    """Then a thread is often without a core, and the others spin while they wait for it."""
    return os.getloadavg()[0] > _OVERLOAD * (os.cpu_count() or 1)


def _useful_threads(cost: float) -> int:
    return min(_MOST_THREADS, 1 + int(cost / _COST_PER_THREAD))


class WorkerPool:
    """Warm workers. Use it as a context manager; any number of threads may run tasks on it."""

    def __init__(
        self,
        workers: int | None = None,
        ray: str | None = None,
        max_memory: float | None = None,
        cores: int | None = None,
    ) -> None:
        require_supported_torch()
        self._cores = cores or usable_cores()
        self._cluster = _join(ray, workers) if ray else None
        memory = self._cluster.memory if self._cluster else usable_memory()
        self._memory = int(max_memory * GIB if max_memory else memory * _MEMORY_SHARE)
        self._workers = workers or max(1, min(self._cores, self._memory // (2 * _WORKER_MEMORY)))
        self._servers = ForkServers()
        self._changed = threading.Condition()
        self._jobs: list[_Batch] = []
        self._threads: dict[SlotKey, threading.Thread] = {}
        self._environments: dict[tuple[str, tuple[SlotKey, ...]], Environment] = {}
        self._reserved = self._busy = 0
        self._lent = 0  # CPU slots that stand still while a large case has their cores
        self._closed = False

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._servers.close()
        for thread in self._threads.values():
            thread.join()
        if self._cluster:
            self._cluster.close()

    def start_imports(self, framework: str | None, device: str = "auto") -> None:
        """Returns at once; the frameworks load while the caller reads the dump."""
        if not self._cluster:
            self._servers.get(framework, self._keys(framework, device)[0][0])

    def warm(self, framework: str, device: str = "auto") -> Environment:
        """Opens the devices, and raises DeviceError if one is missing or unusable."""
        keys = tuple(self._keys(framework, device))
        if (framework, keys) not in self._environments:
            opening = _Work([(0, lambda slot, _threads, cancelled: slot.describe(framework, cancelled))])
            groups = [[*keys, _SPARE]] if keys[0][0] == "cpu" else [[key] for key in keys]
            jobs = [self._submit(_Batch(group, deque([opening]))) for group in groups]
            try:
                found = [item[1] for job in jobs for item in self._collect(job, 1) if item]
            except DeviceError as error:
                if device.startswith("auto") and keys[0][0] != "cpu":
                    raise DeviceError(f"{error}. To check without the accelerator, use --device cpu") from error
                raise
            finally:
                for job in jobs:
                    self._withdraw(job)
            self._environments[framework, keys] = found[0]
        return self._environments[framework, keys]

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any] | None, None, None]:
        """Yields (index, result) as tasks finish, and None while waiting. Closing it stops the rest."""
        if not tasks:
            return
        on_device = next((task for task in tasks if task.framework), tasks[0])
        keys = self._keys(on_device.framework, on_device.options.device)
        works = sorted(self._chained(tasks), key=lambda work: -work.cost)
        yield from self._collect(
            self._submit(_Batch([*keys, _SPARE] if keys[0][0] == "cpu" else keys, deque(works))), len(tasks)
        )

    def _keys(self, framework: str | None, device: str) -> list[SlotKey]:
        if self._cluster:
            return self._cluster.keys(framework, device)
        options = Options(device=device)
        kind = options.device_type if framework else "cpu"
        if kind == "auto":
            kind = accelerator_for(framework or "") or "cpu"
        return [(kind, index) for index in (range(self._workers) if kind == "cpu" else options.device_ids or (0,))]

    def _chained(self, tasks: Sequence[Task]) -> list[_Work]:
        works: list[_Work] = []
        chains: dict[Hashable, _Work] = {}
        for index, task in enumerate(tasks):
            cost, chain = task.case.cost, task.chain if task.case.is_small else None
            work = chains.get(chain)
            if work is None or len(work.parts) >= _LONGEST_CHAIN:
                works.append(work := _Work([]))
                if chain is not None:
                    chains[chain] = work
            work.parts.append((index, partial(self._see_through, task, cost)))
            work.cost += cost
            work.is_huge |= task.case.in_blocks
            if (memory := task.case.memory) <= self._memory:  # or the task is refused at once
                work.memory = max(work.memory, memory)
        return works

    def _see_through(self, task: Task, cost: float, slot: Slot, threads: int, stop: Stop) -> Any:
        if stop():
            raise Cancelled("the run was cancelled")
        useful = 1 if _is_host_overloaded() else min(threads, _useful_threads(cost))
        return task.see_through(HeldSlot(slot, task.framework, useful, self._memory, stop))

    def _submit(self, job: _Batch) -> _Batch:
        with self._changed:
            job.cost = sum(work.cost for work in job.waiting)
            self._jobs.append(job)
            for key in job.keys:
                if key not in self._threads:
                    self._threads[key] = threading.Thread(target=self._serve, args=[key], daemon=True)
                    self._threads[key].start()
            self._changed.notify_all()
        return job

    def _withdraw(self, job: _Batch) -> None:
        with self._changed:
            job.cancelled = True
            self._jobs = [other for other in self._jobs if other is not job]

    def _collect(self, job: _Batch, count: int) -> Generator[tuple[int, Any] | None, None, None]:
        try:
            while count:
                if self._closed:
                    raise Cancelled("the workers were shut down")
                try:
                    index, result = job.results.get(timeout=HEARTBEAT)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(result, Exception):
                    raise result
                count -= 1
                yield index, result
        finally:
            self._withdraw(job)

    def _next(self, key: SlotKey) -> tuple[_Batch, _Work] | None:
        """From the job that has been served least: its longest case if that fits in memory, else its shortest."""
        jobs = [job for job in self._jobs if job.waiting and key in job.keys]
        if key[0] == "cpu":
            taken = len({key for job in self._jobs for key in job.running if key[0] == "cpu"}) + self._lent
            if key == _SPARE:
                jobs = [job for job in jobs if not job.running and taken >= self._workers]
            elif self._lent and taken >= self._workers:
                return None
        for job in sorted(jobs, key=lambda job: (len(job.running), job.seconds)):
            for end in (-1,) if key == _SPARE else (0, -1):
                if self._reserved + (work := job.waiting[end]).memory <= self._memory:
                    del job.waiting[end]
                    return job, work
        return None

    def _threads_for(self, job: _Batch, work: _Work, key: SlotKey) -> tuple[int, int]:
        """An even share of the cores, or more for a case that would outlast the rest; and the slots that this stops.

        A huge case takes all that it can use, so that few of them hold their memory at once.
        """
        slots = len(job.keys) - (_SPARE in job.keys)
        even = max(1, self._cores // min(slots, self._busy + len(job.waiting)))
        if self._cluster or key == _SPARE:
            return even, 0
        share = 1.0 if work.is_huge else work.cost / max(sum(other.cost for other in self._jobs), work.cost, 1.0)
        useful = min(int(share * self._cores), _useful_threads(work.cost))
        if useful <= even:
            return even, 0
        return useful, max(0, useful * slots // self._cores - 1) if key[0] == "cpu" else 0

    def _is_stopped(self, job: _Batch) -> bool:
        return job.cancelled or self._closed

    def _serve(self, key: SlotKey) -> None:
        slot = Slot(self._servers, *key)
        while True:
            with self._changed:
                while not self._closed and not (chosen := self._next(key)):
                    self._changed.wait()
                if self._closed or not chosen:
                    break
                job, work = chosen
                job.running.append(key)
                self._reserved += work.memory
                self._busy += 1
                threads, borrowed = self._threads_for(job, work, key)
                self._lent += borrowed
                self._changed.notify_all()
            started, stop = time.monotonic(), partial(self._is_stopped, job)
            for index, run in work.parts:
                try:
                    result = self._cluster.run(key[0], run, stop) if self._cluster else run(slot, threads, stop)
                except Exception as error:
                    result = error
                job.results.put((index, result))
            with self._changed:
                job.running.remove(key)
                job.seconds += time.monotonic() - started
                self._reserved -= work.memory
                self._busy -= 1
                self._lent -= borrowed
                job.cost -= work.cost
                self._changed.notify_all()
        slot.close()
