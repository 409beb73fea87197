import copy
import json
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import gelu
from torch.utils.checkpoint import checkpoint

import checker
from bench_functions.trees import map_leaves
from checker.dump.files import tensor_path
from checker.dump.model import DType, tensor_specs
from checker.dump.reader import read_dump
from checker.dump.sites import read_parents, read_sites
from checker.records import Status


def recorded(folder, step, model=None, **options):
    with checker.record(folder, model, framework="pytorch", **options) as recording:
        step()
    return read_dump(recording.dumps[0])


def by_name(dump):
    return {call.name: call for call in (*dump.calls, *dump.modules)}


def values(dump, value):
    def load(leaf):
        return torch.load(tensor_path(dump.path.parent, leaf)) if hasattr(leaf, "data_name") else leaf

    return map_leaves(load, value)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x).flatten(2).transpose(1, 2)
        return self.head(x + self.block(x))[:, 0]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param


def train(model, device, autocast):
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with torch.autocast(device, enabled=autocast):
            loss = F.cross_entropy(model(torch.randn(2, 3, 5, 5).to(device)), torch.tensor([0, 2]).to(device))
        loss.backward()
    optimizer.step()
    with torch.no_grad():
        inference = model.eval()(torch.randn(2, 3, 5, 5).to(device))
    return [loss, inference, *model.state_dict().values(), *(p.grad for p in model.parameters()), torch.rand(1)]


@pytest.mark.parametrize(("task", "autocast"), [("statistics", False), ("tensor", True)])
def test_results_are_bit_identical(tmp_path, task, autocast, device):
    model = Net().to(device)
    expected = train(copy.deepcopy(model), device, autocast)
    with checker.record(tmp_path, model, task=task) as recording:
        found = train(model, device, autocast)
    assert all(torch.equal(one, other) for one, other in zip(expected, found, strict=True))
    dump = read_dump(recording.dumps[0])
    assert not [call.name for call in dump.calls if call.problem or call.backward_problem]
    # Inference keeps its fused kernel.
    assert "Torch._transformer_encoder_layer_fwd.0" in by_name(dump)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_step_with_recomputation_is_checked_as_it_runs(tmp_path, device, autocast):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).to(device)
    x, target = torch.randn(16, 32).to(device), torch.randint(8, [16]).to(device)
    with checker.record(tmp_path, model, check=True, workers=1) as recording:
        with torch.autocast(device, enabled=autocast):
            loss = F.cross_entropy(checkpoint(model, x, use_reentrant=False), target)
        loss.backward()
    results = {row.name: row.result for row in recording.run.rows}
    assert {name: result for name, result in results.items() if result.status is not Status.PASS} == {}
    assert results["Functional.layer_norm.0"].backward.status is Status.PASS


# Each takes two tensors of shape (3, 3) and gives one.
MOVES = [
    lambda a, b: a * b,
    lambda a, b: a @ b,
    lambda a, b: a.t(),
    lambda a, b: (a + 1).add_(b),
    lambda a, b: torch.cat([a, b, a])[2:5],
    lambda a, b: F.linear(a[None], b, b[0] * 1).relu_()[0],
    lambda a, b: torch.einsum("ij,kj->ik", a, b),
    lambda a, b: ((c := a + b)[1].sub_(b[0]), c)[1],
    lambda a, b: ((c := a - b).__setitem__(0, a[1]), c)[1],
    lambda a, b: ((v := (c := a + b).t()), c.add_(1), v > 0, c * 0.3 + c * 0.7 + v * 1.1)[3],
    lambda a, b: ((y := F.linear(a[None], b, a[0] + 0)), y * 3 + y.add_(1))[1][0],
    lambda a, b: torch.max(a, 1, keepdim=True)[0] + b.chunk(3)[1],
]


