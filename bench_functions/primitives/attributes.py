"""A Primitive's attributes, which msprobe does not record, are inferred from the shapes of its outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor

from bench_functions.api import Api, Arguments, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import tensors
from bench_functions.canonical import only
from bench_functions.guesses import Guess
from bench_functions.kernel_inputs import kernel_attributes

Attributes = dict[str, Any]
Outputs = Sequence[Recorded]
# Given a call's arguments and its recorded outputs, the attributes that may have led to them, the likeliest first.
Candidates = Callable[[Arguments, Outputs], Iterable[Attributes]]
MOST_GUESSES = 64  # each costs a run of the bench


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
    row: Api,
    names: str,
    candidates: Candidates,
    *,
    complete: bool | Callable[[Attributes], bool] = True,
    telling: bool = False,
    tried: bool = False,
    unlikely: Callable[[Attributes], bool] = lambda _: False,
) -> Api:
    """Restores the attributes `names`, unless the dump has them.

    `complete` and `telling` are those of `Guess`; `complete` may depend on the likeliest attributes.
    `tried`: each candidate is run, and kept if it gives the recorded shapes.
    """

    def restore(arguments: Arguments, recorded: Outputs) -> Iterator[Reading]:
        if arguments.kwargs.keys() & names.split():
            yield from row.readings(arguments, recorded)
            return
        if not recorded:
            raise Unsupported("the dump has neither this Primitive's attributes nor an output to infer them from")

        def given(attributes: Attributes) -> Arguments:
            return Arguments(list(arguments.args), arguments.kwargs | attributes)

        fitting = (x for x in candidates(arguments, recorded) if not tried or _fits(row, given(x), recorded))
        for rank, attributes in enumerate(islice(fitting, MOST_GUESSES)):
            if rank == 0:
                holds_all = complete(attributes) if callable(complete) else complete
            text = ", ".join(f"{name}={value!r}" for name, value in attributes.items())
            for reading in row.readings(given(attributes), recorded):
                note = "; ".join(filter(None, [f"attributes inferred: {text}", reading.note]))
                guess = Guess(rank, holds_all and (reading.guess is None or reading.guess.complete), telling)
                yield replace(reading, note=note, guess=guess, unlikely=unlikely(attributes))

    return row.derive(restore=restore)


def guessed(row: Api, name: str, *values: Any, complete: bool = False, **how: Any) -> Api:
    """For one attribute with a few usual values."""
    return inferred(row, name, lambda *_: ({name: value} for value in values), complete=complete, **how)


def of_graphs(table: Table) -> Table:
    """Rows of gradient kernels. A graph's dump has their attributes, so nothing is guessed.

    It has an empty tensor in the place of a gradient that nothing reads, which the kernel need not have written.
    """

    def needing(row: Api, names: list[str]) -> Api:
        def restore(arguments: Arguments, recorded: Outputs) -> Iterable[Reading]:
            if lost := [name for name in names if name not in arguments.kwargs]:
                raise Unsupported(f"the dump does not hold this Primitive's {', '.join(lost)}")
            readings = row.readings(arguments, recorded)
            if len(recorded) < 2 or all(output.shape != (0,) for output in recorded):
                return readings
            read = only(*(at for at, output in enumerate(recorded) if output.shape != (0,)))

            def canonical(call: Arguments, outputs: list[Any]) -> list[Any]:
                return read(call, row.canonical(call, outputs) if row.canonical else outputs)

            return [replace(each, api=(each.api or row).derive(canonical=canonical)) for each in readings]

        return row.derive(restore=restore)

    return {name: needing(row, kernel_attributes(name)) for name, row in table.items()}
