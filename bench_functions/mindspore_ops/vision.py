"""Detection operators. A box is x0, y0, x1, y1 and includes its last pixel."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.api import Api, Kind, Table, Unsupported
from bench_functions.arguments import Arg, beside
from bench_functions.constraints import Constraint, all_of, indices_in_range, mapped, size_along


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2] + 1


def iou(anchor_boxes: Tensor, gt_boxes: Tensor, mode: str = "iou") -> Tensor:
    truths = gt_boxes.unsqueeze(1)
    sides = torch.minimum(anchor_boxes, truths)[..., 2:] - torch.maximum(anchor_boxes, truths)[..., :2] + 1
    overlap = sides.clamp(min=0).prod(-1)
    anchor_area, true_area = (_centres_and_sizes(boxes)[1].prod(-1) for boxes in (anchor_boxes, truths))
    return (overlap / (anchor_area + true_area - overlap if mode == "iou" else true_area)).detach()


def bounding_box_encode(anchor_box: Tensor, groundtruth_box: Tensor, means: Any = 0.0, stds: Any = 1.0) -> Tensor:
    (centre, size), (true_centre, true_size) = _centres_and_sizes(anchor_box), _centres_and_sizes(groundtruth_box)
    deltas = torch.cat([(true_centre - centre) / size, (true_size / size).log()], -1)
    return (deltas - beside(deltas, means)) / beside(deltas, stds)


def bounding_box_decode(
    anchor_box: Tensor, deltas: Tensor, max_shape: Any, means: Any = 0.0, stds: Any = 1.0, wh_ratio_clip: float = 0.016
) -> Tensor:
    deltas = deltas * beside(deltas, stds) + beside(deltas, means)
    centre, size = _centres_and_sizes(anchor_box)
    height, width = max_shape
    limit = abs(math.log(wh_ratio_clip))
    centre, reach = centre + size * deltas[..., :2], (size * deltas[..., 2:].clamp(-limit, limit).exp() - 1) / 2
    boxes = torch.cat([centre - reach, centre + reach], -1)
    return boxes.clamp(min=0).minimum(beside(boxes, (width, height, width, height)))


def check_valid(bboxes: Tensor, img_metas: Tensor) -> Tensor:
    return ((bboxes[:, :2] >= 0) & (bboxes[:, 2:] <= img_metas[:2].flip(0) * img_metas[2] - 1)).all(1)


def _sampled(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear, at pixel coordinates, with zeros around the image."""
    height, width = images.shape[-2:]
    grid = torch.stack(torch.broadcast_tensors((2 * x + 1) / width - 1, (2 * y + 1) / height - 1), -1)
    return functional.grid_sample(images, grid, align_corners=False)


def crop_and_resize(
    image: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    crop_size: Any,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor:
    """Channels come last, and a box is y0, x0, y1, x1 as shares of the image."""
    if method == "bilinear_v2":
        raise Unsupported("MindSpore does not define what the method bilinear_v2 computes")
    pictures = image[box_indices].movedim(-1, 1).to(torch.promote_types(boxes.dtype, torch.float32))
    places, inside = [], []
    for axis, (count, size) in enumerate(zip(crop_size, image.shape[1:3], strict=True)):
        steps = beside(pictures, [step / (count - 1) for step in range(count)] if count > 1 else [0.5])
        start, end = beside(pictures, boxes[:, axis::2, None]).unbind(1)
        place = start.lerp(end, steps).unsqueeze(2 - axis) * (size - 1)
        inside.append((place >= 0) & (place <= size - 1))
        places.append((place + 0.5).floor().detach() if method == "nearest" else place)
    return _sampled(pictures, *places).movedim(1, -1).where((inside[0] & inside[1]).unsqueeze(-1), extrapolation_value)


def deformable_conv2d(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor,
    kernel_size: Any,
    strides: Any,
    padding: Any,
    bias: Tensor | None = None,
    dilations: Any = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> Tensor:
    """Lays each window's samples side by side, for a convolution whose stride is its kernel."""
    batch, _, rows, columns = offsets.shape
    by_x, by_y, scale = (
        offsets.reshape(batch, 3, deformable_groups, *kernel_size, rows, columns)
        .permute(1, 0, 2, 5, 3, 6, 4)
        .reshape(3, batch * deformable_groups, rows * kernel_size[0], columns * kernel_size[1])
    )
    y, x = (
        beside(input, [at * stride + tap * gap - before for at in range(count) for tap in range(taps)])
        for count, taps, stride, gap, before in zip(
            (rows, columns), kernel_size, strides[2:], dilations[2:], padding[::2], strict=True
        )
    )
    parts = input.reshape(batch * deformable_groups, -1, *input.shape[2:])
    samples = _sampled(parts, y.unsqueeze(1) + by_y, x + by_x) * scale.unsqueeze(1)
    return functional.conv2d(samples.reshape(batch, -1, *scale.shape[1:]), weight, bias, kernel_size, groups=groups)


def _upright(*boxes: Arg) -> Constraint:
    return all_of(*(mapped(box, lambda ends: ends.unflatten(-1, (2, 2)).sort(-2)[0].flatten(-2)) for box in boxes))


_ANCHORS = Arg(0, "anchor_box", "anchor_boxes", "bboxes")
_BOTH = _upright(_ANCHORS, Arg(1, "gt_boxes", "groundtruth_box"))

TABLE: Table = {
    "bounding_box_decode": Api(bounding_box_decode, Kind.ROWWISE, constrain=_upright(_ANCHORS)),
    "bounding_box_encode": Api(bounding_box_encode, Kind.ROWWISE, constrain=_BOTH),
    "check_valid": Api(check_valid, Kind.EXACT, constrain=_upright(_ANCHORS)),
    "crop_and_resize": Api(
        crop_and_resize,
        Kind.SUMMING,
        composite=True,
        constrain=indices_in_range(Arg(2, "box_indices"), size_along(0, Arg(0, "image"))),
        steps=True,
    ),
    "deformable_conv2d": Api(deformable_conv2d, Kind.SUMMING, composite=True),
    "iou": Api(iou, Kind.ROWWISE, constrain=_BOTH),
}
