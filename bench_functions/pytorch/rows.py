"""Builds groups of rows that share their facts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table


class Rows:
    """Binds names to the first namespace that has them. A name that this version of torch lacks gets no row."""

    def __init__(self, *namespaces: Any) -> None:
        self.namespaces = namespaces
        self.exact = partial(self, kind=Kind.EXACT)
        self.pointwise = partial(self, kind=Kind.POINTWISE)
        self.rowwise = partial(self, kind=Kind.ROWWISE)
        self.summing = partial(self, kind=Kind.SUMMING)
        # One kernel with a wide accumulator. The others are chains of kernels, or work from their own rounded output.
        self.normalising = partial(self, kind=Kind.ROWWISE, composite=True)
        self.accumulating = partial(self, kind=Kind.SUMMING, composite=True)
        self.ranking = partial(self, kind=Kind.RANKING)

    def __call__(self, names: str, kind: Kind, **facts: Any) -> Table:
        return {
            name: Api(getattr(namespace, name), kind, **facts)
            for name in names.split()
            for namespace in reversed(self.namespaces)
            if callable(getattr(namespace, name, None))
        }


class Switch:
    """An `Api.restore` for an argument that changes a row's facts, as `rounding_mode` does."""

    def __init__(self, applies: Callable[[Arguments], Any], row: Api, facts: dict[str, Any]) -> None:
        self.applies, self.row, self.facts = applies, row, facts

    def __call__(self, arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
        return [Reading(arguments, api=replace(self.row, **self.facts) if self.applies(arguments) else None)]


def switched(table: Table, applies: Callable[[Arguments], Any], **facts: Any) -> Table:
    return {name: replace(row, restore=Switch(applies, row, facts)) for name, row in table.items()}


def derive(row: Api, **changes: Any) -> Api:
    """`dataclasses.replace` that also reaches the row which a `Switch` turns to."""
    if isinstance(row.restore, Switch) and "restore" not in changes:
        changes["restore"] = Switch(row.restore.applies, replace(row.restore.row, **changes), row.restore.facts)
    return replace(row, **changes)
