"""Where in the user's code the current call was made."""

import os
import sys
from functools import cache
from typing import NamedTuple

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = ("torch", "torch_npu", "mindspore", "msadapter", "mindtorch", "numpy", "random", "contextlib")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def call_stack() -> tuple[tuple[str, int, str], ...]:
    """The fields of each `Frame` but ours, innermost first. It reads no source file, so it is cheap."""
    frames = []
    frame = sys._getframe(1)
    while True:
        code = frame.f_code
        if not _is_ours(code.co_filename):
            frames.append((code.co_filename, frame.f_lineno, code.co_name))
        if frame.f_back is None:
            return tuple(frames)
        frame = frame.f_back


def call_site() -> Frame | None:
    """The innermost frame that is neither ours nor a framework's."""
    frame = sys._getframe(1)
    while _is_ours(frame.f_code.co_filename) or frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        if frame.f_back is None:
            return None
        frame = frame.f_back
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


@cache
def _is_ours(file: str) -> bool:
    return file.startswith(_OURS)
