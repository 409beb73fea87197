"""Quantisation, alone and after a norm or SwiGLU."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import Arg, at_least_single
from bench_functions.ascend.formats import INT4, format_of, per_token, quantised, scaled_to_fit, with_numbered_dtype
from bench_functions.ascend.rows import Open, leading, near, of_vllm, open_row, share_out, signed_row, spans, unjudged
from bench_functions.fusion.norms import adding, rms_norm, summed
from bench_functions.pytorch import TORCH

_TWO_BFLOAT16_ROUNDINGS = 2.0**-7


def quantize(
    x: Tensor, scales: Tensor, dtype: Any, zero_points: Tensor | None = None, axis: int = 1, div_mode: bool = True
) -> Open:
    """When it multiplies, every axis but -2 means the last."""
    axis = axis if div_mode or axis == -2 else -1

    def along(factors: Tensor) -> Tensor:
        return (
            at_least_single(factors).reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
            if factors.numel() > 1
            else factors
        )

    scaled = at_least_single(x) / along(scales) if div_mode else at_least_single(x) * along(scales)
    shift = 0 if zero_points is None else along(zero_points)
    return quantised(scaled + shift, format_of(dtype), scaled.abs() if zero_points is not None else 0)


def by_group(factors: Tensor, groups: Tensor | None, rows: int, counts: bool = False) -> Tensor:
    """A row of factors for each token, from one for each group."""
    if groups is None:
        return factors.reshape(-1)
    ends = groups.cumsum(0) if counts else groups
    owners = torch.bucketize(torch.arange(rows, device=ends.device), ends, right=True)
    return factors.reshape(len(ends), -1)[owners.clamp(max=len(ends) - 1)]


def dynamic_quant(
    x: Tensor,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Any = torch.int8,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0,
) -> tuple[Open, Tensor]:
    if quant_mode not in ("pertoken", "pertensor") or dst_type_max:
        raise Unsupported("the reference covers scales per token or per tensor, for the format's whole range")
    x = at_least_single(x)
    if smooth_scales is not None:
        x = (x.flatten(0, -2) * by_group(smooth_scales, group_index, x.shape[:-1].numel())).view(x.shape)
    if quant_mode == "pertoken":
        return per_token(x, format_of(dst_type))
    return scaled_to_fit(x, x.abs().amax().reshape(1), format_of(dst_type))


def _groups_cover_tokens(generator: Generator, x: Tensor, group_index: Tensor | None = None, **named: Any) -> None:
    if group_index is not None:
        share_out(group_index, x.shape[:-1].numel(), generator, named.get("counts", False))


def block_peaks(x: Tensor, size: int, axis: int) -> Tensor:
    """The largest magnitude of each block along an axis. The last block may be short."""
    lines = x.abs().movedim(axis, -1)
    return functional.pad(lines, (0, -lines.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1).movedim(-1, axis)


def per_element(blocks: Tensor, size: int, axis: int, length: int) -> Tensor:
    """A value for each element, from one for each block."""
    return blocks.repeat_interleave(size, axis).narrow(axis, 0, length)


def dynamic_block_quant(
    x: Tensor,
    min_scale: float = 0,
    dst_type: Any = torch.int8,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0,
) -> tuple[Open, Tensor]:
    if min_scale or dst_type_max:
        raise Unsupported("the vendor's pages disagree on a limit to the scale")
    peaks, to = (
        block_peaks(block_peaks(at_least_single(x), col_block_size, -1), row_block_size, -2),
        format_of(dst_type),
    )
    everywhere = per_element(per_element(peaks, col_block_size, -1, x.shape[-1]), row_block_size, -2, x.shape[-2])
    return scaled_to_fit(at_least_single(x), everywhere, to)[0], peaks / to.highest


def kronecker_quant(
    x: Tensor, left: Tensor, right: Tensor, clip_ratio: float = 1, dst_dtype: Any = torch.int32
) -> tuple[Open, Open]:
    """The kernel stores both products in the input's dtype, which shows in the float32 scale too."""
    if format_of(dst_dtype).dtype != torch.int32:
        raise Unsupported("the reference covers int4 results")
    product = at_least_single(left) @ (at_least_single(x) @ at_least_single(right))
    peaks = product.abs().amax((1, 2), keepdim=True)
    values, scales = scaled_to_fit(product, peaks * clip_ratio, INT4, peaks, _TWO_BFLOAT16_ROUNDINGS / 2)
    return values, near(scales.flatten(), scales.flatten() * _TWO_BFLOAT16_ROUNDINGS)


