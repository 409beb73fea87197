"""What the statistics of a call's inputs allow, held against torch's own kernels."""

import math
from pathlib import Path
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from bench_functions.catalogue import table
from bench_functions.traits import operation
from bench_functions.trees import leaves_of, map_leaves
from checker.dump.model import Call, Dump, TensorSpec
from checker.judge.statistics import hold_statistics
from checker.judge.statistics.gradients import GRADIENTS
from checker.judge.statistics.rules import RULES, SPLITTING
from checker.options import Options
from checker.plan.merging import plan_cases

MATRIX, ROW, IMAGE, HEADS = torch.Size([6, 8]), torch.Size([8]), torch.Size([2, 4, 6, 6]), torch.Size([1, 2, 5, 4])
CHANNELS = torch.Size([4])
MASK, INDICES = torch.arange(48).reshape(6, 8) % 3 == 0, torch.tensor([0, 5, 5, 2, 1, 0])
UNARY = """abs ceil clone cos erf exp expm1 floor isnan log log10 log1p log2 max min neg norm reciprocal round rsqrt
    sigmoid sqrt square tanh tril trunc var zeros_like ones_like"""
# Each size stands for a tensor of that shape.
CALLS = {
    **{f"Torch.{name}": (MATRIX,) for name in UNARY.split()},
    **{
        f"Functional.{name}": (MATRIX,)
        for name in ("gelu", "hardsigmoid", "hardswish", "logsigmoid", "mish", "relu", "relu6", "silu", "softplus")
    },
    **{
        f"Torch.{name}": (MATRIX, ROW)
        for name in ("add", "sub", "rsub", "mul", "div", "maximum", "minimum", "gt", "le")
    },
    **{
        f"Torch.{name}": (MATRIX, 1)
        for name in ("sum", "mean", "amax", "amin", "argmax", "cumsum", "logsumexp", "softmax", "log_softmax", "sort")
    },
    "Tensor.__mul__": (MATRIX, -0.3),
    "Tensor.__radd__": (MATRIX, 1e-6),
    "Tensor.__rtruediv__": (MATRIX, 3),
    "Tensor.__rpow__": (MATRIX, 10000.0),
    "Tensor.pow": (MATRIX, 3),
    "Torch.pow": (MATRIX, 2),
    "Tensor.half": (MATRIX,),
    "Tensor.long": (MATRIX,),
    "Tensor.reshape": (MATRIX, 4, 12),
    "Tensor.expand": (ROW, 6, 8),
    "Tensor.__getitem__": (MATRIX, INDICES),
    "Tensor.masked_fill": (MATRIX, MASK, -math.inf),
    "Torch.where": (MASK, MATRIX, ROW),
    "Torch.full_like": (MATRIX, 0.1),
    "Torch.clamp": (MATRIX, -0.5, 1.5),
    "Torch.cat": ((MATRIX, torch.Size([2, 8])),),
    "Torch.chunk": (MATRIX, 3, 1),
    "Torch.lerp": (MATRIX, MATRIX, 0.1),
    "Torch.addcmul": (MATRIX, MATRIX, MATRIX),
    "Torch.addcdiv": (MATRIX, MATRIX, MATRIX),
    "Torch.outer": (ROW, CHANNELS),
    "Torch.matmul": (HEADS, torch.Size([4, 3])),
    "Torch.addmm": (CHANNELS, MATRIX, torch.Size([8, 4])),
    "Functional.linear": (MATRIX, torch.Size([4, 8]), CHANNELS),
    "Functional.conv2d": (IMAGE, torch.Size([4, 4, 3, 3]), CHANNELS, 1, 1),
    "Functional.leaky_relu": (MATRIX, 0.2),
    "Functional.dropout": (MATRIX, 0.25, True),
    "Functional.pad": (MATRIX, (1, 2), "constant", 7.0),
    "Functional.embedding": (INDICES, MATRIX),
    "Functional.max_pool2d": (IMAGE, 2),
    "Functional.avg_pool2d": (IMAGE, 3, 2, 1),
    "Functional.adaptive_avg_pool2d": (IMAGE, 2),
    "Functional.interpolate": (IMAGE, (9, 9), None, "bilinear"),
    "Functional.layer_norm": (MATRIX, (8,), ROW, ROW, 1e-5),
    "Functional.rms_norm": (MATRIX, (8,), ROW, 1e-6),
    "Functional.group_norm": (IMAGE, 2, CHANNELS, CHANNELS, 1e-5),
    "Functional.batch_norm": (IMAGE, None, None, CHANNELS, CHANNELS, True, 0.1, 1e-5),
    "Functional.cross_entropy": (MATRIX, INDICES),
    "Functional.scaled_dot_product_attention": (HEADS, HEADS, HEADS),
}
VALUES = {
    "normal": lambda x, _: x,
    "positive": lambda x, _: x.abs() + 0.1,
    "constant": lambda x, _: x * 0 - 1.7,
    "offset": lambda x, _: x / 100 + 50,
    "sparse": lambda x, _: x * (x > 0.5),
    "zero": lambda x, _: x * 0,
    "subnormal": lambda x, info: x * info.tiny,
    "small": lambda x, info: x * info.tiny**0.5,
    "large": lambda x, info: x * info.max**0.5,
    "huge": lambda x, info: x * (info.max / 8),
    "filled": lambda x, info: x.masked_fill(x > 0.5, info.min),
    "masked": lambda x, _: x.masked_fill(x > 0.5, -math.inf),
    "infinite": lambda x, _: x.masked_fill(x > 0.5, math.inf),
    "nan": lambda x, _: x.masked_fill(x > 0.5, math.nan),
}


