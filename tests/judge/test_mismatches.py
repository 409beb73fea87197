"""Every way in which a mismatch could end as `pass` or `SKIP`."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from checker import check
from checker.dump.reader import read_dump
from checker.judge.confirm import JudgeTask
from checker.judge.session import Session
from checker.judge.verdict import LAYOUT_CAUSE, decide
from checker.options import Options
from checker.plan.merging import plan_cases
from checker.records import Failure, SkipReason, Status
from tests.dumps import call, tensor, write_dump
from tests.judge.test_isolation import KERNELS, PLANTED, planted

RANDOM = np.random.default_rng(0)
IMAGE, WEIGHT = RANDOM.normal(size=(2, 4, 12, 12)).astype("f"), RANDOM.normal(size=(6, 4, 3, 3)).astype("f")
ROWS, ONES = (RANDOM.normal(size=(8, 64)) * np.logspace(-2, 0, 8)[:, None]).astype("f"), np.ones(64, "f")


def run(function, *arrays, **options):
    return function(*map(torch.from_numpy, arrays), **options).numpy()


def with_tile(array, value):
    array = array.copy()
    array[0, 0, :2] = value
    return array


CONVOLVED, POOLED = run(functional.conv2d, IMAGE, WEIGHT, padding=1), run(functional.max_pool2d, IMAGE, kernel_size=2)


@pytest.mark.parametrize(
    ("name", "inputs", "output", "status"),
    [
        ("Conv2D", [IMAGE, WEIGHT], CONVOLVED, "pass"),
        ("Conv2D", [IMAGE, WEIGHT], run(functional.conv2d, np.pad(IMAGE, [(0, 0)] * 2 + [(2, 0)] * 2), WEIGHT), "pass"),
        ("Conv2D", [IMAGE, WEIGHT], CONVOLVED * np.nan, "error"),
        ("Conv2D", [IMAGE, WEIGHT], CONVOLVED * 0, "error"),
        ("Conv2D", [IMAGE, WEIGHT], with_tile(CONVOLVED, 3), "error"),
        ("Conv2D", [IMAGE, WEIGHT], CONVOLVED[::-1].copy(), "warning"),
        ("MaxPool", [IMAGE], POOLED * 1e6, "error"),
        ("MaxPool", [IMAGE], with_tile(POOLED, 0.123), "error"),
        ("MaxPool", [IMAGE], run(functional.max_pool2d, IMAGE, kernel_size=6, stride=3), "pass"),
        ("Tril", [ROWS], np.tril(ROWS, 17), "pass"),
    ],
)
def test_a_primitive_without_its_attributes(judged, name, inputs, output, status):
    (result,) = judged(call(f"Primitive.p.{name}.0", inputs, [output])).values()
    assert result.status == status


@pytest.mark.parametrize(
    ("epsilon", "status"), [(1e-12, "pass"), (3e-5, "pass"), (1.001e-5, "pass"), (2.0**-23, "pass"), (0.3, "warning")]
)
def test_a_norms_epsilon_is_fitted(judged, epsilon, status):
    mean, variance = ROWS.mean(-1, keepdims=True), ROWS.var(-1, keepdims=True)
    y = run(functional.layer_norm, ROWS, normalized_shape=[64], eps=epsilon)
    factor = ((ROWS.astype("d") ** 2).mean(-1, keepdims=True) + epsilon) ** -0.5
    results = judged(
        call("Primitive.p.LayerNorm.0", [ROWS, ONES, ONES * 0], [y, mean, variance]),
        call("Primitive.p.RmsNorm.0", [ROWS, ONES], [(ROWS * factor).astype("f"), factor.astype("f")]),
        call("Primitive.p.LayerNorm.1", [ROWS, ONES, ONES * 0], [y * 0, mean, variance]),
        call("Primitive.p.LayerNorm.2", [ROWS, ONES, ONES * 0], [y, mean[::-1].copy(), variance]),
    )
    assert [result.status for result in results.values()] == [status, status, "error", "error"]


def test_a_primitives_gradients_are_held_to_their_shapes_and_an_open_order_is_named(judged):
    x, y = ROWS, ROWS[::-1].copy()
    swapped, misshapen = judged(
        call("Primitive.p.Sub.0", [x, y], [x - y], grads=[x], gradients=[-x, x]),
        call("Primitive.p.Sub.1", [x, y], [x - y], grads=[x], gradients=[x, -x[:3]]),
    ).values()
    assert (swapped.status, "no fixed order" in str(swapped.notes)) == (Status.PASS, True)
    assert (misshapen.backward.status, misshapen.backward.symptom.failure) == (Status.ERROR, Failure.SHAPE)


def test_the_dumped_dtype_argument_decides_a_cast(judged):
    half = {"type": "mindspore.dtype", "value": "Float16"}
    outputs = ROWS.astype("e"), ROWS.astype("i"), ROWS
    results = judged(*(call(f"Tensor.astype.{n}", [ROWS, half], [y]) for n, y in enumerate(outputs)))
    assert [result.status for result in results.values()] == ["pass", "error", "error"]


def test_a_gradient_where_the_reference_has_none_must_be_zero(judged):
    calls = (
        call(f"Tensor.type_as.{n}", [ROWS, ROWS + 1], [ROWS], grads=[ROWS], gradients=[ROWS, ROWS * n]) for n in (0, 1)
    )
    assert [result.backward.status for result in judged(*calls).values()] == ["pass", "error"]


def test_ties_are_pooled_only_among_the_inputs_of_one_output(judged):
    x, incoming = np.ones((3, 4), "f"), np.array([1, 2, 3], "f")
    own_rows, first_row = np.eye(3, 4, dtype="f") * incoming[:, None], np.zeros((3, 4), "f")
    first_row[0, :3] = incoming
    image, windows, one_window = np.ones((1, 1, 2, 4), "f"), np.zeros((1, 1, 2, 4), "f"), np.zeros((1, 1, 2, 4), "f")
    windows[0, 0, 1, 1::2] = one_window[0, 0, 1, :2] = 1
    pooled = image[..., :1, :2].copy()
    results = judged(
        *(
            call(f"Mint.amax.{n}", [x, 1], [x[:, 0].copy()], grads=[incoming], gradients=[g])
            for n, g in enumerate([own_rows, first_row])
        ),
        *(
            call(f"MintFunctional.max_pool2d.{n}", [image, 2], [pooled], grads=[pooled], gradients=[g])
            for n, g in enumerate([windows, one_window])
        ),
    )
    assert [result.backward.status for result in results.values()] == ["pass", "error"] * 2


def test_a_lost_reduce_operator_is_named(pool, tmp_path):
    for rank in (0, 1):
        write_dump(tmp_path / f"step0/rank{rank}", call("Primitive.p.AllReduce.0", [ROWS[rank]], [ROWS[:2].max(0)]))
    assert "read as max" in str(check(tmp_path, tmp_path / "out", pool=pool).rows[0].result.notes)


def test_a_cpus_quirk_does_not_clear_a_record_from_an_unknown_device(judged):
    (result,) = judged(call("Tensor.std.0", [ROWS], [ROWS.std(1)], kwargs={"dim": 1})).values()
    assert (result.status, "correction is 0" in result.forward.message) == (Status.WARNING, True)


def alone(tmp_path, *calls, **settings):
    """In workers of their own, which hold no state from other tests."""
    dump = write_dump(tmp_path / "dump", *calls, framework="pytorch")
    rows = check(dump, tmp_path / "out", references=KERNELS, device="cpu", **settings).rows
    return {row.name: row.result for row in rows}


def test_a_finding_stands_and_names_the_call_that_it_needs(tmp_path):
    results = alone(tmp_path, planted("spoils", shape=(9, 99)), planted("spoiled"), workers=1)
    spoiled = results["Planted.spoiled.0"]
    assert spoiled.status is Status.ERROR
    assert spoiled.forward.message.endswith("only after Planted.spoils.0")


def test_races_and_stale_state_show_in_a_dump_of_statistics(tmp_path):
    results = alone(
        tmp_path,
        *(planted("sometimes", number=n) for n in range(20)),
        planted("stale_row"),
        *(planted("cached_plan", factor, number=n) for n, factor in enumerate((0.5, 0.125))),
        workers=2,
    )
    race = results["Planted.sometimes.0"]
    assert race.status is Status.ERROR and " launches" in race.forward.message
    assert LAYOUT_CAUSE not in [score.cause for score in race.forward.scores]
    assert race.forward.symptom.intermittent
    assert results["Planted.stale_row.0"].status is Status.ERROR
    assert results["Planted.cached_plan.0"].status is Status.PASS
    assert results["Planted.cached_plan.1"].forward.message.endswith("only after Planted.cached_plan.0")


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("faults_when_strided", Failure.RAISED),
        ("refuses_strides", None),
        ("corrupts", Failure.CRASHED),
        ("resizes_input", Failure.CHANGED_INPUT),
        ("writes_past_input", Failure.OVERRUN),
        ("writes_past_output", Failure.OVERRUN),
        ("ignores_channels_last", Failure.VALUES),
        ("ignores_gaps_", Failure.OVERRUN),
        ("right_", None),
    ],
)
def test_planted_kernels(judged, name, failure):
    (result,) = judged(planted(name, shape=(2, 3, 4, 5)), **PLANTED).values()
    assert result.status is (Status.ERROR if failure else Status.PASS)
    assert (result.forward.symptom and result.forward.symptom.failure) is failure


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("aicore exception: the address is in a mode which is not supported on this device", "error"),
        ("the tiling mode is not supported", "error"),
        ("EZ1001: Tensor self not implemented for DT_DOUBLE, should be in dtype support list", "SKIP"),
        ("\"exp_cpu\" not implemented for 'Half'", "SKIP"),
    ],
)
def test_only_a_known_refusal_is_a_skip(judged, message, status):
    (result,) = judged(planted("raising", message), **PLANTED).values()
    assert result.status == status


def test_a_probes_values_may_have_alternatives_of_their_own(judged):
    results = judged(planted("gelu_limit"), planted("gelu_wrong"), probe="values", **PLANTED)
    assert [result.status for result in results.values()] == ["pass", "warning"]


def test_updated_state_is_judged(judged):
    total = tensor([3], dtype="torch.float32")
    results = judged(planted("right_state", total), planted("wrong_state", total), **PLANTED)
    assert [result.status for result in results.values()] == ["pass", "error"]


def test_two_calls_must_not_draw_the_same_mask(judged):
    same, new = judged(planted("same_mask", 0.25), planted("new_mask", 0.25), **PLANTED).values()
    assert (same.forward.symptom.failure, new.status) == (Failure.SAME_DRAW, Status.PASS)


def test_the_narrowest_of_the_merged_calls_is_tried(judged):
    wide, narrow = (tensor([8, 64], *bounds, dtype="torch.float32") for bounds in ((1, 9), (8.97, 9.03)))
    calls = [call(f"Planted.one_pass_norm.{n}", [x], [x]) for n, x in enumerate((wide, narrow))]
    assert judged(calls[0], **PLANTED)["Planted.one_pass_norm.0"].status is Status.PASS
    assert judged(*calls, **PLANTED)["Planted.one_pass_norm.0"].forward.message.startswith("with the narrowest")


@pytest.mark.parametrize(
    ("broken", "output", "status"),
    [("likely_cause", ROWS, Status.ERROR), ("draw_picture", ROWS, Status.ERROR), ("assess", -ROWS, Status.SKIP)],
)
def test_an_error_of_ours_erases_nothing(tmp_path, monkeypatch, broken, output, status):
    monkeypatch.setattr(f"checker.scoring.score.{broken}", lambda *_, **__: 1 / 0)
    (case,) = plan_cases([read_dump(write_dump(tmp_path, call("Mint.neg.0", [ROWS], [output])))], Options()).cases
    task = JudgeTask(case, Options(), None)
    verdict = decide(task.run(Session(task, None)), False).forward
    assert (verdict.status, "ZeroDivisionError" in verdict.message) == (status, True)
    assert verdict.skip_reason in (None, SkipReason.INTERNAL)
