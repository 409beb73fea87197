"""Looks for the smallest call that fails as a finding does."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from bench_functions.api import Kind
from checker.devices.base import Gradients, Skip
from checker.inputs.layouts import with_strides_like
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Judge
from checker.judge.probes import changed_arguments, variations
from checker.judge.session import DeviceFault, Session
from checker.judge.trial import Trial
from checker.records import CaseResult, Status, Verdict
from checker.repro import Request, symptom, worst_score
from checker.scoring.evidence import Expectation
from checker.scoring.precision import is_inexact

SMALL = 64  # elements in the largest tensor
MOST_TRIES = 12
_LEAST_SHRUNK = 5  # smaller numbers among the arguments are axes and kernel sizes


class Sighting(Judge):
    """A judge that keeps what it was shown, and its verdicts."""

    def __init__(self, trial: Trial, session: Session) -> None:
        own_control = bool(session.device and session.task.case.replay and session.device.shares_bench_kernels)
        super().__init__(Bench(trial), session.task.options.standard, own_control)
        self.outputs: list[Any] = []
        self.gradients: Gradients = []
        self.judged_gradients = self.bench.wanted
        self.verdicts: dict[str, Verdict] = {}

    def forward(self, outputs: list[Any]) -> Verdict:
        self.outputs = outputs
        return self.verdicts.setdefault("forward", super().forward(outputs))

    def backward(self, outputs: list[Any], gradients: Gradients, known: list[int] | None = None) -> Verdict:
        self.gradients = gradients
        self.judged_gradients = [at for at in self.bench.wanted if known is None or at in known]
        return self.verdicts.setdefault("backward", super().backward(outputs, gradients, known))

    def forms(self, outputs: list[Any]) -> list[Any]:
        return self._canonical(outputs)

    def output_looks(self) -> Iterator[tuple[int, Iterator[Expectation]]]:
        """Of each output that is a tensor or a number."""
        kind = Kind.POINTWISE if self.api.kind is Kind.RANDOM else self.api.kind
        for at, form in enumerate(self._forms(self.bench.first)):

            def pick(outcome: Outcome, at: int = at) -> Any:
                forms = outcome.outputs if outcome is vars(self.bench).get("sensitivity") else self._forms(outcome)
                return forms[at] if at < len(forms) else None

            if isinstance(form, (torch.Tensor, int, float)):
                yield at, self._looks(pick, kind, tuple(filter(is_inexact, self.bench.tensors)))

    def output_dtype(self, at: int) -> torch.dtype:
        """The precision that an inexact output is judged at."""
        outputs = self.outputs or (self.bench.native.outputs if self.bench.native else [])
        candidates = filter(is_inexact, (*outputs[at : at + 1], *outputs, *self.bench.tensors))
        return next((tensor.dtype for tensor in candidates), torch.float64)


def largest(trial: Trial) -> int:
    return max((tensor.numel() for tensor in trial.arguments.tensors), default=0)


@dataclass
class Search:
    request: Request
    session: Session

    def __post_init__(self) -> None:
        score = worst_score(self.request.verdict)
        self.probe = score.probe if score else ""
        self.backward = bool((backward := self.request.result.backward) and backward.status.is_finding)

    def varied(self, trial: Trial) -> Iterator[Trial]:
        """The calls that the finding's probe makes of a trial."""
        trial = trial if self.backward else replace(trial, wanted=())
        if not self.probe:
            yield trial
            return
        outputs = Bench(replace(trial, wanted=())).first.outputs
        options = list(variations(trial, self.probe, outputs))
        named = [option for option in options if self.request.verdict.message.startswith(option.description)]
        yield from (option.trial for option in named or options)

    def replay(self, trial: Trial) -> Sighting:
        seen, direction = Sighting(trial, self.session), "forward"
        try:
            execution = self.session.forward(trial, seen.bench)
            result = CaseResult(seen.forward(execution.outputs))
            if seen.bench.wanted:
                direction = "backward"
                incoming = trial.incoming(execution.outputs)
                with suppress(Exception if self.request.direction == "forward" else Skip):
                    seen.backward(execution.outputs, self.session.backward(execution, incoming, seen.bench))
            changed_arguments(trial, execution, result)
            seen.verdicts["forward"] = result.forward
        except DeviceFault as fault:
            seen.verdicts[direction] = Verdict(Status.ERROR, str(fault))
        return seen

    def failing(self, trial: Trial, exactly: bool = True) -> Sighting | None:
        """The replay of a trial, if it fails as the finding does."""
        wanted = self.request.verdict
        with suppress(Exception):  # a call that the bench or the device refuses shows nothing
            for varied in self.varied(trial):
                seen = self.replay(varied)
                verdict = seen.verdicts.get(self.request.direction)
                if not verdict or not verdict.status.is_finding:
                    continue
                if _is_measured(verdict) and _is_measured(wanted):
                    # A probe sets the status and the cause itself, and few elements show no cause.
                    alike = verdict.status is wanted.status and symptom(verdict) in ("", symptom(wanted))
                    if alike or self.probe or not exactly:
                        return seen
                elif symptom(verdict) == symptom(wanted):
                    return seen
        return None

    def smallest(self, trial: Trial) -> tuple[Trial, Sighting] | None:
        """Small calls are tried first, since they cost least; each that fails is shrunk further."""
        found, tries, hopeless = None, 0, set[tuple[tuple[int, int], ...]]()
        if self.probe == "shapes" and (seen := self.failing(trial)):  # from here on, that is the call
            found, trial, self.probe = (seen.trial, seen), seen.trial, ""
        while _is_large(trial):
            for sizes in _smaller_sizes(trial):
                if (key := tuple(sizes.items())) in hopeless or tries >= MOST_TRIES:
                    continue
                tries += 1
                hopeless.add(key)
                if (smaller := _with_sizes(trial, sizes)) and (seen := self.failing(smaller)):
                    found, trial = (smaller, seen), smaller
                    break
            else:
                break
        if not found and (seen := self.failing(trial, exactly=False)):
            found = trial, seen
        if found and _is_large(trial) and (few := _worst_elements(*found)) and (seen := self.failing(few)):
            found = few, seen
        return found


