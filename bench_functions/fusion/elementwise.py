"""Fused activations, rotary embedding and masked softmax, and torch_npu's spellings of plain operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.adapters import respelled, spelled
from bench_functions.api import Api, Arguments, Kind, Table
from bench_functions.arguments import Arg
from bench_functions.canonical import only
from bench_functions.constraints import class_targets, normalised
from bench_functions.corrections import corrected
from bench_functions.fusion.norms import fused
from bench_functions.pytorch import TORCH

MASKED_SCORE = -10000.0  # what the kernel writes in place of a masked score


def fast_gelu(x: Tensor) -> Tensor:
    return x * (1.702 * x).sigmoid()


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return TORCH["gelu"].reference(x, approximate=approximate)


def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, value = x.chunk(2, dim)
    return functional.silu(gate) * value


def clipped_swiglu(
    x: Tensor, dim: int = -1, alpha: float = 1.702, limit: float = 7.0, bias: float = 1.0, interleaved: bool = True
) -> Tensor:
    """It interleaves `dim` and the axes after it as one."""
    gate, value = x.chunk(2, dim)
    if interleaved:
        gate, value = (part.reshape(gate.shape) for part in x.reshape(-1, 2).unbind(1))
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (value.clamp(-limit, limit) + bias)


def geglu(x: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, Tensor]:
    left, right = x.chunk(2, dim)
    gate, value = (left, right) if activate_left else (right, left)
    activated = gelu(gate, "tanh" if approximate else "none")
    return value * activated, activated.detach()


def gelu_mul(input: Tensor, approximate: str = "none") -> Tensor:
    return geglu(input, -1, approximate == "tanh", activate_left=True)[0]


def rotary(x: Tensor, cos: Tensor, sin: Tensor, mode: str | int = "half", rotate: Tensor | None = None) -> Tensor:
    if rotate is not None:
        turned = x @ rotate
    elif mode in ("interleave", 1):
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:  # `quarter` turns each half as `half` turns the whole
        parts = {"half": 1, 0: 1, "quarter": 2}[mode]
        first, second = x.unflatten(-1, (parts, 2, -1)).unbind(-2)
        turned = torch.cat([-second, first], -1).flatten(-2)
    return (x * cos + turned * sin).to(x.dtype)


def rotary_pair(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> tuple[Tensor, Tensor]:
    return rotary(query, cos, sin, mode), rotary(key, cos, sin, mode)


def _hidden(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    return torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1) if fixed_triu_mask else mask.bool()


def masked_softmax(x: Tensor, mask: Tensor, scale: float = 1.0, fixed_triu_mask: bool = False) -> Tensor:
    return (x * scale).masked_fill(_hidden(x, mask, fixed_triu_mask), MASKED_SCORE).softmax(-1)


def masked_softmax_backward(y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    gradient = scale * y * (y_grad - (y_grad * y).sum(-1, keepdim=True))
    return gradient.masked_fill(_hidden(y, mask, fixed_triu_mask), 0)


def _without_masked_rows(arguments: Arguments, outputs: list[Any]) -> list[Any]:
    hidden = _hidden(outputs[0], arguments.get(1, "mask"), arguments.get(3, "fixed_triu_mask"))
    return [outputs[0].masked_fill(hidden.all(-1, keepdim=True), 0)]


def confusion_transpose(x: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool) -> Tensor:
    return x.permute(*perm).reshape(shape) if transpose_first else x.reshape(shape).permute(*perm)


def confusion_transpose_backward(
    grad: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """Here `shape` is the forward input's, and `transpose_first` is the order of this call's own two steps."""
    inverse = sorted(range(len(perm)), key=perm.__getitem__)
    shape = shape if transpose_first else [shape[axis] for axis in perm]
    return confusion_transpose(grad, inverse, shape, transpose_first)


def cross_entropy_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean", **options: Any
) -> tuple[Tensor, ...]:
    weight = weight if weight is None else weight.detach().to(input.dtype)
    loss = functional.cross_entropy(input, target, weight, reduction=reduction, **options)
    return loss.reshape(-1), input.detach().log_softmax(-1), input.new_empty(0), input.new_empty(0)


def gradient_function(forward: Callable[..., Tensor], count: int = 1) -> Callable[..., Any]:
    """An explicit gradient function: the incoming gradient, then the forward call, of whose arguments `count` vary."""

    def backward(grad: Tensor, *args: Any, **kwargs: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in args[:count]]
        with torch.enable_grad():
            gradients = torch.autograd.grad((forward(*leaves, *args[count:], **kwargs) * grad.detach()).sum(), leaves)
        return gradients[0] if count == 1 else gradients

    return backward


def matmul_backward(grad: Tensor, a: Tensor, b: Tensor, mask: Sequence[bool]) -> tuple[Tensor | None, ...]:
    gradients = gradient_function(torch.matmul, 2)(grad, a, b)
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, mask, strict=True))


_pointwise = partial(fused, kind=Kind.POINTWISE)
_summing = partial(fused, kind=Kind.SUMMING)
_exact = partial(Api, kind=Kind.EXACT)
# A rotation's two terms cancel, so an element's error is not relative to that element. Kernels may round both.
_rotating = partial(Api, kind=Kind.ROWWISE)
_ROTARY = _rotating(
    spelled(rotary, "x, cos, sin, mode, rotate, *, self as x, input as x, r1 as cos, r2 as sin, rotary_mode as mode")
)
_FAST_GELU = respelled(corrected("fast_gelu", _pointwise(fast_gelu)), "x, /, *, self as x, input as x")
_SWIGLU = _pointwise(spelled(swiglu, "x, dim, *, self as x, input as x"), contiguous_only=True)

_TORCH_NPU: Table = {
    "fast_gelu": _FAST_GELU,
    "npu_fast_gelu": _FAST_GELU,
    "npu_fast_gelu_backward": _pointwise(gradient_function(fast_gelu)),
    "npu_gelu": respelled(TORCH["gelu"], "input, /, approximate, *, self as input"),
    "npu_gelu_backward": _pointwise(gradient_function(gelu)),
    "npu_gelu_mul": _pointwise(gelu_mul),
    "npu_geglu": _pointwise(spelled(geglu, "x, dim, approximate, activate_left, *, self as x")),
    "npu_mish": TORCH["mish"],
    "npu_mish_backward": _pointwise(gradient_function(functional.mish)),
    "npu_silu": TORCH["silu"],
    "npu_swiglu": _SWIGLU,
    "npu_swiglu_backward": _pointwise(gradient_function(swiglu)),
    "npu_clipped_swiglu": _pointwise(
        spelled(clipped_swiglu, "x, group_index: unsupported"), steps=True, contiguous_only=True
    ),
    "npu_rotary_mul": _ROTARY,
    "npu_rotary_mul_backward": _summing(gradient_function(_ROTARY.reference, 3)),
    "npu_apply_rotary_pos_emb": _rotating(
        spelled(rotary_pair, "query, key, cos, sin, layout: ignored, rotary_mode as mode"),
        mutates=True,
        stored_in=(Arg(0, "query"), Arg(1, "key")),
    ),
    "npu_scaled_masked_softmax": fused(masked_softmax, canonical=_without_masked_rows),
    "npu_scaled_masked_softmax_backward": fused(masked_softmax_backward),
    "npu_softmax_cross_entropy_with_logits": _summing(
        lambda features, labels: -(labels.detach() * features.log_softmax(-1)).sum(-1),
        constrain=normalised(Arg(1, "labels")),
        saturates=True,
    ),
    "npu_cross_entropy_loss": _summing(
        spelled(
            cross_entropy_loss,
            """input, target, weight, reduction, ignore_index, label_smoothing, lse_square_scale_for_zloss: ignored,
            return_zloss: ignored""",
        ),
        saturates=True,
        constrain=class_targets(ignore_index=Arg(4, "ignore_index", default=-100)),
        canonical=only(0, 1),
    ),
    "npu_linear": TORCH["linear"],
    "npu_linear_backward": _summing(gradient_function(functional.linear, 2)),
    "npu_bmmV2": TORCH["matmul"].derive(lambda a, b, output_sizes=(): a @ b),
    "matmul_backward": _summing(matmul_backward, path="torch.ops.aten.matmul_backward"),
    "npu_conv2d": TORCH["conv2d"],
    "npu_conv3d": TORCH["conv3d"],
    "npu_confusion_transpose": _exact(confusion_transpose),
    "npu_confusion_transpose_backward": _exact(confusion_transpose_backward),
    "npu_transpose": _exact(lambda x, perm, require_contiguous=True: x.permute(*perm)),
    "npu_reshape": _exact(lambda x, shape, can_refresh=False: x.reshape(shape)),
    "npu_broadcast": _exact(lambda x, size: x.expand(size)),
    "npu_format_cast": _exact(lambda x, *_, **__: x.clone()),
    "npu_sort_v2": Api(
        lambda x, dim=-1, descending=False, out=None: x.sort(dim, descending).values, Kind.EXACT, gradient=Kind.RANKING
    ),
}
TABLES: dict[str, Table] = {
    "mindspore": {
        "Functional.fast_gelu": _FAST_GELU,
        "Functional.swiglu": _SWIGLU,
        "Functional.rotary_position_embedding": _ROTARY,
    },
    "pytorch": {
        **{f"NPU.{name}": row for name, row in _TORCH_NPU.items()},
        "MindSpeed.npu_rotary_position_embedding": _ROTARY.derive(
            path="mindspeed.ops.npu_rotary_position_embedding.npu_rotary_position_embedding"
        ),
    },
}