def measured(value, own_dtype=False):
    """msprobe computes the statistics in the tensor's own dtype, and `checker.record` in a wider one."""

    def measure(x):
        if not torch.is_tensor(x):
            return x
        wide = x.detach() if own_dtype and x.is_floating_point() else x.detach().double()
        statistics = (statistic.item() for statistic in (wide.min(), wide.max(), wide.mean(), wide.norm()))
        return TensorSpec(str(x.dtype).removeprefix("torch."), tuple(x.shape), *statistics)

    return map_leaves(measure, value)


def recorded_call(api, draw, own_dtype=False, spoil=lambda y: y, spoil_gradient=lambda g: g):
    def made(item):
        if isinstance(item, torch.Size):
            return draw(item).requires_grad_()
        return tuple(map(made, item)) if isinstance(item, tuple) else item

    prefix, name = api.split(".")
    args = made(CALLS[api])
    result = getattr({"Torch": torch, "Tensor": torch.Tensor, "Functional": functional}[prefix], name)(*args)
    outputs, inputs = leaves_of(torch.Tensor, result), leaves_of(torch.Tensor, args)
    call = Call(f"{api}.0", api, measured(args, own_dtype), {}, measured(tuple(map(spoil, outputs)), own_dtype))
    if all(y.requires_grad for y in outputs):
        incoming = tuple(draw(y.shape).to(y.dtype) for y in outputs)
        found = iter(torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], incoming))
        gradients = tuple(spoil_gradient(next(found)) if x.requires_grad else None for x in inputs)
        call.grad_outputs, call.leaf_gradients = measured((incoming, gradients), own_dtype)
    return call


def hold(*calls, standard="budget"):
    dump = Dump(Path("dump.json"), "", "pytorch", "statistics", "L1", None, None, "", list(calls), [])
    return hold_statistics(plan_cases([dump], Options()).alike.values(), standard)


def complaints(*calls, **options):
    seen = [observation for each in hold(*calls, **options).wrong.values() for observation in each]
    return [(o.direction, score.status.value, score.message) for o in seen for score in o.scores]


def positive(shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(shape.numel())) + 0.5


