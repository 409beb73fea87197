import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench_functions.api import Arguments, Kind
from bench_functions.catalogue import lookup
from benchmarks.injection import inject, synthetic
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Comparison
from checker.judge.trial import Trial
from checker.records import Status
from checker.scoring import blocks
from checker.scoring.evidence import Expectation
from checker.scoring.metrics import measure
from checker.scoring.score import score_output

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
KINDS = [Kind.EXACT, Kind.POINTWISE, Kind.ROWWISE, Kind.SUMMING]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def status(tested, bench, kind=Kind.POINTWISE, standard="budget", **known):
    return score_output(0, tested, [Expectation(bench, kind, **known)], standard).status


def judge_of(name, *args, incoming=None, own_control=False):
    leaves = range(sum(isinstance(arg, torch.Tensor) for arg in args))
    wanted = () if incoming is None else leaves
    trial = Trial("pytorch", name, lookup("pytorch", name), Arguments(list(args)), 0, (), leaves, wanted, [incoming])
    return Comparison(Bench(trial), "budget", own_control)


@given(st.sampled_from(DTYPES), st.sampled_from(KINDS), st.integers(-12, 12), st.integers(0, 300))
def test_a_correctly_rounded_result_passes(dtype, kind, exponent, count):
    bench = normal(count) * 10.0**exponent
    assert status(bench.to(dtype), bench, kind) is Status.PASS


@pytest.mark.parametrize("own_control", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["Tensor.t", "Functional.gelu", "Functional.log_softmax", "Torch.sum", "Torch.matmul"])
def test_zeroed_half_zeroed_and_negated_outputs_fail_across_magnitudes(name, axis, dtype, own_control):
    reach = 2 if dtype == torch.float16 else 8
    x = (normal(32, 32) * torch.logspace(-reach, reach, 32).unsqueeze(axis)).to(dtype)
    others = {"Functional.log_softmax": [-1], "Torch.sum": [axis], "Torch.matmul": [normal(32, 32, seed=1).to(dtype)]}
    args = [x, *others.get(name, [])]
    judge = judge_of(name, *(args[::-1] if name == "Torch.matmul" and axis == 0 else args), own_control=own_control)
    right = judge.bench.exact.outputs[0].to(dtype)
    assert judge.observe_forward(Outcome([right])).status is Status.PASS
    smaller_half = right.abs() <= right.abs().median()
    for wrong in (torch.zeros_like(right), right.masked_fill(smaller_half, 0), -right):
        assert judge.observe_forward(Outcome([wrong])).status.is_finding


def test_a_control_that_is_far_off_excuses_nothing():
    bench = normal(100)
    wrong = (bench * 1.2).float()
    for kind in KINDS[1:]:
        assert status(wrong, bench, kind, control=wrong) is Status.ERROR


def test_a_sum_that_cancels_to_noise_raises_no_alarm():
    half = normal(50_000).float()
    x = torch.cat([half, -half])
    judge = judge_of("Torch.sum", x)
    assert judge.observe_forward(Outcome([x.view(-1, 100).flip(0).sum(0).sum() + 1e-5])).status is Status.PASS
    assert judge.observe_forward(Outcome([torch.tensor(0.5)])).status is Status.ERROR


def test_the_gradient_of_a_maximum_may_go_to_any_tied_input():
    x = torch.tensor([[3.0, 3.0, 1.0]])
    judge = judge_of("Torch.amax", x, 1, incoming=torch.tensor([2.0]))
    assert judge.observe_backward(Outcome([x[:, 0]], [torch.tensor([[0.0, 2.0, 0.0]])])).status is Status.PASS
    assert judge.observe_backward(Outcome([x[:, 0]], [torch.tensor([[0.0, 0.0, 2.0]])])).status is Status.ERROR
    assert judge.observe_backward(Outcome([x[:, 0]], [torch.tensor([[2.0, 2.0, 0.0]])])).status is Status.ERROR


