"""Two real processes, against the same training computed here in one piece."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checker.analysis.checkpoints.compare import compare_checkpoints
from checker.analysis.config import compare_snapshots
from tests.monitor.helpers import batch, check, network, table
from tests.monitor.ranks import KINDS, MICRO_STEPS, STEPS


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    command = [sys.executable, "-m", "tests.monitor.ranks"]
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, str(rank), folder], env=environment, cwd=root) for rank in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


def gradients(model, *batches):
    loss = sum(model(batch(*identity)).square().sum() for identity in batches)
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, model.parameters()), strict=True))


@pytest.fixture(scope="module")
def unsharded():
    """The trained model, and each tensor by (rank, kind, name, step, micro step)."""
    model, expected = network(), {}
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(STEPS):
        own = [gradients(model, *((step, micro, rank) for micro in range(MICRO_STEPS))) for rank in range(2)]
        before = {name: parameter.clone() for name, parameter in model.named_parameters()}
        for rank in range(2):
            expected[rank, "actv", "1.output", step, 1] = model[:2](batch(step, 1, rank))
        for name, parameter in model.named_parameters():
            parameter.grad = (own[0][name] + own[1][name]) / 2
        optimizer.step()
        for name, parameter in model.named_parameters():
            kinds = {"grad_reduced": parameter.grad, "param_origin": before[name], "param_updated": parameter}
            kinds |= {kind: optimizer.state[parameter][kind] for kind in ("exp_avg", "exp_avg_sq")}
            for rank in range(2):
                expected |= {(rank, kind, name, step, None): value.clone() for kind, value in kinds.items()}
                expected[rank, "grad_unreduced", name, step, MICRO_STEPS - 1] = own[rank][name]
    return model, expected


@pytest.mark.parametrize("parallelism", KINDS)
def test_each_rank_records_the_unsharded_values(out, unsharded, parallelism):
    expected = unsharded[1]
    for rank, kind in {key[:2] for key in expected}:
        rows = table(out / parallelism / f"rank{rank}", kind)
        wanted = {key[2:]: tensor for key, tensor in expected.items() if key[:2] == (rank, kind)}
        assert kind == "actv" or rows.keys() == wanted.keys()
        for key, tensor in wanted.items():
            check(rows[key], tensor)
    spectral_norm = torch.linalg.matrix_norm(network()[1].weight, 2).item()
    row = table(out / parallelism / "rank1", "linear")["1", 0, None]
    assert float(row["kernel_norm"]) == pytest.approx(spectral_norm, rel=1e-4)


@pytest.mark.parametrize("parallelism", KINDS)
def test_a_reduction_after_every_micro_batch_has_a_row_for_each(out, unsharded, parallelism):
    folder = out / f"{parallelism}_eager" / "rank1"
    first, other, second = (gradients(network(), identity) for identity in ((0, 0, 1), (0, 0, 0), (0, 1, 1)))
    rows = table(folder, "grad_unreduced")
    for name in first:
        carried = (first[name] + other[name]) / 2 if parallelism.startswith("ddp") else 0
        check(rows[name, 0, 0], first[name])
        check(rows[name, 0, 1], second[name] + carried)
        check(table(folder, "grad_reduced")[name, 0, None], unsharded[1][1, "grad_reduced", name, 0, None])


def test_the_rank_that_made_the_nan_comes_first(out):
    with (out / "nan" / "first_alerts.csv").open(encoding="utf-8-sig") as file:
        alerts = [(row["step"], row["rank"], row["kind"]) for row in csv.DictReader(file)]
    assert alerts == [("1", "1", "actv"), ("1", "0", "grad_reduced")]


def test_a_rank_that_does_not_write_still_gives_its_shards(out, unsharded):
    assert not list((out / "one_rank" / "rank0").glob("*.csv"))
    row = table(out / "one_rank" / "rank1", "grad_reduced")["1.weight", 1, None]
    check(row, unsharded[1][1, "grad_reduced", "1.weight", 1, None])


def test_sharded_ranks_switch_on_together(out):
    for rank in range(2):
        assert {step for _, step, _ in table(out / "switched" / f"rank{rank}", "grad_reduced")} == {10, 11}


def test_a_sharded_checkpoint_equals_the_unsharded_model(out, unsharded):
    torch.save(unsharded[0].state_dict(), out / "whole.pt")
    result = compare_checkpoints(out / "whole.pt", out / "checkpoint", out / "results", tolerance=1e-5)
    assert result.verdict == "The checkpoints agree within 1e-05 in 6 tensors."


def test_one_snapshot_holds_both_ranks(out):
    findings = compare_snapshots(out / "a.json", out / "b.json", out / "results").findings
    assert [(row.area, row.ranks) for row in findings] == [("batch", "1")]


@pytest.mark.parametrize(("parallelism", "summed_in"), [("fsdp_mixed", torch.bfloat16), ("fsdp2_mixed", torch.float32)])
def test_accumulation_in_mixed_precision(out, parallelism, summed_in):
    model = network().bfloat16()
    losses = [model(batch(0, micro, 1).bfloat16()).square().sum() for micro in range(MICRO_STEPS)]
    expected = sum(torch.autograd.grad(loss, model[1].weight)[0].to(summed_in) for loss in losses)
    rows = table(out / parallelism / "rank1", "grad_unreduced")
    check(rows["1.weight", 0, 1], expected)
    assert len(rows) == 6 * STEPS
