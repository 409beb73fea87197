"""Judges the outputs and gradients that a tensor dump recorded, with no device."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from bench_functions.trees import leaves
from checker.devices.base import Gradients, Skip
from checker.dump.model import TensorSpec, tensor_specs
from checker.judge.bench import Bench
from checker.judge.comparison import Judge
from checker.judge.trial import Trial, argument_slots, read_real
from checker.plan.case import Case
from checker.records import SkipReason, Status, Verdict
from checker.scoring.precision import is_inexact

_MOST_ORDERS = 24


def recorded_results(case: Case) -> list[Any]:
    if case.call.outputs is None:
        raise Skip(SkipReason.NEEDS_REPLAY, "the dump has no output for this call, which may have raised; use --replay")
    outputs = [read_real(case, x) if isinstance(x, TensorSpec) else x for x in leaves(case.call.outputs)]
    if outputs and all(output is None for output in outputs):
        raise Skip(SkipReason.NEEDS_REPLAY, "the call returns nothing, so the dump holds no result; use --replay")
    return outputs


def judge_recorded_gradients(case: Case, judge: Judge, outputs: list[Any]) -> Verdict:
    """msprobe writes a Primitive's incoming gradients as they arrive, so outputs of one shape may trade theirs."""
    verdict = _judge_gradients(case, judge, outputs)
    if not (verdict.status.is_finding and case.call.api.startswith("Primitive.") and case.call.leaf_gradients is None):
        return verdict
    orders = _other_orders(judge.trial, outputs)
    for slots in islice(orders, _MOST_ORDERS):
        other = _judge_gradients(case, judge.on(Bench(replace(judge.trial, slots=slots))), outputs)
        if other.status is Status.PASS:
            return other
    if next(orders, None):
        raise Skip(SkipReason.NEEDS_REPLAY, "the dump does not say which output each gradient is of; use --replay")
    return verdict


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


def _judge_gradients(case: Case, judge: Judge, outputs: list[Any]) -> Verdict:
    call, trial, bench = case.call, judge.trial, judge.bench
    if case.framework == "pytorch" and call.leaf_gradients is None:
        raise Skip(SkipReason.NEEDS_REPLAY, "msprobe's PyTorch dumps do not record input gradients; use --replay")
    gradients: Gradients = [None] * len(bench.tensors)
    if (slots := argument_slots(call)) is not None:
        for at in bench.wanted:
            origin = trial.origins[at]
            if origin is not None and (spec := slots.get(origin)):
                gradients[at] = read_real(case, spec)
    else:
        _match_by_fit(judge, [read_real(case, spec) for spec in tensor_specs(call.grad_inputs)], gradients)
    known = [at for at, gradient in enumerate(gradients) if gradient is not None]
    if not known:
        raise Skip(SkipReason.NEEDS_REPLAY, "the dump did not record this call's gradients; use --replay")
    # Autocast hands back a gradient in the dtype that the argument had before it was cast.
    narrowed = [
        g.to(x.dtype) if g is not None and g.dtype.itemsize > x.dtype.itemsize else g
        for g, x in zip(gradients, bench.tensors, strict=True)
    ]
    return judge.backward(outputs, narrowed, known)


def _match_by_fit(judge: Judge, recorded: list[torch.Tensor], gradients: Gradients) -> None:
    """A Primitive's gradients come in any order, so each goes to the argument that it fits best."""
    expected = judge.bench.first.gradients
    fits = sorted(
        (judge.fits_gradient(at, gradient), at, slot)
        for at in judge.bench.wanted
        for slot, gradient in enumerate(recorded)
        if (bench := expected[at]) is not None and bench.shape == gradient.shape
    )
    used = set()
    for _, at, slot in fits:
        if gradients[at] is None and slot not in used:
            gradients[at] = recorded[slot]
            used.add(slot)
