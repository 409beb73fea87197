"""Autograd Functions, compiled graphs, tensor subclasses and named functions each get a row, and a verdict."""

import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import checker
from checker.analysis.compare import compare
from checker.analysis.overflow import find_overflow
from checker.dump.reader import read_dump
from checker.errors import OptionError
from checker.records import SkipReason, Status
from checker.reports.summary import summarise
from tests.training import autograd_functions as functions
from tests.training.autograd_functions import CALLS, gelu, gelu_slope, unseen

REFERENCES = """
from bench_functions.api import Api, Kind
from bench_functions.registry import register
from tests.training.autograd_functions import gelu

def doubling(x, out):
    out.copy_(x * 2)

register("pytorch", "Function.Referenced", Api(gelu, Kind.ROWWISE))
register("pytorch", "Custom.doubling", Api(doubling, Kind.POINTWISE))
"""


def record(folder, step, **options):
    with checker.record(folder, framework="pytorch", **options) as recording:
        step()
    return recording.dumps[0]


def judge(dump, pool, **options):
    run = checker.check(dump, dump.parent / "results", pool=pool, **options)
    return {row.name.removesuffix(".0"): row.result for row in run.rows}, summarise(run)


def statuses(result):
    return [verdict.status.value for verdict in result.verdicts.values()]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    path = tmp_path_factory.mktemp("references") / "references.py"
    path.write_text(REFERENCES)
    return [str(path)]


@pytest.fixture(
    scope="module", params=[("tensor", torch.float32), ("tensor", torch.bfloat16), ("statistics", torch.float32)]
)
def judged(request, tmp_path_factory, pool, references):
    task, dtype = request.param
    dump = record(tmp_path_factory.mktemp("functions"), lambda: functions.run_all(dtype), task=task)
    results, _ = judge(dump, pool, include=["Function.*", "Memory.*"], references=references)
    assert not any(name.startswith("Memory") for name in results)
    return task, {name.removeprefix("Function."): result for name, result in results.items()}


def test_a_right_backward_passes(judged):
    task, results = judged
    assert {name: statuses(results[name]) for name in functions.RIGHT} == dict.fromkeys(functions.RIGHT, ["pass"] * 2)
    # Synthesised tables lack the equal halves that this backward relies on.
    assert statuses(results["Rotary"]) == ["pass", "pass" if task == "tensor" else "SKIP"]


def test_a_wrong_backward_is_found(judged):
    task, results = judged
    for name in functions.WRONG:
        assert statuses(results[name]) == ["pass", "error" if task == "tensor" else "warning"], name
    (score,) = results["ScaledGelu"].backward.scores
    assert "1.3 times" in score.cause or score.tested_dtype == "bfloat16"


def test_a_backward_that_is_not_meant_to_be_the_derivative_is_not_blamed(judged):
    _, results = judged
    for name in functions.ON_PURPOSE:
        assert statuses(results[name]) == ["pass", "SKIP"], name
        assert "need not be" in results[name].backward.message
    assert results["Withholding"].notes == ["not judged: it gives no gradient for 1 of the tensors that need one"]


def test_an_opaque_function_is_skipped_unless_it_makes_nan_or_has_a_reference(judged):
    task, results = judged
    for name in ("Unseen", "UnseenFill", "Dropping"):
        assert [verdict.skip_reason for verdict in results[name].verdicts.values()] == [SkipReason.OPAQUE] * 2
    assert statuses(results["UnseenNan"]) == ["SKIP", "error"]
    on_real_tensors = ["pass", "error"] if task == "tensor" else None
    assert statuses(results["UnseenBackward"]) == (on_real_tensors or ["pass", "SKIP"])
    assert statuses(results["Referenced"]) == (on_real_tensors or ["SKIP", "SKIP"])


def test_functions_keep_their_results_and_their_memory(tmp_path):
    def step():
        x = torch.linspace(-2, 2, 128).view(8, 16).requires_grad_()
        hidden = x * 1
        memory = torch.multiprocessing.reductions.StorageWeakRef(hidden.untyped_storage())
        CALLS["InPlaceBackward"](CALLS["Gelu"](hidden)).sin().sum().backward()
        del hidden
        found.append((x.grad, memory.expired()))

    found = []
    step()
    record(tmp_path, step)
    assert torch.equal(found[0][0], found[1][0])
    assert found[1][1]


@pytest.mark.parametrize("task", ["statistics", "overflow_check"])
def test_overflow_names_an_opaque_function(tmp_path, task):
    dump = record(
        tmp_path, lambda: CALLS["UnseenNan"](torch.ones(2, requires_grad=True).exp()).sum().backward(), task=task
    )
    assert [finding.name for finding in find_overflow(dump, tmp_path / "out").findings] == [
        "Function.UnseenNan.0.backward"
    ]


