"""A tensor that stays on disk until it is asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

from checker.errors import LimitError

Opener = Callable[[], BinaryIO]

MAX_EXPANDED_BYTES = 2**27  # of a tensor whose strides repeat its elements


@dataclass(frozen=True, slots=True)
class Stored:
    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]
    vocabulary: tuple[int, int] | None = None  # of a padded embedding: the fewest and the most rows that can be real
    cost: int = 0  # the bytes that loading it reads or makes, where a file can claim more than it holds


NO_TENSOR = Stored((), lambda: torch.empty(0))  # stands for another kind of value, which is not compared


def opener_of(path: Path) -> Opener:
    return lambda: path.open("rb")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the dtype {name} is not supported")
    return dtype


def stored_at(
    opener: Opener,
    spans: Sequence[tuple[int, int]],
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Stored:
    """The tensor whose bytes are the (offset, length) `spans` of a file. The spans may go on past its end."""
    shape = tuple(shape)
    layout = (
        torch.empty(shape, device="meta") if strides is None else torch.empty_strided(shape, strides, device="meta")
    )
    elements = layout.untyped_storage().nbytes() // layout.element_size()
    size = elements * dtype.itemsize
    if size > sum(length for _, length in spans):
        raise ValueError(f"too few bytes for a tensor of shape {shape}")
    expanded = math.prod(shape) * dtype.itemsize
    if expanded > max(size, MAX_EXPANDED_BYTES):
        raise LimitError(f"a tensor of {elements} stored elements is expanded to the shape {shape}")
    steps = layout.stride()

    def load() -> torch.Tensor:
        data = torch.empty(elements, dtype=dtype)
        unfilled = data.view(torch.uint8).numpy().data if size else memoryview(bytearray())
        with opener() as file:
            for offset, length in spans:
                file.seek(offset)
                unfilled = unfilled[file.readinto(unfilled[:length]) :]  # type: ignore[attr-defined]
        if unfilled:
            raise EOFError("the file is cut short")
        return data.as_strided(shape, steps)

    return Stored(shape, load, cost=max(size, expanded))
