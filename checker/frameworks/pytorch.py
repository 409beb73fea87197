"""PyTorch, on any device."""

import ctypes
import math
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from checker.frameworks.base import Framework
from checker.frameworks.statistics import OnDevice, Pending, Statistics, of_array

_ONES = np.ones(1 << 15, np.float32)
_MEMORY = ctypes.c_char * (1 << 48)  # one type for all sizes, since ctypes keeps each type for ever
_PIECE = 1 << 18  # elements for each thread
_NATIVE_FLOATS = (torch.float32, torch.float64)
_NATIVE_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_CRC_BYTES, _ONE_THREADS_BYTES = 1 << 13, 1 << 18  # up to these sizes, zlib and then NumPy are the fastest
_ND = 2
_ROW_FORMATS = (0, 1, _ND, 27, 30)  # CANN's NCHW, NHWC, ND, NDHWC and NCDHW


class PyTorch(Framework):
    name = "pytorch"
    tensor_type = torch.Tensor
    module_type = torch.nn.Module

    def dtype_name(self, tensor: torch.Tensor) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def requires_grad(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def rank(self) -> int | None:
        distributed = torch.distributed
        return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None

    def world_size(self) -> int:
        return torch.distributed.get_world_size()

    def outside_graphs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compiler.disable(function)

    def no_grad(self) -> AbstractContextManager:
        return torch.no_grad()

    def to_numpy(self, tensor: torch.Tensor) -> np.ndarray:
        tensor = local(tensor)
        narrow = tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16
        # A copy, since torch never again resizes memory that NumPy has seen, as FSDP needs it to.
        return tensor.detach().to("cpu", torch.float32 if narrow else tensor.dtype, copy=True).numpy(force=True)

    def summarise(self, tensor: torch.Tensor, zeros_below: float | None = None) -> Pending:
        tensor = local(tensor)
        if not has_values(tensor):
            return Statistics(0)
        if tensor.dtype is torch.float32 and tensor.is_cpu and zeros_below is None and (found := _of_small(tensor)):
            return found
        flat = _flatten(tensor.detach() if tensor.requires_grad else tensor)
        if not (count := flat.numel()):
            return Statistics(0)
        if flat.dtype not in _NATIVE_FLOATS and flat.dtype not in _NATIVE_INTEGERS:
            if flat.is_complex():
                flat = flat.abs()
            elif flat.dtype in _WIDE_UNSIGNED:
                flat = flat.long()
            elif flat.is_floating_point() and "float4" not in str(flat.dtype):
                flat = flat.float() if flat.itemsize == 1 else flat
            else:  # packed bits
                return Statistics(count)
        return self._on_host(flat, zeros_below) if flat.is_cpu else self._on_device(flat, zeros_below)

    def _on_host(self, flat: torch.Tensor, zeros_below: float | None) -> Statistics:
        if not flat.is_floating_point():
            extremes = torch.aminmax(flat)
            return Statistics(flat.numel(), extremes[0].item(), extremes[1].item())
        count, low, high, total, squares, zeros = flat.numel(), math.inf, -math.inf, 0.0, 0.0, 0
        # Pieces stay in the cache, and a float32 sum of squares over a whole embedding is off by 0.1%.
        size = _PIECE * min(torch.get_num_threads(), 16)
        for stored in flat.split(size) if count > size else (flat,):
            piece = stored.float() if stored.itemsize == 2 else stored
            low, high = min(low, piece.amin().item()), max(high, piece.amax().item())  # faster than `aminmax`
            total += piece.sum().item()
            squares += torch.dot(piece, piece).item()
            if zeros_below is not None:
                zeros += int(piece.abs().le_(zeros_below).sum())
        # Rare, so it may be slow: NaN or infinity, or squares that leave the range of float32.
        if not 1e-25 < squares < math.inf and not low == high == squares == 0:
            return of_array(self.to_numpy(flat), zeros_below)
        return Statistics(
            count, low, high, total / count, math.sqrt(squares), 0, None if zeros_below is None else zeros
        )

    def _on_device(self, flat: torch.Tensor, zeros_below: float | None) -> OnDevice:
        if not flat.is_floating_point():
            return OnDevice(flat.numel(), torch.stack(torch.aminmax(flat.long())))
        wide = torch.promote_types(flat.dtype, torch.float32)
        values = [
            *torch.aminmax(flat),
            flat.mean(dtype=wide),
            torch.linalg.vector_norm(flat, dtype=wide),
            flat.isnan().sum(),
            flat.nan_to_num(math.inf, math.inf, math.inf).min(),
            flat.nan_to_num(-math.inf, -math.inf, -math.inf).max(),
        ]
        if zeros_below is not None:
            values.append((flat.abs() <= zeros_below).sum())
        return OnDevice(flat.numel(), torch.stack([value.to(wide) for value in values]))

    def concatenate(self, vectors: list[Any]) -> Any:
        device = vectors[0].device
        torch.get_device_module(device).synchronize(device)  # they may come from other streams
        return torch.cat(vectors)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def npu_format(tensor: torch.Tensor) -> int | None:
    """CANN's number for a storage format such as FRACTAL_NZ. None for a tensor that lies in rows."""
    if tensor.is_cpu or tensor.device.type != "npu":
        return None
    number = int(torch.ops.npu.get_npu_format(tensor))
    return None if number in _ROW_FORMATS else number


def has_values(tensor: torch.Tensor) -> bool:
    """False for meta, fake, sparse, nested, quantised and vmapped tensors, and for a weight that FSDP has freed."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and torch._C._has_storage(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and (bool(tensor.untyped_storage().nbytes() and tensor.data_ptr()) or not tensor.numel())
    )


def _of_small(tensor: torch.Tensor) -> Statistics | None:
    """The commonest case by a shorter way: on few elements, torch's dispatch costs more than the arithmetic."""
    count = tensor.numel()
    if not 0 < count <= len(_ONES) or not tensor.is_contiguous() or tensor.is_neg():
        return None
    array = np.frombuffer(memory_of(tensor), np.float32)
    low, high = array.item(array.argmin()), array.item(array.argmax())
    if not 1e-12 < max(high, -low) < 1e16:
        return None
    return Statistics(count, low, high, float(array.dot(_ONES[:count])) / count, math.sqrt(array.dot(array)))


def bit_sum(tensor: torch.Tensor) -> int:
    """Changes when the values of a tensor do, in all likelihood, and takes one pass in the order of its memory."""
    size = tensor.nbytes
    if tensor.is_cpu and size <= _ONE_THREADS_BYTES:
        flat = tensor if tensor.is_contiguous() else _flatten(tensor.detach())
        if size <= _CRC_BYTES or size % 8:
            return zlib.crc32(memory_of(flat)) if size else 0
        return int(np.add.reduce(np.frombuffer(memory_of(flat), np.int64)))
    flat = _flatten(tensor.detach().resolve_conj().resolve_neg())
    flat = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
    offset = flat.storage_offset() * flat.itemsize
    words = next(kind for kind in _WORDS if size % kind.itemsize == 0 and offset % kind.itemsize == 0)
    return int(flat.view(words).sum())


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, valid while it lives."""
    return memoryview(_MEMORY.from_address(tensor.data_ptr()))[: tensor.nbytes]


def _flatten(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of memory, which spares a transposed tensor the copy."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    if npu_format(tensor) is not None:  # few kernels take it so
        tensor = torch.ops.npu.npu_format_cast(tensor, _ND)
    return tensor.view(-1)
