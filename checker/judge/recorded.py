"""Observes the outputs and gradients that a tensor dump recorded, with no device."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from bench_functions.api import Arguments, Kind
from bench_functions.arguments import widened
from bench_functions.canonical import only
from bench_functions.trees import leaves
from bench_functions.written import WRITTEN
from checker.devices.base import Gradients, Skip
from checker.dump.gradients import argument_slots
from checker.dump.model import TensorSpec, tensor_specs
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Comparison, misshapen
from checker.judge.observations import BACKWARD, Observation
from checker.judge.session import as_skip
from checker.judge.trial import Trial, read_real
from checker.plan.case import Case
from checker.records import Failure, SkipReason, Status
from checker.scoring.blocks import peak
from checker.scoring.precision import is_inexact, precision_of

_MOST_ORDERS = 24
_CLOSE = 0.01  # of the output's deviation: wide enough for TF32, and far too narrow for another stride
_BEYOND_ANY_ATTRIBUTE = 64  # times the largest value that a guess gives


def recorded_outputs(case: Case, trial: Trial) -> list[Any]:
    if case.call.outputs is None:
        raise Skip(SkipReason.NEEDS_REPLAY, "the dump has no output for this call, which may have raised; use --replay")
    tensors = iter(trial.recorded)
    outputs = [next(tensors).values if isinstance(x, TensorSpec) else x for x in leaves(case.call.outputs)]
    if outputs and all(output is None for output in outputs):
        raise Skip(SkipReason.NEEDS_REPLAY, "the call returns nothing, so the dump holds no result; use --replay")
    return outputs


def observe_record(case: Case, comparison: Comparison, outputs: list[Any]) -> tuple[list[Observation], Outcome]:
    trial, tested = comparison.trial, Outcome(outputs)
    if trial.name in WRITTEN and len(outputs) < len(comparison.bench.first.outputs):
        forward = _observe_returned_alone(comparison, tested)
    else:
        forward = comparison.observe_forward(tested)
    if forward.mismatches and (trial.basis.guess or trial.replay_only):
        _measure_mismatch(forward, comparison, outputs)
    if (
        trial.replay_only
        and not forward.impossible
        and forward.failure in (None, Failure.VALUES, Failure.SPREAD, Failure.BIAS)
    ):
        raise Skip(SkipReason.NEEDS_REPLAY, "the dump does not hold what the call drew at random; use --replay")
    if not case.has_backward:
        return [forward], tested
    try:
        comparison.bench.require_gradients()
        return [forward, _observe_gradients(case, comparison, tested, forward.status is Status.PASS)], tested
    except Exception as error:
        skip = as_skip(error)
        return [forward, Observation(BACKWARD, basis=trial.basis, skip=skip.reason, message=str(skip))], tested


def _observe_returned_alone(comparison: Comparison, tested: Outcome) -> Observation:
    """msprobe records only what a call returns."""
    api, returned = comparison.api, only(*range(len(tested.outputs)))
    lacking = "the dump does not hold what the call wrote to its arguments; use --replay, or checker.record"
    if all(form is None for form in comparison.forms(comparison.bench.first)[: len(tested.outputs)]):
        raise Skip(SkipReason.NEEDS_REPLAY, lacking)

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        return returned(arguments, api.canonical(arguments, outputs) if api.canonical else outputs)

    bench = Bench(replace(comparison.trial, api=api.derive(canonical=canonical)))
    observation = comparison.on(bench).observe_forward(tested)
    observation.notes.append(lacking)
    return observation


def _measure_mismatch(observation: Observation, comparison: Comparison, outputs: list[Any]) -> None:
    """How near a guess comes, and whether any other could come nearer."""
    bench, shares = comparison.bench, []
    for score in observation.mismatches:
        if score.metrics is None or not is_inexact(tested := outputs[score.index]):
            shares.append(0.0)
            continue
        tested, expected = widened(tested).flatten(), widened(bench.first.outputs[score.index]).flatten()
        limit = _CLOSE * expected.nan_to_num(0, 0, 0).std(correction=0)
        close = (tested - expected).abs() <= limit + 2 * precision_of(outputs[score.index].dtype).eps * expected.abs()
        shares.append(close[(tested != 0) | (expected != 0)].double().mean().nan_to_num(0).item())
        finite = bool(expected.isfinite().all()) and all(x.isfinite().all() for x in bench.tensors)
        observation.impossible |= (
            (finite and not tested.isfinite().all())
            or peak(tested) > _BEYOND_ANY_ATTRIBUTE * max(map(peak, (expected, *bench.tensors)))
            or (comparison.api.kind in (Kind.ROWWISE, Kind.SUMMING) and not tested.any())
            # Whatever its window, pooling picks among its input's values.
            or (comparison.api.kind is Kind.RANKING and not torch.isin(tested, widened(bench.tensors[0])).all())
        )
    observation.agreement = 1 - sum(1 - share for share in shares) / len(observation.scores)


def _observe_gradients(case: Case, comparison: Comparison, tested: Outcome, guess_fits: bool) -> Observation:
    """msprobe writes a Primitive's incoming gradients as they arrive, so outputs of one shape may trade theirs."""
    observation = _in_one_order(case, comparison, tested)
    in_any_order = case.call.api.startswith("Primitive.") and case.call.leaf_gradients is None
    if not (observation.mismatches and in_any_order and guess_fits):
        return observation
    orders = _other_orders(comparison.trial, tested.outputs)
    for slots in islice(orders, _MOST_ORDERS):
        reordered = comparison.on(Bench(replace(comparison.trial, slots=slots)))
        other = _in_one_order(case, reordered, Outcome(tested.outputs))
        if other.status is Status.PASS:
            return replace(other, notes=[*other.notes, "the incoming gradients are taken in the order that fits"])
    if next(orders, None):
        observation.doubt = "the dump does not say which output each incoming gradient is of; use --replay"
    return observation


