"""Reads what `torch.save` writes without importing or calling anything that the file names.

Every class and function in the pickle becomes a `InertObject`, which only keeps what it is given. So a checkpoint opens
whichever libraries wrote it, and tensors are then recognised among the records.
"""

import io
import pickle
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch

from checker.analysis.checkpoints.stored import Opener, Stored, dtype_named, stored_at
from checker.errors import LimitError

MAX_DEPTH = 100
MAX_VISITS_PER_BYTE = 20  # shared references let a small pickle describe a huge tree

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    **{f"{name}Storage": getattr(torch, name.lower()) for name in ("Double", "Float", "Half", "BFloat16", "Bool")},
    **{f"{name}Storage": getattr(torch, name.lower()) for name in ("Long", "Int", "Short")},
    **dict.fromkeys(("CharStorage", "QInt8Storage"), torch.int8),
    **dict.fromkeys(("ByteStorage", "UntypedStorage", "QUInt8Storage"), torch.uint8),
    "QInt32Storage": torch.int32,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_TENSOR_BUILDERS = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_npu_tensor"}
_MODULE_TABLES = {"_modules", "_parameters", "_buffers"}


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


@dataclass(eq=False)
class _Storage:
    dtype: torch.dtype
    size: int  # in bytes
    offset: int = 0


class _InertUnpickler(pickle._Unpickler):  # the C one allocates a memo as large as the file asks for
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        return type(name, (InertObject,), {})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the legacy format keeps a module's class this way, with its source text
            return identity[1]
        _, kind, key, _, count, *_ = identity
        dtype = _STORAGE_DTYPES[kind.__name__]
        return self.storages.setdefault(key, _Storage(dtype, count * dtype.itemsize))


def unpickle(file: BinaryIO) -> Any:
    return _InertUnpickler(file).load()


def fields(node: Any) -> dict[Any, Any]:
    """The entries of a mapping or the attributes of an object."""
    if isinstance(node, InertObject):
        return node.items or (node.state if isinstance(node.state, dict) else {})
    return node if isinstance(node, dict) else {}


class TorchFile:
    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        with opener() as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            self.root, pickle_size = _read_zip(file) if is_zip else _read_legacy(file)
        self._visits_left = pickle_size * MAX_VISITS_PER_BYTE

    def tensors(self, node: Any) -> dict[str, Stored]:
        """Every tensor under `node`, by its dotted path."""
        found: dict[str, Stored] = {}
        for name, stored in self._walk(node, "", ()):
            if found.setdefault(name or "tensor", stored) is not stored:
                raise ValueError(f"two tensors are named {name}")
        return found

    def _walk(self, node: Any, name: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Stored]]:
        self._visits_left -= 1
        if len(parents) > MAX_DEPTH or self._visits_left < 0:
            raise LimitError(f"it nests deeper than {MAX_DEPTH} levels or repeats its own parts too often")
        if not isinstance(node, InertObject | _Storage | dict | list | tuple) or id(node) in parents:
            return
        if stored := self._as_tensor(node):
            yield name, stored
            return
        for key, child in _children(node):
            path = name
            if key is not None and key not in _MODULE_TABLES:
                path = f"{name}.{key}" if name else str(key)
            yield from self._walk(child, path, (*parents, id(node)))

    def _as_tensor(self, node: Any) -> Stored | None:
        kind = type(node).__name__
        if isinstance(node, _Storage):  # of a kind of tensor that we don't know, such as a quantised one
            return stored_at(self._opener, [(node.offset, node.size)], node.dtype, [node.size // node.dtype.itemsize])
        if kind in _TENSOR_BUILDERS:
            storage, start, shape, strides = node.args[:4]
            dtype = dtype_named(node.args[6].__name__) if kind.endswith("v3") else storage.dtype
            skipped = start * dtype.itemsize
            return stored_at(self._opener, [(storage.offset + skipped, storage.size - skipped)], dtype, shape, strides)
        if kind == "_reconstruct" and node.state[2].args[0][0] in "bfiu":  # a NumPy array of numbers
            _, shape, dtype, fortran, data = node.state
            if not isinstance(data, bytes):  # pickle's protocol 2 writes bytes as a call of `encode` on text
                data = data.args[0].encode("latin1") if data.args else b""
            array = np.frombuffer(data, dtype.args[0]).reshape(shape, order="F" if fortran else "C")
            tensor = torch.tensor(array)
            return Stored(array.shape, lambda: tensor)
        return None


def _children(node: Any) -> list[tuple[Any, Any]]:
    """(key, child) pairs; a child with no key takes its parent's name."""
    kind = type(node).__name__
    if kind.startswith("_rebuild_parameter"):
        return [(None, node.args[0])]
    if kind == "_rebuild_from_type_v2" and node.args[0].__name__ in _TENSOR_BUILDERS:  # a subclass, or extra attributes
        return [(None, node.args[0](*node.args[2]))]
    if isinstance(node, InertObject):
        return [*node.items.items(), *enumerate(node.args), (None, node.state)]
    return list(node.items() if isinstance(node, dict) else enumerate(node))


def _read_zip(file: BinaryIO) -> tuple[Any, int]:
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise ValueError("it is a zip file that torch.save did not write")

    def start_of(member: zipfile.ZipInfo) -> int:
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its members are compressed, which torch.save never does")
        file.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))  # past the name and the padding

    def content(name: str) -> bytes:
        file.seek(start_of(members[name]))
        return file.read(members[name].file_size)

    if "byteorder" in members and content("byteorder") != b"little":
        raise ValueError("it was written on a big-endian machine")
    pickled = content("data.pkl")
    unpickler = _InertUnpickler(io.BytesIO(pickled))
    root = unpickler.load()
    for key, storage in unpickler.storages.items():
        member = members[f"data/{key}"]
        storage.offset, storage.size = start_of(member), min(storage.size, member.file_size)
    return root, len(pickled)


def _read_legacy(file: BinaryIO) -> tuple[Any, int]:
    """The format before PyTorch 1.6: five pickles, then each storage behind its length. Or one plain pickle."""
    first = unpickle(file)
    if first != _LEGACY_MAGIC:
        return first, file.tell()
    unpickle(file), unpickle(file)  # the protocol, and the writer's platform
    unpickler = _InertUnpickler(file)
    root, keys = unpickler.load(), unpickle(file)
    offset = file.tell()
    for key in keys:
        storage = unpickler.storages[key]
        storage.offset = offset + 8
        offset = storage.offset + storage.size
    return root, file.tell()
