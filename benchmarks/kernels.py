"""Honest and broken kernels, written apart from the references.

Each works on float32 copies of its inputs, and the suite rounds its results. `half` is the dtype of the call, for
kernels that round on the way.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench_functions.api import Arguments

Kernel = Callable[..., Tensor]
Make = Callable[..., Tensor]


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x + (x.to(dtype).float() - x).detach()


def with_gradient(forward: Kernel, backward: Callable[..., Any]) -> Kernel:
    """`backward` gets the incoming gradient, the rounded output and the call, and gives one gradient per tensor."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, options: dict[str, Any], *args: Any) -> Tensor:
            result = forward(*args, **options)
            context.call = result.to(options["half"]).float(), args, options
            return result

        @staticmethod
        def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
            output, args, options = context.call
            gradients = iter(backward(incoming, output, *args, **options))
            return None, *(next(gradients) if torch.is_tensor(x) and x.is_floating_point() else None for x in args)

    return lambda *args, **options: Function.apply(options, *args)


def tf32(x: Tensor) -> Tensor:
    return x + ((x.detach().view(torch.int32) & ~0x1FFF).view(torch.float32) - x.detach())


def split_matmul(a: Tensor, b: Tensor, half: Any, carry: torch.dtype = torch.float32) -> Tensor:
    total = torch.zeros(len(a), b.shape[1], device=a.device)
    for left, right in zip(a.chunk(32, 1), b.chunk(32, 0), strict=True):
        total = (total + left @ right).to(carry).float()
    return total


def tile_misses_a_block(a: Tensor, b: Tensor, half: Any) -> Tensor:
    product = a @ b
    product[:4, :8] = a[:4, :-16] @ b[:-16, :8]
    return product


def chunked_sum(x: Tensor, _dim: int, half: Any, carry: torch.dtype = torch.float32) -> Tensor:
    total = torch.zeros(len(x), device=x.device)
    for piece in x.flip(-1).chunk(64, -1):
        total = (total + piece.sum(-1)).to(carry).float()
    return total


def sequential_scan(x: Tensor, *_: Any, **__: Any) -> Tensor:
    """NumPy adds in float32, one term after the other."""
    return torch.from_numpy(np.cumsum(x.detach().cpu().numpy(), -1)).to(x.device)


def rational_gelu(x: Tensor, half: Any) -> Tensor:
    """With the erf of Abramowitz and Stegun, 7.1.26."""
    t = 1 / (1 + 0.3275911 * x.abs() * math.sqrt(0.5))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return x * (1 + x.sign() * (1 - series * (-x * x / 2).exp())) / 2


def softmax(x: Tensor, _dim: int = -1, half: Any = None, stray: float = 0.0) -> Tensor:
    powers = torch.exp2((x - x.detach().amax(-1, keepdim=True)) * math.log2(math.e))
    return powers * (1 / (powers.sum(-1, keepdim=True) + stray))


def softmax_gradient(incoming: Tensor, y: Tensor, *_: Any, half: Any, summed: slice = slice(None)) -> list[Tensor]:
    return [y * (incoming - (incoming * y)[..., summed].sum(-1, keepdim=True))]


def cross_entropy(logits: Tensor, targets: Tensor, half: Any) -> Tensor:
    return (logits.logsumexp(-1) - logits.gather(1, targets[:, None])[:, 0]).mean()


def cross_entropy_gradient(
    incoming: Tensor, _: Tensor, logits: Tensor, targets: Tensor, half: Any, saves_logarithms: bool = False
) -> list[Tensor]:
    logarithms = logits.log_softmax(-1).to(half).float() if saves_logarithms else logits - logits.logsumexp(-1, True)
    return [(logarithms.exp() - torch.zeros_like(logits).scatter_(1, targets[:, None], 1)) * incoming / len(logits)]


def layer_norm(x: Tensor, _shape: object, weight: Tensor, half: Any, eps: float = 1e-5, lost: int = 0) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.square().sum(-1, keepdim=True) / (x.shape[-1] - lost) + eps) * weight


def rms_norm(x: Tensor, _shape: object, weight: Tensor, eps: float, half: Any, early: bool = False) -> Tensor:
    unit = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (rounded(unit, half) if early else unit) * weight


def rotary(x: Tensor, cos: Tensor, sin: Tensor, half: Any, early: bool = False) -> Tensor:
    first, second = x.chunk(2, -1)
    products = x * cos, torch.cat([-second, first], -1) * sin
    return sum(rounded(product, half) if early else product for product in products)


def _scores(q: Tensor, k: Tensor, reach: int = 0, scale: float = 1.0) -> Tensor:
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1 + reach)
    return (q @ k.mT * (scale / math.sqrt(q.shape[-1]))).masked_fill(hidden, -math.inf)


