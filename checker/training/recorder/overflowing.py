"""The task `overflow_check`: keeps the first records that `apicheck overflow` would report, with their tensors."""

from dataclasses import dataclass
from typing import Any

from checker.analysis import timeline
from checker.analysis.overflow.search import OverflowSearch
from checker.dump.reader import Records
from checker.training.recorder.encoding import EncodedRecord
from checker.training.recorder.keepers import BufferingKeeper, finish_statistics, save_copies


@dataclass
class Quota:
    """How many more records a recording may keep."""

    left: float


class OverflowKeeper(BufferingKeeper):
    to_host = False  # most copies are dropped at once

    def __init__(self, quota: Quota, *args: Any) -> None:
        super().__init__(*args)
        self._quota = quota
        self._search = OverflowSearch()
        self._kept: set[str] = set()
        selects = self.wants
        self.wants = lambda api, number: quota.left > 0 and selects(api, number)

    def add_forward(self, record: EncodedRecord, tap: object | None) -> None:
        self._consider(record, None)

    def add_backward(self, record: EncodedRecord, forward: EncodedRecord) -> None:
        self._consider(record, forward)

    def _consider(self, record: EncodedRecord, forward: EncodedRecord | None) -> None:
        self._seen = True
        if self._quota.left > 0 and self._overflows(record, forward):
            self._quota.left -= 1
            # A backward record has no arguments and no stack of its own.
            for kept in (forward, record):
                if kept and kept.name not in self._kept:
                    self._kept.add(kept.name)
                    save_copies(self.instrument, kept, self.writer)
                    self.keep(kept)
            self._flush()
        for entry in record.tensors:
            entry.copy_of_values = None

    def _overflows(self, record: EncodedRecord, forward: EncodedRecord | None) -> bool:
        finish_statistics(self.instrument, [record])
        read = Records()
        for part in filter(None, (forward, record)):
            read.add(part.name, part.body)
        call = (read.calls or read.modules)[-1]
        return self._search.add(timeline.Record(call, forward is not None, bool(read.modules), 0)) is not None
