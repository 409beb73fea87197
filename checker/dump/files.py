"""Small JSON files, and the files that lie beside a dump. Nothing in a dump can name a file outside its folder."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from checker.dump.limits import GIB, format_size
from checker.dump.model import TensorSpec
from checker.errors import InputError, LimitError

TENSOR_FOLDER = "dump_tensor_data"


def decoded(content: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM. A byte of another encoding becomes a lone surrogate."""
    encoding = json.detect_encoding(content)
    return content.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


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
        if not _may_lead_out(folder, name):
            return folder / name if os.path.isfile(os.path.join(folder, name)) else None
        root = os.path.join(os.path.realpath(folder), "")
        path = os.path.realpath(os.path.join(root, name))
        if not f"{path}/".startswith(root):
            raise InputError(f"{name} lies outside the dump's folder; copy the file itself into it")
        return Path(path) if os.path.isfile(path) else None
    except (OSError, ValueError):  # an overlong name, or a NUL in it
        return None


def _may_lead_out(folder: Path, name: str) -> bool:
    """Looks at the name's own parts alone. Resolving the whole path takes longer than reading a small tensor."""
    path = os.fspath(folder)
    for part in name.split("/"):
        path = f"{path}/{part}"
        if part in ("", "..") or os.path.islink(path):
            return True
    return False


def tensor_path(dump_folder: Path, spec: TensorSpec) -> Path:
    """`dump_data_dir` is never used: it is stale once a dump is copied, and a dump is untrusted."""
    if spec.data_name is None:
        raise InputError("the dump has no file for this tensor; dump with task `tensor` to save it")
    for name in (os.path.join(TENSOR_FOLDER, spec.data_name), spec.data_name):
        if path := file_inside(dump_folder, name):
            return path
    raise InputError(
        f"the tensor file {spec.data_name} is missing; put {TENSOR_FOLDER}/ beside dump.json, "
        "or send both in one zip or tar archive"
    )


def tensor_stamps(dump_folder: Path, specs: Iterable[TensorSpec]) -> list[tuple[int, int] | None]:
    """The size and time of each tensor's file, to notice a change without reading it. None for a missing file."""
    stamps: list[tuple[int, int] | None] = []
    for spec in specs:
        if spec.data_name:
            try:
                status = tensor_path(dump_folder, spec).stat()
                stamps.append((status.st_size, status.st_mtime_ns))
            except (InputError, OSError):
                stamps.append(None)
    return stamps
