"""Mixed precision casts a call's inputs after the dumper has seen them. The output's dtype tells to what."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from bench_functions.api import Api, Arguments, Kind, Reading, Recorded
from bench_functions.trees import leaves
from checker.scoring.precision import dtype_name


class Cast(NamedTuple):
    dtype: torch.dtype
    certain: bool = True  # False: the kernel may also take the dtypes as dumped, as a norm takes float32 weights
    note: str = ""


def promoted_by_scalar(framework: str, reading: Reading, api: Api, recorded: Sequence[Recorded]) -> Reading | None:
    """Many of MindSpore's operators let a 0-d tensor widen the result. In torch only a tensor with axes does."""
    tensors, api = reading.arguments.tensors, reading.api or api
    if framework != "mindspore" or not recorded or api.kind not in (Kind.POINTWISE, Kind.EXACT) or api.casts:
        return None
    result, with_axes = recorded[0].dtype, {tensor.dtype for tensor in tensors if tensor.dim()}
    narrower = {dtype for dtype in with_axes if dtype.is_floating_point == result.is_floating_point} - {torch.bool}
    if not narrower or result in with_axes or result not in (tensor.dtype for tensor in tensors):
        return None
    widened = [at for at, tensor in enumerate(tensors) if tensor.dtype in narrower]

    def reference(*args: Any, **kwargs: Any) -> Any:
        given = Arguments(list(args), kwargs)
        tensors = [
            x.to(torch.promote_types(x.dtype, result)) if at in widened else x for at, x in enumerate(given.tensors)
        ]
        promoted = given.with_tensors(tensors)
        return api.reference(*promoted.args, **promoted.kwargs)

    note = "; ".join(filter(None, (reading.note, f"a 0-d tensor makes the result {dtype_name(result)}")))
    return replace(reading, note=note, api=api.derive(reference))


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
