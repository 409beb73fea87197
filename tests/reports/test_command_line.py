import hashlib
import html
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from checker import pipeline
from checker.cli.main import main
from checker.reports.stored import read_results
from tests.dumps import call, write_dump

X = np.linspace(-1, 1, 12, dtype=np.float32)
ALL = {"Mint.exp.0": "pass", "Mint.sin.0": "error", "Mint.cos.0": "pass"}


@pytest.fixture
def dump(tmp_path, monkeypatch, pool):
    """With one wrong output. The commands run beside it, on warm workers."""
    monkeypatch.setattr(pipeline, "check", partial(pipeline.check, pool=pool))
    monkeypatch.chdir(tmp_path)
    outputs = {"exp": np.exp(X), "sin": -np.sin(X), "cos": np.cos(X)}
    return str(write_dump(tmp_path / "dump", *(call(f"Mint.{name}.0", [X], [y]) for name, y in outputs.items())))


def result_file(folder):
    (path,) = folder.glob("accuracy_checking_result_*.csv")
    return path


def statuses(path):
    return {name: row.forward for name, row in read_results(path).items()}


def fail_after_one_case(monkeypatch, error):
    def run_tasks(*arguments, run=pipeline.run_tasks):
        yield next(run(*arguments))
        raise error

    monkeypatch.setattr(pipeline, "run_tasks", run_tasks)


def test_help_loads_nothing_heavy():
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import checker.__main__"
    words = subprocess.run([sys.executable, "-c", code, "run", "--help"], capture_output=True, text=True).stdout.split()
    assert "--baseline" in words
    assert not {"torch", "numpy", "mindspore", "jinja2", "pydantic", "fastapi"} & set(words)


def test_a_run_reports_and_gates(dump, tmp_path, capsys):
    assert main(["run", dump]) == 1
    printed = capsys.readouterr()
    assert "Mint.sin: 1 of 1 call" in printed.out and "-1 times the right one" in printed.out
    assert "3/3" in printed.err
    assert statuses(result_file(tmp_path / "apicheck-results")) == ALL
    # The baseline may be the summary that this very run is about to move aside.
    assert main(["run", dump, "--baseline", "apicheck-results/summary.json"]) == 0
    assert main(["run", dump, "--exclude", "sin"]) == 0
    assert main(["run", dump, "--include", "nothing"]) == 2


@pytest.mark.parametrize(
    ("flags", "complaint"), [(["--workers", "0"], "workers must be"), (["--baseline", "missing.json"], "missing.json")]
)
def test_a_bad_option_stops_the_run_before_it_starts(dump, tmp_path, capsys, flags, complaint):
    assert main(["run", dump, *flags]) == 2
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "apicheck-results").exists()


@pytest.mark.parametrize(("error", "status", "hint"), [(KeyboardInterrupt, 130, "--resume"), (KeyError, 2, "internal")])
def test_a_stopped_run_is_no_finding_and_can_be_resumed(dump, tmp_path, monkeypatch, capsys, error, status, hint):
    with monkeypatch.context() as patch:
        fail_after_one_case(patch, error)
        assert main(["run", dump, "-o", "out"]) == status
    assert hint in capsys.readouterr().err
    assert main(["run", dump, "-o", "out", "--resume"]) == 1
    assert statuses(result_file(tmp_path / "out")) == ALL


@pytest.mark.parametrize(
    "words", ["acc_check", "multi_acc_check -d 0 1 -n 2", "-f pytorch run_ut -f -j", "-f mindspore multi_run_ut -d 3"]
)
def test_msprobes_command_lines(dump, tmp_path, words):
    assert main([*words.split(), "-api_info", dump]) == 1
    assert statuses(result_file(tmp_path)) == ALL


