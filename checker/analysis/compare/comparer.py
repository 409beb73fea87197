"""Decides, record by record, whether a difference was made there or only passed on."""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from itertools import permutations
from typing import TYPE_CHECKING

from bench_functions.traits import Trait, has_trait, operation
from checker.analysis.compare.distance import AGREE, Distance, as_repeated, distance, gap, mask_distance
from checker.analysis.compare.pairs import RecordPair, TensorPair, Twin, pair_slots
from checker.analysis.differences import grouped
from checker.analysis.timeline import Record, arguments_of, elements
from checker.dump.dtypes import EPSILONS
from checker.dump.model import Call, Dump, TensorSpec, tensor_specs

if TYPE_CHECKING:
    from checker.analysis.compare.padding import Padding

# What honest kernels differ by on equal inputs: a few roundings of a half type, or a long float32 sum.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "complex128": 1e-6, "complex64": 1e-4}
_HALF_ROUNDINGS = 2.5
CHECKSUM_ERROR = 1e-12  # stands for the error of tensors that differ in their checksums alone
GROWTH = 10  # how much a call may magnify the error of its inputs
_FLIP_MARGIN = 3  # how many elements cross a step is a matter of chance
_MOST_EXPONENTIAL, _MOST_DIVIDING = 100, 1e4  # the further growth that such calls are allowed
_PLACED = 1e-3  # tensors that are this near are not tried elsewhere
_MOST_REORDERED = 5  # tensors of one shape whose every order is tried


