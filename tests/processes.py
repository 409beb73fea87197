"""Waiting for and signalling processes, any of which may end between two looks at it."""

import shutil
import time
from contextlib import suppress

import psutil
import pytest


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def living(processes, condition=lambda process: True):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE and condition(process):
                found.append(process)
    return found


def gone(processes):
    return not living(processes)


def signal_each(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def needs(*programs):
    """Skips a test where the system lacks a program that it runs."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")
