"""A call that is computed or scored block by block gets the verdict that it gets whole."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import checker
from bench_functions.api import Arguments, Recorded
from bench_functions.catalogue import lookup
from checker.devices.opening import open_device
from checker.dump.model import TensorSpec
from checker.dump.reader import read_dump
from checker.frameworks.torch_files import CLASSIC_DTYPES, file_head
from checker.inputs.files import load_tensor
from checker.inputs.layouts import gapped, transposed
from checker.judge import blockwise, cuts, products
from checker.judge.bench import Bench, Outcome
from checker.judge.blockwise import BlockwiseBench, comparison_for
from checker.judge.comparison import Comparison
from checker.judge.confirm import JudgeTask
from checker.judge.session import Session
from checker.judge.trial import Trial
from checker.judge.verdict import decide
from checker.options import Options
from checker.plan import case as case_module
from checker.plan.merging import plan_cases
from checker.records import Failure, Status
from checker.scoring.blocks import same_bits


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(cuts, "BLOCK_ELEMENTS", 2**11)
    monkeypatch.setattr(blockwise, "BLOCK_ELEMENTS", 2**11)
    monkeypatch.setattr(case_module, "HUGE_ELEMENTS", 2**13)
    torch.manual_seed(0)


def prompt_masked(rows, classes):
    return torch.randint(classes, (rows,)).masked_fill(torch.arange(rows) < 2 * rows // 3, -100)


# The API, its arguments from a function that draws tensors, its keywords, and the axes along which it is to be cut.
CALLS = {
    "softmax": ("Functional.softmax", lambda x: [x(203, 97), -1], {}, [0]),
    "softmax down the columns": ("Functional.softmax", lambda x: [x(97, 203), 0], {}, [1]),
    "log_softmax": ("Functional.log_softmax", lambda x: [x(2, 101, 97)], {"dim": 2}, [1]),
    "wide layer": ("Functional.linear", lambda x: [x(1, 33, 40), x(500, 40), x(500)], {}, [None, 0, 0]),
    "long layer": ("Functional.linear", lambda x: [x(500, 40), x(40, 40)], {}, [0, None]),
    "square product": ("Torch.matmul", lambda x: [x(40, 40), x(40, 500)], {}, [None, 1]),
    "gain": ("Tensor.__mul__", lambda x: [x(97), x(203, 97)], {}, [0, 1]),
    "norm": ("Functional.layer_norm", lambda x: [x(203, 97), (97,), x(97), x(97)], {}, [0, None, None]),
    "cast": ("Tensor.double", lambda x: [x(203, 97)], {}, [0]),
    "loss": ("Functional.cross_entropy", lambda x: [x(203, 97), prompt_masked(203, 97)], {}, [0, 0]),
    "weighted loss": (
        "Functional.cross_entropy",
        lambda x: [x(203, 97), torch.randint(97, (203,)), x(97).abs()],
        {"ignore_index": 3, "label_smoothing": 0.1},
        [0, 0, None],
    ),
    "summed loss": (
        "Functional.nll_loss",
        lambda x: [x(203, 97), prompt_masked(203, 97)],
        {"reduction": "sum"},
        [0, 0],
    ),
}


def trial_of(name, args, kwargs):
    api, arguments = lookup("pytorch", name), Arguments(args, kwargs)
    output = api.reference(*args, **kwargs)
    wanted = [at for at, x in enumerate(arguments.tensors) if x.is_floating_point()]
    if "loss" in name or "entropy" in name:
        wanted = [0]
    recorded, slots = [Recorded(tuple(output.shape), output.dtype)], [torch.randn_like(output)]
    return Trial("pytorch", name, api, arguments, 0, recorded, range(len(arguments.tensors)), wanted, slots)


def rounded_once(trial):
    exact = Bench(trial).exact
    gradients = [
        g if g is None else g.to(x.dtype) for g, x in zip(exact.gradients, trial.arguments.tensors, strict=True)
    ]
    return Outcome([exact.outputs[0].to(trial.recorded[0].dtype)], gradients)


def scores(comparison, tested):
    observations = comparison.observe_forward(tested), comparison.observe_backward(tested)
    assert [observation.message for observation in observations] == ["", ""]
    return [score for observation in observations for score in observation.scores]


@pytest.mark.parametrize("is_huge", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("call", CALLS)
def test_blocks_give_the_verdicts_and_metrics_of_the_whole(call, dtype, is_huge):
    name, make, kwargs, axes = CALLS[call]
    trial = trial_of(name, make(lambda *shape: torch.randn(shape).to(dtype)), kwargs)
    whole, blocks = Comparison(Bench(trial), "budget"), comparison_for(trial, "budget", False, is_huge)
    assert isinstance(blocks.bench, BlockwiseBench)
    assert list(blocks.bench.cut.axes) == axes
    assert len(blocks.bench.cut.blocks) > 3

    tested = rounded_once(trial)
    for ours, theirs in zip(scores(blocks, tested), scores(whole, tested), strict=True):
        assert (ours.status, ours.shape) == (theirs.status, theirs.shape)
        assert ours.status is Status.PASS
        assert ours.metrics.cosine == pytest.approx(theirs.metrics.cosine, abs=1e-6)
        assert ours.metrics.rms_error == pytest.approx(theirs.metrics.rms_error, rel=0.01)
        assert ours.metrics.max_abs_error == pytest.approx(theirs.metrics.max_abs_error, rel=0.01)

    # One wrong element, in the first block, the last or one between, of each result in turn.
    for number, result in enumerate(tested.outputs + [tested.gradients[at] for at in trial.wanted]):
        for at in {0, result.numel() // 2, result.numel() - 1}:
            flat, right = result.view(-1), result.view(-1)[at].item()
            flat[at] += 1 + 2 * result.abs().max()
            ours, theirs = scores(blocks, tested), scores(whole, tested)
            flat[at] = right
            assert [score.status for score in ours] == [score.status for score in theirs]
            assert ours[number].status is Status.ERROR
            worst = [side[number].message.split("the worst")[1].split(", expected")[0] for side in (ours, theirs)]
            assert worst[0] == worst[1]


def test_a_nan_in_a_later_block_outweighs_a_warning_in_an_earlier_one():
    trial = trial_of("Functional.softmax", [torch.randn(203, 97), -1], {})
    tested, blocks = rounded_once(trial), comparison_for(trial, "budget", False, True)
    tested.outputs[0][:30] *= 1.001
    assert blocks.observe_forward(tested).status is Status.WARNING
    tested.outputs[0][150, 7] = math.nan
    (score,) = blocks.observe_forward(tested).scores
    assert score.status is Status.ERROR
    assert "at [150, 7], is nan" in score.message
    assert score.metrics.max_abs_error == math.inf


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Functional.softmax", [torch.zeros(20000), 0]),
        ("Torch.sum", [torch.zeros(203, 97)]),
        ("Functional.layer_norm", [torch.zeros(203, 97), (203, 97)]),
        ("Torch.tril", [torch.zeros(203, 97), 50]),
        ("Functional.cross_entropy", [torch.zeros(203, 97), torch.full((203,), -100)]),
    ],
)
def test_a_call_whose_rows_depend_on_each_other_is_not_cut(name, args):
    assert cuts.find_cut(trial_of(name, args, {})) is None


@pytest.fixture(scope="module")
def head_dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    x, weight = torch.randn(1, 70, 32, requires_grad=True), torch.randn(300, 32, requires_grad=True)
    with checker.record(folder, framework="pytorch", task="tensor"):
        logits = functional.linear(x.bfloat16(), weight.bfloat16()).float()
        functional.cross_entropy(functional.softmax(logits, -1).view(70, 300), prompt_masked(70, 300)).backward()
    return read_dump(next(folder.rglob("dump.json")))


def huge_cases(dump, replay):
    cases = plan_cases([dump], Options(replay=replay)).cases
    return {case.call.api.partition(".")[2]: case for case in cases if case.in_blocks}


def judged(case):
    task = JudgeTask(case, Options(replay=case.replay), "pytorch" if case.replay else None)
    session = Session(task, open_device("pytorch", "cpu", 0) if case.replay else None)
    return decide(task.run(session), case.has_backward)


@pytest.mark.parametrize("replay", [False, True])
def test_a_head_and_its_loss_pass_in_blocks(head_dump, replay):
    cases = huge_cases(head_dump, replay)
    assert set(cases) == {"bfloat16", "linear", "float", "softmax", "view", "cross_entropy"}
    for name, case in cases.items():
        result = judged(case)
        assert (result.forward.status, result.backward.status) == (Status.PASS, Status.PASS), name
        assert len(result.notes) == replay
        assert not replay or ("too large to be probed" if name == "view" else "the probes ran on") in result.notes[0]


def test_a_kernel_that_changes_a_lent_input_is_caught(head_dump, monkeypatch):
    def softmax(x, *args, **kwargs):
        x.data[0, 0] += 1  # which changes no result
        return x.softmax(-1)

    case = huge_cases(head_dump, replay=True)["softmax"]
    monkeypatch.setattr("checker.devices.pytorch.resolve", lambda *_: softmax)
    assert judged(case).forward.symptom.failure is Failure.CHANGED_INPUT


def test_a_huge_call_is_still_probed_for_layouts(head_dump, monkeypatch):
    case = huge_cases(head_dump, replay=True)["softmax"]
    monkeypatch.setattr(
        "checker.devices.pytorch.resolve", lambda *_: lambda x, *_, **__: (x if x.is_contiguous() else -x).softmax(-1)
    )
    verdict = judged(case).forward
    assert (verdict.status, verdict.symptom.probe) == (Status.ERROR, "layout")


def test_a_softmax_of_4_gib_is_expected_to_take_under_three_times_that(head_dump):
    case = huge_cases(head_dump, replay=True)["softmax"]
    spec = TensorSpec("float16", (2**16, 2**15))
    call = replace(case.call, args=(spec, -1), outputs=(spec,), grad_outputs=None)
    assert 8 * 2**30 < replace(case, call=call).memory < 12 * 2**30


@pytest.mark.skipif(not products._has_fast_kernel(), reason="needs oneDNN and AVX-512")
@pytest.mark.parametrize("shapes", [((256, 256), (256, 130)), ((2, 256, 256), (2, 256, 130))])
def test_fast_products_keep_float32s_precision(shapes):
    left, right = (torch.randn(shape) for shape in shapes)
    bias, exact = torch.randn(130), left.double() @ right.double()
    with products.fast_products([torch.empty(2**20)]):
        for a, b in ((left, right), (left.mT.contiguous().mT, right.mT.contiguous().mT)):
            assert torch.allclose((a @ b).double(), exact, 0, 2e-4)
        if left.dim() == 2:
            assert torch.allclose(torch.addmm(bias, left, right, alpha=2).double(), 2 * exact + bias, 0, 4e-4)
            assert torch.allclose(functional.linear(left, right.T, bias).double(), exact + bias, 0, 2e-4)


@pytest.mark.parametrize("dtype", CLASSIC_DTYPES)
def test_a_mapped_file_has_the_values_that_torch_reads_and_is_never_written(dtype, tmp_path):
    tensor = torch.randint(-3, 3, (1031, 1024)).to(dtype)
    content = file_head(dtype, tuple(tensor.shape)) + tensor.view(torch.uint8).numpy().tobytes()
    (tmp_path / "x.pt").write_bytes(content)
    assert torch.equal(torch.load(tmp_path / "x.pt", weights_only=True), tensor)
    loaded = load_tensor(tmp_path, TensorSpec(str(dtype).removeprefix("torch."), (1031, 1024), data_name="x.pt"))
    assert torch.equal(loaded, tensor)
    assert loaded.storage_offset() == loaded.data_ptr() % 64 == 0
    loaded.zero_()
    assert (tmp_path / "x.pt").read_bytes() == content


@pytest.mark.parametrize("shape", [(1, 300, 700), (700, 1, 300), (3, 200, 301), (70_000,)])
def test_one_changed_bit_is_seen_in_any_pair_of_layouts(shape):
    tensor = torch.randn(shape).bfloat16()
    for at in (0, tensor.numel() // 3, tensor.numel() - 1):
        other = tensor.clone()
        other.view(-1).view(torch.int16)[at] ^= 1
        for left, right in itertools.product((torch.clone, transposed, gapped), repeat=2):
            assert same_bits(left(tensor), right(tensor))
            assert not same_bits(left(tensor), right(other))
