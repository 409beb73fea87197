"""Special functions that torch cannot differentiate, or computes too coarsely to be a bench."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, special

from bench_functions.api import Function
from bench_functions.arguments import widened

SELU_LIMIT = 1.7580993408473766  # -selu(-inf)
FAR = 1e4  # from where four terms of a Bessel function's asymptotic series give every digit
_EULER = 0.5772156649015329
_SERIES_LIMIT = 12  # where the power series and the asymptotic one are both good to 1e-10
_POWER_TERMS, _ASYMPTOTIC_TERMS = 36, 24  # after which, at that limit, the terms vanish or grow again
_WHOLE_RANGE = 2200  # so many doublings cross all of float64
_DIFFERENCE_STEP = 1e-5  # near the cube root of eps, where truncation and rounding balance


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: Function, slopes: Sequence[Function], *inputs: Tensor) -> Tensor:
        context.slopes = slopes
        context.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, None, *(gradient * slope(*context.saved_tensors) for slope in context.slopes)


def _with_slopes(function: Function, *slopes: Function) -> Function:
    """An elementwise function, given its derivative by each argument."""
    return lambda *inputs: _Differentiable.apply(function, slopes, *torch.broadcast_tensors(*inputs))


def _cylinder(order: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """Bessel's J and Y at x >= 0. Torch's own are off by up to 1e-6 above 5, even in float64."""
    near = x.clamp(max=_SERIES_LIMIT)
    term = near / 2 if order else torch.ones_like(near)
    first, weighted, harmonic = term, term * order, float(order)
    for k in range(1, _POWER_TERMS):
        term = term * near.square() / (-4 * k * (k + order))
        harmonic += 1 / k + 1 / (k + order)
        first, weighted = first + term, weighted + term * harmonic
    second = (2 * ((near / 2).log() + _EULER) * first - weighted - (2 / near if order else 0)) / math.pi

    far = x.clamp(min=_SERIES_LIMIT)
    hankel = term = (2 / (math.pi * far)).sqrt() * torch.exp(1j * far) * (-1j) ** (order + 0.5)
    for k in range(1, _ASYMPTOTIC_TERMS):
        term = term * (1j * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k)) / far
        hankel = hankel + term
    return first.where(x < _SERIES_LIMIT, hankel.real), second.where(x < _SERIES_LIMIT, hankel.imag)


def bessel_j(order: int, input: Tensor) -> Tensor:
    sign = torch.where(input < 0, -1, 1)
    return (_cylinder(order, input.double() * sign)[0] * sign**order).to(input.dtype)


def bessel_y(order: int, input: Tensor) -> Tensor:
    return _cylinder(order, input.double())[1].masked_fill(input == 0, -math.inf).to(input.dtype)


def _asymptotic_sum(order: int, x: Tensor) -> Tensor:
    total = term = torch.ones_like(x)
    for k in range(1, 4):
        term = term * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k * x)
        total = total + term
    return total


def far_bessel_ie(order: int, input: Tensor) -> Tensor:
    return input.sign() ** order * _asymptotic_sum(order, -input.abs()) * (2 * math.pi * input.abs()).rsqrt()


def bessel_ke(order: int, input: Tensor) -> Tensor:
    """Far out, the terms of the slope's closed form cancel."""
    far = input.clamp(min=FAR)
    return torch.where(input > FAR, _asymptotic_sum(order, far) * (2 / math.pi * far).rsqrt(), _KE[order](input))


def bessel_k(order: int, input: Tensor) -> Tensor:
    return bessel_ke(order, input) * (-input).exp()


_k0e, _k1e = special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1
_KE = _with_slopes(_k0e, lambda x: _k0e(x) - _k1e(x)), _with_slopes(_k1e, lambda x: _k1e(x) * (1 - 1 / x) - _k0e(x))


def ndtr(input: Tensor) -> Tensor:
    return (input * -math.sqrt(0.5)).erfc() / 2


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return input * (math.sqrt(8 / math.pi) * (input + 0.044715 * input**3)).sigmoid()
    return input * ndtr(input)


def far_erfcx(input: Tensor) -> Tensor:
    step = -0.5 / input**2
    return (1 + step + 3 * step**2 + 15 * step**3) / (math.sqrt(math.pi) * input)


def log_ndtr(input: Tensor) -> Tensor:
    """Far below 0."""
    return (far_erfcx(input * -math.sqrt(0.5)) / 2).log() - input**2 / 2


def near_sinc(input: Tensor) -> Tensor:
    square = (math.pi * input) ** 2
    return 1 - square / 6 + square**2 / 120 - square**3 / 5040


def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """In three steps, since the power alone may overflow where the product does not."""
    exponent = other.double().clamp(-_WHOLE_RANGE, _WHOLE_RANGE)
    third = (exponent / 3).trunc()
    return widened(input) * 2**third * 2**third * 2 ** (exponent - 2 * third)


def _trigamma(x: Tensor) -> Tensor:
    """Torch's is good to 1e-9 only. Hurwitz's zeta gives every digit, and reflects to the negative side."""
    reflected = (math.pi / (math.pi * (x - x.round())).sin()) ** 2 - special.zeta(2, 1 - x)
    return torch.where(x > 0, special.zeta(2, x), reflected)


digamma = _with_slopes(torch.digamma, _trigamma)
_POLYGAMMAS = {0: digamma, 1: _with_slopes(_trigamma, lambda x: x.polygamma(2))}


def polygamma(input: Tensor, n: int) -> Tensor:
    return _POLYGAMMAS[n](input) if n in _POLYGAMMAS else input.polygamma(n)


def _by_shape(a: Tensor, x: Tensor) -> Tensor:
    """The derivative of igamma by `a` has no closed form. Differences of the smaller tail keep their digits."""
    dtype, a, x = a.dtype, a.double(), x.double()
    step = torch.minimum(a / 2, _DIFFERENCE_STEP * a.sqrt())
    lower, upper = (tail(a + step, x) - tail(a - step, x) for tail in (torch.igamma, torch.igammac))
    return (torch.where(x < a, lower, -upper) / (2 * step)).to(dtype)


def _by_limit(a: Tensor, x: Tensor) -> Tensor:
    return (torch.xlogy(a - 1, x) - x - a.lgamma()).exp()


igamma = _with_slopes(torch.igamma, _by_shape, _by_limit)
igammac = _with_slopes(torch.igammac, lambda a, x: -_by_shape(a, x), lambda a, x: -_by_limit(a, x))
