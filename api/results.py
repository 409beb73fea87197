"""A finished job's files, under the names that clients use."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

REPRO_ZIP = "repro.zip"
_ALIASES = {"result.csv": "*_result_*.csv", "details.csv": "*_details_*.csv"}


def sync(*paths: Path) -> None:
    """Make files, or a folder's entries, outlast a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def file_names(results: Path) -> list[str]:
    """The files worth offering."""
    aliased = {path: alias for alias, pattern in _ALIASES.items() for path in results.glob(pattern)}
    paths = (path for path in results.iterdir() if path.is_file() and path.suffix != ".jsonl")
    names = [aliased.get(path, path.name) for path in paths if not path.name.startswith(".")]
    return sorted([*names, REPRO_ZIP] if any(results.glob("repro/*")) else names)


def remove_reports(results: Path) -> None:
    """Keeps the journal and the folder's marker, from which `apicheck run --resume` can still finish the job."""
    for path in results.glob("[!.]*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path.suffix != ".jsonl":
            with suppress(OSError):
                path.unlink()


def find_file(results: Path, name: str) -> Path | None:
    """Pages link to their neighbours and to repro scripts, so any file below `results` is served."""
    if name in _ALIASES:
        return next(results.glob(_ALIASES[name]), None)
    if name == REPRO_ZIP and find_file(results, "details.csv"):
        return _repro_zip(results)
    try:
        path = (results / name).resolve(strict=True)
    except (OSError, ValueError):
        return None
    return path if path.is_relative_to(results) and path.is_file() else None


def _repro_zip(results: Path) -> Path:
    """Packed when first asked for, since it can hold large tensors."""
    if not (results / REPRO_ZIP).exists():
        (results / "repro").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=results.parent) as scratch:
            Path(shutil.make_archive(f"{scratch}/repro", "zip", results, "repro")).replace(results / REPRO_ZIP)
    return results / REPRO_ZIP
