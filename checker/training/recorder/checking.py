"""`check=True`: judges calls while the step runs, and keeps only those that fail.

A call's tensors wait in shared memory until its gradients have come. The runner's workers then judge it there, as they
would a dump's, while the step goes on.
"""

import math
import os
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from checker.devices.host import usable_cores
from checker.dump.model import Dump
from checker.dump.reader import Records, read_dump
from checker.dump.shared_memory import Region, SharedMemory
from checker.dump.writer import file_name
from checker.errors import OptionError
from checker.judge.confirm import JudgeTask
from checker.options import Options
from checker.pipeline import bench_versions, rows_of, run_tasks, write_results
from checker.plan.merging import plan_cases
from checker.records import CaseResult, Row, Run, SkipReason, Verdict
from checker.reports.baseline import read_baseline
from checker.reports.folder import results_folder
from checker.reports.terminal import format_summary
from checker.training.recorder.encoding import EncodedRecord, TensorEntry
from checker.training.recorder.keepers import BufferingKeeper, finish_statistics, save_values
from checker.workers.pool import WorkerPool

BATCH_BYTES = 32 << 20
BATCH_CALLS = 256
KEPT_PER_API = 3  # further failures of an API keep their statistics only
_MOST_WORKERS = 8  # further cores give their threads
_REFILL_SHARE = 0.9  # of `max_held` stays after making room, so that not every call has to


