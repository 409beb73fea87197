import math
from functools import partial

import numpy as np
import pytest
import torch

from bench_functions.api import Arguments, Recorded
from bench_functions.catalogue import lookup
from checker.devices.autograd import TorchExecution
from checker.devices.base import writes_arguments
from checker.dump.reader import read_dump
from checker.errors import InputError
from checker.judge.confirm import JudgeTask
from checker.judge.mixed_precision import implicit_cast
from checker.judge.session import Session
from checker.judge.verdict import decide
from checker.options import Options
from checker.plan.merging import plan_cases
from checker.records import Environment, SkipReason, Status
from tests.dumps import call, tensor, write_dump

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


def statuses(result):
    return [verdict.status.value for verdict in result.verdicts.values()]


def test_recorded_outputs_and_gradients_are_judged_without_a_device(judged):
    wrong_gradient = call("Mint.mul.0", [X, X + 1], [X * (X + 1)], grads=[X], gradients=[X * X, X * (X + 1)])
    results = judged(call("Mint.exp.0", [X], [np.exp(X)]), call("Mint.exp.1", [X], [np.exp(X) + 0.1]), wrong_gradient)
    assert [statuses(result) for result in results.values()] == [["pass"], ["error"], ["pass", "error"]]
    assert not any(result.replayed for result in results.values())


def test_replay_runs_the_device_in_place_of_the_record(judged):
    (result,) = judged(call("Mint.exp.0", [X], [np.exp(X) + 0.1]), replay=True).values()
    assert (result.status, result.replayed) == (Status.PASS, True)


@pytest.mark.parametrize("name", ["gone.npy", "../../dump.json", "/etc/hostname"])
def test_a_missing_tensor_file_is_never_replaced_by_made_up_values(judged, name):
    (result,) = judged(call("Mint.add.0", [X, tensor([3, 4], data_name=name)], [X]), replay=True).values()
    assert result.forward.skip_reason is SkipReason.MISSING_TENSOR


def test_each_tensor_of_a_list_gets_its_gradient(judged):
    parts, whole = [tensor([2, 3]), tensor([4, 3])], tensor([6, 3])
    (result,) = judged(call("Mint.cat.0", [parts, 0], [whole], grads=[whole])).values()
    assert [(score.shape, score.status) for score in result.backward.scores] == [((2, 3), "pass"), ((4, 3), "pass")]


def test_each_odd_call_costs_only_its_own_row(judged):
    x = tensor([3])
    results = judged(
        call("Mint.save.0", [x, "file"], [x]),
        call("Mint.stack.0", [[x, x]], [tensor([2, 3])]),
        call("Mint.matmul.0", [tensor([2, 3]), tensor([5, 2])], [x]),
        call("Mint.abs.0", [x], [tensor([4])]),
        {"Mint.neg.0.forward": 7},
        call("Mint.neg.1", [x], [x]),
        call("Mint.sin.0", [x], [x]),
        exclude="sin",
    )
    assert [result.forward.skip_reason for result in results.values()] == [
        SkipReason.NO_REFERENCE,
        SkipReason.NO_KERNEL,
        *[SkipReason.CANNOT_REBUILD] * 3,
        None,
        SkipReason.NOT_SELECTED,
    ]


def test_a_dump_without_api_records_says_what_to_do(judged):
    with pytest.raises(InputError, match='level "L1"'):
        judged({"Cell.net.Net.forward.0": {"input_args": [], "output": []}})


def test_masked_half_precision_scores_raise_no_alarm(judged):
    scores, probabilities = tensor([2, 8, 8], -math.inf, 4.0, "Float16"), tensor([2, 8, 8], 0, 1)
    dtype = {"dtype": {"type": "mindspore.dtype", "value": "Float32"}}
    softmax = call(
        "MintFunctional.softmax.0", [scores, -1], [probabilities], dtype, grads=[probabilities], gradients=[scores]
    )
    assert statuses(judged(softmax)["MintFunctional.softmax.0"]) == ["pass", "pass"]


def test_the_layout_probe_finds_mindspores_split_gradient(judged):
    whole, half = tensor([4, 6]), tensor([4, 3])
    split = call("Mint.split.0", [whole, 3, 1], [half, half], grads=[half, half], gradients=[whole])
    assert statuses(judged(split, probe="none")["Mint.split.0"]) == ["pass", "pass"]
    result = judged(split)["Mint.split.0"]
    assert statuses(result) == ["pass", "error"]
    assert result.backward.scores[-1].cause == "only when non-contiguous"


