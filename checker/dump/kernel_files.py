"""The .npy files of a kernel dump, whose headers can be wrong.

A header has the dtype that the compiler inferred, and the shape from before any Reshape. The CPU may run a kernel in
another dtype than that, and then writes that kernel's own bytes after the header.
"""

import math
from pathlib import Path

import numpy as np

from checker.dump.dtypes import ITEM_SIZES
from checker.dump.model import TensorSpec

_HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
_LEAST_MAPPED = 2**20  # bytes; a smaller file is quicker to read


def kernel_array(path: Path, spec: TensorSpec | None = None) -> np.ndarray:
    """In the shape of `spec` if that has as many elements, and in its dtype if the header's does not fit the size."""
    with path.open("rb") as file:
        shape, by_columns, dtype = _HEADER_READERS[np.lib.format.read_magic(file)[0]](file)
        offset = file.tell()
        size = path.stat().st_size - offset
        if by_columns or dtype.kind not in "biufc":
            raise ValueError("no kernel's tensor is stored so")
        if size != math.prod(shape) * dtype.itemsize:
            if spec is None or size != math.prod(shape) * ITEM_SIZES[spec.dtype]:
                raise ValueError("the file's size does not fit its header")
            dtype = np.dtype(spec.dtype)
        if spec and math.prod(shape) == math.prod(spec.shape):
            shape = spec.shape
        if size < _LEAST_MAPPED:
            return np.frombuffer(file.read(size), dtype).reshape(shape)
    return np.memmap(path, dtype, "r", offset, shape)
