"""Attention over paged caches and packed sequences, and the merging of partial results."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise, starmap
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.adapters import spelled
from bench_functions.api import Api, Arguments, Kind, Table, Unsupported
from bench_functions.arguments import Arg
from bench_functions.ascend.caches import fit_pages, paged
from bench_functions.ascend.rows import of_mindspeed, share_out, signed_row, spans
from bench_functions.fusion.attention import undefined_rows
from bench_functions.fusion.blocked import Attention, Segment, attend
from bench_functions.fusion.layouts import from_heads, to_heads

# Given half-precision tensors, the blocked core rounds as honest kernels do.
FLASH: dict[str, Any] = {"composite": False, "two_controls": True}


def packed_call(
    query: Tensor, keys: list[Tensor], values: list[Tensor], queries: list[slice], scale: float
) -> Attention:
    """From (tokens, heads, head size), with the keys and the values of each sequence apart."""
    key_ranges = starmap(range, pairwise(accumulate(map(len, keys), initial=0)))
    segments = [Segment(0, range(q.start, q.stop), k) for q, k in zip(queries, key_ranges, strict=True)]
    query, key, value = (to_heads(x, "TND", 0) for x in (query, torch.cat(keys), torch.cat(values)))
    return Attention(query, key, value, segments, scale, "TND")


def paged_call(
    query: Tensor,
    key_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    heads: int,
    key_heads: int,
    scale: float,
    value_cache: Tensor | None = None,
    query_lengths: Tensor | None = None,
    mask: Tensor | None = None,
    alibi: Tensor | None = None,
    mla_v_dim: int = 0,
    mask_mode: str = "MASK_DEFAULT",
    out: Tensor | None = None,
) -> Attention:
    """Without `query_lengths` each sequence has one query. Latent attention's values are the start of its keys."""
    size = query.shape[-1] if query.shape[-2:-1] == (heads,) and query.dim() > 2 else query.shape[-1] // heads
    tokens = query.reshape(-1, heads, size)
    if key_cache.shape[2:] != (key_heads, size) or not key_cache.is_floating_point():
        raise Unsupported("the reference does not cover a quantised cache, or one in the NZ form")
    value_cache = key_cache[..., :mla_v_dim] if mla_v_dim or value_cache is None else value_cache
    keys, values = (
        [paged(x, *row) for row in zip(table, lengths.tolist(), strict=False)] for x in (key_cache, value_cache)
    )
    counts = torch.ones(len(keys), dtype=torch.long) if query_lengths is None else query_lengths
    call = packed_call(tokens, keys, values, spans(counts, counts=True), scale)
    call.output_shape = (
        (*query.shape[:-1], query.shape[-1] // size * value_cache.shape[-1]) if out is None else out.shape
    )
    for number, segment in enumerate(call.segments):
        if alibi is not None:  # (sequences, heads, 1, keys)
            segment.by_distance = alibi[number, :, 0, : len(segment.keys)]
        if mask_mode == "TRAPEZOIDAL":
            segment.high = len(segment.keys) - len(segment.queries)
        elif mask is not None and mask.numel() > 1:
            if mask.dim() != 2 or len(mask) != len(tokens) or mask.shape[1] < len(segment.keys):
                raise Unsupported("the reference covers a mask with a row for each token")
            # MindFormers hides a key with 1 in bfloat16, and with -10000 in float16.
            segment.mask = mask[None, segment.queries.start : segment.queries.stop, : len(segment.keys)]
    return call


def valid_pages(
    generator: Generator, query: Tensor, key_cache: Tensor, table: Tensor, lengths: Tensor, **named: Any
) -> None:
    """No sequence has more queries than keys, and a mask becomes causal."""
    counts, mask = named.get("query_lengths", torch.ones_like(lengths)), named.get("mask")
    if "query_lengths" in named:
        share_out(counts, query.numel() // (named["heads"] * key_cache.shape[-1]), generator, counts=True, least=1)
    fit_pages(generator, key_cache, table, lengths, counts)
    if "alibi" in named:
        lengths.clamp_(max=named["alibi"].shape[-1])
    if mask is not None and mask.dim() == 2 and mask.numel() > 1:
        lengths.clamp_(max=mask.shape[1])
        hiding = mask.flatten()[mask.abs().argmax()].clone()
        for rows, length in zip(spans(counts, counts=True), lengths.tolist(), strict=True):
            mask[rows] = torch.ones_like(mask[rows]).triu(length - len(mask[rows]) + 1) * hiding


def unpadded_call(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, scale: float, heads: int, key_heads: int, out: Tensor
) -> Attention:
    """Each sequence sees all its own tokens."""
    rows = spans(lengths, counts=True)
    keys, values = ([x.reshape(len(x), key_heads, -1)[span] for span in rows] for x in (key, value))
    return replace(packed_call(query.reshape(len(query), heads, -1), keys, values, rows, scale), output_shape=out.shape)


def _lengths_cover_tokens(generator: Generator, query: Tensor, lengths: Tensor, **_: Any) -> None:
    share_out(lengths, len(query), generator, counts=True, least=1)


def attention_row(describe: Callable[..., Attention], signature: str, valid: Any, **facts: Any) -> Api:
    def reference(**named: Any) -> Tensor:
        call = describe(**named)
        assert call.output_shape is not None
        return from_heads(attend(call)[0], "TND").reshape(call.output_shape)

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        """Padding, and queries that see no key, have no defined result."""
        undefined = from_heads(undefined_rows(spelled(describe, signature)(*arguments.args, **arguments.kwargs)), "TND")
        return [outputs[0].reshape(*undefined.shape[:2], -1).masked_fill(undefined, 0).view(outputs[0].shape)]

    return signed_row(reference, signature, valid=valid, canonical=canonical, **FLASH, **facts)


def merge_by_logsumexp(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> tuple[Any, ...]:
    """The results of attention over parts of the keys become the result over all."""
    logs = torch.stack(list(lse))
    output = (torch.stack(list(local_out)) * logs.softmax(0)[..., None]).sum(0).to(local_out[0].dtype)
    return output, logs.logsumexp(0) if update_type else None


def ring_update(
    prev_attn_out: Tensor,
    prev_softmax_max: Tensor,
    prev_softmax_sum: Tensor,
    cur_attn_out: Tensor,
    cur_softmax_max: Tensor,
    cur_softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None = None,
    layout: str = "SBH",
) -> tuple[Tensor, ...]:
    """Under TND the statistics lie head by head within each sequence, and `actual_seq_qlen` starts with 0."""
    peaks = prev_softmax_max.maximum(cur_softmax_max)
    before, now = prev_softmax_sum * (prev_softmax_max - peaks).exp(), cur_softmax_sum * (cur_softmax_max - peaks).exp()
    heads, parts = peaks.shape[1], []
    for partial, share in ((prev_attn_out, before / (before + now)), (cur_attn_out, now / (before + now))):
        share = share[..., :1]
        if actual_seq_qlen is not None and layout == "TND":
            pieces = share.tensor_split(actual_seq_qlen.tolist())
            share = torch.cat([piece.reshape(heads, len(piece), 1) for piece in pieces], 1)[None]
        parts.append(to_heads(partial, layout, heads) * share)
    return from_heads(parts[0] + parts[1], layout).to(prev_attn_out.dtype), peaks, before + now


def _repeated_statistics(generator: Generator, actual_seq_qlen: Tensor | None = None, **named: Any) -> None:
    """Each is eight copies of one value, and a sum holds its own peak's 1."""
    for side in ("prev", "cur"):
        peaks, totals = named[f"{side}_softmax_max"], named[f"{side}_softmax_sum"]
        peaks.copy_(peaks[..., :1].clone())
        totals.copy_(totals[..., :1].clamp(min=1))
    if actual_seq_qlen is not None and named.get("layout") == "TND":
        actual_seq_qlen[0] = 0
        share_out(actual_seq_qlen[1:], len(named["prev_attn_out"]), generator, least=1)


_UNPADDED = attention_row(
    unpadded_call,
    "query, key, value, seq_len as lengths, scale_value as scale, num_heads as heads, num_kv_heads as key_heads, out, "
    "*, kernel_type: ignored",
    _lengths_cover_tokens,
    mutates=True,
    on_host=(Arg(3, "seq_len"),),
)

TABLE: Table = {
    "NPU._npu_paged_attention": attention_row(
        paged_call,
        "query, key_cache, value_cache, num_kv_heads as key_heads, num_heads as heads, scale_value as scale, "
        "block_table as table, context_lens as lengths, out, *, workspace: ignored",
        valid_pages,
        mutates=True,
        on_host=(Arg(7, "context_lens"),),
    ),
    "NPU._npu_flash_attention_unpad": _UNPADDED,
    "NPU._npu_flash_attention_unpad_v2": _UNPADDED,
    "NPU.npu_attention_update": signed_row(merge_by_logsumexp, "lse, local_out, update_type"),
    **of_mindspeed(
        "npu_ring_attention_update",
        "npu_ring_attention_update",
        signed_row(
            ring_update,
            "prev_attn_out, prev_softmax_max, prev_softmax_sum, cur_attn_out, cur_softmax_max, cur_softmax_sum, "
            "actual_seq_qlen, layout",
            Kind.SUMMING,
            _repeated_statistics,
        ),
    ),
}
