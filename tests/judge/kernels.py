"""Operators with planted faults, registered as a user's own would be."""

import os
import signal
import time
from pathlib import Path

import torch

from bench_functions.api import Api, Kind
from bench_functions.registry import register

_spoiled = []


def double(x, *_):
    return x * 2


def crash(x):
    os.kill(os.getpid(), signal.SIGSEGV)


class HangsBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        time.sleep(1000)


def raises(x):
    raise RuntimeError("launch failed")


def spoils(x):
    _spoiled.append(True)
    return x * 2


def changes_input(x):
    result = x * 2
    x.detach().zero_()
    return result


def ignores_strides(x):
    return x.as_strided(x.shape, x.contiguous().stride()) * 2


def drops_tail(x):
    result = x * 2
    result[..., x.shape[-1] // 16 * 16 :] = 0
    return result


def flushes(x):
    torch.set_flush_denormal(True)
    return x * 2


def killed_once(x, mark):
    if not Path(mark).exists():
        Path(mark).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return x * 2


def waits_for(x, mark):
    Path(f"{mark}.waiting").touch()
    while not Path(mark).exists():
        time.sleep(0.02)
    return x * 2


KERNELS = {
    "right": double,
    "crash": crash,
    "hang": HangsBackward.apply,
    "raises": raises,
    "spoils": spoils,
    "spoiled": lambda x: x * (3 if _spoiled else 2),
    "changes_input": changes_input,
    "ignores_strides": ignores_strides,
    "drops_tail": drops_tail,
    "drops_nan": lambda x: (x * 2).nan_to_num(0, torch.inf, -torch.inf),
    "wrong_dtype": lambda x: (x * 2).half(),
    "wrong_shape": lambda x: (x * 2)[:1],
    "flushes": flushes,
    "killed_once": killed_once,
    "waits_for": waits_for,
}
for name, kernel in KERNELS.items():
    register("pytorch", f"Planted.{name}", Api(double, Kind.POINTWISE, path=kernel))
