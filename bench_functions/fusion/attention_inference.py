"""The arguments of prompt, incremental and fused inference attention, as calls of the blocked core."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bench_functions.api import Unsupported
from bench_functions.fusion.attention_calls import Lengths, apply_mask, four_axes, integers, packed_ranges, with_rope
from bench_functions.fusion.blocked import UNLIMITED, Attention, Segment
from bench_functions.fusion.layouts import is_packed, to_heads

Cache = Tensor | Sequence[Tensor]


def _per_batch(lengths: Lengths | None, batch: int, default: int) -> list[int]:
    given = integers(lengths) or [default]
    return given * batch if len(given) == 1 else given[:batch]


def _valid_ranges(lengths: list[int], size: int, padding: Tensor | None) -> list[range]:
    """With a padding size, the tokens lie against the right end."""
    if padding is None:
        return [range(min(max(length, 0), size)) for length in lengths]
    stop = size - max(int(padding), 0)
    return [range(stop - length, stop) if length <= stop else range(0) for length in lengths]


def _dense(cache: Cache, layout: str, heads: int, pages: Tensor | None, longest: int) -> Tensor:
    """(batch, heads, tokens, head size), from one tensor, one tensor per batch entry, or pages."""
    pieces = [cache] if isinstance(cache, Tensor) else list(cache)
    if pages is None:
        views = [to_heads(piece, layout, heads) for piece in pieces]
        size = max(view.shape[2] for view in views)
        padded = [torch.nn.functional.pad(view, (0, 0, 0, size - view.shape[2])) for view in views]
        return torch.cat(padded)
    if pieces[0].dim() > 4:
        raise Unsupported("the reference does not cover a cache in Ascend's NZ format")
    head_first = pieces[0].dim() == 4 and pieces[0].shape[1] == heads
    store = to_heads(pieces[0], "BSH" if pieces[0].dim() == 3 else "BNSD" if head_first else "BSND", heads)
    used = pages[:, : math.ceil(longest / store.shape[2])].long().clamp(0, len(store) - 1)
    return store[used].transpose(1, 2).flatten(2, 3)


def _dequantised(x: Tensor, scale: Tensor | None, offset: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Per tensor or per channel."""
    if scale is None:
        return x
    if x.dtype != torch.int8 or scale.numel() not in (1, x.shape[1] * x.shape[3]):
        raise Unsupported("of quantised caches the reference covers int8, per tensor or per channel")
    shape = (x.shape[1], 1, x.shape[3]) if scale.numel() > 1 else ()
    return ((x.to(dtype) + (0 if offset is None else offset.reshape(shape))) * scale.reshape(shape)).to(dtype)


def inference_call(
    query: Tensor,
    key: Cache,
    value: Cache,
    *,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    query_lengths: Lengths | None = None,
    key_lengths: Lengths | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    block_table: Tensor | None = None,
    antiquant_scale: Sequence[Tensor | None] | Tensor = (None, None),
    antiquant_offset: Sequence[Tensor | None] | Tensor = (None, None),
    antiquant_mode: int = 0,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_heads: int = 1,
    num_key_value_heads: int = 0,
    scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    sparse_mode: int = 0,
    input_layout: str = "BSH",
    prompt: bool = False,
) -> Attention:
    if not query.is_floating_point() or antiquant_mode:
        raise Unsupported("the reference does not cover a quantised query or per-token scales")
    layouts = input_layout.upper().split("_")
    layout, output_layout = layouts[0], layouts[-1]
    query = with_rope(to_heads(query, layout, num_heads), query_rope, layout)
    longest = max(integers(key_lengths), default=UNLIMITED)

    def read(cache: Cache) -> Tensor:
        return _dense(cache, layout, num_key_value_heads or num_heads, block_table, longest)

    keys, values = (
        _dequantised(read(cache), antiquant_scale[side], antiquant_offset[side], query.dtype)
        for side, cache in enumerate((key, value))
    )
    if key_rope is not None:
        keys = torch.cat([keys, read(key_rope)], -1)
    batch, size = len(query), keys.shape[2]
    incremental = query.shape[2] == 1 and not prompt and not is_packed(layout)
    if is_packed(layout):
        query_ranges = packed_ranges(query_lengths, query.shape[2])
        if block_table is None:
            key_ranges = packed_ranges(key_lengths, size)
        else:  # pages hold each sequence apart, so their lengths are not cumulative
            key_ranges = [range(at * size, at * size + length) for at, length in enumerate(integers(key_lengths))]
            keys, values = (x.transpose(0, 1).flatten(1, 2)[None] for x in (keys, values))
    else:
        lengths = _per_batch(None if incremental else query_lengths, batch, query.shape[2])
        query_ranges = _valid_ranges(lengths, query.shape[2], query_padding_size if query_lengths is not None else None)
        if key_lengths is None and not isinstance(key, Tensor) and len(key) > 1:
            key_lengths = [to_heads(piece, layout, keys.shape[1]).shape[2] for piece in key]
        padding = kv_padding_size if key_lengths is not None else None
        key_ranges = _valid_ranges(_per_batch(key_lengths, batch, size), size, padding)
    pairs = enumerate(zip(query_ranges, key_ranges, strict=True))
    segments = [Segment(0 if is_packed(layout) else index, *ranges) for index, ranges in pairs]
    call = Attention(query, keys, values, segments, scale, output_layout, sink=learnable_sink)
    if pse_shift is not None:
        call.bias = four_axes(pse_shift)
    if atten_mask is not None and (atten_mask.dim() == 3 or (incremental and atten_mask.dim() == 2)):
        atten_mask = atten_mask[:, None] if atten_mask.dim() == 3 else atten_mask[:, None, None]
    apply_mask(call, atten_mask, 1 if incremental else sparse_mode, pre_tokens, next_tokens)
    return call
