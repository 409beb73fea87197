"""What the dumped statistics say of a tensor, given how the dumpers compute them."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from checker.dump.dtypes import EPSILONS, FLOAT_MAXIMA, INTEGER_RANGES
from checker.dump.model import TensorSpec
from checker.judge.statistics.bounds import DRIFT, MAX, MEAN, MIN, RMS, Bounds, Precision

WHOLE_RANGES = {"bool": (0, 1), **INTEGER_RANGES}
# What an element may lose near 0. Accelerators flush subnormal float32 and bfloat16 values, but not those of float16.
_TINY = {"float16": 2.0**-23, "bfloat16": 2.0**-125, "float32": 2.0**-125}
DTYPES = {*WHOLE_RANGES, *_TINY, "float64"}
# Of one step of a kernel, in units of eps. A result takes at least two, so it may be further off than the error budget
# allows: statistics accuse only beyond doubt.
_STEP_ERRORS = {"float16": 2, "bfloat16": 2, "float32": 64}
_ONE_ROUNDING = 0.51  # to the nearest, perhaps by way of float32


def _measured_in(dtype: str) -> str:
    """msprobe casts integers and float64 to float32, and takes other floats as they are."""
    return dtype if dtype in _TINY else "float32"


def precision_of(dtypes: Collection[str], exact: bool) -> Precision:
    """The lowest among a call's tensors, since mixed precision casts its inputs after the dumper has seen them."""
    floats = {_measured_in(dtype) for dtype in dtypes if dtype not in WHOLE_RANGES}
    if not floats:
        return Precision(EPSILONS["float32"], 0.0, FLOAT_MAXIMA["float32"])
    return Precision(
        max(EPSILONS[dtype] * (_ONE_ROUNDING if exact else _STEP_ERRORS[dtype]) for dtype in floats),
        max(_TINY[dtype] for dtype in floats),
        min(FLOAT_MAXIMA[dtype] for dtype in floats),
    )


def table_of(specs: Sequence[TensorSpec]) -> tuple[np.ndarray, np.ndarray]:
    """A row of statistics for each tensor, and which of them are missing."""
    flat: list[float | None] = []
    for spec in specs:
        flat += (spec.min, spec.max, spec.mean, spec.norm) if spec.is_measured else (None, None, None, None)
    values = np.array(flat, float)
    missing = np.isnan(values)
    missing[missing] = [flat[at] is None for at in np.flatnonzero(missing).tolist()]
    return values.reshape(-1, 4), missing.reshape(-1, 4)


def recorded(spec: TensorSpec, table: np.ndarray, absent: np.ndarray, precision: Precision) -> Bounds:
    """Of a tensor like this one in each of several calls. Its own statistics are the middle of each interval."""
    dtype, values, missing = _measured_in(spec.dtype), table.T.copy(), absent.T
    count, eps, tiny, largest = math.prod(spec.shape), EPSILONS[dtype], _TINY[dtype], FLOAT_MAXIMA[dtype]
    is_nan = np.isnan(values) & ~missing
    peak, norm = np.maximum(-values[MIN], values[MAX]), np.abs(values[RMS])

    # Some devices leave a NaN out of Max and Min. Norm keeps it, but may also make one of an infinity.
    has_nan = is_nan[MIN] | is_nan[MAX] | (is_nan[RMS] & is_nan[MEAN] & (peak < largest))
    no_nan = ~(is_nan[MIN] | is_nan[MAX] | is_nan[RMS] | missing[MIN] | missing[MAX])

    values[RMS] = norm / math.sqrt(count)
    errors = np.zeros_like(values)
    if spec.dtype == "float64":  # in float32, its extremes may have become 0
        errors[:MEAN] = tiny
    # The sums may be sequential, and the squares may underflow.
    errors[RMS] = values[RMS] * (eps + count * DRIFT) + math.sqrt(tiny)
    size = np.fmin(values[RMS] + errors[RMS], peak)
    errors[MEAN] = np.abs(values[MEAN]) * eps + size * count * DRIFT + tiny
    # A sum that overflows is infinite, or stays at the largest value. Nor can statistics contradict each other.
    sums = np.array([np.abs(values[MEAN]) * count, norm**2, norm])
    unusable = (
        ~(peak < math.inf)
        | (np.abs(sums / largest - 1) < 0.01).any(0)
        | (values[MEAN] + errors[MEAN] < values[MIN])
        | (values[MEAN] - errors[MEAN] > values[MAX])
        | (values[RMS] - errors[RMS] > peak)
        | ((values[RMS] + errors[RMS]) * math.sqrt(count) < peak)
    )
    values[MEAN:][unusable | np.isinf(values[MEAN:])] = math.nan
    values[:, ~no_nan] = math.nan
    return Bounds(spec.shape, precision, values - errors, values + errors, has_nan, no_nan, spec.dtype)
