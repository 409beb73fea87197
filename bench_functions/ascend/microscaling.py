"""The MX formats of Ascend 950: blocks of 32 values in FP8 or FP4, which share a power of two as their scale.

A scale is stored as its exponent plus 127. Along the quantised axis the scales stand in pairs, on a last axis of 2.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.api import Kind, Table, Unsupported
from bench_functions.arguments import at_least_single
from bench_functions.ascend.formats import Format, format_of, quantised
from bench_functions.ascend.quantisers import block_peaks, normalised, per_element
from bench_functions.ascend.rows import Open, open_row, partly, share_out, spans, unjudged
from bench_functions.fusion.norms import adding, summed

BLOCK = 32
_FLOAT4 = "float4_e2m1fn_x2"
_BIAS, _NOT_A_NUMBER = 127, 255
_FUSED_PRECISION = 2.0**-7  # a fused kernel may store two steps in bfloat16
_PAST_A_TIE = 1 + 2.0**-20  # moves only ties, since the inputs have at most 11 bits


def paired(codes: Tensor, axis: int) -> Tensor:
    lines = codes.movedim(axis, -1)
    pairs = functional.pad(lines, (0, lines.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return pairs.movedim(-2, axis % codes.dim())


def mx_factors(scales: Tensor, axis: int, length: int) -> Tensor:
    """The factor of each element, from stored scales. `axis` is -1 or -2, as in the tensor that they scale."""
    factors = scales.double() if scales.is_floating_point() else torch.exp2(scales.double() - _BIAS)
    return per_element(factors.movedim(-1, axis).flatten(axis - 1, axis), BLOCK, axis, length)


def group_scales(groups: list[slice]) -> Iterator[slice]:
    """Where the scales of each group lie. Each group has room for one more pair."""
    for number, rows in enumerate(groups):
        start = rows.start // (2 * BLOCK) + number
        yield slice(start, start + math.ceil((rows.stop - rows.start) / (2 * BLOCK)))


def _codes(peaks: Tensor, to: Format, scale_alg: int) -> Tensor:
    """The first way rounds the exponent down, so that a peak may saturate. The second rounds it up."""
    if scale_alg not in (0, 1):
        raise Unsupported(f"the reference does not cover scale_alg {scale_alg}")
    if scale_alg:
        mantissa, exponent = (peaks / to.highest).frexp()
        exponent = exponent - (mantissa == 0.5).int()
    else:
        exponent = peaks.frexp().exponent - math.frexp(to.highest)[1]
    codes = (exponent + _BIAS).clamp(0, _NOT_A_NUMBER).masked_fill(peaks == 0, 0)
    return codes.masked_fill(~peaks.isfinite(), _NOT_A_NUMBER).to(torch.uint8)


def _elements(x: Tensor, codes: Tensor, to: Format, round_mode: str, size: Any = 0, precision: float = 0) -> Open:
    """Division by a power of two is exact, so by default no element may differ."""
    if round_mode not in ("rint", "round"):
        raise Unsupported(f"the reference does not cover round_mode {round_mode!r}")
    factors = torch.exp2(_BIAS - codes.to(x.dtype)).masked_fill(codes == _NOT_A_NUMBER, torch.nan)
    return quantised(x * factors * (_PAST_A_TIE if round_mode == "round" else 1), to, size * factors, precision)


def mx_quant(
    x: Tensor,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: Any = _FLOAT4,
    block_size: int = BLOCK,
    scale_alg: int = 0,
    max_low_bound: float = 0,
) -> tuple[Open, Tensor]:
    if max_low_bound:
        raise Unsupported("the reference does not cover max_low_bound")
    to = format_of(dst_type)
    codes = _codes(block_peaks(at_least_single(x), block_size, axis), to, scale_alg)
    return _elements(at_least_single(x), per_element(codes, block_size, axis, x.shape[axis]), to, round_mode), paired(
        codes, axis
    )


def mx_quant_both_ways(x: Tensor, **how: Any) -> tuple[Any, ...]:
    return *mx_quant(x, -1, **how), *mx_quant(x, -2, **how)


def block_mx_quant(x: Tensor, round_mode: str = "rint", dst_type: Any = _FLOAT4, scale_alg: int = 0) -> tuple[Any, ...]:
    """Square blocks, whose scales are given in the forms for both axes."""
    to = format_of(dst_type)
    codes = _codes(block_peaks(block_peaks(at_least_single(x), BLOCK, -1), BLOCK, -2), to, scale_alg)
    by_row, by_column = per_element(codes, BLOCK, -2, x.shape[-2]), per_element(codes, BLOCK, -1, x.shape[-1])
    values = _elements(at_least_single(x), per_element(by_row, BLOCK, -1, x.shape[-1]), to, round_mode)
    return values, paired(by_row, -1), paired(by_column, -2)


def grouped_mx_quant(
    x: Tensor, group_index: Tensor, round_mode: str = "rint", dst_type: Any = torch.float8_e5m2, scale_alg: int = 0
) -> tuple[Open, Open]:
    """Along the rows, with blocks that start afresh in each group."""
    to, groups = format_of(dst_type), spans(group_index)
    scales = x.new_zeros(len(x) // (2 * BLOCK) + len(groups), x.shape[1], 2, dtype=torch.uint8)
    everywhere, written = torch.zeros_like(x, dtype=torch.uint8), x.new_zeros(len(scales), dtype=torch.bool)
    for rows, place in zip(groups, group_scales(groups), strict=True):
        if rows.stop > rows.start:
            codes = _codes(block_peaks(at_least_single(x[rows]), BLOCK, 0), to, scale_alg)
            everywhere[rows] = per_element(codes, BLOCK, 0, rows.stop - rows.start)
            scales[place], written[place] = paired(codes, 0), True
    return _elements(at_least_single(x), everywhere, to, round_mode), partly(scales, written)


def computed_mx_quant(
    y: Tensor, to: Format, size: Any = 0, scale_alg: int = 0, round_mode: str = "rint"
) -> tuple[Open, Open]:
    """Of values that the kernel computes, and so has only to its precision.

    A block whose peak is next to a step of the scale may have either scale, so its elements are not judged.
    """
    reach = _FUSED_PRECISION * (y.abs() + size)
    low, codes, high = (_codes(block_peaks(y.abs() + side * reach, BLOCK, -1), to, scale_alg) for side in (-1, 0, 1))
    values = _elements(y, per_element(codes, BLOCK, -1, y.shape[-1]), to, round_mode, size, _FUSED_PRECISION)
    certain = per_element(low == high, BLOCK * to.bits // 8, -1, values.usual.shape[-1])
    low, codes, high = (paired(part, -1) for part in (low, codes, high))

    def settle(given: Tensor) -> Tensor:
        found = given.to(torch.float8_e8m0fnu).view(torch.uint8) if given.is_floating_point() else given
        return codes.where((low <= found) & (found <= high), found)

    return partly(values, certain), Open(codes, settle)


def rms_norm_mx_quant(
    x: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6, dst_type: Any = _FLOAT4, **how: Any
) -> tuple[Open, ...]:
    """The norm's factor comes last, and is written only for training."""
    y, size, factor = normalised(x, gamma, beta, epsilon)
    return *computed_mx_quant(y, format_of(dst_type), size, **how), unjudged(factor.new_empty(0))


