import json

import pytest

from bench_functions import registry
from bench_functions.catalogue import lookup
from checker import check
from checker.cli.main import main
from tests.dumps import call, tensor, write_dump

REFERENCES = """
import torch
from bench_functions.api import Api, Kind
from bench_functions.registry import register

register("pytorch", "Custom.double", Api(lambda x: 2 * x, Kind.POINTWISE, path=lambda x: x + x))
register("pytorch", "Custom.faulty", Api(lambda x: 2 * x, Kind.POINTWISE, path="torch.square"))
"""


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {framework: {} for framework in registry.FRAMEWORKS})
    registry._load_packages.cache_clear()


@pytest.fixture
def references(tmp_path):
    (tmp_path / "my_ops.py").write_bytes(REFERENCES.replace("\n", "\r\n").encode("utf-8-sig"))
    return str(tmp_path / "my_ops.py")


def test_registered_operators_are_judged_only_in_runs_that_name_their_file(references, tmp_path):
    x = tensor([3, 4], dtype="torch.float32")
    dump = write_dump(
        tmp_path, call("Custom.double.0", [x], [x]), call("Custom.faulty.0", [x], [x]), framework="pytorch"
    )
    assert [row.result.status for row in check(dump, tmp_path / "a", references=references).rows] == ["pass", "error"]
    assert [row.result.status for row in check(dump, tmp_path / "b").rows] == ["SKIP", "SKIP"]


def test_a_package_registers_through_its_entry_point(references, tmp_path, monkeypatch):
    (info := tmp_path / "my_ops-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my_ops\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[apicheck.references]\nmine = my_ops\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert lookup("pytorch", "Custom.double").reference(2) == 4
    assert lookup("mindspore", "Custom.double") is None


def test_apis_lists_registered_operators(references, capsys):
    assert main(["apis", "custom.*", "--reference", references, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["api"], row["registered"]) for row in rows] == [("Custom.double", True), ("Custom.faulty", True)]


@pytest.mark.parametrize("search", ["mint.TOPK", "Mint.topk.3.forward", "Mint.t?pk"])
def test_apis_searches(search, capsys):
    assert main(["apis", search]) == 0
    assert capsys.readouterr().out.split() == ["mindspore", "Mint.topk", "ranking"]


def test_apis_lists_collectives(capsys):
    assert main(["apis", "*.all_reduce", "--framework", "pytorch", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["api"], row["kind"]) for row in rows] == [("Distributed.all_reduce", "collective")]


def test_apis_suggests_near_names(capsys):
    assert main(["apis", "sofmax"]) == 0
    assert "softmax" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "cause"),
    [(None, "No such file"), ("def (", "SyntaxError"), (REFERENCES.replace("pytorch", "jax"), "not 'jax'")],
)
def test_a_broken_file_is_named_with_the_cause(source, cause, tmp_path, capsys):
    if source:
        (tmp_path / "broken.py").write_text(source)
    assert main(["apis", "--reference", str(tmp_path / "broken.py")]) == 2
    message = capsys.readouterr().err
    assert "broken.py" in message and cause in message
