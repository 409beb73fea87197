"""A tensor that stays on disk until it is asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

from checker.errors import LimitError

Opener = Callable[[], BinaryIO]

MAX_EXPANDED_ELEMENTS = 2**28


@dataclass(frozen=True, slots=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]
    vocabulary: tuple[int, int] | None = None  # of a padded embedding: the fewest and the most rows that can be real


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
    if math.prod(shape) > max(elements, MAX_EXPANDED_ELEMENTS):
        raise LimitError(f"a tensor of {elements} stored elements is expanded to the shape {shape}")
    steps = layout.stride()

    def load() -> torch.Tensor:
        data = torch.empty(elements, dtype=dtype)
        unfilled = data.view(torch.uint8).numpy().data if size else memoryview(b"")
        with opener() as file:
            for offset, length in spans:
                file.seek(offset)
                unfilled = unfilled[file.readinto(unfilled[:length]) if unfilled else 0 :]  # type: ignore[attr-defined]
        if unfilled:
            raise EOFError("the file is cut short")
        return data.as_strided(shape, steps)

    return Stored(shape, dtype, load)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    word = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(a.itemsize, torch.int64)
    return not a.numel() or torch.equal(a.reshape(-1).view(word), b.reshape(-1).view(word))
