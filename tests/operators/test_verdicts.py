"""What the judge makes of right and wrong results of Ascend's fused operators."""

from dataclasses import replace

import pytest
import torch

from bench_functions.catalogue import lookup
from bench_functions.trees import leaves, map_leaves
from checker.devices.base import Placement
from checker.dump.model import TensorSpec
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Comparison
from checker.judge.confirm import JudgeTask
from checker.judge.session import Session
from checker.judge.trial import build_trials
from checker.judge.verdict import decide
from checker.options import Options
from checker.records import SkipReason, Status
from tests.catalogue.samples import cases_in_memory
from tests.operators.calls import BF16, all_calls, call, framework_of, ints, longs, x

EVERY_CALL = [(name, number) for name, calls in all_calls().items() for number in range(len(calls))]


@pytest.fixture
def case_of():
    with cases_in_memory() as make:
        yield lambda name, arguments, outputs: make(framework_of(name), name, arguments, outputs, [], [])


@pytest.fixture
def judge(case_of):
    def run(name, arguments, outputs):
        task = JudgeTask(case_of(name, arguments, outputs), Options(), None)
        return decide(task.run(Session(task, None)), False)

    return run


def outputs_of(name, arguments):
    return leaves(lookup(framework_of(name), name).reference(*arguments.args, **arguments.kwargs))


@pytest.mark.parametrize(("name", "number"), EVERY_CALL)
def test_a_right_record_passes_and_each_output_that_is_shifted_fails(name, number, judge):
    arguments = all_calls()[name][number]
    outputs = outputs_of(name, arguments)
    right = judge(name, arguments, outputs)
    assert right.status is Status.PASS, right.forward.message
    for at in (score.index for score in right.forward.scores):
        y = outputs[at]
        bits = y.contiguous().view(torch.uint8) if y.dtype.itemsize == 1 else y
        wrong = (bits.roll(1) if bits.unique().numel() > 1 else bits + 1).view(y.dtype)
        assert judge(name, arguments, [*outputs[:at], wrong, *outputs[at + 1 :]]).status.is_finding, f"output {at}"


@pytest.mark.parametrize(("name", "number"), EVERY_CALL)
def test_statistics_become_a_valid_call(name, number, case_of):
    arguments = all_calls()[name][number]
    case, tensors = case_of(name, arguments, outputs_of(name, arguments)), iter(arguments.tensors)

    def statistics(spec):
        if not isinstance(spec, TensorSpec):
            return spec
        values = next(tensors).double().nan_to_num(0, 1, -1)
        found = {"min": values.min(), "max": values.max(), "mean": values.mean(), "norm": values.norm()}
        return replace(spec, data_name=None, **{key: float(value) for key, value in found.items()})

    case.call.args, case.call.kwargs = map_leaves(statistics, (case.call.args, case.call.kwargs))
    for seed in range(3):
        trial = next(build_trials(replace(case, seed=seed, replay=True, all_real=False), "npu"))[0]
        assert not trial.uncast
        comparison = Comparison(Bench(trial), "budget")
        honest = comparison.bench.native.outputs
        assert [y.shape for y in honest if y is not None] == [y.shape for y in trial.recorded]
        assert comparison.observe_forward(Outcome(honest)).status is Status.PASS
        judged = [y.double() for y in comparison.forms(comparison.bench.first) if y is not None]
        assert all(y.isfinite().all() for y in judged) or name == "NPU.npu_top_k_top_p"
        assert judged[0].any()


def quantise(values, rounding=torch.round, scale=1.0):
    return rounding(values * scale).clamp(-128, 127).to(torch.int8)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (quantise, Status.PASS),
        (lambda values: quantise(values.half()), Status.PASS),
        (lambda values: quantise(values, lambda v: (v + 0.5).floor()), Status.PASS),
        (lambda values: quantise(values, torch.trunc), Status.ERROR),
        (lambda values: quantise(values, torch.floor), Status.ERROR),
        (lambda values: quantise(values, scale=128 / 127), Status.ERROR),
        (lambda values: quantise(values, scale=1.003), Status.ERROR),
        (lambda values: quantise(values.bfloat16()), Status.ERROR),
        (lambda values: quantise(values + 0.1), Status.ERROR),
    ],
)
def test_an_integer_may_fall_either_side_of_a_rounding_and_of_nothing_else(dtype, kernel, status, judge):
    torch.manual_seed(0)
    tokens = x(32, 512, dtype=dtype)
    scales = tokens.float().abs().amax(1) / 127
    outputs = [kernel(tokens.float() / scales[:, None]), scales]
    assert judge("NPU.npu_dynamic_quant", call(tokens), outputs).status is status


@pytest.mark.parametrize(
    ("value", "right", "wrong"),
    [(2.5, [2, 3], [1, 4]), (2.49, [2], [3]), (99.45, [99, 100], [98]), (500, [127], [126, -12])],
)
def test_one_integer_of_many_is_held_to_the_rule(value, right, wrong, judge):
    tokens = torch.ones(64, 64)
    tokens[9, 9] = value
    for level in right + wrong:
        levels = torch.ones(64, 64, dtype=torch.int8)
        levels[9, 9] = level
        result = judge("NPU.npu_quantize", call(tokens, torch.ones(64), None, torch.qint8, -1), [levels])
        assert result.status is (Status.PASS if level in right else Status.ERROR)


