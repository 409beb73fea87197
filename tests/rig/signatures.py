"""How a kernel is declared, and how its arguments are read from a call of aclnn<Name>GetWorkspaceSize.

A signature has a word for each argument, in CANN's order:

    tensor, tensors          NumPy arrays; None for a null pointer
    scalar, array            an aclScalar as a number, and an aclIntArray or the like as a tuple
    int, int32, int8, bool, double, float, text
    -, -double               an argument that the kernel does not need
    out                      not passed; the function returns one array for each `out`, `inout` and `resized`
    inout, resized           an output that is also passed, and one whose shape depends on values
    raw, raws                the `Tensor` itself, or a list of them
"""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from tests.rig.memory import Tensor

KERNELS = {}
_OUTPUTS = ("out", "inout", "resized")
_INTEGERS = {"int": "q", "int32": "i", "int8": "b", "bool": "?"}


def kernel(names, signature, function=None):
    """Declares aclnn<name> for each of the names. Without `function` it is a decorator."""
    if function is None:
        return lambda decorated: kernel(names, signature, decorated)
    KERNELS.update(dict.fromkeys(names.split(), (signature.split(), function)))
    return function


@dataclass
class Plan:
    """A kernel with its arguments, as CANN's executor is."""

    function: Any
    arguments: list  # (word of the signature, value)

    @classmethod
    def read(cls, host, name, floats, words):
        """Takes the kernel's arguments from the iterators `floats` and `words`, which give 8 bytes each."""
        signature, function = KERNELS[name]
        return cls(function, [(kind, _argument(host, kind, floats, words)) for kind in signature])

    @property
    def inputs(self):
        return [value for kind, value in self.arguments if kind in ("tensor", "inout") and value]

    @property
    def outputs(self):
        return [value for kind, value in self.arguments if kind in _OUTPUTS and value]

    def run(self):
        given = [
            _values(kind, value) for kind, value in self.arguments if kind not in ("out", "resized", "-", "-double")
        ]
        results = self.function(*given)
        outputs = [(kind, value) for kind, value in self.arguments if kind in _OUTPUTS]
        for (kind, output), result in zip(outputs, results if isinstance(results, tuple) else (results,), strict=False):
            if output and result is not None:
                if kind == "resized":
                    output.resize(np.shape(result))
                output.assign(result)


def _argument(host, kind, floats, words):
    if kind in ("double", "-double", "float"):
        return struct.unpack_from("f" if kind == "float" else "d", next(floats))[0]
    (word,) = struct.unpack_from(_INTEGERS.get(kind, "q"), next(words))
    if kind in _INTEGERS or kind == "-":
        return word
    if not word:
        return None
    if kind == "text":
        return host.text(word)
    described = Tensor(host, word)
    if kind in ("tensors", "raws"):
        return [Tensor(host, address) if address else None for address in described.values().tolist()]
    if kind == "scalar":
        return described.values().item()
    return tuple(described.values().tolist()) if kind == "array" else described


def _values(kind, value):
    if isinstance(value, list):
        return [_values(kind, item) for item in value]
    return value.values() if isinstance(value, Tensor) and kind not in ("raw", "raws") else value
