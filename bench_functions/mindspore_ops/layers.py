"""Convolution, pooling, normalisation and resampling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.api import Api, Arguments, Reading, Recorded, Table
from bench_functions.arguments import INPUT, Arg, is_integer
from bench_functions.mindspore_ops.rows import like, plain, redefined, same, spread
from bench_functions.mint.adapters import adapted, constant, wide


def _padded(input: Tensor, sides: Any) -> Tensor:
    """`sides` holds before and after for each spatial axis, first axis first."""
    return functional.pad(input, [side for at in range(len(sides), 0, -2) for side in sides[at - 2 : at]])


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
            total = max((math.ceil(size / step) - 1) * step + gap * (kernel - 1) + 1 - size, 0)
            sides += (total // 2, total - total // 2)
    if sides[::2] != sides[1::2]:
        input, sides = _padded(input, sides), (0,) * len(sides)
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

    def window_sums(padded: Tensor) -> Tensor:
        padded = _padded(padded, overhang)
        for dim, (width, step) in enumerate(zip(kernel, stride, strict=True), 2):
            padded = padded.unfold(dim, width, step).sum(-1)
        return padded

    counted = _padded(input.new_ones(1, 1, *input.shape[2:]), sides)
    counts = window_sums(torch.ones_like(counted) if count_include_pad else counted)
    return window_sums(_padded(input, sides)) / (divisor_override or counts)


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


def batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    running = (None, None) if training else (running_mean.detach(), running_var.detach())
    mean, variance, scale, shift = (None if part is None else part.to(input.dtype) for part in (*running, weight, bias))
    return torch.batch_norm(input, scale, shift, mean, variance, training, momentum, eps, False)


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


def col2im(input: Tensor, output_size: Any, kernel_size: Any, dilation: Any, padding_value: Any, stride: Any) -> Tensor:
    return fold(input, output_size, kernel_size, dilation, padding_value, stride)


def unfold(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    sizes = (spread(size, 2) for size in (kernel_size, dilation, padding, stride))
    return functional.unfold(input.double() if is_integer(input) else input, *sizes).to(input.dtype)


def embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return functional.embedding(input, weight.clone(), *args, **kwargs)  # max_norm writes to the weight


def affine_grid(theta: Tensor, size: Any, align_corners: bool = False) -> Tensor:
    return functional.affine_grid(theta, list(plain(size)), align_corners)


def _fractional_max_pool(name: str) -> Api:
    """The regions are drawn at random unless the call says where they lie, so a replay says it."""
    samples = Arg(5, "_random_samples")

    def restore(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
        if samples(arguments) is not None:
            return [Reading(arguments)]
        input, rank = INPUT(arguments), int(name[-2])
        fixed = Arguments(list(arguments.args), dict(arguments.kwargs))
        samples.set(fixed, input.new_full((*(1, *input.shape[:-rank])[-2:], rank), 0.3125))
        return [Reading(fixed, "the random pooling regions are fixed", replay_only=True)]

    return adapted(like(name), constant(samples), restore=restore)


def _recorded_size(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
    """The size is a tensor, of which statistics do not tell which element is the height."""
    size = Arg(1, "output_size")
    if recorded and torch.is_tensor(size(arguments)):
        size.set(arguments, size(arguments).new_tensor(recorded[0].shape[-2:]))
    return [Reading(arguments)]


_CONV = like("conv2d", conv)
_AVERAGE = like("avg_pool2d", avg_pool)

TABLE: Table = {
    **same(
        """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        adaptive_max_pool1d conv_transpose2d grid_sample group_norm layer_norm lp_pool1d lp_pool2d max_pool3d"""
    ),
    **{f"max_unpool{rank}d": adapted(like(f"max_unpool{rank}d"), wide(Arg(1, "indices"))) for rank in (1, 2, 3)},
    **{f"fractional_max_pool{rank}d": _fractional_max_pool(f"fractional_max_pool{rank}d") for rank in (2, 3)},
    **{f"conv{rank}d": _CONV for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": _AVERAGE for rank in (1, 2, 3)},
    **redefined(
        affine_grid=affine_grid,
        batch_norm=batch_norm,
        embedding=embedding,
        interpolate=interpolate,
        max_pool2d=max_pool2d,
        unfold=unfold,
    ),
    "bias_add": like("add", lambda input, bias: input + bias.reshape(-1, *[1] * (input.ndim - 2))),
    "bidense": like("bilinear"),
    "col2im": like("fold", col2im, restore=_recorded_size),
    "fold": like("fold", fold, restore=_recorded_size),
    "dense": like("linear", dense),
    "lrn": like("local_response_norm", lrn),
    "upsample": like("interpolate", interpolate),
}
