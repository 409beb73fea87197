"""Pairs the parameters of two checkpoints and measures each pair."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from bench_functions.arguments import widened
from checker.analysis.checkpoints.names import is_training_state, plain_name
from checker.analysis.checkpoints.reader import read_checkpoint, reading
from checker.analysis.checkpoints.stored import NO_TENSOR, Stored
from checker.analysis.conclusion import Conclusion
from checker.analysis.differences import conclude_with_table, grouped, pair_up
from checker.dump.names import printable
from checker.errors import InputError, OptionError
from checker.reports.text import count
from checker.scoring.blocks import same_bits
from checker.scoring.metrics import Tally
from checker.scoring.precision import precision_of

HEADER = ("Parameter", "Status", "Relative L2", "Cosine", "L2 Distance", "Max Error", "Shape", "Note")
RENAME_DISTANCE = 0.1  # leftover tensors of one size are the same parameter when this close, relatively
_SAMPLE = 128
_MOST_CANDIDATE_PAIRS = 5000**2  # of one size; more would take minutes, and stay `only in A` and `only in B`
_BLOCK = 1 << 16  # elements measured at once in float64: they stay in the cache


class ParameterRow(NamedTuple):
    parameter: str
    status: str  # same, differs, reshaped, renamed, retyped, only in A, only in B
    relative_l2: float | None = None
    cosine: float | None = None
    l2_distance: float | None = None
    max_error: float | None = None
    shape: str = ""
    note: str = ""


@dataclass
class _Side:
    path: Path
    tensors: dict[str, Stored]

    def load(self, name: str) -> torch.Tensor:
        with reading(self.path):
            return self.tensors[name].load()

    def by_size(self, but: Container[str]) -> dict[int, list[str]]:
        names = (name for name in self.tensors if name not in but)
        return grouped(names, lambda name: math.prod(self.tensors[name].shape))


def compare_checkpoints(first: Path, second: Path, out: Path | None = None, *, tolerance: float = 0.0) -> Conclusion:
    """`tolerance` is the relative L2 distance up to which two parameters are the same."""
    if not 0 <= tolerance < math.inf:
        raise OptionError(f"--tolerance must be 0 or more, not {tolerance}")
    sides, notes = [], []
    for label, path in (("A", first), ("B", second)):
        entries = read_checkpoint(path)
        tensors = {name: one for name, one in entries.items() if one is not NO_TENSOR}
        sides.append(_Side(path, {name: one for name, one in tensors.items() if not is_training_state(name)}))
        if not sides[-1].tensors:
            raise InputError(f"{path} holds no parameters")
        if left_out := len(tensors) - len(sides[-1].tensors):
            notes.append(f"Left out of {label}: {count(left_out, 'tensor')} of optimizer, scheduler or random state.")
        if others := [name for name in entries if name not in tensors and not is_training_state(name)]:
            examples = printable(", ".join(others[:3]), 200)
            notes.append(f"Not compared in {label}: {count(len(others), 'other value')}, such as {examples}.")
    a, b = sides
    pairs = {name: other for name, other in pair_up(a.tensors, b.tensors, str, plain_name) if name and other}
    renamed = dict(_by_value(a, b, pairs))
    rows = [_compare(a, b, name, other, name in renamed, tolerance) for name, other in (pairs | renamed).items()]
    for side, label, paired in ((a, "A", {*pairs, *renamed}), (b, "B", {*pairs.values(), *renamed.values()})):
        alone = [name for name in side.tensors if name not in paired]
        rows += [ParameterRow(name, f"only in {label}", shape=str(list(side.tensors[name].shape))) for name in alone]
    # The furthest apart come first, then those that could not be measured, then the equal ones.
    rows.sort(key=lambda row: (-(row.relative_l2 or 0), row.relative_l2 is not None))
    findings = [row for row in rows if row.status != "same"]
    tally = ", ".join(f"{status} {number:,}" for status, number in Counter(row.status for row in findings).items())
    verdict = f"The checkpoints differ in {len(findings):,} of {count(len(rows), 'tensor')}: {tally}."
    if not findings:
        within = f" within {tolerance:g}" if tolerance else ""
        verdict = f"The checkpoints agree{within} in {count(len(rows), 'tensor')}."
    same = [row for row in rows if row.status == "same"]
    return conclude_with_table("checkpoints", out, (first, second), verdict, notes, HEADER, findings, same)


def _by_value(a: _Side, b: _Side, pairs: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Renamed parameters, recognised by a sample of their values. Equal candidates pair up in their order."""
    unpaired_in_b = b.by_size(but=set(pairs.values()))
    for size, ours in a.by_size(but=pairs).items():
        theirs = unpaired_in_b[size]
        if not (size and theirs) or len(ours) * len(theirs) > _MOST_CANDIDATE_PAIRS:
            continue
        places = torch.randint(size, [_SAMPLE], generator=torch.Generator().manual_seed(0))
        samples, candidates = (
            torch.stack([widened(_as_signed(side.load(name)).reshape(-1)[places]).real.nan_to_num() for name in names])
            for side, names in ((a, ours), (b, theirs))
        )
        nearest = [(candidates - sample).norm(dim=1).min().item() for sample in samples]
        taken = torch.zeros(len(theirs), dtype=torch.bool)
        for index in sorted(range(len(ours)), key=nearest.__getitem__):
            distance, best = (candidates - samples[index]).norm(dim=1).masked_fill(taken, math.inf).min(0)
            if distance <= RENAME_DISTANCE * samples[index].norm() and not taken[best]:
                taken[best] = True
                yield ours[index], theirs[int(best)]


