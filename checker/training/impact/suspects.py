"""The forms in which a user names suspects."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from checker.errors import InputError
from checker.records import Run
from checker.reports.baseline import read_summary


def flagged_in(run: Run) -> list[str]:
    return list(dict.fromkeys(row.api for row in run.rows if row.result.status.is_finding))


def as_globs(suspects: Any) -> list[str]:
    return list(suspects) if isinstance(suspects, Iterable) and not isinstance(suspects, str) else [suspects]


def flagged_by(suspects: Any) -> list[str] | None:
    """The APIs that a check has findings for. None if the suspects are no check's results."""
    if isinstance(suspects, Run):
        return flagged_in(suspects)
    is_path = isinstance(suspects, str) and (os.sep in suspects or os.path.exists(suspects))
    if not is_path and not isinstance(suspects, os.PathLike):
        return None
    path = Path(suspects)
    summary = read_summary(path / "results" if (path / "results").is_dir() else path)  # as `record(check=True)` has it
    try:
        return [str(finding["api"]) for finding in summary["findings"]]
    except (KeyError, TypeError):
        raise InputError(f"the summary.json of {path} is damaged") from None
