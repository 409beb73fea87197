"""Rows for names that stand for more than one function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from bench_functions.api import Api, Arguments, Reading, Recorded, Table
from bench_functions.arguments import INPUT, tensors


def _readings(row: Api, arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
    return [replace(reading, api=reading.api or row) for reading in row.readings(arguments, recorded)]


def switched(table: Table, applies: Callable[[Arguments], Any], **facts: Any) -> Table:
    """Rows with an argument that changes their facts, as `rounding_mode` does."""

    def switching(row: Api) -> Api:
        other = row.derive(**facts)
        return row.derive(restore=lambda call, _: [Reading(call, api=other if applies(call) else None)])

    return {name: switching(row) for name, row in table.items()}


def overloaded(applies: Callable[[Arguments], Any], row: Api, otherwise: Api) -> Api:
    """Two functions under one name, told apart by their arguments."""

    def chosen(arguments: Arguments) -> Api:
        return row if applies(arguments) else otherwise

    return row.derive(
        lambda *args, **kwargs: chosen(Arguments(list(args), kwargs)).reference(*args, **kwargs),
        restore=lambda arguments, recorded: _readings(chosen(arguments), arguments, recorded),
    )


def either(usual: Api, other: Api, differs: Callable[[Arguments], Any], note: str, cpu_only: bool = False) -> Api:
    """Where backends differ, or a vendor leaves a point open, both meanings are right.

    `cpu_only`: the other one is how the CPU's kernel departs from the documentation, and Ascend's is held to that.
    """

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        second = [Reading(arguments, note, api=other, cpu_only=cpu_only)] if differs(arguments) else []
        return _readings(usual, arguments, recorded) + second

    return usual.derive(restore=restore)


def in_place(row: Api) -> Api:
    """The result has the tensor's dtype, but for the CPU's arithmetic, which returns a new, promoted tensor."""

    def kept(row: Api) -> Api:
        def reference(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return row.reference(input, *args, **kwargs).to(input.dtype)

        return row.derive(reference, mutates=True)

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        promoted = any(output.dtype != INPUT(arguments).dtype for output in recorded)
        return [
            replace(reading, api=(reading.api or row).derive(mutates=True) if promoted else kept(reading.api or row))
            for reading in row.readings(arguments, recorded)
        ]

    return kept(row).derive(restore=restore)


def complex_if_recorded(row: Api) -> Api:
    """Of a complex input, some CPU kernels return even the real results in its dtype."""

    def all_complex(*args: Any, **kwargs: Any) -> Any:
        outputs = tensors(row.reference(*args, **kwargs))
        return tuple(output.to(output.dtype.to_complex()) for output in outputs)

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        is_complex = bool(recorded) and all(output.dtype.is_complex for output in recorded)
        return [Reading(arguments, api=row.derive(all_complex) if is_complex else None)]

    return row.derive(restore=restore)
