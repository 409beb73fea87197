"""Sees a case through crashes and hangs, and finds out whether a finding needs earlier calls. Imports no framework."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from checker.dump.describing import describe_arguments
from checker.judge.observations import BACKWARD, FORWARD, Basis, Launch, Observation, skipped
from checker.judge.task import Lost, Task, Worker
from checker.judge.verdict import decide
from checker.records import CaseResult, Failure, SkipReason, Status

_MOST_SUSPECTS = 3  # of the same API, and as many of any


@dataclass
class JudgeTask(Task):
    bench_only: bool = False

    def run(self, session: Any) -> list[Observation]:
        from checker.judge.observe import observe_case, run_bench_alone

        (run_bench_alone if self.bench_only else observe_case)(session)
        return session.kept

    @property
    def chain(self) -> Hashable:
        """A kernel's state reaches the next call of its API, as it does in training."""
        return self.case.call.api if self.case.replay else None

    def see_through(self, worker: Worker) -> CaseResult:
        earlier = [task for task in worker.history if task.case.replay] if self.case.replay else []
        seen = self._observe(worker)
        if earlier and self._is_finding(seen):
            seen = self._confirm(worker, seen, earlier)
        result = decide(seen, self.case.has_backward)
        if self.case.note and result.replayed:
            result.notes.append(self.case.note)
        if result.status.is_finding:
            result.signature = describe_arguments(self.case.call)
        return result

    def _is_finding(self, seen: list[Observation]) -> bool:
        return decide(seen, self.case.has_backward).status.is_finding

    def _observe(self, worker: Worker) -> list[Observation]:
        answer = worker.attempt(self)
        if isinstance(answer, Lost) and answer.killed and not self._is_finding(answer.kept):
            answer = worker.attempt(self)
        if isinstance(answer, Lost):
            return answer.kept + self._ending(worker, answer)
        if any(observation.is_fault for observation in answer):
            worker.restart()  # a fault on an accelerator can spoil every later call
        return answer

    def _ending(self, worker: Worker, lost: Lost) -> list[Observation]:
        """What a worker's death says."""
        if lost.step and not lost.resources:
            direction, launch, reading = lost.step.about
            fault = Failure.CRASHED if lost.signal else Failure.HUNG
            ending = Observation(direction, Launch(*launch), Basis(reading), fault=fault, message=lost.message)
            return [replace(ending, detail=lost.signal, seconds=lost.step.limit)]
        if lost.signal and self.case.replay and not isinstance(worker.attempt(replace(self, bench_only=True)), Lost):
            message = f"the device corrupted its process, which crashed with {lost.signal} outside the call"
            return [Observation(FORWARD, Launch(), fault=Failure.CRASHED, message=message, detail=lost.signal)]
        reason = SkipReason.RESOURCES if lost.resources else SkipReason.CANNOT_REBUILD
        return [skipped(direction, reason, lost.message) for direction in (FORWARD, BACKWARD)]

    def _confirm(self, worker: Worker, first: list[Observation], earlier: Sequence[Task]) -> list[Observation]:
        """The finding stands whatever these runs show. They say how often it comes, and after what."""
        worker.restart()
        fresh = _in_process(self._observe(worker), 1)
        if self._is_finding(fresh):
            return first + fresh
        same_api = [task for task in earlier if task.case.call.api == self.case.call.api]
        suspects = {id(task): task for task in (*same_api[::-1][:_MOST_SUSPECTS], *earlier[::-1][:_MOST_SUSPECTS])}
        for suspect in suspects.values():
            if suspect.case.folder != self.case.folder:  # another job's, whose names are not ours to show
                continue
            worker.restart()
            worker.attempt(suspect)
            again = self._observe(worker)
            if self._is_finding(again):
                worker.restart()
                return _in_process(again, 2, after=suspect.case.name) + fresh
        worker.restart()
        if any(o.status is Status.PASS and not o.launch.probe for o in first if o.direction in _failed(first)):
            return first + fresh
        return _in_process(first, 0, after="other calls") + fresh


def _failed(observations: list[Observation]) -> set[str]:
    return {observation.direction for observation in observations if observation.status.is_finding}


def _in_process(observations: list[Observation], process: int, after: str = "") -> list[Observation]:
    return [replace(o, launch=o.launch._replace(process=process, after=after)) for o in observations]
