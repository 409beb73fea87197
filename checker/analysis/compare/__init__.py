"""Lines up two dumps of one step and finds the first call whose inputs agree and whose outputs do not."""

import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from bench_functions.traits import Trait, has_trait, is_communication
from checker.analysis.compare.alignment import align
from checker.analysis.compare.comparer import CHECKSUM_ERROR, Comparer, RecordPair, TensorPair
from checker.analysis.compare.table import CompareTable, differing_arguments, header
from checker.analysis.conclusion import Conclusion
from checker.analysis.dataflow import fingerprint, makers_of_gradient
from checker.analysis.findings import MOST_FINDINGS, Culprit, Plot, add_sites, conclude, describe_tensors
from checker.analysis.timeline import Record, place_among_ranks, timeline
from checker.dump.model import Dump
from checker.dump.reader import collector_paused
from checker.dump.sites import read_sites
from checker.dump.sources import Source, open_dumps
from checker.errors import InputError, OptionError
from checker.reports.folder import results_folder
from checker.reports.tables import write_lines
from checker.reports.text import count, describe_site

# The share of the shorter dump's records that must line up; half of it is enough for a finding.
_LEAST_SHARE = 0.5
_DRIFT = 0.5  # the relative error at which the end of a step has drifted apart, though no call stands out
_DETOUR = 3  # records within which two ways to compute one thing must meet again


def compare(
    target: Source, golden: Source, out: str | Path | None = None, *, tolerance: float | None = None
) -> Conclusion:
    """Writes summary.json, report.html and a CSV with msprobe's columns in `out`."""
    if tolerance is not None and not 0 <= tolerance < 1:
        raise OptionError(f"tolerance must be from 0 to below 1, not {tolerance}")
    with collector_paused(), open_dumps(target) as targets, open_dumps(golden) as goldens:
        pairs = _pair_dumps(targets, goldens)
        mode = _mode([dump for pair in pairs for dump in pair], tolerance)
        traces = [ComparedDumps(*pair, mode, tolerance) for pair in pairs]
        hit = sorted((trace for trace in traces if trace.suspects), key=ComparedDumps.place)
        chosen = [(trace, trace.suspects[0]) for trace in hit]
        chosen += [(trace, suspect) for trace in hit for suspect in trace.suspects[1:MOST_FINDINGS]]
        explained = [(trace, trace.explain(suspect)) for trace, suspect in chosen[:MOST_FINDINGS]]
        for trace in hit:
            add_sites(trace.target, [finding for owner, finding in explained if owner is trace])
        findings = [finding for _, finding in explained]
        notes, counts = _totals(traces, bool(findings), mode)
        if alone := [dump.label for dump in (*targets, *goldens) if not any(dump is d for d in chain(*pairs))]:
            notes.append(f"Not compared, since only one side has them: {', '.join(alone[:20])}")
        verdict = f"First difference: {findings[0].name}" if findings else "No call's results differ beyond rounding"
        with results_folder(out, "compare") as (folder, timestamp):
            table = folder / f"compare_result_{timestamp}.csv"
            write_lines(table, header(mode), (line for trace in traces for line in trace.lines(mode)))
            plots, axis = (trace.plot() for trace in hit or traces), "Relative error of the results"
            sources = {"Target": targets[0].source, "Golden": goldens[0].source}
            return conclude("compare", timestamp, verdict, findings, notes, counts, table, plots, axis, sources)


