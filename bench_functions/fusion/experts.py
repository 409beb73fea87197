"""Mixtures of experts: routing, and matrix products by group."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.adapters import adapted, detached, spelled
from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import Arg, tensors
from bench_functions.canonical import pointed_at
from bench_functions.constraints import all_of, indices_in_range, mapped, non_negative, rewrite, size_along, when
from bench_functions.fusion.attention_calls import Lengths, integers
from bench_functions.fusion.elementwise import fast_gelu, gelu
from bench_functions.fusion.norms import fused


def _unpadded(padded_mode: bool) -> None:
    if padded_mode:
        raise Unsupported("the devices do not implement padded_mode")


def token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """The tokens by expert, and where each (token, choice) went."""
    _unpadded(padded_mode)
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // indices.shape[1:].numel()], order.argsort().int()


def token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Any = None,
) -> Tensor:
    """A choice that was dropped for capacity adds nothing."""
    _unpadded(padded_mode)
    dropped = max(len(sorted_indices) - len(permuted_tokens), 0)
    rows = functional.pad(permuted_tokens, (0, 0, 0, dropped))[sorted_indices.long()]
    return rows if probs is None else (rows.unflatten(0, probs.shape) * probs[..., None]).sum(1).to(rows.dtype)


def gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    values, experts = (part[..., :k] for part in x.softmax(-1).sort(dim=-1, descending=True, stable=True))
    if finished is not None:
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    rows = torch.arange(values.numel(), device=x.device).view(k, -1).T.reshape(values.shape)
    return values, experts.int(), rows.int()


def _chosen_probabilities(arguments: Arguments, outputs: list[Any]) -> list[Any]:
    """Experts that tie are equally right. A finished row's index points at one more column."""
    choices = functional.pad(arguments.get(0, "x").softmax(-1), (0, 1), value=-1.0)
    return [outputs[0], pointed_at(choices, outputs[1], -1, arguments.get(1, "finished") is None), outputs[2]]


def init_routing(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int) -> tuple[Tensor, Tensor, Tensor]:
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order].long()
    active = min(len(x), active_num) * expert_idx.shape[1]
    return x[sources[:active] % len(x)], sources.argsort().int(), experts


def finalize_routing(
    rows: Tensor,
    places: Tensor,
    skip1: Tensor | int = 0,
    skip2: Tensor | int = 0,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    experts: Tensor | None = None,
    drop_pad_mode: int = 0,
    k: int = 1,
) -> Tensor:
    if drop_pad_mode not in (0, 2):
        raise Unsupported("the reference does not cover routing that drops or pads tokens")
    choices = k if scales is None else scales.shape[1]
    chosen = rows[(places.view(-1, choices) if drop_pad_mode else places.view(choices, -1).T).long()]
    if bias is not None and experts is not None:
        chosen = chosen + bias[experts.long()]
    return ((chosen if scales is None else chosen * scales[..., None]).sum(1) + skip1 + skip2).to(rows.dtype)


_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda x: x,
    1: torch.relu,
    2: lambda x: gelu(x, "tanh"),
    4: fast_gelu,
    5: functional.silu,
}


def _groups(x: Any) -> list[Tensor]:
    """From a list of tensors, or from one whose first axis counts the groups."""
    listed = list(tensors(x))
    return list(listed[0]) if len(listed) == 1 and listed[0].dim() == 3 else listed


