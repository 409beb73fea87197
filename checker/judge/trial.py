"""Rebuilds a case as tensors: a trial is what the device, the bench and the control are all given."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bench_functions.api import Api, Arguments, Reading, Recorded
from bench_functions.catalogue import lookup
from bench_functions.guesses import Guess
from bench_functions.trees import leaves
from checker.devices.base import Gradients, Placement, Skip
from checker.dump.dtypes import is_complex, is_floating
from checker.dump.gradients import argument_slots
from checker.dump.model import Call, TensorSpec, tensor_specs
from checker.errors import InputError
from checker.inputs.arguments import build_arguments, recorded_forms
from checker.inputs.files import load_shared, load_tensor
from checker.inputs.layouts import with_strides_like
from checker.inputs.synthesis import synthesise
from checker.judge.mixed_precision import implicit_cast, promoted_by_scalar
from checker.judge.observations import Basis
from checker.judge.session import rebuilding
from checker.plan.case import Case
from checker.records import SkipReason
from checker.scoring.blocks import BLOCK_ELEMENTS, same_bits
from checker.scoring.precision import is_inexact

_NZ_FORMAT = 29  # CANN's number for it
_STAYED_COMPILED = (
    "this code ran compiled, so the dump has none of its calls; use checker.record without keep_compiled, "
    "or dump its kernels (msprobe's level L2)"
)


@dataclass
class Trial:
    framework: str
    name: str
    api: Api
    arguments: Arguments
    seed: int
    recorded: Sequence[Recorded] = ()  # empty where the dump does not tell
    origins: Sequence[int | None] = ()  # per tensor among the arguments: its place among the dumped ones
    wanted: Sequence[int] = ()  # the tensors whose gradient is judged
    slots: Gradients = field(default_factory=list)  # the incoming gradients as dumped
    backward_skip: Skip | None = None
    basis: Basis = field(default_factory=Basis)
    replay_only: bool = False
    uncast: Sequence[torch.dtype] = ()  # per tensor: its dtype before the cast of mixed precision, if there is one
    placements: Mapping[int, Placement] = field(default_factory=dict)  # by the place among those tensors

    @property
    def has_backward(self) -> bool:
        return bool(self.slots or self.backward_skip)

    @property
    def is_random(self) -> bool:
        return self.api.randomness is not None and self.api.randomness.applies(self.arguments)

    def incoming(self, outputs: Sequence[Any]) -> Gradients:
        """The gradient that arrives at each output. One of another shape is repeated or cut to fit."""
        gradients: Gradients = [None] * len(outputs)
        free = [at for at, output in enumerate(outputs) if is_inexact(output)]
        for position, slot in enumerate(self.slots):
            if slot is None or not is_inexact(slot) or not free:
                continue
            fitting = [at for at in free if outputs[at].shape == slot.shape] or free
            if position in fitting or len(self.slots) != len(outputs):
                at = position if position in fitting else fitting[0]
                gradients[at] = refit(slot, outputs[at].shape)
                free.remove(at)
        return gradients

    def constrained(self, tensors: Sequence[torch.Tensor]) -> "Trial":
        """The same call on other tensors, made valid."""
        arguments = self.arguments.with_tensors(tensors)
        if self.api.constrain:
            arguments = arguments.with_tensors([tensor.clone() for tensor in tensors])
            self.api.constrain(arguments, torch.Generator().manual_seed(self.seed))
            if len(tensors) == len(arguments.tensors):
                arguments = arguments.with_tensors(list(map(_without_needless_copy, tensors, arguments.tensors)))
        return _with_arguments(replace(self, arguments=self.arguments.with_tensors(tensors)), arguments)

    def with_values(self, tensors: Sequence[torch.Tensor], slots: Gradients, layout: "Trial | None" = None) -> "Trial":
        """The same call on other tensors, made valid, and laid out as those of `layout` or else its own."""
        layout = layout or self
        trial = self.constrained(tensors)

        def laid_out(tensor: Any, model: Any) -> Any:
            return tensor if tensor is None or model.is_contiguous() else with_strides_like(tensor, model.stride())

        arranged = list(map(laid_out, trial.arguments.tensors, layout.arguments.tensors))
        slots = list(map(laid_out, slots, layout.slots))
        return replace(trial, arguments=trial.arguments.with_tensors(arranged), slots=slots)

    def redrawn(self, specs: Sequence[TensorSpec], seed: int, slots: Gradients | None = None) -> "Trial":
        """On values that are synthesised from these statistics of the dumped tensors."""
        tensors = [
            old if at is None else refit(synthesise(specs[at], (seed, at)), old.shape).to(old.dtype)
            for old, at in zip(self.arguments.tensors, self.origins, strict=True)
        ]
        return self.with_values(tensors, self.slots if slots is None else slots)


def refit(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    count = math.prod(shape)
    if count == tensor.numel():
        return tensor.reshape(shape)
    if not tensor.numel():
        return tensor.new_ones(shape)
    return tensor.reshape(-1).repeat(math.ceil(count / tensor.numel()))[:count].reshape(shape)


def _without_needless_copy(original: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    is_large = original.numel() > BLOCK_ELEMENTS and original.is_contiguous() and copy.is_contiguous()
    return original if is_large and same_bits(original, copy) else copy


def _with_arguments(trial: Trial, arguments: Arguments) -> Trial:
    """Follows each tensor to its place among rearranged arguments."""
    before, after = trial.arguments.tensors, arguments.tensors
    places = {id(tensor): at for at, tensor in enumerate(before)}
    sources = [places.get(id(t), at if len(before) == len(after) else None) for at, t in enumerate(after)]
    origins = [None if source is None else trial.origins[source] for source in sources]
    wanted = [at for at, source in enumerate(sources) if source in trial.wanted and is_inexact(after[at])]
    return replace(trial, arguments=arguments, origins=origins, wanted=wanted)


def read_real(case: Case, spec: TensorSpec) -> torch.Tensor:
    if 0 in spec.shape:
        return synthesise(spec, (0,))
    if case.regions and spec.data_name in case.regions:
        return load_shared(case.regions[spec.data_name], spec)
    try:
        return load_tensor(case.folder, spec)
    except InputError as error:
        raise Skip(SkipReason.MISSING_TENSOR, str(error)) from error


def build_trials(
    case: Case, device: str | None, constrain: bool = True, api: Api | None = None
) -> Iterator[list[Trial]]:
    """Each call that the record may stand for, with its alternatives. `device` is the kind that runs or ran it."""
    if not (api := api or lookup(case.framework, case.call.api)):
        lacking = f"the catalogue has no reference for {case.call.api}"
        raise Skip(SkipReason.NO_REFERENCE, _STAYED_COMPILED if case.call.api.startswith("Jit.") else lacking)
    with rebuilding():
        dumped = _as_dumped(case, api)
        readings: Iterable[tuple[int, Reading]] = enumerate(_readings(dumped, case.replay))
        if case.replay:  # recorded outputs meet every reading, and fitting one to them is put off until it is needed
            readings = sorted(readings, key=lambda pair: pair[1].guess.rank if pair[1].guess else 0)
        found = False
        for _, alike in itertools.groupby(readings, key=lambda pair: _call_of(pair[1])):
            found = True
            if alternatives := [pair for pair in alike if _may_hold(pair[1], device)]:
                yield from _trials(case, dumped, alternatives, device, constrain)
        if not found:
            raise Skip(SkipReason.CANNOT_REBUILD, "no attributes fit the recorded shapes")


def _readings(dumped: Trial, replayed: bool) -> Iterator[Reading]:
    for reading in dumped.api.readings(dumped.arguments.with_tensors(dumped.arguments.tensors), dumped.recorded):
        promoted = promoted_by_scalar(dumped.framework, reading, dumped.api, dumped.recorded)
        yield promoted or reading
        if promoted and replayed:  # the CPU's kernel need not promote as the recorded one did
            yield replace(reading, cpu_only=True)


def _may_hold(reading: Reading, device: str | None) -> bool:
    return device is None or not ((reading.cpu_only and device != "cpu") or (reading.npu_only and device != "npu"))


def other_meanings(trial: Trial) -> Iterator[Trial]:
    """The alternatives of a call on a probe's values, which the dumped values may not have had."""
    row = lookup(trial.framework, trial.name)
    assert row is not None
    same_call = _call_of(Reading(trial.arguments))
    for reading in row.readings(trial.arguments.with_tensors(trial.arguments.tensors), trial.recorded):
        if not reading.cpu_only and _call_of(reading) == same_call and (reading.api or row) is not trial.api:
            # A script is never made under it, so it needs no number of its own.
            yield replace(trial, api=reading.api or row, basis=replace(trial.basis, reading=-1, note=reading.note))


