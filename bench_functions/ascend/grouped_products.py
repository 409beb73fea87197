"""Quantised products by group, as the experts of a mixture use them, and those that are added into a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.api import Api, Arguments, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import Arg, tensors
from bench_functions.ascend.formats import dtype_named, format_of, per_token, with_numbered_dtype
from bench_functions.ascend.microscaling import computed_mx_quant, group_scales
from bench_functions.ascend.products import ordinary_scales, product_row, scaled_product, stored_as, weight_quant_matmul
from bench_functions.ascend.quantisers import gated
from bench_functions.ascend.rows import Open, leading, of_vllm, open_row, share_out, spans, unjudged
from bench_functions.fusion import experts
from bench_functions.variants import overloaded


def _of_group(listed: Any, number: int, count: int) -> Any:
    """From a list with a tensor for each group, or from one tensor whose first axis counts the groups."""
    parts = tensors(listed)
    return None if not parts else parts[number] if len(parts) == count > 1 else parts[0][number]


def _plain_weights(weight: Tensor) -> Tensor:
    """A weight of four axes shows the NZ format: (columns / 32, rows / 16, 16, 32)."""
    return weight.permute(1, 2, 0, 3).flatten(2).flatten(0, 1) if weight.dim() == 4 else weight


def _products_by_rows(
    x: Tensor, weight: Any, groups: list[slice], x2_scale: Any, x1_scale: Tensor | None, bias: Any = None, **how: Any
) -> Tensor:
    """Rows after the last group are zero."""
    products = []
    for number, rows in enumerate(groups):
        matrix, scale, shift = (_of_group(part, number, len(groups)) for part in (weight, x2_scale, bias))
        token_scales = None if x1_scale is None else x1_scale[rows]
        products.append(scaled_product(x[rows], _plain_weights(matrix), scale, token_scales, shift, **how))
    return functional.pad(torch.cat(products), (0, 0, 0, len(x) - groups[-1].stop))


def _products_along_sum(
    x1: Tensor, x2: Tensor, groups: list[slice], x2_scale: Tensor, x1_scale: Any, **how: Any
) -> Any:
    """The weights' gradient: one product for each group of the summed axis."""
    if x1_scale is None or x2_scale.dim() != 3:
        raise Unsupported("of groups along the summed axis the reference covers MX scales")
    pairs = zip(groups, group_scales(groups), strict=True)
    return torch.stack([scaled_product(x1[:, k], x2[k], x2_scale[at], x1_scale[:, at], **how) for k, at in pairs])


def quantised_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    group_list: Any = None,
    x2_scale: Sequence[Tensor] = (),
    x1_scale: Sequence[Tensor] = (),
    antiquant_scale: Sequence[Tensor] = (),
    antiquant_offset: Sequence[Tensor] = (),
    bias: Sequence[Tensor] = (),
    split_item: int = 0,
    group_type: int = 0,
    group_list_type: int = 0,
    act_type: int = 0,
    output_dtype: Any = None,
    **formats: Any,
) -> list[Any]:
    if len(x) > 1 or split_item < 2 or group_list is None or group_list_type > 1 or act_type:
        raise Unsupported("of quantised groups the reference covers one input and one output, with no activation")
    groups, token_scales = spans(torch.as_tensor(group_list), group_list_type), x1_scale[0] if x1_scale else None
    dtype = x[0].dtype if output_dtype is None else output_dtype
    if group_type == 2:
        return [stored_as(_products_along_sum(x[0], weight[0], groups, x2_scale[0], token_scales, **formats), dtype)]
    if antiquant_scale:
        products = []
        for number, rows in enumerate(groups):
            parts = (_of_group(part, number, len(groups)) for part in (weight, antiquant_scale, antiquant_offset, bias))
            products.append(weight_quant_matmul(x[0][rows], *parts))
        y = functional.pad(torch.cat(products), (0, 0, 0, len(x[0]) - groups[-1].stop))
    else:
        scales = () if dtype_named(dtype) == "int32" else x2_scale
        y = _products_by_rows(x[0], weight, groups, scales, token_scales, bias, **formats)
    return [leading(stored_as(y, dtype), groups[-1].stop)]


def grouped_swiglu_quant(
    x: Tensor,
    weight: Any,
    x2_scale: Any,
    x1_scale: Tensor,
    group_list: Tensor,
    group_list_type: int = 0,
    quant_mode: int = 0,
    quant_dtype: Any = torch.int8,
    swiglu_limit: float = 0,
    transpose_weight: bool = False,
    with_offset: bool = False,
    **formats: Any,
) -> tuple[Open, ...]:
    if quant_mode not in (0, 2) or swiglu_limit or transpose_weight:
        raise Unsupported(
            "the reference covers scales per token and MX scales, and neither swiglu_limit nor transpose_weight"
        )
    groups = spans(group_list, group_list_type)
    y = gated(_products_by_rows(x, weight, groups, x2_scale, x1_scale, **formats))
    to = format_of(quant_dtype or torch.int8)  # on Ascend 910B, 0 means int8
    if quant_mode:
        values, codes = computed_mx_quant(y, to)
        scales: Any = Open(codes.usual.view(torch.float8_e8m0fnu), codes.settle)
    else:
        values, scales = per_token(y, to)
        scales = scales.to(x1_scale.dtype)
    results = leading(values, groups[-1].stop), leading(scales, groups[-1].stop)
    return (*results, unjudged(x1_scale.new_zeros(()))) if with_offset else results


