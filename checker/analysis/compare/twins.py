"""Lines up a fused call with the calls that do its work in the other dump, by what goes in and what comes out."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench_functions.traits import Trait, has_trait
from checker.analysis.compare.comparer import tolerance_of
from checker.analysis.compare.distance import AGREE, gap, is_data, is_mask
from checker.analysis.compare.pairs import Slot, TensorPair, Twin, pair_slots, tensor_slots
from checker.analysis.timeline import Record, elements
from checker.dump.dtypes import EPSILONS
from checker.dump.model import TensorSpec

_SLACK = 12  # calls by which a twin may reach past the neighbours that were lined up, some perhaps wrongly
_LONGEST = 96  # the calls that are searched for one twin
_SAME = 1e-3  # by which the sums of one tensor's views may differ


@dataclass
class _Side:
    records: Sequence[Record]  # the forward records of API calls
    partners: dict[int, int]  # as the alignment left them
    is_target: bool

    def __post_init__(self) -> None:
        self.lined_up = sorted(self.partners)
        self.taken: set[int] = set()


class _Descent(NamedTuple):
    """What a tensor was computed from."""

    inputs: frozenset[int]  # among the fused call's
    parts: frozenset[int]  # the calls on the way


def find_twins(targets: Sequence[Record], goldens: Sequence[Record], pairs: dict[int, int]) -> list[Twin]:
    """`pairs` has the indices that were lined up. Twins whose results agree have the first choice of calls."""
    ours = _Side(targets, pairs, True)
    theirs = _Side(goldens, {j: i for i, j in pairs.items()}, False)
    fused = [(a, b, index) for a, b in ((ours, theirs), (theirs, ours)) for index in _fused_calls(a, b)]
    twins = []
    for must_agree in (True, False):
        for side, other, index in fused:
            if index not in side.taken and (twin := _Search(side, other, index).twin(must_agree)):
                twins.append(twin)
    return twins


def _fused_calls(side: _Side, other: _Side) -> Iterator[int]:
    """Those without a partner, and those whose partner does only a part, as a product does without its bias."""
    if len(other.partners) == len(other.records):
        return
    for index, record in enumerate(side.records):
        if has_trait(record.call.api, Trait.FUSED) and not record.backward:
            partner = side.partners.get(index)
            if partner is None or _takes_more(record, other.records[partner]):
                yield index


def _takes_more(record: Record, partner: Record) -> bool:
    is_alike = record.call.api == partner.call.api and len(record.inputs) == len(partner.inputs)
    return not is_alike and len(_data(record)) > len(_data(partner))


def _data(record: Record) -> list[TensorSpec]:
    return [spec for spec in record.inputs if is_data(spec)]


def _extremes(spec: TensorSpec) -> tuple:
    return spec.dtype in EPSILONS, spec.min, spec.max


def _results_agree(ours: Record, theirs: Record) -> bool:
    results = zip(ours.outputs[:1], theirs.outputs, strict=False)
    return any(gap(a, b) <= max(tolerance_of(a.dtype), tolerance_of(b.dtype)) for a, b in results)


class _Search:
    """Follows one fused call's inputs through the other dump."""

    def __init__(self, side: _Side, other: _Side, index: int) -> None:
        self._side, self._other, self._index = side, other, index
        self._fused = side.records[index]
        self._inputs = [slot for slot in tensor_slots(self._fused, False) if is_data(slot[1])]
        self._known: dict[tuple, list[tuple[TensorSpec, _Descent]]] = defaultdict(list)

    def twin(self, must_agree: bool) -> Twin | None:
        window = self._window()
        if not self._fused.outputs or not any(map(self._is_free, window)):
            return None
        records, size = self._other.records, elements(self._fused.outputs[0])
        # Calls that were lined up with others are taken from them only for a result that agrees.
        usable = [index for index in window if self._is_free(index) or (must_agree and self._is_doubtful(index))]
        ends = [
            (index, descent)
            for index, descent in self._descend(
                [index for index in window if index in usable or records[index].is_view]
            )
            if len(descent.inputs) == len(self._inputs)
            and not records[index].is_view
            and [elements(spec) for spec in records[index].outputs[:1]] == [size]
        ]
        if must_agree:
            ends = [end for end in ends if _results_agree(self._fused, records[end[0]])]
            ends.sort(key=lambda end: gap(self._fused.outputs[0], records[end[0]].outputs[0]), reverse=True)
        elif len(self._inputs) > 1:
            ends = ends[:1]  # the work is done once the last input has been taken in
        if not ends:
            return None
        parts = sorted(ends[-1][1].parts)
        self._side.taken.add(self._index)
        self._other.taken.update(index for index in parts if not records[index].is_view)
        return self._describe([records[index] for index in parts])

    def _window(self) -> list[int]:
        side = self._side
        place = bisect_left(side.lined_up, self._index)
        start = side.partners[side.lined_up[place - 1]] if place else 0
        end = side.partners[side.lined_up[place]] if place < len(side.lined_up) else len(self._other.records)
        start = max(start - _SLACK, 0)
        indices = range(start, min(end + 2 * _SLACK, len(self._other.records)))
        return [index for index in indices if index not in self._other.taken][:_LONGEST]

    def _is_free(self, index: int) -> bool:
        partner = self._other.partners.get(index, self._index)
        return partner == self._index or partner in self._side.taken

    def _is_doubtful(self, index: int) -> bool:
        return not _results_agree(self._other.records[index], self._side.records[self._other.partners[index]])

    def _descend(self, indices: list[int]) -> Iterator[tuple[int, _Descent]]:
        """The calls that take nothing but the fused call's inputs, what was made of them, masks and scalars."""
        records = self._other.records
        unfound = self._seed([spec for index in indices for spec in _data(records[index])])
        if len(unfound) == len(self._inputs):
            return
        for index in indices:
            descents = {id(spec): self._descent(spec) for spec in records[index].inputs}
            strangers = [spec for spec in _data(records[index]) if not descents[id(spec)]]
            if strangers and not (not records[index].is_view and self._adopt(strangers, unfound)):
                continue
            found = [descent for spec in records[index].inputs if (descent := self._descent(spec))]
            if found:
                inputs, parts = zip(*found, strict=True)
                descent = _Descent(frozenset().union(*inputs), frozenset({index}).union(*parts))
                for spec in records[index].outputs:
                    self._note(spec, descent)
                yield index, descent

    def _seed(self, candidates: list[TensorSpec]) -> list[int]:
        """Notes the nearest tensor to each input. Returns the inputs to which none is near."""
        unfound = []
        for number, (_, wanted) in enumerate(self._inputs):
            nearest = min(_fitting(wanted, candidates), key=lambda spec: gap(wanted, spec), default=None)
            if nearest and gap(wanted, nearest) <= AGREE:
                known = self._descent(nearest)  # query, key and value may be one tensor
                self._note(nearest, _Descent(frozenset({number, *(known.inputs if known else ())}), frozenset()))
            else:
                unfound.append(number)
        return unfound

    def _adopt(self, strangers: list[TensorSpec], unfound: list[int]) -> bool:
        """Tensors of the right size stand in for inputs whose values differ."""
        spare, adopted = list(unfound), []
        for spec in strangers:
            number = next((each for each in spare if elements(self._inputs[each][1]) == elements(spec)), None)
            if number is None:
                return False
            spare.remove(number)
            adopted.append((spec, number))
        for spec, number in adopted:
            self._note(spec, _Descent(frozenset({number}), frozenset()))
        return True

    def _note(self, spec: TensorSpec, descent: _Descent) -> None:
        if spec.min is not None:
            self._known[_extremes(spec)].append((spec, descent))

    def _descent(self, spec: TensorSpec) -> _Descent | None:
        """Views that were not dumped keep a tensor's statistics."""
        alike = self._known.get(_extremes(spec), [])[::-1]
        same = (descent for other, descent in alike if spec.identity is not None and other.identity == spec.identity)
        return next(same, None) or next((descent for other, descent in alike if gap(spec, other) <= _SAME), None)

    def _describe(self, parts: list[Record]) -> Twin:
        given = [slot for part in parts for slot in _outside_names(part, parts[-1])]
        leaves, gradients = [], []
        for number, ours in enumerate(self._inputs):
            seeds = [slot for slot in given if self._is_seed(slot[1], number)]
            # The nearest in layout: a twin may transpose or repeat it on the way.
            seeds.sort(key=lambda slot: (slot[1].shape != ours[1].shape, elements(slot[1]) != elements(ours[1])))
            leaves.append(self._pair(ours, seeds[0] if seeds else None))
            # A twin that uses an input several times has its gradient in pieces.
            uses = [spec for part in parts if not part.is_view for spec in part.inputs if self._is_seed(spec, number)]
            if len(uses) == 1 and seeds and elements(seeds[0][1]) == elements(ours[1]):
                sides = _gradient([self._fused], ours[1]), _gradient(parts, seeds[0][1])
                gradients += [self._pair(*sides)] if all(sides) else []
        own = [slot for slot in tensor_slots(self._fused, False) if not is_data(slot[1]) and slot[1].shape]
        others = [slot for slot in given if not is_data(slot[1]) and slot[1].shape and not self._descent(slot[1])]
        masks = [next((slot for slot in side if is_mask(slot[1])), None) for side in (own, others)]
        mask = self._pair(*masks) if any(masks) and has_trait(self._fused.call.api, Trait.ATTENDS) else None
        for slot in own:
            if not (mask and slot is masks[0]):
                alike = (each for each in others if elements(each[1]) == elements(slot[1]) and not is_mask(each[1]))
                leaves.append(self._pair(slot, next(alike, None)))
        return Twin(self._fused, parts, self._side.is_target, [*leaves, mask] if mask else leaves, mask, gradients)

    def _is_seed(self, spec: TensorSpec, number: int) -> bool:
        descent = self._descent(spec)
        views = descent and all(self._other.records[index].is_view for index in descent.parts)
        alike = self._known.get(_extremes(spec), [])
        seeded = any(other is spec and number in each.inputs and not each.parts for other, each in alike)
        return seeded or bool(descent and views and number in descent.inputs)

    def _pair(self, fused: Slot | None, other: Slot | None) -> TensorPair:
        ours, theirs = (fused, other) if self._side.is_target else (other, fused)
        (slot, target), (golden_slot, golden) = ours or ("", None), theirs or ("", None)
        return TensorPair(slot, target, golden, golden_slot)


