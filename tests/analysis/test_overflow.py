import csv
import json
import math

import numpy as np
import pytest

from checker.analysis.overflow import find_overflow
from checker.cli.main import main
from checker.errors import InputError
from tests.analysis.decoders import PREFIX, faulty, gradient_times, record_step
from tests.dumps import call, tensor, write_dump

INF, NAN = math.inf, math.nan
frameworks = pytest.mark.parametrize("framework", PREFIX)


def half(low=-2.0, high=2.0, shape=(4, 4), **extra):
    return tensor(shape, low, high, "Float16", **extra)


BOOL = tensor([4, 4], False, True, "Bool")
MASKED = call("Tensor.masked_fill.0", [half(), BOOL, -INF], [half(-INF)])


@pytest.fixture
def search(tmp_path):
    return lambda *calls, **options: find_overflow(write_dump(tmp_path / "dump", *calls, **options), tmp_path / "out")


@frameworks
@pytest.mark.parametrize(
    ("spoil", "direction", "kind"),
    [
        (lambda y, _: y * 1e4 * 1e4, "forward", "infinity"),
        (lambda y, _: (y.float() * 1e5).clamp(-65504, 65504).half(), "forward", "saturation"),
        (gradient_times(0.0, 1e4, 1e4, 1e4), "backward", "nan"),
    ],
)
def test_a_planted_fault_is_named_with_its_source_line(tmp_path, framework, spoil, direction, kind):
    dump = record_step(tmp_path / "dump", framework, faulty(framework, "silu", 1, spoil), dtype="float16")
    outcome = find_overflow(dump, tmp_path / "out")
    first = outcome.first
    assert (first.name, first.kind) == (f"{PREFIX[framework]}.silu.1.{direction}", kind)
    assert "silu(linear(x, self.up))" in first.site.code
    assert first.site.module == "layers.1"
    assert ("reached the loss" in first.facts["then"]) == (direction == "forward")


@frameworks
def test_masks_in_a_half_precision_model_are_no_overflow(tmp_path, framework):
    assert not find_overflow(record_step(tmp_path / "dump", framework, dtype="float16"), tmp_path / "out").found


@frameworks
def test_a_replay_tells_the_kernels_fault_from_the_models(tmp_path, framework, pool):
    def fault_of(name, **options):
        dump = record_step(tmp_path / name, framework, dtype="float16", layers=1, **options)
        first = find_overflow(dump, tmp_path / "out", replay=True, pool=pool).first
        assert "no accelerator was tested" in first.facts["replay"]
        return first.fault

    def broken():
        return faulty(framework, "silu", 0, lambda y, _: y * 1e4 * 1e4)

    assert fault_of("kernel", fault=broken(), task="tensor") == "kernel"
    assert fault_of("no real inputs", fault=broken()) == "unknown"
    assert fault_of("loss scale", scale=2.0**22, task="tensor") == "model"
    assert fault_of("loss scale, statistics", scale=2.0**22) == "model"


def test_a_replay_blames_no_kernel_for_a_wrong_guess_at_its_transposition(tmp_path, pool):
    left, right = np.zeros((2, 2, 2), "float16")
    left[0, 0] = right[0, 1] = 300  # only the product without a transposition overflows
    records = call("Primitive.p.MatMul.0", [left, right], [np.array([[0, np.inf], [0, 0]], "float16")])
    first = find_overflow(write_dump(tmp_path, records), tmp_path / "out", replay=True, pool=pool).first
    assert first.fault == "model" and "transpose_b=False" in first.facts["replay"]


def test_a_replay_of_saturation_blames_the_model_when_the_true_value_does_not_fit(tmp_path, pool):
    records = call("Mint.exp.0", [np.array([1, 12], "float16")], [np.array([math.e, 65504], "float16")])
    first = find_overflow(write_dump(tmp_path, records), tmp_path / "out", replay=True, pool=pool).first
    assert (first.kind, first.fault) == ("saturation", "model")


def test_real_dumps(corpus, tmp_path):
    for dump in (*corpus.glob("ms-llama-*"), *corpus.glob("ms-cnn-*"), *corpus.glob("pt-*")):
        assert not find_overflow(dump, tmp_path).found, dump.name
    assert find_overflow(corpus / "ms-real-defects", tmp_path).first.call == "Functional.mish.0"


