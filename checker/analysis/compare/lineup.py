"""Two dumps' records side by side, and what flows between the target's calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from bench_functions.traits import is_communication
from checker.analysis.compare.alignment import align
from checker.analysis.compare.pairs import Twin
from checker.analysis.compare.parameters import read_optimizer
from checker.analysis.compare.selection import Selection
from checker.analysis.compare.twins import backward_twin, find_twins
from checker.analysis.dataflow import Link, trace, values_key
from checker.analysis.timeline import Record, arguments_of, timeline
from checker.dump.model import Call, Dump, TensorSpec, tensor_specs
from checker.dump.sites import read_parents
from checker.errors import InputError


class Lineup:
    def __init__(self, target: Dump, golden: Dump, selection: Selection) -> None:
        self.target, self.golden = target, golden
        self.folders = target.path.parent, golden.path.parent
        ours, theirs = timeline(target), timeline(golden)
        self.optimizers = read_optimizer(target, ours), read_optimizer(golden, theirs)
        self.records, self.golden_records = (_at_level(*side, selection) for side in ((target, ours), (golden, theirs)))
        self.set_aside = self._unlike_optimizers() | self._tied_gradients()
        self.partners: dict[Record, Record] = {}
        self.twins: dict[Record, Twin] = {}  # by the target's record
        self._line_up(selection)
        taken = set(self.partners.values())
        self.only_target = [record for record in self.records if record not in self.partners]
        self.only_golden = [record for record in self.golden_records if record not in taken]

    def _unlike_optimizers(self) -> set[Record]:
        """Optimizers that are split into other calls have no calls in common, whatever their names."""
        ours, theirs = ([record.call.api for record in side.records] for side in self.optimizers)
        if ours == theirs:
            return set()
        records = (record for side in self.optimizers for record in side.records)
        return {record for record in records if not is_communication(record.call.api)}

    def _tied_gradients(self) -> set[Record]:
        """Of a weight that two modules share, msprobe records the whole gradient, and our recorder each one's part."""
        if self.target.is_own == self.golden.is_own:
            return set()
        owners = defaultdict(set)
        for call in self.target.modules:
            for spec in tensor_specs(call.parameters) if call.forward_position is not None else ():
                if spec.min != spec.max:
                    owners[values_key(spec)].add(call.name.rpartition(".")[0])
        names = tuple(f"{name}.parameters_grad" for shared in owners.values() if len(shared) > 1 for name in shared)
        return {record for record in self.records if record.call.name.startswith(names)}

    def _line_up(self, selection: Selection) -> None:
        for is_module in (False, True):
            (ours, our_backward), (theirs, their_backward) = (
                _by_call(each for each in side if each.is_module == is_module and each not in self.set_aside)
                for side in (self.records, self.golden_records)
            )
            pairs = dict(align(selection.renamed([each.call for each in ours]), [each.call for each in theirs]))
            for i, j in pairs.items():
                record, other = ours[i], theirs[j]
                if not record.backward and not other.backward:
                    self.partners[record] = other
                if record.call.name in our_backward and other.call.name in their_backward:
                    self.partners[our_backward[record.call.name]] = their_backward[other.call.name]
            if not is_module:
                twins = find_twins(ours, theirs, pairs)
                self._add(twins)
                self._add(self._backward_twins(twins, our_backward, their_backward))

    def _backward_twins(self, twins: list[Twin], ours: dict[str, Record], theirs: dict[str, Record]) -> list[Twin]:
        """A layer's backward record may be lined up already, with that of the product inside it."""
        taken = {*self.partners, *self.partners.values()} if twins else set()
        found = (
            backward_twin(twin, *((ours, theirs) if twin.is_fused_in_target else (theirs, ours))) for twin in twins
        )
        return [twin for twin in found if twin and twin.fused not in taken]

    def _add(self, twins: list[Twin]) -> None:
        if not twins:
            return
        owners = {other: record for record, other in self.partners.items()}
        for twin in twins:
            ends = twin.fused, twin.parts[-1]
            record, other = ends if twin.is_fused_in_target else ends[::-1]
            for each in (twin.fused, *(part for part in twin.parts if not part.is_view)):
                if self.partners.get(owner := owners.get(each, each)) is each or each is owner:
                    self.partners.pop(owner, None)
            self.partners[record], self.twins[record] = other, twin

    @cached_property
    def parents(self) -> dict[str, str]:
        return read_parents(self.target)

    @cached_property
    def forward(self) -> dict[str, Record]:
        """The target's, by the name of the call."""
        return {record.call.name: record for record in self.records if not record.backward}

    @cached_property
    def _links(self) -> dict[str, list[Link | None]]:
        return trace(self.target.calls)

    @cached_property
    def _consumers(self) -> dict[str, list[tuple[Call, TensorSpec]]]:
        consumers = defaultdict(list)
        for call in self.target.calls:
            for argument, link in zip(arguments_of(call), self._links[call.name], strict=True):
                if link:
                    consumers[link.source.call.name].append((call, argument))
        return consumers

    def consumers(self, record: Record) -> Iterator[tuple[Record, TensorSpec]]:
        """The calls that took a result of this one, each with that argument."""
        for call, argument in self._consumers.get(record.call.name, ()):
            if call.name in self.forward:
                yield self.forward[call.name], argument

    def maker(self, record: Record, argument: TensorSpec) -> Record | None:
        for spec, link in zip(record.inputs, self._links.get(record.call.name, ()), strict=False):
            if spec is argument and link:
                return self.forward.get(link.source.call.name)
        return None


def _at_level(dump: Dump, records: list[Record], selection: Selection) -> list[Record]:
    if selection.level == "mix":
        return records
    wants_modules = selection.level == "L0"
    if not (dump.modules if wants_modules else dump.calls):
        missing = "modules" if wants_modules else "API calls"
        raise InputError(f"{dump.source or dump.path} holds no {missing}. Dump at level {selection.level} or mix.")
    return [record for record in records if record.is_module == wants_modules]


def _by_call(records: Iterable[Record]) -> tuple[list[Record], dict[str, Record]]:
    """The first record of each call, and the backward records by the call's name."""
    firsts, backward = [], {}
    for record in records:
        if record.backward:
            backward[record.call.name] = record
        if not record.backward or record.call.forward_position is None:
            firsts.append(record)
    return firsts, backward
