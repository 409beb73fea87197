"""MindSpore's `jit` functions, optimizers and GRAPH_MODE, from a recording to its verdicts."""

from collections import Counter

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import checker
from checker.dump.files import tensor_path
from checker.dump.reader import read_dump
from checker.records import Status
from checker.reports.summary import summarise

pytestmark = pytest.mark.filterwarnings("ignore:apicheck runs compiled")


def random(*shape):
    return ms.Tensor(np.random.default_rng(shape).normal(size=shape), ms.float32)


def recording(folder, **options):
    return checker.record(folder / "dump", framework="mindspore", task="tensor", **options)


def judged(folder, pool, **options):
    return checker.check(folder / "dump", folder / "results", pool=pool, **options)


def not_passed(run):
    return Counter((row.api, row.result.status.value) for row in run.rows if row.result.status is not Status.PASS)


@pytest.mark.parametrize("capture_mode", ["ast", "trace", "bytecode"])
def test_the_calls_inside_jit_are_judged_and_the_recording_warns_of_rounding(capture_mode, tmp_path, pool):
    activate = ms.jit(lambda x: ops.relu6(x), capture_mode=capture_mode)
    with pytest.warns(UserWarning, match="round differently"), recording(tmp_path):
        activate(ms.Tensor([np.nan, 1.0] * 8, ms.float32))  # the CPU's kernel turns NaN into 0
    assert not_passed(judged(tmp_path, pool)) == {("Functional.relu6", "error"): 1}


@ms.jit
def doubled_sine(x):
    return ops.sin(x) * 2


def test_code_that_stays_compiled_counts_against_coverage(tmp_path, pool):
    with recording(tmp_path, keep_compiled=True):
        doubled_sine(random(3).exp())
    run = judged(tmp_path, pool)
    assert not_passed(run) == {("Jit.doubled_sine", "SKIP"): 1}
    assert "keep_compiled" in run.rows[1].result.forward.message
    assert summarise(run).coverage == 0.5


def test_what_only_the_compiler_can_do_still_runs(tmp_path):
    x = random(2, 3)
    with recording(tmp_path):
        mapped = ms.vmap(ops.sin)(x)
    np.testing.assert_allclose(mapped.asnumpy(), np.sin(x.asnumpy()), rtol=1e-6)


@pytest.mark.parametrize("keep_compiled", [False, True])
def test_graph_mode_trains_as_it_does_unrecorded(keep_compiled, tmp_path, pool):
    def train():
        net = nn.Dense(4, 3, random(3, 4), "zeros")
        model = ms.train.Model(net, nn.MSELoss(), nn.Momentum(net.trainable_params(), 0.1, 0.9))
        data = ms.dataset.NumpySlicesDataset((random(4, 4).asnumpy(), random(4, 3).asnumpy()), shuffle=False)
        model.train(1, data.batch(2))
        return net.weight.asnumpy()

    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        with recording(tmp_path, keep_compiled=keep_compiled):
            weight = train()
        assert ms.get_context("mode") == ms.GRAPH_MODE
        np.testing.assert_allclose(weight, train(), rtol=1e-5)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    run = judged(tmp_path, pool)
    assert not_passed(run) == ({("Jit.TrainOneStepCell", "SKIP"): 2} if keep_compiled else {})
    if not keep_compiled:
        assert Counter(row.api for row in run.rows)["Primitive.ApplyMomentum"] == 4
        assert any(row.result.backward for row in run.rows)


OPTIMIZERS = {
    "Adam": nn.Adam,
    "AdamWeightDecay": nn.AdamWeightDecay,
    "ApplyAdaMax": nn.AdaMax,
    "ApplyAdadelta": nn.Adadelta,
    "ApplyAdagrad": nn.Adagrad,
    "ApplyAdamWithAmsgradV2": lambda weights: nn.Adam(weights, use_amsgrad=True),
    "ApplyCenteredRMSProp": lambda weights: nn.RMSProp(weights, centered=True, momentum=0.5),
    "ApplyFtrl": lambda weights: nn.FTRL(weights, l2=0.2),
    "ApplyMomentum": lambda weights: nn.Momentum(weights, 0.1, 0.9),
    "ApplyProximalAdagrad": lambda weights: nn.ProximalAdagrad(weights, learning_rate=0.1, l1=0.1, l2=0.2),
    "ApplyRMSProp": nn.RMSProp,
    "SGD": lambda weights: nn.SGD(weights, 0.1, 0.9, nesterov=True),
}


