"""Tests of attention whose dropout mask the device draws itself.

The output and every gradient are linear in the unknown mask. Their projections on the results without dropout are
therefore sums of independent, bounded terms with a known mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench_functions.api import Arguments, Draw, Randomness
from bench_functions.fusion.blocked import Attention, backward, blocks, forward
from bench_functions.fusion.layouts import to_heads
from bench_functions.random_apis.significance import EVIDENCE, gradient_of, resolution, sum_limit

RATE_STEP = 1 / 256  # flash kernels compare one random byte with the rate
_NOISE_OVER_ROUNDING = 100  # in variance, for a row's noise to tell the rate
_SPREAD_SLACK = 0.02  # for the rounding that is left in such rows
_MASK_SLACK = 1e-3  # for the order of long sums; another mask leaves a gap of about 1


def _raised(call: Attention) -> Attention:
    query, key, value = (x.detach().double() for x in (call.query, call.key, call.value))
    return replace(call, query=query, key=key, value=value, bias=None if call.bias is None else call.bias.detach())


def _like(x: Tensor, model: Tensor, layout: str) -> Tensor:
    """A result in the device's layout, seen as `model` is."""
    x = x.detach().to(model)
    return x.reshape(model.shape) if layout == "BNSD" else to_heads(x, layout, model.shape[1])


def _off_scale(name: str, tested: Tensor, mean: Tensor, squared_ranges: float, slack: float) -> str | None:
    if not mean.isfinite().all():
        return None
    if not tested.isfinite().all():
        return f"{name} is not finite"
    energy, projection = float(mean.square().sum()), float((tested * mean).sum())
    if abs(projection - energy) <= sum_limit(squared_ranges) + slack * math.sqrt(energy) * float(tested.norm()):
        return None
    return f"{name} is on average {projection / energy:.3f} times its value without dropout, and should be 1"


def _off_rate(noise: Tensor, variance: Tensor, rounding: Tensor, keep: float) -> str | None:
    """Each row's squared deviation, over its expectation, has mean 1 and a second moment below `moment`."""
    usable = variance > _NOISE_OVER_ROUNDING * rounding
    rows = int(usable.sum())
    if not rows:
        return None
    moment = max(3.0, 1 / (keep * (1 - keep)) - 3)
    ratios, cap = (noise / variance)[usable], 4 * moment
    spread = math.sqrt(2 * moment * EVIDENCE / rows) + _SPREAD_SLACK + RATE_STEP / (keep * (1 - keep))
    if ratios.mean() >= 1 - spread and ratios.clamp(max=cap).mean() <= 1 + spread + cap * EVIDENCE / rows:
        return None
    return f"the output varies {float(ratios.mean()):.3g} times as much as a dropout rate of {1 - keep:.3g} explains"


