import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checker.dump.model import Site
from checker.errors import InputError
from checker.records import Environment, Row, SkipReason
from checker.reports.baseline import read_baseline
from checker.reports.files import write_reports
from checker.reports.folder import claim
from checker.reports.summary import summarise
from checker.reports.terminal import format_summary
from tests.reports.runs import row, run, verdict

LEFT_OUT = row("Mint.sin.0", "SKIP", reason=SkipReason.NOT_SELECTED)
SKIPPED = row("Mint.cos.0", "SKIP")
PASSED = row("Mint.add.0")


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ([PASSED], {}, 0),
        ([row("Mint.add.0", "pass", "error")], {}, 1),
        ([row("Mint.add.0", "warning")], {}, 0),
        ([row("Mint.add.0", "warning")], {"strict": True}, 1),
        ([PASSED] * 9 + [SKIPPED], {}, 0),
        ([PASSED] * 8 + [SKIPPED], {}, 2),
        ([PASSED, SKIPPED], {"min_coverage": 0.5}, 0),
        ([row("Mint.add.0", "error"), SKIPPED], {}, 1),
        ([row("Mint.add.0", "warning"), SKIPPED], {}, 2),
        ([PASSED, LEFT_OUT], {}, 0),
        ([LEFT_OUT], {"min_coverage": 0}, 2),
        ([row("Mint.add.0", "pass", "SKIP")], {}, 0),
    ],
)
def test_exit_status(tmp_path, rows, options, expected):
    assert summarise(run(tmp_path, *rows, **options)).exit_status == expected


def test_coverage_is_never_rounded_up(tmp_path):
    assert summarise(run(tmp_path, *[PASSED] * 9999, SKIPPED)).coverage_text == "99.9%"


def test_findings_come_worst_first_and_skips_say_why(tmp_path):
    rows = [row("Mint.a.0", "warning", share=99), row("Mint.b.0", "error", share=2), row("Mint.b.1")]
    rows += [row("Mint.c.0", "error", "SKIP", share=50), SKIPPED, Row("Mint.tan.0", "Mint.tan", SKIPPED.result)]
    summary = summarise(run(tmp_path, *rows))
    assert [group.api for group in summary.findings] == ["Mint.c", "Mint.b", "Mint.a"]
    text = format_summary(summary)
    assert "Mint.b: 1 of 2 calls" in text
    assert "Judged 4 of 6 selected calls (66.6%), and 0 of their 1 backward record." in text
    assert "Skipped 2 calls, no reference: Mint.cos, Mint.tan" in text
    assert "Skipped the backward of 1 call, no reference: Mint.c" in text


def test_the_terminal_shows_both_directions_and_their_script_once(tmp_path):
    both = row("Mint.a.0", "error", "error")
    both.result.repro = "repro/Mint.a.0.py"
    text = format_summary(summarise(run(tmp_path, both)))
    assert [text.count(part) for part in ("Mint.a.0 forward: ", "Mint.a.0 backward: ", "script: ")] == [1, 1, 1]


def test_the_device_line_says_what_was_tested(tmp_path):
    assert "no accelerator was tested" in summarise(run(tmp_path, PASSED)).device
    assert "no device was run" in summarise(run(tmp_path, PASSED, environment=None)).device
    npu = summarise(run(tmp_path, PASSED, environment=Environment("mindspore", "npu", "Ascend910B", {"CANN": "8.2"})))
    assert npu.device == "Replayed with mindspore on npu (Ascend910B; torch 2.13.0, CANN 8.2)."


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        pytest.param([row("Mint.exp.0", "error")], 0, id="the same"),
        pytest.param([row("Mint.exp.0", "warning")], 0, id="milder"),
        pytest.param([row("Mint.exp.7", "error")], 0, id="renumbered"),
        pytest.param([row(f"step{n}/rank0/Mint.exp.0", "error") for n in (0, 1)], 0, id="more steps"),
        pytest.param([row("Mint.exp.0", "error"), row("Mint.exp.1", "error")], 1, id="another call"),
        pytest.param([row("Mint.exp.0", "error", "error")], 1, id="another direction"),
        pytest.param([row("Mint.exp.0", "error", shape=(9,))], 1, id="another shape"),
        pytest.param([row("Mint.log.0", "error")], 1, id="worse"),
        pytest.param([row("Mint.add.0", "error")], 1, id="another API"),
    ],
)
def test_only_new_findings_fail_with_a_baseline(tmp_path, rows, expected):
    write_reports(run(tmp_path, row("Mint.exp.0", "error"), row("Mint.log.0", "warning"), PASSED))
    assert summarise(run(tmp_path / "new", *rows, baseline=str(tmp_path), strict=True)).exit_status == expected


def test_a_run_is_never_its_own_baseline(tmp_path):
    write_reports(run(tmp_path, PASSED, timestamp=claim(tmp_path)))
    failing = run(tmp_path, row("Mint.exp.0", "error"), timestamp=claim(tmp_path), baseline=str(tmp_path))
    assert [write_reports(failing).exit_status for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("a,b", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "not the summary.json"),
        (json.dumps({"command": "run", "version": 99}), "newer apicheck"),
        (json.dumps({"command": "run", "version": 1, "findings": [3]}), "damaged"),
    ],
    ids=range(5),
)
def test_a_bad_baseline_is_refused(tmp_path, content, complaint):
    (tmp_path / "baseline").write_text(content)
    with pytest.raises(InputError, match=complaint):
        read_baseline(tmp_path / "baseline")


