import copy
import json
import math
import os
import pickle
import sys
import zipfile
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from checker.analysis.checkpoints.compare import compare_checkpoints
from checker.analysis.checkpoints.reader import read_checkpoint
from checker.errors import InputError, LimitError


def trained(last_rate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))
    optimizer = torch.optim.Adam(
        [{"params": model[:2].parameters()}, {"params": model[2].parameters(), "lr": last_rate}]
    )
    model(torch.randn(5, 4)).square().sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture
def pair(tmp_path, compared):
    def run(a, b, *options):
        torch.save(a, tmp_path / "a.pt")
        torch.save(b, tmp_path / "b.pt")
        return compared(tmp_path / "a.pt", tmp_path / "b.pt", *options)

    return run


def statuses(rows):
    return {name: row["Status"] for name, row in rows.items() if row["Status"] != "same"}


def test_another_learning_rate_in_one_layer_is_found_and_measured(pair):
    a, b = (trained(rate)[0].state_dict() for rate in (1e-3, 1e-1))
    status, rows = pair(a, b)
    assert (status, statuses(rows)) == (1, {"2.weight": "differs", "2.bias": "differs"})
    relative = [float(row["Relative L2"]) for row in rows.values()]
    assert relative == sorted(relative, reverse=True)
    x, y = (side["2.weight"].double().flatten().numpy() for side in (a, b))
    measured = [float(rows["2.weight"][column]) for column in ("Cosine", "L2 Distance", "Max Error")]
    assert measured == pytest.approx([x @ y / math.sqrt(x @ x * (y @ y)), math.dist(x, y), abs(x - y).max()], rel=1e-12)


