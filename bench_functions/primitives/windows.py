"""Convolution, pooling and resizing. Their strides, paddings and kernels are searched for among those that fit."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.adapters import adapted, converted
from bench_functions.api import Api, Arguments, Kind, Table
from bench_functions.arguments import Arg, plain, spread
from bench_functions.mindspore_ops.layers import avg_pool, conv, padded, same_padding
from bench_functions.primitives.attributes import Attributes, Outputs, inferred
from bench_functions.pytorch import TORCH

# What is searched, the likeliest first.
_DILATIONS = (1, 2, 3, 4, 6, 8, 12, 16, 18, 24, 36)  # up to those of DeepLab
_PADDINGS = ("half", "same", 0, "causal", 1, 2, 3, "full")
_LARGEST_POOL, _LARGEST_STRIDE = 16, 8
_ALIKE_FIRST, _MIXED_PER_AXIS = 16, 3  # so that both sorts are among the guesses that are tried


class Window(NamedTuple):
    """Along one axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int


def _window(size: int, result: int, kernel: int, stride: int, dilation: int, padding: Any) -> Window | None:
    if size == result == 1 and kernel == 1:  # the axis that a 1-d or 2-d layer adds
        return Window(1, 1, 1, 0, 0)
    span = dilation * (kernel - 1) + 1
    amount = {"half": span // 2, "full": span - 1}.get(padding, padding)
    sides = {"same": same_padding(size, span, stride), "causal": (span - 1, 0)}.get(padding, (amount, amount))
    fits = (size + sum(sides) - span) // stride + 1 == result and max(sides) < max(span, 2)
    return Window(kernel, stride, dilation if kernel > 1 else 1, *sides) if fits else None


def _fitting(sizes: Sequence[int], results: Sequence[int], options: list[list[tuple[Any, ...]]]) -> Iterator[Any]:
    """A window per axis. Those that treat all axes alike come first, then mixtures of each axis's likeliest."""
    by_axis = [
        [_window(size, result, *option) for option in choices]
        for size, result, choices in zip(sizes, results, options, strict=True)
    ]
    alike = [windows for windows in zip(*by_axis, strict=True) if all(windows)]
    mixed = product(*(list(dict.fromkeys(filter(None, windows)))[:_MIXED_PER_AXIS] for windows in by_axis))
    seen = set()
    for windows in (*alike[:_ALIKE_FIRST], *mixed, *alike[_ALIKE_FIRST:]):
        # A lone window has no stride.
        key = tuple(w._replace(stride=1) if count == 1 else w for w, count in zip(windows, results, strict=True))
        if key not in seen:
            seen.add(key)
            yield windows


def _strides(sizes: Sequence[int], results: Sequence[int]) -> list[int]:
    ratio = max(size / max(result, 1) for size, result in zip(sizes, results, strict=True))
    return sorted({*range(1, _LARGEST_STRIDE + 1), round(ratio) or 1}, key=lambda stride: abs(math.log(stride / ratio)))


def _padding(windows: Sequence[Window], sizes: Sequence[int]) -> tuple[str, Any]:
    sides = [(window.before, window.after) for window in windows]
    same = [same_padding(n, w.dilation * (w.kernel - 1) + 1, w.stride) for w, n in zip(windows, sizes, strict=True)]
    if not any(map(any, sides)):
        return "valid", 0
    return ("same", 0) if sides == same else ("pad", tuple(side for pair in sides for side in pair))


def _convolutions(large: Sequence[int], small: Sequence[int], kernel: Sequence[int]) -> Iterator[Attributes]:
    choices = list(product(_DILATIONS, _strides(large, small), _PADDINGS))
    options = [[(width, stride, dilation, padding) for dilation, stride, padding in choices] for width in kernel]
    for windows in _fitting(large, small, options):
        _, stride, dilation, _, _ = zip(*windows, strict=True)
        mode, pad = _padding(windows, large)
        yield {"kernel_size": tuple(kernel), "stride": stride, "dilation": dilation, "pad_mode": mode, "pad": pad}


def _convolution_attributes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    x, weight = (tensor.shape for tensor in arguments.args[:2])
    if x[1] % weight[1] == 0 and outputs[0].shape[1] == weight[0]:
        for attributes in _convolutions(x[2:], outputs[0].shape[2:], weight[2:]):
            yield {"out_channel": weight[0], **attributes, "group": x[1] // weight[1]}


def _transposed_attributes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    x, weight = (tensor.shape for tensor in arguments.args[:2])
    for attributes in _convolutions(outputs[0].shape[2:], x[2:], weight[2:]):
        yield {"out_channel": weight[0], **attributes, "group": outputs[0].shape[1] // weight[1]}


def _convolve(
    x: Tensor, weight: Tensor, stride: Any = 1, pad_mode: str = "valid", pad: Any = 0, dilation: Any = 1, **others: Any
) -> Tensor:
    if others.get("data_format") == "NHWC":
        channels_first = x.movedim(-1, 1), weight.movedim(-1, 1)
        return conv(*channels_first, None, stride, pad_mode, pad, dilation, others.get("group", 1)).movedim(1, -1)
    return conv(x, weight, None, stride, pad_mode, pad, dilation, others.get("group", 1))


def _convolve_transposed(x: Tensor, weight: Tensor, shape: Any, **attributes: Any) -> Tensor:
    """The gradient of the convolution's input."""
    image = x.new_zeros(plain(shape), requires_grad=True)
    with torch.enable_grad():
        total = (_convolve(image, weight, **attributes) * x).sum()
    return torch.autograd.grad(total, image, create_graph=x.requires_grad or weight.requires_grad)[0]


def _transposed_3d_attributes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    channels = {"in_channel": arguments.args[0].shape[1], "out_channel": outputs[0].shape[1]}
    return (attributes | channels for attributes in _transposed_attributes(arguments, outputs))


def _convolve_transposed_3d(x: Tensor, weight: Tensor, bias: None = None, **attributes: Any) -> Tensor:
    """Unlike the 2-d one, it is not given its result's shape."""
    strides, dilations, extras = (
        spread(attributes.get(name, default), 3)[-3:]
        for name, default in (("stride", 1), ("dilation", 1), ("output_padding", 0))
    )
    pads, sizes = spread(attributes.get("pad", 0), 6), []
    for axis, (size, width) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        span, stride = dilations[axis] * (width - 1) + 1, strides[axis]
        by_mode = {
            "same": size * stride,
            "valid": size * stride + max(span - stride, 0),
            "pad": (size - 1) * stride + span - sum(pads[2 * axis : 2 * axis + 2]) + extras[axis],
        }
        sizes.append(by_mode[attributes.get("pad_mode", "valid").lower()])
    return _convolve_transposed(x, weight, (len(x), weight.shape[1] * attributes.get("group", 1), *sizes), **attributes)


def _poolings(arguments: Arguments, outputs: Outputs, paddings: Sequence[Any]) -> Iterator[Any]:
    sizes, results = arguments.args[0].shape[2:], outputs[0].shape[2:]
    choices = [
        (kernel, stride, padding)
        for stride in _strides(sizes, results)[:3]
        for kernel in dict.fromkeys((stride if stride > 1 else 3, 3, stride + 1, *range(1, _LARGEST_POOL + 1)))
        for padding in paddings
    ]
    # A window as large as the axis is global pooling; an axis of size 1 has none.
    options = [
        [(size, 1, 1, 0), *((kernel if size > 1 else 1, stride, 1, padding) for kernel, stride, padding in choices)]
        for size in sizes
    ]
    return _fitting(sizes, results, options)


def _pool_attributes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    for windows in _poolings(arguments, outputs, (0, "same")):
        kernel, strides, *_ = zip(*windows, strict=True)
        if (mode := _padding(windows, arguments.args[0].shape[2:])[0]) != "pad":
            yield {"kernel_size": kernel, "strides": strides, "pad_mode": mode}


def _padded_pool_attributes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    for windows in _poolings(arguments, outputs, (0, 1, "half")):
        kernel, strides, _, pads, _ = zip(*windows, strict=True)
        if all(2 * pad <= width for pad, width in zip(pads, kernel, strict=True)):
            yield {"ksize": kernel, "strides": strides, "pads": pads}


def _pool_3d_attributes(pad_name: str, counts: Sequence[Attributes]) -> Any:
    def guess(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
        for windows in _poolings(arguments, outputs, (0, 1, "half", "same")):
            kernel, strides, *_ = zip(*windows, strict=True)
            pad = tuple(side for window in windows for side in (window.before, window.after))
            mode = "valid" if not any(pad) else "pad" if pad[::2] == pad[1::2] else "same"
            for count in counts if any(pad) else counts[:1]:
                padding = {"pad_mode": mode, pad_name: pad if mode == "pad" else 0}
                yield {"kernel_size": kernel, "strides": strides, **padding, **count}

    return guess


def _geometry(x: Tensor, kernel_size: Any, strides: Any, pad_mode: str, pad: Any) -> tuple[Any, Any, tuple[int, ...]]:
    rank = x.dim() - 2
    kernel, strides = spread(kernel_size, rank)[-rank:], spread(strides, rank)[-rank:]
    if pad_mode.lower() != "same":
        return kernel, strides, spread(pad, 2 * rank)
    axes = zip(x.shape[2:], kernel, strides, strict=True)
    return kernel, strides, tuple(side for axis in axes for side in same_padding(*axis))


def _max_pool(
    x: Tensor, kernel_size: Any = 1, strides: Any = 1, pad_mode: str = "valid", pad_list: Any = 0, **others: Any
) -> Tensor:
    if others.pop("data_format", "") == "NHWC":
        return _max_pool(x.movedim(-1, 1), kernel_size, strides, pad_mode).movedim(1, -1)
    kernel, strides, sides = _geometry(x, kernel_size, strides, pad_mode, pad_list)
    pool = getattr(functional, f"max_pool{len(kernel)}d")
    return pool(padded(x, sides, -math.inf), kernel, strides, ceil_mode=bool(others.get("ceil_mode")))


def _average_pool(
    x: Tensor, kernel_size: Any = 1, strides: Any = 1, pad_mode: str = "valid", pad: Any = 0, **others: Any
) -> Tensor:
    if others.get("data_format") == "NHWC":
        return _average_pool(x.movedim(-1, 1), kernel_size, strides, pad_mode).movedim(1, -1)
    counted = others.get("count_include_pad", x.dim() == 5)
    geometry = _geometry(x, kernel_size, strides, pad_mode, pad)
    return avg_pool(x, *geometry, bool(others.get("ceil_mode")), counted, others.get("divisor_override") or 0)


def _with_indices(x: Tensor, ksize: Any, strides: Any, pads: Any, dilation: Any = 1, **others: Any) -> tuple[Any, ...]:
    ksize, strides, pads, dilation = (spread(size, 3)[-3:] for size in (ksize, strides, pads, dilation))
    return functional.max_pool3d_with_indices(x, ksize, strides, pads, dilation, bool(others.get("ceil_mode")))


def _adaptive(name: str, rank: int) -> Api:
    row = adapted(TORCH[name], converted(plain, Arg(1, "output_size")))
    return inferred(row, "output_size", lambda _, outputs: [{"output_size": outputs[0].shape[-rank:]}])


def _resize_bilinear(x: Tensor, size: Any, align_corners: bool = False, half_pixel_centers: bool = False) -> Tensor:
    if align_corners or half_pixel_centers:
        return functional.interpolate(x, plain(size), mode="bilinear", align_corners=align_corners)
    for axis, length in enumerate(plain(size), 2):  # each output starts at its source pixel's corner
        position = torch.arange(length, dtype=torch.float64, device=x.device) * x.shape[axis] / length
        low, weight = position.long(), position.frac().to(x.dtype).view(-1, *[1] * (3 - axis))
        x = x.index_select(axis, low).lerp(x.index_select(axis, (low + 1).clamp(max=x.shape[axis] - 1)), weight)
    return x


def _resize_nearest(x: Tensor, size: Any, align_corners: bool = False, half_pixel_centers: bool = False) -> Tensor:
    """Positions are worked out in single precision, as the kernels do."""
    for axis, length in enumerate(plain(size), 2):
        source, position = x.shape[axis], torch.arange(length, dtype=torch.float32, device=x.device)
        scale = (source - 1) / (length - 1) if align_corners and length > 1 else source / length
        position = (position + 0.5 * half_pixel_centers) * scale + 0.5 * align_corners
        x = x.index_select(axis, position.long().clamp(max=source - 1))
    return x


def _corners(*_: Any) -> list[Attributes]:
    return [{"align_corners": corners, "half_pixel_centers": centres} for corners, centres in _CORNERS]


def _is_pointwise(attributes: Attributes) -> bool:
    """A 1 x 1 convolution that keeps the size can be nothing else."""
    return {*attributes["kernel_size"], *attributes["stride"]} == {1} and attributes["pad_mode"] == "valid"


# Another window changes nearly every sum, but leaves many maxima as they are.
_summing = partial(inferred, complete=False, telling=True)
_selecting = partial(inferred, complete=False)
_CORNERS = ((False, True), (True, False), (False, False))
_CONVOLUTION = _summing(
    TORCH["conv2d"].derive(_convolve), "kernel_size", _convolution_attributes, complete=_is_pointwise
)
_TRANSPOSED = _summing(TORCH["conv_transpose2d"].derive(_convolve_transposed), "kernel_size", _transposed_attributes)
_MAXIMUM = TORCH["max_pool2d"].derive(_max_pool, canonical=None)
_AVERAGE = TORCH["avg_pool2d"].derive(_average_pool)
_COUNTS = [{"count_include_pad": True}, {"count_include_pad": False}]

TABLE: Table = {
    "Conv2D": _CONVOLUTION,
    "Conv3D": _CONVOLUTION,
    "Conv2DTranspose": _TRANSPOSED,
    "Conv2DBackpropInput": _TRANSPOSED.derive(path="mindspore.ops.operations.nn_ops.Conv2DBackpropInput"),
    "Conv3DTranspose": _summing(
        TORCH["conv_transpose3d"].derive(_convolve_transposed_3d), "kernel_size", _transposed_3d_attributes, tried=True
    ),
    "MaxPool": _selecting(_MAXIMUM, "kernel_size", _pool_attributes),
    "MaxPool3D": _selecting(_MAXIMUM, "kernel_size", _pool_3d_attributes("pad_list", [{}])),
    "MaxPool3DWithArgmax": _selecting(TORCH["max_pool3d"].derive(_with_indices), "ksize", _padded_pool_attributes),
    "AvgPool": _summing(_AVERAGE, "kernel_size", _pool_attributes),
    "AvgPool3D": _summing(_AVERAGE, "kernel_size", _pool_3d_attributes("pad", _COUNTS)),
    "AdaptiveAvgPool2D": _adaptive("adaptive_avg_pool2d", 2),
    "AdaptiveAvgPool3D": _adaptive("adaptive_avg_pool3d", 3),
    "AdaptiveMaxPool2D": _adaptive("adaptive_max_pool2d_with_indices", 2),
    "ResizeBilinearV2": inferred(TORCH["interpolate"].derive(_resize_bilinear), "align_corners", _corners),
    "ResizeNearestNeighborV2": inferred(
        Api(_resize_nearest, Kind.EXACT, gradient=Kind.SUMMING), "align_corners", _corners
    ),
}
