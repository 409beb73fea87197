"""`checker.substitute` on PyTorch's calls."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import checker
from bench_functions import registry
from bench_functions.api import Api, Kind
from checker.errors import OptionError

aten = torch.ops.aten


class Faulty(TorchDispatchMode):
    """A device whose given kernels are 10% off."""

    def __init__(self, *kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result.mul_(1.1) if function.overloadpacket in self.kernels else result


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize(("dtype", "raised"), [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)])
def test_results_and_gradients_are_the_raised_ones_rounded_once(dtype, raised, capsys):
    x, incoming = randn(8, 64, dtype=dtype).requires_grad_(), randn(8, 64, dtype=dtype, seed=1)
    wide = x.detach().to(raised).requires_grad_()
    (expected := wide.softmax(-1)).backward(incoming.to(raised))
    with Faulty(aten._softmax, aten._softmax_backward_data), checker.substitute("softmax") as substitution:
        (y := functional.softmax(x, -1)).backward(incoming)
    assert y.dtype == dtype and torch.equal(y, expected.to(dtype)) and torch.equal(x.grad, wide.grad.to(dtype))
    assert substitution.replaced == {"Functional.softmax": 1}
    assert capsys.readouterr().err == "apicheck: replaced 1 call: Functional.softmax 1\n"


def test_everything_is_restored_also_after_an_exception():
    before = nn.Module.__call__, torch.Tensor.__add__, torch.autograd._engine_run_backward
    with pytest.raises(KeyError), checker.substitute("exp"):
        raise KeyError
    assert before == (nn.Module.__call__, torch.Tensor.__add__, torch.autograd._engine_run_backward)
    assert not torch._C._len_torch_function_stack()


def test_a_glob_that_replaces_nothing_is_an_error_that_says_why():
    with pytest.raises(OptionError, match="sofmax matches no API that has a reference; did you mean softmax"):
        checker.substitute("sofmax")
    with pytest.raises(OptionError, match="name the APIs"):
        checker.substitute()
    with pytest.raises(OptionError) as error, checker.substitute("Torch.exp", "sin", "dropout"):
        functional.dropout(randn(4).exp().sin())
    assert str(error.value).splitlines() == [
        "Torch.exp replaced no call: no such call ran there, but Tensor.exp did",
        "dropout replaced no call: it is random",
    ]


def test_wrong_arguments_raise_the_frameworks_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), checker.substitute("mm"):
        torch.mm(randn(2, 3), randn(2, 3))


@pytest.mark.parametrize("module", ["1", "Sequential.1", "1.Sequential", None], ids=str)
def test_it_can_be_narrowed_to_a_module(module):
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Tanh(), nn.Tanh()), nn.Tanh())
    outer = nn.Sequential()
    outer.add_module("Sequential", model)
    chosen = {"1": "Sequential.1", None: model[1]}.get(module, module)
    with checker.substitute("tanh", module=chosen) as substitution:
        outer(randn(3))
    assert substitution.replaced.total() == 2


def test_calls_can_be_chosen_and_excluded_by_number():
    x = randn(3)
    with Faulty(aten.exp), checker.substitute("exp", exclude="Tensor.exp.1"):
        right = [torch.allclose(x.exp().log(), x, atol=1e-5) for _ in range(3)]
    assert right == [True, False, True]


def test_writes_reach_the_callers_tensors():
    x, out = randn(4, 3), torch.empty(0)
    expected = x.clone()
    expected[1] *= 2
    expected.T[0].add_(1)
    with checker.substitute("*"):
        x[1] *= 2
        column = x.T[0]
        assert column.add_(1) is column
        assert torch.exp(x, out=out) is out
    assert torch.equal(x, expected) and torch.equal(out, expected.double().exp().float())


def test_a_view_has_the_benchs_gradient_and_can_be_written_to():
    def loss(x):
        y = x * 1
        y[:, :2].mul_(3)
        return (y[1:] ** 2).sum()

    x = randn(3, 4).requires_grad_()
    (expected,) = torch.autograd.grad(loss(x), x)
    with Faulty(aten.slice_backward), checker.substitute("__getitem__"):
        (gradient,) = torch.autograd.grad(loss(x), x)
    assert torch.equal(gradient, expected)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_updates_its_statistics_and_keeps_its_input(training):
    x, layers = randn(8, 3), [nn.BatchNorm1d(3).train(training) for _ in range(2)]
    expected = layers[0](x)
    with checker.substitute("batch_norm"):
        y = layers[1](x)
    torch.testing.assert_close((y, layers[1].state_dict(), x), (expected, layers[0].state_dict(), randn(8, 3)))


def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 16), layer, nn.ReLU(inplace=True), nn.Linear(16, 9))


def trained(optimizer, forward=lambda model, tokens: model(tokens), **options):
    model, tokens = transformer(), torch.arange(18).reshape(2, 9) % 9
    optimizer, losses = optimizer(model.parameters(), lr=0.01, **options), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(functional.cross_entropy(forward(model, tokens).flatten(0, 1), tokens.flatten()))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_model_trains_as_before_with_everything_substituted(options, capsys):
    with checker.substitute("*") as substitution:
        losses = trained(torch.optim.AdamW, **options)
    torch.testing.assert_close(losses, trained(torch.optim.AdamW, **options), rtol=1e-5, atol=0)
    assert substitution.replaced.total() > 150
    assert "the reference raised" not in capsys.readouterr().err


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    def forward(model, tokens):
        return checkpoint(model[1:], model[0](tokens), use_reentrant=reentrant)

    with checker.substitute("layer_norm", "linear"):
        losses = trained(torch.optim.SGD, forward)
    torch.testing.assert_close(losses, trained(torch.optim.SGD), rtol=1e-5, atol=0)


def test_autocast_decides_the_dtype():
    x, weight = randn(4, 64), randn(8, 64, seed=1).requires_grad_()
    with torch.autocast("cpu"), checker.substitute("linear"):
        (y := functional.linear(x, weight)).sum().backward()
    assert torch.equal(y, (x.bfloat16().float() @ weight.bfloat16().float().T).bfloat16())
    assert weight.grad.dtype == torch.float32


def test_second_derivatives_and_second_passes():
    x = randn(5).requires_grad_()
    with checker.substitute("sin"):
        y = x.sin().sum()
        (first,) = torch.autograd.grad(y, x, create_graph=True)
        second, again = (torch.autograd.grad(value, x, retain_graph=True)[0] for value in (first.sum(), y))
    torch.testing.assert_close((first, second, again), (x.cos(), -x.sin(), x.cos()))


def test_inference_mode_and_other_threads():
    with checker.substitute("add_") as substitution, torch.inference_mode():
        assert torch.ones(2).add_(1).tolist() == [2, 2]
        (loader := threading.Thread(target=lambda: torch.ones(2).add_(1))).start()
        loader.join()
    assert substitution.replaced.total() == 1


def test_a_recording_inside_it_sees_the_substituted_results(tmp_path):
    x = randn(64).requires_grad_()
    with Faulty(aten.tanh), checker.substitute("tanh"), checker.record(tmp_path, task="tensor", framework="pytorch"):
        x.tanh().sum().backward()
    (saved,) = tmp_path.glob("**/Tensor.tanh.0.forward.output.0.pt")
    assert torch.equal(torch.load(saved), x.detach().double().tanh().float())
    assert list(tmp_path.glob("**/Tensor.tanh.0.backward*"))


def test_compiled_code_runs_uncompiled_meanwhile():
    graphs = []
    compiled = torch.compile(lambda x: x.exp() + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    with checker.substitute("exp") as substitution:
        compiled(randn(3))
    assert substitution.replaced.total() == 1 and not graphs
    compiled(randn(3))
    assert len(graphs) == 1


def test_an_autograd_function_with_a_reference_of_the_users(monkeypatch):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, gradient: gradient * 3)

    monkeypatch.setitem(registry.registered("pytorch"), "Function.Twice", Api(lambda x: x * 2, Kind.POINTWISE))
    x = randn(2).requires_grad_()
    with checker.substitute("Twice"):
        Twice.apply(x).sum().backward()
    assert x.grad.tolist() == [2, 2]