def replay(dump, call):
    """The gradients of a call on its own, from its recorded inputs."""
    args, kwargs = values(dump, (call.args, call.kwargs))
    leaves = []

    def track(value):
        if not isinstance(value, torch.Tensor):
            return value
        leaves.append(value.requires_grad_())
        return value.clone()

    args, kwargs = map_leaves(track, (args, kwargs))
    prefix, name = call.api.split(".")
    result = getattr({"Tensor": torch.Tensor, "Torch": torch, "Functional": F}[prefix], name)(*args, **kwargs)
    outputs = (args[0],) if result is None else result if isinstance(result, tuple) else (result,)
    pairs = [pair for pair in zip(outputs, values(dump, call.grad_outputs), strict=True) if pair[1] is not None]
    return torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs], allow_unused=True)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=5))
def test_any_program_keeps_its_gradients_and_each_call_gets_its_own(tmp_path_factory, program):
    def step():
        torch.manual_seed(0)
        tensors = [leaf(3, 3), leaf(3, 3)]
        for move, one, other in program:
            tensors.append(move(tensors[one % len(tensors)], tensors[other % len(tensors)]))
        sum((tensor * torch.randn(3, 3)).sum() for tensor in tensors).backward()
        gradients.append([tensor.grad for tensor in tensors[:2]])

    gradients = []
    step()
    dump = recorded(tmp_path_factory.mktemp("program"), step, task="tensor")
    assert all(map(torch.equal, *gradients))
    for spec in tensor_specs(tuple((c.args, c.outputs, c.grad_outputs, c.leaf_gradients) for c in dump.calls)):
        saved = values(dump, spec).double()
        assert (spec.min, spec.max) == (saved.min(), saved.max())
        assert spec.norm is None or spec.norm == pytest.approx(saved.norm().item(), rel=1e-5)
    for call in (call for call in dump.calls if call.grad_outputs):
        for found, expected in zip(values(dump, call.leaf_gradients), replay(dump, call), strict=True):
            if found is not None:
                torch.testing.assert_close(found, expected, msg=call.name)


def test_gradients_follow_the_arguments(tmp_path):
    x, weight, bias = leaf(4, 2, 3), leaf(5, 3), leaf(5)

    def step():
        y = F.linear(x, weight, bias=bias).neg_()
        y[0].add_(bias)
        (y.sum() + (x * x).sum()).backward()

    dump = recorded(tmp_path, step, task="tensor")
    calls = by_name(dump)
    assert [spec.shape for spec in calls["Functional.linear.0"].leaf_gradients] == [(4, 2, 3), (5, 3), (5,)]
    assert [spec.shape for spec in calls["Tensor.add_.0"].leaf_gradients] == [(2, 5), (5,)]
    for gradient in values(dump, calls["Tensor.__mul__.0"].leaf_gradients):
        assert torch.equal(gradient, x)


def test_a_weight_that_autocast_casts_once_has_a_gradient_per_call(tmp_path):
    weight = leaf(2, 2)

    def step():
        with torch.autocast("cpu"):
            loss = F.linear(torch.ones(1, 2), weight).sum() + F.linear(torch.full((1, 2), 2.0), weight).sum()
        loss.backward()

    calls = by_name(recorded(tmp_path, step))
    gradients = [calls[f"Functional.linear.{n}"].leaf_gradients[1] for n in (0, 1)]
    assert [(spec.max, spec.dtype) for spec in gradients] == [(1, "float32"), (2, "float32")]


def test_names_and_arguments(tmp_path):
    x = torch.tensor([[1.0, -2.0], [float("nan"), 4.0]])

    def step():
        y = 1 - gelu(x.t()) / 2
        y += torch.linalg.norm(x, dim=0)
        y[..., 1:] = np.float64(3)
        assert y.to(torch.float16).size(0) == len(torch.ops.aten.neg.default(x))

    dump = recorded(tmp_path, step)
    calls = by_name(dump)
    assert [call.api for call in dump.calls] == [
        *("Tensor.t", "Functional.gelu", "Tensor.__truediv__", "Tensor.__rsub__", "Torch.linalg.norm"),
        *("Tensor.__iadd__", "Tensor.__setitem__", "Tensor.to", "Aten.neg"),
    ]
    (transposed,) = calls["Functional.gelu.0"].args
    assert (transposed.strides, transposed.finite_range) == ((1, 2), (-2, 4))
    assert calls["Tensor.__setitem__.0"].args[1:] == ((..., slice(1, None)), 3.0)
    assert calls["Tensor.__setitem__.0"].outputs[0].shape == (2, 2)
    assert calls["Tensor.to.0"].args[1] == DType("float16")
    assert read_sites(dump, ["Tensor.t.0"])["Tensor.t.0"].code == "y = 1 - gelu(x.t()) / 2"