@pytest.mark.parametrize("section", ["acc_check", "run_ut"])
def test_msprobes_black_list_beats_its_white_list(dump, tmp_path, section):
    lists = {"white_list": ["exp", "sin"], "black_list": ["sin"], "error_data_path": "./"}
    (tmp_path / "config.json").write_text(json.dumps({"task": "statistics", section: lists}), encoding="utf-8-sig")
    assert main(["acc_check", "-api_info", dump, "-config", "config.json"]) == 0
    assert statuses(result_file(tmp_path)) == {"Mint.exp.0": "pass", "Mint.sin.0": "SKIP", "Mint.cos.0": "SKIP"}


def test_csv_path_finishes_an_interrupted_or_shortened_run(dump, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_after_one_case(patch, KeyboardInterrupt)
        assert main(["acc_check", "-api_info", dump, "-o", "out"]) == 130
    path = result_file(tmp_path / "out")
    for _ in range(2):
        assert main(["acc_check", "-api_info", dump, "-csv_path", str(path)]) == 1
        assert statuses(result_file(tmp_path / "out")) == ALL
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:2]))


def test_csv_path_completes_a_file_of_msprobes(dump, tmp_path):
    result, details = (tmp_path / f"accuracy_checking_{kind}_20250101000000.csv" for kind in ("result", "details"))
    result.write_text("API Name,Forward Test Success,Backward Test Success,Message\nMint.exp.0,pass,,")
    details.write_text("API Name,Bench Dtype,Tested Dtype,Shape,Cosine,MaxAbsErr,MaxRelativeErr,Status,Message\n")
    assert main(["acc_check", "-api_info", dump, "-csv_path", result.name]) == 1
    assert [line.split(",")[0] for line in result.read_text().splitlines()[1:]] == list(ALL)
    assert [line[:8] for line in details.read_text().splitlines()[1:]] == ["Mint.sin", "Mint.cos"]


def test_msprobes_old_error_data_stays_as_it_is(dump, tmp_path):
    (tmp_path / "error_data").mkdir()
    (tmp_path / "error_data" / "Mint.sin.0.forward.input.0.npy").write_text("old")
    assert main(["acc_check", "-api_info", dump, "-save_error_data"]) == 1
    assert list(tmp_path.glob("error_data_*/Mint.sin.0.forward.input.0.npy"))
    assert [path.read_text() for path in (tmp_path / "error_data").iterdir()] == ["old"]


@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", ">&- 2>&-", "2>&1 | true"])
def test_failing_streams_cost_neither_results_nor_the_exit_status(tmp_path, redirection):
    dump = write_dump(tmp_path / "dump", call("Mint.exp.0", [X], [np.exp(X)]))

    def status(*words):
        line = f'set -o pipefail; "$0" -m checker "$@" {redirection}'
        return subprocess.run(["bash", "-c", line, sys.executable, *words]).returncode

    assert status("run", dump, "-o", tmp_path / "out", "--workers", "1") == 0
    assert statuses(result_file(tmp_path / "out")) == {"Mint.exp.0": "pass"}
    assert status("run", tmp_path / "absent") == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_any_command_in_good_order(dump, monkeypatch, number):
    monkeypatch.setattr("checker.cli.overflow.execute", lambda _: signal.raise_signal(number))
    previous = signal.signal(number, signal.SIG_DFL)
    assert main(["overflow", dump]) == 130
    signal.signal(number, previous)


def test_the_folders_own_summary_stays_the_baseline_after_interruptions(dump, monkeypatch):
    assert main(["run", dump, "-o", "out"]) == 1
    again = ["run", dump, "-o", "out", "--baseline", "out/summary.json"]
    for last in (["--resume"], []):
        with monkeypatch.context() as patch:
            fail_after_one_case(patch, KeyboardInterrupt)
            assert [main(again), main(again)] == [130, 130]
        assert main(again + last) == 0


