"""junit.xml: one test case per call. It fails exactly when the run's exit status is not 0."""

from collections import Counter

from checker.records import Row, Status
from checker.reports.msprobe_csv import formatted, message
from checker.reports.pages import write_page
from checker.reports.summary import Summary, is_internal


def write_junit(summary: Summary) -> None:
    run = summary.run
    failing = {id(row.result) for f in summary.all_findings if f.fails(run.options.strict) for row in f.rows}
    known = {id(row.result) for f in summary.all_findings if f.known for row in f.rows}

    def outcome(row: Row) -> tuple[str, str]:
        """The element inside the test case, and its text."""
        if id(row.result) in failing:
            return "failure", message(row)
        if is_internal(row.result):
            return "error", f"internal error of apicheck: {message(row)}"
        if id(row.result) in known:
            return "skipped", f"known from the baseline: {message(row)}"
        if row.result.status is Status.SKIP:
            return "skipped", message(row)
        if row.result.status is Status.WARNING or row.result.notes:
            return "system-out", f"{row.result.status.value}: {message(row)}"
        return "", ""

    outcomes = [each for _, each in formatted(run, outcome)]
    cases = ((row.api, row.name, row.result, tag, text) for row, (tag, text) in zip(run.rows, outcomes, strict=True))
    totals = Counter(tag for tag, _ in outcomes)
    write_page(run.folder / "junit.xml", "junit.xml", summary=summary, totals=totals, cases=cases)
