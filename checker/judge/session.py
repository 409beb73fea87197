"""What a task can use inside a worker: the device, and the watch that is kept on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from bench_functions.api import Unsupported
from checker.devices.base import Device, Execution, Gradients, Skip
from checker.errors import InputError
from checker.judge.bench import Bench, is_out_of_memory
from checker.judge.trial import Trial
from checker.plan.case import Step, Task
from checker.records import SkipReason

DEFAULT_TIMEOUT = 20.0
FIRST_CALL_ALLOWANCE = 120.0  # an accelerator loads and compiles kernels
# A device call may take this many times the bench's time: half-precision matmul on a CPU really is that slow.
_BENCH_MULTIPLE = {"cpu": 400.0}
_ACCELERATOR_BENCH_MULTIPLE = 20.0


class DeviceFault(Exception):
    """The device raised, crashed or hung on a call that the bench accepts."""

    def __init__(self, message: str, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


def gist(error: BaseException) -> str:
    """An exception in one line, without MindSpore's rules and C++ stack."""
    text = str(error).split("C++ Call Stack")[0]
    words = " ".join(line for line in text.splitlines() if line.strip("- ")).split()
    return f"{'' if isinstance(error, Skip) else type(error).__name__ + ': '}{' '.join(words)}"[:300].rstrip(" -")


def as_skip(error: Exception) -> Skip:
    """For an error on our side of the comparison."""
    if isinstance(error, Skip):
        return error
    if isinstance(error, (Unsupported, InputError)):
        return Skip(SkipReason.CANNOT_REBUILD, str(error))
    if is_out_of_memory(error):
        return Skip(SkipReason.RESOURCES, f"the bench ran out of memory: {gist(error)}")
    return Skip(SkipReason.CANNOT_REBUILD, f"the bench cannot run the rebuilt call: {gist(error)}")


@dataclass
class Session:
    task: Task
    device: Device | None  # None for a task that needs none
    announce: Callable[[Step | None, float], Any]  # tells the coordinator what starts now, and its time limit
    first_task: bool = False

    def forward(self, trial: Trial, bench: Bench, probe: str = "") -> Execution:
        assert self.device is not None
        with self._watched((probe, "forward"), bench.seconds):
            return self.device.forward(trial.framework, trial.name, trial.api, trial.arguments, bench.wanted)

    def backward(self, execution: Execution, incoming: Gradients, bench: Bench, probe: str = "") -> Gradients:
        with self._watched((probe, "backward"), bench.seconds):
            return execution.backward(incoming)

    @contextmanager
    def _watched(self, step: Step, bench_seconds: float) -> Iterator[None]:
        assert self.device is not None
        if step in self.task.faults:
            raise DeviceFault(self.task.faults[step], fatal=True)
        kind = self.device.environment.device
        default = max(DEFAULT_TIMEOUT, bench_seconds * _BENCH_MULTIPLE.get(kind, _ACCELERATOR_BENCH_MULTIPLE))
        if kind == "cpu" and self.task.case.cost < 1e6:  # a small case's bench time is noise
            default = DEFAULT_TIMEOUT
        allowance = FIRST_CALL_ALLOWANCE if kind != "cpu" and self.first_task else 0.0
        self.announce(step, (self.task.options.timeout or default) + allowance)
        try:
            yield
        except Skip as skip:
            raise Skip(skip.reason, gist(skip)) from skip
        except Exception as error:
            reason = SkipReason.RESOURCES if is_out_of_memory(error) else self.device.skip_reason(error)
            if reason:
                raise Skip(reason, gist(error)) from error
            raise DeviceFault(f"the device raised {gist(error)}") from error
        finally:
            # MindSpore's CPU norm kernels leave the thread flushing subnormals, which would blind the bench to them.
            torch.set_flush_denormal(False)
            self.announce(None, 0.0)
