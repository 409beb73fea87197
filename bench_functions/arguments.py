"""Names an argument of a call, however it was passed, and brings its value into a usual form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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


def tensors(value: Any) -> list[Tensor]:
    return leaves_of(Tensor, value)


def is_integer(value: Any) -> bool:
    """Whether a value is a tensor of integers; masks are not."""
    return torch.is_tensor(value) and not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def plain(value: Any) -> Any:
    """MindSpore takes a tensor for most sizes and axes."""
    if isinstance(value, Tensor):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, (tuple, list)) else value


def spread(value: Any, count: int = 1) -> tuple[Any, ...]:
    """A tuple, in which a lone value is repeated."""
    value = plain(value)
    values = value if isinstance(value, tuple) else (value,)
    return values * count if len(values) == 1 else values


def axes(dim: Any) -> tuple[int, ...] | None:
    """None, for all axes, is also spelled as an empty tuple."""
    return None if dim is None else spread(dim) or None


def cast(input: Tensor, dtype: torch.dtype | None) -> Tensor:
    return input if dtype is None else input.to(dtype)


def at_least_single(input: Tensor) -> Tensor:
    return input.to(torch.promote_types(input.dtype, torch.float32)) if input.is_floating_point() else input


def beside(input: Tensor, value: Any) -> Tensor:
    """A number or tensor in the dtype and on the device of another tensor."""
    return torch.as_tensor(value, dtype=input.dtype, device=input.device)


def store(state: Tensor, value: Tensor) -> None:
    """Updates an argument in place, outside autograd, as kernels do with running statistics and accumulators."""
    state.detach().copy_(value.detach())


def by_channel(vector: Tensor, input: Tensor) -> Tensor:
    """Shaped to broadcast along the input's second axis."""
    return vector.reshape(-1, *[1] * (input.ndim - 2))


def packed(sizes: Sequence[Any], named: dict[str, Any] | None = None) -> tuple[Any, ...]:
    """The sizes of `view(2, 3)`, `view((2, 3))` and `view(size=(2, 3))` alike."""
    sizes = (*sizes, *(named or {}).values())
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
