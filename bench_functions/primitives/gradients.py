"""The kernels of a backward pass, which only a dump of a compiled graph shows as calls of their own.

Each reference uses what its kernel is given. So a kernel is not blamed for the rounding of a saved result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.api import Api, Arguments, Function, Kind, Table
from bench_functions.arguments import Arg, plain, spread, store, tensors
from bench_functions.canonical import only
from bench_functions.constraints import class_targets, indices_in_range, normalised, size_along
from bench_functions.fusion import attention_rows
from bench_functions.fusion.norms import fused
from bench_functions.primitives import axes, layers, windows
from bench_functions.primitives import plain as plain_rows
from bench_functions.primitives.attributes import of_graphs
from bench_functions.pytorch import TORCH

_FORWARD = plain_rows.TABLE | axes.TABLE | windows.TABLE | layers.TABLE
_aten = torch.ops.aten


def pulled_back(forward: Function, inputs: Sequence[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `forward(*inputs)`."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        total = (forward(*leaves) * dy).sum()
    return torch.autograd.grad(total, leaves)


def _gradient(name: str, x: Tensor, dy: Tensor, *args: Any, **attributes: Any) -> Tensor:
    """Of the first input of a Primitive."""
    return pulled_back(lambda x: tensors(_FORWARD[name].reference(x, *args, **attributes))[0], [x], dy)[0]


def _pointwise(reference: Function, **facts: Any) -> Api:
    return fused(reference, Kind.POINTWISE, **facts)


def _activation(name: str, **facts: Any) -> Api:
    """It takes the incoming gradient, the activation's input, and the activation's other arguments."""
    return _pointwise(lambda dy, x, *args, **attributes: _gradient(name, x, dy, *args, **attributes), **facts)


def _input_first(name: str) -> Api:
    return _pointwise(lambda x, dy: _gradient(name, x, dy))


def _summing(forward: str, reference: Function, **facts: Any) -> Api:
    """With the facts of the forward row's gradient, and none of its guesses."""
    row = _FORWARD[forward]
    return Api(reference, Kind.SUMMING, composite=row.composite, autocast=row.autocast, **facts)


def asked_for(wanted: Callable[[Arguments], Sequence[Any]]) -> Callable[[Arguments, list[Any]], list[Any]]:
    """A kernel need not write the gradients that nobody asked for."""
    return lambda call, outputs: only(*(at for at, flag in enumerate(wanted(call)) if flag))(call, outputs)


def _extreme(choose: Function) -> Api:
    def canonical(call: Arguments, outputs: list[Any]) -> list[Any]:
        """Devices share the gradient of a tie differently."""
        x, y = call.args[:2]
        tied = (x == y).int()
        flags = call.kwargs.get("grad_x", True), call.kwargs.get("grad_y", True)
        return [
            gradient.masked_fill(tied.sum_to_size(gradient.shape) > 0, 0) if flag and gradient.numel() else None
            for gradient, flag in zip(outputs, flags, strict=True)
        ]

    return fused(lambda x, y, dy, **_: pulled_back(choose, [x, y], dy), Kind.SUMMING, canonical=canonical)


def _bias_gradient(dy: Tensor, data_format: str = "NCHW") -> Tensor:
    channels = dy.movedim(-1 if data_format == "NHWC" else 1, 0)
    return channels.reshape(len(channels), -1).sum(1)


def _filter_gradient(dy: Tensor, x: Tensor, shape: Any, *, kernel_size: Any, **attributes: Any) -> Tensor:
    convolve = partial(_FORWARD["Conv2D"].reference, x, **attributes)
    return pulled_back(convolve, [x.new_zeros(plain(shape))], dy)[0]


def _convolution_gradients(dy: Tensor, x: Tensor, weight: Tensor, _bias: Any, *geometry: Any) -> tuple[Tensor, ...]:
    stride, padding, dilation, transposed, output_padding, groups, _ = geometry
    rank = x.dim() - 2
    stride, padding, dilation, output_padding = (spread(v, rank) for v in (stride, padding, dilation, output_padding))
    return _aten.convolution_backward(
        dy, x, weight, [dy.shape[1]], stride, padding, dilation, transposed, output_padding, groups, [True] * 3
    )


def _pool_gradient(name: str) -> Function:
    return lambda x, _y, dy, *, kernel_size, **window: _gradient(name, x, dy, kernel_size=kernel_size, **window)


def _pooled_from_input(call: Arguments, _: Generator) -> None:
    store(call.args[1], _FORWARD["MaxPool"].reference(call.args[0], **call.kwargs))