def grouped_matmul(
    x: Tensor | Sequence[Tensor],
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor] = (),
    group_list: Lengths | None = None,
    split_item: int = 0,
    group_type: int = 0,
    group_list_type: int = 0,
    act_type: int = 0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    output_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Groups lie along the rows of `x` or, with `group_type` 2, along the axis that is summed."""
    left = [matrix.mT if transpose_a else matrix for matrix in tensors(x)]
    right = [matrix.mT if transpose_b else matrix for matrix in _groups(weight)]
    is_floating = left[0].is_floating_point() and right[0].is_floating_point()
    if group_list_type > 1 or act_type not in _ACTIVATIONS or not is_floating:
        raise Unsupported("the reference covers floating-point groups, given by their sizes or their ends")
    sizes, rows = integers(group_list), sum(len(matrix) for matrix in left)
    spans = [slice(*ends) for ends in pairwise([0, *(accumulate(sizes) if group_list_type else sizes)])]
    if group_type == 2:
        left, right = [left[0][:, span] for span in spans], [right[0][span] for span in spans]
    elif spans and len(left) == 1:
        left = [left[0][span] for span in spans]
    shifts = [row for part in tensors(bias) for row in torch.atleast_2d(part)] or [0] * len(right)
    products = [
        _ACTIVATIONS[act_type](a @ b + shift).to(output_dtype or a.dtype)
        for a, b, shift in zip(left, right, shifts, strict=True)
    ]
    if split_item < 2:
        return products
    if group_type == 2:
        return [torch.stack(products)]
    joined = torch.cat(products)
    return [functional.pad(joined, (0, 0, 0, rows - len(joined)))]


def grouped(signature: str, single: bool = False, **facts: Any) -> Api:
    """A row for a spelling of `grouped_matmul`. A `single` product comes without its list."""
    describe: Callable[..., dict[str, Any]] = spelled(dict, signature)

    def reference(*args: Any, **kwargs: Any) -> Any:
        products = grouped_matmul(**describe(*args, **kwargs))
        return products[0] if single else products

    def constrain(arguments: Arguments, generator: Generator) -> None:
        named = describe(*arguments.args, **arguments.kwargs)
        if isinstance(groups := named.get("group_list"), Tensor) and groups.numel():
            along_sum = (named.get("group_type") == 2) != named.get("transpose_a", False)
            total = sum(matrix.shape[1 if along_sum else 0] for matrix in tensors(named["x"]))
            sizes = torch.randint(len(groups), (total,), generator=generator).bincount(minlength=len(groups))
            groups.copy_(sizes if named.get("group_list_type") else sizes.cumsum(0))

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        """Rows after the last group are not written."""
        named = describe(*arguments.args, **arguments.kwargs)
        sizes = integers(named.get("group_list"))
        if not sizes or named.get("group_type") == 2 or named.get("split_item", 0) < 2:
            return outputs
        return [outputs[0][: sum(sizes) if named.get("group_list_type") else sizes[-1]]]

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        named = describe(*arguments.args, **arguments.kwargs)
        if arguments.kwargs.get("gemm_fusion"):
            return [_without_fusion(row, arguments, recorded)]
        if named.get("group_type") != 2 or named.get("transpose_a"):
            return [Reading(arguments)]
        # CANN takes groups along the summed axis only from a transposed view, and msprobe's dumps have no strides.
        left = {id(matrix) for matrix in tensors(named["x"])}
        laid_out = [x.mT.contiguous().mT if id(x) in left else x for x in arguments.tensors]
        return [Reading(arguments.with_tensors(laid_out), api=row.derive(reads_layout=True))]

    row = Api(
        reference, Kind.SUMMING, None, constrain, restore, canonical, composite=True, contiguous_only=True, **facts
    )
    return row


def _without_fusion(row: Api, arguments: Arguments, recorded: Sequence[Recorded]) -> Reading:
    """Under MindSpeed's `gemm_fusion` the weight's gradient goes to its `main_grad`, which no dump holds."""
    plain = {name: value for name, value in arguments.kwargs.items() if name not in ("gemm_fusion", "original_weight")}
    if any(output.values is not None for output in recorded):
        return Reading(Arguments(arguments.args, plain), api=adapted(row, detached(Arg(1, "weight"))))
    return Reading(Arguments(arguments.args, plain), "replayed without gemm_fusion")


def _jagged_length(left: Tensor, right: Tensor) -> int:
    """Of the axis that `offs` cuts into groups."""
    return right.shape[1] if left.ndim == 3 else left.shape[1 if right.ndim == 2 else 0]


def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """torch's own takes no float64."""
    if bias is not None:
        raise Unsupported("a grouped product with a bias is not covered")
    if offs is None:
        return (input @ mat2).to(out_dtype or input.dtype)
    if offs[-1] != _jagged_length(input, mat2):
        raise Unsupported("the elements past the last offset have no defined result or gradient")
    product = partial(grouped_matmul, group_list=offs, split_item=3, output_dtype=out_dtype)
    if input.ndim == 3:  # groups of columns are the groups of rows of the transposed product
        return product(mat2.mT, input.mT)[0].mT
    return product(input, mat2, group_type=0 if mat2.ndim == 3 else 2)[0]


