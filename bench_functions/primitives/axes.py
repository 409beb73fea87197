"""Primitives whose attributes are axes, transpositions or small constants."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Api, Arguments, Reading, Table
from bench_functions.mindspore_ops.rows import axes, like, plain, spread
from bench_functions.primitives.attributes import Attributes, Outputs, bound, guessed, inferred
from bench_functions.primitives.fitting import fitted_diagonal
from bench_functions.primitives.plain import FUNCTIONS, OPS

FLAGS = (False, True)


def first_tensor(arguments: Arguments) -> Tensor:
    return arguments.tensors[0]


def _every_axis(
    name: str = "axis", of_output: bool = False, **others: Sequence[Any]
) -> Callable[[Arguments, Outputs], Iterator[Attributes]]:
    """The last axis first, with every combination of the other attributes."""

    def guess(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
        rank = len(outputs[0].shape) if of_output else first_tensor(arguments).dim()
        for axis, *values in product([-1, *range(rank - 1)], *others.values()):
            yield {name: axis, **dict(zip(others, values, strict=True))}

    return guess


def _along_axis(row: Api, default: int, tried: bool = True, name: str = "axis", of_output: bool = False) -> Api:
    def bind(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        axis = spread(kwargs.pop(name, default))[0]
        return *args, *kwargs.values(), axis

    return inferred(bound(row, bind), name, _every_axis(name, of_output), tried=tried)


def _product(x: Tensor, y: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> tuple[Tensor, Tensor]:
    return x.mT if transpose_a else x, y.mT if transpose_b else y


def _transpositions(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    for a, b in product(FLAGS, (True, False)):  # a dense layer transposes its weight
        left, right = _product(arguments.args[0], arguments.args[1], a, b)
        if left.shape[-1] == right.shape[-2] and (left.shape[-2], right.shape[-1]) == outputs[0].shape[-2:]:
            yield {"transpose_a": a, "transpose_b": b}


def _reduction(name: str) -> Api:
    def bind(x: Tensor, axis: Any = (), keep_dims: bool = False, skip_mode: bool = False) -> tuple[Any, ...]:
        if skip_mode and axes(axis) is None:
            return x[None], 0, False
        return x, axes(axis) or tuple(range(x.dim())) or None, keep_dims

    def guess(arguments: Arguments, outputs: Outputs) -> list[Attributes]:
        x = first_tensor(arguments)
        skips = name == "sum" and x.numel() > 1 and outputs[0].shape == x.shape and not axes(arguments.get(1, "axis"))
        return [{"skip_mode": True} if skips else {"keep_dims": len(outputs[0].shape) == x.dim()}]

    return inferred(bound(OPS[name], bind), "keep_dims skip_mode", guess)


def _running(name: str) -> Api:
    def reference(x: Tensor, axis: Any, exclusive: bool = False, reverse: bool = False) -> Tensor:
        axis = plain(axis)
        x = x.flip(axis) if reverse else x
        if exclusive:
            start = torch.full_like(x.narrow(axis, 0, 1), name == "cumprod")
            x = torch.cat([start, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        totals = getattr(x, name)(axis, dtype=x.dtype)
        return totals.flip(axis) if reverse else totals

    def guess(*_: Any) -> list[Attributes]:
        return [{"exclusive": exclusive, "reverse": reverse} for exclusive, reverse in product(FLAGS, FLAGS)]

    return inferred(like(name, reference), "exclusive reverse", guess)


def _extreme_index(name: str) -> Api:
    def guess(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
        return _every_axis(output_type=[outputs[0].dtype])(arguments, outputs)

    return inferred(bound(OPS[name], lambda x, axis=-1, output_type=None: (x, axis)), "axis", guess, tried=True)


def _extreme_with_index(name: str) -> Api:
    """These return the index first."""
    row = bound(OPS[name], lambda x, axis=0, keep_dims=False: (x, axis, keep_dims))
    canonical = row.canonical or (lambda _, outputs: outputs)
    swapped = like(
        name,
        lambda *args, **kwargs: row.reference(*args, **kwargs)[::-1],
        canonical=lambda arguments, outputs: canonical(arguments, outputs[::-1])[::-1],
        restore=None,
    )
    return inferred(swapped, "axis keep_dims", _every_axis(keep_dims=FLAGS), tried=True)


def _split(x: Tensor, axis: int = 0, output_num: int = 1) -> tuple[Tensor, int, int]:
    return x, x.shape[axis] // output_num, axis


def _squeezed_axes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    shape = first_tensor(arguments).shape
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    for chosen in combinations(ones, max(len(shape) - len(outputs[0].shape), 0)):
        if tuple(size for axis, size in enumerate(shape) if axis not in chosen) == outputs[0].shape:
            yield {"axis": chosen}
            return


_MASKS = "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"


def _slice_masks(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    rank, ends = first_tensor(arguments).dim(), spread(arguments.get(2, "end"))
    open_ends = sum(1 << axis for axis, end in enumerate(ends) if end == 0)
    for shrunk in combinations(range(len(ends)), max(rank - len(outputs[0].shape), 0)):
        for end_mask in dict.fromkeys((0, open_ends)):
            yield {"end_mask": end_mask, "shrink_axis_mask": sum(1 << axis for axis in shrunk)}


def _unit_vectors(x: Tensor, axis: Any = 0, epsilon: float = 1e-4) -> Tensor:
    return x / x.square().sum(spread(axis), keepdim=True).clamp(min=epsilon).sqrt()


def _bias_add(x: Tensor, bias: Tensor, data_format: str = "NCHW") -> Tensor:
    return x + (bias if data_format == "NHWC" else bias.reshape(-1, *[1] * (x.dim() - 2)))


_BIAS_ADD = guessed(like("add", _bias_add, restore=None), "data_format", "NCHW", "NHWC", complete=True, tried=True)


def _in_one_dtype(arguments: Arguments, outputs: Outputs) -> Iterable[Reading]:
    """BiasAdd refuses mixed dtypes, so where the dump shows them, mixed precision has cast them since."""
    if outputs and len({x.dtype for x in arguments.args}) > 1:
        arguments = Arguments([x.to(outputs[0].dtype) for x in arguments.args], arguments.kwargs)
    return _BIAS_ADD.readings(arguments, outputs)


def _parts(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    return _every_axis(output_num=[len(outputs)])(arguments, outputs)


def _shifts(arguments: Arguments, _: Outputs) -> Iterator[Attributes]:
    rank = first_tensor(arguments).dim()
    return ({"shifts": shift, "dims": axis} for axis in reversed(range(rank)) for shift in (-1, 1))


def _triangle(name: str) -> Api:
    def diagonals(_: Arguments, outputs: Outputs) -> Iterator[Attributes]:
        return ({"diagonal": diagonal} for diagonal in (0, *fitted_diagonal(outputs, lower=name == "tril")))

    return inferred(OPS[name], "diagonal", diagonals, complete=False)


_MATMUL = inferred(bound(like("matmul"), _product), "transpose_a transpose_b", _transpositions)
_ONE_HOT = bound(
    OPS["one_hot"], lambda indices, depth, on_value, off_value, axis=-1: (indices, depth, on_value, off_value, axis)
)

TABLE: Table = {
    "MatMul": _MATMUL,
    "BatchMatMul": _MATMUL,
    **{f"Reduce{name.capitalize()}": _reduction(name) for name in ("sum", "mean", "all", "any")},
    "ReduceProd": _reduction("prod"),
    "ReduceMax": _reduction("amax"),
    "ReduceMin": _reduction("amin"),
    "CumSum": _running("cumsum"),
    "CumProd": _running("cumprod"),
    "Softmax": _along_axis(OPS["softmax"], -1, tried=False),
    "LogSoftmax": _along_axis(OPS["log_softmax"], -1, tried=False),
    "GLU": _along_axis(OPS["glu"], -1),
    "Concat": _along_axis(OPS["cat"], 0),
    "Stack": _along_axis(OPS["stack"], 0, of_output=True),
    "StackExt": _along_axis(OPS["stack"], 0, name="dim", of_output=True),
    "Unstack": inferred(
        bound(OPS["unstack"], lambda x, axis=0, num=None: (x, axis)), "axis", _every_axis(), tried=True
    ),
    "Split": inferred(bound(OPS["split"], _split), "axis output_num", _parts, tried=True),
    "Squeeze": inferred(bound(OPS["squeeze"], lambda x, axis=(): (x, axes(axis))), "axis", _squeezed_axes),
    "BroadcastTo": inferred(OPS["broadcast_to"], "shape", lambda _, outputs: [{"shape": outputs[0].shape}]),
    "StridedSlice": inferred(
        OPS["strided_slice"], _MASKS, _slice_masks, complete=lambda masks: not any(masks.values()), tried=True
    ),
    "Gather": guessed(OPS["gather"], "batch_dims", 0, 1, 2, 3, complete=True, tried=True),
    "OneHot": inferred(_ONE_HOT, "axis", _every_axis(of_output=True), tried=True),
    "OneHotExt": inferred(_ONE_HOT, "axis", _every_axis(of_output=True), tried=True),
    "Argmax": _extreme_index("argmax"),
    "Argmin": _extreme_index("argmin"),
    "ArgMaxWithValue": _extreme_with_index("max"),
    "ArgMinWithValue": _extreme_with_index("min"),
    "TopK": guessed(
        bound(OPS["topk"], lambda x, k, sorted=True: (x, plain(k), -1, True, sorted)),
        "sorted",
        True,
        False,
        complete=True,
    ),
    "Sort": inferred(
        bound(OPS["sort"], lambda x, axis=-1, descending=False: (x, axis, descending)),
        "axis descending",
        _every_axis(descending=FLAGS),
    ),
    "ReverseV2": inferred(
        bound(OPS["reverse"], lambda x, axis: (x, spread(axis))),
        "axis",
        lambda arguments, _: ({"axis": (axis,)} for axis in range(first_tensor(arguments).dim())),
        complete=False,
    ),
    "Roll": inferred(OPS["roll"], "shifts", _shifts, complete=False),
    "Tril": _triangle("tril"),
    "Triu": _triangle("triu"),
    "IndexAdd": inferred(
        bound(OPS["index_add"], lambda x, indices, y, axis, **_: (x, indices, y, axis)),
        "axis",
        _every_axis(),
        tried=True,
    ),
    "BiasAdd": replace(_BIAS_ADD, restore=_in_one_dtype),
    "L2Normalize": inferred(
        like("normalize", _unit_vectors), "axis", _every_axis(epsilon=(1e-4, 1e-12)), complete=False
    ),
    "Elu": guessed(OPS["elu"], "alpha", 1.0, complete=True),  # it takes no other
    "EluExt": guessed(FUNCTIONS["MintFunctional.elu"], "alpha", 1.0),
    "CeLU": guessed(OPS["celu"], "alpha", 1.0),
    "HShrink": guessed(OPS["hardshrink"], "lambd", 0.5),
    "SoftShrink": guessed(OPS["softshrink"], "lambd", 0.5),
}
