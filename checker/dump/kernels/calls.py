"""A launch and its node of the graph, as the call of a Primitive."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import count, islice

from bench_functions.kernel_inputs import DTYPE_PARAMETERS, ENUMERATIONS, UNWRITTEN_OUTPUTS, kernel_signature
from bench_functions.traits import Trait, has_trait, operation
from bench_functions.written import OPTIMIZER_KERNELS, WRITTEN
from checker.dump.kernels.ir import UNKNOWN, WRITING, Form, Node, Operand, Weight
from checker.dump.kernels.launches import Launch
from checker.dump.kernels.tensors import Tensors, layout_problem
from checker.dump.model import Call, DType, TensorSpec, Value, tensor_specs

_TAKE_A_LIST = ("AddN", "Concat", "Stack", "StackExt")
_ACCUMULATING = ("AssignAdd", "AssignSub")
_NO_GRAPH = "graphs/ms_output_trace_code_graph_N.ir, which the rank's folder holds"
_ONLY_AFTERWARDS = (
    "the dump holds what this kernel updates only as it was afterwards; dump two steps in a row, and see the second"
)


class Memory:
    """The latest dumped value of each tensor of a rank.

    MindSpore dumps a kernel's inputs after it has run. So what an update started from is only known from an earlier
    kernel that read or wrote the same memory.
    """

    def __init__(self) -> None:
        self._now: dict[Hashable, TensorSpec] = {}
        self._last_step: dict[Hashable, TensorSpec] = {}
        self._writers: dict[Hashable, str] = {}  # the kernel whose result is the latest value
        self._unseen: set[Hashable] = set()
        self._numbers = count(1)
        self._reshaped: set[tuple[int, ...]] = set()

    def begin_step(self, follows: bool, unseen: set[Hashable]) -> None:
        """`follows`: the step before was the last one read. `unseen`: written by kernels that were not dumped."""
        weights = {source: spec for source, spec in self._now.items() if isinstance(source, Weight)}
        self._last_step = {source: spec for source, spec in weights.items() if follows and source not in self._unseen}
        self._now, self._writers, self._unseen = {}, {}, unseen

    def recall(self, source: Hashable) -> TensorSpec | None:
        spec = None if source in self._unseen else self._now.get(source)
        return spec and replace(spec)

    def recall_before(self, source: Hashable, writer: str, lasts: bool) -> TensorSpec | None:
        """`lasts`: nothing outside the graph changes it between two runs. One step's folder may hold several."""
        repeats = self._writers.get(source) == writer
        self._writers[source] = writer
        if not lasts:
            return None if repeats else self.recall(source)
        spec = None if source in self._unseen else self._now.get(source) or self._last_step.get(source)
        return spec and replace(spec)

    def note(self, source: Hashable | None, spec: TensorSpec, is_new: bool) -> None:
        known = None if is_new else self._now.get(source)
        spec.identity = known.identity if known else next(self._numbers)
        if known:
            self._writers.pop(source, None)
        if source is not None:
            self._now[source] = spec

    def has_doubtful_shape(self, call: Call) -> bool:
        """On the CPU a Reshape's result is dumped in the shape of its input, and stays so for those that read it."""
        shapes = [spec.shape for spec in tensor_specs(call.args)]
        if operation(call.api) == "reshape" and shapes[:1] == [spec.shape for spec in tensor_specs(call.outputs)]:
            self._reshaped.update(shapes[:1])
        return not self._reshaped.isdisjoint(shapes)

    def forget_all_but_weights(self) -> None:
        """After a write to a tensor of which any other may be a view."""
        self._now = {source: spec for source, spec in self._now.items() if isinstance(source, Weight)}


