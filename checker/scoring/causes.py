"""Names the likely cause of a finding, where its pattern shows one.

Each test states what a cause predicts and checks that on the output; docs/reference/results.md lists them. They
work on a bounded sample, so only finding the wrong elements takes time in proportion to the tensor.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional

from bench_functions.api import Kind
from checker.records import TANH_GELU
from checker.scoring.blocks import BLOCK_ELEMENTS
from checker.scoring.evidence import Evidence
from checker.scoring.precision import precision_of

SAMPLE = 1 << 14
MOST_SORTED = 1 << 20
FEW = 8  # fewer values than this fit a pattern by chance
_NARROWER = (("bfloat16", 7), ("float16", 10), ("float32", 23))  # with their bits after the binary point
_BFLOAT16_ROUNDING = 2.0**-8


@dataclass(frozen=True)
class Cause:
    text: str
    is_fault: bool = False  # no lower precision gives this pattern, however small its errors are


class Values:
    """Some elements of an output, in float64."""

    def __init__(self, evidence: Evidence, index: torch.Tensor) -> None:
        # torch's own unravel_index imports sympy, at half a second a worker.
        where = tuple(map(torch.tensor, np.unravel_index(index.numpy(), evidence.share.shape or (1,))))
        self.tested, self.bench, self.share = (
            torch.atleast_1d(tensor)[where].double() for tensor in (evidence.tested, evidence.bench, evidence.share)
        )
        self.where, self.error = where, self.tested - self.bench
        ulp = precision_of(evidence.tested.dtype).ulp(torch.maximum(self.tested.abs(), self.bench.abs()))
        if not evidence.tested.is_floating_point():
            ulp.fill_(0.25)
        self.limit = (self.error.abs() / self.share).nan_to_num(0, 0).clamp_min(2 * ulp)

    def explained_by(self, model: torch.Tensor) -> bool:
        """Whether the output would pass, and be far closer, with `model` as the bench."""
        left = (self.tested - model).abs()
        return bool((left <= self.limit).double().mean() >= 0.99 and _rms(left) <= _rms(self.error) / 3)


class Pattern:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.dtype, self.size = evidence, evidence.tested.dtype, evidence.share.numel()
        self.precision, self.shape = precision_of(self.dtype), evidence.share.shape
        self.random = torch.Generator().manual_seed(0)
        shares = evidence.share.reshape(-1).split(BLOCK_ELEMENTS)
        self.count = sum(int((piece > 1).count_nonzero()) for piece in shares)
        found = [self._thinned((piece > 1).nonzero()[:, 0]) for piece in shares]
        self.wrong = Values(evidence, torch.cat([index + n * BLOCK_ELEMENTS for n, index in enumerate(found)]))

    def _thinned(self, index: torch.Tensor) -> torch.Tensor:
        """Its share of the sample, and its first element so that the sample shows where the errors begin."""
        if self.count <= SAMPLE:
            return index
        picks = torch.randint(max(len(index), 1), (math.ceil(len(index) * SAMPLE / self.count),), generator=self.random)
        return torch.cat([index[:1], index[picks]])

    def sample(self, size: int) -> torch.Tensor:
        return torch.arange(size) if size <= SAMPLE else torch.randint(size, (SAMPLE,), generator=self.random)

    @cached_property
    def finite(self) -> Values:
        """A sample of all the elements that are finite on both sides, right or wrong."""
        index = self.sample(self.size)
        return Values(self.evidence, index[Values(self.evidence, index).error.isfinite()])


def _rms(values: torch.Tensor) -> float:
    return values.square().mean().sqrt().item()


def _best_factor(source: torch.Tensor, target: torch.Tensor) -> float:
    """The one that brings `source` nearest to `target`, by least squares."""
    return (target * source).sum().item() / (source.square().sum().item() or 1)


def _mostly(holds: torch.Tensor) -> bool:
    return bool(holds.double().mean() >= 0.9)


def _saturation(pattern: Pattern) -> Cause | None:
    wrong, dtype = pattern.wrong, pattern.dtype
    bounds: set[float]
    if dtype.is_floating_point:
        bounds = {sign * torch.finfo(kind).max for kind in (dtype, torch.float16) for sign in (1, -1)}
    else:
        bounds = {float(bound) for bound in (torch.iinfo(dtype).max, torch.iinfo(dtype).min) if bound}
    stuck = torch.isin(wrong.tested, torch.tensor(list(bounds), dtype=torch.float64)) & (wrong.bench / wrong.tested > 1)
    if _mostly(stuck):
        return Cause(
            f"saturation at the dtype's maximum: values stop at {wrong.tested[stuck].abs().max():.6g}", is_fault=True
        )
    return None


def _not_finite(pattern: Pattern) -> Cause | None:
    wrong = pattern.wrong
    if (~wrong.tested.isfinite() & wrong.bench.isfinite()).any():
        return Cause("NaN or overflow: the result is not finite where it should be", is_fault=True)
    if pattern.count and _mostly(wrong.bench.isnan()):
        return Cause("NaN is not propagated", is_fault=True)
    return None


def _tail(pattern: Pattern) -> Cause | None:
    """The errors fill the end of the tensor or of one axis, with values unrelated to the right ones."""
    wrong, shape = pattern.wrong, pattern.shape
    if not pattern.count or not shape:
        return None
    if pattern.count > 1 and not pattern.finite.tested.any() and not wrong.tested.any():
        return Cause("output not written: it is all zeros", is_fault=True)
    zeros = not wrong.tested.any()
    unrelated = pattern.count >= 4 and (wrong.error.abs() / wrong.bench.abs()).median() > 0.5
    if not (zeros or unrelated):
        return None
    flat = torch.tensor(np.ravel_multi_index([index.numpy() for index in wrong.where], shape))
    candidates = [
        (pattern.size, flat, "elements"),
        *((shape[a], i, f"along axis {a}") for a, i in enumerate(wrong.where)),
    ]
    for axis, (size, index, place) in enumerate(candidates, start=-1):
        length = size - int(index.min())
        if 2 * length > size:
            continue
        if zeros:  # where the bench is near zero, an element that was never written looks right
            tested = pattern.evidence.tested
            filled = not (tested.reshape(-1) if axis < 0 else tested.movedim(axis, 0))[size - length :].any()
        else:
            filled = pattern.count >= 0.75 * length * pattern.size / size
        if filled:
            return Cause(f"tail not written: the last {length} of {size} {place}", is_fault=True)
    return None


def _lost_piece(pattern: Pattern) -> Cause | None:
    """The errors fill one block of a matrix, with values that are unrelated to the right ones."""
    wrong, shape = pattern.wrong, pattern.shape
    if len(shape) < 2 or not FEW <= pattern.count <= min(SAMPLE, pattern.size / 2):
        return None
    spans = [(int(index.min()), int(index.max()) + 1) for index in wrong.where]
    unrelated = (wrong.error.abs() / wrong.bench.abs()).median() > 0.5
    if not unrelated or pattern.count < 0.75 * math.prod(stop - start for start, stop in spans):
        return None
    axes = zip(spans, shape, strict=True)
    place = ", ".join(":" if b - a == size else str(a) if b - a == 1 else f"{a}:{b}" for (a, b), size in axes)
    piece = "row" if spans[-1] == (0, shape[-1]) else "tile"
    content = "holds other values" if wrong.tested.any() else "is all zeros"
    return Cause(f"a lost {piece}: [{place}] {content}", is_fault=True)


def _missing_update(pattern: Pattern) -> Cause | None:
    before, wrong, values = pattern.evidence.before, pattern.wrong, pattern.finite
    if before is None or not pattern.count:
        return None
    if _mostly(wrong.tested == torch.atleast_1d(before)[wrong.where]):
        return Cause("a missing update: the wrong elements still have their old values", is_fault=True)
    old = torch.atleast_1d(before)[values.where].double()
    update = values.bench - old
    factor = _best_factor(update, values.tested - old)
    if len(old) >= FEW and values.explained_by(old + factor * update):
        return _scaled("a wrong update: it", factor, pattern)
    return None


def _wrong_decay(pattern: Pattern) -> Cause | None:
    """The error follows the old weights, and not the update."""
    before, values = pattern.evidence.before, pattern.finite
    if before is None or len(values.error) < FEW:
        return None
    old = torch.atleast_1d(before)[values.where].double()
    share = _best_factor(old, values.error)
    if values.explained_by(values.bench + share * old):
        return Cause(f"a missing or wrong decay: the error is {share:.3g} times the old value", is_fault=True)
    return None


def _other_gelu(pattern: Pattern) -> Cause | None:
    evidence, values = pattern.evidence, pattern.finite
    if (
        evidence.kind is not Kind.POINTWISE
        or [x.shape for x in evidence.inputs] != [pattern.shape]
        or not pattern.shape
    ):
        return None
    x, operand = (tensor[values.where].double() for tensor in (evidence.inputs[0], evidence.operands[0]))
    is_gradient = evidence.operands[0] is not evidence.inputs[0]
    exact, tanh = (
        torch.ops.aten.gelu_backward(operand, x, approximate=form)
        if is_gradient
        else functional.gelu(x, approximate=form)
        for form in ("none", "tanh")
    )
    for right, seen, cause in (
        (exact, tanh, TANH_GELU),
        (tanh, exact, "the exact GELU, where the tanh form was asked for"),
    ):
        # Rounding to half precision hides most of the difference, so the errors need only follow it.
        gap = seen - right
        if _rms(values.bench - right) < _rms(gap) / 10:
            weights = gap / values.limit.square()
            if abs((values.error * weights).sum() / (gap * weights).sum() - 1) < 0.2:
                return Cause(cause)
    return None


def _biased_rounding(pattern: Pattern) -> Cause | None:
    lean = pattern.evidence.lean
    if not lean or pattern.count > pattern.size / 100:
        return None
    values = pattern.finite
    spacings = values.error.abs() / pattern.precision.ulp(values.bench.abs())
    return Cause(f"biased rounding: results are rounded {lean}") if _mostly(spacings < 2) else None


def _underflow(pattern: Pattern) -> Cause | None:
    wrong = pattern.wrong
    tiny = wrong.bench.abs() < torch.finfo(pattern.dtype).tiny
    return Cause("underflow: subnormal results are flushed to zero") if _mostly((wrong.tested == 0) & tiny) else None


def _scale(pattern: Pattern) -> Cause | None:
    values = pattern.finite
    if len(values.bench.unique()) < 4:
        return None
    weight = (values.bench / values.limit.clamp_min(1e-300)).square()
    factor = ((values.tested / values.bench).nan_to_num(0, 0, 0) * weight).sum().item() / (weight.sum().item() or 1)
    if not factor or not values.explained_by(values.bench * factor):
        return None
    return _scaled("constant scale: the result", factor, pattern)


def _scaled(what: str, factor: float, pattern: Pattern) -> Cause:
    """A factor very near 1 may be a constant that the kernel rounded to half precision."""
    digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)  # enough to tell it from 1
    is_fault = abs(factor - 1) > max(_BFLOAT16_ROUNDING, pattern.precision.eps)
    return Cause(f"{what} is {factor:.{digits}g} times the right one", is_fault)


def _offset(pattern: Pattern) -> Cause | None:
    """The error is the same everywhere, or the same at each place along one axis."""
    values = pattern.finite
    if len(values.bench.unique()) < FEW:
        return None
    if values.explained_by(values.bench + values.error.mean()):
        return Cause(f"constant offset: {values.error.mean():.6g} is added to every element")
    for axis, (size, index) in enumerate(zip(pattern.shape, values.where, strict=False)):
        if len(index) >= FEW * size:
            means = index.bincount(values.error, size) / index.bincount(minlength=size)
            if _mostly(means.abs() > 0) and values.explained_by(values.bench + means[index]):
                return Cause(f"constant offset for each index of axis {axis}, as from a missing bias")
    return None


def _reordered(pattern: Pattern) -> Cause | None:
    tested, bench = pattern.evidence.tested, pattern.evidence.bench
    if pattern.count < FEW or pattern.size > MOST_SORTED or len(pattern.wrong.bench.unique()) < FEW:
        return None
    left, right = (tensor.to(pattern.dtype).reshape(-1).double() for tensor in (tested, bench))
    close = 0 if pattern.evidence.kind is Kind.EXACT else 4 * pattern.precision.slack * pattern.precision.eps
    strided = any(not operand.is_contiguous() for operand in pattern.evidence.operands)
    if strided and close == 0 and torch.isin(pattern.wrong.tested, right[right != 0]).double().mean() > 0.25:
        return Cause("values from other places of a non-contiguous input, as when strides are ignored", is_fault=True)
    if abs(left.sum() - right.sum()) > (close + 1e-9) * right.abs().sum():  # spares the sorting
        return None
    same = np.allclose(np.sort(left.numpy()), np.sort(right.numpy()), rtol=close, atol=0)  # torch sorts far slower
    if same and (pattern.wrong.error.abs() / pattern.wrong.bench.abs()).median() > 0.25:
        return Cause("the right values in the wrong order, as when strides are ignored", is_fault=True)
    return None


def _narrow_result(pattern: Pattern) -> Cause | None:
    """Every value fits a narrower type, and the errors are a few of that type's roundings."""
    values = pattern.finite
    for name, bits in _NARROWER:
        if 2.0**-bits <= pattern.precision.eps:
            break
        fits, should_fit = (
            (side.frexp().mantissa * 2 ** (bits + 1)).frac() == 0
            for side in (values.tested, values.bench.to(pattern.dtype).double())
        )
        # The chance that so many different values would fit by luck is under 2^-16.
        spare_bits = len(values.bench[~should_fit].unique()) * (-math.log2(pattern.precision.eps) - bits)
        if (
            fits.all()
            and spare_bits >= 16
            and _mostly(values.error.abs() <= 2.0 ** (3 - bits) * values.bench.abs().clamp_min(_rms(values.bench)))
        ):
            return Cause(f"{'single' if bits == 23 else 'half'} precision inside: every result is a {name} value")
    return None


