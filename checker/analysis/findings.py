"""What overflow and compare answer with, for the terminal, summary.json and the page."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from checker.analysis.conclusion import Conclusion
from checker.analysis.timeline import Record
from checker.dump.model import Dump, Site, TensorSpec
from checker.dump.sites import read_sites
from checker.reports.pages import write_answer
from checker.reports.text import describe_site

MOST_FINDINGS = 20
_MOST_TENSORS = 6
_MOST_PLOTS = 16
_WIDTH, _HEIGHT = 1000, 200
_MARGIN = 16  # beyond the axis, where 0 and what is not finite are drawn
_MOST_DECADES, _MOST_TICKS = 48, 6


@dataclass
class Culprit:
    name: str  # the record's, after its dump's label
    call: str
    direction: str
    step: int | None
    rank: int | None
    kind: str
    message: str
    site: Site | None = None
    fault: str | None = None  # after a replay of an overflow: model, kernel or unknown
    facts: dict[str, str] = field(default_factory=dict)

    @classmethod
    def at(cls, dump: Dump, record: Record, kind: str, message: str) -> "Culprit":
        found = cls(dump.label + record.name, record.call.name, record.direction, dump.step, dump.rank, kind, message)
        if record.call.within:
            found.facts["inside"] = dump.label + record.call.within
        return found

    @property
    def details(self) -> dict[str, str]:
        return {"source": describe_site(self.site), **self.facts} if self.site else self.facts


def add_sites(dump: Dump, findings: Sequence[Culprit]) -> None:
    sites = read_sites(dump, [finding.call for finding in findings])
    for finding in findings:
        finding.site = sites.get(finding.call)


def describe_values(spec: TensorSpec, digits: int = 5) -> str:
    if spec.min is None or spec.max is None:
        return ""
    finite = " (finite: {:.5g} to {:.5g})".format(*spec.finite_range) if spec.finite_range else ""
    if spec.min == spec.max or spec.min != spec.min:
        return f"{spec.max:.{digits}g}{finite}"
    return f"{spec.min:.{digits}g} to {spec.max:.{digits}g}{finite}"


def describe_tensors(specs: Sequence[TensorSpec]) -> str:
    texts = [f"{spec.dtype}{list(spec.shape)} {describe_values(spec)}".strip() for spec in specs[:_MOST_TENSORS]]
    if len(specs) > _MOST_TENSORS:
        texts.append(f"and {len(specs) - _MOST_TENSORS} more")
    return "; ".join(texts) or "none"


class Plot:
    """One value per record on a logarithmic axis. Where records share a pixel, the largest shows."""

    def __init__(
        self, title: str, records: Sequence[Record], values: Iterable[float | None], marked: Record | None
    ) -> None:
        self.title, self.records = title, len(records)
        scale = _WIDTH / max(len(records) - 1, 1)
        columns: dict[int, tuple[float, Record]] = {}
        for index, (record, value) in enumerate(zip(records, values, strict=True)):
            x = round(index * scale)
            if value is not None and (x not in columns or value > columns[x][0]):
                columns[x] = (value, record)
        powers = [math.log10(value) for value, _ in columns.values() if 0 < value < math.inf] or [0]
        top = math.floor(max(powers)) + 1
        bottom = max(math.floor(min(powers)), top - _MOST_DECADES)

        def height(value: float) -> float:
            if not 0 < value < math.inf:
                return -_MARGIN if value else _HEIGHT + _MARGIN
            return round(_HEIGHT * min(1, (top - math.log10(value)) / (top - bottom)), 1)

        self.points = [(x, height(value), record, f"{value:.3g}") for x, (value, record) in columns.items()]
        every = math.ceil((top - bottom) / _MOST_TICKS)
        self.ticks = [(_HEIGHT * (top - p) / (top - bottom), f"1e{p}") for p in range(top, bottom - 1, -every)]
        self.ticks += [(-_MARGIN, "NaN, inf"), (_HEIGHT + _MARGIN, "0")]
        self.marked = marked and (round(records.index(marked) * scale), marked.name)


def conclude(
    command: str,
    timestamp: str,
    verdict: str,
    findings: list[Culprit],
    notes: list[str],
    counts: dict[str, Any],
    table: Path,
    plots: Iterable[Plot],
    axis: str,
    sources: dict[str, str],
) -> Conclusion:
    """Writes report.html and summary.json beside the table. `sources` names each dump by its role."""
    folder, stored = table.parent, [asdict(finding) for finding in findings]
    details = {"first": stored[0] if stored else None, "others": stored[1:], "notes": notes, **counts}
    page = {
        "findings": findings,
        "notes": notes,
        "table": table.name,
        "plots": islice(plots, _MOST_PLOTS),
        "axis": axis,
        "sources": sources,
    }
    write_answer(folder, command, timestamp, bool(findings), verdict, details, "analysis.html", **page)
    lines = [verdict]
    if findings:
        lines += [
            f"  {findings[0].message}",
            *(f"  {key + ':':<9} {text}" for key, text in findings[0].details.items()),
        ]
    if others := findings[1:6]:
        lines += ["", "Also:", *(f"  {finding.name}: {finding.message}" for finding in others)]
    lines += ["", *notes, f"Results: {folder / 'report.html'}"]
    return Conclusion(verdict, findings, notes, counts, folder, lines)
