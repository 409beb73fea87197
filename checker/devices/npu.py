"""What is particular to torch_npu: its storage formats, and the work that it hands to the host."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch_npu

from checker.devices.autograd import TorchExecution
from checker.devices.base import RAN_ON_HOST, Gradients, Placement
from checker.frameworks.pytorch import npu_format
from checker.inputs.layouts import axis_order, inverse
from checker.scoring.precision import is_inexact

_BACKENDS = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)


class Npu:
    def __init__(self) -> None:
        self._formats_by_default = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"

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
        return _NpuExecution(placements, *parts)


class _NpuExecution(TorchExecution):
    def __init__(self, placements: Mapping[int, Placement], *parts: Any) -> None:
        super().__init__(*parts)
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
        # Some kernels read their lengths or indices on the host, and do the work itself on the device.
        has_values = any(is_inexact(tensor) for tensor in self._given)
        fetched = came_back = False

        def on_transfer(source: torch.Tensor) -> None:
            nonlocal fetched, came_back
            came_back |= fetched and source.is_cpu
            fetched |= not source.is_cpu and (is_inexact(source) or not has_values)

        with _watching_transfers(on_transfer):
            yield
        if came_back and (note := RAN_ON_HOST.format(direction)) not in self.notes:
            self.notes.append(note)


@contextmanager
def _watching_transfers(on_transfer: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Reports the source of each copy to or from the host, also of those inside a kernel.

    torch_npu warns of work on the host only once for each process, and for some kernels not at all.
    """

    def copy(keys: torch.DispatchKeySet, target: torch.Tensor, source: Any, *rest: Any) -> torch.Tensor:
        if not isinstance(source, torch.Tensor):  # Python is given a wrapped scalar as a number
            source = torch.from_numpy(np.array(source))
        if source.is_cpu != target.is_cpu:
            on_transfer(source)
        return torch.ops.aten.copy_.default.redispatch(keys & _BACKENDS, target, source, *rest)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("copy_", copy, "BackendSelect", with_keyset=True)  # no caller switches this key off
        yield
