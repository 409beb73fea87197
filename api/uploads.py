"""Streams the dumps in a request's body to disk."""

import asyncio
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from checker.errors import InputError, LimitError

FIELDS = ("file", "golden")
STALL_SECONDS = 60
_NO_NAME = "dump"
_LONGEST_NAME = 60  # characters of up to four bytes each, within a file name's 255 bytes


def free_space(folder: Path) -> int:
    """What an upload may take. The rest is for the results of the jobs that were accepted before it."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(disk.total // 10, 2**30)


async def receive_dumps(request: Request, folder: Path, limit: int) -> dict[str, str]:
    """Saves each dump as `folder/<field>/<name>` and returns the names by field. A bare body is the field `file`."""
    content_type, parameters = parse_options_header(request.headers.get("content-type"))
    chunks = _chunks(request, folder, limit)
    with ExitStack() as open_files:
        parts = _Parts(folder, open_files)
        if content_type.lower() != b"multipart/form-data":
            async for chunk in chunks:
                if not parts.names:
                    parts.begin("file", _NO_NAME)
                await asyncio.to_thread(parts.file.write, chunk)
            return parts.names
        try:
            parser = parts.parser(parameters.get(b"boundary", b""))
            async for chunk in chunks:
                await asyncio.to_thread(parser.write, chunk)
        except FormParserError as error:
            raise InputError(f"the multipart body is malformed: {error}") from None
        if parts.names and not parts.complete:
            raise InputError("the multipart body is cut short")
    # Forms, that of the API docs among them, also send the fields that were left empty.
    sizes = {field: (folder / field / name).stat().st_size for field, name in parts.names.items()}
    return {field: name for field, name in parts.names.items() if sizes[field] or name != _NO_NAME}


async def _chunks(request: Request, folder: Path, limit: int) -> AsyncIterator[bytes]:
    declared, received = int(request.headers.get("content-length", 0)), 0
    stream = request.stream()
    chunk = b""
    while True:
        if max(declared, received) > limit:
            raise LimitError(f"the upload is larger than {limit:,} bytes; name the dump by a path under --dump-root")
        if (needed := max(declared - received, 0) + len(chunk)) and needed > free_space(folder.parent):
            raise HTTPException(507, "the service's disk is too full for this upload; delete old jobs")
        if chunk:
            yield chunk
        try:
            chunk = await asyncio.wait_for(anext(stream), STALL_SECONDS)
        except StopAsyncIteration:
            return
        except asyncio.TimeoutError:
            raise HTTPException(408, f"the upload stalled for {STALL_SECONDS} seconds") from None
        received += len(chunk)


class _Parts:
    """The files of one body."""

    file: BinaryIO

    def __init__(self, folder: Path, open_files: ExitStack) -> None:
        self.folder = folder
        self.open_files = open_files
        self.names: dict[str, str] = {}
        self.complete = False

    def begin(self, field: str, filename: str) -> None:
        if field not in FIELDS or field in self.names:
            raise InputError(
                f"unexpected form field {field[:50]!r}: send one `file`, and one `golden` to compare it with; "
                "options go in the query"
            )
        plain = re.sub(r"[^\w.+-]", "_", re.split(r"[/\\]", filename)[-1])
        if len(plain) > _LONGEST_NAME:
            half = (_LONGEST_NAME - 3) // 2
            plain = f"{plain[:half]}...{plain[-half:]}"
        self.names[field] = plain.lstrip(".") or _NO_NAME
        (self.folder / field).mkdir(parents=True)
        self.file = self.open_files.enter_context((self.folder / field / self.names[field]).open("wb"))

    def parser(self, boundary: bytes) -> MultipartParser:
        if not boundary:
            raise InputError("the multipart body has no boundary")
        name, value = bytearray(), bytearray()
        headers: dict[bytes, bytes] = {}

        def end_header() -> None:
            headers[bytes(name).lower()] = bytes(value)
            name.clear()
            value.clear()

        def end_headers() -> None:
            _, disposition = parse_options_header(headers.get(b"content-disposition"))
            self.begin(*(disposition.get(key, b"").decode(errors="replace") for key in (b"name", b"filename")))

        def write(data: bytes, start: int, end: int) -> None:
            self.file.write(data[start:end])

        return MultipartParser(
            boundary,
            {
                "on_part_begin": headers.clear,
                "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_headers_finished": end_headers,
                "on_part_data": write,
                "on_end": lambda: setattr(self, "complete", True),
            },
        )
