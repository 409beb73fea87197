"""What one step has measured, kept on the device until one transfer fetches it all."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from checker.frameworks.base import Framework
from checker.frameworks.statistics import OnDevice, Statistics
from checker.training.monitor.config import Config

Figures = dict[str, float]
Reader = Callable[[Sequence[float]], Figures]


class Key(NamedTuple):
    order: int  # of measuring, within the step
    kind: str
    name: str  # {chunk}:{path}
    micro_step: int | None


StepRows = list[tuple[Key, Figures]]


class _Vector(OnDevice):
    def read(self, values: Sequence[float]) -> Any:
        return values


class Measurements:
    """Its methods are called under `Framework.quietly`."""

    def __init__(self, framework: Framework, config: Config) -> None:
        self.framework, self.config = framework, config
        self._orders = itertools.count()
        self._pending: list[tuple[Key, Any, Callable[[Any], Figures]]] = []
        self.dropped: set[Key] = set()  # those that a later micro-batch has made obsolete
        self.is_asynchronous = False

    def key(self, kind: str, name: str, micro_step: int | None = None) -> Key:
        return Key(next(self._orders), kind, name, micro_step)

    def add(self, key: Key, tensor: Any) -> None:
        """The tensor's statistics as it is now."""
        zeros_below = self.config.eps if "zeros" in self.config.ops else None
        self._pending.append((key, self.framework.summarise(tensor, zeros_below), _values))

    def add_all(self, items: Iterable[tuple[Key, Any]]) -> None:
        for key, tensor in items:
            if tensor is not None:
                self.add(key, tensor)

    def add_vector(self, key: Key, vector: Any, read: Reader) -> None:
        self._pending.append((key, _Vector(0, vector), read))

    def start_transfer(self) -> None:
        """After this nothing is added."""

    def rows(self) -> StepRows:
        return sorted(row for row in self._fetch() if row[1] and row[0] not in self.dropped)

    def _fetch(self) -> StepRows:
        fetched = self.framework.fetch([pending for _, pending, _ in self._pending])
        return [(key, read(found)) for (key, _, read), found in zip(self._pending, fetched, strict=True)]


def _values(found: Statistics) -> Figures:
    if found.min is None or found.max is None or found.mean is None or found.norm is None:
        return {}
    zeros = (found.zeros or 0) / found.count
    return {
        "min": found.min,
        "max": found.max,
        "mean": found.mean,
        "norm": found.norm,
        "zeros": zeros,
        "nans": found.nans,
    }
