"""CSV files in msprobe's dialect (UTF-8 with a BOM, CRLF) that are safe to open in a spreadsheet."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from checker.reports.folder import writing
from checker.reports.text import one_line

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def cell(value: object) -> str:
    """One line of text that no spreadsheet takes for a formula; numbers stay numbers."""
    if value is None:
        return ""
    if isinstance(value, (int, float)):
        return str(value)
    text = one_line(value if isinstance(value, str) else str(value))
    if _FORMULA.match(text):
        text = "'" + text
    # Spreadsheets in some locales split at semicolons too.
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text or ";" in text else text


def cells(values: Iterable[object]) -> str:
    return ",".join(map(cell, values))


def write_lines(path: Path, header: Sequence[str], lines: Iterable[str]) -> None:
    """Streams rows that `cells` has already formatted."""
    with writing(path) as file:
        file.write("\ufeff" + cells(header) + "\r\n")
        file.writelines(line + "\r\n" for line in lines)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    write_lines(path, header, map(cells, rows))