def normalised(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> tuple[Tensor, Any, Tensor]:
    """An unrounded RMSNorm, the size of the terms that may cancel in it, and its factor."""
    y, factor = rms_norm(at_least_single(x), gamma, epsilon)
    return (y, 0, factor) if beta is None else (y + beta, y.abs(), factor)


def add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6, stored_as: Any = None
) -> tuple[Tensor, ...]:
    total = summed(x1, x2, stored_as)
    y, _, factor = normalised(total, gamma, beta, epsilon)
    return y.to(x1.dtype), factor, total.to(x1.dtype)


def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales: Tensor,
    zero_points: Tensor | int = 0,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: Any = torch.int8,
    stored_as: Any = None,
) -> tuple[Any, ...]:
    total = summed(x1, x2, stored_as)
    y, size, _ = normalised(total, gamma, beta, epsilon)
    factors = 1 / at_least_single(scales) if div_mode else scales
    values = quantised(y * factors + zero_points, format_of(dst_type), size * factors.abs() + abs(zero_points))
    return values, unjudged(values.usual), total.to(x1.dtype)


def rms_norm_dynamic_quant(
    x: Tensor,
    gamma: Tensor,
    smooth_scale: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    y_dtype: Any = torch.int8,
) -> tuple[Open, Tensor]:
    y, size, _ = normalised(x, gamma, beta, epsilon)
    smooth = 1 if smooth_scale is None else smooth_scale
    return per_token(y * smooth, format_of(y_dtype), size * abs(smooth))


def add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    output_mask: Sequence[bool] = (),
    stored_as: Any = None,
    **norm: Any,
) -> tuple[Any, ...]:
    """One norm, quantised in up to two ways."""
    total = summed(x1, x2, stored_as)
    wanted = output_mask or (True, smooth_scale1 is not None and smooth_scale2 is not None)
    ways: list[Sequence[Any]] = []
    for smooth, is_wanted in zip((smooth_scale1, smooth_scale2), wanted, strict=True):
        values, scales = rms_norm_dynamic_quant(total, smooth_scale=smooth, **norm)
        unused = (values.usual.new_zeros(()), scales.new_zeros(())) if output_mask else (values.usual, scales)
        ways.append((values, scales) if is_wanted else list(map(unjudged, unused)))
    return ways[0][0], ways[1][0], total.to(x1.dtype), ways[0][1], ways[1][1]


def gated(x: Tensor, gate_first: bool = True, limit: float = 0, alpha: float = 1, bias: float = 0) -> Tensor:
    """SwiGLU. A limit of 0 is none."""
    gate, value = x.chunk(2, -1)[:: 1 if gate_first else -1]
    if limit > 0:
        gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (value + bias)


def dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | int = 0,
    quant_scale: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = True,
    quant_mode: int = 0,
    swiglu_mode: int = 0,
    clamp_limit: float = 0,
    glu_alpha: float = 1,
    glu_bias: float = 0,
    counts: bool = True,
    interleaves: bool = False,
) -> tuple[Open, Open]:
    """In `swiglu_mode` 1 CANN's kernel `interleaves` gates and values, and vllm-ascend's takes halves."""
    if quant_mode != 1:
        raise Unsupported("the reference covers dynamic quantisation")
    rows = at_least_single((x + bias).flatten(0, -2))
    if weight_scale is not None:
        rows = rows * by_group(weight_scale, group_index, len(rows), counts)
    if activation_scale is not None:
        rows = rows * activation_scale.reshape(-1, 1)
    if swiglu_mode == 1 and interleaves:
        rows, activate_left = torch.cat([rows[:, 0::2], rows[:, 1::2]], 1), True
    y = gated(rows, activate_left, clamp_limit, glu_alpha, glu_bias) if swiglu_mode else gated(rows, activate_left)
    if quant_scale is not None:
        y = y * by_group(quant_scale, group_index, len(rows), counts)
    written = len(rows) if group_index is None else spans(group_index, counts)[-1].stop
    values, scales = per_token(y.unflatten(0, x.shape[:-1]))
    return leading(values, written), leading(scales, written)


