"""A dump as its records in the order in which they ran, and what kind of thing each call does."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from checker.dump.model import Call, Dump, TensorSpec, Value, tensor_specs
from checker.dump.names import record_name
from checker.dump.sites import read_parents

_SYNONYMS = {
    **dict.fromkeys(("bmm", "mm", "batchmatmul"), "matmul"),
    **dict.fromkeys(("truediv", "divide", "truedivide", "realdiv"), "div"),
    **dict.fromkeys(("view", "viewas", "reshapeas", "flatten", "squeeze", "unsqueeze", "expanddims"), "reshape"),
    **dict.fromkeys(("permute", "swapaxes", "swapdims", "t"), "transpose"),
    **dict.fromkeys(("cast", "astype", "type", "typeas", "float", "half", "bfloat16", "double", "long"), "to"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("expand", "expandas"), "broadcastto"),
    **{"dense": "linear", "multiply": "mul", "subtract": "sub", "negative": "neg", "clip": "clamp", "chunk": "split"},
    **{"reducemean": "mean", "reducesum": "sum", "swish": "silu", "select": "where", "maxpool": "maxpool2d"},
}
_OPERATOR = re.compile(r"__(?:i(?=add|sub|mul|truediv|pow|matmul|and|or)|r(?=add|mul))?(\w+)__")
_UNINITIALISED = ("empty", "emptylike", "emptystrided", "newempty", "newemptystrided", "emptywithformat", "resize")
# All but one of their outputs are workspace, which may be uninitialised or hold the -inf of a masked row.
_HAS_WORKSPACE = re.compile(r"attention|^batchnorm")


@lru_cache(maxsize=4096)
def operation(api: str) -> str:
    """One spelling for what the frameworks' functions, methods, operators and Primitives do: `add`, `conv2d`."""
    name = api.rpartition(".")[2]
    if operator := _OPERATOR.fullmatch(name):
        name = operator[1]
    name = name.lower().removeprefix("npu_").removesuffix("_ext").replace("_", "")
    return _SYNONYMS.get(name, name)


@lru_cache(maxsize=4096)
def is_communication(api: str) -> bool:
    collectives = ("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "AlltoAll", "Send", "Receive")
    prefix, _, name = api.partition(".")
    return prefix.endswith("Distributed") or (prefix == "Primitive" and name in collectives)


def is_uninitialised(api: str) -> bool:
    return operation(api) in _UNINITIALISED


def tensors_of(*values: Value) -> list[TensorSpec]:
    """As `tensor_specs`, at a third of its cost on the flat tuples that most records hold."""
    found = []
    for value in values:
        for item in value if type(value) is tuple else (value,) if value else ():
            if type(item) is TensorSpec:
                found.append(item)
            elif type(item) is tuple or type(item) is dict:
                found += tensor_specs(item)
    return found


def arguments_of(call: Call) -> list[TensorSpec]:
    return tensors_of(call.args, call.kwargs, call.parameters)


@dataclass(slots=True, eq=False)
class Record:
    """One direction of one call."""

    call: Call
    backward: bool
    is_module: bool
    position: float

    @property
    def direction(self) -> str:
        return "backward" if self.backward else "forward"

    @property
    def name(self) -> str:
        return record_name(self.call, self.direction)

    @property
    def inputs(self) -> list[TensorSpec]:
        """For a backward record, the gradients that arrive."""
        return tensors_of(self.call.grad_outputs) if self.backward else arguments_of(self.call)

    @property
    def outputs(self) -> list[TensorSpec]:
        """The results that have defined values."""
        call = self.call
        if self.backward:
            return tensors_of(gradients_of(call))
        if not self.is_module and is_uninitialised(call.api):
            return []
        outputs = tensors_of(call.outputs)
        if len(outputs) > 1 and not self.is_module and _HAS_WORKSPACE.search(operation(call.api)):
            return outputs[-1:] if call.api == "Primitive.FlashAttentionScore" else outputs[:1]
        return outputs


def gradients_of(call: Call) -> Value:
    if call.leaf_gradients is not None:
        return call.leaf_gradients
    return call.parameters if ".parameters_grad" in call.name else call.grad_inputs


def hides_gradient(call: Call, argument: TensorSpec) -> bool:
    """msprobe records PyTorch's last autograd node only, and no gradients of a MindSpore list argument."""
    return call.leaf_gradients is None and all(spec.shape != argument.shape for spec in tensor_specs(call.grad_inputs))


def timeline(dump: Dump) -> list[Record]:
    """A module comes after the calls inside it, wherever its dumper wrote it."""
    ends = _module_ends(dump) if dump.modules else {}
    records = []
    for calls, is_module in ((dump.calls, False), (dump.modules, True)):
        for call in calls:
            if call.forward_position is not None:
                records.append(Record(call, False, is_module, ends.get(call.name, call.forward_position)))
            # A jit unit's backward record repeats its forward arguments.
            if call.backward_position is not None and (call.api[:4] != "Jit." or tensors_of(gradients_of(call))):
                records.append(Record(call, True, is_module, call.backward_position))
    return sorted(records, key=lambda record: record.position)


def _module_ends(dump: Dump) -> dict[str, float]:
    parents = read_parents(dump)
    ends: dict[str, float] = {}
    for call in (*dump.calls, *dump.modules):
        for depth, name in enumerate(ancestors(call.name, parents) if call.forward_position is not None else ()):
            ends[name] = max(ends.get(name, 0), (call.forward_position or 0) + depth / 1000)
    return ends


def ancestors(name: str | None, parents: dict[str, str]) -> Iterator[str]:
    """The name itself, then the modules around it. The depth is bounded, since a dump may hold a cycle."""
    for _ in range(100):
        if name is None:
            return
        yield name
        name = parents.get(name)


def place_among_ranks(dump: Dump, records: Sequence[Record], index: int, local: bool) -> tuple[float, ...]:
    """Sorts the first findings of several dumps. Ranks share no clock, so communication calls count as one.

    What a rank made itself, from good inputs, comes before anything that a rank may have got from another.
    """
    record = records[index]
    exchanges = sum(is_communication(earlier.call.api) for earlier in records[: index + 1])
    return dump.step or 0, exchanges > 0 and not local, exchanges, record.backward, record.position


def elements(spec: TensorSpec) -> int:
    return min(math.prod(spec.shape), 2**63)  # a dump may claim more than a float can hold
