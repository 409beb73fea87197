"""Judges one case, inside a worker."""

from collections.abc import Callable
from typing import Any

import torch

from bench_functions.catalogue import lookup
from checker.devices.base import Execution, Skip
from checker.dump.model import tensor_specs
from checker.inputs.arguments import describe_arguments
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Judge
from checker.judge.probes import changed_arguments, run_probes
from checker.judge.received import judge_exchange
from checker.judge.recorded import judge_recorded_gradients, recorded_results
from checker.judge.session import DeviceFault, Session, as_skip, gist
from checker.judge.trial import Trial, build_trials
from checker.plan.case import Case, Task
from checker.records import CaseResult, SkipReason, Status, Verdict


def judge_case(task: Task, session: Session) -> CaseResult:
    case = task.case
    results: list[CaseResult] = []
    try:
        if case.exchange:
            return judge_exchange(case, case.exchange, task.options.standard)
        if not (api := lookup(case.framework, case.call.api)):
            raise Skip(SkipReason.NO_REFERENCE, f"the catalogue has no reference for {case.call.api}")
        on_npu = case.replay and session.device is not None and session.device.environment.device == "npu"
        for trial in build_trials(case, api):
            if (trial.cpu_only and on_npu) or (trial.fallback and case.replay and results[-1].status.is_finding):
                continue
            results.append(judge_trial(trial, session))
            # Both sides of a replay follow one reading, so only a point that vendors leave open needs the next.
            if results[-1].status is Status.PASS or (
                case.replay and not trial.certain and results[-1].status.is_finding
            ):
                break
    except Exception as error:
        results.append(_skipped(case, as_skip(error)))
    result = next((result for result in results if result.status is Status.PASS), None)
    result = result or next((result for result in results if result.status.is_finding), results[0])
    if result.status.is_finding:
        result.signature = describe_arguments(case.call)
    specs = tensor_specs((case.call.args, case.call.kwargs))
    if any(spec.max is None and not spec.data_name and 0 not in spec.shape for spec in specs):
        result.notes.append("the dump has no statistics for an input, so values near 1 were used")
    return result


def judge_trial(trial: Trial, session: Session) -> CaseResult:
    case = session.task.case
    try:
        bench = Bench(trial)
        judge = Judge(bench, session.task.options.standard, _ran_bench_kernels(session))
        result = _replay(judge, session) if case.replay else _judge_recorded(judge, case)
    except Exception as error:
        return _skipped(case, as_skip(error))
    if trial.note:
        result.notes.append(trial.note)
    if bench.wanted and (left := len(trial.wanted) - len(bench.wanted)):
        result.notes.append(f"the reference has no gradient for {left} of the arguments")
    return result


def _ran_bench_kernels(session: Session) -> bool:
    case = session.task.case
    if case.replay:
        return session.device is not None and session.device.shares_bench_kernels
    return case.framework == "pytorch" and any(spec.device == "cpu" for spec in tensor_specs(case.call.outputs))


def _skipped(case: Case, skip: Skip) -> CaseResult:
    return case.unjudged(skip.reason, str(skip))


def _verdict(decide: Callable[[], Verdict]) -> Verdict:
    try:
        return decide()
    except DeviceFault as fault:
        return Verdict(Status.ERROR, str(fault))
    except Exception as error:
        skip = as_skip(error)
        return Verdict.skip(skip.reason, str(skip))


def _require_gradients(bench: Bench) -> None:
    if bench.trial.backward_skip:
        raise bench.trial.backward_skip
    if bench.gradient_error and not bench.wanted:
        raise Skip(SkipReason.NO_REFERENCE, f"the reference has no gradient: {gist(bench.gradient_error)}")
    if not bench.wanted or all(gradient is None for gradient in bench.trial.incoming(bench.first.outputs)):
        raise Skip(SkipReason.CANNOT_REBUILD, "no floating-point gradient passes through this call")


def _judge_recorded(judge: Judge, case: Case) -> CaseResult:
    outputs = recorded_results(case)

    def backward() -> Verdict:
        _require_gradients(judge.bench)
        return judge_recorded_gradients(case, judge, outputs)

    result = CaseResult(judge.forward(outputs), _verdict(backward) if case.has_backward else None)
    if result.forward.status.is_finding and not judge.trial.certain:
        guess = f"the recorded output does not fit a guess ({judge.trial.note}); --replay needs no guess"
        return _skipped(case, Skip(SkipReason.CANNOT_REBUILD, guess))
    return result


def _replay(judge: Judge, session: Session) -> CaseResult:
    case, trial, bench = session.task.case, judge.trial, judge.bench
    try:
        execution = session.forward(trial, bench)
    except DeviceFault as fault:
        if trial.fallback and not fault.fatal:
            raise Skip(SkipReason.CANNOT_REBUILD, f"with the inputs cast, {fault}") from fault
        unreached = Verdict.skip(SkipReason.CANNOT_REBUILD, "the forward pass failed")
        return CaseResult(Verdict(Status.ERROR, str(fault)), unreached if case.has_backward else None, replayed=True)
    plain = Outcome(execution.outputs)
    _require_recorded_call(judge, execution)

    def backward() -> Verdict:
        _require_gradients(bench)
        shapes = _forms(bench.first.outputs, 0)  # the reference may leave out trailing work space
        if _forms(plain.outputs, 0)[: len(shapes)] != shapes and result.forward.status.is_finding:
            raise Skip(SkipReason.CANNOT_REBUILD, "the forward pass gave another shape")
        plain.gradients = session.backward(execution, trial.incoming(plain.outputs), bench)
        return judge.backward(plain.outputs, plain.gradients)

    result = CaseResult(judge.forward(plain.outputs), replayed=True)
    if case.has_backward:
        result.backward = _verdict(backward)
    if "layout" in session.task.options.probes:
        changed_arguments(trial, execution, result)
    execution = None  # type: ignore[assignment]  # frees the device's copies before the probes make theirs
    run_probes(judge, session, plain, result)
    return result


def _forms(outputs: list[Any], part: int) -> list[Any]:
    return [(tuple(x.shape), x.dtype)[part] for x in outputs if isinstance(x, torch.Tensor)]


def _require_recorded_call(judge: Judge, execution: Execution) -> None:
    """Where both sides agree with each other and not with the dump, the replay is of some other call."""
    trial, bench = judge.trial, judge.bench
    for part, what in enumerate(("shapes", "dtypes")):
        recorded, tested = [output[part] for output in trial.recorded], _forms(execution.outputs, part)
        if trial.api.canonical:  # its reference may leave out trailing outputs that have no defined value
            recorded = recorded[: len(tested)]
        if not recorded or not tested or tested == recorded or (what == "shapes" and trial.api.data_shaped):
            continue
        reference = bench.first if what == "shapes" else bench.native
        if reference and _forms(reference.outputs, part) == tested:
            raise Skip(SkipReason.CANNOT_REBUILD, f"the replay gives {what} {tested}, but the dump has {recorded}")
