"""What a job process does with an order."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checker.analysis.conclusion import Conclusion
from checker.dump.archives import archive_kind, unpack
from checker.dump.model import Dump
from checker.dump.sources import open_dumps
from checker.errors import ApicheckError, ResumeError
from checker.pipeline import check
from checker.reports.folder import SUMMARY, writing
from checker.reports.summary import summarise
from checker.workers.pool import WorkerPool

from .results import file_names, sync
from .wording import without_flags

# A real dump.json shrinks some 15 times and tensors hardly at all; a file of zeros shrinks 1,000 times.
MAX_RATIO = 300
ANY_RATIO_BELOW = 256 * 2**20


@dataclass
class Order:
    action: str  # a job's kind, or "inspect"
    dumps: list[Path]
    options: dict[str, Any]
    folder: Path  # the job's: nothing is written elsewhere
    max_unpacked: int
    names: Sequence[str] = ()  # of the dumps, as the client gave them
    title: str = ""  # of the job

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"


def carry_out(order: Order, pool: WorkerPool, on_progress: Callable[[int, int], None]) -> dict[str, Any]:
    """Returns the fields of the job's `JobResult`; for an inspection, the number of calls."""
    results = order.folder / "results"
    with _unpacked(order) as dumps:
        if order.action == "inspect":
            calls = 0
            for dump, sent in zip(dumps, order.dumps, strict=True):
                with open_dumps(dump, max_unpacked=_unpacked_limit(sent, order)) as opened:
                    calls += sum(len(each.calls) for each in opened)
            return {"calls": calls}
        if order.action == "check":
            outcome = _check(dumps[0], results, pool=pool, on_progress=on_progress, **order.options)
        else:
            if (results / SUMMARY).exists():  # the server was killed before it could record the job's end
                shutil.rmtree(results)
            with _opened(order, dumps) as opened:
                conclusion = _analyse(order, opened, results, pool)
            outcome = {"exit_status": int(conclusion.found), "verdict": conclusion.verdict}
    with writing(results / "report.html") as file:
        file.write(without_flags((results / "report.html").read_text("utf-8")))
    sync(*results.iterdir(), results)
    return {**outcome, "verdict": without_flags(str(outcome["verdict"])), "files": file_names(results)}


def _check(dump: Path, results: Path, **arguments: Any) -> dict[str, Any]:
    try:
        run = check(dump, results, resume=True, **arguments)
    except ResumeError:  # a framework was upgraded or the dump changed since the first part ran
        shutil.rmtree(results)
        run = check(dump, results, **arguments)
    summary = summarise(run)
    return {
        "exit_status": summary.exit_status,
        "verdict": summary.verdict,
        "unmatched": run.unmatched,
        "counts": {status.value: calls for status, calls in summary.counts.items()},
        "tested": summary.device,
    }


def _analyse(order: Order, dumps: list[list[Dump]], results: Path, pool: WorkerPool) -> Conclusion:
    if order.action == "overflow":
        from checker.analysis.overflow import find_overflow

        return find_overflow(dumps[0], results, pool=pool, **order.options)
    if order.action == "compare":
        from checker.analysis.compare import compare
        from checker.analysis.compare.selection import parse_mapping

        options = {name: value for name, value in order.options.items() if name not in ("device", "map")}
        return compare(dumps[0], dumps[1], results, mapping=parse_mapping(order.options.get("map", ())), **options)
    from checker.analysis.graph import draw_graph

    return draw_graph(dumps[0], results)


@contextmanager
def _opened(order: Order, paths: list[Path]) -> Iterator[list[list[Dump]]]:
    """Named for the report as the client knows them."""
    with ExitStack() as stack:
        opened = [stack.enter_context(open_dumps(path)) for path in paths]
        for dumps, name in zip(opened, order.names, strict=True):
            for dump in dumps:
                dump.source = f"{name} ({order.title})"
        yield opened


def _unpacked_limit(dump: Path, order: Order) -> int:
    if dump.is_dir():
        return order.max_unpacked
    return min(order.max_unpacked, ANY_RATIO_BELOW + MAX_RATIO * dump.stat().st_size)


@contextmanager
def _unpacked(order: Order) -> Iterator[list[Path]]:
    """The order's dumps, with archives unpacked under the service's limits. Errors name them as the client did."""
    scratch = order.scratch
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    tempfile.tempdir = str(scratch)
    dumps = [
        scratch / str(n) / dump.name if dump.is_file() and archive_kind(dump) else dump
        for n, dump in enumerate(order.dumps)
    ]
    try:
        for sent, dump in zip(order.dumps, dumps, strict=True):
            if dump != sent:
                dump.mkdir(parents=True)
                unpack(sent, dump, _unpacked_limit(sent, order))
        yield dumps
    except ApicheckError as error:
        message = str(error)
        for dump in (*order.dumps, *dumps):
            message = message.replace(str(dump), dump.name)
        raise type(error)(message) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
