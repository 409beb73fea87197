"""Calls that the vendors' code treats in a way of its own, as their dumps have them."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from bench_functions.api import Arguments, Recorded
from bench_functions.catalogue import lookup
from checker import check
from checker.records import Failure, Status
from tests.dumps import call, tensor, write_dump


def t(*shape, dtype="float32", low=-2, high=2, **extra):
    return tensor(shape, low, high, f"torch.{dtype}", **extra)


def ms(*shape, dtype="Float32", low=-2, high=2):
    return tensor(shape, low, high, dtype)


def torch_dtype(name):
    return {"type": "torch.dtype", "value": f"torch.{name}"}


def assert_all_pass(results):
    assert {name: result.verdicts for name, result in results.items() if result.status is not Status.PASS} == {}


def assert_only_values_differ(results):
    """For kernels that the rig does not compute."""
    failures = {name: (result.forward.symptom, result.forward.message) for name, result in results.items()}
    assert {name: text for name, (seen, text) in failures.items() if not seen or seen.failure != Failure.VALUES} == {}


X, HEADS = t(4, 6), t(1, 2, 8, 16, dtype="bfloat16")
STATISTICS = [t(1, 2, 8, 8), t(1, 2, 8, 8), t(0, dtype="bfloat16"), 0, 0, 0]


def test_torch_npu_takes_these_calls_as_msprobe_dumps_them(rig):
    bias = t(1, 2, 8, 8, dtype="bfloat16")
    grouped = {"group_list": t(3, dtype="int64", low=2, high=12), "split_item": 3, "group_type": 2}
    results = rig.judged(
        call("Torch.tensor_split.0", [X, t(1, dtype="int64", low=2, high=2)], [t(2, 6), t(2, 6)]),
        call(
            "NPU.npu_fusion_attention.0", [HEADS, HEADS, HEADS, 2, "bnsd", bias], [HEADS, *STATISTICS], {"scale": 0.25}
        ),
        call(
            "NPU.npu_grouped_matmul.0",
            [[t(4, 12)], [t(12, 5)]],
            [t(3, 4, 5)],
            {**grouped, "scale": [], "output_dtype": 6},
        ),
        call("NPU.npu_dtype_cast.0", [X, 15], [t(4, 6, dtype="bfloat16")]),
        call("NPU.matmul_backward.0", [t(4, 5), X, t(6, 5), [True, True]], [X, t(6, 5)]),
        call("NPU.npu_rms_norm.0", [t(1, 1, 6), t(1, 6)], [t(1, 1, 6), t(1, 1, 1)]),
    )
    assert_all_pass(results)


def test_torch_npus_shapes_and_dtypes_are_no_finding(rig):
    half, tokens, ends = t(2, 4, 6, dtype="float16"), t(8, 2, 16, dtype="float16"), t(2, dtype="int64", low=3, high=8)
    by_group, by_token = t(2, 2, dtype="float16"), t(8, 2, 8)
    results = rig.judged(
        call("NPU.npu_group_norm_silu.0", [half, t(4), t(4), 2], [half, by_group, by_group]),
        call(
            "NPU.npu_fusion_attention_v3.0",
            [tokens, tokens, tokens, 2, "TND"],
            [tokens, by_token, by_token, t(0, dtype="float16"), t(1, dtype="int64"), t(1, dtype="int64")],
            {"actual_seq_qlen": ends, "actual_seq_kvlen": ends},
        ),
    )
    assert_only_values_differ(results)


def test_traits_of_torch_npu_pass_on_an_npu_alone_and_are_named(rig):
    lengths, double = t(3, dtype="int64", low=2, high=5), t(4, 6, dtype="float64")
    casts = call("Tensor.double.0", [X], [X]), call("Tensor.to.0", [X, torch_dtype("float64")], [double])
    results = rig.judged(
        *casts, call("Torch._pack_padded_sequence.0", [t(5, 3, 4), lengths, False], [t(15, 4), lengths])
    )
    assert_all_pass(results)
    notes = [" ".join(result.notes) for result in results.values()]
    assert ["gives float32" in notes[0], "gives float32" in notes[1], "keeps the padding" in notes[2]] == [True] * 3


@pytest.mark.parametrize(
    ("device", "indices", "status"),
    [("npu:0", "int8", Status.PASS), ("cuda:0", "int8", Status.ERROR), ("npu:0", "int64", Status.ERROR)],
)
def test_only_an_npus_bit_mask_stands_for_pooling_indices(pool, tmp_path, device, indices, status):
    image = torch.randn(1, 2, 4, 4)
    outputs = [functional.max_pool2d(image, 2).numpy(), np.full((1, 2, 4, 64), 99, indices)]
    dump = write_dump(
        tmp_path, call("Functional.max_pool2d_with_indices.0", [image.numpy(), 2], outputs), framework="pytorch"
    )
    dump.write_text(dump.read_text().replace('"data_name"', f'"device": "{device}", "data_name"'))
    (row,) = check(dump, tmp_path / "out", pool=pool).rows
    assert (row.result.status, "TORCH_NPU_USE_COMPATIBLE_IMPL=1" in str(row.result.notes)) == (status, status == "pass")


def test_the_tanh_form_of_gelu_names_its_remedy(rig):
    x = t(50, 40, low=-4, high=4)
    (result,) = rig.judged(call("Functional.gelu.0", [x], [x])).values()
    assert result.status is Status.WARNING
    assert "tanh form" in (cause := result.forward.scores[0].cause) and "TORCH_NPU_USE_COMPATIBLE_IMPL=1" in cause


def test_mindspore_takes_these_calls_as_msprobe_dumps_them(rig):
    x, half, heads = ms(4, 8), ms(4, 8, dtype="Float16"), ms(1, 2, 8, 16, dtype="Float16")
    rows, bias = ms(1, 2, 8, 8), ms(1, 2, 8, 8, dtype="Float16")
    results = rig.judged(
        call("Tensor.__setitem__.0", [x, 1, ms(8)], [ms(8)]),
        call("Tensor.__setitem__.1", [x, {"type": "slice", "value": [1, 3, None]}, ms(2, 8)], [None]),
        call("Mint.add.0", [half, ms()], [x]),
        call("Tensor.__sub__.0", [half, ms()], [x]),
        call("Mint.maximum.0", [half, ms()], [x]),
        call("Mint.atan2.0", [half, ms()], [x]),
        call("Mint.mul.0", [half, ms()], [half]),
        call("Primitive.a.FlashAttentionScore.0", [heads] * 3 + [bias], [rows, rows, ms(1, dtype="Float16"), heads]),
        framework="mindspore",
    )
    assert_all_pass(results)
    assert results["Mint.add.0"].notes == ["a 0-d tensor makes the result float32"]


def test_a_wrong_kernel_that_promotes_is_blamed_for_its_values(rig):
    rig.plant("Maximum:wrong")
    widened = call("Mint.maximum.0", [ms(4, 8, dtype="Float16"), ms()], [ms(4, 8)])
    assert_only_values_differ(rig.judged(widened, framework="mindspore"))


def test_mindspores_packed_attention_is_rebuilt(rig):
    tokens, rows = ms(8, 32, dtype="Float16"), ms(8, 16)
    arguments = [tokens] * 3 + [None] * 5 + [[3, 8], [3, 8]]
    attention = call("Primitive.a.FlashAttentionScore.0", arguments, [rows, rows, ms(1, dtype="Float16"), tokens])
    assert_only_values_differ(rig.judged(attention, framework="mindspore"))


def test_mindspores_copy_runs_on_the_device(rig):
    rig.plant("InplaceCopy:refuse")
    (result,) = rig.judged(call("Tensor.copy_.0", [ms(4, 8), ms(4, 8)], [ms(4, 8)]), framework="mindspore").values()
    assert "EZ1001" in result.forward.message


def test_clipped_swiglu_interleaves_the_flattened_tail():
    x = torch.randn(2, 4, 3)
    reference = lookup("pytorch", "NPU.npu_clipped_swiglu").reference
    torch.testing.assert_close(reference(x, dim=1), reference(x.flatten(1)).view(2, 2, 3))


def test_mindspeeds_fused_weight_gradient_is_turned_off():
    x, weight = torch.randn(4, 3), torch.randn(2, 3, 5)
    fused = Arguments([x, weight], {"group_list": (1, 4), "gemm_fusion": True, "original_weight": weight.flatten(1)})
    (reading,) = lookup("pytorch", "MindSpeed.npu_gmm").readings(fused, [Recorded((4, 5), torch.float32)])
    assert reading.arguments.kwargs == {"group_list": (1, 4)}
