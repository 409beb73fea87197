"""Builds a row from a function, a vendor's signature, and a hook that makes synthesised arguments valid."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.adapters import spelled
from bench_functions.api import Api, Arguments, Function, Kind, Table
from bench_functions.trees import leaves, map_leaves


@dataclass
class Open:
    """An output that has more than one right value."""

    usual: Tensor
    # Gives a device's output back, with what is equally right replaced by one agreed value. None: it is not judged.
    settle: Callable[[Tensor], Tensor | None]


def unjudged(output: Tensor) -> Open:
    return Open(output, lambda _: None)


def partly(output: Tensor | Open, defined: Tensor) -> Open:
    """`defined` marks elements, or whole slices along the leading axes. The others may hold anything."""
    inner = output if isinstance(output, Open) else Open(output, lambda given: given)

    def settle(given: Tensor) -> Tensor | None:
        form = inner.settle(given)
        return None if form is None else form.masked_fill(~aligned(defined, form), 0)

    return Open(inner.usual, settle)


def near(output: Tensor, reach: Tensor) -> Open:
    """Each element may be off by its reach, on top of its usual budget."""
    return Open(output, lambda given: given - (given - output).clamp(-reach, reach).nan_to_num(0))


def leading(output: Tensor | Open, count: int) -> Open:
    """Only its first rows are written."""
    usual = output.usual if isinstance(output, Open) else output
    return partly(output, torch.arange(len(usual), device=usual.device) < count)


def aligned(x: Tensor, other: Tensor) -> Tensor:
    """With axes added at its end, to broadcast along those of `other`."""
    return x[(..., *[None] * (other.dim() - x.dim()))]


def signed_row(
    function: Function, signature: str, kind: Kind = Kind.SUMMING, valid: Function | None = None, **facts: Any
) -> Api:
    """`valid` takes a generator and the arguments of `function`, by keyword, and changes the tensors in place."""
    named: Function = spelled(dict, signature)

    def constrain(arguments: Arguments, generator: Generator) -> None:
        assert valid is not None
        with torch.no_grad():
            valid(generator, **named(*arguments.args, **arguments.kwargs))

    # Most of these operators' pages rule out other strides, and many return float32 from half-precision inputs.
    facts = {"composite": True, "contiguous_only": True, "casts": True} | facts
    return Api(spelled(function, signature), kind, constrain=constrain if valid else None, **facts)


def open_row(function: Function, signature: str, *args: Any, **facts: Any) -> Api:
    """For a function with `Open` outputs, which gives the canonical form too."""
    row = signed_row(function, signature, *args, **facts)

    def reference(*args: Any, **kwargs: Any) -> Any:
        return map_leaves(lambda y: y.usual if isinstance(y, Open) else y, row.reference(*args, **kwargs))

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        expected = leaves(row.reference(*arguments.args, **arguments.kwargs))
        return [y.settle(given) if isinstance(y, Open) else given for y, given in zip(expected, outputs, strict=False)]

    return row.derive(reference, canonical=canonical)


def of_mindspeed(module: str, name: str, row: Api) -> Table:
    return {f"MindSpeed.{name}": row.derive(path=f"mindspeed.ops.{module}.{name}")}


def of_vllm(**rows: Api) -> Table:
    """vllm-ascend's own kernels."""
    return {f"VllmAscend.{name}": row for name, row in rows.items()}


def spans(groups: Tensor, counts: int = False) -> list[slice]:
    """From the end of each group or, with `counts`, from its size."""
    return [slice(*ends) for ends in pairwise([0, *(groups.cumsum(0) if counts else groups).tolist()])]


def share_out(groups: Tensor, total: int, generator: Generator, counts: int = False, least: int = 0) -> None:
    """Fills a list of groups, in either form of `spans`, so that it covers `total` rows."""
    owners = torch.randint(len(groups), (max(total - least * len(groups), 0),), generator=generator)
    sizes = owners.bincount(minlength=len(groups)) + least
    groups.copy_(sizes if counts else sizes.cumsum(0))
