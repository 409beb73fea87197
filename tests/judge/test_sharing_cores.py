"""How the pool shares its cores among cases of very different sizes."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from checker.dump.model import Call, TensorSpec
from checker.judge.task import Task
from checker.options import Options
from checker.plan.case import Case
from checker.workers import pool


@dataclass
class Counting(Task):
    """Gives its threads, and those of all tasks that ran at its start. It needs no worker."""

    running: dict
    lock: threading.Lock

    def run(self, session):
        raise AssertionError

    def see_through(self, worker):
        with self.lock:
            self.running[id(self)] = worker.threads
            together = sum(self.running.values())
        time.sleep(0.01)
        with self.lock:
            return self.running.pop(id(self)), together


def threads_of(sizes, cores, huge=False):
    running, lock, tasks = {}, threading.Lock(), []
    for size in sizes:
        call = Call("Torch.exp.0", "Torch.exp", args=(TensorSpec("float32", (size,)),))
        case = Case(call.name, call, "pytorch", Path(), 0, replay=False, in_blocks=huge and size == max(sizes))
        tasks.append(Counting(case, Options(), None, running, lock))
    with pool.WorkerPool(cores, max_memory=1000, cores=cores) as workers:
        results = dict(filter(None, workers.run(tasks)))
    return [results[at] for at in range(len(tasks))]


@pytest.fixture(autouse=True)
def idle_host(monkeypatch):
    monkeypatch.setattr(pool.os, "getloadavg", lambda: (0.0, 0.0, 0.0))


def test_a_case_with_half_of_the_work_gets_half_of_the_cores():
    large, *small = threads_of([64 * 10**6] + 64 * [10**6], cores=16)
    assert large[0] == 8
    assert {threads for threads, _ in small} == {1}
    assert max(together for _, together in (large, *small)) <= 16


def test_a_huge_case_has_a_small_host_to_itself():
    huge, *others = threads_of([2**27] + 40 * [2**26], cores=2, huge=True)
    assert huge == (2, 2)
    assert others[0][1] <= 2


def test_an_overloaded_host_gets_no_threads(monkeypatch):
    monkeypatch.setattr(pool.os, "getloadavg", lambda: (1e6, 0.0, 0.0))
    assert threads_of([10**9], cores=16) == [(1, 1)]
