"""Values, encoded as a dump holds them."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from checker.dump.names import MODULE_PREFIXES
from checker.dump.writer import Stack
from checker.frameworks.statistics import Pending, Statistics, of_array
from checker.training.recorder.instrument import Inside, Instrument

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
    inside: Inside | None = None  # of a composite call


@dataclass(slots=True)
class _Known:
    reference: Callable[[], Any]
    number: int = 0
    version: Any = None  # of the tensor that the rest describes
    writes: int = 0  # how many the encoder had been told of by then
    seal: Any = None
    description: Any = None
    pending: Pending | None = None
    entry: TensorEntry | None = None
    record: str = ""  # the name of the one that holds the entry
    is_settled: bool = False  # extensions fill buffers without a trace, but not tensors that autograd tracks
    is_fresh: bool = False  # a call has made it, and none has taken it yet


class Change(NamedTuple):
    """A tensor holds other values than in its last record, though the framework has not written to it."""

    before: TensorEntry
    after: TensorEntry
    earlier: str  # the names of the two records
    later: str
    is_unexpected: bool  # it is no buffer, which an extension may fill


class Encoder:
    def __init__(
        self,
        instrument: Instrument,
        take: Callable[[TensorEntry, Any, TensorEntry | None], None] | None,
        on_change: Callable[[Change], None],
        checksums: bool = False,
    ) -> None:
        """`take` is given each tensor, to save or copy its values."""
        self._instrument = instrument
        self._tensor_type = instrument.framework.tensor_type
        self._take, self._on_change, self._checksums = take, on_change, checksums
        self._keeps_values = checksums or take is not None  # and so waits for the device anyway
        self._numbers = count(1)
        self._known: dict[int, _Known] = {}  # by the tensor's id
        self._writes = 0

    def knows(self, tensor: Any) -> bool:
        known = self._known.get(id(tensor))
        return known is not None and known.reference() is tensor

    def has_changed(self, tensor: Any) -> bool:
        """Since its last record, and without the framework's knowledge."""
        known = self._known[id(tensor)] if self.knows(tensor) else None
        if known is None or known.seal is None or known.writes != self._writes:
            return False
        is_untouched = known.version == self._instrument.version(tensor)
        return is_untouched and known.seal != self._instrument.seal(tensor, self._keeps_values)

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
        version, is_settled = instrument.version(tensor), new is None or getattr(tensor, "requires_grad", False)
        has_its_version = version is not None and known.version == version
        is_untouched = has_its_version and known.writes == self._writes
        source = record.source if record.source and instrument.same_elements(tensor, record.source[0]) else None
        seal = self._seal_of(source[0]) if source else None  # a view of all its source's memory has that one's
        if seal is None and version is not None:
            seal = instrument.seal(tensor, self._keeps_values)
        is_sealed = seal is not None and known.seal is not None
        is_changed = is_untouched and is_sealed and seal != known.seal
        if is_sealed:  # a seal may miss another order of the same values, which only statistics do not depend on
            is_same = seal == known.seal and (is_untouched or (has_its_version and not self._keeps_values))
        else:
            is_same = is_untouched and is_settled and known.is_settled
        before = known.entry
        if not is_same or is_settled != known.is_settled:
            known.description = instrument.describe(tensor)
            if self._checksums:
                known.description["md5"] = instrument.checksum(tensor)
        if not is_same:
            known.pending = source[1] if source else instrument.framework.summarise(tensor)
        entry = TensorEntry(known.description)
        entry.pending = known.pending
        if new is not None:
            if new or not known.number:
                known.number = next(self._numbers)
            entry["tensor_id"] = known.number
        if is_changed and before is not None and not new:
            is_unexpected = known.is_settled or (known.is_fresh and not instrument.is_view(tensor))
            self._on_change(Change(before, entry, known.record, record.name, is_unexpected))
        known.version, known.writes, known.seal = version, self._writes, seal
        known.entry, known.record, known.is_settled = entry, record.name, is_settled
        known.is_fresh = bool(new) or (known.is_fresh and is_same and record.name.startswith(MODULE_PREFIXES))
        return entry, before if is_same else None

    def _seal_of(self, tensor: Any) -> Any:
        return self._known[id(tensor)].seal if self.knows(tensor) else None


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
