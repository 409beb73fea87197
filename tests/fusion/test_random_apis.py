"""Honest samplers of both frameworks pass, and broken ones are caught."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from bench_functions.api import Arguments, Draw
from bench_functions.arguments import tensors
from bench_functions.catalogue import lookup
from bench_functions.random_apis.significance import EVIDENCE, too_many

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def faults(name, *args, kernel=None, framework="pytorch", **kwargs):
    """What the forward and backward tests say of one call of `kernel`, by default the row's reference."""
    row = lookup(framework, name)
    arguments = Arguments(list(args), kwargs)
    assert row.randomness.applies(arguments)
    leaves = list(tensors([*args, *kwargs.values()]))
    copies = {id(x): x.detach().requires_grad_(x.is_floating_point()) for x in leaves}
    result = (kernel or row.reference)(*(copies[id(x)].clone() if id(x) in copies else x for x in args), **kwargs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    draw = Draw(arguments, [y if y is None else y.detach() for y in outputs])
    forward = row.randomness.forward(draw)
    if not outputs[0].requires_grad or not row.randomness.backward or "binomial" in name:
        return forward, None
    draw.grad_outputs = [torch.randn_like(outputs[0])] + [None] * (len(outputs) - 1)
    outputs[0].backward(draw.grad_outputs[0])
    draw.gradients = [copies[id(x)].grad for x in leaves]
    return forward, row.randomness.backward(draw)


def spliced(forward, backward):
    """A kernel with one function's output and another's gradient."""
    return lambda *a, **k: forward(*a, **k).detach() + (lambda y: y - y.detach())(backward(*a, **k))


@given(st.integers(1, 400), st.floats(0.001, 0.999))
def test_the_binomial_test_keeps_its_false_alarm_rate(trials, chance):
    alarms = [k for k in range(trials + 1) if too_many(k, trials, chance)]
    assert sum(math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k) for k in alarms) < math.exp(-EVIDENCE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize(
    "name", ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"]
)
def test_honest_dropout_passes_on_zeros_extremes_and_infinities(name, rate, dtype):
    shape = {"dropout1d": (20, 30, 9), "dropout3d": (60, 3, 3, 4)}.get(name, (20, 30, 3, 3))
    x = (torch.randn(shape).relu() * 10 ** torch.empty(shape).uniform_(-9, 4.5)).to(dtype)
    x.view(-1)[:2] = torch.tensor([-torch.inf, torch.nan])
    assert faults(f"Functional.{name}", x, rate, True) == (None, None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kernel", "direction", "words"),
    [
        (lambda x, p: functional.dropout(x, p) * (1 - p), 0, "neither dropped nor"),
        (lambda x, p: x * (torch.rand(x.shape) > 0.14) / (1 - p), 0, "are dropped"),
        (lambda x, p: x / (1 - p), 0, "0 of"),
        (lambda x, p: x * 0, 0, "are dropped"),
        (lambda x, p: x * (torch.rand(x.shape[1:]) > p) / (1 - p), 0, "along axis 0"),
        (spliced(functional.dropout, functional.dropout), 1, "forward pass's mask"),
        (spliced(functional.dropout, lambda x, p: x), 1, "neither 0 nor"),
    ],
)
def test_broken_dropout_is_caught(kernel, direction, words, dtype):
    assert words in faults("Functional.dropout", torch.randn(4, 20000).relu().to(dtype), 0.1, kernel=kernel)[direction]


def test_channel_dropout_must_drop_whole_channels():
    assert "in part" in faults("Functional.dropout2d", torch.randn(4, 4, 4, 4), kernel=functional.dropout)[0]


def test_dropout_that_cannot_drop_is_judged_as_any_function():
    applies = lookup("mindspore", "Functional.dropout").randomness.applies
    x = torch.ones(3)
    assert not any(applies(Arguments(args)) for args in ([x, 0.0], [x, 1.0], [x, 0.5, False]))


def samplers(dtype):
    def empty():
        return torch.zeros(150, 200, dtype=dtype)

    chances = torch.rand(150, 200).to(dtype)
    chances[0], chances[1] = 0, 1
    return [
        ("Torch.rand_like", [empty()]),
        ("Torch.randn_like", [empty()]),
        ("Torch.randint_like", [empty(), -3, 9]),
        ("Torch.normal", [chances * 50, chances]),
        ("Torch.bernoulli", [chances]),
        ("Torch.poisson", [chances * 20]),
        ("Tensor.normal_", [empty(), 1.0, 0.2]),
        ("Tensor.uniform_", [empty(), -0.1, 0.3]),
        ("Tensor.random_", [empty(), 7]),
        ("Tensor.bernoulli_", [empty(), 0.3]),
        ("Tensor.exponential_", [empty(), 3.0]),
        ("Tensor.cauchy_", [empty()]),
        ("Tensor.geometric_", [empty(), 0.2]),
        ("Tensor.log_normal_", [empty()]),
        ("Functional.rrelu", [chances - 0.7, 0.1, 0.3, True]),
        ("Functional.gumbel_softmax", [chances * 4, 0.7]),
        *[("Torch.binomial", [(chances * 90).round(), chances.flip(0)])] * (dtype == torch.float32),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_samplers_pass_and_fail_when_scaled_or_half_written(dtype):
    for name, args in samplers(dtype):
        if "rrelu" in name and dtype == torch.float16:
            continue  # torch has no such CPU kernel
        reference = lookup("pytorch", name).reference
        assert faults(name, *args) == (None, None), name
        assert faults(name, *args, kernel=lambda *a, f=reference: f(*a) * 1.3)[0], name
        assert faults(name, *args, kernel=lambda *a, f=reference: f(*a) * (torch.arange(200) < 100))[0], name


def test_a_reused_stream_is_caught():
    assert "axis 0" in faults("Torch.randn", 2, 5000, kernel=lambda *size: torch.randn(5000).expand(size))[0]


def test_integer_samplers_over_their_whole_range():
    for dtype in (torch.int64, torch.int8, torch.bool, torch.float32):
        assert faults("Tensor.random_", torch.zeros(5000, dtype=dtype)) == (None, None)
    assert "outside" in faults("Torch.randint", 5, (100,), kernel=lambda high, size: torch.randint(high + 1, size))[0]


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_must_heed_its_weights(replacement):
    weights = torch.rand(300, 40) ** 2 + 1e-4
    assert faults("Torch.multinomial", weights, 10, replacement) == (None, None)
    blind = faults("Torch.multinomial", weights, 10, replacement, kernel=lambda w, *a: (w * 0 + 1).multinomial(*a))
    assert "quantile" in blind[0]


def test_choices_that_are_never_right():
    weights = torch.tensor([1.0, 0.0, 1.0])
    for drawn, words in (([0, 0], "twice"), ([0, 1], "weight 0"), ([0, 3], "out of range")):
        assert words in faults("Torch.multinomial", weights, 2, kernel=lambda *_, d=drawn: torch.tensor(d))[0]
    assert "keep their order" in faults("Torch.randperm", 200, kernel=torch.arange)[0]
    assert "not a permutation" in faults("Torch.randperm", 9, kernel=lambda n: torch.randint(n, (n,)))[0]
    shuffle = {"framework": "mindspore"}
    assert "keep their order" in faults("Functional.shuffle", torch.randn(200, 2), kernel=lambda x: x, **shuffle)[0]
    assert "permutation" in faults("Functional.shuffle", torch.randn(9, 2), kernel=lambda x: x.flip(1), **shuffle)[0]


def test_gumbel_softmax_needs_its_temperature_and_its_noise():
    logits, name = torch.randn(3000, 6) * 2, "Functional.gumbel_softmax"
    assert faults(name, logits, 0.5, True) == (None, None)
    assert faults(name, logits, 0.5, kernel=lambda x, _: functional.gumbel_softmax(x))[0]
    assert faults(name, logits, 0.5, True, kernel=lambda x, *_: functional.gumbel_softmax(x * 9, 1, True))[0]
    assert faults(name, logits, 0.5, kernel=spliced(*[functional.gumbel_softmax] * 2))[1]


def attention(rate, scale):
    def kernel(q, k, v, **_):
        weights = (q @ k.mT / 4).masked_fill(torch.ones(48, 48).triu(1).bool(), -torch.inf).softmax(-1)
        return (weights * (torch.rand(weights.shape) >= rate) * scale) @ v

    return kernel


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_with_dropout(dtype):
    name, options = "Functional.scaled_dot_product_attention", {"dropout_p": 0.2, "is_causal": True}
    qkv = [torch.randn(8, 8, 48, 16).to(dtype) for _ in range(3)]
    honest = attention(0.2, 1.25)
    assert faults(name, *qkv, kernel=functional.scaled_dot_product_attention, **options) == (None, None)
    assert faults(name, *qkv, kernel=honest, **options) == (None, None)
    assert all("times its value" in fault for fault in faults(name, *qkv, kernel=attention(0.2, 1), **options))
    assert "varies" in faults(name, *qkv, kernel=attention(0, 1), **options)[0]
    assert "varies" in faults(name, *qkv, kernel=attention(0.4, 1 / 0.6), **options)[0]
    assert "forward pass's dropout mask" in faults(name, *qkv, kernel=spliced(honest, honest), **options)[1]


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([0.02, 0.5, 0.95]), st.sampled_from([1e-3, 1, 30]))
def test_small_and_peaked_attention_with_dropout_raises_no_alarm(rows, columns, rate, size):
    torch.manual_seed(rows * 10 + columns)
    q, k, v = torch.randn(2, 4, rows, 8) * size, torch.randn(2, 2, columns, 8), torch.randn(2, 2, columns, 8) + 3
    kernel = functional.scaled_dot_product_attention
    for dtype in DTYPES:
        leaves = (x.to(dtype) for x in (q, k, v))
        assert faults(f"Functional.{kernel.__name__}", *leaves, kernel=kernel, dropout_p=rate, enable_gqa=True) == (
            None,
            None,
        )


def test_multi_head_attention_with_dropout():
    x, weight, bias, out = torch.randn(24, 4, 32), torch.randn(96, 32) / 6, torch.randn(96), torch.randn(32, 32) / 6
    args = [x, x + 1, x * 2, 32, 4, weight, bias, None, None, False, 0.3, out, torch.zeros(32)]
    name = "Functional.multi_head_attention_forward"
    assert faults(name, *args) == (None, None)
    assert all(faults(name, *args, kernel=lambda *a: functional.multi_head_attention_forward(*a, training=False)))


def test_mindspores_own_samplers():
    ms = pytest.importorskip("mindspore")
    ms.runtime.launch_blocking()
    x, shape, one = torch.randn(40, 30, 2, 2), (60, 50), torch.tensor(1.5)
    calls = {
        "dropout": [x, 0.3],
        "dropout1d": [x[..., 0], 0.3],
        "dropout2d": [x, 0.3],
        "dropout3d": [x[..., None], 0.3],
        "bernoulli": [x, 0.2],
        "multinomial": [x[..., 0, 0].abs(), 9, False],
        "multinomial_with_replacement": [x[..., 0, 0].abs(), 1, 0, 50, True],
        "random_categorical": [x[..., 0, 0], 50],
        "rand": [*shape],
        "randn": [shape],
        "rand_like": [x],
        "randn_like": [x.half()],
        "randint": [-2, 9, shape],
        "randint_like": [x.int(), 0, 4],
        "randperm": [500],
        "shuffle": [x],
        "standard_normal": [shape],
        "standard_laplace": [shape],
        "normal": [shape, one, 3.0],
        "laplace": [shape, one, one * 2],
        "uniform": [shape, one, one * 2],
        "random_gamma": [torch.tensor([900]).int(), torch.tensor([0.5, 4.0])],
        "random_poisson": [torch.tensor([900]), torch.tensor([0.5, 40.0])],
        "choice_with_mask": [x[..., 0, 0] > 0, 20],
        "uniform_candidate_sampler": [torch.tensor([[1], [2]]), 1, 900, False, 7],
        "log_uniform_candidate_sampler": [torch.tensor([[1], [2]]), 1, 900, False, 70],
        "rrelu": [x],
        "gumbel_softmax": [x, 0.5, False, 1],
    }
    for name, args in calls.items():
        row = lookup("mindspore", f"Functional.{name}")
        result = getattr(ms.ops, name)(*(ms.Tensor(a.numpy()) if torch.is_tensor(a) else a for a in args))
        outputs = [torch.tensor(y.asnumpy()) for y in (result if isinstance(result, tuple) else [result])]
        expected = list(tensors(row.reference(*args)))
        assert [(y.shape, y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in expected], name
        for sample in (outputs, expected):
            assert row.randomness.forward(Draw(Arguments(args), sample)) is None, name
