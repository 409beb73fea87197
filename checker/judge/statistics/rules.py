"""What the statistics of a call's inputs allow of its output, by operator.

A rule takes the output's form, then the API's arguments. One that it does not know means no bounds, so a rule names
only the arguments whose meaning is the same in every API of that name.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from checker.dump.dtypes import FLOAT_MAXIMA, is_floating
from checker.dump.model import TensorSpec
from checker.judge.statistics import elementwise
from checker.judge.statistics.bounds import DRIFT, MAX, MEAN, PRODUCT_ERROR, Bounds, joined, multiplied

Rule = Callable[..., Bounds | None]

_LEAST_EPSILON = 1e-12  # of a norm whose record has none
_TRANSFORM_GROWTH = 16  # of the terms in a Winograd convolution
EMPTY = object()  # stands for a tensor without elements


def by_name(rows: dict[str, Any]) -> dict[str, Any]:
    return {name: rule for names, rule in rows.items() for name in names.split()}


# Moving elements


def same(out: TensorSpec, x: Bounds, *_: Any, **__: Any) -> Bounds:
    return x.shaped(out.shape)


def view(out: TensorSpec, x: Bounds, *_: Any, **__: Any) -> Bounds | None:
    """With another dtype, it reads the same bits as other numbers."""
    return x.shaped(out.shape) if x.dtype == out.dtype else None


def cast(out: TensorSpec, x: Bounds, *options: Any, non_blocking: Any = False, copy: Any = False) -> Bounds | None:
    if non_blocking or any(option is True for option in options):  # the dumper may read it before it has arrived
        return None
    if out.dtype == "bool" and x.dtype != "bool":
        return None
    if is_floating(x.dtype) and not is_floating(out.dtype):
        return replace(x.mapped(np.trunc).given(x.finite), has_nan=False).shaped(out.shape)
    return x.shaped(out.shape)


def copy(out: TensorSpec, x: Bounds, src: Bounds | None = None, non_blocking: Any = False) -> Bounds | None:
    return cast(out, src or x, non_blocking=non_blocking)


def filled(out: Bounds, *arguments: Any, value: Any = None, fill_value: Any = None) -> Bounds:
    """With its last argument. It is given the output's own bounds, since it may have no tensor among its inputs."""
    given = [x for x in (*arguments, value, fill_value) if x is not None]
    return out.like(given[-1]).shaped(out.shape)


def picked(out: TensorSpec, x: Bounds, *_: Any, **__: Any) -> Bounds:
    return x.picked(out.shape)


def picked_or_zero(out: TensorSpec, x: Bounds, *_: Any, **__: Any) -> Bounds:
    """Zero stands for padding, or for an index that is out of range."""
    return x.picked(out.shape, or_zero=True)


def embedding(out: TensorSpec, first: Bounds, second: Bounds, *_: Any, **__: Any) -> Bounds:
    """The table comes first in some APIs, and the indices in others."""
    (table,) = (x for x in (first, second) if is_floating(x.dtype))
    return table.picked(out.shape, or_zero=True).given(table.finite)  # it may renormalise the rows


def concatenated(out: TensorSpec, tensors: tuple[Bounds, ...], dim: Any = 0) -> Bounds:
    return joined([x for x in tensors if x is not EMPTY]).shaped(out.shape)


def pad(out: TensorSpec, x: Bounds, pad: Any, mode: Any = "constant", value: Any = None) -> Bounds:
    return joined([x, x.like(value or 0)]).picked(out.shape)


def select(out: TensorSpec, first: Bounds, second: Any, other: Any) -> Bounds | None:
    """`where` as a function or as a method, or torch's `select`."""
    if not isinstance(second, Bounds):
        return elementwise.where(out, first, second, other) if first.dtype == "bool" != out.dtype else None
    if first.dtype == second.dtype == "bool":
        return None
    return elementwise.where(out, *((second, first) if second.dtype == "bool" else (first, second)), other)


