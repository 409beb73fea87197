"""Histograms. An element within a rounding of a bin's edge may be counted on either side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench_functions import constraints
from bench_functions.adapters import adapted, converted
from bench_functions.api import Api, Arguments, Kind, Table
from bench_functions.arguments import INPUT, Arg, at_least_single, is_integer

_ROUNDINGS = 4  # that a kernel's formula for the bin may make


def _positions(input: Tensor, bins: int = 100, min: float = 0, max: float = 0, out: Any = None) -> tuple[Tensor, float]:
    """In widths of a bin, of the elements that are counted; and how far a kernel's roundings may move one."""
    values = input.detach().flatten().double()
    if min == max and len(values):
        min, max = values.min().item(), values.max().item()
    if min == max:
        min, max = min - 1, max + 1
    low, high = at_least_single(input if input.is_floating_point() else values).new_tensor([min, max]).tolist()
    if not -torch.inf < low < high < torch.inf:
        raise ValueError(f"the range [{low}, {high}] is not finite and rising")
    eps = torch.finfo(input.dtype).eps if input.is_floating_point() else 0.0
    blur = _ROUNDINGS * eps * bins * (abs(low) + abs(high)) / (high - low)
    return (values[(values >= low) & (values <= high)] - low) * bins / (high - low), blur


def _counts(positions: Tensor, bins: int) -> Tensor:
    return positions.long().clamp(0, bins - 1).bincount(minlength=bins)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0, *, out: Tensor | None = None) -> Tensor:
    """Accelerators also count integers, and an element exactly on an edge belongs to the bin above it."""
    counts = _counts(_positions(input, bins, min, max)[0], bins).to(input.dtype)
    return counts if out is None else out.resize_(bins).copy_(counts)


def _without_edge_roundings(arguments: Arguments, outputs: list[Any]) -> list[Any]:
    """The right counts, if moving only such elements across their edges gives these."""
    (counts,), (positions, blur) = outputs, _positions(*arguments.args, **arguments.kwargs)
    blurs = torch.where(positions == positions.round(), 0, blur).clamp(max=0.5)
    least, most = (_counts(positions + sign * blurs, len(counts)).cumsum(0) for sign in (1, -1))
    totals = counts.double().cumsum(0)  # of the elements below each edge
    rounding = torch.finfo(counts.dtype).eps / 2 * totals if counts.is_floating_point() else 0
    fits = ((totals >= least - rounding) & (totals <= most + rounding)).all()
    return [_counts(positions, len(counts)).to(counts.dtype) if fits else counts]


def _returning_edges(function: Callable[..., Any]) -> Api:
    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        """Takes out of the counts what this side's own rounding of the edges explains."""
        counts, *edges = outputs
        options = {name: value for name, value in arguments.kwargs.items() if name in ("weight", "density")}
        own_bins = edges[0] if function is torch.histogram else edges
        with_own_edges = row.reference(INPUT(arguments), own_bins, **options)[0]
        explained = with_own_edges - row.reference(*arguments.args, **arguments.kwargs)[0]
        return [counts - explained.nan_to_num(0), *edges]

    as_floats = converted(lambda input: input.to(torch.get_default_dtype()) if is_integer(input) else input, INPUT)
    row = adapted(Api(function, Kind.SUMMING, constrain=constraints.ascending(Arg(1, "bins"))), as_floats)
    return row.derive(canonical=canonical)


TABLE: Table = {
    "histc": Api(histc, Kind.EXACT, canonical=_without_edge_roundings),
    "histogram": _returning_edges(torch.histogram),
    "histogramdd": _returning_edges(torch.histogramdd),
}
