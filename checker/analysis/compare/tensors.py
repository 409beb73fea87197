"""Compares two tensor files."""

import math
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import torch

from bench_functions.arguments import widened
from checker.analysis.compare.padding import Padding
from checker.dump.masks import MASK_LEVEL
from checker.dump.model import TensorSpec
from checker.inputs.files import load_tensor
from checker.scoring.blocks import as_matrix, blocks
from checker.scoring.metrics import Tally
from checker.scoring.precision import precision_of

_PROBES = 512  # elements by which an order of axes is chosen
_SAMPLES = 2048  # elements by which an update is judged
_MOST_AXES = 5
_MUCH_NEARER = 4  # another order of axes, or leaving padding out, must divide the error by this
_ROUNDING = 1e-5


def compare_files(
    target: TensorSpec, golden: TensorSpec, folders: tuple[Path, Path], masked: bool, padding: Padding | None
) -> dict[str, Any]:
    """The fields of a `Distance`."""
    ours, theirs = load_tensor(folders[0], target), load_tensor(folders[1], golden)
    if ours.ndim >= theirs.ndim:
        ours = ours.permute(order) if (order := _better_order(ours, theirs)) else ours
    else:
        theirs = theirs.permute(order) if (order := _better_order(theirs, ours)) else theirs
    shape = max(ours.shape, theirs.shape, key=len)
    ours, theirs = ours.reshape(shape), theirs.reshape(shape)
    fields = _compare(ours, theirs, masked)
    may_be_padding = fields["peak"] > _ROUNDING and ours.is_floating_point() and theirs.is_floating_point()
    padded = padding.positions(shape, masked) if padding and padding.is_harmless and may_be_padding else None
    if padded is not None:
        padded = padded & ours.isfinite() & theirs.isfinite()
        others = _compare(ours.masked_fill(padded, 0), theirs.masked_fill(padded, 0), masked)
        if any(others[name] * _MUCH_NEARER < fields[name] for name in ("error", "peak")):
            fields = others | {"is_padded": True, "remark": "padded positions are left out"}
    if order:
        fields["is_permuted"] = True
        fields["remark"] = fields.get("remark") or "compared with its axes in another order"
    return fields


def _places(size: int, most: int) -> torch.Tensor:
    return (
        torch.randint(size, (most,), generator=torch.Generator().manual_seed(0)) if size > most else torch.arange(size)
    )


def _better_order(tensor: torch.Tensor, other: torch.Tensor) -> tuple[int, ...] | None:
    """Of its axes, if that gives the other's order of elements, as where heads and tokens change places."""
    is_square = tensor.ndim == 2 and tensor.shape[0] == tensor.shape[1]
    if (tensor.shape == other.shape and not is_square) or not 1 < tensor.ndim <= _MOST_AXES:
        return None
    places = _places(tensor.numel(), _PROBES)
    wanted = widened(other.flatten()[places])

    def error(order: tuple[int, ...]) -> float:
        return (widened(tensor.permute(order).take(places)) - wanted).abs().nan_to_num(0, 0, 0).sum().item()

    plain, *others = permutations(range(tensor.ndim))
    best = min(others, key=error)
    return best if error(best) * _MUCH_NEARER < error(plain) else None


def _compare(ours: torch.Tensor, theirs: torch.Tensor, masked: bool) -> dict[str, Any]:
    ours, theirs = as_matrix(ours), as_matrix(theirs)
    tally = Tally(precision_of(torch.float64))
    largest, unmatched, within = 0.0, 0, [0, 0]
    for block in blocks(theirs):
        left, right = widened(ours[block]), widened(theirs[block])
        if masked and not left.is_complex() and not right.is_complex():
            hidden = (left <= MASK_LEVEL) & (right <= MASK_LEVEL)
            left, right = left.masked_fill(hidden, 0), right.masked_fill(hidden, 0)
        difference = tally.add(left, right)
        largest = max(largest, difference.magnitude.max().item())
        wrong = 0 if difference.unmatched is None else int(difference.unmatched.sum())
        unmatched += wrong
        for index, share in enumerate((0.001, 0.005)):
            within[index] += int((difference.error <= share * difference.magnitude).sum()) - wrong
    metrics = tally.metrics()
    euclidean, norm = math.sqrt(tally.error_squares), math.sqrt(max(tally.bench_squares, tally.tested_squares))
    ratios = (number / tally.count for number in within)
    columns = (metrics.cosine, euclidean, metrics.max_abs_error, metrics.max_relative_error, *ratios)
    if unmatched:
        remark = f"NaN or infinity on one side only, in {unmatched:,} elements"
        return {"error": math.inf, "peak": math.inf, "metrics": columns, "remark": remark}
    if not euclidean:
        return {"error": 0.0, "peak": 0.0, "metrics": columns}
    peak = metrics.max_abs_error / max(largest, metrics.max_abs_error)
    return {"error": euclidean / norm, "peak": peak, "scale": norm / math.sqrt(tally.count), "metrics": columns}


def unlike_share(
    target: TensorSpec, golden: TensorSpec, folders: tuple[Path, Path], opposite: tuple[bool, ...]
) -> float | None:
    """The share of positions that only one of two masks marks. None if their shapes do not broadcast."""
    masks = [load_tensor(folder, spec) for folder, spec in zip(folders, (target, golden), strict=True)]
    try:
        ours, theirs = torch.broadcast_tensors(*(m <= MASK_LEVEL if m.is_floating_point() else m != 0 for m in masks))
    except RuntimeError:
        return None

    def share(theirs: torch.Tensor) -> float:
        # Some libraries clear a row that would be fully masked.
        is_cleared = _is_uniform(ours) & _is_uniform(theirs) if ours.ndim > 2 else torch.tensor(False)
        return ((ours != theirs) & ~is_cleared).float().mean().item()

    return min(share(~theirs if inverts else theirs) for inverts in opposite)


def _is_uniform(mask: torch.Tensor) -> torch.Tensor:
    return mask.all(-1, keepdim=True) | ~mask.any(-1, keepdim=True)


def sample_elements(specs: Sequence[TensorSpec], folders: tuple[Path, Path]) -> list[tuple[float, ...]]:
    """Of two tensors of the target and two of the golden dump, the values at the same places."""
    ours = [load_tensor(folders[0], spec) for spec in specs[:2]]
    theirs = [load_tensor(folders[1], spec) for spec in specs[2:]]
    if order := _better_order(theirs[0], ours[0]):
        theirs = [tensor.permute(order) for tensor in theirs]
    places = _places(ours[0].numel(), _SAMPLES)
    return list(zip(*(tensor.take(places).tolist() for tensor in (*ours, *theirs)), strict=True))
