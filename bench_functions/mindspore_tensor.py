"""The methods and operators of `mindspore.Tensor`. Many have two overloads: one after NumPy and one after torch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench_functions import canonical
from bench_functions.adapters import adapted
from bench_functions.api import Api, Arguments, Function, Kind, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import DIM, INPUT, Arg, beside, cast, packed, spread
from bench_functions.constraints import ascending, indices_in_range, nonzero_divisor, size_along
from bench_functions.mindspore_ops import OPS, indexing, reductions, shapes
from bench_functions.mindspore_ops.spelling import with_own_keywords
from bench_functions.pytorch import OPERATORS, TORCH, redefined, same
from bench_functions.variants import either, in_place, overloaded

_AS_IN_OPS = """abs absolute acos acosh addbmm addcdiv addcmul addmm addmv addr adjoint all amax amin aminmax angle any
    approximate_equal arccos arccosh arcsin arcsinh arctan arctan2 arctanh argsort argwhere asin asinh atan atan2 atanh
    baddbmm bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor bmm ceil cholesky
    cholesky_inverse cholesky_solve chunk clamp clip col2im conj copysign cos cosh count_nonzero cov cross cummax cummin
    cumprod deg2rad det diagflat diagonal diagonal_scatter diff digamma div divide dot dsplit eigvals eq equal erf erfc
    erfinv exp expand_as expand_dims expm1 fills flip fliplr flipud float_power floor floor_divide fmax fmin fmod fold
    frac gather_elements gather_nd gcd ge geqrf ger greater greater_equal gt hardshrink heaviside histc hsplit hypot i0
    igamma igammac imag index_fill index_select inner inplace_update inv inverse invert is_complex is_floating_point
    isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less less_equal lgamma log log10 log1p log2
    log_matrix_determinant logaddexp logaddexp2 logcumsumexp logdet logical_and logical_not logical_or logical_xor logit
    logsumexp lstsq lt lu_solve masked_fill masked_select matmul matrix_determinant matrix_power maximum mean minimum mm
    moveaxis movedim msort mul multiply mvlgamma nan_to_num nanmean nanmedian nanquantile nansum narrow ne neg negative
    nextafter nonzero norm not_equal numel orgqr ormqr outer positive pow prod quantile rad2deg ravel real reciprocal
    remainder renorm repeat_interleave reverse reverse_sequence roll rot90 rsqrt select_scatter sgn sigmoid sign signbit
    sin sinc sinh slice_scatter slogdet soft_shrink softmax split sqrt square subtract svd swapaxes swapdims t tan tanh
    tensor_split top_k topk tril triu true_divide trunc type_as unbind unfold unique_consecutive unique_with_pad
    unsorted_segment_max unsorted_segment_min unsorted_segment_prod unsqueeze view_as vsplit xdivy xlogy add sub"""
_CASTS = "bfloat16 bool byte double float half int long short"
_IN_PLACE = """add addmm clamp div erfinv exp fill fill_diagonal floor floor_divide index_add index_fill index_put log
    masked_fill masked_scatter mul put remainder scatter scatter_add sigmoid sign sub tanh"""


def _reflected(row: Api) -> Api:
    constrain = nonzero_divisor(INPUT) if row.steps else None
    return row.derive(lambda input, other: row.reference(other, input), constrain=constrain, restore=None)


def _listed_operand(arguments: Arguments) -> None:
    if isinstance(other := arguments.get(1), tuple):
        arguments.set(beside(INPUT(arguments), other), 1)


def _takes_sizes(name: str, function: Function) -> Table:
    """Sizes or axes come one by one, as a sequence, or by keyword."""

    def reference(input: Tensor, *sizes: Any, **named: Any) -> Tensor:
        given = (*sizes, *named.values())
        return function(input, given[0] if len(given) == 1 else given)

    return {name: TORCH[name].derive(reference)}


def _first_is_tensor(arguments: Arguments) -> bool:
    return torch.is_tensor(arguments.get(1, "indices", "condition"))


def _extreme(largest: bool, input: Tensor, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
    """`max(1)` and `max(dim=1)` give values and indices; `max(axis=1)` and `max(1, keepdims=True)` values alone."""
    call = Arguments([input, *args], kwargs)
    dim, keepdim = DIM(call), call.get(2, "keepdim", "keepdims", default=False)
    limits = {name: kwargs.get(name) for name in ("initial", "where")}
    if isinstance(dim, (tuple, list)):
        return reductions.extreme_values(largest, input, dim, keepdim, **limits)
    pair = reductions.extreme(largest, input, dim, keepdim, **limits)
    return pair if return_indices or (dim is not None and kwargs.keys() <= {"dim", "keepdim"}) else pair[0]


def _has_torch_keywords(arguments: Arguments) -> bool:
    return bool(arguments.kwargs.keys() & {"dim", "correction", "keepdim"})


def _corrected(name: str, default: int) -> Api:
    def reference(input: Tensor, dim: Any = None, *, correction: int = default, keepdim: bool = False) -> Tensor:
        return OPS[name].reference(input, dim, correction, keepdim)

    return TORCH[name].derive(reference)


def sum_(input: Tensor, dim: Any = None, *args: Any, initial: Any = None, **kwargs: Any) -> Tensor:
    """`sum(dim, keepdim)` or `sum(axis, dtype, keepdims, initial)`."""
    names = ("keepdim",) if args and isinstance(args[0], bool) else ("dtype", "keepdim", "initial")
    options = {"initial": initial} | dict(zip(names, args, strict=False)) | kwargs
    initial = options.pop("initial")
    total = OPS["sum"].reference(input, dim, **options)
    return total if initial is None else total + initial


def cumsum(input: Tensor, dim: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (input.dtype if input.is_floating_point() or input.is_complex() else torch.int64)
    return reductions.cumsum(input.flatten() if dim is None else input, dim or 0, dtype)


def flatten(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = ("order",) if args and isinstance(args[0], str) else ("start_dim", "end_dim")
    options: dict[str, Any] = {"start_dim": 0, **dict(zip(names, args, strict=False)), **kwargs}
    return shapes.flatten(input, **options)


def transpose(input: Tensor, *axes: Any, **named: int) -> Tensor:
    """Two axes swap; anything else is a permutation."""
    if len(axes) + len(named) == 2:
        return input.transpose(*axes, **named)
    return shapes.transpose(input, axes[0] if len(axes) == 1 else axes)


def view(input: Tensor, shape: Any) -> Tensor:
    return input.contiguous().view(shape if isinstance(shape, torch.dtype) else spread(shape))


def resize(input: Tensor, *new_shape: Any) -> Tensor:
    """A copy, cut short or filled up with zeros."""
    shape = torch.Size(spread(packed(new_shape)) or input.shape)
    return shapes.pad(input.flatten(), (0, shape.numel() - input.numel())).reshape(shape)


def _bounded(indices: Tensor, size: int, mode: str) -> Tensor:
    return indices.long() % size if mode == "wrap" else indices.long().clamp(0, size - 1)


def take(input: Tensor, indices: Tensor, dim: int | None = None, mode: str = "clip") -> Tensor:
    source, dim = (input.flatten(), 0) if dim is None else (input, dim)
    size = source.shape[dim]
    return indexing.gather(source, _bounded(indices.where(indices >= 0, indices + size), size, mode), dim)


def choose(input: Tensor, choices: Any, mode: str = "clip") -> Tensor:
    picks, *options = torch.broadcast_tensors(input, *(torch.as_tensor(one, device=input.device) for one in choices))
    return torch.stack(options).gather(0, _bounded(picks, len(options), mode).unsqueeze(0)).squeeze(0)


def index_put(input: Tensor, indices: Any, values: Any, accumulate: bool = False) -> Tensor:
    return input.index_put(tuple(indices), beside(input, values), accumulate)


def searchsorted(input: Tensor, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    order = None if sorter is None else torch.as_tensor(sorter, device=input.device).long()
    return torch.searchsorted(input, torch.as_tensor(v, device=input.device), out_int32=True, side=side, sorter=order)


def to(input: Tensor, dtype: Any = None, *_: Any, other: Any = None, **__: Any) -> Tensor:
    """`restore` has put a dtype in place of any device or name."""
    return input.to(getattr(dtype if other is None else other, "dtype", dtype) or input.dtype)


def type_(input: Tensor, dtype: Any = None) -> Tensor:
    if dtype is None:
        raise Unsupported("the call only names the dtype")
    return to(input, dtype)


def _filled(value: Any, input: Tensor, size: Any, dtype: torch.dtype | None = None) -> Tensor:
    return shapes.full(size, value, dtype=dtype or input.dtype).to(input.device)


def _position(name: str) -> Api:
    return either(
        OPS[name],
        TORCH[name],
        lambda call: DIM(call) is None and call.get(2, "keepdim"),
        "keepdim holds with no axis too, as in torch",
    )


def _with_value(name: str) -> Api:
    """Values come first, despite the name."""
    return TORCH[name].derive(
        lambda input, dim=0, keepdim=False: OPS[name].reference(input, dim, keepdim),
        canonical=canonical.ranked(Arg(1, "dim", default=0)),
    )


_SCATTER = overloaded(
    lambda call: call.get(4, "reduce", default="none") != "none",
    indexing.scattered(reduce=Arg(4, "reduce")),
    OPS["scatter"],
)

_SET_ITEM = TORCH["__setitem__"].derive(indexing.set_item)


def _with_a_recorded_part(arguments: Arguments, recorded: Sequence[Recorded]) -> Iterable[Reading]:
    """On Ascend `__setitem__` returns, and so a dump holds, only the part that it wrote. A replay judges the whole."""

    def written_part(input: Tensor, index: Any, value: Any) -> Tensor:
        return indexing.get_item(indexing.set_item(input, index, value), index)

    row = _SET_ITEM
    if recorded and recorded[0].shape != INPUT(arguments).shape:
        row = row.derive(data_shaped=True) if recorded[0].values is None else row.derive(written_part)
    return [replace(reading, api=reading.api or row) for reading in row.readings(arguments, recorded)]


_METHODS: Table = {
    **same(_AS_IN_OPS, OPS),
    **{f"scatter_{how}": OPS[f"tensor_scatter_{how}"] for how in ("div", "max", "min", "mul", "sub")},
    **{name: TORCH[name].derive(getattr(Tensor, name)) for name in _CASTS.split()},
    **same("allclose bitwise_not clone contiguous dim item"),
    **same("kthvalue nelement reshape_as triangular_solve unique"),
    **_takes_sizes("broadcast_to", shapes.broadcast_to),
    **_takes_sizes("expand", shapes.broadcast_to),
    **_takes_sizes("permute", shapes.transpose),
    **_takes_sizes("repeat", lambda input, repeats: input.repeat(spread(repeats))),
    **_takes_sizes("reshape", OPS["reshape"].reference),
    **_takes_sizes("squeeze", shapes.squeeze),
    **_takes_sizes("sum_to_size", lambda input, size: input.sum_to_size(spread(size))),
    **_takes_sizes("tile", OPS["tile"].reference),
    **_takes_sizes("view", view),
    **redefined(
        cumsum=cumsum,
        fill=lambda input, value: shapes.full_like(input, torch.nan if value is None else value),
        flatten=flatten,
        index_put=index_put,
        is_signed=lambda input: input.is_signed(),
        masked_scatter=lambda input, mask, source: input.masked_scatter(mask, source),
        new_empty=lambda input, size, *, dtype=None, device=None: _filled(0, input, size, dtype),
        new_full=lambda input, size, fill_value, *, dtype=None: _filled(fill_value, input, size, dtype),
        new_ones=partial(_filled, 1),
        new_zeros=partial(_filled, 0),
        put=lambda input, index, source, accumulate=False: input.put(index.long(), source, accumulate),
        qr=lambda input, some=True: torch.linalg.qr(input, "reduced" if some else "complete"),
        round=lambda input, decimals=0: input.round(decimals=decimals) if decimals else input.round(),
        sort=reductions.sort,
        sum=sum_,
        to=to,
        trace=lambda input, offset=0, dim1=0, dim2=1, dtype=None: (
            cast(input, dtype).diagonal(offset, dim1, dim2).sum(-1)
        ),
        transpose=transpose,
        type=type_,
    ),
    "argmax": _position("argmax"),
    "argmax_with_value": _with_value("max"),
    "argmin": _position("argmin"),
    "argmin_with_value": _with_value("min"),
    "astype": TORCH["to"].derive(to),
    "bincount": either(
        OPS["bincount"],
        TORCH["bincount"].derive(lambda input, weights=None, minlength=0: input.bincount(minlength=minlength)),
        lambda call: call.get(1, "weights") is None,
        "the counts are integers, as on Ascend",
    ),
    "choose": Api(choose, Kind.EXACT, gradient=Kind.SUMMING),
    **dict.fromkeys(("asnumpy", "copy", "numpy", "value"), TORCH["clone"]),
    "copy_": TORCH["copy_"].derive(lambda input, src, non_blocking=False: beside(input, src).expand_as(input).clone()),
    "diag": either(
        TORCH["diag"].derive(lambda input, diagonal=0: input.diag(diagonal) if diagonal else shapes.diag(input)),
        TORCH["diag"],
        lambda call: INPUT(call).ndim == 2,
        "the diagonal of a matrix is taken, as documented",
    ),
    "fill_diagonal": Api(
        lambda input, fill_value, wrap=False: input.clone().fill_diagonal_(fill_value, wrap), Kind.EXACT
    ),
    "from_numpy": Api(
        lambda array: array.clone(), Kind.EXACT, path=lambda array: type(array).from_numpy(array.asnumpy())
    ),
    "gather": overloaded(_first_is_tensor, OPS["gather"], OPS["gather_elements"]),
    "index_add": overloaded(_first_is_tensor, OPS["index_add"], TORCH["index_add"].derive(mutates=True)),
    "index_copy_": TORCH["index_copy"].derive(
        lambda input, dim, index, tensor: input.index_copy(dim, index.long(), tensor), mutates=True
    ),
    "max": OPS["max"].derive(partial(_extreme, True)),
    "median": either(
        OPS["median"],
        TORCH["median"],
        lambda call: len(call.args) + len(call.kwargs) == 1,
        "the median is of all elements, as documented",
    ),
    "min": OPS["min"].derive(partial(_extreme, False)),
    "ndimension": TORCH["dim"],
    "ptp": Api(
        lambda *args, **kwargs: OPS["amax"].reference(*args, **kwargs) - OPS["amin"].reference(*args, **kwargs),
        Kind.SUMMING,
        composite=True,
    ),
    "resize": Api(resize, Kind.EXACT),
    "scatter": _SCATTER,
    "scatter_add": overloaded(
        _first_is_tensor,
        OPS["tensor_scatter_add"],
        TORCH["scatter_add"].derive(partial(indexing.scatter, reduce="add")),
    ),
    "searchsorted": TORCH["searchsorted"].derive(searchsorted, constrain=ascending(INPUT, Arg(3, "sorter"))),
    "select": overloaded(
        _first_is_tensor,
        Api(lambda input, condition, other: input.where(condition, other), Kind.EXACT),
        TORCH["select"],
    ),
    "std": overloaded(
        _has_torch_keywords,
        either(
            _corrected("std", 1),
            _corrected("std", 0),
            lambda call: "correction" not in call.kwargs,
            "correction is 0, as in MindSpore's CPU kernel; the documented default is 1",
            cpu_only=True,
        ),
        OPS["std"],
    ),
    "take": TORCH["take"].derive(
        take, constrain=indices_in_range(Arg(1, "indices"), size_along(Arg(2, "dim")), negative=True)
    ),
    "tolist": Api(Tensor.tolist, Kind.EXACT),
    "var": overloaded(_has_torch_keywords, _corrected("var", 1), OPS["var"]),
    "where": Api(lambda input, condition, other: indexing.where(condition, input, other), Kind.EXACT),
    "zero_": TORCH["zero_"].derive(torch.zeros_like),
    "__getitem__": TORCH["__getitem__"].derive(indexing.get_item),
    "__setitem__": _SET_ITEM.derive(restore=_with_a_recorded_part),
    "__bool__": Api(bool, Kind.EXACT),
    "__float__": Api(lambda input: float(input.detach()), Kind.EXACT),
    "__index__": Api(int, Kind.EXACT),
    "__int__": Api(lambda input: int(input.detach()), Kind.EXACT),
    "__len__": Api(len, Kind.EXACT),
    "__round__": OPS["round"],
}
_METHODS |= {f"{name}_": in_place(_METHODS[name]) for name in _IN_PLACE.split()}
del _METHODS["put"]  # only its in-place form exists

for _operator, _name in OPERATORS.items():
    if _operator not in ("div", "invert", "lshift", "rshift"):
        _METHODS[f"__{_operator}__"] = adapted(_METHODS[_name], _listed_operand)
    if _operator in ("add", "floordiv", "matmul", "mod", "mul", "pow", "sub", "truediv"):
        _METHODS[f"__r{_operator}__"] = adapted(_reflected(_METHODS[_name]), _listed_operand)
        _METHODS[f"__i{_operator}__"] = in_place(_METHODS[_name])
del _METHODS["__ipow__"]
for _operator, _answer in (("eq", False), ("ne", True)):  # compared with anything but a tensor or a number
    _METHODS[f"__{_operator}__"] = overloaded(
        lambda call: isinstance(call.get(1, "other"), (Tensor, int, float)),
        _METHODS[_operator],
        Api(lambda input, other, answer=_answer: answer, Kind.EXACT),
    )
_METHODS["__invert__"] = _METHODS["logical_not"]

TABLE: Table = {f"Tensor.{name}": with_own_keywords(name, row) for name, row in _METHODS.items()}
