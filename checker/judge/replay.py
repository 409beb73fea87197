"""The one device loop. The check, the probes, the search for a script and `overflow --replay` all launch through it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from bench_functions.api import Recorded
from bench_functions.written import WRITTEN
from checker.devices.base import DeviceCall, Execution, Gradients, Skip, writes_arguments
from checker.devices.messages import rejects_arguments
from checker.judge.bench import Outcome
from checker.judge.comparison import Comparison
from checker.judge.observations import BACKWARD, FORWARD, Launch, Observation
from checker.judge.session import DeviceRaised, Session, as_skip
from checker.judge.trial import Trial
from checker.judge.verdict import best_reading
from checker.records import Failure, Score, SkipReason, Status
from checker.scoring.blocks import checksum, identical
from checker.scoring.precision import dtype_name


@dataclass
class Variation:
    """A call to launch: the dumped one, or what a probe makes of it."""

    trial: Trial
    probe: str = ""
    description: str = ""
    guarded: bool = False  # its tensors lie among guard values


class Replay:
    """Launches one call, as often as asked, and observes each launch."""

    def __init__(
        self, session: Session, comparison: Comparison, variation: Variation | None = None, like: "Replay | None" = None
    ) -> None:
        """`like` has launched the same values. What is identical to its first results is not scored again."""
        self.session, self.comparison = session, comparison
        self.variation = variation or Variation(comparison.trial)
        self.trial = self.variation.trial
        self.wanted = comparison.bench.wanted if self.trial.wanted else []
        self.launches = 0
        self.fastest = math.inf  # the seconds that the device took for a launch
        self._seconds = 0.0
        self.tested = Outcome([])  # of the last launch
        self.observations: list[Observation] = []  # of the last launch
        self._first: dict[str, tuple[list[Any], Observation]] = dict(like._first) if like else {}
        self._execution: Execution | None = None
        self._writes = writes_arguments(self.trial.api, self.trial.arguments)
        tensors = (*self.trial.arguments.tensors, *self.trial.slots)
        self._strided = any(tensor is not None and not tensor.is_contiguous() for tensor in tensors)
        # A device on the host takes a huge call's tensors without a copy, so only their sums can show a change.
        self._lends = session.task.case.in_blocks and not (self._writes or self.variation.probe)
        self._checksums = list(map(checksum, self.trial.arguments.tensors)) if self._lends else []
        self._limit = session.time_limit(comparison.bench.seconds)

    @property
    def last_launch(self) -> Launch:
        return Launch(self.variation.probe, self.variation.description, self.launches - 1, self._strided)

    def launch(self, keep_right: bool = True) -> list[Observation]:
        """Each observation is kept as soon as it is made, since the next step may end the process."""
        self.launches += 1
        self.tested, self.observations, self._seconds = Outcome([]), [], 0.0
        for observation in self._observe():
            self.observations.append(observation)
            if keep_right or observation.status is not Status.PASS:
                self.session.keep(observation)
        self.fastest = min(self.fastest, self._seconds)
        return self.observations

    def launch_unjudged(self) -> bool:
        """Whether the device ran it. Only a fault is kept."""

        def run() -> Observation:
            self.tested = self._run_forward()
            return Observation(FORWARD)

        def pull() -> Observation:
            self.tested.gradients = self._run_backward()
            return Observation(BACKWARD)

        self.launches += 1
        self.observations = [self._attempt(FORWARD, run)]
        if self.wanted and self.observations[0].status is Status.PASS:
            self.observations.append(self._attempt(BACKWARD, pull))
        if self.observations[-1].is_fault:
            self.session.keep(self.observations[-1])
        return self.observations[0].status is Status.PASS

    def _run_forward(self) -> Outcome:
        assert self.session.device is not None
        trial = self.trial
        with self._watched(FORWARD):
            if self._execution is None or self._writes:
                self._execution = None  # frees the device's copies first
                call = trial.framework, trial.name, trial.api, trial.arguments, self.wanted
                begins_case = not self.variation.probe
                self._execution = self.session.device.prepare(
                    DeviceCall(*call, self.variation.guarded, trial.placements, self._lends, begins_case)
                )
            outputs = self._execution.forward()
            judges_state = self._writes and self.session.device.environment.framework == trial.framework
            # MindSpore updates a packed copy of a view. A model's state is in Parameters, which are never views.
            judges_state &= not (trial.framework == "mindspore" and self.variation.probe == "layout")
            return Outcome(outputs, state=self._execution.arguments_after() if judges_state else [])

    def _run_backward(self) -> Gradients:
        assert self._execution is not None
        incoming = self.trial.incoming(self.tested.outputs)
        with self._watched(BACKWARD):
            return self._execution.backward(incoming)

    def release(self) -> None:
        """Frees the device's copies."""
        self._execution = None

    def under(self, comparison: Comparison) -> list[Observation]:
        """The last launch's results against another reading. A second launch could come out right where it did not."""
        observations = [comparison.observe_forward(self.tested)]
        if self.tested.gradients:
            observations.append(comparison.observe_backward(self.tested))
        return [replace(observation, launch=self.last_launch) for observation in observations]

    def try_alternative(self, comparison: Comparison) -> None:
        """After the first launch. Later ones are held against this reading if it fits better."""
        observations, faults = self.under(comparison), [o for o in self.observations if o.is_fault]
        so_far = [o for o in self.observations if not o.is_fault]
        if not self.tested.gradients:  # a refused backward pass is the same under every reading
            observations += [replace(o, basis=comparison.trial.basis) for o in so_far if o.direction == BACKWARD]
        for observation in observations:
            self.session.keep(observation)
        if best_reading([so_far, observations]) is observations:
            self.comparison, self.observations = comparison, observations + faults
            first = self._first
            self._first = {o.direction: (first[o.direction][0], o) for o in observations if o.direction in first}

    def _observe(self) -> Iterator[Observation]:
        forward = self._attempt(FORWARD, self._forward)
        yield forward
        if not forward.scores and forward.status is not Status.PASS:
            return
        if self.trial.has_backward and (self.wanted or not self.variation.probe):
            yield self._attempt(BACKWARD, self._backward)
        if self.launches == 1 and self.session.task.options.probes:
            damage = self._attempt(FORWARD, self._damage)
            if damage.status is not Status.PASS:
                yield damage

    def _forward(self) -> Observation:
        self.tested = self._run_forward()
        if self.launches == 1 and not self.variation.probe:
            _require_recorded_call(self.comparison, self.tested.outputs)
        results = self.tested.outputs + self.tested.state
        return self._scored(FORWARD, results, lambda: self.comparison.observe_forward(self.tested))

    def _backward(self) -> Observation:
        self.comparison.bench.require_gradients()
        if any(score.failure in (Failure.SHAPE, Failure.COUNT) for score in self.observations[0].scores):
            raise Skip(SkipReason.CANNOT_REBUILD, "the forward pass gave another shape")
        self.tested.gradients = self._run_backward()
        return self._scored(BACKWARD, self.tested.gradients, lambda: self.comparison.observe_backward(self.tested))

    def _scored(self, direction: str, results: list[Any], score: Callable[[], Observation]) -> Observation:
        if direction not in self._first:
            self._first[direction] = results, score()
            return self._first[direction][1]
        first_results, first = self._first[direction]
        if not identical(results, first_results):
            return score()
        return first if first.status is not Status.PASS else Observation(direction, basis=first.basis)

    def _damage(self) -> Observation:
        """What the call did to memory that is not its own."""
        assert self._execution is not None
        with self._watched(FORWARD):
            after = [] if self._writes else self._execution.arguments_after()
            intact = self._execution.guards_intact()
        scores = [
            _damaged(before, Failure.CHANGED_INPUT, f"the call changed its input tensor {at}")
            for at, (before, now) in enumerate(zip(self.trial.arguments.tensors, after, strict=False))
            if (self._lends and checksum(before) != self._checksums[at])
            or not (identical([before], [now]) or _equal_values(before, now))
        ]
        if not intact:
            scores.append(_damaged(None, Failure.OVERRUN, "the call wrote to memory outside its tensors"))
        return Observation(FORWARD, basis=self.comparison.trial.basis, scores=scores[:1])

    def _attempt(self, direction: str, observe: Callable[[], Observation]) -> Observation:
        observation = Observation(direction, basis=self.comparison.trial.basis)
        try:
            observation = observe()
        except DeviceRaised as raised:
            observation.message = str(raised)
            own_arguments = self.variation.probe or self.trial.basis.guess
            if own_arguments and self.launches == 1 and rejects_arguments(raised.error):
                observation.skip = SkipReason.CANNOT_REBUILD
            else:
                observation.fault, observation.detail = Failure.RAISED, type(raised.error).__name__
        except Exception as error:
            skip = as_skip(error)
            observation.skip, observation.message = skip.reason, str(skip)
            if skip.reason is SkipReason.NO_KERNEL and self.launches > 1 and direction in self._first:
                observation.fault, observation.skip = Failure.RAISED, None  # it has just run this very call
        notes = self._execution.notes if self._execution else []
        return replace(observation, launch=self.last_launch, notes=[*observation.notes, *notes])

    @contextmanager
    def _watched(self, direction: str) -> Iterator[None]:
        started = time.perf_counter()
        with self.session.watched((direction, tuple(self.last_launch), self.trial.basis.reading), self._limit):
            yield
        self._seconds += time.perf_counter() - started


