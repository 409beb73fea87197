"""Gathering, scattering and slicing, most of it after TensorFlow rather than torch."""

import math
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions import constraints
from bench_functions.api import Api, Arguments, Function, Kind, Table
from bench_functions.arguments import DIM, INDEX, INPUT, Arg, beside, plain, spread
from bench_functions.constraints import Constraint, all_of, indices_in_range, rewrite, size_along, unique_indices, when
from bench_functions.pytorch import TORCH, redefined, same
from bench_functions.pytorch.indexing import axes_taken

_INDICES = Arg(1, "indices")
_UPDATES = Arg(2, "updates")
_SEGMENTS = Arg(1, "segment_ids")


def gather(input: Tensor, indices: Tensor, axis: Any, batch_dims: int = 0) -> Tensor:
    """Picks whole slices; the first `batch_dims` axes of the indices pair with the input's."""
    axis = spread(axis)[0] % input.ndim
    batch = input.shape[: batch_dims + indices.ndim if batch_dims < 0 else batch_dims]
    outer, inner, picked = input.shape[len(batch) : axis], input.shape[axis + 1 :], indices.shape[len(batch) :]
    blocks = input.reshape(batch.numel(), outer.numel(), input.shape[axis], inner.numel())
    batches = torch.arange(batch.numel(), device=input.device).unsqueeze(1)
    output = blocks[batches, :, indices.reshape(batch.numel(), picked.numel()).long()]
    return output.transpose(1, 2).reshape(batch + outer + picked + inner)


def gather_nd(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices.long().unbind(-1)]


def update_rows(how: str, input: Tensor, indices: Tensor, updates: Tensor, use_locking: bool = False) -> Tensor:
    """Combines each slice of `updates` into the row that its index names; an index may repeat."""
    rows = indices.flatten().long()
    updates = updates.to(input.dtype).reshape(len(rows), *input.shape[1:])
    if how in ("add", "sub"):
        return input.index_add(0, rows, updates if how == "add" else -updates)
    if how == "update":
        return input.index_copy(0, rows, updates)
    places = rows.reshape(-1, *[1] * (input.ndim - 1)).expand_as(updates)
    if how == "div":
        divisors = torch.ones_like(input).scatter_reduce(0, places, updates, "prod")
        return input.div(divisors, rounding_mode=None if input.is_floating_point() or input.is_complex() else "trunc")
    return input.scatter_reduce(0, places, updates, {"mul": "prod", "max": "amax", "min": "amin"}[how])


def update_nd(how: str, input: Tensor, indices: Tensor, updates: Tensor, use_locking: bool = False) -> Tensor:
    """The last axis of the indices holds coordinates."""
    sizes = input.shape[: indices.shape[-1]]
    rows = sum(indices[..., axis].long() % size * sizes[axis + 1 :].numel() for axis, size in enumerate(sizes))
    return update_rows(how, input.flatten(0, len(sizes) - 1), torch.as_tensor(rows), updates).reshape(input.shape)


def _coordinates(
    indices: Arg = _INDICES, shape: Function = lambda call: INPUT(call).shape, unique: bool = False
) -> Any:
    def change(tensor: Tensor, arguments: Arguments, generator: Generator) -> Tensor:
        sizes = plain(shape(arguments))[: tensor.shape[-1]]
        if unique:
            flat = constraints.distinct(tensor[..., 0], math.prod(sizes), None, generator)
            return torch.stack(torch.unravel_index(flat, sizes), -1)
        return torch.stack([constraints.wrapped(tensor[..., axis], size) for axis, size in enumerate(sizes)], -1)

    return rewrite(indices, change)


def _update(function: Function, how: str, valid: Constraint, mutates: bool) -> Api:
    kind = {"update": Kind.EXACT, "max": Kind.RANKING, "min": Kind.RANKING}.get(how, Kind.SUMMING)
    constrain = all_of(valid, constraints.nonzero_divisor(_UPDATES)) if how == "div" else valid
    return Api(partial(function, how), kind, constrain=constrain, composite=kind is Kind.SUMMING, mutates=mutates)


def segments(how: str, input: Tensor, segment_ids: Tensor, num_segments: Any) -> Tensor:
    """A negative id drops its slice. An empty segment holds the operation's neutral value."""
    count, shape = spread(num_segments)[0], input.shape[segment_ids.ndim :]
    if how in ("max", "min"):
        limits: Any = (torch.finfo if input.is_floating_point() else torch.iinfo)(input.dtype)
        neutral = limits.min if how == "max" else limits.max
    else:
        neutral = 1 if how == "mul" else 0
    ids = segment_ids.where(segment_ids >= 0, count)
    return update_rows(how, input.new_full((count + 1, *shape), neutral), ids, input)[:count]


