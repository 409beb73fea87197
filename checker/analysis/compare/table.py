"""The CSV, with msprobe's columns: a row per tensor, and per other argument that differs."""

import math
from collections.abc import Iterator
from functools import lru_cache
from operator import sub, truediv
from typing import Any

from checker.analysis.compare.arguments import differing_arguments
from checker.analysis.compare.distance import statistics_of
from checker.analysis.compare.pairs import RecordPair, TensorPair, tensor_slots
from checker.analysis.compare.updates import Update
from checker.analysis.timeline import Record
from checker.dump.dtypes import spell_dtype
from checker.dump.model import Dump
from checker.reports.tables import cells, name_cell

_SIDES = ("NPU", "Bench")
_METRICS = {
    "tensor": (
        *("Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr"),
        *("One Thousandth Err Ratio", "Five Thousandths Err Ratio"),
    ),
    "statistics": (
        *("Max diff", "Min diff", "Mean diff", "L2norm diff"),
        *("MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr"),
    ),
    "md5": ("NPU MD5", "BENCH MD5"),
}
_STATISTICS_ROW = ",".join(["%.9g"] * 4 + ["%.4g%%"] * 4 + ["%.9g"] * 8)
_NONE = (None,) * 4

Form = tuple[str, tuple[int, ...], bool | None] | None  # a tensor's dtype, shape and `requires_grad`
Verdict = tuple[str, str]  # a row's result and message


def header(mode: str) -> list[str]:
    described = [f"{side} {what}" for what in ("Name", "Dtype", "Tensor Shape", "Requires_grad") for side in _SIDES]
    columns = [*described, *_METRICS[mode]]
    if mode != "md5":
        columns += [f"{side} {what}" for side in _SIDES for what in ("max", "min", "mean", "l2norm")]
    columns += ["Requires_grad Consistent", "Result", "Err_message", "NPU_Stack_Info"]
    return [*columns, "Data_name"] if mode == "tensor" else columns


class CompareTable:
    """Formats lines directly: a large dump has millions of cells, and most are numbers."""

    def __init__(self, mode: str, target: Dump, golden: Dump, sources: dict[str, str]) -> None:
        self._mode, self._target, self._golden, self._sources = mode, target, golden, sources
        self._frameworks = target.framework, golden.framework

    def lines(self, found: RecordPair, is_excluded: bool) -> Iterator[str]:
        names = self._target.label + found.record.name, self._golden.label + found.golden.name
        source = self._sources.get(found.record.call.name, "N/A")
        for is_output, leaves in ((False, found.inputs), (True, found.outputs)):
            for leaf in leaves:
                yield self._line(names, leaf, _verdict(found, leaf, is_output, is_excluded), source)
                source = "N/A"
        for slot, ours, theirs in differing_arguments(found):
            message = f"the argument differs: {ours!r:.100} against {theirs!r:.100}"
            slot = slot if slot.startswith("input.") else f"input.{slot}"
            yield self._line(names, TensorPair(slot, None, None, slot), ("warning", message))

    def unmatched(self, record: Record, is_target: bool) -> Iterator[str]:
        name = (self._target if is_target else self._golden).label + record.name
        message = f"only the {'target' if is_target else 'golden'} dump has this record"
        for slot, spec in (*tensor_slots(record, False), *tensor_slots(record, True)):
            leaf = TensorPair(slot, spec, None) if is_target else TensorPair("", None, spec, slot)
            yield self._line((name, name), leaf, ("N/A", message))

    def update(self, update: Update) -> str:
        """The parameter's values afterwards."""
        names = self._target.label + update.name, self._golden.label + update.name
        if update.difference:
            return self._line(names, update.leaf, ("error", f"the parameter {update.difference}"))
        unjudged = "N/A", "its gradients differ, or its update is within rounding"
        return self._line(names, update.leaf, ("pass", "") if update.is_judged else unjudged)

    def _line(self, names: tuple[str, str], leaf: TensorPair, verdict: Verdict, source: str = "N/A") -> str:
        ours, theirs = leaf.target, leaf.golden
        forms, ending = _repeating(
            self._frameworks,
            ours and (ours.dtype, ours.shape, ours.requires_grad),
            theirs and (theirs.dtype, theirs.shape, theirs.requires_grad),
            verdict,
            source,
        )
        left = name_cell(f"{names[0]}.{leaf.slot}") if leaf.slot else "N/A"
        if (names[0], leaf.slot) == (names[1], leaf.golden_slot):
            right = left
        else:
            right = name_cell(f"{names[1]}.{leaf.golden_slot}") if leaf.golden_slot else "N/A"
        if self._mode == "statistics":
            values = _compared_statistics(
                statistics_of(ours) if ours else _NONE, statistics_of(theirs) if theirs else _NONE
            )
        elif self._mode == "md5":
            values = cells(*((spec and spec.checksum) or "N/A" for spec in (ours, theirs)))
        else:
            metrics = (leaf.distance and leaf.distance.metrics) or (None,) * 6
            values = _numbers(
                (*metrics, *(x for spec in (ours, theirs) for x in (statistics_of(spec) if spec else _NONE)))
            )
            ending += "," + cells(str([(spec and spec.data_name) or "-1" for spec in (ours, theirs)]))
        return f"{left},{right},{forms},{values},{ending}"