def _compare(a: _Side, b: _Side, name: str, other: str, renamed: bool, tolerance: float) -> ParameterRow:
    ours, theirs = a.tensors[name], b.tensors[other]
    x, y = a.load(name), b.load(other)
    notes = [f"{other} in B"] if other != name else []
    if rows := _real_rows(ours, theirs):
        if rows < max(len(x), len(y)):
            notes.append(f"rows from {rows} on are vocabulary padding")
        x, y = x[:rows], y[:rows]
    reshaped = x.shape != y.shape
    views = [(x, y, "")] if x.numel() == y.numel() else []
    if reshaped and x.ndim == 2 and x.shape == y.shape[::-1]:
        views.append((x, y.T, "transposed"))
    elif not views and x.ndim == y.ndim:
        common = tuple(map(slice, map(min, x.shape, y.shape)))
        views.append((x[common], y[common], "measured where they overlap"))
    metrics, remark = min(((_measure(p, q), remark) for p, q, remark in views), default=((), ""))
    remarks = {
        f"{list(theirs.shape)} in B": ours.shape != theirs.shape,
        f"{x.dtype} against {y.dtype}".replace("torch.", ""): x.dtype != y.dtype,
        "NaN or infinity on one side only": metrics and metrics[0] == math.inf,
    }
    notes += [text for text, applies in remarks.items() if applies]
    if remark:
        notes.append(remark)
    causes = {
        "reshaped": reshaped,
        "renamed": renamed,
        "differs": metrics and metrics[0] > tolerance,
        "retyped": x.dtype != y.dtype and not tolerance,
    }
    status = next((cause for cause, applies in causes.items() if applies), "same")
    measured = dict(zip(("relative_l2", "cosine", "l2_distance", "max_error"), metrics, strict=False))
    return ParameterRow(name, status, shape=str(list(ours.shape)), note="; ".join(notes), **measured)


def _real_rows(a: Stored, b: Stored) -> int | None:
    """How many rows to compare, if the two are embeddings whose sizes differ by padding at most."""
    if not (a.vocabulary or b.vocabulary) or len(a.shape) != len(b.shape) or a.shape[1:] != b.shape[1:]:
        return None
    fewest, most = zip(*(one.vocabulary or (one.shape[0], one.shape[0]) for one in (a, b)), strict=True)
    return max(*fewest, min(most)) if max(fewest) <= min(a.shape[0], b.shape[0]) else None


def _as_signed(tensor: torch.Tensor) -> torch.Tensor:
    """torch has few kernels for the wide unsigned types."""
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _measure(a: torch.Tensor, b: torch.Tensor) -> tuple[float, ...]:
    """Relative L2, cosine, L2 distance and the largest error. NaN equals NaN, and is infinitely far from a number."""
    a, b = _as_signed(a).reshape(-1), _as_signed(b).reshape(-1)
    if not len(a) or same_bits(a, b):
        return 0.0, 1.0, 0.0, 0.0
    tally, unmatched = Tally(precision_of(torch.float64)), False
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    for x, y in zip(a.split(_BLOCK), b.split(_BLOCK), strict=True):
        lone = tally.add(x.to(wide), y.to(wide)).unmatched
        unmatched |= lone is not None and bool(lone.any())
    if unmatched:
        return math.inf, math.nan, math.inf, math.inf
    largest = tally.max_error
    if a.dtype == b.dtype == torch.int64:  # they differ, if only in low bits that float64 drops
        largest = max(largest, 1.0)
    distance = max(math.sqrt(tally.error_squares), largest)
    norm = math.sqrt(max(tally.tested_squares, tally.bench_squares))
    return distance / norm if 0 < norm < math.inf else float(largest > 0), tally.metrics().cosine, distance, largest
