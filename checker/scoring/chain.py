"""Scores the result of a chain of operators, whose error is many roundings, and as large as the chain makes it."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.records import Failure, Score, Status
from checker.scoring.blocks import as_matrix, finite_magnitude, peak
from checker.scoring.causes import likely_cause
from checker.scoring.evidence import Evidence
from checker.scoring.metrics import measure, unmatched_metrics
from checker.scoring.picture import draw_picture
from checker.scoring.precision import dtype_name, is_inexact, precision_of

# Two honest chains round independently, and a hand-written or fused one may cancel where the eager one does not.
_ELEMENT_FACTOR, _RMS_FACTOR = 12, 4
_USUAL_ROUNDINGS = 4  # an element that a nudge moves further has crossed a kink, and says nothing of its neighbours
_ACROSS_KINKS = 0.01  # the share of elements that may have taken another branch
# Cancellation gives a chain's errors a longer tail than one kernel's: so many elements may be so far over their limit.
_TAIL, _END_OF_TAIL = 0.002, 3
_SLIGHT_RMS, _SLIGHT_ELEMENT = 0.01, 0.1  # as in the budget: below these, a mismatch is low precision


@dataclass
class Honest:
    """What is known of the error that an honest run of the chain makes."""

    narrowest: torch.dtype  # of those that it computes in
    has_kinks: bool
    control: torch.Tensor | None = None  # the chain at the recorded dtypes
    # What the roundings of a hand-written backward change: its steps at those dtypes, less the same on the bench.
    own_roundings: torch.Tensor | None = None
    nudged: list[torch.Tensor] = field(default_factory=list)  # the bench on inputs that are a rounding away


def score_chain(index: int, tested: torch.Tensor, bench: torch.Tensor, honest: Honest) -> Score:
    score = Score(index, Status.PASS, dtype_name(bench.dtype), dtype_name(tested.dtype), tuple(tested.shape))
    if not tested.numel():
        return score
    share, rms_share = _shares(tested, bench, honest)
    wrong, unmatched = int((share > 1).count_nonzero()), is_inexact(tested) and bool(share.isinf().any())
    crossed = honest.has_kinks and not unmatched and wrong <= _ACROSS_KINKS * share.numel()
    excused = crossed or (wrong <= _TAIL * share.numel() and 1 < share.max().item() <= _END_OF_TAIL)
    worst = max(rms_share, 0.0 if excused else share.max().item())
    score.metrics = unmatched_metrics() if unmatched else replace(measure(tested, bench), budget_share=worst)
    if worst <= 1:
        return score

    where = tuple(int(axis) for axis in np.unravel_index(int(share.argmax()), share.shape))
    example = f"the worst, at {list(where)}, is {tested[where].item():.9g}, expected {bench[where].item():.9g}"
    if wrong and not excused:
        score.failure, score.message = Failure.VALUES, f"{wrong} of {share.numel()} elements are wrong; {example}"
    else:
        score.failure = Failure.SPREAD
        score.message = f"the RMS error of its {share.numel()} elements is {rms_share:.3g} times the limit; {example}"
    evidence = Evidence(tested, bench, share.float(), Kind.SUMMING, ())
    cause = likely_cause(evidence)
    # Elements that stand apart prove nothing here: they may have crossed a kink.
    slight = not unmatched and _is_slight(tested, bench) and not (cause and cause.is_fault)
    score.status = Status.WARNING if slight else Status.ERROR
    score.cause, score.picture = cause.text if cause else "", draw_picture(evidence)
    return score


def _shares(tested: torch.Tensor, bench: torch.Tensor, honest: Honest) -> tuple[torch.Tensor, float]:
    """Each element's error over its limit, and the same of the RMS error."""
    others = [other for other in (honest.control, *honest.nudged) if other is not None and other.shape == bench.shape]
    if not is_inexact(tested):
        unsettled = torch.stack([bench != other for other in (bench, *others)]).any(0)
        return torch.where((tested != bench) & ~unsettled, math.inf, 0.0), 0.0
    precision = max(precision_of(honest.narrowest), precision_of(tested.dtype), key=lambda each: each.eps)
    given, expected = as_matrix(widened(tested)), as_matrix(bench)
    error = _distance(given, expected)
    # An overflow, or a mask's lowest value, may show only at the recorded dtypes.
    for rounded in (bench.to(tested.dtype), *others[:1]):
        error.masked_fill_(_distance(given, as_matrix(widened(rounded))) == 0, 0)

    size = finite_magnitude(expected)
    usual = own = size.clamp_min(precision.smallest) * (precision.eps / 2)
    if honest.own_roundings is not None and honest.own_roundings.shape == bench.shape:
        usual = own = usual.maximum(finite_magnitude(as_matrix(honest.own_roundings)))
    for other in others:
        moved = _distance(as_matrix(widened(other)), expected).nan_to_num_(0, 0)
        if other is not honest.control:
            moved /= precision.slack
        own = own.maximum(moved)
        usual = usual.maximum(moved if other is honest.control else moved.clamp_max(_usual(expected, precision.eps)))
    around = torch.maximum(_rms(usual, 1), _rms(usual, 0))
    share = error / (own.maximum(around) * (_ELEMENT_FACTOR * precision.slack))
    beyond = (error - (own - usual) * (_ELEMENT_FACTOR * precision.slack)).clamp_min_(0)
    # Few elements do not average out, so one of them may use its own limit.
    allowed = _RMS_FACTOR * _norm(usual) + _ELEMENT_FACTOR * peak(usual) / math.sqrt(usual.numel())
    return share.reshape(tested.shape), _norm(beyond) / (allowed * precision.slack)


def _usual(bench: torch.Tensor, eps: float) -> float:
    return _USUAL_ROUNDINGS * eps * _norm(finite_magnitude(bench)) / math.sqrt(bench.numel())


def _distance(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Infinite where only one side is finite."""
    distance = (left - right).abs().nan_to_num_(math.inf, math.inf)
    return distance.masked_fill_((left == right) | (left.isnan() & right.isnan()), 0)


def _rms(matrix: torch.Tensor, axis: int) -> torch.Tensor:
    norms = torch.linalg.vector_norm(matrix, dim=axis, keepdim=True, dtype=torch.float64)
    return (norms / math.sqrt(matrix.shape[axis])).to(matrix.dtype)


def _norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()


def _is_slight(tested: torch.Tensor, bench: torch.Tensor) -> bool:
    if not is_inexact(tested):
        return False
    error, size = finite_magnitude(widened(tested) - bench), _norm(finite_magnitude(bench))
    return _norm(error) < _SLIGHT_RMS * size and peak(error) < _SLIGHT_ELEMENT * size / math.sqrt(bench.numel())
