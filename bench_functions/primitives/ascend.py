"""The Primitives that only Ascend runs: MindFormers' serving operators, its routing, and AdamW."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.adapters import respelled
from bench_functions.api import Api, Arguments, Kind, Table, Unsupported
from bench_functions.arguments import at_least_single
from bench_functions.ascend.caches import cache_writer, write_caches
from bench_functions.ascend.gating import Gate, Groups, gating_row, group_top_k, top_k_gate
from bench_functions.ascend.optimizers import counted_adam_w, valid_state
from bench_functions.ascend.paged_attention import attention_row, paged_call, valid_pages
from bench_functions.ascend.rotation import rotated_heads
from bench_functions.ascend.routing import init_routing, known_experts
from bench_functions.ascend.rows import open_row, signed_row, unjudged
from bench_functions.fusion import experts
from bench_functions.primitives.attributes import Attributes, Outputs, guessed, inferred

_TORCH_NPU = experts.TABLES["pytorch"]


def _adam_w(step: Tensor, **named: Any) -> tuple[Any, ...]:
    """Its step counts the earlier ones. What it returns is not documented, so the updated arguments are judged."""
    var, m, v, _ = counted_adam_w(step=step + 1, **named)
    return *map(unjudged, (var.usual, m, v)), var, m, v


def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, cos_format: int = 0) -> tuple[Tensor, ...]:
    """Formats 2 and 3 have a row of angles for each token, or for each token of one sequence."""
    if cos_format not in (2, 3):
        raise Unsupported("MindSpore does not say how cos_format 0 and 1 use the positions")
    size = cos.shape[-1]
    tokens = query.shape[: 2 if query.dim() > 2 else 1].numel()
    cos, sin = (x.reshape(-1, size).repeat(tokens * size // x.numel(), 1) for x in (cos, sin))
    return tuple(rotated_heads(x, size, cos, sin, "half" if cos_format == 2 else "interleave") for x in (query, key))


def _paged_attributes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    query, cache = arguments.get(0, "query"), arguments.get(1, "key_cache")
    size = cache.shape[-1]
    heads = query.shape[-2] if query.dim() > 2 and query.shape[-1] == size else query.shape[-1] // size
    latent = outputs[0].shape[-1] * size // query.shape[-1]
    attributes = {"head_num": heads, "kv_head_num": cache.shape[2], "scale_value": size**-0.5}
    yield attributes if latent == size else attributes | {"mla_v_dim": latent}


def _paged(masks: str) -> Api:
    signature = f"""query, key_cache, value_cache, block_tables as table, context_lens as lengths,
        antiquant_scale: unsupported, antiquant_offset: unsupported, {masks}, *, head_num as heads,
        kv_head_num as key_heads, scale_value as scale, kv_cache_quant_mode: ignored"""
    row = attention_row(paged_call, signature, valid_pages)
    return inferred(row, "head_num", _paged_attributes, complete=False, telling=True)


def _sigmoid_gate(
    x: Tensor, bias: Tensor, count: int, kept: int, n: int, k: int, is_norm: bool = True, scale: float = 2.5
) -> Gate:
    """Its weights are float32."""
    if not is_norm:
        raise Unsupported("MindSpore does not say what is_norm=False gives")
    x = at_least_single(x)
    weights = top_k_gate(x, k, norm_type=1, routed_scaling_factor=scale, eps=0).weights
    gate = Gate(Groups(x.sigmoid() + bias, count, kept, n), k, weights)
    if (gate.groups.scores.gather(-1, gate.choices()) <= 0).any():
        raise Unsupported("MindSpore does not say whether a negative score beats an expert of a dropped group")
    return gate


def _counting(_: Generator, idx_arr: Tensor, **__: Any) -> None:
    idx_arr.copy_(torch.arange(len(idx_arr)))


def _init_routing(count_form: int, before_capacity: bool, **named: Any) -> tuple[Any, ...]:
    """The counts are the third output, as running totals in form 1. With padding they are the fourth."""
    rows, indices, counted, _ = init_routing(expert_tokens_num_type=1, expert_tokens_num_flag=True, **named)
    counts, padded = counted.usual[: named["expert_num"]].int(), named["drop_pad_mode"]
    third = counts.cumsum(0).int() if count_form == 1 else counts
    fourth = counts if before_capacity and padded else unjudged(counts)
    return rows, indices, third if count_form and not padded else unjudged(counts), fourth


TABLE: Table = {
    "AdamW": open_row(
        _adam_w,
        """var, m, v, max_v as peak, gradient as grad, step, lr, beta1, beta2, decay as weight_decay, eps, amsgrad,
        maximize""",
        Kind.ROWWISE,
        valid_state,
        mutates=True,
        updates=True,
    ),
    "ApplyRotaryPosEmb": guessed(
        signed_row(_rope, "query, key, cos, sin, position_ids: ignored", Kind.ROWWISE), "cos_format", 2, 3, telling=True
    ),
    "PagedAttention": _paged("attn_mask as mask, q_seq_lens as query_lengths, alibi_mask: unsupported"),
    "PagedAttentionMask": _paged("alibi_mask as alibi"),
    "ReshapeAndCache": cache_writer(
        lambda key, **named: (unjudged(key), *write_caches(key, cache_mode="Norm", **named)),
        "key, value, key_cache, value_cache, slot_mapping as slots",
    ),
    "FusedAddTopKDiv": gating_row(
        _sigmoid_gate,
        """x, add_num as bias, group_num as count, group_topk as kept, n, k, activate_type: ignored, is_norm, scale,
        mapping_num: unsupported, mapping_table: unsupported, enable_expert_mapping: ignored""",
    ),
    "GroupTopk": open_row(
        lambda scores, idx_arr, **named: (unjudged(scores), group_top_k(scores, **named)),
        "token as scores, idx_arr, group_num as count, k as kept, k_inner as summed",
        Kind.EXACT,
        _counting,
        mutates=True,
    ),
    "MoeInitRoutingV2": open_row(
        _init_routing,
        """x, expert_idx, active_num, expert_capacity, expert_num, drop_pad_mode,
        expert_tokens_count_or_cumsum_flag as count_form, expert_tokens_before_capacity_flag as before_capacity""",
        Kind.EXACT,
        known_experts,
    ),
    "MoeInitRouting": _TORCH_NPU["NPU.npu_moe_init_routing"],
    "MoeGatingTopKSoftmax": _TORCH_NPU["NPU.npu_moe_gating_top_k_softmax"],
    "MoeComputeExpertTokens": respelled(
        _TORCH_NPU["NPU.npu_moe_compute_expert_tokens"], "sorted_experts as sorted_expert_for_source_row, num_expert"
    ),
    "MoeFinalizeRouting": respelled(
        _TORCH_NPU["NPU.npu_moe_finalize_routing"],
        """expanded_x as expanded_permuted_rows, x1 as skip1, x2 as skip2, bias, scales,
        expanded_row_idx as expanded_src_to_dst_row, expanded_expert_idx as export_for_source_row""",
    ),
}
