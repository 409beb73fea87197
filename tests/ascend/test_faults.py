"""What a row says when a kernel of the rig misbehaves, under both frameworks."""

import pytest

from checker.devices.messages import refusal
from checker.records import Failure, SkipReason, Status
from tests.dumps import call, tensor

pytestmark = pytest.mark.parametrize("framework", ["pytorch", "mindspore"])


@pytest.fixture
def judged(rig, framework):
    """The results of these functions of one bfloat16 tensor, which run in one worker."""

    def run(*functions, **settings):
        prefix, dtype = ("Torch", "torch.bfloat16") if framework == "pytorch" else ("Mint", "BFloat16")
        x = tensor([6, 20], dtype=dtype)
        calls = (call(f"{prefix}.{function}.0", [x], [x]) for function in functions)
        return list(rig.judged(*calls, framework=framework, **settings).values())

    return run


def test_a_fault_in_a_probe_is_an_error_and_spoils_no_other_call(rig, judged):
    rig.plant("Abs:strided_fault")
    faulting, *others = judged("abs", "neg", "cos")
    assert (faulting.status, faulting.forward.symptom.probe) == (Status.ERROR, "layout")
    assert "EZ9999: The error from device" in faulting.forward.message
    assert "The DDR address of the MTE instruction is out of range" in faulting.forward.message
    assert [(result.status, result.notes) for result in others] == [(Status.PASS, [])] * 2


def test_a_refused_dtype_is_a_skip_with_canns_reason(rig, judged):
    """The rig's workers are started under TASK_QUEUE_ENABLE=2, where the refusal would come from the queue."""
    rig.plant("Abs:refuse")
    refused, *others = judged("abs", "neg", "cos")
    assert refused.forward.skip_reason is SkipReason.NO_KERNEL
    assert "(EZ1001): Tensor self not implemented for DT_BFLOAT16" in refused.forward.message
    assert "PID" not in refused.forward.message
    assert [(result.status, result.notes) for result in others] == [(Status.PASS, [])] * 2


def test_a_process_id_is_not_taken_for_a_fault_code(framework):
    trace = "[ERROR] 2026-01-01-00:00:00 (PID:507035, Device:0, RankID:-1) ERR00100\n" if framework == "pytorch" else ""
    error = RuntimeError(f"{trace}EZ1001: [PID: 507035] Tensor self not implemented for DT_DOUBLE")
    assert refusal(error) is SkipReason.NO_KERNEL


def test_damage_to_memory_and_an_unsteady_kernel_are_found(rig, judged):
    rig.plant("Abs:overrun", "Cos:dirty", "Sin:unsteady")
    overrun, dirty, unsteady = (result.forward.symptom for result in judged("abs", "cos", "sin"))
    assert (overrun.failure, dirty.failure) == (Failure.OVERRUN, Failure.CHANGED_INPUT)
    assert unsteady.failure is Failure.VALUES and unsteady.intermittent


def test_a_wrong_cast_kernel_is_not_blamed_on_other_operators(rig, judged):
    rig.plant("Cast:refuse")
    assert judged("neg")[0].status is Status.PASS


def test_a_fault_of_one_device_does_not_show_on_the_other(rig, judged):
    rig.plant("Neg:wrong@1")
    assert [judged("neg", device=f"npu:{index}")[0].status for index in (0, 1)] == [Status.PASS, Status.ERROR]


def test_a_generator_that_stands_still_is_found(rig, framework):
    name, dtype = ("Torch", "torch.float32") if framework == "pytorch" else ("Mint", "Float32")
    x = tensor([50, 40], 0, 1, dtype)
    draw = call(f"{name}.rand_like.0", [x], [x])
    assert [result.status for result in rig.judged(draw, framework=framework).values()] == [Status.PASS]
    rig.plant("InplaceUniform:same_draw")
    (result,) = rig.judged(draw, framework=framework).values()
    assert result.forward.symptom.failure is Failure.SAME_DRAW