def attention(q: Tensor, k: Tensor, v: Tensor, half: Any, reach: int = 0, scale: float = 1.0, **_: Any) -> Tensor:
    return softmax(_scores(q, k, reach, scale)) @ v


def online_attention(q: Tensor, k: Tensor, v: Tensor, half: Any, **_: Any) -> Tensor:
    scores = _scores(q, k)
    peak, mass, total = scores[..., :1], 0, 0
    for block, values in zip(scores.split(32, -1), v.split(32, -2), strict=True):
        peak, before = peak.maximum(block.amax(-1, keepdim=True)), peak
        weights, decay = (block - peak).exp(), (before - peak).exp()
        mass, total = mass * decay + weights.sum(-1, keepdim=True), total * decay + rounded(weights, half) @ values
    return total / mass


def normalised_attention(q: Tensor, k: Tensor, v: Tensor, half: Any, **_: Any) -> Tensor:
    return rounded(softmax(_scores(q, k)), half) @ v


def attention_gradients(incoming: Tensor, output: Tensor, q: Tensor, k: Tensor, v: Tensor, half: Any, **_: Any) -> Any:
    """The query heads share one key head, and each one's part is rounded before the parts are added."""
    weights = softmax(_scores(q, k))
    d_scores = rounded(weights * (incoming @ v.mT - (incoming * output).sum(-1, keepdim=True)), half)
    d_scores = d_scores / math.sqrt(q.shape[-1])
    parts = d_scores.mT @ q, rounded(weights, half).mT @ incoming
    return [d_scores @ k, *(rounded(part, half).sum(1, keepdim=True) for part in parts)]


def embedding_gradient(incoming: Tensor, _: Tensor, tokens: Tensor, table: Tensor, half: Any, narrow: bool) -> Any:
    total = torch.zeros_like(table, dtype=half if narrow else None)
    for token, row in zip(tokens.tolist(), incoming, strict=True):
        total[token] += row
    return [total.float()]


@dataclass
class Operator:
    name: str
    arguments: Callable[[Make, int, int], Arguments]  # from a maker of tensors, rows and width
    honest: dict[str, Kernel]
    wrong: dict[str, Kernel] = field(default_factory=dict)
    float32_margin: int = 16  # a float32 fault counts from so many times the size at which a half-precision one does
    backward: bool = True


def _unary(make: Make, rows: int, width: int) -> Arguments:
    return Arguments([make(rows, width)])


def _along_rows(make: Make, rows: int, width: int) -> Arguments:
    return Arguments([make(rows, width), -1])


def _with_sink(make: Make, rows: int, width: int) -> Arguments:
    """Every other row gives nearly all its weight to its first element."""
    x = make(rows, width)
    x[::2, 0] = x[::2].amax(-1) + 10
    return Arguments([x, -1])


def _confident(make: Make, rows: int, width: int) -> Arguments:
    logits = make(rows, width)
    targets = torch.arange(rows) * 7 % width
    return Arguments([logits.scatter(1, targets[:, None], logits.amax(-1, keepdim=True) + 13), targets])


def _rotated(make: Make, rows: int, _: int) -> Arguments:
    x = make(1, 2, rows, 64)
    angles = (torch.arange(rows)[:, None] * 1e4 ** -(torch.arange(32) / 32)).repeat(1, 2)[None, None]
    return Arguments([x, angles.cos().to(x.dtype), angles.sin().to(x.dtype)])


def _heads(make: Make, rows: int, _: int) -> Arguments:
    tensors = [make(1, heads, rows, 64, tame=True) for heads in (2, 1, 1)]
    return Arguments(tensors, {"is_causal": True, "enable_gqa": True})


def _step(make: Make, rows: int, width: int) -> Arguments:
    weight, moment = make(rows, width), make(rows, width)
    return Arguments([weight, moment, moment.abs() + 1], {"value": -32 * torch.finfo(weight.dtype).eps})


def _embedding(backward: Kernel) -> Kernel:
    return with_gradient(lambda tokens, table, half: table[tokens], backward)


