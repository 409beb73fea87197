"""A kernel's tensor as a `TensorSpec`, and a kernel's scalar as its value."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from checker.dump.dtypes import is_floating, parse_dtype
from checker.dump.files import file_inside
from checker.dump.kernel_files import kernel_array
from checker.dump.kernels.ir import UNKNOWN, Form
from checker.dump.kernels.launches import Dumped
from checker.dump.model import TensorSpec, Value
from checker.dump.names import printable

_IN_ROWS = ("DefaultFormat", "ND", "NCHW", "NHWC", "NCDHW", "NDHWC", "NCL")  # the others are tiled and padded
_LONGEST_TUPLE = 2**16
_EXACT_BELOW = 1e6  # in a table of statistics
_SAMPLED = 16  # elements


@dataclass
class Tensors:
    """Of one folder."""

    base: Path  # the dump's folder, which file names start from
    folder: str  # within it, with a slash at its end
    device: str | None

    def spec(self, dumped: Dumped, form: Form | None) -> TensorSpec | None:
        """None where neither the graph nor the file tells its dtype and shape."""
        dtype, shape, in_kernel = form or Form()
        if dumped.file is None:
            if not (spec := dumped.statistics):
                return None
            if shape is None or math.prod(shape) != math.prod(spec.shape):
                shape = spec.shape
            return replace(spec, shape=shape, device=self.device)
        name = self.folder + dumped.file
        # Other devices convert to the inferred dtype, and the file's name has that one everywhere.
        dtype = (in_kernel if self.device in ("cpu", None) else None) or dumped.dtype or dtype
        if (dtype is None or shape is None) and (stored := stored_array(self.base, name)) is not None:
            dtype, shape = dtype or parse_dtype(stored.dtype.name), stored.shape
        if dtype is None or shape is None:
            return None
        return TensorSpec(dtype, shape, data_name=name, of_kernel=True, device=self.device)

    def value(self, dumped: Dumped, is_tuple: bool) -> Value:
        """Of an input that is no tensor to the Primitive, although it is dumped as one."""
        items: list[Value] = []
        if dumped.file and (stored := stored_array(self.base, self.folder + dumped.file)) is not None:
            if stored.dtype.kind in "biuf" and stored.size <= _LONGEST_TUPLE:
                items = stored.reshape(-1).tolist()
        elif (spec := dumped.statistics) and math.prod(spec.shape) == 1 and spec.max is not None:
            kind = float if is_floating(spec.dtype) else bool if spec.dtype == "bool" else int
            items = [kind(spec.max)] if abs(spec.max) < (math.inf if kind is float else _EXACT_BELOW) else []
        if len(items) == 1 and not is_tuple:
            return items[0]
        return tuple(items) or UNKNOWN

    def fingerprint(self, dumped: Dumped) -> Hashable:
        """Equal for two dumps of one tensor, and seldom otherwise."""
        if dumped.file and (stored := stored_array(self.base, self.folder + dumped.file)) is not None:
            return stored.flat[:: stored.size // _SAMPLED + 1].tobytes()
        spec = dumped.statistics
        return spec and repr((spec.min, spec.max, spec.norm, spec.checksum))


def stored_array(folder: Path, name: str, spec: TensorSpec | None = None) -> np.ndarray | None:
    """None for a missing or damaged file. Whoever must judge its values will say what is wrong with it."""
    try:
        path = file_inside(folder, name)
        return np.asarray(kernel_array(path, spec)) if path else None
    except MemoryError:
        raise
    except Exception:  # NumPy raises many types
        return None


def layout_problem(dumped: Dumped) -> str | None:
    if dumped.layout in _IN_ROWS:
        return None
    return f"a tensor was dumped in the device's format {printable(dumped.layout, 40)}; dump with trans_flag true"
