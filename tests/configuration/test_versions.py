"""A training environment's torch is never replaced, and one that is too old is named."""

import re
import sys
from pathlib import Path

import pytest

from checker import check
from checker.cli.main import main
from checker.errors import DeviceError

ROOT = Path(__file__).parents[2]


def test_pip_is_given_no_bound_on_torch():
    assert re.findall(r'"(torch\b.*?)"', (ROOT / "pyproject.toml").read_text().split("[project.scripts]")[0]) == [
        "torch"
    ]


def test_an_old_torch_gets_a_clear_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch-2.5.1+cpu.dist-info").mkdir()
    (tmp_path / "torch-2.5.1+cpu.dist-info/METADATA").write_text("Name: torch\nVersion: 2.5.1+cpu\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert main(["apis"]) == 2
    assert "needs torch 2.6 or later, and this environment has 2.5.1+cpu" in capsys.readouterr().err
    with pytest.raises(DeviceError, match="environment of its own"):
        check(ROOT / "examples/sample-dump", tmp_path / "out")
