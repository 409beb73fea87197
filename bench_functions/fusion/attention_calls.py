"""The arguments of the attention operators for training, as calls of the blocked core."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from bench_functions.api import Unsupported
from bench_functions.fusion.blocked import UNLIMITED, Attention, Segment, part, shifted
from bench_functions.fusion.layouts import is_packed, split_heads, to_heads

Lengths = Sequence[int] | Tensor
_DEFAULT, _WHOLE_MASK, _CAUSAL_AT_START, _CAUSAL_AT_END, _BAND, _PREFIX, _COMPRESSED_PREFIX = range(7)  # sparse modes
COMPRESSED_MODES = (2, 3, 4, 6, 7, 8)  # whose mask tensor is a fixed triangle, whatever the lengths
ALIBI_ROWS = 1024  # Ascend takes so many last rows for the whole bias


def integers(values: Lengths | None) -> list[int]:
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values or ())


def four_axes(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.dim())]


def packed_ranges(ends: Lengths | None, total: int) -> list[range]:
    """From cumulative lengths. torch_npu lets zeros follow the last one."""
    bounds = [0, *integers(ends)]
    while len(bounds) > 1 and bounds[-1] == 0:
        bounds.pop()
    if len(bounds) == 1 or bounds != sorted(bounds) or bounds[-1] > total:
        raise Unsupported("a packed layout needs cumulative sequence lengths within its token count")
    return [range(start, stop) for start, stop in pairwise(bounds)]


def with_rope(x: Tensor, rope: Tensor | None, layout: str) -> Tensor:
    """Latent attention passes the rotated part of each head apart."""
    return x if rope is None else torch.cat([x, to_heads(rope, layout, x.shape[1])], -1)


def apply_mask(
    call: Attention, mask: Tensor | None, mode: int, pre: int, after: int, prefix: Lengths | None = None
) -> None:
    """Ascend's sparse modes. Without a mask tensor nothing is discarded."""
    if mode not in range(9):
        raise Unsupported(f"sparse_mode {mode} is not known")
    if mask is None:
        return
    pre, after = min(pre, UNLIMITED), min(after, UNLIMITED)
    filled = [segment for segment in call.segments if segment.queries] or call.segments
    for index, segment in enumerate(call.segments):
        rule = mode
        # In modes 7 and 8 one sequence was cut between devices. Its piece is a band, and the others are causal.
        if mode == 7:
            rule = _BAND if segment is filled[-1] else _CAUSAL_AT_END
        elif mode == 8:
            rule = _BAND if segment is filled[0] else _CAUSAL_AT_START
        corner = len(segment.keys) - len(segment.queries) if rule >= _CAUSAL_AT_END else 0
        if rule in (_DEFAULT, _BAND):
            segment.low, segment.high = corner - pre, corner + after
        elif rule != _WHOLE_MASK:
            segment.high = corner
        if rule in (_PREFIX, _COMPRESSED_PREFIX) and prefix is not None:
            segment.prefix = integers(prefix)[index]
        if mode not in COMPRESSED_MODES:
            rows, columns = slice(0, len(segment.queries)), slice(0, len(segment.keys))
            if not is_packed(call.layout):
                rows, columns = shifted(rows, segment.queries), shifted(columns, segment.keys)
            segment.mask = part(four_axes(mask), segment.batch, slice(None), rows, columns)
    if mode in COMPRESSED_MODES:
        call.mask_token = mask


def _apply_bias(call: Attention, bias: Tensor, pse_type: int, offset: int) -> None:
    call.scales_bias = pse_type == 1
    if bias.dim() == 4 and bias.shape[2] == ALIBI_ROWS and (is_packed(call.layout) or call.query.shape[2] > ALIBI_ROWS):
        call.alibi_rows = bias
    elif pse_type < 2:
        if is_packed(call.layout):
            raise Unsupported("under a packed layout the only documented bias is compressed ALiBi")
        call.bias = four_axes(bias)
        return
    for index, segment in enumerate(call.segments):
        distance = torch.arange(1 - len(segment.queries), max(len(segment.keys), 1), device=bias.device)
        if pse_type >= 2:
            slopes = part(torch.atleast_2d(bias), index).to(call.work_dtype)[:, None]
            steps = (distance + offset).abs().to(call.work_dtype)
            segment.by_distance = -slopes * (steps.sqrt() if pse_type == 3 else steps)
        else:
            width = bias.shape[-1]
            columns = distance - (len(segment.keys) - len(segment.queries)) + width - 1
            segment.by_distance = part(bias, index)[:, -1, columns.clamp(0, width - 1)]


