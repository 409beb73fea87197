"""Looks for the smallest call that fails as a finding does."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bench_functions.api import Kind
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Comparison
from checker.judge.observations import BACKWARD, Launch
from checker.judge.observe import compare_with
from checker.judge.probes import PROBES_THAT_VARY, variations
from checker.judge.replay import Replay, Variation
from checker.judge.session import Session
from checker.judge.trial import Trial
from checker.judge.verdict import decide
from checker.records import Failure, Verdict
from checker.repro import ReproTask, manner, symptom_of
from checker.scoring.precision import is_inexact

LAUNCHES_OF_A_RACE = 200
SMALL = 64  # elements in the largest tensor
MOST_TRIES = 12
_LEAST_SHRUNK = 5  # smaller numbers among the arguments are axes and kernel sizes


@dataclass
class Example:
    """A call for a script, with its results and verdicts where it has been run."""

    comparison: Comparison
    tested: Outcome = field(default_factory=lambda: Outcome([]))
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    @property
    def trial(self) -> Trial:
        return self.comparison.trial

    @property
    def bench(self) -> Bench:
        return self.comparison.bench


def largest(trial: Trial) -> int:
    return max((tensor.numel() for tensor in trial.arguments.tensors), default=0)


@dataclass
class Search:
    task: ReproTask
    session: Session

    def __post_init__(self) -> None:
        # A decoy or a second draw is the plain call again.
        self.probe = self.task.symptom.probe if self.task.symptom.probe in PROBES_THAT_VARY else ""
        self.backward = bool((backward := self.task.result.backward) and backward.status.is_finding)

    def varied(self, trial: Trial) -> Iterator[Variation]:
        """The calls that the finding's probe makes of a trial."""
        trial = trial if self.backward else replace(trial, wanted=())
        if not self.probe:
            yield Variation(trial, "script")
            return
        outputs = Bench(replace(trial, wanted=())).first.outputs
        options = list(variations(self.task.case, trial, self.probe, outputs))
        yield from [option for option in options if option.description == self.task.symptom.variation] or options

    def unlaunched(self, trial: Trial) -> Example:
        return Example(compare_with(self.session, next(self.varied(trial), Variation(trial)).trial))

    def launched(self, variation: Variation) -> Example:
        """Until it goes wrong, if the finding comes and goes."""
        # Without the probe's name, the verdict is that of a plain call.
        comparison = compare_with(self.session, variation.trial)
        replay = Replay(self.session, comparison, replace(variation, probe="script", description=""))
        for _ in range(LAUNCHES_OF_A_RACE if self.task.symptom.intermittent else 1):
            if any(observation.status.is_finding for observation in replay.launch()):
                break
        observations = [replace(observation, launch=Launch()) for observation in replay.observations]
        verdicts = decide(observations, any(o.direction == BACKWARD for o in observations)).verdicts
        return Example(comparison, replay.tested, verdicts)

    def failing(self, trial: Trial, exactly: bool = True) -> Example | None:
        """The replay of a trial, if it fails as the finding does."""
        wanted = self.task.verdict
        with suppress(Exception):  # a call that the bench or the device refuses shows nothing
            for variation in self.varied(trial):
                seen = self.launched(variation)
                verdict = seen.verdicts.get(self.task.direction)
                if not verdict or not verdict.status.is_finding:
                    continue
                if _is_measured(verdict) and _is_measured(wanted):
                    # Few elements show no cause, and one launch shows neither strides nor a race as the cause.
                    alike = verdict.status is wanted.status and manner(verdict) in ("", manner(wanted))
                    if alike or self.probe or self.task.symptom.intermittent or not exactly:
                        return seen
                elif manner(verdict) == manner(wanted):
                    return seen
        return None

    def smallest(self, trial: Trial) -> tuple[Trial, Example] | None:
        """Small calls are tried first, since they cost least; each that fails is shrunk further."""
        found, tries, hopeless = None, 0, set[tuple[tuple[int, int], ...]]()
        if self.probe in ("shapes", "merged") and (seen := self.failing(trial)):  # from here on, that is the call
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
    return symptom_of(verdict).failure in (Failure.VALUES, Failure.SPREAD)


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
        shrunk = replace(trial, arguments=arguments, recorded=()).with_values(tensors, slots, trial)
        return shrunk if largest(shrunk) < largest(trial) else None
    return None


def _worst_elements(trial: Trial, seen: Example) -> Trial | None:
    """Of an elementwise call that fails at a few values, just those."""
    first = seen.bench.first
    pairs: list[Any] = [
        *zip(seen.tested.outputs, first.outputs, strict=False),
        *zip(seen.tested.gradients, first.gradients, strict=False),
    ]
    pairs = [(a, b) for a, b in pairs if is_inexact(a) and is_inexact(b) and a.shape == b.shape]
    tensors, shape = seen.trial.arguments.tensors, pairs[0][0].shape if pairs else ()
    if seen.trial.api.kind is not Kind.POINTWISE or not shape or any(t.dim() and t.shape != shape for t in tensors):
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
