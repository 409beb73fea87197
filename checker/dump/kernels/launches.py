"""What one folder of a kernel dump holds: the tensors of each launch, from the files' names or from statistic.csv."""

import csv
import math
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from checker.dump.dtypes import parse_dtype
from checker.dump.files import file_inside
from checker.dump.kernels.ir import file_spelling
from checker.dump.limits import MAX_JSON_BYTES, MAX_RANK, MAX_RECORDS, format_size
from checker.dump.model import TensorSpec
from checker.dump.names import printable
from checker.errors import InputError, LimitError

STATISTICS = "statistic.csv"
_LONG_NAMES = "mapping.csv"  # a file whose name would be too long has a number, which this table explains
# Type, name, task, stream, time, side, slot, format and, since MindSpore 2.4, dtype. GE adds numbers after the time.
_FILE = re.compile(
    r"([^.]+)\.(.+?)\.[0-9]+\.[0-9]+\.([0-9]{1,20})(?:\.[0-9]+)*\.(input|output)\.([0-9]{1,5})\.(\w+)(?:\.(\w+))?\.npy"
)
_NUMBERED_FILE = re.compile(r"[0-9]+\.npy")
_LONGEST_NAME = 4096
NOT_KERNELS = ("Parameter", "GetNext")  # the weights after the step, and the data set's queue


class Dumped(NamedTuple):
    """One tensor: a file, or a row of statistics."""

    file: str | None = None  # its name in the folder
    dtype: str | None = None
    layout: str = "DefaultFormat"
    statistics: TensorSpec | None = None


@dataclass(slots=True)
class Launch:
    primitive: str
    name: str  # with its scope, in the files' spelling
    time: int
    inputs: dict[int, Dumped] = field(default_factory=dict)  # by slot
    outputs: dict[int, Dumped] = field(default_factory=dict)

    @property
    def tensors(self) -> tuple[Dumped, ...]:
        return *self.inputs.values(), *self.outputs.values()


class _Entry(NamedTuple):
    time: int
    primitive: str
    name: str
    side: str
    slot: int
    dumped: Dumped


def holds_kernels(names: Collection[str]) -> bool:
    has_long_names = _LONG_NAMES in names and any(map(_NUMBERED_FILE.fullmatch, names))
    return STATISTICS in names or has_long_names or any(map(_FILE.fullmatch, names))


def read_launches(folder: Path) -> list[Launch]:
    """In the order of time. Where a dump has both, the files count and not the table."""
    entries = list(_files(folder)) or list(_rows(folder))
    if not entries:
        raise InputError(f"{folder / STATISTICS} lists no kernel. Copy it again, or let the dumped step finish.")
    launches, latest = [], dict[str, Launch]()
    for time, primitive, name, side, slot, dumped in sorted(entries, key=lambda entry: entry.time):
        if primitive in NOT_KERNELS:
            continue
        launch = latest.get(name)
        if launch is None or slot in (launch.inputs if side == "input" else launch.outputs):  # as in a loop
            launch = latest[name] = Launch(primitive, name, time)
            launches.append(launch)
        (launch.inputs if side == "input" else launch.outputs)[slot] = dumped
    return launches


@contextmanager
def text_of(folder: Path, name: str) -> Iterator[IO[str] | None]:
    """None where there is no such file."""
    if not (path := file_inside(folder, name)):
        yield None
        return
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise LimitError(f"{path} is over the limit of {format_size(MAX_JSON_BYTES)}")
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except csv.Error as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _files(folder: Path) -> Iterator[_Entry]:
    with text_of(folder, _LONG_NAMES) as table:
        long_names = {row[0].strip(): row[1].strip() for row in csv.reader(table or ()) if len(row) > 1}
    for file in sorted(os.listdir(folder)):
        if found := _FILE.fullmatch(long_names.get(file, file)[:_LONGEST_NAME]):
            primitive, name, time, side, slot, layout, dtype = found.groups()
            dumped = Dumped(file, parse_dtype(dtype or ""), layout)
            yield _Entry(int(time), printable(primitive, 100), file_spelling(name), side, int(slot), dumped)
        elif _NUMBERED_FILE.fullmatch(file):
            raise InputError(
                f"{folder / file} is not listed in {_LONG_NAMES}, which holds its real name. Copy that file too."
            )


def _rows(folder: Path) -> Iterator[_Entry]:
    with text_of(folder, STATISTICS) as table:
        rows = csv.DictReader(table or (), skipinitialspace=True)
        for row in rows:
            if rows.line_num > MAX_RECORDS * 4:
                raise LimitError(f"{folder / STATISTICS} has more than the limit of {MAX_RECORDS * 4:,} rows")
            # A process that appends to the table repeats its head.
            if row.get("Op Type") == "Op Type" or not any(row.values()):
                continue
            try:
                yield _entry(row)
            except (KeyError, ValueError, TypeError, AttributeError) as error:
                cause = f"it has no column {error}" if isinstance(error, KeyError) else "it is cut short or damaged"
                raise InputError(
                    f"cannot read line {rows.line_num} of {folder / STATISTICS}: {cause}. Pass MindSpore's own file."
                ) from error


def _entry(row: dict[str, str]) -> _Entry:
    side = (row["Input/Output"] if "Input/Output" in row else row["IO"]).lower()
    shape = tuple(map(int, re.findall("[0-9]{1,18}", row["Shape"])))
    if side not in ("input", "output") or len(shape) > MAX_RANK or None in row.values():
        raise ValueError(side)
    dtype = parse_dtype(row["Data Type"].removeprefix("DT_").replace("BF16", "bfloat16"))
    dumped = Dumped(None, dtype, statistics=_statistics(row, dtype, shape) if dtype else None)
    name = file_spelling(row["Op Name"])
    return _Entry(int(row["Timestamp"]), printable(row["Op Type"], 100), name, side, int(row["Slot"]), dumped)


def _statistics(row: dict[str, str], dtype: str, shape: tuple[int, ...]) -> TensorSpec:
    """They have six digits, which is too few to hold a kernel to."""

    def number(column: str) -> float | None:
        text = row.get(column, "").strip().lower()
        if text in ("", "null", "none", "n/a"):
            return None
        return float(text == "true") if text in ("true", "false") else float(text)

    low, high = number("Min Value"), number("Max Value")
    spec = TensorSpec(dtype, shape, low, high, number("Avg Value"), number("L2Norm Value"), is_measured=False)
    spec.checksum = printable(row.get("MD5") or row.get("MD5 Value") or row.get("SHA1") or "", 100) or None
    # Some versions count NaN and infinities, and leave them out of the extremes.
    if number("Negative Inf Count"):
        spec.min = -math.inf
    if number("Positive Inf Count"):
        spec.max = math.inf
    if number("NaN Count"):
        spec.min = spec.max = math.nan
    if low is not None and high is not None:
        if low > high and (spec.min, spec.max) == (low, high):  # they were left as they began: no element was finite
            spec.min = spec.max = math.nan if math.prod(shape) else None
        elif -math.inf < low <= high < math.inf and (spec.min, spec.max) != (low, high):
            spec.finite_range = low, high
    return spec
