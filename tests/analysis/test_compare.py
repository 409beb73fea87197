import csv
import json
import math
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import checker
from checker.analysis.compare import alignment, compare
from checker.cli.main import main
from checker.dump.model import Call, TensorSpec
from checker.errors import InputError
from tests.analysis.decoders import PREFIX, faulty, gradient_times, record_step
from tests.dumps import call, tensor, write_dump

tasks = pytest.mark.parametrize("task", ["statistics", "tensor"])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return cache(
        lambda framework, task, dtype="float32": record_step(
            tmp_path_factory.mktemp("clean"), framework, task=task, dtype=dtype, layers=2
        )
    )


@pytest.fixture
def first(tmp_path):
    def find(target, golden, **options):
        dumps = (write_dump(tmp_path / name, *calls) for name, calls in (("target", target), ("golden", golden)))
        return compare(*dumps, tmp_path / "out", **options).first

    return find


def rows_of(folder):
    with max(folder.glob("compare_result_*.csv")).open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    return header, [dict(zip(header, row, strict=True)) for row in rows]


@tasks
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_model_agrees_across_frameworks_and_precisions(clean, tmp_path, task, dtype):
    outcome = compare(clean("mindspore", task, dtype), clean("pytorch", task), tmp_path)
    assert not outcome.found
    assert outcome.counts["compared"] > 130
    assert outcome.counts["mode"] == task


@pytest.mark.parametrize(
    ("framework", "against", "task", "dtype", "factor"),
    [
        ("mindspore", "pytorch", "statistics", "float32", 1.002),
        ("pytorch", "mindspore", "tensor", "float32", 1.002),
        ("pytorch", "pytorch", "statistics", "float16", 1.05),
        ("mindspore", "mindspore", "statistics", "float16", 1.05),
    ],
)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_planted_fault_is_the_only_finding(clean, tmp_path, framework, against, task, dtype, factor, direction):
    fault = faulty(framework, "silu", 1, gradient_times(factor) if direction == "backward" else lambda y, _: y * factor)
    target = record_step(tmp_path / "dump", framework, fault, task=task, dtype=dtype, layers=2)
    (finding,) = compare(target, clean(against, task, dtype), tmp_path / "out").findings
    assert (finding.name, finding.kind) == (f"{PREFIX[framework]}.silu.1.{direction}", "outputs")
    assert finding.facts["against"] == f"{PREFIX[against]}.silu.1.{direction}"
    assert finding.site.module == "layers.1"


def test_other_weights_are_not_blamed_on_a_kernel(clean, tmp_path):
    target = record_step(
        tmp_path / "dump", "pytorch", layers=2, prepare=lambda model: model.layers[1].up.data.mul_(1.1)
    )
    finding = compare(target, clean("mindspore", "statistics"), tmp_path / "out").first
    assert (finding.name, finding.kind) == ("Functional.linear.10.forward", "inputs")
    assert "input.1 differs" in finding.message


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_rounding_through_relu_cancelling_biases_and_adam_is_no_finding(tmp_path, level):
    nn = torch.nn
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(2)]
        model = nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 4)).to(dtype)
        optimizer, images = torch.optim.Adam(model.parameters()), torch.randn(4, 8, 12, 12).to(dtype)
        with checker.record(tmp_path / str(dtype), model=model, level=level):
            nn.functional.cross_entropy(model(images).float(), torch.arange(4)).backward()
            optimizer.step()
    assert not compare(tmp_path / "torch.bfloat16", tmp_path / "torch.float32", tmp_path / "out").found


def test_real_dumps(corpus, tmp_path):
    pairs = [("pt-resnet-1.3.0", "pt-resnet-tensor"), ("pt-resnet-mix", "pt-resnet-8.2.1")]
    pairs += [("ms-llama-tensor", "ms-llama-mix"), *((name, name) for name in ("ms-cnn-md5", "pt-llama-gpu-tensor"))]
    for target, golden in pairs:
        assert not compare(corpus / target, corpus / golden, tmp_path).found, target
    # After 24 layers of float16 against float32, the first real difference is the loss scale.
    scaled = compare(corpus / "ms-llama-stats-fp16", corpus / "ms-llama-stats", tmp_path).first
    assert scaled.name == "Tensor.__mul__.49.backward"
    with pytest.raises(InputError, match="could be compared"):
        compare(corpus / "ms-cnn-stats", corpus / "pt-gpt2-stats", tmp_path)


