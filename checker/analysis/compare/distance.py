"""How far apart two dumped tensors are, from their files where both have one and otherwise from their statistics."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checker.analysis.timeline import elements
from checker.dump.dtypes import EPSILONS
from checker.dump.masks import is_masked
from checker.dump.model import TensorSpec
from checker.errors import InputError

if TYPE_CHECKING:
    from checker.analysis.compare.padding import Padding

# Summing float32 squares one after another loses about this much per element, and devices sum in different orders.
_NORM_SLACK = 2e-10
_SLACK_FROM, _MOST_SLACK = 2**16, 0.05  # shorter sums lose nothing that matters, and no sum is excused more
_SHARE_SLACK = 1e-3  # of the share that a mask hides, which is read from a rounded mean
AGREE = 0.05  # tensors that are further apart are never said to agree

Folders = tuple[Path, Path]
statistics_of = attrgetter("max", "min", "mean", "norm")


@dataclass(slots=True)
class Distance:
    """Errors are relative to `scale`, the larger side's root mean square or, for `peak`, its largest magnitude.

    Several pairs of tensors may share one, so it is never changed.
    """

    error: float  # of the tensor as a whole
    peak: float  # of the worst element that is known
    scale: float = 0.0
    metrics: tuple[float, ...] = ()  # msprobe's six, where the files were compared
    remark: str = ""
    unread: bool = False  # a tensor's file could not be read, so its statistics were compared
    is_partial: bool = False  # masks fill the statistics, so only the largest values were compared
    is_permuted: bool = False  # one side's axes were put in another order
    is_padded: bool = False  # the tensors differ at padded positions, which were left out

    @property
    def worst(self) -> float:
        return max(self.error, self.peak)


def distance(
    target: TensorSpec, golden: TensorSpec, folders: Folders, masks: bool, padding: "Padding | None" = None
) -> Distance | None:
    """None where nothing can be compared. With `masks`, -inf, -1e9 and the like all mean the same."""
    if target.dtype != golden.dtype and masks and _are_unlike_masks(target, golden):
        return mask_distance(target, golden, folders)
    if target.shape != golden.shape and elements(target) != elements(golden):
        return Distance(math.inf, math.inf, remark="the shapes differ")
    masked = masks and is_masked(target.min, target.max) and is_masked(golden.min, golden.max)
    if target.data_name and golden.data_name and elements(target):
        from checker.analysis.compare.tensors import compare_files

        try:
            return Distance(**compare_files(target, golden, folders, masked, padding))
        except InputError as error:
            found = by_statistics(target, golden, masked)
            return found and replace(found, remark=f"statistics only: {error}", unread=True)
    return by_statistics(target, golden, masked)


def is_mask(spec: TensorSpec) -> bool:
    return spec.dtype in ("bool", "uint8") or is_masked(spec.min, spec.max)


def is_data(spec: TensorSpec) -> bool:
    """An activation or a weight, as opposed to a mask, an index or a scalar."""
    return spec.dtype in EPSILONS and elements(spec) > 1 and not (spec.max == 0 and is_masked(spec.min, spec.max))


def _are_unlike_masks(target: TensorSpec, golden: TensorSpec) -> bool:
    """One is added to the scores, and the other is boolean."""
    return is_mask(target) and is_mask(golden) and (target.dtype in EPSILONS) != (golden.dtype in EPSILONS)


def mask_distance(
    target: TensorSpec, golden: TensorSpec, folders: Folders, opposite: tuple[bool, ...] = (False, True)
) -> Distance | None:
    """By the positions that they hide. `opposite`: whether one may, or must, mark what the other does not."""
    if target.data_name and golden.data_name and elements(target) and elements(golden):
        from checker.analysis.compare.tensors import unlike_share

        try:
            share = unlike_share(target, golden, folders, opposite)
        except InputError:
            share = None
    else:
        ours, theirs = _marked_share(target), _marked_share(golden)
        if ours is None or theirs is None:
            return None
        share = min(abs(ours - (1 - theirs if inverts else theirs)) for inverts in opposite)
        share = share if share > _SHARE_SLACK else 0.0
    if not share:
        return None if share is None else Distance(0.0, 0.0)
    return Distance(share, 1.0, remark=f"the masks disagree on {share:.1%} of the positions")


def _marked_share(mask: TensorSpec) -> float | None:
    if mask.min is None or mask.mean is None or not math.isfinite(mask.mean):
        return None
    return mask.mean / mask.min if mask.min < 0 else mask.mean


def as_repeated(target: TensorSpec, golden: TensorSpec) -> Distance | None:
    """Where one repeats the other's values, as a broadcast bias or grouped keys do; otherwise None."""
    fewer, more = sorted((elements(target), elements(golden)))
    found = by_statistics(target, golden) if fewer and more % fewer == 0 else None
    return found if found and found.worst <= AGREE else None


def gap(target: TensorSpec, golden: TensorSpec) -> float:
    """A quick measure for lining tensors up: infinite where the statistics say nothing."""
    found = by_statistics(target, golden)
    return found.worst if found else math.inf


def by_statistics(target: TensorSpec, golden: TensorSpec, masked: bool = False) -> Distance | None:
    if target.min is None or target.max is None or golden.min is None or golden.max is None:
        return Distance(0.0, 0.0) if target.checksum and target.checksum == golden.checksum else None
    size = elements(target)
    sizes = size, size if target.shape == golden.shape else elements(golden)
    return _of_statistics(statistics_of(target), statistics_of(golden), sizes, masked)


@lru_cache(maxsize=64)  # one call's result is the next one's input
def _of_statistics(ours: tuple[Any, ...], theirs: tuple[Any, ...], sizes: tuple[int, int], masked: bool) -> Distance:
    if ours == theirs:
        return Distance(0.0, 0.0)
    (high, low, mean, norm), (other_high, other_low, other_mean, other_norm) = ours, theirs
    largest = apart = 0.0
    for a, b in ((high, other_high),) if masked else ((high, other_high), (low, other_low)):
        if math.isfinite(a) and math.isfinite(b):
            largest, apart = max(largest, abs(a), abs(b)), max(apart, abs(a - b))
        elif str(a) != str(b):
            return Distance(math.inf, math.inf, remark="NaN or infinity on one side only")
    peak = apart / largest if largest else 0.0
    size, other_size = sizes
    if masked or size <= 1 or norm is None or other_norm is None:
        return Distance(peak, peak, largest, is_partial=masked)
    if other_size and other_size != size:
        other_norm *= math.sqrt(size / other_size)
    larger = max(norm, other_norm)
    if not 0 < larger < math.inf:
        return Distance(peak, peak, largest)
    scale = larger / math.sqrt(size)
    means = 0.0 if mean is None or other_mean is None or not scale else abs(mean - other_mean) / scale
    sums = max(abs(norm - other_norm) / larger, means if math.isfinite(means) else 0.0)
    slack = min(size * _NORM_SLACK, _MOST_SLACK) if size > _SLACK_FROM else 0.0
    return Distance(max(sums - slack, 0.0), peak, scale)
