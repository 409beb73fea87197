import csv
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checker.dump.model import Site
from checker.records import Row
from checker.reports.files import write_reports
from checker.reports.tables import cells
from checker.reports.terminal import format_summary
from tests.reports.runs import row, run

HOSTILE = '=cmd|"/c calc"!A1, <b>&\x1b[2J\r\n\x00\ud800\u2028\uffff'


def table(folder, kind):
    (path,) = folder.glob(f"accuracy_checking_{kind}_*.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_the_csv_files_have_msprobes_layout(tmp_path):
    write_reports(
        run(tmp_path, row("Mint.add.0"), row("Mint.exp.0", "pass", "error", cause="scale"), row("X.y.0", "SKIP"))
    )
    assert (tmp_path / "accuracy_checking_result_20260101000000.csv").read_bytes() == (
        b"\xef\xbb\xbfAPI Name,Forward Test Success,Backward Test Success,Message\r\n"
        b"Mint.add.0,pass,,\r\n"
        b"Mint.exp.0,pass,error,backward: output 0: 3 of 6 elements are off (likely cause: scale)\r\n"
        b"X.y.0,SKIP,,there is no reference\r\n"
    )
    header, first, *rest = table(tmp_path, "details")
    assert (
        ",".join(header[:9]) == "API Name,Bench Dtype,Tested Dtype,Shape,Cosine,MaxAbsErr,MaxRelativeErr,Status,Message"
    )
    assert (
        " ".join(first[:12]) == "Mint.add.0.forward.output.0 Float32 BFloat16 (2, 3) 0.5 0.25 2.0 pass  0.125 64.0 0.5"
    )
    assert [line[0] for line in rest] == ["Mint.exp.0.forward.output.0", "Mint.exp.0.backward.output.0"]
    assert {len(line) for line in rest} == {len(header)}


def test_merged_calls_name_their_stand_in_and_their_own_source_line(tmp_path):
    first = row("Mint.exp.0", "error")
    merged = [Row(f"Mint.exp.{n}", first.api, first.result, first.name, Site("net.py", n)) for n in (1, 2)]
    write_reports(run(tmp_path, first, *merged))
    assert table(tmp_path, "result")[3][3].endswith("merged with Mint.exp.0; called at net.py:2")
    assert [line[-3:-1] for line in table(tmp_path, "details")[2:]] == [["Mint.exp.0", f"net.py:{n}"] for n in (1, 2)]


@given(st.lists(st.text(st.characters() | st.sampled_from('=+-@",; \t\n')), min_size=2, max_size=4))
def test_any_text_stays_one_harmless_cell(texts):
    line = cells(*texts)
    assert line.isprintable()
    (read,) = csv.reader([line])
    assert len(read) == len(texts)
    assert not any(text.lstrip().startswith(tuple("=+-@")) for text in read)


def test_negative_numbers_stay_numbers():
    assert cells(-1.5, -2, None, "-1+1") == "-1.5,-2,,'-1+1"


def test_a_semicolon_is_quoted_since_spreadsheets_may_split_there():
    assert cells("a;=1", "b;", "c") == '"a;=1","b;",c'


def test_hostile_text_stays_text_everywhere(tmp_path):
    bad = replace(row(HOSTILE + ".0", "error", message=HOSTILE, cause=HOSTILE), site=Site(HOSTILE, 1, code=HOSTILE))
    summary = write_reports(replace(run(tmp_path, bad, row(HOSTILE + "x.1", "SKIP")), dump=HOSTILE))
    assert [line[0][:5] for line in table(tmp_path, "result")[1:] + table(tmp_path, "details")[1:]] == ["'=cmd"] * 3
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")) == 2
    assert all(line.isprintable() for line in format_summary(summary).split("\n"))


def test_the_summary_is_strict_json(tmp_path):
    write_reports(run(tmp_path, row("Mint.exp.0", "error", share=float("inf")), row("Mint.add.0")))
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary["counts"] == {"SKIP": 0, "pass": 1, "warning": 0, "error": 1}
    assert summary["findings"][0]["cases"][0]["budget_share"] == "inf"
    assert summary["accelerator_tested"] is False


@pytest.mark.parametrize(
    ("statuses", "options", "expected"),
    [
        (["pass", "warning"], {}, (0, 0, 0)),
        (["pass", "warning"], {"strict": True}, (1, 0, 0)),
        (["error", "SKIP"], {}, (1, 0, 1)),
        (["pass", "SKIP"], {}, (0, 1, 1)),
    ],
)
def test_junit_fails_exactly_when_the_run_does(tmp_path, statuses, options, expected):
    summary = write_reports(run(tmp_path, *(row(f"Mint.add.{n}", s) for n, s in enumerate(statuses)), **options))
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert tuple(len(suite.findall(f"testcase/{tag}")) for tag in ("failure", "error", "skipped")) == expected
    assert tuple(int(suite.get(total)) for total in ("failures", "errors", "skipped")) == expected
    assert int(suite.get("tests")) == len(suite.findall("testcase"))
    assert bool(summary.exit_status) == any(expected[:2])
