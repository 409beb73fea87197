"""The low-level functions of `torch` that layers and optimisers call. Their signatures are not `functional`'s."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from bench_functions import canonical, constraints
from bench_functions.api import Api, Arguments, Kind, Table, Unsupported
from bench_functions.arguments import Arg, at_least_single, by_channel, store
from bench_functions.constraints import all_of, indices_in_range, non_negative, size_along
from bench_functions.pytorch.nn import bag_offsets
from bench_functions.pytorch.rows import Rows
from bench_functions.variants import either

rows = Rows(torch)

# Synchronised batch norm has kernels only on accelerators.


def _but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(at_least_single(input), _but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float = 0.0
) -> Tensor:
    result = (input - by_channel(mean, input)) * by_channel(invstd, input)
    result = result if weight is None else result * by_channel(weight, input)
    return (result if bias is None else result + by_channel(bias, input)).to(input.dtype)


def batch_norm_gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
    counts: Tensor | int = 1,
) -> tuple[Tensor, Tensor]:
    weights = torch.as_tensor(counts).to(mean).expand(len(mean)).unsqueeze(1)
    count = weights.sum()
    total = (mean * weights).sum(0) / count
    variance = ((invstd**-2 - eps + (mean - total) ** 2) * weights).sum(0) / count
    for running, new in ((running_mean, total), (running_var, variance * count / (count - 1))):
        if running is not None:
            store(running, (1 - momentum) * running + momentum * new)
    return total, (variance + eps).rsqrt()


def batch_norm_backward_reduce(
    grad_out: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    axes, dtype = _but_channels(input), (mean if weight is None else weight).dtype
    total = at_least_single(grad_out).sum(axes)
    centred = (grad_out * (input - by_channel(mean, input))).sum(axes)
    results = (total, centred, (centred * invstd).to(dtype), total.to(dtype))
    return tuple(result if asked else None for result, asked in zip(results, (wanted[0], *wanted), strict=True))


def batch_norm_backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    slope = by_channel(invstd**2 * sum_dy_xmu / count.sum(), input)
    result = grad_out - by_channel(sum_dy / count.sum(), input) - (input - by_channel(mean, input)) * slope
    return (result * by_channel(invstd if weight is None else invstd * weight, input)).to(input.dtype)


def _saved_statistics(_: Arguments, outputs: list[Any]) -> list[Any]:
    """The CPU saves none without training. Further outputs are work space."""
    return [outputs[0], *(statistic if statistic.numel() else None for statistic in outputs[1:3])]


def _saving_statistics(row: Api) -> Api:
    def with_variance(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        output, mean, invstd, *others = row.reference(input, *args, **kwargs)
        variance = at_least_single(input.detach()).var(_but_channels(input), correction=0)
        return output, mean, variance if invstd.numel() else invstd, *others

    row = row.derive(canonical=_saved_statistics, statistics=(1, 2))
    return either(row, row.derive(with_variance), lambda _: True, "the third output is the variance")


def _adam(step: Callable[..., None]) -> Api:
    def reference(*args: Any, **kwargs: Any) -> None:
        if len(args) != 6:
            raise Unsupported("the optimiser's lists are not all passed by position")
        # The kernels read their counters and scales as float32, whatever the parameters' dtype.
        singles = {name: value.float() if torch.is_tensor(value) else value for name, value in kwargs.items()}
        step(*args[:5], [count.float() for count in args[5]], **singles)

    counts = constraints.mapped(Arg(5), lambda count: count.round().clamp(min=1))
    constrain = all_of(non_negative(Arg(3)), non_negative(Arg(4)), counts)
    return Api(
        reference, Kind.ROWWISE, constrain=constrain, composite=True, mutates=True, contiguous_only=True, updates=True
    )


def fused_sgd(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    buffers: Sequence[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Written out, since torch's CPU kernel is wrong in half precision."""
    if found_inf is not None and found_inf == 1:
        return
    for weight, gradient, buffer in zip_longest(weights, gradients, buffers):
        if grad_scale is not None:
            gradient.div_(float(grad_scale))
        step = (-gradient if maximize else gradient).add(weight, alpha=weight_decay)
        if momentum:
            buffer.copy_(step if is_first_step else momentum * buffer + (1 - dampening) * step)
            step = step + momentum * buffer if nesterov else buffer
        weight.sub_(step, alpha=float(lr))


_TABLE_ROWS = indices_in_range(Arg(1, "indices"), size_along(0, Arg(0, "weight")))
_BATCH_NORM: dict[str, Any] = {"mutates": True, "stored_in": (), "constrain": non_negative(Arg(4, "running_var"))}
_SAVING = rows.normalising("_batch_norm_impl_index _native_batch_norm_legit native_batch_norm", **_BATCH_NORM)
_COUNTS = all_of(non_negative(Arg(2, "invstd")), constraints.within(Arg(7, "counts"), 1))

TABLE: Table = {
    **rows.exact(
        "embedding",
        gradient=Kind.SUMMING,
        composite=True,
        constrain=all_of(_TABLE_ROWS, constraints.with_padding(Arg(1, "indices"))),
    ),
    **rows.rowwise("embedding_renorm_", mutates=True, constrain=_TABLE_ROWS),
    **rows.accumulating(
        "embedding_bag",
        constrain=all_of(_TABLE_ROWS, bag_offsets(Arg(1, "indices"), Arg(7, "include_last_offset"))),
        canonical=canonical.only(0),  # the others are tables for the backward pass, which some devices leave empty
    ),
    **rows.normalising("batch_norm instance_norm", **_BATCH_NORM),
    **{name: _saving_statistics(row) for name, row in _SAVING.items()},
    **rows.normalising("native_group_norm native_layer_norm", statistics=(1, 2)),
    **rows.accumulating("_convolution convolution", autocast=True),
    **rows.summing("gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell", autocast=True),
    **rows.accumulating("_adaptive_avg_pool2d affine_grid_generator grid_sampler grid_sampler_2d grid_sampler_3d"),
    **rows.accumulating("batch_norm_update_stats", mutates=True, stored_in=()),
    "batch_norm_stats": Api(batch_norm_stats, Kind.SUMMING),
    "batch_norm_elemt": Api(batch_norm_elemt, Kind.ROWWISE, composite=True),
    "batch_norm_gather_stats": Api(
        batch_norm_gather_stats_with_counts, Kind.SUMMING, constrain=_COUNTS, mutates=True, stored_in=()
    ),
    "batch_norm_backward_reduce": Api(batch_norm_backward_reduce, Kind.SUMMING),
    "batch_norm_backward_elemt": Api(batch_norm_backward_elemt, Kind.ROWWISE, composite=True),
    **rows.normalising("_weight_norm", gradient=Kind.SUMMING),
    **rows.pointwise("_safe_softmax _softmax", gradient=Kind.ROWWISE),
    **rows.rowwise("_log_softmax"),
    **rows.exact("_int_mm"),
    **{name: _adam(getattr(torch, name)) for name in ("_fused_adam_", "_fused_adamw_")},
    "_fused_sgd_": Api(fused_sgd, Kind.ROWWISE, composite=True, mutates=True, contiguous_only=True, updates=True),
}
TABLE["batch_norm_gather_stats_with_counts"] = TABLE["batch_norm_gather_stats"]
