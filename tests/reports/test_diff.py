import csv
from dataclasses import replace

import pytest

from checker.cli.main import main
from checker.records import SkipReason
from checker.reports.files import write_reports
from checker.reports.folder import claim
from checker.reports.stored import read_results
from tests.reports.runs import row, run


def results(folder, **statuses):
    rows = [row("Mint.same.0"), *(row(f"Mint.{name}.0", status) for name, status in statuses.items())]
    write_reports(run(folder, *rows, timestamp=claim(folder)))
    return str(folder)


def test_every_kind_of_change_is_named(tmp_path, capsys):
    a = results(tmp_path / "a", a="pass", b="SKIP", c="error", d="error", e="error", f="error", g="SKIP", h="error")
    b = results(tmp_path / "b", a="error", b="error", c="SKIP", d="pass", e="warning", f="error", g="pass")
    assert main(["diff", a, b, "-o", str(tmp_path / "diff")]) == 1
    assert "Mint.a: pass -> error in Mint.a.0 forward" in capsys.readouterr().out
    with (tmp_path / "diff" / "diff.csv").open(encoding="utf-8-sig") as file:
        kinds = {line["API Name"][5]: line["Change"] for line in csv.DictReader(file)}
    assert kinds == {
        **{"a": "broke", "b": "new finding", "c": "finding now skipped", "d": "fixed", "e": "improved"},
        **{"f": "still failing", "g": "newly judged", "h": "no longer judged"},
    }


@pytest.mark.parametrize(
    ("before", "after", "flags", "expected"),
    [
        ("error", "error", [], 0),
        ("error", "pass", [], 0),
        ("pass", "warning", [], 0),
        ("error", "SKIP", [], 1),
        ("warning", "SKIP", [], 0),
        ("warning", "SKIP", ["--strict"], 1),
        ("pass", "SKIP", ["--strict"], 0),
        ("pass", "warning", ["--strict"], 1),
    ],
)
def test_only_what_got_worse_fails(tmp_path, before, after, flags, expected):
    assert main(["diff", results(tmp_path / "a", x=before), results(tmp_path / "b", x=after), *flags]) == expected


def test_an_earlier_run_of_the_same_folder_can_be_compared(tmp_path):
    results(tmp_path, x="pass")
    results(tmp_path, x="error")
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert main(["diff", str(earlier), str(tmp_path)]) == 1


def test_an_unfinished_run_is_not_taken_for_the_one_before(tmp_path, capsys):
    results(tmp_path / "b")
    claim(tmp_path / "b")
    assert main(["diff", results(tmp_path / "a"), str(tmp_path / "b")]) == 2
    assert "did not finish" in capsys.readouterr().err


def test_comparing_nothing_is_an_error(tmp_path, capsys):
    write_reports(run(tmp_path / "b", row("Mint.other.0")))
    assert main(["diff", results(tmp_path / "a"), str(tmp_path / "b")]) == 2
    assert "no judged call in common" in capsys.readouterr().err


def test_msprobes_pytorch_layout_is_read(tmp_path):
    text = "API name,Forward Test Success,Backward Test Success,Message\n\nTorch.add.0,pass, \nTorch.exp.0,PASS,Error\n"
    (tmp_path / "result.csv").write_text(text)
    assert read_results(tmp_path / "result.csv") == {
        "Torch.add.0": ("pass", None, ""),
        "Torch.exp.0": ("pass", "error", ""),
    }


@pytest.mark.parametrize("named", ["", "summary.json", "accuracy_checking_result_*.csv"])
@pytest.mark.parametrize(("reason", "expected"), [(SkipReason.NOT_SELECTED, 0), (SkipReason.NO_KERNEL, 1)])
def test_a_finding_that_was_not_selected_is_not_a_hidden_one(tmp_path, named, reason, expected):
    skipped = replace(row("Primitive.conv.Conv2D.0", "SKIP", reason=reason), api="Primitive.Conv2D")
    write_reports(run(tmp_path / "a", row("Mint.same.0"), row(skipped.name, "error")))
    write_reports(run(tmp_path / "b", row("Mint.same.0"), skipped, timestamp=claim(tmp_path / "b")))
    second = next((tmp_path / "b").glob(named)) if named else tmp_path / "b"
    assert main(["diff", str(tmp_path / "a"), str(second)]) == expected
