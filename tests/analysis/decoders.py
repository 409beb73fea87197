"""One small decoder in PyTorch and in MindSpore, with the same weights, and a way to plant faulty kernels in it."""

import math
from contextlib import contextmanager, nullcontext
from functools import wraps
from itertools import count
from unittest import mock

import mindspore
import numpy as np
import torch
from mindspore import mint

import checker

WIDTH, HEADS, WORDS, LENGTH = 32, 4, 50, 8
KERNELS = {"pytorch": torch._C._nn, "mindspore": mint.nn.functional}
PREFIX = {"pytorch": "Functional", "mindspore": "MintFunctional"}


def _weight(rng, *shape):
    return (rng.standard_normal(shape) / math.sqrt(shape[-1]) + (len(shape) == 1)).astype("float32")


class _Block:
    """The layers are written once; each framework's class adds its parameters and the calls that differ."""

    def build(self, rng):
        for name in ("query", "key", "value", "out"):
            setattr(self, name, self.parameter(_weight(rng, WIDTH, WIDTH)))
        self.up, self.down = self.parameter(_weight(rng, 48, WIDTH)), self.parameter(_weight(rng, WIDTH, 48))
        self.gain, self.key_bias = self.parameter(_weight(rng, WIDTH)), self.parameter(_weight(rng, WIDTH))

    def run(self, x, mask):
        linear = self.functional.linear
        wide = x.float()
        normed = (wide * self.ops.rsqrt(self.ops.mean(wide * wide, -1, True) + 1e-6)).to(x.dtype) * self.gain
        # Softmax ignores the key's bias, so its gradient is rounding noise alone.
        parts = linear(normed, self.query), linear(normed, self.key) + self.key_bias, linear(normed, self.value)
        q, k, v = (part.reshape(2, LENGTH, HEADS, -1).transpose(1, 2) for part in parts)
        scores = self.hide(self.ops.matmul(q, k.transpose(2, 3)) / math.sqrt(WIDTH // HEADS), mask)
        mixed = self.ops.matmul(self.functional.softmax(scores, -1), v)
        x = x + linear(mixed.transpose(1, 2).reshape(2, LENGTH, WIDTH), self.out)
        return x + linear(self.functional.silu(linear(x, self.up)), self.down)


class TorchBlock(torch.nn.Module, _Block):
    ops, functional, forward = torch, torch.nn.functional, _Block.run

    def parameter(self, array):
        return torch.nn.Parameter(torch.from_numpy(array))

    def hide(self, scores, mask):
        return scores + torch.zeros_like(scores).masked_fill(mask, torch.finfo(scores.dtype).min)


class MindSporeBlock(mindspore.nn.Cell, _Block):
    ops, functional, construct = mint, mint.nn.functional, _Block.run

    def parameter(self, array):
        return mindspore.Parameter(mindspore.Tensor(array))

    def hide(self, scores, mask):
        return scores.masked_fill(mask, -math.inf)


class TorchDecoder(torch.nn.Module):
    def __init__(self, rng, layers):
        super().__init__()
        self.table = torch.nn.Parameter(torch.from_numpy(_weight(rng, WORDS, WIDTH)))
        self.layers = torch.nn.ModuleList(TorchBlock() for _ in range(layers))

    def forward(self, tokens, mask):
        x = torch.nn.functional.embedding(tokens, self.table)
        for layer in self.layers:
            x = layer(x, mask)
        logits = torch.nn.functional.linear(x, self.table).float()
        return torch.nn.functional.cross_entropy(logits.reshape(-1, WORDS), tokens.reshape(-1))


class MindSporeDecoder(mindspore.nn.Cell):
    def __init__(self, rng, layers):
        super().__init__()
        self.table = mindspore.Parameter(mindspore.Tensor(_weight(rng, WORDS, WIDTH)))
        self.layers = mindspore.nn.CellList([MindSporeBlock() for _ in range(layers)])

    def construct(self, tokens, mask):
        x = mindspore.ops.gather(self.table, tokens, 0)
        for layer in self.layers:
            x = layer(x, mask)
        logits = mint.nn.functional.linear(x, self.table).float()
        likelihoods = mint.log(mint.nn.functional.softmax(logits.reshape(-1, WORDS), -1))
        return -mint.mean(mint.gather(likelihoods, 1, tokens.reshape(-1, 1)))


def decoder(framework, layers=3, dtype="float32", seed=0):
    """The model and its inputs."""
    rng = np.random.default_rng(seed)
    model = (TorchDecoder if framework == "pytorch" else MindSporeDecoder)(rng, layers)
    for layer in model.layers:
        layer.build(rng)
    arrays = rng.integers(0, WORDS, (2, LENGTH)), np.triu(np.ones((LENGTH, LENGTH), bool), 1)
    if framework == "pytorch":
        return model.to(getattr(torch, dtype)), [torch.from_numpy(array) for array in arrays]
    for name, parameter in model.parameters_and_names():
        parameter.name = name
        parameter.set_dtype(getattr(mindspore, dtype))
    return model, [mindspore.Tensor(array) for array in arrays]


def record_step(
    folder, framework, fault=None, *, layers=3, dtype="float32", seed=0, scale=1.0, prepare=None, **options
):
    model, inputs = decoder(framework, layers, dtype, seed)
    if prepare:
        prepare(model)
    with fault or nullcontext(), checker.record(folder, model=model, **options):
        if framework == "pytorch":
            (model(*inputs) * scale).backward()
        else:
            mindspore.value_and_grad(lambda: model(*inputs) * scale, None, model.trainable_params())()
    return folder


@contextmanager
def faulty(framework, name, number, spoil):
    """The kernel behind a function gives `spoil(result, input)` in its call of that number."""
    sound, calls = getattr(KERNELS[framework], name), count()

    @wraps(sound)  # or the recorder would take it for a script's own function, and look inside
    def kernel(x, *args, **kwargs):
        result = sound(x, *args, **kwargs)
        return spoil(result, x) if next(calls) == number else result

    with mock.patch.object(KERNELS[framework], name, kernel):
        yield


def gradient_times(*factors):
    """A `spoil` that leaves the result as it is and multiplies its gradient."""

    def spoil(result, _):
        frozen = result.detach() if isinstance(result, torch.Tensor) else mindspore.ops.stop_gradient(result)
        zero = result - frozen
        for factor in factors:
            zero = zero * factor
        return frozen + zero

    return spoil
