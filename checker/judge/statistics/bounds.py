"""Arithmetic on what statistics tell of a tensor. Each operation allows for the rounding of an honest kernel.

One `Bounds` stands for the same tensor of many like calls, with a column for each. A bound that is NaN says nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy import fmax, fmin, maximum, minimum

Column = Any  # a number for each call, or one for all
Interval = tuple[Column, Column]
Shape = tuple[int, ...]

MIN, MAX, MEAN, RMS = range(4)
UNKNOWN = (math.nan, math.nan)
DRIFT = 2.0**-24  # what each term may add to the relative error of a float32 sum
PRODUCT_ERROR = 2.0**-7  # a float32 product may round its operands to TF32, HF32 or bfloat16
_KEEPS_SIGN = np.array([[True], [True], [False], [True]])  # a mean near 0 does not


class Precision(NamedTuple):
    error: float  # of one step, relative
    tiny: float  # of one step, absolute
    largest: float


@dataclass(slots=True)
class Bounds:
    """Min, Max, Mean and RMS each lie between `lower` and `upper`, unless the tensor holds a NaN."""

    shape: Shape
    precision: Precision
    lower: np.ndarray
    upper: np.ndarray
    has_nan: Column = False  # for certain
    no_nan: Column = False  # for certain
    dtype: str = ""  # of a dumped tensor

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def low(self) -> Column:
        return self.lower[MIN]

    @property
    def high(self) -> Column:
        return self.upper[MAX]

    @property
    def peak(self) -> Column:
        return maximum(-self.low, self.high)

    @property
    def finite(self) -> Column:
        return self.no_nan & (self.peak < math.inf)

    def of(self, statistic: int) -> Interval:
        return self.lower[statistic], self.upper[statistic]

    def derive(
        self,
        within: Interval = UNKNOWN,
        *,
        reaches: Interval = UNKNOWN,
        mean: Interval = UNKNOWN,
        rms: Interval = UNKNOWN,
        shape: Shape | None = None,
        has_nan: Column = False,
        no_nan: Column = False,
    ) -> "Bounds":
        """A result of the same calls. It `reaches` down to one value, and up to another."""
        lower, upper = np.empty_like(self.lower), np.empty_like(self.upper)
        lower[MIN], upper[MAX] = within
        upper[MIN], lower[MAX] = reaches
        lower[MEAN], upper[MEAN] = mean
        lower[RMS], upper[RMS] = rms
        result = Bounds(self.shape if shape is None else shape, self.precision, lower, upper, has_nan, no_nan)
        return result.tightened().rounded()

    def like(self, value: Any) -> "Bounds":
        """An operand, which may be a number."""
        if isinstance(value, Bounds):
            return value
        if not isinstance(value, (int, float)):
            raise TypeError(f"{type(value).__name__} is not a number")
        statistics = np.empty_like(self.lower)
        statistics[:RMS], statistics[RMS] = value, abs(value)
        is_nan = math.isnan(value)
        return Bounds((), self.precision, statistics, statistics, is_nan, not is_nan).rounded()

    def tightened(self) -> "Bounds":
        """Each statistic limits the others."""
        lower, upper = self.lower.copy(), self.upper.copy()
        upper[RMS] = rms = fmin(upper[RMS], self.peak)
        norm = rms * math.sqrt(self.count)
        lower[MIN], upper[MAX] = low, high = fmax(lower[MIN], -norm), fmin(upper[MAX], norm)
        lower[MEAN], upper[MEAN] = least, most = fmax(fmax(lower[MEAN], low), -rms), fmin(fmin(upper[MEAN], high), rms)
        upper[MIN], lower[MAX] = fmin(upper[MIN], most), fmax(lower[MAX], least)
        lower[RMS] = fmax(lower[RMS], _nearest_to_zero(least, most))
        return self._with(lower, upper)

    def rounded(self, error: Column = None) -> "Bounds":
        """Each element moves by a share of its size, and keeps its sign. One that overflows may also saturate."""
        error, (_, tiny, largest) = self.precision.error if error is None else error, self.precision
        lower, upper = self.lower, self.upper
        down, up = np.abs(lower), np.abs(upper)
        down[MEAN] = up[MEAN] = up[RMS]
        down, up = lower - fmin(down, largest) * error - tiny, upper + fmin(up, largest) * error + tiny
        maximum(down, 0, out=down, where=(lower >= 0) & _KEEPS_SIGN)
        minimum(up, 0, out=up, where=(upper <= 0) & _KEEPS_SIGN)
        if not (fits := maximum(-down[MIN], up[MAX]) <= largest).all():
            down[MEAN:, ~fits] = up[MEAN:, ~fits] = math.nan
            down = np.where(down < -largest, -math.inf, minimum(down, largest * (1 - error)))
            up = np.where(up > largest, math.inf, maximum(up, -largest * (1 - error)))
        return self._with(down, up)

    def loosened(self, slack: Column) -> "Bounds":
        """Each element moves by up to this much."""
        return self._with(self.lower - slack, self.upper + slack)

    def given(self, condition: Column) -> "Bounds":
        """Nothing is known of the other calls, but that a NaN stays."""
        lower, upper = np.where(condition, self.lower, math.nan), np.where(condition, self.upper, math.nan)
        return replace(self._with(lower, upper), no_nan=self.no_nan & condition)

    def shaped(self, shape: Shape) -> "Bounds":
        """The same elements in any order, each as often as the others."""
        if math.prod(shape) % self.count:
            raise ValueError(f"{self.shape} does not fit {shape}")
        return replace(self, shape=shape)

    def _with(self, lower: np.ndarray, upper: np.ndarray) -> "Bounds":
        return Bounds(self.shape, self.precision, lower, upper, self.has_nan, self.no_nan, self.dtype)

    def __neg__(self) -> "Bounds":
        lower, upper = -self.upper[[MAX, MIN, MEAN, RMS]], -self.lower[[MAX, MIN, MEAN, RMS]]
        lower[RMS], upper[RMS] = self.of(RMS)
        return self._with(lower, upper)

    def __add__(self, value: Any) -> "Bounds":
        other = self.like(value)
        mean = self.lower[MEAN] + other.lower[MEAN], self.upper[MEAN] + other.upper[MEAN]
        # Both the RMS and the deviation obey the triangle inequality.
        least, most = _triangle(self.of(RMS), other.of(RMS))
        least_deviation, most_deviation = _triangle(self._deviation(), other._deviation())
        return self.derive(
            (self.low + other.low, self.high + other.high),
            reaches=(
                fmin(self.upper[MIN] + other.high, other.upper[MIN] + self.high),
                fmax(self.lower[MAX] + other.low, other.lower[MAX] + self.low),
            ),
            mean=mean,
            rms=(
                fmax(least, np.hypot(_nearest_to_zero(*mean), least_deviation)),
                fmin(most, np.hypot(maximum(-mean[0], mean[1]), most_deviation)),
            ),
            shape=np.broadcast_shapes(self.shape, other.shape),
            has_nan=self.has_nan | other.has_nan,
            no_nan=(self.finite & other.no_nan) | (self.no_nan & other.finite),
        )

    def __sub__(self, value: Any) -> "Bounds":
        return self + -self.like(value)

    def __mul__(self, value: Any) -> "Bounds":
        other = self.like(value)
        if not isinstance(value, Bounds) and value == 1:
            return self
        # Each gives bounds of its own: the elements of one operand, scaled by anything in the other's range.
        (lower, upper), (other_lower, other_upper) = self._scaled(other), other._scaled(self)
        lower, upper = fmax(lower, other_lower), fmin(upper, other_upper)
        mean = self.upper[RMS] * other.upper[RMS]
        return self.derive(
            (lower[MIN], upper[MAX]),
            reaches=(upper[MIN], lower[MAX]),
            mean=(fmax(lower[MEAN], -mean), fmin(upper[MEAN], mean)),
            rms=(lower[RMS], upper[RMS]),
            shape=np.broadcast_shapes(self.shape, other.shape),
            has_nan=self.has_nan | other.has_nan,
            no_nan=self.finite & other.finite,
        )

    def __truediv__(self, value: Any) -> "Bounds":
        divisor = self.like(value)
        return self * divisor.mapped(np.reciprocal).given((divisor.low > 0) | (divisor.high < 0))

    def _deviation(self) -> Interval:
        mean, rms = self.of(MEAN), self.of(RMS)
        least = np.sqrt(fmax(rms[0] ** 2 - maximum(-mean[0], mean[1]) ** 2, 0))
        return least, fmin(np.sqrt(rms[1] ** 2 - _nearest_to_zero(*mean) ** 2), (self.high - self.low) / 2)

    def _scaled(self, factor: "Bounds") -> tuple[np.ndarray, np.ndarray]:
        low, high = factor.low, factor.high
        corners = np.array([self.lower * low, self.lower * high, self.upper * low, self.upper * high])
        lower, upper = _of_extremes(corners.min(0), corners.max(0))
        centre, spread = (low + high) / 2, (high - low) / 2 * self.upper[RMS]
        ends = self.lower[MEAN] * centre, self.upper[MEAN] * centre
        lower[MEAN], upper[MEAN] = minimum(*ends) - spread, maximum(*ends) + spread
        lower[RMS], upper[RMS] = self.lower[RMS] * _nearest_to_zero(low, high), self.upper[RMS] * factor.peak
        return lower, upper

    def mapped(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        turns: Sequence[float] = (),
        mean: Interval = UNKNOWN,
        rms: Interval = UNKNOWN,
    ) -> "Bounds":
        """Under a function that is monotonic between its turning points, and NaN outside its domain."""
        starts, ends = self.lower[:MEAN], self.upper[:MEAN]
        values = function(np.array([starts, ends, *(np.clip(turn, starts, ends) for turn in turns)]))
        lower, upper = _of_extremes(values.min(0), values.max(0))
        low, high = lower[MIN], upper[MAX]
        for turn in turns:
            value = function(np.clip(turn, self.low, self.high))
            low, high = minimum(low, value), maximum(high, value)
        reaches, no_nan = (upper[MIN], lower[MAX]), self.no_nan & (low <= high)
        return self.derive((low, high), reaches=reaches, mean=mean, rms=rms, has_nan=self.has_nan, no_nan=no_nan)

    def picked(self, shape: Shape, or_zero: bool = False) -> "Bounds":
        """Some of its elements, or averages of some."""
        within = (minimum(self.low, 0), maximum(self.high, 0)) if or_zero else (self.low, self.high)
        return self.derive(within, shape=shape, no_nan=self.no_nan)

    def summed(self, shape: Shape) -> "Bounds":
        """Each element goes into one of the sums, which are all of one length."""
        terms, rest = divmod(self.count, math.prod(shape))
        if rest or not terms:
            raise ValueError(f"{self.shape} does not reduce to {shape}")
        if terms == 1:
            return self.shaped(shape)
        x = self.rounded(terms * DRIFT)
        reach = math.sqrt(terms * x.count) * x.upper[RMS]
        total = x.derive(
            (fmax(terms * x.low, -reach), fmin(terms * x.high, reach)),
            reaches=(x.upper[MIN] + (terms - 1) * x.high, x.lower[MAX] + (terms - 1) * x.low),
            mean=(terms * x.lower[MEAN], terms * x.upper[MEAN]),
            rms=(0, terms * x.upper[RMS]),
            shape=shape,
            has_nan=x.has_nan,
            no_nan=x.no_nan,
        )
        return total.given(total.finite)  # a partial sum that overflows may leave anything


def _nearest_to_zero(low: Column, high: Column) -> Column:
    """The least magnitude in an interval."""
    return fmax(fmax(low, -high), 0)


def _triangle(a: Interval, b: Interval) -> Interval:
    return fmax(fmax(a[0] - b[1], b[0] - a[1]), 0), a[1] + b[1]


def _of_extremes(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From what became of a tensor's Min and Max to the result's own, since the two may have changed places."""
    lower[MIN], lower[MAX] = minimum(lower[MIN], lower[MAX]), maximum(lower[MIN], lower[MAX])
    upper[MIN], upper[MAX] = minimum(upper[MIN], upper[MAX]), maximum(upper[MIN], upper[MAX])
    return lower, upper


