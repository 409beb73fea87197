import json
import os
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
import torch

from checker import seed_all
from checker.errors import OptionError

# PyTorch is imported before the call and MindSpore after it.
TRAINING = """
import os, random, sys
import numpy as np, torch
import checker

for run, seed in enumerate((7, 7, 8)):
    checker.seed_all(seed, deterministic=True)
    data = np.random.rand(4, 3).astype(np.float32) * random.random()
    import mindspore as ms
    ms.runtime.launch_blocking()
    data = data + np.random.rand(4, 3).astype(np.float32)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.5))
    with checker.record(f"{sys.argv[1]}/pytorch{run}", model):
        model(torch.tensor(data) + torch.randn(3)).sum().backward()
    net = ms.nn.SequentialCell(ms.nn.Dense(3, 8), ms.nn.Dropout(p=0.5)).set_train()
    with checker.record(f"{sys.argv[1]}/mindspore{run}", net):
        net(ms.Tensor(data) + ms.ops.standard_normal((3,))).sum()
assert torch.are_deterministic_algorithms_enabled() and ms.get_context("deterministic") == "ON"
assert (os.environ["HCCL_DETERMINISTIC"], os.environ["CUBLAS_WORKSPACE_CONFIG"]) == ("true", ":4096:8")
"""


def test_two_seeded_runs_give_identical_dumps(tmp_path):
    subprocess.run([sys.executable, "-c", TRAINING, tmp_path], check=True, timeout=300)
    for framework in ("pytorch", "mindspore"):
        first, second, other = (
            json.loads(next((tmp_path / f"{framework}{run}").rglob("dump.json")).read_bytes())["data"]
            for run in range(3)
        )
        assert first == second != other


def test_dropout_goes_and_comes_back():
    ms.runtime.launch_blocking()
    x, y = torch.rand(2, 6, 8), ms.Tensor(np.ones((2, 3, 6, 8), np.float32))
    modules = [torch.nn.Dropout(), torch.nn.Dropout1d(), torch.nn.TransformerEncoderLayer(8, 2, 8, 0.5)]
    recurrent, cell = torch.nn.LSTM(8, 8, 2, dropout=0.5), ms.nn.Dropout(p=0.5).set_train()
    calls = [lambda module=module: module(x).detach().numpy() for module in modules] + [
        lambda: recurrent(x)[0].detach().numpy(),
        lambda: torch.nn.functional.scaled_dot_product_attention(x, x, x, None, 0.5).numpy(),
        lambda: cell(y).asnumpy(),
        lambda: ms.ops.dropout(y, 0.5).asnumpy(),
    ]
    try:
        seed_all(rm_dropout=True)
        assert all(np.array_equal(call(), call()) for call in calls)
        assert np.array_equal(ms.mint.nn.functional.dropout(y).asnumpy(), y.asnumpy())
        assert np.array_equal(ms.mint.nn.Dropout().set_train()(y).asnumpy(), y.asnumpy())
        assert np.array_equal(ms.ops.dropout2d(y).asnumpy(), y.asnumpy())
        built_meanwhile = torch.nn.Dropout(0.3)
    finally:
        seed_all()
    assert not any(np.array_equal(call(), call()) for call in calls)
    assert built_meanwhile.p == 0.3


def test_collectives_alone_and_a_stricter_setting_stays(monkeypatch):
    monkeypatch.setenv("HCCL_DETERMINISTIC", "strict")
    seed_all(collectives=True)
    assert (os.environ["HCCL_DETERMINISTIC"], os.environ["NCCL_ALGO"]) == ("strict", "Ring")
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, "1", True])
def test_bad_seeds_are_refused(seed):
    with pytest.raises(OptionError, match="seed"):
        seed_all(seed)
