"""Reads a dumped tensor's real values."""

import math
from pathlib import Path

import numpy as np
import torch

from checker.dump.files import tensor_path
from checker.dump.kernel_files import kernel_array
from checker.dump.model import TensorSpec
from checker.dump.shared_memory import LEAST_MAPPED, Region
from checker.errors import InputError
from checker.frameworks.torch_files import CLASSIC_DTYPES, file_head

_WIDEST_ITEM = 16  # bytes, of complex128
_LARGEST_HEADER = 2**20
_LONGEST_HEAD = 2**12
_ZIP_SIGNATURE = b"PK\x03\x04"


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name in ("int4", "uint4"):
        raise InputError(f"torch has no dtype {name}")
    return dtype


def load_tensor(dump_folder: Path, spec: TensorSpec) -> torch.Tensor:
    """In the dumped dtype, which may be narrower than the file's. Nothing in the file is run."""
    path, dtype = tensor_path(dump_folder, spec), torch_dtype(spec.dtype)
    try:
        stored = _read_npy(path, spec) if path.suffix.lower() == ".npy" else _read_pt(path, spec)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the readers raise many types for a damaged file
        raise InputError(f"{spec.data_name} is not a readable tensor file ({type(error).__name__})") from error
    tensor = stored.to(dtype)
    if stored.dtype != dtype and not _is_widened(stored, tensor):
        name = str(stored.dtype).removeprefix("torch.")
        raise InputError(f"{spec.data_name} holds {name} values, but the dump says {spec.dtype}")
    return tensor.reshape(spec.shape).contiguous()


def load_shared(region: Region, spec: TensorSpec) -> torch.Tensor:
    stored = torch.frombuffer(region.read(), dtype=torch_dtype(region.dtype))
    return stored.to(torch_dtype(spec.dtype)).view(spec.shape)


def _mapped(path: Path, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """The file's own pages, without a copy. Writing to the tensor does not change the file."""
    end = offset + math.prod(shape) * dtype.itemsize
    memory = torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8).numpy()
    return torch.from_numpy(memory[offset:]).view(dtype).view(shape)  # through NumPy, its storage begins at the offset


def _read_npy(path: Path, spec: TensorSpec) -> torch.Tensor:
    # Nothing large is allocated yet.
    mapped = kernel_array(path, spec) if spec.of_kernel else np.load(path, mmap_mode="r", allow_pickle=False)
    _check_shape(mapped.shape, spec)
    is_plain = mapped.dtype.isnative and mapped.flags.c_contiguous and mapped.flags.aligned
    if isinstance(mapped, np.memmap) and mapped.nbytes >= LEAST_MAPPED and is_plain:
        return _mapped(path, mapped.offset, torch.from_numpy(np.empty(0, mapped.dtype)).dtype, mapped.shape)
    return torch.from_numpy(np.array(mapped, dtype=mapped.dtype.newbyteorder("="), order="C"))


def _read_pt(path: Path, spec: TensorSpec) -> torch.Tensor:
    size, count, dtype = path.stat().st_size, math.prod(spec.shape), torch_dtype(spec.dtype)
    # A large file may be right: torch.save writes the whole buffer of which a tensor is a part.
    is_large = size > count * _WIDEST_ITEM + _LARGEST_HEADER
    with path.open("rb") as file:
        start = file.read(_LONGEST_HEAD)
    if dtype in CLASSIC_DTYPES and LEAST_MAPPED <= count * dtype.itemsize < size:
        head = file_head(dtype, spec.shape)
        if start.startswith(head) and size == len(head) + count * dtype.itemsize:
            return _mapped(path, len(head), dtype, spec.shape)
    mapped = is_large or (size >= LEAST_MAPPED and start.startswith(_ZIP_SIGNATURE))
    tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped).detach()
    _check_shape(tuple(tensor.shape), spec)
    return tensor.clone() if is_large else tensor


def _check_shape(shape: tuple[int, ...], spec: TensorSpec) -> None:
    if shape != spec.shape and (spec.shape or math.prod(shape) != 1):
        raise InputError(f"{spec.data_name} has shape {shape}, but the dump says {spec.shape}")


def _is_widened(stored: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Dumpers save bfloat16 and float8 as float32, and bool as bytes. Any other cast would be blamed on a kernel."""
    kinds = {(each.is_floating_point(), each.is_complex()) for each in (stored, tensor)}
    if len(kinds) > 1 or (stored.itemsize <= tensor.itemsize and tensor.dtype != torch.bool):
        return False
    again = tensor.to(stored.dtype)
    return torch.equal(again, stored) or bool(((again == stored) | (again.isnan() & stored.isnan())).all())
