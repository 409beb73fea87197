"""What the incoming gradient and the inputs allow of each input's gradient, by operator.

A rule takes the incoming gradient, then the API's arguments. It yields arguments with their gradients, which are then
summed over any axes along which the argument was broadcast.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from checker.dump.dtypes import EPSILONS, is_floating
from checker.dump.model import TensorSpec
from checker.judge.statistics import elementwise
from checker.judge.statistics.bounds import DRIFT, MEAN, PRODUCT_ERROR, RMS, Bounds, Shape, multiplied
from checker.judge.statistics.rules import by_name, inner_size, row_lengths

Gradients = Iterator[tuple[Any, Bounds]]


def passed_on(g: Bounds, x: Bounds, *_: Any, **__: Any) -> Gradients:
    yield x, g


def cast(g: Bounds, x: Bounds, *options: Any) -> Gradients:
    if is_floating(x.dtype) and not any(option is True for option in options):
        yield x, g


def add(g: Bounds, x: Any, other: Any, *, alpha: Any = 1) -> Gradients:
    yield x, g
    yield other, g * alpha


def bias_add(g: Bounds, x: Bounds, bias: Bounds, data_format: Any = None) -> Gradients:
    return add(g, x, bias)


def mul(g: Bounds, x: Any, other: Any) -> Gradients:
    for argument, factor in ((x, other), (other, x)):
        if isinstance(argument, Bounds):
            yield argument, g * factor


def div(g: Bounds, x: Any, other: Any) -> Gradients:
    gradient = g / other
    yield x, replace(gradient, has_nan=False)  # MindSpore gives 0 where the divisor is 0


def power(g: Bounds, x: Bounds, exponent: Any = 2) -> Gradients:
    if exponent == 2:
        yield x, (g * x * 2).loosened(4 * g.precision.tiny * (x.peak + g.peak)).given((x * 2).finite & (g * 2).finite)


def total(g: Bounds, x: Bounds, dim: Any = None, keepdim: Any = False) -> Gradients:
    yield x, g.shaped(x.shape)


def mean(g: Bounds, x: Bounds, dim: Any = None, keepdim: Any = False) -> Gradients:
    yield x, g.shaped(x.shape) / (x.count // g.count)


def _sloped(slopes: tuple[float, float]) -> Callable[..., Gradients]:
    def rule(g: Bounds, x: Bounds, approximate: Any = None) -> Gradients:
        if approximate in (None, "none", "tanh"):
            slope = x.derive(slopes, no_nan=True).loosened(4 * x.precision.error)
            fits = np.maximum(x.peak, 6) ** 3 + 6 * g.peak  # the terms that make up some slopes
            # A slope of 0 may mask a NaN.
            yield x, replace(g * slope, has_nan=False).given(x.finite & (fits < x.precision.largest))

    return rule


def masked_fill(g: Bounds, x: Bounds, mask: Bounds, value: Any) -> Gradients:
    yield x, elementwise.zeroed(g)


def dropout(g: Bounds, x: Bounds, p: float, training: Any = None, _inplace_or_seed: Any = None) -> Gradients:
    if gradient := elementwise.dropout(TensorSpec(g.dtype, g.shape), g, p, training):
        yield x, gradient


def gathered(g: Bounds, x: Bounds, *_: Any, **__: Any) -> Gradients:
    """Each element of the gradient is added to one of the input's, perhaps in their own dtype."""
    yield x, _shared_out(g.rounded(g.count * EPSILONS.get(x.dtype, 0) + g.precision.error), x.shape)


def _shared_out(g: Bounds, shape: Shape) -> Bounds:
    """A tensor with the same sum."""
    share, reach = g.count / math.prod(shape), g.count * g.upper[RMS]
    mean = share * g.lower[MEAN], share * g.upper[MEAN]
    return g.derive((-reach, reach), mean=mean, shape=shape).given(reach < g.precision.largest)


