"""Matrix products of quantised operands."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.adapters import spelled
from bench_functions.api import Api, Arguments, Function, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import at_least_single, tensors
from bench_functions.ascend.formats import INT4, dtype_named, format_of, quantised
from bench_functions.ascend.microscaling import mx_factors
from bench_functions.ascend.quantisers import per_element
from bench_functions.ascend.rows import Open, of_vllm, open_row, signed_row
from bench_functions.variants import overloaded

# The matrix unit takes its scale and offset in one int64: a float32's first 19 bits, and 9 signed bits from bit 37.
_SCALE_BITS, _OFFSET_SHIFT, _OFFSET_LIMIT = 0xFFFFE000, 37, 256
_USUAL_SCALE = 0x3A800000  # the bits of 2 ** -10
_ORDINARY_EXPONENTS = (127 - 40, 127 + 10)


def _unit_scale(scale: Tensor) -> Tensor:
    """As the matrix unit sees it."""
    bits = scale.float().view(torch.int32).long() if scale.is_floating_point() else scale.long()
    return (bits & _SCALE_BITS).int().view(torch.float32).double()


def _operand(x: Tensor, declared: Any, axis: int) -> Tensor:
    """In float64, in which sums of integers are exact. `axis` is the packed one, if it is packed."""
    if x.dtype == torch.int32:
        return INT4.decoded(x, axis)
    return x.double() if declared is None else format_of(declared).decoded(x, axis)


def _block_factors(scale: Tensor, x: Tensor, sizes: Sequence[int], axis: int) -> Tensor:
    """Of an operand whose scale changes along the summed `axis`. A block's size of 0 follows from the shapes."""
    if scale.dim() > x.dim():
        return mx_factors(scale, axis, x.shape[axis])
    for at, size in zip((-2, -1), sizes, strict=True):
        scale = per_element(scale, size or -(-x.shape[at] // scale.shape[at]), at, x.shape[at])
    return scale


def scaled_product(
    x1: Tensor,
    x2: Tensor,
    x2_scale: Tensor | None = None,
    x1_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    group_sizes: Sequence[int] = (0, 0, 0),
) -> Tensor:
    """An integer bias is added before the scales, and a floating one after them."""
    if (x2.dtype == torch.int32) != (x1.dtype == torch.int32):
        raise Unsupported("the reference does not cover int4 weights with wider activations")
    rows, columns, depth = group_sizes
    left = _operand(x1, x1_dtype, -1)
    right = _operand(x2, x2_dtype, -1 if x2.shape[-2] == left.shape[-1] else -2)
    if x2_scale is not None and x2_scale.dim() > 1 and x2_scale.shape != (1, right.shape[-1]):
        right, x2_scale = right * _block_factors(x2_scale, right, (depth, columns), -2), None
    if x1_scale is not None and x1_scale.dim() > 1:
        left, x1_scale = left * _block_factors(x1_scale, left, (rows, depth), -1), None
    y = left @ right
    if bias is not None and not bias.is_floating_point():
        y, bias = y + bias, None
    if x2_scale is not None:
        y = y * (x2_scale if x2_scale.is_floating_point() else _unit_scale(x2_scale))
    if x1_scale is not None:
        y = y * x1_scale[:, None]
    return y if bias is None else y + bias


def stored_as(y: Tensor, dtype: Any) -> Tensor | Open:
    name = dtype_named(dtype)
    if name in ("float16", "bfloat16", "float32", "float64", "int32"):
        return y.to(getattr(torch, name))
    return quantised(y, format_of(dtype))


def quant_matmul(
    x2_scale: Tensor,
    offset: Tensor | None = None,
    output_dtype: Any = torch.int8,
    packs_scale: bool = True,
    **operands: Any,
) -> Tensor | Open:
    """An int32 result is not scaled.

    Where there is no scale per token and the result is not bfloat16, torch_npu packs the scale for the matrix unit.
    """
    result = dtype_named(output_dtype)
    if result == "int32":
        return scaled_product(**operands).int()
    if offset is not None and result != "int8":
        raise Unsupported("the reference covers an offset only for int8 results")
    y = scaled_product(
        x2_scale=_unit_scale(x2_scale) if packs_scale and "x1_scale" not in operands else x2_scale, **operands
    )
    if result != "int8":
        return stored_as(y, output_dtype)
    if not x2_scale.is_floating_point():
        offset = ((x2_scale >> _OFFSET_SHIFT) + _OFFSET_LIMIT) % (2 * _OFFSET_LIMIT) - _OFFSET_LIMIT
    shift = 0 if offset is None else offset.round().clamp(-_OFFSET_LIMIT, _OFFSET_LIMIT - 1)
    return quantised(y.clamp(-_OFFSET_LIMIT, _OFFSET_LIMIT - 1) + shift, size=abs(shift))


def ordinary_scales(_: Generator, x2_scale: Any = (), x1_scale: Any = (), **__: Any) -> None:
    """Random bits are no packed scale, and the MX padding of 0 widens the dumped range of exponents."""
    for scale in tensors((x2_scale, x1_scale)):
        if scale.dtype == torch.int64:
            exponents = (scale >> 23) & 255
            odd = exponents != exponents.clamp(*_ORDINARY_EXPONENTS)
            scale.copy_(scale.where(~odd, (scale & ~0xFFFFFFFF) | _USUAL_SCALE))
        elif scale.dtype == torch.uint8 and scale.numel():
            top = min(int(scale.max()), _ORDINARY_EXPONENTS[1])
            scale.copy_(top - scale % min(4, top + 1))


def weight_quant_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int = 0,
) -> Tensor:
    """The kernel restores the weights in the dtype of `x`, so the control does too."""
    if not scale.is_floating_point() or weight.is_floating_point():
        raise Unsupported("the reference covers integer weights with floating-point scales")
    levels = _operand(weight, None, -1 if len(weight) == x.shape[-1] else -2).to(x.dtype)

    def by_row(factors: Tensor) -> Tensor:
        rows = torch.atleast_2d(factors)
        return rows if len(rows) == 1 else per_element(rows, group_size or len(levels) // len(rows), 0, len(levels))

    restored = (levels if offset is None else levels + by_row(offset)) * by_row(scale)
    return (at_least_single(x) @ at_least_single(restored) + (0 if bias is None else bias)).to(x.dtype)


def transposed_product(
    x1: Tensor,
    x2: Tensor,
    dtype: Any = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    perm_x1: Sequence[int] = (0, 1, 2),
    perm_x2: Sequence[int] = (0, 1, 2),
    perm_y: Sequence[int] = (1, 0, 2),
    batch_split_factor: int = 1,
    **formats: Any,
) -> Tensor | Open:
    """A scale with as many axes as its operand, or more, lies as the operand does."""

    def permuted(x: Any, order: Sequence[int]) -> Any:
        return x if x is None or x.dim() < 3 else x.permute(*order, *range(3, x.dim()))

    x1, x2 = permuted(x1, perm_x1), permuted(x2, perm_x2)
    if dtype is None:
        y = at_least_single(x1) @ at_least_single(x2)
    else:
        y = scaled_product(x1, x2, permuted(x2_scale, perm_x2), permuted(x1_scale, perm_x1), **formats)
    y = y.permute(*perm_y)
    if batch_split_factor > 1:
        y = y.reshape(len(y), batch_split_factor, -1).transpose(0, 1)
    return stored_as(y, x1.dtype if dtype is None else dtype)


def _transposed_operands(named: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """What CANN takes only as a transposed view, with the first of the two axes. MX scales follow their operand."""
    left, right = (tensors(named.get(name, named.get(other)))[0] for name, other in (("x1", "x"), ("x2", "weight")))
    depth = left.shape[-1] * (8 if left.dtype == torch.int32 else 2 if left.dtype == torch.uint8 else 1)
    operands = {"x2_scale": right} if right.shape[-2] < depth else {}  # it is packed along the summed axis
    if "total" in named or named.get("group_type") == 2:
        operands = {"x1_scale": left}
    for scale, operand in operands.items():
        yield operand, -2
        yield from ((part, -3) for part in tensors(named.get(scale)) if part.dim() > operand.dim())


def product_row(function: Function, signature: str, valid: Function | None = None, **facts: Any) -> Api:
    """The strides of packed operands carry meaning, and msprobe does not record them."""

    def restore(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
        named: dict[str, Any] = spelled(dict, signature)(*arguments.args, **arguments.kwargs)
        views = {
            id(x): x.transpose(at, at + 1).contiguous().transpose(at, at + 1) for x, at in _transposed_operands(named)
        }
        return [Reading(arguments.with_tensors([views.get(id(x), x) for x in arguments.tensors]))]

    return open_row(function, signature, valid=valid, restore=restore, reads_layout=True, **facts)


def _gives_bfloat16(arguments: Arguments) -> bool:
    return dtype_named(arguments.kwargs.get("output_dtype")) == "bfloat16"


_QUANT_MATMUL = """x1, x2, scale as x2_scale, *, pertoken_scale as x1_scale, pertoken_scale_dtype: ignored,
    scale_dtype: ignored, y_scale: unsupported"""

TABLE: Table = {
    "NPU.npu_quant_matmul": overloaded(
        _gives_bfloat16,
        product_row(quant_matmul, f"{_QUANT_MATMUL}, packs_scale=False", ordinary_scales),
        product_row(quant_matmul, _QUANT_MATMUL, ordinary_scales),
    ),
    "NPU.npu_weight_quant_batchmatmul": product_row(
        weight_quant_matmul,
        """x, weight, antiquant_scale as scale, antiquant_offset as offset, quant_scale: unsupported,
        quant_offset: unsupported, bias, antiquant_group_size as group_size, inner_precise: ignored,
        weight_dtype: unsupported""",
        composite=False,
    ),
    "NPU.npu_transpose_batchmatmul": signed_row(
        transposed_product, "input as x1, weight as x2, *, bias: unsupported, scale: unsupported"
    ),
    "NPU.npu_transpose_quant_batchmatmul": open_row(
        transposed_product, "x1, x2, dtype, *, bias: unsupported", valid=ordinary_scales
    ),
    **of_vllm(
        batch_matmul_transpose=signed_row(
            lambda x1, x2: transposed_product(x1, x2, perm_x1=(1, 0, 2)),
            "tensor_a as x1, tensor_b as x2, tensor_c: ignored, format_mode: unsupported, quant_mode: unsupported",
            mutates=True,
        )
    ),
}
