"""Two ways to compute one thing can share a step that gets other values, and then meet again."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice

from bench_functions.traits import Trait, has_trait
from checker.analysis.compare.arguments import differing_arguments
from checker.analysis.compare.comparer import GROWTH
from checker.analysis.compare.distance import is_data
from checker.analysis.compare.lineup import Lineup
from checker.analysis.compare.pairs import RecordPair, TensorPair
from checker.analysis.timeline import Record, elements
from checker.dump.dtypes import EPSILONS
from checker.dump.model import TensorSpec

_NEAR = 3  # the compared records on either side among which the two dumps must have parted
_LONGEST = 8  # the compared calls through which a difference may pass and still vanish
_RECENT = 16  # the records whose errors show the noise
_LEAST_NOISE = 4  # roundings


class Detours:
    def __init__(self, lineup: Lineup, compared: Sequence[RecordPair]) -> None:
        self._lineup, self._compared = lineup, compared
        self._calls: set[str] = set()  # on a detour; their gradients may differ too

    @cached_property
    def _pairs(self) -> dict[Record, RecordPair]:
        return {found.record: found for found in self._compared}

    @cached_property
    def _whole_of(self) -> dict[Record, RecordPair]:
        """For each of the target's calls that do a part of a fused call's work, the comparison of them all."""
        twins = ((found, found.twin) for found in self._compared if found.twin)
        return {part: found for found, twin in twins for part in twin.parts if not part.is_view}

    def is_detour(self, index: int) -> bool:
        found = self._compared[index]
        if found.record.call.name in self._calls:
            return True
        if found.record.backward and not found.record.is_module:
            return found.role == "arrival" and self._gradients_meet(index)
        if found.record.is_module:
            return found.role == "arrival" and self._soon_agrees(index)
        if has_trait(found.record.call.api, Trait.RANDOM):
            # Such as the draw that decides whether to skip a layer, at a rate of 0.
            later = (each for each in self._compared[index:] if not has_trait(each.record.call.api, Trait.RANDOM))
            verdicts = [each.differs for each in islice(later, _RECENT)]
            return not any(map(is_data, found.record.outputs)) and bool(verdicts) and not any(verdicts)
        if found.twin or (found.role == "origin" and found.inputs and _has_same_arguments(found)):
            return False
        is_near_parting = any(self.one_sided(index - _NEAR, index + _NEAR))
        results = [(leaf.target, leaf.golden) for leaf in found.outputs if leaf.target and leaf.golden]
        if any(elements(ours) != elements(theirs) for ours, theirs in results):
            # Masks and positions are built in many ways, from a few kinds of call.
            is_bookkeeping = not all(is_data(spec) for both in results for spec in both)
            return is_near_parting and (is_bookkeeping or self.vanishes(found.record, index))
        differing = [leaf.target for leaf in found.inputs if leaf.differs and leaf.target]
        given = [
            spec for spec in differing if self._lineup.target.is_own and not self._lineup.maker(found.record, spec)
        ]
        if any(map(is_data, given)):
            return False  # a weight, or the batch
        if found.record.is_view and found.role == "arrival" and is_near_parting and differing and not given:
            makers = (self._lineup.maker(found.record, spec) for spec in differing)
            if all(maker and maker in self._pairs and not self._pairs[maker].differs for maker in makers):
                return True  # if it matters, the next call that computes is a suspect
        return (is_near_parting or bool(found.uncompared)) and self.vanishes(found.record, index, bool(given))

    def one_sided(self, first: int, last: int) -> tuple[list[Record], list[Record]]:
        """The records that only one side ran between two comparisons."""
        before = self._compared[first] if first >= 0 else None
        after = self._compared[last] if last < len(self._compared) else None

        def between(records: list[Record], side: str) -> list[Record]:
            start = getattr(before, side).position if before else -1
            end = getattr(after, side).position if after else float("inf")
            return [record for record in records if start < record.position < end]

        return between(self._lineup.only_target, "record"), between(self._lineup.only_golden, "golden")

    def _soon_agrees(self, index: int) -> bool:
        following = self._compared[index + 1 : index + 1 + _NEAR]
        meets = any(not any(leaf.differs for leaf in (*found.inputs, *found.outputs)) for found in following)
        is_parameter = any(leaf.differs and leaf.slot.startswith("parameters") for leaf in self._compared[index].inputs)
        return meets and not is_parameter and any(self.one_sided(index - 1, index))

    def _gradients_meet(self, index: int) -> bool:
        """A value that one side computes twice shares its gradient out, and the call that made its input gets all."""
        found, lineup = self._compared[index], self._lineup
        forward = lineup.forward.get(found.record.call.name)
        if forward is None or not any(self.one_sided(index - _NEAR, index + _NEAR)):
            return False
        if not forward.is_view and any(is_data(spec) and not lineup.maker(forward, spec) for spec in forward.inputs):
            return not lineup.target.is_own and self._soon_agrees(index)  # it takes a weight
        later = {
            each.record.call.name: each
            for each in self._compared[index + 1 : index + 4 * _RECENT]
            if each.record.backward
        }
        noise, makers = self._noise(index), [forward]
        for _ in range(_LONGEST):
            makers = [maker for record in makers for spec in record.inputs if (maker := lineup.maker(record, spec))]
            makers = list(dict.fromkeys(makers))
            if any(
                _are_close(later[name].inputs, noise) for name in (each.call.name for each in makers) if name in later
            ):
                return True
        return not lineup.target.is_own and self._soon_agrees(index)

    def _noise(self, index: int) -> float:
        before = self._compared[max(index - _RECENT, 0) : index]
        return max((found.output_error or 0.0 for found in before if not found.differs), default=0.0)

    def vanishes(self, start: Record, index: int, is_given: bool = False) -> bool:
        """Whether every path from a call's results soon comes to results that agree as well as those before it.

        `is_given`: the difference came into the step from outside, so a mask must be seen to agree again.
        """
        noise = self._noise(index)
        is_bookkeeping = not any(map(is_data, start.outputs))
        waiting, seen, met = [(start, 0)], {start}, False
        while waiting:
            record, depth = waiting.pop()
            consumers = list(self._lineup.consumers(record))
            if depth > _LONGEST or (not consumers and record in self._pairs and self._ends_apart(self._pairs[record])):
                return False
            for consumer, argument in consumers:
                found = self._pairs.get(consumer) or self._whole_of.get(consumer)
                if found and _absorbs(found, argument, noise, is_given):
                    met = True
                elif consumer not in seen:
                    seen.add(consumer)
                    counts = found and not consumer.is_view and any(map(is_data, consumer.outputs))
                    waiting.append((consumer, depth + bool(counts)))
        if not met and (is_given or not is_bookkeeping):
            return False
        self._calls.update(record.call.name for record in seen)
        return True

    def _ends_apart(self, found: RecordPair) -> bool:
        """Of a call whose results no known call takes: the loss, or one before a call that was not dumped."""
        if not found.differs or not any(spec.dtype in EPSILONS for spec in found.record.outputs):
            return False
        index = self._compared.index(found)
        following = self._compared[index + 1 : index + 1 + 2 * _NEAR]
        return not following or following[0].record.backward or any(each.differs for each in following)


def _has_same_arguments(found: RecordPair) -> bool:
    return not found.uncompared and not differing_arguments(found)


def _absorbs(found: RecordPair, argument: TensorSpec, noise: float, is_given: bool) -> bool:
    """Whether a difference on its way to this argument goes no further."""
    if _are_close([leaf for leaf in found.outputs if leaf.distance], noise):
        return True
    leaves = [leaf for leaf in found.inputs if leaf.target is argument]
    if found.twin and not leaves:
        leaves = [leaf for leaf in found.inputs if leaf.target and is_data(leaf.target) == is_data(argument)]
    # Where a mask or an index meets data, the pair is sound, and is itself a suspect if its results differ.
    if not is_given and not is_data(argument) and any(map(is_data, found.record.inputs)):
        return not any(leaf.differs for leaf in leaves)
    return _are_close(leaves, noise)


def _are_close(leaves: Sequence[TensorPair], noise: float) -> bool:
    def is_close(leaf: TensorPair) -> bool:
        rounding = max(EPSILONS.get(spec.dtype, 0.0) for spec in (leaf.target, leaf.golden) if spec)
        # The extremes of a mask or of indices agree whatever lies between them.
        is_whole = leaf.distance and not leaf.distance.is_partial and (rounding or leaf.distance.metrics)
        return bool(is_whole) and not leaf.differs and leaf.error <= max(GROWTH * noise, _LEAST_NOISE * rounding)

    return bool(leaves) and all(map(is_close, leaves))
