"""Which device call a worker is in, and until when it may take.

The worker writes a record before and after each call. The coordinator reads them only when it would act on them,
since waking it for each would cost as much as a small call does.
"""

import socket
import struct
import time
from contextlib import suppress

from checker.plan.case import Step

_RECORD = struct.Struct("16p16pdd")  # the probe, the direction, the time limit and when it began


class StepWriter:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)

    def announce(self, step: Step | None, limit: float) -> None:
        probe, direction = step or ("", "")
        self._socket.sendall(_RECORD.pack(probe.encode(), direction.encode(), limit, time.monotonic()))


class StepReader:
    def __init__(self, ours: socket.socket) -> None:
        self._socket = ours
        ours.setblocking(False)
        self.step: Step | None = None
        self.limit = self.since = 0.0

    def catch_up(self) -> None:
        with suppress(BlockingIOError):
            while records := self._socket.recv(256 * _RECORD.size):
                probe, direction, self.limit, self.since = _RECORD.unpack(records[-_RECORD.size :])
                self.step = (probe.decode(), direction.decode()) if direction else None

    def close(self) -> None:
        self._socket.close()