@pytest.mark.parametrize(
    ("reason", "coverage"),
    [
        (SkipReason.NO_KERNEL, 0.5),
        (SkipReason.RESOURCES, 0.5),
        (SkipReason.INTERNAL, 0.5),
        (SkipReason.NEEDS_REPLAY, 1),
    ],
)
def test_a_backward_pass_that_could_have_been_judged_counts_against_coverage(tmp_path, reason, coverage):
    half = row("Mint.exp.0")
    half.result.backward = verdict("SKIP", reason=reason)
    summary = summarise(run(tmp_path, PASSED, half))
    assert (summary.coverage, summary.exit_status) == (coverage, 0 if coverage == 1 else 2)
    assert f"Skipped the backward of 1 call, {reason.value}: Mint.exp" in format_summary(summary)


@pytest.mark.parametrize(("other", "expected"), [("pass", 2), ("warning", 2), ("error", 1)])
@pytest.mark.parametrize("forward", ["pass", "SKIP"])
def test_an_internal_error_shows_in_every_summary(tmp_path, forward, other, expected):
    broken = row("Mint.exp.0", forward)
    broken.result.backward = verdict("SKIP", reason=SkipReason.INTERNAL)
    summary = write_reports(run(tmp_path, broken, row("Mint.add.0", other), min_coverage=0))
    stored = json.loads((tmp_path / "summary.json").read_text())
    assert (stored["exit_status"], stored["internal_errors"]) == (expected, 1)
    assert [skip["reason"] for skip in stored["skips"]] == [SkipReason.INTERNAL.value]
    for text in (format_summary(summary), stored["verdict"], (tmp_path / "report.html").read_text()):
        assert "apicheck had an internal error on 1 call" in text
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//testcase[error]").get("name") == "Mint.exp.0"


def test_notes_on_passing_calls_show_in_every_summary(tmp_path):
    guessed = row("Primitive.MatMul.0")
    guessed.result.notes.append("transpose_b was inferred")
    summary = write_reports(run(tmp_path, guessed, guessed, PASSED))
    assert "Passed 2 calls of Primitive.MatMul with a note: transpose_b was inferred" in format_summary(summary)
    for name in ("summary.json", "junit.xml", "report.html"):
        assert "transpose_b was inferred" in (tmp_path / name).read_text().partition('id="data"')[0]


def exps(*statuses, label="", line=None):
    """Calls of one API, numbered from 0."""
    rows = [
        row(f"{label}Mint.exp.{n}", "SKIP", reason=SkipReason.NOT_SELECTED)
        if status == "left out"
        else row(f"{label}Mint.exp.{n}", status)
        for n, status in enumerate(statuses)
    ]
    return [replace(each, site=line and Site("net.py", 1, code=line)) for each in rows]


@pytest.mark.parametrize(
    ("before", "after", "strict", "expected"),
    [
        pytest.param(exps("error"), exps("SKIP"), False, 2, id="an error is skipped"),
        pytest.param(exps("warning"), exps("SKIP"), False, 0, id="a warning is skipped"),
        pytest.param(exps("warning"), exps("SKIP"), True, 2, id="a warning is skipped, strictly"),
        pytest.param(exps("error"), exps("left out"), False, 0, id="not selected"),
        pytest.param(exps("error"), [], False, 0, id="no longer in the dump"),
        pytest.param(exps("error", "SKIP"), exps("pass", "SKIP"), False, 0, id="fixed beside a skip"),
        pytest.param(exps("error", "SKIP"), exps("SKIP", "pass"), False, 2, id="as many skips"),
        pytest.param(exps("error"), exps("pass", "SKIP"), False, 2, id="renumbered and skipped"),
        pytest.param(exps("error", label="step0/"), exps("SKIP", label="step9/"), False, 2, id="in another step"),
        pytest.param(exps("error", "pass"), exps("pass", "error"), False, 1, id="one fixed, another broke"),
        pytest.param(exps("error", "pass"), exps("left out", "error"), False, 1, id="one left out, another broke"),
        pytest.param(exps("error"), exps("SKIP", "error"), False, 1, id="one skipped, a new one broke"),
        pytest.param(exps("error"), exps("pass", "error"), False, 0, id="a call was added before it"),
        pytest.param(exps("error"), exps("pass", "error", "error"), False, 1, id="one excuses only one"),
        pytest.param(exps("error", line="a()"), exps("pass", "error", line="b()"), False, 1, id="another line"),
        pytest.param(
            exps("error", "pass"),
            exps("pass", "error", label="step0/") + exps("pass", "error", label="step1/"),
            False,
            1,
            id="more steps renumber nothing",
        ),
    ],
)
def test_a_baseline_hides_no_skipped_finding_and_no_new_one(tmp_path, before, after, strict, expected):
    write_reports(run(tmp_path, PASSED, *before))
    summary = summarise(run(tmp_path / "new", PASSED, *after, baseline=str(tmp_path), strict=strict, min_coverage=0))
    assert summary.exit_status == expected


@given(st.lists(st.lists(st.sampled_from(["pass", "warning", "error", "SKIP", "left out"])), max_size=3))
def test_a_run_passes_against_its_own_findings(tmp_path_factory, ranks):
    folder = tmp_path_factory.mktemp("baseline")
    rows = [each for rank, statuses in enumerate(ranks) for each in exps(*statuses, label=f"rank{rank}/")]
    write_reports(run(folder, PASSED, *rows))
    again = run(folder / "new", PASSED, *rows, baseline=str(folder), strict=True, min_coverage=0)
    assert summarise(again).exit_status == 0
