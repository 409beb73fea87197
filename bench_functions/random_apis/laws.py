"""Tests of samplers against a distribution function. Parameters may differ from element to element."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Arguments, Draw, Randomness
from bench_functions.random_apis.significance import (
    first_fault,
    gradient_of,
    neighbours_agree,
    not_uniform,
    resolution,
)

IMPOSSIBLE = 1e-20  # a quantile that no sample reaches


def real(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64).cpu()


@dataclass
class Law:
    """The distribution of `location + scale * z`, where z has the distribution function `cdf`."""

    cdf: Callable[[Tensor], Tensor]
    location: Any = 0.0
    scale: Any = 1.0
    whole: bool = False  # z is an integer

    def bounds(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Between which quantiles each element lies, given that it was rounded."""
        step = resolution(sample.dtype) if sample.is_floating_point() else math.ulp(1.0)
        largest = torch.finfo(sample.dtype).max if sample.is_floating_point() else math.inf
        x, location, scale = real(sample.detach()), real(self.location).detach(), real(self.scale).detach()
        blur = step * (x.abs().clamp(max=largest) + location.abs())
        blur = blur.floor() if self.whole else 2 * blur + step * scale.abs() + 1e-300
        low = self.cdf((x.clamp(max=largest) - blur - int(self.whole) - location) / scale)
        high = self.cdf((x.clamp(min=-largest) + blur - location) / scale)
        return low.minimum(high), low.maximum(high)


def uniform(low: Any = 0.0, high: Any = 1.0) -> Law:
    return Law(lambda z: z.clamp(0, 1), low, real(high) - real(low))


def whole_numbers(low: Any, high: Any) -> Law:
    count = real(high) - real(low)
    return Law(lambda z: ((z + 1) / count).clamp(0, 1), low, whole=True)


def normal(mean: Any = 0.0, deviation: Any = 1.0) -> Law:
    return Law(lambda z: torch.special.erfc(-z / math.sqrt(2)) / 2, mean, deviation)


def log_normal(mean: float, deviation: float) -> Law:
    return Law(lambda z: normal().cdf(z.clamp(min=0).log() / deviation), scale=math.exp(mean))


def laplace(mean: Any = 0.0, scale: Any = 1.0) -> Law:
    return Law(lambda z: torch.where(z < 0, z.exp() / 2, 1 - (-z).exp() / 2), mean, scale)


def cauchy(median: float, scale: float) -> Law:
    return Law(lambda z: z.atan() / math.pi + 0.5, median, scale)


def gamma(shape: Any, scale: Any = 1.0) -> Law:
    return Law(lambda z: torch.special.gammainc(real(shape).detach(), z.clamp(min=0)), scale=scale)


def bernoulli(chance: Any) -> Law:
    return Law(lambda z: torch.where(z < 0, 0.0, torch.where(z < 1, 1 - real(chance).detach(), 1.0)), whole=True)


def geometric(chance: float) -> Law:
    return Law(lambda z: 1 - (1 - chance) ** z.clamp(min=0), whole=True)


def poisson(rate: Any) -> Law:
    return Law(lambda z: torch.where(z < 0, 0.0, torch.special.gammaincc(z + 1, real(rate).detach())), whole=True)


def binomial(trials: Tensor, chance: Tensor) -> Law:
    count, p = (real(x.detach())[..., None] for x in (trials, chance))

    def cdf(z: Tensor) -> Tensor:
        total = torch.zeros_like(z)
        for k in torch.arange(int(count.max()) + 1, dtype=torch.float64).split(64):
            rest = (count - k).clamp(min=0)
            logs = (count + 1).lgamma() - (k + 1).lgamma() - (rest + 1).lgamma() + k.xlogy(p) + rest.xlogy(1 - p)
            total += (logs.exp() * ((k <= count) & (k <= z[..., None]))).sum(-1)
        return torch.where(z >= count[..., 0], 1.0, total)

    return Law(cdf, whole=True)


