"""Unpacks zip and tar archives: regular files only, never outside the target folder, within limits."""

import errno
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from checker.dump.limits import MAX_MEMBERS, format_size
from checker.dump.names import printable
from checker.dump.stream import open_bytes
from checker.errors import InputError, LimitError, OutputError

_MAX_TAR_HEADER = 2**20
_MAX_DEPTH = 64
# zipfile raises RuntimeError for encrypted members and unknown compression methods.
_DAMAGE = (
    EOFError,
    OSError,
    ValueError,
    RuntimeError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)

Member = tuple[str, int, IO[bytes] | str | None]  # name, size, and its content, the member it repeats, or neither


def archive_kind(path: Path) -> str | None:
    """By content, since an upload has no name."""
    try:
        with open_bytes(path) as file:
            head = file.read(512)
    except _DAMAGE:
        return None  # reading it as JSON reports the cause
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if head[257:262] == b"ustar" and b"\0" in head else None


def unpack(archive: Path, folder: Path, max_bytes: int) -> None:
    total = 0
    try:
        for count, (name, size, content) in enumerate(members(archive, max_bytes), 1):
            total += size
            _check_limits(archive, count, total, max_bytes)
            target = _destination(archive, folder, name)
            if content is None:
                continue
            if size > 2**20 and size > shutil.disk_usage(folder).free:
                raise OSError(errno.ENOSPC, "")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # an updated archive holds a file twice; the last one counts
            if isinstance(content, str):
                os.link(_destination(archive, folder, content), target)
            else:
                with content, target.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except _DAMAGE as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutputError(f"There is no room to unpack {archive} under {folder.parent}") from None
        reason = printable(str(getattr(error, "strerror", None) or error), 200)
        raise InputError(f"Cannot unpack {archive}: {reason}. If it is cut short, pack or copy it again.") from None


def members(archive: Path, max_bytes: int) -> Iterator[Member]:
    """Symbolic links and devices come without content."""
    if archive_kind(archive) == "zip":
        with zipfile.ZipFile(archive) as zipped:
            entries = zipped.infolist()
            _check_limits(archive, len(entries), sum(entry.file_size for entry in entries), max_bytes)
            for entry in entries:
                regular = not entry.filename.endswith(("/", "\\")) and not stat.S_ISLNK(entry.external_attr >> 16)
                yield entry.filename, entry.file_size, zipped.open(entry) if regular else None
        return
    with open_bytes(archive) as file:
        metered: Any = _Metered(file)
        with tarfile.open(fileobj=metered, mode="r|") as tar:
            while member := tar.next():
                if member.size < 0:
                    raise ValueError("a member has a negative size")
                metered.allowance = member.size + _MAX_TAR_HEADER
                link = member.linkname if member.islnk() else None
                yield member.name, member.size, tar.extractfile(member) if member.isreg() else link
                tar.members.clear()  # type: ignore[attr-defined]
            # tarfile takes a missing or damaged header for the end, which would lose the later ranks silently.
            if metered.position < tar.offset + tarfile.BLOCKSIZE or _has_more(tar):
                raise ValueError("it has no end mark")


def _has_more(tar: Any) -> bool:
    return bool(tar.fileobj.read(tarfile.BLOCKSIZE).strip(b"\0"))


class _Metered:
    """tarfile holds a header in memory whatever size it claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self.allowance = _MAX_TAR_HEADER
        self.position = 0
        self._file = file

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.position += len(data)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise ValueError(f"a header is larger than the limit of {format_size(_MAX_TAR_HEADER)}")
        return data


def _check_limits(archive: Path, count: int, size: int, max_bytes: int) -> None:
    if count > MAX_MEMBERS:
        raise LimitError(f"{archive} has more than the limit of {MAX_MEMBERS:,} members. Pack one step at a time.")
    if size > max_bytes:
        raise LimitError(f"{archive} unpacks to more than the limit of {format_size(max_bytes)}. Pack fewer ranks.")


def _destination(archive: Path, folder: Path, name: str) -> Path:
    parts = name.replace("\\", "/").split("/")
    if ".." in parts or name.startswith("/"):
        raise InputError(f"{archive} has a member outside its own folder, {printable(name, 200)}. Pack it again.")
    if len(parts) > _MAX_DEPTH:
        raise LimitError(f"{archive} nests its folders more than {_MAX_DEPTH} deep")
    return folder.joinpath(*parts)
