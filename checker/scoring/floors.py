"""The floor of each element's limit: the error beyond rounding that an honest kernel may make there.

docs/internals/verdicts.md gives the reasons for each term.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.scoring.blocks import SHORTEST_ROW, Block, as_matrix, blocks, finite_magnitude, peak
from checker.scoring.evidence import Expectation
from checker.scoring.masks import without_fill
from checker.scoring.metrics import Difference, squares
from checker.scoring.precision import precision_of

_CANCELLED = 2.0**-40  # of the tensor's peak: such a row or column is zero in exact arithmetic
_ZERO_FOR_ANY_INPUT = 2.0**-30  # of its sensitivity: a result this small is float64's own noise
_FLOAT32_SUM = 2.0**-20  # of a row's scale: what a norm's float32 sums leave in a half-precision result
# In a tensor of few rows the columns tell nothing, so an element's scale is at most so many times its own size. In a
# precise dtype it may be more, while its limit stays under this share of the element.
_OWN_SIZES, _OWN_SHARE = 8, 2.0**-6
_USUAL_ROUNDINGS = 4  # a control's error beyond so many comes from cancellation
_OWN_CONTROL_ERRORS, _OWN_TERM_ROUNDINGS = 4, 1  # of the cancellation that an element shows itself
_BELIEVABLE_ROUNDINGS, _BELIEVABLE_ROUNDINGS_OF_A_DEVICE = 8, 2
# A product that rounds partial sums to half precision misrounds at least this share of its elements. One that rounds
# once misrounds almost none, and gets a floor that is so many times lower.
_MISROUNDED_BY_PARTIAL_SUMS, _ROUNDS_ONCE = 0.15, 16
_LONGEST_SEQUENTIAL_SUM = 2**15  # no accelerator adds more terms one after the other
_WALKS = 2.5
_ROUNDINGS_OF_A_WEIGHT = 2


@dataclass
class _ControlFit:
    """The control's error beyond half an ULP, as a relative part and an absolute part left by cancellation."""

    largest: float = 0.0
    relative: float = 0.0  # to the element's scale
    absolute: float = 0.0
    absolute_per_operand: float = 0.0


