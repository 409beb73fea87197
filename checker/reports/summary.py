"""What a run amounts to: totals, findings by API, skips by reason, and the exit status."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from checker.dump.model import Site
from checker.records import CaseResult, Row, Run, SkipReason, Status, Verdict
from checker.reports.baseline import Baseline, bare_names, read_baseline
from checker.reports.folder import SUMMARY, moved_aside
from checker.reports.text import count


def cause_of(verdict: Verdict) -> str:
    return next((score.cause for score in verdict.scores if score.cause and score.status.is_finding), "")


@dataclass(slots=True)
class Finding:
    """One direction of one case that failed, with every call that shares the case."""

    api: str
    direction: str
    verdict: Verdict
    result: CaseResult
    rows: list[Row]
    known: bool = False  # the baseline has it

    @property
    def status(self) -> Status:
        return self.verdict.status

    @property
    def cause(self) -> str:
        return cause_of(self.verdict)

    @property
    def site(self) -> Site | None:
        return next((row.site for row in self.rows if row.site), None)

    @property
    def budget_share(self) -> float:
        shares = (score.metrics.budget_share for score in self.verdict.scores if score.metrics)
        return max((share for share in shares if share > 0), default=0.0)

    @property
    def key(self) -> str:
        """Names the finding without its call numbers, which shift whenever the model changes."""
        failed = (score for score in self.verdict.scores if score.status.is_finding)
        outputs = (f"{score.index}:{score.tested_dtype}{list(score.shape)}{score.probe}" for score in failed)
        return " ".join((f"{self.api}({self.result.signature})", self.direction, *outputs))

    def fails(self, strict: bool) -> bool:
        return not self.known and (strict or self.status is Status.ERROR)


@dataclass(slots=True)
class ApiFindings:
    api: str
    findings: list[Finding]  # worst first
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
    apis: dict[str, Counter[Status]]
    selected: int
    judged: int  # in either direction
    replayed: int
    backward_calls: int  # selected calls with a backward record
    backward_judged: int
    findings: list[ApiFindings]  # worst first
    skips: list[Skips]  # whole calls first, then by number

    @property
    def calls(self) -> int:
        return len(self.run.rows)

    @property
    def coverage(self) -> float:
        return self.judged / self.selected if self.selected else 0.0

    @property
    def coverage_text(self) -> str:
        """Rounded down, so that a run never seems to reach a coverage that it missed."""
        return f"{1000 * self.judged // max(self.selected, 1) / 10:g}%"

    @property
    def failing_apis(self) -> int:
        return sum(any(f.fails(self.run.options.strict) for f in group.findings) for group in self.findings)

    @property
    def exit_status(self) -> int:
        if self.failing_apis:
            return 1
        return 2 if not self.selected or self.coverage < self.run.options.min_coverage else 0

    @property
    def tone(self) -> Status:
        """The colour of the verdict, which is that of a pass only if there is nothing to look at."""
        if self.exit_status == 1:
            return Status.ERROR
        return Status.WARNING if self.exit_status or self.findings else Status.PASS

    @property
    def verdict(self) -> str:
        """The exit status as a sentence."""
        options = self.run.options
        if failing := self.failing_apis:
            return f"Found {'new ' if options.baseline else ''}faults in {count(failing, 'API')}."
        if not self.selected:
            return "No verdict: no call was selected. Check --include and --exclude."
        if self.exit_status == 2:
            return (
                f"No verdict: only {self.coverage_text} of the selected calls were judged, "
                f"under the {options.min_coverage * 100:g}% of --min-coverage."
            )
        findings = [finding for group in self.findings for finding in group.findings]
        sentence = "No new errors" if any(finding.known for finding in findings) else "No errors"
        sentence += f" in {count(self.judged, 'judged call')}."
        if warned := len({finding.api for finding in findings if not finding.known}):
            sentence += f" The warnings in {count(warned, 'API')} fail only with --strict."
        return sentence

    @property
    def device(self) -> str:
        """What was tested, in a sentence."""
        environment = self.run.environment
        if environment is None or (self.judged and not self.replayed):
            return f"Judged the outputs recorded in the dump; no device was run ({_versions(self.run.bench_versions)})."
        versions = _versions({**self.run.bench_versions, **environment.versions})
        line = f"Replayed with {environment.framework} on {environment.device} ({environment.device_name}; {versions})."
        if environment.device == "cpu":
            line += " This was the CPU: no accelerator was tested."
        if recorded := self.judged - self.replayed:
            line += f" {count(recorded, 'call')} judged on the outputs recorded in the dump."
        return line


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def summarise(run: Run) -> Summary:
    cases: dict[int, list[Row]] = {}
    for row in run.rows:
        cases.setdefault(id(row.result), []).append(row)

    summary = Summary(run, dict.fromkeys(Status, 0), {}, 0, 0, 0, 0, 0, [], [])
    findings: list[Finding] = []
    skips: dict[tuple[SkipReason, str], Skips] = {}
    for case in cases.values():
        for rows in _by_api(case):
            _tally(summary, rows)
            api, result = rows[0].api, rows[0].result
            verdicts = {"both": result.forward} if result.status is Status.SKIP else result.verdicts
            for direction, verdict in verdicts.items():
                if verdict.status.is_finding:
                    findings.append(Finding(api, direction, verdict, result, rows))
                elif verdict.status is Status.SKIP:
                    reason = verdict.skip_reason or SkipReason.CANNOT_REBUILD
                    if (reason, direction) not in skips:
                        skips[reason, direction] = Skips(reason, direction, f"{rows[0].name}: {verdict.message}")
                    skips[reason, direction].apis[api] += len(rows)

    if run.options.baseline:
        path = Path(run.options.baseline)
        if path.resolve() in (run.folder.resolve(), (run.folder / SUMMARY).resolve()):  # never the run's own
            path = moved_aside(run.folder, SUMMARY)
        _mark_known(findings, read_baseline(path))
    summary.findings = _grouped(findings, summary.apis)
    summary.skips = sorted(skips.values(), key=lambda skip: (skip.direction != "both", -skip.calls))
    return summary


def _by_api(rows: list[Row]) -> list[list[Row]]:
    """Calls of different APIs can share a result, such as that of not being selected."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.api, []).append(row)
    return list(groups.values())


