"""The least time a check could take: the imports, then each case once on the bench and once on the device."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from checker.devices.host import usable_cores
from checker.dump.reader import read_dump
from checker.options import Options
from checker.pipeline import run_tasks
from checker.plan.case import Task
from checker.plan.merging import plan_cases
from checker.workers.pool import WorkerPool


def kernel_seconds(task: Task, session: Any) -> float:
    from bench_functions.catalogue import lookup
    from checker.judge.bench import Bench
    from checker.judge.trial import build_trials

    with suppress(Exception):  # a call that cannot run costs nothing
        trial = next(build_trials(task.case, lookup(task.case.framework, task.case.call.api)))
        started = time.monotonic()
        bench = Bench(trial)
        execution = session.forward(trial, bench)
        if bench.wanted:
            session.backward(execution, trial.incoming(execution.outputs), bench)
        return time.monotonic() - started
    return 0.0


def floor_seconds(path: Path, merge: bool) -> float:
    dump, options = read_dump(path), Options(merge=merge)
    cases = plan_cases([dump], options).cases
    tasks = [Task(case, options, dump.framework, "benchmarks.floor:kernel_seconds", isolated=False) for case in cases]
    started = time.monotonic()
    with WorkerPool() as pool:
        pool.warm(dump.framework)
        imports = time.monotonic() - started
        return imports + sum(seconds for _, seconds in run_tasks(pool, tasks, None)) / usable_cores()
