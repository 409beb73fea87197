"""Dropout: each element is dropped or scaled, at the right rate, independently, and by one mask on both ways."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Api, Arguments, Draw, Kind, Randomness
from bench_functions.arguments import INPUT, Arg
from bench_functions.random_apis.significance import (
    first_fault,
    gradient_of,
    neighbours_agree,
    rate_differs,
    resolution,
)
from bench_functions.special import SELU_LIMIT

_RATE, _TRAINING = Arg(1, "p", default=0.5), Arg(2, "training", "train", default=True)


def mask_bytes(elements: int) -> int:
    """Ascend's masks have a bit for each element, in whole groups of 128."""
    return math.ceil(elements / 128) * 16


@dataclass
class Fates:
    """Which elements were dropped. Where both outcomes look alike, as at a zero, neither flag is set."""

    kept: Tensor
    dropped: Tensor
    wrong: Tensor


def _fates_of(found: Tensor, if_kept: Tensor, if_dropped: float, tolerance: Tensor) -> Fates:
    info, found = torch.finfo(found.dtype), found.detach().to(if_kept)
    # Subnormal values may be flushed to zero, and an overflow is no fault of the mask.
    as_kept = ((found - if_kept).abs() <= tolerance + info.tiny) | (
        found.isinf() & (if_kept.abs() + tolerance > info.max)
    )
    as_dropped = (found - if_dropped).abs() <= (tolerance if if_dropped else 0)
    distinct = (if_kept - if_dropped).abs() > 2 * (tolerance + info.tiny)
    wrong = ~(as_kept | as_dropped) & if_kept.isfinite()
    return Fates(as_kept & distinct, as_dropped & distinct, wrong)


@dataclass(frozen=True)
class Dropout:
    rate: Callable[[Arguments], Any] = _RATE
    training: Callable[[Arguments], Any] = _TRAINING
    # Given the input's rank, how many leading axes the mask has.
    mask_axes: Callable[[int], int] = lambda rank: rank
    alpha: bool = False
    source: Callable[[Draw], Tensor] = lambda draw: INPUT(draw.arguments)
    output: int = 0

    def row(self, reference: Callable[..., Any], **facts: Any) -> Api:
        return Api(reference, Kind.POINTWISE, randomness=self.tests(), **facts)

    def tests(self) -> Randomness:
        return Randomness(self.forward, self.backward, self.applies)

    def applies(self, arguments: Arguments) -> bool:
        return bool(self.training(arguments)) and 0 < self.rate(arguments) < 1

    def _scale(self, rate: float) -> float:
        return 1 / math.sqrt((SELU_LIMIT**2 * rate + 1) * (1 - rate)) if self.alpha else 1 / (1 - rate)

    def _fates(self, x: Tensor, found: Tensor, rate: float, shifted: bool) -> Fates:
        scale = self._scale(rate)
        shift = SELU_LIMIT * scale if shifted else 0.0
        scaled = x.detach().to(torch.promote_types(x.dtype, torch.float32)) * scale
        # The rate itself may be rounded, which the scale magnifies.
        tolerance = (scaled.abs() + shift) * resolution(found.dtype) * (2 + rate / (1 - rate) / 2)
        return _fates_of(found, scaled + shift * rate, shift * (rate - 1), tolerance)

    def forward(self, draw: Draw) -> str | None:
        rate, x, output = float(self.rate(draw.arguments)), self.source(draw), draw.outputs[self.output]
        if not output.is_floating_point():
            return None
        outcome = self._fates(x, output, rate, self.alpha)
        what = f"elements are neither dropped nor their input scaled by {self._scale(rate):.6g}"
        return first_fault(outcome.wrong, output, what) or self._test_mask(outcome, rate, output.dtype)

    def _test_mask(self, outcome: Fates, rate: float, dtype: torch.dtype) -> str | None:
        kept, dropped, axes = outcome.kept, outcome.dropped, self.mask_axes(outcome.kept.dim())
        if axes < kept.dim():
            kept, dropped = kept.flatten(axes).any(-1), dropped.flatten(axes).any(-1)
            if (kept & dropped).any():
                return f"{int((kept & dropped).sum())} channels are dropped only in part"
        known = kept | dropped
        count, trials = int(dropped.count_nonzero()), int(known.count_nonzero())
        if rate_differs(count, trials, rate, resolution(dtype)):
            return f"{count} of {trials} are dropped ({count / trials:.2%}), where the rate is {rate:.2%}"
        return neighbours_agree(dropped, known, rate, resolution(dtype))

    def backward(self, draw: Draw) -> str | None:
        rate, x = float(self.rate(draw.arguments)), self.source(draw)
        incoming, gradient = draw.grad_outputs[self.output], gradient_of(draw, x)
        if incoming is None or gradient is None:
            return None
        ahead = self._fates(x, draw.outputs[self.output], rate, self.alpha)
        back = self._fates(incoming, gradient, rate, shifted=False)
        scaled = f"elements are neither 0 nor the incoming gradient times {self._scale(rate):.6g}"
        other_mask = (ahead.kept & back.dropped) | (ahead.dropped & back.kept)
        return (
            first_fault(back.wrong, gradient, scaled)
            or first_fault(other_mask, gradient, "elements do not follow the forward pass's mask")
            or self._test_mask(back, rate, gradient.dtype)
        )