def unpack_bits(mask: Tensor) -> Tensor:
    """The lowest of each byte first."""
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask.reshape(-1, 1) >> places).bitwise_and_(1).view(torch.bool).flatten()


def _apply_drop_mask(call: Attention, bits: Tensor) -> None:
    for segment in call.segments:
        shape = (call.query.shape[1], len(segment.queries), len(segment.keys))
        segment.kept, bits = bits[: math.prod(shape)].view(shape), bits[math.prod(shape) :]


def ascend_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    *,
    input_layout: str = "BSH",
    pse: Tensor | None = None,
    atten_mask: Tensor | None = None,
    drop_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    prefix: Lengths | None = None,
    actual_seq_qlen: Lengths | None = None,
    actual_seq_kvlen: Lengths | None = None,
    sparse_mode: int = 0,
    pse_type: int = 1,
    q_start_idx: Sequence[int] = (0,),
    kv_start_idx: Sequence[int] = (0,),
    sink: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
) -> Attention:
    input_layout = input_layout.upper()
    query, key, value = split_heads(query, key, value, input_layout, head_num)
    query, key = with_rope(query, query_rope, input_layout), with_rope(key, key_rope, input_layout)
    if is_packed(input_layout):
        ranges = packed_ranges(actual_seq_qlen, query.shape[2]), packed_ranges(actual_seq_kvlen, key.shape[2])
        segments = [Segment(0, queries, keys) for queries, keys in zip(*ranges, strict=True)]
    else:
        segments = [Segment(batch, range(query.shape[2]), range(key.shape[2])) for batch in range(len(query))]
    call = Attention(query, key, value, segments, scale, input_layout, sink=sink, keep_prob=keep_prob)
    apply_mask(call, atten_mask, sparse_mode, pre_tokens, next_tokens, prefix)
    if pse is not None:
        # Ascend reserves the bias's gradient and does not compute it.
        _apply_bias(call, pse.detach(), pse_type, sum(kv_start_idx) - sum(q_start_idx))
    if drop_mask is not None and keep_prob < 1:
        _apply_drop_mask(call, unpack_bits(drop_mask))
    return call


def torch_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention:
    """torch's scaled_dot_product_attention: any leading axes, which broadcast, and true in a mask means keep."""
    tensors = [four_axes(x) for x in (query, key, value)]
    batch = torch.broadcast_tensors(*(torch.empty(*x.shape[:-3], 0) for x in tensors))[0].shape[:-1]
    counts = [x.shape[-3] for x in tensors]
    heads = counts[0] if enable_gqa else 0 if 0 in counts else max(counts)

    def batched(x: Tensor) -> Tensor:
        return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)

    leading = (*batch, heads)[max(len(batch) + 3 - max(x.dim() for x in (query, key, value)), 0) :]
    query, key, value = (batched(x) for x in tensors)
    query = query.expand(-1, heads, -1, -1)
    if counts[1] != counts[2]:
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    high = 0 if is_causal else UNLIMITED
    segments = [Segment(index, range(query.shape[2]), range(key.shape[2]), high=high) for index in range(len(query))]
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    call = Attention(query, key, value if dropout_p < 1 else value * 0, segments, scale, keep_prob=1 - dropout_p)
    call.output_shape = (*leading, query.shape[2], value.shape[3])
    if attn_mask is not None:
        mask = batched(four_axes(attn_mask)) if len(batch) > 1 else four_axes(attn_mask)
        if mask.is_floating_point():
            call.bias = mask
        else:
            hidden = ~mask
            for segment in segments:
                segment.mask = part(hidden, segment.batch)
    return call
