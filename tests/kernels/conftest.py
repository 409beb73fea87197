import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A kernel dump that MindSpore itself wrote."""
    pytest.importorskip("mindspore")
    folder = tmp_path_factory.mktemp("kernels")
    subprocess.run([sys.executable, Path(__file__).with_name("train.py"), folder], check=True, cwd=folder)
    return folder / "dump"


@pytest.fixture
def dump(original, tmp_path):
    """A copy that a test may change."""
    return Path(shutil.copytree(original, tmp_path / "dump", copy_function=shutil.copyfile))
