"""Attention entropy and the spectrum of a weight. `xp` is `torch` or `mindspore.mint`; tensors are float32.

Each function leaves a short vector on the device, and its reader finishes the work after the step's transfer.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checker.training.monitor.measurements import Figures

MAX_SCORES = 1 << 24  # of one attention call; beyond it, evenly spaced queries stand for all
LANCZOS_STEPS = 32

Arange = Callable[[int], Any]  # 0, 1, 2, … as float32 on the tensors' device


def attention(
    xp: Any, arange: Arange, query: Any, key: Any, causal: bool, scale: float | None = None, bias: Any = None
) -> Any:
    """`query` and `key` are one sample's [heads, positions, width], and `bias` is [heads or 1, queries or 1, keys]."""
    (heads, queries, width), (groups, keys, _) = query.shape, key.shape
    stride = math.ceil(heads * queries * keys / MAX_SCORES)
    scores = xp.matmul(query[:, ::stride].reshape(groups, -1, width), key.swapaxes(1, 2)).reshape(heads, -1, keys)
    scores = scores * (width**-0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias[:, ::stride]
    if causal:
        scores = scores.masked_fill(arange(queries)[::stride].reshape(-1, 1) < arange(keys), -math.inf)
    attends = xp.amax(scores, -1, True) != -math.inf  # a fully masked query has no distribution
    shares = xp.softmax(scores.masked_fill(~attends, 0.0), -1) * attends.float()
    entropy = -xp.sum(shares * xp.log(shares + 1e-30))
    return xp.cat([value.reshape(1) for value in (entropy, xp.sum(xp.amax(shares, -1)), xp.sum(attends.float()))])


def read_attention(vector: Sequence[float]) -> Figures:
    entropy, largest, queries = vector
    return {"entropy": entropy / queries, "softmax_max": largest / queries} if queries else {}


def spectrum(xp: Any, arange: Arange, weight: Any) -> Any:
    """The Frobenius norm, then the Lanczos tridiagonal of WᵀW for W scaled to a norm of 1."""

    def norm(tensor: Any) -> Any:
        return xp.sqrt(xp.sum(tensor * tensor))

    values = [norm(weight)]
    weight = weight / (values[0] + 1e-30)
    vector = xp.sin((arange(weight.shape[1]) + 1) ** 2).reshape(-1, 1)  # scattered, and no random generator is used
    vector, previous, coupling = vector / norm(vector), 0.0, 0.0
    for _ in range(LANCZOS_STEPS):
        product = xp.matmul(xp.matmul(weight, vector).reshape(1, -1), weight).reshape(-1, 1) - previous * coupling
        diagonal = xp.sum(product * vector)
        product = product - vector * diagonal
        coupling = norm(product)
        previous, vector = vector, product / (coupling + 1e-30)
        values += [diagonal, coupling]
    return xp.cat([value.reshape(1) for value in values])


def read_spectrum(vector: Sequence[float]) -> Figures:
    if not all(map(math.isfinite, vector)):
        return {"sr": math.nan, "kernel_norm": math.nan}
    share = float(np.linalg.eigvalsh(np.diag(vector[1::2]) + np.diag(vector[2:-1:2], -1))[-1])
    return {"sr": 1 / share, "kernel_norm": vector[0] * math.sqrt(share)} if share > 0 else {"sr": 0, "kernel_norm": 0}