def _products(g: Bounds, a: Bounds, b: Bounds, inner: int) -> Gradients:
    for argument, factor in ((a, b), (b, a)):
        yield argument, multiplied(g, factor, g.count * inner // argument.count, argument.shape)


def matmul(g: Bounds, a: Bounds, b: Bounds, transpose_a: Any = False, transpose_b: Any = False) -> Gradients:
    return _products(g, a, b, inner_size(TensorSpec(g.dtype, g.shape), a, b))


def linear(g: Bounds, x: Bounds, weight: Bounds, bias: Any = None) -> Gradients:
    yield from _products(g, x, weight, x.shape[-1])
    yield bias, g


def softmax(g: Bounds, x: Bounds, dim: Any = None, _stacklevel: Any = None) -> Gradients:
    """`y * (g - sum(g * y))`, which adds up to 0 in each row."""
    least, most = row_lengths(x, dim)
    error = (4 * g.precision.error + (most + 4 * np.abs(x.high)) * DRIFT) * g.peak
    bounds = g.derive((-g.peak / 2, g.peak / 2), mean=(0, 0), rms=(0, g.upper[RMS] / 2), no_nan=g.finite)
    slack = np.array([error, error, error / least, error / math.sqrt(least)]) + most * g.precision.tiny
    yield x, bounds.loosened(slack).given(x.finite & (g * 2).finite)


def cross_entropy(
    g: Bounds,
    x: Bounds,
    target: Bounds,
    weight: Any = None,
    *,
    ignore_index: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0,
) -> Gradients:
    """`softmax(x) - one_hot(target)`, scaled, which adds up to 0 in each row."""
    if weight is None and not is_floating(target.dtype) and len(x.shape) > 1:
        classes = x.shape[1]
        # In half precision the probabilities come from rounded logarithms.
        error = (np.expm1(x.precision.error * (4 + x.peak + math.log(classes))) + classes * DRIFT) * g.peak
        bounds = g.derive((-g.peak, g.peak), mean=(0, 0), shape=x.shape)
        slack = np.array([error, error, 2 * error / classes, error]) + 2 * g.precision.tiny
        yield x, bounds.loosened(slack).given(x.finite)


def attention(
    g: Bounds,
    query: Bounds,
    key: Bounds,
    value: Bounds,
    attn_mask: Any = None,
    dropout_p: Any = 0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Gradients:
    """The probabilities of a row add up to 1, or to 0 where it is masked. So each row shares out its gradient."""
    if not dropout_p and abs(scale or 1) <= 1:
        scores = multiplied(query, key, query.shape[-1], (1,))
        shared = g.rounded(4 * g.precision.error + (g.count + key.count + 4 * scores.peak) * DRIFT + PRODUCT_ERROR)
        shared = shared if attn_mask is None else elementwise.zeroed(shared)
        bounds = _shared_out(shared, value.shape)
        yield value, bounds.loosened(g.count * g.precision.tiny * (1 + g.peak)).given(scores.finite & value.finite)


GRADIENTS: dict[str, Callable[..., Gradients]] = by_name(
    {
        "broadcastto clone contiguous flip movedim pixelshuffle ravel reshape roll tile transpose unflatten": passed_on,
        "to": cast,
        "neg": lambda g, x: iter([(x, -g)]),
        "add": add,
        "sub": lambda g, x, other, *, alpha=1: add(g, x, other, alpha=-alpha),
        "biasadd": bias_add,
        "mul": mul,
        "div": div,
        "pow square": power,
        "sum": total,
        "mean": mean,
        "maskedfill": masked_fill,
        "dropout": dropout,
        "getitem indexselect narrow": gathered,
        "matmul": matmul,
        "linear": linear,
        "softmax": softmax,
        "crossentropy": cross_entropy,
        "scaleddotproductattention": attention,
    }
) | {name: _sloped(curve.slopes) for name, curve in elementwise.CURVES.items() if curve.slopes}
