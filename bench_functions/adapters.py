"""Turns a call with a vendor's spelling and values into one that a reference takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import torch

from bench_functions.api import Api, Arguments, Function, Reading, Recorded, Unsupported
from bench_functions.arguments import Arg, is_integer
from bench_functions.signatures import Signature

Result = TypeVar("Result")
Conversion = Callable[[Arguments], None]
_parsed = cache(Signature)


def spelled(function: Callable[..., Result], signature: str) -> Callable[..., Result]:
    """`function` under a vendor's signature. A call that gives an `unsupported` argument is a SKIP.

    An empty list gives none.
    """
    parsed = _parsed(signature)

    def call(*args: Any, **kwargs: Any) -> Result:
        leading, named = parsed.translate(args, kwargs)
        unsupported = {name: named.pop(name) for name in parsed.annotated("unsupported") if name in named}
        if used := sorted(name for name, value in unsupported.items() if not (isinstance(value, tuple) and not value)):
            raise Unsupported(f"the reference does not cover {', '.join(used)}")
        return function(*leading, **named)

    if parsed.takes_any_args:  # the checker looks up where `inplace` and `seed` stand
        call.__wrapped__ = function  # type: ignore[attr-defined]
    return call


def respelled(row: Api, signature: str) -> Api:
    """A whole row under a vendor's signature. All its functions see our names."""
    parsed = _parsed(signature)

    def hook(function: Any) -> Any:
        return function and (lambda call, more: function(Arguments(*parsed.translate(call.args, call.kwargs)), more))

    def restore(call: Arguments, recorded: Sequence[Recorded]) -> Iterator[Reading]:
        """A reading's arguments go on to the device, so they keep their places and get their own names back."""
        theirs = parsed.renamed({name: name for name in call.kwargs})
        for reading in row.readings(Arguments(call.args, parsed.renamed(call.kwargs)), recorded):
            kwargs = {theirs.get(name, name): value for name, value in reading.arguments.kwargs.items()}
            variant = reading.api and respelled(reading.api, signature)
            yield replace(reading, arguments=Arguments(reading.arguments.args, kwargs), api=variant)

    hooks = {"constrain": hook(row.constrain), "canonical": hook(row.canonical), "restore": row.restore and restore}
    return row.derive(spelled(row.reference, signature), **hooks)


def wrapped(row: Api, wrap: Callable[[Function], Function]) -> Api:
    """A row with a wrapper around its reference, and around those of its readings."""

    def restore(call: Arguments, recorded: Sequence[Recorded]) -> Iterator[Reading]:
        for reading in row.readings(call, recorded):
            yield replace(reading, api=reading.api and wrapped(reading.api, wrap))

    return row.derive(wrap(row.reference), restore=row.restore and restore)


def adapted(row: Api, *conversions: Conversion) -> Api:
    """A row whose reference first converts some of its arguments."""

    def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(list(args), kwargs)
        for conversion in conversions:
            conversion(arguments)
        return function(*arguments.args, **arguments.kwargs)

    return wrapped(row, lambda function: partial(call, function))


def converted(convert: Callable[[Any], Any], *which: Arg) -> Conversion:
    def conversion(arguments: Arguments) -> None:
        for argument in which:
            if (value := argument(arguments)) is not None:
                argument.set(arguments, convert(value))

    return conversion


def as_int64(*indices: Arg) -> Conversion:
    """MindSpore takes int32 indices and targets where torch wants int64."""
    return converted(lambda index: index.long() if is_integer(index) else index, *indices)


def detached(*which: Arg) -> Conversion:
    """Running statistics and class weights have no gradient, and torch refuses them if they ask for one."""
    return converted(torch.Tensor.detach, *which)


def tensor_operands(first: Arg, second: Arg, both: bool = False) -> Conversion:
    """Makes a tensor of a number in the first place, and with `both` in the second, keeping the promoted dtype."""

    def conversion(arguments: Arguments) -> None:
        operands = first(arguments), second(arguments)
        device = next((operand.device for operand in operands if torch.is_tensor(operand)), None)
        for argument in (first, second) if both else (first,):
            if not torch.is_tensor(number := argument(arguments)):
                argument.set(arguments, torch.tensor(number, dtype=torch.result_type(*operands), device=device))

    return conversion


DETACHED_WEIGHTS = detached(Arg(None, "weight"), Arg(None, "pos_weight"))
