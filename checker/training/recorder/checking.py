"""`check=True`: judges calls while the step runs, and keeps only those that fail.

A call's tensors wait in host memory until its gradients have come. Finished calls are written as a small dump, which
the runner's workers judge like any other, and which is then deleted.
"""

import math
import os
import sys
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from checker.dump.reader import read_dump
from checker.dump.writer import DumpWriter
from checker.errors import OptionError
from checker.judge.confirm import JudgeTask
from checker.options import Options
from checker.pipeline import bench_versions, rows_of, run_tasks, write_results
from checker.plan.merging import plan_cases
from checker.records import CaseResult, Row, Run, SkipReason, Verdict
from checker.reports.baseline import read_baseline
from checker.reports.folder import results_folder
from checker.reports.terminal import format_summary
from checker.training.recorder.encoding import EncodedRecord
from checker.training.recorder.keepers import BufferingKeeper, save_copies, write_records
from checker.workers.pool import WorkerPool

BATCH_BYTES = 128 << 20
BATCH_CALLS = 256
KEPT_PER_API = 3  # further failures of an API keep their statistics only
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
        workers = self.options.workers or max(1, min(8, (os.cpu_count() or 1) // self._ranks))
        memory = self.options.max_memory or self._available / 2 / 2**30
        self._pool = self._workers.enter_context(WorkerPool(workers, None, memory))
        self._pool.start_imports(None)

    def keeper(self, *args: Any) -> "CheckingKeeper":
        return CheckingKeeper(self, *args)

    def judge(self, path: Path) -> list[Row]:
        """No device is opened: the training has it."""
        dump = read_dump(path)
        plan = plan_cases([dump], self.options)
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
        self._rows: dict[str, Row | None] = {}  # in the order of the calls
        self._let_go: list[str] = []  # calls whose gradients came after their inputs had been dropped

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
        self._judge_batch()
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
        if len(self._batch) >= BATCH_CALLS or sum(held.size for held in self._batch) >= BATCH_BYTES:
            self._judge_batch()

    def _judge_batch(self) -> None:
        batch, self._batch = self._batch, []
        if not batch:
            return
        records = [record for held in batch for record in held.records]
        with tempfile.TemporaryDirectory(prefix=".checking-", dir=self._checks.root) as folder:
            spool = DumpWriter(Path(folder), self._checks.framework, "tensor", "L1")
            for record in records:
                save_copies(self.instrument, record, spool)
            write_records(self.instrument, records, spool, {})
            for held, row in zip(batch, self._checks.judge(spool.folder / "dump.json"), strict=True):
                self._rows[_call(held.records[0])] = row
                if row.result.status.is_finding or "output" not in held.records[0].body:
                    self._keep_failure(held.records, row, spool)

    def _keep_failure(self, records: list[EncodedRecord], row: Row, spool: DumpWriter) -> None:
        kind = row.api, row.result.status.value
        self._checks.kept[kind] += 1
        for entry in (entry for record in records for entry in record.tensors if "data_name" in entry):
            if self._checks.kept[kind] <= KEPT_PER_API:
                (spool.tensor_folder / entry["data_name"]).rename(self.writer.tensor_folder / entry["data_name"])
            else:
                del entry["data_name"]
        self._checks.failures[self.writer.folder.parent.name] = self.writer.folder / "dump.json"
        self._records += records
        self._flush()


def _call(record: EncodedRecord) -> str:
    return record.name.rpartition(".")[0]


def _size(record: EncodedRecord) -> int:
    return sum(entry.copy_of_values.nbytes for entry in record.tensors if entry.copy_of_values is not None)
