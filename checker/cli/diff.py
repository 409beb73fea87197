"""`apicheck diff`."""

import argparse
from pathlib import Path

from checker.reports.diff import diff_runs, write_diff
from checker.reports.text import count, one_line

_MOST_APIS = 30


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", type=Path, metavar="A", help="the earlier run: its results folder, summary.json or result CSV")
    add("second", type=Path, metavar="B", help="the later run")
    add("-o", "--out", type=Path, metavar="DIR", help="also write diff.csv, summary.json and report.html here")
    add("--strict", action="store_true", help="new warnings fail too")


def execute(args: argparse.Namespace) -> int:
    diff = diff_runs(args.first, args.second, args.strict)
    if args.out:
        write_diff(diff, args.out)
    lines: list[str] = []
    for side, run in diff.runs.items():
        lines.append(f"{side}: {run['results']}")
        if run["device"]:
            lines.append(f"   {run['device']}")
    for kind, apis in diff.changes.items():
        lines += ["", f"{kind.value.capitalize()}:"]
        for api, (first, *rest) in list(apis.items())[:_MOST_APIS]:
            others = f", and {len(rest):,} more" if rest else ""
            lines.append(f"  {api}: {' -> '.join(first.statuses)} in {first.call} {first.direction}{others}")
        if len(apis) > _MOST_APIS:
            lines.append(f"  and {count(len(apis) - _MOST_APIS, 'more API')}; -o DIR writes them all")
    print(*map(one_line, lines), "", diff.verdict, sep="\n")
    return int(diff.found)
