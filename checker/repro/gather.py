"""A worker's part: finds inputs that show a finding, writes them into a script, and tries that script."""

import io
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from checker.devices.base import Skip
from checker.devices.messages import gist
from checker.dump.model import tensor_specs
from checker.inputs.synthesis import synthesise
from checker.inputs.variations import with_special_pairs
from checker.judge.observe import compare_with, trials_of
from checker.judge.recorded import observe_record, recorded_outputs
from checker.judge.replay import Variation
from checker.judge.session import Session
from checker.judge.trial import Trial, refit
from checker.judge.verdict import decide
from checker.plan.case import Case
from checker.records import Failure
from checker.repro import Answer, ReproTask, shows_only_in_statistics, symptom_of
from checker.repro.script import shows_failure, write_script
from checker.repro.search import Example, Search, largest
from checker.repro.source import Drawings, Unwritable

_SEEDS = 3
_ADVICE = "--save-error-data gives the script the dump's own"
NOT_SHOWN = f"the script's synthesised inputs do not show the failure; {_ADVICE}"


def gather(task: ReproTask, session: Session) -> Answer:
    raised = any(symptom_of(verdict).failure is Failure.RAISED for verdict in task.result.verdicts.values())
    if raised and session.on_accelerator:  # after one fault every call fails, so a search would find any
        task = replace(task, use_device=False)
    answer, search = Answer(), Search(task, session)
    try:
        trials = (trial for alternatives in trials_of(session) for trial in alternatives)
        any_reading = shows_only_in_statistics(task.result)
        trial = next(t for t in trials if any_reading or t.basis.reading == task.result.reading)
        if task.options.save_error_data:
            answer.tensors = dict(_error_data(_as_judged(search, trial), task.case))
        if task.script:
            answer.script, answer.note = _script(search, trial)
    except Exception as error:
        answer.note = f"no script: {error if isinstance(error, (Unwritable, Skip)) else gist(error)}"
    return answer


def _as_judged(search: Search, trial: Trial) -> Example:
    """The finding's own call, with what the device gave where that can be had."""
    case = search.task.case
    if not case.replay:
        comparison = compare_with(search.session, trial if search.backward else replace(trial, wanted=()))
        observations, tested = observe_record(case, comparison, recorded_outputs(case, trial))
        return Example(comparison, tested, decide(observations, search.backward).verdicts)
    if not search.task.use_device:
        return search.unlaunched(trial)
    return search.failing(trial, exactly=False) or search.launched(next(search.varied(trial), Variation(trial)))


def _error_data(seen: Example, case: Case) -> Iterator[tuple[str, bytes]]:
    bench = seen.bench
    for part, values in {
        "forward.input": bench.tensors,
        "forward.output.device": seen.tested.outputs,
        "forward.output.bench": bench.first.outputs,
        "backward.input": seen.trial.incoming(bench.first.outputs) if bench.wanted else [],
        "backward.output.device": seen.tested.gradients,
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


def _synthesised(case: Case, judged: Trial) -> Iterator[Trial]:
    """From the statistics alone: other seeds, then the ties and special values that real tensors may hold."""
    specs, incoming = tensor_specs((case.call.args, case.call.kwargs)), tensor_specs(case.call.grad_outputs)
    for seed in range(case.seed, case.seed + _SEEDS):
        drawn = (synthesise(spec, (seed, at)) for at, spec in enumerate(incoming, len(specs)))
        slots = [None if slot is None else refit(next(drawn), slot.shape) for slot in judged.slots]
        yield (trial := judged.redrawn(specs, seed, slots))
    tensors = trial.arguments.tensors
    rounded = [tensor.round() if tensor.is_floating_point() else tensor for tensor in tensors]
    for varied in itertools.chain([rounded], itertools.islice(with_special_pairs(tensors), 4)):
        yield trial.with_values(varied, trial.slots)


def _script(search: Search, judged: Trial) -> tuple[str, str]:
    """The script, and a note if it does not show the failure."""
    session, task, drawings = search.session, search.task, Drawings()
    case, call = task.case, task.case.call
    is_real = not case.replay or any(s.data_name for s in tensor_specs((call.args, call.kwargs, call.grad_outputs)))
    uses_real = is_real and task.options.save_error_data
    trials = _synthesised(case, judged) if is_real and not uses_real else iter([judged])
    trial = next(trials)
    origin = "the dump's own" if uses_real else "synthesised from the dump's statistics"

    def drawn(trial: Trial) -> Trial:
        tensors = [drawings.like(tensor) for tensor in trial.arguments.tensors]
        return trial.with_values(tensors, [g if g is None else drawings.like(g) for g in trial.slots])

    def untried(remark: str = "") -> str:
        seen = search.unlaunched(drawn(trial))
        return write_script(seen, task, session, drawings, origin + remark)

    def tried(seen: Example, origin: str) -> tuple[str, str]:
        for per_element in (False, True):
            script = write_script(seen, task, session, drawings, origin, per_element)
            if (case.replay and not task.use_device) or shows_failure(script, task, session):
                return script, ""
        note = "the script's own comparison does not show the failure"
        return write_script(seen, task, session, drawings, f"{origin}. Note: {note}"), note

    if not (case.replay and task.use_device):
        if uses_real:
            with suppress(Unwritable):
                return tried(_as_judged(search, trial), origin)
        origin = "drawn from the dump's own values" if uses_real else origin
        if shows_only_in_statistics(task.result):
            return untried(", and not tried. Run it on the device that made the dump"), ""
        return untried("" if case.replay else f", and not tried on a device. If they pass, {_ADVICE}"), ""

    if task.symptom.after:
        note = f"the script makes this call alone; it goes wrong only after {task.symptom.after}"
        return untried(f". Note: {note}"), note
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
