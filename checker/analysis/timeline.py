"""A dump as its records, in the order in which they ran."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench_functions.traits import Trait, has_trait, is_communication
from checker.dump.masks import is_masked
from checker.dump.model import Call, Dump, TensorSpec, Value, tensor_specs
from checker.dump.names import record_name
from checker.dump.sites import read_parents

_MAX_MODULE_DEPTH = 100  # a dump may hold a cycle of parents


def arguments_of(call: Call) -> list[TensorSpec]:
    return tensor_specs((call.args, call.kwargs, call.parameters) if call.kwargs or call.parameters else call.args)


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
    def is_view(self) -> bool:
        """It only casts, reorders or picks its input's values."""
        return not self.is_module and has_trait(self.call.api, Trait.VIEW)

    @property
    def inputs(self) -> list[TensorSpec]:
        """For a backward record, the gradients that arrive."""
        return tensor_specs(self.call.grad_outputs) if self.backward else arguments_of(self.call)

    @property
    def outputs(self) -> list[TensorSpec]:
        """The results that have defined values."""
        call = self.call
        if self.backward:
            return tensor_specs(gradients_of(call))
        if not self.is_module and has_trait(call.api, Trait.UNINITIALISED):
            return []
        outputs = tensor_specs(call.outputs)
        if len(outputs) > 1 and not self.is_module and has_trait(call.api, Trait.WORKSPACE):
            result_is_last = call.api.startswith("Primitive.") and has_trait(call.api, Trait.RESULT_LAST)
            return outputs[-1:] if result_is_last else outputs[:1]
        return outputs


def attention_masks(record: Record) -> list[TensorSpec]:
    """The masks, or masked scores, that a forward softmax or attention call, or a module, is given."""
    attends = not record.is_module and has_trait(record.call.api, Trait.ATTENDS)
    if record.backward or not (attends or record.is_module):
        return []
    return [
        spec
        for spec in record.inputs
        if len(spec.shape) > 1 and (is_masked(spec.min, spec.max) or (attends and spec.dtype in ("bool", "uint8")))
    ]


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
            repeats_forward = call.api.startswith("Jit.") and not tensor_specs(gradients_of(call))
            if call.backward_position is not None and not repeats_forward:
                records.append(Record(call, True, is_module, call.backward_position))
    return sorted(records, key=lambda record: record.position)


def _module_ends(dump: Dump) -> dict[str, float]:
    parents = read_parents(dump)
    ends: dict[str, float] = {}
    for call in (*dump.calls, *dump.modules):
        if call.forward_position is not None:
            for depth, name in enumerate(ancestors(call.name, parents)):
                ends[name] = max(ends.get(name, 0), call.forward_position + depth / _MAX_MODULE_DEPTH)
    return ends


def ancestors(name: str | None, parents: dict[str, str]) -> Iterator[str]:
    """The name itself, then the modules around it."""
    for _ in range(_MAX_MODULE_DEPTH):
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
