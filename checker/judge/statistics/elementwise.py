"""The bounds of operators that work element by element. Each rule takes the output's form, then the API's arguments."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from checker.dump.model import TensorSpec
from checker.judge.statistics.bounds import MAX, MEAN, MIN, RMS, Bounds

_erfc = np.vectorize(math.erfc, otypes=[float])
_GELU_FORMS_DIFFER = 5e-4  # at most, and not every record says which one ran
_LARGEST_POWER = 8  # the error of a power grows with its exponent
_HALF_ERROR, _HALF_TINY, _HALF_LARGEST = 2.0**-7, 2.0**-14, 65504  # the worse of float16 and bfloat16


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


def _hardsigmoid(x: np.ndarray) -> np.ndarray:
    return np.clip(x / 6 + 0.5, 0, 1)


class Curve(NamedTuple):
    """A function of one tensor. As a rule, it gives the bounds of its result."""

    function: Callable[[np.ndarray], np.ndarray]
    slopes: tuple[float, float] | None = None  # the range of its derivative
    turns: tuple[float, ...] = ()
    # Kernels form it from terms near 1, or from x times such terms, so its error does not shrink with the result.
    cancels: bool = False
    gated: bool = False

    def __call__(self, _out: TensorSpec, x: Bounds) -> Bounds:
        y = x.mapped(self.function, self.turns)
        if self.gated:  # hardswish multiplies by up to 6 before it divides
            return y.loosened(x.precision.error * np.maximum(x.peak, 1)).given((x * 6).finite)
        return y.loosened(x.precision.error) if self.cancels else y


GELU = Curve(lambda x: x * _erfc(-x / math.sqrt(2)) / 2, (-0.13, 1.13), (-0.7517915,), gated=True)
CURVES = {
    "ceil": Curve(np.ceil),
    "erf": Curve(lambda x: 1 - _erfc(x), (0, 1.13), cancels=True),
    "exp": Curve(np.exp),
    "expm1": Curve(np.expm1, cancels=True),
    "floor": Curve(np.floor),
    "gelu": GELU,
    "hardsigmoid": Curve(_hardsigmoid, (0, 0.17), cancels=True),
    "hardswish": Curve(lambda x: x * _hardsigmoid(x), (-0.5, 1.5), (-1.5,), gated=True),
    "log": Curve(np.log),
    "log10": Curve(np.log10),
    "log1p": Curve(np.log1p, cancels=True),
    "log2": Curve(np.log2),
    "logsigmoid": Curve(lambda x: -_softplus(-x), (0, 1), cancels=True),
    "mish": Curve(lambda x: x * np.tanh(_softplus(x)), (-0.12, 1.09), (-1.1924312,), gated=True),
    "relu": Curve(lambda x: np.maximum(x, 0), (0, 1)),
    "relu6": Curve(lambda x: np.clip(x, 0, 6), (0, 1)),
    "round": Curve(np.round),
    "rsqrt": Curve(lambda x: np.where(x == 0, math.nan, x**-0.5)),  # a Min of 0 may be -0, which gives -inf
    "sigmoid": Curve(_sigmoid, (0, 0.25), cancels=True),
    "silu": Curve(lambda x: x * _sigmoid(x), (-0.1, 1.1), (-1.2784645,), gated=True),
    "softplus": Curve(_softplus, (0, 1), cancels=True),
    "tanh": Curve(np.tanh, (0, 1), cancels=True),
    "trunc": Curve(np.trunc),
}


def gelu(out: TensorSpec, x: Bounds, approximate: Any = None) -> Bounds:
    return GELU(out, x).loosened(_GELU_FORMS_DIFFER)


def leaky_relu(_out: TensorSpec, x: Bounds, negative_slope: float) -> Bounds:
    return x.mapped(lambda x: np.where(x < 0, negative_slope * x, x), (0,))


def wave(_out: TensorSpec, x: Bounds) -> Bounds:
    return x.derive((-1, 1), has_nan=x.has_nan, no_nan=x.no_nan).given(x.finite)


def absolute(_out: TensorSpec, x: Bounds) -> Bounds:
    return x.mapped(np.abs, (0,), rms=x.of(RMS))


def square(_out: TensorSpec, x: Bounds) -> Bounds:
    return x.mapped(np.square, (0,), mean=(x.lower[RMS] ** 2, x.upper[RMS] ** 2))


def sqrt(_out: TensorSpec, x: Bounds) -> Bounds:
    return x.mapped(np.sqrt, rms=(np.sqrt(x.lower[MEAN]), np.sqrt(x.upper[MEAN]))).given(x.low >= 0)


def power(out: TensorSpec, x: Any, exponent: Any) -> Bounds | None:
    if not isinstance(x, Bounds):
        return (exponent * math.log(x)).mapped(np.exp) if x >= 2 else None
    if exponent == 2:
        return square(out, x)
    # The dtype may not hold any other exponent exactly.
    if not 0 < abs(exponent) <= _LARGEST_POWER or 4 * exponent % 1:
        return None
    defined = (x.low > 0) | (x.high < 0) | (exponent > 0)
    return x.mapped(lambda x: x**exponent, (0,)).rounded(abs(exponent) * x.precision.error).given(defined & x.finite)


def _operands(*values: Any) -> list[Bounds]:
    tensor = next((value for value in values if isinstance(value, Bounds)), None)
    if tensor is None:
        raise TypeError("no operand is a tensor")
    return [tensor.like(value) for value in values]


def add(_out: TensorSpec, x: Any, other: Any, alpha: Any = 1) -> Bounds | None:
    x, other = _operands(x, other)
    return x + other * alpha if alpha else None


def sub(out: TensorSpec, x: Any, other: Any, alpha: Any = 1) -> Bounds | None:
    x, other = _operands(x, other)
    return add(out, x, -other, alpha)


def mul(_out: TensorSpec, x: Any, other: Any) -> Bounds:
    x, other = _operands(x, other)
    return x * other


def div(_out: TensorSpec, x: Any, other: Any, *, rounding_mode: Any = None) -> Bounds | None:
    x, other = _operands(x, other)
    return None if rounding_mode else x / other


def bias_add(out: TensorSpec, x: Bounds, bias: Bounds, data_format: Any = None) -> Bounds:
    return x + bias.shaped(out.shape)


def addcmul(_out: TensorSpec, x: Bounds, tensor1: Bounds, tensor2: Bounds, value: Any = 1) -> Bounds:
    return x + _in_any_order(tensor1 * tensor2 * value, tensor1 * value * tensor2)


def addcdiv(_out: TensorSpec, x: Bounds, tensor1: Bounds, tensor2: Bounds, value: Any = 1) -> Bounds:
    return x + _in_any_order(tensor1 / tensor2 * value, tensor1 * value / tensor2)


def _in_any_order(a: Bounds, b: Bounds) -> Bounds:
    """Which product underflows or overflows depends on it."""
    lower, upper = np.minimum(a.lower, b.lower), np.maximum(a.upper, b.upper)
    return replace(a, lower=lower, upper=upper, no_nan=a.no_nan & b.no_nan)


def lerp(_out: TensorSpec, x: Bounds, end: Bounds, weight: Any) -> Bounds | None:
    if isinstance(weight, Bounds) or not 0 < weight < 1:
        return None
    difference = end - x  # kernels go by way of it
    return (x * (1 - weight) + end * weight).loosened(x.precision.error * difference.peak).given(difference.finite)


def larger(_out: TensorSpec, x: Any, other: Any) -> Bounds:
    x, other = _operands(x, other)
    return x.derive(
        (np.maximum(x.low, other.low), np.maximum(x.high, other.high)),
        reaches=(
            np.minimum(np.maximum(x.upper[MIN], other.high), np.maximum(other.upper[MIN], x.high)),
            np.maximum(x.lower[MAX], other.lower[MAX]),
        ),
        mean=(np.maximum(x.lower[MEAN], other.lower[MEAN]), math.nan),
        shape=np.broadcast_shapes(x.shape, other.shape),
        has_nan=x.has_nan | other.has_nan,
        no_nan=x.no_nan & other.no_nan,
    )


def smaller(out: TensorSpec, x: Any, other: Any) -> Bounds:
    return -larger(out, *(-operand for operand in _operands(x, other)))


def clamp(out: TensorSpec, x: Bounds, min: Any = None, max: Any = None) -> Bounds:
    if min is None or max is None:
        return larger(out, x, min) if max is None else smaller(out, x, max)
    # The frameworks differ where the limits cross.
    return smaller(out, larger(out, x, min), max).given(x.like(min).high <= x.like(max).low)


def where(_out: TensorSpec, condition: Bounds, x: Any, other: Any) -> Bounds:
    sides = condition.like(x), condition.like(other)
    taken = condition.high > 0.5, condition.low < 0.5
    lows = [np.where(used, side.low, math.inf) for used, side in zip(taken, sides, strict=True)]
    highs = [np.where(used, side.high, -math.inf) for used, side in zip(taken, sides, strict=True)]
    floors = [np.where(used, side.low, math.nan) for used, side in zip(taken, sides, strict=True)]
    ceilings = [np.where(used, side.high, math.nan) for used, side in zip(taken, sides, strict=True)]
    return condition.derive(
        (np.minimum(*lows), np.maximum(*highs)),
        reaches=(np.fmin(*ceilings), np.fmax(*floors)),
        shape=np.broadcast_shapes(condition.shape, sides[0].shape, sides[1].shape),
        no_nan=sides[0].no_nan & sides[1].no_nan,
    ).given((condition.dtype == "bool") & condition.no_nan)


def masked_fill(out: TensorSpec, x: Bounds, mask: Bounds, value: Any) -> Bounds:
    return where(out, mask, value, x)


def dropout(_out: TensorSpec, x: Bounds, p: float, training: Any = None, _inplace_or_seed: Any = None) -> Bounds | None:
    if p == 0 or training is False:
        return x
    if not 0 < p < 1:
        return None
    return zeroed(x * x.derive((1, 1 / (1 - p)), shape=(), no_nan=True).rounded(x.precision.error / (1 - p)))


def zeroed(x: Bounds) -> Bounds:
    """Any of its elements may have been multiplied by 0."""
    within = np.minimum(x.low, 0), np.maximum(x.high, 0)
    return x.derive(within, rms=(0, x.upper[RMS]), no_nan=x.finite)


def greater(out: TensorSpec, x: Any, other: Any) -> Bounds:
    """Also `>=`: the statistics do not settle ties. Nor does a boolean result show a cast to half precision."""
    x, other = (operand.rounded(_HALF_ERROR).loosened(_HALF_TINY) for operand in _operands(x, other))
    difference = x - other
    all_true, any_true = difference.low > 0, difference.lower[MAX] > 0
    all_false, any_false = difference.high < 0, difference.upper[MIN] < 0
    truth = x.derive((1.0 * all_true, 1.0 * ~all_false), reaches=(1.0 * ~any_false, 1.0 * any_true), shape=out.shape)
    return replace(truth.given(np.maximum(x.peak, other.peak) < _HALF_LARGEST), has_nan=False)


def is_nan(_out: TensorSpec, x: Bounds) -> Bounds:
    return x.derive((0, np.where(x.no_nan, 0, 1)), reaches=(1, np.where(x.has_nan, 1, 0)))
