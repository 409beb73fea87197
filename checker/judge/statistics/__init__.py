"""Holds each call's recorded statistics against what those of its inputs allow. Needs no device and no framework."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bench_functions.traits import Trait, has_trait
from checker.dump.model import Call
from checker.judge.observations import STATISTICS, Observation
from checker.judge.statistics.bounds import MAX, MEAN, MIN, RMS
from checker.judge.statistics.claims import Claim, claims_on
from checker.plan.case import LikeCalls
from checker.records import Failure, Score, Status

_NAMES = ("Min", "Max", "Mean", "Norm")
# As in the error budget: an element that is off by a tenth, or 1% of RMS error, is more than low precision.
_GROSS = np.array([[0.1], [0.1], [0.01], [0.01]])
_STILL_ARRIVING = "a collective may still have been writing to the tensor; --replay does not use the recorded outputs"


@dataclass
class Held:
    calls: int = 0  # of which the statistics could have shown a fault
    wrong: dict[int, list[Observation]] = field(default_factory=lambda: defaultdict(list))  # by the call's `id`


def hold_statistics(groups: Iterable[LikeCalls], standard: str, communicates: bool = False) -> Held:
    """Another standard than the error budget decides itself what is precise enough, so only errors count under it."""
    held = Held()
    with np.errstate(all="ignore"):
        for like in groups:
            known = np.zeros(len(like.calls), bool)
            doubt = _STILL_ARRIVING if communicates and has_trait(like.calls[0].api, Trait.VIEW) else ""
            for claim in claims_on(like):
                known |= claim.allowed.has_nan | ~np.isnan(claim.allowed.upper).all(0)
                for call, score in _broken(claim, like.calls):
                    if standard != "budget" and score.status is Status.WARNING:
                        continue
                    seen = held.wrong[id(call)]
                    if not seen or seen[-1].direction != claim.direction:
                        seen.append(Observation(claim.direction, STATISTICS, doubt=doubt))
                    seen[-1].scores.append(score)
            held.calls += int(known.sum())
    return held


def _broken(claim: Claim, calls: Sequence[Call]) -> Iterator[tuple[Call, Score]]:
    found, allowed = claim.found, claim.allowed
    vanished, appeared = allowed.has_nan & found.no_nan, allowed.no_nan & found.has_nan
    gaps = np.fmax(allowed.lower - found.upper, found.lower - allowed.upper)
    wrong = vanished | appeared | (gaps > 0).any(0)
    if not wrong.any():
        return
    values = (found.lower + found.upper) / 2
    nearest = np.where(values < allowed.lower, allowed.lower, allowed.upper)
    sizes = np.fmax(np.abs(nearest), allowed.lower[RMS])
    limits = 2 * allowed.precision.error if claim.exact else _GROSS
    gross = gaps > limits * sizes
    for at in np.flatnonzero(wrong):
        status, cause = Status.ERROR, ""
        if vanished[at]:
            message, cause = (
                f"has Min {values[MIN, at]:.7g} and Max {values[MAX, at]:.7g}, but an input holds a NaN",
                "drops a NaN",
            )
        elif appeared[at]:
            message, cause = "has a NaN, which these inputs cannot give", "NaN or overflow"
        else:
            worst = max((MAX, MIN, RMS, MEAN), key=lambda each: (gross[each, at], gaps[each, at] > 0))
            status = Status.ERROR if gross[worst, at] else Status.WARNING
            scale = math.sqrt(found.count) if worst == RMS else 1
            value, low, high = (scale * numbers[worst, at] for numbers in (values, allowed.lower, allowed.upper))
            message = f"has {_NAMES[worst]} {value:.7g}, but the inputs allow {_between(low, high)}"
        if claim.parts > 1:
            message = f"(with the {claim.parts - 1} after it) {message}"
        dtype, shape = claim.spec.dtype, claim.spec.shape
        score = Score(claim.output, status, dtype, dtype, shape, message=message, cause=cause, failure=Failure.VALUES)
        yield calls[at], score


def _between(low: float, high: float) -> str:
    if not (math.isfinite(low) and math.isfinite(high)):
        return f"at least {low:.7g}" if math.isfinite(low) else f"at most {high:.7g}"
    return f"only {low:.7g}" if f"{low:.7g}" == f"{high:.7g}" else f"only {low:.7g} to {high:.7g}"