def chain(names, sizes, **extra):
    """Calls that each take the result of the one before."""
    specs = [tensor([8, 8], -size, size, Mean=size / 7, Norm=size * 3, **extra) for size in sizes]
    return [
        call(f"Mint.{name}.{n}", [x], [y]) for n, (name, (x, y)) in enumerate(zip(names, pairwise(specs), strict=True))
    ]


def test_a_missing_layer_does_not_shift_the_rest(first):
    golden = chain(["abs", "exp"] * 4, range(1, 10))
    target = chain(["abs", "exp"] * 3, [3, 4, 5, 6, 7, 8.5, 9.5])
    assert first(target, golden).facts["against"] == "Mint.abs.6.forward"


def test_an_inserted_call_counts_only_if_it_changes_values(first):
    golden = chain(["abs", "exp", "sin"], [1, 2, 3, 4])
    assert first(chain(["abs", "clone", "exp", "sin"], [1, 2, 2, 3, 4]), golden) is None
    finding = first(chain(["abs", "relu", "exp", "sin"], [1, 2, 2.5, 3.5, 4.5]), golden)
    assert finding.name == "Mint.relu.1.forward"
    assert "Only the target dump has this call" in finding.message


@pytest.mark.parametrize(
    ("name", "output", "argument", "words"),
    [
        ("Mint.add", tensor([4], high=2.5), 2, "input.1 is 2 in the target and 1 in the golden dump"),
        ("MintFunctional.dropout", tensor([4], high=2.5), 1, "random numbers"),
        ("Mint.add", tensor([4], math.nan, math.nan), 1, "NaN or infinity on one side only"),
        ("Mint.add", tensor([5]), 1, "the shapes differ"),
    ],
)
def test_the_message_names_the_cause(first, name, output, argument, words):
    golden = call(f"{name}.0", [tensor([4]), 1], [tensor([4])])
    assert words in first([call(f"{name}.0", [tensor([4]), argument], [output])], [golden]).message


def test_uninitialised_memory_is_not_compared(first):
    sides = ([call("Mint.empty.0", [[4]], [tensor([4], high=high)]), *chain(["abs"], [1, 2])] for high in (3.0, 9e9))
    assert first(*sides) is None


def test_checksums_ask_for_equal_bits_unless_a_tolerance_is_given(first):
    def side(*sums):
        specs = [tensor([4], md5=checksum) for checksum in sums]
        return [call(f"Mint.abs.{number}", [x], [y]) for number, (x, y) in enumerate(pairwise(specs))]

    finding = first(side("a", "b", "x", "y"), side("a", "b", "c", "d"))
    assert finding.name == "Mint.abs.1.forward"
    assert "checksums differ" in finding.message
    assert first(side("a", "b", "x", "y"), side("a", "b", "c", "d"), tolerance=1e-6) is None


def test_tensors_show_what_statistics_cannot(first, tmp_path):
    x = np.array([1, 2, 3, 4], "float32")
    assert first([call("Mint.abs.0", [x], [x[[0, 2, 1, 3]]])], [call("Mint.abs.0", [x], [x])]).call == "Mint.abs.0"
    header, (given, made) = rows_of(tmp_path / "out")
    assert header[8:14] == [
        *("Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr"),
        *("One Thousandth Err Ratio", "Five Thousandths Err Ratio"),
    ]
    assert [float(made[column]) for column in header[8:14]] == pytest.approx([29 / 30, math.sqrt(2), 1, 0.5, 0.5, 0.5])
    assert (given["Result"], made["Result"], made["Data_name"]) == ("pass", "error", "['1.npy', '1.npy']")


def test_ranks_are_paired_and_the_one_at_fault_comes_first(tmp_path):
    for side, wrong in (("target", 1.5), ("golden", 1)):
        summed = call("Distributed.all_reduce.0", [tensor([4])], [tensor([4], high=4 * wrong)])
        write_dump(tmp_path / side / "step0/rank0", summed)
        write_dump(tmp_path / side / "step0/rank1", *chain(["abs", "exp"], [1, 2, 3 * wrong]))
    write_dump(tmp_path / "golden/step0/rank2", summed)
    outcome = compare(tmp_path / "target", tmp_path / "golden", tmp_path / "out")
    assert [f.name for f in outcome.findings] == [
        "step0/rank1/Mint.exp.1.forward",
        "step0/rank0/Distributed.all_reduce.0.forward",
    ]
    assert "step0/rank2/" in outcome.notes[-1]