def _is_large(trial: Trial) -> bool:
    return largest(trial) > SMALL and not trial.is_random  # a distribution shows only in many elements


def _is_measured(verdict: Verdict) -> bool:
    return bool((score := worst_score(verdict)) and score.metrics)


def _smaller_sizes(trial: Trial) -> Iterator[dict[int, int]]:
    """Replacements for the sizes of axes, the boldest first."""
    sizes = sorted({n for tensor in trial.arguments.tensors for n in tensor.shape if n >= _LEAST_SHRUNK})[::-1]
    yield {size: 3 + at % 2 for at, size in enumerate(sizes)}
    if (common := math.gcd(*sizes)) >= 4:
        yield {0: min(common // 2, 16)}  # every size, and every number that may be a part of one
    for size in sizes:
        yield {size: 2}
    for size in sizes:
        if size > 32:  # a tail stays a tail
            yield {size: 16 + size % 16}
            yield {size: size // 4}


def _with_sizes(trial: Trial, sizes: dict[int, int]) -> Trial | None:
    def smaller(size: Any) -> Any:
        if type(size) is not int or size < _LEAST_SHRUNK:
            return size
        return size // sizes[0] if 0 in sizes and not size % sizes[0] else sizes.get(size, size)

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[tuple(slice(smaller(size)) for size in tensor.shape)].contiguous()

    tensors = [cut(tensor) for tensor in trial.arguments.tensors]
    # An incoming gradient may be as long as several inputs together; `Trial.incoming` cuts it to fit.
    slots = [None if slot is None else cut(slot) for slot in trial.slots]
    with suppress(Exception):
        arguments = trial.arguments.with_tensors(tensors, smaller)
        shrunk = with_values(replace(trial, arguments=arguments, recorded=()), tensors, slots, trial)
        return shrunk if largest(shrunk) < largest(trial) else None
    return None


def with_values(trial: Trial, tensors: list[torch.Tensor], slots: Gradients, layout: Trial) -> Trial:
    """The same call on other tensors, made valid, and laid out as those of `layout`."""
    trial = trial.constrained(tensors)

    def laid_out(tensor: Any, model: Any) -> Any:
        return tensor if tensor is None or model.is_contiguous() else with_strides_like(tensor, model.stride())

    tensors = list(map(laid_out, trial.arguments.tensors, layout.arguments.tensors))
    slots = list(map(laid_out, slots, layout.slots))
    return replace(trial, arguments=trial.arguments.with_tensors(tensors), slots=slots)


def _worst_elements(trial: Trial, seen: Sighting) -> Trial | None:
    """Of an elementwise call that fails at a few values, just those."""
    first = seen.bench.first
    pairs: list[Any] = [
        *zip(seen.outputs, first.outputs, strict=False),
        *zip(seen.gradients, first.gradients, strict=False),
    ]
    pairs = [(a, b) for a, b in pairs if is_inexact(a) and is_inexact(b) and a.shape == b.shape]
    tensors, shape = seen.trial.arguments.tensors, pairs[0][0].shape if pairs else ()
    if seen.api.kind is not Kind.POINTWISE or not shape or any(t.dim() and t.shape != shape for t in tensors):
        return None
    badness = sum(
        ((a - b).abs() / b.abs()).nan_to_num(0, 1e30).masked_fill(a.isfinite() != b.isfinite(), 1e30)
        for a, b in pairs
        if a.shape == shape
    )
    index = torch.as_tensor(badness).reshape(-1).topk(8).indices

    def cut(tensor: Any) -> Any:
        return tensor.reshape(-1)[index] if tensor is not None and tensor.shape == shape else tensor

    arguments = trial.arguments.with_tensors([cut(tensor) for tensor in tensors])
    return replace(trial, arguments=arguments, slots=[cut(slot) for slot in trial.slots], recorded=())
