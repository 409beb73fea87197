"""Values, encoded as a dump holds them."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import Any

import numpy as np

from checker.dump.writer import Stack
from checker.training.recorder.instrument import Instrument
from checker.training.statistics import Pending, Statistics, of_array

_MAX_DEPTH = 12  # a module's argument may be any object, even one that holds itself


class TensorEntry(dict):
    """A tensor as the dump will show it, with what is not yet in the dump."""

    __slots__ = ("pending", "slot", "copy_of_values")
    pending: Pending | None
    slot: str
    copy_of_values: Any

    def finish(self, found: Statistics) -> None:
        convert = bool if self["dtype"].lower().endswith("bool") and found.max is not None else lambda value: value
        self.update(Max=convert(found.max), Min=convert(found.min), Mean=found.mean, Norm=found.norm)
        if found.finite_range:
            self["Min_except_inf_nan"], self["Max_except_inf_nan"] = found.finite_range
        self.pending = None


@dataclass(slots=True, eq=False)
class Record:
    name: str
    parent: str | None = None
    stack: Stack | None = None
    body: dict[str, Any] = field(default_factory=dict)
    tensors: list[TensorEntry] = field(default_factory=list)  # each one in the body, once


class Encoder:
    def __init__(self, instrument: Instrument, copy: Callable[[Any], Any] | None) -> None:
        self._instrument = instrument
        self._tensor_type = instrument.framework.tensor_type
        self._copy = copy
        self._numbers = count()
        self._numbered: dict[int, tuple[Callable[[], Any], int]] = {}
        self._statistics: dict[int, tuple[int, Pending]] = {}  # by number: the version that they describe

    def forget_statistics(self) -> None:
        """After a write in place, which may have reached any tensor through `.data` or a shared buffer."""
        self._statistics.clear()

    def encode(
        self, value: Any, record: Record, slot: str, leaves: list[Any], new: bool = False, depth: int = 0
    ) -> Any:
        """Adds the tensors and arrays in the value to `leaves`. With `new`, they are a call's results."""
        kind = type(value)
        if kind in (int, float, bool, str):
            return {"type": kind.__name__, "value": value}
        if value is None or depth > _MAX_DEPTH:
            return None
        if isinstance(value, (self._tensor_type, np.ndarray)):
            leaves.append(value)
            return self.tensor(value, record, slot, new)
        if (own := self._instrument.encode(value)) is not None:
            return own
        if isinstance(value, (tuple, list)):
            return [self.encode(item, record, f"{slot}.{i}", leaves, new, depth + 1) for i, item in enumerate(value)]
        if members := _members(value):
            return {k: self.encode(item, record, f"{slot}.{k}", leaves, new, depth + 1) for k, item in members.items()}
        return _encode_plain(value)

    def tensor(self, tensor: Any, record: Record, slot: str, new: bool | None = None) -> TensorEntry:
        """`new` is None for a gradient, which gets no number."""
        if isinstance(tensor, np.ndarray):
            entry = TensorEntry(type="numpy.ndarray", dtype=tensor.dtype.name, shape=tensor.shape)
            entry.pending = of_array(tensor)
            entry.copy_of_values = tensor.copy() if self._copy and tensor.dtype.kind in "biufc" else None
        else:
            entry = TensorEntry(self._instrument.describe(tensor))
            if new is None:
                entry.pending = self._instrument.framework.summarise(tensor)
            else:
                entry["tensor_id"] = number = self._number(tensor, new)
                entry.pending = self._summarise(tensor, number)
            entry.copy_of_values = self._copy(tensor) if self._copy else None
        entry.slot = f"{record.name}.{slot}"
        record.tensors.append(entry)
        return entry

    def _number(self, tensor: Any, new: bool) -> int:
        known = self._numbered.get(id(tensor))
        if new or known is None or known[0]() is not tensor:
            reference = self._instrument.reference(tensor) or weakref.ref(tensor)
            known = self._numbered[id(tensor)] = (reference, next(self._numbers))
        return known[1]

    def _summarise(self, tensor: Any, number: int) -> Pending:
        """One call's output is the next one's input, and a module's too."""
        version = self._instrument.settled_version(tensor)
        if version is None:
            return self._instrument.framework.summarise(tensor)
        known = self._statistics.get(number)
        if known is None or known[0] != version:
            known = self._statistics[number] = (version, self._instrument.framework.summarise(tensor))
        return known[1]


def with_tensors(encoded: Any, replacements: Iterator[Any]) -> Any:
    """The structure of an encoded value, with the next replacement for each tensor and null for anything else."""
    if isinstance(encoded, TensorEntry):
        return next(replacements)
    if isinstance(encoded, list):
        items = [with_tensors(item, replacements) for item in encoded]
        return items if any(item is not None for item in items) else None
    if isinstance(encoded, dict):
        members = {key: with_tensors(item, replacements) for key, item in encoded.items()}
        return members if any(item is not None for item in members.values()) else None
    return None


def _members(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {member.name: getattr(value, member.name, None) for member in dataclasses.fields(value)}
    return {}


def _encode_plain(value: Any) -> Any:
    if isinstance(value, slice):
        bounds = [value.start, value.stop, value.step]
        with suppress(TypeError):
            return {"type": "slice", "value": [None if bound is None else operator.index(bound) for bound in bounds]}
    if value is ...:
        return {"type": "ellipsis", "value": "..."}
    if isinstance(value, np.generic) and type(plain := value.item()) in (int, float, bool, str):
        return {"type": type(plain).__name__, "value": plain}
    for kind in (int, float, str):
        if isinstance(value, kind):
            return {"type": kind.__name__, "value": kind(value.value if isinstance(value, Enum) else value)}
    if isinstance(value, range):
        return [{"type": "int", "value": item} for item in value]
    # msprobe writes null, which a replay would take for None.
    return {"type": f"{type(value).__module__}.{type(value).__qualname__}", "value": None}