def test_statistics_follow_writes_that_autograd_does_not_see(tmp_path):
    x = torch.ones(2, requires_grad=True)
    calls = by_name(recorded(tmp_path, lambda: (x.neg(), x.data.add_(1), x.neg())))
    assert [calls[f"Tensor.neg.{n}"].args[0].max for n in (0, 1)] == [1, 2]


def test_statistics_follow_a_custom_kernel_that_overwrites_its_gradient(tmp_path):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x + x)

        @staticmethod
        def backward(_, gradient):
            with torch._C.DisableTorchFunction():
                gradient.numpy()[:] *= 2
            return gradient

    calls = by_name(recorded(tmp_path, lambda: Doubling.apply(leaf(2).sin()).neg().sum().backward()))
    assert (calls["Tensor.neg.0"].leaf_gradients[0].max, calls["Tensor.sin.0"].grad_outputs[0].max) == (-1, -2)


def test_recorded_memory_can_still_be_freed(tmp_path):
    weights = [torch.ones(4), torch.full((4,), torch.inf)]
    recorded(tmp_path, lambda: [weight.neg() for weight in weights], task="tensor")
    assert [weight.untyped_storage().resize_(0).nbytes() for weight in weights] == [0, 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool", "complex64", "float8_e5m2", "uint8"])
def test_saved_tensors_load_as_they_were(tmp_path, dtype):
    tensors = [torch.arange(12.0).view(4, 3)[1:].T.to(getattr(torch, dtype)), torch.tensor(2.0), torch.ones(0, 2)]
    dump = recorded(tmp_path, lambda: [tensor.clone() for tensor in tensors], task="tensor")
    for call, tensor in zip(dump.calls, tensors, strict=True):
        saved = values(dump, call.args[0])
        assert (saved.dtype, saved.shape, saved.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())


def test_modules(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh()))
    x = leaf(3, 2)
    dump = recorded(tmp_path, lambda: (model(x) + 100 * x).sum().backward(), model, task="tensor")
    calls = by_name(dump)
    assert list(calls["Module.0.Linear.0"].parameters) == ["weight", "bias"]
    own = torch.autograd.grad(model(x).sum(), x)[0]
    assert torch.equal(values(dump, calls["Module.0.Linear.0"].grad_inputs[0]), own)
    assert torch.equal(
        values(dump, calls["Module.0.Linear.parameters_grad.0"].parameters)["weight"][0], model[0].weight.grad
    )
    assert calls["Torch.tanh.0"].args[0].data_name == "Torch.tanh.0.forward.input.0.pt"
    parents = read_parents(dump)
    assert (parents["Torch.tanh.0"], parents["Module.1.0.Tanh.0"]) == ("Module.1.0.Tanh.0", "Module.1.Sequential.0")
    assert not recorded(tmp_path, lambda: model(x), model, level="L0").calls
    assert not recorded(tmp_path, lambda: model(x), model, level="L1").modules


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_takes_the_next_number(tmp_path, reentrant):
    def step():
        checkpoint(lambda x: x.exp().sin(), leaf(2), use_reentrant=reentrant).sum().backward()

    calls = by_name(dump := recorded(tmp_path, step))
    assert calls["Tensor.exp.1"].outputs
    assert calls[f"Tensor.exp.{int(reentrant)}"].leaf_gradients[0].shape == (2,)
    assert all(call.outputs for call in dump.calls)