class Comparer:
    """Takes the pairs of records of two dumps in the target's order."""

    def __init__(
        self, target: Dump, golden: Dump, tolerance: float | None, by_checksum: bool, padding: "Padding | None" = None
    ) -> None:
        self._folders = target.path.parent, golden.path.parent
        self._frameworks = target.framework, golden.framework
        self._tolerance, self._by_checksum, self._padding = tolerance, by_checksum, padding
        self._forward_errors: dict[str, float] = {}
        self._swapped: set[str] = set()
        self.coarsest = 0.0  # the largest tolerance so far
        self._made: dict[Hashable, float] = {}  # the outputs so far that were not equal, and their errors
        self._measured: dict[Hashable, float] = {}  # the same, before sums that cancel were excused
        # Statistics are a small sample of a tensor's error, so the errors just before stand in for the rest.
        self._recent: deque[float] = deque([0.0], maxlen=16)

    def compare(self, record: Record, golden: Record, twin: Twin | None = None) -> RecordPair:
        found = lined_up(record, golden, twin)
        name = record.call.name
        self._measure_inputs(found)
        self._measure_outputs(found)
        if record.backward:
            found.input_error = max(found.input_error, self._forward_errors.get(name, 0.0))
        elif worst := max(found.input_error, found.output_error or 0.0):
            self._forward_errors[name] = worst
            if twin and not twin.is_fused_in_target:
                self._forward_errors |= {part.call.name: worst for part in twin.parts}
        if found.input_error or found.output_error:
            self._judge(found)
        return found

    def skip(self, record: Record, golden: Record, twin: Twin | None, noise: float) -> RecordPair:
        """For a forward record whose values say nothing. They are taken to differ by the step's usual noise."""
        self._forward_errors[record.call.name] = max(*self._recent, noise)
        return lined_up(record, golden, twin)

    def pass_over(self, found: RecordPair) -> None:
        """The tensors that differ here are no news at later records."""
        leaves = found.inputs + found.outputs
        self._measured |= {_key(leaf.target): leaf.error for leaf in leaves if leaf.differs and leaf.target}

    def _measure_inputs(self, found: RecordPair) -> None:
        record, twin = found.record, found.twin
        for leaf in found.inputs:
            if leaf.target is None or leaf.golden is None:
                continue
            if twin and leaf is twin.mask:
                measured = mask_distance(leaf.target, leaf.golden, self._folders, _polarities(twin))
            else:
                measured = self._distance(leaf.target, leaf.golden, record)
                if measured and measured.error == math.inf and _is_resized(leaf):
                    measured = as_repeated(leaf.target, leaf.golden) or measured
            if measured:
                leaf.distance, leaf.error = measured, max(measured.error, measured.peak)
                found.input_error = max(found.input_error, leaf.error)
        if found.input_error > AGREE and not record.backward and _reorder(found.inputs):
            self._swapped.add(record.call.name)
            found.is_swapped, found.input_error = True, 0.0
            self._measure_inputs(found)

    def _measure_outputs(self, found: RecordPair) -> None:
        record = found.record
        if not self._comparable(record, found.golden):
            return
        # msprobe writes gradients in the order of autograd's node, or as they arrive.
        is_unordered = (record.call.leaf_gradients is None) != (found.golden.call.leaf_gradients is None)
        if record.backward and (is_unordered or record.call.name in self._swapped):
            _reorder(found.outputs)
        defined = None if record.backward else set(map(id, record.outputs))
        for leaf in found.outputs:
            if leaf.target is None or leaf.golden is None or (defined is not None and id(leaf.target) not in defined):
                continue
            if measured := self._distance(leaf.target, leaf.golden, record):
                # One side may broadcast a mask early, and work on the copies.
                if measured.error == math.inf and _is_resized(leaf) and any(map(_is_resized, found.inputs)):
                    measured = as_repeated(leaf.target, leaf.golden) or measured
                leaf.distance, leaf.error = measured, max(measured.error, measured.peak)
                found.output_error = max(found.output_error or 0.0, leaf.error)

    def _distance(self, target: TensorSpec, golden: TensorSpec, record: Record) -> Distance | None:
        found = distance(target, golden, self._folders, not record.backward, self._padding)
        if self._by_checksum and target.checksum and golden.checksum and target.checksum != golden.checksum:
            found = found or Distance(math.inf, math.inf)
            return replace(found, error=max(found.error, CHECKSUM_ERROR), remark=found.remark or "the checksums differ")
        return found

    def _comparable(self, record: Record, golden: Record) -> bool:
        """Whether both sides' results mean the same."""
        if not record.backward or record.is_module or "pytorch" not in self._frameworks:
            return True
        sides = zip((record.call, golden.call), self._frameworks, strict=True)
        doubtful = [call for call, framework in sides if framework == "pytorch" and call.leaf_gradients is None]
        shapes = [[spec.shape for spec in tensor_specs(call.grad_inputs)] for call in doubtful]
        return shapes[1] == shapes[0] if len(doubtful) == 2 else all(map(_holds_true_gradients, doubtful))

    def _judge(self, found: RecordPair) -> None:
        record, recent = found.record, max(self._recent)
        tolerance = self._tolerance_of(found)
        limit = max(tolerance, GROWTH * recent)
        arrived = is_known = is_sampled = False
        for leaf in found.inputs:
            if leaf.distance and leaf.target:
                is_known, is_sampled = True, is_sampled or not leaf.distance.metrics
                if leaf.error > limit:
                    leaf.differs, arrived = True, arrived or self._is_new(leaf.target, leaf.error)
        noise = found.input_error
        if (is_sampled and noise) or (not is_known and (record.backward or record.call.problem)):
            noise = max(noise, recent)
        beyond, worst = False, 0.0
        for leaf in found.outputs:
            if leaf.distance and leaf.target and leaf.error:
                key = _key(leaf.target)
                if not (arrived and record.is_view):  # views are often lined up wrongly, and then explain nothing
                    self._measured[key] = leaf.error
                # A module's results are often those of a call inside it, which has been judged.
                error = self._made.get(key) if record.is_module else None
                if error is None:
                    error = self._made[key] = leaf.error * _significance(found, leaf.target, leaf.distance)
                    beyond |= self._is_beyond(found, leaf.target, leaf.distance, error, noise, tolerance)
                leaf.differs, worst = error > tolerance, max(worst, error)
        if found.output_error:
            found.output_error = worst
        if arrived and found.differs:
            found.role = "arrival"
        elif beyond and found.input_error <= (0 if self._by_checksum else max(AGREE, tolerance)):
            found.role = "origin"

    def _is_new(self, given: TensorSpec, error: float) -> bool:
        """A result that was near its counterpart is far from another tensor, which the golden call may take."""
        made = self._measured.get(_key(given))
        return made is None or error > max(AGREE, GROWTH * made)

    def _is_beyond(
        self, found: RecordPair, output: TensorSpec, apart: Distance, error: float, noise: float, tolerance: float
    ) -> bool:
        """Whether an output is further off than its inputs' noise explains."""
        if self._by_checksum:
            return True
        record = found.record
        api = record.call.api
        limit = max(tolerance, noise * GROWTH)
        if noise and error > limit:
            limit = max(tolerance, noise * GROWTH * _steepness(found))
        steps_backward = record.backward and (record.is_module or has_trait(api, Trait.STEPS_BACKWARD))
        steps = steps_backward or has_trait(api, Trait.STEPS)
        if noise and (steps or output.dtype not in EPSILONS):
            # About `noise` of the elements cross a step, or at least one, and each is then off by its whole size.
            flips = _FLIP_MARGIN * max(math.sqrt(noise), 1 / math.sqrt(elements(output) or 1))
            self._recent.append(min(error, AGREE) if apart.error <= flips and noise <= AGREE else 0.0)
            return min(error, apart.error) > max(limit, flips)
        self._recent.append(error if error <= min(limit, AGREE) else 0.0)
        return error > limit

    def _tolerance_of(self, found: RecordPair) -> float:
        """By the coarsest dtype of the call; a module may hide any dtype that the step has used."""
        if self._by_checksum or self._tolerance is not None:
            return self._tolerance or 0.0
        dtypes = {spec.dtype for leaf in found.inputs + found.outputs for spec in (leaf.target, leaf.golden) if spec}
        if found.record.backward:
            dtypes.update([spec.dtype for spec in arguments_of(found.record.call) + arguments_of(found.golden.call)])
        tolerance = max(map(tolerance_of, dtypes), default=0.0)
        self.coarsest = max(self.coarsest, tolerance)
        return self.coarsest if found.record.is_module else tolerance


