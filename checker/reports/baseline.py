"""An earlier run's summary.json, which of today's findings it had, and which of its own are now skipped."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from checker.dump.files import read_json
from checker.errors import InputError
from checker.records import Row, Run, SkipReason, Status
from checker.reports.finding import Finding
from checker.reports.folder import SUMMARY

SUMMARY_VERSION = 1


def read_summary(path: Path | str) -> dict[str, Any]:
    """The summary.json of `apicheck run`, given itself or its folder."""
    path = Path(path, SUMMARY) if Path(path).is_dir() else Path(path)
    summary = read_json(path, "the summary.json of an earlier run")
    if not isinstance(summary, dict) or summary.get("command") != "run" or not isinstance(summary.get("version"), int):
        raise InputError(f"{path} is not the summary.json of an `apicheck run`")
    if summary["version"] > SUMMARY_VERSION:
        raise InputError(f"{path} was written by a newer apicheck (format {summary['version']}); upgrade to read it")
    return summary


def bare_names(calls: Iterable[str]) -> frozenset[str]:
    """Without their step and rank folders."""
    return frozenset(name.rpartition("/")[2] for name in calls)


class EarlierFinding(NamedTuple):
    key: str
    api: str
    direction: str
    status: Status
    calls: frozenset[str]
    api_calls: int  # all calls of its API
    code: str | None  # the source line that made the call


@dataclass
class Baseline:
    findings: list[EarlierFinding]
    skipped: Counter[tuple[str, str]]  # selected calls, by API and direction; "both" stands for whole calls
    left_out: set[str]  # the APIs of which some call was not selected


def read_baseline(path: Path | str) -> Baseline:
    summary, baseline = read_summary(path), Baseline([], Counter(), set())
    try:
        for group in summary["findings"]:
            for case in group["cases"]:
                place = case["key"], group["api"], case["direction"]
                status, code = Status(case["status"]), (case["source"] or {}).get("code")
                calls = frozenset(map(str, case["calls"]))
                baseline.findings.append(EarlierFinding(*place, status, calls, group["of_calls"], code))
        for skip in summary["skips"]:
            if skip["reason"] == SkipReason.NOT_SELECTED.value:
                baseline.left_out.update(skip["apis"])
            else:
                baseline.skipped.update({(api, skip["direction"]): int(n) for api, n in skip["apis"].items()})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the findings in {path} are damaged ({error!r})") from error
    return baseline


class _ApiCalls:
    """Today's calls of one API in one direction, to hold the baseline's findings against."""

    def __init__(self, rows: list[Row], direction: str) -> None:
        verdicts = {row.name: row.result.verdicts.get(direction) for row in rows}
        skips = {name: each.skip_reason for name, each in verdicts.items() if each and each.status is Status.SKIP}
        self.total, self.names, self.unjudged = len(rows), bare_names(verdicts), bare_names(skips)
        self.failing = bare_names(name for name, each in verdicts.items() if each and each.status.is_finding)
        self.skipped = {name for name, reason in skips.items() if reason is not SkipReason.NOT_SELECTED}

    def may_have_renumbered(self, earlier: EarlierFinding) -> bool:
        """Numbers shift only when calls are added or removed. A call that was not judged may still be wrong."""
        names = bare_names(earlier.calls)
        as_many = earlier.api_calls in (self.total, len(self.names))
        return not (names & self.unjudged or (as_many and names & self.names))


def apply_baseline(baseline: Baseline, run: Run, findings: list[Finding]) -> list[str]:
    """Marks the findings that are known, and returns the calls in which a failing one has become a SKIP."""
    rows: dict[str, list[Row]] = defaultdict(list)
    for row in run.rows:
        rows[row.api].append(row)
    places = {(earlier.api, earlier.direction) for earlier in baseline.findings}
    today = {(api, direction): _ApiCalls(rows[api], direction) for api, direction in places}
    by_key: dict[str, tuple[list[EarlierFinding], list[Finding]]] = defaultdict(lambda: ([], []))
    for earlier in baseline.findings:
        by_key[earlier.key][0].append(earlier)
    for finding in findings:
        by_key[finding.key][1].append(finding)

    lost: set[str] = set()
    for before, now in by_key.values():
        if not before:
            continue
        api, direction = before[0].api, before[0].direction
        calls, renumbered = today[api, direction], _mark_known(before, now, today[api, direction])
        skips_more = len(calls.skipped) > baseline.skipped[api, direction] + baseline.skipped[api, "both"]
        for earlier in before:
            names = bare_names(earlier.calls)
            if names not in renumbered and (run.options.strict or earlier.status is Status.ERROR):
                # Where the finding is gone and more calls are skipped, it may be among them under another name.
                lost |= earlier.calls if skips_more and not names & calls.failing else earlier.calls & calls.skipped
    return sorted(lost)


def _mark_known(before: list[EarlierFinding], now: list[Finding], calls: _ApiCalls) -> set[frozenset[str]]:
    """Among findings with one key, one is known if the same call had it, no milder, or a call since renumbered.

    Returns the earlier names of the calls that were taken as renumbered.
    """
    before = sorted(before, key=lambda earlier: earlier.status.severity)
    severities = {name: earlier.status.severity for earlier in before for name in bare_names(earlier.calls)}
    failing = bare_names(row.name for finding in now for row in finding.rows)
    moved = {bare_names(earlier.calls): earlier for earlier in before if calls.may_have_renumbered(earlier)}
    vacant = {names: earlier for names, earlier in moved.items() if not names & failing}
    renumbered = set()
    for finding in now:
        names, severity = bare_names(row.name for row in finding.rows), finding.status.severity
        if shared := [severities[name] for name in names if name in severities]:
            finding.known = severity <= max(shared)
            continue
        lines = {row.site.code for row in finding.rows if row.site and row.site.code}
        for old_names, earlier in vacant.items():
            same_line = not (lines and earlier.code) or earlier.code in lines
            if same_line and severity <= earlier.status.severity:
                finding.known = True
                severities.update(dict.fromkeys(names, earlier.status.severity))  # for the other steps and ranks
                renumbered.add(old_names)
                del vacant[old_names]
                break
    return renumbered
