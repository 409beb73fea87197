"""The answer of `apicheck config` and `apicheck checkpoints`: one table, with the worst row first."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from checker.analysis.conclusion import Conclusion
from checker.reports.folder import results_folder
from checker.reports.pages import write_answer
from checker.reports.tables import write_csv
from checker.reports.text import one_line

ROWS_ON_TERMINAL = 20
ROWS_ON_PAGE = 1000
_CELL_WIDTH = 80

Name = TypeVar("Name", bound=Hashable)


def grouped(names: Iterable[Name], key: Callable[[Name], Hashable]) -> dict[Any, list[Name]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def pair_up(
    a: Iterable[Name], b: Iterable[Name], *keys: Callable[[Name], Hashable]
) -> list[tuple[Name | None, Name | None]]:
    """Pairs by each key in turn, in order where both sides have as many with one key. What is left pairs with None."""
    pairs: dict[Name, Name | None] = dict.fromkeys(a)
    left = dict.fromkeys(b)
    for key in keys:
        ours, theirs = grouped((name for name, other in pairs.items() if other is None), key), grouped(left, key)
        for shared, names in ours.items():
            if len(names) == len(theirs[shared]):
                for name, other in zip(names, theirs[shared], strict=True):
                    pairs[name] = other
                    del left[other]
    return [*pairs.items(), *((None, name) for name in left)]


def conclude_with_table(
    command: str,
    out: Path | None,
    sides: tuple[Path, Path],
    verdict: str,
    notes: list[str],
    header: Sequence[str],
    findings: Sequence[Any],
    others: Sequence[Any],
) -> Conclusion:
    """Writes the results. The rows are named tuples, and `others` are those that are no finding."""
    table = f"{command}.csv"
    with results_folder(out, command, (table,)) as (folder, timestamp):
        write_csv(folder / table, header, [*findings, *others])
        details = {"a": sides[0], "b": sides[1], "notes": notes, "differences": [row._asdict() for row in findings]}
        rows = [map(_shown, row) for row in findings[:ROWS_ON_PAGE]]
        page = {"sides": sides, "notes": notes, "header": header, "rows": rows, "table": table}
        write_answer(folder, command, timestamp, bool(findings), verdict, details, "differences.html", **page)
    lines = [*_table_lines(header, findings), ""] if findings else []
    return Conclusion(verdict, findings, notes, {}, folder, [*lines, *notes, verdict, f"Results: {folder}"])


def _table_lines(header: Sequence[str], findings: Sequence[Any]) -> list[str]:
    rows = [[_clipped(_shown(value)) for value in row] for row in findings[:ROWS_ON_TERMINAL]]
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return lines if len(findings) == len(rows) else [*lines, f"and {len(findings) - len(rows):,} more"]


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    return "" if value is None else one_line(str(value))


def _clipped(text: str) -> str:
    return text if len(text) <= _CELL_WIDTH else f"{text[: _CELL_WIDTH // 2 - 1]}…{text[-_CELL_WIDTH // 2 :]}"
