"""The replay of an overflow, inside a worker."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from bench_functions.api import Kind, Unsupported
from bench_functions.catalogue import lookup
from checker.analysis.overflow.replay import Result
from checker.analysis.overflow.search import MASK, symptoms_of
from checker.analysis.timeline import Record
from checker.devices.base import Skip
from checker.judge.bench import Bench
from checker.judge.session import DeviceFault, Session, as_skip
from checker.judge.trial import build_trials
from checker.plan.case import Task
from checker.scoring.blocks import peak


def try_case(task: Task, session: Session) -> Result:
    case, backward = task.case, task.extra
    try:
        if not (api := lookup(case.framework, case.call.api)):
            raise Unsupported(f"the catalogue has no reference for {case.call.api}")
        # An input outside a function's domain is the very thing that is being looked for.
        trial = next(build_trials(case, replace(api, constrain=None) if api.kind is Kind.POINTWISE else api))
        bench = Bench(trial)
        if backward and not bench.wanted:
            raise trial.backward_skip or Unsupported("the reference has no gradient")
    except Exception as error:
        return Result(problem=str(as_skip(error)))
    record = Record(case.call, False, False, 0)
    masked = not backward and bool(symptoms_of(record.inputs) & MASK)
    dtypes = [each.dtype for each in (bench.tensors if backward else trial.recorded[: len(record.outputs)])]
    results = bench.first.gradients if backward else bench.first.outputs
    largest = max((peak(x) for x in results[: len(dtypes)] if isinstance(x, torch.Tensor)), default=0.0)
    result = Result(_overflows(results, dtypes, masked), largest)
    if session.device:
        try:
            execution = session.forward(trial, bench)
            results = execution.outputs
            if backward:
                results = session.backward(execution, trial.incoming(results), bench)
            result.device = _overflows(results, dtypes, masked)
        except (DeviceFault, Skip) as error:
            result.problem = str(error)
    return result


def _overflows(results: Sequence[Any], dtypes: Sequence[torch.dtype], masked: bool) -> bool:
    """Whether a result is NaN or reaches the end of its dumped dtype's range. A mask's low end does not count."""
    for result, dtype in zip(results, dtypes, strict=False):
        if isinstance(result, torch.Tensor) and result.is_floating_point() and dtype.is_floating_point:
            rounded = result.to(dtype).double()
            if not bool(((rounded if masked else rounded.abs()) < torch.finfo(dtype).max).all()):
                return True
    return False
