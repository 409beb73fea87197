"""Guard values around and between a tensor's elements, which show a kernel that reads or writes outside it."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from checker.scoring.blocks import bits

_MARGIN_BYTES = 512  # keeps the alignment that allocators give, on which kernels choose their path
# Signalling NaNs: reading one spoils the result, and any arithmetic on one changes its bits.
_PATTERNS = {torch.float16: 0x7D00, torch.bfloat16: 0x7FA0, torch.float32: 0x7FA00000, torch.float64: 0x7FF4 << 48}
_ALLOCATORS = (torch.empty, torch.empty_like, torch.Tensor.new_empty)


class Guards:
    """The layout of a tensor inside a flat, guarded buffer."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.strides, self.dtype = tensor.shape, tensor.stride(), tensor.dtype
        self.margin = _MARGIN_BYTES // tensor.dtype.itemsize
        extents = (size * stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
        self.span = max(extents, default=1) if tensor.numel() else 0
        self._has_gaps = self.span > tensor.numel()
        self._pattern = _PATTERNS.get(tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype, 1)

    def buffer(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """On the CPU. Without a tensor, its place holds the guard value too."""
        buffer = torch.empty(self.span + 2 * self.margin, dtype=self.dtype)
        for part in (buffer,) if self._has_gaps or tensor is None else self._margins(buffer):
            bits(part)[...] = self._pattern
        if tensor is not None:
            self.view(buffer).copy_(tensor)
        return buffer

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.as_strided(self.shape, self.strides, self.margin)

    def intact(self, buffer: torch.Tensor) -> bool:
        """`buffer` is on the CPU."""
        if not self._has_gaps:
            return all((bits(part) == self._pattern).all() for part in self._margins(buffer))
        buffer = buffer.clone()
        bits(self.view(buffer))[...] = self._pattern
        return bool((bits(buffer) == self._pattern).all())

    def _margins(self, buffer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return buffer[: self.margin], buffer[self.margin + self.span :]


class GuardedAllocations(TorchFunctionMode):
    """Guards what a kernel's Python wrapper allocates for it, as those of Triton kernels do for their outputs."""

    def __init__(self, buffers: list[tuple[Guards, torch.Tensor]]) -> None:
        super().__init__()
        self.buffers = buffers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (
            func not in _ALLOCATORS
            or result.requires_grad
            or not result.numel()
            or (kwargs or {}).get("out") is not None
        ):
            return result
        with torch.device("cpu"):
            guards = Guards(result)
            self.buffers.append((guards, guards.buffer(None).to(result.device)))
        return guards.view(self.buffers[-1][1]).detach()
