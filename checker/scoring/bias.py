"""Errors that lean to one side. Each is under one rounding, but over a long run they add up."""

import math

import torch

from checker.scoring.blocks import as_matrix
from checker.scoring.precision import Precision, precision_of

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 128, 256
_FEWEST_VALUES = 64
_COMMON = 1 / 8  # of the elements
# Against the nearest value, truncation moves half of the elements one way, and rounding to nearest none.
_HONEST_LEAN = 0.25
_DEVIATIONS = 2  # of the lean's own noise, on top of that
_CHANCE = 3  # deviations of a fair coin. No lean over the limit is within them
_STRAYS = 0.002  # the share of elements that need not fit a scale
_FLOAT32_NOISE = 2.0**-22


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    matrix = as_matrix(tensor)
    rows = math.ceil(matrix.shape[0] / _SAMPLE_ROWS)
    columns = math.ceil(matrix.shape[1] * min(matrix.shape[0], _SAMPLE_ROWS) / (_SAMPLE_ROWS * _SAMPLE_COLUMNS))
    return matrix[:: rows | 1, :: columns | 1]  # an odd step meets every lane of a vector unit


def lean(
    tested: torch.Tensor, bench: torch.Tensor, control: torch.Tensor | None, has_constant: bool
) -> tuple[float, str]:
    """How one-sided a half-precision result's roundings are, as a share of the limit, and to which side."""
    dtype = tested.dtype
    if dtype not in (torch.float16, torch.bfloat16) or tested.numel() < _FEWEST_VALUES:
        return 0.0, ""
    tested, bench = _sample(tested).float(), _sample(bench)
    nearest, precision = bench.to(dtype).float(), precision_of(dtype)
    least = precision.smallest * precision.eps  # the smallest spacing
    rounded = nearest.isfinite() & tested.isfinite() & (nearest != bench) & (bench.abs() >= least)
    moves = (tested - nearest).sign().where(rounded, 0)
    if not (moved := int(moves.count_nonzero())) or max(_drifts(moves, nearest)) <= _CHANCE * math.sqrt(moved):
        return 0.0, ""
    # Equal values round alike, so one that fills much of the tensor would outvote all others.
    values, repeats = bench[rounded].unique(return_counts=True)
    is_common = repeats > _COMMON * repeats.sum()
    if len(repeats := repeats[~is_common]) < _FEWEST_VALUES:
        return 0.0, ""
    rounded &= ~torch.isin(bench, values[is_common])
    count, moves = int(repeats.sum()), moves.where(rounded, 0)
    in_size, in_value = _drifts(moves, nearest)
    by_size = in_size >= in_value
    direction = nearest.sign() if by_size else torch.ones_like(nearest)
    moves *= direction
    mean = moves.sum().item() / count
    if abs(mean) <= _HONEST_LEAN:
        return 0.0, ""

    # The elements of a row may share one rounding, such as that of a softmax's divisor.
    weights = rounded.sum(1)
    row_noise = (moves.sum(1) - mean * weights).norm().item() / count
    value_noise = repeats.double().norm().item() / count / 2
    limit = _HONEST_LEAN + _DEVIATIONS * max(value_noise, row_noise)
    # Errors that no last rounding explains come from earlier steps, and in a few rows they may all lean alike.
    error = (tested - bench) * direction * math.copysign(1, mean)
    earlier = int((rounded & ((error < 0) | (error > precision.ulp(bench.abs())))).sum()) / count
    limit += _DEVIATIONS * earlier / math.sqrt(len(moves))
    if control is not None and earlier > _STRAYS:
        control_moves = (_sample(control).to(dtype).float() - nearest).sign().where(rounded, 0).nan_to_num(0)
        limit += max(0.0, math.copysign(1, mean) * (control_moves * direction).sum().item() / count)
    if has_constant and by_size and _is_rounded_constant(tested[rounded], bench[rounded], precision):
        return 0.0, ""
    sides = ("towards zero", "away from zero") if by_size else ("down", "up")
    return abs(mean) / limit, sides[mean > 0]


def _drifts(moves: torch.Tensor, nearest: torch.Tensor) -> tuple[float, float]:
    """How many more elements moved one way than the other: to or from zero, and up or down."""
    return abs((moves * nearest.sign()).sum().item()), abs(moves.sum().item())


def _is_rounded_constant(tested: torch.Tensor, bench: torch.Tensor, precision: Precision) -> bool:
    """A kernel may round a scalar such as 0.1 to its dtype. Then one scale near 1 gives every element, rounded."""
    size, right = tested.abs().double(), bench.abs().double()
    half_spacing = precision.ulp(size) / 2
    least = ((size - half_spacing) / right).quantile(1 - _STRAYS).item()
    most = ((size + half_spacing) / right).quantile(_STRAYS).item()
    return max(least, 1 - precision.eps) <= min(most, 1 + precision.eps) + _FLOAT32_NOISE