def call_of(launch: Launch, node: Node | None, tensors: Tensors, memory: Memory) -> Call:
    """It has no name yet."""
    call = Call("", f"Primitive.{launch.primitive}")
    operands = _operands(launch, node)
    inputs = [_input(launch, slot, operand, tensors, memory) for slot, operand in enumerate(operands)]
    outputs = _outputs(launch, node, tensors)
    written = [at for at in _written(launch, node) if at < len(inputs) and isinstance(inputs[at], TensorSpec)]
    afterwards = [inputs[at] for at in written]
    for at in written:
        inputs[at] = _before_update(call, launch, operands, inputs[at], at, memory)

    if any(not isinstance(operands[at].source, Weight) for at in written):
        memory.forget_all_but_weights()
    for at, (operand, value) in enumerate(zip(operands, inputs, strict=True)):
        if at not in written and isinstance(value, TensorSpec):
            memory.note(operand.source, value, is_new=False)
    for at, spec in zip(written, afterwards, strict=True):
        memory.note(operands[at].source, spec, is_new=True)
    for slot, spec in enumerate(outputs):
        if isinstance(spec, TensorSpec):
            memory.note(node and (node.source, slot), spec, is_new=True)

    if written:  # the kernel's own outputs repeat these, or were never written
        returned = outputs if call.api in WRITTEN and call.api not in OPTIMIZER_KERNELS else []
        outputs = [*returned, *afterwards]
    call.outputs = tuple(outputs) if launch.outputs or written else None
    _arrange(call, launch, node, inputs)
    call.problem = _problem(call, launch, node) or call.problem
    if node is None and memory.has_doubtful_shape(call):
        call.problem = f"its files may have the shape from before a Reshape; the true one is in {_NO_GRAPH}"
    return call


def _operands(launch: Launch, node: Node | None) -> list[Operand]:
    """An attribute is a number even where the graph has made a tensor of it. Without the graph all else is a tensor."""
    unknown = Operand(None, UNKNOWN, Form(), is_tuple=False)
    operands = list(node.operands) if node else [unknown] * (max(launch.inputs, default=-1) + 1)
    signature = kernel_signature(launch.primitive)
    if launch.primitive not in _TAKE_A_LIST and not (node and "dyn_input_sizes" in node.attributes):
        for slot, name in enumerate(list(signature.our_names)[: len(operands)]):
            if name not in signature.positional or name in ENUMERATIONS:
                operands[slot] = operands[slot]._replace(form=None)
    return operands


def _input(launch: Launch, slot: int, operand: Operand, tensors: Tensors, memory: Memory) -> Value:
    dumped = launch.inputs.get(slot)
    if operand.form is None:
        # The graph's text rounds a float to six digits, and the table of statistics an integer too.
        is_better = dumped and (dumped.file or operand.constant is UNKNOWN)
        value = tensors.value(dumped, operand.is_tuple) if dumped and is_better else UNKNOWN
        return operand.constant if value is UNKNOWN else value
    is_index_list = isinstance(operand.constant, tuple) and operand.form.dtype == "int64"
    if dumped and (dumped.file or not is_index_list):
        return tensors.spec(dumped, operand.form) or UNKNOWN
    if operand.constant is not UNKNOWN:  # one that the kernel reads when it is built, as a shape
        return operand.constant
    return memory.recall(operand.source) or _undumped(operand.form)


def _undumped(form: Form) -> Value:
    return UNKNOWN if form.dtype is None or form.shape is None else TensorSpec(form.dtype, form.shape)


def _outputs(launch: Launch, node: Node | None, tensors: Tensors) -> list[Value]:
    forms = dict(enumerate(node.results if node else ()))
    outputs = []
    for slot in range(max([*forms, *launch.outputs], default=-1) + 1):
        if dumped := launch.outputs.get(slot):
            outputs.append(tensors.spec(dumped, forms.get(slot)) or UNKNOWN)
        else:
            outputs.append(_undumped(forms[slot]) if slot in forms else UNKNOWN)
    # A kernel need not write a gradient that nothing reads.
    unread = node.unread if node and "Grad" in launch.primitive else ()
    has_files = any(dumped.file for dumped in launch.tensors)
    for slot in unread if len(unread) < len(outputs) and unread else UNWRITTEN_OUTPUTS.get(launch.primitive, ()):
        if slot < len(outputs) and isinstance(spec := outputs[slot], TensorSpec):
            outputs[slot] = TensorSpec(spec.dtype, (0,) if has_files else spec.shape)
    return outputs


def _written(launch: Launch, node: Node | None) -> list[int]:
    if positions := WRITTEN.get(f"Primitive.{launch.primitive}"):
        return list(positions)
    writes = node.writes_first if node else launch.primitive.startswith(WRITING)
    return [0] if writes else []