def test_one_model_agrees_with_itself_in_every_format(tmp_path, compared):
    model, optimizer = trained(1e-3)
    state = model.state_dict()
    torch.save(state, tmp_path / "plain.pt")
    torch.save(state, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
    torch.save(model, tmp_path / "module.pt")
    torch.save(model, tmp_path / "legacy_module.pt", _use_new_zipfile_serialization=False)
    torch.save({name: value.numpy() for name, value in state.items()}, tmp_path / "numpy.pt")
    wrapped = {f"module._orig_mod.{name}": value for name, value in state.items()}
    torch.save({"state_dict": wrapped, "optimizer": optimizer.state_dict(), "epoch": 3}, tmp_path / "lightning.ckpt")
    save_file(state, tmp_path / "one.safetensors")
    (tmp_path / "hub").mkdir()
    for name, value in state.items():
        save_file({name: value}, tmp_path / "hub" / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in state}}
    (tmp_path / "hub" / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8-sig")
    net = ms.nn.SequentialCell(ms.nn.Dense(4, 6), ms.nn.LayerNorm([6]), ms.nn.Dense(6, 3))
    for parameter, value in zip(net.trainable_params(), state.values(), strict=True):
        parameter.set_data(ms.Tensor(value.numpy()))
    ms.save_checkpoint(net, str(tmp_path / "ms.ckpt"), append_dict={"epoch_num": 2, "remark": "text"})
    ms.save_checkpoint(net, str(tmp_path / "crc.ckpt"), crc_check=True)
    ms.save_checkpoint(net, str(tmp_path / "ms.safetensors"), format="safetensors")
    for path in list(tmp_path.iterdir()):
        status, rows = compared(tmp_path / "plain.pt", path)
        assert (status, set(rows)) == (0, set(state)), path.name


def test_mindspore_training_with_a_planted_difference(tmp_path, compared, monkeypatch):
    monkeypatch.setattr(ms.train.serialization, "SLICE_SIZE", 1)  # as a tensor of over 512 MB is cut up
    net = ms.nn.Dense(40, 30)
    net.scale = ms.Parameter(ms.Tensor(1.5, ms.bfloat16), requires_grad=False)
    ms.save_checkpoint(net, str(tmp_path / "before.ckpt"))
    before = net.weight.asnumpy().copy()
    gradient = ms.grad(lambda x: net(x).sum(), None, [net.weight])(ms.Tensor(np.ones((1, 40), np.float32)))
    ms.nn.SGD([net.weight], 0.5)(gradient)
    ms.save_checkpoint(net, str(tmp_path / "after.ckpt"))
    status, rows = compared(tmp_path / "before.ckpt", tmp_path / "after.ckpt")
    assert (status, statuses(rows)) == (1, {"weight": "differs"})
    assert float(rows["weight"]["L2 Distance"]) == pytest.approx(0.5 * math.sqrt(1200))
    tensors = read_checkpoint(tmp_path / "before.ckpt")
    assert np.array_equal(tensors["weight"].load(), before)
    assert torch.equal(tensors["scale"].load(), torch.tensor(1.5, dtype=torch.bfloat16))


def test_missing_renamed_reshaped_and_retyped(pair):
    torch.manual_seed(0)
    a = {name: torch.randn(4, 6) for name in ("old", "gone", "turned", "flat", "grown")} | {"cast": torch.ones(3)}
    b = {
        "extra": torch.randn(4, 6),
        "new": a["old"] * 1.001,
        "turned": a["turned"].T,
        "flat": a["flat"].flatten(),
        "grown": torch.cat([a["grown"], torch.ones(1, 6)]),
        "cast": a["cast"].bfloat16(),
    }
    status, rows = pair(a, b)
    reshaped = dict.fromkeys(("turned", "flat", "grown"), "reshaped")
    assert statuses(rows) == {"old": "renamed", "gone": "only in A", "extra": "only in B", "cast": "retyped"} | reshaped
    assert (status, rows["old"]["Note"]) == (1, "new in B")
    assert [float(rows[name]["Max Error"]) for name in reshaped] == [0, 0, 0]


def test_tolerance_accepts_rounding_and_nothing_larger(pair):
    weight = torch.linspace(-1, 1, 101)
    assert pair({"w": weight}, {"w": weight.bfloat16()})[0] == 1
    assert pair({"w": weight}, {"w": weight.bfloat16()}, "--tolerance", "0.005")[0] == 0
    assert pair({"w": weight}, {"w": weight * 1.01}, "--tolerance", "0.005")[0] == 1
    assert pair({"w": weight}, {"w": weight}, "--tolerance", "nan")[0] == 2


@pytest.mark.parametrize(
    ("a", "b", "dtype", "status"),
    [
        ([math.nan, 1], [0, 1], torch.float32, 1),
        ([0, 1], [math.nan, 1], torch.float16, 1),
        ([math.inf, 1], [-math.inf, 1], torch.float32, 1),
        ([math.inf, 1], [65504, 1], torch.float16, 1),
        ([math.nan, math.inf, 0.0], [math.nan, math.inf, -0.0], torch.float32, 0),
        ([2**60], [2**60 + 1], torch.int64, 1),
        ([1e-200], [2e-200], torch.float64, 1),
        ([1e200], [2e200], torch.float64, 1),
        ([1 + 1j], [1 - 1j], torch.complex64, 1),
        ([0, 0], [0, 1], torch.bool, 1),
        ([1], [2], torch.float8_e4m3fn, 1),
        ([1], [2], torch.uint16, 1),
        ([], [], torch.float32, 0),
    ],
)
def test_special_values(pair, a, b, dtype, status):
    assert pair({"w": torch.tensor(a, dtype=dtype)}, {"w": torch.tensor(b, dtype=dtype)})[0] == status
    assert pair({"w": torch.tensor(a, dtype=dtype)}, {"v": torch.tensor(a, dtype=dtype)})[0] == 1


def test_unusual_kinds_of_tensor_are_compared_too(pair):
    tagged = torch.ones(2)
    tagged.tensor_model_parallel = True
    a = {"sparse": torch.eye(2).to_sparse(), "tagged": tagged, "ema": [nn.Parameter(torch.ones(2))]}
    b = copy.deepcopy(a)
    for tensor in (b["sparse"], b["tagged"], b["ema"][0].data):
        tensor.mul_(2)
    assert {name.partition(".")[0] for name in statuses(pair(a, b)[1])} == {"sparse", "tagged", "ema"}


@given(st.data())
def test_any_view_is_read_as_torch_reads_it(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(0, 4), max_size=3))
    strides = [data.draw(st.integers(0, 9)) for _ in shape]
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float64, torch.int8]))
    view = torch.arange(120).to(dtype).as_strided(shape, strides, data.draw(st.integers(0, 20)))
    path = tmp_path_factory.getbasetemp() / "view.pt"
    torch.save({"first": torch.ones(3), "view": view}, path, _use_new_zipfile_serialization=data.draw(st.booleans()))
    torch.testing.assert_close(read_checkpoint(path)["view"].load(), view, rtol=0, atol=0)