def _stalled_sum(pattern: Pattern) -> Cause | None:
    """A sum stops growing where its terms fall below half its spacing, which happens at a power of two."""
    wrong = pattern.wrong
    if pattern.evidence.kind is not Kind.SUMMING or not pattern.count:
        return None
    stalled = (wrong.tested.abs().frexp().mantissa == 0.5) & (wrong.bench / wrong.tested > 1)
    if _mostly(stalled) and len(wrong.tested[stalled].unique()) <= 2 and (pattern.count > 1 or pattern.size == 1):
        return Cause(f"narrow accumulator: the sum stops growing at {wrong.tested[stalled][0]:.6g}")
    return None


def _cancellation(pattern: Pattern) -> Cause | None:
    """Small results whose errors, of either sign, are those of rounding a number near 1."""
    wrong, eps = pattern.wrong, pattern.precision.eps
    if pattern.evidence.kind is not Kind.POINTWISE or pattern.count < FEW or wrong.bench.abs().max() > 0.5:
        return None
    if eps / 8 < min(wrong.error.max(), -wrong.error.min()) and wrong.error.abs().max() <= eps:
        return Cause("cancellation: small results have the absolute error of a value near 1")
    return None


def _rounding_noise(pattern: Pattern) -> Cause | None:
    """Errors all over a sum that are unrelated to each other, and of the size that a narrower type gives."""
    values, evidence = pattern.finite, pattern.evidence
    if evidence.kind is not Kind.SUMMING or len(values.error) < FEW or not _rms(values.bench):
        return None
    typical, relative = values.error.abs().median().item(), _rms(values.error) / _rms(values.bench)
    if typical < _rms(values.error) / 3 or _rank_one(evidence):
        return None
    if pattern.dtype == torch.float32:
        if 2.0**-14 < relative < 2.0**-9.5:
            return Cause("TF32/HF32 or half precision inside: the operands keep about 10 bits")
        if 2.0**-9.5 < relative < 2.0**-7.5:
            return Cause("half precision inside: the operands keep about 7 bits")
    # Each of n additions rounds its partial sum, which gives about sqrt(n) roundings of error.
    terms = max((max(operand.shape, default=1) for operand in evidence.operands), default=1)
    if pattern.dtype.itemsize == 2 and relative < pattern.precision.eps * math.sqrt(terms) / 2:
        return Cause("narrow accumulator: the sum is kept in half precision")
    return None


