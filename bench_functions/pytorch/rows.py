"""Builds groups of rows that share their facts."""

from collections.abc import Callable, Sequence
from typing import Any

from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table


def rows(namespaces: Sequence[Any], names: str, kind: Kind, **facts: Any) -> Table:
    """A row for each name, bound to the first namespace that has it. One that this torch lacks gets none."""
    table = {}
    for name in names.split():
        for namespace in namespaces:
            if hasattr(namespace, name):
                table[name] = Api(getattr(namespace, name), kind, **facts)
                break
    return table


def switch(applies: Callable[[Arguments], Any], row: Api) -> Callable[[Arguments, Sequence[Recorded]], list[Reading]]:
    """An `Api.restore` for an argument that changes the facts, as `rounding_mode` does."""
    return lambda arguments, _: [Reading(arguments, api=row if applies(arguments) else None)]