@pytest.mark.parametrize("packed", [False, True])
def test_a_resumed_run_judges_again_only_the_calls_whose_files_changed(dump, tmp_path, capsys, packed):
    def resume():
        source = shutil.make_archive("packed", "tar", "dump") if packed else dump
        for _ in range(2):
            capsys.readouterr()
            main(["run", source, "-o", "out", "--resume"])
        assert re.findall(r"\d/3", capsys.readouterr().err)[0] == "3/3"
        return statuses(result_file(tmp_path / "out"))["Mint.sin.0"]

    output = tmp_path / "dump/dump_tensor_data/3.npy"
    output.rename("aside")
    assert resume() == "SKIP"
    (tmp_path / "aside").rename(output)
    assert resume() == "error"
    np.save(output, np.sin(X))
    os.utime(output, (1, 1))
    assert resume() == "pass"


def test_a_journal_of_the_first_release_resumes(dump, tmp_path):
    """As that release wrote it: no stamp after a result, and fewer fields in it. Its verdict is taken as it is."""
    options = {"target": None, "replay": False, "merge": True, "seed": 0, "standard": "budget", "probe": "layout"}
    header = {"version": 1, "dump": [["", hashlib.sha256(Path(dump).read_bytes()).hexdigest()]], **options}
    header |= {"include": [], "exclude": [], "references": [], "timeout": None, "device": None}
    header["versions"] = pipeline.bench_versions()
    verdict = {"status": "warning", "message": "as stored", "scores": [], "skip_reason": None}
    result = {"forward": verdict, "backward": None, "notes": [], "replayed": False, "signature": "", "repro": None}
    names = ["summary.json", "report.html", "junit.xml", "repro", "error_data", "journal.jsonl"]
    marker = {"version": 1, "command": "run", "timestamp": "20260101120000", "previous": "", "names": names}
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.apicheck.json").write_text(json.dumps(marker))
    (tmp_path / "out/journal.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps([0, result])}\n")
    assert main(["run", dump, "-o", "out", "--resume"]) == 1
    assert statuses(result_file(tmp_path / "out")) == ALL | {"Mint.exp.0": "warning"}


def test_a_pattern_that_matches_no_call_is_named_beside_the_verdict(dump, tmp_path, capsys):
    assert main(["run", dump, "-o", "out", "--include", "exp", "--include", "sin,", "--exclude", "Mint.t*"]) == 0
    verdict = "No errors in 1 judged call. No call matches 'sin,' or 'Mint.t*'."
    assert capsys.readouterr().out.splitlines()[-1] == verdict
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["verdict"], summary["unmatched"]) == (verdict, ["sin,", "Mint.t*"])
    for name in ("report.html", "junit.xml"):
        assert verdict in html.unescape((tmp_path / "out" / name).read_text())


def test_msprobes_lists_are_not_lost_between_sections(dump, tmp_path, capsys):
    config = {"acc_check": {"white_list": []}, "run_ut": {"white_list": ["exp", "nope"]}, "black_list": ["exp"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["acc_check", "-api_info", dump, "-config", "config.json"]) == 0
    printed = capsys.readouterr()
    assert "in 1 judged call. No call matches 'nope'." in printed.out
    assert "black_list has no effect at the top" in printed.err


@pytest.mark.parametrize(("separator", "encoding"), [(";", "utf-8-sig"), (",", "gbk"), ("\t", "utf-16")])
def test_a_result_that_excel_saved_again_is_read_and_completed(dump, tmp_path, separator, encoding):
    text = "API Name,Forward Test Success,Backward Test Success,Message\r\nMint.exp.0,pass,,已核对\r\n"
    text = f"sep={separator}\r\n" + text.replace(",", separator)
    path = tmp_path / "accuracy_checking_result_20250101000000.csv"
    path.write_bytes(text.encode(encoding))
    assert main(["acc_check", "-api_info", dump, "-csv_path", path.name]) == 1
    assert statuses(path) == ALL
    assert path.read_bytes().decode(encoding).startswith(text)
