"""Lines up two dumps of one step and finds the first call whose inputs agree and whose outputs do not."""

from collections.abc import Iterable, Mapping
from itertools import chain, islice
from pathlib import Path

from checker.analysis.compare.compared import ComparedDumps
from checker.analysis.compare.explain import explain, pass_over_excluded
from checker.analysis.compare.selection import Selection
from checker.analysis.compare.table import header
from checker.analysis.compare.totals import totals
from checker.analysis.conclusion import Conclusion
from checker.analysis.findings import MOST_FINDINGS, Culprit, add_sites, conclude
from checker.analysis.opening import open_measured
from checker.analysis.timeline import Record
from checker.dump.model import Dump
from checker.dump.reader import collector_paused
from checker.dump.sources import Source
from checker.errors import InputError, OptionError
from checker.reports.folder import results_folder
from checker.reports.tables import write_lines


def compare(
    target: Source,
    golden: Source,
    out: str | Path | None = None,
    *,
    tolerance: float | None = None,
    exclude: Iterable[str] | str = (),
    level: str = "mix",
    mapping: Mapping[str, str] | None = None,
) -> Conclusion:
    """Writes summary.json, report.html and a CSV with msprobe's columns in `out`.

    exclude: globs on the calls, modules and parameters whose differences are passed over.
    level: `L0` compares modules alone, and `L1` API calls alone.
    mapping: parts of the target's dotted names, and what the golden dump calls them.
    """
    if tolerance is not None and not 0 <= tolerance < 1:
        raise OptionError(f"tolerance must be from 0 to below 1, not {tolerance}")
    selection = Selection((exclude,) if isinstance(exclude, str) else tuple(exclude), level, mapping or {})
    with collector_paused():  # until the records have been freed, or it would scan them all
        return _compare(target, golden, out, tolerance, selection)


def _compare(
    target: Source, golden: Source, out: str | Path | None, tolerance: float | None, selection: Selection
) -> Conclusion:
    with open_measured(target) as targets, open_measured(golden) as goldens:
        pairs = _pair_dumps(targets, goldens)
        mode = _mode([dump for pair in pairs for dump in pair], tolerance)
        traces = [ComparedDumps(*pair, mode, tolerance, selection) for pair in pairs]
        for trace in traces:
            pass_over_excluded(trace)
        hit = sorted((trace for trace in traces if trace.suspects or trace.wrong_updates), key=ComparedDumps.place)
        findings = _findings(hit)
        notes, counts = totals(traces, bool(findings), mode)
        if unused := selection.unused():
            notes.append(f"No name in the dumps matches {', '.join(unused[:20])}.")
        if alone := [dump.label for dump in (*targets, *goldens) if not any(dump is d for d in chain(*pairs))]:
            notes.append(f"Not compared, since only one side has them: {', '.join(alone[:20])}")
        if findings:
            verdict = f"First difference: {findings[0].name}"
        elif any(trace.passed_over for trace in traces):
            verdict = "No difference starts outside the excluded calls"
        else:
            verdict = "No call's results differ beyond rounding"
        with results_folder(out, "compare") as (folder, timestamp):
            table = folder / f"compare_result_{timestamp}.csv"
            write_lines(table, header(mode), chain.from_iterable(trace.lines() for trace in traces))
            plots, axis = (trace.plot() for trace in hit or traces), "Relative error of the results"
            sources = {"Target": targets[0].source, "Golden": goldens[0].source}
            return conclude("compare", timestamp, verdict, findings, notes, counts, table, plots, axis, sources)


def _findings(hit: list[ComparedDumps]) -> list[Culprit]:
    """Each dump's first, and then the others."""
    explained = [(trace, explain(trace)) for trace in hit[:MOST_FINDINGS]]
    firsts = [(trace, next(findings)) for trace, findings in explained]
    others = ((trace, finding) for trace, findings in explained for finding in findings)
    chosen = list(islice(chain(firsts, others), MOST_FINDINGS))
    for trace, _ in explained:
        add_sites(trace.target, [finding for owner, finding in chosen if owner is trace])
    return [finding for _, finding in chosen]


def _pair_dumps(targets: list[Dump], goldens: list[Dump]) -> list[tuple[Dump, Dump]]:
    if len(targets) == len(goldens) == 1:
        return [(targets[0], goldens[0])]
    for key in (lambda dump: dump.label, lambda dump: (dump.step, dump.rank or 0), lambda dump: dump.rank or 0):
        ours, theirs = ({key(dump): dump for dump in side} for side in (targets, goldens))
        if (len(ours), len(theirs)) == (len(targets), len(goldens)) and ours.keys() & theirs.keys():
            return [(dump, theirs[place]) for place, dump in ours.items() if place in theirs]
    raise InputError("The two dumps have no step and rank in common. Name one step or rank folder on each side.")


def _mode(dumps: list[Dump], tolerance: float | None) -> str:
    """Checksums ask for equal bits, so they are left aside between frameworks and when a tolerance is given."""

    def everywhere(field: str) -> bool:
        records = ((Record(call, False, True, 0) for call in (*dump.calls, *dump.modules)) for dump in dumps)
        return all(any(getattr(s, field) is not None for r in side for s in r.inputs + r.outputs) for side in records)

    if everywhere("data_name"):
        return "tensor"
    alike = len({dump.framework for dump in dumps}) == 1 and tolerance is None
    return "md5" if everywhere("checksum") and (alike or not everywhere("max")) else "statistics"
