import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench_functions.api import Kind
from checker.records import SHARE_EDGES
from checker.scoring.causes import likely_cause
from checker.scoring.evidence import Evidence, Expectation
from checker.scoring.picture import draw_picture
from checker.scoring.score import score_output

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def scored(tested, bench, kind=Kind.POINTWISE, operands=()):
    score = score_output(0, tested, [Expectation(bench.double(), kind, operands)])
    assert score.status.is_finding
    return score


def changed(tensor, where, value):
    tensor = tensor.clone()
    tensor[where] = value
    return tensor


DAMAGE = {
    "tail not written: the last 5 of": lambda x: changed(x, (-1, slice(-5, None)), 0),
    "tail not written: the last 3 of 50 along axis 1": lambda x: changed(x, (slice(None), slice(-3, None)), 0),
    "tail not written: the last 100 of": lambda x: changed(x, slice(-2, None), x[:2]),
    "output not written": torch.zeros_like,
    "NaN or overflow": lambda x: changed(x, (3, 4), math.nan),
    "constant scale: the result is -1 ": torch.neg,
    "constant scale: the result is 1.1": lambda x: x * 1.125,
    "constant offset:": lambda x: x + 1,
    "missing bias": lambda x: x - normal(50, dtype=x.dtype, seed=1),
    "wrong order": lambda x: x.T.reshape(x.shape),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [20, 2000])
@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, rows, dtype):
    right = normal(rows, 50, dtype=dtype)
    assert cause in scored(DAMAGE[cause](right), right).cause


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "damage",
    [
        lambda x: changed(x, (3, 4), 7),
        lambda x: changed(x, (-1, -1), 7),
        lambda x: normal(*x.shape, dtype=x.dtype, seed=1),
        torch.tanh,
    ],
)
@pytest.mark.parametrize("kind", [Kind.POINTWISE, Kind.SUMMING])
def test_no_cause_is_named_without_a_pattern(damage, dtype, kind):
    right = normal(40, 50, dtype=dtype)
    assert scored(damage(right), right, kind, (right,)).cause == ""


def test_saturation():
    right = normal(100) * 1e5
    assert "saturation" in scored(right.clamp(-65504, 65504).half(), right).cause


def test_a_sum_that_stops_growing():
    right = torch.arange(4096.0)
    assert "narrow accumulator" in scored(right.clamp_max(2048).half(), right, Kind.SUMMING).cause


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cancellation(dtype):
    x = normal(200, dtype=dtype) / 50
    assert "cancellation" in scored((1 + x).log(), x.double().log1p()).cause


def test_a_dropped_nan():
    assert scored(normal(9), changed(normal(9), 2, math.nan)).cause == "NaN is not propagated"


@pytest.mark.parametrize(("outer", "inner"), [(torch.float32, torch.float16), (torch.float16, torch.bfloat16)], ids=str)
def test_a_narrower_dtype_inside(outer, inner):
    x = normal(300, dtype=outer)
    cause = scored(x.to(inner).exp().to(outer), x.double().exp()).cause
    assert cause == f"half precision inside: every result is a {str(inner).removeprefix('torch.')} value"


def accumulated(a, b):
    total = torch.zeros(len(a), b.shape[1], dtype=a.dtype)
    for left, right in zip(a.T, b, strict=True):
        total += left[:, None] * right
    return total


@pytest.mark.parametrize("terms", [300, 1500])
@pytest.mark.parametrize(
    ("dtype", "product", "cause"),
    [
        (torch.float32, lambda a, b: a.half().float() @ b.half().float(), "TF32/HF32"),
        (torch.float16, accumulated, "narrow accumulator"),
        (torch.bfloat16, accumulated, "narrow accumulator"),
        (torch.float16, lambda a, b: (a[:, :-1].float() @ b[:-1].float()).half(), "one term"),
    ],
)
def test_faulty_matrix_products(dtype, product, cause, terms):
    a, b = normal(24, terms, dtype=dtype), normal(terms, 20, dtype=dtype, seed=1)
    assert cause in scored(product(a, b), a.double() @ b.double(), Kind.SUMMING, (a, b)).cause


def test_the_picture_shows_where_the_errors_are():
    right = normal(400, 960)
    picture = scored(changed(changed(right, (0, 0), math.nan), (399, 959), 9), right).picture
    marked = {(y, x): share for y, row in enumerate(picture.grid) for x, share in enumerate(row) if share > 1}
    assert marked == {(0, 0): math.inf, (19, 47): 4 * SHARE_EDGES[-1]}
    assert picture.histogram == [400 * 960 - 2, *[0] * 9, 1, 1]


@given(
    st.lists(st.integers(1, 9), max_size=3),
    st.sampled_from([*FLOATS, torch.float64, torch.int8, torch.uint16, torch.bool, torch.complex64, torch.float8_e5m2]),
    st.sampled_from(Kind),
    st.lists(st.floats(), min_size=1, max_size=5),
    st.integers(0, 99),
)
def test_any_evidence_gets_an_answer(shape, dtype, kind, values, seed):
    random, values = torch.Generator().manual_seed(seed), torch.tensor(values, dtype=torch.float64)
    tested, bench, share = (values[torch.randint(len(values), shape, generator=random)] for _ in range(3))
    evidence = Evidence(tested.to(dtype), bench, share.abs().float(), kind, (bench.repeat(2, *[1] * len(shape)),))
    assert (cause := likely_cause(evidence)) is None or cause.text
    assert sum(draw_picture(evidence).histogram) == math.prod(shape)
