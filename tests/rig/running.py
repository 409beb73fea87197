"""What a test does with the rig: the `rig` fixture is one of these."""

import os
import subprocess
import sys
from itertools import count
from unittest import mock

from checker import check
from checker.workers.pool import WorkerPool
from tests.dumps import write_dump
from tests.rig.build import TORCH_NPU, build


class Rig:
    def __init__(self, folder):
        self._folder, self._runs = folder, count()
        self._faults, self._log = folder / "faults", folder / "log"
        self.environment = build(folder) | {"RIG_FAULTS": str(self._faults), "RIG_LOG": str(self._log)}
        self.environment["TASK_QUEUE_ENABLE"] = "2"  # as many training scripts have it
        self.reset()

    def start_pool(self):
        # The workers take their surroundings from this process, which itself must never load torch_npu.
        self.pool = WorkerPool(workers=2)
        with mock.patch.dict(os.environ, self.environment), mock.patch("sys.path", [*sys.path, str(TORCH_NPU)]):
            self.pool.start_imports("pytorch", "npu")
            self.pool.start_imports("mindspore", "npu")
        return self.pool

    def reset(self):
        self.plant()
        self._log.write_text("")

    def plant(self, *faults):
        """These from now on, in every process: `Silu:wrong`. faults.py has the kinds."""
        self._faults.write_text(" ".join(faults))

    def launched(self, device=None, idle=False):
        """The kernels that have run, without `aclnn`. `idle` picks those that the rig does not compute."""
        lines = (line.split() for line in self._log.read_text().splitlines())
        return [name for index, name, *mark in lines if device in (None, int(index)) and (mark or not idle)]

    def new_folder(self):
        return self._folder / f"run{next(self._runs)}"

    def check(self, dump, **settings):
        """`checker.check` on warm workers."""
        return check(dump, self.new_folder(), pool=self.pool, **{"device": "npu", **settings})

    def judged(self, *calls, framework="pytorch", **settings):
        """Each call's result by name, for calls from tests/dumps.py."""
        run = self.check(write_dump(self.new_folder(), *calls, framework=framework), **settings)
        return {row.name: row.result for row in run.rows}

    def python(self, *arguments, status=0, with_errors=False, **variables):
        """Runs a new interpreter in which both frameworks find the NPUs, and returns what it printed."""
        environment = os.environ | self.environment | variables
        done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr if with_errors else done.stdout
