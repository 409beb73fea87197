"""MindSpore on the CPU or an Ascend NPU, in PyNative mode."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import mindspore as ms
import numpy as np
import torch
from mindspore import mint
from mindspore.common import np_dtype

from bench_functions.api import Api, Arguments
from bench_functions.counterparts import to_mindspore
from bench_functions.trees import leaves
from bench_functions.written import giving_written
from checker.devices.base import RAN_ON_HOST, DeviceCall, Execution, Gradients, Skip, writes_arguments
from checker.devices.guards import Guards
from checker.devices.host import cann_versions, kernel_variables, processor_name
from checker.devices.messages import gist, refusal
from checker.devices.resolve import NAMESPACES, resolve
from checker.errors import DeviceError
from checker.inputs.layouts import axis_order, inverse
from checker.records import Environment, SkipReason
from checker.scoring.precision import dtype_name

_NUMPY_BFLOAT16 = getattr(np_dtype, "bfloat16", None)  # there only under the NumPy that MindSpore was built for


def plain_argument(value: Any) -> Any:
    """A leaf that is no tensor."""
    if not isinstance(value, torch.dtype):
        return value
    name = "bool_" if value == torch.bool else dtype_name(value)
    if not hasattr(ms, name):
        raise Skip(SkipReason.NO_KERNEL, f"MindSpore has no dtype {name}")
    return getattr(ms, name)


def _upload(tensor: torch.Tensor) -> Any:
    """A copy, as a view with the same order of axes and gaps."""
    if tensor.is_contiguous():
        return hand_over(tensor.clone())
    guards = Guards(tensor)
    return _view(hand_over(guards.view(guards.buffer(tensor)).as_strided((guards.span,), (1,))), guards)


def hand_over(tensor: torch.Tensor) -> Any:
    """On the CPU the result shares the tensor's memory."""
    if not _keeps_bits(tensor.dtype):
        result = ms.Tensor(tensor.float().numpy(), dtype=plain_argument(tensor.dtype))
    elif tensor.dtype == torch.bfloat16:
        result = ms.Tensor.from_numpy(tensor.view(torch.int16).numpy().view(_NUMPY_BFLOAT16))
    else:
        result = ms.Tensor.from_numpy(tensor.numpy())
    # Left on the host, it would be moved by most operators, but `copy_` would then launch no kernel.
    return result.move_to("Ascend") if _on_ascend() else result


def _keeps_bits(dtype: torch.dtype) -> bool:
    """A dtype that NumPy lacks travels as float32."""
    if dtype == torch.bfloat16:
        return _NUMPY_BFLOAT16 is not None
    return not dtype.is_floating_point or dtype.itemsize > 1


@cache
def _on_ascend() -> bool:
    """Ask only once the device has been set."""
    return ms.get_context("device_target") == "Ascend"


def _view(span: Any, guards: Guards) -> Any:
    """Of the memory that a tensor spans, without its margins."""
    if guards.span > guards.shape.numel():
        return mint.squeeze(mint.narrow(span.reshape((*guards.shape, -1)), -1, 0, 1), -1)
    order = axis_order(guards.strides)
    packed = span.reshape(tuple(guards.shape[axis] for axis in order))
    return packed if order == sorted(order) else mint.permute(packed, tuple(inverse(order)))


def download(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.array(value.astype(np.float32) if value.dtype.kind == "V" else value))
    if not isinstance(value, ms.Tensor):
        return value.item() if isinstance(value, np.generic) else value
    if value.dtype == ms.bfloat16 and not _keeps_bits(torch.bfloat16):
        return download(value.float()).bfloat16()
    array = np.require(value.asnumpy(), requirements=("C", "W"))
    if value.dtype == ms.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@dataclass
class _MindSporeExecution:
    _function: Callable[..., Any]
    _arguments: Arguments
    _leaves: list[Any]
    _wanted: Sequence[int]
    _writes: bool
    _buffers: list[tuple[Guards, Any]]
    notes: list[str] = field(default_factory=list)

    def forward(self) -> list[Any]:
        if self._wanted:
            _, self._pull = ms.vjp(self._call, *(self._leaves[at] for at in self._wanted))
        else:
            self._call()
        tensors = [output for output in self._results if isinstance(output, ms.Tensor)]
        if _on_ascend() and self._leaves and tensors and all(str(output.device).lower() == "cpu" for output in tensors):
            self.notes = [RAN_ON_HOST.format("forward")]
        self._outputs = [download(output) for output in self._results]
        return self._outputs

    def _call(self, *variables: Any) -> Any:
        self._given = list(self._leaves)
        for at, variable in zip(self._wanted, variables, strict=True):
            self._given[at] = variable * 1 if self._writes else variable  # autograd refuses to write to a leaf
        call = self._arguments.with_tensors(self._given, plain_argument)
        result = self._function(*call.args, **call.kwargs)
        self._results = leaves(call.args[0] if result is None and self._writes and call.args else result)
        self._differentiable = [
            at
            for at, output in enumerate(self._results)
            if isinstance(output, ms.Tensor) and (output.is_floating_point() or output.is_complex())
        ]
        outputs = tuple(self._results[at] for at in self._differentiable)
        return outputs[0] if len(outputs) == 1 else outputs

    def backward(self, incoming: Gradients) -> Gradients:
        seeds = []
        for at in self._differentiable:
            gradient, output = incoming[at] if at < len(incoming) else None, self._outputs[at]
            seeds.append(_upload(torch.zeros_like(output) if gradient is None else gradient.to(output.dtype)))
        found = dict(zip(self._wanted, self._pull(*seeds), strict=True)) if seeds else {}
        return [download(found.get(at)) for at in range(len(self._leaves))]

    def arguments_after(self) -> list[torch.Tensor]:
        return [download(tensor) for tensor in (self._given if self._writes else self._leaves)]

    def guards_intact(self) -> bool:
        return all(guards.intact(download(buffer)) for guards, buffer in self._buffers)


