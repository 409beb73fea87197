import gzip
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checker.dump import reader, stream
from checker.dump.dtypes import EPSILONS, FLOAT_MAXIMA, ITEM_SIZES, parse_dtype, spell_dtype
from checker.dump.model import DeviceName, DType, MemoryFormat, Omitted, Opaque, ProcessGroup, TensorSpec
from checker.dump.names import record_name
from checker.dump.reader import read_dump
from checker.errors import InputError, LimitError
from tests.dumps import call, tensor, write_dump

ADD = call("Mint.add.0", [tensor([2, 3]), 1.5], [tensor([2, 3])], {"alpha": 2}, [tensor([2, 3])], [tensor([2, 3])])


def read_text(folder, text):
    (folder / "dump.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_dump(folder / "dump.json")


def read_argument(folder, encoded):
    return read_dump(write_dump(folder, {"Mint.f.0.forward": {"input_args": [encoded]}})).calls[0]


def test_forward_and_backward_records_make_one_call(tmp_path):
    dump = read_dump(write_dump(tmp_path / "step3" / "rank12", ADD), "here/")
    spec = TensorSpec("float32", (2, 3), -2.0, 2.0)
    (add,) = dump.calls
    assert (dump.label, dump.framework, dump.step, dump.rank) == ("here/", "mindspore", 3, 12)
    assert (add.name, add.api, add.args, add.kwargs) == ("Mint.add.0", "Mint.add", (spec, 1.5), {"alpha": 2})
    assert add.outputs == add.grad_outputs == add.grad_inputs == (spec,)
    assert (add.forward_position, add.backward_position, add.problem) == (0, 1, None)


@pytest.mark.parametrize(
    ("key", "name", "api", "is_module"),
    [
        ("Tensor.__iadd__.12.forward", "Tensor.__iadd__.12", "Tensor.__iadd__", False),
        ("Torch.linalg.norm.0.forward", "Torch.linalg.norm.0", "Torch.linalg.norm", False),
        ("Primitive.norm.RmsNorm.0.forward", "Primitive.norm.RmsNorm.0", "Primitive.RmsNorm", False),
        ("Jit.step.1.forward", "Jit.step.1", "Jit.step", False),
        ("Cell.0.layers.1.Block.forward.2", "Cell.0.layers.1.Block.2", "Cell.Block", True),
        ("Module.fc.Linear.parameters_grad", "Module.fc.Linear.parameters_grad", "Module.Linear", True),
        ("Module.fc.Linear.parameters_grad.0", "Module.fc.Linear.parameters_grad.0", "Module.Linear", True),
        ("loss.0.debug", "loss.0.debug", "loss", True),
    ],
)
def test_names(tmp_path, key, name, api, is_module):
    dump = read_dump(write_dump(tmp_path, {key: {"input_args": []}}))
    (found,) = dump.modules if is_module else dump.calls
    assert (found.name, found.api, record_name(found)) == (name, api, key)


@pytest.mark.parametrize(
    ("encoded", "value"),
    [
        (None, None),
        ({"type": "int", "value": 2**70}, 2**70),
        ({"type": "float", "value": -math.inf}, -math.inf),
        ({"type": "float", "value": 1}, 1.0),
        ({"type": "numpy.int64", "value": 3}, 3),
        ({"type": "bool_", "value": True}, True),
        ({"type": "str_", "value": "mean"}, "mean"),
        ({"type": "slice", "value": [None, 4, 2]}, slice(None, 4, 2)),
        ({"type": "ellipsis", "value": "..."}, ...),
        ({"type": "torch.Size", "value": [2, 3]}, (2, 3)),
        ({"type": "mindspore.dtype", "value": "BFloat16"}, DType("bfloat16")),
        ({"type": "torch.dtype", "value": "torch.float16"}, DType("float16")),
        ({"type": "torch.device", "value": "cpu:None"}, DeviceName("cpu")),
        ({"type": "torch.memory_format", "format": "channels_last"}, MemoryFormat("channels_last")),
        ({"type": "torch.ProcessGroup", "group_ranks": [0, 1]}, ProcessGroup((0, 1))),
        ({"type": "mindspore.ProcessGroup"}, ProcessGroup(None)),
        ({"type": "torch.distributed.ReduceOp", "value": "RedOpType.SUM"}, "RedOpType.SUM"),
        ({}, Omitted()),
        ({"type": "Generator"}, Opaque("Generator")),
        ({"type": {"type": "int", "value": 1}}, {"type": 1}),
        (tensor([], False, True, "Bool"), TensorSpec("bool", (), 0, 1)),
        (tensor([1], 0, 2**62 + 1, "torch.int64"), TensorSpec("int64", (1,), 0, 2**62 + 1)),
        (tensor([1], "-inf", "Infinity"), TensorSpec("float32", (1,), -math.inf, math.inf)),
        (tensor([], tensor_id=7, device="npu:0"), TensorSpec("float32", (), -2, 2, device="npu:0", identity=7)),
        (tensor([2.0, 3.0], tensor_id=7.0), TensorSpec("float32", (2, 3), -2, 2, identity=7)),
        (tensor([2, 3], strides=[1, 2]), TensorSpec("float32", (2, 3), -2, 2, strides=(1, 2))),
        (tensor([2, 1, 3], strides=[3, 9, 1]), TensorSpec("float32", (2, 1, 3), -2, 2)),
        (tensor([2], md5="00ff00ff", type="BatchedTensor"), TensorSpec("float32", (2,), -2, 2, checksum="00ff00ff")),
        (tensor([2], type="numpy.ndarray", dtype="int8"), TensorSpec("int8", (2,), -2, 2, is_array=True)),
        (tensor([2], None, None, tensor_stat_index=4), TensorSpec("float32", (2,))),
        (
            tensor([2], -math.inf, 3.0, Min_except_inf_nan=-1.0),
            TensorSpec("float32", (2,), -math.inf, 3.0, finite_range=(-1.0, 3.0)),
        ),
    ],
)
def test_values(tmp_path, encoded, value):
    (found,) = read_argument(tmp_path, encoded).args
    assert found == value
    assert type(found) is type(value)


@pytest.mark.parametrize(
    ("encoded", "reason"),
    [
        (tensor([2], dtype="Float17"), "unknown dtype 'Float17'"),
        (tensor([2, -1]), "shape is [2, -1]"),
        (tensor([1] * 65), "65 dimensions"),
        (tensor([2], 3.0, 1.0), "Min (3.0) is above its Max"),
        (tensor([2], "low"), "expected a number, not 'low'"),
        (tensor([2], strides=[1, 1]), "do not fit"),
        ({"type": "torch.Tensor"}, "no dtype"),
        ({"type": "int", "value": "3; drop"}, "type int"),
        (json.loads("[" * 70 + "]" * 70), "nested more than 64"),
    ],
)
def test_an_odd_record_costs_only_its_own_call(tmp_path, encoded, reason):
    odd, fine = read_dump(write_dump(tmp_path, {"Mint.f.0.forward": {"input_args": [encoded]}}, ADD)).calls
    assert reason in odd.problem
    assert fine.problem is None


def test_no_record_vanishes(tmp_path):
    forward, backward = (json.dumps(record) for record in ADD.values())
    members = [f'"Mint.add.0.forward": {forward}'] * 3 + [f'"Mint.add.0.backward": {backward}'] * 2
    members += ['"what\\u001b\\ud800": 1', f'"Mint.mul.4.backward": {backward}', '"Mint.sub.0.forward": 7']
    calls = read_text(tmp_path, '{"data": {' + ", ".join(members) + "}}").calls
    assert [(c.name, c.forward_position, c.backward_position, bool(c.problem)) for c in calls] == [
        ("Mint.add.0", 0, 3, False),
        ("Mint.add.0#2", 1, 4, False),
        ("Mint.add.0#3", 2, None, False),
        ("what\\x1b\\ud800", 5, None, True),
        ("Mint.mul.4", None, 6, True),
        ("Mint.sub.0", 7, None, True),
    ]


def test_keys_of_our_recorder(tmp_path):
    records = call("Primitive.conv.Conv2D.0", [[tensor([2]), tensor([3])]], [tensor([2])], grads=[tensor([2])])
    forward, backward = records.values()
    forward["attributes"] = {"group": {"type": "int", "value": 2}}
    backward["leaf_gradients"] = [None, tensor([3])]
    (conv,) = read_dump(write_dump(tmp_path, records)).calls
    assert conv.kwargs == {"group": 2}
    assert conv.leaf_gradients == (None, TensorSpec("float32", (3,), -2, 2))
    backward["leaf_gradients"].pop()
    assert "1 entries for 2 tensors" in read_dump(write_dump(tmp_path, records)).calls[0].backward_problem


@pytest.mark.parametrize(("task", "kept"), [("statistics", None), ("tensor", "gone.npy")])
def test_a_missing_file_matters_only_in_a_tensor_dump(tmp_path, task, kept):
    records = call("Mint.add.0", [np.ones(2, "float32"), tensor([2], data_name="gone.npy")], [])
    content = json.loads(write_dump(tmp_path, records).read_text()) | {"task": task}
    (add,) = read_text(tmp_path, json.dumps(content, sort_keys=True)).calls
    assert [spec.data_name for spec in add.args] == ["0.npy", kept]


@pytest.mark.parametrize(
    ("name", "dtype", "framework"),
    [
        ("Mint.abs.0", "Int8", "mindspore"),
        ("Torch.abs.0", "Int8", "mindtorch"),
        ("Tensor.abs.0", "torch.int8", "pytorch"),
    ],
)
def test_the_framework_is_inferred(tmp_path, name, dtype, framework):
    path = write_dump(tmp_path, call(name, [tensor([2], dtype=dtype)], []), framework="unknown")
    assert read_dump(path).framework == framework


@pytest.mark.parametrize("chunk", [1, 7, 2**20])
def test_the_way_a_file_is_saved_changes_nothing(tmp_path, monkeypatch, chunk):
    path = write_dump(tmp_path, ADD, call("Mint.π.0", ['"é\\', -1.5e-300, -math.inf], []))
    expected, content = read_dump(path), json.loads(path.read_text()) | {"count": 1.25e10}
    monkeypatch.setattr(stream, "_CHUNK", chunk)
    text = json.dumps(content, indent=1, ensure_ascii=False)
    for saved in (text.replace("\n", "\r\n").encode("utf-8-sig"), json.dumps(content, separators=(",", " : "))):
        assert read_text(tmp_path, saved).calls == expected.calls
    assert (
        read_text(tmp_path, gzip.compress(text.encode())).digest == read_text(tmp_path, text).digest != expected.digest
    )


def test_a_file_that_ends_anywhere_is_called_cut_short(tmp_path):
    content = json.loads(write_dump(tmp_path, ADD, call("Mint.f.0", [-math.inf, "a}"], [])).read_text())
    text = json.dumps(content, indent=1).encode()
    for end in (*range(0, len(text), 3), len(text) - 1):
        with pytest.raises(InputError, match="cut short"):
            read_text(tmp_path, text[:end])
    with pytest.raises(InputError, match="cut short"):
        read_text(tmp_path, gzip.compress(text)[:-20])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,value", "not a dump"),
        (b"\x93NUMPY\xff", "not a dump"),
        ('{"task": "statistics"}', "no `data` object"),
        ('{"data": []}', "no `data` object"),
        ('{"data": {"users": 1}}', "no record has a name"),
        ('{"data": {}}\n{"data": {}}', "Extra data at line 2"),
        ('{"data": {\n"Mint.a.0.forward": {"a": nope}}}', "not valid JSON: Expecting value at line 2"),
        ('{"apicheck_format": 2, "data": {}}', "newer format"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text)


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_RECORD_CHARACTERS", 2**20)
    monkeypatch.setattr(reader, "MAX_RECORDS", 1)
    for record, message in (("[" * 100_000, "too deeply"), ("1" * 5000, "digits"), (" " * 2**22, "limit of 1 MiB")):
        with pytest.raises(LimitError, match=message):
            read_text(tmp_path, '{"data": {"Mint.add.0.forward": ' + record + "}}")
    with pytest.raises(LimitError, match="limit of 100 bytes"):
        read_dump(write_dump(tmp_path, ADD), max_bytes=100)
    with pytest.raises(LimitError, match="1 records"):
        read_dump(write_dump(tmp_path, ADD))


KEYS = st.sampled_from(
    [*tensor([]), "value", "Norm", "md5", "data_name", "datapath", "strides", "Max_except_inf_nan", "format", "device"]
) | st.sampled_from(["group_ranks", "input_args", "input_kwargs", "input", "output", "attributes", "leaf_gradients"])
WORDS = st.sampled_from(["Float32", "int", "float", "str", "bool", "slice", "../x", "\0", "\ud800"]) | st.sampled_from(
    [f"torch.{name}" for name in ("Tensor", "Size", "dtype", "device", "memory_format", "ProcessGroup")]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
VALUES = st.one_of(
    st.builds(lambda tag, rest: {**rest, "type": tag}, WORDS, st.dictionaries(KEYS, JSON, max_size=2)),
    st.builds(lambda changes: tensor([2]) | changes, st.dictionaries(KEYS, JSON, max_size=2)),
)


@settings(max_examples=150)
@given(st.sampled_from(["Mint.f.0.forward", "Mint.f.0.backward", "Cell.a.A.parameters_grad", "x"]), JSON, VALUES)
def test_any_record_is_read_and_gets_a_call(tmp_path_factory, name, record, value):
    records = {name: record, "Mint.g.0.forward": {"input_args": [value]}}
    dump = read_dump(write_dump(tmp_path_factory.getbasetemp() / "fuzz", records))
    assert len(dump.calls) + len(dump.modules) == 2
    assert all((found.problem or "").isprintable() for found in dump.calls)


@settings(max_examples=150)
@given(st.integers(0, 600), st.integers(0, 4), st.binary(max_size=3) | st.sampled_from([b"{", b'"', b",", b"]"]))
def test_damaged_text_is_read_exactly_when_it_is_json(tmp_path_factory, start, length, patch):
    folder = tmp_path_factory.getbasetemp() / "damage"
    text = write_dump(folder, ADD).read_bytes()
    text = text[:start] + patch + text[start + length :]
    try:
        records = len(json.loads(text.decode("utf-8-sig"))["data"])
    except (ValueError, KeyError):
        with pytest.raises(InputError):
            read_text(folder, text)
    else:
        calls = read_text(folder, text).calls
        assert sum((c.forward_position is not None) + (c.backward_position is not None) for c in calls) == records


def test_dtype_facts_agree_with_the_frameworks():
    import mindspore
    import torch

    for name, size in ITEM_SIZES.items():
        assert parse_dtype(spell_dtype(name, "pytorch")) == parse_dtype(spell_dtype(name, "mindspore")) == name
        if hasattr(torch, name):
            assert getattr(torch, name).itemsize == size
    for name in FLOAT_MAXIMA.keys() - {"hifloat8"}:
        one = torch.ones(1).to(getattr(torch, name))
        after_one = (one.view(getattr(torch, f"int{8 * one.itemsize}")) + 1).view(one.dtype)
        assert (torch.finfo(one.dtype).max, after_one.item() - 1) == (FLOAT_MAXIMA[name], EPSILONS[name])
    for name in ("bfloat16", "uint8", "int64", "complex64", "float8_e4m3fn", "hifloat8"):
        assert str(getattr(mindspore, name)) == spell_dtype(name, "mindspore")


def test_the_reader_imports_no_array_library():
    code = "import sys, checker.dump.sources, checker.dump.sites; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
