"""The arguments that an operator writes to and does not return. Imports no framework, since the recorder reads it.

A record, a device and a reference all give them as further outputs, after any that the call returns.
MindSpore's optimizer kernels are known by their state alone.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

_CACHES = {2: "key_cache", 3: "value_cache"}
_OUT_OF_UNPADDED = {7: "out"}

# By Primitive: its first arguments, with `_` for one that is not updated.
_OPTIMIZER_STATE = {
    "Adam": "var m v",
    "AdamWeightDecay": "var m v",
    "ApplyAdaMax": "var m v",
    "ApplyAdadelta": "var accum accum_update",
    "ApplyAdagrad": "var accum",
    "ApplyAdagradV2": "var accum",
    "ApplyAdamWithAmsgradV2": "var m v vhat",
    "ApplyCenteredRMSProp": "var mean_gradient mean_square moment",
    "ApplyFtrl": "var accum linear",
    "ApplyGradientDescent": "var",
    "ApplyMomentum": "variable accumulation",
    "ApplyProximalAdagrad": "var accum",
    "ApplyRMSProp": "var mean_square moment",
    "SGD": "parameters _ _ accum _ stat",
}
# What these return only repeats the first of their state, and some of the CPU's kernels never write it.
OPTIMIZER_KERNELS = {
    f"Primitive.{name}": {at: keyword for at, keyword in enumerate(keywords.split()) if keyword != "_"}
    for name, keywords in _OPTIMIZER_STATE.items()
}

_RETURN_ONE = ("ApplyCenteredRMSProp", "ApplyFtrl", "ApplyGradientDescent", "ApplyMomentum", "ApplyRMSProp", "SGD")

# By dumped name: the position and the keyword of each.
WRITTEN: dict[str, dict[int, str]] = {
    **OPTIMIZER_KERNELS,
    "MindSpeed.npu_apply_fused_adamw_v2": {0: "param", 2: "exp_avg", 3: "exp_avg_sq", 4: "max_exp_avg_sq"},
    "MindSpeed.npu_groupmatmul_add_fp32": {3: "grad"},
    "MindSpeed.npu_matmul_add_fp32": {2: "grad"},
    "NPU._npu_flash_attention_unpad": _OUT_OF_UNPADDED,
    "NPU._npu_flash_attention_unpad_v2": _OUT_OF_UNPADDED,
    "NPU._npu_group_topk": {0: "self"},
    "NPU._npu_matmul_add_fp32": {2: "C"},
    "NPU._npu_paged_attention": {8: "out"},
    "NPU._npu_reshape_and_cache": _CACHES,
    "NPU._npu_rotary_embedding": {1: "query", 2: "key"},
    "NPU.npu_gather_pa_kv_cache": {4: "key", 5: "value"},
    "NPU.npu_mla_prolog_v3": {9: "kv_cache", 10: "kr_cache"},
    "NPU.npu_recurrent_gated_delta_rule": {3: "state"},
    "NPU.npu_scatter_pa_kv_cache": _CACHES,
    "Primitive.AdamW": {0: "var", 1: "m", 2: "v"},
    "Primitive.GroupTopk": {0: "token"},
    "Primitive.ReshapeAndCache": _CACHES,
    "Torch._amp_foreach_non_finite_check_and_unscale_": {0: "self", 1: "found_inf"},
    "Torch._amp_update_scale_": {1: "growth_tracker"},
    "VllmAscend.batch_matmul_transpose": {2: "tensor_c"},
    "VllmAscend.bgmv_shrink": {3: "y"},
    "VllmAscend.inplace_partial_rotary_mul": {0: "x"},
    "VllmAscend.npu_recurrent_gated_delta_rule": {3: "state"},
    "VllmAscend.npu_scatter_nd_update_v2": {0: "var"},
    "VllmAscend.sgmv_shrink": {4: "y"},
}


def written_arguments(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [args[at] if at < len(args) else kwargs.get(keyword) for at, keyword in WRITTEN.get(name, {}).items()]


def with_written(name: str, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The outputs of a call that has just run."""
    if name not in WRITTEN:
        return result
    if result is None or name in OPTIMIZER_KERNELS:
        result = ()
    returned = result if isinstance(result, tuple) else (result,)
    return *returned, *written_arguments(name, args, kwargs)


def without_written(name: str, outputs: Any) -> Any:
    """What the call itself returns, from a reference's outputs."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if name in OPTIMIZER_KERNELS:
        return outputs[0] if name.removeprefix("Primitive.") in _RETURN_ONE else outputs
    returned = outputs[: -len(WRITTEN[name])]
    return returned if len(returned) > 1 else next(iter(returned), None)


def giving_written(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if name not in WRITTEN:
        return function
    return lambda *args, **kwargs: with_written(name, function(*args, **kwargs), args, kwargs)
