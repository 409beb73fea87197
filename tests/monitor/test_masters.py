"""Optimizers that update copies of the weights, one that is made late, and none at all."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

from checker import Monitor
from checker.errors import OptionError
from tests.monitor.helpers import batch, check, network, table

APICHECK = (sys.executable, "-m", "checker")
TWO_RANKS = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)
LIBRARIES = Path(__file__).with_name("libraries.py")


def run(*command):
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]


def check_last_step(saved, folder):
    """A rank has a row for each tensor of which it holds a share, and no other."""
    for kind, tensors in torch.load(saved).items():
        rows = {name: row for (name, step, _), row in table(folder, kind).items() if step == 2}
        held = {name: tensor for name, tensor in tensors.items() if tensor is not None and tensor.numel()}
        assert held and rows.keys() == held.keys()
        for name, tensor in held.items():
            check(rows[name], tensor)
    for kind in ("grad_reduced", "param_origin", "exp_avg_sq"):
        assert table(folder, kind).keys() == table(folder, "param_updated").keys()
    for kind in ("actv", "actv_grad", "grad_unreduced", "grad_reduced"):
        assert {step for _, step, _ in table(folder, kind)} == {0, 1, 2}


def test_megatron_under_both_launchers(tmp_path):
    monitor = (*APICHECK, "monitor", "-o", tmp_path / "monitor", "--")
    record = (*APICHECK, "record", "-o", tmp_path / "dump", "--steps", "1", "--")
    run(*monitor, *record, *TWO_RANKS, LIBRARIES, "megatron", "sharded", tmp_path)
    for rank in range(2):
        check_last_step(tmp_path / f"sharded-{rank}.pt", tmp_path / "monitor" / f"rank{rank}")
    dumps = sorted(tmp_path.glob("dump/*/*/dump.json"))
    assert [path.parts[-3:-1] for path in dumps] == [("step1", "rank0"), ("step1", "rank1")]
    text = dumps[0].read_text()
    assert "Module.GPTModel.forward.1" in text and "Module.GPTModel.forward.2" not in text
    assert "Tensor.copy_" in text.rpartition("addcdiv_")[2]  # the step lasts until the masters are copied back


@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_each_stage_of_deepspeed(tmp_path):
    run(*TWO_RANKS, LIBRARIES, "deepspeed", "1,2,3", tmp_path, "monitor")
    for stage in "123":
        for rank in range(2):
            check_last_step(tmp_path / f"{stage}-{rank}.pt", tmp_path / stage / f"rank{rank}")


@pytest.mark.parametrize("is_flat", [False, True])
def test_copies_that_nothing_links_to_the_weights(tmp_path, is_flat):
    model = nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5), nn.LayerNorm(5)).bfloat16()
    weights = dict(sorted(model.named_parameters(), key=lambda item: item[1].ndim))  # as weight decay groups them

    def copies(tensors):
        wide = [tensor.detach().float() for tensor in tensors]
        return [torch.cat([one.flatten() for one in wide])] if is_flat else wide

    def shares(tensors):
        return tensors[0].split([weight.numel() for weight in weights.values()]) if is_flat else tensors

    masters = copies(weights.values())
    optimizer = torch.optim.Adam(masters, 0.1)
    with Monitor(model, optimizer, out=tmp_path) as monitor:
        model(batch(0).bfloat16()).exp().sum().backward()
        for master, gradient in zip(masters, copies(weight.grad for weight in weights.values()), strict=True):
            master.grad = gradient
        optimizer.step()
    for name, master in zip(weights, shares(masters), strict=True):
        check(table(monitor.folder, "param_updated")[name, 0, None], master)
        check(table(monitor.folder, "param_origin")[name, 0, None], weights[name])
        check(table(monitor.folder, "grad_reduced")[name, 0, None], weights[name].grad)
        check(table(monitor.folder, "exp_avg")[name, 0, None], weights[name].grad.float() / 10)


def test_the_optimizer_of_another_model_is_refused(tmp_path):
    with pytest.raises(OptionError, match="this SGD does not"):
        Monitor(network(), torch.optim.SGD(network().parameters()), out=tmp_path)


def passes(monitor):
    return sorted((step, micro) for name, step, micro in table(monitor.folder, "actv") if name == "output")


def test_an_optimizer_that_is_made_late_is_found(tmp_path):
    model = network()
    with Monitor(model, None, out=tmp_path) as monitor:
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(2):
            for micro in range(2):
                model(batch(step, micro)).sum().backward()
            optimizer.step()
    assert passes(monitor) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    check(table(monitor.folder, "exp_avg")["1.bias", 1, None], optimizer.state[model[1].bias]["exp_avg"])


@pytest.mark.parametrize("trains", [False, True])
def test_without_an_optimizer_a_pass_is_a_step(tmp_path, trains):
    model, before = network(), nn.Module.__call__
    with Monitor(model, out=tmp_path, step_interval=2) as monitor, torch.set_grad_enabled(trains):
        for step in range(3):
            output = model(batch(step))
            if trains:
                output.sum().backward()
    assert passes(monitor) == [(0, 0), (2, 0)]
    check(table(monitor.folder, "actv")["output", 2, 0], output)
    if trains:
        check(table(monitor.folder, "grad_unreduced")["1.bias", 2, 0], model[1].bias.grad)
    assert nn.Module.__call__ is before


def test_without_an_optimizer_the_caller_may_end_the_steps(tmp_path):
    model = network()
    with Monitor(model, out=tmp_path) as monitor:
        for step in range(2):
            for micro in range(2):
                model(batch(step, micro)).sum().backward()
            monitor.step()
    assert passes(monitor) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_whole_graph_compiles_and_its_weights_are_watched(tmp_path):
    model = network()
    optimizer, compiled = torch.optim.SGD(model.parameters()), torch.compile(model, fullgraph=True, backend="eager")
    with Monitor(model, optimizer, out=tmp_path) as monitor, pytest.warns(match="fullgraph=True"):
        compiled(batch(0)).sum().backward()
        optimizer.step()
    check(table(monitor.folder, "grad_reduced")["1.bias", 0, None], model[1].bias.grad)
