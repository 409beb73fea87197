"""Probes repeat a call with another layout, narrower, structured or special values, or nearby shapes."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from bench_functions.api import Kind
from checker.devices.base import Skip, writes_arguments
from checker.inputs.layouts import channels_last, gapped, transposed
from checker.inputs.variations import nearby_sizes, resized, with_one_special, with_special_pairs
from checker.judge.bench import Bench
from checker.judge.blockwise import BlockwiseBench
from checker.judge.observations import BACKWARD, FORWARD
from checker.judge.repeats import is_device_kernel, repeat, repeat_finding, require_new_draws
from checker.judge.replay import Replay, Variation
from checker.judge.session import rebuilding
from checker.judge.structure import is_defined, masked_rows, structures
from checker.judge.trial import Trial, other_meanings
from checker.plan.case import Case
from checker.records import Status

PROBES_THAT_VARY = ("layout", "merged", "structure", "shapes", "values")
_IN_GRADIENTS = "with non-contiguous incoming gradients"


def run_probes(plain: Replay) -> None:
    """After the first launch of the call as it was dumped."""
    trial, session = plain.trial, plain.session
    probes, outputs = session.task.options.probes, plain.tested.outputs
    if not probes or trial.api.kind is Kind.SHAPE_ONLY or any(o.is_fault for o in plain.observations):
        return
    right = {o.direction for o in plain.observations if o.status is Status.PASS}
    failed = any(o.status.is_finding for o in plain.observations)
    if trial.is_random:
        return None if failed else require_new_draws(plain)
    before = len(session.kept)
    if failed:
        repeat_finding(plain)
    else:
        repeat(plain, probed=_has_layouts(trial, outputs) and not trial.api.contiguous_only)
    plain.release()
    # A call that fails in the dumped layout may be right in the usual one.
    for probe in PROBES_THAT_VARY if right or plain.last_launch.strided else ():
        if probe != "layout" and FORWARD not in right:
            return
        if probe in probes or probe in ("merged", "structure"):
            for replay in _replays(plain, probe, outputs):
                if any(o.is_fault for o in session.kept[before:]):
                    return
                observations = replay.launch()
                if any(o.is_fault for o in observations):  # on an accelerator, every later launch would fail too
                    return
                if probe != "layout" and any(o.mismatches for o in observations) and _fits_another_meaning(replay):
                    continue
                if any(o.status.is_finding and o.direction in right for o in observations):
                    repeat_finding(replay)
                    if probe == "layout":  # strides are not to blame for what a plain repeat also shows
                        repeat_finding(plain)
                    right -= {o.direction for o in observations if o.status.is_finding}
                    if not right or (probe != "layout" and FORWARD not in right):
                        break


def probe_one_block(whole: Replay) -> None:
    """Each further launch of a huge call would hold its tensors once more, so a block of it stands in."""
    session, bench, forward = whole.session, whole.comparison.bench, whole.observations[0]
    if not session.task.options.probes or any(o.status.is_finding for o in whole.observations):
        return
    if not isinstance(bench, BlockwiseBench) or any(place.npu_format for place in bench.trial.placements.values()):
        session.keep(replace(forward, scores=[], notes=["it is too large to be probed"]))
        return
    blocks = bench.cut.blocks
    session.keep(replace(forward, scores=[], notes=[f"the probes ran on the first of its {len(blocks)} blocks"]))
    whole.release()
    block = bench.cut.of_trial(bench.trial, blocks[0])
    packed = block.arguments.with_tensors([tensor.clone() for tensor in block.arguments.tensors])
    block = replace(block, arguments=packed, slots=[slot if slot is None else slot.clone() for slot in block.slots])
    with rebuilding():
        comparison = whole.comparison.on(Bench(block))
    replay = Replay(session, comparison, Variation(block, "block", "on its first block alone"))
    replay.launch(keep_right=False)
    run_probes(replay)


def _fits_another_meaning(replay: Replay) -> bool:
    with suppress(Skip), rebuilding():
        for trial in other_meanings(replay.trial):
            comparison = replay.comparison.on(Bench(trial))
            if all(observation.status is Status.PASS for observation in replay.under(comparison)):
                replay.try_alternative(comparison)
                return True
    return False


def _replays(plain: Replay, probe: str, outputs: list[Any]) -> Iterator[Replay]:
    session, backward_ran = plain.session, False
    thorough = is_device_kernel(plain) or (probe == "structure" and "values" in session.task.options.probes)
    for variation in variations(session.task.case, plain.comparison.trial, probe, outputs, thorough):
        if probe != "layout":
            try:
                with rebuilding():
                    bench = Bench(variation.trial)
            except Skip:  # the bench does not take this call either
                continue
            if probe != "structure" or is_defined(variation, bench, plain.comparison.bench):
                yield Replay(session, plain.comparison.on(bench), variation)
        elif variation.description != _IN_GRADIENTS or not backward_ran:
            replay = Replay(session, plain.comparison, variation, like=plain)
            yield replay
            launched = replay.last_launch.strided and replay.observations
            backward_ran |= any(o.direction == BACKWARD and not o.skip for o in launched or ())


def variations(case: Case, trial: Trial, probe: str, outputs: list[Any], thorough: bool = True) -> Iterator[Variation]:
    if probe == "layout":
        return _layouts(trial, outputs, thorough)
    if probe == "merged":
        return _narrowest(case, trial)
    if probe == "structure":
        return structures(case, trial, thorough)
    return chain(_special_values(trial, outputs), masked_rows(trial)) if probe == "values" else _nearby_shapes(trial)


def _has_layouts(trial: Trial, outputs: list[Any]) -> bool:
    tensors = (*trial.arguments.tensors, *trial.incoming(outputs))
    return not trial.api.reads_layout and any(tensor is not None and tensor.numel() > 1 for tensor in tensors)


def _layouts(trial: Trial, outputs: list[Any], thorough: bool) -> Iterator[Variation]:
    tensors, incoming = trial.arguments.tensors, trial.incoming(outputs)
    everything = [tensor for tensor in (*tensors, *incoming) if tensor is not None]
    if not _has_layouts(trial, outputs):
        return

    def laid_out(description: str, arrange: Callable[[Any], Any], inputs: bool = True, **changes: Any) -> Variation:
        arguments = trial.arguments.with_tensors(list(map(arrange, tensors))) if inputs else trial.arguments
        slots = [None if gradient is None else arrange(gradient) for gradient in incoming]
        return Variation(replace(trial, arguments=arguments, slots=slots, **changes), "layout", description, True)

    contiguous = all(tensor.is_contiguous() for tensor in everything)
    if not contiguous:
        yield laid_out("with contiguous inputs", torch.Tensor.contiguous)
    if thorough and contiguous:
        yield laid_out("with its inputs inside a larger buffer", torch.Tensor.contiguous)
    if trial.api.contiguous_only:
        return
    if contiguous or thorough:
        yield laid_out("with non-contiguous inputs", transposed)
        if trial.wanted:  # `view` refuses such inputs, but must take such gradients
            yield laid_out(_IN_GRADIENTS, transposed, inputs=False)
    if writes_arguments(trial.api, trial.arguments):  # with a gradient, autograd would hand the kernel a packed copy
        yield laid_out("with gaps between its elements", gapped, wanted=())
    # On the CPU, only PyTorch's layers have such a path.
    has_path = thorough or (trial.framework == "pytorch" and trial.api.kind not in (Kind.EXACT, Kind.POINTWISE))
    if has_path and any(tensor.dim() in (4, 5) for tensor in tensors):
        yield laid_out("with channels-last inputs", channels_last)


def _narrowest(case: Case, trial: Trial) -> Iterator[Variation]:
    if case.narrowest:
        narrow = trial.redrawn(case.narrowest, case.seed + 1)
        yield Variation(narrow, "merged", "with the narrowest values of the merged calls")


def _special_values(trial: Trial, outputs: list[Any]) -> Iterator[Variation]:
    tensors = trial.arguments.tensors
    shape = next((output.shape for output in outputs if isinstance(output, torch.Tensor)), None)
    selects = trial.api.kind in (Kind.EXACT, Kind.RANKING)
    if (selects or trial.api.kind is Kind.POINTWISE) and tensors and shape == max(tensors, key=torch.numel).shape:
        varied = with_special_pairs(tensors)
    else:
        varied = with_one_special(tensors, (math.nan, math.inf, -math.inf) if selects else (math.nan,))
    for special in varied:  # gradients at such values are a matter of convention
        yield Variation(replace(trial, wanted=()).constrained(special), "values", "with special values")


def _nearby_shapes(trial: Trial) -> Iterator[Variation]:
    tensors = trial.arguments.tensors
    for size, other in nearby_sizes(tensors):
        arguments = trial.arguments.with_tensors(tensors, lambda x: other if type(x) is int and x == size else x)  # noqa: B023
        try:
            with rebuilding():
                nearby = replace(trial, arguments=arguments, recorded=())
                nearby = nearby.constrained([resized(tensor, size, other) for tensor in tensors])
        except Skip:  # the sizes no longer fit together
            continue
        yield Variation(nearby, "shapes", f"with size {other} in place of {size}")
