"""What is particular to torch_npu: its storage formats, and the work that it hands to the host."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch_npu

from checker.devices.autograd import TorchExecution
from checker.devices.base import RAN_ON_HOST, Gradients, Placement
from checker.frameworks.pytorch import npu_format
from checker.inputs.layouts import axis_order, inverse


class Npu:
    def __init__(self) -> None:
        self.fallbacks = 0  # operators that have run on the host for want of a kernel
        self._formats_by_default = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"
        # torch_npu warns of a fallback once for each process, but fetches the operands this way every time.
        self._library = torch.library.Library("aten", "IMPL")
        self._library.impl("_to_cpu", self._to_host, "PrivateUse1")

    def _to_host(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.fallbacks += 1
        return [tensor.cpu() for tensor in tensors]

    def allow_formats(self, needed: bool) -> None:
        """A 910B has them off unless the training turned them on, and other operators then take other kernels too."""
        torch_npu.npu.config.allow_internal_format = needed or self._formats_by_default

    def in_format(self, tensor: torch.Tensor, placement: Placement, device: torch.device) -> torch.Tensor:
        """The format is that of the memory, of which the tensor may be a transposed view."""
        order = axis_order(placement.strides) if placement.strides else list(range(tensor.dim()))
        stored = torch_npu.npu_format_cast(tensor.permute(order).contiguous().to(device), placement.npu_format)
        return stored.permute(inverse(order)) if placement.strides else stored

    def execution(self, placements: Mapping[int, Placement], *parts: Any) -> TorchExecution:
        """`parts` are those of a TorchExecution."""
        return _NpuExecution(self, placements, *parts)


class _NpuExecution(TorchExecution):
    def __init__(self, npu: Npu, placements: Mapping[int, Placement], *parts: Any) -> None:
        super().__init__(*parts)
        self._npu = npu
        for at, placement in placements.items():
            if placement.npu_format and placement.npu_format != npu_format(self._given[at]):
                self.notes.append(f"input tensor {at} could not be given its recorded format ({placement.npu_format})")

    def forward(self) -> list[Any]:
        with self._noting_fallbacks("forward"):
            return super().forward()

    def backward(self, incoming: Gradients) -> Gradients:
        with self._noting_fallbacks("backward"):
            return super().backward(incoming)

    @contextmanager
    def _noting_fallbacks(self, direction: str) -> Iterator[None]:
        before = self._npu.fallbacks
        yield
        if self._npu.fallbacks > before and (note := RAN_ON_HOST.format(direction)) not in self.notes:
            self.notes.append(note)
