import argparse
import csv
import json
import os
import random
import runpy
import sys

import mindspore as ms
import numpy as np
import pytest
import torch

from checker import snapshot
from checker.analysis.config import compare_snapshots
from checker.cli.main import main
from checker.errors import OutputError

PYTORCH = """
import random, sys
import numpy as np, torch
import checker

taken = checker.snapshot(sys.argv[2], files=[sys.argv[4]], hyperparameters={"model": {"hidden_size": 4}})
checker.seed_all(1)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-8)
taken.watch(model, optimizer)
data = torch.arange(60.0).reshape(5, 4, 3)

def augment(x):
    for _ in range(2):
        np.random.rand()
    return x

for x in data:
    model(augment(x)).sum().backward()
    optimizer.step()
"""
MINDSPORE = """
import random, sys
import numpy as np, mindspore as ms
import checker

ms.runtime.launch_blocking()
checker.seed_all(1)
model = ms.nn.SequentialCell(ms.nn.Dense(3, 4), ms.nn.Dropout(p=0.1), ms.nn.Dense(4, 1)).set_train()
optimizer = ms.nn.AdamWeightDecay(model.trainable_params(), 1e-3, eps=1e-8)
checker.snapshot(sys.argv[2], model, optimizer, files=sys.argv[4])
data = ms.Tensor(np.arange(60, dtype=np.float32).reshape(5, 4, 3))

def augment(x):
    for _ in range(2):
        ms.ops.standard_normal((1,))
    return x

for x in data:
    ms.grad(lambda x: model(x).sum(), None, optimizer.parameters)(augment(x))
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs a training script from a folder of its own, and gives the snapshot."""

    def run(name, script, launch="torchrun train.py --clip-grad 1.0"):
        (folder := tmp_path / name).mkdir()
        (folder / f"{name}.py").write_text(script)
        (tmp_path / "launch.sh").write_text(f"{launch} --save /runs/{name}")
        arguments = ["--snapshot", str(folder / "snapshot.json"), "--script", str(tmp_path / "launch.sh")]
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        runpy.run_path(str(folder / f"{name}.py"))
        return folder / "snapshot.json"

    return run


def found(a, b):
    return [(row.area, row.name, row.a, row.b) for row in compare_snapshots(a, b, a.parent / "out").findings]


@pytest.mark.parametrize("script", [PYTORCH, MINDSPORE], ids=["pytorch", "mindspore"])
class TestTwoRuns:
    def test_the_same_run_from_another_place_agrees(self, train, script, tmp_path, capsys):
        rand = np.random.rand
        paths = [str(train("a", script)), str(train("b", "\n\n\n" + script)), "-o", str(tmp_path / "out")]
        assert main(["config", *paths]) == 0
        assert "Not counted: 1 difference" in capsys.readouterr().out
        assert main(["config", *paths, "--strict"]) == 1
        assert np.random.rand is rand

    def test_planted_differences_are_found_in_order(self, train, script, tmp_path, monkeypatch):
        first = train("a", script)
        monkeypatch.setenv("HCCL_DETERMINISTIC", "true")
        monkeypatch.setenv("NCCL_DEBUG", "1")
        for old, new in {"1e-8": "1e-6", "0.1)": "0.2)", "range(2)": "range(3)"}.items():
            script = script.replace(old, new)
        second = train("b", "\n" + script, "torchrun train.py --clip-grad=0.5")
        assert main(["config", str(first), str(second), "-o", str(tmp_path / "out")]) == 1
        with (tmp_path / "out" / "config.csv").open(encoding="utf-8-sig") as file:
            rows = [(row["Area"], row["A"], row["B"]) for row in csv.DictReader(file)]
        assert rows == [
            ("hyperparameter", "1.0", "0.5"),
            ("hyperparameter", "1e-08", "1e-06"),
            ("layer", "0.1", "0.2"),
            ("environment", "(not set)", "true"),
            ("random", "8 calls", "12 calls"),
            ("environment", "(not set)", "1"),
            ("hyperparameter", "/runs/a", "/runs/b"),
        ]

    def test_another_seed_shows_in_the_weights(self, train, script):
        rows = found(train("a", script), train("b", script.replace("seed_all(1)", "seed_all(2)")))
        assert [(area, name.rpartition("seed")[1] or name) for area, name, _, _ in rows[:2]] == [
            ("switch", "seed"),
            ("weight", "0.weight"),
        ]

    def test_samples_in_another_order_show_although_the_statistics_agree(self, train, script):
        rows = found(train("a", script), train("b", script.replace("in data:", "in data[:, ::1][:, [1, 0, 2, 3]]:")))
        assert [row[:2] for row in rows] == [("batch", f"batch {number}: argument 0") for number in range(3)]


