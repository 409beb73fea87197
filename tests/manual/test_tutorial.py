"""The tutorial's commands run as the page has them, and print what it shows."""

import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import pytest
import torch
from torch.nn import functional

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "guides" / "tutorial.md").read_text()

pytestmark = pytest.mark.skipif(not ms.__version__.startswith("2.10."), reason="the bug is one of MindSpore 2.10")


def without_counts(text):
    """How many synthesised elements are wrong depends on torch's generator."""
    return re.sub(r"\d+ of \d+ elements", "some elements", text)


def test_each_command_prints_what_the_page_shows(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    activated = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    statuses = []
    for command, shown in re.findall(r"```console\n\$ (.*?)\n(.*?)```", PAGE, re.DOTALL):
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=activated, capture_output=True, text=True)
        printed = done.stdout + "".join(re.findall(r"^apicheck: .*\n", done.stderr, re.MULTILINE))
        matches = doctest.OutputChecker().check_output(without_counts(shown), without_counts(printed), doctest.ELLIPSIS)
        assert matches and "Traceback" not in done.stderr, f"{command}\n{done.stdout}{done.stderr}"
        statuses.append(done.returncode)
    assert statuses == [0, 0, 1, 0, 0, 1]


def test_pytorch_reaches_the_loss_that_the_page_names():
    script = runpy.run_path(str(ROOT / "examples" / "train_selu.py"))
    weights = [torch.tensor(weight.asnumpy(), requires_grad=True) for weight in script["model"].trainable_params()]
    inputs, targets = (torch.tensor(script[name].asnumpy()) for name in ("inputs", "targets"))
    optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9)
    for _ in range(script["STEPS"]):
        hidden = functional.selu(functional.linear(inputs, *weights[:2]))
        loss = functional.mse_loss(functional.linear(hidden, *weights[2:]), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert f"PyTorch has a loss of {loss.item():.3f} at step {script['STEPS']}" in " ".join(PAGE.split())
