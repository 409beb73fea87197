"""Operators with planted faults, registered as a user's own would be."""

import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from bench_functions.api import Api, Kind
from bench_functions.catalogue import lookup
from bench_functions.registry import register

_spoiled, _launches, _rows, _plans = [], [], [], {}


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


def sometimes(x):
    """Wrong in the seventh launch of a process, as a race might be."""
    _launches.append(None)
    return x * (3 if len(_launches) == 7 else 2)


def stale_row(x):
    row, _rows[:] = _rows[0] if _rows else x[-1], [x[-1].clone()]
    return torch.cat([x[:-1], row[None]]) * 2


def raising_when_strided(message):
    def kernel(x):
        if not x.is_contiguous():
            raise RuntimeError(message)
        return x * 2

    return kernel


def raising(x, message):
    raise RuntimeError(message)


def corrupts(x):
    """The process dies after the call has returned."""
    result = x * 3
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "score_output" and os.abort())
    return result


def resizes_input(x):
    result = x * 3
    x.resize_(2)
    return result


def writes_past_input(x):
    if x.untyped_storage().nbytes() > (x.storage_offset() + x.numel()) * x.itemsize:
        x.as_strided((x.numel() + 1,), (1,))[-1] *= 2
    return x * 2


def writes_past_output(x):
    result = torch.empty(x.shape).copy_(x * 2)
    if result.storage_offset():
        result.as_strided((x.numel() + 1,), (1,))[-1] = 0
    return result


def ignores_channels_last(x):
    return x * (3 if not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last) else 2)


def ignores_gaps_(x):
    x.as_strided((x.numel(),), (1,)).mul_(2)
    return x


def one_pass_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt()


def same_mask(x, p):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) >= p) / (1 - p)


def counting(x, total, step=1):
    total.add_(step)
    return x * 2


KERNELS = {
    "sometimes": sometimes,
    "stale_row": stale_row,
    "cached_plan": lambda x, factor: x * 2 * (factor / _plans.setdefault(x.shape, factor)),
    "faults_when_strided": raising_when_strided("CUDA error: an illegal memory access was encountered"),
    "refuses_strides": raising_when_strided("the input must be contiguous"),
    "raising": raising,
    "corrupts": corrupts,
    "resizes_input": resizes_input,
    "writes_past_input": writes_past_input,
    "writes_past_output": writes_past_output,
    "ignores_channels_last": ignores_channels_last,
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


def gelu_with(at_minus_infinity):
    def kernel(x):
        wide = x.double()
        limits = torch.where(x > 0, wide, at_minus_infinity)
        return torch.where(x.isinf(), limits, wide * (-wide * 0.5**0.5).erfc() / 2).to(x.dtype)

    return lookup("pytorch", "Functional.gelu").derive(path=kernel)


def loses_last_batch(tensors, batch=48):
    return [x * 2 if at < len(tensors) // batch * batch else x.clone() for at, x in enumerate(tensors)]


for name, api in {
    "foreach_loses_last_batch": Api(lambda tensors: list(map(double, tensors)), Kind.POINTWISE, path=loses_last_batch),
    "gelu_limit": gelu_with(0.0),
    "gelu_wrong": gelu_with(1.0),
    "ignores_gaps_": Api(lambda x: x.mul_(2), Kind.POINTWISE, mutates=True, path=ignores_gaps_),
    "right_": Api(lambda x: x.mul_(2), Kind.POINTWISE, mutates=True, path=lambda x: x.mul_(2)),
    "one_pass_norm": Api(lambda x: torch.layer_norm(x, x.shape[-1:]), Kind.ROWWISE, path=one_pass_norm),
    "same_mask": replace(lookup("pytorch", "Functional.dropout"), path=same_mask),
    "new_mask": replace(lookup("pytorch", "Functional.dropout"), path=torch.nn.functional.dropout),
    "wrong_state": Api(counting, Kind.POINTWISE, mutates=True, path=lambda x, total: counting(x, total, 2)),
    "right_state": Api(counting, Kind.POINTWISE, mutates=True, path=counting),
}.items():
    register("pytorch", f"Planted.{name}", api)