def test_backward_in_another_thread_is_recorded_but_that_threads_calls_are_not(tmp_path):
    def step():
        loss = leaf(2).exp().sum()
        worker = threading.Thread(target=lambda: (torch.ones(1) + 1, loss.backward()))
        worker.start()
        worker.join()

    calls = by_name(recorded(tmp_path, step))
    assert list(calls) == ["Torch.randn.0", "Tensor.exp.0", "Tensor.sum.0"]
    assert calls["Tensor.exp.0"].leaf_gradients[0].min > 0


def test_a_data_loaders_workers_write_nothing(tmp_path):
    loader = torch.utils.data.DataLoader(torch.ones(2, 2), num_workers=1, multiprocessing_context="fork")
    dump = recorded(tmp_path, lambda: [batch.neg() for batch in loader], task="tensor", exclude="random_")
    named = {spec.data_name for call in dump.calls for spec in tensor_specs((call.args, call.outputs))}
    assert {path.name for path in tmp_path.rglob("*.pt")} == named
    assert [call.api for call in dump.calls] == ["Tensor.neg"] * 2


def test_a_step_that_raises_leaves_a_dump_and_nothing_else(tmp_path):
    def state():
        owners = (torch.Tensor, nn.Module, torch.autograd, torch.overrides, torch.distributed, torch.distributed.Work)
        return [dict(vars(owner)) for owner in owners], torch._C._len_torch_function_stack()

    before, model = state(), nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), checker.record(tmp_path, model):
        survivor = model(torch.ones(2))
        model(torch.ones(3))
    assert state() == before
    text = (path := tmp_path / "step0/rank0/dump.json").read_text()
    survivor.sum().backward()
    assert path.read_text() == text
    assert "output" not in json.loads(text)["data"]["Functional.linear.1.forward"]


def test_unusual_tensors_do_not_disturb_the_step(tmp_path):
    def step():
        torch.ones(2, device="meta") + 1
        torch.eye(2).to_sparse() * 2
        torch.vmap(torch.vmap(torch.sin), 2)(leaf(2, 3, 4)).sum().backward()
        constant = torch.ones(2)
        torch.func.grad(lambda x: (x * constant).sum())(constant)
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged).neg()
        torch.view_as_real(torch.fft.fft(leaf(4)).conj() * 2).sum().backward()
        torch.ones(2).to(torch.float8_e4m3fn), torch.ones(0).abs(), torch.ones(2).to(torch.uint16)
        nn.LazyLinear(2)(torch.ones(3)).sum().backward()
        nn.Embedding(3, 2, sparse=True)(torch.tensor([1])).sum().backward()
        torch.autograd.grad((x := leaf(2)).pow(3).sum(), x, create_graph=True)[0].sum().backward()
        with torch.inference_mode():
            torch.ones(2, requires_grad=True).add(1)
        with torch.device("cpu"):
            torch.ones(2)[np.array([1]) - 1]

    dump = recorded(tmp_path, step, task="tensor")
    assert not [call.problem or call.backward_problem for call in dump.calls if call.problem or call.backward_problem]
    (given,), (sine,) = values(dump, (by_name(dump)["Torch.sin.0"].args, by_name(dump)["Torch.sin.0"].outputs))
    assert given.shape == (3,)
    assert torch.allclose(given.sin(), sine)
    assert by_name(dump)["Torch.fft.fft.0"].outputs[0].dtype == "complex64"


def test_a_function_goes_by_its_public_name(tmp_path):
    x = torch.ones(2)
    assert list(by_name(recorded(tmp_path, lambda: F.threshold(x, 0.5, 2.0)))) == ["Functional.threshold.0"]


def test_the_gradient_of_a_conjugate_view_is_its_own(tmp_path):
    x, incoming = leaf(4), torch.randn(3, dtype=torch.complex64)
    dump = recorded(tmp_path, lambda: torch.fft.ihfft(x).backward(incoming), task="tensor")
    assert torch.equal(values(dump, dump.calls[0].grad_outputs)[0], incoming)
