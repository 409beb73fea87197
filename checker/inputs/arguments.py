"""A dumped call's values as torch objects."""

from collections.abc import Callable
from typing import Any

import torch

from bench_functions.api import Arguments, Recorded
from bench_functions.trees import map_leaves
from checker.dump.model import Call, DeviceName, DType, MemoryFormat, Omitted, Opaque, TensorSpec, tensor_specs
from checker.errors import InputError
from checker.inputs.files import torch_dtype

_MEMORY_FORMATS = ("contiguous_format", "channels_last", "channels_last_3d", "preserve_format")


def recorded_forms(call: Call) -> list[Recorded]:
    return [Recorded(spec.shape, torch_dtype(spec.dtype)) for spec in tensor_specs(call.outputs)]


def build_arguments(call: Call, make_tensor: Callable[[TensorSpec], torch.Tensor]) -> Arguments:
    """Devices are left out, since each side runs on its own. The output's dtype stands in for a lost one."""

    def convert(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return make_tensor(value)
        if isinstance(value, DType):
            return torch_dtype(value.name)
        if isinstance(value, MemoryFormat) and value.name in _MEMORY_FORMATS:
            return getattr(torch, value.name)
        if isinstance(value, Omitted):
            if not (outputs := recorded_forms(call)):
                raise InputError("the dump lost a dtype argument and has no output to tell it from")
            return outputs[0].dtype
        if isinstance(value, Opaque) and value.type.endswith(".Generator"):
            return None  # any generator must draw from the same law
        if isinstance(value, Opaque):
            raise InputError(f"an argument of type {value.type} cannot be rebuilt")
        return value

    last_lost = max((at for at, value in enumerate(call.args) if isinstance(value, Omitted)), default=0)
    args = [
        value
        for at, value in enumerate(call.args)
        if not isinstance(value, DeviceName) and not (isinstance(value, Omitted) and at < last_lost)
    ]
    kwargs = {name: value for name, value in call.kwargs.items() if name not in ("device", "pin_memory")}
    return Arguments(*map_leaves(convert, (args, kwargs)))
