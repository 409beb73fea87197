"""The record of finished cases from which a run resumes: a header, then one JSON line per case."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from checker.errors import OutputError, ResumeError
from checker.records import CaseResult

NAME = "journal.jsonl"
VERSION = 1
_ENTRY = TypeAdapter(tuple[int, CaseResult], config=ConfigDict(ser_json_inf_nan="constants"))


class Journal:
    """Opens a folder's journal, or starts one.

    `identity` holds what all verdicts depend on, and another one is refused. `stamp` gives, for a case's number, what
    its verdict alone depends on; a case whose stamp has changed is not among the `results`.
    """

    def __init__(self, folder: Path, identity: dict[str, Any], stamp: Callable[[int], int]) -> None:
        self._path, self._stamp = folder / NAME, stamp
        self.results: dict[int, CaseResult] = {}
        header = json.dumps({"version": VERSION, **identity})
        try:
            whole = self._read(json.loads(header)) if self._path.exists() else 0
            self._file = self._path.open("ab", buffering=0)
            self._file.truncate(whole)
        except OSError as error:
            raise OutputError(f"cannot write {self._path}: {error.strerror}") from error
        if not whole:
            self._append(header.encode())

    def add(self, number: int, result: CaseResult) -> None:
        self.results[number] = result
        # Through the json module, which escapes the lone surrogates that a dump's text may hold.
        self._append(json.dumps([*_ENTRY.dump_python((number, result)), self._stamp(number)]).encode())

    def close(self) -> None:
        self._file.close()

    def _append(self, line: bytes) -> None:
        try:
            rest = line + b"\n"
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise OutputError(f"cannot write {self._path}: {error.strerror}") from error

    def _read(self, expected: dict[str, Any]) -> int:
        """Loads the entries, and returns how many bytes are whole. A killed run may leave half a line."""
        whole = 0
        with self._path.open("rb") as file:
            for line in file:
                try:
                    content = json.loads(line)
                    if not line.endswith(b"\n"):
                        break
                    if whole:
                        number, result = _ENTRY.validate_python(content[:2])
                        if content[2:] in ([], [self._stamp(number)]):  # release 0.1.0 wrote no stamp
                            self.results[number] = result
                    else:
                        _require_same(dict(content), expected)
                except (ValueError, TypeError, LookupError):
                    break
                whole += len(line)
        return whole


def _require_same(header: dict[str, Any], expected: dict[str, Any]) -> None:
    if header.get("version") != VERSION:
        raise ResumeError("cannot resume: the run was started by another version of apicheck; run without --resume")
    if changed := [name for name, value in expected.items() if header.get(name) != value]:
        raise ResumeError(f"cannot resume: these have changed since the run began: {', '.join(changed)}")
