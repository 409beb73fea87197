"""What a task can use inside a worker: the device, and the watch that is kept on it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from bench_functions.api import Unsupported
from checker.devices.base import Device, Skip
from checker.devices.builds import minding_builds
from checker.devices.messages import gist, is_out_of_memory, refusal
from checker.errors import InputError
from checker.judge.task import Step, Task
from checker.records import SkipReason

DEFAULT_TIMEOUT = 20.0
FIRST_CALL_ALLOWANCE = 120.0  # an accelerator loads or compiles an API's kernels
# A device call may take this many times the bench's time: half-precision matmul on a CPU really is that slow.
_CPU_BENCH_MULTIPLE = 400.0
_ACCELERATOR_BENCH_MULTIPLE = 20.0


class DeviceRaised(Exception):
    """On a call that the bench accepts."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the device raised {gist(error)}")
        self.error = error


def as_skip(error: Exception) -> Skip:
    """For an error on our side of the comparison."""
    if isinstance(error, Skip):
        return error
    if is_out_of_memory(error):
        return Skip(SkipReason.RESOURCES, f"the bench ran out of memory: {gist(error)}")
    return Skip(SkipReason.INTERNAL, gist(error))


@contextmanager
def rebuilding() -> Iterator[None]:
    """A dump may hold any arguments, so a row that raises on them is no error of ours."""
    try:
        yield
    except (Unsupported, InputError) as error:
        raise Skip(SkipReason.CANNOT_REBUILD, str(error)) from error
    except Exception as error:
        if isinstance(error, Skip) or is_out_of_memory(error):
            raise as_skip(error) from error
        raise Skip(SkipReason.CANNOT_REBUILD, f"the bench cannot run the rebuilt call: {gist(error)}") from error


@dataclass
class Session:
    task: Task
    device: Device | None  # None for a task that needs none
    log: Callable[[Any], None] = lambda _: None  # writes where the coordinator can read, even if this process dies
    first_of_api: bool = False  # in this process
    kept: list[Any] = field(default_factory=list)

    def keep(self, item: Any) -> None:
        self.kept.append(item)
        self.log(item)

    @property
    def on_accelerator(self) -> bool:
        return self.device is not None and self.device.environment.device != "cpu"

    def time_limit(self, bench_seconds: float) -> float:
        """For one device call."""
        if self.task.options.timeout:
            return self.task.options.timeout
        if self.on_accelerator:
            by_size = bench_seconds * _ACCELERATOR_BENCH_MULTIPLE
        else:  # a small case's bench time is noise
            by_size = 0.0 if self.task.case.is_small else bench_seconds * _CPU_BENCH_MULTIPLE
        allowance = FIRST_CALL_ALLOWANCE if self.on_accelerator and self.first_of_api else 0.0
        return max(DEFAULT_TIMEOUT, by_size) + allowance

    @contextmanager
    def watched(self, about: Any, limit: float) -> Iterator[None]:
        """Around each device call. Raises Skip if the device refuses it, and otherwise DeviceRaised."""

        def start_clock() -> None:
            self.log(Step(about, limit, time.monotonic()))

        start_clock()
        try:
            with minding_builds(lambda: self.log(None), start_clock):  # a build is not the device's time
                yield
        except Skip:
            raise
        except Exception as error:
            if reason := refusal(error):
                raise Skip(reason, gist(error)) from error
            raise DeviceRaised(error) from error
        finally:
            # MindSpore's CPU norm kernels leave the thread flushing subnormals, which would blind the bench to them.
            torch.set_flush_denormal(False)
            self.log(None)
