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
    return gapped(tensor) if arranged.is_contiguous() else arranged


def gapped(tensor: torch.Tensor) -> torch.Tensor:
    return spaced(tensor.contiguous())[..., 0] if tensor.numel() > 1 else tensor


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    """With its last two axes swapped in memory, or with gaps where there are not two."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1][-2:]
    if len(axes) < 2:
        return gapped(tensor)
    swapped = tensor.transpose(*axes)
    return swapped.squeeze().contiguous().view(swapped.shape).transpose(*axes)  # a matrix is copied fastest


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Images and volumes, for which kernels have a path of their own. Any other tensor is returned as it is."""
    if tensor.dim() not in (4, 5) or tensor.shape[1] == 1 or tensor.shape[2:].numel() == 1:
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
