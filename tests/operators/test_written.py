"""Operators that return nothing, from `checker.record` to a verdict."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import checker
from checker.records import Status
from checker.workers.pool import WorkerPool

VENDORS = Path(__file__).with_name("vendors.py")
REPLAYED = ["MindSpeed.npu_matmul_add_fp32", "VllmAscend.npu_scatter_nd_update_v2"]
NAMES = [*REPLAYED, "NPU._npu_reshape_and_cache"]


def record(folder, task):
    subprocess.run([sys.executable, VENDORS, folder, task], check=True)
    return folder


def statuses(run, names):
    found = {row.name.rpartition("/")[2]: row.result.status for row in run.rows}
    return [found[f"{name}.0"] for name in names]


@pytest.mark.parametrize("status", [Status.PASS, Status.ERROR])
def test_a_tensor_dump_holds_what_they_wrote(status, tmp_path, pool, monkeypatch):
    if status is Status.ERROR:
        monkeypatch.setenv("WRONG", "1")
    run = checker.check(record(tmp_path / "dump", "tensor"), tmp_path / "out", pool=pool)
    assert statuses(run, NAMES) == [status] * 3


def test_a_replay_judges_what_they_wrote(tmp_path, monkeypatch):
    dump = record(tmp_path / "dump", "statistics")
    for status in (Status.PASS, Status.ERROR):
        with WorkerPool(1) as pool:
            run = checker.check(dump, tmp_path / status.name, pool=pool, references=[str(VENDORS)], include=REPLAYED)
        assert statuses(run, REPLAYED) == [status] * 2
        monkeypatch.setenv("WRONG", "1")


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_a_gradient_scaler_is_recorded_and_judged(task, tmp_path, pool):
    weight = torch.ones(8, requires_grad=True)
    scaler, optimizer = torch.amp.GradScaler("cpu", growth_interval=1), torch.optim.SGD([weight], lr=0.1)
    scaler.scale((weight * torch.arange(8)).sum()).backward()
    with checker.record(tmp_path / "dump", framework="pytorch", task=task):
        scaler.step(optimizer)
        scaler.update()
    names = ["Torch._amp_foreach_non_finite_check_and_unscale_", "Torch._amp_update_scale_"]
    assert statuses(checker.check(tmp_path / "dump", tmp_path / "out", pool=pool), names) == [Status.PASS] * 2