def sparse_segment_mean(input: Tensor, indices: Tensor, segment_ids: Tensor) -> Tensor:
    counts = segment_ids.bincount().clamp(min=1)
    return segments("add", input[indices], segment_ids, len(counts)) / counts.reshape(-1, *[1] * (input.ndim - 1))


def scatter(input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str = "none") -> Any:
    source = beside(input, value if src is None else src)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source.expand(index.shape)
    index = index.long().where(index >= 0, index + (input.shape[dim] if input.ndim else 1))
    if reduce == "none":
        return input.scatter(dim, index, source)
    if reduce == "add":
        return input.scatter_add(dim, index, source)
    return input.scatter_reduce(dim, index, source, "prod")


def scattered(dim: Arg = DIM, index: Arg = INDEX, reduce: Arg | None = None) -> Api:
    """Where updates overwrite, a repeated index would leave the winner open."""
    size = size_along(dim)
    valid = unique_indices(index, size, along=dim)
    if reduce:
        valid = when(lambda call: reduce(call) in (None, "none"), valid, indices_in_range(index, size))
    return Api(scatter, Kind.SUMMING if reduce else Kind.EXACT, constrain=valid, composite=bool(reduce))


def index_add(input: Tensor, indices: Tensor, source: Tensor, axis: int, *_: bool, **__: bool) -> Tensor:
    return input.index_add(axis, indices.long(), source)


def index_fill(input: Tensor, dim: Any, index: Tensor, value: Any) -> Tensor:
    return input.index_fill(plain(dim), index.long(), beside(input, value).reshape(()))


def gather_elements(input: Tensor, dim: Any, index: Tensor) -> Tensor:
    return input.gather(plain(dim), index.long() % max(input.shape[plain(dim)] if input.ndim else 1, 1))


def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, beside(input, value), input)


def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    return torch.where(condition.bool(), input, other)


def searchsorted(sorted_sequence: Tensor, values: Any, **options: Any) -> Tensor:
    given = {name: value for name, value in options.items() if value is not None}
    if "sorter" in given:
        given["sorter"] = given["sorter"].long()
    return torch.searchsorted(sorted_sequence, values, **given)


def assign(variable: Tensor, value: Any) -> Tensor:
    """Writing to a variable lies outside MindSpore's differentiation: the gradient stays with the variable."""
    return beside(variable, value).detach() + (variable - variable.detach()).nan_to_num()


def bucketize(input: Tensor, boundaries: Any, *, right: bool = False) -> Tensor:
    dtype = torch.promote_types(input.dtype, torch.float32)
    edges = torch.tensor(boundaries, dtype=dtype, device=input.device)
    return torch.bucketize(input.to(dtype), edges, out_int32=True, right=right)


def slice_block(input: Tensor, begin: Any, size: Any) -> Tensor:
    for dim, (start, length) in enumerate(zip(spread(begin), spread(size), strict=True)):
        input = input.narrow(dim, start, input.shape[dim] - start if length == -1 else length)
    return input


def strided_slice(
    input: Tensor,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    index: list[Any] = []
    for place, (start, stop, step) in enumerate(zip(spread(begin), spread(end), spread(strides), strict=True)):
        bit = 1 << place
        part = slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step)
        if ellipsis_mask & bit:
            index.append(...)
        elif new_axis_mask & bit:
            index.append(None)
        else:
            index.append(start if shrink_axis_mask & bit else part)
    return get_item(input, tuple(index))


def _forwards(input: Tensor, index: Any) -> tuple[list[int], tuple[Any, ...]]:
    """The axes to flip so that no slice has a negative step, and the index into the flipped tensor."""
    items = [
        torch.tensor(item, device=input.device) if isinstance(item, tuple) else item
        for item in (index if isinstance(index, tuple) else (index,))
    ]
    flipped, dim = [], 0
    for place, item in enumerate(items):
        if isinstance(item, slice):
            items[place] = item = slice(*plain((item.start, item.stop, item.step)))
            if (item.step or 1) < 0:
                last = input.shape[dim] - 1
                start, stop, step = item.indices(last + 1)
                items[place] = slice(last - start, last - stop, -step)
                flipped.append(dim)
        dim += input.ndim - sum(map(axes_taken, items)) if item is ... else axes_taken(item)
    return flipped, tuple(items)


def get_item(input: Tensor, index: Any) -> Tensor:
    flipped, index = _forwards(input, index)
    return (input.flip(flipped) if flipped else input)[index]


