"""The error budget: is an output as close to the bench as an honest kernel's would be?"""

import math
from dataclasses import dataclass

import torch

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.records import Metrics, Status
from checker.scoring.bias import lean
from checker.scoring.blocks import SHORTEST_ROW, Block, as_matrix, blocks, same_bits
from checker.scoring.evidence import Expectation
from checker.scoring.floors import Floors
from checker.scoring.masks import set_fill_aside
from checker.scoring.metrics import Tally, squares
from checker.scoring.precision import is_inexact, precision_of
from checker.scoring.severity import is_gross

ELEMENT_FACTOR = 4
RMS_FACTOR = 2.5
WARNING_RMS = 0.01
# Normal errors that pass a limit once in 50,000 elements pass half of it a thousand times as often, and twice it never.
_SHARE_BY_CHANCE, _NEAR_FOR_EACH, _FURTHEST_BY_CHANCE = 2e-5, 20, 2
ROW_SHARE = 0.35  # the RMS of a row's errors over their limits: five times an honest row's


@dataclass
class Assessment:
    metrics: Metrics
    status: Status
    tally: Tally  # from which the metrics come
    rms_share: float = 0.0  # the whole tensor's error over its limit
    share: torch.Tensor | None = None  # each element's error over its limit, when asked for
    worst_row: tuple[float, int] = (0.0, 0)  # its RMS error over the limit, and its number in `as_matrix`
    lean: tuple[float, str] = (0.0, "")  # how one-sided the roundings are, over the limit, and to which side


def assess(tested: torch.Tensor, expected: Expectation, *, keep_shares: bool = False) -> Assessment:
    exact = expected.kind in (Kind.EXACT, Kind.RANKING) or not is_inexact(tested)
    return (_assess_exact if exact else _assess_rounded)(tested, expected, keep_shares)


def _assess_exact(tested: torch.Tensor, expected: Expectation, keep_shares: bool) -> Assessment:
    bench = expected.bench
    tally, shape, wrong = Tally(precision_of(tested.dtype)), tested.shape, 0
    if same_bits(tested, bench):
        return Assessment(tally.metrics(), Status.PASS, tally)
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
        return Assessment(tally.metrics(), Status.PASS, tally)
    share = None if share is None else share.reshape(shape)
    return Assessment(tally.metrics(math.inf), Status.ERROR, tally, 0.0, share)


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
    worst_row, over, near = (0.0, 0), 0, 0
    for block in blocks(bench):
        before = tally.error_squares
        difference = tally.add(tested[block], bench[block])
        error, ulp = difference.error, difference.ulp
        if expected.steps and floors.control is not None:
            error = torch.fmin(error, (widened(tested[block]) - floors.rounded_control(block)).abs())
            error_squares += squares(error)
        else:
            error_squares += tally.error_squares - before
        honest_squares += floors.honest_squares(block, difference)
        if difference.unmatched is not None:
            error = error.masked_fill(difference.unmatched, math.inf)
        elif difference.ulp_error <= 1 and shares is None:  # no floor could matter
            worst = max(worst, difference.ulp_error / factor)
            continue
        limit = ulp.clamp_min(floors.floor(block, difference)).mul_(factor)
        widest_limit = max(widest_limit, limit.amax().item())
        share = error / limit
        if tested.dtype.itemsize <= 2:  # wider types use their slack, and a whole row may use it alike
            worst_row = max(worst_row, _worst_row(share, block))
        if floors.before is not None:
            share = share.maximum(error / floors.limit_of_update(block, difference, factor))
        worst = max(worst, worst_here := share.amax().item())
        if worst_here > 0.5:
            over, near = over + int((share > 1).count_nonzero()), near + int((share > 0.5).count_nonzero())
        if shares is not None:
            shares[block] = share
    if not floors.pointwise and _is_chance(worst, over, near, tally.count):
        worst = 1.0
    # Few elements do not average out, so one of them may use half of its own limit.
    allowed = (RMS_FACTOR * precision.slack) ** 2 * honest_squares + widest_limit * widest_limit / 4
    rms_share = math.sqrt(error_squares / allowed) if 0 < allowed < math.inf and tally.max_ulp > 1 else 0.0
    leaning = lean(tested, bench, floors.control, expected.has_constant) if tally.max_ulp > 0.5 else (0.0, "")
    metrics = tally.metrics(max(worst, rms_share, worst_row[0], leaning[0]))
    if metrics.budget_share <= 1:
        return Assessment(metrics, Status.PASS, tally, rms_share)
    slight = worst < math.inf and tally.relative_rms < WARNING_RMS
    if slight and shares is not None:
        slight = not is_gross(tested, floors, shares)
    status, shares = Status.WARNING if slight else Status.ERROR, None if shares is None else shares.reshape(shape)
    return Assessment(metrics, status, tally, rms_share, shares, worst_row, leaning)


def _is_chance(worst: float, over: int, near: int, count: int) -> bool:
    """Whether the few elements over their limits are just the end of the many that are over half of theirs.

    The largest of many random errors grows with their number. The RMS tests judge how large they all are.
    """
    return 1 < worst <= _FURTHEST_BY_CHANCE and over <= count * _SHARE_BY_CHANCE and near >= _NEAR_FOR_EACH * over


def _worst_row(shares: torch.Tensor, block: Block) -> tuple[float, int]:
    """A fault in one row of many is lost in the whole tensor's RMS. One element may still use all of its limit."""
    width = shares.shape[1]
    if width < SHORTEST_ROW:
        return 0.0, 0
    norm, row = torch.linalg.vector_norm(shares, dim=1).max(0)
    return norm.item() / math.sqrt(ROW_SHARE**2 * width + 1), block[0].start + int(row)
