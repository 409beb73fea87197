"""What was fixed and what broke between two runs."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from checker.dump.names import parse_name
from checker.errors import InputError
from checker.records import Status
from checker.reports.baseline import read_baseline, read_summary
from checker.reports.folder import results_folder
from checker.reports.pages import write_answer
from checker.reports.stored import StoredRow, find_results, read_results
from checker.reports.tables import write_csv
from checker.reports.text import count

_ABSENT = StoredRow(None, None, "")


class ChangeKind(str, Enum):
    BROKE = "broke"
    NEW = "new finding"  # where the first run had no verdict
    HIDDEN = "finding now skipped"
    LOST = "no longer judged"
    FIXED = "fixed"
    IMPROVED = "improved"
    STILL = "still failing"
    GAINED = "newly judged"


class Change(NamedTuple):
    kind: ChangeKind
    call: str
    direction: str
    before: Status | None
    after: Status | None
    message: str

    @property
    def statuses(self) -> tuple[str, ...]:
        return tuple(status.value if status else "absent" for status in (self.before, self.after))


@dataclass
class Diff:
    runs: dict[str, dict[str, str]]  # A and B: the result file, and what was tested
    compared: int  # directions of calls that both runs judged
    changes: dict[ChangeKind, dict[str, list[Change]]]  # by kind, then API
    strict: bool

    def of_kind(self, kind: ChangeKind) -> list[Change]:
        return [change for changes in self.changes.get(kind, {}).values() for change in changes]

    @property
    def found(self) -> bool:
        worse = self.of_kind(ChangeKind.BROKE) + self.of_kind(ChangeKind.NEW) + self.of_kind(ChangeKind.HIDDEN)
        return any(self.strict or Status.ERROR in (change.before, change.after) for change in worse)

    @property
    def verdict(self) -> str:
        totals = ", ".join(f"{len(self.of_kind(kind)):,} {kind.value}" for kind in self.changes)
        return f"Compared {count(self.compared, 'verdict')}: {totals or 'no change'}."


def _kind(before: Status | None, after: Status | None) -> ChangeKind | None:
    before, after = before or Status.SKIP, after or Status.SKIP
    if before is after:
        return ChangeKind.STILL if after.is_finding else None
    if after is Status.SKIP:
        return ChangeKind.LOST
    if before is Status.SKIP:
        return ChangeKind.NEW if after.is_finding else ChangeKind.GAINED
    if after.severity > before.severity:
        return ChangeKind.BROKE
    return ChangeKind.IMPROVED if after.is_finding else ChangeKind.FIXED


def _only_left_out(summary: Path | None) -> set[str]:
    """The APIs whose skipped calls were all left out by --include or --exclude."""
    if summary is None:
        return set()
    run = read_baseline(summary)
    return {api for api in run.left_out if not run.skipped[api, "both"]}


def _is_left_out(call: str, row: StoredRow, apis: set[str]) -> bool:
    name = parse_name(call.rpartition("/")[2].partition("#")[0] + ".forward")
    return name is not None and name.api in apis and {row.forward, row.backward} <= {Status.SKIP, None}


def diff_runs(first: Path, second: Path, strict: bool = False) -> Diff:
    sides = {"A": find_results(first), "B": find_results(second)}
    a, b = (read_results(path) for path, _ in sides.values())
    left_out = _only_left_out(sides["B"][1])
    changes: dict[ChangeKind, dict[str, list[Change]]] = {kind: {} for kind in ChangeKind}
    pairs: Counter[tuple[Status | None, ...]] = Counter()
    for call in b | a:
        old, new = a.get(call, _ABSENT), b.get(call, _ABSENT)
        for direction, before, after in zip(("forward", "backward"), old[:2], new[:2], strict=True):
            pairs[before, after] += 1
            if kind := _kind(before, after):
                if before and before.is_finding and after is Status.SKIP and not _is_left_out(call, new, left_out):
                    kind = ChangeKind.HIDDEN
                api = call.rpartition("/")[2].rpartition(".")[0]
                message = old.message if kind is ChangeKind.FIXED else new.message
                changes[kind].setdefault(api, []).append(Change(kind, call, direction, before, after, message))
    compared = sum(number for pair, number in pairs.items() if None not in pair and Status.SKIP not in pair)
    if not compared:
        raise InputError(f"{first} and {second} have no judged call in common; compare two runs of the same dump")
    runs = {
        side: {"results": str(path), "device": str(read_summary(summary).get("device", "")) if summary else ""}
        for side, (path, summary) in sides.items()
    }
    return Diff(runs, compared, {kind: apis for kind, apis in changes.items() if apis}, strict)


def write_diff(diff: Diff, out: Path) -> None:
    with results_folder(out, "diff", ("diff.csv",)) as (folder, timestamp):
        rows = ((k.value, c.call, c.direction, *c.statuses, c.message) for k in ChangeKind for c in diff.of_kind(k))
        write_csv(folder / "diff.csv", ("Change", "API Name", "Direction", "A", "B", "Message"), rows)
        changes = {k.value: {api: len(found) for api, found in diff.changes.get(k, {}).items()} for k in ChangeKind}
        details = {"runs": diff.runs, "compared": diff.compared, "changes": changes}
        write_answer(folder, "diff", timestamp, diff.found, diff.verdict, details, "diff.html", diff=diff)
