"""A worker process: it opens one device and runs the tasks that it is sent, one at a time."""

import ctypes
import gc
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from bench_functions.registry import RegistryError, load_references
from checker.devices.opening import open_device
from checker.errors import ApicheckError, OptionError
from checker.judge.session import Session
from checker.workers.log import append

_LARGE_CASE = 16 << 20
_VERY_LARGE_CASE = 256 << 20


def serve(connection: Connection, log: int) -> None:
    """Answers each request with ("done", result) or ("failed", error)."""
    with suppress(OSError):  # if memory does run out, the kernel should end a worker, not the user's training
        Path("/proc/self/oom_score_adj").write_text("1000")
    framework, kind, index = connection.recv()
    torch.set_num_threads(1)
    try:
        device = open_device(framework, kind, index) if framework else None
    except ApicheckError as error:
        connection.send(("failed", error))
        return
    connection.send(("done", device and device.environment))
    replayed: set[str] = set()  # the APIs so far
    while True:
        task, threads = connection.recv()
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        session = Session(task, device, partial(append, log), first_of_api=task.case.call.api not in replayed)
        replayed.add(task.case.call.api)
        try:
            load_references(task.options.references)
            connection.send(("done", task.run(session)))
        except RegistryError as error:
            connection.send(("failed", OptionError(str(error))))
        except ApicheckError as error:
            connection.send(("failed", error))
        if task.case.memory > _LARGE_CASE:
            gc.collect()  # reference cycles would keep its tensors through the next cases
        if task.case.memory > _VERY_LARGE_CASE:
            with suppress(AttributeError):  # only glibc has it, and only it keeps the gaps between blocks
                ctypes.CDLL(None).malloc_trim(0)
