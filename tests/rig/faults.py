"""Faults that a test plants in kernels: the file that RIG_FAULTS names has words such as `Silu:wrong`.

`Cos:hang@1` strikes on device 1 alone. Faults that touch a kernel's tensors need a kernel that computes.
"""

import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path

ADDRESS_OUT_OF_RANGE = 507035
INVALID_PARAMETER = 161002


@dataclass
class Failure(Exception):
    """What an entry point answers in place of success."""

    code: int
    message: str
    is_fault: bool = False  # the launch seems to succeed, and every wait for the device fails from then on


def planted(name, device):
    for entry in Path(os.environ.get("RIG_FAULTS", os.devnull)).read_text().split():
        kernel, _, fault = entry.partition(":")
        fault, _, only_on = fault.partition("@")
        if kernel == name and only_on in ("", str(device)):
            return fault
    return None


def refusal(name):
    """In the form that CANN gives it."""
    return (
        f"[PID: {os.getpid()}] 2026-01-01-00:00:00.000.000 AclNN_Parameter_Error(EZ1001): "
        "Tensor self not implemented for DT_BFLOAT16, should be in dtype support list [DT_FLOAT,DT_FLOAT16,]."
        f"\n        TraceBack (most recent call last):\n        Check of {name} failed.\n"
    )


def wrong(host, plan):
    """The last row of the first output is halved."""
    plan.run()
    values = plan.outputs[0].values()
    values.reshape(-1)[-values.shape[-1] :] /= 2
    plan.outputs[0].assign(values)


def infinite(host, plan):
    plan.outputs[0].assign(float("inf"))


def fault(host, plan):
    message = (
        "EZ9999: Inner Error!\nEZ9999: [PID: 1] 2026-01-01-00:00:00.000.000 The error from device(chipId:0, dieId:0), "
        "serial number is 1, there is an aivec error exception, core id is 7, error code = 0x800000.\n"
        "        TraceBack (most recent call last):\n"
        "        The extend info: errcode:(0x800000, 0, 0) errorStr: The DDR address of the MTE instruction is out of "
        "range.\n"
    )
    raise Failure(ADDRESS_OUT_OF_RANGE, message, is_fault=True)


def hang(host, plan):
    os.read(0, 1)  # the host sends nothing until it has an answer, so this waits for its end


def strided_fault(host, plan):
    if not all(tensor.is_contiguous for tensor in plan.inputs):
        fault(host, plan)
    plan.run()


def overrun(host, plan):
    """It writes just past its first input."""
    plan.run()
    host.write(plan.inputs[0].start + plan.inputs[0].size, bytes(4))


def dirty(host, plan):
    """It uses its first input as work space."""
    plan.run()
    plan.inputs[0].assign(0)


def same_draw(host, plan):
    """It ignores its last argument, the place in the random stream."""
    plan.arguments[-1] = "int", 0
    plan.run()


_launches = count()


def unsteady(host, plan):
    """Wrong in every third launch."""
    if next(_launches) % 3 == 2:
        wrong(host, plan)
    else:
        plan.run()


_KINDS = (wrong, infinite, fault, hang, strided_fault, overrun, dirty, same_draw, unsteady)
AT_LAUNCH = {kind.__name__: kind for kind in _KINDS}