def _tally(summary: Summary, rows: list[Row]) -> None:
    api, result, calls = rows[0].api, rows[0].result, len(rows)
    summary.counts[result.status] += calls
    if api not in summary.apis:
        summary.apis[api] = Counter()
    summary.apis[api][result.status] += calls
    if result.forward.skip_reason is SkipReason.NOT_SELECTED:
        return
    summary.selected += calls
    if result.status is not Status.SKIP:
        summary.judged += calls
        summary.replayed += calls * result.replayed
    if result.backward:
        summary.backward_calls += calls
        summary.backward_judged += calls * (result.backward.status is not Status.SKIP)


def _mark_known(findings: list[Finding], baseline: Baseline) -> None:
    """A finding is known if the same calls had it, no milder; or if it replaces one whose calls were renumbered."""
    today: dict[str, list[tuple[Finding, frozenset[str]]]] = {}
    for finding in findings:
        today.setdefault(finding.key, []).append((finding, bare_names(row.name for row in finding.rows)))
    for key, current in today.items():
        earlier = sorted(set(baseline.cases.get(key, ())), key=lambda case: case[0].severity)
        severities = {name: status.severity for status, names in earlier for name in names}
        failing = frozenset().union(*(names for _, names in current))
        renumbered = [status for status, names in earlier if not names & failing]
        for finding, names in current:
            if shared := [severities[name] for name in names if name in severities]:
                finding.known = finding.status.severity <= max(shared)
            elif renumbered and finding.status.severity <= renumbered[-1].severity:
                finding.known = True
                severities.update(dict.fromkeys(names, renumbered.pop().severity))


def _grouped(findings: list[Finding], apis: dict[str, Counter[Status]]) -> list[ApiFindings]:
    """New before known, errors before warnings, then the furthest over budget; a crash is as far as it gets."""
    findings.sort(
        key=lambda f: (f.known, -f.status.severity, -(f.budget_share if f.budget_share > 1 else float("inf")))
    )
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.api, []).append(finding)
    return [
        ApiFindings(api, group, apis[api][Status.ERROR] + apis[api][Status.WARNING], apis[api].total())
        for api, group in groups.items()
    ]