def test_pickled_code_never_runs(pair, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert pair({"w": torch.ones(2), "x": MakesAFolder()}, {"w": torch.ones(2)})[0] == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["w.pt", "legacy.pt", "w.safetensors", "w.ckpt"])
def test_a_file_cut_short_is_refused_by_name(tmp_path, name):
    path, state = tmp_path / name, {"w": torch.arange(50.0)}
    if name.endswith(".pt"):
        torch.save(state, path, _use_new_zipfile_serialization=name == "w.pt")
    elif name.endswith(".ckpt"):
        ms.save_checkpoint([{"name": "w", "data": ms.Tensor(state["w"].numpy())}], str(path))
    else:
        save_file(state, path)
    content, cut = path.read_bytes(), tmp_path / f"cut_{name}"
    for length in range(0, len(content), 23):
        cut.write_bytes(content[:length])
        with pytest.raises(InputError, match=cut.name):
            compare_checkpoints(path, cut, tmp_path / "out")


def test_what_is_no_checkpoint_is_refused(tmp_path, compared, capsys):
    (tmp_path / "text.pt").write_text("version https://git-lfs.github.com/spec/v1")
    torch.save({"epoch": 1}, tmp_path / "empty.pt")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("a", "b")
    causes = {"text.pt": "not a PyTorch", "empty.pt": "no parameters", "other.zip": "did not write", "x": "No such"}
    for name, cause in (causes | {".": "several"}).items():
        assert compared(tmp_path / name, tmp_path / name)[0] == 2
        assert cause in capsys.readouterr().err


def test_a_small_file_cannot_ask_for_huge_work(tmp_path):
    tree = [0]
    for _ in range(60):
        tree = [tree, tree]
    (tmp_path / "tree.pt").write_bytes(pickle.dumps(tree))
    torch.save(torch.ones(1).expand(2**40), tmp_path / "wide.pt")
    torch.save([torch.ones(1).expand(2**24)] * 100, tmp_path / "often.pt")
    (tmp_path / "arrays.pt").write_bytes(pickle.dumps([np.zeros(2**16)] * 5000))
    (tmp_path / "number.pt").write_bytes(pickle.dumps({2**10_000: 0}))
    for path in tmp_path.iterdir():
        with pytest.raises(LimitError):
            read_checkpoint(path)


