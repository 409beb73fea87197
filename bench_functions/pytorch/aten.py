"""The operators of `torch.ops.aten` that libraries call and that compiled graphs are made of."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions import canonical
from bench_functions.api import Api, Kind, Table
from bench_functions.arguments import Arg
from bench_functions.constraints import class_targets, non_negative
from bench_functions.pytorch import TORCH, indexing, layers, nn

# These have the signature of the function of that name in `torch`, `functional` or `Tensor`.
_FUNCTIONS = """_adaptive_avg_pool2d _int_mm _log_softmax _native_batch_norm_legit _safe_softmax _softmax abs acos acosh
    add addcdiv addcmul addmm all amax amin any arange argmax argmin asin asinh atan atan2 atanh baddbmm bitwise_and
    bitwise_not bitwise_or bitwise_xor bmm cat ceil clamp clamp_max clamp_min clone constant_pad_nd convolution cos cosh
    cumsum diagonal div embedding eq erf exp expm1 flip floor fmod full full_like gather ge gt index_add index_put
    index_put_ index_select isinf isnan le lerp log log10 log1p log2 logical_and logical_not logical_or logical_xor
    logsumexp lt masked_fill masked_scatter matmul max maximum mean min minimum mm mul native_batch_norm
    native_group_norm native_layer_norm ne neg nonzero ones ones_like permute pow prod reciprocal relu remainder reshape
    roll round rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce select select_scatter sigmoid sign sin sinh
    slice_scatter sort split split_with_sizes sqrt squeeze stack sub sum t tan tanh topk transpose tril triu trunc
    unbind unsqueeze var var_mean where zeros zeros_like"""
_LAYERS = """avg_pool2d avg_pool3d gelu hardsigmoid hardswish hardtanh leaky_relu max_pool2d_with_indices
    max_pool3d_with_indices mish silu softplus"""
_METHODS = "add_ copy_ div_ expand fill_ mul_ new_full new_ones new_zeros repeat sub_ view zero_"
_REDUCTIONS = ("none", "mean", "sum")


def _slice(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return input[(slice(None),) * (dim % input.ndim) + (slice(start, end, step),)]


def _to_copy(input: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return input.to(dtype or input.dtype, copy=True)


def _nll_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The second output is the total weight, which the backward pass divides by."""
    loss = functional.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction])
    return loss, input.new_zeros(())


def _batch_norm_no_training(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: float, eps: float
) -> tuple[Tensor, ...]:
    return functional.batch_norm(input, mean, variance, weight, bias, eps=eps), input.new_empty(0), input.new_empty(0)


def _batch_norm_functional(
    input: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """It returns the new running statistics, after those that the backward pass needs."""
    mean, variance = mean.clone(), variance.clone()
    return *torch.native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps), mean, variance


def table(functions: Table, methods: Table) -> Table:
    """From the rows of `torch` and of `Tensor`."""
    shared = ((functions, _FUNCTIONS), (nn.TABLE, _LAYERS), (methods, _METHODS))
    rows = {name: source[name] for source, names in shared for name in names.split() if name in source}
    copying, batch_norm = TORCH["clone"], layers.TABLE["batch_norm"]
    variances = non_negative(Arg(4, "running_var"))
    targets = class_targets(ignore_index=Arg(4, "ignore_index"))
    return rows | {
        "_native_batch_norm_legit_functional": batch_norm.derive(
            _batch_norm_functional, mutates=False, canonical=canonical.only(0, 3, 4), statistics=(1, 2)
        ),
        "_native_batch_norm_legit_no_training": batch_norm.derive(
            _batch_norm_no_training, mutates=False, constrain=variances, canonical=canonical.only(0), statistics=(1, 2)
        ),
        "_to_copy": Api(_to_copy, Kind.EXACT, casts=True),
        "_unsafe_index": indexing.ATEN_INDEX,
        "_unsafe_view": TORCH["reshape"],
        "alias": copying.derive(lambda input: input[...]),
        "copy": copying.derive(lambda input, src, non_blocking=False: input.clone().copy_(src), casts=True),
        "index": indexing.ATEN_INDEX,
        "lift_fresh_copy": copying,
        "nll_loss_forward": Api(_nll_loss_forward, Kind.SUMMING, constrain=targets, canonical=canonical.only(0)),
        "slice": copying.derive(_slice),
    }