def test_a_name_outside_the_catalogue_in_a_program_is_not_called(tmp_path, pool):
    dump = record(tmp_path, lambda: CALLS["Gelu"](torch.ones(2)), task="tensor", include="Function.*")
    content = json.loads(dump.read_text())
    program = content["data"]["Function.Gelu.0.forward"]["composite"]["program"]
    program["steps"][0].update(api="Torch.save", args=[{"ref": 1}, str(tmp_path / "saved")])
    dump.write_text(json.dumps(content))
    assert "Torch.save" in judge(dump, pool)[0]["Function.Gelu"].forward.message
    assert not (tmp_path / "saved").exists()
    program["steps"] = "none"
    dump.write_text(json.dumps(content))
    assert "`steps` is not a list" in read_dump(dump).calls[0].problem


def spoiling(change):
    """A compiler that gets tanh wrong, in a kernel that is not seen."""

    def backend(module, _inputs):
        for node in module.graph.nodes:
            if node.target is torch.tanh:
                node.target = unseen(lambda x: change(x.tanh()))
        module.recompile()
        return module.forward

    return backend


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 4)

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        torch._dynamo.graph_break()
        picked = torch.vmap(lambda row: row > 0.1)(x)
        return self.second(torch.tanh(x * picked))


def compiled_step(backend, autocast=False):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, x = Broken(), torch.randn(8, 16)
    compiled = torch.compile(model, backend=backend)

    def step():
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            compiled(x).float().square().sum().backward()
        return model.first.weight.grad

    return step


@pytest.mark.parametrize("autocast", [False, True])
def test_each_compiled_graph_is_judged_against_its_eager_code(tmp_path, pool, autocast):
    step, gradients = compiled_step("aot_eager", autocast), []
    dump = record(tmp_path, lambda: gradients.append(step()), task="tensor")
    results, summary = judge(dump, pool)
    assert [statuses(result) for name, result in results.items() if "Compiled" in name] == [["pass", "pass"]] * 2
    assert summary.counts[Status.PASS] == summary.calls
    assert torch.equal(gradients[0], step())


def test_a_miscompiled_graph_is_named_by_every_command(tmp_path, pool):
    golden = record(tmp_path / "golden", compiled_step(spoiling(lambda y: y)))
    results, summary = judge(golden, pool, include="Compiled.*")
    assert (results["Compiled.Broken"].forward.skip_reason, summary.coverage) == (SkipReason.OPAQUE, 0)

    wrong = record(tmp_path / "wrong", compiled_step(spoiling(lambda y: y * 1.05)), task="tensor")
    results, _ = judge(wrong, pool, include="Compiled.*")
    assert (statuses(results["Compiled.Broken"]), statuses(results["Compiled.Broken.1"])) == (
        ["pass"] * 2,
        ["error"] * 2,
    )
    assert "Compiled.Broken.1" in compare(wrong, golden, tmp_path / "compared").text()

    spoilt = record(tmp_path / "spoilt", compiled_step(spoiling(lambda y: y * torch.nan)))
    assert find_overflow(spoilt, tmp_path / "searched").first.name == "Compiled.Broken.1.forward"


def test_a_function_is_judged_through_the_graphs_that_it_calls(tmp_path, pool):
    compiled = torch.compile(lambda x: gelu(x.detach()), backend="aot_eager")
    functions.define("Fused", compiled, lambda g, x: 1.3 * g * gelu_slope(x))
    fused = CALLS.pop("Fused")
    dump = record(tmp_path, lambda: fused(torch.randn(8, 16, requires_grad=True)).sum().backward(), task="tensor")
    assert statuses(judge(dump, pool, include="Function.*")[0]["Function.Fused"]) == ["pass", "error"]


@pytest.mark.filterwarnings("ignore")
def test_torchscript_has_a_row_that_counts_against_coverage(tmp_path, pool):
    function, layer = torch.jit.script(gelu), torch.jit.script(nn.Linear(2, 2))
    results, summary = judge(record(tmp_path, lambda: layer(function(torch.ones(2))).sum().backward()), pool)
    assert "TorchScript" in results["Compiled.gelu"].forward.message
    assert (results["Compiled.forward"].backward.skip_reason, summary.coverage) == (SkipReason.OPAQUE, 0.5)


def test_a_program_survives_tools_that_sort_keys_and_rewrite_numbers(tmp_path):
    dump = record(tmp_path, lambda: CALLS["CrossEntropy"](torch.ones(8, 16, requires_grad=True)).sum().backward())
    (before,) = (call.composite for call in read_dump(dump).calls if call.composite)
    dump.write_text(json.dumps(json.loads(dump.read_text(), parse_int=float), sort_keys=True))
    assert [call.composite for call in read_dump(dump).calls if call.composite] == [before]
    assert before.backward.steps


