"""Reads a JSON object member by member, so that a large file never lies in memory whole."""

import bz2
import codecs
import gzip
import hashlib
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from checker.dump.limits import MAX_JSON_BYTES, MAX_RECORD_CHARACTERS, format_size
from checker.errors import InputError, LimitError

_CHUNK = 2**20
_LOOKAHEAD = 16  # longer than any token that could be cut at the buffer's end and still look whole or wrong
_SPACE = re.compile(r"[ \t\r\n]*")
_PLAIN_MEMBER = re.compile(r'[ \t\r\n]*,[ \t\r\n]*"([^"\\\x00-\x1f]*)": ?(?=\{)')
_decode = json.JSONDecoder().raw_decode
# By the first bytes of a file.
_COMPRESSIONS: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
_OTHER_PACKERS = {b"7z\xbc\xaf": "7-Zip", b"Rar!": "RAR", b"\x28\xb5\x2f\xfd": "zstd"}


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, decompressed if it is gzip, xz or bzip2 data."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file")
    with path.open("rb") as file:
        head = file.read(8)
    for start, packer in _OTHER_PACKERS.items():
        if head.startswith(start):
            raise InputError(f"{path} is packed with {packer}, which cannot be read. Unpack it, or use zip or tar.gz.")
    for start, open_compressed in _COMPRESSIONS.items():
        if head.startswith(start):
            return open_compressed(path)
    return path.open("rb")


@contextmanager
def open_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> Iterator["JsonStream"]:
    try:
        with open_bytes(path) as file:
            stream = JsonStream(file, str(path), max_bytes)
            if path.stat().st_size > max_bytes:
                raise stream.too_large()
            yield stream
    except EOFError:
        raise InputError(f"{path} is cut short: its compressed data ends early. Copy it again.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a dump: it is not UTF-8 text. Pass the dump.json that was written.") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


class JsonStream:
    def __init__(self, file: IO[bytes], name: str, max_bytes: int) -> None:
        self.hash = hashlib.sha256()
        self.size = 0
        self._file, self._name, self._max_bytes = file, name, max_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")()
        self._text = ""
        self._at = 0
        self._line = 1  # of the buffer's start

    def members(self) -> Iterator[str]:
        """The keys of the object that comes next. After each, read its value with `value` or `members`."""
        self._take("{")
        more = self.peek() != "}"
        while more:
            if self.peek() != '"':
                raise self._malformed("Expecting a name in double quotes", self._at)
            key = self.value()
            self._take(":")
            yield key
            while plain := _PLAIN_MEMBER.match(self._text, self._at):
                self._at = plain.end()
                yield plain[1]
            if more := self.peek() == ",":
                self._at += 1
        self._take("}")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                at_end = error.pos + _LOOKAHEAD > len(self._text) or error.msg.startswith("Unterminated string")
                position = error.pos - self._at
                if at_end and self._fill():
                    continue
                raise self._malformed(error.msg, self._at + position, at_end) from None
            except RecursionError:
                raise LimitError(f"{self._name} nests its values too deeply to be a dump") from None
            except ValueError:
                raise LimitError(f"{self._name} holds a number with thousands of digits") from None
            if end + _LOOKAHEAD <= len(self._text) or not self._fill():
                self._at = end
                return value

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            end = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if end < len(self._text) or not self._fill():
                self._at = end
                return self._text[end : end + 1]

    def finish(self) -> None:
        if self.peek():
            raise self._malformed("Extra data", self._at)

    def too_large(self) -> LimitError:
        return LimitError(
            f"{self._name} is larger than the limit of {format_size(self._max_bytes)}. "
            "Dump fewer steps or layers (msprobe's `scope` and `list` options)."
        )

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._malformed(f"Expecting {character!r}", self._at)
        self._at += 1

    def _fill(self) -> bool:
        """Drops what has been read and at least doubles the rest; False, with nothing changed, at the file's end."""
        pending = len(self._text) - self._at
        if pending > MAX_RECORD_CHARACTERS:
            limit = format_size(MAX_RECORD_CHARACTERS)
            raise LimitError(f"{self._name} holds a record that is larger than the limit of {limit}")
        chunk = self._file.read(max(_CHUNK, min(pending, MAX_RECORD_CHARACTERS - pending)))
        if not chunk:
            return False
        self.size += len(chunk)
        if self.size > self._max_bytes:
            raise self.too_large()
        self.hash.update(chunk)
        self._line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + self._decoder.decode(chunk), 0
        return True

    def _malformed(self, reason: str, position: int, at_end: bool = False) -> InputError:
        line = self._line + self._text.count("\n", 0, position)
        closed = self._text.rstrip().endswith("}") and not reason.startswith("Unterminated")
        if position >= len(self._text) or (at_end and not closed):
            return InputError(
                f"{self._name} is cut short (it ends at line {line}). The process was probably killed while writing "
                "it, or the copy is incomplete: copy it again, or dump again and let the step finish."
            )
        return InputError(f"{self._name} is not valid JSON: {reason} at line {line}. Pass the file as it was dumped.")
