"""Derives MindSpore's rows from torch's facts, and the argument handling that its references share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Api, Table
from bench_functions.pytorch import FACTS, NN_FACTS
from bench_functions.pytorch.rows import derive

Function = Callable[..., Any]
_TORCH = NN_FACTS | FACTS


def same(names: str) -> Table:
    """APIs that differ from torch's of the same name in their keywords at most."""
    return {name: _TORCH[name] for name in names.split()}


def like(name: str, reference: Function | None = None, **facts: Any) -> Api:
    """The facts of a torch API, with another function."""
    return derive(_TORCH[name], **facts, **({"reference": reference} if reference else {}))


def redefined(**references: Function) -> Table:
    """APIs that share their name and facts with torch's, but not their signature or meaning."""
    return {name: like(name, reference) for name, reference in references.items()}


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


def int32(pair: Any) -> tuple[Tensor, Tensor]:
    """Values and indices, the latter as most of `ops` returns them."""
    return pair[0], pair[1].int()
