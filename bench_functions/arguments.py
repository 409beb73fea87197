"""Names an argument of a call, however it was passed."""

from typing import Any

import torch

from bench_functions.api import Arguments
from bench_functions.trees import leaves_of


class Arg:
    """`Arg(1, "dim", "axis", default=-1)(arguments)` is that argument's value."""

    def __init__(self, position: int | None, *names: str, default: Any = None) -> None:
        self.position, self.names, self.default = position, names, default

    def __call__(self, arguments: Arguments) -> Any:
        return arguments.get(self.position, *self.names, default=self.default)

    def set(self, arguments: Arguments, value: Any) -> None:
        arguments.set(value, self.position, *self.names)


INPUT = Arg(0, "input", "x", "input_x", "self", "tensor", "A")
OTHER = Arg(1, "other", "y")
DIM = Arg(1, "dim", "axis")
LAST_DIM = Arg(1, "dim", "axis", default=-1)
INDEX = Arg(2, "index", "indices")
TARGET = Arg(1, "target", "labels", "label")


def tensors(value: Any) -> list[torch.Tensor]:
    return leaves_of(torch.Tensor, value)


def is_integer(value: Any) -> bool:
    """Whether a value is a tensor of integers; masks are not."""
    return torch.is_tensor(value) and not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
