"""What a worker is doing and what it has seen, in a file that outlives it.

The coordinator reads it only while an answer is late, since waking it for each device call would cost as much as a
small call does.
"""

import io
import os
import pickle
import tempfile
import time
from contextlib import suppress
from typing import Any

from checker.judge.task import Step


def append(descriptor: int, item: Any) -> None:
    """A Step begins a device call, and None ends it. Anything else is kept."""
    os.write(descriptor, pickle.dumps(item))


class WorkerLog:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.clear()

    def clear(self) -> None:
        self.file.seek(0)  # the worker shares this position
        self.file.truncate()
        self.step: Step | None = None
        self.kept: list[Any] = []
        self.changed = time.monotonic()
        self._read = 0

    def catch_up(self) -> None:
        descriptor, start = self.file.fileno(), self._read
        news = io.BytesIO(os.pread(descriptor, os.fstat(descriptor).st_size - start, start))
        with suppress(EOFError, pickle.UnpicklingError):  # the last item may be half written
            while True:
                item = pickle.load(news)
                self._read, self.changed = start + news.tell(), time.monotonic()
                if item is None or isinstance(item, Step):
                    self.step = item
                else:
                    self.kept.append(item)
