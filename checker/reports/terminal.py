"""A run's summary as lines for a terminal."""

from collections.abc import Iterator

from checker.dump.names import printable
from checker.records import SkipReason, Status
from checker.reports.folder import details_csv, result_csv
from checker.reports.summary import ApiFindings, Skips, Summary
from checker.reports.text import count, describe_site, one_line

_MOST_APIS = 15
_MOST_NOTES = 3
_LONGEST_LINE = 320
_COLOURS = {"error": 31, "warning": 33, "pass": 32}


def format_summary(summary: Summary, colour: bool = False) -> str:
    def paint(text: str, status: Status) -> str:
        return f"\x1b[1;{_COLOURS[status.value]}m{text}\x1b[0m" if colour else text

    lines = []
    for group in summary.findings[:_MOST_APIS]:
        heading, *details = map(_shortened, _finding_lines(group))
        lines += [paint(heading, group.status), *details, ""]
    if hidden := summary.findings[_MOST_APIS:]:
        lines += [_shortened(f"and {count(len(hidden), 'more API')}: {', '.join(g.api for g in hidden)}"), ""]
    lines += map(one_line, _total_lines(summary))
    lines.append(paint(one_line(summary.verdict), summary.tone))
    return "\n".join(lines)


def _shortened(line: str) -> str:
    return printable(one_line(line), _LONGEST_LINE)


def _finding_lines(group: ApiFindings) -> Iterator[str]:
    first = group.findings[0]
    known = ", known from the baseline" if first.known else ""
    yield f"{group.status.value:<8} {group.api}: {group.calls:,} of {count(group.total, 'call')}{known}"
    others = [finding for finding in group.findings if finding.known == first.known]
    worse = [finding for finding in others if finding.status.severity > first.status.severity]
    other_direction = [finding for finding in others if finding.direction != first.direction]
    shown = [first, *(worse or other_direction)[:1]]
    for finding in shown:
        yield f"  {finding.rows[0].name} {finding.direction}: {finding.verdict.message}"
        if finding.cause:
            yield f"  likely cause: {finding.cause}"
        if finding is not shown[-1] and finding.result is shown[-1].result:  # the rest is the same for both
            continue
        if site := describe_site(finding.site):
            yield f"  called at: {site}"
        if finding.result.repro:
            yield f"  script: {finding.result.repro}"


def _total_lines(summary: Summary) -> Iterator[str]:
    run = summary.run
    totals = ", ".join(
        f"{summary.counts[s]:,} {s.value}" for s in (Status.PASS, Status.WARNING, Status.ERROR, Status.SKIP)
    )
    yield f"{run.dump}: {count(summary.calls, 'call')} in {run.seconds:.1f} s: {totals}"
    judged = f"Judged {summary.covered:,} of {count(summary.selected, 'selected call')} ({summary.coverage_text})"
    if partly := summary.judged - summary.covered:
        judged += f", {partly:,} more in one direction only"
    if summary.backward_calls:
        judged += f", and {summary.backward_judged:,} of their {count(summary.backward_calls, 'backward record')}"
    yield judged + "."
    for skip in summary.skips:
        yield from map(_shortened, _skip_lines(skip))
    for (api, note), calls in summary.notes.most_common(_MOST_NOTES):
        yield _shortened(f"  Passed {count(calls, 'call')} of {api} with a note: {note}")
    if len(summary.notes) > _MOST_NOTES:
        yield f"    and {count(len(summary.notes) - _MOST_NOTES, 'more note')} in the report"
    yield summary.device
    yield f"Report:  {run.folder / 'report.html'}"
    yield f"Results: {result_csv(run.folder, run.timestamp)}"
    yield f"Details: {details_csv(run.folder, run.timestamp)}"


def _skip_lines(skip: Skips) -> Iterator[str]:
    apis = ", ".join(api for api, _ in skip.apis.most_common(4))
    apis += f" and {len(skip.apis) - 4} more" if len(skip.apis) > 4 else ""
    what = "" if skip.direction == "both" else f"the {skip.direction} of "
    yield f"  Skipped {what}{count(skip.calls, 'call')}, {skip.reason.value}: {apis}"
    if skip.reason is not SkipReason.NOT_SELECTED:
        yield f"    such as {skip.example}"