@pytest.mark.parametrize("standard", ["budget", "msprobe mindspore", "msprobe pytorch", "L0"])
@pytest.mark.parametrize(
    ("tested", "bench", "expected"),
    [
        (math.nan, math.nan, Status.PASS),
        (-math.inf, -math.inf, Status.PASS),
        (math.inf, 1e5, Status.PASS),
        (math.inf, -math.inf, Status.ERROR),
        (math.inf, math.nan, Status.ERROR),
        (65504, 1e5, Status.ERROR),
        (math.inf, 3e4, Status.ERROR),
        (1, math.nan, Status.ERROR),
        (math.nan, 1, Status.ERROR),
    ],
)
def test_non_finite_values_must_match_the_rounded_bench(tested, bench, expected, standard):
    sides = torch.tensor([1, tested], dtype=torch.float16), torch.tensor([1.0, bench])
    assert status(*sides, standard=standard) is expected


def test_a_stray_nan_does_not_leave_perfect_metrics():
    metrics = score_output(
        0, torch.tensor([1, math.nan]), [Expectation(torch.ones(2).double(), Kind.POINTWISE)]
    ).metrics
    assert math.isnan(metrics.cosine)
    assert metrics.max_abs_error == math.inf


def test_lower_precision_is_a_warning_and_one_gross_element_an_error():
    bench = normal(64, 64)
    assert status(bench.half().float(), bench, Kind.SUMMING) is Status.WARNING
    wrong = bench.float()
    wrong[3, 5] += 0.5
    score = score_output(0, wrong, [Expectation(bench, Kind.SUMMING)])
    assert score.status is Status.ERROR
    assert score.message.startswith("1 of 4096 elements are wrong; the worst, at [3, 5]")


def test_large_integers_are_compared_exactly():
    assert status(torch.tensor([2**60 + 1]), torch.tensor([2**60]), Kind.EXACT) is Status.ERROR


@pytest.mark.parametrize(("noise", "passing"), [(1.1, "L0 L1 L2"), (1.35, "L0 L1"), (1.8, "L0"), (3, "")])
def test_levels_limit_the_ratio_to_the_controls_error(noise, passing):
    bench, error = normal(4000).abs() + 1, normal(4000, seed=1) * 1e-3
    tested, control = (bench + error * noise).float(), (bench + error).float()
    levels = [
        name for name in ("L0", "L1", "L2") if status(tested, bench, standard=name, control=control) is Status.PASS
    ]
    assert levels == passing.split()


def test_msprobes_rules():
    bench = normal(1000).abs() + 100
    assert status((bench * 1e-6 * 1.5).float(), bench * 1e-6, standard="msprobe mindspore") is Status.PASS
    assert status((bench + 0.002).float(), bench, standard="msprobe mindspore") is Status.ERROR
    assert status(bench.bfloat16(), bench, standard="msprobe mindspore") is Status.PASS
    by_error = [status((bench * (1 + e)).float(), bench, standard="msprobe pytorch") for e in (5e-5, 5e-4, 5e-3)]
    assert by_error == [Status.PASS, Status.WARNING, Status.ERROR]


@pytest.mark.parametrize("shape", [(1000,), (37, 29), (2, 700)])
def test_metrics_do_not_depend_on_the_blocks(shape, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 64)
    bench = normal(*shape)
    tested = (bench + normal(*shape, seed=1) / 100).float()
    error, metrics = (tested - bench).abs(), measure(tested, bench)
    assert metrics.cosine == pytest.approx(
        torch.cosine_similarity(tested.double().flatten(), bench.flatten(), 0).item()
    )
    assert metrics.max_abs_error == pytest.approx(error.max().item())
    assert metrics.max_relative_error == pytest.approx((error / bench.abs()).max().item())
    assert metrics.rms_error == pytest.approx(error.square().mean().sqrt().item())


def test_injected_faults_are_caught_without_false_alarms():
    tally = inject(synthetic(((19, 67),), seed=1), seed=1)
    assert tally.faulty > 1000 and tally.false_alarms == []
    # A scale of 1.000015 is within what float32 scores of this size allow the queries' gradient.
    known = "Functional.scaled_dot_product_attention torch.float32 (19, 67) uneven rows, result 1, scaled: "
    assert set(tally.missed) <= {known}


def test_a_result_that_is_zero_for_any_input_may_hold_rounding_noise():
    x = torch.tensor([[1.5], [-2.5]])
    judge = judge_of("Functional.softmax", x, 1, incoming=torch.ones(2, 1))
    assert judge.observe_backward(Outcome([torch.ones(2, 1)], [torch.full((2, 1), 1e-7)])).status is Status.PASS
    assert judge.observe_backward(Outcome([torch.ones(2, 1)], [torch.full((2, 1), 1e-3)])).status is Status.ERROR
