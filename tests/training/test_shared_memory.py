"""How a live check hands its tensors over."""

import os
import threading

import numpy as np
import pytest
import torch

import checker
from checker.dump.model import TensorSpec
from checker.dump.shared_memory import SharedMemory
from checker.frameworks.pytorch import PyTorch
from checker.inputs.files import load_shared
from checker.records import Status
from checker.training.recorder import checking
from checker.training.recorder.instrument import Instrument
from checker.training.recorder.pytorch import PyTorchInstrument


@pytest.mark.parametrize("shape", [(), (3, 5), (700, 1000)])
@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "complex64", "float8_e4m3fn", "int64"])
def test_a_worker_and_a_kept_failure_get_the_values_that_the_tensor_had(shape, dtype):
    instrument, memory = PyTorchInstrument(PyTorch()), SharedMemory()
    values = torch.randint(2, shape[::-1]).t()
    tensor = values.to(getattr(torch, dtype), copy=True)
    leases = [instrument.share(each, memory) for each in (torch.ones(3), tensor, torch.empty(0), torch.ones(3))]
    tensor.zero_()
    region = leases[1].region
    load_shared(region, TensorSpec(dtype, shape)).zero_()
    for found in (load_shared(region, TensorSpec(dtype, shape)), instrument.shared_values(region, shape)):
        assert found.dtype == tensor.dtype
        assert torch.equal(found.to(torch.complex64), values.to(torch.complex64))
    memory.close()


def test_an_array_may_hold_a_narrower_dtype_as_mindspores_do():
    memory, array = SharedMemory(), np.array([[1.5, -2.0], [0.25, 3.0]], ">f4").T
    lease = Instrument.share(PyTorchInstrument(PyTorch()), array, memory)
    loaded = load_shared(lease.region, TensorSpec("bfloat16", (2, 2)))
    assert (loaded.dtype, loaded.tolist()) == (torch.bfloat16, array.tolist())
    memory.close()


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Linux only")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_memory_is_freed_with_its_lease_but_not_by_a_forked_process():
    memory = SharedMemory()
    kept, lease = (memory.put(memoryview(b"x" * 2**22), "uint8") for _ in range(2))
    region = lease.region
    if not (child := os.fork()):
        del lease
        os._exit(0)
    os.waitpid(child, 0)
    assert region.read()[:] == b"x" * 2**22
    del lease
    assert os.stat(region.path).st_blocks * 512 == kept.nbytes
    assert kept.region.read()[:] == b"x" * 2**22
    memory.close()


def test_the_step_goes_on_while_its_calls_are_judged(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "BATCH_CALLS", 1)
    step_is_over, judge = threading.Event(), checking.Checks._judge
    monkeypatch.setattr(checking.Checks, "_judge", lambda *args: step_is_over.wait(60) and judge(*args))
    x = torch.randn(600, 500)
    with checker.record(tmp_path, framework="pytorch", check=True, workers=1) as recording:
        x.exp().sum()
        x.add_(1)
        assert not list(tmp_path.rglob("*.pt"))
        step_is_over.set()
    assert [row.result.status for row in recording.run.rows] == 3 * [Status.PASS]
