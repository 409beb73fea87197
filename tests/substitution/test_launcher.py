"""`apicheck substitute` around unchanged scripts, and both tools on the Ascend rig."""

import json
import subprocess
import sys

import pytest

APICHECK = (sys.executable, "-m", "checker")
SELU = """
from mindspore import Tensor, grad
from mindspore.ops import selu
print(grad(lambda x: selu(x).sum())(Tensor([-3.0])).item())
"""
RANKS = """
import atexit, os, sys, torch, checker
torch.distributed.init_process_group("gloo")
rank, model = torch.distributed.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))

def step():
    y = model(torch.arange(4.0))
    (loss := (y.sin() if rank else y.cos()).sum()).backward()
    return loss

effects = checker.impact(step, model, ["sin", "cos"], out=sys.argv[1]) if sys.argv[1:] else step()
# torch aborts if a gloo thread frees its last work while Python shuts down, also after destroy_process_group().
atexit.register(os._exit, 0)
"""


def run(*words, status=0):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_an_unchanged_script_gets_the_right_gradient():
    done = run(*APICHECK, "substitute", "selu", "gelu", "--", sys.executable, "-c", SELU, status=2)
    assert float(done.stdout) == pytest.approx(0.08753061)
    assert done.stderr.splitlines()[-2:] == [
        "apicheck: replaced 1 call: Functional.selu 1",
        "apicheck: gelu replaced no call: no such call ran",
    ]


def test_a_mistyped_glob_ends_it_before_the_command_starts():
    done = run(*APICHECK, "substitute", "sellu", "--", "echo", "started", status=2)
    assert done.stdout == "" and "did you mean selu?" in done.stderr


def test_ranks_that_call_different_apis(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, script)
    assert "apicheck: replaced 2 calls: " in run(*APICHECK, "substitute", "sin", "cos", "--", *torchrun).stderr
    run(*torchrun, tmp_path)
    for rank in (0, 1):
        effects = json.loads((tmp_path / f"rank{rank}" / "summary.json").read_text())["effects"]
        assert {effect["api"]: effect["calls"] for effect in effects} == {"Tensor.sin": rank, "Tensor.cos": 1 - rank}


@pytest.mark.parametrize(("framework", "silu"), [("pytorch", "Functional.silu"), ("mindspore", "MintFunctional.silu")])
def test_on_the_rig(rig, tmp_path, framework, silu):
    found = json.loads(rig.python("-m", "tests.substitution.on_rig", framework, tmp_path).splitlines()[-1])
    assert found["right kernels"] == []
    (wrong, matters, change), right = found["a wrong kernel"]
    assert (wrong, matters) == (silu, True) and change > 0.02 and not right[1]
    assert found["losses"] == sorted(found["losses"], reverse=True) and found["losses"][-1] < found["losses"][0] - 1