def add_product(total: Tensor, group_list: Tensor | None = None, group_list_type: int = 0, **operands: Any) -> Tensor:
    if group_list is None:
        return (total + scaled_product(**operands)).to(total.dtype)
    operands = {"x1_scale": None} | operands
    return (total + _products_along_sum(groups=spans(group_list, group_list_type), **operands)).to(total.dtype)


def _valid_groups(generator: Generator, group_list: Any = None, group_list_type: int = 0, **named: Any) -> None:
    ordinary_scales(generator, **named)
    if isinstance(group_list, Tensor):
        along_sum = "total" in named or named.get("group_type") == 2
        share_out(group_list, tensors(named.get("x", named.get("x1")))[0].shape[along_sum], generator, group_list_type)


def _has_quantised_weights(arguments: Arguments) -> bool:
    weight = tensors(arguments.get(1, "weight"))[0]
    return weight.dtype.itemsize == 1 or not weight.is_floating_point()


def _int8_weights(arguments: Arguments) -> list[Tensor]:
    return [weight for weight in tensors(arguments.get(1, "weight")) if weight.dtype == torch.int8]


def _dequantising_to_float(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
    """msprobe loses that dtype, and the 8-bit output's stands in for it."""
    if isinstance(dtype := arguments.kwargs.get("dequant_dtype"), torch.dtype) and dtype.itemsize == 1:
        arguments.kwargs["dequant_dtype"] = torch.float32
    return [Reading(arguments)]


def _swiglu_row(signature: str) -> Api:
    facts: dict[str, Any] = {"restore": _dequantising_to_float, "in_nz": (_int8_weights,)}
    return open_row(grouped_swiglu_quant, signature, valid=_valid_groups, **facts)


_FORMATS = "x_dtype as x1_dtype, weight_dtype as x2_dtype, tuning_config: ignored"
_SCALES = "weight_scale as x2_scale, x_scale as x1_scale"
_RESERVED = "*, bias: unsupported, offset: unsupported, with_offset=True"
_VLLM_SWIGLU = _swiglu_row(f"x, weight, {_SCALES}, group_list, {_RESERVED}")
_SWIGLU_V2 = _swiglu_row(
    f"""x, weight, {_SCALES}, group_list, smooth_scale: unsupported, weight_assist_matrix: unsupported,
    bias: unsupported, dequant_mode: ignored, dequant_dtype: ignored, quant_mode, quant_dtype, *,
    weight_scale_dtype: ignored, x_scale_dtype: ignored, {_FORMATS}"""
)
_QUANTISED_GROUPS = product_row(
    quantised_grouped_matmul,
    f"""x, weight, *, scale as x2_scale, per_token_scale as x1_scale, offset: unsupported,
    activation_input: unsupported, activation_quant_scale: unsupported, activation_quant_offset: unsupported,
    scale_dtype: ignored, per_token_scale_dtype: ignored, {_FORMATS}""",
    _valid_groups,
    composite=False,
)
_ADDING = product_row(
    add_product,
    "input as total, x1, x2, x2_scale, group_list, *, x1_scale_dtype: ignored, x2_scale_dtype: ignored",
    _valid_groups,
    mutates=True,
    updates=True,
)

TABLE: Table = {
    "NPU.npu_grouped_matmul": overloaded(
        _has_quantised_weights,
        _QUANTISED_GROUPS,
        with_numbered_dtype(experts.TABLES["pytorch"]["NPU.npu_grouped_matmul"], Arg(None, "output_dtype")),
    ),
    "NPU.npu_grouped_matmul_swiglu_quant": _swiglu_row(f"x, weight, group_list, {_SCALES}, {_RESERVED}"),
    "NPU.npu_grouped_matmul_swiglu_quant_v2": _SWIGLU_V2,
    "NPU.npu_add_quant_matmul_": _ADDING,
    "NPU.npu_add_quant_gmm_": _ADDING,
    **of_vllm(
        grouped_matmul_swiglu_quant_v2=_SWIGLU_V2,
        grouped_matmul_swiglu_quant_weight_nz=_VLLM_SWIGLU,
        grouped_matmul_swiglu_quant_weight_nz_tensor_list=_VLLM_SWIGLU,
    ),
}
