"""Attributes that are read from a Primitive's recorded values, where the dump has those."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Arguments
from bench_functions.arguments import tensors, widened
from bench_functions.primitives.attributes import Attributes, Outputs

_LARGEST_USUAL_EPSILON = 1.1e-3  # TensorFlow's 1e-3, with room for the fit's error
_LARGEST_EPSILON = 1.0  # no layer is built with more
_TRIAL_EPSILON = 1e-3  # any value that moves the output well beyond float64's rounding
_NO_EPSILON, _ALL_EPSILON = 1e-30, 1e200  # which leave the variance alone, and only the shift
_MOST_FITTED = 1 << 16  # elements of each output


def has_unusual_epsilon(attributes: Attributes) -> bool:
    """A larger one scales the output almost evenly, and so would explain away a wrong scale."""
    return attributes["epsilon"] > _LARGEST_USUAL_EPSILON


def fitted_epsilons(norm: Callable[..., Any], arguments: Arguments, outputs: Outputs, at: int = 0) -> Iterator[float]:
    """The epsilon with which a norm gives its recorded output `at`, to ever more digits.

    Each element is shift + gain / sqrt(variance + epsilon). Three runs of the norm give the other unknowns, so each
    element gives an epsilon. Their weighted median is not moved by a few wrong elements.
    """
    if (recorded := outputs[at].values) is None:
        return
    wide = arguments.with_tensors([widened(tensor).clone() for tensor in arguments.tensors])
    stride = (recorded.numel() // _MOST_FITTED) | 1  # odd, so that it does not keep to one column

    def run(epsilon: float) -> Tensor:
        return tensors(norm(*wide.args, **wide.kwargs, epsilon=epsilon))[at].reshape(-1)[::stride]

    seen, shift = widened(recorded.reshape(-1)[::stride]), run(_ALL_EPSILON)
    without, with_trial = run(_NO_EPSILON) - shift, run(_TRIAL_EPSILON) - shift
    if without.shape != seen.shape:
        return
    trial_growth = (without / with_trial) ** 2 - 1
    estimates = _TRIAL_EPSILON * ((without / (seen - shift)) ** 2 - 1) / trial_growth
    weights = (trial_growth * without / (without.abs() + shift.abs())).abs()
    usable = estimates.isfinite() & weights.isfinite()
    estimates, order = estimates[usable].sort()
    totals = weights[usable][order].cumsum(0)
    epsilon = estimates[torch.searchsorted(totals, totals[-1] / 2)].item() if len(totals) else math.inf
    if epsilon <= _LARGEST_EPSILON:
        yield from dict.fromkeys(float(f"{max(epsilon, 0):.{digits}g}") for digits in (1, 2, 4))


def fitted_keep_prob(arguments: Arguments, outputs: Outputs) -> Iterator[float]:
    """Dropout divides what it keeps by this."""
    x, y = arguments.tensors[0], outputs[0].values
    if y is not None and y.shape == x.shape and y.any():
        ratio = (widened(x) / y)[y != 0].nanmedian().item()
        if 0 < ratio <= 1:
            yield from dict.fromkeys(float(f"{ratio:.{digits}g}") for digits in (2, 4))


def fitted_diagonal(outputs: Outputs, lower: bool) -> Iterator[int]:
    """The outermost diagonal that a triangle has kept."""
    y = outputs[0].values
    if y is not None and y.dim() >= 2 and y.any():
        rows, columns = (y != 0).reshape(-1, *y.shape[-2:]).any(0).nonzero().unbind(1)
        yield int((columns - rows).max() if lower else (columns - rows).min())
