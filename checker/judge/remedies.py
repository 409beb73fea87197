"""Causes that are known traits of a framework on a device, and what turns each off."""

from checker.judge.observations import Observation
from checker.records import TANH_GELU

# By framework, kind of device and cause.
_REMEDIES = {
    ("pytorch", "npu", TANH_GELU): "torch_npu uses it unless TORCH_NPU_USE_COMPATIBLE_IMPL=1 is set",
}


def add_remedies(observation: Observation, framework: str, device: str | None) -> None:
    """To its causes. `device` is None where a dump does not say what made it, which is most often an NPU."""
    for score in observation.scores:
        if remedy := _REMEDIES.get((framework, device or "npu", score.cause)):
            score.cause += f": {remedy}"
