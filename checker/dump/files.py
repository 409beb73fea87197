"""Small JSON files, and the files that lie beside a dump. Nothing in a dump can name a file outside its folder."""

import json
from pathlib import Path
from typing import Any

from checker.dump.limits import GIB, format_size
from checker.dump.model import TensorSpec
from checker.errors import InputError, LimitError

TENSOR_FOLDER = "dump_tensor_data"


def read_json(path: Path, expected: str, max_bytes: int = GIB) -> Any:
    try:
        if path.stat().st_size > max_bytes:
            raise LimitError(f"{path} is over the limit of {format_size(max_bytes)}; expected {expected}")
        with path.open("rb") as file:
            return json.loads(file.read(max_bytes))  # a pipe has no size
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON, or is damaged ({error}); expected {expected}") from error


def file_inside(folder: Path, name: str) -> Path | None:
    """The regular file of that name; None if there is none. Raises InputError if the name leads out of the folder."""
    try:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise InputError(f"{name} lies outside the dump's folder; copy the file itself into it")
        return path if path.is_file() else None
    except (OSError, ValueError, RuntimeError):  # an overlong name, a NUL in it, a loop of links
        return None


def tensor_path(dump_folder: Path, spec: TensorSpec) -> Path:
    """`dump_data_dir` is never used: it is stale once a dump is copied, and a dump is untrusted."""
    if spec.data_name is None:
        raise InputError("the dump has no file for this tensor; dump with task `tensor` to save it")
    for name in (Path(TENSOR_FOLDER, spec.data_name), spec.data_name):
        if path := file_inside(Path(dump_folder), str(name)):
            return path
    raise InputError(
        f"the tensor file {spec.data_name} is missing; put {TENSOR_FOLDER}/ beside dump.json, "
        "or send both in one zip or tar archive"
    )