def _fitting(wanted: TensorSpec, candidates: list[TensorSpec]) -> Iterator[TensorSpec]:
    """Keys and values may be repeated for groups of heads on one side."""
    size = elements(wanted)
    return (spec for spec in candidates if elements(spec) % size == 0 or size % elements(spec) == 0)


def _gradient(records: list[Record], argument: TensorSpec) -> Slot | None:
    for record in records:
        for index, (spec, gradient) in enumerate(zip(record.inputs, record.call.leaf_gradients or (), strict=False)):
            if spec is argument and gradient:
                return f"output.{index}" + ("" if record is records[-1] else f" of {record.call.name}"), gradient
    return None


def backward_twin(twin: Twin, of_fused: dict[str, Record], of_parts: dict[str, Record]) -> Twin | None:
    """Given each side's backward records by the name of the call."""
    fused = of_fused.get(twin.fused.call.name)
    if fused is None or not twin.gradients or twin.parts[-1].call.name not in of_parts:
        return None
    parts = [of_parts[part.call.name] for part in twin.parts if part.call.name in of_parts]
    ends = (fused, parts[-1]) if twin.is_fused_in_target else (parts[-1], fused)
    return Twin(fused, parts, twin.is_fused_in_target, pair_slots(*ends, False)[:1], None, twin.gradients)


def _outside_names(part: Record, last: Record) -> list[Slot]:
    """The twin goes by its last call, so the inputs of the others say whose they are."""
    return [(slot if part is last else f"{slot} of {part.call.name}", spec) for slot, spec in tensor_slots(part, False)]
