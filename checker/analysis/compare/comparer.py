"""Decides, record by record, whether a difference was made there or only passed on."""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache

from bench_functions.traits import Trait, has_trait, operation
from bench_functions.trees import named_leaves
from checker.analysis.compare.distance import Distance, distance
from checker.analysis.timeline import Record, arguments_of, elements, gradients_of
from checker.dump.dtypes import EPSILONS
from checker.dump.model import Call, Dump, TensorSpec, tensor_specs

# What honest kernels differ by on equal inputs: a few roundings of a half type, or a long float32 sum.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "complex128": 1e-6, "complex64": 1e-4}
_HALF_ROUNDINGS = 2.5
CHECKSUM_ERROR = 1e-12  # stands for the error of tensors that differ in their checksums alone
_GROWTH = 10  # how much a call may magnify the error of its inputs
_AGREE = 0.05  # inputs that are further apart are never said to agree
_FLIP_MARGIN = 3  # how many elements cross a step is a matter of chance
_MOST_EXPONENTIAL, _MOST_DIVIDING = 100, 1e4  # the further growth that such calls are allowed


@dataclass(slots=True)
class TensorPair:
    """A tensor of a record and its counterpart; either may be missing."""

    slot: str
    target: TensorSpec | None
    golden: TensorSpec | None
    golden_slot: str = ""
    distance: Distance | None = None
    error: float = 0.0  # the larger of the distance's two
    differs: bool = False


@dataclass(slots=True)
class RecordPair:
    record: Record
    golden: Record
    inputs: list[TensorPair]
    outputs: list[TensorPair] = field(default_factory=list)
    input_error: float = 0.0
    output_error: float | None = None  # None: no output could be compared
    # origin: the inputs agree and the outputs do not. arrival: an input differs that no compared call made.
    role: str = ""


def tensor_slots(record: Record, outputs: bool) -> list[tuple[str, TensorSpec]]:
    """Under msprobe's names for them: `input.0.1`."""
    call = record.call
    if outputs:
        trees = [("output", gradients_of(call) if record.backward else call.outputs)]
    elif record.backward:
        trees = [("input", call.grad_outputs)]
    else:
        trees = [("input", call.args), ("input", call.kwargs), ("parameters", call.parameters)]
    return [leaf for name, tree in trees if tree for leaf in named_leaves(name, tree) if type(leaf[1]) is TensorSpec]


def _pair(
    targets: list[tuple[str, TensorSpec]], goldens: list[tuple[str, TensorSpec]], in_order: bool
) -> list[TensorPair]:
    """By shape, since frameworks order their arguments and gradients differently; `in_order` pairs what is left."""
    if [spec.shape for _, spec in targets] == [spec.shape for _, spec in goldens]:
        return [
            TensorPair(ours[0], ours[1], theirs[1], theirs[0]) for ours, theirs in zip(targets, goldens, strict=True)
        ]
    spare = dict(enumerate(goldens))
    leaves = [TensorPair(slot, spec, None) for slot, spec in targets]
    tests = [lambda a, b: a.shape == b.shape, lambda a, b: sorted(a.shape) == sorted(b.shape)]
    for fits in (*tests, lambda a, b: in_order):
        for leaf in (leaf for leaf in leaves if leaf.golden is None):
            for index, (slot, spec) in spare.items():
                if fits(leaf.target, spec):
                    leaf.golden_slot, leaf.golden = slot, spec
                    del spare[index]
                    break
        if not spare:
            break
    return leaves + [TensorPair("", None, spec, slot) for slot, spec in spare.values()]