def lined_up(record: Record, golden: Record, twin: Twin | None) -> RecordPair:
    """With nothing measured yet."""
    outputs = twin.gradients if twin and record.backward else pair_slots(record, golden, True)
    if twin is None:
        return RecordPair(record, golden, pair_slots(record, golden, False), outputs)
    for leaf in (*twin.inputs, *outputs):
        leaf.distance, leaf.error, leaf.differs = None, 0.0, False
    return RecordPair(record, golden, twin.inputs, outputs, twin)


def _is_resized(leaf: TensorPair) -> bool:
    return bool(leaf.target and leaf.golden and elements(leaf.target) != elements(leaf.golden))


def _reorder(leaves: list[TensorPair]) -> bool:
    """Gives tensors of one shape each other's counterparts if only then they agree, as in `a + b` against `b + a`."""
    both = [(leaf, leaf.target, leaf.golden) for leaf in leaves if leaf.target and leaf.golden]
    apart = [each for each in both if gap(each[1], each[2]) > _PLACED]
    is_changed = False
    for group in grouped(apart, lambda each: each[2].shape).values():
        if not 1 < len(group) <= _MOST_REORDERED:
            continue
        gaps = [[min(gap(ours, theirs), 1.0) for _, _, theirs in group] for _, ours, _ in group]
        order = min(permutations(range(len(group))), key=lambda order: sum(gaps[i][j] for i, j in enumerate(order)))
        moved = [(row, column) for row, column in enumerate(order) if row != column]
        if moved and all(gaps[row][column] * GROWTH < gaps[row][row] for row, column in moved):
            slots = [leaf.golden_slot for leaf, _, _ in group]
            for row, column in moved:
                group[row][0].golden, group[row][0].golden_slot = group[column][2], slots[column]
            is_changed = True
    return is_changed


def _polarities(twin: Twin) -> tuple[bool, ...]:
    """Whether the two sides' masks mark opposite positions. `where` and the like leave it open."""
    assert twin.mask
    other = twin.mask.golden if twin.is_fused_in_target else twin.mask.target
    own = twin.mask.target if twin.is_fused_in_target else twin.mask.golden
    fills = any(operation(part.call.api) == "maskedfill" for part in twin.parts)
    if own and other and (fills or other.dtype in EPSILONS):
        return (own.dtype not in EPSILONS and has_trait(twin.fused.call.api, Trait.MASK_KEEPS),)
    return False, True


@cache
def tolerance_of(dtype: str) -> float:
    return _TOLERANCES.get(dtype) or _HALF_ROUNDINGS * EPSILONS.get(dtype, 0)


def _key(spec: TensorSpec) -> Hashable:
    if spec.min is None:
        return spec.checksum
    return "nan" if math.isnan(spec.min) else (spec.min, spec.max)


def _holds_true_gradients(call: Call) -> bool:
    wanted = [spec.shape for spec in tensor_specs(call.args) if spec.requires_grad]
    given = [spec.shape for spec in tensor_specs(call.grad_inputs)]
    return wanted == given and not has_trait(call.api, Trait.COMPOSITE)


def _steepness(found: RecordPair) -> float:
    """How much more than other calls this one may magnify an error."""
    record = found.twin.fused if found.twin else found.record
    floats = [s for s in arguments_of(record.call) if s.dtype in EPSILONS and s.min is not None and s.max is not None]
    ranges = [(spec.min or 0.0, spec.max or 0.0) for spec in floats]
    api = record.call.api
    if record.is_module or has_trait(api, Trait.EXPONENTIAL):
        return max((1.0, *(min(high / 4, _MOST_EXPONENTIAL) for _, high in ranges if high > 0)))
    by_a_scalar = operation(api) == "div" and len(ranges) == 1
    if ranges and has_trait(api, Trait.DIVIDES) and not by_a_scalar:
        low, high = ranges[-1]
        return _MOST_DIVIDING if low <= 0 <= high else min(max(high / low, low / high), _MOST_DIVIDING)
    return 1.0


def _significance(found: RecordPair, output: TensorSpec, apart: Distance) -> float:
    """A sum whose terms cancel, such as the gradient of a bias before a norm, is judged on the scale of its terms."""
    record, api = found.record, found.record.call.api
    is_vector = output.shape.count(1) >= len(output.shape) - 1
    if not (is_vector if record.backward else has_trait(api, Trait.CANCELS)) or not apart.scale:
        return 1.0
    terms = max(record.inputs or record.outputs, key=elements)
    if not terms.norm or not elements(output) < elements(terms) or not 0 < terms.norm < math.inf:
        return 1.0
    # Of a parameter's gradient the terms are unknown, but they are those of the weight's gradient beside it.
    typical = terms.norm / math.sqrt(elements(output if record.inputs else terms))
    if operation(api) == "mean" and not record.backward:
        typical *= elements(output) / elements(terms)
    return min(1.0, apart.scale / typical) if typical else 1.0
