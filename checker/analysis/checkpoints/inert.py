"""Unpickles without importing or calling anything that the file names, and at a cost that follows the file's size.

Every class and function in the pickle becomes an `InertObject`, which only keeps what it is given. So a checkpoint
opens whichever libraries wrote it.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

import torch

from checker.errors import LimitError

_MAX_INTEGER_BITS = 4096  # hashing and printing a longer one take time; a generator's state has 128
_STORAGE_DTYPES = {
    **{f"{name}Storage": getattr(torch, name.lower()) for name in ("Double", "Float", "Half", "BFloat16", "Bool")},
    **{f"{name}Storage": getattr(torch, name.lower()) for name in ("Long", "Int", "Short")},
    **dict.fromkeys(("CharStorage", "QInt8Storage"), torch.int8),
    **dict.fromkeys(("ByteStorage", "UntypedStorage", "QUInt8Storage"), torch.uint8),
    "QInt32Storage": torch.int32,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class InertObject:
    """Stands for an object: its constructor's arguments, its state, and the items put into it."""

    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "InertObject":
        record = super().__new__(cls)
        record.args, record.items = args, {}
        return record

    def __call__(self, *args: Any) -> "InertObject":
        return InertObject(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _Tuple(tuple):
    """Hashed by identity and printed in brief: 300 bytes of tuples that share their parts can have 2^60 leaves."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"({', '.join(repr(item)[:100] if isinstance(item, str | int) else '...' for item in self[:10])})"


@dataclass(eq=False, slots=True)
class Storage:
    dtype: torch.dtype
    size: int  # in bytes
    offset: int = 0


def _tamed(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps the handler of an opcode that builds something hashable."""

    def load_tamed(unpickler: Any) -> None:
        load(unpickler)
        built = unpickler.stack[-1]
        if not isinstance(built, int):
            unpickler.stack[-1] = _Tuple(built)
        elif built.bit_length() > _MAX_INTEGER_BITS:
            raise LimitError(f"it holds a number of over {_MAX_INTEGER_BITS} bits")

    return load_tamed


def _load_call(unpickler: Any) -> None:
    """pickle's own would copy the arguments for each call that shares them."""
    args = unpickler.stack.pop()
    unpickler.stack[-1] = record = unpickler.stack[-1]()
    record.args = args


def _load_call_with_keywords(unpickler: Any) -> None:
    unpickler.stack.pop()
    _load_call(unpickler)


_PLAIN: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch
_HASHABLE = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.FROZENSET, pickle.LONG4)


class InertUnpickler(pickle._Unpickler):  # the C one allocates a memo as large as the file asks for
    dispatch: ClassVar = {
        **_PLAIN,
        **{opcode[0]: _tamed(_PLAIN[opcode[0]]) for opcode in _HASHABLE},
        pickle.REDUCE[0]: _load_call,
        pickle.NEWOBJ[0]: _load_call,
        pickle.NEWOBJ_EX[0]: _load_call_with_keywords,
        pickle.BYTEARRAY8[0]: _PLAIN[pickle.BINBYTES8[0]],  # its own fills as much memory as the file claims
    }

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Storage] = {}
        self._classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        if name not in self._classes:
            self._classes[name] = type(name, (InertObject,), {})
        return self._classes[name]

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the legacy format keeps a module's class this way, with its source text
            return identity[1]
        _, kind, key, _, count = identity[:5]
        if kind.__name__ not in _STORAGE_DTYPES:
            raise ValueError(f"it holds tensors of the type {kind.__name__}, which is not supported")
        dtype = _STORAGE_DTYPES[kind.__name__]
        return self.storages.setdefault(key, Storage(dtype, int(count) * dtype.itemsize))


def unpickle(file: BinaryIO) -> Any:
    return InertUnpickler(file).load()


def fields(node: Any) -> dict[Any, Any]:
    """The entries of a mapping or the attributes of an object."""
    if isinstance(node, InertObject):
        return node.items or (node.state if isinstance(node.state, dict) else {})
    return node if isinstance(node, dict) else {}
