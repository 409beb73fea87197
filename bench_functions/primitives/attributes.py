"""A Primitive's attributes, which msprobe does not record, are inferred from the shapes of its outputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor

from bench_functions.api import Api, Arguments, Reading, Recorded, Unsupported
from bench_functions.arguments import tensors

Attributes = dict[str, Any]
Outputs = Sequence[Recorded]
# Given a call's arguments and its recorded outputs, the attributes that may have led to them, the likeliest first.
Guess = Callable[[Arguments, Outputs], Iterable[Attributes]]
MOST_READINGS = 24


def bound(row: Api, bind: Callable[..., Sequence[Any]]) -> Api:
    """A function's row for a Primitive. `bind` turns the Primitive's call into the function's arguments."""

    def hook(function: Any) -> Any:
        return function and (lambda given, more: function(Arguments(list(bind(*given.args, **given.kwargs))), more))

    return replace(
        row,
        reference=lambda *args, **kwargs: row.reference(*bind(*args, **kwargs)),
        constrain=hook(row.constrain),
        canonical=hook(row.canonical),
        restore=None,
    )


def _fits(row: Api, arguments: Arguments, recorded: Outputs) -> bool:
    args = arguments.args
    if len({x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()}) > 1:  # mixed precision
        args = [x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
    try:
        outputs = row.reference(*args, **arguments.kwargs)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return False
    return [output.shape for output in tensors(outputs)] == [output.shape for output in recorded]


def inferred(
    row: Api, names: str, guess: Guess, complete: bool | Callable[[list[Attributes]], bool] = True, tried: bool = False
) -> Api:
    """Restores the attributes `names`, unless the dump has them.

    `complete`: the guesses hold every possibility, so an output that matches none of them is wrong.
    `tried`: each guess is run, and kept if it gives the recorded shapes.
    """

    def readings(arguments: Arguments, recorded: Outputs) -> Sequence[Reading]:
        return row.restore(arguments, recorded) if row.restore else [Reading(arguments)]

    def restore(arguments: Arguments, recorded: Outputs) -> Sequence[Reading]:
        if arguments.kwargs.keys() & names.split():
            return readings(arguments, recorded)
        if not recorded:
            raise Unsupported("the dump has neither this Primitive's attributes nor an output to infer them from")

        def given(attributes: Attributes) -> Arguments:
            return Arguments(list(arguments.args), arguments.kwargs | attributes)

        fitting = (x for x in guess(arguments, recorded) if not tried or _fits(row, given(x), recorded))
        guesses = list(islice(fitting, MOST_READINGS))
        found = []
        for attributes in guesses:
            text = ", ".join(f"{name}={value!r}" for name, value in attributes.items())
            for reading in readings(given(attributes), recorded):
                note = "; ".join(filter(None, [f"attributes inferred: {text}", reading.note]))
                found.append(replace(reading, note=note, certain=False))
        if not found or not (complete if isinstance(complete, bool) else complete(guesses)):
            return found
        # Each alone is a guess, so a replay stops at the first. If all fail, the likeliest is held to be right.
        return [*found[: len(found) * (len(found) > 1)], replace(found[0], certain=True)]

    return replace(row, restore=restore)


def each(name: str, *values: Any) -> Guess:
    return lambda *_: ({name: value} for value in values)


def guessed(row: Api, name: str, *values: Any, complete: bool = False, tried: bool = False) -> Api:
    """For one attribute with a few usual values."""
    return inferred(row, name, each(name, *values), complete, tried)
