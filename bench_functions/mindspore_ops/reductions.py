"""Sums, statistics, extremes and sorting."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench_functions import canonical
from bench_functions.api import Api, Arguments, Function, Kind, Table
from bench_functions.arguments import DIM, INPUT, Arg, at_least_single, axes, beside, cast, plain
from bench_functions.constraints import class_targets
from bench_functions.mindspore_ops.elementwise import each
from bench_functions.pytorch import TORCH, histograms, redefined, same


def int32(pair: Any) -> tuple[Tensor, Tensor]:
    """Values and indices, the latter as most of `ops` returns them."""
    return pair[0], pair[1].int()


def _candidates(input: Tensor, largest: bool, initial: Any, where: Any) -> Tensor:
    if initial is not None:
        input = (torch.maximum if largest else torch.minimum)(input, beside(input, initial))
    return input.where(where, beside(input, initial)) if isinstance(where, Tensor) else input


def extreme_values(
    largest: bool, input: Tensor, dim: Any = None, keepdim: bool = False, *, initial: Any = None, where: Any = None
) -> Tensor:
    reduce = torch.amax if largest else torch.amin
    return reduce(_candidates(input, largest, initial, where), axes(dim) or (), keepdim)


def extreme(
    largest: bool, input: Tensor, axis: Any = None, keepdims: bool = False, *, initial: Any = None, where: Any = None
) -> Any:
    """With no axis the index is always 0, and the other arguments count for nothing."""
    reduce: Function = torch.max if largest else torch.min
    if axis is None:
        return reduce(input), input.new_zeros((), dtype=torch.int64)
    return reduce(_candidates(input, largest, initial, where), axis, keepdims)


def ranked_extreme(largest: bool) -> canonical.Canonical:
    def form(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        axis = DIM(arguments)
        if axis is None or len(outputs) < 2:
            return outputs
        source = _candidates(INPUT(arguments), largest, arguments.get(None, "initial"), arguments.get(None, "where"))
        return canonical.ranked()(Arguments([source, axis]), outputs)

    return form


def position(find: Function, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return find(input.int() if input.dtype == torch.bool else input, dim, keepdim and dim is not None)


def mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """The mean of integers is an integer."""
    input = cast(input, dtype)
    inexact = input if input.is_floating_point() or input.is_complex() else input.double()
    return inexact.mean(axes(dim), keepdim).to(input.dtype)


def prod(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    dims = axes(dim) or tuple(range(input.ndim))
    for axis in dims or (0,):
        input = input.prod(axis, keepdim=True, dtype=dtype)
    return input if keepdim else input.squeeze(dims)


def cumsum(input: Tensor, dim: Any, dtype: torch.dtype | None = None) -> Tensor:
    return input.cumsum(plain(dim), dtype=dtype or (torch.int32 if input.dtype == torch.bool else input.dtype))


def deviation(function: Function, input: Tensor, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    return function(input, axes(axis), correction=int(ddof), keepdim=keepdims)


def count_nonzero(input: Tensor, dim: Any = (), keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return (input != 0).sum(axes(dim), keepdim).to(dtype or torch.int32)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    counts = input.bincount(minlength=minlength).to(torch.get_default_dtype())
    return counts if weights is None else torch.zeros_like(counts).index_add(0, input.long(), beside(counts, weights))


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    counts = histograms.histc(at_least_single(input) if input.is_floating_point() else input.long(), bins, min, max)
    return counts if input.is_floating_point() else counts.int()


def topk(input: Tensor, k: Any, dim: int | None = None, largest: bool = True, sorted: bool = True) -> Any:
    return int32(input.topk(plain(k), -1 if dim is None else dim, largest, sorted))


def _ranked_topk(dim: Arg, ordered: Arg) -> canonical.Canonical:
    def form(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        in_full = Arguments([INPUT(arguments), -1 if dim(arguments) is None else dim(arguments), ordered(arguments)])
        return canonical.ranked(distinct=True, ordered=Arg(2))(in_full, outputs)

    return form


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return int32(input.sort(dim=dim, descending=descending, stable=True))


def intopk(x1: Tensor, x2: Tensor, k: int) -> Tensor:
    return (x1 > x1.gather(1, x2.long().unsqueeze(1))).sum(1) < k


def unique(input: Tensor) -> tuple[Tensor, Tensor]:
    """In order of first appearance."""
    flat = input.flatten()
    values, inverse = flat.detach().unique(return_inverse=True)
    places = torch.arange(len(flat), device=flat.device)
    first, order = places.new_zeros(len(values)).scatter_reduce(0, inverse, places, "amin", include_self=False).sort()
    return int32((flat[first], order.argsort()[inverse].reshape(input.shape)))


def unique_with_pad(input: Tensor, pad_num: Any) -> tuple[Tensor, Tensor]:
    values, inverse = unique(input)
    padding = beside(input, pad_num).flatten()[:1].expand(len(input) - len(values))
    return torch.cat([values, padding]), inverse.to(input.dtype)


def _total_norm(input: Any, order: float) -> Tensor:
    parts = [input] if isinstance(input, Tensor) else input
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(part, order) for part in parts]), order)


def clip_by_norm(input: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False) -> Any:
    scale = (max_norm / (_total_norm(input, norm_type) + 1e-6)).clamp(max=1)
    return each(lambda part: part * scale, input)


def clip_by_global_norm(input: Any, clip_norm: float = 1.0, use_norm: None = None) -> Any:
    scale = clip_norm / _total_norm(input, 2).clamp(min=clip_norm)
    return each(lambda part: part * scale, input)


def trapz(y: Tensor, x: Tensor | None = None, *, dx: float = 1.0, dim: int = -1) -> Tensor:
    return torch.trapezoid(y, dx=dx, dim=dim) if x is None else torch.trapezoid(y, at_least_single(x), dim=dim)


_MEDIAN = canonical.ranked(Arg(1, "dim", default=-1))

TABLE: Table = {
    **same("cummax diff dist logcumsumexp msort renorm unique_consecutive"),
    **redefined(
        all=lambda input, dim=None, keepdim=False: input.bool().all(axes(dim), keepdim),
        any=lambda input, dim=None, keepdim=False: input.bool().any(axes(dim), keepdim),
        amax=partial(extreme_values, True),
        amin=partial(extreme_values, False),
        aminmax=lambda input, *, dim=0, keepdim=False: (
            input.aminmax(keepdim=keepdim) if dim is None else (input.min(dim, keepdim)[0], input.max(dim, keepdim)[0])
        ),
        argmax=partial(position, torch.argmax),
        argmin=lambda *args, **kwargs: position(torch.argmin, *args, **kwargs).int(),
        argsort=lambda *args, **kwargs: sort(*args, **kwargs)[1],
        bincount=bincount,
        count_nonzero=count_nonzero,
        cummin=lambda input, dim: int32(input.cummin(dim)),
        cov=lambda input, **options: at_least_single(input).cov(**options),
        cumprod=lambda input, dim, dtype=None: input.cumprod(dim, dtype=dtype),
        cumsum=cumsum,
        logsumexp=lambda input, dim, keepdim=False: input.logsumexp(axes(dim) or tuple(range(input.ndim)), keepdim),
        histc=histc,
        mean=mean,
        nanmean=lambda input, dim=None, keepdim=False, *, dtype=None: cast(input.nanmean(axes(dim), keepdim), dtype),
        nansum=lambda input, dim=None, keepdim=False, *, dtype=None: cast(input.nansum(axes(dim), keepdim), dtype),
        nanquantile=lambda input, q, dim=None, keepdim=False: input.nanquantile(beside(input, q), dim, keepdim),
        quantile=lambda input, q, dim=None, keepdim=False: input.quantile(beside(input, q), dim, keepdim),
        prod=prod,
        sort=sort,
        std=partial(deviation, torch.std),
        std_mean=partial(deviation, torch.std_mean),
        sum=lambda input, dim=None, keepdim=False, *, dtype=None: input.sum(axes(dim), keepdim, dtype=dtype),
        trapz=trapz,
        var=partial(deviation, torch.var),
        var_mean=partial(deviation, torch.var_mean),
    ),
    "clip_by_global_norm": Api(clip_by_global_norm, Kind.ROWWISE),
    "clip_by_norm": Api(clip_by_norm, Kind.ROWWISE),
    "intopk": Api(intopk, Kind.EXACT, constrain=class_targets(Arg(1, "x2"), Arg(0, "x1"))),
    "max": TORCH["max"].derive(partial(extreme, True), canonical=ranked_extreme(True)),
    "min": TORCH["min"].derive(partial(extreme, False), canonical=ranked_extreme(False)),
    "median": TORCH["median"].derive(
        lambda input, dim=-1, keepdim=False: input.median(dim, keepdim), canonical=_MEDIAN
    ),
    "nanmedian": TORCH["median"].derive(
        lambda input, dim=-1, keepdim=False: input.nanmedian(dim, keepdim), canonical=_MEDIAN
    ),
    "top_k": TORCH["topk"].derive(
        lambda input, k, sorted=True: topk(input, k), canonical=_ranked_topk(Arg(None), Arg(2, "sorted", default=True))
    ),
    "topk": TORCH["topk"].derive(topk, canonical=_ranked_topk(Arg(2, "dim"), Arg(4, "sorted", default=True))),
    "unique": TORCH["unique"].derive(unique, canonical=None),
    "unique_with_pad": TORCH["unique"].derive(unique_with_pad, canonical=None, data_shaped=False),
}
