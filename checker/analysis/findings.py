"""What overflow and compare answer with, for the terminal, summary.json and the page."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from checker.analysis.timeline import Record
from checker.dump.model import Dump, Site, TensorSpec
from checker.dump.sites import read_sites
from checker.reports.folder import SUMMARY, write_json
from checker.reports.pages import write_page
from checker.reports.text import describe_site, one_line

SUMMARY_VERSION = 1
MOST_FINDINGS = 20
_MOST_TENSORS = 6
_MOST_PLOTS = 16
_WIDTH, _HEIGHT = 1000, 200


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
        return cls(dump.label + record.name, record.call.name, record.direction, dump.step, dump.rank, kind, message)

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
    return "; ".join(texts) + (f"; and {len(specs) - _MOST_TENSORS} more" if specs[_MOST_TENSORS:] else "") or "none"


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
        bottom = max(math.floor(min(powers)), top - 48)

        def height(value: float) -> float:
            if not 0 < value < math.inf:
                return -16 if value else _HEIGHT + 16
            return round(_HEIGHT * min(1, (top - math.log10(value)) / (top - bottom)), 1)

        self.points = [(x, height(value), record, f"{value:.3g}") for x, (value, record) in columns.items()]
        every = math.ceil((top - bottom) / 6)
        self.ticks = [(_HEIGHT * (top - p) / (top - bottom), f"1e{p}") for p in range(top, bottom - 1, -every)]
        self.ticks += [(-16, "NaN, inf"), (_HEIGHT + 16, "0")]
        self.marked = marked and (round(records.index(marked) * scale), marked.name)


@dataclass
class Conclusion:
    command: str
    verdict: str
    findings: list[Culprit]  # the first is the answer
    notes: list[str]
    counts: dict[str, Any]
    folder: Path = Path()

    @property
    def found(self) -> bool:
        return bool(self.findings)

    @property
    def first(self) -> Culprit | None:
        return self.findings[0] if self.findings else None

    def write(self, folder: Path, table: Path, plots: Iterable[Plot], axis: str) -> None:
        self.folder = folder
        findings = [asdict(finding) for finding in self.findings]
        summary = {"version": SUMMARY_VERSION, "command": self.command, "found": self.found, "verdict": self.verdict}
        summary |= {"first": findings[0] if findings else None, "others": findings[1:], "notes": self.notes}
        write_page(
            folder / "report.html",
            "analysis.html",
            outcome=self,
            table=table.name,
            plots=islice(plots, _MOST_PLOTS),
            axis=axis,
        )
        write_json(folder / SUMMARY, summary | self.counts)

    def text(self) -> str:
        lines = [self.verdict]
        if self.first:
            lines += [
                f"  {self.first.message}",
                *(f"  {key + ':':<9} {text}" for key, text in self.first.details.items()),
            ]
        if others := self.findings[1:6]:
            lines += ["", "Also:", *(f"  {finding.name}: {finding.message}" for finding in others)]
        lines += ["", *self.notes, f"Results: {self.folder / 'report.html'}"]
        return "\n".join(map(one_line, lines))