def _call_of(reading: Reading) -> tuple[Any, ...]:
    """Equal for readings that make the same call on the device."""
    arguments = reading.arguments.with_tensors([id(tensor) for tensor in reading.arguments.tensors])
    return reading.guess, repr(arguments)


def _as_dumped(case: Case, api: Api) -> Trial:
    call, streams = case.call, itertools.count()

    def make(spec: TensorSpec) -> torch.Tensor:
        stream = next(streams)
        return read_real(case, spec) if spec.data_name or case.all_real else synthesise(spec, (case.seed, stream))

    specs = tensor_specs((call.args, call.kwargs))
    arguments, recorded = build_arguments(call, make), recorded_forms(call)
    if not case.replay:
        values = (read_real(case, spec) for spec in tensor_specs(call.outputs))
        recorded = [form._replace(values=value) for form, value in zip(recorded, values, strict=True)]
    trial = Trial(case.framework, call.api, api, arguments, case.seed, recorded, range(len(specs)))
    if call.backward_problem:
        trial.backward_skip = Skip(SkipReason.CANNOT_REBUILD, call.backward_problem)
    elif call.grad_outputs is not None:
        try:
            slots = leaves(call.grad_outputs) or [None]
            trial.slots = [with_strides_like(make(s), s.strides) if isinstance(s, TensorSpec) else None for s in slots]
            trial.wanted = _differentiated(call, specs)
        except Skip as skip:
            trial.backward_skip = skip
    return trial


