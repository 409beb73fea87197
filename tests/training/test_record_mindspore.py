import os
import subprocess
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.mint import add

import checker
from checker.dump.files import tensor_path
from checker.dump.model import DType
from checker.dump.reader import read_dump
from checker.dump.sites import read_parents, read_sites
from checker.training.recorder.mindspore import MindSporeInstrument

ms.runtime.launch_blocking()


def random(*shape):
    return ms.Tensor(np.random.default_rng(shape).normal(size=shape), ms.float32)


def recorded(folder, step, model=None, **options):
    with checker.record(folder, model, framework="mindspore", **options) as recording:
        step()
    dump = read_dump(recording.dumps[0])
    return dump, {call.name: call for call in (*dump.calls, *dump.modules)}


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, stride=2, pad_mode="pad", padding=1, weight_init=random(4, 3, 3, 3))
        self.norm = nn.BatchNorm2d(4)
        self.activation = mint.nn.functional.silu
        self.head = nn.Dense(4, 3, weight_init=random(3, 4), bias_init="zeros")

    def construct(self, x):
        x = self.norm(self.conv(x))
        x = add(x * 0.3 + self.activation(x), x * x)
        return self.head(x.mean((2, 3)))


def train(model):
    optimizer = nn.Adam(model.set_train().trainable_params())
    step = ms.value_and_grad(lambda x: model(x).square().sum(), None, optimizer.parameters)
    loss, gradients = step(random(2, 3, 6, 6))
    optimizer(gradients)
    return [tensor.asnumpy().tobytes() for tensor in (loss, *gradients, *model.get_parameters())]


def test_a_model_with_a_compiled_optimizer(tmp_path):
    model, found = Net(), []
    dump, calls = recorded(tmp_path, lambda: found.extend(train(model)), model, task="tensor")
    assert found == train(Net())
    assert not [call.name for call in dump.calls if call.problem or call.backward_problem]
    convolution = calls["Primitive.conv2d.Conv2D.0"]
    assert (convolution.kwargs["stride"], convolution.kwargs["pad_mode"]) == ((2, 2), "pad")
    assert convolution.leaf_gradients[1].shape == (4, 3, 3, 3)
    assert calls["Cell.head.Dense.parameters_grad.0"].parameters["weight"][0].shape == (3, 4)
    assert read_parents(dump)[convolution.name] == "Cell.conv.Conv2d.0"
    # These were bound before the recording began.
    assert "self.activation(x)" in read_sites(dump, ["MintFunctional.silu.0"])["MintFunctional.silu.0"].code
    assert {"Mint.add.0", "Primitive.adam.Adam.0"} <= calls.keys()


def test_each_call_gets_its_own_gradients(tmp_path):
    x, y = random(2, 3), random(3)

    def loss(x, y):
        return (mint.mul(x, other=y) + x * x + mint.cat([x, 2 * x])[:2]).sum()

    dump, calls = recorded(tmp_path, lambda: ms.grad(loss, (0, 1))(x, y), task="tensor")

    def gradients(name):
        return [np.load(tensor_path(dump.path.parent, spec)) for spec in calls[name].leaf_gradients]

    np.testing.assert_array_equal(gradients("Mint.mul.0")[0], np.tile(y.asnumpy(), (2, 1)))
    np.testing.assert_array_equal(gradients("Mint.mul.0")[1], x.asnumpy().sum(0))
    np.testing.assert_array_equal(gradients("Tensor.__mul__.0"), [x.asnumpy()] * 2)
    assert [gradient.sum() for gradient in gradients("Mint.cat.0")] == [6, 0]
    assert calls["Tensor.__getitem__.0"].args[1] == slice(None, 2)


def test_without_access_to_the_graph_the_incoming_gradients_are_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(MindSporeInstrument, "has_graph", False)  # as in MindSpore 2.7
    _, calls = recorded(tmp_path, lambda: ms.grad(lambda x: (x.exp() * 3).sum())(random(2)))
    call = calls["Tensor.exp.0"]
    assert (call.grad_outputs[0].max, call.grad_inputs, call.leaf_gradients) == (3, None, None)


def test_recomputation_and_custom_gradients(tmp_path):
    class Tripled(nn.Cell):
        def construct(self, x):
            return x.sin()

        def bprop(self, x, output, gradient):
            return (gradient * 3,)

    model = nn.SequentialCell(nn.Dense(3, 3, random(3, 3), "ones"), nn.Tanh(), Tripled())
    model[1].recompute()
    step, found = ms.grad(lambda x: model(x).sum()), []
    _, calls = recorded(tmp_path, lambda: found.append(step(random(2, 3))), model)
    assert found[0].asnumpy().tobytes() == step(random(2, 3)).asnumpy().tobytes()
    assert calls["Primitive.tanh.Tanh.1"].grad_outputs[0].max == 3


