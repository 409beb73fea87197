import json

import pytest

from checker.errors import InputError
from checker.records import Environment, Row, SkipReason
from checker.reports.baseline import read_baseline
from checker.reports.files import write_reports
from checker.reports.folder import claim
from checker.reports.summary import summarise
from checker.reports.terminal import format_summary
from tests.reports.runs import row, run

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
