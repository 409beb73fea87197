"""What `record` does on any framework: steps, options, overflow, checking, and the examples."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import checker
from checker.dump.model import tensor_specs
from checker.dump.reader import read_dump
from checker.dump.writer import file_name
from checker.errors import OptionError, OutputError
from checker.records import SkipReason, Status
from checker.training.recorder import checking, keepers

ROOT = Path(__file__).parents[2]


def record(path, **options):
    return checker.record(path, framework="pytorch", **options)


def keys(path):
    return list(json.loads(path.read_text())["data"])


def test_an_earlier_dump_is_kept(tmp_path):
    for make in (torch.ones, torch.zeros):
        with record(tmp_path):
            make(1)
    assert [keys(tmp_path / f"step{n}/rank0/dump.json") for n in (0, 1)] == [
        ["Torch.ones.0.forward"],
        ["Torch.zeros.0.forward"],
    ]
    for taken in ({"step": 1}, {"steps": [1, 5]}):
        with pytest.raises(OutputError, match="step1/rank0 holds an earlier dump"):
            record(tmp_path, **taken).__enter__()


def test_steps_ranks_and_apis_are_selected(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    for ranks in (3, [0, 1]):
        with record(tmp_path / str(ranks), steps=[1, 3], ranks=ranks, include="Torch.*", exclude="zeros") as recording:
            for _ in range(4):
                torch.ones(1).add(torch.zeros(1))
                recording.step()
    found = {str(path.relative_to(tmp_path)): keys(path) for path in tmp_path.rglob("dump.json")}
    assert found == {f"3/step{n}/rank3/dump.json": ["Torch.ones.0.forward"] for n in (1, 3)}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "tensors"}, "task must be"),
        ({"level": "L0"}, "needs `model`"),
        ({"steps": "1"}, "steps must be"),
        ({"overflow_nums": 0}, "overflow_nums"),
        ({"model": [nn.ReLU(), 3]}, "not int"),
        ({"standard": "L1"}, "no option standard"),
        ({"check": True, "replay": True}, "no option replay"),
        ({"check": True, "task": "statistics"}, "check needs"),
        ({"check": True, "standard": "best"}, "standard must be"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, cause):
    with pytest.raises(OptionError, match=cause):
        record(tmp_path, **options)


def test_misuse_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="cannot write"):
        record(tmp_path / "file/dump").__enter__()
    with pytest.warns(match="nothing was recorded"), record(tmp_path), pytest.raises(OptionError, match="already"):
        record(tmp_path).__enter__()


def test_the_dump_is_readable_while_it_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(keepers, "FLUSH_RECORDS", 2)
    with record(tmp_path) as recording:
        for _ in range(5):
            torch.ones(1)
        assert len(read_dump(recording.dumps[0]).calls) == 4
    stacks = json.loads(recording.dumps[0].with_name("stack.json").read_text())
    assert [name for names, _ in stacks.values() for name in names] == keys(recording.dumps[0])


def test_any_module_name_gives_its_own_file():
    names = {file_name(slot, ".pt") for slot in ("a/b", "a_b", "a b", "x" * 300, "x" * 301, "层", "\ud800")}
    assert len(names) == 7
    assert all("/" not in name and len(name.encode()) < 255 for name in names)


@pytest.mark.parametrize(("limit", "kept"), [(1, ["Tensor.exp_.0"]), (-1, ["Tensor.exp_.0", "Tensor.exp_.1"])])
def test_overflow_check_keeps_the_calls_that_overflow(tmp_path, limit, kept):
    with record(tmp_path, task="overflow_check", overflow_nums=limit) as recording:
        torch.randn(2, 2).masked_fill(torch.eye(2, dtype=torch.bool), -torch.inf).softmax(1)
        for _ in range(2):
            torch.full((2,), 100.0).exp_()
    dump = read_dump(recording.dumps[0])
    assert [call.name for call in dump.calls] == kept
    saved = sorted((dump.path.parent / "dump_tensor_data").iterdir())
    assert (len(saved), torch.load(saved[0]).tolist()) == (2 * len(kept), [100, 100])


def test_an_overflowing_gradient_comes_with_its_forward_record(tmp_path):
    from checker.analysis.overflow import find_overflow

    with record(tmp_path / "dump", task="overflow_check") as recording:
        torch.zeros(2, requires_grad=True).neg().sqrt().sum().backward()
    assert keys(recording.dumps[0]) == ["Tensor.sqrt.0.forward", "Tensor.sqrt.0.backward"]
    assert find_overflow(tmp_path / "dump", tmp_path / "out").found
    summary = (tmp_path / "out/summary.json").read_text()
    assert "Tensor.sqrt.0.backward" in summary
    assert "Tensor.sqrt.0.forward" not in summary


class WrongTanh(torch.utils._python_dispatch.TorchDispatchMode):
    """Faulty kernels, below the recorder as real ones are."""

    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return (
            torch.ops.aten.mul(result, 1.1) if function.__name__.startswith(("tanh.", "sigmoid_backward")) else result
        )


def test_check_keeps_only_failures_and_bounds_what_it_holds(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checking, "BATCH_CALLS", 4)
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(16, 16), nn.Tanh())), nn.Sigmoid())
    x = torch.randn(8, 16)
    batches = []
    submit = checking.Checks.submit
    monkeypatch.setattr(checking.Checks, "submit", lambda *args: (batches.append(len(args[1])), submit(*args))[1])
    with checker.record(tmp_path, model, check=True, workers=1, max_held=11_000 / 2**30) as recording, WrongTanh():
        model(x).sum().backward()

    results = {row.name: row.result for row in recording.run.rows}
    assert [name for name, result in results.items() if result.status is not Status.PASS] == [
        *(f"Torch.tanh.{n}" for n in range(5)),
        "Torch.sigmoid.0",
    ]
    assert results["Torch.sigmoid.0"].forward.status is Status.PASS
    assert results["Functional.linear.4"].backward.status is Status.PASS
    assert results["Functional.linear.0"].backward.skip_reason is SkipReason.RESOURCES

    kept = read_dump(recording.dumps[0]).calls
    assert sorted(call.api for call in kept) == ["Torch.sigmoid"] + 5 * ["Torch.tanh"]
    specs = tensor_specs(tuple((c.args, c.outputs, c.grad_outputs, c.leaf_gradients) for c in kept))
    assert {path.name for path in tmp_path.glob("step0/**/*.pt")} == {spec.data_name for spec in specs} - {None}
    assert sum(call.args[0].data_name is not None for call in kept) == 1 + checking.KEPT_PER_API
    assert batches == [4, 4, 4]

    summary = json.loads((tmp_path / "results/summary.json").read_text())
    assert (summary["exit_status"], summary["calls"]) == (1, 12)
    assert (tmp_path / "results" / results["Torch.sigmoid.0"].repro).is_file()
    assert "report.html" in capsys.readouterr().err


@pytest.mark.parametrize("framework", ["pytorch", "mindspore"])
def test_the_examples_reach_a_clean_report(tmp_path, framework):
    runpy.run_path(ROOT / f"examples/record_{framework}.py")["main"](tmp_path)
    summary = json.loads((tmp_path / "results/summary.json").read_text())
    assert (summary["findings"], summary["skips"]) == ([], [])
    assert summary["backward"]["judged"] > 5


RANK = """
import sys, torch, torch.distributed as dist, checker
rank = int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
with checker.record(sys.argv[1], model):
    model(torch.full((1, 2), rank + 1.0)).sum().backward()
    work = dist.all_reduce(torch.full((2,), rank + 1.0), op=dist.ReduceOp.MAX, group=dist.group.WORLD, async_op=True)
    work.wait()
    dist.all_gather([torch.empty(1), torch.empty(1)], torch.full((1,), rank + 1.0))
    message = torch.full((1,), rank + 1.0)
    dist.batch_isend_irecv([dist.P2POp((dist.isend, dist.irecv)[rank], message, 1 - rank)])[0].wait()