def test_the_value_probe_finds_mindspores_minimum_dropping_nan(judged):
    minimum = call("Mint.minimum.0", [tensor([5]), tensor([5])], [tensor([5])])
    assert judged(minimum)["Mint.minimum.0"].status is Status.PASS
    result = judged(minimum, probe="values")["Mint.minimum.0"]
    assert result.status is Status.WARNING
    assert "expected nan" in result.forward.message


def test_autocast_and_a_lost_dtype_are_restored_from_the_output(judged):
    single, half = tensor([4, 4], dtype="torch.float32"), tensor([4, 4], dtype="torch.bfloat16")
    calls = call("Functional.linear.0", [half, single], [half]), call("Tensor.to.0", [single, {}], [half])
    for result in judged(*calls, framework="pytorch", device="cpu").values():
        assert (result.status, result.forward.scores[0].tested_dtype) == (Status.PASS, "bfloat16")


@pytest.mark.parametrize(
    ("framework", "name", "dtype", "target"),
    [
        ("pytorch", "Torch.sin.0", "torch.float32", "mindspore"),
        ("mindspore", "Mint.sin.0", "Float32", "pytorch"),
        ("mindtorch", "Torch.sin.0", "Float32", None),
    ],
)
def test_a_dump_replays_on_another_framework(judged, framework, name, dtype, target):
    x = tensor([3, 4], dtype=dtype)
    result = judged(call(name, [x], [x], grads=[x], gradients=[x]), framework=framework, target=target, device="cpu")[
        name
    ]
    assert statuses(result) == ["pass", "pass"]


def test_the_open_signs_of_a_decomposition_do_not_fail_its_gradient(judged):
    factors = [tensor([3]), tensor([3, 3]), tensor([4, 3])]
    (result,) = judged(
        call("Functional.svd.0", [tensor([4, 3])], [factors[0], factors[2], factors[1]], grads=factors)
    ).values()
    assert statuses(result) == ["pass", "pass"]


def test_mindspores_amp_casts_inside_the_operator(judged):
    half = X.astype(np.float16).astype(np.float32)
    (result,) = judged(call("Mint.matmul.0", [X, X.T.copy()], [(half @ half.T).astype(np.float16)])).values()
    assert result.status is Status.PASS


class DividesByN:
    shares_bench_kernels = False

    def __init__(self, kind):
        self.environment = Environment("mindspore", kind, "", {})

    def prepare(self, call):
        return TorchExecution(lambda x, dim: x.std(dim, correction=0), call.arguments, call.wanted, writes=False)


@pytest.mark.parametrize(("kind", "status"), [("cpu", Status.PASS), ("npu", Status.ERROR)])
def test_the_divisor_of_the_cpus_std_does_not_excuse_an_npu(tmp_path, kind, status):
    dump = write_dump(tmp_path, call("Tensor.std.0", [tensor([3, 4])], [tensor([3])], kwargs={"dim": 1}))
    (case,) = plan_cases([read_dump(dump)], Options()).cases
    device = DividesByN(kind)
    task = JudgeTask(case, Options(), "mindspore")
    result = decide(task.run(Session(task, device)), False)
    assert (result.status, "correction is 0" in str(result.notes)) == (status, kind == "cpu")


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("Functional.dropout", [0.5, True]),
        ("Functional.dropout2d", [0.5, True]),
        ("Functional.hardtanh", [0.0, 0.5]),
        ("Functional.leaky_relu", [0.1]),
        ("Functional.threshold", [0.1, 2.0]),
    ],
)
def test_inplace_may_be_given_by_position(judged, name, rest):
    x = tensor([4, 8, 6, 6], dtype="torch.float32", requires_grad=True)
    (result,) = judged(call(f"{name}.0", [x, *rest, True], [x], grads=[x]), framework="pytorch").values()
    assert statuses(result) == ["pass", "pass"], result


@pytest.mark.parametrize("name", ["Functional.relu", "MintFunctional.relu"])
def test_mindspores_inplace_may_be_given_by_position(name):
    assert [writes_arguments(lookup("mindspore", name), Arguments([X, flag])) for flag in (True, False)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("framework", "dtype"), [("pytorch", "torch.float16"), ("mindspore", "Float16")])
