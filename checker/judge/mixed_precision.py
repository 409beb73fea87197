"""Mixed precision casts a call's inputs after the dumper has seen them. The output's dtype tells to what."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from bench_functions.api import Api, Arguments, Kind, Recorded
from bench_functions.trees import leaves
from checker.scoring.precision import dtype_name


class Cast(NamedTuple):
    dtype: torch.dtype
    certain: bool = True  # False: the kernel may also take the dtypes as dumped, as a norm takes float32 weights
    note: str = ""


def implicit_cast(
    framework: str, name: str, api: Api, arguments: Arguments, recorded: Sequence[Recorded]
) -> Cast | None:
    given = {tensor.dtype for tensor in arguments.tensors if tensor.is_floating_point()}
    # Statistics beside the main output stay in float32.
    floating = (output.dtype for output in recorded if output.dtype.is_floating_point)
    result = min(floating, key=lambda dtype: dtype.itemsize, default=None)
    names_dtype = any(isinstance(x, torch.dtype) for x in leaves((arguments.args, arguments.kwargs)))
    sets_own_dtype = names_dtype or api.casts or name.startswith("NPU.")
    if result is None or sets_own_dtype or given <= {result} or api.kind is Kind.SHAPE_ONLY:
        return None
    lowered = result.itemsize == 2 and torch.float32 in given
    promotes_itself = api.kind in (Kind.POINTWISE, Kind.EXACT) and result in given
    raised = result == torch.float32 and torch.float64 not in given and not promotes_itself
    if api.kind is not Kind.EXACT and (raised or (lowered and api.autocast)):
        return Cast(result, note=f"the inputs are cast to {dtype_name(result)}, as under mixed precision")
    # Autocast has lists of operators; a MindSpore cell under `to_float` casts the inputs of every one.
    if framework != "mindspore" or not (lowered or raised):
        return None
    note = f"the inputs are cast to {dtype_name(result)}, as under to_float"
    certain = api.kind is not Kind.RANDOM and (result not in given or (promotes_itself and not api.mutates))
    return Cast(result, certain, note)