def _trials(
    case: Case, dumped: Trial, alternatives: list[tuple[int, Reading]], device: str | None, constrain: bool
) -> Iterator[list[Trial]]:
    """Of one call: as it was dumped, or with the cast of mixed precision, or both where the dump leaves that open."""
    alternatives.sort(key=lambda pair: bool(pair[1].note))
    usual, specs = alternatives[0][1], tensor_specs((case.call.args, case.call.kwargs))
    trial = _with_arguments(replace(dumped, api=usual.api or dumped.api), usual.arguments)
    if constrain and trial.api.constrain and not any(spec.data_name for spec in specs):
        trial = trial.constrained(trial.arguments.tensors)
    cast = implicit_cast(trial.framework, trial.name, trial.api, trial.arguments, trial.recorded)
    for chosen in [cast] if cast is None or cast.certain else [None, cast]:
        run = _as_run(trial, specs, chosen and chosen.dtype)
        trials = []
        for number, reading in alternatives:
            note = "; ".join(filter(None, (reading.note, chosen and chosen.note)))
            guess = reading.guess or (Guess(1, complete=True) if chosen and not chosen.certain else None)
            unlikely = reading.unlikely or (reading.cpu_only and device is None)
            basis = Basis(2 * number + (chosen is not None), note, guess, unlikely)
            trials.append(replace(run, api=reading.api or dumped.api, basis=basis, replay_only=reading.replay_only))
        yield trials


def _as_run(trial: Trial, specs: list[TensorSpec], dtype: torch.dtype | None) -> Trial:
    """With the recorded strides, and with its floating-point tensors in `dtype`."""
    tensors = [t.to(dtype) if dtype and t.is_floating_point() else t for t in trial.arguments.tensors]
    strides = [None if origin is None else specs[origin].strides for origin in trial.origins]
    if not trial.api.reads_layout:  # or its reading may know the layout that the dump lost
        tensors = [tensor.contiguous() for tensor in tensors]
    tensors = [with_strides_like(tensor, like) for tensor, like in zip(tensors, strides, strict=True)]
    uncast = [tensor.dtype for tensor in trial.arguments.tensors] if dtype else ()
    placements = _placements(trial, specs) if trial.framework == "pytorch" else {}
    return replace(trial, arguments=trial.arguments.with_tensors(tensors), uncast=uncast, placements=placements)


def _placements(trial: Trial, specs: list[TensorSpec]) -> dict[int, Placement]:
    """A call that was recorded wholly on the CPU is moved to the device whole."""
    mixed = any(spec.device not in (None, "cpu") for spec in specs)
    always_on_host, always_in_nz = (
        {id(leaf) for pick in picks for leaf in leaves(pick(trial.arguments))}
        for picks in (trial.api.on_host, trial.api.in_nz)
    )
    placements = {}
    for at, (tensor, origin) in enumerate(zip(trial.arguments.tensors, trial.origins, strict=True)):
        spec = None if origin is None else specs[origin]
        if id(tensor) in always_on_host or (spec and mixed and spec.device == "cpu"):
            placements[at] = Placement(on_host=True)
        elif spec and spec.npu_format is not None and tensor.dim() == len(spec.shape):
            placements[at] = Placement(npu_format=spec.npu_format, strides=spec.strides)
        elif id(tensor) in always_in_nz and tensor.dim() <= 3:  # with more axes, its shape already is that of NZ
            placements[at] = Placement(npu_format=_NZ_FORMAT)
    return placements


def _differentiated(call: Call, specs: list[TensorSpec]) -> list[int]:
    inexact = [at for at, spec in enumerate(specs) if is_floating(spec.dtype) or is_complex(spec.dtype)]
    if call.leaf_gradients is None and any(spec.requires_grad for spec in specs):
        return [at for at in inexact if specs[at].requires_grad]
    if call.leaf_gradients is None and any(spec.requires_grad is not None for spec in specs):
        return inexact
    if (slots := argument_slots(call)) is not None:
        return [at for at in inexact if slots.get(at, True) is not None] or inexact
    shapes, matched = Counter(spec.shape for spec in tensor_specs(call.grad_inputs)), []
    for at in inexact:
        if shapes[specs[at].shape]:
            shapes[specs[at].shape] -= 1
            matched.append(at)
    return matched or inexact
