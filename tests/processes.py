"""Waiting for and signalling processes, any of which may end between two looks at it."""

import time
from contextlib import suppress

import psutil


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
