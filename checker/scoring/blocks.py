"""Walks tensors in cache-sized pieces, so that a comparison is fast and its memory is bounded."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from bench_functions.arguments import widened

BLOCK_ELEMENTS = 1 << 16
SHORTEST_ROW = 16  # fewer elements say little about their common scale

_TRANSPOSED_COLUMNS = 256

Block = tuple[slice, slice]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory as integers, whatever its dtype."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.dtype.itemsize]).numpy()


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """So NaN equals NaN. Where the layouts agree, NumPy compares several times faster than torch."""
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    if not (left.is_contiguous() and right.is_contiguous()) and left.numel() > BLOCK_ELEMENTS:
        order = sorted(range(left.dim()), key=left.stride, reverse=True)
        left, right = left.permute(order).squeeze(), right.permute(order).squeeze()
        if left.is_contiguous() and right.dim() == 2 and right.T.is_contiguous():
            # torch is quick at transposing a whole matrix, and slow at reading one across.
            width = max(_TRANSPOSED_COLUMNS, BLOCK_ELEMENTS // len(left))
            pairs = zip(left.split(width, 1), right.split(width, 1), strict=True)
            return all((bits(ours) == bits(theirs.contiguous())).all() for ours, theirs in pairs)
    if left.is_contiguous() and right.is_contiguous():
        ours, theirs, step = bits(left).reshape(-1), bits(right).reshape(-1), 4 * BLOCK_ELEMENTS
        return all((ours[at : at + step] == theirs[at : at + step]).all() for at in range(0, len(ours), step))
    return torch.equal(torch.from_numpy(bits(left)), torch.from_numpy(bits(right)))


def checksum(tensor: torch.Tensor) -> int:
    """Of all the memory that it lies in."""
    return zlib.crc32(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().data)


def identical(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Of two flat lists of results, which may hold Python values too."""

    def same(ours: Any, theirs: Any) -> bool:
        if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
            return same_bits(ours, theirs)
        return repr(ours) == repr(theirs)

    return len(left) == len(right) and all(map(same, left, right))


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """Rows run along the last axis, joined with the axes before it while they are short."""
    width = 1
    for size in reversed(tensor.shape):
        width *= size
        if width >= SHORTEST_ROW:
            break
    return tensor.reshape(-1, width) if width else tensor.reshape(0, 1)


def blocks(matrix: torch.Tensor) -> Iterator[Block]:
    """Whole rows; a row longer than a block is cut into equal pieces."""
    rows, width = matrix.shape
    size = BLOCK_ELEMENTS * torch.get_num_threads()
    height = max(1, size // width)
    piece = math.ceil(width / math.ceil(width / size))
    for top in range(0, rows, height):
        for left in range(0, width, piece):
            yield slice(top, top + height), slice(left, left + piece)


def finite_magnitude(tensor: torch.Tensor) -> torch.Tensor:
    """Absolute values, with 0 for those that are not finite."""
    return tensor.abs().nan_to_num_(0.0, 0.0)


def peak(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    if tensor.is_floating_point() and tensor.dtype.itemsize > 1 and tensor.numel():
        low, high = (bound.item() for bound in torch.aminmax(tensor))
        if math.isfinite(high - low):
            return max(abs(low), abs(high))
    matrix = as_matrix(tensor)
    return max((finite_magnitude(widened(matrix[block])).max().item() for block in blocks(matrix)), default=0.0)
