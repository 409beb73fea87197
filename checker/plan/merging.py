"""Turns dumps into the cases to judge, merging calls that would be replayed alike."""

import fnmatch
import hashlib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bench_functions.trees import map_leaves
from checker.dump.dtypes import is_floating
from checker.dump.model import Call, Dump, TensorSpec, Value, tensor_specs
from checker.options import Options
from checker.plan.case import Case, LikeCalls
from checker.plan.collectives import Collectives
from checker.plan.lists import shorten_lists
from checker.records import CaseResult, SkipReason, Verdict

TENSOR_TASKS = ("tensor", "overflow_check")  # their tensors are never made up
# A merged case is also tried at its narrowest range if that is so many times narrower. For a large case this doubles
# the time, so it takes values that lie close together far from 0: sizes within one power of ten differ less.
_NARROWER_IF_SMALL, _NARROWER_IF_LARGE = 2, 16


@dataclass
class Plan:
    cases: list[Case] = field(default_factory=list)
    # Per call of each dump in turn: the number of its case, or its result where there is nothing to run.
    assignments: list[int | CaseResult] = field(default_factory=list)
    alike: dict[Hashable, LikeCalls] = field(default_factory=dict)  # whether or not they are merged


def plan_cases(dumps: Sequence[Dump], options: Options) -> Plan:
    plan, selected, collectives = Plan(), selector(options), Collectives(dumps)
    merged: dict[Hashable, int] = {}
    alike: dict[Hashable, LikeCalls] = {}
    widest: dict[int, list[TensorSpec]] = {}
    narrowest: dict[int, list[TensorSpec]] = {}
    skips: dict[tuple[SkipReason, str, bool], CaseResult] = {}

    def skipped(call: Call, reason: SkipReason, message: str) -> CaseResult:
        key = (reason, message, call.backward_position is not None)
        if key not in skips:
            verdict = Verdict.skip(reason, message)
            skips[key] = CaseResult(verdict, verdict if key[2] else None)
        return skips[key]

    for dump in dumps:
        # Asking for a device run in any way means that the recorded outputs are not what is being asked about.
        always_replay = options.replay or options.target not in (None, dump.framework) or options.probes > {"layout"}
        all_real = dump.task in TENSOR_TASKS
        for call in dump.calls:
            if not selected(dump.label, call):
                plan.assignments.append(skipped(call, SkipReason.NOT_SELECTED, "left out by --include or --exclude"))
                continue
            exchange = call.problem or collectives.exchange(call)
            if isinstance(exchange, str):
                plan.assignments.append(skipped(call, SkipReason.CANNOT_REBUILD, exchange))
                continue
            specs: list[TensorSpec] = []
            results: list[TensorSpec] = []
            inputs = _signature(_inputs(call), specs, by_values=True)
            recorded = _signature((call.outputs, call.grad_inputs, call.leaf_gradients), results, by_values=False)
            signature: tuple[Any, ...] = (dump.framework, call.api, call.backward_problem, inputs, recorded)
            if call.composite:  # no rule bounds its statistics, and a NaN among them is judged with its case
                signature += (repr(call.composite), *(spec.max != spec.max for spec in results))
            else:
                if not (like := alike.get(signature)):
                    shapes = _signature(_inputs(call), [], False)
                    form = (dump.framework, call.api, call.backward_problem, shapes, recorded)
                    like = alike[signature] = plan.alike.setdefault(form, LikeCalls(dump.framework))
                like.calls.append(call)
                like.specs += specs + results
            real = all_real or bool(exchange) or any(spec.data_name for spec in specs)
            mergeable = options.merge and not real
            number = merged.setdefault(signature, len(plan.cases)) if mergeable else len(plan.cases)
            plan.assignments.append(number)
            if number < len(plan.cases):
                plan.cases[number].calls += 1
                _widen(widest[number], narrowest[number], specs)
                continue
            if mergeable:  # the case gets specs of its own to widen
                call = _with_own_inputs(call)
                widest[number], narrowest[number] = tensor_specs(_inputs(call)), specs
            identity = repr((options.seed, signature, "" if mergeable else call.name)).encode()
            seed = int.from_bytes(hashlib.blake2b(identity, digest_size=7).digest(), "big")
            replay = not exchange and (always_replay or not (all_real or (real and _can_judge_recorded(call))))
            name, folder = dump.label + call.name, dump.path.parent
            plan.cases.append(Case(name, call, dump.framework, folder, seed, replay, all_real, exchange))
            plan.cases[-1].in_blocks = plan.cases[-1].is_huge
    for number, specs in narrowest.items():
        case = plan.cases[number]
        if case.calls > 1 and _much_narrower(case, specs, widest[number]):
            case.narrowest = specs[: len(tensor_specs((case.call.args, case.call.kwargs)))]
        shorten_lists(case)
    return plan


