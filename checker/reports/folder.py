"""The results folder. Fixed names always hold the latest results, and nothing is ever overwritten.

A marker file lists what the latest command wrote, so only apicheck's own files are ever moved.
"""

import fcntl
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TextIO

from bench_functions.trees import map_leaves
from checker.errors import OutputError, ResumeError

DEFAULT_FOLDER = Path("apicheck-results")
SUMMARY = "summary.json"
ERROR_DATA = "error_data"
_COMMON_NAMES = (SUMMARY, "report.html")
_RUN_NAMES = ("junit.xml", "repro", ERROR_DATA, "journal.jsonl")
_MARKER = ".apicheck.json"
_MARKER_VERSION = 1
_TIMESTAMP = "%Y%m%d%H%M%S"


def result_csv(folder: Path, timestamp: str) -> Path:
    return folder / f"accuracy_checking_result_{timestamp}.csv"


def details_csv(folder: Path, timestamp: str) -> Path:
    return folder / f"accuracy_checking_details_{timestamp}.csv"


@contextmanager
def output_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    """A text file that appears whole or not at all."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.partial")
    with output_errors(path):
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with output_errors(path):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def strict(value: Any) -> Any:
    """Plain data with NaN and infinities as the strings `nan`, `inf` and `-inf`, since JSON has none."""
    return map_leaves(lambda leaf: str(leaf) if isinstance(leaf, float) and not math.isfinite(leaf) else leaf, value)


def write_json(path: Path, content: Any) -> None:
    with writing(path) as file:
        json.dump(strict(content), file, indent=1, allow_nan=False, default=os.fspath)
        file.write("\n")


@contextmanager
def lock(out: Path | str | None) -> Iterator[Path]:
    """Creates the folder and keeps other commands out of it. The lock ends with the process, however that ends."""
    folder = DEFAULT_FOLDER if out is None else Path(out)
    with output_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".apicheck.lock").open("a")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"another apicheck is writing to {folder}; wait for it or choose another -o") from None
        except OSError:
            pass  # cluster file systems can be mounted without locks
        yield folder


def latest(folder: Path) -> dict[str, Any] | None:
    """The `command`, `timestamp` and file `names` of the latest results in a folder."""
    path = folder / _MARKER
    if not path.exists():
        return None
    try:
        marker = json.loads(path.read_bytes())
        if marker["version"] > _MARKER_VERSION:
            raise ResumeError(f"{folder} was written by a newer apicheck; upgrade, or choose another -o")
        are_plain = all(re.fullmatch(r"\w[\w.-]*", name) for name in marker["names"])
        if are_plain and re.fullmatch("[0-9]{14}", marker["timestamp"]):
            return {"previous": "", **marker, "command": marker["command"]}
    except OSError as error:
        raise OutputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        pass
    raise ResumeError(f"{path} is damaged; choose another -o")


def claim(folder: Path, command: str = "run", names: Iterable[str] = ()) -> str:
    """Makes room for a command's results and returns a timestamp that is new to the folder.

    `names` are the fixed names that another command than `run` writes besides summary.json and report.html.
    """
    wanted = [*_COMMON_NAMES, *(_RUN_NAMES if command == "run" else names)]
    with output_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        earlier = latest(folder) or {"timestamp": "", "previous": "", "names": []}
        finished = earlier["timestamp"] if (folder / SUMMARY).exists() else earlier["previous"]
        if ERROR_DATA in wanted and ERROR_DATA not in earlier["names"] and (folder / ERROR_DATA).exists():
            wanted.remove(ERROR_DATA)  # msprobe's
        for name in wanted:
            if name not in earlier["names"] and os.path.lexists(folder / name):
                raise OutputError(f"{folder / name} is not from apicheck and would be replaced; choose another -o")
        archive = folder / "earlier" / earlier["timestamp"]
        for name in earlier["names"]:
            if os.path.lexists(folder / name):
                archive.mkdir(parents=True, exist_ok=True)
                (folder / name).rename(archive / name)
        timestamp = _new_timestamp(folder, earlier["timestamp"])
    marker = {"command": command, "timestamp": timestamp, "previous": finished, "names": wanted}
    write_json(folder / _MARKER, {"version": _MARKER_VERSION, **marker})
    return timestamp


def error_data(folder: Path) -> Path:
    marker = latest(folder)
    if marker and ERROR_DATA not in marker["names"]:
        return folder / f"{ERROR_DATA}_{marker['timestamp']}"
    return folder / ERROR_DATA


def baseline_files(baseline: str, out: Path | str | None) -> list[Path]:
    """Where a baseline is, newest first. A folder's own summary.json moves aside when the next run starts there."""
    path, folder = Path(baseline), DEFAULT_FOLDER if out is None else Path(out)
    if path.resolve() in (folder.resolve(), (folder / SUMMARY).resolve()) and (marker := latest(folder)):
        places = (folder / SUMMARY, folder / "earlier" / marker["previous"] / SUMMARY)
        return [place for place in places if place.exists()] or [path]
    return [path]


def _new_timestamp(folder: Path, previous: str) -> str:
    taken = " ".join((previous, *os.listdir(folder), *(path.name for path in folder.glob("earlier/*"))))
    moment = datetime.now()
    while moment.strftime(_TIMESTAMP) in taken:
        moment += timedelta(seconds=1)
    return moment.strftime(_TIMESTAMP)


@contextmanager
def results_folder(out: Path | str | None, command: str, names: Iterable[str] = ()) -> Iterator[tuple[Path, str]]:
    """`lock` and `claim` in one: the folder and its new timestamp."""
    with lock(out) as folder:
        yield folder, claim(folder, command, names)