class Comparer:
    """Takes the pairs of records of two dumps in the target's order."""

    def __init__(self, target: Dump, golden: Dump, tolerance: float | None, by_checksum: bool) -> None:
        self._folders = target.path.parent, golden.path.parent
        self._frameworks = target.framework, golden.framework
        self._tolerance, self._by_checksum = tolerance, by_checksum
        self._forward_errors: dict[str, float] = {}
        self._dtypes: set[str] = set()
        self._made: dict[Hashable, float] = {}  # the outputs so far that were not equal, and their errors
        # Statistics are a small sample of a tensor's error, so the errors just before stand in for the rest.
        self._recent: deque[float] = deque([0.0], maxlen=16)

    def compare(self, record: Record, golden: Record) -> RecordPair:
        inputs = _pair(tensor_slots(record, False), tensor_slots(golden, False), True)
        found = RecordPair(record, golden, inputs)
        found.outputs = _pair(tensor_slots(record, True), tensor_slots(golden, True), not record.backward)
        defined = {id(spec) for spec in record.outputs} if self._comparable(record, golden) else set()
        errors = self._measure([leaf for leaf in found.outputs if id(leaf.target) in defined], record)
        found.input_error = max(self._measure(inputs, record), default=0.0)
        if record.backward:
            found.input_error = max(found.input_error, self._forward_errors.get(record.call.name, 0.0))
        elif worst := max((found.input_error, *errors)):
            self._forward_errors[record.call.name] = worst
        found.output_error = max(errors, default=None)
        if found.input_error or found.output_error:
            self._judge(found)
        return found

    def _measure(self, leaves: list[TensorPair], record: Record) -> list[float]:
        for leaf in leaves:
            if leaf.target and leaf.golden and (found := self._distance(leaf.target, leaf.golden, not record.backward)):
                leaf.distance, leaf.error = found, max(found.error, found.peak)
        return [leaf.error for leaf in leaves if leaf.distance]

    def _distance(self, target: TensorSpec, golden: TensorSpec, masks: bool) -> Distance | None:
        found = distance(target, golden, self._folders, masks)
        if self._by_checksum and target.checksum and golden.checksum and target.checksum != golden.checksum:
            found = found or Distance(math.inf, math.inf)
            found.error, found.remark = max(found.error, CHECKSUM_ERROR), found.remark or "the checksums differ"
        return found

    def _comparable(self, record: Record, golden: Record) -> bool:
        """Whether both sides' results mean the same."""
        if not record.backward or record.is_module:
            return True
        sides = zip((record.call, golden.call), self._frameworks, strict=True)
        doubtful = [call for call, framework in sides if framework == "pytorch" and call.leaf_gradients is None]
        shapes = [[spec.shape for spec in tensor_specs(call.grad_inputs)] for call in doubtful]
        return shapes[1] == shapes[0] if len(doubtful) == 2 else all(map(_holds_true_gradients, doubtful))

    def _judge(self, found: RecordPair) -> None:
        record, recent = found.record, max(self._recent)
        tolerance = self._tolerance_of(found)
        arrived = False
        for leaf in found.inputs:
            if leaf.distance and leaf.target:
                leaf.differs = leaf.error > max(tolerance, _GROWTH * recent)
                arrived |= leaf.differs and _key(leaf.target) not in self._made
        known = [leaf.distance for leaf in found.inputs if leaf.distance]
        is_sampled = found.input_error and not all(each.metrics for each in known)
        lacks_inputs = not known and (record.backward or record.call.problem)
        noise = max(found.input_error, recent) if is_sampled or lacks_inputs else found.input_error
        beyond, errors = False, [0.0]
        for leaf in found.outputs:
            if leaf.distance and leaf.target and leaf.error:
                # A module's results are often those of a call inside it, which has been judged.
                judged = self._made.get(_key(leaf.target)) if record.is_module else None
                error = leaf.error * _significance(found, leaf.target, leaf.distance) if judged is None else judged
                self._made[_key(leaf.target)] = error
                leaf.differs = error > tolerance
                errors.append(error)
                if judged is None:
                    beyond |= self._is_beyond(record, leaf.target, leaf.distance, error, noise, tolerance)
        if found.output_error:
            found.output_error = max(errors)
        if arrived and any(leaf.differs for leaf in found.outputs):
            found.role = "arrival"
        elif beyond and found.input_error <= (0 if self._by_checksum else max(_AGREE, tolerance)):
            found.role = "origin"

    def _is_beyond(
        self, record: Record, output: TensorSpec, found: Distance, error: float, noise: float, tolerance: float
    ) -> bool:
        """Whether an output is further off than its inputs' noise explains."""
        if self._by_checksum:
            return True
        api = record.call.api
        limit = max(tolerance, noise * _GROWTH * _steepness(record)) if noise else tolerance
        steps_backward = record.backward and (record.is_module or has_trait(api, Trait.STEPS_BACKWARD))
        steps = steps_backward or has_trait(api, Trait.STEPS)
        if noise and (steps or output.dtype not in EPSILONS):
            # About `noise` of the elements cross a step, or at least one, and each is then off by its whole size.
            flips = _FLIP_MARGIN * max(math.sqrt(noise), 1 / math.sqrt(elements(output) or 1))
            self._recent.append(min(error, _AGREE) if found.error <= flips else 0.0)
            return min(error, found.error) > max(limit, flips)
        self._recent.append(error if error <= min(limit, _AGREE) else 0.0)
        return error > limit

    def _tolerance_of(self, found: RecordPair) -> float:
        """By the coarsest dtype of the call; a module may hide any dtype that the step has used."""
        if self._by_checksum or self._tolerance is not None:
            return self._tolerance or 0.0
        dtypes = {spec.dtype for leaf in (*found.inputs, *found.outputs) for spec in (leaf.target, leaf.golden) if spec}
        if found.record.backward:
            dtypes.update(spec.dtype for spec in arguments_of(found.record.call) + arguments_of(found.golden.call))
        self._dtypes |= dtypes
        return max(map(_tolerance, self._dtypes if found.record.is_module else dtypes), default=0.0)


@cache
def _tolerance(dtype: str) -> float:
    return _TOLERANCES.get(dtype) or _HALF_ROUNDINGS * EPSILONS.get(dtype, 0)


def _key(spec: TensorSpec) -> Hashable:
    if spec.min is None:
        return spec.checksum
    return "nan" if math.isnan(spec.min) else (spec.min, spec.max)


def _holds_true_gradients(call: Call) -> bool:
    wanted = [spec.shape for spec in tensor_specs(call.args) if spec.requires_grad]
    given = [spec.shape for spec in tensor_specs(call.grad_inputs)]
    return wanted == given and not has_trait(call.api, Trait.COMPOSITE)


def _steepness(record: Record) -> float:
    """How much more than other calls this one may magnify an error."""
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


def _significance(found: RecordPair, output: TensorSpec, gap: Distance) -> float:
    """A sum whose terms cancel, such as the gradient of a bias before a norm, is judged on the scale of its terms."""
    record, api = found.record, found.record.call.api
    is_vector = sum(size > 1 for size in output.shape) <= 1
    if not (is_vector if record.backward else has_trait(api, Trait.CANCELS)) or not gap.scale:
        return 1.0
    terms = max(record.inputs or record.outputs, key=elements)
    if not terms.norm or not elements(output) < elements(terms) or not 0 < terms.norm < math.inf:
        return 1.0
    # Of a parameter's gradient the terms are unknown, but they are those of the weight's gradient beside it.
    typical = terms.norm / math.sqrt(elements(output if record.inputs else terms))
    if operation(api) == "mean" and not record.backward:
        typical *= elements(output) / elements(terms)
    return min(1.0, gap.scale / typical)
