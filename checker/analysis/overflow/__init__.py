"""Finds the first call that turned finite values into NaN, infinity or the dtype's maximum."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from bench_functions.traits import is_communication
from checker.analysis.conclusion import Conclusion
from checker.analysis.dataflow import makers_of_gradient
from checker.analysis.findings import MOST_FINDINGS, Culprit, Plot, add_sites, conclude, describe_tensors
from checker.analysis.opening import open_measured
from checker.analysis.overflow.search import FLAG, NAN, POSITIVE, Event, OverflowSearch, in_words, kind_of, symptoms_of
from checker.analysis.timeline import Record, arguments_of, hides_gradient, place_among_ranks, timeline
from checker.dump.model import CompositeKind, Dump
from checker.dump.reader import collector_paused
from checker.dump.sources import Source
from checker.errors import InputError
from checker.options import Options
from checker.reports.folder import results_folder
from checker.reports.tables import write_csv
from checker.reports.text import count

if TYPE_CHECKING:
    from checker.workers.pool import WorkerPool

_COLUMNS = ("Name", "Role", "Symptom", "Inputs", "Outputs")
_LARGEST_PLOTTED = 3e38  # a mask at the end of float32's range would flatten the rest of the plot


def find_overflow(
    dump: Source,
    out: str | Path | None = None,
    *,
    replay: bool = False,
    device: str = "auto",
    pool: "WorkerPool | None" = None,
) -> Conclusion:
    """Writes summary.json, report.html and a CSV of the affected records in `out`."""
    Options(device=device)
    with open_measured(dump) as dumps:
        with collector_paused():
            traces = [SearchedDump(each) for each in dumps]
        notes = _notes(traces)
        hit = sorted((trace for trace in traces if trace.events), key=SearchedDump.place)
        origins = _origins(hit)
        for trace in hit:
            add_sites(trace.dump, [finding for owner, _, finding in origins if owner is trace])
        if origins and replay:
            from checker.analysis.overflow.replay import replay_origin

            trace, record, finding = origins[0]
            finding.fault, finding.facts["replay"] = replay_origin(trace.dump, record, device, pool)
    findings = [finding for _, _, finding in origins]
    records = sum(len(trace.records) for trace in traces)
    verdict = f"First overflow: {findings[0].name}" if findings else f"No overflow in {count(records, 'record')}"
    counts = {"dumps": len(traces), "records": records, "affected": sum(len(trace.events) for trace in hit)}
    with results_folder(out, "overflow") as (folder, timestamp):
        table = folder / f"overflow_result_{timestamp}.csv"
        write_csv(table, _COLUMNS, (row for trace in hit for row in trace.rows()))
        plots, axis = (trace.plot() for trace in hit or traces), "Largest magnitude among the results"
        return conclude(
            "overflow", timestamp, verdict, findings, notes, counts, table, plots, axis, {"Dump": dumps[0].source}
        )


class SearchedDump:
    """One dump's search, and the findings that come of it."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.records = timeline(dump)
        search = OverflowSearch()
        for record in self.records:
            search.add(record)
        self.events, self.masks = search.events, search.masks
        # Such a dump holds only what overflowed. In saturation mode that can be a record with sound values.
        if dump.task == "overflow_check" and not self.events:
            sound = (i for i, record in enumerate(self.records) if not symptoms_of(record.inputs + record.outputs))
            self.events = [Event(index, "origin", FLAG) for index in sound]

    def place(self) -> tuple[float, ...]:
        first = self.events[0]
        local = first.role == "origin" and not is_communication(self.records[first.index].call.api)
        return place_among_ranks(self.dump, self.records, first.index, local)

    def explain(self, event: Event) -> tuple[Record | None, Culprit]:
        """The finding, and the record to replay where one call is to blame."""
        record, what = self.records[event.index], in_words(event.bits)
        blamed: Record | None = record
        if event.role == "arrival":
            blamed, message = self._explain_arrival(record, what)
        elif event.bits == FLAG:
            is_measured = any(spec.max is not None for spec in record.outputs)
            message = f"It set the device's overflow flag{', although its results look finite' if is_measured else ''}."
        elif record.call.composite and record.call.composite.kind is CompositeKind.OVERWRITE:
            blamed, names = None, record.call.kwargs
            message = f"A tensor took on {what} between {names.get('after')} and {names.get('before')}, and no call "
            message += "wrote to it. Look for another stream, or a kernel that writes outside its tensors."
        elif record.call.problem and not record.inputs:
            message = f"Its results are the first with {what}. The dump does not hold its inputs."
        elif not record.is_module and is_communication(record.call.api):
            blamed = None
            message = f"It sent finite values and received {what}: from another rank, or by summing over the ranks."
        else:
            message = _explain_origin(record, event.bits)
        shown = blamed or record
        finding = Culprit.at(self.dump, shown, kind_of(event.bits), message)
        if shown.backward and shown.call.forward_position is not None:
            finding.facts["forward"] = describe_tensors(arguments_of(shown.call))
        finding.facts["inputs"] = describe_tensors(shown.inputs)
        finding.facts["outputs"] = describe_tensors(shown.outputs if shown is record else record.inputs)
        if event is self.events[0]:
            finding.facts["then"] = self._consequences()
        return blamed, finding

    def _explain_arrival(self, record: Record, what: str) -> tuple[Record | None, str]:
        owner = next((other for other in self.records if other.name == record.call.within), None)
        if owner and not symptoms_of(owner.inputs) & (NAN | POSITIVE):
            return owner, f"A kernel in it that has no record turned finite inputs into {what}, given to {record.name}."
        if not record.backward:
            origin = "the weights, the data, another rank, or a call that was not dumped, such as a cast"
            return None, f"Its inputs already held {what}, which no recorded call made. Look at {origin}."
        makers = makers_of_gradient(record.call, self.dump.calls)
        if hidden := [call for call, argument in makers if hides_gradient(call, argument)]:
            others = ", ".join(dict.fromkeys(call.name for call in hidden if call is not hidden[0]))
            message = f"It got finite gradients, and the gradient that then reached {record.call.name} held {what}. "
            message += "The dump does not hold this call's own gradients, so it is inferred"
            message += f"; {others} added to the same gradient." if others else "."
            return next(r for r in self.records if r.call is hidden[0] and r.backward), message
        origin = "the loss scale, another rank, or a call that was not dumped"
        if makers:
            origin = f"a cast or a sum of gradients after the backward of {makers[0][0].name}, whose own were finite"
        return None, f"The gradient that reached it held {what}, which no recorded call made. Look at {origin}."

    def _consequences(self) -> str:
        first = self.events[0]
        later = [self.records[event.index] for event in self.events[1:] if event.role == "follows"]
        if not later:
            more = len(self.records) - first.index - 1
            return f"none of the {count(more, 'later record')} shows it" if more else "the dump ends here"
        names = ", ".join(record.name for record in later[:3])
        text = f"it spread to {count(len(later), 'later record')}: {names}{', ...' if later[3:] else ''}"
        differentiated = (record for record in later if not record.backward and record.call.grad_outputs)
        if losses := [record for record in differentiated if [spec.shape for spec in record.outputs] == [()]]:
            text += f"; it reached the loss ({losses[-1].call.name})"
        gradients = sum(record.backward for record in later)
        return text + (f"; {gradients:,} of them are backward records" if gradients else "; no gradient shows it")

    def rows(self) -> Iterator[tuple[str, ...]]:
        for event in self.events:
            record = self.records[event.index]
            tensors = describe_tensors(record.inputs), describe_tensors(record.outputs)
            yield self.dump.label + record.name, event.role, in_words(event.bits), *tensors

    def plot(self) -> Plot:
        affected = {event.index: event.bits for event in self.events}

        def magnitude(index: int, record: Record) -> float | None:
            if kind_of(affected.get(index, FLAG)) in ("nan", "infinity"):
                return math.inf
            extremes = (x for s in record.outputs if s.dtype != "bool" for x in s.finite_range or (s.min, s.max))
            return max((abs(x) for x in extremes if x is not None and abs(x) < _LARGEST_PLOTTED), default=None)

        marked = self.records[self.events[0].index] if self.events else None
        return Plot(self.dump.label, self.records, (magnitude(*each) for each in enumerate(self.records)), marked)


