"""Gives each distinct finding a script in repro/, and saves the tensors of failing calls. Imports no framework."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checker.plan.case import Task
from checker.records import CaseResult, Score, Verdict
from checker.reports.folder import error_data, write_bytes
from checker.workers.slot import Lost

_ENTRY = "checker.repro.gather:gather"


@dataclass
class Request:
    """What a worker is asked to do for one failing case."""

    result: CaseResult
    script: bool  # False: the finding is like one that has a script, so only its tensors are wanted
    use_device: bool = True  # False: the device would crash or hang

    @property
    def direction(self) -> str:
        """The one that the script is about."""
        verdicts = self.result.verdicts
        return max(verdicts, key=lambda name: (is_fatal(verdicts[name]), verdicts[name].status.severity))

    @property
    def verdict(self) -> Verdict:
        return self.result.verdicts[self.direction]


@dataclass
class Answer:
    script: str = ""
    note: str = ""  # why there is no script, or why it does not show the failure
    tensors: dict[str, bytes] = field(default_factory=dict)  # by the end of their file's name


def is_fatal(verdict: Verdict) -> bool:
    return verdict.status.is_finding and bool(re.search("the device (hung|crashed)", verdict.message))


def worst_score(verdict: Verdict) -> Score | None:
    failed = (score for score in verdict.scores if score.status.is_finding)
    return max(failed, key=lambda score: score.status.severity, default=None)


def symptom(verdict: Verdict) -> str:
    """How a call fails, without the numbers: its cause, or else the kind of complaint."""
    score = worst_score(verdict)
    if score and score.metrics:
        return score.cause.partition(":")[0]
    complaint = re.sub(r"^with [^,]*, |output \d+: ", "", verdict.message)
    return " ".join(re.findall("[A-Za-z]+", complaint.partition(":")[0])[: 2 if score else 5])


def _likeness(task: Task, result: CaseResult) -> tuple[object, ...]:
    """Findings that differ only in their tensors' sizes and values are one."""
    arguments = re.sub(r"\[[\d, ]*\]", "", result.signature)
    failures = [(name, v.status, symptom(v)) for name, v in result.verdicts.items() if v.status.is_finding]
    return task.case.call.api, task.case.replay, arguments, *failures


def write_repros(
    folder: Path,
    findings: Sequence[tuple[str, Task, CaseResult]],
    run: Callable[[Sequence[Task]], Iterator[tuple[int, Any]]],
) -> None:
    """From each failing case's name, task and result. Sets `repro` in the results."""
    groups: dict[tuple[object, ...], list[CaseResult]] = {}
    jobs: list[tuple[str, Task, list[CaseResult]]] = []
    stems: set[str] = set()
    for name, task, result in sorted(findings, key=lambda finding: finding[1].case.cost):
        alike = groups.setdefault(_likeness(task, result), [])
        alike.append(result)
        if len(alike) == 1 or task.options.save_error_data:
            request = Request(result, len(alike) == 1, not any(map(is_fatal, result.verdicts.values())))
            stem = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-150:].lstrip(".-")
            stem += f"-{len(stems)}" if stem.lower() in stems else ""
            stems.add(stem.lower())
            jobs.append((stem, replace(task, entry=_ENTRY, extra=request), alike))

    while jobs:
        again = []
        for index, answer in run([task for _, task, _ in jobs]):
            stem, task, alike = jobs[index]
            if isinstance(answer, Lost) and task.case.replay and task.extra.use_device:
                again.append((stem, replace(task, extra=replace(task.extra, use_device=False)), alike))
                continue
            if not isinstance(answer, Answer):
                answer = Answer(note=f"no script: {answer.message}")
            for ending, content in answer.tensors.items():
                write_bytes(error_data(folder) / f"{stem}.{ending}", content)
            if answer.script:
                write_bytes(folder / "repro" / f"{stem}.py", answer.script.encode())
            for result in alike if task.extra.script else ():
                result.repro = f"repro/{stem}.py" if answer.script else None
                result.notes += filter(None, [answer.note])
        jobs = again
