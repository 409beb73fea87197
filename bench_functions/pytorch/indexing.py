"""Reading and writing by index."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions import constraints
from bench_functions.api import Arguments, Kind, Reading, Recorded, Table
from bench_functions.arguments import DIM, INDEX, INPUT, Arg, is_integer
from bench_functions.canonical import uncontested
from bench_functions.constraints import indices_in_range, size_along, unique_indices, when
from bench_functions.guesses import Guess
from bench_functions.pytorch.rows import Rows
from bench_functions.variants import switched

rows = Rows(torch, torch.Tensor)

_KEY = Arg(1, "indices")
_VALUES = Arg(2, "values")
_ACCUMULATE = Arg(3, "accumulate")
_REDUCE = Arg(4, "reduce")
_IN_RANGE = indices_in_range()
_FLAT_INDEX, _FLAT_SIZE = Arg(1, "index"), size_along(Arg(None))
_FLAT_IN_RANGE = indices_in_range(_FLAT_INDEX, _FLAT_SIZE, negative=True)


def _is_mask(item: Any) -> bool:
    return torch.is_tensor(item) and item.dtype in (torch.bool, torch.uint8)


def axes_taken(item: Any) -> int:
    """By one item of a subscript. An ellipsis takes those that the others leave."""
    if _is_mask(item):
        return item.ndim
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _items(arguments: Arguments) -> Sequence[Any]:
    key = _KEY(arguments)
    return key if isinstance(key, (tuple, list)) else (key,)


def _index_tensors(arguments: Arguments) -> Iterator[tuple[Tensor, int]]:
    """Each integer tensor in a subscript, with the length of the axis that it indexes."""
    items, shape = _items(arguments), INPUT(arguments).shape
    widths = list(map(axes_taken, items))
    axis = 0
    for item, width in zip(items, widths, strict=True):
        if is_integer(item) and not _is_mask(item) and axis < len(shape):
            yield item, shape[axis]
        axis += len(shape) - sum(widths) if item is ... else width


def _readable(arguments: Arguments, generator: Generator, wanted: int | None = None) -> None:
    """Indices in range, and masks that pick as many elements as the subscript's other tensors do."""
    for index, size in _index_tensors(arguments):
        index.copy_(constraints.wrapped(index, size, negative=True))
        wanted = index.shape[-1] if index.ndim and index.shape[-1] != 1 else wanted
    for mask in filter(_is_mask, _items(arguments)):
        if wanted is not None and mask.count_nonzero() != wanted:
            mask.copy_(constraints.with_count(mask, wanted, generator))
        wanted = int(mask.count_nonzero())


def _writable(arguments: Arguments, generator: Generator) -> None:
    """As `_readable`, and the subscript picks as many elements as there are values."""
    _readable(arguments, generator)
    values = _VALUES(arguments)
    if not torch.is_tensor(values) or not any(map(_is_mask, _items(arguments))):
        return
    for length in values.shape:
        picked = _picked(INPUT(arguments), arguments).shape
        if all(size in (1, room) for size, room in zip(values.shape[::-1], (*picked[::-1], 1), strict=False)):
            return
        _readable(arguments, generator, length)


def _overwritable(arguments: Arguments, generator: Generator) -> None:
    """As `_writable`, and no element is written twice."""
    _writable(arguments, generator)
    pairs = [(index, size) for index, size in _index_tensors(arguments) if index.numel() > 1]
    for shape in sorted({index.shape for index, _ in pairs}):
        indices, sizes = zip(*(pair for pair in pairs if pair[0].shape == shape), strict=True)
        flat = constraints.distinct(indices[0], prod(sizes), None, generator)
        for index, size in zip(indices, sizes, strict=True):
            index.copy_(flat % size)
            flat = flat // size


def _picked(tensor: Tensor, arguments: Arguments) -> Tensor:
    return tensor[_KEY(arguments)]


def _subscripts(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
    """A dump writes `x[0, 1]` and `x[[0, 1]]` alike."""
    key = _KEY(arguments)
    if not (isinstance(key, tuple) and key and all(isinstance(item, int) for item in key)):
        return [Reading(arguments)]
    source, _key, *values = arguments.args
    as_list = Reading(Arguments([source, list(key), *values]), "the subscript is read as a list")
    if len(key) > source.ndim or isinstance(key[0], bool):
        return [as_list]
    return [Reading(arguments, guess=Guess(0, complete=True)), replace(as_list, guess=Guess(1, complete=True))]


def _gathered(tensor: Tensor, arguments: Arguments) -> Tensor:
    return tensor.gather(DIM(arguments), INDEX(arguments).long())


def _selected(tensor: Tensor, arguments: Arguments) -> Tensor:
    return tensor.index_select(DIM(arguments), INDEX(arguments))


_ADDS_UP: dict[str, Any] = {"kind": Kind.SUMMING, "canonical": None}
_ALONG_DIM = indices_in_range(Arg(1, "indices"), size_along(Arg(2, "dim")))

TABLE: Table = {
    **rows.exact("gather index_select", gradient=Kind.SUMMING, constrain=_IN_RANGE),
    **rows.exact("take", gradient=Kind.SUMMING, constrain=_FLAT_IN_RANGE),
    **rows.exact("take_along_dim", gradient=Kind.SUMMING, constrain=_ALONG_DIM),
    **rows.exact("index_fill", gradient=Kind.SUMMING, constrain=indices_in_range(negative=True)),
    **rows.exact("index_copy", constrain=unique_indices(), canonical=uncontested(_selected, Arg(3, "source"))),
    **rows.exact("masked_scatter", constrain=constraints.mask_fits_source(Arg(1, "mask"), Arg(2, "source", "tensor"))),
    **rows.summing("index_add index_reduce scatter_add scatter_reduce", constrain=_IN_RANGE),
    **switched(
        rows.exact(
            "scatter",
            constrain=when(_REDUCE, _IN_RANGE, unique_indices(along=DIM)),
            canonical=uncontested(_gathered, Arg(3, "src")),
        ),
        _REDUCE,
        **_ADDS_UP,
    ),
    **switched(
        rows.exact("put", constrain=when(_ACCUMULATE, _FLAT_IN_RANGE, unique_indices(_FLAT_INDEX, _FLAT_SIZE))),
        _ACCUMULATE,
        **_ADDS_UP,
    ),
    **switched(
        rows.exact(
            "index_put",
            gradient=Kind.SUMMING,
            constrain=when(_ACCUMULATE, _writable, _overwritable),
            canonical=uncontested(_picked, _VALUES),
        ),
        _ACCUMULATE,
        **_ADDS_UP,
    ),
    **rows.exact(
        "__setitem__",
        gradient=Kind.SUMMING,
        mutates=True,
        constrain=_overwritable,
        restore=_subscripts,
        canonical=uncontested(_picked, _VALUES),
    ),
}
_GETITEM = rows.exact("__getitem__", gradient=Kind.SUMMING, constrain=_readable)["__getitem__"]


def _reads(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
    if any(map(_is_mask, _items(arguments))):
        return [Reading(arguments, api=_GETITEM.derive(data_shaped=True))]
    return _subscripts(arguments, recorded)


TABLE["__getitem__"] = _GETITEM.derive(restore=_reads)


def _aten_key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Here None stands for a whole axis."""
    return tuple(slice(None) if index is None else index for index in indices)


ATEN_INDEX = _GETITEM.derive(
    lambda input, indices: input[_aten_key(indices)],
    constrain=lambda call, generator: _readable(Arguments([INPUT(call), _aten_key(_items(call))]), generator),
    data_shaped=True,
)
