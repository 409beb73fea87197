"""Unpacks zip and tar archives: regular files only, never outside the target folder, within limits."""

import errno
import lzma
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from checker.dump.limits import MAX_MEMBERS, format_size
from checker.dump.names import printable
from checker.dump.stream import open_bytes
from checker.errors import InputError, LimitError, OutputError

_MAX_TAR_HEADER = 2**20
_MAX_TAR_PADDING = 2**24  # zeros after the end mark; tar writes 10 KiB unless it is told otherwise
_MAX_LINK = 4096  # Linux's longest path
_MAX_DEPTH = 64
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_ENCRYPTED = 1  # among a member's flags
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


class Member(NamedTuple):
    """A device or a pipe has nothing but its name and size."""

    name: str
    size: int
    content: IO[bytes] | None = None
    is_folder: bool = False
    same_as: str | None = None  # of a hard link: the member that it repeats
    link: str | None = None  # of a symbolic link: where it points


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
    """The files get the archive's time, so that they look the same each time it is unpacked."""
    total, links = 0, {}
    try:
        changed = archive.stat().st_mtime_ns
        for count, member in enumerate(members(archive, max_bytes), 1):
            total += member.size
            _check_limits(archive, count, total, max_bytes)
            target = _destination(archive, folder, member.name)
            if member.link is not None:
                links[posixpath.normpath(member.name)] = member.link
            elif member.is_folder:
                target.mkdir(parents=True, exist_ok=True)
            elif member.same_as is not None:
                os.link(_destination(archive, folder, member.same_as), _vacated(target))
            elif member.content is not None:
                if member.size > 2**20 and member.size > shutil.disk_usage(folder).free:
                    raise OSError(errno.ENOSPC, "")
                with member.content, _vacated(target).open("wb") as file:
                    shutil.copyfileobj(member.content, file)
                os.utime(target, ns=(changed, changed))
    except _DAMAGE as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutputError(f"There is no room to unpack {archive} under {folder.parent}") from None
        reason = printable(str(getattr(error, "strerror", None) or error), 200)
        raise InputError(f"{archive} is damaged or cut short ({reason}). Pack or copy it again.") from None
    _check_links(archive, folder, links)


def _vacated(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # an updated archive holds a file twice; the last one counts
    return target


def _check_links(archive: Path, folder: Path, links: dict[str, str]) -> None:
    """Symbolic links are never made. One whose target was not packed may stand for a whole rank."""
    for name, link in links.items():
        target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link))
        leads_out = target.split("/")[0] in ("", "..")
        if leads_out or not (target in links or os.path.exists(folder / target)):
            raise InputError(
                f"{archive} holds {printable(name, 200)} as a link to something that is not in it. "
                "Pack it again with `tar -h`, which packs what links point to."
            )


def members(archive: Path, max_bytes: int) -> Iterator[Member]:
    return _zip_members(archive, max_bytes) if archive_kind(archive) == "zip" else _tar_members(archive)


def _zip_members(archive: Path, max_bytes: int) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as zipped:
        entries = zipped.infolist()
        _check_limits(archive, len(entries), sum(entry.file_size for entry in entries), max_bytes)
        if min((entry.header_offset for entry in entries), default=0) > 0:  # zipfile would read only the last one
            raise _joined(archive)
        for entry in entries:
            name, size = entry.filename, entry.file_size
            if entry.flag_bits & _ZIP_ENCRYPTED:
                raise InputError(f"{archive} is encrypted. Unpack it, or pack it again without a password.")
            if entry.compress_type not in _ZIP_METHODS:
                raise InputError(
                    f"{archive} uses a compression method that cannot be read, such as Deflate64, which Windows "
                    "takes for large files. Unpack it, or pack it as tar.gz."
                )
            if name.endswith(("/", "\\")):
                yield Member(name, size, is_folder=True)
            elif stat.S_ISLNK(entry.external_attr >> 16):
                yield Member(name, size, link=os.fsdecode(zipped.open(entry).read(_MAX_LINK)))
            else:
                yield Member(name, size, zipped.open(entry))


def _tar_members(archive: Path) -> Iterator[Member]:
    with open_bytes(archive) as file:
        metered: Any = _Metered(file)
        tar: Any
        with tarfile.open(fileobj=metered, mode="r|") as tar:
            while member := tar.next():
                if member.size < 0:
                    raise ValueError("a member has a negative size")
                metered.allowance = member.size + _MAX_TAR_HEADER
                yield Member(
                    member.name,
                    member.size,
                    content=tar.extractfile(member) if member.isreg() else None,
                    is_folder=member.isdir(),
                    same_as=member.linkname if member.islnk() else None,
                    link=member.linkname if member.issym() else None,
                )
                tar.members.clear()
            # tarfile takes a missing or damaged header for the end, which would lose the later ranks silently.
            if metered.position < tar.offset + tarfile.BLOCKSIZE or any(tar.fileobj.read(tarfile.BLOCKSIZE)):
                raise ValueError("it has no end mark")
            # A compressed file's checksum is tested only when its last byte is read.
            metered.allowance = _MAX_TAR_PADDING
            while padding := tar.fileobj.read(tarfile.RECORDSIZE):
                if any(padding):
                    raise _joined(archive)


def _joined(archive: Path) -> InputError:
    return InputError(f"{archive} is damaged, or is several archives joined together. Pack the dump again as one.")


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
