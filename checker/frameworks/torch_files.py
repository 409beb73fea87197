"""The unzipped format of `torch.save`, in which a fixed head is followed by the tensor's memory.

Written and mapped directly, such a file takes a fraction of the time that torch's own functions need.
"""

import io
import pickle
import struct
from functools import lru_cache
from typing import Any

import torch
from torch import serialization

CLASSIC_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.bool)
_ALIGNMENT = 64
_STORAGE_KEY = "0"


class _TensorPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.TypedStorage):
            return None
        return "storage", getattr(torch, value._pickle_storage_type()), _STORAGE_KEY, "cpu", value._size(), None


@lru_cache(maxsize=1024)
def file_head(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes:
    """For a contiguous tensor of one of `CLASSIC_DTYPES`. It leaves the elements aligned."""
    tensor, described = torch.empty(shape, dtype=dtype, device="cpu"), io.BytesIO()
    _TensorPickler(described, serialization.DEFAULT_PROTOCOL).dump(tensor)

    def head(padding: int) -> bytes:
        system = {"protocol_version": serialization.PROTOCOL_VERSION, "little_endian": True, "padding": " " * padding}
        opening = map(_pickled, (serialization.MAGIC_NUMBER, serialization.PROTOCOL_VERSION, system))
        return b"".join([*opening, described.getvalue(), _pickled([_STORAGE_KEY]), struct.pack("<q", tensor.numel())])

    return head(-len(head(0)) % _ALIGNMENT)


def _pickled(value: Any) -> bytes:
    return pickle.dumps(value, serialization.DEFAULT_PROTOCOL)