@pytest.mark.parametrize(
    "content",
    [
        pickle.EMPTY_DICT + pickle.NONE + (pickle.DUP + pickle.TUPLE2) * 60 + pickle.NONE + pickle.SETITEM,
        pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 300_000 + pickle.NONE + pickle.SETITEM,
        pickle.BYTEARRAY8 + (2**38).to_bytes(8, "little"),
    ],
    ids=["a key with 2^60 leaves", "a deep key", "a claimed length"],
)
def test_a_small_pickle_is_refused_without_being_worked_out(tmp_path, compared, content):
    (tmp_path / "a.pt").write_bytes(pickle.PROTO + b"\x05" + content + pickle.STOP)
    assert compared(tmp_path / "a.pt", tmp_path / "a.pt")[0] == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantised_tensors_are_compared_by_their_values(pair):
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    whole = [torch.quantize_per_tensor(x * scale, scale, 3, torch.quint8) for scale in (0.5, 0.25)]
    rows = [
        torch.quantize_per_channel(x * scales, scales, torch.tensor([0, 1]), 1, torch.qint8)
        for scales in (torch.tensor([0.5, 0.5]), torch.tensor([0.5, 0.25]))
    ]
    for first, second in (whole, rows):
        assert torch.equal(first.int_repr(), second.int_repr())
        assert float(pair({"w": first}, {"w": second})[1]["w"]["Max Error"]) == 1
        assert pair({"w": second}, {"w": second.dequantize()})[0] == 0


def test_conjugated_and_negated_views_are_read_as_their_values(pair):
    z = torch.tensor([1 + 2j, 3 - 1j])
    assert pair({"w": z}, {"w": z.conj()})[0] == 1
    assert pair({"w": z.conj(), "v": z.clone().conj().imag}, {"w": z.conj_physical(), "v": -z.imag})[0] == 0


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i8", "<c8", "?", "U3"])
def test_numpy_arrays_of_any_layout(tmp_path, compared, protocol, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    same = array if dtype == "U3" else np.asfortranarray(array.astype(array.dtype.newbyteorder("=")))
    for name, values in {"a": array, "same": same, "other": array[::-1].copy()}.items():
        torch.save({"t": torch.ones(1), "w": values}, tmp_path / name, pickle_protocol=protocol)
    assert compared(tmp_path / "a", tmp_path / "same")[0] == 0
    assert statuses(compared(tmp_path / "a", tmp_path / "other")[1]) == {"w": "differs"}


class Scaled(torch.Tensor):
    pass


def test_the_numbers_inside_unusual_tensors_count(pair, monkeypatch):
    monkeypatch.setitem(sys.modules, Scaled.__module__, SimpleNamespace(Scaled=Scaled))
    first, second = (torch.ones(2).as_subclass(Scaled) for _ in range(2))
    first.scale, second.scale = 0.1, 0.2
    assert statuses(pair({"w": first}, {"w": second})[1]) == {"w.scale": "differs"}
    small, large = (torch.sparse_coo_tensor([[0]], [1.0], (size,), check_invariants=True) for size in (2, 3))
    assert pair({"w": small}, {"w": large})[0] == 1


def test_what_is_no_tensor_is_named(pair, capsys):
    others = {"epoch": 3, "bias": [0.5, 0.25], "lazy": torch.ones(2, device="meta")}
    assert pair(nn.Linear(1, 1).state_dict() | {"weight": torch.ones(1)} | others, {"weight": torch.ones(1)})[0] == 0
    printed = capsys.readouterr().out
    assert "Not compared in A: 3 other values, such as bias, epoch, lazy." in printed
    assert "Not compared in B" not in printed


def test_a_parameter_lost_to_nan_has_no_cosine(pair):
    row = pair({"w": torch.ones(2)}, {"w": torch.full([2], math.nan)})[1]["w"]
    assert (row["Relative L2"], row["Cosine"]) == ("inf", "nan")


def test_safetensors_of_packed_and_empty_tensors(tmp_path):
    for name, byte in (("a", 1), ("b", 2)):
        packed = torch.full([4], byte, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        state = {"packed": packed, "empty": torch.ones(0, 2), "scalar": torch.tensor(1j), "flag": torch.tensor([True])}
        save_file(state, tmp_path / f"{name}.safetensors")
    conclusion = compare_checkpoints(tmp_path / "a.safetensors", tmp_path / "b.safetensors", tmp_path / "out")
    assert [(row.parameter, row.status) for row in conclusion.findings] == [("packed", "differs")]
