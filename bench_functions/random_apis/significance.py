"""Tests whose false-alarm rate is bounded for every sample size, by Chernoff's and Hoeffding's inequalities."""

import math
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Draw

# Each test raises a false alarm with a probability below exp(-EVIDENCE), about 5e-12; a call makes under 200.
EVIDENCE = 26.0
_TAILS = [1e-5, 1e-4, 1e-3, 0.01, 0.025]
_QUANTILES = [*_TAILS, *(step / 20 for step in range(1, 20)), *(1 - tail for tail in reversed(_TAILS))]


def resolution(dtype: torch.dtype) -> float:
    """How finely an honest kernel holds a rate or a scale: in the tensor's dtype, and in float32 at best."""
    return max(torch.finfo(dtype).eps if dtype.is_floating_point else 0.0, torch.finfo(torch.float32).eps)


def too_many(count: int, trials: int, chance: float) -> bool:
    """Whether so many successes rule out independent trials of at most this chance."""
    if count <= trials * chance:
        return False
    if chance <= 0:
        return True
    misses = trials - count
    of_misses = misses * math.log(misses / (trials * (1 - chance))) if misses else 0.0
    return count * math.log(count / (trials * chance)) + of_misses > EVIDENCE


def rate_differs(count: int, trials: int, chance: float, slack: float) -> bool:
    return too_many(count, trials, chance + slack) or too_many(trials - count, trials, 1 - chance + slack)


def sum_limit(squared_ranges: float) -> float:
    """How far a sum of independent terms strays from its mean, given the sum of their squared ranges."""
    return math.sqrt(EVIDENCE * squared_ranges / 2)


def not_uniform(low: Tensor, high: Tensor, slack: float) -> str | None:
    """Of independent values that should be uniform on (0, 1), each known to lie between its `low` and `high`."""
    edges, total = low.new_tensor(_QUANTILES), low.numel()
    surely, perhaps = (
        torch.bucketize(x.flatten().contiguous(), edges).bincount(minlength=len(edges)).cumsum(0).tolist()
        for x in (high, low)
    )
    faults = [
        (abs(count / total - quantile), count / total, quantile)
        for quantile, least, most in zip(_QUANTILES, surely, perhaps, strict=False)
        for count, off in (
            (least, too_many(least, total, quantile + slack)),
            (most, too_many(total - most, total, 1 - quantile + slack)),
        )
        if off
    ]
    if not faults:
        return None
    _, share, quantile = max(faults)
    return f"{share:.3%} of {total} values lie below the distribution's {quantile:.3%} quantile"


def neighbours_agree(events: Tensor, known: Tensor, chance: float, slack: float) -> str | None:
    """Whether independent events coincide too often along an axis, as they do when a mask or a stream is reused."""
    for axis, size in enumerate(events.shape):
        if size < 2:
            continue
        (first, second), (first_known, second_known) = (
            x.narrow(axis, 0, size // 2 * 2).unflatten(axis, (-1, 2)).unbind(axis + 1) for x in (events, known)
        )
        pairs = first_known & second_known
        count, trials = int((pairs & (first != second)).count_nonzero()), int(pairs.count_nonzero())
        if rate_differs(count, trials, 2 * chance * (1 - chance), 2 * slack):
            return f"neighbours along axis {axis} are not independent: {count} of {trials} pairs differ"
    return None


def gradient_of(draw: Draw, argument: Any) -> Tensor | None:
    """The device's gradient of one of the call's tensors."""
    pairs = zip(draw.arguments.tensors, draw.gradients, strict=False)
    return next((gradient for leaf, gradient in pairs if leaf is argument), None)


def first_fault(wrong: Tensor, found: Tensor, what: str) -> str | None:
    """Describes the elements that are wrong, if any is."""
    if not wrong.any():
        return None
    index = tuple(int(axis) for axis in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape or (1,)))
    value = found.expand(wrong.shape).reshape(wrong.shape or (1,))[index].item()
    return f"{int(wrong.count_nonzero())} of {wrong.numel()} {what}; the first is {value:.6g} at {list(index)}"
