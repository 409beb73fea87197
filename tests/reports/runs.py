"""Builds the records of small runs."""

from checker.options import Options
from checker.records import CaseResult, Environment, Metrics, Row, Run, Score, SkipReason, Status, Verdict

CPU = Environment("mindspore", "cpu", "x86_64", {"mindspore": "2.10.0"})


def verdict(status="pass", shape=(2, 3), share=None, **score):
    status = Status(status)
    if status is Status.SKIP:
        return Verdict.skip(score.get("reason", SkipReason.NO_REFERENCE), "there is no reference")
    metrics = Metrics(0.5, 0.25, 2.0, 0.125, 64.0, share or (8.0 if status.is_finding else 0.5))
    score.setdefault("message", "3 of 6 elements are off" if status.is_finding else "")
    message = f"output 0: {score['message']}" if status.is_finding else ""
    return Verdict(status, message, [Score(0, status, "float32", "bfloat16", shape, metrics, **score)])


def row(name, forward="pass", backward=None, **details):
    result = CaseResult(verdict(forward, **details), backward and verdict(backward, **details), replayed=True)
    return Row(name, name.rpartition("/")[2].rpartition(".")[0], result)


def run(folder, *rows, environment=CPU, timestamp="20260101000000", **options):
    folder.mkdir(parents=True, exist_ok=True)
    versions = {"torch": "2.13.0"}
    return Run(
        "dump.json", "mindspore", Options(**options), environment, versions, list(rows), 1, 1.5, folder, timestamp
    )