@pytest.mark.parametrize(
    "calls",
    [
        [MASKED, call("Mint.softmax.0", [half(-INF)], [half(0, 1)])],
        [
            MASKED,
            call("Mint.neg.0", [half(-INF)], [half(-2, INF)]),
            call("Mint.mul.0", [half(-2, INF), 2], [half(-4, INF)]),
        ],
        [call("Mint.add.0", [half(), half(-INF, 0)], [half(-INF)])],
        [call("Mint.add.0", [half(-30), half(-65504, 0)], [half(-INF)])],
        [call("Mint.mul.0", [half(0, 1), -65504.0], [half(-65504, 0)])],
        [call("Mint.mul.0", [half(-1, 0), 1e9], [half(-INF, 0)])],
        [call("Mint.log.0", [half(0, 1, Mean=0.25, Norm=2.0)], [half(-INF, 0)])],
        [call("Mint.full.0", [[4, 4], INF], [half(INF, INF)])],
        [call("Mint.where.0", [BOOL, half(), half(INF, INF, ())], [half(-2, INF)])],
        [call("Mint.clamp.0", [half(), -65504.0, 65504.0], [half(-65504, 65504)])],
        [
            call("Mint.add.0", [tensor([4]), tensor([4], -1e9, 0)], [tensor([4], -1e9)]),
            call("Tensor.half.0", [tensor([4], -1e9)], [half(-INF, shape=[4])]),
        ],
        [call("Mint.empty.0", [[4, 4]], [half(NAN, NAN)]), call("Tensor.copy_.0", [half(NAN, NAN), half()], [half()])],
        [call("Tensor.__setitem__.0", [half(NAN, NAN), 0, 1.0], [half(NAN, NAN)])],
        [call("Primitive.fa.FlashAttentionScore.0", [half()], [half(-INF), half(), None, half()])],
        [call("NPU.npu_fusion_attention.0", [half()], [half(), half(NAN, NAN)])],
        [call("Mint.abs.0", [half()], [half(0, 60000, Norm=INF, Mean=INF)])],
        [call("Tensor.to.0", [half(-448, 448)], [tensor([4, 4], -448, 448, "Float8E4M3FN")])],
    ],
)
def test_what_is_deliberate_is_no_overflow(search, calls):
    assert not search(*calls).found


@pytest.mark.parametrize(
    ("calls", "kind", "words"),
    [
        ([call("Mint.mul.0", [half(0, 2), 65536.0], [half(0, INF)])], "infinity", "finite inputs into +inf"),
        ([call("Mint.mul.0", [half(0, 5), -30000.0], [half(-INF, 0)])], "infinity", "into -inf"),
        ([call("Mint.log.0", [half(0, 1, Mean=0.25, Norm=1.5)], [half(-INF, 0)])], "infinity", "into -inf"),
        ([call("Mint.mul.0", [half(), INF], [half(-INF, INF)])], "infinity", "+inf and -inf"),
        ([call("Mint.matmul.0", [half(-300), half()], [half(-65504)])], "saturation", "saturation mode"),
        ([call("Mint.exp.0", [half()], [half(Norm=NAN)])], "nan", "into NaN"),
        ([MASKED, call("Mint.mul.0", [half(-INF), 5e4], [half(-INF, INF)])], "infinity", "into +inf"),
        ([MASKED, call("Mint.softmax.0", [half(-INF)], [half(NAN, NAN)])], "nan", "masked throughout"),
        (
            [MASKED, call("Mint.mean.0", [half(-INF)], [half(-INF, -INF, ())], grads=[half(1, 1, ())])],
            "infinity",
            "-inf",
        ),
        ([call("Mint.add.0", [half(), half(NAN, NAN)], [half(NAN, NAN)])], "nan", "Look at the weights"),
        ([call("Mint.tanh.0", [half(-2, 65504)], [half(-1, 1)])], "saturation", "such as a cast"),
    ],
)
def test_what_is_not_deliberate_is_found(search, calls, kind, words):
    first = search(*calls).first
    assert (first.name, first.kind) == (next(iter(calls[-1])), kind)
    assert words in first.message


