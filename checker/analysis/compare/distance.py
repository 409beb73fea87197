"""How far apart two dumped tensors are, from their files where both have one and otherwise from their statistics."""

import math
from dataclasses import dataclass
from pathlib import Path

from checker.analysis.timeline import elements
from checker.dump.masks import is_masked
from checker.dump.model import TensorSpec
from checker.errors import InputError

# Summing float32 squares one after another loses about this much per element, and devices sum in different orders.
_NORM_SLACK = 2e-10
_SLACK_FROM, _MOST_SLACK = 2**16, 0.05  # shorter sums lose nothing that matters, and no sum is excused more


@dataclass(slots=True)
class Distance:
    """Errors are relative to `scale`, the larger side's root mean square or, for `peak`, its largest magnitude."""

    error: float  # of the tensor as a whole
    peak: float  # of the worst element that is known
    scale: float = 0.0
    metrics: tuple[float, ...] = ()  # msprobe's six, where the files were compared
    remark: str = ""
    unread: bool = False  # a tensor's file could not be read, so its statistics were compared


def distance(target: TensorSpec, golden: TensorSpec, folders: tuple[Path, Path], masks: bool) -> Distance | None:
    """None where nothing can be compared. With `masks`, -inf, -1e9 and the like all mean the same."""
    if elements(target) != elements(golden):
        return Distance(math.inf, math.inf, remark="the shapes differ")
    masked = masks and is_masked(target.min, target.max) and is_masked(golden.min, golden.max)
    if target.data_name and golden.data_name and target.shape == golden.shape and elements(target):
        from checker.analysis.compare.tensors import compare_files

        try:
            return Distance(*compare_files(target, golden, folders, masked))
        except InputError as error:
            found = _by_statistics(target, golden, masked)
            if found:
                found.remark, found.unread = f"statistics only: {error}", True
            return found
    return _by_statistics(target, golden, masked)


def _by_statistics(target: TensorSpec, golden: TensorSpec, masked: bool) -> Distance | None:
    if target.min is None or target.max is None or golden.min is None or golden.max is None:
        return Distance(0.0, 0.0) if target.checksum and target.checksum == golden.checksum else None
    if (target.min, target.max, target.mean, target.norm) == (golden.min, golden.max, golden.mean, golden.norm):
        return Distance(0.0, 0.0)
    pairs = [(target.max, golden.max)] if masked else [(target.max, golden.max), (target.min, golden.min)]
    largest = gap = 0.0
    for a, b in pairs:
        if math.isfinite(a) and math.isfinite(b):
            largest, gap = max(largest, abs(a), abs(b)), max(gap, abs(a - b))
        elif str(a) != str(b):
            return Distance(math.inf, math.inf, remark="NaN or infinity on one side only")
    peak = gap / largest if largest else 0.0
    size = elements(target)
    error, scale = peak, largest
    if len(pairs) == 2 and size > 1 and target.norm is not None and golden.norm is not None:
        norm = max(target.norm, golden.norm)
        if 0 < norm < math.inf:
            scale = norm / math.sqrt(size)
            means = 0.0 if target.mean is None or golden.mean is None else abs(target.mean - golden.mean) / scale
            sums = max(abs(target.norm - golden.norm) / norm, means if math.isfinite(means) else 0.0)
            slack = min(size * _NORM_SLACK, _MOST_SLACK) if size > _SLACK_FROM else 0.0
            error = max(sums - slack, 0.0)
    return Distance(error, peak, scale)
