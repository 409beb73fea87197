"""Reads a dumped tensor's real values."""

from pathlib import Path

import numpy as np
import torch

from checker.dump.files import tensor_path
from checker.dump.model import TensorSpec
from checker.errors import InputError


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name in ("int4", "uint4"):
        raise InputError(f"torch has no dtype {name}")
    return dtype


def load_tensor(dump_folder: Path, spec: TensorSpec) -> torch.Tensor:
    """In the dumped dtype, which may be narrower than the file's. Nothing in the file is run."""
    path = tensor_path(dump_folder, spec)
    try:
        if path.suffix.lower() == ".npy":
            # Mapped, so that a header which promises too much fails before anything is allocated.
            mapped = np.load(path, mmap_mode="r", allow_pickle=False)
            tensor = torch.from_numpy(np.array(mapped, dtype=mapped.dtype.newbyteorder("="), order="C"))
        else:
            tensor = torch.load(path, map_location="cpu", weights_only=True).detach()
    except Exception as error:  # the readers raise many types for a damaged file
        raise InputError(f"{spec.data_name} is not a readable tensor file ({type(error).__name__})") from error
    if tuple(tensor.shape) != spec.shape and (spec.shape or tensor.numel() != 1):
        raise InputError(f"{spec.data_name} has shape {tuple(tensor.shape)}, but the dump says {spec.shape}")
    return tensor.reshape(spec.shape).to(torch_dtype(spec.dtype)).contiguous()
