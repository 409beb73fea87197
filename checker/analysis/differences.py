"""The answer of `apicheck config` and `apicheck checkpoints`: one table, with the worst row first."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from checker.reports.folder import SUMMARY, results_folder, write_json
from checker.reports.pages import write_page
from checker.reports.tables import write_csv
from checker.reports.text import one_line

ROWS_ON_TERMINAL = 20
ROWS_ON_PAGE = 1000
_CELL_WIDTH = 80

Name = TypeVar("Name", bound=Hashable)


def pair_up(
    a: Iterable[Name], b: Iterable[Name], *keys: Callable[[Name], Hashable]
) -> list[tuple[Name | None, Name | None]]:
    """Pairs by each key in turn, in order where both sides have as many with one key. What is left pairs with None."""
    pairs: dict[Name, Name | None] = dict.fromkeys(a)
    left = dict.fromkeys(b)
    for key in keys:
        groups: dict[Hashable, tuple[list[Name], list[Name]]] = defaultdict(lambda: ([], []))
        for side, names in enumerate(([name for name, other in pairs.items() if other is None], left)):
            for name in names:
                groups[key(name)][side].append(name)
        for ours, theirs in groups.values():
            for name, other in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
                pairs[name] = other
                del left[other]
    return [*pairs.items(), *((None, name) for name in left)]


@dataclass
class Differences:
    command: str
    sides: tuple[Path, Path]
    verdict: str
    header: Sequence[str]
    findings: Sequence[Any]  # named tuples
    others: Sequence[Any]  # the rows that are no finding
    notes: Sequence[str]

    @property
    def found(self) -> bool:
        return bool(self.findings)

    def write(self, out: Path | None) -> Path:
        table = f"{self.command}.csv"
        with results_folder(out, self.command, (table,)) as (folder, timestamp):
            write_csv(folder / table, self.header, [*self.findings, *self.others])
            rows = [map(_shown, row) for row in self.findings[:ROWS_ON_PAGE]]
            write_page(folder / "report.html", "differences.html", result=self, rows=rows, table=table)
            summary = {"version": 1, "command": self.command, "timestamp": timestamp, "exit_status": int(self.found)}
            content = {"a": self.sides[0], "b": self.sides[1], "verdict": self.verdict, "notes": self.notes}
            write_json(folder / SUMMARY, summary | content | {"differences": [row._asdict() for row in self.findings]})
        return folder

    def __str__(self) -> str:
        rows = [[_clipped(_shown(value)) for value in row] for row in self.findings[:ROWS_ON_TERMINAL]]
        columns = [column for column in zip(self.header, *rows, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        if len(self.findings) > len(rows):
            lines.append(f"and {len(self.findings) - len(rows):,} more")
        return "\n".join([*lines, *[""] * bool(lines), *map(one_line, (*self.notes, self.verdict))])


def _shown(value: object) -> str:
    return "" if value is None else f"{value:.7g}" if isinstance(value, float) else one_line(str(value))


def _clipped(text: str) -> str:
    return text if len(text) <= _CELL_WIDTH else f"{text[: _CELL_WIDTH // 2 - 1]}…{text[-_CELL_WIDTH // 2 :]}"