@lru_cache(maxsize=4096)
def _repeating(frameworks: tuple[str, str], ours: Form, theirs: Form, verdict: Verdict, source: str) -> tuple[str, str]:
    """The cells of both sides' dtypes, shapes and `requires_grad`, and those after the numbers."""
    sides = [
        (spell_dtype(form[0], framework), list(form[1]), form[2]) if form else (None, None, None)
        for form, framework in zip((ours, theirs), frameworks, strict=True)
    ]
    dtypes, shapes, needs = zip(*sides, strict=True)
    forms = cells(*("N/A" if value is None else value for value in (*dtypes, *shapes, *needs)))
    return forms, cells(None in needs or needs[0] == needs[1], *verdict, source)


def _verdict(found: RecordPair, leaf: TensorPair, is_output: bool, is_excluded: bool) -> Verdict:
    if leaf.target is None or leaf.golden is None:
        return "N/A", "the other dump has no such tensor"
    if leaf.distance is None:
        return "N/A", "not comparable"
    remarks = [leaf.distance.remark] if leaf.distance.remark else []
    if leaf.target.dtype != leaf.golden.dtype:
        remarks.append("the dtypes differ")
    if leaf.differs and (is_excluded or found.role == "detour"):
        return "warning", "; ".join(("excluded" if is_excluded else "later results agree again", *remarks))
    if leaf.differs and found.role == ("origin" if is_output else "arrival"):
        inputs = "the inputs that were compared" if found.uncompared else "the inputs"
        cause = f"{inputs} agree and this output does not" if is_output else "no compared call made this difference"
        return "error", "; ".join((cause, *remarks))
    if leaf.differs:
        remarks.append("the difference comes from earlier calls")
    return "warning" if leaf.differs or leaf.target.dtype != leaf.golden.dtype else "pass", "; ".join(remarks)


@lru_cache(maxsize=64)  # one call's result is the next one's input
def _compared_statistics(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> str:
    if None in ours or None in theirs or 0 in theirs or math.inf in theirs or -math.inf in theirs:
        gaps, shares = zip(*map(_gap, ours, theirs), strict=True)
        return f"{_numbers(gaps)},{','.join(shares)},{_numbers(ours + theirs)}"
    if ours == theirs:
        text = _numbers(ours)
        return f"0,0,0,0,0%,0%,0%,0%,{text},{text}"
    gaps = tuple(map(sub, ours, theirs))
    return _STATISTICS_ROW % (*gaps, *[100 * abs(share) for share in map(truediv, gaps, theirs)], *ours, *theirs)


def _gap(ours: float | None, theirs: float | None) -> tuple[float | None, str]:
    """Their difference, and the same as a share of the golden value."""
    if ours is None or theirs is None:
        return None, "N/A"
    if ours == theirs:
        return 0, "0%"
    return ours - theirs, f"{100 * abs((ours - theirs) / theirs) if theirs else math.inf:.4g}%"


def _numbers(values: tuple[float | None, ...]) -> str:
    if None in values:
        return ",".join(["N/A" if value is None else f"{value:.9g}" for value in values])
    return ",".join(["%.9g"] * len(values)) % values  # one format for all is the fastest
