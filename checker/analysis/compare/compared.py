"""The comparison of one pair of dumps, and the records at which a difference starts."""

from collections.abc import Iterator
from itertools import islice
from statistics import median
from typing import TYPE_CHECKING

from bench_functions.traits import Trait, has_trait, is_communication
from checker.analysis.compare.arguments import changed_formula, differing_arguments
from checker.analysis.compare.comparer import GROWTH, Comparer, tolerance_of
from checker.analysis.compare.detours import Detours
from checker.analysis.compare.distance import is_data
from checker.analysis.compare.lineup import Lineup
from checker.analysis.compare.pairs import RecordPair, TensorPair
from checker.analysis.compare.selection import Selection
from checker.analysis.compare.table import CompareTable
from checker.analysis.compare.updates import Update, compare_updates
from checker.analysis.findings import MOST_FINDINGS, Plot
from checker.analysis.timeline import Record, ancestors, attention_masks, elements, place_among_ranks
from checker.dump.dtypes import EPSILONS
from checker.dump.model import Dump
from checker.dump.sites import read_parents, read_sites
from checker.reports.text import describe_site

if TYPE_CHECKING:
    from checker.analysis.compare.padding import Padding

_QUIET = 1e-5  # by which the statistics of two float32 steps may differ at their end
_CLEARLY = 3  # times less must the loss and the gradients differ than the results, for padding to be the cause
_WAKE = 32  # the records over which a difference that was passed over may travel unseen
_DRIFT = 0.5  # the relative error at which the end of a step has drifted apart, though no call stands out