def test_the_command_and_msprobes_columns(tmp_path, capsys):
    golden = write_dump(tmp_path / "golden", *chain(["abs", "<b>", "sin"], [1, 2, 3, 4]))
    target = write_dump(tmp_path / "target", *chain(["abs", "<b>"], [1, 2, 6]))
    out = tmp_path / "out"
    assert main(["compare", str(golden), str(golden), "-o", str(out)]) == 0
    assert main(["compare", str(target), str(golden), "-o", str(out)]) == 1
    assert "First difference: Mint.<b>.1.forward" in capsys.readouterr().out
    assert json.loads((out / "summary.json").read_text())["only_golden"] == 1
    assert "Mint.<b>" not in (out / "report.html").read_text()
    header, rows = rows_of(out)
    assert ",".join(header) == (
        "NPU Name,Bench Name,NPU Dtype,Bench Dtype,NPU Tensor Shape,Bench Tensor Shape,NPU Requires_grad,"
        "Bench Requires_grad,Max diff,Min diff,Mean diff,L2norm diff,MaxRelativeErr,MinRelativeErr,MeanRelativeErr,"
        "NormRelativeErr,NPU max,NPU min,NPU mean,NPU l2norm,Bench max,Bench min,Bench mean,Bench l2norm,"
        "Requires_grad Consistent,Result,Err_message,NPU_Stack_Info"
    )
    assert [row["Result"] for row in rows] == ["pass", "pass", "pass", "error", "N/A", "N/A"]
    wrong = [rows[3][key] for key in ("NPU Name", "NPU Dtype", "NPU Tensor Shape", "Min diff", "NormRelativeErr")]
    assert wrong == ["Mint.<b>.1.forward.output.0", "Float32", "[8, 8]", "-3", "100%"]
    assert main(["compare", str(target), str(write_dump(tmp_path / "empty")), "-o", str(out)]) == 2


@given(*[st.text("abc", max_size=12)] * 2)
def test_the_common_subsequence_is_a_longest_one(left, right):
    @cache
    def longest(i, j):
        if i == len(left) or j == len(right):
            return 0
        return 1 + longest(i + 1, j + 1) if left[i] == right[j] else max(longest(i + 1, j), longest(i, j + 1))

    pairs = alignment.common_subsequence(left, right)
    assert len(pairs) == longest(0, 0)
    assert all(left[i] == right[j] for i, j in pairs)
    assert all(a < c and b < d for (a, b), (c, d) in pairwise(pairs))


def test_repeated_layers_without_telling_values_stay_in_step_across_windows(monkeypatch):
    monkeypatch.setattr(alignment, "_WINDOW", 64)
    golden = [Call(str(n), f"Mint.f{n % 7}", outputs=(TensorSpec("float32", (2,)),)) for n in range(700)]
    target = [each for n, each in enumerate(golden) if n % 11]
    pairs = alignment.align(target, golden)
    assert [(target[i].name, golden[j].name) for i, j in pairs] == [(each.name, each.name) for each in target]


def test_a_gradient_that_msprobe_does_not_record_is_traced_to_its_call(tmp_path):
    x, hidden, y = (tensor([2, 4, size], -size, size, "torch.float32") for size in (3, 5, 7))
    linear = call("Functional.linear.0", [hidden], [y], grads=[y], gradients=[y | {"shape": [8, 7]}])
    for side, gradient in (("target", hidden | {"Max": 6}), ("golden", hidden)):
        records = call("Functional.silu.0", [x], [hidden], grads=[gradient], gradients=[gradient])
        backward = {"Functional.silu.0.backward": records.pop("Functional.silu.0.backward")}
        write_dump(tmp_path / side, records, linear, backward, framework="pytorch")
    finding = compare(tmp_path / "target", tmp_path / "golden", tmp_path / "out").first
    assert finding.name == "Functional.linear.0.backward"
    assert "inferred" in finding.message
