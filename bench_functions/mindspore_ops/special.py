"""Special functions that torch cannot differentiate, or computes too coarsely to be a bench."""

import math
from typing import Any

import torch
from torch import Tensor, special

from bench_functions.api import Function

_EULER = 0.5772156649015329
_SERIES_LIMIT = 12  # where the power series and the asymptotic one are both good to 1e-10
_POWER_TERMS, _ASYMPTOTIC_TERMS = 36, 24  # after which, at that limit, the terms vanish or grow again
_DIFFERENCE_STEP = 1e-5  # near the cube root of eps, where truncation and rounding balance


def _with_slopes(function: Function, *slopes: Function) -> Function:
    """An elementwise function, given its derivative by each argument."""

    class Differentiable(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: Tensor) -> Tensor:
            context.save_for_backward(*inputs)
            return function(*inputs)

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> Any:
            return tuple(gradient * slope(*context.saved_tensors) for slope in slopes)

    return lambda *inputs: Differentiable.apply(*torch.broadcast_tensors(*inputs))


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
    hankel = term = (2 / (math.pi * far)).sqrt() * torch.exp(1j * (far - (2 * order + 1) * math.pi / 4))
    for k in range(1, _ASYMPTOTIC_TERMS):
        term = term * (1j * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k)) / far
        hankel = hankel + term
    return first.where(x < _SERIES_LIMIT, hankel.real), second.where(x < _SERIES_LIMIT, hankel.imag)


def bessel_j(order: int, input: Tensor) -> Tensor:
    sign = torch.where(input < 0, -1, 1)
    return (_cylinder(order, input.double() * sign)[0] * sign**order).to(input.dtype)


def bessel_y(order: int, input: Tensor) -> Tensor:
    return _cylinder(order, input.double())[1].masked_fill(input == 0, -math.inf).to(input.dtype)


_k0e, _k1e = special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1
bessel_k0e = _with_slopes(_k0e, lambda x: _k0e(x) - _k1e(x))
bessel_k1e = _with_slopes(_k1e, lambda x: _k1e(x) * (1 - 1 / x) - _k0e(x))


def polygamma(n: int, input: Tensor) -> Tensor:
    """Torch's first order is good to 1e-9 only; Hurwitz's zeta gives every digit."""
    if n != 1:
        return torch.polygamma(n, input)
    return torch.where(input > 0, special.zeta(2, input.where(input > 0, 1)), input.polygamma(1))


def _by_shape(a: Tensor, x: Tensor) -> Tensor:
    """The derivative of igamma by `a` has no closed form. Differences of the smaller tail keep their digits."""
    dtype, a, x = a.dtype, a.double(), x.double()
    step = _DIFFERENCE_STEP * torch.minimum(a, a.sqrt())
    lower, upper = (tail(a + step, x) - tail(a - step, x) for tail in (torch.igamma, torch.igammac))
    return (torch.where(x < a, lower, -upper) / (2 * step)).to(dtype)


def _by_limit(a: Tensor, x: Tensor) -> Tensor:
    return (torch.xlogy(a - 1, x) - x - a.lgamma()).exp()


igamma = _with_slopes(torch.igamma, _by_shape, _by_limit)
igammac = _with_slopes(torch.igammac, lambda a, x: -_by_shape(a, x), lambda a, x: -_by_limit(a, x))