OPERATORS = [
    Operator(
        "Functional.gelu",
        _unary,
        {
            "erfc": lambda x, half: x * torch.erfc(x * -math.sqrt(0.5)) / 2,
            "rational erf": with_gradient(rational_gelu, lambda g, _, x, half: [torch.ops.aten.gelu_backward(g, x)]),
        },
        {
            "sigmoid form": lambda x, half: x * torch.sigmoid(1.702 * x),
            "tanh form": lambda x, half: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        },
    ),
    Operator(
        "Torch.tanh",
        _unary,
        {"float64 inside": lambda x, half: x.double().tanh().float()},
        {
            "clamped input": lambda x, half: x.clamp(-2, 2).tanh(),
            "cancellation": lambda x, half: 1 - 2 / (1 + (2 * x).exp()),
        },
    ),
    Operator(
        "Torch.mul",
        lambda make, rows, width: Arguments([make(rows, width), make(width)]),
        {"plain": lambda a, b, half: b * a},
        {"broadcast shifted": lambda a, b, half: a * b.roll(1)},
    ),
    Operator(
        "Tensor.__mul__",
        lambda make, rows, width: Arguments([make(rows, width), 0.69]),
        {"plain": lambda x, c, half: x * c, "scalar rounded": lambda x, c, half: x * torch.tensor(c).to(half).item()},
    ),
    Operator(
        "Torch.sum",
        _along_rows,
        {
            "chunks": chunked_sum,
            "sequential": with_gradient(
                lambda x, *_, half: sequential_scan(x)[:, -1], lambda g, _, x, *__, half: [g[:, None].expand_as(x)]
            ),
        },
        {
            "last term dropped": lambda x, _, half: x[:, :-1].sum(-1),
            "narrow accumulator": partial(chunked_sum, carry=torch.bfloat16),
        },
    ),
    Operator(
        "Torch.cumsum",
        _along_rows,
        {"sequential": with_gradient(sequential_scan, lambda g, *_, half: [sequential_scan(g.flip(-1)).flip(-1)])},
    ),
    Operator(
        "Torch.matmul",
        lambda make, rows, width: Arguments([make(rows, width), make(width, min(rows, 512) + 11)]),
        {"split": split_matmul},
        {
            "tf32": lambda a, b, half: tf32(a) @ tf32(b),
            "narrow accumulator": partial(split_matmul, carry=torch.bfloat16),
            "last term dropped": lambda a, b, half: a[:, :-1] @ b[:-1],
            "a tile misses a block": tile_misses_a_block,
        },
    ),
    Operator(
        "Functional.softmax",
        _with_sink,
        {"float32 inside": softmax, "from the rounded output": with_gradient(softmax, softmax_gradient)},
        {
            "stray epsilon": partial(softmax, stray=0.1),
            "the row sum misses the tail": with_gradient(softmax, partial(softmax_gradient, summed=slice(-8))),
        },
    ),
    Operator(
        "Functional.cross_entropy",
        _confident,
        {
            "saved logsumexp": with_gradient(cross_entropy, cross_entropy_gradient),
            "saved logarithms": with_gradient(cross_entropy, partial(cross_entropy_gradient, saves_logarithms=True)),
        },
        {"no gradient": with_gradient(cross_entropy, lambda _, __, logits, *___, half: [logits * 0])},
    ),
    Operator(
        "Functional.layer_norm",
        lambda make, rows, width: Arguments([make(rows, width), (width,), make(width)]),
        {"two passes": layer_norm},
        {"unbiased variance": partial(layer_norm, lost=1), "wrong epsilon": partial(layer_norm, eps=1e-2)},
    ),
    Operator(
        "Functional.rms_norm",
        lambda make, rows, width: Arguments([make(rows, width), (width,), make(width), 1e-6]),
        {"rounded once": rms_norm, "rounded before the gain": partial(rms_norm, early=True)},
        backward=False,
    ),
    Operator(
        "NPU.npu_rotary_mul",
        _rotated,
        {"float32 inside": rotary, "products rounded": partial(rotary, early=True)},
        {"one position behind": lambda x, cos, sin, half: rotary(x, cos.roll(1, 2), sin.roll(1, 2), half)},
    ),
    Operator(
        "Functional.scaled_dot_product_attention",
        _heads,
        {
            "float32 inside": attention,
            "online": with_gradient(online_attention, attention_gradients),
            "normalised first": with_gradient(normalised_attention, attention_gradients),
        },
        {"mask off by one": partial(attention, reach=1), "wrong scale": partial(attention, scale=1.1)},
    ),
    Operator(
        "Functional.embedding",
        lambda make, rows, width: Arguments([(torch.arange(16 * rows) ** 2 % 11 // 4), make(rows, min(width, 256))]),
        {"float32 sums": _embedding(partial(embedding_gradient, narrow=False))},
        {"half-precision sums": _embedding(partial(embedding_gradient, narrow=True))},
    ),
    Operator(
        "Torch.addcdiv",
        _step,
        {
            "divide": lambda x, a, b, value, half: x + value * (a / b),
            "reciprocal": lambda x, a, b, value, half: x + (value * a) * b.reciprocal(),
        },
        {
            "update lost": lambda x, *_, **__: x * 1,
            "half the update": lambda x, a, b, value, half: x + value * a / b / 2,
        },
        float32_margin=1,
        backward=False,
    ),
    Operator(
        "Tensor.t", _unary, {"plain": lambda x, half: x.mT}, {"strides ignored": lambda x, half: x.reshape(x.mT.shape)}
    ),
]