@settings(max_examples=15)
@given(
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_right_kernels_never_break_the_bounds(dtype, own_dtype, seed):
    random = Random(seed)
    torch.manual_seed(seed)

    def draw(shape):
        shaping = VALUES[random.choice(list(VALUES)[: random.choice([6, len(VALUES)])])]
        return shaping(torch.randn(shape, dtype=torch.float64), torch.finfo(dtype)).to(dtype)

    calls = [recorded_call(api, draw, own_dtype) for api in CALLS for _ in range(3)]
    wrong = hold(*calls).wrong
    assert [(call, wrong[id(call)]) for call in calls if id(call) in wrong] == []


@pytest.mark.parametrize("api", CALLS)
def test_a_result_far_out_of_range_is_an_error(api):
    def spoil(y):
        return ~y if y.dtype == torch.bool else y - 1000

    def draw(shape):  # a row lies below a matrix, which settles a comparison
        return positive(shape) / (4 if shape == ROW else 1)

    call = recorded_call(api, draw, spoil=spoil)
    assert [found[:2] for found in complaints(call)] == [("forward", "error")]


@pytest.mark.parametrize(
    "api",
    sorted({api for api in CALLS if operation(api) in {*GRADIENTS, "cat", "split"}} - {"Tensor.pow", "Tensor.long"}),
)
def test_a_gradient_far_out_of_range_is_an_error(api):
    call = recorded_call(api, positive, spoil_gradient=lambda g: g - 1000)
    assert {found[:2] for found in complaints(call)} == {("backward", "error")}


@pytest.mark.parametrize(
    ("api", "spoil", "status", "words"),
    [
        ("Torch.exp", lambda y: y * 1.001, "warning", "has Max"),
        ("Torch.add", lambda y: y.where(y < y.median(), y.min()), "error", "has Norm"),
        ("Tensor.__mul__", lambda y: y.where(y != y.median(), y.max()), "error", "has Mean"),
        ("Tensor.reshape", lambda y: y.where(y != y.median(), y.max()), "error", "has Norm"),
        ("Torch.softmax", lambda y: y * 0.9, "error", "has"),
        ("Torch.pow", lambda y: y.where(y > y.median(), y.min()), "error", "has Mean"),
        ("Functional.layer_norm", lambda y: y.masked_fill(MASK, math.nan), "error", "has a NaN"),
        ("Torch.chunk", lambda y: y.where(y != y.median(), y.max()), "error", "(with the 2 after it)"),
    ],
)
def test_faults_that_stay_near_the_range(api, spoil, status, words):
    ((_, found, message),) = complaints(recorded_call(api, positive, spoil=spoil))
    assert (found, message[: len(words)]) == (status, words)


def test_under_another_standard_only_errors_count():
    calls = [recorded_call("Torch.exp", positive, spoil=lambda y, by=by: y * by) for by in (1.001, 2)]
    assert [status for _, status, _ in complaints(*calls, standard="msprobe")] == ["error"]


def spec(*statistics, dtype="float32", shape=(100,), **more):
    return TensorSpec(dtype, shape, *statistics, **more)


X, HALF, NAN = spec(-2.0, 3.0, 0.5, 10.0), {"dtype": "float16"}, math.nan
OTHER = spec(-2.0, 9.0, 0.5, 20.0)


@pytest.mark.parametrize(
    ("api", "args", "output", "is_wrong"),
    [
        ("Mint.clone", [X], OTHER, True),
        ("Custom.clone", [X], OTHER, False),
        ("Mint.clone", [X], spec(-2.0, 9.0, 0.5, 20.0, is_measured=False), False),
        ("Tensor.to", [X, True], OTHER, False),  # not blocking
        ("Tensor.view", [X], spec(-2.0, 9.0, 0.5, 20.0, dtype="bfloat16"), False),
        ("Tensor.sum", [X, None, False, 1000], spec(1050.0, 1050.0, shape=()), False),  # with `initial`
        ("Tensor.sum", [X], spec(1050.0, 1050.0, shape=()), True),
        ("Torch.any", [spec(0, 200, dtype="uint8")], spec(1, 1, dtype="uint8", shape=()), False),
        # Max and Min may leave out a NaN that Mean and Norm show.
        ("Mint.neg", [spec(NAN, NAN, NAN, NAN)], spec(-3.0, 2.0, NAN, NAN), False),
        ("Mint.neg", [spec(-2.0, 3.0, NAN, NAN)], spec(-3.0, 2.0, -0.5, 10.0), True),
        # A float16 Norm that overflowed or saturated, and a result that saturated.
        ("Tensor.float", [spec(-2e4, 3e4, 0.0, math.inf, **HALF)], spec(-2e4, 3e4, 0.0, 1e5), False),
        ("Tensor.float", [spec(-90.0, 90.0, 0.0, 255.875, **HALF)], spec(-90.0, 90.0, 0.0, 400.0), False),
        ("Mint.mul", [spec(1.0, 6e4, **HALF), 4], spec(4.0, 65504.0, **HALF), False),
        # Mixed precision cast 1e5 to infinity.
        ("Mint.softmax", [spec(0.0, 1e5), 0], spec(NAN, NAN, NAN, NAN, **HALF), False),
        ("Mint.softmax", [spec(0.0, 1e5), 0], spec(NAN, NAN, NAN, NAN), True),
        # Integers wrap round, and msprobe rounds them to float32.
        ("Mint.add", [spec(0, 127, dtype="int8"), 1], spec(-128, 127, dtype="int8"), False),
        ("Mint.add", [spec(0, 100, dtype="int8"), 1], spec(1, 100, dtype="int8"), True),
        ("Mint.sub", [spec(2.0**30, 2.0**30, dtype="int64"), 2**30], spec(3, 3, dtype="int64"), False),
    ],
)
def test_what_dumpers_and_devices_may_do(api, args, output, is_wrong):
    assert bool(complaints(Call(f"{api}.0", api, tuple(args), {}, (output,)))) is is_wrong


def test_each_rule_is_of_an_operator_that_dumps_hold():
    operations = {operation(api) for framework in ("mindspore", "pytorch") for api in table(framework)}
    assert {*RULES, *SPLITTING, *GRADIENTS} - operations <= {"alias", "tocopy", "unsafeview"}
