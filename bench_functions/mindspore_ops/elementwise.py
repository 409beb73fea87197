"""Arithmetic, comparisons and activations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench_functions import special
from bench_functions.adapters import adapted, converted, respelled, tensor_operands
from bench_functions.api import Api, Function, Kind, Table
from bench_functions.arguments import INPUT, Arg, beside, cast, plain
from bench_functions.constraints import non_negative, nonzero_divisor
from bench_functions.corrections import LIMITS, corrected, with_limits
from bench_functions.pytorch import TORCH, redefined, same
from bench_functions.pytorch.linalg import SPECIAL
from bench_functions.variants import complex_if_recorded, either


def each(function: Function, input: Any) -> Any:
    """For the APIs that take a tensor or a sequence of them."""
    return function(input) if isinstance(input, Tensor) else tuple(map(function, input))


def clip_by_value(input: Any, clip_value_min: Any = None, clip_value_max: Any = None) -> Any:
    def clip(tensor: Tensor) -> Tensor:
        tensor = tensor if clip_value_min is None else tensor.maximum(beside(tensor, clip_value_min))
        return tensor if clip_value_max is None else tensor.minimum(beside(tensor, clip_value_max))

    return each(clip, input)


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if isinstance(min, Tensor) != isinstance(max, Tensor) and min is not None and max is not None:
        return input.clamp(min=min).clamp(max=max)
    return input.clamp(min, max)


def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """Torch's has no gradient."""
    return torch.where(input == 0, values, (input > 0).to(input.dtype))


def population_count(input: Tensor) -> Tensor:
    bits = torch.arange(8 * input.element_size(), device=input.device)
    return ((input.long().unsqueeze(-1) >> bits) & 1).sum(-1).to(torch.uint8)


def softmax(input: Tensor, dim: Any = -1, dtype: torch.dtype | None = None) -> Tensor:
    return input.softmax(dim, dtype=dtype)


def _with_corners(name: str, on_cpu: Function, *corners: float) -> Api:
    """At a corner either side's slope is a gradient. MindSpore's CPU kernel takes the one that torch does not."""
    return either(
        corrected(name, TORCH[name].derive(on_cpu, composite=True)),
        TORCH[name],
        lambda call: any((INPUT(call) == corner).any() for corner in corners),
        "the gradient at a corner is the outer side's",
    )


def _oscillating(name: str, reference: Function, **facts: Any) -> Api:
    """The error near a zero follows the amplitude. Unlike torch's, these have gradients."""
    return with_limits(LIMITS[name], Api(reference, Kind.ROWWISE, **facts))


_XDIVY = TORCH["true_divide"].derive(
    lambda input, other: input / other.where((input != 0) | (other.abs() > 0), 1), constrain=nonzero_divisor()
)
_BINARY = same(
    """arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor eq fmod ge greater
    greater_equal gt le less less_equal logical_and logical_or logical_xor lt maximum minimum ne not_equal remainder
    xlogy"""
) | {
    "equal": TORCH["eq"],
    "floor_mod": TORCH["remainder"],
    "truncate_mod": TORCH["fmod"],
    **dict.fromkeys(
        ("floor_div", "floor_divide"), TORCH["floor_divide"].derive(partial(torch.div, rounding_mode="floor"))
    ),
    "truncate_div": TORCH["floor_divide"].derive(partial(torch.div, rounding_mode="trunc")),
    "xdivy": either(
        _XDIVY.derive(lambda input, other: _XDIVY.reference(input, other).where(input != 0, 0)),
        _XDIVY,
        lambda call: torch.as_tensor(INPUT(call) == 0).any(),
        "the gradient by a dividend of 0 is that of a plain division",
    ),
    "zeta": Api(lambda input, other: torch.special.zeta(input.detach(), other), Kind.POINTWISE),
}

_NUMBERS = tensor_operands(Arg(0, "input"), Arg(1, "other"), both=True)

TABLE: Table = {
    **same(
        """acos acosh add angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh ceil
        conj copysign cos cosh deg2rad digamma div divide erf erfc erfinv exp exp2 expm1 float_power floor fmax fmin
        frac gcd hypot i0 is_complex is_floating_point is_nonzero isclose isfinite isinf isnan isneginf isposinf isreal
        lcm ldexp lerp lgamma log log10 log1p log2 logaddexp logaddexp2 logical_not logit mul multiply mvlgamma
        nan_to_num neg negative nextafter polar positive pow rad2deg real reciprocal round rsqrt sgn sigmoid sign
        signbit sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc view_as_real
        celu elu glu hardshrink hardsigmoid logsigmoid mish prelu selu silu softplus softshrink
        softsign tanhshrink threshold"""
    ),
    **{name: adapted(row, _NUMBERS) for name, row in _BINARY.items()},
    **redefined(
        addcdiv=lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2,
        addcmul=lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2,
        clamp=clamp,
        clip=clamp,
        hardtanh=lambda input, min_val=-1.0, max_val=1.0: clip_by_value(input, min_val, max_val),
        heaviside=heaviside,
        igamma=lambda input, other: special.igamma(input, other),
        igammac=lambda input, other: special.igammac(input, other),
        imag=lambda input: input.imag if input.is_complex() else torch.zeros_like(input),
        leaky_relu=lambda input, alpha=0.2: (torch.minimum if alpha > 1 else torch.maximum)(alpha * input, input),
        log_softmax=lambda input, dim=-1: input.log_softmax(dim),
        relu=lambda input, inplace=False: input.relu(),
        softmax=softmax,
        softmin=lambda input, dim=-1, *, dtype=None: softmax(-cast(input, dtype), dim),
    ),
    **dict.fromkeys(("abs", "absolute"), complex_if_recorded(TORCH["abs"])),
    **dict.fromkeys(
        ("accumulate_n", "addn"), Api(lambda input: sum(input[1:], input[0]), Kind.SUMMING, composite=True)
    ),
    "approximate_equal": Api(lambda input, other, tolerance=1e-5: (input - other).abs() < tolerance, Kind.EXACT),
    "bessel_i0": TORCH["i0"],
    "bessel_i0e": SPECIAL["i0e"],
    "bessel_i1": SPECIAL["i1"],
    "bessel_i1e": SPECIAL["i1e"],
    **{f"bessel_j{n}": _oscillating(f"bessel_j{n}", partial(special.bessel_j, n)) for n in (0, 1)},
    **{
        f"bessel_y{n}": _oscillating(f"bessel_y{n}", partial(special.bessel_y, n), constrain=non_negative())
        for n in (0, 1)
    },
    **{f"bessel_k{n}": Api(partial(special.bessel_k, n), Kind.POINTWISE, composite=True) for n in (0, 1)},
    **{f"bessel_k{n}e": Api(partial(special.bessel_ke, n), Kind.POINTWISE, composite=True) for n in (0, 1)},
    "clip_by_value": TORCH["clamp"].derive(clip_by_value),
    "eps": Api(lambda input: torch.full_like(input, torch.finfo(input.dtype).eps), Kind.EXACT),
    "hardswish": _with_corners("hardswish", lambda input: input * (input + 3).clamp(0, 6) / 6, -3, 3),
    "relu6": _with_corners("relu6", lambda input: input.relu().clamp(max=6), 6),
    "gelu": respelled(TORCH["gelu"], "input, /, approximate"),
    "polygamma": adapted(TORCH["polygamma"], converted(plain, Arg(0, "n"))),
    "inv": TORCH["reciprocal"],
    "invert": TORCH["bitwise_not"],
    "population_count": Api(population_count, Kind.EXACT),
    "soft_shrink": TORCH["softshrink"],
}
