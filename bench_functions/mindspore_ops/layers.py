"""Convolution, pooling, normalisation and resampling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.adapters import adapted, as_int64, detached, respelled
from bench_functions.api import Arguments, Reading, Recorded, Table
from bench_functions.arguments import Arg, at_least_single, by_channel, is_integer, plain, spread, store
from bench_functions.pytorch import TORCH, redefined, same
from bench_functions.pytorch.nn import RANDOM_SAMPLES


def padded(input: Tensor, sides: Any, value: float = 0) -> Tensor:
    """`sides` holds before and after for each spatial axis, first axis first."""
    return functional.pad(input, [side for at in range(len(sides), 0, -2) for side in sides[at - 2 : at]], value=value)


def same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    """Before and after one axis, for the mode "same"."""
    total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
    return total // 2, total - total // 2


def _sides(padding: Any, rank: int) -> tuple[int, ...]:
    amounts = spread(padding, rank)
    return amounts if len(amounts) == 2 * rank else tuple(amount for amount in amounts for _ in range(2))


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    pad_mode: str = "valid",
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    rank = weight.ndim - 2
    stride, dilation = spread(stride, rank)[-rank:], spread(dilation, rank)[-rank:]
    sides = _sides(padding, rank)
    if pad_mode == "same":
        sides = ()
        for size, kernel, step, gap in zip(input.shape[2:], weight.shape[2:], stride, dilation, strict=True):
            sides += same_padding(size, gap * (kernel - 1) + 1, step)
    if sides[::2] != sides[1::2]:
        input, sides = padded(input, sides), (0,) * len(sides)
    return getattr(functional, f"conv{rank}d")(input, weight, bias, stride, sides[::2], dilation, groups)


def avg_pool(
    input: Tensor,
    kernel_size: Any = 1,
    stride: Any = 1,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
) -> Tensor:
    """Unlike torch's, the padding may differ between sides and exceed half the kernel."""
    rank = input.ndim - 2
    kernel, stride, sides = spread(kernel_size, rank)[-rank:], spread(stride, rank)[-rank:], _sides(padding, rank)
    # With ceil_mode the last window may hang over the padding, but starts before the input ends.
    overhang: list[int] = []
    for size, width, step, before, after in zip(input.shape[2:], kernel, stride, sides[::2], sides[1::2], strict=True):
        spare = size + before + after - width
        last = math.ceil(spare / step) * step
        overhang += [0, last - spare if ceil_mode and last < size + before else 0]

    def window_sums(image: Tensor) -> Tensor:
        image = padded(image, overhang)
        for dim, (width, step) in enumerate(zip(kernel, stride, strict=True), 2):
            image = image.unfold(dim, width, step).sum(-1)
        return image

    counted = padded(input.new_ones(1, 1, *input.shape[2:]), sides)
    counts = window_sums(torch.ones_like(counted) if count_include_pad else counted)
    return window_sums(padded(input, sides)) / (divisor_override or counts)


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    return_indices: bool = False,
    ceil_mode: bool = False,
) -> Any:
    pair = functional.max_pool2d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)
    return pair if return_indices else pair[0]


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    output = functional.interpolate(input, size, scale_factor, mode, align_corners or None, recompute_scale_factor)
    if mode != "bicubic" or align_corners:
        return output
    rows, columns = (_cubic_weights(input, dim, output.shape[dim]) for dim in (-2, -1))
    return rows @ input @ columns.T


def _cubic_weights(input: Tensor, dim: int, count: int) -> Tensor:
    """Keys' kernel with a = -0.5 where torch has -0.75, and with no weight on pixels beyond the edge."""
    size = input.shape[dim]
    centres = (torch.arange(count).to(input).unsqueeze(1) + 0.5) * size / count - 0.5
    gap = (centres - torch.arange(size).to(input)).abs().clamp(max=2)
    weights = torch.where(gap < 1, (1.5 * gap - 2.5) * gap**2 + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2)
    return weights / weights.sum(1, keepdim=True)


def batch_norm_with_statistics(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the variance that were used. The running variance takes the unbiased one."""
    wide, count = at_least_single(input), input.numel() // max(len(running_mean), 1)
    mean, variance = (torch.zeros_like(x) if training else x.detach() for x in (running_mean, running_var))
    mean, variance = mean.to(wide.dtype), variance.to(wide.dtype)
    scale, shift = (None if x is None else x.to(wide.dtype) for x in (weight, bias))
    output = torch.batch_norm(wide, scale, shift, mean, variance, training, 1.0, eps, False).to(input.dtype)
    if training:
        variance = variance if count > 1 else torch.zeros_like(variance)
        store(running_mean, (1 - momentum) * running_mean + momentum * mean)
        store(running_var, (1 - momentum) * running_var + momentum * variance)
        variance = variance * (count - 1) / count
    return output, mean, variance


def lrn(
    input: Tensor,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    norm_region: str = "ACROSS_CHANNELS",
) -> Tensor:
    size = 2 * depth_radius + 1
    return functional.local_response_norm(input, size, alpha * size, beta, bias)


def dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = input @ weight.t()
    return product if bias is None else product + bias


def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    sizes = (spread(size, 2) for size in (output_size, kernel_size, dilation, padding, stride))
    return functional.fold(input.flatten(1, -2), *sizes)


def unfold(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    sizes = (spread(size, 2) for size in (kernel_size, dilation, padding, stride))
    return functional.unfold(input.double() if is_integer(input) else input, *sizes).to(input.dtype)


def affine_grid(theta: Tensor, size: Any, align_corners: bool = False) -> Tensor:
    return functional.affine_grid(theta, list(plain(size)), align_corners)


def _recorded_size(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
    """The size is a tensor, of which statistics do not tell which element is the height."""
    size = Arg(1, "output_size")
    if recorded and torch.is_tensor(size(arguments)):
        size.set(arguments, size(arguments).new_tensor(recorded[0].shape[-2:]))
    return [Reading(arguments)]


_FOLD = TORCH["fold"].derive(fold, restore=_recorded_size)

TABLE: Table = {
    **same(
        """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        adaptive_max_pool1d conv_transpose2d embedding grid_sample group_norm layer_norm lp_pool1d lp_pool2d
        max_pool3d"""
    ),
    **{f"max_unpool{rank}d": adapted(TORCH[f"max_unpool{rank}d"], as_int64(Arg(1, "indices"))) for rank in (1, 2, 3)},
    **{
        name: adapted(TORCH[name], detached(RANDOM_SAMPLES))
        for name in ("fractional_max_pool2d", "fractional_max_pool3d")
    },
    **{f"conv{rank}d": TORCH["conv2d"].derive(conv) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": TORCH["avg_pool2d"].derive(avg_pool) for rank in (1, 2, 3)},
    **redefined(
        affine_grid=affine_grid,
        batch_norm=lambda *args, **kwargs: batch_norm_with_statistics(*args, **kwargs)[0],
        interpolate=interpolate,
        max_pool2d=max_pool2d,
        unfold=unfold,
    ),
    "bias_add": TORCH["add"].derive(lambda input, bias: input + by_channel(bias, input)),
    "bidense": TORCH["bilinear"],
    "col2im": respelled(_FOLD, "*args, padding_value as padding"),
    "fold": _FOLD,
    "dense": TORCH["linear"].derive(dense),
    "lrn": TORCH["local_response_norm"].derive(lrn),
    "upsample": TORCH["interpolate"].derive(interpolate),
}
