"""The replay of an overflow, inside a worker."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from bench_functions.api import Kind
from bench_functions.catalogue import lookup
from checker.analysis.overflow.result import Overflows
from checker.devices.base import Skip
from checker.judge.bench import Outcome
from checker.judge.comparison import Comparison
from checker.judge.observe import compare_with
from checker.judge.replay import Replay
from checker.judge.session import Session, as_skip
from checker.judge.trial import build_trials
from checker.records import SkipReason
from checker.scoring.blocks import peak


def try_case(session: Session, backward: bool, masked: bool) -> Overflows:
    """Under the reading in which the bench overflows, or else the likeliest."""
    try:
        comparison, result = _on_bench(session, backward, masked)
    except Exception as error:
        return Overflows(problem=str(as_skip(error)))
    if session.device:
        replay = Replay(session, comparison)
        problems = [observation.message for observation in replay.launch() if observation.message]
        if _results(comparison, replay.tested, backward):
            result.device = _overflows(_results(comparison, replay.tested, backward), masked)
        else:
            result.problem = problems[0]
    return result


def _on_bench(session: Session, backward: bool, masked: bool) -> tuple[Comparison, Overflows]:
    case = session.task.case
    api = lookup(case.framework, case.call.api)
    # An input outside a function's domain is the very thing that is being looked for.
    calls = build_trials(case, None, constrain=api is not None and api.kind is not Kind.POINTWISE)
    likeliest: tuple[Comparison, Overflows] | Skip | None = None
    for trial in (trial for alternatives in calls for trial in alternatives):
        try:
            comparison = compare_with(session, trial)
            if backward:
                comparison.bench.require_gradients()
        except Skip as skip:
            likeliest = likeliest or skip
            continue
        results = _results(comparison, comparison.bench.first, backward)
        largest = max((peak(x) for x, _ in results if isinstance(x, torch.Tensor)), default=0.0)
        guess = trial.basis.guess
        result = Overflows(_overflows(results, masked), largest, note=trial.basis.note)
        if result.bench:
            return comparison, result
        if not isinstance(likeliest, tuple):
            likeliest = comparison, replace(result, settled=not trial.replay_only and (not guess or guess.complete))
    if isinstance(likeliest, tuple):
        return likeliest
    raise likeliest or Skip(SkipReason.CANNOT_REBUILD, "the record has no reading")


def _results(comparison: Comparison, outcome: Outcome, backward: bool) -> list[tuple[Any, torch.dtype]]:
    """Each with its dumped dtype. Outputs that `run` does not judge may be work space."""
    if backward:
        return list(zip(outcome.gradients, (x.dtype for x in comparison.bench.tensors), strict=False))
    forms = comparison.forms(comparison.bench.first)
    tensors = [(y, form) for y, form in zip(outcome.outputs, forms, strict=False) if isinstance(y, torch.Tensor)]
    pairs = zip(tensors, comparison.trial.recorded, strict=False)
    return [(y, recorded.dtype) for (y, form), recorded in pairs if form is not None]


def _overflows(results: Sequence[tuple[Any, torch.dtype]], masked: bool) -> bool:
    """Whether a result is NaN or reaches the end of its dumped dtype's range. A mask's low end does not count."""
    for result, dtype in results:
        if isinstance(result, torch.Tensor) and result.is_floating_point() and dtype.is_floating_point:
            rounded = result.to(dtype).double()
            if not bool(((rounded if masked else rounded.abs()) < torch.finfo(dtype).max).all()):
                return True
    return False
