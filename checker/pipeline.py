"""The main job: from a dump to verdicts and their files. The command line and the service both call `check`."""

import gc
import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bench_functions.traits import is_communication
from checker import __version__
from checker.dump.describing import describe_arguments
from checker.dump.model import Dump
from checker.dump.reader import collector_paused
from checker.dump.sites import read_sites
from checker.dump.sources import open_dumps, peek
from checker.errors import Cancelled, InputError, NotInstalled, OptionError
from checker.judge.confirm import JudgeTask
from checker.judge.observations import BACKWARD, FORWARD, Observation, skipped
from checker.judge.task import Task
from checker.judge.verdict import decide
from checker.options import Options
from checker.plan.merging import TENSOR_TASKS, Plan, plan_cases, unmatched_globs
from checker.records import CaseResult, Environment, Row, Run, SkipReason
from checker.reports import folder as results
from checker.reports.summary import Summary
from checker.reports.text import count
from checker.repro import shows_only_in_statistics, write_repros
from checker.workers.pool import WorkerPool

# Options that change how a run is carried out or gated, but no verdict.
_FREE_ON_RESUME = ("device", "workers", "ray", "max_memory", "strict", "min_coverage", "baseline", "save_error_data")

Failing = tuple[Task, CaseResult]


def check(
    dump: str | Path,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    pool: WorkerPool | None = None,
    on_progress: Callable[[int, int], Any] | None = None,
    cancel: threading.Event | None = None,
    **settings: Any,
) -> Run:
    """Judges every API call of a dump and writes the results to the folder `out`.

    `settings` are the fields of `checker.options.Options`. `on_progress` gets the numbers of finished and of all
    calls. Raises an `ApicheckError` when the job cannot be done.
    """
    started, options = time.monotonic(), Options(**settings)
    with ExitStack() as stack:
        if pool is None:
            pool = stack.enter_context(WorkerPool(options.workers, options.ray, options.max_memory))
            expected, task = peek(dump)
            replays = options.replay or task not in TENSOR_TASKS
            pool.start_imports(options.target or (expected if replays else None), options.device)
        with collector_paused():
            # These load while the workers import their frameworks.
            from checker.judge.statistics import hold_statistics
            from checker.reports.baseline import read_baseline

            import_module("checker.reports.files")
            from checker.reports.journal import Journal

            if options.baseline:
                read_baseline(results.baseline_files(options.baseline, out)[0])
            dumps = stack.enter_context(open_dumps(dump))
            framework = _framework_of(dumps)
            plan = plan_cases(dumps, options)
            # These ask about another device than the one that made the dump.
            elsewhere = options.replay or options.target not in (None, framework)
            communicates = any(map(is_communication, {call.api for dump in dumps for call in dump.calls}))
            held = hold_statistics(() if elsewhere else plan.alike.values(), options.standard, communicates)
            plan.alike.clear()  # as the last to hold the specs, it would free them in a slow order
            stack.enter_context(_spared_by_collector())
        replayed = (options.target or framework) if any(case.replay for case in plan.cases) else None
        environment, unreplayed = None, {}
        try:
            environment = pool.warm(replayed, options.device) if replayed else None
        except NotInstalled as error:
            replayed, unreplayed = None, _without_replay(plan, held.calls, bool(held.wrong), error)
        if not replayed and options.device_type in ("npu", "cuda"):  # a device that was asked for must be there
            pool.warm(options.target or framework, options.device)
        identity = _identity(dumps, options, environment)

        folder = stack.enter_context(results.lock(out))
        earlier = results.latest(folder) if resume else None
        timestamp = earlier["timestamp"] if earlier and earlier["command"] == "run" else results.claim(folder)
        journal = stack.enter_context(closing(Journal(folder, identity, lambda number: plan.cases[number].stamp())))

        journal.results |= unreplayed
        open_cases = [number for number in range(len(plan.cases)) if number not in journal.results]
        total = len(plan.assignments)
        done = total - sum(plan.cases[number].calls for number in open_cases)
        report = on_progress or (lambda _done, _total: None)
        report(done, total)
        tasks = [JudgeTask(case, options, replayed) for case in plan.cases]
        for index, result in run_tasks(pool, [tasks[number] for number in open_cases], cancel):
            journal.add(open_cases[index], result)
            done += plan.cases[open_cases[index]].calls
            report(done, total)

        rows = list(rows_of(dumps, plan, journal.results, held.wrong))
        name, cases = Path(dump).resolve().name, len(plan.cases)
        run = Run(name, framework, options, environment, bench_versions(), rows, cases, 0.0, folder, timestamp)
        run.unmatched = unmatched_globs(dumps, options)
        run.bounded = held.calls
        write_results(run, list(_failing(rows, dumps, plan, tasks)), pool, started, cancel)
        return run


