"""Faults that real kernels have, beside the honest kernels that they resemble."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from bench_functions.api import Kind
from benchmarks.injection import truncated
from checker.judge.bench import Outcome
from checker.records import TANH_GELU, Failure, Status
from checker.scoring.evidence import Expectation
from checker.scoring.score import score_output
from tests.scoring.test_budget import judge_of

HALVES = st.sampled_from([torch.float16, torch.bfloat16])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def output_score(name, args, output):
    return judge_of(name, *args).observe_forward(Outcome([output])).scores[0]


def gradient_score(name, args, incoming, gradient):
    comparison = judge_of(name, *args, incoming=incoming)
    comparison.bench.wanted = [at for at, x in enumerate(comparison.bench.tensors) if x.shape == gradient.shape][:1]
    gradients = [gradient if at in comparison.bench.wanted else None for at in range(len(comparison.bench.tensors))]
    return comparison.observe_backward(Outcome(comparison.bench.first.outputs, gradients)).scores[0]


@given(HALVES, st.integers(0, 2**16))
def test_truncation_is_named(dtype, seed):
    a, b = normal(32, 48, seed=seed).to(dtype), normal(48, 32, seed=seed + 1).to(dtype)
    product = a.float() @ b.float()
    assert output_score("Torch.matmul", (a, b), product.to(dtype)).status is Status.PASS
    score = output_score("Torch.matmul", (a, b), truncated(product, dtype))
    assert (score.status, score.failure) == (Status.WARNING, Failure.BIAS)
    assert score.cause == "biased rounding: results are rounded towards zero"


@pytest.mark.parametrize("value", [0.3, 0.4])  # rounding twice moves the first, and truncation leaves the second
def test_a_value_that_fills_most_of_a_tensor_does_not_decide_which_way_it_is_rounded(value):
    x = normal(64, 576).mul(2).exp().bfloat16()
    x[torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) < 0.9] = value
    assert output_score("Torch.rsqrt", (x,), x.sqrt().reciprocal()).status is Status.PASS
    assert output_score("Torch.rsqrt", (x,), truncated(x.float().rsqrt(), x.dtype)).status is Status.WARNING


@given(HALVES, st.floats(0.01, 100))
def test_a_scalar_that_is_rounded_to_the_dtype_is_no_bias(dtype, factor):
    x = normal(64, 64).to(dtype)
    assert output_score("Tensor.__mul__", (x, factor), x * torch.tensor([factor]).to(dtype)).status is Status.PASS


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_confident_tokens_excuse_no_lost_gradient(dtype):
    targets, scale = torch.arange(8), torch.tensor(1024.0, dtype=dtype)
    logits = (normal(8, 500) + 16 * functional.one_hot(targets, 500)).to(dtype)
    wide = logits.float()
    right = (((wide - wide.logsumexp(-1, True)).exp() - functional.one_hot(targets, 500)) * 128).to(dtype)
    at_targets = right.scatter(1, targets[:, None], 0)
    scores = [
        gradient_score("Functional.cross_entropy", (logits, targets), scale, g) for g in (right, 0 * right, at_targets)
    ]
    assert [score.status for score in scores] == [Status.PASS, Status.ERROR, Status.ERROR]


def test_an_embeddings_gradient_is_held_to_a_float32_sum():
    tokens, table, incoming = torch.arange(2048) % 2, normal(4, 32).bfloat16(), normal(2048, 32, seed=1).bfloat16()
    narrow = torch.zeros_like(table)
    for token, row in zip(tokens, incoming, strict=True):
        narrow[token] += row
    wide = torch.zeros(4, 32).index_add(0, tokens, incoming.float()).bfloat16()
    assert gradient_score("Functional.embedding", (tokens, table), incoming, wide).status is Status.PASS
    assert gradient_score("Functional.embedding", (tokens, table), incoming, narrow).status.is_finding


def test_an_update_is_judged_on_its_own_size():
    weight, step = 1 + normal(16, 64) / 100, normal(16, 64, seed=1) * 2e-6
    new, short = weight + step, weight + step / 2
    tail = torch.cat([new[:-1], weight[-1:]])
    right, halved, lost = (output_score("Torch.add", (weight, step), result) for result in (new, short, tail))
    assert right.status is Status.PASS
    assert (halved.status, halved.cause[:25]) == (Status.ERROR, "a wrong update: it is 0.5")
    assert (lost.status, lost.cause[:16]) == (Status.ERROR, "a missing update")


def test_a_lost_row_or_tile_is_an_error_however_small():
    a, b = normal(64, 32) * torch.logspace(0, -6, 64)[:, None], normal(32, 64, seed=1)
    row, tile = a @ b, a @ b
    row[50], tile[48:52, 16:32] = 0, tile[48:52, :16].clone()
    scores = [output_score("Torch.matmul", (a, b), result) for result in (row, tile)]
    assert [score.status for score in scores] == [Status.ERROR] * 2
    assert [score.cause for score in scores] == [
        "a lost row: [50, :] is all zeros",
        "a lost tile: [48:52, 16:32] holds other values",
    ]


def test_one_rows_small_errors_are_not_lost_among_the_others():
    bench = 1 + normal(512, 256).abs().double() / 8
    tested = bench.clone()
    tested[7] += 2.5 * 2**-7 * normal(256, seed=1).sign()
    score = score_output(0, tested.bfloat16(), [Expectation(bench, Kind.ROWWISE)])
    assert score.status is Status.WARNING and "the row that begins at [7, 0]" in score.message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_tanh_form_of_gelu_is_a_warning_that_names_it(dtype):
    x, incoming = (2 * normal(64, 64)).to(dtype), normal(64, 64, seed=1).to(dtype)
    gradient = torch.ops.aten.gelu_backward(incoming.float(), x.float(), approximate="tanh").to(dtype)
    forward = output_score("Functional.gelu", (x,), functional.gelu(x.float(), approximate="tanh").to(dtype))
    backward = gradient_score("Functional.gelu", (x,), incoming, gradient)
    assert [(score.status, score.cause) for score in (forward, backward)] == [(Status.WARNING, TANH_GELU)] * 2


def test_the_end_of_a_bell_curve_is_no_finding_but_an_outlier_is():
    bench = torch.ones(2048, 1024, dtype=torch.float64) + 0.5
    noise = normal(2048, 1024).double() * 2**-7
    known = Expectation(bench, Kind.SUMMING, (bench,), control=bench + noise.flip(0).clamp(-(2**-7), 2**-7))
    assert (noise.abs() > 4.5 * 2**-7).any()
    assert score_output(0, (bench + noise).bfloat16(), [known]).status is Status.PASS
    noise[3, 3] = 10 * 2**-7
    assert score_output(0, (bench + noise).bfloat16(), [known]).status.is_finding


def test_the_worst_of_equally_wrong_elements_has_the_largest_error():
    score = score_output(0, torch.tensor([1.001, 2, 9]), [Expectation(torch.tensor([1.0, 2, 3]), Kind.EXACT)])
    assert "the worst, at [2], is 9, expected 3" in score.message


def status_of(tested, bench):
    return score_output(0, tested, [Expectation(bench, Kind.POINTWISE, (bench,))]).status


@pytest.mark.parametrize(
    ("factor", "status"), [(1.009, Status.ERROR), (0.995, Status.ERROR), (1 + 2**-11, Status.WARNING)]
)
def test_a_scale_is_an_error_unless_a_rounded_constant_gives_it(factor, status):
    bench = normal(64, 64).double()
    assert status_of((bench * factor).float(), bench) is status


@given(st.integers(0, 2**16), st.sampled_from([(1, 1), (1, 64), (5, 3)]), st.floats(1e-3, 2e-2))
def test_small_errors_in_one_place_are_an_error_and_everywhere_a_warning(seed, extent, size):
    bench = (normal(64, 64, seed=seed).abs() + 1).double()
    everywhere = bench * (1 + size / 4 * normal(64, 64, seed=seed + 1).sign())
    place = tuple(slice(length) for length in extent)
    in_one_place = bench.clone()
    in_one_place[place] = everywhere[place]
    assert status_of(in_one_place.float(), bench) is Status.ERROR
    assert status_of(everywhere.float(), bench) is Status.WARNING


def test_lower_precision_in_a_sparse_result_stays_a_warning():
    bench = normal(64, 256).double() * (normal(64, 256, seed=1) > 2)
    assert status_of((bench * (1 + 1e-3 * normal(64, 256, seed=2))).float(), bench) is Status.WARNING


def test_a_remainder_that_cancels_in_few_elements_stays_a_warning():
    x, y = 3 * normal(500), normal(500, seed=1).abs() / 4 + 0.01
    assert output_score("Torch.remainder", (x, y), x - (x / y).floor() * y).status is Status.WARNING


@pytest.mark.parametrize(
    ("share_of_update", "decay", "cause"),
    [(0.98, 1e-5, "a wrong update: it is 0.98 times"), (1, 0, "a missing or wrong decay: the error is 1e-05 times")],
)
def test_a_slightly_wrong_step_is_an_error(share_of_update, decay, cause):
    weight, step = normal(64, 64), 1e-2 * normal(64, 64, seed=1).sign().double()
    bench = weight.double() * (1 - 1e-5) - step
    tested = weight - share_of_update * (step + decay * weight)
    score = score_output(0, tested.float(), [Expectation(bench, Kind.ROWWISE, (weight,), before=weight)])
    assert score.status is Status.ERROR and score.cause.startswith(cause)


def test_a_long_tensor_in_a_list_does_not_widen_the_limit_of_a_short_one():
    tensors = [normal(100_000), normal(64, seed=1)]
    long, short = (tensor.double().norm().float() for tensor in tensors)
    judge = judge_of("Torch._foreach_norm", tensors, 2)
    assert judge.observe_forward(Outcome([long, short])).status is Status.PASS
    scores = judge.observe_forward(Outcome([long, short * (1 + 1.5e-5)])).scores
    assert [score.status for score in scores] == [Status.PASS, Status.WARNING]
