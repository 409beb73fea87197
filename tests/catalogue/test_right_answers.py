"""A mathematically right record passes, and so does an honest convention; torch's own defects do not."""

import math

import pytest
import torch
from torch.nn import functional

from bench_functions.api import Arguments
from bench_functions.catalogue import lookup
from bench_functions.written import WRITTEN
from checker.records import Status
from tests.catalogue.oracles import ORACLES

pytestmark = pytest.mark.filterwarnings("ignore")

T = torch.tensor


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x * 1)
    return [y.detach()], [torch.ones_like(y)], torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("Functional.gelu", [-12.0, -10, -9]),
        ("Torch.special.ndtr", [-12.0, -10, -9]),
        ("Tensor.sigmoid_", [38.0, 40, 60]),
        ("Torch.tanh", [-30.0, 20, 25]),
        ("Torch.expm1", [-60.0, -40, -38]),
        ("Functional.elu_", [-60.0, -40, -38]),
    ],
)
def test_in_a_far_tail_both_the_right_answer_and_a_cancelling_kernel_pass(judge, name, points, dtype):
    bare, x = name.rpartition(".")[2], T(points, dtype=dtype)
    oracle = ORACLES[bare.rstrip("_")][0]
    y, slopes = (T([f((p,)) for p in points], dtype=dtype) for f in (oracle.value, lambda p: oracle.slope(0, p)))
    kernel = next(getattr(home, bare) for home in (torch, torch.special, functional) if hasattr(home, bare))
    for record in (([y], [torch.ones_like(y)], [slopes]), with_gradient(kernel, x)):
        assert judge("pytorch", name, Arguments([x]), *record).status is Status.PASS


@pytest.mark.parametrize(
    ("framework", "name"),
    [("pytorch", "Functional.silu"), ("mindspore", "MintFunctional.gelu"), ("mindspore", "Primitive.GeLU")],
)
@pytest.mark.parametrize(
    ("values", "slopes", "note"),
    [
        ([0, math.inf], [0, 1], ""),
        ([0, math.inf], [math.nan, math.nan], "the gradient at an infinite input is NaN"),
        ([math.nan, math.inf], [math.nan, math.nan], "an infinite input gives NaN"),
        ([-math.inf, math.inf], [0, 1], None),
        ([0, 0], [0, 1], None),
    ],
)
def test_at_infinity_the_limit_passes_and_a_formulas_nan_is_named(judge, framework, name, values, slopes, note):
    x, y, gradient = (T([*pair, last]) for pair, last in (([-math.inf, math.inf], 0.0), (values, 0.0), (slopes, 0.5)))
    result = judge(framework, name, Arguments([x]), [y], [torch.ones(3)], [gradient])
    assert result.status is (Status.ERROR if note is None else Status.PASS)
    assert note is None or (note in result.notes[0] if note else not result.notes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["Torch.ldexp", "Tensor.ldexp", "Tensor.ldexp_"])
@pytest.mark.parametrize(("slope", "status"), [(0.25, Status.PASS), (0.0, Status.ERROR)])
def test_ldexp_has_a_gradient_for_a_negative_exponent(judge, name, dtype, slope, status):
    x, y, gradient = (T([value], dtype=dtype) for value in (3, 0.75, slope))
    assert judge("pytorch", name, Arguments([x, T([-2])]), [y], [x / x], [gradient, None]).status is status


