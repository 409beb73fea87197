"""Decides, record by record, whether a difference was made there or only passed on."""

import math
import re
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from checker.analysis.compare.distance import Distance, distance
from checker.analysis.timeline import Record, arguments_of, elements, gradients_of, operation
from checker.dump.dtypes import EPSILONS
from checker.dump.model import Call, Dump, TensorSpec, Value, tensor_specs

# What honest kernels differ by on equal inputs: a few roundings of a half type, or a long float32 sum.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "complex128": 1e-6, "complex64": 1e-4}
_HALF_ROUNDINGS = 2.5
_GROWTH = 10  # how much a call may magnify the error of its inputs
_AGREE = 0.05  # inputs that are further apart are never said to agree
_EXPONENTIAL = re.compile(r"exp$|softmax|entropy|attention|^(sin|cos|tan|sigmoid|pow)$")
_DIVIDING = re.compile(r"div$|adam|^(log|rsqrt|reciprocal)$")
# A rounding can move an element across a step of these, or of their gradient.
_STEPS = re.compile(r"^(sign|floor|ceil|round|trunc|floordiv\w*|remainder|fmod|mod|multinomial|bernoulli)$")
_STEPS_BACKWARD = re.compile(r"relu|max|min|abs|clamp|hard|threshold|topk|sort|median|l1")
# msprobe records the gradient of their last step, which can have an argument's shape and still not be its gradient.
_COMPOSITE = re.compile(r"entropy|loss|norm|attention|linear|softm|kldiv")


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


def slots(name: str, value: Value) -> Iterator[tuple[str, Any]]:
    """The leaves of a value under msprobe's names for them: `input.0.1`."""
    if type(value) is tuple or type(value) is dict:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) is tuple or type(item) is dict:
                yield from slots(f"{name}.{key}", item)
            else:
                yield f"{name}.{key}", item
    elif value is not None:
        yield name, value


def tensor_slots(record: Record, outputs: bool) -> list[tuple[str, TensorSpec]]:
    call = record.call
    if outputs:
        found = [*slots("output", gradients_of(call) if record.backward else call.outputs)]
    elif record.backward:
        found = [*slots("input", call.grad_outputs)]
    else:
        found = [*slots("input", call.args), *slots("input", call.kwargs), *slots("parameters", call.parameters)]
    return [(slot, spec) for slot, spec in found if type(spec) is TensorSpec]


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
        for leaf in leaves:
            for index, (slot, spec) in spare.items() if leaf.golden is None else ():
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
            found.error, found.remark = max(found.error, 1e-12), found.remark or "the checksums differ"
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
        is_blind = not known and (record.backward or record.call.problem)  # its inputs were not dumped
        noise = max(found.input_error, recent) if is_sampled or is_blind else found.input_error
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
        name = operation(record.call.api)
        limit = max(tolerance, noise and noise * _GROWTH * _steepness(record, name))
        steps = _STEPS.search(name) or (record.backward and (record.is_module or _STEPS_BACKWARD.search(name)))
        if noise and (steps or output.dtype not in EPSILONS):
            flips = 3 * max(math.sqrt(noise), 1 / math.sqrt(elements(output) or 1))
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
    return spec.checksum if spec.min is None else (spec.min, spec.max) if spec.min == spec.min else "nan"


def _holds_true_gradients(call: Call) -> bool:
    wanted = [spec.shape for spec in tensor_specs(call.args) if spec.requires_grad]
    given = [spec.shape for spec in tensor_specs(call.grad_inputs)]
    return wanted == given and not _COMPOSITE.search(operation(call.api))


def _steepness(record: Record, name: str) -> float:
    """How much more than other calls this one may magnify an error."""
    floats = [s for s in arguments_of(record.call) if s.dtype in EPSILONS and s.min is not None and s.max is not None]
    ranges = [(spec.min or 0.0, spec.max or 0.0) for spec in floats]
    if record.is_module or _EXPONENTIAL.search(name):  # the absolute error of a large argument becomes a relative one
        return max((1.0, *(min(high / 4, 100) for _, high in ranges if high > 0)))
    if _DIVIDING.search(name) and (name != "div" or len(ranges) > 1):  # the smallest divisor decides, not the typical
        for low, high in ranges[-1:]:
            return 1e4 if low <= 0 <= high else min(max(high / low, low / high), 1e4)
    return 1.0


def _significance(found: RecordPair, output: TensorSpec, gap: Distance) -> float:
    """A sum whose terms cancel, such as the gradient of a bias before a norm, is judged on the scale of its terms."""
    record, name = found.record, operation(found.record.call.api)
    is_vector = sum(size > 1 for size in output.shape) <= 1
    if not (is_vector if record.backward else name in ("sum", "mean")) or not gap.scale:
        return 1.0
    terms = max(record.inputs or record.outputs, key=elements)
    if not terms.norm or not elements(output) < elements(terms) or not 0 < terms.norm < math.inf:
        return 1.0
    # Of a parameter's gradient the terms are unknown, but they are those of the weight's gradient beside it.
    typical = terms.norm / math.sqrt(elements(output if record.inputs else terms))
    if name == "mean" and not record.backward:
        typical *= elements(output) / elements(terms)
    return min(1.0, gap.scale / typical)
