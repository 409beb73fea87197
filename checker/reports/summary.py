"""What a run amounts to: totals, findings by API, skips by reason, and the exit status."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from checker.dump.files import TENSOR_FOLDER
from checker.records import CaseResult, Row, Run, SkipReason, Status
from checker.reports.baseline import apply_baseline, read_baseline
from checker.reports.finding import Finding
from checker.reports.folder import baseline_files
from checker.reports.text import count

# A direction that was skipped for one of these could have been judged, so its call counts against coverage.
_UNCOVERED = (SkipReason.NO_KERNEL, SkipReason.OPAQUE, SkipReason.RESOURCES, SkipReason.INTERNAL)


def is_internal(result: CaseResult) -> bool:
    return any(verdict.skip_reason is SkipReason.INTERNAL for verdict in result.verdicts.values())


@dataclass(slots=True)
class ApiFindings:
    api: str
    findings: list[Finding]  # the one to show first
    calls: int  # with a finding
    total: int  # all calls of this API

    @property
    def status(self) -> Status:
        return max((finding.status for finding in self.findings), key=lambda status: status.severity)


@dataclass(slots=True)
class Skips:
    """The calls that were skipped for one reason, in one direction or as a whole."""

    reason: SkipReason
    direction: str  # "both": nothing of the call was judged
    example: str
    apis: Counter[str] = field(default_factory=Counter)

    @property
    def calls(self) -> int:
        return self.apis.total()


@dataclass(slots=True)
class Summary:
    run: Run
    counts: dict[Status, int]  # every call, by its worst direction
    apis: dict[str, Counter[Status]] = field(default_factory=lambda: defaultdict(Counter))
    selected: int = 0
    judged: int = 0  # in either direction
    covered: int = 0  # judged, and no direction was refused by the device or given up by us
    replayed: int = 0
    backward_calls: int = 0  # selected calls with a backward record
    backward_judged: int = 0
    internal_errors: int = 0  # calls on which our own code raised
    findings: list[ApiFindings] = field(default_factory=list)  # worst first
    skips: list[Skips] = field(default_factory=list)  # whole calls first, then by number
    notes: Counter[tuple[str, str]] = field(default_factory=Counter)  # passing calls, by API and note
    no_longer_judged: list[str] = field(default_factory=list)  # calls whose finding in the baseline is a SKIP now

    @property
    def all_findings(self) -> list[Finding]:
        return [finding for group in self.findings for finding in group.findings]

    @property
    def calls(self) -> int:
        return len(self.run.rows)

    @property
    def coverage(self) -> float:
        return self.covered / self.selected if self.selected else 0.0

    @property
    def coverage_text(self) -> str:
        """Rounded down, so that a run never seems to reach a coverage that it missed."""
        return f"{1000 * self.covered // max(self.selected, 1) / 10:g}%"

    @property
    def failing_apis(self) -> int:
        return sum(any(f.fails(self.run.options.strict) for f in group.findings) for group in self.findings)

    @property
    def exit_status(self) -> int:
        if self.failing_apis:
            return 1
        return 2 if self._gaps else 0

    @property
    def _gaps(self) -> list[str]:
        """Why a run without a fault still has no verdict."""
        gaps, least = [], self.run.options.min_coverage
        if self.internal_errors:
            gaps.append(f"apicheck had an internal error on {count(self.internal_errors, 'call')}; please report it.")
        if lost := self.no_longer_judged:
            gaps.append(f"the baseline has a finding in {count(len(lost), 'call')} now skipped, such as {lost[0]}.")
        if not self.selected:
            gaps.append("no call was selected. Check --include and --exclude.")
        elif self.coverage < least:
            gaps.append(
                f"only {self.coverage_text} of the selected calls were judged, "
                f"under the {least * 100:g}% of --min-coverage."
            )
            for skip in self.skips:
                if (skip.reason, skip.direction) == (SkipReason.MISSING_TENSOR, "both"):
                    calls = count(skip.calls, "call")
                    gaps.append(f"the tensor files of {calls} are missing from {TENSOR_FOLDER}/, or unreadable.")
        return gaps

    @property
    def tone(self) -> Status:
        """The colour of the verdict, which is that of a pass only if there is nothing to look at."""
        if self.exit_status == 1:
            return Status.ERROR
        return Status.WARNING if self.exit_status or self.findings or self.run.unmatched else Status.PASS

    @property
    def verdict(self) -> str:
        """The exit status as a sentence, and any pattern that did nothing."""
        if unmatched := self.run.unmatched:
            return f"{self._outcome} No call matches {' or '.join(map(repr, unmatched))}."
        return self._outcome

    @property
    def _outcome(self) -> str:
        if failing := self.failing_apis:
            found = f"Found {'new ' if self.run.options.baseline else ''}faults in {count(failing, 'API')}."
            return f"{found} Also, {self._gaps[0]}" if self.internal_errors or self.no_longer_judged else found
        if self._gaps:
            return "No verdict: " + " Also, ".join(self._gaps)
        findings = self.all_findings
        sentence = "No new errors" if any(finding.known for finding in findings) else "No errors"
        sentence += f" in {count(self.judged, 'judged call')}."
        if warned := len({finding.api for finding in findings if not finding.known}):
            sentence += f" The warnings in {count(warned, 'API')} fail only with --strict."
        return sentence

    @property
    def device(self) -> str:
        """What was tested, in a sentence."""
        environment = self.run.environment
        if environment is None and not self.judged:
            return "No call was judged, and no device was run."
        if environment is None or (self.judged and not self.replayed):
            return f"Judged the outputs recorded in the dump; no device was run ({_versions(self.run.bench_versions)})."
        versions = _versions({**self.run.bench_versions, **environment.versions})
        versions += "".join(f", {name}={value}" for name, value in environment.variables.items())
        line = f"Replayed with {environment.framework} on {environment.device} ({environment.device_name}; {versions})."
        if environment.device == "cpu":
            line += " This was the CPU: no accelerator was tested."
        if recorded := self.judged - self.replayed:
            line += f" {count(recorded, 'call')} judged on the outputs recorded in the dump."
        if bounded := self.run.bounded:
            line += f" The recorded statistics of {count(bounded, 'call')} were checked against their inputs."
        return line


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def summarise(run: Run) -> Summary:
    # Calls of different APIs can share a result, such as that of not being selected.
    cases: dict[tuple[int, str], list[Row]] = defaultdict(list)
    for row in run.rows:
        cases[id(row.result), row.api].append(row)

    summary = Summary(run, dict.fromkeys(Status, 0))
    by_verdict: dict[object, Finding] = {}
    skips: dict[tuple[SkipReason, str], Skips] = {}
    for rows in cases.values():
        _tally(summary, rows)
        api, result = rows[0].api, rows[0].result
        verdicts = result.verdicts
        if result.status is Status.SKIP:
            verdicts = {"both": max(verdicts.values(), key=lambda each: each.skip_reason is SkipReason.INTERNAL)}
        for direction, verdict in verdicts.items():
            if verdict.status.is_finding:
                finding = Finding(api, direction, verdict, result, [])
                # Each call's statistics have their own numbers, but like calls that break them are one finding.
                identity = (finding.key, verdict.status) if verdict.is_recorded else (id(verdict), api, direction)
                by_verdict.setdefault(identity, finding).rows.extend(rows)
            elif verdict.status is Status.SKIP:
                reason = verdict.skip_reason or SkipReason.CANNOT_REBUILD
                if (reason, direction) not in skips:
                    skips[reason, direction] = Skips(reason, direction, f"{rows[0].name}: {verdict.message}")
                skips[reason, direction].apis[api] += len(rows)

    findings = list(by_verdict.values())
    if run.options.baseline:
        path = baseline_files(run.options.baseline, run.folder)[-1]  # the newest may be this run's own
        summary.no_longer_judged = apply_baseline(read_baseline(path), run, findings)
    summary.findings = _grouped(findings, summary.apis)
    summary.skips = sorted(skips.values(), key=lambda skip: (skip.direction != "both", -skip.calls))
    return summary


def _tally(summary: Summary, rows: list[Row]) -> None:
    api, result, calls = rows[0].api, rows[0].result, len(rows)
    status = result.status
    summary.counts[status] += calls
    summary.apis[api][status] += calls
    if result.forward.skip_reason is SkipReason.NOT_SELECTED:
        return
    summary.selected += calls
    reasons = {verdict.skip_reason for verdict in result.verdicts.values()}
    if SkipReason.INTERNAL in reasons:
        summary.internal_errors += calls
    if status is not Status.SKIP:
        summary.judged += calls
        summary.covered += calls if reasons.isdisjoint(_UNCOVERED) else 0
        summary.replayed += calls if result.replayed else 0
    if status is Status.PASS:
        for note in result.notes:
            summary.notes[api, note] += calls
    if result.backward:
        summary.backward_calls += calls
        summary.backward_judged += 0 if result.backward.status is Status.SKIP else calls


def _grouped(findings: list[Finding], apis: dict[str, Counter[Status]]) -> list[ApiFindings]:
    """New before known, errors before warnings, then those with no measured error, then the furthest over budget.

    Within an API, calls that fail as they were dumped come before those that only a probe fails.
    """
    findings.sort(
        key=lambda f: (f.known, -f.status.severity, -(f.budget_share if f.budget_share > 1 else float("inf")))
    )
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.api, []).append(finding)
    for group in groups.values():
        group.sort(key=lambda f: (f.known, not f.verdict.is_as_dumped))
    return [
        ApiFindings(api, group, apis[api][Status.ERROR] + apis[api][Status.WARNING], apis[api].total())
        for api, group in groups.items()
    ]
