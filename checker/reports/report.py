"""report.html. The totals are HTML; findings and calls are data, of which the page's script shows a part at a time."""

from bisect import bisect_left
from dataclasses import asdict
from itertools import islice, zip_longest
from math import isfinite
from typing import Any

from checker.records import SHARE_EDGES, ErrorPicture, Row, Score, Status
from checker.reports.finding import Finding
from checker.reports.folder import strict
from checker.reports.msprobe_csv import formatted, message
from checker.reports.pages import write_page
from checker.reports.summary import Summary
from checker.reports.text import describe_site

MOST_PICTURED = 5000  # findings; beyond that the pictures would make the page slow to open


def write_report(summary: Summary) -> None:
    run = summary.run
    outcomes: dict[tuple[str, str, str], int] = {}

    def outcome(row: Row) -> int:
        backward = row.result.backward
        key = (row.result.forward.status.value, backward.status.value if backward else "", message(row))
        return outcomes.setdefault(key, len(outcomes))

    calls = [index for _, index in formatted(run, outcome)]
    worst_of_each = (f for tier in zip_longest(*(group.findings for group in summary.findings)) for f in tier if f)
    pictured = set(map(id, islice(worst_of_each, MOST_PICTURED)))
    groups = [
        {
            "api": group.api,
            "status": group.status.value,
            "calls": group.calls,
            "total": group.total,
            "findings": [_finding(finding, id(finding) in pictured) for finding in group.findings],
        }
        for group in summary.findings
    ]
    data = {
        "edges": SHARE_EDGES,
        "groups": strict(groups),
        "names": [row.name for row in run.rows],
        "outcomeOf": calls,
        "outcomes": list(outcomes),
    }
    counts = {s.value: summary.counts[s] for s in (Status.ERROR, Status.WARNING, Status.PASS, Status.SKIP)}
    write_page(run.folder / "report.html", "run.html", summary=summary, run=run, counts=counts, data=data)


def finding_as_json(finding: Finding) -> dict[str, Any]:
    return {
        "key": finding.key,
        "arguments": finding.result.signature,
        "direction": finding.direction,
        "status": finding.status.value,
        "known": finding.known,
        "message": finding.verdict.message,
        "cause": finding.cause or None,
        "budget_share": finding.budget_share,
        "source": finding.site and asdict(finding.site),
        "repro": finding.result.repro,
        "notes": finding.result.notes,
        "calls": [row.name for row in finding.rows],
    }


def _finding(finding: Finding, pictured: bool) -> dict[str, Any]:
    outputs = [_output(score, pictured) for score in finding.verdict.scores if score.status.is_finding]
    return finding_as_json(finding) | {"source": describe_site(finding.site), "outputs": outputs}


def _output(score: Score, pictured: bool) -> dict[str, Any]:
    m = score.metrics
    probe = f", {score.probe} probe" if score.probe else ""
    return {
        "title": f"Output {score.index}: {score.tested_dtype} {tuple(score.shape)}{probe}",
        "message": score.message,
        "metrics": m and [m.budget_share, m.max_abs_error, m.max_relative_error, m.max_ulp_error, m.cosine],
        "picture": _picture(score.picture) if score.picture and pictured else None,
    }


def _picture(picture: ErrorPicture) -> dict[str, Any]:
    """Each cell becomes the hexadecimal digit of its bin."""

    def digit(share: float) -> str:
        return f"{bisect_left(SHARE_EDGES, share) if isfinite(share) else len(SHARE_EDGES) + 1:x}"

    return {"grid": ["".join(map(digit, row)) for row in picture.grid], "histogram": picture.histogram}