def _inputs(call: Call) -> Value:
    return call.args, call.kwargs, call.grad_outputs


def _with_own_inputs(call: Call) -> Call:
    args, kwargs, grad_outputs = map_leaves(lambda x: replace(x) if isinstance(x, TensorSpec) else x, _inputs(call))
    return replace(call, args=args, kwargs=kwargs, grad_outputs=grad_outputs)


def _has_files(value: Value) -> bool:
    return any(spec.data_name for spec in tensor_specs(value))


def _can_judge_recorded(call: Call) -> bool:
    """Not where the dump saved the inputs alone, or only some of them."""
    outputs = [spec for spec in tensor_specs(call.outputs) if 0 not in spec.shape]
    inputs = [spec for spec in tensor_specs((call.args, call.kwargs)) if 0 not in spec.shape]
    return all(spec.data_name for spec in inputs) and (not outputs or _has_files(call.outputs))


def selector(options: Options) -> Callable[[str, Call], bool]:
    if not options.include and not options.exclude:
        return lambda _label, _call: True
    include, exclude = (
        re.compile("|".join(map(fnmatch.translate, globs)) or default)
        for globs, default in ((options.include, ""), (options.exclude, "(?!)"))
    )

    def selected(label: str, call: Call) -> bool:
        names = names_of(label, call)
        return any(map(include.match, names)) and not any(map(exclude.match, names))

    return selected


def unmatched_globs(dumps: Sequence[Dump], options: Options) -> list[str]:
    globs = dict.fromkeys((*options.include, *options.exclude))
    if not globs:
        return []
    names = {name for dump in dumps for call in dump.calls for name in names_of(dump.label, call)}
    return [glob for glob in globs if glob not in names and not fnmatch.filter(names, glob)]


def names_of(label: str, call: Call) -> tuple[str, ...]:
    return label + call.name, call.name, call.api, call.api.rpartition(".")[2]


def _signature(values: Iterable[Value], specs: list[TensorSpec], by_values: bool) -> tuple[Any, ...]:
    """What calls must share to merge. The tensors are added to `specs`. A large dump calls this millions of times."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is TensorSpec:
            specs.append(value)
            if by_values:
                layout = value.strides if value.npu_format is None else (value.strides, value.npu_format)
                value_class = _value_class(value.min, value.max)
                parts.append((value.dtype, value.shape, value.requires_grad, layout, value_class))
            else:
                parts.append((value.dtype, value.shape))
        elif value is None or kind is int:
            parts.append(value)
        elif kind is tuple:
            parts.append(_signature(value, specs, by_values))
        elif kind is dict:
            parts.append(tuple(zip(value, _signature(value.values(), specs, by_values), strict=True)) if value else ())
        else:
            parts.append(repr(value))  # 1, 1.0 and True must differ
    return tuple(parts)


def _value_class(low: float | None, high: float | None) -> Hashable:
    if low is None or high is None:
        return None
    size = max(-low, high)
    if not size < math.inf:
        return tuple(_value_class(bound, bound) if math.isfinite(bound) else repr(bound) for bound in (low, high))
    return (low > 0) - (low < 0), (high > 0) - (high < 0), low == high, math.floor(math.log10(size)) if size > 0 else 0


def _spread(spec: TensorSpec) -> float:
    return math.nan if spec.min is None or spec.max is None else spec.max - spec.min


def _much_narrower(case: Case, narrowest: list[TensorSpec], widest: list[TensorSpec]) -> bool:
    factor = _NARROWER_IF_SMALL if case.is_small else _NARROWER_IF_LARGE
    inputs = len(tensor_specs((case.call.args, case.call.kwargs)))
    pairs = zip(narrowest[:inputs], widest, strict=False)
    return any(is_floating(narrow.dtype) and factor * _spread(narrow) < _spread(wide) for narrow, wide in pairs)


def _widen(widest: list[TensorSpec], narrowest: list[TensorSpec], specs: list[TensorSpec]) -> None:
    for at, (ours, theirs) in enumerate(zip(widest, specs, strict=True)):
        if ours.min is None or ours.max is None or theirs.min is None or theirs.max is None:
            continue
        if theirs.max - theirs.min < _spread(narrowest[at]):
            narrowest[at] = theirs
        if theirs.max - theirs.min > ours.max - ours.min:
            ours.mean, ours.norm = theirs.mean, theirs.norm
        if theirs.min < ours.min:
            ours.min = theirs.min
        if theirs.max > ours.max:
            ours.max = theirs.max
        if ours.finite_range and theirs.finite_range:
            bounds = ours.finite_range + theirs.finite_range
            ours.finite_range = min(bounds), max(bounds)
