"""Decides which records reach the dump, and writes them."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from checker.dump.writer import DumpWriter, file_name
from checker.errors import OutputError
from checker.reports.folder import output_errors
from checker.training.recorder.encoding import EncodedRecord, TensorEntry
from checker.training.recorder.instrument import Instrument

FLUSH_RECORDS = 1000


class Keeper:
    """Keeps every record of one step. The dump's folder is made when the first call has been seen."""

    def __init__(
        self,
        instrument: Instrument,
        open_dump: Callable[[], DumpWriter],
        selects: Callable[[str, int], bool],  # given a call's API and number
        tensors: bool = True,
        checksums: bool = False,
    ) -> None:
        self.instrument = instrument
        self.wants = selects
        self.saves, self.checksums = tensors, checksums
        self._open_dump = open_dump
        self._records: list[EncodedRecord] = []
        self._parents: dict[str, str | None] = {}
        self._seen = False

    @cached_property
    def writer(self) -> DumpWriter:
        return self._open_dump()

    def take(self, entry: TensorEntry, tensor: Any, twin: TensorEntry | None) -> None:
        """`twin` is an earlier entry of the same values."""
        if twin and self._share(entry, twin):
            return
        is_array = isinstance(tensor, np.ndarray)
        has_values = tensor.dtype.kind in "biufc" if is_array else self.instrument.has_values(tensor)
        if has_values:
            self._take(entry, tensor)

    def _take(self, entry: TensorEntry, tensor: Any) -> None:
        save_values(self.instrument, entry, tensor, self.writer)

    def _share(self, entry: TensorEntry, twin: TensorEntry) -> bool:
        """As a hard link, since msprobe takes a tensor's name from its file's."""
        folder, name = self.writer.tensor_folder, file_name(entry.slot, self.instrument.suffix)
        with suppress(KeyError, OSError):  # not every file system has links
            os.link(f"{folder}/{twin['data_name']}", f"{folder}/{name}")
            entry["data_name"] = name
        return "data_name" in entry

    def discard(self, record: EncodedRecord) -> None:
        for entry in record.tensors:
            entry.copy_of_values = None
            if name := entry.pop("data_name", None):
                (self.writer.tensor_folder / name).unlink()

    def add_parent(self, name: str, parent: str | None) -> None:
        self._parents[name] = parent

    def add_forward(self, record: EncodedRecord, tap: object | None) -> None:
        """A backward record may follow for as long as the tap lives."""
        self.keep(record)

    def add_backward(self, record: EncodedRecord, forward: EncodedRecord) -> None:
        self.keep(record)

    def keep(self, record: EncodedRecord) -> None:
        self._seen = True
        self._records.append(record)
        if len(self._records) >= FLUSH_RECORDS:
            self._flush()

    def close(self) -> None:
        if self._seen:
            self._flush()

    def _flush(self) -> None:
        records, self._records = self._records, []
        parents, self._parents = self._parents, {}
        write_records(self.instrument, records, self.writer, parents)


class BufferingKeeper(Keeper):
    """Holds copies of a call's tensors until it is known whether the call is kept."""

    to_host = True

    def _take(self, entry: TensorEntry, tensor: Any) -> None:
        is_array = isinstance(tensor, np.ndarray)
        entry.copy_of_values = tensor.copy() if is_array else self.instrument.copy(tensor, self.to_host)

    def _share(self, entry: TensorEntry, twin: TensorEntry) -> bool:
        entry.copy_of_values = twin.copy_of_values
        return twin.copy_of_values is not None


def finish_statistics(instrument: Instrument, records: list[EncodedRecord]) -> None:
    entries = [entry for record in records for entry in record.tensors if entry.pending is not None]
    with instrument.unobserved():
        found = instrument.framework.fetch([entry.pending for entry in entries])  # type: ignore[misc]
    for entry, statistics in zip(entries, found, strict=True):
        entry.finish(statistics)


def save_values(instrument: Instrument, entry: TensorEntry, values: Any, writer: DumpWriter) -> None:
    name = file_name(entry.slot, instrument.suffix)
    path = f"{writer.tensor_folder}/{name}"
    try:
        instrument.save(values, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        raise OutputError(f"cannot write {path}: {error}") from error
    entry["data_name"] = name


def save_copies(instrument: Instrument, record: EncodedRecord, writer: DumpWriter) -> None:
    with instrument.unobserved():
        for entry in record.tensors:
            if entry.copy_of_values is not None:
                save_values(instrument, entry, entry.copy_of_values, writer)
                entry.copy_of_values = None


def write_records(instrument: Instrument, records: list[EncodedRecord], writer: DumpWriter, parents: dict) -> None:
    finish_statistics(instrument, records)
    with output_errors(writer.folder):
        writer.write(
            {record.name: record.body for record in records},
            {record.name: record.stack for record in records if record.stack},
            parents | {record.name: record.parent for record in records},
        )