def add_rms_norm_mx_quant(x1: Tensor, x2: Tensor, stored_as: Any = None, **how: Any) -> tuple[Any, ...]:
    total = summed(x1, x2, stored_as)
    values, scales, factor = rms_norm_mx_quant(total, **how)
    return values, total.to(x1.dtype), scales, factor


def _groups_cover_rows(generator: Generator, x: Tensor, group_index: Tensor, **_: Any) -> None:
    share_out(group_index, len(x), generator)


_ONE_INPUT = "input as x, *, dst_type_max: ignored"  # it serves scale_alg 2 alone
TABLE: Table = {
    "NPU.npu_dynamic_mx_quant": open_row(mx_quant, _ONE_INPUT, Kind.POINTWISE),
    "NPU.npu_dynamic_mx_quant_with_dual_axis": open_row(mx_quant_both_ways, _ONE_INPUT, Kind.POINTWISE),
    "NPU.npu_dynamic_block_mx_quant": open_row(block_mx_quant, _ONE_INPUT, Kind.POINTWISE),
    "NPU.npu_grouped_dynamic_mx_quant": open_row(
        grouped_mx_quant,
        "x, group_index, *, blocksize: ignored, dst_type_max: ignored",
        Kind.POINTWISE,
        _groups_cover_rows,
    ),
    "NPU.npu_rms_norm_dynamic_mx_quant": open_row(rms_norm_mx_quant, "x, gamma", Kind.ROWWISE),
    "NPU.npu_add_rms_norm_dynamic_mx_quant": adding(
        add_rms_norm_mx_quant, partial(open_row, signature="x1, x2, gamma", kind=Kind.ROWWISE)
    ),
}
