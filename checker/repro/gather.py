"""A worker's part: finds inputs that show a finding, writes them into a script, and tries that script."""

import io
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bench_functions.catalogue import lookup
from bench_functions.trees import map_leaves
from checker.dump.model import TensorSpec, tensor_specs
from checker.inputs.variations import with_special_pairs
from checker.judge.recorded import judge_recorded_gradients, recorded_results
from checker.judge.session import Session, gist
from checker.judge.trial import Trial, build_trials
from checker.plan.case import Case, Task
from checker.repro import Answer, Request
from checker.repro.script import shows_failure, write_script
from checker.repro.search import Search, Sighting, largest, with_values
from checker.repro.source import Drawings, Unwritable

_SEEDS = 3
_ADVICE = "--save-error-data gives the script the dump's own"
NOT_SHOWN = f"the script's synthesised inputs do not show the failure; {_ADVICE}"


def gather(task: Task, session: Session) -> Answer:
    request, answer = task.extra, Answer()
    search = Search(request, session)
    try:
        if task.options.save_error_data:
            answer.tensors = dict(_error_data(_as_judged(search, _trial(task.case, request)), task.case))
        if request.script:
            answer.script, answer.note = _script(search)
    except Exception as error:
        answer.note = f"no script: {error if isinstance(error, Unwritable) else gist(error)}"
    return answer


def _trial(case: Case, request: Request) -> Trial:
    """In the reading that was judged."""
    api = lookup(case.framework, case.call.api)
    assert api is not None
    trials = build_trials(case, api)
    first = next(trials)
    return next((t for t in itertools.chain([first], trials) if not t.note or t.note in request.result.notes), first)


def _as_judged(search: Search, trial: Trial) -> Sighting:
    """The finding's own call, with what the device gave where that can be had."""
    case = search.session.task.case
    if case.replay and search.request.use_device:
        return search.failing(trial, exactly=False) or search.replay(next(search.varied(trial), trial))
    seen = Sighting(next(search.varied(trial), trial), search.session)
    if not case.replay:
        seen.forward(recorded_results(case))
        if search.backward:
            judge_recorded_gradients(case, seen, seen.outputs)
    return seen


def _error_data(seen: Sighting, case: Case) -> Iterator[tuple[str, bytes]]:
    bench = seen.bench
    for part, values in {
        "forward.input": bench.tensors,
        "forward.output.device": seen.outputs,
        "forward.output.bench": bench.first.outputs,
        "backward.input": seen.trial.incoming(bench.first.outputs) if bench.wanted else [],
        "backward.output.device": seen.gradients,
        "backward.output.bench": bench.first.gradients,
    }.items():
        for at, tensor in enumerate(values):
            if isinstance(tensor, torch.Tensor):
                content, tensor = io.BytesIO(), tensor.detach().clone()
                if case.framework == "pytorch":
                    torch.save(tensor, content)
                else:  # NumPy has no bfloat16 or float8
                    narrow = tensor.is_floating_point() and tensor.dtype != torch.float16 and tensor.dtype.itemsize < 4
                    np.save(content, (tensor.float() if narrow else tensor).numpy())
                yield f"{part}.{at}.{'pt' if case.framework == 'pytorch' else 'npy'}", content.getvalue()


def _synthesised(case: Case, request: Request) -> Iterator[Trial]:
    """From the statistics alone: other seeds, then the ties and special values that real tensors may hold."""

    def without_values(value: Any) -> Any:
        return replace(value, data_name=None) if isinstance(value, TensorSpec) else value

    args, kwargs, grad_outputs = map_leaves(without_values, (case.call.args, case.call.kwargs, case.call.grad_outputs))
    case = replace(
        case, call=replace(case.call, args=args, kwargs=kwargs, grad_outputs=grad_outputs), replay=True, all_real=False
    )
    for seed in range(case.seed, case.seed + _SEEDS):
        yield (trial := _trial(replace(case, seed=seed), request))
    tensors = trial.arguments.tensors
    rounded = [tensor.round() if tensor.is_floating_point() else tensor for tensor in tensors]
    for varied in itertools.chain([rounded], itertools.islice(with_special_pairs(tensors), 4)):
        yield with_values(trial, varied, trial.slots, trial)


def _script(search: Search) -> tuple[str, str]:
    """The script, and a note if it does not show the failure."""
    session, request, drawings = search.session, search.request, Drawings()
    case, call = session.task.case, session.task.case.call
    is_real = not case.replay or any(s.data_name for s in tensor_specs((call.args, call.kwargs, call.grad_outputs)))
    uses_real = is_real and session.task.options.save_error_data
    trials = iter([_trial(case, request)]) if uses_real else _synthesised(case, request)
    trial = next(trials)
    origin = "the dump's own" if uses_real else "synthesised from the dump's statistics"

    def drawn(trial: Trial) -> Trial:
        tensors = [drawings.like(tensor) for tensor in trial.arguments.tensors]
        return with_values(trial, tensors, [g if g is None else drawings.like(g) for g in trial.slots], trial)

    def untried(remark: str = "") -> str:
        seen = Sighting(next(search.varied(drawn(trial)), trial), session)
        return write_script(seen, session, drawings, origin + remark)

    def tried(seen: Sighting, origin: str) -> tuple[str, str]:
        for per_element in (False, True):
            script = write_script(seen, session, drawings, origin, per_element)
            if (case.replay and not request.use_device) or shows_failure(script, session):
                return script, ""
        note = "the script's own comparison does not show the failure"
        return write_script(seen, session, drawings, f"{origin}. Note: {note}"), note

    if not (case.replay and request.use_device):
        if uses_real:
            with suppress(Unwritable):
                return tried(_as_judged(search, trial), origin)
        origin = "drawn from the dump's own values" if uses_real else origin
        return untried("" if case.replay else f", and not tried on a device. If they pass, {_ADVICE}"), ""

    found = search.smallest(trial)
    if not found and is_real:
        other = next((other for other in trials if search.failing(other)), None)
        found = search.smallest(other) if other else None
    if not found:
        note = NOT_SHOWN if is_real and not uses_real else "the failure did not come again when the script was made"
        return untried(f". Note: {note}"), note
    shrunk, seen = found
    origin += ", then shrunk" if largest(shrunk) < largest(trial) else ""
    simpler = drawn(shrunk)
    seen = search.failing(simpler) or seen if drawings else seen
    return tried(seen, origin)