def set_item(input: Tensor, index: Any, value: Any) -> Tensor:
    flipped, index = _forwards(input, index)
    output = input.flip(flipped) if flipped else input.clone()
    output[index] = beside(input, value)
    return output.flip(flipped) if flipped else output


def _rows_in_place(how: str, input: Tensor, v: Tensor, indices: Any) -> Tensor:
    """MindSpore does not differentiate these."""
    return update_rows(how, input, torch.as_tensor(indices, device=input.device), v).detach()


def _scatter_elements(input: Tensor, indices: Tensor, updates: Tensor, dim: int = 0, reduction: str = "none") -> Tensor:
    return scatter(input, dim, indices, updates, reduce=reduction)


_ROW_COUNT = size_along(0)
_ELEMENTS = TORCH["gather"].derive(gather_elements, constrain=indices_in_range(negative=True))
_INDEX_ADD = TORCH["index_add"].derive(
    index_add, constrain=indices_in_range(_INDICES, size_along(Arg(3, "axis"))), mutates=True
)
_IN_SEGMENTS = indices_in_range(_SEGMENTS, lambda call: spread(call.get(2, "num_segments"))[0])

TABLE: Table = {
    **same("masked_select"),
    **redefined(
        index_fill=index_fill,
        index_select=lambda input, dim, index: input.index_select(dim, index.long()),
        masked_fill=masked_fill,
        searchsorted=searchsorted,
        take=lambda input, indices: input.take(indices.long()),
        where=where,
    ),
    "assign": Api(assign, Kind.EXACT, mutates=True),
    "assign_add": TORCH["add"].derive(lambda variable, value: variable + beside(variable, value), mutates=True),
    "assign_sub": TORCH["sub"].derive(lambda variable, value: variable - beside(variable, value), mutates=True),
    "bucketize": TORCH["bucketize"].derive(bucketize, constrain=None),
    "gather": TORCH["gather"].derive(
        gather, constrain=indices_in_range(_INDICES, lambda call: INPUT(call).shape[spread(call.get(2, "axis"))[0]])
    ),
    "gather_d": _ELEMENTS,
    "gather_elements": _ELEMENTS,
    "gather_nd": TORCH["gather"].derive(gather_nd, constrain=_coordinates()),
    "index_add": _INDEX_ADD,
    "inplace_index_add": TORCH["index_add"].derive(
        lambda input, indices, updates, dim: index_add(input, indices, updates, dim),
        constrain=indices_in_range(_INDICES, size_along(Arg(3, "dim"))),
        mutates=True,
    ),
    "scatter": scattered(),
    "scatter_nd": TORCH["scatter_add"].derive(
        lambda indices, updates, shape: update_nd("add", updates.new_zeros(plain(shape)), indices, updates),
        constrain=_coordinates(Arg(0, "indices"), Arg(2, "shape")),
    ),
    "select": TORCH["where"].derive(where),
    "slice": Api(slice_block, Kind.EXACT),
    "sparse_segment_mean": Api(
        sparse_segment_mean,
        Kind.SUMMING,
        constrain=all_of(
            indices_in_range(_INDICES, _ROW_COUNT),
            constraints.non_negative(Arg(2, "segment_ids")),
            constraints.ascending(Arg(2, "segment_ids")),
        ),
        data_shaped=True,
    ),
    "strided_slice": Api(strided_slice, Kind.EXACT),
    "tensor_scatter_elements": TORCH["scatter_add"].derive(
        _scatter_elements, constrain=scattered(Arg(3, "dim", default=0), _INDICES, Arg(4, "reduction")).constrain
    ),
}
for _how in ("add", "sub", "mul", "div", "max", "min", "update"):
    _once = _how == "update"
    _valid_rows = unique_indices if _once else indices_in_range
    TABLE[f"scatter_{_how}"] = _update(update_rows, _how, _valid_rows(_INDICES, _ROW_COUNT), mutates=True)
    TABLE[f"scatter_nd_{_how}"] = _update(update_nd, _how, _coordinates(unique=_once), mutates=True)
    TABLE[f"tensor_scatter_{_how}"] = _update(update_nd, _how, _coordinates(unique=_once), mutates=False)
    if _how in ("add", "sub", "update"):
        TABLE[f"inplace_{_how}"] = _update(
            _rows_in_place, _how, unique_indices(Arg(2, "indices"), _ROW_COUNT), mutates=True
        )
del TABLE["scatter_sub"]  # `ops` has none
for _name, _how in (("sum", "add"), ("prod", "mul"), ("max", "max"), ("min", "min")):
    TABLE[f"unsorted_segment_{_name}"] = _update(segments, _how, _IN_SEGMENTS, mutates=False)
