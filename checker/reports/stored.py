"""Reads the result CSV of an earlier run, apicheck's or msprobe's."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from checker.dump.files import decoded
from checker.errors import InputError
from checker.records import Status
from checker.reports.baseline import read_summary
from checker.reports.folder import SUMMARY, latest, result_csv
from checker.reports.msprobe_csv import RESULT_HEADER

_STATUSES = {"": None} | {status.value.lower(): status for status in Status}
_FIRST_COLUMN = re.compile(rf'(?<![^\r\n]) *"? *{RESULT_HEADER[0]} *"? *(?P<separator>[,;\t|])', re.IGNORECASE)


class StoredRow(NamedTuple):
    forward: Status | None
    backward: Status | None
    message: str


def read_table(path: Path) -> tuple[str, str]:
    """A table's text, and its separator: a spreadsheet may have saved it again with another."""
    try:
        text = decoded(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    header = _FIRST_COLUMN.search(text)
    if header is None:
        raise InputError(f"{path} is not a result CSV: it has no header line that starts with {RESULT_HEADER[0]}")
    return text[header.start() :], header["separator"]


def read_csv(path: Path) -> Iterator[list[str]]:
    """The rows that are not blank, from the header on."""
    text, separator = read_table(path)
    csv.field_size_limit(1 << 24)
    try:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        yield from (row for row in rows if "".join(row).strip())
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error


def read_results(path: Path) -> dict[str, StoredRow]:
    rows = read_csv(path)
    if [name.strip().lower() for name in next(rows, [])[:4]] != [name.lower() for name in RESULT_HEADER]:
        raise InputError(f"{path} is not a result CSV: its header must be {','.join(RESULT_HEADER)}")
    results: dict[str, StoredRow] = {}
    for row in rows:
        name, forward, backward, message = (text.strip() for text in [*row, "", "", ""][:4])
        if not (forward or backward) or forward.lower() not in _STATUSES or backward.lower() not in _STATUSES:
            raise InputError(f"{path}: the row of {name[:200]!r} has no status of pass, warning, error or SKIP")
        if not name.isprintable():
            raise InputError(f"{path}: the name {name[:200]!r} is not UTF-8 text. Save the file as CSV UTF-8.")
        stored = StoredRow(_STATUSES[forward.lower()], _STATUSES[backward.lower()], message)
        if results.setdefault(name, stored)[:2] != stored[:2]:
            raise InputError(f"{path} has two different verdicts for {name[:200]!r}")
    return results


def find_results(path: Path) -> tuple[Path, Path | None]:
    """The result CSV of a folder, a summary.json or a CSV, and the summary.json of that run if it has one."""
    if path.suffix.lower() == ".json" or (path / SUMMARY).exists():
        folder = (path if path.is_dir() else path.parent).resolve()
        # Earlier summaries move to earlier/<timestamp>/, and their CSVs stay.
        home = folder.parent.parent if folder.parent.name == "earlier" else folder
        return result_csv(home, str(read_summary(path).get("timestamp"))), path
    if not path.is_dir():
        timestamp, marker = path.stem.rpartition("_")[2], latest(path.parent)
        folder = path.parent if marker and marker["timestamp"] == timestamp else path.parent / "earlier" / timestamp
        return path, folder / SUMMARY if (folder / SUMMARY).exists() else None
    if latest(path):
        raise InputError(f"the latest run in {path} did not finish; finish it with --resume, or name a result CSV")
    if found := sorted(path.glob(result_csv(Path(), "*").name)):
        return found[-1], None
    raise InputError(f"{path} holds no accuracy_checking_result_*.csv; give the -o folder of a run")
