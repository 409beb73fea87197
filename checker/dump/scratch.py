"""Temporary folders for unpacked archives. What a killed process leaves is removed by the next one."""

import fcntl
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from checker.errors import OutputError

_LOCKED = ".unpacked"


@contextmanager
def scratch_folder(parent: str | Path | None) -> Iterator[Path]:
    """Under `parent`, by default the system's temporary folder. It is locked for as long as its process lives."""
    parent = Path(parent or tempfile.gettempdir())
    prefix = f"apicheck-{socket.gethostname()}-"  # on a shared disk, the locks of other hosts may not show
    for left in parent.glob(f"{glob.escape(prefix)}*{_LOCKED}"):
        with suppress(OSError), _locked(left):
            if left.lstat().st_uid == os.geteuid():
                shutil.rmtree(left)
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        except OSError as error:
            raise OutputError(f"cannot make a temporary folder in {parent}: {error.strerror}") from error
        with suppress(OSError):  # where there are no locks it keeps a name that no other process removes
            stack.enter_context(_locked(folder))
            folder = folder.rename(f"{folder}{_LOCKED}")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
