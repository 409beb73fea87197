"""Findings in a dump's recorded statistics, from the dump to the files."""

import json
import subprocess
import sys

import numpy as np
import pytest

from checker import check
from checker.errors import DeviceError
from checker.records import SkipReason
from checker.reports.diff import ChangeKind, diff_runs
from checker.reports.summary import summarise
from checker.reports.terminal import format_summary
from tests.dumps import call, tensor, write_dump

RAMP = np.linspace(-2, 3, 64).reshape(8, 8)


def measured(values, dtype="Float32", **extra):
    statistics = {"Mean": values.mean(), "Norm": np.linalg.norm(values), **extra}
    return tensor(values.shape, values.min(), values.max(), dtype, **statistics)


def square(number, factor=1.0):
    x = RAMP + number / 10
    return call(f"Mint.square.{number}", [measured(x)], [measured(x**2 * factor)])


def test_of_merged_calls_only_those_with_wrong_statistics_fail(pool, tmp_path):
    run = check(
        write_dump(tmp_path / "dump", square(0), square(1, 2), square(2), square(3, 4)), tmp_path / "out", pool=pool
    )
    assert (run.cases, [row.result.status for row in run.rows]) == (1, ["pass", "error", "pass", "error"])
    assert f"has Max {2 * 3.1**2:.7g}, but the inputs allow only 9.6" in run.rows[1].result.forward.message
    assert f"has Max {4 * 3.3**2:.7g}" in run.rows[3].result.forward.message
    summary = summarise(run)
    (finding,) = summary.all_findings
    assert ([row.name for row in finding.rows], summary.exit_status) == (["Mint.square.1", "Mint.square.3"], 1)
    assert "statistics of 4 calls" in summary.device
    assert (tmp_path / "out" / "junit.xml").read_text().count("<failure") == 2


def test_a_finding_stands_without_a_kernel_and_right_statistics_are_no_pass(pool, tmp_path):
    gelu = [
        call(f"MintFunctional.gelu.{n}", [measured(RAMP + 20)], [measured(RAMP + y)]) for n, y in enumerate((20, 9))
    ]
    run = check(write_dump(tmp_path / "dump", *gelu), tmp_path / "out", pool=pool, device="cpu")
    right, wrong = (row.result for row in run.rows)
    assert (right.forward.skip_reason, wrong.status, summarise(run).coverage) == (SkipReason.NO_KERNEL, "error", 0.5)
    assert wrong.notes[0].startswith("not replayed")
    assert "the device that made the dump" in (tmp_path / "out" / wrong.repro).read_text()


@pytest.mark.parametrize("settings", [{"replay": True}, {"target": "pytorch"}])
def test_asking_about_another_device_leaves_the_statistics_out(judged, settings):
    assert judged(square(0, 2), **settings)["Mint.square.0"].status == "pass"


@pytest.mark.parametrize("output", [tensor([8, 8]), measured(RAMP, layout={"Tensor Map": [0, -1]})])
def test_statistics_that_are_written_by_hand_or_of_a_shard_are_not_held(judged, output):
    assert judged(call("Mint.square.0", [measured(RAMP)], [output]))["Mint.square.0"].status == "pass"


def test_recorded_tensors_say_more_than_their_statistics(pool, tmp_path):
    dump = write_dump(tmp_path / "dump", call("Mint.neg.0", [RAMP.astype("f")], [-RAMP.astype("f")]))
    content = json.loads(dump.read_text())
    record = content["data"]["Mint.neg.0.forward"]
    for entry in (*record["input_args"], *record["output"]):
        entry.update(measured(RAMP))
    dump.write_text(json.dumps(content))
    assert check(dump, tmp_path / "out", pool=pool).rows[0].result.status == "pass"
    (dump.parent / "dump_tensor_data" / "1.npy").unlink()
    assert check(dump, tmp_path / "out", pool=pool).rows[0].result.status == "error"


def test_a_view_may_be_of_memory_that_a_collective_is_filling(judged):
    view = call("Tensor.view.0", [measured(RAMP), 64], [measured(RAMP.ravel() * 2)])
    assert judged(view)["Tensor.view.0"].status == "error"
    beside = judged(call("MintDistributed.irecv.0", [measured(RAMP)], [None]), view)["Tensor.view.0"]
    assert (beside.status, "a collective" in beside.forward.message) == ("warning", True)


def test_resume_baseline_and_diff(pool, tmp_path):
    good, bad = (
        write_dump(tmp_path / "good", square(0), square(1)),
        write_dump(tmp_path / "bad", square(0), square(1, 2)),
    )
    check(good, tmp_path / "a", pool=pool)
    check(bad, tmp_path / "b", pool=pool)
    assert [row.result.status for row in check(bad, tmp_path / "b", pool=pool, resume=True).rows] == ["pass", "error"]
    (change,) = diff_runs(tmp_path / "a", tmp_path / "b").of_kind(ChangeKind.BROKE)
    assert change.call == "Mint.square.1"
    for baseline, status in (("a", 1), ("b", 0)):
        run = check(bad, tmp_path / "c", pool=pool, baseline=str(tmp_path / baseline))
        assert summarise(run).exit_status == status


def test_without_the_dumps_framework(tmp_path, monkeypatch):
    from checker.workers.pool import WorkerPool

    (tmp_path / "mindspore.py").write_text("raise ModuleNotFoundError('no mindspore', name='mindspore')")
    monkeypatch.syspath_prepend(tmp_path)
    with WorkerPool(workers=1) as bare:
        with pytest.raises(DeviceError, match=r"needs the package mindspore.*statistics of 1 call show no fault"):
            check(write_dump(tmp_path / "good", square(0)), tmp_path / "out", pool=bare, device="cpu")
        run = check(write_dump(tmp_path / "bad", square(0), square(1, 2)), tmp_path / "out", pool=bare, device="cpu")
    assert [row.result.status for row in run.rows] == ["SKIP", "error"]
    assert "needs the package mindspore" in format_summary(summarise(run))
    assert (tmp_path / "out" / run.rows[1].result.repro).exists()


def test_it_needs_no_framework():
    imports = "import sys, checker.pipeline, checker.judge.statistics; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", imports]).returncode == 0
