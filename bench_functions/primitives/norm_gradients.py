"""The gradient kernels of norms, from the statistics that the forward pass saved."""

import pkgutil
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.api import Api, Arguments, Function, Kind, Table
from bench_functions.arguments import Arg, at_least_single, by_channel, store
from bench_functions.fusion.norms import fused
from bench_functions.primitives.attributes import of_graphs
from bench_functions.primitives.gradients import asked_for
from bench_functions.rounding import ROUNDS_EARLY
from bench_functions.variants import either

Gradients = tuple[Tensor, ...]
_USUAL_EPSILON = 1e-5


def _gradients(dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor, axes: tuple[int, ...]) -> Gradients:
    """Of x, gamma and beta. Without `axes` the statistics did not come from x."""
    normal, scaled = (at_least_single(x) - mean) * rstd, at_least_single(dy) * gamma
    if axes:
        # Some kernels make up for the rounding of the saved mean.
        centred = normal - normal.mean(axes, keepdim=True) if ROUNDS_EARLY.get() else normal
        scaled = scaled - scaled.mean(axes, keepdim=True) - centred * (scaled * normal).mean(axes, keepdim=True)
    return (scaled * rstd).to(x.dtype), *((dy * part).sum_to_size(gamma.shape).to(gamma.dtype) for part in (normal, 1))


def _layer_norm(
    x: Tensor, dy: Tensor, saved: Tensor, mean: Tensor, gamma: Tensor, *, begin_norm_axis: int, **attributes: Any
) -> Gradients:
    rstd = saved if attributes.get("saves_rstd") else (saved + attributes["epsilon"]).rsqrt()
    return _gradients(dy, x, gamma, mean, rstd, tuple(range(begin_norm_axis % x.dim(), x.dim())))


def _layer_norm_on_device(*inputs: Any, epsilon: float, **attributes: Any) -> Any:
    """The Primitive's constructor takes no epsilon."""
    if pkgutil.resolve_name("mindspore.get_context")("device_target") == "Ascend":
        raise NotImplementedError("on Ascend only a graph can run LayerNormGrad")
    primitive = pkgutil.resolve_name("mindspore.ops.auto_generate.LayerNormGrad")(**attributes)
    return primitive.add_prim_attr("epsilon", epsilon)(*inputs)


def _layer_norm_ext(dy: Tensor, x: Tensor, shape: Any, mean: Tensor, rstd: Tensor, gamma: Tensor, *_: Any) -> Gradients:
    return _gradients(dy, x, gamma, mean, rstd, tuple(range(-len(shape), 0)))


def _rms_norm(dy: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor) -> Gradients:
    """The weight's gradient is in single precision, as the saved statistic is."""
    normal, scaled = x * rstd, dy * gamma
    along = (scaled * normal).mean(tuple(range(-gamma.dim(), 0)), keepdim=True)
    return ((scaled - normal * along) * rstd).to(x.dtype), (dy * normal).sum_to_size(gamma.shape)


def _group_norm(dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, gamma: Tensor, groups: int, *_: Any) -> Gradients:
    """As a norm over the last two axes of (batch, group, channel within the group, place)."""
    dy_grouped, grouped = (tensor.reshape(len(x), groups, x.shape[1] // groups, -1) for tensor in (dy, x))
    mean, rstd = (saved.reshape(len(x), groups, 1, 1) for saved in (mean, rstd))
    dx, *others = _gradients(dy_grouped, grouped, gamma.reshape(groups, -1, 1), mean, rstd, (2, 3))
    return dx.reshape(x.shape), *(gradient.reshape(-1) for gradient in others)


def _batch_axes(x: Tensor) -> tuple[int, ...]:
    return 0, *range(2, x.dim())


def _batch_norm(
    dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor, saved: Tensor, _reserve: Any, *, epsilon: float, **named: Any
) -> Gradients:
    channel = -1 if named.get("data_format") == "NHWC" else 1
    dy, x = dy.movedim(channel, 1), x.movedim(channel, 1)
    rstd = saved if named.get("saves_rstd") else (saved + epsilon).rsqrt()
    scale, mean, rstd = (by_channel(vector, x) for vector in (scale, mean, rstd))
    dx, *others = _gradients(dy, x, scale, mean, rstd, _batch_axes(x) if named["is_training"] else ())
    return dx.movedim(1, channel), *(gradient.reshape(-1) for gradient in others)


def _saved_from(x: Arg, mean: Arg | None, spread: Arg, is_rstd: bool) -> Function:
    """Made-up statistics must be those of the made-up input, since a kernel may rely on that."""

    def constrain(call: Arguments, _: Generator) -> None:
        rows, saved = x(call).double(), spread(call)
        if saved.dim() == 1 and rows.dim() > 1:  # one for each channel
            rows = rows.movedim(-1 if call.kwargs.get("data_format") == "NHWC" else 1, 0)
        rows = rows.reshape(saved.numel(), -1)
        centre = rows.mean(1, keepdim=True) if mean else torch.zeros(())
        variance = (rows - centre).square().mean(1).reshape(saved.shape)
        store(saved, (variance + _USUAL_EPSILON).rsqrt() if is_rstd else variance)
        if mean:
            store(mean(call), centre.reshape(saved.shape))

    return constrain


def _row(reference: Function, constrain: Function, **facts: Any) -> Api:
    """Devices differ in the dtype of the weights' gradients."""
    return fused(reference, Kind.SUMMING, constrain=constrain, two_controls=True, statistics=(1, 2), **facts)


def _with_either_statistic(reference: Function, constrain: Function, **facts: Any) -> Api:
    """The CPU saves the variance, and Ascend in some versions the reciprocal of the deviation."""
    row = _row(reference, constrain, **facts)
    with_rstd = row.derive(partial(reference, saves_rstd=True))
    return either(row, with_rstd, lambda _: True, "the saved statistic is the reciprocal of the deviation")


_ROWS: Table = {
    "LayerNormGrad": _with_either_statistic(
        _layer_norm, _saved_from(Arg(0), Arg(3), Arg(2), is_rstd=False), path=_layer_norm_on_device
    ),
    "LayerNormGradV3": _row(partial(_layer_norm, saves_rstd=True), _saved_from(Arg(0), Arg(3), Arg(2), is_rstd=True)),
    "LayerNormGradExt": _row(
        _layer_norm_ext,
        _saved_from(Arg(1), Arg(3), Arg(4), is_rstd=True),
        canonical=asked_for(Arg(7, default=(True, True, True))),
    ),
    "GroupNormGrad": _row(
        _group_norm,
        _saved_from(Arg(1), Arg(2), Arg(3), is_rstd=True),
        canonical=asked_for(lambda call: call.args[6:] or (True, True, True)),
    ),
    "RmsNormGrad": _row(_rms_norm, _saved_from(Arg(1), None, Arg(2), is_rstd=True)),
    "BatchNormGrad": _with_either_statistic(_batch_norm, _saved_from(Arg(1), Arg(3), Arg(4), is_rstd=False)),
}
TABLE = of_graphs(_ROWS)
