"""The .npy files of a kernel dump, whose headers can be wrong.

A header has the dtype that the compiler inferred, and the shape from before any Reshape. The CPU may run a kernel in
another dtype than that, and then writes that kernel's own bytes after the header.
"""

import io
import math
import os
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from checker.dump.dtypes import ITEM_SIZES
from checker.dump.model import TensorSpec

_LEAST_MAPPED = 2**20  # bytes; a smaller file is quicker to read


def kernel_array(path: Path, spec: TensorSpec | None = None) -> np.ndarray:
    """In the shape of `spec` if that has as many elements, and in its dtype if the header's does not fit the size."""
    with path.open("rb") as file:
        shape, by_columns, dtype = _parsed(_header(file))
        offset = file.tell()
        size = os.fstat(file.fileno()).st_size - offset
        if dtype.kind not in "biufc":
            raise ValueError("no kernel's tensor is stored so")
        if size != math.prod(shape) * dtype.itemsize:
            if spec is None or size != math.prod(shape) * ITEM_SIZES[spec.dtype]:
                raise ValueError("the file's size does not fit its header")
            dtype = np.dtype(spec.dtype)
        order: Literal["C", "F"] = "F" if by_columns else "C"
        if size < _LEAST_MAPPED:
            array = np.frombuffer(file.read(size), dtype).reshape(shape, order=order)
        else:
            array = np.memmap(path, dtype, "r", offset, shape, order)
    return array.reshape(spec.shape) if spec and array.size == math.prod(spec.shape) and not by_columns else array


def _header(file: BinaryIO) -> bytes:
    """With its length before it. MindSpore writes version 1 of the format, as NumPy does for any such array."""
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("no kernel's tensor is stored in this version of the format")
    length = file.read(2)
    return length + file.read(int.from_bytes(length, "little"))


@lru_cache(maxsize=1024)
def _parsed(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """A dump has few different headers, and parsing one takes longer than reading a small tensor."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))
