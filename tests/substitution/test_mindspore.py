"""`checker.substitute` and `checker.impact` on real faults of MindSpore's CPU kernels."""

from contextlib import nullcontext
from functools import partial

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn, ops

import checker

RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.standard_normal(shape).astype("f4") for shape in ((32, 8), (32, 4)))
WEIGHTS = [(RANDOM.standard_normal(shape) / 3).astype("f4") for shape in ((8, 16), (16, 4))]
ACTIVATIONS = {"selu": ops.selu, "tanh": ops.tanh}  # bound before any block begins


class Net(nn.Cell):
    def __init__(self, activation, dropout=0.0):
        super().__init__()
        self.first, self.second = (ms.Parameter(ms.Tensor(w.copy()), f"w{i}") for i, w in enumerate(WEIGHTS))
        self.layers = [partial(ACTIVATIONS[activation])]
        self.dropout = nn.Dropout(p=dropout)
        self.set_train()

    def construct(self):
        hidden = self.dropout(self.layers[0](ops.matmul(ms.Tensor(X), self.first)))
        return ((ops.matmul(hidden, self.second) - ms.Tensor(Y)) ** 2).mean()


def stepping(net, nesterov):
    optimizer = nn.Momentum(net.trainable_params(), 0.05, 0.9, use_nesterov=nesterov)
    gradients_of = ms.value_and_grad(net, None, optimizer.parameters)

    def step():
        loss, gradients = gradients_of()
        optimizer(gradients)
        return loss, gradients

    return step


def pytorchs_losses(activation, nesterov):
    first, second = (torch.tensor(w, requires_grad=True) for w in WEIGHTS)
    optimizer, losses = torch.optim.SGD([first, second], 0.05, 0.9, nesterov=nesterov), []
    for _ in range(50):
        optimizer.zero_grad()
        loss = ((getattr(torch, activation)(torch.tensor(X) @ first) @ second - torch.tensor(Y)) ** 2).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


@pytest.mark.parametrize(
    ("activation", "nesterov", "glob"), [("selu", False, "selu"), ("tanh", True, "ApplyMomentum"), ("selu", True, "*")]
)
def test_the_loss_follows_pytorchs_only_with_the_substitution(activation, nesterov, glob):
    expected, distances = pytorchs_losses(activation, nesterov), []
    for make_block in (partial(checker.substitute, glob), nullcontext):
        step = stepping(Net(activation), nesterov)
        with make_block():
            losses = np.array([float(step()[0]) for _ in range(50)])
        distances.append(np.abs(losses / expected - 1).max())
    assert distances[0] < 1e-5 and distances[1] > 1e-2


def test_everything_is_restored():
    before = ops.selu, ops.selu.__code__, ops.squeeze.__code__, nn.Cell.__call__, ms.Tensor.exp
    with checker.substitute("selu", "squeeze"):
        ops.squeeze(ops.selu(ms.Tensor(X)))
    assert before == (ops.selu, ops.selu.__code__, ops.squeeze.__code__, nn.Cell.__call__, ms.Tensor.exp)


def test_the_gradient_of_a_view():
    weights = np.arange(6, dtype="f4").reshape(3, 2)

    def loss(x):
        return (mint.transpose(mint.split(x, 3, 1)[0], 0, 1) * ms.Tensor(weights)).sum()

    with checker.substitute("Mint.split"):
        gradient = ms.grad(loss)(ms.Tensor(np.zeros((2, 6), "f4")))
    assert gradient.asnumpy().tolist() == np.pad(weights.T, ((0, 0), (0, 3))).tolist()


def test_augmented_assignment_keeps_its_meaning_on_this_device():
    def residual():
        kept = x = ms.Tensor(X) * 1
        x += 1
        return np.stack([kept.asnumpy(), x.asnumpy()])

    with checker.substitute("__iadd__"):
        found = residual()
    assert np.array_equal(found, residual())


