"""The inputs of the value and shape probes."""

import math
from collections.abc import Iterator, Sequence

import torch

ALIGNMENT = 16
_SMALLEST_VARIED_SIZE = 4  # smaller sizes are kernels, channels and coordinates, not lengths


def special_values(dtype: torch.dtype) -> torch.Tensor:
    info = torch.finfo(dtype)
    magnitudes = [math.inf, 0.0, info.tiny / 4, info.max, 1.0]
    return torch.tensor([math.nan, *magnitudes, *(-x for x in magnitudes)], dtype=torch.float64).to(dtype)


def _varied(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [at for at, tensor in enumerate(tensors) if tensor.is_floating_point() and tensor.numel()]


def with_special_pairs(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Every pair of special values at one place in the first two operands, over as many calls as that takes."""
    operands = _varied(tensors)[:2]
    if not operands:
        return
    kinds, room = len(special_values(torch.float32)), min(tensors[at].numel() for at in operands)
    for pairs in torch.arange(kinds ** len(operands)).split(room):
        varied = list(tensors)
        for place, at in enumerate(operands):
            varied[at] = tensors[at].clone(memory_format=torch.contiguous_format)
            varied[at].view(-1)[: len(pairs)] = special_values(varied[at].dtype)[pairs // kinds**place % kinds]
        yield varied


def with_one_special(tensors: Sequence[torch.Tensor], values: Sequence[float]) -> Iterator[list[torch.Tensor]]:
    """For operators that mix elements, where one special value would hide the next."""
    for at in _varied(tensors)[:1]:
        for value in values:
            varied = list(tensors)
            varied[at] = tensors[at].clone(memory_format=torch.contiguous_format)
            varied[at].view(-1)[varied[at].numel() // 2] = value
            yield varied


def nearby_sizes(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """Pairs of a dumped size and one to try in its place; the innermost axes come first."""
    sizes = [size for tensor in tensors for size in reversed(tensor.shape) if size >= _SMALLEST_VARIED_SIZE]
    for size in list(dict.fromkeys(sizes))[:3]:
        past_alignment = math.ceil(size / ALIGNMENT) * ALIGNMENT + 1
        for other in dict.fromkeys((size - 1, size + 1, past_alignment)):
            if other % ALIGNMENT:
                yield size, other


def resized(tensor: torch.Tensor, size: int, other: int) -> torch.Tensor:
    """Each axis of that size cut short, or continued from its start."""
    for axis, length in enumerate(tensor.shape):
        if length == size:
            tensor = tensor.index_select(axis, torch.arange(other) % size)
    return tensor
