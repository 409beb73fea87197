"""What surrounds every command: output streams that may fail, and the signals that stop it."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class ForgivingStream:
    """Drops the text that cannot be written, so that a full disk or a closed pipe does not end the work."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115
        self.error: OSError | None = None
        if isinstance(self._stream, io.TextIOWrapper):
            self._stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self.error = error
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self.error = error

    def finish(self) -> None:
        self.flush()
        if self.error:  # Python would try the rest again as it exits, and change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


@contextmanager
def forgiving_streams() -> Iterator[ForgivingStream]:
    """Yields standard output."""
    # Where a standard stream is closed, the next file would get its number, and with it whatever libraries print.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    out, errors = ForgivingStream(sys.stdout), ForgivingStream(sys.stderr)
    try:
        with redirect_stdout(out), redirect_stderr(errors):
            yield out
    finally:
        out.finish()
        errors.finish()


@contextmanager
def orderly_stops() -> Iterator[None]:
    """A scheduler's SIGTERM and a dropped SSH session stop the workers and tidy up, just as Ctrl-C does."""
    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if previous[signal.SIGHUP] is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
