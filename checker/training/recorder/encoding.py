"""Values, encoded as a dump holds them."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import Any

import numpy as np

from checker.dump.writer import Stack
from checker.frameworks.statistics import Pending, Statistics, of_array
from checker.training.recorder.instrument import Instrument

_MAX_DEPTH = 12  # a module's argument may be any object, even one that holds itself


class TensorEntry(dict):
    """A tensor as the dump will show it, with what is not yet in the dump."""

    __slots__ = ("copy_of_values", "pending", "slot")
    pending: Pending | None
    slot: str  # what its file is named after
    copy_of_values: Any

    def finish(self, found: Statistics) -> None:
        self.update(Max=found.max, Min=found.min, Mean=found.mean, Norm=found.norm)
        if found.max is not None and self["dtype"].endswith(("bool", "Bool")):
            self.update(Max=bool(found.max), Min=bool(found.min))
        if found.finite_range:
            self["Min_except_inf_nan"], self["Max_except_inf_nan"] = found.finite_range
        self.pending = None


@dataclass(slots=True, eq=False)
class EncodedRecord:
    name: str
    parent: str | None = None
    stack: Stack | None = None
    body: dict[str, Any] = field(default_factory=dict)
    tensors: list[TensorEntry] = field(default_factory=list)  # each one in the body, once
    source: tuple[Any, Pending | None] | None = None  # while results are encoded: what they may be views of


@dataclass(slots=True)
class _Known:
    reference: Callable[[], Any]
    number: int = 0
    version: Any = None  # of the tensor that the next three describe
    description: Any = None
    pending: Pending | None = None
    entry: TensorEntry | None = None


class Encoder:
    def __init__(
        self, instrument: Instrument, take: Callable[[TensorEntry, Any, TensorEntry | None], None] | None
    ) -> None:
        """`take` is given each tensor, to save or copy its values."""
        self._instrument = instrument
        self._tensor_type = instrument.framework.tensor_type
        self._take = take
        self._numbers = count(1)
        self._known: dict[int, _Known] = {}  # by the tensor's id
        self._writes = 0

    def forget_statistics(self) -> None:
        """After a write in place, which may have reached any tensor through `.data` or a shared buffer."""
        self._writes += 1

    def encode(
        self, value: Any, record: EncodedRecord, slot: str, leaves: list[Any], new: bool = False, depth: int = 0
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

    def tensor(self, tensor: Any, record: EncodedRecord, slot: str, new: bool | None = None) -> TensorEntry:
        """`new` is None for a gradient, which gets no number."""
        if isinstance(tensor, np.ndarray):
            entry = TensorEntry(type="numpy.ndarray", dtype=tensor.dtype.name, shape=list(tensor.shape))
            entry.pending, twin = of_array(tensor), None
        else:
            entry, twin = self._entry(tensor := self._instrument.unwrap(tensor), record, new)
        entry.copy_of_values = None
        record.tensors.append(entry)
        if self._take:
            entry.slot = f"{record.name}.{slot}"
            self._take(entry, tensor, twin)
        return entry

    def _entry(self, tensor: Any, record: EncodedRecord, new: bool | None) -> tuple[TensorEntry, TensorEntry | None]:
        """Also gives an earlier entry of the same values: one call's output is the next one's input, and a module's."""
        instrument = self._instrument
        known = self._known.get(id(tensor))
        if known is None or known.reference() is not tensor:
            known = self._known[id(tensor)] = _Known(instrument.reference(tensor) or weakref.ref(tensor))
        version = instrument.settled_version(tensor, is_gradient=new is None)
        if version is None or known.version != (self._writes, version):
            known.version, known.description = (self._writes, version), instrument.describe(tensor)
            known.entry = None
            if record.source and instrument.same_elements(tensor, record.source[0]):
                known.pending = record.source[1]
            else:
                known.pending = instrument.framework.summarise(tensor)
        entry = TensorEntry(known.description)
        entry.pending = known.pending
        if new is not None:
            if new or not known.number:
                known.number = next(self._numbers)
            entry["tensor_id"] = known.number
        twin, known.entry = known.entry, entry
        return entry, twin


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
