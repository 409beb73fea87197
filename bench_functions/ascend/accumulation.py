"""Products that are added into a tensor: weight gradients in float32, and LoRA's two steps."""

from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.api import Table, Unsupported
from bench_functions.arguments import Arg, at_least_single
from bench_functions.ascend.rows import of_mindspeed, of_vllm, share_out, signed_row, spans
from bench_functions.constraints import wrapped


def matmul_add(left: Tensor, right: Tensor, total: Tensor) -> Tensor:
    return (total + at_least_single(left).T @ at_least_single(right)).to(total.dtype)


def grouped_matmul_add(
    total: Tensor,
    left: Tensor,
    right: Tensor,
    group_list: Tensor,
    transpose_x: bool = True,
    transpose_weight: bool = False,
    group_type: int = 2,
    group_list_type: int = 0,
) -> Tensor:
    """`total` holds a matrix for each group of rows, in whatever shape."""
    if not transpose_x or transpose_weight or group_type != 2:
        raise Unsupported("the devices implement only groups of rows, with the first operand transposed")
    products = [
        at_least_single(left[rows]).T @ at_least_single(right[rows]) for rows in spans(group_list, group_list_type)
    ]
    return (total + torch.stack(products).view(total.shape)).to(total.dtype)


def _groups_cover_rows(
    generator: Generator, left: Tensor, group_list: Tensor, group_list_type: int = 0, **_: Any
) -> None:
    share_out(group_list, len(left), generator, group_list_type)


def lora(
    x: Tensor,
    weight: Tensor,
    indices: Tensor,
    y: Tensor,
    lengths: Tensor | None = None,
    scale: float | None = None,
    slice_offset: int = 0,
) -> Tensor:
    """Each token, or each sequence, names its adapter. The scaled first step overwrites `y`; the second adds to it."""
    adapters = indices if lengths is None else indices.repeat_interleave(lengths)
    matrices, result = weight.flatten(0, -3), at_least_single(y).clone()
    target = result[:, slice_offset : slice_offset + weight.shape[-2]]
    for adapter in adapters[adapters >= 0].unique():
        tokens = (adapters == adapter).nonzero()[:, 0]
        product = (at_least_single(x[tokens]) @ at_least_single(matrices[adapter]).T).to(result.dtype)
        target[tokens] = target[tokens] + product if scale is None else product * scale
    return result.to(y.dtype)


def _known_adapters(
    generator: Generator, x: Tensor, weight: Tensor, indices: Tensor, lengths: Tensor | None = None, **_: Any
) -> None:
    indices.copy_(wrapped(indices, len(weight)).where(indices != -1, -1))
    if lengths is not None:
        share_out(lengths, len(x), generator, counts=True, least=1)


_adding = partial(signed_row, mutates=True, updates=True)
_BY_TOKEN = "x, weight, indices, y"
_BY_SEQUENCE = "x, weight, lora_indices as indices, seq_len as lengths, y"
_SLICE = "slice_offset, slice_size: ignored"

TABLE: Table = {
    "NPU._npu_matmul_add_fp32": _adding(matmul_add, "x as left, weight as right, C as total"),
    "NPU.npu_grouped_matmul_add_": _adding(
        grouped_matmul_add,
        "input as total, x as left, weight as right, group_list",
        valid=_groups_cover_rows,
    ),
    **of_mindspeed(
        "npu_matmul_add",
        "npu_matmul_add_fp32",
        _adding(matmul_add, "total_input as right, grad_output as left, grad as total"),
    ),
    **of_mindspeed(
        "npu_groupmatmul_add",
        "npu_groupmatmul_add_fp32",
        _adding(
            grouped_matmul_add,
            "x as left, dy as right, grouplist as group_list, grad as total",
            valid=_groups_cover_rows,
        ),
    ),
    **of_vllm(
        bgmv_shrink=_adding(lora, f"{_BY_TOKEN}, scale", valid=_known_adapters),
        bgmv_expand=_adding(lora, f"{_BY_TOKEN}, {_SLICE}", valid=_known_adapters, stored_in=(Arg(3, "y"),)),
        sgmv_shrink=_adding(lora, f"{_BY_SEQUENCE}, scale", valid=_known_adapters),
        sgmv_expand=_adding(lora, f"{_BY_SEQUENCE}, {_SLICE}", valid=_known_adapters, stored_in=(Arg(4, "y"),)),
    ),
}
