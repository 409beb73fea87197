"""junit.xml: one test case per call. It fails exactly when the run's exit status is not 0."""

from html import escape

from checker.records import Row, Status
from checker.reports.folder import writing
from checker.reports.msprobe_csv import formatted, message
from checker.reports.summary import Summary
from checker.reports.text import one_line


def _xml(text: str) -> str:
    return escape(one_line(text))


def write_junit(summary: Summary) -> None:
    run = summary.run
    findings = [finding for group in summary.findings for finding in group.findings]
    failing = {id(f.result): f.rows for f in findings if f.fails(run.options.strict)}
    known = {id(f.result): f.rows for f in findings if f.known and id(f.result) not in failing}

    def outcome(row: Row) -> str:
        status = row.result.status
        if id(row.result) in failing:
            text = _xml(message(row))
            return f'<failure type="{status.value}" message="{text}">{text}</failure>'
        if id(row.result) in known:
            return f'<skipped message="known from the baseline: {_xml(message(row))}"/>'
        if status is Status.SKIP:
            return f'<skipped message="{_xml(message(row))}"/>'
        return f"<system-out>warning: {_xml(message(row))}</system-out>" if status is Status.WARNING else ""

    errors = int(summary.exit_status == 2)
    totals = (
        f'tests="{summary.calls + errors}" failures="{sum(map(len, failing.values()))}" errors="{errors}" '
        f'skipped="{summary.counts[Status.SKIP] + sum(map(len, known.values()))}" time="{run.seconds:.3f}"'
    )
    classes = {api: _xml(api) for api in summary.apis}
    with writing(run.folder / "junit.xml") as file:
        file.write(f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="apicheck" {totals}>\n')
        file.write(f'<testsuite name="{_xml(run.dump)}" {totals}>\n')
        file.write(f'<properties><property name="device" value="{_xml(summary.device)}"/></properties>\n')
        if errors:
            error = f'<error message="{_xml(summary.verdict)}"/>'
            file.write(f'<testcase classname="apicheck" name="coverage">{error}</testcase>\n')
        file.writelines(
            f'<testcase classname="{classes[row.api]}" name="{_xml(row.name)}">{body}</testcase>\n'
            for row, body in formatted(run, outcome)
        )
        file.write("</testsuite>\n</testsuites>\n")