def _summed_over_ties(call: Arguments, outputs: list[Any]) -> list[Any]:
    """Any of a window's equal maxima may get its gradient. So the equal elements of a plane count together."""
    x, dx = call.args[0], outputs[0]
    if call.kwargs.get("data_format") == "NHWC":
        x, dx = x.movedim(-1, 1), dx.movedim(-1, 1)
    ordered, order = x.flatten(2).sort()
    first_equal = order.gather(-1, torch.searchsorted(ordered.contiguous(), x.flatten(2).contiguous()))
    totals = torch.zeros(first_equal.shape, dtype=torch.float64).scatter_add(-1, first_equal, dx.flatten(2).double())
    return [totals.to(dx.dtype).reshape(dx.shape)]


def _gradient_at_indices(x: Tensor, dy: Tensor, indices: Tensor, **_: Any) -> Tensor:
    return dy.new_zeros(x.shape).flatten(2).scatter_add(2, indices.flatten(2).long(), dy.flatten(2)).reshape(x.shape)


def _indices_of_maxima(call: Arguments, _: Generator) -> None:
    store(call.args[2], _FORWARD["MaxPool3DWithArgmax"].reference(call.args[0].float(), **call.kwargs)[1])


def _adaptive_pool_gradient(dy: Tensor, shape: Any) -> Tensor:
    return _aten._adaptive_avg_pool2d_backward(dy, dy.new_zeros(plain(shape)))


def _nearest_gradient(dy: Tensor, size: Any, **corners: bool) -> Tensor:
    x = dy.new_zeros(*dy.shape[:2], *plain(size))
    return _gradient("ResizeNearestNeighborV2", x, dy, dy.shape[2:], **corners)


def _unit_vector_gradient(x: Tensor, y: Tensor, dy: Tensor, *, axis: Any, epsilon: float) -> Tensor:
    length = x.square().sum(spread(axis), keepdim=True).sqrt().clamp(min=epsilon)
    return (dy - y * (y * dy).sum(spread(axis), keepdim=True)) / length


def _normalised_from_input(call: Arguments, _: Generator) -> None:
    store(call.args[1], _FORWARD["L2Normalize"].reference(call.args[0], **call.kwargs))


def _strided_slice_gradient(dy: Tensor, shape: Any, *bounds: Any, **masks: int) -> Tensor:
    return _gradient("StridedSlice", dy.new_zeros(plain(shape)), dy, *bounds, **masks)


def _gathered_gradient(x: Tensor, dim: Any, index: Tensor, dy: Tensor) -> Tensor:
    return _gradient("GatherD", dy.new_zeros(x.shape), dy, dim, index)


def _embedding_gradient(dy: Tensor, indices: Tensor, rows: int, padding: int | None, by_frequency: bool) -> Tensor:
    padding = -1 if padding is None else padding % rows
    return _aten.embedding_dense_backward(dy, indices.long(), rows, padding, by_frequency)


def _nll_gradient(logits: Tensor, dy: Tensor, labels: Tensor, weight: Tensor, total: Tensor, **attributes: Any) -> Any:
    reduction = attributes.pop("reduction")
    dy = dy / total if reduction == "mean" else dy
    return _gradient("NLLLoss", logits, dy, labels, weight, reduction="none", **attributes)


