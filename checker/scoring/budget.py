"""The error budget: is an output as close to the bench as an honest kernel's would be?"""

import math
from dataclasses import dataclass

import torch

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.records import Metrics, Status
from checker.scoring.blocks import as_matrix, blocks, same_bits
from checker.scoring.evidence import Expectation
from checker.scoring.floors import Floors
from checker.scoring.masks import set_fill_aside
from checker.scoring.metrics import Tally, squares
from checker.scoring.precision import is_inexact, precision_of

ELEMENT_FACTOR = 4
RMS_FACTOR = 2.5
WARNING_RMS = 0.01
GROSS_ERROR = 0.1  # of an element's own size, or of the tensor's RMS if that is larger


@dataclass
class Assessment:
    metrics: Metrics
    status: Status
    rms_share: float = 0.0  # the whole tensor's error over its limit
    share: torch.Tensor | None = None  # each element's error over its limit, when asked for
    unmatched: bool = False  # a NaN or infinity on one side only


def assess(tested: torch.Tensor, expected: Expectation, *, keep_shares: bool = False) -> Assessment:
    exact = expected.kind in (Kind.EXACT, Kind.RANKING) or not is_inexact(tested)
    return (_assess_exact if exact else _assess_rounded)(tested, expected, keep_shares)


def _assess_exact(tested: torch.Tensor, expected: Expectation, keep_shares: bool) -> Assessment:
    bench = expected.bench
    if same_bits(tested, bench):
        return Assessment(Metrics(1.0, 0.0, 0.0, 0.0, 0.0, 0.0), Status.PASS)
    tally, shape, wrong = Tally(precision_of(tested.dtype)), tested.shape, 0
    tested, bench = as_matrix(tested), as_matrix(bench)
    control = None if expected.control is None else as_matrix(expected.control)
    share = torch.zeros(bench.shape) if keep_shares else None
    equal = []
    for block in blocks(bench):
        rounded = bench[block].to(tested.dtype) if is_inexact(tested) else bench[block]
        if same_bits(tested[block], rounded):
            equal.append(block)
            continue
        tally.add(tested[block], rounded)
        differs = _differs(tested[block], rounded)
        if control is not None:  # a scalar argument rounds differently at the dumped precision
            differs &= _differs(tested[block], control[block].to(rounded.dtype))
        wrong += int(differs.count_nonzero())
        if share is not None:
            share[block].masked_fill_(differs, math.inf)
    for block in equal if tally.count else ():  # they count in the metrics of an output that differs
        tally.add(tested[block], tested[block])
    # Quantising puts a few elements on the other side of a step.
    quantised = expected.steps and expected.kind is not Kind.EXACT and any(map(is_inexact, expected.operands))
    if not wrong or (quantised and not is_inexact(tested) and tally.max_error <= 1 and wrong <= tally.count / 50):
        return Assessment(tally.metrics(), Status.PASS)
    share = None if share is None else share.reshape(shape)
    return Assessment(tally.metrics(math.inf), Status.ERROR, 0.0, share, tally.unmatched)


def _differs(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if is_inexact(left) or is_inexact(right):
        left, right = widened(left), widened(right)
        return (left != right) & ~(left.isnan() & right.isnan())
    return left.long() != right.long()


def _assess_rounded(tested: torch.Tensor, expected: Expectation, keep_shares: bool) -> Assessment:
    tested, expected = set_fill_aside(tested, expected, ELEMENT_FACTOR)
    floors, shape = Floors(expected, tested.dtype), tested.shape
    precision, bench, tested = floors.precision, floors.bench, as_matrix(tested)
    tally, factor = Tally(precision), ELEMENT_FACTOR * precision.slack
    shares = torch.zeros(bench.shape) if keep_shares else None
    worst = error_squares = honest_squares = widest_limit = 0.0
    for block in blocks(bench):
        before = tally.error_squares
        difference = tally.add(tested[block], bench[block])
        error, ulp = difference.error, difference.ulp
        if expected.steps and floors.control is not None:
            error = torch.fmin(error, (widened(tested[block]) - floors.rounded_control(block)).abs())
            error_squares += squares(error)
        else:
            error_squares += tally.error_squares - before
        honest_squares += floors.honest_squares(block, ulp)
        if difference.unmatched is not None:
            error = error.masked_fill(difference.unmatched, math.inf)
        elif difference.ulp_error <= 1 and shares is None:  # no floor could matter
            worst = max(worst, difference.ulp_error / factor)
            continue
        limit = ulp.clamp_min(floors.floor(block, difference.magnitude)).mul_(factor)
        share = error / limit
        worst, widest_limit = max(worst, share.amax().item()), max(widest_limit, limit.amax().item())
        if shares is not None:
            shares[block] = share
    # Few elements do not average out, so one of them may use half of its own limit.
    allowed = (RMS_FACTOR * precision.slack) ** 2 * honest_squares + widest_limit * widest_limit / 4
    rms_share = math.sqrt(error_squares / allowed) if 0 < allowed < math.inf and tally.max_ulp > 1 else 0.0
    metrics = tally.metrics(max(worst, rms_share))
    if metrics.budget_share <= 1:
        return Assessment(metrics, Status.PASS, rms_share)
    slight = worst < math.inf and tally.relative_rms < WARNING_RMS
    if slight and shares is not None:
        slight = not _any_gross(tested, bench, shares, math.sqrt(tally.bench_squares / tally.count))
    status = Status.WARNING if slight else Status.ERROR
    return Assessment(metrics, status, rms_share, None if shares is None else shares.reshape(shape), tally.unmatched)


def _any_gross(tested: torch.Tensor, bench: torch.Tensor, shares: torch.Tensor, rms: float) -> bool:
    for block in blocks(bench):
        error = (widened(tested[block]) - bench[block]).abs()
        if ((shares[block] > 1) & (error > GROSS_ERROR * bench[block].abs().clamp_min(rms))).any():
            return True
    return False