@pytest.mark.parametrize("rows", [48, 2048])
def test_a_gradient_summed_from_subnormal_products_raises_no_alarm(judged, framework, dtype, rows):
    weight, x = (tensor(shape, dtype=dtype, requires_grad=True) for shape in ([256], [rows, 256]))
    gradient = tensor([rows, 256], -2e-6, 2e-6, dtype)
    (result,) = judged(call("Tensor.__mul__.0", [weight, x], [x], grads=[gradient]), framework=framework).values()
    assert statuses(result) == ["pass", "pass"], result.backward.message


def test_inputs_are_cast_as_to_float_casts_them(judged):
    half = X.astype(np.float16)
    calls = [
        call("Mint.sin.0", [X], [np.sin(half.astype(np.float32)).astype(np.float16)]),
        call("Mint.add.0", [half, X], [half + half]),
        call("Mint.cat.0", [[X, half], 0], [np.concatenate([half, half])]),
        call("Mint.add.1", [half, X], [half + half + 1]),
    ]
    results = list(judged(*calls).values())
    assert [result.status for result in results] == ["pass", "pass", "pass", "error"]
    assert results[0].notes == ["the inputs are cast to float16, as under to_float"]
    assert "12 of 12 elements are wrong" in results[-1].forward.message
    assert [result.status for result in judged(*calls, replay=True).values()] == ["pass"] * 4


def test_a_cast_is_replayed_on_its_own_input():
    api, recorded = lookup("mindspore", "Tensor.half"), [Recorded(X.shape, torch.float16)]
    assert implicit_cast("mindspore", "Tensor.half", api, Arguments([torch.from_numpy(X)]), recorded) is None


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("row", [0, -1], ids=["plain", "padded"])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_row_that_is_all_masked_hides_no_fault(judged, name, row, fill):
    scores, incoming = torch.randn(2, 24, 24, generator=torch.Generator().manual_seed(0))
    scores[:, 18:] = scores[18:] = fill
    y = getattr(scores.requires_grad_(), name)(-1)
    honest = [y.detach().numpy(), torch.autograd.grad(y, scores, incoming)[0].numpy()]
    faulty = [result.copy() for result in honest]
    for result in faulty:
        result[row, :4] *= 1.002
    calls = [
        call(f"MintFunctional.{name}.{n}", [scores.detach().numpy(), -1], [y], None, [incoming.numpy()], [gradient])
        for n, (y, gradient) in enumerate((honest, faulty))
    ]
    assert [statuses(result) for result in judged(*calls).values()] == [["pass"] * 2, ["error"] * 2]


def test_scattered_masks_hide_no_fault_beside_them_or_in_them(judged):
    random = np.random.default_rng(0)
    logits = np.where(random.random((32, 32)) < 0.3, -1e9, random.normal(size=(32, 32))).astype(np.float32)
    honest = torch.from_numpy(logits).log_softmax(-1).numpy()
    results = honest, np.where(honest > -1e8, honest + 0.5, honest), np.maximum(honest, -65504)
    calls = [call(f"MintFunctional.log_softmax.{n}", [logits, -1], [y]) for n, y in enumerate(results)]
    assert [result.status for result in judged(*calls).values()] == ["pass", "error", "error"]


def test_calls_under_to_float_raise_no_false_alarm_in_a_replay(judged):
    half = partial(tensor, dtype="Float16")
    bounds = [tensor([], value, value) for value in (0.1, 0.3)]
    uniform, transposed = judged(
        call("Functional.uniform.0", [[8, 16], *bounds], [half([8, 16])]),
        call(
            "Primitive.up.Conv3DTranspose.0", [half([1, 2, 3, 3, 3]), tensor([2, 4, 2, 2, 2])], [half([1, 4, 6, 6, 6])]
        ),
    ).values()
    assert uniform.forward.skip_reason is SkipReason.CANNOT_REBUILD
    assert transposed.forward.skip_reason in (None, SkipReason.NO_KERNEL)
    assert not transposed.status.is_finding


def test_a_gradient_is_judged_beside_a_finding_in_a_call_with_work_space(judged):
    x, weight, saved = (tensor(shape, dtype="Float16") for shape in ([256, 16], [16], [256, 1]))
    (result,) = judged(call("Primitive.norm.LayerNorm.0", [x, weight, weight], [x, saved, saved], grads=[x])).values()
    assert result.forward.status is Status.WARNING  # MindSpore's CPU kernel rounds each step to float16
    assert result.backward.status is not Status.SKIP
