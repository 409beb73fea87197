"""MindSpore's fusion operators in place of torch's attention and torch_npu's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench_functions.adapters import spelled
from bench_functions.api import Arguments

Counterpart = tuple[str, Arguments] | None


def call_of(name: str, *args: Any, **kwargs: Any) -> Counterpart:
    return name, Arguments(list(args), kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Counterpart:
    """MindSpore's mask marks what is discarded. Whether it scales a bias is open, so a floating mask has no match."""
    if dropout_p or query.ndim != 4 or (attn_mask is not None and attn_mask.dtype != torch.bool):
        return None
    lengths = query.shape[-2], key.shape[-2]
    discarded = torch.ones(lengths, dtype=torch.bool).triu(1) if is_causal else None
    if attn_mask is not None:
        discarded = ~attn_mask.expand(len(query), query.shape[1], *lengths).contiguous()
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    named = {"attn_mask": discarded, "scalar_value": scale, "input_layout": "BNSD"}
    return call_of("Functional.flash_attention_score", query, key, value, query.shape[1], **named)


_FUSION_ATTENTION = """query, key, value, head_num, input_layout, /, pse, padding_mask, atten_mask, scale, keep_prob,
    pre_tockens as pre_tokens, next_tockens as next_tokens, inner_precise, prefix, actual_seq_qlen, actual_seq_kvlen,
    sparse_mode, gen_mask_parallel, sync"""


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None) -> Counterpart:
    gamma = input.new_ones(normalized_shape) if weight is None else weight
    default = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return call_of("Functional.rms_norm", input, gamma, default if eps is None else eps)


def _rotary(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Counterpart:
    return call_of("Functional.rotary_position_embedding", input, r1, r2, 1 if rotary_mode == "interleave" else 0)


def _alike(name: str) -> Callable[..., Counterpart]:
    return lambda *args, **kwargs: call_of(f"Functional.{name}", *args, **kwargs)


_IN_BOTH = "add_layer_norm add_rms_norm fast_gelu moe_token_permute moe_token_unpermute rms_norm swiglu"
FUSED: dict[str, Callable[..., Counterpart]] = {
    **{f"npu_{name}": _alike(name) for name in _IN_BOTH.split()},
    "fast_gelu": _alike("fast_gelu"),
    "npu_fusion_attention": spelled(_alike("speed_fusion_attention"), _FUSION_ATTENTION),
    "npu_rotary_mul": _rotary,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
}