def test_a_float8_value_may_not_be_one_step_off(judge):
    name = "NPU.npu_dynamic_mx_quant"
    values, scales = outputs_of(name, arguments := all_calls()[name][0])
    values.view(torch.uint8)[5, 90] ^= 1
    assert judge(name, arguments, [values, scales]).status is Status.ERROR


@pytest.mark.parametrize(
    ("experts", "status"),
    [
        ((0, 1), Status.PASS),
        ((2, 3), Status.PASS),
        ((0, 2), Status.ERROR),
        ((0, 0), Status.ERROR),
        ((4, 5), Status.ERROR),
    ],
)
def test_groups_of_experts_that_tie_are_equally_right(experts, status, judge):
    """One group is kept. Those of experts 0 and 2 tie."""
    logits = torch.tensor([[3.0, 1.0, 3.0, 2.0, 2.5, 2.5]])
    weights = logits.softmax(1)[:, experts]
    outputs = [weights, ints(experts), logits]
    assert judge("NPU.npu_moe_gating_top_k", call(logits, 2, group_count=3), outputs).status is status


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ((0, 1), Status.PASS),
        ((2, 0), Status.PASS),
        ((1, 2), Status.ERROR),
        ((0, 3), Status.ERROR),
        ((0, -1), Status.ERROR),
        ((0, 0), Status.ERROR),
    ],
)
def test_the_indexer_may_pick_any_key_that_ties_and_in_any_order(keys, status, judge):
    one, scores = torch.ones(1, 1, 1, 1), torch.tensor([4.0, 2.0, 2.001, 1.9]).view(1, 4, 1, 1)
    outputs = [ints([[keys]]), torch.empty(0)]
    assert judge("NPU.npu_lightning_indexer", call(one, scores, one[0], sparse_count=2), outputs).status is status


def test_a_slot_that_is_written_twice_may_hold_either_row(judge):
    rows, cache = x(3, 1, 8), x(2, 4, 1, 8)
    for winner in (0, 2):
        written = cache.clone()
        written[0, 0], written[1, 1] = rows[winner], rows[1]
        arguments = call(rows, longs(0, 5, 0), key_cache=cache)
        assert judge("NPU.npu_scatter_pa_cache", arguments, [written]).status is Status.PASS


def test_rows_after_the_last_group_may_hold_anything(judge):
    name = "NPU.npu_grouped_matmul_swiglu_quant_v2"
    values, scales = outputs_of(name, arguments := all_calls()[name][0])
    values[5], scales[5] = 99, torch.nan
    assert judge(name, arguments, [values, scales]).status is Status.PASS


def test_a_record_without_the_updated_arguments_says_so(judge):
    """As msprobe's are."""
    name = "NPU.npu_recurrent_gated_delta_rule"
    output, _ = outputs_of(name, arguments := all_calls()[name][0])
    result = judge(name, arguments, [output])
    assert result.status is Status.PASS and "does not hold what the call wrote" in result.notes[0]
    assert judge(name, arguments, [-output]).status is Status.ERROR
    for name, outputs in {"Primitive.ReshapeAndCache": [x(3, 32)], "MindSpeed.npu_matmul_add_fp32": [None]}.items():
        assert judge(name, all_calls()[name][0], outputs).forward.skip_reason is SkipReason.NEEDS_REPLAY


def test_int4_is_told_from_a_record_that_lost_its_dtype(judge):
    """msprobe's record gives the output's dtype in its place."""
    tokens = x(4, 64)
    outputs = outputs_of("NPU.npu_dynamic_quant", call(tokens, dst_type=torch.quint4x2))
    assert judge("NPU.npu_dynamic_quant", call(tokens, dst_type=torch.int32), outputs).status is Status.PASS


@pytest.mark.parametrize("number", [5, 6])
def test_a_weight_that_is_packed_along_the_sum_reaches_the_device_transposed(number, case_of):
    arguments = all_calls()["NPU.npu_quant_matmul"][number]
    case = case_of("NPU.npu_quant_matmul", arguments, outputs_of("NPU.npu_quant_matmul", arguments))
    assert next(build_trials(case, "npu"))[0].arguments.args[1].stride() == arguments.args[1].stride()


def test_lengths_stay_on_the_host_and_weights_get_their_format(case_of):
    def placements(name):
        arguments = all_calls()[name][0]
        return next(build_trials(case_of(name, arguments, outputs_of(name, arguments)), "npu"))[0].placements

    assert placements("NPU._npu_paged_attention") == {4: Placement(on_host=True)}
    assert placements("NPU.npu_mla_prolog_v3") == dict.fromkeys((1, 2, 4), Placement(npu_format=29))


@pytest.mark.parametrize("name", ["MindSpeed.npu_matmul_add_fp32", "NPU._npu_matmul_add_fp32"])
def test_a_small_product_that_is_not_added_to_a_large_gradient_is_an_error(name, judge):
    arguments = call(x(16, 8) / 1000, x(16, 8) / 1000, torch.randn(8, 8) + 3)
    assert judge(name, arguments, outputs_of(name, arguments)).status is Status.PASS
    assert judge(name, arguments, [arguments.args[2]]).status is Status.ERROR


def test_dropout_with_a_mask_is_held_to_its_rate(judge):
    ones, mask = torch.ones(64, 64), torch.zeros(512, dtype=torch.uint8)
    torch.manual_seed(0)
    for rate, status in ((0.1, Status.PASS), (0.2, Status.ERROR)):
        outputs = [(torch.rand(64, 64) > rate) / 0.9, mask]
        assert judge("Primitive.DropoutExt", call(ones, 0.1, longs(1), longs(0)), outputs).status is status