def spread_over(low: Tensor, high: Tensor) -> Tensor:
    """A discrete outcome's share of (0, 1) becomes a point in it, which is uniform if the outcomes are fair."""
    return torch.lerp(low, high, torch.rand(low.shape, dtype=low.dtype, generator=torch.Generator().manual_seed(0)))


def unfair(low: Tensor, high: Tensor, slack: float) -> str | None:
    """Of quantile bounds that should hold independent uniform values."""
    known = (high < 0.5) | (low > 0.5)
    open_share = 1 - float(known.double().mean()) if known.numel() else 0.0
    return not_uniform(low, high, slack) or neighbours_agree(high < 0.5, known, 0.5, slack + open_share)


def departs(law: Law, sample: Tensor, slack: float = 0.0) -> str | None:
    low, high = law.bounds(sample)
    defined = ~law.cdf(torch.zeros_like(low) + 1).isnan() & (real(law.location) + real(law.scale)).isfinite()
    outside = (high <= (0 if law.whole else IMPOSSIBLE)) | (low >= 1) | sample.isnan()
    if law.whole and sample.is_floating_point():
        outside |= sample != sample.round()
    if fault := first_fault(outside & defined, sample, "values lie outside the distribution's range"):
        return fault
    if law.whole:
        exact = real(sample.detach()).abs() * (resolution(sample.dtype) if sample.is_floating_point() else 0) < 1
        point = spread_over(low, high)
        low, high = point.where(exact, low), point.where(exact, high)
    return unfair(low.where(defined, 0), high.where(defined, 1), max(slack, resolution(sample.dtype)))


def no_gradient(draw: Draw) -> str | None:
    faults = (first_fault(x != 0, x, "elements of the gradient are not 0") for x in draw.gradients if x is not None)
    return next(filter(None, faults), None)


def follows_noise(rebuild: Callable[[Arguments, Tensor], Tensor]) -> Callable[[Draw], str | None]:
    """A backward test. `rebuild` writes the drawn output as a function of the arguments, with its noise held fixed."""

    def backward(draw: Draw) -> str | None:
        given, output, incoming = draw.arguments, draw.outputs[0], draw.grad_outputs[0]
        leaves = [x for x in given.tensors if x.is_floating_point()]
        raised = {id(x): real(x.detach()).clone().requires_grad_() for x in leaves}
        if incoming is None or not raised:
            return None
        with torch.enable_grad():
            rebuilt = rebuild(given.with_tensors([raised.get(id(x), x) for x in given.tensors]), real(output.detach()))
            total = (rebuilt * real(incoming)).sum()
        for leaf in leaves:
            if (tested := gradient_of(draw, leaf)) is None:
                continue
            right = torch.autograd.grad(total, raised[id(leaf)], retain_graph=True, materialize_grads=True)[0]
            known = right.isfinite()
            error, size = ((real(tested) - right).where(known, 0).norm(), right.where(known, 0).norm())
            floor = torch.finfo(tested.dtype).tiny * math.sqrt(right.numel())
            if not error <= 16 * resolution(output.dtype) * (size + real(incoming).norm()) + floor:
                return f"the gradient is off by {float(error / size):.3g} of its size, for the noise that was drawn"
        return None

    return backward


def sampled(law: Callable[..., Law], differentiable: bool = False) -> Randomness:
    """`law` takes the API's arguments. A differentiable sampler passes gradients to its location and scale."""

    def forward(draw: Draw) -> str | None:
        given, sample = draw.arguments, draw.outputs[0].cpu()
        if sample.is_complex():
            return None
        slack = max((resolution(x.dtype) for x in given.tensors), default=0.0)
        return departs(law(*given.args, **given.kwargs), sample, slack)

    def rebuild(arguments: Arguments, output: Tensor) -> Tensor:
        drawn_from = law(*arguments.args, **arguments.kwargs)
        location, scale = real(drawn_from.location), real(drawn_from.scale)
        return location + scale * ((output - location) / scale).detach()

    return Randomness(forward, follows_noise(rebuild) if differentiable else no_gradient)