@dataclass(frozen=True)
class AttentionDropout:
    describe: Callable[[Arguments], Attention]
    position: int  # of the output
    undefined_rows: Callable[[Attention], Tensor]

    def tests(self) -> Randomness:
        return Randomness(self.forward, self.backward, self.applies)

    def applies(self, arguments: Arguments) -> bool:
        call = self.describe(arguments)
        return 0 < call.keep_prob < 1 and all(segment.kept is None for segment in call.segments)

    def _slack(self, call: Attention) -> float:
        return RATE_STEP / call.keep_prob + 4 * resolution(call.query.dtype)

    def forward(self, draw: Draw) -> str | None:
        given = self.describe(draw.arguments)
        call, keep, defined = _raised(given), given.keep_prob, ~self.undefined_rows(given)
        mean, peaks, totals = forward(call)
        mean, tested = mean * defined, _like(draw.outputs[self.position], mean, call.layout).where(defined, 0)
        squared_ranges, variance = 0.0, torch.zeros_like(peaks)
        for block in blocks(call):
            weights, value = block.probabilities(peaks, totals), block.of_columns(call.value)
            squared_ranges += float((weights * (block.of_rows(mean) @ value.mT)).square().sum()) / keep**2
            variance[block.rows] = block.by_head(weights.square() @ value.square().sum(-1, keepdim=True))
        rounding = (resolution(given.query.dtype) ** 2) * (variance + mean.square().sum(-1, keepdim=True))
        rounding += _floor(given) ** 2 * mean.shape[-1]
        noise = (tested - mean).square().sum(-1, keepdim=True)
        return _off_scale("the output", tested, mean, squared_ranges, self._slack(given)) or _off_rate(
            noise, variance * defined * (1 - keep) / keep, rounding, keep
        )

    def backward(self, draw: Draw) -> str | None:
        given = self.describe(draw.arguments)
        call = _raised(given)
        output, peaks, totals = forward(call)
        incoming, undefined = draw.grad_outputs[self.position], self.undefined_rows(given)
        if incoming is None:
            return None
        grad = _like(incoming, output, call.layout)
        # The gradients of a row that sees no key are not defined; they stay within its own head.
        heads = ~((grad != 0) & undefined).any((1, 2, 3), keepdim=True)
        means = [x * heads for x in backward(call, grad, output, peaks, totals)[:3] if x is not None]
        squared_ranges = _gradient_ranges(call, grad, means, peaks, totals, resolution(given.query.dtype))
        for index, (name, mean) in enumerate(zip(("query", "key", "value"), means, strict=True)):
            gradient = gradient_of(draw, draw.arguments.get(index, name))
            if gradient is None or gradient.numel() != mean.numel():
                continue
            tested = _like(gradient, mean, call.layout).where(heads, 0)
            # Gradients near the dtype's smallest step are mostly rounding.
            coarse = _floor(given) * math.sqrt(mean.numel() * call.key.shape[2]) / max(float(mean.norm()), 1e-300)
            slack = self._slack(given) + coarse
            if slack < 0.5:
                fault = _off_scale(f"the {name}'s gradient", tested, mean, squared_ranges[index], slack)
                if not fault and name == "value":
                    drawn = _like(draw.outputs[self.position], output, call.layout).where(heads, 0)
                    fault = _other_mask(given, drawn * grad, tested * call.value)
                if fault:
                    return fault
        return None


def _floor(call: Attention) -> float:
    info = torch.finfo(call.query.dtype)
    return info.tiny * info.eps


def _gradient_ranges(
    call: Attention, grad: Tensor, means: list[Tensor], peaks: Tensor, totals: Tensor, step: float
) -> list[float]:
    """For each gradient's projection: the sum of the squared weights of the mask's elements in it, and of rounding."""
    sums = [0.0, 0.0, 0.0]
    for block in blocks(call):
        weights, incoming = block.probabilities(peaks, totals), block.of_rows(grad)
        through_scores = weights * (incoming @ block.of_columns(call.value).mT) * call.scale
        directions = (
            block.of_rows(means[0]) @ block.of_columns(call.key).mT,
            block.of_rows(call.query) @ block.of_columns(means[1]).mT,
        )
        terms = [through_scores * (x - (weights * x).sum(-1, keepdim=True)) for x in directions]
        # A peaked row's gradient cancels, and what is left is the rounding of its row sum.
        size = incoming.norm(dim=-1) * block.of_columns(call.value).norm(dim=-1).amax(-1, keepdim=True)
        rounding = [(2 * step * call.scale * size * (weights * x.abs()).sum(-1))[..., None] for x in directions]
        terms = [torch.cat(pair, -1) for pair in zip(terms, rounding, strict=True)]
        terms.append(weights * (incoming @ block.of_columns(means[2]).mT))
        sums = [total + float(x.square().sum()) / call.keep_prob**2 for total, x in zip(sums, terms, strict=True)]
    return sums


def _other_mask(call: Attention, by_output: Tensor, by_value: Tensor) -> str | None:
    """With one mask on both ways, <output, its gradient> equals <value, its gradient> in every channel of a head."""
    by_output = by_output.unflatten(1, (by_value.shape[1], -1)).flatten(2, 3)
    gap = (by_output.sum(2) - by_value.sum(2)).norm()
    noise = (by_output.square().sum() + by_value.square().sum()).sqrt()
    floor = _floor(call) * (call.value.double().norm() + by_output.numel())
    if gap > (8 * resolution(call.query.dtype) + _MASK_SLACK) * noise + floor:
        return "the backward pass does not use the forward pass's dropout mask"
    return None
