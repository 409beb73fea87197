"""The statistics of a tensor, as every framework reports them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(slots=True)
class Statistics:
    """A value is None where the tensor has none: it is empty or holds no data, or the value was not asked for.

    Integer and bool tensors have only `min` and `max`. A complex tensor is described by its modulus.
    """

    count: int
    min: float | None = None  # NaN when any element is
    max: float | None = None
    mean: float | None = None
    norm: float | None = None  # L2
    nans: int = 0
    zeros: int | None = None  # elements no larger in magnitude than `zeros_below`
    finite_range: tuple[float, float] | None = None  # only beside a min or max that is not finite

    @property
    def is_finite(self) -> bool:
        return self.min is None or self.max is None or (math.isfinite(self.min) and math.isfinite(self.max))


class OnDevice(NamedTuple):
    """Statistics that the device is still computing."""

    elements: int
    # A vector: min and max; for floats also mean, norm, NaN count, finite min and max; then zeros, if asked for.
    values: Any

    def read(self, values: Sequence[float]) -> Statistics:
        if len(values) == 2:
            return Statistics(self.elements, values[0], values[1])
        low, high, mean, norm, nans, finite_low, finite_high, *zeros = values
        if nans:  # some kernels drop NaN from their extremes
            low = high = math.nan
        found = Statistics(self.elements, low, high, mean, norm, int(nans), int(zeros[0]) if zeros else None)
        if not found.is_finite and finite_low <= finite_high:
            found.finite_range = (finite_low, finite_high)
        return found


Pending = Statistics | OnDevice


def of_array(array: np.ndarray, zeros_below: float | None = None) -> Statistics:
    if not array.size or array.dtype.kind not in "biufc":
        return Statistics(array.size)
    if array.dtype.kind in "biu":
        return Statistics(array.size, array.min().item(), array.max().item())
    flat = np.ravel(np.abs(array) if array.dtype.kind == "c" else array, order="K")
    with np.errstate(all="ignore"):
        mean = float(flat.mean(dtype=np.float64))
        norm = math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64, casting="same_kind"))
        found = Statistics(flat.size, float(flat.min()), float(flat.max()), mean, norm)
    if zeros_below is not None:
        found.zeros = int(np.count_nonzero(np.abs(flat, dtype=np.float64) <= zeros_below))
    if not found.is_finite:
        found.nans = int(np.count_nonzero(np.isnan(flat)))
        if (finite := flat[np.isfinite(flat)]).size:
            found.finite_range = (float(finite.min()), float(finite.max()))
    return found
