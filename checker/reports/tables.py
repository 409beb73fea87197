"""CSV files in msprobe's dialect (UTF-8 with a BOM, CRLF) that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace

from checker.reports.folder import writing
from checker.reports.text import one_line

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_PLAIN = re.compile(r"[A-Za-z0-9_./]+")
# `writerow` returns what `write` does: the line. Spreadsheets may split at semicolons too, and `csv` quotes a cell
# that holds its line terminator, so the terminator is a semicolon here and `cells` takes it off again.
_as_line = csv.writer(SimpleNamespace(write=str), lineterminator=";").writerow


def _guarded(text: str) -> str:
    """One line of text that no spreadsheet takes for a formula."""
    text = one_line(text)
    return "'" + text if _FORMULA.match(text) else text


def cells(*values: object) -> str:
    """A row or a part of one. Large tables format the parts that repeat once, and join them with commas."""
    return _as_line([_guarded(value) if isinstance(value, str) else value for value in values]).removesuffix(";")


def name_cell(name: str) -> str:
    """As `cells`, but several times as fast for the usual names of calls, which come by the million."""
    return name if _PLAIN.fullmatch(name) else cells(name)


def write_lines(path: Path, header: Sequence[str], lines: Iterable[str]) -> None:
    """Streams rows that `cells` has already formatted."""
    with writing(path) as file:
        file.write("\ufeff" + cells(*header) + "\r\n")
        file.writelines(line + "\r\n" for line in lines)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    write_lines(path, header, (cells(*row) for row in rows))
