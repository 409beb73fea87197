"""The CSV, with msprobe's columns: a row per tensor, and per other argument that differs."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from checker.analysis.compare.comparer import RecordPair, TensorPair, slots, tensor_slots
from checker.analysis.timeline import Record
from checker.dump.dtypes import spell_dtype
from checker.dump.model import DeviceName, Dump, Omitted, TensorSpec
from checker.reports.tables import cells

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
_cached_cell = lru_cache(maxsize=4096)(cells)


def header(mode: str) -> list[str]:
    described = [f"{side} {what}" for what in ("Name", "Dtype", "Tensor Shape", "Requires_grad") for side in _SIDES]
    statistics = [f"{side} {what}" for side in _SIDES for what in ("max", "min", "mean", "l2norm")] * (mode != "md5")
    closing = ["Requires_grad Consistent", "Result", "Err_message", "NPU_Stack_Info"] + ["Data_name"] * (
        mode == "tensor"
    )
    return [*described, *_METRICS[mode], *statistics, *closing]


def differing_arguments(found: RecordPair) -> list[tuple[str, Any, Any]]:
    """Arguments other than tensors that both calls have in the same place. Only one API's are comparable."""
    ours, theirs = found.record.call, found.golden.call
    if found.record.backward or ours.api != theirs.api:
        return []
    values = dict([*slots("input", theirs.args), *slots("input", theirs.kwargs)])
    return [
        (slot, value, values[slot])
        for slot, value in (*slots("input", ours.args), *slots("input", ours.kwargs))
        if slot in values
        and not any(isinstance(each, (TensorSpec, DeviceName, Omitted)) for each in (value, values[slot]))
        and value != values[slot]
        and repr(value) != repr(values[slot])
    ]


class CompareTable:
    """Formats lines directly: a large dump has millions of cells, and most are numbers."""

    def __init__(self, mode: str, target: Dump, golden: Dump, sources: dict[str, str]) -> None:
        self._mode, self._dumps, self._sources = mode, (target, golden), sources

    def lines(self, found: RecordPair) -> Iterator[str]:
        names = self._dumps[0].label + found.record.name, self._dumps[1].label + found.golden.name
        source = self._sources.get(found.record.call.name, "N/A")
        for is_output, leaves in enumerate((found.inputs, found.outputs)):
            for leaf in leaves:
                yield self._line(names, leaf, *_verdict(found, leaf, bool(is_output)), source)
                source = "N/A"
        for slot, ours, theirs in differing_arguments(found):
            message = f"the argument differs: {ours!r:.100} against {theirs!r:.100}"
            yield self._line(names, TensorPair(slot, None, None, slot), "warning", message, "N/A")

    def unmatched(self, record: Record, is_target: bool) -> Iterator[str]:
        name = self._dumps[not is_target].label + record.name
        message = f"only the {'target' if is_target else 'golden'} dump has this record"
        for slot, spec in (*tensor_slots(record, False), *tensor_slots(record, True)):
            leaf = TensorPair(slot, spec, None) if is_target else TensorPair("", None, spec, slot)
            yield self._line((name, name), leaf, "N/A", message, "N/A")

    def _line(self, names: tuple[str, str], leaf: TensorPair, result: str, message: str, source: str) -> str:
        ours, theirs = leaf.target, leaf.golden
        left, right = _describe(ours, self._dumps[0].framework), _describe(theirs, self._dumps[1].framework)
        consistent = "N/A" in (left[2], right[2]) or left[2] == right[2]
        parts = [
            cells(f"{names[0]}.{leaf.slot}") if leaf.slot else "N/A",
            cells(f"{names[1]}.{leaf.golden_slot}") if leaf.golden_slot else "N/A",
            f"{left[0]},{right[0]},{left[1]},{right[1]},{left[2]},{right[2]}",
            self._values(leaf),
            f"{consistent},{result},{_cached_cell(message)},{_cached_cell(source)}",
        ]
        if self._mode == "tensor":
            parts.append(cells(str([(spec and spec.data_name) or "-1" for spec in (ours, theirs)])))
        return ",".join(parts)

    def _values(self, leaf: TensorPair) -> str:
        ours, theirs = leaf.target, leaf.golden
        if self._mode == "md5":
            return ",".join(cells((spec and spec.checksum) or "N/A") for spec in (ours, theirs))
        left, right = _statistics(ours), _statistics(theirs)
        text = _numbers(left)
        if self._mode == "tensor":
            metrics = _numbers((leaf.distance and leaf.distance.metrics) or (None,) * 6)
        elif left == right and None not in left:
            return f"0,0,0,0,0%,0%,0%,0%,{text},{text}"
        else:
            sides = list(zip(left, right, strict=True))
            gaps = tuple([None if a is None or b is None else 0 if a == b else a - b for a, b in sides])
            shares = [
                "N/A" if gap is None else f"{100 * abs(gap / b) if b else gap and math.inf:.4g}%"
                for gap, b in zip(gaps, right, strict=True)
            ]
            metrics = f"{_numbers(gaps)},{','.join(shares)}"
        return f"{metrics},{text},{_numbers(right)}"


def _verdict(found: RecordPair, leaf: TensorPair, is_output: bool) -> tuple[str, str]:
    if leaf.target is None or leaf.golden is None:
        return "N/A", "the other dump has no such tensor"
    if leaf.distance is None:
        return "N/A", "not comparable"
    remarks = [leaf.distance.remark] if leaf.distance.remark else []
    if leaf.target.dtype != leaf.golden.dtype:
        remarks.append("the dtypes differ")
    if leaf.differs and found.role == ("origin" if is_output else "arrival"):
        cause = "the inputs agree and this output does not" if is_output else "no compared call made this difference"
        return "error", "; ".join((cause, *remarks))
    if leaf.differs:
        remarks.append("the difference comes from earlier calls")
    return "warning" if leaf.differs or leaf.target.dtype != leaf.golden.dtype else "pass", "; ".join(remarks)


def _describe(spec: TensorSpec | None, framework: str) -> tuple[str, str, str]:
    return _description(spec.dtype, spec.shape, spec.requires_grad, framework) if spec else ("N/A", "N/A", "N/A")


@lru_cache(maxsize=4096)
def _description(
    dtype: str, shape: tuple[int, ...], requires_grad: bool | None, framework: str
) -> tuple[str, str, str]:
    return (
        spell_dtype(dtype, framework),
        cells(str(list(shape))),
        "N/A" if requires_grad is None else str(requires_grad),
    )


def _statistics(spec: TensorSpec | None) -> tuple[float | None, ...]:
    return (spec.max, spec.min, spec.mean, spec.norm) if spec else (None,) * 4


def _numbers(values: tuple[float | None, ...]) -> str:
    if None in values:
        return ",".join(["N/A" if value is None else f"{value:.9g}" for value in values])
    return ("%.9g," * len(values) % values)[:-1]
