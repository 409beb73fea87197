"""Records the dumps that the speed benchmark needs and the corpus lacks: `python -m benchmarks.models NAME OUT`."""

import math
import sys
from collections.abc import Callable

import mindspore as ms
import numpy as np
from mindspore import mint
from mindspore.mint.nn import functional as F

from checker import record

random = np.random.default_rng(0)


def weight(*shape: int) -> ms.Tensor:
    return ms.Tensor(random.standard_normal(shape, np.float32) / np.float32(math.sqrt(shape[-1])))


def rms_norm(x: ms.Tensor) -> ms.Tensor:
    return mint.mul(x, mint.rsqrt(mint.add(mint.mean(mint.pow(x, 2), -1, keepdim=True), 1e-6)))


def feed_forward(x: ms.Tensor, gate: ms.Tensor, up: ms.Tensor, down: ms.Tensor) -> ms.Tensor:
    return F.linear(mint.mul(F.silu(F.linear(x, gate)), F.linear(x, up)), down)


def feed_forward_weights(hidden: int, inner: int) -> list[ms.Tensor]:
    return [weight(inner, hidden), weight(inner, hidden), weight(hidden, inner)]


def large_decoder() -> tuple[Callable[..., ms.Tensor], list[ms.Tensor]]:
    """Six Llama-style layers: hidden 1024, 16 heads, 512 tokens."""
    layers, hidden, heads, tokens = 6, 1024, 16, 512
    future = ms.Tensor(np.triu(np.ones((tokens, tokens), bool), 1))

    def loss(x: ms.Tensor, *weights: ms.Tensor) -> ms.Tensor:
        for at in range(0, len(weights), 7):
            normed = rms_norm(x)
            q, k, v = (F.linear(normed, w).view(1, tokens, heads, -1).transpose(1, 2) for w in weights[at : at + 3])
            scores = mint.div(mint.matmul(q, mint.transpose(k, 2, 3)), 8.0).masked_fill(future, -math.inf)
            mixed = mint.matmul(F.softmax(scores, -1), v).transpose(1, 2).reshape(1, tokens, hidden)
            x = mint.add(x, F.linear(mixed, weights[at + 3]))
            x = mint.add(x, feed_forward(rms_norm(x), *weights[at + 4 : at + 7]))
        return mint.mean(mint.pow(x, 2))

    per_layer = [
        [*(weight(hidden, hidden) for _ in "qkvo"), *feed_forward_weights(hidden, 2816)] for _ in range(layers)
    ]
    return loss, [weight(1, tokens, hidden) * 32, *(w for layer in per_layer for w in layer)]


def experts() -> tuple[Callable[..., ms.Tensor], list[ms.Tensor]]:
    """Four layers of 24 experts, each of which gets a different number of tokens."""
    layers, count, hidden = 4, 24, 64
    loads = random.permutation(layers * count).reshape(layers, count) + 1
    tokens = int(loads.sum(1).max())

    def loss(x: ms.Tensor, *weights: ms.Tensor) -> ms.Tensor:
        remaining = iter(weights)
        for load in loads.tolist():
            *routed, rest = mint.split(rms_norm(x), [*load, tokens + 1 - sum(load)])
            outputs = [feed_forward(part, next(remaining), next(remaining), next(remaining)) for part in routed]
            x = mint.add(x, mint.cat([*outputs, rest]))
        return mint.mean(mint.pow(x, 2))

    return loss, [weight(tokens + 1, hidden) * 8, *(w for _ in loads.flat for w in feed_forward_weights(hidden, 176))]


MODELS = {"large-shapes": large_decoder, "experts": experts}

if __name__ == "__main__":
    ms.runtime.launch_blocking()
    step, inputs = MODELS[sys.argv[1]]()
    with record(sys.argv[2]):
        ms.grad(step, grad_position=tuple(range(len(inputs))))(*inputs)
