"""PyTorch on the CPU, a CUDA GPU or, through torch_npu, an Ascend NPU."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

from bench_functions.written import giving_written
from checker.devices.autograd import TorchExecution, strided_copy
from checker.devices.base import DeviceCall, Execution, Placement, Skip, writes_arguments
from checker.devices.guards import GuardedAllocations, Guards
from checker.devices.host import cann_versions, kernel_variables, processor_name
from checker.devices.resolve import NAMESPACES, resolve
from checker.errors import DeviceError
from checker.records import Environment, SkipReason

_PLAIN = Placement()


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
        self._npu = import_module("checker.devices.npu").Npu() if kind == "npu" else None
        self.environment = Environment("pytorch", kind, name, versions, kernel_variables())

    def prepare(self, call: DeviceCall) -> Execution:
        api, arguments = call.api, call.arguments
        if call.framework == "mindspore":  # the reference is the call's translation to PyTorch
            function = api.reference
        elif call.name.startswith("NPU.") and not self._npu:
            raise Skip(SkipReason.NO_KERNEL, "torch_npu operators run only on an NPU")
        else:
            function = giving_written(call.name, resolve(call.name, api, NAMESPACES["pytorch"]))
        surroundings: list[Any] = [] if self._device.type == "cpu" else [self._device]
        buffers: list[tuple[Guards, torch.Tensor]] = []
        if call.guarded and api.path:  # torch's own functions allocate out of sight
            surroundings.append(GuardedAllocations(buffers))

        def surrounded(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for surrounding in surroundings:
                    stack.enter_context(surrounding)
                return function(*args, **kwargs)

        if self._npu:
            self._npu.allow_formats(any(placement.npu_format for placement in call.placements.values()))
        copies = [
            tensor
            if call.lent and self._device.type == "cpu" and tensor.is_contiguous()
            else self._copy(tensor, call.placements.get(at, _PLAIN), buffers if call.guarded else None)
            for at, tensor in enumerate(arguments.tensors)
        ]
        parts = surrounded, arguments.with_tensors(copies), call.wanted, writes_arguments(api, arguments), buffers
        return self._npu.execution(call.placements, *parts) if self._npu else TorchExecution(*parts)

    def _copy(
        self, tensor: torch.Tensor, placement: Placement, buffers: list[tuple[Guards, torch.Tensor]] | None
    ) -> torch.Tensor:
        """With `buffers`, among guard values."""
        if self._npu and placement.npu_format:
            return self._npu.in_format(tensor, placement, self._device)
        device = torch.device("cpu") if placement.on_host else self._device
        if buffers is None:
            return strided_copy(tensor, device)
        guards = Guards(tensor)
        buffers.append((guards, guards.buffer(tensor).to(device)))
        return guards.view(buffers[-1][1])
