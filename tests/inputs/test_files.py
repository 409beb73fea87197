import math

import numpy as np
import pytest
import torch

from checker.dump.model import TensorSpec
from checker.errors import InputError
from checker.inputs.files import load_tensor


@pytest.fixture(params=["a.npy", "a.pt"])
def load(request, tmp_path):
    def saved_and_loaded(array, dtype, shape=None):
        path = tmp_path / request.param
        np.save(path, array) if path.suffix == ".npy" else torch.save(torch.from_numpy(array), path)
        return load_tensor(tmp_path, TensorSpec(dtype, shape or array.shape, data_name=path.name))

    return saved_and_loaded


@pytest.mark.parametrize(
    ("values", "stored", "dumped"),
    [
        ([1.5, -math.inf, math.nan], "float32", "bfloat16"),
        ([1.5, 448, math.nan], "float32", "float8_e4m3fn"),
        ([0, 1], "uint8", "bool"),
        ([-3, 7], "int64", "int32"),
    ],
)
def test_what_dumpers_widen_is_read(load, values, stored, dumped):
    tensor = load(np.array(values, stored), dumped)
    assert tensor.dtype == getattr(torch, dumped)
    np.testing.assert_array_equal(tensor.double(), values)


@pytest.mark.parametrize(
    ("values", "stored", "dumped"),
    [
        ([1, 2], "int64", "float32"),
        ([1, 2], "float16", "float32"),
        ([0.1], "float32", "bfloat16"),
        ([0.1], "float64", "float32"),
        ([16256], "int16", "bfloat16"),
        ([2], "uint8", "bool"),
        ([-1], "int8", "uint8"),
    ],
)
def test_a_file_of_another_dtype_is_not_cast(load, values, stored, dumped):
    with pytest.raises(InputError, match=f"holds {stored} values, but the dump says {dumped}"):
        load(np.array(values, stored), dumped)


def test_int4_is_not_taken_for_its_packed_bytes(load):
    with pytest.raises(InputError, match="no dtype int4"):
        load(np.zeros(2, "int8"), "int4", (4,))


def test_a_huge_file_is_refused_before_it_is_loaded(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**36,)})
        file.truncate(file.tell() + 2**38)
    with pytest.raises(InputError, match=r"has shape \(68719476736,\), but the dump says \(3, 4\)"):
        load_tensor(tmp_path, TensorSpec("float32", (3, 4), data_name="a.npy"))


def test_a_part_of_a_large_buffer_is_read_alone(tmp_path):
    torch.save(torch.arange(2.0**20)[5:8], tmp_path / "a.pt")
    tensor = load_tensor(tmp_path, TensorSpec("float32", (3,), data_name="a.pt"))
    assert (tensor.tolist(), tensor.untyped_storage().nbytes()) == ([5, 6, 7], 12)