class Floors:
    def __init__(self, expected: Expectation, dtype: torch.dtype) -> None:
        self.expected, self.dtype, self.precision = expected, dtype, precision_of(dtype)
        self.bench = as_matrix(expected.bench)
        self.control = None if expected.control is None else as_matrix(expected.control)
        self.sensitivity = None if expected.sensitivity is None else as_matrix(expected.sensitivity)
        self.hidden = None if expected.hidden_terms is None else as_matrix(expected.hidden_terms)
        self.before = None if expected.before is None else as_matrix(expected.before)
        self.pointwise = expected.kind is Kind.POINTWISE

    def floor(self, block: Block, difference: Difference) -> torch.Tensor | float:
        floor: torch.Tensor | float = 0.0
        scale = magnitude = difference.magnitude
        if not self.pointwise:
            scale = self._scale(block, magnitude, self._bench_columns)
            floor = scale * self._cancellation(difference)
            if self.sensitivity is not None:
                moved = self._scale(block, self.sensitivity[block], self._sensitivity_columns)
                floor = torch.maximum(floor, moved * (self.precision.accumulator_eps / 2))
                floor = torch.maximum(floor, self._accumulated(block, scale.maximum(magnitude)))
        if self.control is not None:
            fit = self._fit
            shown = torch.maximum(scale, magnitude) * fit.relative
            if fit.absolute:
                absolute = (self._operand(block) * fit.absolute_per_operand).clamp_max(fit.absolute)
                shown = self._with_cancellation(block, shown, absolute, magnitude)
            floor = shown.clamp_max_(min(fit.largest, torch.finfo(shown.dtype).max)).clamp_min(floor)
            if fit.absolute and self.pointwise:
                # The control's one draw may be lucky. Terms that cancel, as in 1 + erf(x), have float32's errors.
                floor = floor.maximum(
                    self._operand(block) * (self.precision.accumulator_eps / 2 / self.precision.slack)
                )
        return floor

    def honest_squares(self, block: Block, difference: Difference) -> float:
        """The sum of squares that an honest kernel's errors would have."""
        if self.control is None:
            return squares(difference.ulp) / 16
        error = torch.maximum(difference.ulp / 4, self._control_error(block))
        if self.sensitivity is not None:
            error = torch.maximum(error, self._accumulated(block, difference.magnitude))
        return squares(error)

    def limit_of_update(self, block: Block, difference: Difference, factor: float) -> torch.Tensor:
        """A small update of a large weight rounds the weight, but has a kernel's usual slack only on itself."""
        assert self.before is not None
        before = self.before[block].to(self.bench.dtype)
        update = finite_magnitude(self.bench[block] - before)
        update = update.maximum(update.square().mean(1, keepdim=True).sqrt())
        ulp = self.precision.ulp(finite_magnitude(before).maximum(difference.magnitude))
        return _ROUNDINGS_OF_A_WEIGHT * ulp + factor * self.precision.eps * update

    def _accumulated(self, block: Block, size: torch.Tensor) -> torch.Tensor:
        """What the accumulator's own roundings leave: of the terms that cancel, and of a long sum's partial totals."""
        assert self.sensitivity is not None
        precision = self.precision
        terms = self.sensitivity[block] if self.hidden is None else self.sensitivity[block].maximum(self.hidden[block])
        error = (terms * (precision.accumulator_eps / 2)).clamp_min(self._residue)
        if self.expected.kind is not Kind.SUMMING:
            return error
        # A random walk of n roundings of a growing total has a deviation of about sqrt(n) / 6 spacings. One row of
        # a running sum shares one such walk, so its errors do not average out.
        walk = math.sqrt(min(self.expected.terms, _LONGEST_SEQUENTIAL_SUM)) / 6 * _WALKS
        return error.maximum(size * (walk * precision.accumulator_eps / precision.slack))

    def _with_cancellation(
        self, block: Block, relative: torch.Tensor, absolute: torch.Tensor, magnitude: torch.Tensor
    ) -> torch.Tensor:
        """Cancellation excuses only an element that cancels itself, as its control or its sensitivity shows."""
        if self.pointwise or self.dtype.to_real() == torch.float64:
            return relative + absolute
        own = _OWN_CONTROL_ERRORS * self._control_error(block)
        if self.sensitivity is not None:
            own = own.maximum(self.sensitivity[block] * (_OWN_TERM_ROUNDINGS * self.precision.eps))
        if self.expected.kind is Kind.ROWWISE and self.dtype.itemsize == 2:
            # The elements that cancel have also set the relative part, which says nothing of the others.
            return (relative + absolute).minimum(own + magnitude * self._fit.relative)
        return relative + absolute.minimum(own)

    def rounded_control(self, block: Block) -> torch.Tensor:
        assert self.control is not None
        return widened(self.control[block].to(self.dtype))

    def _cancellation(self, difference: Difference) -> float:
        """The share of a row's scale that is lost when terms cancel."""
        share = self.precision.eps / 2
        if self.expected.control_is_device:
            return share
        if self.expected.kind is not Kind.SUMMING:
            return min(share, _FLOAT32_SUM)
        if self.expected.plain_sum and self.dtype.itemsize == 2:
            return share / _ROUNDS_ONCE
        if self.expected.product and self.dtype.itemsize == 2:
            misrounded = int((difference.error > difference.ulp / 2).count_nonzero()) / difference.error.numel()
            return share * min(1.0, max(misrounded / _MISROUNDED_BY_PARTIAL_SUMS, 1 / _ROUNDS_ONCE))
        return share

    def _scale(self, block: Block, magnitude: torch.Tensor, columns: torch.Tensor | None) -> torch.Tensor:
        """The size of the terms behind each element: its row's RMS, unless its column is smaller than that."""
        rows = torch.linalg.vector_norm(magnitude, dim=1, keepdim=True)
        if self.control is None:
            rows /= math.sqrt(magnitude.shape[1])
        else:  # zeros that nothing was added to say nothing about the terms
            rows /= magnitude.sign().sum(dim=1, keepdim=True).clamp_min_(1).sqrt_()
        if columns is None:
            local = magnitude * max(_OWN_SIZES, _OWN_SHARE / (self.precision.slack * self.precision.eps))
            if self.sensitivity is not None:
                local = torch.maximum(local, self.sensitivity[block] * _OWN_SIZES)
        else:
            local = columns[block[1]].to(magnitude.dtype)
        scale = torch.minimum(rows, local)
        if self.control is not None:
            # A sum that is exactly zero leaves the accumulator's noise at the size of the other rows' terms.
            noise = self._bench_peak * self.precision.accumulator_eps / self.precision.eps
            if (cancelled := (rows if columns is None else scale) <= self._bench_peak * _CANCELLED).any():
                scale = scale.double().masked_fill_(cancelled, noise)
        return scale

    @cached_property
    def _residue(self) -> float:
        """Where the result is zero for any input, no nudge shows its terms; they are of the operands' size."""
        assert self.sensitivity is not None
        if self._bench_peak > peak(self.sensitivity) * _ZERO_FOR_ANY_INPUT:
            return 0.0
        return self.precision.eps * self._operand_peak

    @cached_property
    def _bench_peak(self) -> float:
        return peak(self.bench)

    @cached_property
    def _bench_columns(self) -> torch.Tensor | None:
        return _column_peaks(self.bench)

    @cached_property
    def _sensitivity_columns(self) -> torch.Tensor | None:
        return None if self.sensitivity is None else _column_peaks(self.sensitivity)

    @cached_property
    def _operands(self) -> tuple[list[torch.Tensor], float]:
        """The operands that line up with the output, and the peak of the others."""
        shape, operands = self.expected.bench.shape, list(map(without_fill, self.expected.operands))
        aligned = [as_matrix(operand) for operand in operands if operand.shape == shape]
        return aligned, max((peak(operand) for operand in operands if operand.shape != shape), default=0.0)

    @cached_property
    def _operand_peak(self) -> float:
        aligned, others = self._operands
        return max([others, *map(peak, aligned)])

    def _operand(self, block: Block) -> torch.Tensor:
        aligned, others = self._operands
        size = torch.tensor(others if aligned else others or 1.0, dtype=torch.float64)
        for operand in aligned:
            magnitude = finite_magnitude(widened(operand[block]))
            size = torch.maximum(size, magnitude if self.pointwise else magnitude.amax(dim=1, keepdim=True))
        return size

    @cached_property
    def _believable_error(self) -> float:
        """A control that is further off than this is wrong itself, and excuses nothing."""
        precision = self.precision
        size = max(self._bench_peak, self._operand_peak, 0.0 if self.sensitivity is None else peak(self.sensitivity))
        if self.expected.kind is Kind.SUMMING:
            # Terms that are subnormal are each rounded to a fixed spacing, however small they are.
            terms = max((operand.numel() for operand in self.expected.operands), default=0) / max(self.bench.numel(), 1)
            size = max(size, precision.smallest * math.sqrt(terms))
        roundings = _BELIEVABLE_ROUNDINGS_OF_A_DEVICE if self.expected.control_is_device else _BELIEVABLE_ROUNDINGS
        return roundings * precision.slack * precision.eps * size

    def _control_error(self, block: Block) -> torch.Tensor:
        error = finite_magnitude(self.rounded_control(block) - self.bench[block])
        if error.amax() > self._believable_error:
            error.masked_fill_(error > self._believable_error, 0)
        return error

    @cached_property
    def _fit(self) -> _ControlFit:
        precision = self.precision
        if self.dtype.to_real() == torch.float64:  # the control is the bench, and shows nothing
            return _ControlFit(
                math.inf, 0.0, self._believable_error / precision.slack / _BELIEVABLE_ROUNDINGS, precision.eps
            )
        fit, usual = _ControlFit(), _USUAL_ROUNDINGS * precision.slack * precision.eps
        for block in blocks(self.bench):
            magnitude = scale = finite_magnitude(self.bench[block])
            if not self.pointwise:
                scale = torch.maximum(self._scale(block, magnitude, self._bench_columns), magnitude)
            excess = (self._control_error(block) - precision.ulp(magnitude) / 2).clamp_min_(0)
            relative = (excess / scale).nan_to_num_(0.0).amax().item()
            fit.largest = max(fit.largest, excess.amax().item())
            fit.relative = max(fit.relative, min(usual, relative))
            if relative > usual:
                cancelled = excess.where(excess > usual * scale, 0)
                fit.absolute = max(fit.absolute, cancelled.amax().item())
                fit.absolute_per_operand = max(fit.absolute_per_operand, peak(cancelled / self._operand(block)))
        return fit


def _column_peaks(matrix: torch.Tensor) -> torch.Tensor | None:
    if len(matrix) < SHORTEST_ROW:
        return None
    peaks = torch.zeros(matrix.shape[1], dtype=matrix.dtype.to_real())
    for block in blocks(matrix):
        peaks[block[1]] = torch.maximum(peaks[block[1]], finite_magnitude(matrix[block]).amax(dim=0))
    return peaks
