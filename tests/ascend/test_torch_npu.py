"""What is particular to torch_npu: formats, work on the host, its variables, and how it is loaded."""

import json

import pytest

from checker.records import SkipReason, Status
from tests.dumps import call, tensor, write_dump

RECORD = """
import sys, torch, torch_npu, checker

torch.npu.config.allow_internal_format = True
x = torch.randn(8, 48).bfloat16().npu()
weight = torch_npu.npu_format_cast(torch.randn(32, 48).bfloat16().npu(), 29)
for task in ("statistics", "tensor"):
    with checker.record(f"{sys.argv[1]}/{task}", task=task):
        torch.matmul(x, weight.t())
        torch.mul(x, torch.tensor(3.0))
        torch.tensor_split(x, torch.tensor([2, 5]))
# As a training script would: torch_npu is loaded here, and must not be in MindSpore's workers.
run = checker.check(sys.argv[2], f"{sys.argv[1]}/out", device="npu", references=sys.argv[3])
print(run.rows[0].result.status.value)
"""
ALONE = """
import sys
assert "torch_npu" not in sys.modules or "mindspore" not in sys.modules
"""

ON_STALE_MEMORY = """
import torch, torch_npu
from torch.nn import functional

spectrum, x = torch.randn(3, 4).cfloat(), torch.randn(4, 5)
for stale in (0, 1, 255):
    freed = [torch.full((512,), stale, dtype=torch.uint8).npu() for _ in range(200)]
    del freed
    assert torch.istft(spectrum.npu(), 4).shape == (3,)
    weights = torch.tensor([1, 2, 1, 3, 1])
    torch.testing.assert_close(torch.cov(x.npu(), fweights=weights.npu()).cpu(), torch.cov(x, fweights=weights))
    table, picks = x.npu().requires_grad_(), torch.tensor([[1, 0, 3, 2, 0]] * 4).npu()
    functional.embedding_bag(picks, table, mode="max").sum().backward()
    functional.multilabel_margin_loss(table, picks).backward()
    table.grad, on_host = None, x.clone().requires_grad_()
    for each in (table, on_host):
        (each.unfold(1, 3, 2) ** 2).sum().backward()
    torch.testing.assert_close(table.grad.cpu(), on_host.grad)
print("done")
"""


def t(*shape, dtype="float32", low=-2.0, high=2.0, **extra):
    return tensor(shape, low, high, f"torch.{dtype}", **extra)


@pytest.fixture(scope="module")
def recorded(built_rig):
    built_rig.reset()
    folder = built_rig.new_folder()
    other = write_dump(folder / "mindspore", call("Mint.neg.0", [tensor([3])], [tensor([3])]))
    (folder / "alone.py").write_text(ALONE)
    assert built_rig.python("-c", RECORD, folder, other, folder / "alone.py").split() == ["pass"]
    return folder


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_replay_restores_formats_and_leaves_host_tensors_there(rig, recorded, task):
    rig.reset()
    rows = rig.check(recorded / task, replay=True, probe="none").rows
    assert [(row.result.status, row.result.notes) for row in rows] == [(Status.PASS, [])] * len(rows)
    assert {"MatmulWeightNz", "Muls"} <= set(rig.launched()) and not {"Matmul", "Mm", "Mul"} & set(rig.launched())


def test_a_fault_of_the_nz_kernel_is_found_and_its_script_shows_it(rig, recorded):
    rig.plant("MatmulWeightNz:wrong")
    run = rig.check(recorded / "statistics")
    (row,) = (row for row in run.rows if row.result.status is not Status.PASS)
    assert row.api == "Torch.matmul"
    assert "WRONG: output 0" in rig.python(run.folder / row.result.repro, status=1)


def test_every_row_says_which_pass_ran_on_the_host(rig):
    x = t(4, 6, low=0.5, requires_grad=True)
    results = rig.judged(
        call("Torch.lgamma.0", [x], [x], grads=[x]), call("Tensor.lgamma.0", [x], [x]), call("Torch.neg.0", [x], [x])
    )
    passes = [[note.split()[-5] for note in result.notes if "on the host" in note] for result in results.values()]
    assert passes == [["forward", "backward"], ["forward"], []]
    assert {result.status for result in results.values()} == {Status.PASS}


def test_a_kernel_that_goes_to_the_host_without_a_warning_is_noted_too(rig):
    x, index = t(4, 6), t(4, 6, dtype="int64", low=0, high=3)
    results = rig.judged(
        call("Torch.scatter_reduce.0", [x, 0, index, x, "amax"], [x]),
        call("Torch.linalg.inv.0", [t(4, 4)], [t(4, 4)]),  # on the host it copies a scalar
        call("Tensor.cpu.0", [x], [x]),
    )
    assert ["on the host" in str(result.notes) for result in results.values()] == [True, True, False]
    assert {result.status for result in results.values()} == {Status.PASS}


def test_an_operator_whose_library_is_missing_is_a_skip_that_names_it(rig):
    x, total = t(6, 4, dtype="bfloat16"), t(4, 4)
    (result,) = rig.judged(call("NPU._npu_matmul_add_fp32.0", [x, x, total], [None])).values()
    assert result.forward.skip_reason is SkipReason.NO_KERNEL
    assert ".so: cannot open shared object file" in result.forward.message


def test_results_record_the_variable_that_gives_the_exact_gelu(rig, tmp_path):
    dump = write_dump(tmp_path, call("Functional.gelu.0", [t(50, 40)], [t(50, 40)]), framework="pytorch")
    run = ("-m", "checker", "run", dump, "--device", "npu", "--strict", "-o", tmp_path / "out")
    assert "TORCH_NPU_USE_COMPATIBLE_IMPL=1" in rig.python(*run, TORCH_NPU_USE_COMPATIBLE_IMPL="1")
    environment = json.loads((tmp_path / "out/summary.json").read_text())["environment"]
    assert environment["variables"] == {"TORCH_NPU_USE_COMPATIBLE_IMPL": "1"}


def test_commands_that_need_no_device_work_without_canns_environment(rig):
    assert "NPU.npu_swiglu" in rig.python("-m", "checker", "apis", "--framework", "pytorch", LD_LIBRARY_PATH="")


def test_calls_that_branch_on_a_kernels_values_do_not_depend_on_stale_memory(rig):
    assert rig.python("-c", ON_STALE_MEMORY).split()[-1] == "done"