def _before_update(
    call: Call, launch: Launch, operands: list[Operand], after: TensorSpec, position: int, memory: Memory
) -> Value:
    """None where it is lost and the Primitive's row can do without it."""
    # A script may clear an accumulator between two runs of the graph, but leaves counters and optimizers alone.
    is_counter = "int" in after.dtype or all(operand.source is None for operand in operands[1:])
    before = memory.recall_before(operands[position].source, launch.name, lasts=call.api in WRITTEN or is_counter)
    if before and (before.dtype, before.shape) == (after.dtype, after.shape):
        return before
    if after.data_name is None:
        return TensorSpec(after.dtype, after.shape)  # a replay makes up its values anyway
    if has_trait(call.api, Trait.OVERWRITES):
        return replace(after)
    if not (launch.primitive in _ACCUMULATING or (call.api in OPTIMIZER_KERNELS and position > 0)):
        call.problem = _ONLY_AFTERWARDS
    return None


def _arrange(call: Call, launch: Launch, node: Node | None, inputs: list[Value]) -> None:
    """Into the arguments and attributes that the Primitive has in Python."""
    signature, attributes = kernel_signature(launch.primitive), node.attributes if node else {}
    values = list(_with_lists(inputs, attributes.get("dyn_input_sizes"), launch.primitive))
    names = list(signature.our_names)
    dropped = signature.positional[len(values) :]
    if dropped in (["dtype"], ["constant_value"]):  # that of a Cast, and that of a padding which needs none
        values.append(UNKNOWN if dropped == ["dtype"] else None)
    result = next(iter(tensor_specs(call.outputs)), None)
    for at, (name, value) in enumerate(zip(names, values, strict=False)):
        values[at] = _decoded(name, value, result)
    arguments = len(signature.positional) if names else len(values)
    call.args = tuple(values[:arguments])
    call.kwargs = dict(zip(names[arguments:], values[arguments:], strict=False))
    for name in names[max(arguments, len(values)) :]:
        value = attributes.get(name, attributes.get("format", UNKNOWN) if name == "data_format" else UNKNOWN)
        if value is not UNKNOWN:
            call.kwargs[name] = _decoded(name, value, result)
    call.kwargs = signature.renamed(call.kwargs)
    if "Pool" in launch.primitive:
        call.kwargs |= _plane_sizes(call.kwargs)
    if names and not arguments <= len(values) <= len(names):
        call.problem = f"the dump has {len(values)} inputs of this kernel, which do not fit the Primitive of its name"


def _plane_sizes(attributes: dict[str, Value]) -> dict[str, Value]:
    """A graph gives a window's sizes for all four axes, and the Primitive takes those of the plane."""
    plane = slice(1, 3) if attributes.get("data_format") == "NHWC" else slice(2, 4)
    sizes = ((name, attributes.get(name)) for name in ("kernel_size", "strides"))
    return {name: value[plane] for name, value in sizes if isinstance(value, tuple) and len(value) == 4}


def _with_lists(inputs: list[Value], lengths: Value, primitive: str) -> Iterator[Value]:
    """A graph spreads a list of tensors over several inputs. A length of -1 stands for an input that is no list."""
    if not (isinstance(lengths, tuple) and all(type(length) is int for length in lengths)):
        lengths = (sum(isinstance(value, TensorSpec) for value in inputs),) if primitive in _TAKE_A_LIST else ()
    rest = iter(inputs)
    for length in lengths:
        yield from islice(rest, 1) if length < 0 else [tuple(islice(rest, min(length, len(inputs))))]
    yield from rest


def _decoded(name: str, value: Value, result: TensorSpec | None) -> Value:
    if name in DTYPE_PARAMETERS and value is not None:
        return DType(result.dtype) if result else UNKNOWN  # the numbers of dtypes differ between versions
    if name in ENUMERATIONS and type(value) is int:
        return ENUMERATIONS[name].get(value, UNKNOWN)
    return value.lower() if name == "pad_mode" and isinstance(value, str) else value


def _problem(call: Call, launch: Launch, node: Node | None) -> str | None:
    if problem := next(filter(None, map(layout_problem, launch.tensors)), None):
        return problem
    given = tensor_specs(call.args)
    if not launch.inputs and (given or node is None) and all(not s.data_name and s.max is None for s in given):
        return "the dump holds no inputs of this kernel, as with input_output 2, or on the CPU after a branch"
    if UNKNOWN in (*call.args, *call.kwargs.values(), *(call.outputs or ())):
        lost = "an input or output of this kernel is missing or unreadable"
        return lost if node else f"{lost}; its constants are in {_NO_GRAPH}"
    return None