def test_a_port_with_the_same_weights_and_batch_differs_in_neither(tmp_path):
    model, net = torch.nn.LayerNorm(3, eps=1e-5), ms.nn.LayerNorm([3], epsilon=1e-7)
    with snapshot(tmp_path / "a.json", model):
        model(torch.ones(2, 3))
    with snapshot(tmp_path / "b.json", net):
        net(ms.Tensor(np.ones((2, 3), np.float32)))
    rows = compare_snapshots(tmp_path / "a.json", tmp_path / "b.json", tmp_path / "out").findings
    assert [(row.area, row.a, row.b) for row in rows if row.suspicion != "low"] == [("layer", "1e-05", "1e-07")]


def test_settings_match_across_formats_and_spellings(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "run.sh").write_text("python a.py --lr 1e-4 --clip-grad 1 --bf16 --betas 0.9 0.95 --seq-length 2048")
    (tmp_path / "run.yaml").write_text(
        "optim: {learning_rate: 0.0001, max_grad_norm: 1.0, betas: [0.9, 0.95]}\nbf16: yes\nmax_seq_len: 4096"
    )
    monkeypatch.setenv("NCCL_DETERMINISTIC", "1")
    snapshot(tmp_path / "a.json", files=tmp_path / "run.sh").close()
    monkeypatch.delenv("NCCL_DETERMINISTIC")
    monkeypatch.setenv("HCCL_DETERMINISTIC", "True")
    snapshot(tmp_path / "b.json", files=tmp_path / "run.yaml", hyperparameters=argparse.Namespace(lr=1e-4)).close()
    name = "run.sh: seq-length / run.yaml: max_seq_len"
    assert found(tmp_path / "a.json", tmp_path / "b.json") == [("hyperparameter", name, "2048", "4096")]


def test_package_versions_and_a_random_call_on_one_side(tmp_path):
    snapshot(tmp_path / "a.json").close()
    with snapshot(tmp_path / "b.json"):
        random.shuffle([1, 2])
    content = json.loads((tmp_path / "b.json").read_text())
    content["ranks"]["0"]["packages"] |= {"pytest": "1", "numpy": "1.2"}
    (tmp_path / "b.json").write_text(json.dumps(content), encoding="utf-16")
    rows = found(tmp_path / "a.json", tmp_path / "b.json")
    assert [(name.split()[0], b) for _, name, _, b in rows] == [
        ("random.shuffle", "1 call"),
        ("numpy", "1.2"),
        ("pytest", "1"),
    ]


def noisy(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.dropout(x, 0.5) + torch.rand_like(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_random_streams_and_compilers_are_undisturbed(tmp_path):
    def draws(function):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        return function(torch.ones(4)).tolist(), np.random.rand(), random.random()

    expected = draws(noisy)
    torch._dynamo.trace_rules.clear_lru_cache()  # as init_process_group does
    with snapshot(tmp_path / "a.json"):
        for function in (noisy, torch.jit.script(noisy), torch.compile(noisy, backend="eager", fullgraph=True)):
            assert draws(function) == expected


def test_another_file_is_never_replaced(tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 1}')
    rand = torch.rand
    with pytest.raises(OutputError, match="not a snapshot"):
        snapshot(tmp_path / "config.json")
    assert ((tmp_path / "config.json").read_text(), torch.rand) == ('{"lr": 1}', rand)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": "apicheck snapshot", "version": 2}', "upgrade"),
        ('{"format": "apicheck snapshot", "version": 1, "world_size": 1, "ranks": {"0": {}}}', "ranks.0.environment"),
        ('{"format": "apicheck snapshot", "version": 1, "world_size": 1, "ranks": {}}', "no rank in common"),
        ("[1]", "not a snapshot"),
        ("[" * 100_000, "damaged"),
    ],
    ids=range(5),
)
def test_bad_snapshots_are_refused(tmp_path, capsys, content, cause):
    (path := tmp_path / "a.json").write_text(content)
    assert main(["config", os.fspath(path), os.fspath(path), "-o", os.fspath(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err


def test_a_large_job_is_sampled_from_its_first_rank_to_its_last(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "151")
    for rank in (0, 1, 10, 149, 150):
        monkeypatch.setenv("RANK", str(rank))
        snapshot(tmp_path / "a.json").close()
    assert list(json.loads((tmp_path / "a.json").read_text())["ranks"]) == ["0", "10", "150"]
