"""MindSpore on the CPU or an Ascend NPU, in PyNative mode."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
import torch
from mindspore import mint

from bench_functions.api import Api, Arguments
from bench_functions.counterparts import to_mindspore
from bench_functions.trees import leaves
from checker.devices.base import Execution, Gradients, Skip, writes_arguments
from checker.devices.host import cann_versions, processor_name
from checker.devices.resolve import NAMESPACES, resolve
from checker.errors import DeviceError
from checker.inputs.layouts import axis_order, inverse, spaced
from checker.records import Environment, SkipReason
from checker.scoring.precision import dtype_name

_NO_KERNEL = re.compile(
    r"The kernel \w+ unregistered|Create kernelmod for op \w+ failed|Not found op \w+ on device"
    r"|is not supported on this device|Unsupported op \[|Not implement exception|bprop not defined"
    r"|Unsupported data type|does not support this kernel data type|must be a type of|KernelMod Init Failed"
    r"|There is no branch to go|should not come here for"
    r"|(?i:not supported|not support\b|only supports?\b|is not implemented)"
)


def _argument(value: Any) -> Any:
    """A leaf that is no tensor."""
    if not isinstance(value, torch.dtype):
        return value
    name = "bool_" if value == torch.bool else dtype_name(value)
    if not hasattr(ms, name):
        raise Skip(SkipReason.NO_KERNEL, f"MindSpore has no dtype {name}")
    return getattr(ms, name)


def _upload(tensor: torch.Tensor) -> Any:
    """A copy, as a view with the same order of axes and gaps."""
    if not tensor.is_contiguous():
        order = axis_order(tensor.stride())
        base = tensor.permute(order)
        if base.is_contiguous():
            return mint.permute(_upload(base), tuple(inverse(order)))
        return mint.squeeze(mint.narrow(_upload(spaced(tensor)), -1, 0, 1), -1)
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        return ms.Tensor(tensor.float().numpy(), dtype=_argument(tensor.dtype))  # NumPy lacks these dtypes
    return ms.Tensor.from_numpy(tensor.clone().numpy())


def _download(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.array(value.astype(np.float32) if value.dtype.kind == "V" else value))
    if not isinstance(value, ms.Tensor):
        return value.item() if isinstance(value, np.generic) else value
    if value.dtype == ms.bfloat16:
        return _download(value.float()).bfloat16()
    return torch.from_numpy(np.require(value.asnumpy(), requirements=("C", "W")))


class _MindSporeExecution:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        uploaded: list[Any],
        wanted: Sequence[int],
        writes: bool,
    ) -> None:
        self._leaves, self._wanted = uploaded, wanted
        self._results: list[Any] = []
        self._differentiable: list[int] = []

        def call(*variables: Any) -> Any:
            tensors = list(uploaded)
            for at, variable in zip(wanted, variables, strict=True):
                tensors[at] = variable * 1 if writes else variable  # autograd refuses to write to a leaf
            given = arguments.with_tensors(tensors, _argument)
            result = function(*given.args, **given.kwargs)
            self._results = leaves(given.args[0] if result is None and writes and given.args else result)
            self._differentiable = [
                at
                for at, output in enumerate(self._results)
                if isinstance(output, ms.Tensor) and (output.is_floating_point() or output.is_complex())
            ]
            outputs = tuple(self._results[at] for at in self._differentiable)
            return outputs[0] if len(outputs) == 1 else outputs

        if wanted:
            _, self._pull = ms.vjp(call, *(uploaded[at] for at in wanted))
        else:
            call()
        self.outputs = [_download(output) for output in self._results]

    def backward(self, incoming: Gradients) -> Gradients:
        seeds = []
        for at in self._differentiable:
            gradient, output = incoming[at] if at < len(incoming) else None, self.outputs[at]
            seeds.append(_upload(torch.zeros_like(output) if gradient is None else gradient.to(output.dtype)))
        found = dict(zip(self._wanted, self._pull(*seeds), strict=True)) if seeds else {}
        return [_download(found.get(at)) for at in range(len(self._leaves))]

    def arguments_after(self) -> list[torch.Tensor]:
        return [_download(leaf) for leaf in self._leaves]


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
        self.environment = Environment("mindspore", kind, name, versions)

    def forward(self, framework: str, name: str, api: Api, arguments: Arguments, wanted: Sequence[int]) -> Execution:
        ms.ms_memory_recycle()  # some kernels keep state from an earlier call
        writes, tensors = writes_arguments(api, arguments), arguments.tensors
        function = self._function(framework, name, api, arguments)
        return _MindSporeExecution(function, arguments, [self._tensor(t) for t in tensors], wanted, writes)

    def _tensor(self, tensor: torch.Tensor) -> Any:
        return _upload(tensor)

    def _function(self, framework: str, name: str, api: Api, arguments: Arguments) -> Callable[..., Any]:
        if framework != "mindspore":
            return _counterpart(name, arguments)
        function = resolve(name, api, NAMESPACES["mindspore"])
        if name.startswith("Primitive.") and isinstance(function, type):
            return partial(_call_primitive, function)
        return function

    def skip_reason(self, error: Exception) -> SkipReason | None:
        return SkipReason.NO_KERNEL if _NO_KERNEL.search(str(error)) else None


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
        given = theirs.with_tensors(tensors, _argument)
        try:
            return function(*given.args, **given.kwargs)
        except (TypeError, ValueError) as error:
            if _NO_KERNEL.search(str(error)):
                raise
            raise Skip(SkipReason.NO_COUNTERPART, f"{target} refuses these arguments: {error}") from error

    return call
