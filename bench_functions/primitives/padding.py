"""Padding Primitives. Shapes tell how much an axis grew, but not at which end."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from torch import Tensor

from bench_functions.api import Arguments, Reading, Table, Unsupported
from bench_functions.guesses import Guess
from bench_functions.mindspore_ops.shapes import pad, pad_by_axis
from bench_functions.primitives.attributes import Attributes, Outputs, guessed, inferred
from bench_functions.pytorch import TORCH


def _growth(arguments: Arguments, outputs: Outputs) -> list[int]:
    return [after - before for before, after in zip(arguments.args[0].shape, outputs[0].shape, strict=True)]


def _paddings(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    sides = [
        dict.fromkeys((before, total - before) for before in (total // 2, 0, total, total - total // 2))
        for total in _growth(arguments, outputs)
    ]
    return ({"paddings": paddings} for paddings in product(*sides))


def _last_axis_first(
    x: Tensor, paddings: Any, constant_value: Any = None, mode: str = "constant", paddings_contiguous: bool = True
) -> Tensor:
    if not paddings_contiguous:
        raise Unsupported("paddings that list every beginning before every end are not covered")
    return pad(x, paddings, mode, constant_value)


def _with_fitting_amounts(arguments: Arguments, outputs: Outputs) -> list[Reading]:
    """Amounts that are a tensor have lost their values in a dump of statistics."""
    x, amounts, *rest = arguments.args
    if not isinstance(amounts, Tensor) or not outputs:
        return [Reading(arguments)]
    growth = _growth(arguments, outputs)
    growth = growth if amounts.ndim == 2 else growth[::-1][: len(amounts) // 2]
    if amounts.reshape(-1, 2).sum(1).tolist() == growth:
        return [Reading(arguments)]
    even = amounts.new_tensor([(total // 2, total - total // 2) for total in growth]).reshape(amounts.shape)
    return [Reading(replace(arguments, args=[x, even, *rest]), "each axis is padded evenly", Guess())]


_MIRROR = TORCH["pad"].derive(
    lambda x, paddings, mode="REFLECT": pad_by_axis(x, paddings, mode), restore=_with_fitting_amounts
)
_ANY_MODE = TORCH["pad"].derive(_last_axis_first, restore=_with_fitting_amounts)


def _modes(arguments: Arguments, _: Outputs) -> list[Attributes]:
    has_value = arguments.get(2, "constant_value") is not None
    return [{"mode": mode} for mode in (["constant"] if has_value else ["reflect", "edge", "circular", "constant"])]


TABLE: Table = {
    "Pad": inferred(TORCH["pad"].derive(pad_by_axis), "paddings", _paddings, complete=False),
    "MirrorPad": guessed(_MIRROR, "mode", "REFLECT", "SYMMETRIC"),
    "PadV3": inferred(_ANY_MODE, "mode", _modes, complete=False),
}