def extreme(pairwise: Rule | None, sign: int) -> Rule:
    """`max` and its kin, which reduce or, with a second tensor, compare."""

    def rule(out: TensorSpec, x: Bounds, dim: Any = None, keepdim: Any = False) -> Bounds | None:
        if pairwise and isinstance(dim, Bounds):
            return pairwise(out, x, dim) if dim.dtype == x.dtype else None
        if x.dtype == "uint8":  # `any` and `all` keep that dtype, but not the values
            return None
        if x.dtype != out.dtype and not (is_floating(x.dtype) and is_floating(out.dtype)):
            return None
        x = x if sign > 0 else -x
        low = x.lower[MAX] if math.prod(out.shape) == 1 else x.low
        reaches, mean = (math.nan, x.lower[MAX]), (x.lower[MEAN], math.nan)
        y = x.derive((low, x.high), reaches=reaches, mean=mean, shape=out.shape, has_nan=x.has_nan, no_nan=x.no_nan)
        return y if sign > 0 else -y

    return rule


def index_of_extreme(out: TensorSpec, x: Bounds, dim: Any = None, keepdim: Any = False) -> Bounds:
    return x.derive((0, x.count // math.prod(out.shape) - 1), shape=out.shape).given(x.finite)


# Sums


def total(out: TensorSpec, x: Bounds, dim: Any = None, keepdim: Any = False) -> Bounds:
    return x.summed(out.shape)


def mean(out: TensorSpec, x: Bounds, dim: Any = None, keepdim: Any = False) -> Bounds:
    terms = x.count // math.prod(out.shape)
    return (x.summed(out.shape) / terms).loosened(terms * x.precision.tiny)


def average(out: TensorSpec, x: Bounds) -> Bounds:
    """Of any windows, with zeros for padding."""
    y = x.rounded(x.count * DRIFT).picked(out.shape, or_zero=True)
    return y.given(x.finite & (x.peak * x.count < x.precision.largest))


def average_pool(
    out: TensorSpec,
    x: Bounds,
    kernel_size: Any = None,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Bounds | None:
    return None if divisor_override else average(out, x)


def adaptive_pool(out: TensorSpec, x: Bounds, output_size: Any = None) -> Bounds:
    even = all(size % windows == 0 for size, windows in zip(x.shape, out.shape, strict=True))
    return mean(out, x) if even else average(out, x)


def interpolate(
    out: TensorSpec, x: Bounds, size: Any = None, scale_factor: Any = None, mode: Any = "nearest", *_: Any, **__: Any
) -> Bounds | None:
    if mode not in ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "area"):  # the others overshoot
        return None
    return average(out, x).loosened(x.precision.error * x.peak)


def cumulative_sum(out: TensorSpec, x: Bounds, dim: Any = None) -> Bounds:
    terms = x.count if dim is None else max(x.shape, default=1)
    return multiplied(x, x.like(1), terms, (1,), x.count).picked(out.shape, or_zero=True)


def norm(out: TensorSpec, x: Bounds, p: Any = None, dim: Any = None, keepdim: Any = False) -> Bounds | None:
    """Of a matrix, the 2-norm may be the spectral one."""
    return vector_norm(out, x) if p in (None, "fro") or (p == 2 and len(x.shape) == 1) else None


def vector_norm(out: TensorSpec, x: Bounds, ord: Any = 2, dim: Any = None, keepdim: Any = False) -> Bounds | None:
    return elementwise.sqrt(out, elementwise.square(out, x).summed(out.shape)) if ord == 2 else None


def variance(out: TensorSpec, x: Bounds, *_: Any, **__: Any) -> Bounds:
    """A correction may divide by 0."""
    return x.derive((0, math.nan), shape=out.shape).loosened(x.precision.error * x.peak**2)


def matmul(out: TensorSpec, a: Bounds, b: Bounds, transpose_a: Any = False, transpose_b: Any = False) -> Bounds:
    return multiplied(a, b, inner_size(out, a, b), out.shape)


def inner_size(out: TensorSpec, a: Bounds, b: Bounds) -> int:
    """A Primitive's record may not say whether it transposes."""
    return a.shape[-1] * a.shape[-2] // out.shape[-2] if min(len(a.shape), len(b.shape)) > 1 else a.shape[-1]


def linear(out: TensorSpec, x: Bounds, weight: Bounds, bias: Bounds | None = None) -> Bounds:
    product = multiplied(x, weight, x.shape[-1], out.shape)
    return product if bias is None else product + bias


def addmm(out: TensorSpec, x: Bounds, a: Bounds, b: Bounds, *, beta: Any = 1, alpha: Any = 1) -> Bounds | None:
    product = matmul(out, a, b) * alpha
    return (product + x * beta if beta else product) if alpha else None


def convolution(out: TensorSpec, x: Bounds, weight: Bounds, bias: Any = None, *_: Any, **__: Any) -> Bounds:
    """A stride may pass over a NaN, and Winograd's transforms cancel terms that are larger than the result."""
    terms = weight.count // weight.shape[0]
    y = multiplied(x, weight, terms, out.shape, reuse=terms).picked(out.shape, or_zero=True)
    y = y.loosened(_TRANSFORM_GROWTH * x.precision.error * terms * x.peak * weight.peak)
    return y if bias is None else y + bias.shaped(out.shape)


# Layers


def row_lengths(x: Bounds, dim: Any) -> tuple[int, int]:
    """The least and the greatest that the axis may have."""
    if type(dim) is int and x.shape:
        return x.shape[dim], x.shape[dim]
    return min(x.shape, default=1), x.count


def _exponent_error(x: Bounds, terms: int) -> Any:
    """Of `x - logsumexp(x)`, which is one way to the softmax."""
    return x.precision.error * (1 + math.log(terms)) + (terms + 4 * np.abs(x.high)) * DRIFT


def softmax(_out: TensorSpec, x: Bounds, dim: Any = None, _stacklevel: Any = None) -> Bounds:
    """A row that is masked throughout has no defined result."""
    least, most = row_lengths(x, dim)
    y = x.derive(
        (0, 1),
        reaches=(1 / least, 1 / most),
        mean=(np.where(x.finite, 1 / most, 0), 1 / least),
        rms=(0, 1 / math.sqrt(least)),
        has_nan=x.has_nan,
        no_nan=x.finite,
    )
    return y.rounded(_exponent_error(x, most)).given(np.abs(x.high) < x.precision.largest / 2)


def log_softmax(_out: TensorSpec, x: Bounds, dim: Any = None, _stacklevel: Any = None) -> Bounds:
    least, most = row_lengths(x, dim)
    y = x.derive(
        (x.low - x.high - math.log(most), 0),
        reaches=(-math.log(least), -math.log(most)),
        has_nan=x.has_nan,
        no_nan=x.finite,
    )
    return y.loosened(_exponent_error(x, most) + x.precision.error * x.peak).given(x.finite)


def logsumexp(out: TensorSpec, x: Bounds, dim: Any = None, keepdim: Any = False) -> Bounds:
    terms = x.count // math.prod(out.shape)
    within, reaches = (x.low + math.log(terms), x.high + math.log(terms)), (math.nan, x.lower[MAX])
    y = x.derive(within, reaches=reaches, shape=out.shape, has_nan=x.has_nan, no_nan=x.finite)
    return y.loosened(_exponent_error(x, terms)).given(x.finite)


def cross_entropy(
    out: TensorSpec,
    x: Bounds,
    target: Bounds,
    weight: Any = None,
    *,
    ignore_index: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0,
) -> Bounds | None:
    """Rows that are ignored may hide a NaN, or leave nothing to average."""
    if weight is not None or is_floating(target.dtype) or len(x.shape) < 2:
        return None
    rows, losses = target.count, -log_softmax(out, x, 1)
    y = losses.rounded(rows * DRIFT).picked(out.shape, or_zero=True)
    return replace(y * rows if reduction == "sum" else y, no_nan=False).given((losses * rows).finite)


def normalised(x: Bounds, terms: int, weight: Bounds | None, bias: Bounds | None, eps: Any, centred: bool) -> Bounds:
    eps = _LEAST_EPSILON if eps is None else eps
    z = x.derive((-math.sqrt(terms), math.sqrt(terms)), rms=(0, 1), has_nan=x.has_nan, no_nan=x.finite)
    z = z.rounded(terms * DRIFT)
    if centred:  # in a constant row, the mean's rounding is divided by the root of epsilon
        z = z.loosened(4 * DRIFT * x.peak / math.sqrt(eps))
    # Kernels hold the sum of squares in float32, and may fold the weight into their scale.
    scale = (1 if weight is None else weight.peak) * np.maximum(x.peak, 1) / math.sqrt(eps)
    z = z.given(x.finite & (np.maximum(x.peak**2 * terms, scale) < FLOAT_MAXIMA["float32"]))
    z = z if weight is None else z * weight.shaped(x.shape)
    return z if bias is None else z + bias.shaped(x.shape)


def _layer_norm(centred: bool, per_channel: bool = False) -> Rule:
    def rule(_out: TensorSpec, x: Bounds, *others: Any, weight: Any = None, bias: Any = None, **options: Any) -> Any:
        if options.keys() - {"eps", "normalized_shape", "num_groups", "begin_norm_axis", "begin_params_axis"}:
            return None
        # The APIs differ in what else they take, but the weight is always before the bias.
        given = [value for value in others if value is None or isinstance(value, Bounds)]
        weight, bias = (*given, *(weight, bias)[len(given) :])[:2]
        eps = next((value for value in others if type(value) is float), options.get("eps"))
        by_shape = not per_channel and others and isinstance(others[0], tuple)
        return normalised(x, math.prod(x.shape[-len(others[0]) :]) if by_shape else x.count, weight, bias, eps, centred)

    return rule


def batch_norm(
    _out: TensorSpec,
    x: Bounds,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = None,
    eps: Any = None,
) -> Bounds:
    if training is True:
        return normalised(x, x.count // x.shape[1], weight, bias, eps, centred=True)
    return x.derive(has_nan=x.has_nan)  # as a Primitive, it takes its weights first


def attention(out: TensorSpec, query: Bounds, key: Bounds, value: Bounds, masked: bool) -> Bounds:
    """Averages of the values, or zeros in a row that is masked throughout."""
    error = 2 * value.precision.error + key.count * DRIFT
    y = value.rounded(max(error, PRODUCT_ERROR)).picked(out.shape, or_zero=True)
    scores = multiplied(query, key, query.shape[-1], (1,))
    y = y.loosened(4 * DRIFT * scores.peak * value.peak + key.count * value.precision.tiny)
    return replace(y, no_nan=not masked and value.finite).given(scores.finite)


def torch_attention(
    out: TensorSpec,
    query: Bounds,
    key: Bounds,
    value: Bounds,
    attn_mask: Any = None,
    dropout_p: Any = 0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Bounds | None:
    return None if dropout_p or abs(scale or 1) > 1 else attention(out, query, key, value, attn_mask is not None)


def ascend_attention(
    out: TensorSpec, query: Bounds, key: Bounds, value: Bounds, head_num: int, input_layout: Any = None, **options: Any
) -> Bounds | None:
    """Past the actual lengths, the output is not written."""
    uneven = any(name.startswith(("actual_seq", "drop")) for name in options)
    return None if uneven or options.get("keep_prob", 1) != 1 else attention(out, query, key, value, masked=True)


# They only move or choose elements, so they round no more than a cast does.
EXACT: dict[str, Rule] = by_name(
    {
        "alias broadcastto clone contiguous detach flip fliplr flipud identity movedim moveaxis": same,
        "pixelshuffle pixelunshuffle ravel roll rot90 sort stopgradient tile transpose unflatten unsafeview": same,
        "reshape": view,
        "cpu cuda int npu to tocopy": cast,
        "assign copy": copy,
        "diagonal maskedselect narrow repeat repeatinterleave slice stridedslice topk": picked,
        "adaptivemaxpool1d adaptivemaxpool2d maxpool1d maxpool2d maxpool3d tril triu": picked_or_zero,
        "gather gatherd gatherelements gathernd getitem index indexselect take takealongdim": picked_or_zero,
        "cat hstack stack vstack": concatenated,
        "pad": pad,
        "where": select,
        "maskedfill": elementwise.masked_fill,
        "max": extreme(elementwise.larger, 1),
        "min": extreme(elementwise.smaller, -1),
        "amax any reduceany reducemax": extreme(None, 1),
        "all amin reduceall reducemin": extreme(None, -1),
        "clampmin maximum": elementwise.larger,
        "clampmax minimum": elementwise.smaller,
        "clamp": elementwise.clamp,
        "abs absolute": elementwise.absolute,
        "neg": lambda _out, x: -x,
    }
)
# Their results are whole numbers or booleans, whatever their inputs are.
COUNTING: dict[str, Rule] = by_name(
    {
        "argmax argmin": index_of_extreme,
        "ge greater greaterequal gt": elementwise.greater,
        "le less lessequal lt": lambda out, x, other: elementwise.greater(out, other, x),
        "isnan": elementwise.is_nan,
    }
)
# On whole numbers, these give what they would on floats.
ARITHMETIC: dict[str, Rule] = by_name(
    {
        "add": elementwise.add,
        "sub": elementwise.sub,
        "rsub": lambda out, x, other, alpha=1: elementwise.sub(out, other, x, alpha),
        "mul": elementwise.mul,
        "square": elementwise.square,
        "sum": total,
        "cumsum": cumulative_sum,
    }
)
FLOATING: dict[str, Rule] = by_name(
    {
        **elementwise.CURVES,
        "div": elementwise.div,
        "rdiv rtruediv": lambda out, x, other: elementwise.div(out, other, x),
        "reciprocal": lambda out, x: elementwise.div(out, 1, x),
        "sqrt": elementwise.sqrt,
        "pow": elementwise.power,
        "rpow": lambda out, x, other: elementwise.power(out, other, x),
        "cos sin": elementwise.wave,
        "gelu": elementwise.gelu,
        "leakyrelu": elementwise.leaky_relu,
        "addcdiv": elementwise.addcdiv,
        "addcmul": elementwise.addcmul,
        "biasadd": elementwise.bias_add,
        "lerp": elementwise.lerp,
        "dropout": elementwise.dropout,
        "embedding": embedding,
        "mean": mean,
        "avgpool avgpool1d avgpool2d avgpool3d": average_pool,
        "adaptiveavgpool1d adaptiveavgpool2d adaptiveavgpool3d": adaptive_pool,
        "interpolate": interpolate,
        "norm": norm,
        "vectornorm": vector_norm,
        "var": variance,
        "matmul mv": matmul,
        "outer": lambda out, a, b: a.shaped(out.shape) * b.shaped(out.shape),
        "linear": linear,
        "addmm baddbmm": addmm,
        "conv1d conv2d conv3d": convolution,
        "softmax": softmax,
        "logsoftmax": log_softmax,
        "logsumexp": logsumexp,
        "crossentropy": cross_entropy,
        "layernorm": _layer_norm(centred=True),
        "groupnorm": _layer_norm(centred=True, per_channel=True),
        "rmsnorm": _layer_norm(centred=False),
        "batchnorm": batch_norm,
        "scaleddotproductattention": torch_attention,
        "flashattentionscore fusionattention": ascend_attention,
    }
)
SPLITTING = {"split", "splitwithsizes", "tensorsplit", "unbind", "unstack"}  # their outputs together are their input
FILLING: dict[str, Rule] = by_name(
    {
        "fill full fulllike newfull": filled,
        "newzeros zero zeros zeroslike": lambda out, *_, **__: filled(out, 0),
        "newones ones oneslike": lambda out, *_, **__: filled(out, 1),
    }
)
RULES = EXACT | COUNTING | ARITHMETIC | FLOATING | FILLING
