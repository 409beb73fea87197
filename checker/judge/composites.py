"""Calls that are no single operator: compiled graphs, autograd Functions, calls on tensor subclasses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

from bench_functions.api import Api, Arguments, Kind
from bench_functions.registry import registered
from bench_functions.trees import leaves
from checker.devices.base import Skip
from checker.dump.composites import CAPTURED
from checker.dump.model import Call, Composite, CompositeKind, DType, TensorSpec, tensor_specs
from checker.judge.observations import BACKWARD, FORWARD, RECORD, STATISTICS, Observation
from checker.judge.programs import Chain
from checker.judge.trial import Trial, build_trials
from checker.plan.case import Case
from checker.records import Failure, Score, SkipReason, Status

_MAY_BE_THE_MODELS = "its eager code may give that too"
_MAY_BE_WORK_SPACE = "no gradient passes through this output, so it may be work space"
_MAY_BE_MEANT = "no call wrote to it; if an extension's kernel is meant to, name that in `functions`"


def composite_trials(case: Case, device: str | None) -> Iterator[list[Trial]]:
    """Against the user's reference of that name, or else against the call's own program."""
    call, composite = case.call, case.call.composite
    assert composite is not None
    is_registrable = composite.kind not in (CompositeKind.SUBCLASS, CompositeKind.OVERWRITE)
    if is_registrable and (row := registered(case.framework).get(call.api)):
        yield from build_trials(replace(case, call=_as_called(call)), device, api=_giving(row, composite.written))
        return
    if reason := _why_not(case, composite):
        raise Skip(SkipReason.OPAQUE, reason)
    chain = Chain(case.framework, composite)
    backward_skip = _why_no_backward(case, composite) or (chain.backward_skip if case.replay else None)
    row = Api(chain, Kind.SUMMING, composite=True, mutates=True, casts=True, reads_layout=True, path=chain.on_device)
    for trials in build_trials(replace(case, call=_as_flat(call, composite)), device, api=row):
        if backward_skip and case.has_backward:
            trials = [replace(trial, wanted=(), backward_skip=backward_skip) for trial in trials]
        yield trials


def _why_not(case: Case, composite: Composite) -> str:
    if composite.kind is CompositeKind.COMPILED and case.replay:
        return composite.forward.gap or "a graph of torch.compile is judged on its recorded outputs, and not replayed"
    if composite.forward.gap and case.has_operator and case.call.outputs is not None:
        return f"{composite.forward.gap}; register a reference for {case.call.api} to have it judged"
    return composite.forward.gap


def _why_no_backward(case: Case, composite: Composite) -> Skip | None:
    if composite.kind is CompositeKind.SUBCLASS:
        inputs = zip(tensor_specs((case.call.args, case.call.kwargs)), composite.forward.inputs, strict=True)
        wrappers = [spec for spec, number in inputs if number is None]
        if any(spec.requires_grad for spec in wrappers):
            return Skip(SkipReason.OPAQUE, "the gradient of a tensor subclass that holds other tensors is not judged")
        if wrappers and case.replay:
            return Skip(SkipReason.OPAQUE, "a subclass's backward is not replayed; use check=True or the task tensor")
    if composite.kind is not CompositeKind.FUNCTION or not case.replay:
        return None
    gap = composite.backward.gap if composite.backward else "its backward was not seen"
    if not gap:
        return None
    if departure := composite.forward.departure or (composite.backward and composite.backward.departure):
        return Skip(SkipReason.NO_REFERENCE, f"its backward need not be its forward's derivative: {departure}")
    return Skip(SkipReason.OPAQUE, f"{gap}, so it cannot be replayed; use check=True or the task tensor")


def _as_called(call: Call) -> Call:
    """Without the tensors that the function took from elsewhere."""
    kwargs = {name: value for name, value in call.kwargs.items() if name != CAPTURED}
    gradients = call.leaf_gradients and call.leaf_gradients[: len(tensor_specs((call.args, kwargs)))]
    return replace(call, kwargs=kwargs, leaf_gradients=gradients)


def _giving(row: Api, written: Sequence[int]) -> Api:
    """The record holds the arguments that a kernel wrote to, after what it returned."""
    if not written:
        return row

    def with_written(function: Any) -> Any:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result, tensors = function(*args, **kwargs), Arguments(list(args), kwargs).tensors
            returned = leaves([result]) if Arguments([result]).tensors else []
            return *returned, *(tensors[at] for at in written)

        return call

    path = with_written(row.path) if callable(row.path) else row.path
    return row.derive(with_written(row.reference), mutates=True, path=path)


def _as_flat(call: Call, composite: Composite) -> Call:
    """With its tensors alone for arguments. One that the program does not read, such as a subclass, is left empty."""
    pairs = zip(tensor_specs((call.args, call.kwargs)), composite.forward.inputs, strict=True)
    args = tuple(TensorSpec("bool", (0,)) if number is None else spec for spec, number in pairs)
    return replace(call, args=args, kwargs={"narrowest": DType(composite.forward.narrowest)})


def observe_unjudged(case: Case, seen: Sequence[Observation]) -> Iterator[Observation]:
    """What the record alone shows, in each direction that no reference has settled."""
    call, composite = case.call, case.call.composite
    assert composite is not None
    if composite.kind is CompositeKind.OVERWRITE:
        yield from _observe_overwrite(call)
        return
    given, outputs = tensor_specs((call.args, call.kwargs)), tensor_specs(call.outputs)
    directions = (
        (FORWARD, given, outputs),
        (BACKWARD, given + outputs + tensor_specs(call.grad_outputs), tensor_specs(call.leaf_gradients)),
    )
    for direction, inputs, results in directions:
        own = [o for o in seen if o.direction == direction and o.status is not Status.SKIP]
        if not any(not (o.inapplicable and o.mismatches) for o in own) and all(map(_is_finite, inputs)):
            yield from _observe_nan(direction, results, composite)


def _is_finite(spec: TensorSpec) -> bool:
    """A subclass has no statistics of its own; the tensors that it holds are among the inputs too."""
    return all(bound is None or math.isfinite(bound) for bound in (spec.min, spec.max))


def _observe_nan(direction: str, results: list[TensorSpec], composite: Composite) -> Iterator[Observation]:
    wrong = [at for at, spec in enumerate(results) if spec.max != spec.max]
    if not wrong:
        return
    doubt = _MAY_BE_THE_MODELS if composite.kind is CompositeKind.COMPILED else ""
    if direction == FORWARD and not any(at == 0 or results[at].requires_grad for at in wrong):
        doubt = doubt or _MAY_BE_WORK_SPACE
    scores = [_wrong(at, results[at], "has a NaN, though all inputs are finite", "NaN or overflow") for at in wrong]
    yield Observation(direction, STATISTICS, scores=scores, doubt=doubt)


def _observe_overwrite(call: Call) -> Iterator[Observation]:
    for before, after in zip(tensor_specs(call.args), tensor_specs(call.outputs), strict=False):
        between = f"{call.kwargs.get('after')} and {call.kwargs.get('before')}"
        message = f"a tensor changed between {between}, from {_values(before)} to {_values(after)}"
        cause = "memory overwritten by another stream, or by a kernel that writes outside its tensors"
        yield Observation(FORWARD, RECORD, scores=[_wrong(0, after, message, cause)], doubt=_MAY_BE_MEANT)


def _values(spec: TensorSpec) -> str:
    return "other values" if spec.min is None or spec.max is None else f"[{spec.min:.5g}, {spec.max:.5g}]"


def _wrong(index: int, spec: TensorSpec, message: str, cause: str) -> Score:
    return Score(
        index, Status.ERROR, spec.dtype, spec.dtype, spec.shape, message=message, cause=cause, failure=Failure.VALUES
    )