@pytest.mark.parametrize("undumped_call", [{}, {"Min": -1.5, "Max": 1.5}])
def test_a_gradient_that_msprobe_does_not_record_is_traced_to_its_call(search, undumped_call):
    x, hidden, y = (tensor([2, 4, size], -size, size, "torch.float16") for size in (3, 5, 7))
    bad, flat = hidden | {"Max": INF}, tensor([8, 7], dtype="torch.float16")
    silu = call("Functional.silu.0", [x], [hidden], grads=[bad], gradients=[bad])
    linear = call(
        "Functional.linear.0",
        [hidden | undumped_call, tensor([7, 5], dtype="torch.float16")],
        [y],
        grads=[y],
        gradients=[flat],
    )
    order = ["Functional.silu.0.forward", *linear, "Functional.silu.0.backward"]
    first = search({name: (silu | linear)[name] for name in order}, framework="pytorch").first
    assert first.name == "Functional.linear.0.backward"
    assert "inferred" in first.message


def test_the_rank_that_made_it_comes_before_those_that_received_it(tmp_path):
    fine, bad = call("Mint.abs.0", [half()], [half()]), half(NAN, NAN)
    write_dump(tmp_path / "step0/rank0", call("Distributed.all_reduce.0", [half()], [bad]))
    write_dump(
        tmp_path / "step0/rank1",
        fine,
        call("Mint.exp.0", [half()], [bad]),
        call("Distributed.all_reduce.0", [bad], [bad]),
    )
    write_dump(tmp_path / "step0/rank2", call("Distributed.irecv.0", [None], [None]), call("Mint.abs.0", [bad], [bad]))
    write_dump(tmp_path / "step1/rank0", call("Mint.sin.0", [half()], [bad]))
    outcome = find_overflow(tmp_path, tmp_path / "out")
    assert (outcome.first.name, outcome.first.rank) == ("step0/rank1/Mint.exp.0.forward", 1)
    assert "from another rank" in outcome.findings[1].message


def test_the_innermost_module_is_named_even_if_its_parent_was_written_first(search, tmp_path):
    body = call("x", [half()], [half(NAN, NAN)])["x.forward"]
    outer, inner = "Cell.a.Block.forward.0", "Cell.a.b.Dense.forward.0"
    (write_dump(tmp_path / "dump").parent / "construct.json").write_text(json.dumps({inner: outer, outer: None}))
    assert [finding.name for finding in search({outer: body, inner: body}).findings] == [inner]


@pytest.mark.parametrize(
    ("task", "extra", "spec"), [("overflow_check", {}, half()), ("nan_check", {"is_nan": 1}, half(None, None))]
)
def test_the_devices_flag_counts_where_values_show_nothing(tmp_path, task, extra, spec):
    data = {"NPU.f.0.forward": {"input_args": [spec], "output": [spec], **extra}}
    (tmp_path / "dump.json").write_text(json.dumps({"task": task, "data": data}))
    assert find_overflow(tmp_path, tmp_path / "out").first.kind == "flag"


@pytest.mark.parametrize("calls", [[], [call("Mint.abs.0", [half(None, None)], [half(None, None, md5="0x1")])]])
def test_a_dump_without_statistics_is_not_called_clean(search, calls):
    with pytest.raises(InputError, match="no tensor statistics"):
        search(*calls)


def test_the_command(tmp_path, capsys):
    name, out = "=Mint.<script>.0", tmp_path / "out"
    bad = write_dump(
        tmp_path / "bad", call(name, [half()], [half(NAN, NAN)]), call("Mint.abs.0", [half(NAN, NAN)], [half(NAN, NAN)])
    )
    assert main(["overflow", str(write_dump(tmp_path / "good", MASKED)), "-o", str(out)]) == 0
    assert main(["overflow", str(bad), "-o", str(out)]) == 1
    assert f"First overflow: {name}.forward" in capsys.readouterr().out
    assert json.loads((out / "summary.json").read_text())["first"]["call"] == name
    assert "<script>" not in (out / "report.html").read_text()
    with max(out.glob("overflow_result_*.csv")).open(encoding="utf-8-sig") as file:
        assert [row[:2] for row in csv.reader(file)][1:] == [
            [f"'{name}.forward", "origin"],
            ["Mint.abs.0.forward", "follows"],
        ]
    assert main(["overflow", str(tmp_path / "absent"), "-o", str(out)]) == 2
