"""Operators that torch compiles at their first call, as MindSpeed's are.

torch guards a build with a lock file in the user's cache. A killed process leaves it there, and every later process
that needs the operator, the user's training included, waits for it for ever.
"""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.file_baton import FileBaton

# Its input ends when this process does, however that comes about.
_REMOVE_AT_END_OF_INPUT = ("sh", "-c", 'read -r _; rm -f -- "$0"')
_acquire, _wait, _release = FileBaton.try_acquire, FileBaton.wait, FileBaton.release


@contextmanager
def minding_builds(began: Callable[[], None], ended: Callable[[], None]) -> Iterator[None]:
    """Reports each build, or wait for another process's, and sees to it that its lock does not outlive this process."""

    def acquire(baton: Any) -> bool:
        began()
        if acquired := bool(_acquire(baton)):
            command = [*_REMOVE_AT_END_OF_INPUT, baton.lock_file_path]
            baton.keeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        return acquired

    def wait(baton: Any) -> None:
        _wait(baton)
        ended()

    def release(baton: Any) -> None:
        with baton.keeper:
            baton.keeper.kill()
        _release(baton)
        ended()

    _set_methods(acquire, wait, release)
    try:
        yield
    finally:
        _set_methods(_acquire, _wait, _release)


def _set_methods(*methods: Callable[..., Any]) -> None:
    FileBaton.try_acquire, FileBaton.wait, FileBaton.release = methods  # type: ignore[method-assign]
