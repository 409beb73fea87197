"""PyTorch on the CPU, a CUDA GPU or, through torch_npu, an Ascend NPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

from bench_functions.api import Api, Arguments
from checker.devices.autograd import TorchExecution, strided_copy
from checker.devices.base import Execution, Skip, writes_arguments
from checker.devices.guards import GuardedAllocations, Guards
from checker.devices.host import cann_versions, processor_name
from checker.devices.resolve import NAMESPACES, resolve
from checker.errors import DeviceError
from checker.records import Environment, SkipReason


class PyTorchDevice:
    def __init__(self, kind: str, index: int) -> None:
        self.shares_bench_kernels = kind == "cpu"
        versions, name = {"torch": str(torch.__version__)}, processor_name()
        if kind == "npu":
            versions |= {"torch_npu": import_module("torch_npu").__version__, **cann_versions()}
        if kind != "cpu":
            backend = getattr(torch, kind)
            if not backend.is_available() or index >= backend.device_count():
                raise DeviceError(f"torch {torch.__version__} finds no {kind} device {index}")
            backend.set_device(index)
            name = backend.get_device_name(index)
        if kind == "cuda":
            versions["cuda"] = str(torch.version.cuda)
        self._device = torch.device("cpu") if kind == "cpu" else torch.device(kind, index)
        torch.ones(1, device=self._device).cpu()
        self.environment = Environment("pytorch", kind, name, versions)

    def prepare(
        self, framework: str, name: str, api: Api, arguments: Arguments, wanted: Sequence[int], guarded: bool
    ) -> Execution:
        if framework == "mindspore":  # the reference is the call's translation to PyTorch
            function = api.reference
        elif name.startswith("NPU.") and self._device.type != "npu":
            raise Skip(SkipReason.NO_KERNEL, "torch_npu operators run only on an NPU")
        else:
            function = resolve(name, api, NAMESPACES["pytorch"])
        surroundings: list[Any] = [] if self._device.type == "cpu" else [self._device]
        buffers: list[tuple[Guards, torch.Tensor]] = []
        if guarded:
            for tensor in arguments.tensors:
                guards = Guards(tensor)
                buffers.append((guards, guards.buffer(tensor).to(self._device)))
            copies = [guards.view(buffer) for guards, buffer in buffers]
            if api.path:  # torch's own functions allocate out of sight
                surroundings.append(GuardedAllocations(buffers))
        else:
            copies = [strided_copy(tensor, self._device) for tensor in arguments.tensors]

        def call(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for surrounding in surroundings:
                    stack.enter_context(surrounding)
                return function(*args, **kwargs)

        return TorchExecution(call, arguments.with_tensors(copies), wanted, writes_arguments(api, arguments), buffers)