class ComparedDumps:
    """The comparison of one pair of dumps."""

    def __init__(self, target: Dump, golden: Dump, mode: str, tolerance: float | None) -> None:
        self.target, self.golden = target, golden
        self.records, theirs = timeline(target), timeline(golden)
        counterparts = {}
        for ours, others in ((target.calls, golden.calls), (target.modules, golden.modules)):
            counterparts.update({ours[i].name: others[j].name for i, j in align(ours, others)})
        spare = {(record.call.name, record.backward): record for record in theirs}
        judge = Comparer(target, golden, tolerance, mode == "md5")
        self.comparisons: list[RecordPair] = []
        self.only_target: list[Record] = []
        for record in self.records:
            if other := spare.pop((counterparts.get(record.call.name, ""), record.backward), None):
                self.comparisons.append(judge.compare(record, other))
            else:
                self.only_target.append(record)
        self.only_golden = list(spare.values())
        self.compared = [found for found in self.comparisons if found.output_error is not None]
        self.suspects = self._suspects()

    def _suspects(self) -> list[RecordPair]:
        """In order. What follows the first difference counts only if its own inputs still agree."""
        suspects: list[RecordPair] = []
        for index, found in enumerate(self.compared):
            is_origin = found.role == "origin" and not (suspects and found.record.is_module)
            if is_origin or (found.role == "arrival" and not suspects and not self._is_detour(index)):
                suspects.append(found)
        return suspects or self._drift()

    def _drift(self) -> list[RecordPair]:
        """Where the error first grew large, if the last tenth of the step is far apart throughout."""
        last = self.compared[-max(1, len(self.compared) // 10) :]
        if not last or not all(any(map(_has_drifted, found.outputs)) for found in last):
            return []
        grown = (found for found in self.compared if found.input_error < _DRIFT < (found.output_error or 0))
        return [next(grown, last[0])]

    def _between(self, index: int) -> tuple[list[Record], list[Record]]:
        """The records that only one side ran since the last comparison."""
        found, before = self.compared[index], self.compared[index - 1] if index else None
        starts = (before.record.position, before.golden.position) if before else (-1, -1)
        return (
            [record for record in self.only_target if starts[0] < record.position < found.record.position],
            [record for record in self.only_golden if starts[1] < record.position < found.golden.position],
        )

    def _is_detour(self, index: int) -> bool:
        """Two ways to compute one thing can share a step that gets other values, and then meet again."""
        following = self.compared[index + 1 : index + 1 + _DETOUR]
        meets = any(not any(leaf.differs for leaf in (*found.inputs, *found.outputs)) for found in following)
        return meets and bool(self.only_target or self.only_golden) and any(self._between(index))

    def place(self) -> tuple[float, ...]:
        first = self.suspects[0]
        local = first.role == "origin" and not is_communication(first.record.call.api)
        return place_among_ranks(self.target, self.records, self.records.index(first.record), local)

    def explain(self, found: RecordPair) -> Culprit:
        record, kind = found.record, {"origin": "outputs", "arrival": "inputs"}.get(found.role, "drift")
        leaves = found.inputs if kind == "inputs" else found.outputs
        leaf = max(leaves, key=lambda each: (each.differs, each.distance is not None, each.error))
        how = _how_far(leaf)
        if kind == "outputs":
            message = f"Its inputs agree and {leaf.slot} does not: {how}.{_likely_cause(found)}"
        elif kind == "inputs":
            record, message = self._explain_arrival(found, leaf)
        else:
            message = f"No single call stands out, but the errors grow from call to call: here {how}."
        finding = Culprit.at(self.target, record, kind, message)
        if other := next((each.golden for each in self.comparisons if each.record is record), None):
            finding.facts["against"] = self.golden.label + other.name
        if kind == "outputs" and found.inputs:
            finding.facts["inputs"] = f"differ by {found.input_error:.2g}" if found.input_error else "no difference"
        finding.facts["target"] = describe_tensors([leaf.target] if leaf.target else [])
        finding.facts["golden"] = describe_tensors([leaf.golden] if leaf.golden else [])
        if found is self.suspects[0]:
            later = [other for other in self.compared if other.record.position > found.record.position]
            differing = sum(any(leaf.differs for leaf in other.outputs) for other in later)
            finding.facts["then"] = f"{differing:,} of {count(len(later), 'later record')} differ"
        return finding

    def _explain_arrival(self, found: RecordPair, leaf: TensorPair) -> tuple[Record, str]:
        record, what = found.record, f"{leaf.slot} differs ({_how_far(leaf)})"
        ours, theirs = self._between(self.compared.index(found))
        extra = [
            f"only the {side} dump ran {', '.join(each.name for each in records[-3:])}"
            for side, records in (("target", ours), ("golden", theirs))
            if records
        ]
        given = leaf.target and fingerprint(leaf.target)
        if maker := next((each for each in reversed(ours) if given in map(fingerprint, each.outputs)), None):
            instead = f" The golden dump ran {', '.join(each.name for each in theirs[-3:])} there." if theirs else ""
            return maker, f"Only the target dump has this call. It feeds {record.name}, whose {what}.{instead}"
        if record.backward and leaf.target and (maker := self._unseen_maker(record, leaf.target.shape)):
            return maker, (
                f"Its inputs agree, and at {record.name}, which takes its gradient, {what}. "
                "The dumps do not hold this call's own gradients, so it is inferred."
            )
        look = "the weights, the data, the random seed, or a call that was not dumped"
        ending = f"Just before it, {'; '.join(extra)}." if extra else f"Look at {look}."
        return record, f"Its {what}, and no compared call made that difference. {ending}"

    def _unseen_maker(self, record: Record, shape: tuple[int, ...]) -> Record | None:
        """The call that sent a gradient to this record, if that gradient could not be compared there."""
        backward = {found.record.call.name: found for found in self.comparisons if found.record.backward}
        for call, _ in makers_of_gradient(record.call, self.target.calls):
            found = backward.get(call.name)
            if found and not any(
                leaf.distance and leaf.target and leaf.target.shape == shape for leaf in found.outputs
            ):
                return found.record
        return None

    def lines(self, mode: str) -> Iterator[str]:
        flagged = [found.record.call.name for found in self.comparisons if found.role]
        sources = {name: describe_site(site) for name, site in read_sites(self.target, flagged).items()}
        table = CompareTable(mode, self.target, self.golden, sources)
        comparisons = {found.record: found for found in self.comparisons}
        for record in self.records:
            yield from table.lines(comparisons[record]) if record in comparisons else table.unmatched(record, True)
        for record in self.only_golden:
            yield from table.unmatched(record, False)

    def plot(self) -> Plot:
        records, errors = [found.record for found in self.compared], [found.output_error for found in self.compared]
        return Plot(self.target.label, records, errors, self.suspects[0].record if self.suspects else None)


def _has_drifted(leaf: TensorPair) -> bool:
    return leaf.differs and leaf.distance is not None and leaf.distance.error > _DRIFT


def _how_far(leaf: TensorPair) -> str:
    remark = leaf.distance.remark if leaf.distance else ""
    size = f"relative error {leaf.error:.2g}" if CHECKSUM_ERROR < leaf.error < math.inf else ""
    return "; ".join(filter(None, (size, remark)))


def _likely_cause(found: RecordPair) -> str:
    api = found.record.call.api
    if arguments := differing_arguments(found):
        slot, ours, theirs = arguments[0]
        return f" Its argument {slot} is {ours!r:.100} in the target and {theirs!r:.100} in the golden dump."
    if is_communication(api):
        return " It received other values from another rank, or summed them in another way."
    drops = (found.record.call.kwargs.get("dropout_p") or 0) != 0 or found.record.call.kwargs.get("keep_prob", 1) != 1
    if drops or has_trait(api, Trait.RANDOM):
        return " It draws random numbers: seed both runs alike, or turn dropout off (checker.seed_all)."
    return ""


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


def _totals(traces: list[ComparedDumps], differ: bool, mode: str) -> tuple[list[str], dict[str, object]]:
    """The notes and the counts. Refuses dumps of which too little lines up."""
    compared = sum(len(trace.compared) for trace in traces)
    only_target = sum(len(trace.only_target) for trace in traces)
    only_golden = sum(len(trace.only_golden) for trace in traces)
    for trace in traces:
        shorter = len(trace.comparisons) + min(len(trace.only_target), len(trace.only_golden))
        if not trace.compared or len(trace.comparisons) < _LEAST_SHARE * shorter / (2 if differ else 1):
            raise InputError(
                f"Only {len(trace.compared):,} of {count(len(trace.records), 'record')} of "
                f"{trace.target.label or 'the target'} could be compared. "
                "Pass dumps of the same model at the same level, with statistics, checksums or tensors on both sides."
            )
    basis = {"tensor": "tensors", "md5": "checksums"}.get(mode, mode)
    notes = [f"Compared {count(compared, 'record')} by their {basis}."]
    if only_target or only_golden:
        notes[0] += f" {only_target:,} are only in the target, and {only_golden:,} only in the golden dump."
    distances = (leaf.distance for trace in traces for found in trace.compared for leaf in found.outputs)
    if mode == "tensor" and (unread := [each.remark for each in distances if each and each.unread]):
        notes.append(f"{count(len(unread), 'output')} had {unread[0]}")
    largest = max((found.output_error or 0 for trace in traces for found in trace.compared), default=0)
    counts = {"mode": mode, "dumps": len(traces), "compared": compared, "largest_error": largest}
    return notes, counts | {"only_target": only_target, "only_golden": only_golden}
