"""The parameters that a dump's optimizer wrote, however it is split into calls."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from bench_functions.traits import Trait, has_trait
from bench_functions.written import OPTIMIZER_KERNELS
from checker.analysis.compare.distance import AGREE, gap
from checker.analysis.dataflow import fingerprint, values_key
from checker.analysis.timeline import Record
from checker.dump.dtypes import EPSILONS
from checker.dump.model import Call, Dump, TensorSpec, tensor_specs
from checker.dump.names import module_path

_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")


@dataclass(eq=False)
class Parameter:
    before: TensorSpec
    after: TensorSpec
    writers: list[Record]
    uses: list[TensorSpec] = field(default_factory=list)  # as the forward pass took it
    name: str = ""  # where modules were dumped
    gradient: TensorSpec | None = None


@dataclass
class Optimizer:
    """What ran after a backward pass."""

    parameters: list[Parameter]
    records: list[Record]  # from each backward pass to the last write that follows it
    written: list[Parameter]  # also its state, and what could not be told from that


def read_optimizer(dump: Dump, records: Sequence[Record]) -> Optimizer:
    """The parameters, of the first update, are what the forward pass took and a later call wrote."""
    optimizer = Optimizer([], [], [])
    for start, end in _after_backward(records):
        written = _follow_writes(records[start:end], dump.is_own)
        parameters = _taken_by_forward(written, records[:start], dump) if written else []
        if parameters:
            last = max(parameter.writers[-1].position for parameter in parameters)
            optimizer.records += [each for each in records[start:end] if each.position <= last and not each.is_module]
            if not optimizer.parameters:
                optimizer.parameters, optimizer.written = parameters, written
    return optimizer


def _after_backward(records: Sequence[Record]) -> Iterator[tuple[int, int]]:
    """The runs of forward records that follow a backward one, and use no gradient of their own."""
    start = None
    for index, record in enumerate(records):
        if record.backward or record.call.grad_outputs is not None:
            if start is not None and start < index:
                yield start, index
            start = index + 1 if record.backward else None
    if start is not None and start < len(records):
        yield start, len(records)


@lru_cache(maxsize=4096)
def _writes(api: str) -> bool:
    name = api.rpartition(".")[2]
    in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS
    return in_place or has_trait(api, Trait.UPDATES)


def _written(call: Call, is_own: bool) -> Iterator[tuple[TensorSpec, TensorSpec]]:
    """The first argument, or each tensor in it, before and after the call."""
    if not call.args or not _writes(call.api):
        return
    outputs = tensor_specs(call.outputs)
    state = OPTIMIZER_KERNELS.get(call.api, ())
    for before, after in zip(tensor_specs(call.args[0]), outputs, strict=False):
        # Other dumpers record what a kernel returns, which some of MindSpore's never write.
        is_trusted = not state or (is_own and len(outputs) == len(state)) or gap(before, after) <= AGREE
        if before.shape == after.shape and before.dtype in EPSILONS and is_trusted:
            yield before, after


def _follow_writes(records: Sequence[Record], is_own: bool) -> list[Parameter]:
    """Joins the writes of one tensor: by its number, or by its values where it was written through `.data`."""
    found: list[Parameter] = []
    latest: dict[Hashable, deque[tuple[Parameter, TensorSpec]]] = defaultdict(deque)

    def keys(spec: TensorSpec) -> list[Hashable]:
        by_values = spec.identity is None or spec.min != spec.max
        return [*([spec.identity] if spec.identity is not None else []), *([values_key(spec)] if by_values else [])]

    for record in records:
        for before, after in () if record.is_module else _written(record.call, is_own):
            waiting = (each for key in keys(before) for each, spec in latest[key] if each.after is spec)
            if (tensor := next(waiting, None)) is None:
                found.append(tensor := Parameter(before, after, []))
            tensor.after = after
            tensor.writers.append(record)
            for key in keys(after):
                latest[key].append((tensor, after))
    return found


def _taken_by_forward(written: list[Parameter], earlier: Sequence[Record], dump: Dump) -> list[Parameter]:
    """Equal values, such as the ones of fresh norms, tell tensors apart only by the recorder's numbers."""
    repeats = Counter(values_key(tensor.before) for tensor in written)
    known: dict[Hashable, Parameter] = {}
    for each in written:
        spec = each.before
        if spec.identity is not None:
            known[spec.identity] = each
        if repeats[values_key(spec)] == 1 and spec.min != spec.max:
            known[values_key(spec)] = each
    gradients = {call.name.partition(".parameters_grad")[0]: call for call in dump.modules if call.grad_outputs == ()}
    forward = [record for record in earlier if not record.backward]
    for record in (record for record in reversed(forward) if record.is_view):
        # A cast that changes nothing returns the parameter itself, under a new number.
        for given, result in zip(record.inputs, record.outputs, strict=False):
            if given.identity is not None and result.identity in known and values_key(given) == values_key(result):
                known[given.identity] = known[result.identity]
    for record in forward:
        call = record.call
        for index, spec in enumerate(record.inputs):
            tensor = known.get(fingerprint(spec)) or (known.get(values_key(spec)) if spec.min != spec.max else None)
            if tensor is None:
                continue
            tensor.uses.append(spec)
            gradient = None if record.is_module else _gradient_of(call, index, spec)
            for name in (name for name, value in (call.parameters or {}).items() if value is spec):
                tensor.name = tensor.name or parameter_name(call, name)
                own = gradients.get(call.name.rpartition(".")[0])
                gradient = next(iter(tensor_specs((own.parameters or {}).get(name))), None) if own else None
            if gradient and (not tensor.gradient or (gradient.norm or 0) > (tensor.gradient.norm or 0)):
                tensor.gradient = gradient
    return [tensor for tensor in written if tensor.uses]


def parameter_name(module: Call, name: str) -> str:
    is_root = module.name.count(".") < 3
    return name if is_root else f"{module_path(module.name)}.{name}"


def _gradient_of(call: Call, index: int, argument: TensorSpec) -> TensorSpec | None:
    if call.leaf_gradients is not None:
        return call.leaf_gradients[index] if index < len(call.leaf_gradients) else None
    alike = [spec for spec in tensor_specs(call.grad_inputs) if spec.shape == argument.shape]
    return alike[0] if len(alike) == 1 else None