def test_a_cell_under_to_float_gets_its_dtype():
    layer = nn.Dense(8, 4, ms.Tensor(WEIGHTS[0][:, :4].T.copy()), has_bias=False).to_float(ms.float16)
    with checker.substitute("*"):
        y, (gradient,) = ms.value_and_grad(layer, None, layer.trainable_params())(ms.Tensor(X))
    expected = X.astype("f2").astype("f4") @ layer.weight.asnumpy().astype("f2").astype("f4").T
    assert (y.dtype, gradient.dtype) == (ms.float16, ms.float32)
    np.testing.assert_allclose(y.asnumpy(), expected, rtol=2**-11)


def test_a_primitive_has_its_attributes_and_its_state():
    layers = [nn.BatchNorm2d(2, eps=0.1, momentum=0.7).set_train() for _ in range(2)]
    x = ms.Tensor(X.reshape(4, 2, 4, 8))
    with checker.substitute("Primitive.BatchNorm"):
        y = layers[0](x)
    np.testing.assert_allclose(y.asnumpy(), layers[1](x).asnumpy(), atol=1e-5)
    for ours, theirs in zip(*(layer.get_parameters() for layer in layers), strict=True):
        np.testing.assert_allclose(ours.asnumpy(), theirs.asnumpy(), atol=1e-5)


@pytest.mark.filterwarnings("ignore:apicheck runs compiled")
def test_inside_jit():
    gradient_of = ms.jit(ms.grad(lambda x: ops.selu(x).sum()))
    with checker.substitute("selu"):
        assert gradient_of(ms.Tensor([-3.0])).item() == pytest.approx(0.08753061)


def test_the_search_finds_both_faults_through_dropout_and_leaves_the_state(tmp_path):
    net = Net("selu", dropout=0.3)
    step = stepping(net, nesterov=True)
    step()
    before = [weight.asnumpy().copy() for weight in net.get_parameters()]
    effects = {effect.api: effect for effect in checker.impact(step, net, out=tmp_path)}
    assert effects.keys() == {"Functional.selu", "Primitive.ApplyMomentum"}
    selu, momentum = effects["Functional.selu"], effects["Primitive.ApplyMomentum"]
    assert selu.gradients > 0.1 and selu.loss < 1e-6 and selu.parameter == "first"
    assert (momentum.loss, momentum.gradients) == (0, 0) and momentum.update > 0.1
    assert all(map(np.array_equal, before, (weight.asnumpy() for weight in net.get_parameters())))


def test_impact_leaves_the_optimizers_state(tmp_path):
    nets = Net("tanh"), Net("tanh")
    steps = [stepping(net, nesterov=False) for net in nets]
    (effect,) = checker.impact(steps[0], nets[0], ["tanh"], out=tmp_path)
    assert not effect.matters and effect.gradients < 1e-5
    assert [float(steps[0]()[0]) for _ in range(3)] == [float(steps[1]()[0]) for _ in range(3)]


def test_the_search_does_not_blame_the_call_that_makes_a_gradient_strided(tmp_path):
    net = Net("tanh")

    def loss():
        halves = mint.split(mint.cat([net.second, net.second]), 2, 1)
        return (mint.cat(halves[::-1], 1) * ms.Tensor(Y)).sum()

    step = ms.value_and_grad(loss, None, net.trainable_params())
    assert checker.impact(step, net, ["Mint.cat"], out=tmp_path)[0].matters
    assert [effect.api for effect in checker.impact(step, net, out=tmp_path)] == ["Mint.split"]


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamWeightDecay", "AdaMax", "Adagrad", "Adadelta", "RMSProp", "FTRL", "ProximalAdagrad"]
)
def test_an_optimizers_kernel_updates_its_state(name):
    def trained():
        weight = ms.Parameter(ms.Tensor(X.copy()), "weight")
        optimizer = getattr(nn, name)([weight], learning_rate=0.1)
        for shift in range(3):
            optimizer((ms.Tensor(np.roll(X, shift)),))
        return weight.asnumpy()

    with checker.substitute("Primitive.Apply*" if name not in ("SGD", "Adam", "AdamWeightDecay") else name):
        found = trained()
    np.testing.assert_allclose(found - X, trained() - X, rtol=1e-3, atol=1e-5)
