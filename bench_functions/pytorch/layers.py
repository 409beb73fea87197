"""The low-level functions of `torch` that layers and optimisers call. Their signatures are not `functional`'s."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions import canonical, constraints
from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import Arg, is_integer
from bench_functions.constraints import all_of, indices_in_range, non_negative, size_along
from bench_functions.pytorch.nn import bag_offsets
from bench_functions.pytorch.rows import Rows

rows = Rows(torch)

# Synchronised batch norm has kernels only on accelerators.


def _channels(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def _but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _accumulated(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_accumulated(input), _but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    rest = Arguments(list(args), kwargs)
    result = (input - _channels(rest.get(0, "mean"), input)) * _channels(rest.get(1, "invstd"), input)
    result = result if weight is None else result * _channels(weight, input)
    return (result if bias is None else result + _channels(bias, input)).to(input.dtype)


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
    weights = weights / weights.sum()
    total = (mean * weights).sum(0)
    variance = ((invstd**-2 - eps + (mean - total) ** 2) * weights).sum(0)
    return total, (variance + eps).rsqrt()


def batch_norm_backward_reduce(
    grad_out: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    axes, dtype = _but_channels(input), (mean if weight is None else weight).dtype
    total = _accumulated(grad_out).sum(axes)
    centred = (grad_out * (input - _channels(mean, input))).sum(axes)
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
    slope = _channels(invstd**2 * sum_dy_xmu / count.sum(), input)
    result = grad_out - _channels(sum_dy / count.sum(), input) - (input - _channels(mean, input)) * slope
    return (result * _channels(invstd if weight is None else invstd * weight, input)).to(input.dtype)


# Recurrent layers. A packed sequence has one more leading argument, its batch sizes.


def _is_packed(arguments: Arguments) -> bool:
    return is_integer(arguments.get(1, "batch_sizes"))


def _batch_sizes(sizes: Tensor, arguments: Arguments, _: Generator) -> Tensor:
    """Falling sizes that start at the whole batch and add up to the number of rows."""
    state = arguments.args[2]
    batch, steps = (state if torch.is_tensor(state) else state[0]).shape[1], len(sizes)
    if steps == 1:
        return sizes
    share, extra = divmod(len(arguments.args[0]) - batch, steps - 1)
    return torch.tensor([batch, *(share + (step < extra) for step in range(steps - 1))])


def _recurrent(layer: Callable[..., Any]) -> Api:
    def packed(data: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
        return layer(data, batch_sizes.cpu(), *args)

    def restore(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
        layers, dropout, training = (arguments.get(position + _is_packed(arguments)) for position in (4, 5, 6))
        api = replace(row, reference=packed, path=packed) if _is_packed(arguments) else None
        if not (dropout and training and layers > 1):
            return [Reading(arguments, api=api)]
        arguments.set(0.0, 5 + _is_packed(arguments))
        return [Reading(arguments, "replayed without the dropout between layers", certain=False, api=api)]

    constrain = constraints.when(_is_packed, constraints.rewrite(Arg(1), _batch_sizes))
    row = Api(layer, Kind.SUMMING, constrain=constrain, restore=restore, autocast=True)
    return row


def _adam(step: Callable[..., None]) -> Api:
    def reference(*args: Any, **kwargs: Any) -> None:
        if len(args) != 6:
            raise Unsupported("the optimiser's lists are not all passed by position")
        # The kernels read their counters and scales as float32, whatever the parameters' dtype.
        singles = {name: value.float() if torch.is_tensor(value) else value for name, value in kwargs.items()}
        step(*args[:5], [count.float() for count in args[5]], **singles)

    counts = constraints.mapped(Arg(5), lambda count: count.round().clamp(min=1))
    constrain = all_of(non_negative(Arg(3)), non_negative(Arg(4)), counts)
    return Api(reference, Kind.ROWWISE, constrain=constrain, composite=True, mutates=True)


_TABLE_ROWS = indices_in_range(Arg(1, "indices"), size_along(0, Arg(0, "weight")))
_FIRST = canonical.only(0)  # the saved statistics differ by device in dtype, shape and meaning
_COUNTS = all_of(non_negative(Arg(2, "invstd")), constraints.within(Arg(7, "counts"), 1))

FACTS: Table = {
    **rows.exact("embedding", gradient=Kind.SUMMING, constrain=_TABLE_ROWS),
    **rows.rowwise("embedding_renorm_", mutates=True, constrain=_TABLE_ROWS),
    **rows.accumulating(
        "embedding_bag",
        constrain=all_of(_TABLE_ROWS, bag_offsets(Arg(1, "indices"), Arg(7, "include_last_offset"))),
        canonical=_FIRST,
    ),
    **rows.normalising(
        "_batch_norm_impl_index _native_batch_norm_legit batch_norm instance_norm native_batch_norm",
        mutates=True,
        constrain=non_negative(Arg(4, "running_var")),
        canonical=_FIRST,
    ),
    **rows.normalising("native_group_norm native_layer_norm", canonical=_FIRST),
    **rows.accumulating("_convolution convolution", autocast=True),
    **rows.summing("gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell", autocast=True),
    **rows.accumulating("_adaptive_avg_pool2d affine_grid_generator grid_sampler grid_sampler_2d grid_sampler_3d"),
    **rows.accumulating("batch_norm_update_stats", mutates=True),
    "batch_norm_stats": Api(batch_norm_stats, Kind.SUMMING),
    "batch_norm_elemt": Api(batch_norm_elemt, Kind.ROWWISE, composite=True),
    "batch_norm_gather_stats": Api(batch_norm_gather_stats_with_counts, Kind.SUMMING, constrain=_COUNTS, mutates=True),
    "batch_norm_backward_reduce": Api(batch_norm_backward_reduce, Kind.SUMMING),
    "batch_norm_backward_elemt": Api(batch_norm_backward_elemt, Kind.ROWWISE, composite=True),
    **{name: _recurrent(getattr(torch, name)) for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")},
    **{name: _adam(getattr(torch, name)) for name in ("_fused_adam_", "_fused_adamw_")},
}
FACTS["batch_norm_gather_stats_with_counts"] = FACTS["batch_norm_gather_stats"]
