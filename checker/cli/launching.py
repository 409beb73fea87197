"""Runs the user's command with one of our tools inside it, and stays out of its way."""

import argparse
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import psutil

from checker.errors import OptionError
from checker.reports.text import count
from checker.training.launch import VARIABLE, Launch, Note, Stage

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_TOGETHER_SECONDS = 0.1  # a scheduler signals a job's processes one after the other
_LINGER_SECONDS = 2  # a job's helpers, such as multiprocessing's resource tracker, outlive it for a moment
_PR_SET_PDEATHSIG = 1
_NO_PYTHON = (
    "no Python of the command saw apicheck's PYTHONPATH. A script that sets PYTHONPATH must keep the old value in "
    "front, and `python -E` or `-I`, ssh and containers drop it: put apicheck directly before `python` or `torchrun`"
)


def launch(
    tool: str,
    options: dict[str, Any],
    args: argparse.Namespace,
    idle: str,
    conclude: Callable[[Sequence[Note]], list[Note]] = list,
) -> int:
    """Runs `checker.training.launch.<tool>` in the command. `idle` begins the message if it had nothing to do.

    `conclude` turns the notes of the processes that have finished into those that are shown.
    """
    if not args.command_line:
        raise OptionError(f"name the command after `--`, as in: apicheck {tool} ... -- python train.py")
    with tempfile.NamedTemporaryFile(prefix="apicheck-launch-") as file:
        plan = Launch(tool, options, file.name)
        status = _run(args.command_line, plan.environment(args.environment))
        notes = _furthest(plan.read_notes())
        if notes[0].stage < Stage.ENDED_IDLE and (left := _left_running(plan)):
            _say(f"the command has left {count(left, 'Python')} running, in which `apicheck {tool}` goes on")
            return status
    if notes[0].stage == Stage.FINISHED:
        notes = conclude(notes)
    has_worked = notes[0].stage >= Stage.WORKED
    for text in dict.fromkeys(note.text for note in notes):
        _say(text if has_worked else f"{idle}: {text}")
    if notes[0].stage == Stage.FAILED:
        return 2 if status in (0, 1) else status
    own = {note.status for note in notes} if has_worked else {2}
    return status or (1 if 1 in own else max(own))


def _say(text: str) -> None:
    print(f"apicheck: {text}", file=sys.stderr)


def _furthest(notes: Sequence[Note]) -> list[Note]:
    stage = max((note.stage for note in notes), default=0)
    return [note for note in notes if note.stage == stage] or [Note(0, _NO_PYTHON)]


def _left_running(plan: Launch) -> int:
    """As msrun leaves its workers, unless it is told to wait for them."""
    deadline = time.monotonic() + _LINGER_SECONDS
    while True:
        ours = (process.info for process in psutil.process_iter(["name", "environ"]))
        left = sum(plan.notes in (one["environ"] or {}).get(VARIABLE, "") and "python" in one["name"] for one in ours)
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.1)


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command shares our process group, terminal and files. Its exit status is given as a shell gives it."""
    # SIGKILL is the one signal that cannot be passed on.
    end_with_us = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    with _witness() as witness, ExitStack() as handlers:
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=end_with_us)
        except OSError as error:
            raise OptionError(f"cannot run {command[0]}: {error.strerror}") from error

        def forward(number: int, _: object) -> None:
            if not _also_got(witness, number):
                process.send_signal(number)

        for number in _FORWARDED:
            handlers.callback(signal.signal, number, signal.signal(number, forward))
        process.wait()
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


@contextmanager
def _witness() -> Iterator[socket.socket]:
    """A process that gets each signal that is sent to the whole job, such as Ctrl-C, which the command has got too."""
    ours, theirs = socket.socketpair()
    if not (process := os.fork()):
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
            ours.close()
            while asked := theirs.recv(1):
                theirs.send(b"y" if signal.sigtimedwait(list(asked), _TOGETHER_SECONDS) else b"n")
        finally:
            os._exit(0)
    theirs.close()
    try:
        with ours:
            yield ours
    finally:
        os.waitpid(process, 0)


def _also_got(witness: socket.socket, number: int) -> bool:
    with suppress(OSError):
        witness.send(bytes([number]))
        return witness.recv(1) == b"y"
    return False
