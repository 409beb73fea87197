"""Tells the NaN and infinities that a call made from those that it was handed or told to write."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from bench_functions.traits import Trait, has_trait, is_communication, operation
from bench_functions.trees import leaves
from checker.analysis.timeline import Record, arguments_of, elements
from checker.dump.dtypes import FLOAT_MAXIMA
from checker.dump.masks import MASK_LEVEL
from checker.dump.model import Call, CompositeKind, TensorSpec, tensor_specs

# Bits. HIGH and LOW are the dtype's largest and smallest finite values, where saturation mode stops.
NAN, POSITIVE, NEGATIVE, HIGH, LOW, FLAG = 1, 2, 4, 8, 16, 32
MASK = NEGATIVE | LOW
_WORDS = {
    NAN: "NaN",
    POSITIVE: "+inf",
    NEGATIVE: "-inf",
    HIGH: "the dtype's maximum",
    LOW: "the dtype's minimum",
    FLAG: "the device's overflow flag",
}
# Tensors are scaled to float8's maximum on purpose.
_SATURATING = {dtype: FLOAT_MAXIMA[dtype] for dtype in ("float16", "bfloat16", "float32")}
_LOWEST_MAXIMUM = min(_SATURATING.values())
_NEARLY = 0.999  # of the dtype's maximum: a constant that a model means as "the largest value"


def symptoms(spec: TensorSpec) -> int:
    """The norm alone shows no infinity, since it overflows before the elements do."""
    low, high = spec.min, spec.max
    if low is None or high is None:
        return 0
    if low != low or high != high:
        return NAN
    if low > -_LOWEST_MAXIMUM and high < _LOWEST_MAXIMUM:
        return NAN if spec.norm != spec.norm else 0  # some kernels leave NaN out of a maximum
    limit = _SATURATING.get(spec.dtype, math.inf)
    found = POSITIVE if high == math.inf else HIGH if high == limit else 0
    return found | (NEGATIVE if low == -math.inf else LOW if low == -limit else 0)


def symptoms_of(specs: Sequence[TensorSpec]) -> int:
    found = 0
    for spec in specs:
        found |= symptoms(spec)
    return found


def in_words(bits: int) -> str:
    return " and ".join(word for bit, word in _WORDS.items() if bits & bit)


def kind_of(bits: int) -> str:
    kinds = {NAN: "nan", POSITIVE | NEGATIVE: "infinity", FLAG: "flag"}
    return next((kind for mask, kind in kinds.items() if bits & mask), "saturation")


@dataclass(slots=True)
class Event:
    index: int  # in the timeline
    role: str  # origin: the call made it. arrival: no recorded call did. follows: it came from an earlier event
    bits: int


class OverflowSearch:
    """Takes one step's records in order."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.masks = 0  # records that hold a deliberate infinity or minimum
        self._count = 0
        self._has_apis = False
        self._deliberate = 0  # what the model has written on purpose, or left uninitialised
        self._mask_floors: set[float | None] = set()  # the minima of tensors that hold a mask
        self._spread = 0  # what the events so far have made, as far as no mask holds the same
        self._spoiled: set[Hashable] = set()
        self._holders: set[str | None] = set()  # the records of composite calls inside which there was an event

    def add(self, record: Record) -> Event | None:
        self._count += 1
        self._has_apis |= not record.is_module
        inputs, outputs = record.inputs, record.outputs
        role, bits = self._judge(record, inputs, outputs)
        is_echo = bits and (record.is_module or role == "arrival" or record.name in self._holders)
        if self.events and (is_echo or self._follows(record, inputs, outputs)):
            role, bits = "follows", symptoms_of(outputs) or bits
        if not bits:
            return None
        self._holders.add(record.call.within)
        self._spread |= bits & (NAN | POSITIVE)
        self._spoiled.update(_key(spec) for spec in outputs if symptoms(spec))
        self.events.append(Event(self._count - 1, role, bits))
        return self.events[-1]

    def _follows(self, record: Record, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> bool:
        if not symptoms_of(outputs):
            return record.direction in record.call.flagged
        if record.backward:
            inputs = inputs + arguments_of(record.call) + tensor_specs(record.call.outputs)
        return any(bits & self._spread or _key(spec) in self._spoiled for spec in inputs if (bits := symptoms(spec)))

    def _judge(self, record: Record, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> tuple[str, int]:
        given, made = symptoms_of(inputs), symptoms_of(outputs)
        if record.direction in record.call.flagged and not given and not made:
            return "origin", FLAG
        if record.backward:  # no gradient is infinite on purpose
            return ("arrival", given) if given else ("origin", made)
        if not record.is_module and has_trait(record.call.api, Trait.UNINITIALISED):
            self._deliberate |= NAN | POSITIVE
        if not given and not made and not _holds_floor(outputs):
            return "origin", 0
        return self._judge_forward(record, inputs, outputs, made)

    def _judge_forward(
        self, record: Record, inputs: list[TensorSpec], outputs: list[TensorSpec], made: int
    ) -> tuple[str, int]:
        buffer = _buffer(record.call)
        inputs = [spec for spec in inputs if spec is not buffer]
        given = symptoms_of(inputs)
        meant = self._meant(record, inputs, outputs, given) | (symptoms(buffer) if buffer else 0)
        stray = given & ~self._deliberate & ~MASK
        # Saturation does not spread as NaN does, so it counts even if the result looks sound.
        if stray and (made & ~meant or any(symptoms(spec) & stray & HIGH and spec.min != spec.max for spec in inputs)):
            return "arrival", stray
        if record.call.grad_outputs is not None and len(outputs) == 1 and not outputs[0].shape:
            return "origin", made  # whatever was meant earlier, a loss is not meant to be infinite
        self._deliberate |= made & meant
        new = made & ~meant & ~(given & self._deliberate) if not given & NAN else 0
        if made and not new:
            self.masks += 1
        return "origin", new

    def _meant(self, record: Record, inputs: list[TensorSpec], outputs: list[TensorSpec], given: int) -> int:
        """The symptoms that this forward call may show without having overflowed."""
        api, name = record.call.api, operation(record.call.api)
        scalars = [leaf for leaf in leaves((record.call.args, record.call.kwargs)) if type(leaf) in (int, float)]
        meant = HIGH | LOW if name == "nantonum" else 0
        if has_trait(api, Trait.WRITES_CONSTANTS):
            constants = [*scalars, *(spec.max for spec in inputs if spec.max is not None and spec.min == spec.max)]
            limit = min((FLOAT_MAXIMA.get(spec.dtype, math.inf) for spec in outputs), default=math.inf)
            if any(value >= _NEARLY * limit for value in constants):
                meant |= POSITIVE | HIGH
            if any(value <= MASK_LEVEL for value in constants):
                meant |= MASK
            if any(value != value for value in scalars):
                meant |= NAN
        composite = record.call.composite
        is_whole = record.is_module or (composite is not None and composite.kind is not CompositeKind.OVERWRITE)
        sees_inside = self._has_apis if composite is None else composite.has_records_inside
        # Models make a mask from zeros and ones, by a large factor or by a logarithm.
        are_switches = all((spec.min, spec.max) in ((0, 1), (1, 1), (-1, 0)) for spec in inputs)
        if (
            any(self._is_mask(spec) for spec in inputs)
            or (are_switches and any(-abs(value) <= MASK_LEVEL for value in scalars))
            or (are_switches and name == "log" and all(map(_is_binary, inputs)))
            or (is_whole and (sees_inside or all((spec.max or 0) <= 0 for spec in outputs)))
        ):
            meant |= MASK
        if meant & MASK:
            self._mask_floors.update(spec.min for spec in outputs if (spec.min or 0) <= MASK_LEVEL)
        negates = has_trait(api, Trait.NEGATES) or (has_trait(api, Trait.SCALES) and min(scalars, default=0) < 0)
        if given & MASK and negates:
            meant |= POSITIVE | HIGH
        return meant | (self._deliberate if record.is_module or (composite and sees_inside) else 0)

    def _is_mask(self, spec: TensorSpec) -> bool:
        low = spec.min
        if low is None or not low <= MASK_LEVEL:
            return False
        return bool(symptoms(spec) & MASK) or low in self._mask_floors or spec.max in (0, low)


def _key(spec: TensorSpec) -> Hashable:
    return elements(spec), str(spec.min), str(spec.max)


def _holds_floor(specs: Sequence[TensorSpec]) -> bool:
    return any(spec.min is not None and spec.min <= MASK_LEVEL for spec in specs)


def _buffer(call: Call) -> TensorSpec | None:
    """The argument that a call writes into or takes only the shape of: what it held before says nothing."""
    trait = Trait.RECEIVES if is_communication(call.api) else Trait.OVERWRITES
    buffer = call.args[0] if call.args and has_trait(call.api, trait) else call.kwargs.get("out")
    return buffer if isinstance(buffer, TensorSpec) else None


def _is_binary(spec: TensorSpec) -> bool:
    """Zeros and ones alone, whose logarithm is a mask, have a sum equal to their sum of squares."""
    norm = spec.norm or 0
    return not spec.requires_grad and math.isclose((spec.mean or 0) * elements(spec), norm * norm, rel_tol=0.02)
