"""The same values in another arrangement in memory."""

import math

import torch


def axis_order(strides: tuple[int, ...]) -> list[int]:
    """The axes from the slowest in memory to the fastest."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def spaced(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with one more axis, whose first slice is this one and whose second must never be read."""
    return torch.stack([tensor, torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0)], dim=-1)


def with_strides_like(tensor: torch.Tensor, strides: tuple[int, ...] | None) -> torch.Tensor:
    """Its axes in the recorded order, or with gaps where that order is the usual one."""
    if strides is None or len(strides) != tensor.dim() or tensor.numel() < 2 or 0 in strides:
        return tensor
    order = axis_order(strides)
    arranged = tensor.permute(order).contiguous().permute(inverse(order))
    return spaced(tensor)[..., 0] if arranged.is_contiguous() else arranged


def non_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """A transposed view, or one with gaps where there are not two axes to swap."""
    if tensor.numel() < 2:
        return tensor
    if not tensor.is_contiguous():
        return tensor.contiguous()
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1][-2:]
    if len(axes) < 2:
        return spaced(tensor)[..., 0]
    return tensor.transpose(*axes).contiguous().transpose(*axes)
