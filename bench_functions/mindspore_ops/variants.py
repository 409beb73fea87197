"""Rows for names that stand for more than one function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from bench_functions.api import Api, Arguments, Reading, Recorded
from bench_functions.arguments import INPUT, tensors
from bench_functions.pytorch.rows import derive


def _readings(row: Api, arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
    return [replace(reading, api=reading.api or row) for reading in row.readings(arguments, recorded)]


def overloaded(applies: Callable[[Arguments], Any], row: Api, otherwise: Api) -> Api:
    """Two functions under one name, told apart by their arguments."""

    def chosen(arguments: Arguments) -> Api:
        return row if applies(arguments) else otherwise

    return replace(
        row,
        reference=lambda *args, **kwargs: chosen(Arguments(list(args), kwargs)).reference(*args, **kwargs),
        restore=lambda arguments, recorded: _readings(chosen(arguments), arguments, recorded),
    )


def either(on_cpu: Api, other: Api, differs: Callable[[Arguments], Any], note: str) -> Api:
    """Where backends differ, or MindSpore leaves a point open, both meanings are right."""

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        second = [Reading(arguments, note, api=other)] if differs(arguments) else []
        return _readings(on_cpu, arguments, recorded) + second

    return replace(on_cpu, restore=restore)


def with_cpu_quirk(documented: Api, on_cpu: Api, differs: Callable[[Arguments], Any], note: str) -> Api:
    """The CPU's kernel departs from the documentation, and Ascend's is held to it."""

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        quirk = [Reading(arguments, note, api=on_cpu, cpu_only=True)] if differs(arguments) else []
        return _readings(documented, arguments, recorded) + quirk

    return replace(documented, restore=restore)


def in_place(row: Api) -> Api:
    """The result has the tensor's dtype, but for the CPU's arithmetic, which returns a new, promoted tensor."""

    def kept(row: Api) -> Api:
        def reference(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return row.reference(input, *args, **kwargs).to(input.dtype)

        return replace(row, reference=reference, mutates=True)

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        promoted = any(output.dtype != INPUT(arguments).dtype for output in recorded)
        form = partial(replace, mutates=True) if promoted else kept
        return [replace(reading, api=form(reading.api or row)) for reading in _readings(row, arguments, recorded)]

    return replace(kept(row), restore=restore)


def complex_if_recorded(row: Api) -> Api:
    """Of a complex input, some CPU kernels return even the real results in its dtype."""

    def widened(*args: Any, **kwargs: Any) -> Any:
        outputs = tensors(row.reference(*args, **kwargs))
        return tuple(output.to(output.dtype.to_complex()) for output in outputs)

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        is_complex = bool(recorded) and all(output.dtype.is_complex for output in recorded)
        return [Reading(arguments, api=derive(row, reference=widened) if is_complex else None)]

    return derive(row, restore=restore)
