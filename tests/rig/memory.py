"""The device's view of the host process: its memory, and the tensors that runtime.cpp describes in it."""

import math
import os
import struct

import numpy as np

_MOST_AXES = 32
_OBJECT = struct.Struct(f"5q{_MOST_AXES}q{_MOST_AXES}q")
BFLOAT16 = 27
# By aclDataType. NumPy has no bfloat16, so it is held as its bits.
_DTYPES = {0: "f4", 1: "f2", 2: "i1", 3: "i4", 4: "u1", 6: "i2", 7: "u2", 8: "u4", 9: "i8", 10: "u8", 11: "f8"}
_DTYPES |= {12: "?", 16: "c8", 17: "c16", BFLOAT16: "u2", 33: "u4"}


class Host:
    def __init__(self, descriptor):
        self._descriptor = descriptor  # of its /proc/self/mem

    def read(self, address, size):
        return bytearray(os.pread(self._descriptor, size, address))

    def write(self, address, content):
        os.pwrite(self._descriptor, content, address)

    def text(self, address):
        found = b""
        while (letter := self.read(address + len(found), 1)) != b"\0":
            found += letter
        return found.decode()


class Tensor:
    def __init__(self, host, address):
        self.host, self._address = host, address
        self.code, self.format, rank, offset, data, *sizes = _OBJECT.unpack(host.read(address, _OBJECT.size))
        self.shape, self.strides = tuple(sizes[:rank]), tuple(sizes[_MOST_AXES:][:rank])
        self.dtype = np.dtype(_DTYPES.get(self.code, "u1"))
        self.start = data + offset * self.dtype.itemsize

    @property
    def size(self):
        """In bytes, from its first element to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if math.prod(self.shape) else 0

    @property
    def is_contiguous(self):
        return self._view(bytearray(self.size)).flags.c_contiguous

    def _view(self, span):
        return np.ndarray(self.shape, self.dtype, span, strides=[step * self.dtype.itemsize for step in self.strides])

    def stored(self):
        return self._view(self.host.read(self.start, self.size))

    def values(self):
        """Floats come as float64, so that a kernel rounds once."""
        stored = self.stored()
        if self.code == BFLOAT16:
            stored = np.asarray(stored.astype("u4") << np.uint32(16)).view("f4")
        return stored.astype({"f": "f8", "c": "c16"}.get(stored.dtype.kind, stored.dtype))

    def assign(self, values):
        values = np.asarray(values)
        if values.dtype.kind == "c" and self.dtype.kind != "c":
            values = values.real
        self.store(_to_bfloat16(values) if self.code == BFLOAT16 else values.astype(self.dtype))

    def store(self, stored):
        span = self.host.read(self.start, self.size)
        self._view(span)[...] = stored.reshape(self.shape) if stored.size == math.prod(self.shape) else stored
        self.host.write(self.start, span)

    def resize(self, shape):
        """For an output whose shape depends on values."""
        self.shape, self.strides = shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.host.write(self._address + 16, struct.pack("q", len(shape)))
        self.host.write(self._address + 40, struct.pack(f"{len(shape)}q", *shape))


def _to_bfloat16(values):
    """To the nearest, and ties to even."""
    bits = values.astype("f4").view("u4").astype("i8")
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("u2")
