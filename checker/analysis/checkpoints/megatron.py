"""Merges Megatron's `mp_rank_*` files into the tensors that a run on one device would have saved."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from checker.analysis.checkpoints.inert import fields
from checker.analysis.checkpoints.names import plain_name
from checker.analysis.checkpoints.pickles import TorchFile
from checker.analysis.checkpoints.stored import Stored, opener_of
from checker.errors import LimitError
from checker.scoring.blocks import same_bits

MAX_EXPERTS = 1024

_EMBEDDING, _OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
_VOCABULARY = re.compile(r"(word_embeddings|output_layer)\.(weight|bias)$")
# Fused QKV is laid out by query group, [q … q k v] for each, so its shards simply follow one another.
_SPLIT_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_(qkv|q|kv|fc1|q_proj|q_up_proj|kv_up_proj))\.(weight|bias)$"
)
_SPLIT_BY_COLUMNS = re.compile(r"linear_(proj|fc2)\.weight$")
_LAYER = re.compile(r"(.*?layers\.)(\d+)(?=\.)")
_EXPERT = re.compile(r"(.*\.local_experts\.)(\d+)(?=\.)")


class _Coordinates(NamedTuple):
    tensor: int
    pipeline: int
    expert: int


def read_megatron(folder: Path) -> dict[str, Stored]:
    folders = sorted(filter(Path.is_dir, folder.glob("mp_rank_*")))
    files = {path.name: TorchFile(opener_of(_model_file(path))) for path in folders}
    first = fields(next(iter(files.values())).root)
    args = fields(first.get("args"))
    if first.get("checkpoint_version", 3) < 2:
        raise ValueError("Megatron's checkpoint versions below 2 order QKV in another way and are not supported")
    ranks = {name: _rank(name, args) for name in files}
    tensor_size = _checked_sizes(list(ranks.values()), args).tensor
    expert_tensor_size = args.get("expert_tensor_parallel_size") or tensor_size
    if tensor_size % expert_tensor_size:
        raise ValueError(
            "an expert tensor-parallel size that does not divide the tensor-parallel size is not supported"
        )

    chunks: dict[tuple[int, int], dict[str, dict[str, Stored]]] = defaultdict(dict)
    for name, saved in files.items():
        for key, model in fields(saved.root).items():
            if virtual := re.fullmatch(r"model(\d*)", str(key)):
                tensors = dict(_by_expert(saved.tensors(model), args))
                chunks[int(virtual[1] or 0), ranks[name].pipeline][name] = tensors

    # Layers are numbered from 0 in each chunk, and run through all pipeline stages before the next virtual stage.
    shards: dict[str, dict[int, dict[str, Stored]]] = defaultdict(lambda: defaultdict(dict))
    layers_so_far: Counter[str] = Counter()
    for _, chunk in sorted(chunks.items()):
        layers = {}
        for stack, number in sorted({(m[1], int(m[2])) for t in chunk.values() for m in map(_LAYER.match, t) if m}):
            layers[f"{stack}{number}"] = f"{stack}{layers_so_far[stack]}"
            layers_so_far[stack] += 1
        for file, tensors in chunk.items():
            experts = 1 + max((int(match[2]) for match in map(_EXPERT.match, tensors) if match), default=0)
            for name, stored in tensors.items():
                part = ranks[file].tensor
                if layer := _LAYER.match(name):
                    name = layers[layer[0]] + name[layer.end() :]
                if expert := _EXPERT.match(name):
                    name = f"{expert[1]}{int(expert[2]) + experts * ranks[file].expert}{name[expert.end() :]}"
                    part %= expert_tensor_size
                if name == _OUTPUT and args.get("untie_embeddings_and_output_weights") is False:
                    name = _EMBEDDING if _EMBEDDING in shards else name  # the last stage's copy of a tied embedding
                is_split = _SPLIT_BY_ROWS.search(name) or _SPLIT_BY_COLUMNS.search(name)
                shards[name][part if is_split else 0][file] = stored

    merged, strays = {}, {}
    for name, parts in shards.items():
        pieces = []
        for _, copies in sorted(parts.items()):
            (_, piece), *others = copies.items()
            pieces.append(piece)
            values = piece.load() if others else torch.empty(0)
            for file, copy in others:
                if not same_bits(values, copy.load()):
                    strays[f"{name} (differing copy in {file})"] = copy
        merged[name] = pieces
    return with_vocabulary({name: _join(name, merged) for name in merged}, args) | strays


def with_vocabulary(tensors: dict[str, Stored], args: dict[str, Any]) -> dict[str, Stored]:
    """Marks the embeddings, whose rows are padded to a multiple that depends on the tensor-parallel size."""
    multiple = int(args.get("make_vocab_size_divisible_by") or 1) * int(args.get("tensor_model_parallel_size") or 1)
    for name in filter(_VOCABULARY.search, tensors):
        rows = tensors[name].shape[0]
        fewest = max(rows - multiple + 1, 1)
        stated = (args.get("vocab_size") or 0) + (args.get("vocab_extra_ids") or 0)
        tensors[name] = replace(
            tensors[name], vocabulary=(stated, stated) if fewest <= stated <= rows else (fewest, rows)
        )
    return tensors


def _model_file(folder: Path) -> Path:
    older = folder / "model_rng.pt"
    return older if older.exists() else folder / "model_optim_rng.pt"


def _rank(name: str, args: dict[str, Any]) -> _Coordinates:
    """mp_rank_{tensor}[_{pipeline}][_{expert}]: a kind of parallelism that is off has no number."""
    numbers = [int(number) for number in name.split("_")[2:]]
    if len(numbers) == 2 and args.get("pipeline_model_parallel_size") == 1:
        numbers.insert(1, 0)
    return _Coordinates(*[*numbers, 0, 0][:3])


def _checked_sizes(ranks: list[_Coordinates], args: dict[str, Any]) -> _Coordinates:
    sizes = _Coordinates(
        *(
            max(args.get(f"{kind}_model_parallel_size") or 1, 1 + max(rank[axis] for rank in ranks))
            for axis, kind in enumerate(_Coordinates._fields)
        )
    )
    for stage in range(sizes.pipeline):
        for axis in (0, 2):
            present = {rank[axis] for rank in ranks if rank.pipeline == stage}
            if len(present) < sizes[axis]:
                absent = min(set(range(len(present) + 1)) - present)
                raise ValueError(
                    f"the file of {_Coordinates._fields[axis]} rank {absent}, pipeline stage {stage} is missing"
                )
    return sizes


def _by_expert(tensors: dict[str, Stored], args: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    """Megatron Core's names, with the experts of a grouped MLP apart as a sequential MLP has them."""
    for name, stored in tensors.items():
        name = re.sub(r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$", r".experts.local_experts.\2.\1", name)
        name = name if plain_name(name) in tensors else plain_name(name)
        grouped = re.fullmatch(r"(.*\.experts)\.weight([12])", name)
        if not grouped:
            yield name, stored
            continue
        count = args["num_experts"] // (args.get("expert_model_parallel_size") or 1)
        if count > MAX_EXPERTS:
            raise LimitError(f"it has over {MAX_EXPERTS:,} experts on one rank")
        rows, columns = stored.shape
        shape = (rows, columns // count) if grouped[2] == "1" else (rows // count, columns)
        for expert in range(min(count, rows * columns)):
            member = Stored(shape[::-1], partial(_one_expert, stored, expert, shape))
            yield f"{grouped[1]}.local_experts.{expert}.linear_fc{grouped[2]}.weight", member


def _one_expert(grouped: Stored, expert: int, shape: tuple[int, int]) -> torch.Tensor:
    return grouped.load().reshape(-1, *shape)[expert].T


def _join(name: str, shards: dict[str, list[Stored]]) -> Stored:
    pieces = shards[name]
    if len(pieces) == 1:
        return pieces[0]
    axis = 1 if _SPLIT_BY_COLUMNS.search(name) else 0
    # A gated MLP (SwiGLU, GeGLU) is twice as wide going in as coming out, and each shard is [gate, up].
    second = shards.get(name.rpartition("linear_fc1.")[0] + "linear_fc2.weight") if "linear_fc1." in name else None
    halves = 2 if second and pieces[0].shape[0] == 2 * second[0].shape[1] else 1

    def load() -> torch.Tensor:
        parts = [piece.load().chunk(halves) for piece in pieces]
        return torch.cat([part[half] for half in range(halves) for part in parts], axis)

    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    return Stored(tuple(shape), load)
