"""The `composite` and `program` keys that `checker.record` writes for a call that is no single operator."""

from typing import Any

from checker.dump.dtypes import EPSILONS
from checker.dump.limits import MAX_NESTING
from checker.dump.model import Call, Composite, CompositeKind, Program, Ref, Step, Value, tensor_specs
from checker.dump.names import printable
from checker.dump.values import Decoder, OddValue

CAPTURED = "captured"  # the keyword under which a record holds the tensors that the call used and was not given
MAX_STEPS = 50_000


def read_composite(decoder: Decoder, encoded: Any, call: Call) -> Composite:
    """The call's arguments and outputs have been read."""
    kind = _member(encoded, "kind", str, "")
    if kind not in [known.value for known in CompositeKind]:
        raise OddValue(f"a composite call of the kind {printable(kind, 40)!r} is not known")
    program, written = _read_program(decoder, encoded.get("program")), _numbers(encoded, "written")
    tensors = len(tensor_specs((call.args, call.kwargs)))
    if not all(at is not None and at < tensors for at in written):
        raise OddValue("`written` names a tensor that the call does not have")
    if not program.gap and (len(program.inputs), len(program.results)) != (tensors, len(call.outputs or ())):
        raise OddValue("the program does not fit the call's arguments and outputs")
    backward = call.composite.backward if call.composite else None  # sorted keys put that record first
    return Composite(CompositeKind(kind), program, backward, written)


def add_backward_program(decoder: Decoder, encoded: Any, call: Call) -> None:
    call.composite = call.composite or Composite(CompositeKind.FUNCTION, Program(gap="its forward is not known"))
    call.composite.backward = _read_program(decoder, encoded)


def _read_program(decoder: Decoder, encoded: Any) -> Program:
    steps = _member(encoded, "steps", list, [])
    if len(steps) > MAX_STEPS:
        raise OddValue(f"a program has more than {MAX_STEPS:,} steps")
    return Program(
        _numbers(encoded, "inputs"),
        tuple(_step(decoder, step) for step in steps),
        _numbers(encoded, "results"),
        _float_dtype(encoded, "narrowest") or "float64",
        _member(encoded, "has_kinks", bool, False),
        printable(_member(encoded, "gap", str, "")),
        printable(_member(encoded, "departure", str, "")),
    )


def _step(decoder: Decoder, encoded: Any) -> Step:
    return Step(
        printable(_member(encoded, "api", str, "")),
        _argument(decoder, _member(encoded, "args", list, [])),
        {printable(name): _argument(decoder, value) for name, value in _member(encoded, "kwargs", dict, {}).items()},
        _numbers(encoded, "results"),
        _float_dtype(encoded, "autocast"),
        _member(encoded, "no_grad", bool, False),
    )


def _argument(decoder: Decoder, encoded: Any, depth: int = 0) -> Value:
    """Lists stay apart from tuples, since `x[[0, 1]]` is not `x[0, 1]`."""
    if depth > MAX_NESTING:
        raise OddValue(f"values are nested more than {MAX_NESTING} deep")
    match encoded:
        case {"ref": number}:
            return Ref(_number(number, "ref"))
        case {"list": list(items)}:
            return [_argument(decoder, item, depth + 1) for item in items]
        case list():
            return tuple(_argument(decoder, item, depth + 1) for item in encoded)
    if tensor_specs(value := decoder.value(encoded, depth)):
        raise OddValue("a program's step holds a tensor of its own")
    return value


def _member(encoded: Any, name: str, kind: type, default: Any) -> Any:
    if type(encoded) is not dict:
        raise OddValue("a composite call's entry is not a JSON object")
    if type(value := encoded.get(name, default)) is not kind:
        raise OddValue(f"a composite call's `{name}` is not a {kind.__name__}")
    return value


def _numbers(encoded: Any, name: str) -> tuple[Any, ...]:
    return tuple(None if number is None else _number(number, name) for number in _member(encoded, name, list, []))


def _number(number: Any, name: str) -> int:
    """Some tools rewrite 2 as 2.0."""
    if not (type(number) is int or (type(number) is float and number.is_integer())) or number < 0:
        raise OddValue(f"a composite call's `{name}` holds something other than whole numbers from 0")
    return int(number)


def _float_dtype(encoded: Any, name: str) -> str | None:
    dtype = _member(encoded, name, str, "")
    if dtype and dtype not in EPSILONS:
        raise OddValue(f"a program's `{name}` is not a floating-point dtype")
    return dtype or None