def _equal_values(left: torch.Tensor, right: torch.Tensor) -> bool:
    """A transfer may change the bits of a NaN."""
    return left.shape == right.shape and bool(((left == right) | (left.isnan() & right.isnan())).all())


def _damaged(tensor: torch.Tensor | None, failure: Failure, message: str) -> Score:
    dtype, shape = ("", ()) if tensor is None else (dtype_name(tensor.dtype), tuple(tensor.shape))
    return Score(0, Status.ERROR, dtype, dtype, shape, message=message, cause=failure.value, failure=failure)


def _require_recorded_call(comparison: Comparison, outputs: Sequence[Any]) -> None:
    """Where both sides agree with each other and not with the dump, the replay is of some other call."""
    trial, bench = comparison.trial, comparison.bench

    def forms(values: Iterable[Any], part: str) -> list[Any]:
        tensors = enumerate(value for value in values if isinstance(value, (torch.Tensor, Recorded)))
        return [tuple(x.shape) if part == "shape" else x.dtype for at, x in tensors if at not in trial.api.statistics]

    for part in ("dtype",) if trial.api.data_shaped else ("shape", "dtype"):
        recorded, tested = forms(trial.recorded, part), forms(outputs, part)
        if trial.api.canonical:  # its reference may leave out trailing outputs that have no defined value
            recorded = recorded[: len(tested)]
        if trial.name in WRITTEN:  # msprobe does not record them
            tested = tested[: len(recorded)]
        if recorded and tested and tested != recorded:
            reference = bench.first if part == "shape" else bench.native
            if reference and forms(reference.outputs, part) == tested:
                raise Skip(SkipReason.CANNOT_REBUILD, f"the replay gives {part}s {tested}, but the dump has {recorded}")