def _softmax_gradient(dy: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    return y * (dy - (dy * y).sum(dim, keepdim=True))


def _log_softmax_gradient(y: Tensor, dy: Tensor, *, axis: int) -> Tensor:
    return dy - y.exp() * dy.sum(axis, keepdim=True)


def _rotary_gradients(dy: Tensor, cos: Tensor, sin: Tensor, x: Tensor | None = None, mode: int = 0) -> Any:
    """Without the input, only its own gradient is computed, which does not depend on it."""
    rotate = _FORWARD["RotaryPositionEmbedding"].reference
    return pulled_back(lambda *inputs: rotate(*inputs, mode), [dy if x is None else x, cos, sin], dy)


def _attention_gradients(query: Tensor, key: Tensor, value: Tensor, dy: Tensor, *rest: Any, **attributes: Any) -> Any:
    """Between the masks and the lengths stand four results of the forward pass."""
    masks, lengths = rest[:4], rest[8:]

    def attend(*inputs: Tensor) -> Tensor:
        return attention_rows.FLASH_PRIMITIVE.reference(*inputs, *masks, *lengths, **attributes)[-1]

    return pulled_back(attend, [query, key, value], dy)


_ACTIVATIONS = ("FastGeLU", "HSigmoid", "HSwish", "SiLU", "Softplus")

_ROWS: Table = {
    **{f"{name}Grad": _activation(name) for name in _ACTIVATIONS},
    **{f"{name}GradExt": _activation(f"{name}Ext") for name in ("Gelu", "Mish", "Softplus")},
    **{f"{name}Grad": _input_first(name) for name in ("Abs", "ACos", "Asin", "Atan")},
    "GeLUGrad": _pointwise(lambda dy, x, _y: _gradient("GeLU", x, dy)),
    "HardtanhGrad": _activation("Hardtanh"),
    "ReluGrad": Api(lambda dy, x: dy.where(x > 0, 0), Kind.EXACT),
    "ReLU6Grad": _activation("ReLU6"),
    "LeakyReLUGradExt": _pointwise(lambda dy, x, slope, _is_result: dy.where(x > 0, dy * slope)),
    "EluGrad": _pointwise(lambda dy, y: dy.where(y > 0, dy * (y + 1))),
    "SigmoidGrad": _pointwise(lambda y, dy: dy * y * (1 - y)),
    "TanhGrad": _pointwise(lambda y, dy: dy * (1 - y * y)),
    "SqrtGrad": _pointwise(lambda y, dy: dy / (2 * y)),
    "RsqrtGrad": _pointwise(lambda y, dy: -dy * y * y * y / 2),
    **dict.fromkeys(("InvGrad", "ReciprocalGrad"), _pointwise(lambda y, dy: -dy * y * y)),
    "DropoutGrad": _pointwise(lambda dy, mask, *, keep_prob: dy * (mask != 0) / keep_prob),
    "SwigluGrad": fused(lambda dy, x, dim=-1: _gradient("Swiglu", x, dy, dim)),
    "MaximumGrad": _extreme(torch.maximum),
    "MinimumGrad": _extreme(torch.minimum),
    "PReLUGrad": fused(lambda dy, x, weight: pulled_back(functional.prelu, [x, weight], dy), Kind.SUMMING),
    "SoftmaxBackward": fused(_softmax_gradient, constrain=normalised(Arg(1))),
    "LogSoftmaxGrad": fused(_log_softmax_gradient, constrain=normalised(Arg(0), log=True)),
    "BiasAddGrad": TORCH["sum"].derive(_bias_gradient),
    "Conv2DBackpropFilter": _summing("Conv2D", _filter_gradient),
    "ConvolutionGrad": _summing("Conv2D", _convolution_gradients, canonical=asked_for(Arg(10))),
    "AvgPoolGrad": _summing("AvgPool", _pool_gradient("AvgPool")),
    "MaxPoolGrad": _summing(
        "MaxPool", _pool_gradient("MaxPool"), constrain=_pooled_from_input, canonical=_summed_over_ties
    ),
    "AvgPool2DGrad": _summing("AvgPool2D", lambda dy, x, *window: _gradient("AvgPool2D", x, dy, *window)),
    "MaxPool3DGradWithArgmax": _summing("MaxPool", _gradient_at_indices, constrain=_indices_of_maxima),
    "AdaptiveAvgPool2DGrad": _summing("AvgPool2D", _adaptive_pool_gradient),
    "ResizeNearestNeighborV2Grad": _summing("ResizeBilinearV2", _nearest_gradient),
    "L2NormalizeGrad": Api(_unit_vector_gradient, Kind.SUMMING, constrain=_normalised_from_input),
    "KLDivLossGrad": _pointwise(lambda dy, x, target, **named: _gradient("KLDivLoss", x, dy, target, **named)),
    "AdaptiveAvgPool2DGradExt": _summing("AvgPool2D", _aten._adaptive_avg_pool2d_backward),
    "ResizeBilinearGrad": _summing(
        "ResizeBilinearV2", lambda dy, x, **corners: _gradient("ResizeBilinearV2", x, dy, dy.shape[2:], **corners)
    ),
    "StridedSliceGrad": Api(_strided_slice_gradient, Kind.EXACT),
    "GatherDGradV2": _summing("GatherD", _gathered_gradient, constrain=indices_in_range(Arg(2), size_along(Arg(1)))),
    "EmbeddingDenseBackward": _summing("Embedding", _embedding_gradient, constrain=indices_in_range(Arg(1), Arg(2))),
    "NLLLossGrad": _pointwise(_nll_gradient, constrain=class_targets(Arg(2))),
    "MSELossGradExt": _activation("MSELossExt"),
    "SmoothL1LossGrad": _pointwise(lambda x, target, dy, **named: _gradient("SmoothL1Loss", x, dy, target, **named)),
    "BinaryCrossEntropyGrad": _pointwise(
        lambda x, target, dy, weight, **named: _gradient("BinaryCrossEntropy", x, dy, target, weight, **named),
        constrain=_FORWARD["BinaryCrossEntropy"].constrain,
    ),
    "RotaryPositionEmbeddingGrad": fused(
        _rotary_gradients, Kind.SUMMING, canonical=asked_for(lambda call: [True, *[call.get(3, "dx") is not None] * 2])
    ),
    "FlashAttentionScoreGrad": fused(_attention_gradients, Kind.SUMMING, two_controls=True, canonical=only(0, 1, 2)),
}
TABLE = of_graphs(_ROWS)
