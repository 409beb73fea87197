"""Gives each distinct finding a script in repro/, and saves the tensors of failing calls. Imports no framework."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checker.judge.observations import STATISTICS
from checker.judge.task import Lost, Task, Worker
from checker.records import CaseResult, Failure, Score, Symptom, Verdict
from checker.reports.folder import error_data, write_bytes


@dataclass
class Answer:
    script: str = ""
    note: str = ""  # why there is no script, or why it does not show the failure
    tensors: dict[str, bytes] = field(default_factory=dict)  # by the end of their file's name


@dataclass
class ReproTask(Task):
    result: CaseResult
    script: bool  # False: the finding is like one that has a script, so only its tensors are wanted
    use_device: bool  # False: the device would crash or hang, or is not the one that went wrong

    def run(self, session: Any) -> Answer:
        from checker.repro.gather import gather

        return gather(self, session)

    def see_through(self, worker: Worker) -> Answer:
        if self.case.replay and worker.history:  # the script will have a fresh process too
            worker.restart()
        answer = worker.attempt(self)
        if isinstance(answer, Lost) and self.case.replay and self.use_device:
            return replace(self, use_device=False).see_through(worker)
        return Answer(note=f"no script: {answer.message}") if isinstance(answer, Lost) else answer

    @property
    def direction(self) -> str:
        """The one that the script is about."""
        verdicts = self.result.verdicts
        return max(verdicts, key=lambda name: _worth_showing(verdicts[name]))

    @property
    def verdict(self) -> Verdict:
        return self.result.verdicts[self.direction]

    @property
    def symptom(self) -> Symptom:
        return symptom_of(self.verdict)


def symptom_of(verdict: Verdict) -> Symptom:
    return verdict.symptom or Symptom(Failure.VALUES)  # a journal may hold none


def _is_fatal(verdict: Verdict) -> bool:
    return symptom_of(verdict).failure.is_fatal


def _is_replayed(verdict: Verdict) -> bool:
    return verdict.status.is_finding and symptom_of(verdict).probe != STATISTICS.probe


def shows_only_in_statistics(result: CaseResult) -> bool:
    return not any(map(_is_replayed, result.verdicts.values()))


def _worth_showing(verdict: Verdict) -> tuple[int, ...]:
    finding = verdict.status.is_finding
    return _is_fatal(verdict), _is_replayed(verdict), finding and verdict.is_as_dumped, verdict.status.severity


def worst_score(verdict: Verdict) -> Score | None:
    failed = (score for score in verdict.scores if score.status.is_finding)
    return max(failed, key=lambda score: score.status.severity, default=None)


def manner(verdict: Verdict) -> str:
    """How a call fails, without the numbers. Empty for wrong values that show no cause."""
    score, symptom = worst_score(verdict), symptom_of(verdict)
    if symptom.failure in (Failure.VALUES, Failure.SPREAD):
        return score.cause.partition(":")[0] if score else ""
    return f"{symptom.failure.value}: {symptom.detail}" if symptom.detail else symptom.failure.value


def _likeness(task: Task, result: CaseResult) -> tuple[object, ...]:
    """Findings that differ only in their tensors' sizes and values are one."""
    arguments = re.sub(r"\[[\d, ]*\]", "", result.signature)
    failures = [(name, v.status, manner(v)) for name, v in result.verdicts.items() if v.status.is_finding]
    return task.case.call.api, task.case.replay, shows_only_in_statistics(result), arguments, *failures


def _script_order(finding: tuple[Task, CaseResult]) -> tuple[bool, float]:
    """Of like findings, the script is of one that fails as it was dumped, and of the smallest such."""
    task, result = finding
    return not any(v.status.is_finding and v.is_as_dumped for v in result.verdicts.values()), task.case.cost


def write_repros(
    folder: Path,
    findings: Sequence[tuple[Task, CaseResult]],
    run: Callable[[Sequence[Task]], Iterator[tuple[int, Any]]],
) -> None:
    """From each failing case's task and result. Sets `repro` in the results."""
    groups: dict[tuple[object, ...], list[CaseResult]] = {}
    jobs: list[tuple[str, ReproTask, list[CaseResult]]] = []
    stems: set[str] = set()
    saved: set[int] = set()  # calls with findings of their own may share a task
    for task, result in sorted(findings, key=_script_order):
        if task.case.exchange or not task.case.has_operator:  # a script is one operator in one process
            continue
        alike = groups.setdefault(_likeness(task, result), [])
        alike.append(result)
        unseen_here = shows_only_in_statistics(result)
        if len(alike) == 1 or (task.options.save_error_data and id(task) not in saved and not unseen_here):
            saved.add(id(task))
            use_device = not unseen_here and not any(map(_is_fatal, result.verdicts.values()))
            stem = re.sub(r"[^\w.-]", "_", task.case.name, flags=re.ASCII)[-150:].lstrip(".-")
            stem += f"-{len(stems)}" if stem.lower() in stems else ""
            stems.add(stem.lower())
            repro = ReproTask(task.case, task.options, task.framework, result, len(alike) == 1, use_device)
            jobs.append((stem, repro, alike))

    for index, answer in run([repro for _, repro, _ in jobs]):
        stem, repro, alike = jobs[index]
        for ending, content in answer.tensors.items():
            write_bytes(error_data(folder) / f"{stem}.{ending}", content)
        if answer.script:
            write_bytes(folder / "repro" / f"{stem}.py", answer.script.encode())
        for result in alike if repro.script else ():
            result.repro = f"repro/{stem}.py" if answer.script else None
            result.notes += filter(None, [answer.note])