@contextmanager
def _spared_by_collector() -> Iterator[None]:
    """A large dump is millions of objects without cycles, which the cyclic collector would scan again and again."""
    ours = not gc.get_freeze_count()
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()


def _without_replay(plan: Plan, bounded: int, found: bool, error: NotInstalled) -> dict[int, CaseResult]:
    """A finding in the statistics needs no framework. Without one, there is nothing to report."""
    if not found:
        within = f". The recorded statistics of {count(bounded, 'call')} show no fault, but cannot show a call right"
        raise NotInstalled(f"{error}{within if bounded else ''}") from error
    unseen = [skipped(direction, SkipReason.NO_KERNEL, str(error)) for direction in (FORWARD, BACKWARD)]
    return {number: decide(unseen, case.has_backward) for number, case in enumerate(plan.cases) if case.replay}


def _failing(rows: list[Row], dumps: Sequence[Dump], plan: Plan, tasks: list[JudgeTask]) -> Iterator[Failing]:
    """Each result with a finding, and the task for its script."""
    calls, seen = (call for dump in dumps for call in dump.calls), set()
    for row, call, number in zip(rows, calls, plan.assignments, strict=True):
        if id(row.result) not in seen:
            seen.add(id(row.result))
            if isinstance(number, int) and row.result.status.is_finding:
                task = tasks[number]
                if shows_only_in_statistics(row.result):  # its own statistics, and not the widest of its case
                    task = replace(task, case=replace(task.case, name=row.name, call=call))
                yield task, row.result


def bench_versions() -> dict[str, str]:
    return {"apicheck": __version__, "torch": version("torch")}


def write_results(
    run: Run,
    findings: Sequence[Failing],
    pool: WorkerPool,
    started: float,
    cancel: threading.Event | None = None,
) -> Summary:
    """The scripts, then the reports."""
    from checker.reports.files import write_reports

    whole = [(_whole(task), result) for task, result in findings]
    write_repros(run.folder, whole, lambda tasks: run_tasks(pool, tasks, cancel))
    run.seconds = time.monotonic() - started
    return write_reports(run)


def _whole(task: Task) -> Task:
    """A script and saved tensors need the bench's results whole."""
    return replace(task, case=replace(task.case, in_blocks=False)) if task.case.in_blocks else task


def run_tasks(pool: WorkerPool, tasks: Sequence[Task], cancel: threading.Event | None) -> Iterator[tuple[int, Any]]:
    """Each task's index and result, as it finishes."""
    with closing(pool.run(tasks)) as finished:
        for item in finished:
            if cancel is not None and cancel.is_set():
                raise Cancelled("the run was cancelled")
            if item is not None:
                yield item


def _framework_of(dumps: Sequence[Dump]) -> str:
    frameworks = {dump.framework for dump in dumps if dump.calls}
    if len(frameworks) > 1:
        raise InputError(f"these dumps are of different frameworks ({', '.join(sorted(frameworks))}); check each alone")
    if frameworks:
        return frameworks.pop()
    if any(dump.modules or dump.level in ("L0", "debug") for dump in dumps):
        raise InputError(
            'the dump has no API records, only modules or debug values. Dump again with level "L1" or "mix".'
        )
    raise InputError(
        'the dump has no API records. Dump with task "statistics" or "tensor" at level "L1", '
        "and let the step reach stop() or step(), which write the records."
    )


def _identity(dumps: Sequence[Dump], options: Options, environment: Environment | None) -> dict[str, Any]:
    try:
        references = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in options.references]
    except OSError as error:
        raise OptionError(f"cannot read the references in {error.filename}: {error.strerror}") from error
    return {
        "dump": [(dump.label, dump.digest) for dump in dumps],
        **{name: value for name, value in asdict(options).items() if name not in _FREE_ON_RESUME},
        "references": references,
        "device": environment and (environment.framework, environment.device),
        "versions": bench_versions() | (environment.versions | environment.variables if environment else {}),
    }


def rows_of(
    dumps: Sequence[Dump], plan: Plan, judged: dict[int, CaseResult], statistics: dict[int, list[Observation]]
) -> Iterator[Row]:
    """`statistics` has what is wrong with those of each call, by its `id`."""
    assignments = iter(plan.assignments)
    findings = {number for number, result in judged.items() if result.status.is_finding}
    for dump in dumps:
        flagged = {}
        for call, case in zip(dump.calls, assignments, strict=False):
            name = dump.label + call.name
            if isinstance(case, CaseResult):
                yield Row(name, call.api, case)
                continue
            stand_in = plan.cases[case].name
            row = Row(name, call.api, judged[case], None if stand_in == name else stand_in)
            if seen := statistics.get(id(call)):
                row.result = decide(seen, plan.cases[case].has_backward, row.result)
                row.result.signature = describe_arguments(call)
            if case in findings or seen:
                flagged[call.name] = row
            yield row
        for name, site in read_sites(dump, flagged).items() if flagged else ():
            flagged[name].site = site
