"""What `apicheck config` must notice, and what it must be quiet about."""

import json
import sys
from dataclasses import dataclass

import mindspore as ms
import numpy as np
import pytest
import torch

from checker import snapshot
from checker.analysis.config import compare_snapshots

pytestmark = pytest.mark.filterwarnings("ignore:apicheck cannot parse")


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr("checker.training.snapshot.environment.packages", dict)  # listing them is most of the time
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Of two runs whose file, or command line, is `template` with each of two texts in place of its @."""

    def take(side, name, text, encoding):
        if name:
            (tmp_path / name).write_bytes(text.encode(encoding))
        else:
            monkeypatch.setattr(sys, "argv", ["train.py", *text.split()])
        snapshot(side, files=name or ()).close()

    def compared(name, template, first, second, encoding="utf-8"):
        take("a.json", name, template.replace("@", first), encoding)
        take("b.json", name, template.replace("@", second), encoding)
        return compare_snapshots(tmp_path / "a.json", tmp_path / "b.json")

    return compared


def rows(conclusion):
    return [(row.suspicion, row.name.rpartition(": ")[2]) for row in conclusion.findings]


@pytest.mark.parametrize(
    ("name", "template", "first", "second", "row"),
    [
        ("", "--data-path 0.7 /d/wiki @ --lr 1", "0.3 /d/code", "0.3 /d/books", ("high", "data-path continued")),
        ("t.sh", "python p.py --data-path 1.0 @", "/d/wiki", "/d/books", ("high", "data-path continued")),
        ("", "--lora-target-modules q_proj @", "v_proj", "k_proj o_proj", ("medium", "lora-target-modules continued")),
        ("", "--stages " + "1 " * 16 + "@", "1", "2", ("medium", "stages continued")),
        ("", "--lr 1 model/optim=@", "adam", "sgd", ("medium", "model/optim")),
        ("", "-learning_rate @", "0.1", "0.2", ("high", "learning_rate")),
        ("", "-pp @", "2", "4", ("high", "pp")),
        ("", "@.yaml --lr 1", "small", "large", ("medium", "other words")),
        ("", "--add @ --add c", "a", "b", ("medium", "other words")),
        ("t.sh", 'DATA="' + "0.1 /data/part " * 80 + '@"', "0.5 /d/x", "0.9 /d/y", ("medium", "other text")),
        ("t.sh", ": ${LR:=@}\npython p.py --lr $LR", "1", "2", ("medium", "other text")),
        ("t.sh", "python p.py --gbs $((8*@))", "1", "2", ("medium", "other text")),  # the values' digests are equal
        ("t.sh", "python p.py --gbs $(( (8*2)*@ ))", "1", "2", ("medium", "other text")),
        ("t.sh", 'cat <<EOT > ds.json\n{"gradient_clipping": @}\nEOT', "1.0", "0.5", ("medium", "other text")),
        ("t.sh", 'MOE="--num-experts 8"\npython p.py --lr 1 @', "$MOE", "", ("medium", "other text")),
        ("t.sh", "python p.py --lr 1 --lr 2 @", "--lr 1", "", ("medium", "other text")),
        ("t.sbatch", "#SBATCH --nodes=@\nsrun python p.py", "1", "2", ("medium", "SBATCH.nodes")),
        ("c.yaml", "split: train#@", "0:100", "0:200", ("medium", "split continued")),
        ("c.yaml", "load: s3://b/ckpt?versionId=@", "1", "2", ("medium", "load continued")),
        ("c.yaml", "sort_key: @", "length", "random", ("medium", "sort_key")),
        ("c.yaml", "max_token: @", "4096", "131072", ("medium", "max_token")),
        ("c.yaml", "kv_cache: @", "paged", "static", ("medium", "kv_cache")),
        ("c.yaml", "a:\n\tlr: @", "1", "2", ("medium", "whole file")),
        ("c.json", '{"lr": @ // a comment\n}', "1", "2", ("medium", "whole file")),
        ("c.toml", "lr = @", "1", "2", ("medium", "whole file")),
        *(
            ("c.yaml", f"{name}: @", "16", "32", ("medium", name))
            for name in ("rank", "q_rank", "d_out", "output", "host_offload", "pass_rate", "moe_token")
        ),
    ],
)
def test_no_difference_is_passed_over(compare, name, template, first, second, row):
    assert rows(compare(name, template, first, second)) == [row]
    assert not compare(name, template, first, first).found


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("@\npython p.py --lr 1", "# old", "\n\n# new"),
        ("python p.py @", "--lr 1 --bf16", "--bf16 \\\n  --lr=1.0"),
        ("LOG_DIR=@\nmkdir -p $LOG_DIR\npython p.py --save @ 2>&1 | tee @/log > @/out", "/runs/a", "/runs/b"),
        ("#SBATCH -J @\n#SBATCH --job-name=@ --output=@.out\npython p.py", "a", "b"),
        ("python p.py --data 'https://host/x?X-Amz-Signature=@&token=@'", "a", "b"),
    ],
)
def test_what_does_not_change_training_is_no_difference(compare, template, first, second):
    assert rows(compare("t.sh", template, first, second)) == []


def test_secrets_that_could_not_be_compared_are_counted(compare):
    conclusion = compare("t.sh", "export HF_TOKEN=@\npython p.py --password @", "sesame1", "sesame2")
    assert not conclusion.found
    assert "Could not compare 2 secrets: t.sh: HF_TOKEN, t.sh: password." in conclusion.notes


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize(("name", "template"), [("c.yaml", "# 学习率\nlr: @\n"), ("t.sh", "# 学习率\nlr=@\n")])
def test_a_comment_in_any_encoding(compare, name, template, encoding):
    assert [row[2:5] for row in compare(name, template, "1", "2", encoding).findings] == [(f"{name}: lr", "1", "2")]


def test_values_in_another_encoding_stay_apart(compare):
    with pytest.warns(UserWarning, match="c.json is not UTF-8"):
        assert rows(compare("c.json", '{"prompt": "@"}', "学习", "训练", "gbk")) == [("medium", "prompt")]


def test_nested_objects_are_compared_or_named(tmp_path):
    @dataclass
    class Lora:
        r: int

    for side, size in (("a.json", 8), ("b.json", 16)):
        snapshot(side, hyperparameters={"peft": Lora(size), "table": np.arange(size), "x": object()}).close()
    conclusion = compare_snapshots(tmp_path / "a.json", tmp_path / "b.json")
    assert rows(conclusion) == [("medium", "peft.r"), ("medium", "table content")]
    assert "Could not compare 1 object: hyperparameters: x content." in conclusion.notes


def test_a_snapshot_of_the_first_release_beside_a_new_one(compare, tmp_path):
    """That release wrote no `further`, and these settings for this script."""
    script = "python p.py --data-path 0.7 /d/wiki 0.3 /d/code --max-token 16 --load 's3://b/c?v=1' --lr @"
    stored = {"data-path": "0.7", "max-token": "(secret)", "load": "(hidden f19)", "lr": "1"}
    for rate, expected in (("1", []), ("2 --swiglu", [("high", "lr"), ("low", "swiglu")])):
        compare("t.sh", script, "1", rate)
        old = json.loads((tmp_path / "a.json").read_text())
        del old["ranks"]["0"]["further"]
        old["ranks"]["0"]["hyperparameters"] = {"command line": {}, "t.sh": stored}
        (tmp_path / "a.json").write_text(json.dumps(old))
        conclusion = compare_snapshots(tmp_path / "a.json", tmp_path / "b.json")
        assert rows(conclusion) == expected
        assert "A is from apicheck 0.1.0" in conclusion.text() and "1 secret: t.sh: max-token" in conclusion.text()


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.variance_epsilon = torch.nn.Parameter(torch.ones(4)), 1e-5
        self.register_buffer("inv_freq", 1 / 10_000 ** (torch.arange(4) / 4), persistent=False)

    def forward(self, x):
        return torch.nn.functional.dropout(x, 0.0)


class PortedBlock(ms.nn.Cell):
    def __init__(self, epsilon, base):
        super().__init__()
        self.weight, self.epsilon = ms.Parameter(ms.Tensor(np.ones(4, "float32"))), epsilon
        self.inv_freq = ms.Tensor(np.nextafter(1 / base ** (np.arange(4) / 4), 0, dtype="float32"))

    def construct(self, x):
        return ms.ops.dropout(x, 0.0, training=False)


@pytest.mark.parametrize(
    ("epsilon", "base", "nesterov", "expected"),
    [
        (1e-5, 10_000, False, []),
        (1e-6, 10_000, False, [("high", ".eps")]),
        (1e-5, 500_000, False, [("high", "inv_freq")]),
        (1e-5, 10_000, True, [("high", "optimizer.nesterov")]),
    ],
)
def test_a_port_differs_only_where_it_is_wrong(tmp_path, epsilon, base, nesterov, expected):
    torch.manual_seed(1)
    ms.set_seed(1)
    model, port = TorchBlock(), PortedBlock(epsilon, base)
    with snapshot("a.json", model, torch.optim.SGD(model.parameters(), 0.1, 0.9)):
        model(torch.ones(4))
    with snapshot("b.json", port, ms.nn.SGD(port.trainable_params(), 0.1, 0.9, nesterov=nesterov)):
        port(ms.Tensor(np.ones(4, "float32")))
    assert rows(compare_snapshots(tmp_path / "a.json", tmp_path / "b.json")) == expected