class MindSporeDevice:
    shares_bench_kernels = False

    def __init__(self, kind: str, index: int) -> None:
        versions, name = {"mindspore": ms.__version__}, processor_name()
        if kind == "cuda":
            raise DeviceError("MindSpore runs on cpu and npu; to replay on a GPU add --target pytorch")
        if kind == "npu":
            ascend = ms.device_context.ascend
            if not ascend.is_available() or index >= ascend.device_count():
                raise DeviceError(f"MindSpore {ms.__version__} finds no Ascend device {index}; is set_env.sh sourced?")
            ms.set_device("Ascend", index)
            name, versions = ms.hal.get_device_name(index), versions | cann_versions()
        else:
            ms.set_device("CPU")
            # There is a worker for each core, and MindSpore's idle threads spin.
            ms.device_context.cpu.op_tuning.threads_num(1)
            ms.runtime.dispatch_threads_num(1)
        ms.runtime.launch_blocking()  # or an error surfaces in the next, unrelated call
        probe = ms.Tensor(np.ones((2, 2), np.float32))
        with suppress(SystemError):  # under NumPy 2 the first such call of a process fails
            probe.permute(1, 0)
        mint.neg(probe).asnumpy()
        self.environment = Environment("mindspore", kind, name, versions, kernel_variables())

    def prepare(self, call: DeviceCall) -> Execution:
        api, arguments = call.api, call.arguments
        if self.environment.device == "cpu" and call.begins_case:
            ms.ms_memory_recycle()  # the CPU's scatter keeps the mode of an earlier call (docs/reference/findings.md)
        function, uploaded, buffers = self._function(call.framework, call.name, api, arguments), [], []
        for tensor in arguments.tensors:
            if call.guarded and tensor.numel() > 1 and _keeps_bits(tensor.dtype):
                guards = Guards(tensor)
                buffers.append((guards, hand_over(guards.buffer(tensor))))
                uploaded.append(_view(mint.narrow(buffers[-1][1], 0, guards.margin, guards.span), guards))
            elif call.lent and tensor.is_contiguous():
                uploaded.append(hand_over(tensor))
            else:
                uploaded.append(_upload(tensor))
        tensors, writes = [self._adapted(tensor) for tensor in uploaded], writes_arguments(api, arguments)
        return _MindSporeExecution(function, arguments, tensors, call.wanted, writes, buffers)

    def _adapted(self, tensor: Any) -> Any:
        return tensor

    def _function(self, framework: str, name: str, api: Api, arguments: Arguments) -> Callable[..., Any]:
        if framework != "mindspore":
            return _counterpart(name, arguments)
        function = resolve(name, api, NAMESPACES["mindspore"])
        if name.startswith("Primitive.") and isinstance(function, type):
            function = partial(_call_primitive, function)
        return giving_written(name, function)


def _call_primitive(primitive: type, /, *args: Any, **kwargs: Any) -> Any:
    """Keywords are the constructor's attributes, or else the call's own."""
    names = inspect.signature(primitive.__init__).parameters  # type: ignore[misc]
    attributes = {name: kwargs.pop(name) for name in list(kwargs) if name in names}
    return primitive(**attributes)(*args, **kwargs)


def _counterpart(name: str, arguments: Arguments) -> Callable[..., Any]:
    """A function of the PyTorch call's arguments that makes the matching MindSpore call."""
    translated = to_mindspore(name, arguments)
    if translated is None:
        raise Skip(SkipReason.NO_COUNTERPART, f"MindSpore has no counterpart of {name}")
    target, theirs = translated
    function = resolve(target, None, NAMESPACES["mindspore"])
    positions = {id(tensor): at for at, tensor in enumerate(arguments.tensors)}

    def call(*args: Any, **kwargs: Any) -> Any:
        ours = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, ms.Tensor)]
        tensors = [ours[positions[id(t)]] if id(t) in positions else _upload(t) for t in theirs.tensors]
        given = theirs.with_tensors(tensors, plain_argument)
        try:
            return function(*given.args, **given.kwargs)
        except (TypeError, ValueError) as error:
            if refusal(error):
                raise
            raise Skip(SkipReason.NO_COUNTERPART, f"{target} refuses these arguments: {gist(error)}") from error

    return call
