"""Writes one rank's dump in msprobe's format. The files are complete JSON after every `write`."""

import json
import linecache
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from checker.dump.files import TENSOR_FOLDER
from checker.dump.reader import FORMAT_VERSION

Stack = tuple[tuple[str, int, str], ...]  # file, line and function, innermost first
_encode = json.JSONEncoder(check_circular=False).encode


class DumpWriter:
    def __init__(self, folder: Path, framework: str, task: str, level: str) -> None:
        self.folder = folder
        self.tensor_folder = folder / TENSOR_FOLDER
        saves = task != "statistics"
        if saves:
            self.tensor_folder.mkdir()
        header = {
            "task": task,
            "level": level,
            "framework": framework,
            "apicheck_format": FORMAT_VERSION,
            "dump_data_dir": str(self.tensor_folder.absolute()) if saves else None,
        }
        self._records = _GrowingObject(folder / "dump.json", _encode(header)[:-1] + ', "data": {', "}}")
        self._stacks = _GrowingObject(folder / "stack.json")
        self._parents = _GrowingObject(folder / "construct.json")
        self._frames: dict[tuple[str, int, str], str] = {}

    def write(self, records: Mapping[str, Any], stacks: Mapping[str, Stack], parents: Mapping[str, str | None]) -> None:
        """Each mapping goes by record name."""
        self._records.extend(records.items())
        callers = defaultdict(list)
        for name, stack in stacks.items():
            callers[stack].append(name)
        entries = [(names, [self._frame(frame) for frame in stack]) for stack, names in callers.items()]
        self._stacks.extend((str(index), entry) for index, entry in enumerate(entries, self._stacks.count))
        self._parents.extend(parents.items())

    def _frame(self, frame: tuple[str, int, str]) -> str:
        if frame not in self._frames:
            file, line, function = frame
            code = linecache.getline(file, line or 0).strip()
            self._frames[frame] = f"File {file}, line {line}, in {function}, \n {code}"
        return self._frames[frame]


def file_name(slot: str, suffix: str) -> str:
    """The file of a tensor such as `Mint.cat.0.forward.input.0.1`. Module names and dict keys may hold any text."""
    plain = re.sub(r"[^\w.-]", "_", slot, flags=re.ASCII)[:200]
    return plain + suffix if plain == slot else f"{plain}.{zlib.crc32(ascii(slot).encode()):08x}{suffix}"


class _GrowingObject:
    """A JSON object on disk, one member a line. New members take the place of the closing braces."""

    def __init__(self, path: Path, opening: str = "{", closing: str = "}") -> None:
        self.count = 0
        self._path = path
        self._closing = f"\n{closing}\n".encode()
        self._end = len(opening)
        with path.open("xb") as file:
            file.write(opening.encode() + self._closing)

    def extend(self, members: Iterable[tuple[str, Any]]) -> None:
        lines = [f"\n{_encode(key)}: {_encode(value)}" for key, value in members]
        if not lines:
            return
        text = (("," if self.count else "") + ",".join(lines)).encode()
        try:
            self._end_with(text)
        except OSError:  # a full disk must not cost the earlier records
            self._end_with(b"")
            raise
        self._end += len(text)
        self.count += len(lines)

    def _end_with(self, text: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._end)
            file.write(text + self._closing)
            file.truncate()
