"""Sees a task through crashes and hangs, and repeats a finding in fresh processes before believing it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from checker.plan.case import JUDGE, Task
from checker.records import CaseResult, SkipReason
from checker.workers.slot import Lost, Slot

REPEATS = 3  # for a finding that clears
_MOST_LOSSES = 10


def run_task(slot: Slot, task: Task, threads: int, memory: int, cancelled: Callable[[], bool]) -> Any:
    """A CaseResult for a task that judges; for any other, what its entry returns in a fresh worker, or Lost."""

    def attempt(task: Task) -> Any:
        return slot.attempt(task, threads, memory, cancelled)

    def afresh(task: Task) -> Any:
        if not slot.is_fresh(task.framework):
            slot.restart(task.framework)
        return attempt(task)

    if task.entry != JUDGE:
        return afresh(task) if task.case.replay and task.isolated else attempt(task)
    was_fresh = slot.is_fresh(task.framework)
    first = attempt(task)
    if isinstance(first, CaseResult) and not (first.replayed and first.status.is_finding):
        return first
    if isinstance(first, CaseResult) and was_fresh:
        result = first
    else:
        for _ in range(REPEATS):
            result = _survive(task, afresh)
            if result.status.is_finding or (isinstance(first, Lost) and not first.step):
                break
        else:
            if was_fresh:  # nothing ran before it, so the crash is the kernel's own, though it comes and goes
                result = _survive(replace(task, faults={first.step: first.message}), afresh)
            else:
                result.notes.append(f"failed once after other calls, but in none of {REPEATS} fresh processes")
    if any(verdict.status.is_finding and not verdict.scores for verdict in result.verdicts.values()):
        slot.restart(task.framework)  # an error on an accelerator can poison every later call
    return result


def _survive(task: Task, afresh: Callable[[Task], Any]) -> CaseResult:
    """Repeats the task without each device call that ends a worker, so that the other direction is still judged."""
    killed = False
    for _ in range(_MOST_LOSSES):
        answer = afresh(task)
        if not isinstance(answer, Lost):
            return answer
        if answer.step:
            task = replace(task, faults=task.faults | {answer.step: answer.message})
        elif killed or not answer.killed:
            break
        else:
            killed = True
    return task.case.unjudged(SkipReason.RESOURCES if answer.resources else SkipReason.CANNOT_REBUILD, answer.message)
