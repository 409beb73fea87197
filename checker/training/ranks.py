"""The ranks of a job, as far as writing files together goes. Nothing here communicates."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from checker.frameworks import imported

_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("RANK_ID", "RANK_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))


def rank_and_size() -> tuple[int, int]:
    """From the process group, or before there is one from the launcher."""
    for framework in imported():
        if (rank := framework.rank()) is not None:
            return rank, framework.world_size()
    for names in _LAUNCHERS:
        rank_text, size_text = (os.getenv(name, "") for name in names)
        if rank_text.isdecimal() and size_text.isdecimal():
            return int(rank_text), int(size_text)
    return 0, 1


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """One rank at a time, for a file that all of them update."""
    with path.with_name(f".{path.name}.lock").open("a") as turn:
        with suppress(OSError):  # cluster file systems can be mounted without locks
            fcntl.flock(turn, fcntl.LOCK_EX)
        yield
