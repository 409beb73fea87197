"""Other people's pass rules, for those who must report against them. Each returns a status and its reason."""

import math
from collections import Counter

import torch

from bench_functions.arguments import widened
from checker.records import Metrics, Status
from checker.scoring.blocks import as_matrix, blocks
from checker.scoring.metrics import Tally
from checker.scoring.precision import precision_of

Ruling = tuple[Status, str]

# Limits of the ratios for the largest relative error, and for the mean relative and RMS errors.
_LEVELS = {"L0": (10.0, 2.0), "L1": (5.0, 1.5), "L2": (2.0, 1.2)}
_SMALL_VALUE_RATIO = 2.0
# What counts as a small value, its absolute tolerance, and the floor of a ratio's denominator.
_RATIO_CONSTANTS = {
    torch.float16: (2.0**-10, 1e-16, 2.0**-11),
    torch.bfloat16: (2.0**-10, 1e-16, 2.0**-8),
    torch.float32: (2.0**-20, 2.0**-30, 2.0**-14),
}


def _relative_eps(tested: torch.Tensor, bench: torch.Tensor) -> float:
    return 2.0**-8 if tested.dtype == torch.bfloat16 else precision_of(bench.dtype).eps


def msprobe_mindspore(metrics: Metrics) -> Ruling:
    reasons = []
    if not metrics.cosine > 0.99:
        reasons.append(f"cosine {metrics.cosine:.6g} is not above 0.99")
    if not metrics.max_abs_error < 0.001:
        reasons.append(f"max absolute error {metrics.max_abs_error:.3g} is not below 0.001")
    return Status.ERROR if reasons else Status.PASS, " and ".join(reasons)


def msprobe_pytorch(tested: torch.Tensor, bench: torch.Tensor, metrics: Metrics) -> Ruling:
    if tested.numel() > 1 and metrics.cosine <= 0.99:
        return Status.ERROR, f"cosine {metrics.cosine:.6g} is not above 0.99"
    if metrics.max_abs_error < 0.001:
        return Status.PASS, ""
    thresholds = (0.01, 0.001) if tested.dtype.itemsize <= 2 else (0.001, 0.0001)
    eps, beyond = _relative_eps(tested, bench), [0, 0]
    tested, bench = as_matrix(tested), as_matrix(bench)
    for block in blocks(bench):
        relative = (widened(tested[block]) - bench[block]).abs() / (bench[block].abs() + eps)
        beyond = [count + int((relative >= limit).sum()) for count, limit in zip(beyond, thresholds, strict=True)]
    for status, count, limit in zip((Status.ERROR, Status.WARNING), beyond, thresholds, strict=True):
        if count >= limit * bench.numel():
            return status, f"{count} of {bench.numel()} elements have a relative error of {limit} or more"
    return Status.PASS, ""


def error_ratios(level: str, tested: torch.Tensor, bench: torch.Tensor, control: torch.Tensor) -> Ruling:
    """The device's errors as multiples of the control's."""
    small, tolerance, floor = _RATIO_CONSTANTS.get(tested.dtype, _RATIO_CONSTANTS[torch.float32])
    ours, theirs = (_errors(side, tested.dtype, bench, small, tolerance) for side in (tested, control))
    widest, typical = _LEVELS[level]
    reasons = []
    for name, limit in zip(ours, (widest, typical, typical, _SMALL_VALUE_RATIO), strict=True):
        ratio = ours[name] / max(theirs[name], floor)
        if ratio > limit:
            reasons.append(f"{name} is {ratio:.3g} times the control's ({level} allows {limit:g})")
    return Status.ERROR if reasons else Status.PASS, " and ".join(reasons)


def _errors(
    side: torch.Tensor, dtype: torch.dtype, bench: torch.Tensor, small: float, tolerance: float
) -> dict[str, float]:
    side, bench = as_matrix(side), as_matrix(bench)
    sums: dict[str, float] = Counter()  # type: ignore[assignment]
    largest = 0.0
    for block in blocks(bench):
        rounded = side[block].to(dtype)
        difference = Tally(precision_of(dtype)).add(rounded, bench[block])
        normal = difference.magnitude > small
        error = difference.error.where(normal, 0)
        relative = error / (difference.magnitude + _relative_eps(rounded, bench))
        largest = max(largest, relative.max().item())
        sums["normal"] += normal.sum().item()
        sums["relative"] += relative.sum().item()
        sums["squares"] += error.square().sum().item()
        sums["small wrong"] += (~normal & (difference.error > tolerance)).sum().item()
    return {
        "the max relative error": largest,
        "the mean relative error": sums["relative"] / max(sums["normal"], 1),
        "the RMS error": math.sqrt(sums["squares"] / max(sums["normal"], 1)),
        "the share of wrong small values": sums["small wrong"] / max(bench.numel() - sums["normal"], 1),
    }
