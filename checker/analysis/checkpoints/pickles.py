"""Recognises the tensors among the inert records of what `torch.save` wrote."""

import io
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import torch

from checker.analysis.checkpoints.inert import InertObject, InertUnpickler, Storage, fields, unpickle
from checker.analysis.checkpoints.stored import MAX_EXPANDED_BYTES, Opener, Stored, dtype_named, stored_at
from checker.errors import LimitError

MAX_DEPTH = 100
# Shared references let a small pickle describe a huge tree, and list one tensor's bytes again and again.
MAX_VISITS_PER_BYTE = 20
MAX_READS_PER_BYTE = 1000
_FREE_VISITS = 10**6
_VISITS_PER_TENSOR = 100
_CHARACTERS_PER_VISIT = 20

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TENSOR_BUILDERS = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_npu_tensor"}
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_BOOKKEEPING = ("_metadata", "_hash")  # modules' version numbers, and a hash that differs between processes


class TorchFile:
    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        with opener() as file:
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            self.root, pickle_size, storages = _read_zip(file) if is_zip else _read_legacy(file)
        if any(storage.offset + storage.size > size for storage in storages):
            raise EOFError("the file is cut short")
        self.others: dict[str, None] = {}  # the names of what `tensors` has passed over, in order
        self._visits_left = _FREE_VISITS + pickle_size * MAX_VISITS_PER_BYTE
        self._bytes_left = MAX_EXPANDED_BYTES + size * MAX_READS_PER_BYTE

    def tensors(self, node: Any) -> dict[str, Stored]:
        """Every tensor under `node`, by its dotted path."""
        found: dict[str, Stored] = {}
        for name, stored in self._walk(node, "", (), in_tensor=False):
            self._visits_left -= _VISITS_PER_TENSOR
            self._bytes_left -= stored.cost
            if self._bytes_left < 0:
                raise LimitError(f"its tensors are over {MAX_READS_PER_BYTE:,} times as large as the file")
            if found.setdefault(name or "tensor", stored) is not stored:
                raise ValueError(f"two tensors are named {name}")
        return found

    def _walk(self, node: Any, name: str, parents: tuple[int, ...], in_tensor: bool) -> Iterator[tuple[str, Stored]]:
        """Within a kind of tensor that we don't know, numbers count too: they may be its shape or its scale."""
        self._visits_left -= 1 + len(name) // _CHARACTERS_PER_VISIT
        if len(parents) > MAX_DEPTH or self._visits_left < 0:
            raise LimitError(f"it nests deeper than {MAX_DEPTH} levels or repeats its own parts too often")
        if id(node) in parents:
            return
        if stored := self._as_tensor(node) or (_as_number(node) if in_tensor else None):
            yield name, stored
        elif _is_other_value(node):
            self.others[name] = None
        elif isinstance(node, InertObject | dict | list | tuple):
            in_tensor = in_tensor or _is_unknown_tensor(node)
            if not in_tensor and isinstance(node, list | tuple) and self._is_flat(node):
                self.others[name] = None
                return
            for index, (key, child) in enumerate(_children(node)):
                if key not in _BOOKKEEPING:
                    yield from self._walk(child, _joined(name, key, index), (*parents, id(node)), in_tensor)

    def _is_flat(self, items: list | tuple) -> bool:
        self._visits_left -= len(items)
        return bool(items) and all(map(_is_other_value, items))

    def _as_tensor(self, node: Any) -> Stored | None:
        kind = type(node).__name__
        if isinstance(node, Storage):  # of a kind of tensor that we don't know
            return stored_at(self._opener, [(node.offset, node.size)], node.dtype, [node.size // node.dtype.itemsize])
        if kind in _TENSOR_BUILDERS:
            dtype = dtype_named(node.args[6].__name__) if kind.endswith("v3") else node.args[0].dtype
            flags = fields(node.args[-1]) if len(node.args) > 6 else {}
            return _with_flags(self._view(node, dtype), flags)
        if kind == "_rebuild_qtensor":
            return self._dequantised(node)
        if kind == "_frombuffer":  # NumPy under pickle's protocol 5
            data, dtype, shape, order, *axes = node.args
            return _array(data, dtype, shape, "F" if order == "F" else "C", *axes)
        if kind == "_reconstruct" and not isinstance(node.state[4], list):  # a list holds an array's objects
            _, shape, dtype, fortran, data = node.state
            return _array(data, dtype, shape, "F" if fortran else "C")
        return None

    def _view(self, node: InertObject, dtype: torch.dtype) -> Stored:
        storage, start, shape, strides = node.args[:4]
        if int(start) < 0:
            raise ValueError("a tensor starts before its storage")
        skipped = int(start) * dtype.itemsize
        return stored_at(self._opener, [(storage.offset + skipped, storage.size - skipped)], dtype, shape, strides)

    def _dequantised(self, node: InertObject) -> Stored:
        integers, shape = self._view(node, node.args[0].dtype), [1] * len(node.args[2])
        _, scale, zero_point, *axis = node.args[4]
        if axis:  # there is a scale for each channel
            shape[axis[0]] = -1
        scales, zero_points = (self._as_tensor(each) or _as_number(each) for each in (scale, zero_point))

        def load() -> torch.Tensor:
            assert scales and zero_points
            values = integers.load().double().sub_(zero_points.load().reshape(shape))
            return values.mul_(scales.load().reshape(shape)).float()

        return Stored(integers.shape, load, cost=integers.cost * torch.float64.itemsize)


def _with_flags(stored: Stored, flags: dict[str, bool]) -> Stored:
    """torch saves a conjugated or negated view as the values that it was made from, and a flag."""

    def load() -> torch.Tensor:
        tensor = stored.load().conj_physical() if flags.get("conj") else stored.load()
        return -tensor if flags.get("neg") else tensor

    return replace(stored, load=load) if flags else stored


def _array(data: Any, dtype: InertObject, shape: tuple[int, ...], order: Any, axes: Any = None) -> Stored:
    """A NumPy array. Of one that torch has no dtype for, such as text or records, the bytes are compared."""
    if isinstance(data, InertObject):  # pickle's protocol 2 writes bytes as a call of `encode` on text
        data = data.args[0] if data.args else b""
    code = dtype.args[0]
    is_numeric = isinstance(code, str) and code[0] in "bfiuc" and code not in ("f16", "c32")

    def load() -> torch.Tensor:
        content = data.encode("latin1") if isinstance(data, str) else data
        if not is_numeric:
            return torch.tensor(np.frombuffer(content, np.uint8))
        array = np.frombuffer(content, dtype.state[1] + code).reshape(shape, order=order)
        return torch.from_numpy((array.transpose(axes) if axes else array).astype(code))

    if not is_numeric:
        return Stored((len(data),), load, cost=len(data))
    return Stored(tuple(shape[axis] for axis in axes or range(len(shape))), load, cost=len(data))


def _as_number(node: Any) -> Stored | None:
    return Stored((), lambda: torch.tensor(float(node), dtype=torch.float64)) if type(node) in (int, float) else None


def _is_other_value(node: Any) -> bool:
    """Something that may matter, but has no values to compare as a tensor's."""
    kind = type(node).__name__
    return kind in ("int", "float", "str", "bytes", "scalar", "_rebuild_meta_tensor_no_storage")


def _is_unknown_tensor(node: Any) -> bool:
    kind = type(node).__name__
    if kind == "_rebuild_from_type_v2":
        return node.args[1].__name__ not in ("Tensor", "Parameter")
    return kind.startswith("_rebuild") and not kind.startswith(("_rebuild_parameter", "_rebuild_device_tensor"))


def _children(node: Any) -> list[tuple[Any, Any]]:
    """(key, child) pairs; a child with no key takes its parent's name."""
    kind = type(node).__name__
    if kind.startswith(("_rebuild_parameter", "_rebuild_device_tensor")):
        return [(None, node.args[0])]
    if kind == "_rebuild_from_type_v2":  # a subclass, or a tensor with attributes
        builder, _, args, attributes = node.args
        tensor = builder()
        tensor.args = args
        return [(None, tensor), (None, attributes)] if _is_unknown_tensor(node) else [(None, tensor)]
    if isinstance(node, InertObject):
        return [*node.items.items(), *enumerate(node.args), (None, node.state)]
    return list(node.items() if isinstance(node, dict) else enumerate(node))


def _joined(name: str, key: Any, index: int) -> str:
    if key is None or key in _MODULE_TABLES:
        return name
    part = str(index if isinstance(key, InertObject) else key)  # an object's text holds its address
    return f"{name}.{part}" if name else part


def _read_zip(file: BinaryIO) -> tuple[Any, int, list[Storage]]:
    """The root object, the size of its pickle, and the storages that it refers to."""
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
    unpickler = InertUnpickler(io.BytesIO(pickled))
    root = unpickler.load()
    for key, storage in unpickler.storages.items():
        member = members[f"data/{key}"]
        storage.offset, storage.size = start_of(member), min(storage.size, member.file_size)
    return root, len(pickled), list(unpickler.storages.values())


def _read_legacy(file: BinaryIO) -> tuple[Any, int, list[Storage]]:
    """The format before PyTorch 1.6: five pickles, then each storage behind its length. Or one plain pickle."""
    first = unpickle(file)
    if first != _LEGACY_MAGIC:
        return first, file.tell(), []
    unpickle(file), unpickle(file)  # the protocol, and the writer's platform
    unpickler = InertUnpickler(file)
    root, keys = unpickler.load(), unpickle(file)
    offset = file.tell()
    for key in keys:
        storage = unpickler.storages[key]
        storage.offset = offset + 8
        offset = storage.offset + storage.size
    return root, file.tell(), list(unpickler.storages.values())
