"""Fused normalisations. Row statistics are float32 beside half-precision data, as the kernels return them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.adapters import spelled
from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table
from bench_functions.arguments import Arg, at_least_single
from bench_functions.canonical import only
from bench_functions.constraints import rewrite
from bench_functions.variants import overloaded


def _trailing(gamma: Tensor) -> tuple[int, ...]:
    """The axes that a weight covers. Leading axes of size 1 do not count."""
    leading = next((axis for axis, size in enumerate(gamma.shape) if size > 1), gamma.dim() - 1)
    return tuple(range(leading - gamma.dim(), 0))


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    factor = (at_least_single(x).square().mean(_trailing(gamma), keepdim=True) + epsilon).rsqrt()
    return (x * factor * (at_least_single(gamma) + offset)).to(x.dtype), factor.detach()


def rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    unit, weighted = x * rstd, at_least_single(dy) * gamma
    dx = rstd * (weighted - unit * (weighted * unit).mean(_trailing(gamma), keepdim=True))
    return dx.to(x.dtype), at_least_single(dy * unit).sum_to_size(gamma.shape)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the reciprocal of the deviation."""
    variance, mean = torch.var_mean(at_least_single(x), _trailing(gamma), correction=0, keepdim=True)
    factor = (variance + epsilon).rsqrt()
    return ((x - mean) * factor * gamma + beta).to(x.dtype), mean.detach(), factor.detach()


def summed(x1: Tensor, x2: Tensor, stored_as: torch.dtype | None) -> Tensor:
    total = at_least_single(x1) + x2
    return total if stored_as is None else total + (total.to(stored_as) - total).detach()


def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6, *, stored_as: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    total = summed(x1, x2, stored_as)
    y, factor = rms_norm(total, gamma, epsilon)
    return y.to(x1.dtype), factor, total.to(x1.dtype)


def add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-5,
    additional_output: bool = False,
    *,
    stored_as: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    total, dtype = summed(x1, x2, stored_as), torch.promote_types(x1.dtype, x2.dtype)
    y, mean, factor = layer_norm(total, gamma, beta, epsilon)
    return y.to(dtype), mean, factor, total.to(dtype)


def deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float = 0.3, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    y, mean, factor = layer_norm(at_least_single(x) * alpha + gx, gamma, beta, epsilon)
    return mean, factor, y.to(x.dtype)


def group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    swish_scale: float = 1.0,
) -> tuple[Tensor, ...]:
    x = at_least_single(input)
    variance, mean = torch.var_mean(x.detach().reshape(len(x), num_groups, -1), -1, correction=0)
    gain, shift = (part if part is None else part.to(x.dtype) for part in (weight, bias))
    y = functional.group_norm(x, num_groups, gain, shift, eps)
    dtype = input.dtype if weight is None or bias is None else weight.dtype
    return (y * (swish_scale * y).sigmoid()).to(input.dtype), mean.to(dtype), (variance + eps).rsqrt().to(dtype)


def fused(reference: Callable[..., Any], kind: Kind = Kind.ROWWISE, **facts: Any) -> Api:
    """One kernel, which works in float32 and rounds once."""
    return Api(reference, kind, composite=True, **facts)


def adding(reference: Callable[..., Any], row_of: Callable[..., Api] = fused) -> Api:
    """A kernel may round the sum before it normalises, which shows in the float32 statistics."""
    row = row_of(reference)

    def restore(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
        dtype = arguments.get(0, "x1").dtype
        rounding = row_of(partial(reference, stored_as=dtype))
        other = Reading(arguments, "the sum is rounded before it is normalised", api=rounding)
        return [Reading(arguments), other] if dtype.itemsize < 4 else [Reading(arguments)]

    return row.derive(restore=restore)


def _sum_where_asked(arguments: Arguments, outputs: list[Any]) -> list[Any]:
    return outputs if arguments.get(5, "additional_output") else only(0, 1, 2)(arguments, outputs)


def _sized_by_torch_npu(row: Api, gamma: Arg) -> Api:
    """It sizes the second output as if a weight's leading axes of size 1 were normalised, so that is not judged."""

    def has_such_axes(arguments: Arguments) -> bool:
        return len(_trailing(gamma(arguments))) < gamma(arguments).dim()

    return overloaded(has_such_axes, row.derive(canonical=only(0, 2)), row)


def _npu_rms_norm(reference: Callable[..., Any]) -> Api:
    return _sized_by_torch_npu(fused(spelled(reference, "self as x, gamma, epsilon, *, input as x")), Arg(1, "gamma"))


RMS_NORM = fused(rms_norm)
_ADD_RMS_NORM = adding(add_rms_norm)
_ADD_LAYER_NORM = adding(add_layer_norm, partial(fused, canonical=_sum_where_asked))

TABLES: dict[str, Table] = {
    "mindspore": {
        "Functional.rms_norm": RMS_NORM,
        "Functional.add_rms_norm": _ADD_RMS_NORM,
        "Functional.add_layer_norm": _ADD_LAYER_NORM,
    },
    "pytorch": {
        "NPU.npu_rms_norm": _npu_rms_norm(rms_norm),
        "NPU.npu_gemma_rms_norm": _npu_rms_norm(partial(rms_norm, offset=1.0)),
        "NPU.npu_rms_norm_backward": fused(
            spelled(rms_norm_backward, "dy, self as x, gamma, rstd"),
            Kind.SUMMING,
            constrain=rewrite(Arg(3, "rstd"), lambda x, given, _: rms_norm(*given.args[1:3])[1].reshape(x.shape)),
        ),
        "NPU.npu_add_rms_norm": _sized_by_torch_npu(_ADD_RMS_NORM, Arg(2, "gamma")),
        "NPU.npu_add_layer_norm": _ADD_LAYER_NORM,
        "NPU.npu_deep_norm": fused(deep_norm),
        "NPU.npu_layer_norm_eval": fused(functional.layer_norm),
        "NPU.npu_group_norm_silu": fused(
            spelled(group_norm_swish, "input, weight, bias, group as num_groups, eps"), statistics=(1, 2)
        ),
        "NPU.npu_group_norm_swish": fused(
            spelled(group_norm_swish, "input, num_groups, weight, bias, eps, swish_scale")
        ),
    },
}
