"""Lists the tensors of a `torch.distributed.checkpoint` folder, which is also Megatron's `torch_dist` format."""

import io
import itertools
import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from checker.analysis.checkpoints.inert import fields, unpickle
from checker.analysis.checkpoints.pickles import TorchFile
from checker.analysis.checkpoints.stored import NO_TENSOR, Stored, dtype_named

# Megatron stacks all layers, and then all experts, along leading axes. Each gets its own name back.
_STACKS = ((r"\.layers\.(?!\d)", ".layers.{}."), (r"\.experts\.experts\.", ".experts.local_experts.{}."))


class _Chunk(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    path: Path
    offset: int
    length: int


def read_distributed(folder: Path, *, is_megatron: bool) -> dict[str, Stored]:
    with (folder / ".metadata").open("rb") as file:
        metadata = fields(unpickle(file))
    places = {
        (index["fqn"], *index["offset"].args[0]): fields(place)
        for key, place in metadata["storage_data"].items()
        if (index := fields(key)).get("offset")
    }
    tensors = {}
    bytes_left = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
    for name, entry in metadata["state_dict_metadata"].items():
        if not (described := fields(entry)):
            tensors[name] = NO_TENSOR
            continue
        shape, dtype = tuple(described["size"].args[0]), dtype_named(described["properties"].state[0].__name__)
        chunks = []
        for box in map(fields, described["chunks"]):
            corner, sizes = box["offsets"].args[0], box["sizes"].args[0]
            if math.prod(sizes):
                place = places[(name, *corner)]
                path = folder / Path(place["relative_path"]).name
                chunks.append(_Chunk(corner, sizes, path, place["offset"], place["length"]))
        if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
            raise ValueError(f"the shards of {name} do not add up to its shape")
        bytes_left -= math.prod(shape)
        if bytes_left < 0:
            raise ValueError("its files are cut short or compressed")
        stacks = [stack for stack in _STACKS if is_megatron and re.search(stack[0], name)]
        members = defaultdict(list)
        for chunk in chunks:
            if math.prod(chunk.shape) > min(chunk.length, chunk.path.stat().st_size):
                raise ValueError(f"{chunk.path.name} is cut short or compressed")
            reach = [range(start, start + size) for start, size in zip(chunk.corner, chunk.shape, strict=True)]
            for position in itertools.product(*reach[: len(stacks)]):
                members[position].append(chunk)
        for position, parts in members.items():
            member, rest = name, shape[len(stacks) :]
            for (pattern, numbered), number in zip(stacks, position, strict=True):
                member = re.sub(pattern, numbered.format(number), member, count=1)
            tensors[member] = Stored(rest, partial(_assemble, parts, position, rest, dtype))
    return tensors


def _assemble(
    chunks: list[_Chunk], position: tuple[int, ...], shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    whole = torch.zeros(shape, dtype=dtype)
    for chunk in chunks:
        with chunk.path.open("rb") as file:
            file.seek(chunk.offset)
            saved = TorchFile(partial(io.BytesIO, file.read(chunk.length)))
        values = saved.tensors(saved.root)["tensor"].load().reshape(chunk.shape)
        inside = tuple(number - start for number, start in zip(position, chunk.corner, strict=False))
        region = [slice(start, start + size) for start, size in zip(chunk.corner, chunk.shape, strict=True)]
        whole[tuple(region[len(position) :])] = values[inside]
    return whole
