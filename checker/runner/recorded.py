"""Judges the outputs and gradients that a tensor dump recorded, with no device."""

from typing import Any

import torch

from checker.devices.base import Gradients, Skip, flatten
from checker.dump.model import TensorSpec, tensor_specs
from checker.records import SkipReason, Verdict
from checker.runner.case import Case
from checker.runner.judge import Judge
from checker.runner.trial import argument_slots, read_real


def recorded_results(case: Case) -> list[Any]:
    if case.call.outputs is None:
        raise Skip(SkipReason.NEEDS_REPLAY, "the dump has no output for this call, which may have raised; use --replay")
    outputs = [read_real(case, x) if isinstance(x, TensorSpec) else x for x in flatten(case.call.outputs)]
    if outputs and all(output is None for output in outputs):
        raise Skip(SkipReason.NEEDS_REPLAY, "the call returns nothing, so the dump holds no result; use --replay")
    return outputs


def judge_recorded_gradients(case: Case, judge: Judge, outputs: list[Any]) -> Verdict:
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
