"""An earlier run's summary.json, and which of today's findings it already had."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checker.errors import InputError, LimitError
from checker.records import Status
from checker.reports.folder import SUMMARY

SUMMARY_VERSION = 1
_MAX_BYTES = 1 << 30


def read_json(path: Path, expected: str) -> Any:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise LimitError(f"{path} is over 1 GiB; expected {expected}")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}); expected {expected}") from error


def read_summary(path: Path | str) -> dict[str, Any]:
    """The summary.json of `apicheck run`, given itself or its folder."""
    path = Path(path, SUMMARY) if Path(path).is_dir() else Path(path)
    summary = read_json(path, "the summary.json of an earlier run")
    if not isinstance(summary, dict) or summary.get("command") != "run" or not isinstance(summary.get("version"), int):
        raise InputError(f"{path} is not the summary.json of an `apicheck run`")
    if summary["version"] > SUMMARY_VERSION:
        raise InputError(f"{path} was written by a newer apicheck (format {summary['version']}); upgrade to read it")
    return summary


def bare_names(calls: Iterable[str]) -> frozenset[str]:
    """Without their step and rank folders."""
    return frozenset(name.rpartition("/")[2] for name in calls)


@dataclass
class Baseline:
    """For each finding's key, the status and calls of the cases that had it."""

    cases: dict[str, list[tuple[Status, frozenset[str]]]] = field(default_factory=dict)


def read_baseline(path: Path | str) -> Baseline:
    summary = read_summary(path)
    baseline = Baseline()
    try:
        for group in summary["findings"]:
            for case in group["cases"]:
                baseline.cases.setdefault(case["key"], []).append((Status(case["status"]), bare_names(case["calls"])))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the findings in {path} are damaged ({error!r})") from error
    return baseline