def _explain_origin(record: Record, bits: int) -> str:
    held = symptoms_of(arguments_of(record.call))
    inputs = "finite gradients" if record.backward else "inputs" if held else "finite inputs"
    message = f"It turned {inputs} into {in_words(bits)}"
    if kind_of(bits) == "saturation":
        message += ", as saturation mode does"
    if held:
        message += f". Its arguments held {in_words(held)}, which looked deliberate"
        if bits & NAN:
            message += "; a row that is masked throughout does this"
    return message + "."


def _origins(hit: list[SearchedDump]) -> list[tuple[SearchedDump, Record | None, Culprit]]:
    """Each dump's first event, then the later calls that also overflowed from sound inputs."""
    events = [(trace, trace.events[0]) for trace in hit]
    events += [(trace, event) for trace in hit for event in trace.events[1:] if event.role == "origin"]
    return [(trace, *trace.explain(event)) for trace, event in events[:MOST_FINDINGS]]


def _notes(traces: list[SearchedDump]) -> list[str]:
    """Says what could not be seen, and refuses a dump in which nothing could."""
    notes = []
    for trace in traces:
        dump = trace.dump
        usable = any(spec.max is not None for record in trace.records for spec in record.outputs or record.inputs)
        if not usable and not (dump.task == "nan_check" and trace.records) and dump.task != "overflow_check":
            raise InputError(
                f"{dump.label or dump.path.name} has no tensor statistics to search. "
                "Dump with task `statistics` or `tensor`, and not with summary_mode `xor`."
            )
        if dump.task == "overflow_check" and trace.records and not trace.events:
            notes.append(f"{dump.label or 'The dump'} holds only masks. If it stopped there, set overflow_nums to -1.")
    if masks := sum(trace.masks for trace in traces):
        notes.append(f"Not counted: {count(masks, 'record')} with a mask or another deliberate infinity.")
    calls = [call for trace in traces for call in trace.dump.calls]
    if odd := sum(bool(call.problem and call.forward_position is not None and not call.outputs) for call in calls):
        notes.append(f"Not searched: {count(odd, 'malformed record')}.")
    torch_calls = (call for trace in traces if trace.dump.framework == "pytorch" for call in trace.dump.calls)
    if any(call.grad_inputs and call.leaf_gradients is None for call in torch_calls):
        notes.append("msprobe leaves out many of PyTorch's weight gradients; checker.record dumps them all.")
    return notes