class Quantised(torch.Tensor):
    @staticmethod
    def __new__(cls, integers, scale):
        tensor = cls._make_wrapper_subclass(cls, integers.shape, dtype=scale.dtype)
        tensor.integers, tensor.scale = integers, scale
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, kinds, args=(), kwargs=None):
        if function is torch.ops.aten.t.default:
            return cls(args[0].integers.t(), args[0].scale)
        args, kwargs = tree_map_only(cls, lambda x: x.integers.to(x.dtype) * x.scale, (args, kwargs or {}))
        return function(*args, **kwargs)


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_subclass_is_judged_as_its_own_calls_or_skipped(tmp_path, pool, task):
    weight, x = Quantised(torch.randint(-127, 127, (4, 16), dtype=torch.int8), torch.tensor(0.01)), torch.randn(8, 16)
    sparse = torch.eye(8).to_sparse()
    dump = record(tmp_path, lambda: (F.linear(x, weight), weight.t(), torch.mm(sparse, x)), task=task)
    linear = next(call for call in read_dump(dump).calls if call.api == "Functional.linear")
    assert [spec.dtype for spec in linear.kwargs["captured"]] == ["int8", "float32"]
    assert [step.api for step in linear.composite.forward.steps][-3:] == ["Tensor.to", "Tensor.__mul__", "Aten.mm"]
    results, _ = judge(dump, pool)
    assert statuses(results["Functional.linear"]) == ["pass"]
    skipped = [result.forward for result in results.values() if result.status is Status.SKIP]
    assert [verdict.skip_reason for verdict in skipped] == [SkipReason.OPAQUE] * 2
    assert ("subclass" in skipped[0].message, "sparse" in skipped[1].message) == (True, True)


class Doubled(torch.Tensor):
    """It has memory of its own, and another meaning for `linear`."""

    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        if function is not F.linear:
            return super().__torch_function__(function, kinds, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return F.linear(args[0], args[1] * 2)


def test_a_subclass_with_functions_of_its_own_is_judged_by_their_meaning(tmp_path, pool):
    weight, x = torch.randn(4, 16).as_subclass(Doubled), torch.randn(8, 16, requires_grad=True)
    dump = record(tmp_path, lambda: F.linear(x, F.relu(weight + 1).exp()).backward(torch.ones(8, 4)), task="tensor")
    results, _ = judge(dump, pool)
    assert statuses(results["Functional.linear"]) == ["pass", "pass"]
    assert {status for result in results.values() for status in statuses(result)} == {"pass"}
    assert list(results)[-4:-1] == ["Tensor.__mul__", "Functional.linear.1", "Functional.linear"]


class Kernel:
    """As Triton's are launched."""

    def __init__(self, factor):
        self.factor = factor

    def __getitem__(self, grid):
        return lambda *args: self.run(*args, grid=grid, warmup=False)

    def run(self, x, out, grid, warmup):
        unseen(lambda: out.data.copy_(x * self.factor))()


@pytest.mark.parametrize(("factor", "status"), [(2, "pass"), (2.1, "error")])
def test_named_functions(tmp_path, pool, references, monkeypatch, factor, status):
    kernels = types.ModuleType("my_kernels")
    kernels.doubling, kernels.closed, kernels.plain = Kernel(factor), unseen(torch.log), lambda x: x.exp() * x.detach()
    monkeypatch.setitem(sys.modules, "my_kernels", kernels)

    def step():
        x = torch.randn(8, 16)
        kernels.doubling[(1,)](x, torch.zeros_like(x))
        kernels.closed(x)
        kernels.plain(x.requires_grad_()).sum().backward()

    named = [f"my_kernels.{name}" for name in ("doubling", "closed", "plain")]
    results, _ = judge(record(tmp_path, step, task="tensor", functions=named), pool, references=references)
    found = [statuses(results[f"Custom.{name}"]) for name in ("doubling", "closed", "plain")]
    assert found == [[status], ["error"], ["pass", "pass"]]
    assert "run" not in vars(kernels.doubling)


def test_a_function_that_cannot_be_imported_is_refused(tmp_path):
    with pytest.raises(OptionError, match="cannot import 'no_such"):
        record(tmp_path, lambda: None, functions="no_such.kernel")
    assert torch._C._len_torch_function_stack() == 0


def test_functions_that_communicate_are_not_blamed(tmp_path, pool):
    script = Path(__file__).parent / "scripts" / "tensor_parallel.py"
    ranks = [subprocess.Popen([sys.executable, script, tmp_path, str(rank)]) for rank in range(2)]
    assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    for task in ("statistics", "tensor"):
        run = checker.check(tmp_path / task, tmp_path / f"{task}-results", pool=pool, include="Function.*")
        results = [row.result for row in run.rows if row.api.startswith("Function.")]
        assert [statuses(result) for result in results] == [["pass", "SKIP"]] * 8
        assert all("need not be" in result.backward.message for result in results)
