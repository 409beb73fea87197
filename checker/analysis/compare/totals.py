"""How much was compared, and what was not."""

from collections.abc import Iterator

from checker.analysis.compare.compared import ComparedDumps
from checker.errors import InputError
from checker.reports.text import count

# The share of the shorter dump's records that must line up; half of it is enough for a finding.
_LEAST_SHARE = 0.5


def totals(traces: list[ComparedDumps], differ: bool, mode: str) -> tuple[list[str], dict[str, object]]:
    """The notes and the counts. Refuses dumps of which too little lines up."""
    for trace in traces:
        _refuse_unlike(trace, differ)
    compared = sum(len(trace.compared) for trace in traces)
    only_target = sum(len(trace.lineup.only_target) for trace in traces)
    only_golden = sum(len(trace.lineup.only_golden) for trace in traces)
    updates = sum(update.is_judged for trace in traces for update in trace.updates)
    fused = sum(not record.backward for trace in traces for record in trace.lineup.twins)
    basis = {"tensor": "tensors", "md5": "checksums"}.get(mode, mode)
    and_updates = f" and {count(updates, 'parameter update')}" if updates else ""
    notes = [f"Compared {count(compared, 'record')}{and_updates} by their {basis}."]
    if only_target or only_golden:
        notes[0] += f" {only_target:,} are only in the target, and {only_golden:,} only in the golden dump."
    if fused:
        notes.append(f"Lined up {count(fused, 'fused call')} with the calls that do the same in the other dump.")
    if mode == "tensor":
        distances = [leaf.distance for trace in traces for found in trace.compared for leaf in found.outputs]
        if unread := [each.remark for each in distances if each and each.unread]:
            notes.append(f"{count(len(unread), 'output')} had {unread[0]}")
        if padded := sum(each.is_padded for each in distances if each):
            notes.append(f"In {count(padded, 'output')}, the tokens whose attention is fully masked were left out.")
    for say in (_masked_rows, _detours, _exclusions, _updates):
        notes += next(filter(None, (list(say(trace)) for trace in traces)), [])
    largest = max((found.output_error or 0 for trace in traces for found in trace.compared), default=0)
    counts = {"mode": mode, "dumps": len(traces), "compared": compared, "largest_error": largest}
    return notes, counts | {"only_target": only_target, "only_golden": only_golden, "fused": fused, "updates": updates}


def _refuse_unlike(trace: ComparedDumps, differ: bool) -> None:
    lineup = trace.lineup
    lonely = (sum(each not in lineup.set_aside for each in side) for side in (lineup.only_target, lineup.only_golden))
    shorter = len(trace.comparisons) + min(lonely)
    if not trace.compared or len(trace.comparisons) < _LEAST_SHARE * shorter / (2 if differ else 1):
        raise InputError(
            f"Only {len(trace.compared):,} of {count(len(lineup.records), 'record')} of "
            f"{trace.target.label or 'the target'} could be compared. "
            "Pass dumps of the same model at the same level, with statistics, checksums or tensors on both sides. "
            "Where its modules have other names, give a mapping."
        )


def _masked_rows(trace: ComparedDumps) -> Iterator[str]:
    if trace.blind_from:
        yield (
            f"From {trace.target.label}{trace.blind_from.record.name} on, forward results differ and the loss does "
            "not, as where left padding masks whole rows. Only the loss and the gradients were judged there."
            + (" Tensor dumps allow every call to be." if trace.mode == "statistics" else "")
        )


def _detours(trace: ComparedDumps) -> Iterator[str]:
    if detours := [found.record for found in trace.compared if found.role == "detour"]:
        yield (
            f"Passed over {count(len(detours), 'difference')} that later results do not keep, the first at "
            f"{trace.target.label}{detours[0].name}."
        )


def _exclusions(trace: ComparedDumps) -> Iterator[str]:
    if trace.passed_over:
        first = trace.passed_over[0].record
        later = sum(
            found.differs and not found.role for found in trace.compared if found.record.position > first.position
        )
        yield (
            f"Passed over {count(len(trace.passed_over), 'excluded difference')}, the first at "
            f"{trace.target.label}{first.name}. {count(later, 'later record')} only pass a difference on, "
            "and may hide another."
        )


def _updates(trace: ComparedDumps) -> Iterator[str]:
    ours, theirs = (bool(side.parameters) for side in trace.lineup.optimizers)
    if ours != theirs:
        side = "golden dump" if ours else "target"
        yield f"The updates were not compared: the {side} holds no call that writes a parameter."
    elif not ours and any(record.backward for record in trace.lineup.records):
        yield "The updates were not compared: neither dump holds a call that writes a parameter."
    elif unjudged := sum(not update.is_judged for update in trace.updates):
        yield f"Not judged: {count(unjudged, 'update')} whose gradients differ, or that rounding hides."