def _int4_range(_: Generator, weight: Tensor) -> None:
    weight.clamp_(-8, 7)


def _packing(row: Api) -> Api:
    """msprobe loses a dtype argument, and the first output's stands in for it. A narrower int32 output holds int4."""

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> Iterable[Reading]:
        tensors = arguments.tensors
        if recorded and recorded[0].shape[-1:] != tensors[0].shape[-1:]:
            arguments = arguments.with_tensors(tensors, lambda x: torch.quint4x2 if x is torch.int32 else x)
        return row.readings(arguments, recorded)

    return row.derive(restore=restore)


_CAST = with_numbered_dtype(TORCH["to"].derive(lambda x, dtype: x.to(dtype)), Arg(1, "dtype"))

TABLE: Table = {
    **dict.fromkeys(("NPU.npu_dtype_cast", "NPU._npu_dtype_cast"), _CAST),
    "NPU.npu_quantize": _packing(
        open_row(quantize, "input as x, scales, zero_points, dtype, axis, div_mode", Kind.POINTWISE)
    ),
    "NPU.npu_dynamic_quant": _packing(open_row(dynamic_quant, "input as x", Kind.POINTWISE, _groups_cover_tokens)),
    "NPU.npu_dynamic_block_quant": open_row(dynamic_block_quant, "x, *, round_mode: ignored", Kind.POINTWISE),
    "NPU.npu_kronecker_quant": open_row(
        kronecker_quant, "x, kronecker_p1 as left, kronecker_p2 as right, clip_ratio, dst_dtype, dst_type_max: ignored"
    ),
    "NPU.npu_convert_weight_to_int4pack": signed_row(
        lambda weight: INT4.encoded(weight), "weight, inner_k_tiles: ignored", Kind.EXACT, _int4_range
    ),
    "NPU.npu_add_rms_norm_quant": adding(
        add_rms_norm_quant,
        partial(
            open_row,
            signature="x1, x2, gamma, scales1 as scales, zero_points1 as zero_points, beta, scales2: unsupported, "
            "zero_points2: unsupported, *, axis: ignored",
            kind=Kind.ROWWISE,
        ),
    ),
    "NPU.npu_add_rms_norm_dynamic_quant": _packing(
        adding(add_rms_norm_dynamic_quant, partial(open_row, signature="x1, x2, gamma", kind=Kind.ROWWISE))
    ),
    "NPU.npu_dequant_swiglu_quant": open_row(
        dequant_swiglu_quant,
        "x, *, activate_left=False, clamp_limit=7.0, glu_alpha=1.702, glu_bias=1.0, counts=True, interleaves=True, "
        "quant_offset: unsupported, dst_type: unsupported, round_mode: unsupported, activate_dim: unsupported",
        Kind.ROWWISE,
        _groups_cover_tokens,
    ),
    **of_vllm(
        npu_gemma_rms_norm=signed_row(rms_norm, "x, gamma, epsilon, *, offset=1.0", Kind.ROWWISE),
        npu_add_rms_norm_bias=adding(
            add_rms_norm_bias, partial(signed_row, signature="x1, x2, gamma, beta, epsilon", kind=Kind.ROWWISE)
        ),
        npu_rms_norm_dynamic_quant=open_row(
            rms_norm_dynamic_quant, "x, gamma, smooth_scale, beta, epsilon", Kind.ROWWISE
        ),
        npu_dequant_swiglu_quant=open_row(
            dequant_swiglu_quant, "x, *, quant_offset: unsupported, counts=True", Kind.ROWWISE, _groups_cover_tokens
        ),
    ),
}
