"""The one interface to a device. Tensors cross it as torch tensors on the CPU, with the strides to be used."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import torch

from bench_functions.api import Api, Arguments
from checker.records import Environment, SkipReason

Gradients = list[torch.Tensor | None]


class Skip(Exception):
    """A call, or one direction of it, cannot be judged."""

    def __init__(self, reason: SkipReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Placement:
    """Where a tensor of a PyTorch call lay, if not simply in the device's memory."""

    on_host: bool = False
    npu_format: int | None = None
    strides: tuple[int, ...] | None = None  # of a view of memory in that format


RAN_ON_HOST = "the framework has no kernel for this device, and ran all or part of the {} pass on the host"


class Execution(Protocol):
    """A call whose tensors are on the device. Unless it writes to them, it can run any number of times."""

    notes: list[str]  # for the row, on how it has run so far

    def forward(self) -> list[Any]:
        """The flat outputs."""

    def backward(self, incoming: Gradients) -> Gradients:
        """From one gradient per output to one per tensor among the arguments."""

    def arguments_after(self) -> list[torch.Tensor]:
        """The device's copies of those tensors as they are now."""

    def guards_intact(self) -> bool: ...


@dataclass(frozen=True)
class DeviceCall:
    framework: str  # the dump's
    name: str
    api: Api
    arguments: Arguments
    wanted: Sequence[int]  # the tensors that will need a gradient
    guarded: bool  # they are to lie among guard values
    placements: Mapping[int, Placement]  # by the tensor's place among the arguments
    lent: bool = False  # a device on the host may use the contiguous tensors themselves
    begins_case: bool = True  # False for a probe, which follows a launch of the same call


class Device(Protocol):
    environment: Environment
    shares_bench_kernels: bool

    def prepare(self, call: DeviceCall) -> Execution:
        """Copies the call's tensors to the device."""


def writes_arguments(api: Api, arguments: Arguments) -> bool:
    """Layers such as `nn.Dropout` pass `inplace` by position."""
    in_place = _argument(api, arguments, "inplace")
    return api.mutates or (isinstance(in_place, int) and bool(in_place)) or arguments.kwargs.get("out") is not None


def is_seeded(api: Api, arguments: Arguments) -> bool:
    """Whether a random call says what it is to draw."""
    named = (value for name, value in arguments.kwargs.items() if name.lower().startswith(("seed", "generator")))
    return _argument(api, arguments, "seed") is not None or any(value not in (None, 0) for value in named)


def _argument(api: Api, arguments: Arguments, name: str) -> Any:
    position, default = _parameters(api.reference).get(name, (None, None))
    return arguments.get(position, name, default=default)


@lru_cache(maxsize=256)
def _parameters(function: Callable[..., Any]) -> dict[str, tuple[int | None, Any]]:
    """The position and the default of each."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in without a signature
        return {}
    return {
        p.name: (None if p.kind is p.KEYWORD_ONLY else at, None if p.default is p.empty else p.default)
        for at, p in enumerate(parameters)
    }


def method(name: str) -> Callable[..., Any]:
    """A Tensor method or property as a function."""

    def call(receiver: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(receiver, name):
            raise Skip(SkipReason.NO_KERNEL, f"this version of the framework has no Tensor.{name}")
        member = getattr(receiver, name)
        return member(*args, **kwargs) if callable(member) else member

    return call
