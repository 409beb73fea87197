"""MindSpore's keywords. References and facts use torch's spelling throughout; `respelled` translates a call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

from bench_functions.api import Api, Arguments, Reading, Recorded

_EVERYWHERE = {
    "x": "input",
    "input_x": "input",
    "y": "other",
    "axis": "dim",
    "keep_dims": "keepdim",
    "keepdims": "keepdim",
}
# By API, then MindSpore's keyword=ours. A keyword that stands alone stays as it is.
_EXCEPTIONS = {
    "log_softmax binary_cross_entropy kl_div": "logits=input labels=target",
    "hinge_embedding_loss nll_loss": "inputs=input targets=target",
    "cond eig eigvals matrix_norm norm": "A=input",
    "split": "tensor=input split_size=split_size_or_sections",
    "vstack": "inputs=tensors",
    "true_divide remainder": "dividend=input divisor=other",
    "multiply": "value=other",
    "matmul": "tensor2=other",
    "isclose": "x2=other",
    "float_power": "other=exponent",
    "threshold": "thr=threshold",
    "pad": "padding=pad",
    "permute": "axis=dims",
    "reverse": "axis=dims",
    "tile": "reps=dims",
    "swapaxes": "axis0 axis1",
    "diagonal trace": "axis1=dim1 axis2=dim2",
    "expand_as": "x=other",
    "trapz": "x y",
    "gather": "input_params=input input_indices=indices axis",
    "index_add": "y=source axis",
    "inplace_index_add": "var=input",
    "ormqr": "input2=tau input3=other",
    "zeros ones expand": "shape=size",
    "max min std std_mean var var_mean": "axis keepdims",
    "take": "index=indices",
}


def _spellings(name: str) -> dict[str, str]:
    entries = [entry for names, text in _EXCEPTIONS.items() if name in names.split() for entry in text.split()]
    return _EVERYWHERE | {entry.split("=")[0]: entry.split("=")[-1] for entry in entries}


def respelled(name: str, row: Api) -> Api:
    """The row for calls that are spelled as MindSpore's API of that name is."""
    spellings = _spellings(name)

    def ours(kwargs: dict[str, Any]) -> dict[str, Any]:
        return {spellings.get(key, key): value for key, value in kwargs.items()}

    def hook(function: Any) -> Any:
        return function and (lambda arguments, more: function(Arguments(arguments.args, ours(arguments.kwargs)), more))

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        given = {spellings.get(key, key): key for key in arguments.kwargs}
        readings = hook(row.restore)(arguments, recorded)
        return [
            replace(
                reading,
                arguments=Arguments(
                    reading.arguments.args,
                    {given.get(key, key): value for key, value in reading.arguments.kwargs.items()},
                ),
                api=reading.api and respelled(name, reading.api),
            )
            for reading in readings
        ]

    return replace(
        row,
        reference=wraps(row.reference)(lambda *args, **kwargs: row.reference(*args, **ours(kwargs))),
        constrain=hook(row.constrain),
        canonical=hook(row.canonical),
        restore=restore if row.restore else None,
    )