def _group_ends(ends: Tensor, arguments: Arguments, _: Generator) -> Tensor:
    """Rising to the whole length, in the steps of 16 that GPU kernels ask for."""
    length = _jagged_length(*arguments.args[:2])
    return torch.cat([ends.clamp(0, length).sort().values[:-1] // 16 * 16, ends.new_tensor([length])])


def _shuffled(index: Tensor, _: Arguments, generator: Generator) -> Tensor:
    return torch.randperm(index.numel(), generator=generator).view(index.shape)


_QUANTISED = "scale: unsupported, offset: unsupported, antiquant_scale: unsupported, antiquant_offset: unsupported"
_ACTIVATED = """group_list, activation_input: unsupported, activation_quant_scale: unsupported,
    activation_quant_offset: unsupported, split_item, group_type"""
_MINDSPEED_GMM = "x, weight, *, gemm_fusion: ignored, original_weight: ignored, split_item=3"
GROUPED_MATMUL = grouped(f"x, weight, bias, {_QUANTISED}, group_list, split_item, group_type, transpose_a, transpose_b")
_PERMUTE = Api(token_permute, Kind.EXACT, Kind.SUMMING, constrain=non_negative(Arg(1, "indices")), composite=True)
_UNPERMUTE = Api(token_unpermute, Kind.SUMMING, constrain=rewrite(Arg(1, "sorted_indices"), _shuffled), composite=True)

TABLES: dict[str, Table] = {
    "mindspore": {
        "Functional.moe_token_permute": _PERMUTE,
        "Functional.moe_token_unpermute": _UNPERMUTE,
        "Functional.grouped_matmul": GROUPED_MATMUL,
        "Functional.grouped_matmul_v4": grouped(
            f"""x, weight, bias, {_QUANTISED}, pre_token_scale: unsupported, {_ACTIVATED}, group_list_type, act_type,
            output_dtype"""
        ),
    },
    "pytorch": {
        "NPU.npu_moe_token_permute": _PERMUTE,
        "NPU.npu_moe_token_unpermute": _UNPERMUTE,
        "NPU.npu_moe_gating_top_k_softmax": fused(gating_top_k_softmax, canonical=_chosen_probabilities),
        "NPU.npu_moe_init_routing": Api(
            init_routing,
            Kind.EXACT,
            constrain=all_of(
                mapped(Arg(1, "row_idx"), lambda index: torch.arange(index.numel()).view(index.shape[::-1]).T),
                non_negative(Arg(2, "expert_idx")),
            ),
        ),
        "NPU.npu_moe_compute_expert_tokens": Api(
            lambda sorted_expert_for_source_row, num_expert: (
                sorted_expert_for_source_row.bincount(minlength=num_expert)[:num_expert].cumsum(0).int()
            ),
            Kind.EXACT,
            constrain=mapped(Arg(0, "sorted_expert_for_source_row"), lambda experts: experts.abs().sort().values),
        ),
        "NPU.npu_moe_finalize_routing": Api(
            spelled(
                finalize_routing,
                """expanded_permuted_rows as rows, skip1, skip2, bias, scales, expanded_src_to_dst_row as places,
                export_for_source_row as experts, drop_pad_mode, k""",
            ),
            Kind.SUMMING,
            constrain=all_of(
                rewrite(Arg(5, "expanded_src_to_dst_row"), _shuffled),
                when(
                    lambda given: given.get(3, "bias") is not None,
                    indices_in_range(Arg(6, "export_for_source_row"), size_along(0, Arg(3, "bias"))),
                ),
            ),
            composite=True,
        ),
        "Torch._grouped_mm": Api(
            grouped_mm, Kind.SUMMING, constrain=rewrite(Arg(2, "offs"), _group_ends), composite=True
        ),
        "NPU.npu_grouped_matmul": grouped(
            f"x, weight, {_QUANTISED}, per_token_scale: unsupported, {_ACTIVATED}, tuning_config: ignored"
        ),
        "MindSpeed.npu_gmm": grouped(_MINDSPEED_GMM, single=True, path="mindspeed.ops.gmm.npu_gmm"),
        "MindSpeed.npu_gmm_v2": grouped(
            f"{_MINDSPEED_GMM}, group_list_type=1", single=True, path="mindspeed.ops.gmm.npu_gmm_v2"
        ),
        **{
            f"MindSpeed.{name}": row.derive(path=f"mindspeed.ops.{name}.{name}")
            for name, row in (("npu_moe_token_permute", _PERMUTE), ("npu_moe_token_unpermute", _UNPERMUTE))
        },
    },
}
