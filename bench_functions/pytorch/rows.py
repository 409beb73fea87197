"""Builds groups of rows that share their facts."""

from functools import partial
from typing import Any

from bench_functions.api import Api, Kind, Table
from bench_functions.corrections import corrected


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
            name: corrected(name, Api(getattr(namespace, name), kind, **facts))
            for name in names.split()
            for namespace in reversed(self.namespaces)
            if callable(getattr(namespace, name, None))
        }
