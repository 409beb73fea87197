"""Probes repeat a call that passed with another layout, special values or nearby shapes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from bench_functions.api import Kind
from checker.devices.base import Execution, Skip, writes_arguments
from checker.inputs.layouts import non_contiguous
from checker.inputs.variations import nearby_sizes, resized, with_one_special, with_special_pairs
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Judge
from checker.judge.session import DeviceFault, Session
from checker.judge.trial import Trial
from checker.records import CaseResult, Score, Status, Verdict
from checker.scoring.blocks import same_bits
from checker.scoring.precision import dtype_name

LAYOUT_CAUSE = "only when non-contiguous"
CHANGED_INPUT_CAUSE = "changes its input"


@dataclass
class Variation:
    probe: str
    trial: Trial
    description: str


def variations(trial: Trial, probe: str, outputs: list[Any]) -> Iterator[Variation]:
    tensors = trial.arguments.tensors
    if probe == "layout":
        slots = [None if slot is None else non_contiguous(slot) for slot in trial.incoming(outputs)]
        if not trial.reads_layout and any(x is not None and x.numel() > 1 for x in (*tensors, *slots)):
            arguments = trial.arguments.with_tensors([non_contiguous(tensor) for tensor in tensors])
            yield Variation(probe, replace(trial, arguments=arguments, slots=slots), "with non-contiguous inputs")
            if trial.wanted:  # `view` refuses such inputs, but must take such gradients
                yield Variation(probe, replace(trial, slots=slots), "with non-contiguous incoming gradients")
    elif probe == "values":
        shape = next((output.shape for output in outputs if isinstance(output, torch.Tensor)), None)
        selects = trial.api.kind in (Kind.EXACT, Kind.RANKING)
        if (selects or trial.api.kind is Kind.POINTWISE) and tensors and shape == max(tensors, key=torch.numel).shape:
            varied = with_special_pairs(tensors)
        else:
            varied = with_one_special(tensors, (math.nan, math.inf, -math.inf) if selects else (math.nan,))
        for special in varied:  # gradients at such values are a matter of convention
            yield Variation(probe, replace(trial, wanted=()).constrained(special), "with special values")
    else:
        for size, other in nearby_sizes(tensors):
            arguments = trial.arguments.with_tensors(tensors, lambda x: other if type(x) is int and x == size else x)  # noqa: B023
            nearby = replace(trial, arguments=arguments, recorded=())
            try:
                nearby = nearby.constrained([resized(tensor, size, other) for tensor in tensors])
            except Exception:  # the sizes no longer fit together
                continue
            yield Variation(probe, nearby, f"with size {other} in place of {size}")


def run_probes(judge: Judge, session: Session, plain: Outcome, result: CaseResult) -> None:
    trial = judge.trial
    if trial.is_random or trial.api.kind is Kind.SHAPE_ONLY:
        return
    for probe in ("layout", "shapes", "values"):
        if probe not in session.task.options.probes:
            continue
        for variation in variations(trial, probe, plain.outputs):
            open_directions = [name for name, verdict in result.verdicts.items() if verdict.status is Status.PASS]
            if "forward" not in open_directions and (probe != "layout" or not open_directions):
                break
            verdicts = _try(variation, judge, session, plain, "backward" in open_directions)
            for direction in set(verdicts) & set(open_directions):
                _report(variation, verdicts[direction], result.verdicts[direction])
            if probe == "layout" and set(verdicts) >= set(open_directions):
                break


def _try(variation: Variation, judge: Judge, session: Session, plain: Outcome, backward: bool) -> dict[str, Verdict]:
    """The verdicts of the directions that ran. A device may refuse a varied call, but not crash on it."""
    trial, probe, verdicts, direction = variation.trial, variation.probe, {}, "forward"
    try:
        if probe != "layout":
            judge = judge.on(Bench(trial))
        execution = session.forward(trial, judge.bench, probe)
        repeated = probe == "layout" and all(map(identical, execution.outputs, plain.outputs))
        verdicts[direction] = Verdict(Status.PASS) if repeated else judge.forward(execution.outputs)
        if backward and judge.bench.wanted:
            direction = "backward"
            gradients = session.backward(execution, trial.incoming(execution.outputs), judge.bench, probe)
            repeated = probe == "layout" and all(map(identical, gradients, plain.gradients))
            verdicts[direction] = Verdict(Status.PASS) if repeated else judge.backward(execution.outputs, gradients)
    except DeviceFault as fault:
        if fault.fatal:
            verdicts[direction] = Verdict(Status.ERROR, str(fault))
    except Skip:
        pass
    except Exception:
        if probe == "layout":  # the other probes make calls that the bench may refuse
            raise
    return verdicts


def _report(variation: Variation, found: Verdict, verdict: Verdict) -> None:
    if not found.status.is_finding:
        return
    # The dumped call never meets the special values.
    verdict.status = Status.WARNING if variation.probe == "values" else found.status
    verdict.message = f"{variation.description}, {found.message}"
    for score in found.scores or [Score(0, found.status, "", "", (), message=found.message)]:
        if score.status.is_finding:
            status = Status.WARNING if variation.probe == "values" else score.status
            cause = LAYOUT_CAUSE if variation.probe == "layout" else score.cause
            message = f"{variation.description}, {score.message}"
            verdict.scores.append(replace(score, status=status, probe=variation.probe, message=message, cause=cause))


def changed_arguments(trial: Trial, execution: Execution, result: CaseResult) -> None:
    """Reports a kernel that wrote to an input."""
    if writes_arguments(trial.api, trial.arguments):
        return
    for at, (before, after) in enumerate(zip(trial.arguments.tensors, execution.arguments_after(), strict=True)):
        if not same_bits(before, after) and not (before.isnan() & after.isnan() | (before == after)).all():
            dtype, message = dtype_name(before.dtype), f"the call changed its input tensor {at}"
            change = Score(0, Status.ERROR, dtype, dtype, tuple(before.shape), None, message, CHANGED_INPUT_CAUSE)
            result.forward = Verdict.of([*result.forward.scores, change])
            return


def identical(left: Any, right: Any) -> bool:
    """Python values count as identical: no layout reaches them."""
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return same_bits(left, right)
    return not isinstance(left, torch.Tensor) and not isinstance(right, torch.Tensor)
