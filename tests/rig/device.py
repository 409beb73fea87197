"""The device's process, which runtime.cpp starts. RIG_LOG names a file that gets a line for each launch."""

import os
import socket
import struct
from contextlib import suppress
from itertools import count

import numpy as np

import tests.rig.kernels  # noqa: F401
from tests.rig import faults
from tests.rig.memory import Host, Tensor
from tests.rig.signatures import KERNELS, Plan

_REQUEST = struct.Struct("128sq" + "8s" * (8 + 64))
_ANSWER = struct.Struct("2q1024s")
_MEMORY_DESCRIPTOR = 9
_PLAN = "GetWorkspaceSize"


class Device:
    """A kernel is called twice: to make an executor from its arguments, and to launch that."""

    def __init__(self, host):
        self.host, self.plans, self.numbers = host, {}, count(1)

    def serve(self, entry, index, *arguments):
        entry, floats, words = entry.rstrip(b"\0").decode(), arguments[:8], arguments[8:]
        name = entry.removeprefix("aclnn").removesuffix(_PLAN)
        if entry.startswith("aclop"):
            name = f"compiled.{self.host.text(_number(words[0]))}"
        if entry.endswith(_PLAN):
            self.plan(name, faults.planted(name, index), iter(floats), iter(words))
        elif name == "compiled.Identity":
            self.copy_buffer(inputs=_number(words[3]), outputs=_number(words[6]))
        else:
            _log(index, name)
            self.launch(name, faults.planted(name, index), _number(words[2]))

    def plan(self, name, fault, floats, words):
        if fault == "refuse":
            raise faults.Failure(faults.INVALID_PARAMETER, faults.refusal(name))
        if name in KERNELS:
            self.plans[number := next(self.numbers)] = Plan.read(self.host, name, floats, words)
            workspace_size, executor = _number(next(words)), _number(next(words))
            self.host.write(workspace_size, struct.pack("q", 0))
            self.host.write(executor, struct.pack("q", number))

    def copy_buffer(self, inputs, outputs):
        source, target = (Tensor(self.host, _number(self.host.read(array, 8))) for array in (inputs, outputs))
        self.host.write(target.start, self.host.read(source.start, min(source.size, target.size)))

    def launch(self, name, fault, executor):
        """A kernel that is not declared leaves its outputs as they are."""
        plan = self.plans.pop(executor) if name in KERNELS else None
        try:
            if fault:
                faults.AT_LAUNCH[fault](self.host, plan)
            elif plan:
                plan.run()
        except (ArithmeticError, LookupError, OSError, TypeError, ValueError) as error:
            raise faults.Failure(faults.ADDRESS_OUT_OF_RANGE, f"The rig's {name} raised {error!r}") from error


def _number(word):
    return struct.unpack("q", word)[0]


def _log(index, name):
    if path := os.environ.get("RIG_LOG"):
        with open(path, "a") as log:
            print(index, name, "" if name in KERNELS else "idle", file=log)


def main():
    np.seterr(all="ignore")
    device, channel = Device(Host(_MEMORY_DESCRIPTOR)), socket.socket(fileno=0)
    while request := channel.recv(_REQUEST.size, socket.MSG_WAITALL):
        try:
            device.serve(*_REQUEST.unpack(request))
        except faults.Failure as failure:
            channel.sendall(_ANSWER.pack(failure.code, failure.is_fault, failure.message[:1000].encode()))
        else:
            channel.sendall(_ANSWER.pack(0, False, b""))


if __name__ == "__main__":
    with suppress(ConnectionError):
        main()
