"""Pairs each recorded result of like calls with what their operator allows of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from bench_functions.traits import operation
from bench_functions.trees import leaves, map_leaves
from checker.dump.dtypes import is_floating
from checker.dump.gradients import argument_slots
from checker.dump.model import DeviceName, DType, MemoryFormat, Omitted, TensorSpec, tensor_specs
from checker.judge.observations import BACKWARD, FORWARD
from checker.judge.statistics import rules
from checker.judge.statistics.bounds import Bounds, Precision, joined
from checker.judge.statistics.gradients import GRADIENTS
from checker.judge.statistics.recorded import DTYPES, WHOLE_RANGES, precision_of, recorded, table_of
from checker.plan.case import LikeCalls

_FRAMEWORKS_OWN = ("Aten", "Functional", "Mint", "MintFunctional", "NPU", "Primitive", "Tensor", "Torch")
_BOUNDED = {*rules.RULES, *rules.SPLITTING}
_IDLE_TYPES = (DType, DeviceName, MemoryFormat, Omitted)
_IDLE_KEYWORDS = ("out", "dtype", "device", "inplace", "layout", "memory_format", "pin_memory", "requires_grad")
_SPELLINGS = {"axis": "dim", "keep_dims": "keepdim", "keepdims": "keepdim", "epsilon": "eps", "train": "training"}
# A dump may hold any arguments, and a rule raises one of these on those that it does not know.
_NOT_FOR_THE_RULE = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)


class Claim(NamedTuple):
    direction: str
    output: int  # among the outputs, or among the gradients that were recorded
    spec: TensorSpec  # of the first call
    found: Bounds
    allowed: Bounds
    exact: bool = False
    parts: int = 1  # that `found` joins


def claims_on(like: LikeCalls) -> list[Claim]:
    call, claims = like.calls[0], []
    if call.api.partition(".")[0] in _FRAMEWORKS_OWN and operation(call.api) in _BOUNDED:
        tensors = _Tensors(like)
        for direction in (tensors.forward, tensors.backward) if tensors.dtypes <= DTYPES and tensors.outputs else ():
            with suppress(*_NOT_FOR_THE_RULE):
                claims += list(direction())
    return claims


class _Tensors:
    def __init__(self, like: LikeCalls) -> None:
        self.call, self.framework = like.calls[0], like.framework
        self.operation = operation(self.call.api)
        self.outputs = [spec for spec in tensor_specs(self.call.outputs) if 0 not in spec.shape]
        self._specs = like.specs[: len(like.specs) // len(like.calls)]
        self._places = {id(spec): at for at, spec in enumerate(self._specs)}
        self._table = table_of(like.specs)
        self.dtypes = {spec.dtype for spec in self._specs}
        self._read: dict[int, Bounds] = {}

    def found(self, spec: TensorSpec) -> Bounds:
        if id(spec) not in self._read:
            values, missing = (part[self._places[id(spec)] :: len(self._specs)] for part in self._table)
            self._read[id(spec)] = recorded(spec, values, missing, precision_of(self.dtypes, exact=False))
        return self._read[id(spec)]

    def operand(self, value: Any, precision: Precision, exact: bool = False) -> Any:
        if not isinstance(value, TensorSpec):
            return value
        if 0 in value.shape:
            return rules.EMPTY
        bounds = replace(self.found(value), precision=precision).tightened()
        return bounds if exact else bounds.rounded()

    def arguments(self, precision: Precision, exact: bool = False) -> tuple[Any, Any]:
        """Without keywords that are None, and those that only say where the result goes and in what dtype."""
        args = [value for value in self.call.args if not isinstance(value, _IDLE_TYPES)]
        given = {name: value for name, value in self.call.kwargs.items() if value is not None}
        kwargs = {_SPELLINGS.get(name, name): value for name, value in given.items() if name not in _IDLE_KEYWORDS}
        return map_leaves(lambda value: self.operand(value, precision, exact), (args, kwargs))

    def forward(self) -> Iterator[Claim]:
        name, out = self.operation, self.outputs[0]
        exact = name in rules.EXACT or name in rules.FILLING or name in rules.SPLITTING
        precision = precision_of({out.dtype} if name in rules.COUNTING else self.dtypes, exact)
        args, kwargs = self.arguments(precision, exact or name in rules.COUNTING)
        if name in rules.SPLITTING:
            if (parts := joined([self.found(spec) for spec in self.outputs])).count == args[0].count:
                yield Claim(FORWARD, 0, out, parts, args[0].rounded(), exact, len(self.outputs))
            return
        if out is not leaves(self.call.outputs)[0] or not self._has_dtype_for(out):
            return
        allowed = rules.RULES[name](self.operand(out, precision) if name in rules.FILLING else out, *args, **kwargs)
        if allowed is not None and allowed.count == self.found(out).count:
            if out.dtype in WHOLE_RANGES:  # beyond its range it wraps round
                least, most = WHOLE_RANGES[out.dtype]
                allowed = allowed.given((allowed.low > least - 0.5) & (allowed.high < most + 0.5))
            yield Claim(FORWARD, 0, out, self.found(out), allowed.rounded(), exact)

    def _has_dtype_for(self, out: TensorSpec) -> bool:
        """An integer result of other numbers was truncated or cast at some step, which only a cast's rule knows."""
        if is_floating(out.dtype) or self.operation in rules.COUNTING or rules.RULES.get(self.operation) is rules.cast:
            return True
        given = leaves((self.call.args, self.call.kwargs))
        whole = not any(type(x) is float or (isinstance(x, TensorSpec) and is_floating(x.dtype)) for x in given)
        return whole and self.operation not in rules.FLOATING

    def backward(self) -> Iterator[Claim]:
        call = self.call
        # msprobe's PyTorch dumps hold the gradients of a call's last step, not those of its arguments.
        if call.backward_problem or (self.framework == "pytorch" and call.leaf_gradients is None):
            return
        slots = {at: spec for at, spec in (argument_slots(call) or {}).items() if spec and is_floating(spec.dtype)}
        incoming, precision = tensor_specs(call.grad_outputs), precision_of(self.dtypes, exact=False)
        if not slots or [spec.shape for spec in incoming] != [spec.shape for spec in self.outputs]:
            return
        given, gradients = tensor_specs((call.args, call.kwargs)), [self.operand(g, precision) for g in incoming]
        if self.operation in rules.SPLITTING:
            yield Claim(BACKWARD, 0, slots[0], self.found(slots[0]), joined(gradients).shaped(slots[0].shape))
        elif rules.RULES.get(self.operation) is rules.concatenated and len(slots) == len(given):
            parts = joined([self.found(spec) for spec in slots.values()])
            yield Claim(BACKWARD, 0, slots[0], parts, gradients[0].shaped(parts.shape), parts=len(slots))
        elif self.operation in GRADIENTS:
            args, kwargs = self.arguments(precision)
            places = {id(x): at for at, x in enumerate(leaf for leaf in leaves((args, kwargs)) if type(leaf) is Bounds)}
            for argument, allowed in GRADIENTS[self.operation](gradients[0], *args, **kwargs):
                at = places.get(id(argument))
                if at in slots and len(places) == len(given) and slots[at].shape == given[at].shape:
                    allowed = allowed.summed(given[at].shape).rounded()
                    yield Claim(BACKWARD, list(slots).index(at), slots[at], self.found(slots[at]), allowed)
