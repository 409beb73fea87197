"""Finds the checkpoint at a path and lists its tensors."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from checker.analysis.checkpoints.distributed import read_distributed
from checker.analysis.checkpoints.formats import read_file
from checker.analysis.checkpoints.inert import fields
from checker.analysis.checkpoints.megatron import read_megatron, with_vocabulary
from checker.analysis.checkpoints.pickles import TorchFile
from checker.analysis.checkpoints.stored import Stored, opener_of
from checker.errors import InputError, LimitError

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A damaged pickle can raise anything, so every failure becomes an error that names the checkpoint."""
    try:
        yield
    except Exception as error:
        plain = isinstance(error, ValueError | OSError | EOFError | InputError) and str(error)
        cause = plain or f"it is damaged or cut short ({traceback.format_exception_only(error)[-1].strip()})"
        kind = LimitError if isinstance(error, LimitError) else InputError
        raise kind(f"Cannot read the checkpoint {path}: {cause}") from error


def read_checkpoint(path: Path) -> dict[str, Stored]:
    with reading(path):
        return _read_folder(path) if path.is_dir() else _read_files(path)


def _read_files(path: Path) -> dict[str, Stored]:
    if path.suffix.lower() != ".json":
        return read_file(path)
    shard_of = json.loads(path.read_bytes())
    shard_of = shard_of.get("weight_map", shard_of)  # MindFormers' param_name_map.json may be the map itself
    shards = {file: read_file(path.parent / Path(file).name) for file in set(shard_of.values())}
    return {name: shards[file][name] for name, file in shard_of.items()}


def _read_folder(folder: Path) -> dict[str, Stored]:
    if (tracker := folder / "latest_checkpointed_iteration.txt").exists():
        iteration = tracker.read_text(encoding="utf-8-sig").strip().lower()
        return _read_folder(folder / (iteration if iteration == "release" else f"iter_{int(iteration):07d}"))
    if any(path.is_dir() for path in folder.glob("mp_rank_*")):
        return read_megatron(folder)
    if (folder / ".metadata").exists():
        tensors = read_distributed(folder, is_megatron=(folder / "metadata.json").exists())
        if (common := folder / "common.pt").exists():
            return with_vocabulary(tensors, fields(fields(TorchFile(opener_of(common)).root).get("args")))
        return tensors
    files = sorted(folder.iterdir())
    for suffix in ("safetensors.index.json", ".index.json", "param_name_map.json", ".safetensors", _SUFFIXES):
        found = [path for path in files if path.name.lower().endswith(suffix)]
        if len(found) > 1:
            raise ValueError(f"it holds several ({found[0].name}, {found[1].name}, …); name the one to compare")
        if found:
            return _read_files(found[0])
    raise ValueError("the folder holds no checkpoint")