def two_steps(make_optimizer):
    weight = ms.Parameter(random(8, 16), name="weight")
    optimizer = make_optimizer([weight])
    for rows in (9, 10):
        optimizer((ms.Tensor(random(rows, 16).asnumpy()[:8]),))
    return weight.asnumpy().tobytes()


@pytest.mark.filterwarnings("error:apicheck runs compiled")
def test_optimizers_keep_their_bits_and_are_judged_on_all_their_state(tmp_path, pool):
    with recording(tmp_path) as recorded:
        weights = [two_steps(optimizer) for optimizer in OPTIMIZERS.values()]
    assert weights == [two_steps(optimizer) for optimizer in OPTIMIZERS.values()]
    assert not_passed(judged(tmp_path, pool)) == {}

    kernels, dump = [f"Primitive.{name}" for name in OPTIMIZERS], read_dump(recorded.dumps[0])
    assert not_passed(judged(tmp_path, pool, replay=True, include=kernels)).keys() == {
        (call.api, "SKIP") for call in dump.calls if call.api not in kernels
    }
    for call in dump.calls:
        if call.api in kernels:  # the second tensor of its state misses the update
            stale = call.args[3 if call.api == "Primitive.SGD" else 1]
            np.save(tensor_path(dump.path.parent, call.outputs[1]), np.load(tensor_path(dump.path.parent, stale)))
    assert not_passed(judged(tmp_path, pool)) == {(kernel, "error"): 2 for kernel in kernels}


def test_the_faults_of_the_cpus_optimizers_are_found(tmp_path, pool):
    with recording(tmp_path):
        two_steps(lambda weights: nn.Momentum(weights, 0.1, 0.9, use_nesterov=True))
        two_steps(lambda weights: nn.FTRL(weights, l1=10.0))
    expected = {("Primitive.ApplyMomentum", "error"): 2, ("Primitive.ApplyFtrl", "error"): 2}
    assert not_passed(judged(tmp_path, pool)) == expected


def test_a_cell_in_half_precision_overrides_the_dtype_that_is_asked_for(tmp_path, pool):
    class Asking(nn.Cell):
        def construct(self, x):
            scaled = x * ops.fill(ms.float32, x.shape, 0.9) + ops.full_like(x, 0.3, dtype=ms.float32)
            return ops.cumsum(scaled, 1, ms.float32)

    with recording(tmp_path) as recorded:
        ms.amp.auto_mixed_precision(Asking(), "O2")(random(2, 3))
    run = judged(tmp_path, pool)
    assert not_passed(run) == {}
    assert {"Functional.fill", "Primitive.MixedPrecisionCast"} <= {row.api for row in run.rows}

    dump = read_dump(recorded.dumps[0])
    filled = next(call for call in dump.calls if call.api == "Functional.fill").outputs[0]
    np.save(tensor_path(dump.path.parent, filled), np.full((2, 3), 0.901, np.float16))
    assert not_passed(judged(tmp_path, pool)) == {("Functional.fill", "error"): 1}


def test_compiled_steps_go_on_as_before_after_a_recorded_one(tmp_path):
    def trained(recorded_step):
        weight = ms.Parameter(ms.Tensor([1.0, 2.0]), name=f"weight{recorded_step}")
        model, optimizer = nn.Cell(), nn.Adam([weight], 0.1)
        model.weight = weight
        with checker.record(tmp_path, model, steps=recorded_step):
            for step in range(4):
                optimizer((ms.Tensor([1.0 + step, -2.0]),))
        return [*weight.asnumpy(), optimizer.beta1_power.item()]

    with pytest.warns(match="only steps 0 to 3 ran"):
        expected = trained(9)
    assert trained(1) == expected
    assert expected[-1] == pytest.approx(0.9**4)
