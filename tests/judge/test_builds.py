"""An operator that torch compiles at its first call, under a lock in the user's cache."""

import threading

import pytest

from checker import check
from checker.errors import Cancelled
from checker.records import Status
from tests.dumps import call, tensor, write_dump
from tests.processes import until

OPERATOR = """
import time
from pathlib import Path
from unittest import mock

import torch
from torch.utils import cpp_extension

from bench_functions.api import Api, Kind
from bench_functions.registry import register

CACHE = Path({cache!r})


def compile_slowly(**_):
    time.sleep({seconds})


def built(x):
    with mock.patch.multiple(
        cpp_extension, _write_ninja_file_and_build_library=compile_slowly, _import_module_from_library=mock.Mock()
    ):
        cpp_extension.load("negate", [__file__], build_directory=str(CACHE))
    return -x


register("pytorch", "Custom.negate", Api(torch.neg, Kind.EXACT, path=built))
"""


def check_built_operator(folder, pool, seconds, **settings):
    (folder / "operator.py").write_text(OPERATOR.format(cache=str(folder), seconds=seconds))
    x = tensor([3], dtype="torch.float32")
    dump = write_dump(folder / "dump", call("Custom.negate.0", [x], [x]), framework="pytorch")
    return check(dump, folder / "out", pool=pool, device="cpu", references=str(folder / "operator.py"), **settings)


def test_a_build_does_not_count_against_the_time_limit(tmp_path, pool):
    assert check_built_operator(tmp_path, pool, seconds=5, timeout=3).rows[0].result.status is Status.PASS
    assert not (tmp_path / "lock").exists()


def test_a_worker_that_is_killed_in_a_build_leaves_no_lock(tmp_path, pool):
    cancel = threading.Event()
    threading.Thread(target=lambda: until((tmp_path / "lock").exists) and cancel.set()).start()
    with pytest.raises(Cancelled):
        check_built_operator(tmp_path, pool, seconds=600, cancel=cancel)
    until(lambda: not (tmp_path / "lock").exists())
