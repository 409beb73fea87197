"""msprobe's `acc_check`, `multi_acc_check`, `run_ut` and `multi_run_ut`, as other spellings of `apicheck run`."""

import argparse
import csv
import glob
import io
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from checker.cli.run import add_options, print_summary, run_check
from checker.dump.files import decoded, read_json
from checker.errors import InputError
from checker.records import Run
from checker.reports.folder import details_csv, latest, result_csv, writing
from checker.reports.msprobe_csv import DETAILS_HEADER, RESULT_HEADER
from checker.reports.stored import read_csv, read_results, read_table
from checker.reports.tables import write_csv

_LISTS = {"white_list": "include", "black_list": "exclude"}
_RESUME = "Add -csv_path with the run's accuracy_checking_result_*.csv to the same command to finish it."


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-api_info", "--api_info_file", dest="dump", type=Path, required=True, metavar="DUMP", help="the dump")
    add("-o", "--out_path", dest="out", type=Path, default=Path(), metavar="DIR", help="results folder (default: ./)")
    add("-csv_path", "--result_csv_path", type=Path, metavar="FILE", help="finish the run of this result CSV")
    add("-save_error_data", action="store_true", help="as --save-error-data")
    add("-d", "--device", dest="ids", type=int, nargs="+", default=[0], metavar="ID", help="accelerators (default: 0)")
    add("-n", "--num_splits", dest="workers", type=int, metavar="N", help="as --workers")
    add("-config", "--config_path", type=Path, metavar="FILE", help="config.json with a white_list and a black_list")
    add("-f", "--filter_api", action="store_true", help="no effect: calls that are alike are merged anyway")
    add("-j", "--jit_compile", action="store_true", help="no effect: kernels run as the framework's defaults have them")
    add_options(parser)


def execute(args: argparse.Namespace) -> int:
    ids = args.ids if args.command.startswith("multi") else args.ids[:1]
    args.device = "auto:" + ",".join(map(str, ids))
    if args.config_path:
        _apply_config(args)
    if args.jit_compile:
        print("apicheck: -j has no effect; kernels run as the framework's defaults have them.", file=sys.stderr)
    args.resume = False
    return print_summary(_finish(args) if args.result_csv_path else _start(args))


def _apply_config(args: argparse.Namespace) -> None:
    path = args.config_path
    config = read_json(path, "msprobe's config.json")
    order = ("run_ut", "acc_check") if args.command.endswith("run_ut") else ("acc_check", "run_ut")
    sections: list[Any] = [config.get(name, {}) for name in order] if isinstance(config, dict) else [None]
    if not all(isinstance(section, dict) for section in sections):
        raise InputError(f'{path} must have the form {{"acc_check": {{"white_list": [...], "black_list": [...]}}}}')
    # msprobe's template has empty lists in every section, so the command's own counts only if it has been filled in.
    section = next((each for each in sections if any(map(each.get, (*_LISTS, "is_online")))), sections[0])
    if section.get("is_online"):
        raise InputError(f"{path} asks for the online mode, which is not supported; dump to files and check those")
    for key, option in _LISTS.items():
        if config.get(key):
            print(f'apicheck: {key} has no effect at the top of {path}; put it under "{order[0]}".', file=sys.stderr)
        names = section.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{key} in {path} must be a list of API names")
        setattr(args, option, [*(getattr(args, option) or ()), *map(glob.escape, names)])
    if args.save_error_data and section.get("error_data_path"):
        print("apicheck: error_data_path has no effect; see error_data/ beside the results.", file=sys.stderr)


def _start(args: argparse.Namespace) -> Run:
    def name_the_run() -> None:
        """The rows come when the run ends, but -csv_path needs a file to point at, however the run is stopped."""
        if marker := latest(args.out):
            write_csv(result_csv(args.out, marker["timestamp"]), RESULT_HEADER, ())

    return run_check(args, _RESUME, name_the_run)


def _finish(args: argparse.Namespace) -> Run:
    path = args.result_csv_path
    args.out = folder = path.parent
    marker = latest(folder)
    if marker and marker["command"] == "run" and path == result_csv(folder, marker["timestamp"]):
        args.resume = True
        return run_check(args, _RESUME)
    done = set(read_results(path))
    run = _start(args)
    _add_missing_rows(path, run, done)
    return run


def _add_missing_rows(path: Path, run: Run, done: set[str]) -> None:
    """Completes the CSV files of a run that left no journal, such as one of msprobe's."""
    rows = list(read_csv(result_csv(run.folder, run.timestamp)))[1:]
    _append(path, [row for row in rows if row[0] not in done])
    details = path.with_name(path.name.replace("result", "details"))
    header = []
    with suppress(InputError):  # it is missing, or is not a table of calls
        header = next(read_csv(details)) if details != path else []
    if header and tuple(header) == DETAILS_HEADER[: len(header)]:
        rows = list(read_csv(details_csv(run.folder, run.timestamp)))[1:]
        _append(details, [row[: len(header)] for row in rows if row[0].rsplit(".", 3)[0] not in done])


def _append(path: Path, rows: list[list[str]]) -> None:
    """In the file's own separator and encoding, with its bytes kept."""
    content, added = path.read_bytes(), io.StringIO()
    csv.writer(added, delimiter=read_table(path)[1]).writerows(rows)
    encoding = json.detect_encoding(content)
    text = decoded(content).rstrip("\r\n") + "\r\n" + added.getvalue()
    with writing(path) as file:
        file.buffer.write(text.encode(encoding, "surrogateescape"))
