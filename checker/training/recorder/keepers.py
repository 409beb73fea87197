"""Decides which records reach the dump, and writes them."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from checker.dump.writer import DumpWriter, file_name
from checker.errors import OutputError
from checker.training.recorder.encoding import Record
from checker.training.recorder.instrument import Instrument

if TYPE_CHECKING:
    from checker.training.recorder.taps import Tap

FLUSH_RECORDS = 1000


class Keeper:
    """Keeps every record of one step. The dump's folder is made when the first call has been seen."""

    def __init__(
        self, instrument: Instrument, open_dump: Callable[[], DumpWriter], selects: Callable[[str], bool], tensors: bool
    ) -> None:
        self.instrument = instrument
        self.wants = selects
        self.copy: Callable[[Any], Any] | None = partial(instrument.copy, to_host=True) if tensors else None
        self._open_dump = open_dump
        self._records: list[Record] = []
        self._parents: dict[str, str | None] = {}
        self._seen = False

    @cached_property
    def writer(self) -> DumpWriter:
        return self._open_dump()

    def add_parent(self, name: str, parent: str | None) -> None:
        self._parents[name] = parent

    def add_forward(self, record: Record, tap: "Tap | None") -> None:
        """With a tap, a backward record may follow."""
        self.keep(record)

    def add_backward(self, record: Record, forward: Record) -> None:
        self.keep(record)

    def keep(self, record: Record) -> None:
        self._seen = True
        if self.copy:
            save_tensors(self.instrument, record, self.writer)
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


def finish_statistics(instrument: Instrument, records: list[Record]) -> None:
    entries = [entry for record in records for entry in record.tensors if entry.pending is not None]
    with instrument.unobserved():
        found = instrument.framework.fetch([entry.pending for entry in entries])  # type: ignore[misc]
    for entry, statistics in zip(entries, found, strict=True):
        entry.finish(statistics)


def save_tensors(instrument: Instrument, record: Record, writer: DumpWriter) -> None:
    for entry in record.tensors:
        if entry.copy_of_values is not None:
            entry["data_name"] = name = file_name(entry.slot, instrument.suffix)
            try:
                instrument.save(entry.copy_of_values, writer.tensor_folder / name)
            except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
                raise OutputError(f"cannot write {writer.tensor_folder / name}: {error}") from error
            entry.copy_of_values = None


def write_records(instrument: Instrument, records: list[Record], writer: DumpWriter, parents: dict) -> None:
    finish_statistics(instrument, records)
    try:
        writer.write(
            {record.name: record.body for record in records},
            {record.name: record.stack for record in records if record.stack},
            parents | {record.name: record.parent for record in records},
        )
    except OSError as error:
        raise OutputError(f"cannot write the dump in {writer.folder}: {error.strerror}") from error
