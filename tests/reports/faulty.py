"""Kernels with known faults, which the variable KERNELS_FIXED puts right. As a reference file it registers them."""

import ctypes
import os
import time

import torch


def broken():
    return "KERNELS_FIXED" not in os.environ


def tail(x):
    y = x.exp()
    if broken() and x.shape[-1] % 16:
        y[..., -1] = 0
    return y


def rare(x):
    return x.exp() * (1 + broken() * (x > 1.999))


def large(x):
    return x.sum(-1) * (1.01 if broken() and x.numel() > 50_000 else 1)


def attention(x):
    y = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    return y * torch.where(torch.arange(x.shape[-2]) == 299, 1.0 + broken(), 1.0)[:, None]


def gradient(x):
    return x.exp() + (broken() * (x - x.detach()))


def layout(x):
    return (x.as_strided(x.shape, x.contiguous().stride()) if broken() else x).exp()


def special(x):
    return x.exp().nan_to_num(0, torch.inf) if broken() else x.exp()


def order(x):
    values, indices = x.sort()
    return values, indices.flip(-1) if broken() else indices


def overwrite(x):
    return x.exp_() if broken() else x.exp()


def narrow(x):
    return x.exp().half() if broken() else x.exp()


def noise(x):
    return torch.nn.functional.dropout(x, 0.9 if broken() else 0.5)


def error(x):
    if broken():
        raise RuntimeError(f"a fault in {__file__}")
    return x.exp()


def crash(x):
    return ctypes.string_at(0) if broken() else x.exp()


def hang(x):
    time.sleep(600 * broken())
    return x.exp()


if __name__.startswith("apicheck_references"):
    from dataclasses import replace

    from bench_functions.api import Api, Kind
    from bench_functions.catalogue import lookup
    from bench_functions.registry import register

    sdpa = lookup("pytorch", "Functional.scaled_dot_product_attention")
    rows = {
        "attention": Api(lambda x: torch.from_numpy(sdpa.reference(x, x, x).numpy()), sdpa.kind, composite=True),
        "large": Api(lambda x: x.sum(-1), Kind.SUMMING),
        "order": lookup("pytorch", "Torch.sort"),
        "noise": lookup("pytorch", "Functional.dropout"),
    }
    kernels = (
        tail,
        rare,
        large,
        attention,
        gradient,
        layout,
        special,
        order,
        overwrite,
        narrow,
        noise,
        error,
        crash,
        hang,
    )
    for kernel in kernels:
        row = rows.get(kernel.__name__, Api(torch.exp, Kind.POINTWISE))
        row = replace(row, restore=None, path=f"tests.reports.faulty.{kernel.__name__}")
        register("pytorch", f"Custom.{kernel.__name__}", row)