class Checks:
    """The workers and the verdicts of a whole recording."""

    def __init__(self, root: Path, framework: str, max_held: float | None, settings: dict[str, Any]) -> None:
        if max_held is not None and not 0 <= max_held < math.inf:
            raise OptionError(f"max_held must be a number of GiB from 0, not {max_held!r}")
        self.root, self.framework = root, framework
        self.options = Options(**settings)
        if self.options.baseline:
            read_baseline(self.options.baseline)
        self._ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # they share this host
        self._available = psutil.virtual_memory().available / self._ranks
        self.max_held = self._available / 4 if max_held is None else max_held * 2**30
        self.rows: dict[str, list[Row]] = {}  # by the step's folder
        self.failures: dict[str, Path] = {}  # the dumps that hold some, by the step's folder
        self.kept: Counter[tuple[str, str]] = Counter()
        self._workers = ExitStack()

    def start(self) -> None:
        self._started = time.monotonic()
        cores = max(1, usable_cores() // self._ranks)
        workers = self.options.workers or min(_MOST_WORKERS, cores)
        memory = self.options.max_memory or self._available / 2 / 2**30
        self.memory = self._workers.enter_context(closing(SharedMemory()))
        self._judging = self._workers.enter_context(ThreadPoolExecutor(workers, "apicheck"))
        self._pool = self._workers.enter_context(WorkerPool(workers, None, memory, cores))
        self._pool.start_imports(None)

    def keeper(self, *args: Any) -> "CheckingKeeper":
        return CheckingKeeper(self, *args)

    def submit(self, calls: list[list[EncodedRecord]]) -> Future[list[Row]]:
        """From the records of each call. Their tensors must be kept until the rows have come."""
        read = Records()
        for record in (record for records in calls for record in records):
            read.add(record.name, record.body)
        dump = Dump(self.root / "dump.json", "", self.framework, "tensor", "L1", None, None, "", read.calls, [], True)
        regions = {
            _call(records[0]): {entry["data_name"]: entry.copy_of_values.region for entry in _copied(records)}
            for records in calls
        }
        return self._judging.submit(self._judge, dump, regions)

    def _judge(self, dump: Dump, regions: dict[str, dict[str, Region]]) -> list[Row]:
        """No device is opened: the training has it."""
        plan = plan_cases([dump], self.options)
        for case in plan.cases:
            case.regions = regions.get(case.call.name)
        skip = Verdict.skip(SkipReason.NEEDS_REPLAY, "its tensors cannot be copied, as a sharded or sparse one cannot")
        judged = {n: CaseResult(skip, skip if case.has_backward else None) for n, case in enumerate(plan.cases)}
        real = [number for number, case in enumerate(plan.cases) if not case.replay]
        for index, result in run_tasks(self._pool, [JudgeTask(plan.cases[n], self.options, None) for n in real], None):
            judged[real[index]] = result
        return list(rows_of([dump], plan, judged, {}))

    def finish(self, out: Path) -> Run | None:
        with self._workers:
            if not self.rows:
                return None
            label = "{}/" if len(self.rows) > 1 else ""
            rows = [replace(row, name=label.format(step) + row.name) for step in self.rows for row in self.rows[step]]
            with results_folder(out, "run") as (folder, timestamp):
                name, versions = self.root.name, bench_versions()
                run = Run(name, self.framework, self.options, None, versions, rows, len(rows), 0.0, folder, timestamp)
                summary = write_results(run, list(self._findings(label)), self._pool, self._started)
                print(format_summary(summary), file=sys.stderr)
            return run

    def _findings(self, label: str) -> Iterator[tuple[JudgeTask, CaseResult]]:
        for step, path in self.failures.items():
            results = {row.name: row.result for row in self.rows.get(step, ())}
            for case in plan_cases([read_dump(path, label.format(step))], self.options).cases:
                result = results.get(case.call.name)
                if result and result.status.is_finding and not case.replay:
                    yield JudgeTask(case, self.options, None), result


@dataclass(slots=True)
class _Held:
    records: list[EncodedRecord]
    size: int
    tap: Callable[[], object | None]


class CheckingKeeper(BufferingKeeper):
    def __init__(self, checks: Checks, *args: Any) -> None:
        super().__init__(*args)
        self._checks = checks
        self._held: dict[str, _Held] = {}  # by the forward record's name, oldest first
        self._held_bytes = 0
        self._batch: list[_Held] = []
        self._judging: deque[tuple[list[_Held], Future[list[Row]]]] = deque()  # batches, oldest first
        self._released_bytes = 0  # of those, and of the batch that is being filled
        self._rows: dict[str, Row | None] = {}  # in the order of the calls
        self._let_go: list[str] = []  # calls whose gradients came after their inputs had been dropped

    def _take(self, entry: TensorEntry, tensor: Any) -> None:
        entry.copy_of_values = self.instrument.share(tensor, self._checks.memory)

    def add_forward(self, record: EncodedRecord, tap: object | None) -> None:
        self._rows[_call(record)] = None
        held = _Held([record], _size(record), weakref.ref(tap) if tap else lambda: None)
        if tap is None:
            self._release(held)
            return
        self._held[record.name] = held
        self._held_bytes += held.size
        if self._held_bytes > self._checks.max_held:
            # A tap ends with its graph, and then no gradient can come.
            for name in sorted(self._held, key=lambda name: self._held[name].tap() is not None):
                if self._held_bytes <= _REFILL_SHARE * self._checks.max_held:
                    break
                self._release(self._unhold(name))
        self._collect()

    def add_backward(self, record: EncodedRecord, forward: EncodedRecord) -> None:
        if forward.name not in self._held:
            self._let_go.append(_call(record))
            return
        held = self._unhold(forward.name)
        held.records.append(record)
        held.size += _size(record)
        self._release(held)

    def close(self) -> None:
        for name in list(self._held):
            self._release(self._unhold(name))
        self._submit_batch()
        while self._judging:
            self._finish_oldest()
        limit = f"its inputs did not fit in max_held ({self._checks.max_held / 2**30:.3g} GiB) until its gradients came"
        for name in self._let_go:
            if row := self._rows[name]:
                row.result = replace(row.result, backward=Verdict.skip(SkipReason.RESOURCES, limit))
        if self._rows:
            self._checks.rows[self.writer.folder.parent.name] = [row for row in self._rows.values() if row]
            self._flush()

    def _unhold(self, name: str) -> _Held:
        self._held_bytes -= self._held[name].size
        return self._held.pop(name)

    def _release(self, held: _Held) -> None:
        self._batch.append(held)
        self._released_bytes += held.size
        if len(self._batch) >= BATCH_CALLS or sum(held.size for held in self._batch) >= BATCH_BYTES:
            self._submit_batch()
        self._collect()

    def _submit_batch(self) -> None:
        batch, self._batch = self._batch, []
        if not batch:
            return
        records = [record for held in batch for record in held.records]
        finish_statistics(self.instrument, records)
        for entry in _copied(records):
            entry["data_name"] = file_name(entry.slot, self.instrument.suffix)
        self._judging.append((batch, rows := self._checks.submit([held.records for held in batch])))
        # A large step on the CPU has no core to spare: its threads would spin while one of them waits for a turn.
        is_large = sum(held.size for held in batch) >= BATCH_BYTES
        if is_large and all(entry.get("device") == "cpu" for entry in _copied(records)):
            wait([rows])

    def _collect(self) -> None:
        """The step waits for the workers only while the tensors take more than `max_held`."""
        while self._judging:
            is_full = self._held_bytes + self._released_bytes > self._checks.max_held
            if not (is_full or self._judging[0][1].done()):
                return
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        batch, rows = self._judging.popleft()
        self._released_bytes -= sum(held.size for held in batch)
        for held, row in zip(batch, rows.result(), strict=True):
            self._rows[_call(held.records[0])] = row
            if row.result.status.is_finding or "output" not in held.records[0].body:
                self._keep_failure(held.records, row)
            for entry in _copied(held.records):
                entry.copy_of_values = None

    def _keep_failure(self, records: list[EncodedRecord], row: Row) -> None:
        kind = row.api, row.result.status.value
        self._checks.kept[kind] += 1
        for entry in _copied(records):
            del entry["data_name"]
            lease, entry.copy_of_values = entry.copy_of_values, None
            if self._checks.kept[kind] <= KEPT_PER_API:
                with self.instrument.unobserved():
                    values = self.instrument.shared_values(lease.region, entry["shape"])
                    save_values(self.instrument, entry, values, self.writer)
        self._checks.failures[self.writer.folder.parent.name] = self.writer.folder / "dump.json"
        self._records += records
        self._flush()


def _call(record: EncodedRecord) -> str:
    return record.name.rpartition(".")[0]


def _copied(records: list[EncodedRecord]) -> list[TensorEntry]:
    return [entry for record in records for entry in record.tensors if entry.copy_of_values is not None]


def _size(record: EncodedRecord) -> int:
    return sum(entry.copy_of_values.nbytes for entry in _copied([record]))
