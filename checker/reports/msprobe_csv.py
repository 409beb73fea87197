"""The result and details files: msprobe's MindSpore layout, then our own columns."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from checker.dump.dtypes import spell_dtype
from checker.records import Row, Run, Score, Verdict
from checker.reports.folder import details_csv, result_csv
from checker.reports.tables import cells, name_cell, write_lines
from checker.reports.text import describe_site

RESULT_HEADER = ("API Name", "Forward Test Success", "Backward Test Success", "Message")
DETAILS_HEADER = (
    *("API Name", "Bench Dtype", "Tested Dtype", "Shape", "Cosine", "MaxAbsErr", "MaxRelativeErr", "Status", "Message"),
    *("RMSErr", "MaxUlpErr", "BudgetShare", "Likely Cause", "Probe", "Replayed As", "Source", "Repro"),
)
Formatted = TypeVar("Formatted")


def write_csvs(run: Run) -> None:
    results = (f"{name_cell(row.name)},{rest}" for row, rest in formatted(run, _result_cells))
    write_lines(result_csv(run.folder, run.timestamp), RESULT_HEADER, results)
    details = (
        f"{name_cell(row.name + suffix)},{rest}"
        for row, outputs in formatted(run, _details_cells)
        for suffix, rest in outputs
    )
    write_lines(details_csv(run.folder, run.timestamp), DETAILS_HEADER, details)


def formatted(run: Run, format_row: Callable[[Row], Formatted]) -> Iterator[tuple[Row, Formatted]]:
    """Merged calls are formatted once for their case."""
    merged: dict[tuple[object, ...], Formatted] = {}
    for row in run.rows:
        if row.stand_in is None:
            yield row, format_row(row)
            continue
        key = (id(row.result), row.stand_in, row.site)
        if key not in merged:
            merged[key] = format_row(row)
        yield row, merged[key]


def _explain(verdict: Verdict) -> str:
    causes = dict.fromkeys(score.cause for score in verdict.scores if score.cause and score.status.is_finding)
    text = verdict.message or (verdict.skip_reason.value if verdict.skip_reason else "")
    return f"{text} (likely cause: {'; '.join(causes)})" if causes else text


def message(row: Row) -> str:
    """All that there is to say about a call."""
    result = row.result
    forward, backward = _explain(result.forward), _explain(result.backward) if result.backward else ""
    if forward == backward or not result.backward:
        parts = [forward]
    else:
        parts = [forward and f"forward: {forward}", backward and f"backward: {backward}"]
    parts += result.notes
    if row.stand_in and row.stand_in != row.name:
        parts.append(f"merged with {row.stand_in}")
    if source := describe_site(row.site):
        parts.append(f"called at {source}")
    return "; ".join(filter(None, parts))


def _result_cells(row: Row) -> str:
    backward = row.result.backward
    return cells(row.result.forward.status.value, backward.status.value if backward else None, message(row))


def _details_cells(row: Row) -> list[tuple[str, str]]:
    return [
        (f".{direction}.output.{score.index}", _score_cells(score, row))
        for direction, verdict in row.result.verdicts.items()
        for score in verdict.scores
    ]


def _score_cells(score: Score, row: Row) -> str:
    m = score.metrics
    dtypes = spell_dtype(score.bench_dtype, "mindspore"), spell_dtype(score.tested_dtype, "mindspore")
    msprobes = (m.cosine, m.max_abs_error, m.max_relative_error) if m else (None, None, None)
    ours = (m.rms_error, m.max_ulp_error, m.budget_share) if m else (None, None, None)
    links = (describe_site(row.site), row.result.repro) if score.status.is_finding else (None, None)
    verdict = score.status.value, score.message
    return cells(
        *dtypes, tuple(score.shape), *msprobes, *verdict, *ours, score.cause, score.probe, row.stand_in, *links
    )