def _other_orders(trial: Trial, outputs: list[Any]) -> Iterator[Gradients]:
    """Last output first, as gradients mostly arrive."""
    slots = [slot for slot in trial.slots if slot is not None]
    fitting = [[at for at, y in enumerate(outputs) if is_inexact(y) and y.shape == slot.shape] for slot in slots]

    def places(taken: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        if len(taken) == len(slots):
            yield taken
            return
        for at in reversed(fitting[len(taken)]):
            if at not in taken:
                yield from places((*taken, at))

    if any(len(choices) > 1 for choices in fitting) and all(fitting.count(x) <= len(x) for x in fitting):
        for order in places(()):
            yield list(map(dict(zip(order, slots, strict=True)).get, range(len(outputs))))


def _in_one_order(case: Case, comparison: Comparison, tested: Outcome) -> Observation:
    call, bench = case.call, comparison.bench
    if case.framework == "pytorch" and call.leaf_gradients is None:
        raise Skip(SkipReason.NEEDS_REPLAY, "msprobe's PyTorch dumps do not record input gradients; use --replay")
    unplaced: list[torch.Tensor] = []
    if (slots := argument_slots(call)) is not None:
        specs = {at: slots.get(origin) for at in bench.wanted if (origin := comparison.trial.origins[at]) is not None}
        found = {at: read_real(case, spec) for at, spec in specs.items() if spec}
    else:
        found, unplaced = _match_by_fit(comparison, [read_real(case, spec) for spec in tensor_specs(call.grad_inputs)])
    if not found and not unplaced:
        raise Skip(SkipReason.NEEDS_REPLAY, "the dump did not record this call's gradients; use --replay")
    # Autocast hands back a gradient in the dtype that the argument had before it was cast.
    tested.gradients = [
        found[at].to(x.dtype) if at in found and found[at].dtype.itemsize > x.dtype.itemsize else found.get(at)
        for at, x in enumerate(bench.tensors)
    ]
    observation = comparison.observe_backward(tested, list(found)) if found else Observation(BACKWARD)
    observation.basis = comparison.trial.basis
    for gradient in unplaced:
        observation.scores.append(misshapen(len(observation.scores), gradient, gradient, "no argument has that shape"))
    shapes = [bench.tensors[at].shape for at in bench.wanted]
    if slots is None and len(set(shapes)) < len(shapes):
        observation.notes.append("the dump has the gradients in no fixed order, so each goes to the argument it fits")
    return observation


def _match_by_fit(
    comparison: Comparison, recorded: list[torch.Tensor]
) -> tuple[dict[int, torch.Tensor], list[torch.Tensor]]:
    """A Primitive's gradients by the argument that each fits best, and those whose shape no argument has."""
    bench = comparison.bench
    fits = sorted(
        (comparison.distance_of_gradient(at, gradient), at, slot)
        for at in bench.wanted
        for slot, gradient in enumerate(recorded)
        if bench.tensors[at].shape == gradient.shape
    )
    slots: dict[int, int] = {}
    for _, at, slot in fits:
        if at not in slots and slot not in slots.values():
            slots[at] = slot
    shapes = {tensor.shape for tensor in bench.tensors}
    return {at: recorded[slot] for at, slot in slots.items()}, [g for g in recorded if g.shape not in shapes]
