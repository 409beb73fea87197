"""Lists the tensors of one file: PyTorch, safetensors or MindSpore."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from checker.analysis.checkpoints.pickles import TorchFile
from checker.analysis.checkpoints.stored import Opener, Stored, dtype_named, opener_of, stored_at
from checker.errors import LimitError

MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit

_SAFETENSORS_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CRC_TRAILER = 17  # "crc_num" and ten bytes, from save_checkpoint(crc_check=True)


def read_file(path: Path) -> dict[str, Stored]:
    """The content tells the format: `.ckpt` is MindSpore's suffix and Lightning's, and `.bin` is anyone's."""
    with path.open("rb") as file:
        head = file.read(9)
        file.seek(0)
        if head[4:] == b"\0\0\0\0{":
            return _read_safetensors(file, opener_of(path))
        if head.startswith(b"\n"):
            return _read_mindspore(file, opener_of(path))
    if not head.startswith((b"PK", b"\x80")):
        raise ValueError("it is not a PyTorch, safetensors or unencrypted MindSpore checkpoint")
    saved = TorchFile(opener_of(path))
    return saved.tensors(saved.root)


def _raw(opener: Opener, spans: list[tuple[int, int]], dtype: str, shape: list[int]) -> Stored:
    if dtype in ("F4", "F6_E2M3", "F6_E3M2", "int4"):  # several values to a byte: the bytes are compared
        dtype, shape = "uint8", [sum(length for _, length in spans)]
    return stored_at(opener, spans, dtype_named(_SAFETENSORS_DTYPES.get(dtype, dtype)), shape)


def _read_safetensors(file: BinaryIO, opener: Opener) -> dict[str, Stored]:
    # The library maps the whole file, and every page that has been read stays in the process's resident memory.
    size = int.from_bytes(file.read(8), "little")
    if size > MAX_SAFETENSORS_HEADER:
        raise LimitError(f"its header is over {MAX_SAFETENSORS_HEADER} bytes")
    header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = _raw(opener, [(8 + size + start, end - start)], entry["dtype"], entry["shape"])
    return tensors


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise EOFError("the file is cut short")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("it holds a number of over 64 bits")


def _message(file: BinaryIO, length: int) -> Iterator[tuple[int, int]]:
    """Each field of a protobuf message as (number, integer or length), with the file at the field's content."""
    end = file.tell() + length
    while file.tell() < end:
        key, value = _varint(file), _varint(file)
        after = file.tell() + (value if key & 7 == 2 else 0)
        if key & 7 not in (0, 2) or after > end:
            raise ValueError("it is cut short or is not a MindSpore checkpoint")
        yield key >> 3, value
        file.seek(after)


def _read_mindspore(file: BinaryIO, opener: Opener) -> dict[str, Stored]:
    """checkpoint.proto: repeated Value {1: tag, 2: {1: dims, 2: type, 3: content}}. Large tensors repeat their tag."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - _CRC_TRAILER, 0))
    size -= _CRC_TRAILER if file.read(7) == b"crc_num" else 0
    file.seek(0)
    spans: dict[str, list[tuple[int, int]]] = {}
    kinds: dict[str, tuple[str, list[int]]] = {}
    for _, value_length in _message(file, size):
        name, dtype, shape = "", "", []
        for number, length in _message(file, value_length):
            if number == 1:
                name = file.read(length).decode()
                continue
            if number != 2:
                raise ValueError(f"{name} is a MapParameter, which is not supported")
            for part, value in _message(file, length):
                if part == 1:
                    shape.append(value)
                elif part == 2:
                    dtype = file.read(value).decode().lower()
                else:
                    spans.setdefault(name, []).append((file.tell(), value))
        if dtype != "str":
            kinds[name] = dtype, [] if shape == [0] and spans[name][0][1] else shape  # old scalars have dims [0]
    return {name: _raw(opener, spans[name], *kind) for name, kind in kinds.items()}