def joined(parts: Sequence[Bounds]) -> Bounds:
    """All the elements of several tensors."""
    counts = np.array([float(part.count) for part in parts])
    shares = (counts / counts.sum())[:, None]

    def join(sides: np.ndarray) -> np.ndarray:
        rms = np.sqrt((shares * maximum(sides[:, RMS], 0) ** 2).sum(0))
        return np.array([sides[:, MIN].min(0), sides[:, MAX].max(0), (shares * sides[:, MEAN]).sum(0), rms])

    return Bounds(
        (sum(part.count for part in parts),),
        parts[0].precision,
        join(np.array([part.lower for part in parts])),
        join(np.array([part.upper for part in parts])),
        reduce(np.logical_or, (part.has_nan for part in parts)),
        reduce(np.logical_and, (part.no_nan for part in parts)),
    )


def multiplied(a: Bounds, b: Bounds, terms: int, shape: Shape, reuse: int = 1) -> Bounds:
    """Sums of so many products each. In a convolution, each element of `a` goes into `reuse` windows."""
    error = PRODUCT_ERROR + terms * DRIFT
    a, b = a.rounded(error), b.rounded(error)
    corners = np.array([a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high])
    rms = a.upper[RMS] * b.upper[RMS] * math.sqrt(reuse * a.count * b.count / math.prod(shape))
    within = terms * corners.min(0), terms * corners.max(0)
    total = a.derive(within, rms=(0, rms), shape=shape, has_nan=a.has_nan | b.has_nan, no_nan=a.finite & b.finite)
    return total.loosened(terms * a.precision.tiny).given(total.finite)