ADAPTER = """
import sys, mindspore as ms, mindtorch, torch, checker
from torch import nn
model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU())
x = torch.randn(5, 4)
step = ms.value_and_grad(lambda: torch.sum(model(x) * 2), None, tuple(model.parameters()))
with checker.record(sys.argv[1], model, task="tensor"):
    found = step()
assert all((a.asnumpy() == b.asnumpy()).all() for a, b in zip(found[1], step()[1]))
"""
NATIVE = """
import sys, mindspore as ms, checker
with checker.record(sys.argv[1]):
    ms.grad(lambda x: (x.exp() * 3).sum())(ms.ops.ones(2))
"""


@pytest.mark.skipif("ADAPTER_PYTHON" not in os.environ, reason="ADAPTER_PYTHON does not name a Python with MSAdapter")
def test_msadapter_and_the_older_mindspore_under_it(tmp_path):
    subprocess.run([os.environ["ADAPTER_PYTHON"], "-c", ADAPTER, tmp_path], cwd=Path(__file__).parents[2], check=True)
    subprocess.run([os.environ["ADAPTER_PYTHON"], "-c", NATIVE, tmp_path], cwd=Path(__file__).parents[2], check=True)
    native = {call.name: call for call in read_dump(tmp_path / "step1/rank0/dump.json").calls}
    assert native["Tensor.exp.0"].grad_outputs[0].max == 3
    run = checker.check(tmp_path / "step0", tmp_path / "results")
    assert run.framework == "mindtorch"
    apis = ("Functional.linear", "Functional.layer_norm", "Functional.relu", "Tensor.__mul__", "Torch.sum")
    assert [(row.api, row.result.forward.status.value) for row in run.rows] == [(api, "pass") for api in apis]


def test_a_point_to_point_operation_accepts_the_replaced_functions(tmp_path):
    with checker.record(tmp_path, framework="mindspore"):
        assert mint.distributed.P2POp(mint.distributed.isend, random(2).neg(), 0).op.__name__ == "isend"


def test_arguments(tmp_path):
    x = ms.Tensor([[1, np.nan], [-2, 4]], ms.float32)
    dump, calls = recorded(tmp_path, lambda: x.transpose(0, 1).to(ms.bfloat16), task="tensor")
    (given, dtype), (output,) = calls["Tensor.to.0"].args, calls["Tensor.to.0"].outputs
    assert (given.strides, given.finite_range, dtype, output.dtype) == ((1, 2), (-2, 4), DType("bfloat16"), "bfloat16")
    assert np.load(tensor_path(dump.path.parent, output)).dtype == np.float32


def test_a_step_that_raises_leaves_a_dump_and_nothing_else(tmp_path):
    def state():
        owners = (mint, ops, ms.Tensor, nn.Cell, ops.MatMul, ops.Primitive)
        members = {(owner.__name__, name): value for owner in owners for name, value in vars(owner).items()}
        members.pop(("Cell", "total_instance_count"), None)  # it falls whenever the collector frees a cell
        return members | {"add": add}

    before = state()
    with pytest.raises((ValueError, RuntimeError)), checker.record(tmp_path, framework="mindspore"):
        mint.matmul(random(2, 3).exp(), random(2, 3))
    assert state() == before
    calls = read_dump(tmp_path / "step0/rank0/dump.json").calls
    assert [(call.api, call.outputs is None) for call in calls] == [("Tensor.exp", False), ("Mint.matmul", True)]


@pytest.mark.parametrize(("task", "api"), [("statistics", "Functional.neg"), ("tensor", "Mint.neg")])
def test_a_scripts_stand_in_is_not_replayed_as_the_function_that_it_replaces(task, api, tmp_path, monkeypatch):
    monkeypatch.setattr(mint, "neg", lambda x: ops.neg(x))
    dump, _ = recorded(tmp_path, lambda: mint.neg(random(2)), task=task)
    assert [call.api for call in dump.calls] == [api]


def test_a_scripts_wrapper_does_not_show_what_mint_imports_for_itself(tmp_path, monkeypatch):
    silu = mint.nn.functional.silu
    monkeypatch.setattr(mint.nn.functional, "silu", lambda x: silu(x))
    dump, _ = recorded(tmp_path, lambda: mint.nn.functional.silu(random(2)), task="statistics")
    assert [call.api for call in dump.calls] == ["Primitive.SiLU"]
