"""Writes every result file of a run."""

from dataclasses import asdict
from typing import Any

from checker import __version__
from checker.records import Run, Status
from checker.reports.baseline import SUMMARY_VERSION
from checker.reports.folder import SUMMARY, details_csv, result_csv, write_json
from checker.reports.junit import write_junit
from checker.reports.msprobe_csv import write_csvs
from checker.reports.report import finding_as_json, write_report
from checker.reports.summary import Summary, summarise


def write_reports(run: Run) -> Summary:
    """Safe to repeat. summary.json comes last: it marks the run as finished."""
    summary = summarise(run)
    write_csvs(run)
    write_junit(summary)
    write_report(summary)
    write_json(run.folder / SUMMARY, _as_json(summary))
    return summary


def _as_json(summary: Summary) -> dict[str, Any]:
    run = summary.run
    return {
        "version": SUMMARY_VERSION,
        "command": "run",
        "apicheck": __version__,
        "timestamp": run.timestamp,
        "dump": run.dump,
        "framework": run.framework,
        "exit_status": summary.exit_status,
        "verdict": summary.verdict,
        "device": summary.device,
        "accelerator_tested": bool(run.environment and run.environment.device != "cpu" and summary.replayed),
        "environment": run.environment and asdict(run.environment),
        "bench_versions": run.bench_versions,
        "options": asdict(run.options),
        "seconds": round(run.seconds, 3),
        "calls": summary.calls,
        "cases": run.cases,
        "selected": summary.selected,
        "judged": summary.judged,
        "covered": summary.covered,
        "internal_errors": summary.internal_errors,
        "no_longer_judged": summary.no_longer_judged,
        "unmatched": run.unmatched,
        "replayed": summary.replayed,
        "coverage": summary.coverage,
        "backward": {"calls": summary.backward_calls, "judged": summary.backward_judged},
        "counts": {status.value: summary.counts[status] for status in Status},
        "files": {
            "result": result_csv(run.folder, run.timestamp).name,
            "details": details_csv(run.folder, run.timestamp).name,
        },
        "findings": [
            {
                "api": group.api,
                "status": group.status.value,
                "calls": group.calls,
                "of_calls": group.total,
                "cases": [finding_as_json(finding) for finding in group.findings],
            }
            for group in summary.findings
        ],
        "skips": [
            {
                "reason": skip.reason.value,
                "direction": skip.direction,
                "calls": skip.calls,
                "example": skip.example,
                "apis": dict(skip.apis.most_common()),
            }
            for skip in summary.skips
        ],
        "notes": [{"api": api, "note": note, "calls": calls} for (api, note), calls in summary.notes.most_common()],
    }