assert message.item() == 1
assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
dist.destroy_process_group()
"""


def test_two_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, tmp_path, str(n)], env=environment) for n in (0, 1)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in (0, 1):
        calls = {call.name: call for call in read_dump(tmp_path / f"step0/rank{rank}/dump.json").calls}
        reduce, gather = calls["Distributed.all_reduce.0"], calls["Distributed.all_gather.0"]
        assert (reduce.args[0].max, reduce.outputs[0].max, reduce.kwargs["group"].ranks) == (rank + 1, 2, (0, 1))
        assert "MAX" in reduce.kwargs["op"]
        assert (gather.args[0], [spec.max for spec in gather.outputs[0]]) == (None, [1, 2])
        assert calls["Functional.linear.0"].leaf_gradients[1].max == rank + 1


PEER = """
import sys, torch
from benchmarks.recording import build, peer_recorder
model, step = build(1, 32, 8)
with peer_recorder(sys.argv[1], model, "statistics", "mix")():
    step()
"""


@pytest.mark.skipif("PEER_PYTHON" not in os.environ, reason="PEER_PYTHON does not name a Python that has msprobe")
def test_names_and_statistics_agree_with_msprobes(tmp_path):
    from benchmarks.recording import build

    subprocess.run([os.environ["PEER_PYTHON"], "-c", PEER, tmp_path / "theirs"], cwd=ROOT, check=True)
    model, step = build(1, 32, 8)
    with checker.record(tmp_path / "ours", model) as recording:
        step()
    ours = json.loads(recording.dumps[0].read_text())["data"]
    theirs = json.loads(next((tmp_path / "theirs").rglob("dump.json")).read_text())["data"]
    assert not theirs.keys() - ours.keys()
    for name in (name for name in theirs if ".forward" in name):
        for statistic in ("shape", "Max", "Min", "Norm"):
            assert ours[name]["output"][0][statistic] == pytest.approx(theirs[name]["output"][0][statistic], rel=1e-5)


def test_a_numbered_call_is_selected_as_in_a_run(tmp_path):
    with record(tmp_path, include=["Torch.ones.[12]", "zeros"], exclude="Torch.ones.1") as recording:
        for make in (torch.ones, torch.ones, torch.ones, torch.zeros):
            make(1)
    assert keys(recording.dumps[0]) == ["Torch.ones.2.forward", "Torch.zeros.0.forward"]


def test_workers_that_cannot_start_leave_no_hooks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("cannot fork")

    monkeypatch.setattr(checking.WorkerPool, "start_imports", refuse)
    call_module = nn.Module.__call__
    with pytest.raises(OSError, match="cannot fork"):
        record(tmp_path, check=True).__enter__()
    assert nn.Module.__call__ is call_module
    with record(tmp_path) as recording:
        torch.ones(1)
    assert keys(recording.dumps[0]) == ["Torch.ones.0.forward"]
