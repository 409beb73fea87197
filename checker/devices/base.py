"""The one interface to a device. Tensors cross it as torch tensors on the CPU, with the strides to be used."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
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


class Execution(Protocol):
    """A forward pass that has run."""

    outputs: list[Any]  # flat

    def backward(self, incoming: Gradients) -> Gradients:
        """From one gradient per output to one per tensor among the arguments."""

    def arguments_after(self) -> list[torch.Tensor]:
        """The device's copies of those tensors as they are now."""


class Device(Protocol):
    environment: Environment
    shares_bench_kernels: bool

    def forward(self, framework: str, name: str, api: Api, arguments: Arguments, wanted: Sequence[int]) -> Execution:
        """Runs a call of a dump of `framework` on copies of its tensors; `wanted` ones will need a gradient."""

    def skip_reason(self, error: Exception) -> SkipReason | None:
        """Whether an error means that the call cannot run here, as opposed to a fault."""


def writes_arguments(api: Api, arguments: Arguments) -> bool:
    return api.mutates or _asks_for_in_place(api, arguments) or arguments.kwargs.get("out") is not None


def _asks_for_in_place(api: Api, arguments: Arguments) -> bool:
    """Layers such as `nn.Dropout` pass `inplace` by position."""
    position = None
    with suppress(ValueError):  # no such parameter, or a built-in without a signature
        position = list(inspect.signature(api.reference).parameters).index("inplace")
    flag = arguments.get(position, "inplace")
    return isinstance(flag, int) and bool(flag)


def method(name: str) -> Callable[..., Any]:
    """A Tensor method or property as a function."""

    def call(receiver: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(receiver, name):
            raise Skip(SkipReason.NO_KERNEL, f"this version of the framework has no Tensor.{name}")
        member = getattr(receiver, name)
        return member(*args, **kwargs) if callable(member) else member

    return call