class ComparedDumps:
    def __init__(self, target: Dump, golden: Dump, mode: str, tolerance: float | None, selection: Selection) -> None:
        self.target, self.golden = target, golden
        self.mode, self._tolerance = mode, tolerance
        self.lineup = Lineup(target, golden, selection)
        self.excluded = self._excluded(selection)
        self.blind_from: RecordPair | None = None  # forward results from here on may hold fully masked rows
        self._coarsest = tolerance or 0.0  # the largest tolerance in the step
        self.padding = self._find_padding()
        self._judge()
        self._look_past_masked_rows()
        self.updates = compare_updates(*self.lineup.optimizers, self.comparisons, self.lineup.folders, tolerance)
        if selection.exclude:
            self.updates = [each for each in self.updates if not self._excludes_update(each, selection)]
        self.wrong_updates = [update for update in self.updates if update.difference]

    def _excluded(self, selection: Selection) -> set[Record]:
        """The target's records."""
        if not selection.exclude:
            return set()
        lineup = self.lineup
        ours = selection.excluded_calls(self.target, lineup.parents)
        theirs = selection.excluded_calls(self.golden, read_parents(self.golden))
        excluded = {record for record in lineup.records if record.call.name in ours}
        excluded.update(record for record, other in lineup.partners.items() if other.call.name in theirs)
        for record, twin in lineup.twins.items():
            if any(part.call.name in (theirs if twin.is_fused_in_target else ours) for part in twin.parts):
                excluded.add(record)
        return excluded

    def _excludes_update(self, update: Update, selection: Selection) -> bool:
        parts = update.name.split(".")
        around = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        return selection.excludes("optimizer", *around) or update.record in self.excluded

    def _find_padding(self) -> "Padding | None":
        if self.mode != "tensor":
            return None
        from checker.analysis.compare.padding import find_padding

        sides = zip((self.lineup.records, self.lineup.golden_records), self.lineup.folders, strict=True)
        return next(filter(None, (find_padding(*side) for side in sides)), None)

    def _judge(self) -> None:
        lineup = self.lineup
        judge = Comparer(self.target, self.golden, self._tolerance, self.mode == "md5", self.padding)
        blind_from = self.blind_from.record.position if self.blind_from else None
        self.comparisons: list[RecordPair] = []
        for record in lineup.records:
            if (other := lineup.partners.get(record)) is None:
                continue
            twin = lineup.twins.get(record)
            if blind_from is None or record.position < blind_from or not _may_hold_tokens(record, lineup):
                found = judge.compare(record, other, twin)
            else:
                found = judge.skip(record, other, twin, self._coarsest / GROWTH)
            if record in self.excluded:
                judge.pass_over(found)
            self.comparisons.append(found)
        self._coarsest = max(self._coarsest, judge.coarsest)
        self.pairs = {found.record: found for found in self.comparisons}
        self.compared = [found for found in self.comparisons if found.output_error is not None]
        self.detours = Detours(lineup, self.compared)
        self.suspects = self._suspects()

    def pass_over(self, found: RecordPair) -> None:
        self.excluded.add(found.record)
        self.suspects = self._suspects()

    def _suspects(self) -> list[RecordPair]:
        """In order. What follows the first difference counts only if its own inputs still agree."""
        suspects: list[RecordPair] = []
        self.passed_over: list[RecordPair] = []  # by the user's choice
        for index, found in enumerate(self.compared):
            if not found.role and self._tolerance is None and changed_formula(found):
                found.role = "setting"
            if found.role and self._is_left_to_updates(found):
                found.role = ""
            if found.role in ("", "detour") or len(suspects) == MOST_FINDINGS:
                continue
            is_late = bool(suspects or self.passed_over)
            if found.record in self.excluded:
                self.passed_over.append(found)
            elif is_late and self._is_consequence(index, bool(suspects)):
                continue
            elif changed_formula(found) or not (self.detours.is_detour(index) or self._is_at_masked_keys(found)):
                suspects.append(found)
            else:
                found.role = "detour"
        return suspects if suspects or self.passed_over else self._false_detour() or self._drift()

    def _false_detour(self) -> list[RecordPair]:
        """If the step ends far apart and nothing else explains it, the last detour did not come back after all."""
        detours = [found for found in self.compared if found.role == "detour"]
        last = self.compared[-max(1, len(self.compared) // 10) :]
        if not detours or median(found.output_error or 0.0 for found in last) <= GROWTH * self._coarsest:
            return []
        detours[-1].role = "arrival" if any(leaf.differs for leaf in detours[-1].inputs) else "origin"
        return detours[-1:]

    def _is_left_to_updates(self, found: RecordPair) -> bool:
        """Adam's division makes a full step of a gradient that is rounding noise, which only the updates allow for."""
        ours, theirs = self.lineup.optimizers
        divides = found.input_error and has_trait(found.record.call.api, Trait.DIVIDES)
        if not divides or not theirs.parameters or self.mode == "md5" or differing_arguments(found):
            return False
        return any(found.record in parameter.writers for parameter in ours.parameters)

    def _is_at_masked_keys(self, found: RecordPair) -> bool:
        """The gradient of attention's weights holds the values of padded tokens, until the softmax zeroes them."""
        if not self.blind_from or not found.record.backward:
            return False
        first = self.blind_from
        records = (first.record, *(first.twin.parts if first.twin else ()))
        shapes = {spec.shape for record in records for spec in attention_masks(record)}
        return all(leaf.target and leaf.target.shape in shapes for leaf in found.outputs if leaf.differs)

    def _is_consequence(self, index: int, is_after_suspect: bool) -> bool:
        """Whether it may differ only because of an earlier difference. After an excluded one, weights still count."""
        found = self.compared[index]
        if found.role != "arrival":
            return found.record.is_module
        if is_after_suspect:
            return True
        differing = [leaf for leaf in found.inputs if leaf.differs and leaf.target]
        if found.record.is_module and any(leaf.slot.startswith("parameters") for leaf in differing):
            return False
        if self.target.is_own and not found.record.backward and not found.record.is_module:
            given = (leaf.target for leaf in differing if leaf.target and is_data(leaf.target))
            takers = (found.record, *(found.twin.parts if found.twin and not found.twin.is_fused_in_target else ()))
            if any(not any(self.lineup.maker(taker, spec) for taker in takers) for spec in given):
                return False
        return found.record.backward or any(each.differs for each in self.compared[max(index - _WAKE, 0) : index])

    def _drift(self) -> list[RecordPair]:
        """Where the error first grew large, if the last tenth of the step is far apart throughout."""
        last = self.compared[-max(1, len(self.compared) // 10) :]
        if not last or not all(any(map(_has_drifted, found.outputs)) for found in last):
            return []
        grown = (found for found in self.compared if found.input_error < _DRIFT < (found.output_error or 0))
        return [next(grown, last[0])]

    def _look_past_masked_rows(self) -> None:
        """Fully masked rows cannot be left out of statistics, or of tokens that were regrouped, as by a router.

        The loss and the gradients tell whether those rows are all that differs.
        """
        first = self.suspects[0] if self.suspects else None
        if first is None or first.record.backward or self.model_inputs(first):
            return
        is_padded = self.padding is not None and self.padding.is_harmless
        if not is_padded and not (self.mode == "statistics" and self.may_be_masked_rows(first)):
            return
        if settings := [found for found in self.suspects if changed_formula(found)]:
            if not is_padded:
                self.suspects = settings + [found for found in self.suspects if found not in settings]
            return
        later = [found for found in self.compared if found.record.position >= first.record.position]
        forward = [found.output_error or 0.0 for found in later if _may_hold_tokens(found.record, self.lineup)]
        losses = [found for found in later if _is_loss(found.record)]
        gradients = [found for found in later if found.record.backward and any(map(is_data, found.record.outputs))]
        # A fault would move the loss, and the first gradients, about as much as it moves the results.
        ends = [found.outputs[0].error for found in losses] + [found.output_error or 0.0 for found in gradients[:2]]
        noise = max(
            (found.output_error or 0.0 for found in self.compared[: -len(later)] if not found.differs), default=0
        )
        floor = self._coarsest if self._coarsest > tolerance_of("float32") else _QUIET
        limit = min(max(GROWTH * noise, floor), median([error for error in forward if error] or [0.0]) / _CLEARLY)
        if losses and max(ends) <= limit:
            self.blind_from = first
            self._judge()

    def modules_around(self, record: Record) -> list[RecordPair]:
        """Innermost first."""
        records = map(self.lineup.forward.get, islice(ancestors(record.call.name, self.lineup.parents), 1, None))
        return [self.pairs[each] for each in records if each in self.pairs]

    def model_inputs(self, found: RecordPair) -> list[tuple[RecordPair, TensorPair]]:
        """The inputs that differ, of the outermost module around a forward record."""
        if not self.target.modules or found.record.backward:
            return []
        around = self.modules_around(found.record)
        if not self.lineup.parents:  # the model itself has no path, and its record ends after the calls in it
            modules = (each for each in self.comparisons if each.record.is_module and not each.record.backward)
            later = (each for each in modules if each.record.position >= found.record.position)
            around = list(islice((each for each in later if each.record.call.name.count(".") == 2), 1))
        model = around[-1] if around else found
        given = [leaf for leaf in model.inputs if leaf.target and not leaf.slot.startswith("parameters")]
        return [(model, leaf) for leaf in given if leaf.differs and model.record.is_module]

    def may_be_masked_rows(self, found: RecordPair) -> bool:
        """Whether it is masked attention whose inputs agree, or a module that takes its result."""
        if found.record.backward or changed_formula(found) or (self.mode == "tensor" and not self.padding):
            return False
        if found.record.is_module and found.role == "arrival":
            around = self.lineup.forward.get(self.lineup.parents.get(found.record.call.name, ""))
            is_weight = any(leaf.differs and leaf.slot.startswith("parameters") for leaf in found.inputs)
            return bool(around and attention_masks(around)) and not is_weight
        records = [found.record, found.golden, *(found.twin.parts if found.twin else ())]
        return found.role == "origin" and any(map(attention_masks, records))

    def place(self) -> tuple[float, ...]:
        first = self.first_record()
        is_origin = not self.suspects or self.suspects[0].role != "arrival"
        local = is_origin and not is_communication(first.call.api)
        records = self.lineup.records
        index = records.index(first) if first in records else len(records) - 1
        return place_among_ranks(self.target, records, index, local)

    def first_record(self) -> Record:
        """A wrong update comes before what differs in the passes after it."""
        if self.wrong_updates:
            end = max(parameter.writers[-1].position for parameter in self.lineup.optimizers[0].parameters)
            if not self.suspects or self.suspects[0].record.position > end:
                return self.wrong_updates[0].record
        return self.suspects[0].record

    def lines(self) -> Iterator[str]:
        flagged = [found.record.call.name for found in self.comparisons if found.role]
        sources = {name: describe_site(site) for name, site in read_sites(self.target, flagged).items()}
        table = CompareTable(self.mode, self.target, self.golden, sources)
        for record in self.lineup.records:
            if record in self.pairs:
                yield from table.lines(self.pairs[record], record in self.excluded)
            else:
                yield from table.unmatched(record, True)
        for record in self.lineup.only_golden:
            yield from table.unmatched(record, False)
        yield from map(table.update, self.updates)

    def plot(self) -> Plot:
        records, errors = [found.record for found in self.compared], [found.output_error for found in self.compared]
        return Plot(self.target.label, records, errors, self.suspects[0].record if self.suspects else None)


def _has_drifted(leaf: TensorPair) -> bool:
    return leaf.differs and leaf.distance is not None and leaf.distance.error > _DRIFT


def _may_hold_tokens(record: Record, lineup: Lineup) -> bool:
    return not record.backward and not (
        lineup.optimizers[0].records and record.position >= lineup.optimizers[0].records[0].position
    )


def _is_loss(record: Record) -> bool:
    """A single number that the backward pass starts from, or passes through."""
    outputs = record.outputs[:1]
    is_number = bool(outputs) and elements(outputs[0]) == 1 and outputs[0].dtype in EPSILONS
    return is_number and not record.backward
