"""The least time a check could take: the imports, then each case once on the bench and once on the device.

A tensor dump needs no device.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from checker.devices.host import usable_cores
from checker.dump.reader import read_dump
from checker.judge.task import Task
from checker.options import Options
from checker.pipeline import run_tasks
from checker.plan.merging import plan_cases
from checker.workers.pool import WorkerPool


class KernelSeconds(Task):
    def run(self, session: Any) -> float:
        from checker.judge.observe import compare_with, trials_of
        from checker.judge.replay import Replay

        with suppress(Exception):  # a call that cannot run costs nothing
            trial = next(trials_of(session))[0]
            started = time.monotonic()
            comparison = compare_with(session, trial)
            if self.case.replay:
                Replay(session, comparison).launch_unjudged()
            return time.monotonic() - started
        return 0.0


def floor_seconds(path: Path, merge: bool) -> float:
    dump, options = read_dump(path), Options(merge=merge)
    cases = plan_cases([dump], options).cases
    tasks = [KernelSeconds(case, options, dump.framework) for case in cases]
    started = time.monotonic()
    with WorkerPool() as pool:
        pool.warm(dump.framework)
        imports = time.monotonic() - started
        return imports + sum(seconds for _, seconds in run_tasks(pool, tasks, None)) / usable_cores()
