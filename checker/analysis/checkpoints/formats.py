"""Lists the tensors of one file: PyTorch, safetensors or MindSpore."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import safe_open

from checker.analysis.checkpoints.pickles import TorchFile
from checker.analysis.checkpoints.stored import NO_TENSOR, Opener, Stored, dtype_named, opener_of, stored_at

_CRC_TRAILER = 17  # "crc_num" and ten bytes, from save_checkpoint(crc_check=True)


def read_file(path: Path) -> dict[str, Stored]:
    """The content tells the format: `.ckpt` is MindSpore's suffix and Lightning's, and `.bin` is anyone's."""
    with path.open("rb") as file:
        head = file.read(9)
        file.seek(0)
        if head[4:] == b"\0\0\0\0{":
            return _read_safetensors(path)
        if head.startswith(b"\n"):
            return _read_mindspore(file, opener_of(path))
    if not head.startswith((b"PK", b"\x80")):
        raise ValueError("it is not a PyTorch, safetensors or unencrypted MindSpore checkpoint")
    saved = TorchFile(opener_of(path))
    tensors = saved.tensors(saved.root)
    return dict.fromkeys(saved.others, NO_TENSOR) | tensors


def _read_safetensors(path: Path) -> dict[str, Stored]:
    file = safe_open(path, "pt", backend="pread")  # a mapped file's pages would stay in resident memory

    def load(name: str) -> torch.Tensor:
        if file.get_slice(name).get_dtype() == "F4":  # only the mapped file gives these; their bytes are compared
            return safe_open(path, "pt").get_tensor(name).view(torch.uint8)
        return file.get_tensor(name)

    return {name: Stored(tuple(file.get_slice(name).get_shape()), partial(load, name)) for name in file.offset_keys()}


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
    kinds: dict[str, tuple[torch.dtype, list[int]]] = {}
    texts = {}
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
        if dtype == "int4":  # two values to a byte: the bytes are compared
            kinds[name] = torch.uint8, [sum(length for _, length in spans[name])]
        elif dtype == "str":
            texts[name] = NO_TENSOR
        else:
            is_old_scalar = shape == [0] and spans[name][0][1] > 0
            kinds[name] = dtype_named(dtype), [] if is_old_scalar else shape
    return texts | {name: stored_at(opener, spans[name], *kind) for name, kind in kinds.items()}