@pytest.mark.parametrize(
    ("x", "options", "counts", "status"),
    [
        (T([0, 1, 1, 3, 4, 9]), (4, 0, 4), [1, 2, 0, 2], "pass"),
        (T([0, 1, 1, 3, 4, 9]), (4, 0, 4), [1, 2, 0, 3], "error"),
        (T([2, 2]), (3,), [0, 2, 0], "pass"),
        (T([1.0, 2.0]), (4, 0, 4), [0, 1, 1, 0], "pass"),
        (T([1.0, 2.0]), (4, 0, 4), [1, 0, 1, 0], "error"),  # exactly on an edge
        (T([0.1, 0.3]), (3, 0, 0.3), [1, 0, 1], "pass"),  # within a rounding of one
        (T([0.1, 0.3]), (3, 0, 0.3), [0, 1, 1], "pass"),
        (T([0.1, 0.3]), (3, 0, 0.3), [0, 0, 2], "error"),
        (T([0.1, 0.3]), (3, 0, 0.3), [0, 1, 0], "error"),
        (torch.ones(300_000), (2, 0, 4), [299_999, 0], "error"),
    ],
)
@pytest.mark.parametrize(("framework", "name"), [("pytorch", "Tensor.histc"), ("mindspore", "Mint.histc")])
def test_histc_counts_integers_and_elements_on_an_edge(judge, framework, name, x, options, counts, status):
    assert judge(framework, name, Arguments([x, *options]), [T(counts, dtype=x.dtype)]).status == status


@pytest.mark.parametrize(
    ("counts", "edge", "status"), [([0, 1], 0.35, "pass"), ([1, 0], 0.35000002, "pass"), ([1, 0], 0.35, "error")]
)
def test_a_histogram_is_held_to_the_edges_that_it_returns(judge, counts, edge, status):
    call = Arguments([T([0.35]), 2], {"range": (0, 0.7)})
    assert judge("pytorch", "Torch.histogram", call, [T(counts).float(), T([0, edge, 0.7])]).status == status


def batch():
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, mean, variance = (torch.rand(size, generator=generator) for size in ((4, 3, 5), 3, 3, 3, 3))
    return x, weight, bias, mean, variance


def test_batch_norms_saved_statistics_are_judged_under_each_convention(judge):
    x, *parameters = batch()
    y, mean, rstd = torch.native_batch_norm(x, *parameters[:2], None, None, True, 0.1, 1e-5)
    variance, junk = x.var((0, 2), correction=0), torch.zeros(3)
    for saved, status in ((rstd, "pass"), (variance, "pass"), (x.var((0, 2)), "error")):
        call = Arguments([x, *parameters, True, 0.1, 1e-5])
        assert judge("pytorch", "Torch.native_batch_norm", call, [y, mean, saved]).status == status
        call = Arguments([x, *parameters])
        assert judge("mindspore", "Primitive.BatchNorm", call, [y, junk, junk, mean, saved]).status == status


@pytest.mark.parametrize(
    ("name", "args", "named"),
    [
        ("BatchNorm", batch(), {"is_training": True, "momentum": 0.25}),
        ("batch_norm", [batch()[at] for at in (0, 3, 4, 1, 2)], {"training": True}),
        ("ApplyMomentum", [*batch()[1:3], T(0.1), batch()[3], T(0.9)], {}),
        ("SGD", [*batch()[1:3], T(0.1), batch()[3], T(0.9), T([1.0, 0, 1])], {"dampening": 0.5}),
        ("SGD", [*batch()[1:3], T(0.1), batch()[3], T(0.0), T([1.0, 0, 1])], {}),
    ],
)
def test_a_reference_updates_its_state_as_mindspore_does(name, args, named):
    ms = pytest.importorskip("mindspore")
    theirs, ours = [ms.Tensor(x.numpy().copy()) for x in args], [x.clone() for x in args]
    if name.islower():
        getattr(ms.ops, name)(*theirs, **named).asnumpy()
    else:
        str(getattr(ms.ops, name)(**named)(*theirs))
    api = f"{'Functional' if name.islower() else 'Primitive'}.{name}"
    outputs = lookup("mindspore", api).reference(*ours, **named)
    for at, state in zip(WRITTEN.get(api, ()), outputs, strict=False):
        ours[at] = state
    torch.testing.assert_close(ours, [T(x.asnumpy()) for x in theirs])
    assert not all(map(torch.equal, ours, args))
