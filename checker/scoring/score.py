"""Scores one output, asking for costlier evidence only while it is over budget."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.records import Failure, Score, Status
from checker.scoring import standards
from checker.scoring.blocks import as_matrix
from checker.scoring.budget import Assessment, assess
from checker.scoring.causes import likely_cause
from checker.scoring.evidence import Evidence, Expectation
from checker.scoring.metrics import Tally, measure, unmatched_metrics
from checker.scoring.picture import draw_picture
from checker.scoring.precision import dtype_name, is_inexact, precision_of
from checker.scoring.severity import is_fault

# `msprobe` is one of these, by the dump's framework.
MSPROBE_RULES = ("msprobe mindspore", "msprobe pytorch")


def score_output(index: int, tested: torch.Tensor, looks: Iterable[Expectation], standard: str = "budget") -> Score:
    """`looks` yields ever better informed expectations; the first has the bench alone."""
    return _score(index, tested, looks, standard)[0]


def score_in_blocks(
    index: int, tested: torch.Tensor, axis: int, blocks: Iterable[tuple[slice, Iterable[Expectation]]], standard: str
) -> Score:
    """Each block along an axis has looks of its own. The first of the worst status speaks for the output."""
    total, largest_share = Tally(precision_of(tested.dtype)), 0.0
    worst: Score | None = None
    for block, looks in blocks:
        part = tested.narrow(axis, block.start, block.stop - block.start).contiguous()
        if worst and worst.status is Status.ERROR:  # the rest only adds to the metrics
            assessment = assess(part, next(iter(looks)))
        else:
            origin = [block.start if at == axis else 0 for at in range(tested.dim())]
            score, assessment = _score(index, part, looks, standard, origin)
            if score.status.is_finding:
                place = f"indices {block.start} to {block.stop - 1} of axis {axis}"
                score.message += f" (in the first block that is so wrong: {place})"
            if worst is None or score.status.severity > worst.status.severity:
                worst = score
            largest_share = max(largest_share, assessment.metrics.budget_share)
        total.include(assessment.tally)
    assert worst is not None
    total.count = tested.numel()  # an exact block that is right has not been counted
    metrics = unmatched_metrics() if total.unmatched else total.metrics(largest_share)
    # Causes and pictures speak of where in the whole output the errors lie.
    return replace(worst, shape=tuple(tested.shape), metrics=metrics, cause="", picture=None)


def _score(
    index: int, tested: torch.Tensor, looks: Iterable[Expectation], standard: str, origin: Sequence[int] = ()
) -> tuple[Score, Assessment]:
    """`origin` is where the tensor begins, if it is a block of the output."""
    looks, trouble = iter(looks), ""
    expected = next(looks)
    assessment = assess(tested, expected)
    while standard not in MSPROBE_RULES and _needs_another_look(standard, tested, expected, assessment):
        try:
            if (better := next(looks, None)) is None:
                break
            expected, assessment = better, assess(tested, better)
        except Exception as error:
            if not assessment.status.is_finding:
                raise
            trouble = f" (no closer look could be taken: {type(error).__name__})"
            break
    if assessment.tally.unmatched:
        assessment.metrics = unmatched_metrics()
    dtypes = dtype_name(expected.bench.dtype), dtype_name(tested.dtype)
    score = Score(index, assessment.status, *dtypes, tuple(tested.shape), assessment.metrics)
    # No standard accepts a wrong integer, or a NaN where there should be none.
    beyond_any_standard = not is_inexact(tested) or assessment.tally.unmatched
    if standard == MSPROBE_RULES[0] and not beyond_any_standard:
        # Its absolute limit is under one rounding of most half-precision values, so its bench has their dtype.
        rounded = measure(tested, expected.bench.to(tested.dtype))
        score.metrics = replace(rounded, budget_share=assessment.metrics.budget_share)
        score.status, score.message = standards.msprobe_mindspore(rounded)
    elif standard != "budget" and not beyond_any_standard:
        score.status, score.message = _apply(standard, tested, expected, assessment)
    if score.status.is_finding:
        score.failure = Failure.VALUES
    if score.status.is_finding and assessment.status.is_finding:
        try:
            _explain(score, tested, expected, origin)
        except Exception as error:  # the finding stands without its explanation
            score.message = score.message or "is over its error budget"
            trouble = f" (apicheck could not explain it: {type(error).__name__}: {error})"
        score.message += trouble
    return score, assessment


def _needs_another_look(standard: str, tested: torch.Tensor, expected: Expectation, assessment: Assessment) -> bool:
    ratios_need_control = standard.startswith("L") and expected.control is None and is_inexact(tested)
    if expected.sensitivity is not None and assessment.rms_share > 1:  # more nudges help only single elements
        return False
    return assessment.status is not Status.PASS or ratios_need_control


def _explain(score: Score, tested: torch.Tensor, expected: Expectation, origin: Sequence[int]) -> None:
    assessment = assess(tested, expected, keep_shares=True)
    assert assessment.share is not None
    evidence = Evidence(tested, expected.bench, assessment.share, expected.kind, expected.operands)
    evidence.inputs, evidence.before = expected.inputs, expected.before
    evidence.lean = assessment.lean[1] if assessment.lean[0] > 1 else ""
    held_to_budget = not score.message  # another standard has given its own
    if held_to_budget:
        score.status, score.message = assessment.status, _describe(evidence, assessment, origin)
        score.failure = Failure.VALUES if (assessment.share > 1).any() else Failure.SPREAD
        if score.failure is Failure.SPREAD and assessment.lean[0] == assessment.metrics.budget_share:
            score.failure = Failure.BIAS
    cause = likely_cause(evidence)
    if held_to_budget and score.status is Status.WARNING and is_fault(evidence, cause):
        score.status = Status.ERROR
    score.cause, score.picture = cause.text if cause else "", draw_picture(evidence)


def _apply(standard: str, tested: torch.Tensor, expected: Expectation, assessment: Assessment) -> standards.Ruling:
    if standard == MSPROBE_RULES[1]:
        return standards.msprobe_pytorch(tested, expected.bench, assessment.metrics)
    if expected.kind in (Kind.EXACT, Kind.RANKING):
        return assessment.status, ""
    control = expected.bench if expected.control is None else expected.control
    return standards.error_ratios(standard, tested, expected.bench, control)


def _describe(evidence: Evidence, assessment: Assessment, origin: Sequence[int]) -> str:
    share, count = evidence.share, evidence.share.numel()
    wrong = int((share > 1).count_nonzero())
    where = tuple(int(axis) for axis in np.unravel_index(_worst_element(evidence), share.shape))
    tested, bench = evidence.tested[where].item(), evidence.bench[where].item()
    worst = f"{_position(where, origin)}, is {_number(tested)}, expected {_number(bench)}"
    if share[where] < math.inf:
        worst += f" within {abs(tested - bench) / share[where].item():.3g}"
    if wrong:
        return f"{wrong} of {count} elements are wrong; the worst, at {worst}"
    if assessment.lean[0] == assessment.metrics.budget_share:
        return f"its {count} elements are rounded {evidence.lean}, not to the nearest value; the worst, at {worst}"
    if (row_share := assessment.worst_row[0]) > assessment.rms_share:
        first = np.unravel_index(assessment.worst_row[1] * as_matrix(share).shape[1], share.shape)
        row = f"the row that begins at {_position(first, origin)}"
        return f"the RMS error of {row} is {row_share:.3g} times the limit; the worst element, at {worst}"
    return f"the RMS error of its {count} elements is {assessment.rms_share:.3g} times the limit; the worst, at {worst}"


def _position(indices: Iterable[Any], origin: Sequence[int]) -> list[int]:
    return [int(index) + start for index, start in zip_longest(indices, origin, fillvalue=0)]


def _worst_element(evidence: Evidence) -> int:
    """Its flat index. Of several with the same share, as where no error is allowed, it has the largest error."""
    share = evidence.share.reshape(-1)
    tied = (share == share.max()).nonzero()[:, 0]
    if len(tied) < 2:
        return int(share.argmax())
    tested, bench = (widened(side.reshape(-1)[tied]) for side in (evidence.tested, evidence.bench))
    return int(tied[(tested - bench).abs().nan_to_num(math.inf, math.inf).argmax()])


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"
