"""Primitives whose attributes are axes, transpositions or small constants."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor

from bench_functions.adapters import adapted, converted, respelled
from bench_functions.api import Api, Arguments, Reading, Table
from bench_functions.arguments import Arg, axes, by_channel, plain, spread
from bench_functions.primitives.attributes import Attributes, Outputs, guessed, inferred
from bench_functions.primitives.fitting import fitted_diagonal
from bench_functions.primitives.plain import FUNCTIONAL, FUNCTIONS
from bench_functions.pytorch import TORCH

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


def _along_axis(function: str, tried: bool = True, name: str = "axis", of_output: bool = False) -> Api:
    """Softmax keeps its axis in a tuple."""
    row = adapted(FUNCTIONAL[function], converted(lambda axis: spread(axis)[0], Arg(None, name)))
    return inferred(row, name, _every_axis(name, of_output), tried=tried)


def _operands(x: Tensor, y: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> tuple[Tensor, Tensor]:
    return x.mT if transpose_a else x, y.mT if transpose_b else y


def _transpositions(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    for a, b in product(FLAGS, (True, False)):  # a dense layer transposes its weight
        left, right = _operands(arguments.args[0], arguments.args[1], a, b)
        if left.shape[-1] == right.shape[-2] and (left.shape[-2], right.shape[-1]) == outputs[0].shape[-2:]:
            yield {"transpose_a": a, "transpose_b": b}


def _reduction(name: str) -> Api:
    row = FUNCTIONAL[name]

    def reference(x: Tensor, axis: Any = (), keep_dims: bool = False, skip_mode: bool = False) -> Tensor:
        if skip_mode and axes(axis) is None:  # nothing is reduced
            return row.reference(x[None], 0)
        return row.reference(x, axes(axis), keep_dims)

    def guess(arguments: Arguments, outputs: Outputs) -> list[Attributes]:
        x = first_tensor(arguments)
        skips = name == "sum" and x.numel() > 1 and outputs[0].shape == x.shape and not axes(arguments.get(1, "axis"))
        return [{"skip_mode": True} if skips else {"keep_dims": len(outputs[0].shape) == x.dim()}]

    return inferred(row.derive(reference), "keep_dims skip_mode", guess)


def _running(name: str) -> Api:
    def reference(x: Tensor, axis: Any, exclusive: bool = False, reverse: bool = False) -> Tensor:
        axis = plain(axis)
        x = x.flip(axis) if reverse else x
        if exclusive:
            start = torch.full_like(x.narrow(axis, 0, 1), 1 if name == "cumprod" else 0)
            x = torch.cat([start, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        totals = getattr(x, name)(axis, dtype=x.dtype)
        return totals.flip(axis) if reverse else totals

    def guess(*_: Any) -> list[Attributes]:
        return [{"exclusive": exclusive, "reverse": reverse} for exclusive, reverse in product(FLAGS, FLAGS)]

    return inferred(TORCH[name].derive(reference), "exclusive reverse", guess)


def _extreme_index(name: str) -> Api:
    def guess(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
        return _every_axis(output_type=[outputs[0].dtype])(arguments, outputs)

    return inferred(respelled(FUNCTIONAL[name], "x, axis=-1, output_type: ignored"), "axis", guess, tried=True)


def _extreme_with_index(name: str) -> Api:
    """These return the index first."""
    row = respelled(FUNCTIONAL[name], "x, axis=0, keep_dims as keepdims")
    canonical = row.canonical or (lambda _, outputs: outputs)
    swapped = row.derive(
        lambda *args, **kwargs: row.reference(*args, **kwargs)[::-1],
        canonical=lambda arguments, outputs: canonical(arguments, outputs[::-1])[::-1],
    )
    return inferred(swapped, "axis keep_dims", _every_axis(keep_dims=FLAGS), tried=True)


def _split(x: Tensor, axis: int = 0, output_num: int = 1) -> tuple[Tensor, ...]:
    return x.split(x.shape[axis] // output_num, axis)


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
    return x + (bias if data_format == "NHWC" else by_channel(bias, x))


_BIAS_ADD = guessed(TORCH["add"].derive(_bias_add), "data_format", "NCHW", "NHWC", complete=True, tried=True)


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

    return inferred(FUNCTIONAL[name], "diagonal", diagonals, complete=False)


_MATMUL = inferred(
    TORCH["matmul"].derive(lambda *args, **named: torch.matmul(*_operands(*args, **named))),
    "transpose_a transpose_b",
    _transpositions,
)
_ONE_HOT = inferred(FUNCTIONAL["one_hot"], "axis", _every_axis(of_output=True), tried=True)

TABLE: Table = {
    "MatMul": _MATMUL,
    "BatchMatMul": _MATMUL,
    **{f"Reduce{name.capitalize()}": _reduction(name) for name in ("sum", "mean", "all", "any")},
    "ReduceProd": _reduction("prod"),
    "ReduceMax": _reduction("amax"),
    "ReduceMin": _reduction("amin"),
    "CumSum": _running("cumsum"),
    "CumProd": _running("cumprod"),
    "Softmax": _along_axis("softmax", tried=False),
    "LogSoftmax": _along_axis("log_softmax", tried=False),
    "GLU": _along_axis("glu"),
    "Concat": _along_axis("cat"),
    "Stack": _along_axis("stack", of_output=True),
    "StackExt": _along_axis("stack", name="dim", of_output=True),
    "Unstack": inferred(respelled(FUNCTIONAL["unstack"], "x, axis, num: ignored"), "axis", _every_axis(), tried=True),
    "Split": inferred(TORCH["split"].derive(_split), "axis output_num", _parts, tried=True),
    "Squeeze": inferred(FUNCTIONAL["squeeze"], "axis", _squeezed_axes),
    "BroadcastTo": inferred(FUNCTIONAL["broadcast_to"], "shape", lambda _, outputs: [{"shape": outputs[0].shape}]),
    "StridedSlice": inferred(
        FUNCTIONAL["strided_slice"], _MASKS, _slice_masks, complete=lambda masks: not any(masks.values()), tried=True
    ),
    "Gather": guessed(FUNCTIONAL["gather"], "batch_dims", 0, 1, 2, 3, complete=True, tried=True),
    "OneHot": _ONE_HOT,
    "OneHotExt": _ONE_HOT,
    "Argmax": _extreme_index("argmax"),
    "Argmin": _extreme_index("argmin"),
    "ArgMaxWithValue": _extreme_with_index("max"),
    "ArgMinWithValue": _extreme_with_index("min"),
    "TopK": guessed(respelled(FUNCTIONAL["topk"], "x, k, sorted"), "sorted", True, False, complete=True),
    "Sort": inferred(FUNCTIONAL["sort"], "axis descending", _every_axis(descending=FLAGS)),
    "ReverseV2": inferred(
        FUNCTIONAL["reverse"],
        "axis",
        lambda arguments, _: ({"axis": (axis,)} for axis in range(first_tensor(arguments).dim())),
        complete=False,
    ),
    "Roll": inferred(FUNCTIONAL["roll"], "shifts", _shifts, complete=False),
    "Tril": _triangle("tril"),
    "Triu": _triangle("triu"),
    "IndexAdd": inferred(FUNCTIONAL["index_add"], "axis", _every_axis(), tried=True),
    "TensorScatterElements": inferred(
        FUNCTIONAL["tensor_scatter_elements"], "axis", _every_axis(reduction=("none", "add")), tried=True
    ),
    "BiasAdd": _BIAS_ADD.derive(restore=_in_one_dtype),
    "L2Normalize": inferred(
        TORCH["normalize"].derive(_unit_vectors), "axis", _every_axis(epsilon=(1e-4, 1e-12)), complete=False
    ),
    "Elu": guessed(FUNCTIONAL["elu"], "alpha", 1.0, complete=True),  # it takes no other
    "EluExt": guessed(FUNCTIONS["MintFunctional.elu"], "alpha", 1.0),
    "CeLU": guessed(FUNCTIONAL["celu"], "alpha", 1.0),
    "HShrink": guessed(FUNCTIONAL["hardshrink"], "lambd", 0.5),
    "SoftShrink": guessed(FUNCTIONAL["softshrink"], "lambd", 0.5),
}