def _missing_term(pattern: Pattern) -> Cause | None:
    """A reduction's error is its operand's first or last slice; a matrix product's is an outer product."""
    evidence, values = pattern.evidence, pattern.finite
    if evidence.kind is not Kind.SUMMING or len(values.error) < 4:
        return None
    for operand in evidence.operands[:1]:
        for axis, size in enumerate(operand.shape):
            if size > 1 and operand.numel() == size * pattern.size:
                last = operand.select(axis, -1).reshape(pattern.shape)[values.where].double()
                if any(values.explained_by(values.bench - last / divisor) for divisor in (1, size)):
                    return Cause("the last term of each sum is missing", is_fault=True)
    return Cause("one term of each sum is missing or wrong") if _rank_one(evidence) else None


def _rank_one(evidence: Evidence) -> bool:
    if evidence.bench.dim() < 2 or min(evidence.bench.shape[-2:]) < FEW:
        return False
    corner = (0,) * (evidence.bench.dim() - 2) + (slice(64), slice(64))
    error = (evidence.tested[corner].double() - evidence.bench[corner]).nan_to_num(0, 0, 0)
    strengths = torch.linalg.svdvals(error)
    rows, columns = (error.square().sum(axis) for axis in (0, 1))
    spread = all(part.median() > part.mean() / 20 for part in (rows, columns))  # one wrong row has rank one too
    return spread and bool(strengths[0] > 3 * strengths[1:].norm())


def likely_cause(evidence: Evidence) -> Cause | None:
    dtype = evidence.tested.dtype
    if dtype.is_complex or dtype == torch.bool or (dtype.is_floating_point and dtype.itemsize == 1):
        return None
    pattern = Pattern(evidence)
    tests = [_saturation, _not_finite, _tail, _scale, _reordered, _lost_piece]
    if dtype.is_floating_point:
        tests[2:2] = [_missing_update, _wrong_decay, _other_gelu, _biased_rounding]
        tests += [_underflow, _narrow_result, _cancellation, _offset, _stalled_sum, _missing_term, _rounding_noise]
    return next(filter(None, (test(pattern) for test in tests)), None)
