"""DeepSeek's sparse attention: an indexer picks keys for each query, and attention sees only those."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.api import Api, Table, Unsupported
from bench_functions.ascend.caches import fit_pages, paged
from bench_functions.ascend.paged_attention import FLASH, packed_call
from bench_functions.ascend.rows import Open, of_vllm, open_row, partly, share_out, spans, unjudged
from bench_functions.fusion.attention import undefined_rows
from bench_functions.fusion.blocked import BLOCK_ROWS, attend
from bench_functions.variants import overloaded


@dataclass
class Sequences:
    """Where each sequence's queries and keys lie, in any of the layouts."""

    query: Tensor
    key: Tensor
    query_lengths: Any = None
    key_lengths: Any = None
    block_table: Tensor | None = None
    layout_query: str = "BSND"
    layout_key: str = "BSND"
    sparse_mode: int = 3

    @staticmethod
    def _rows(x: Tensor, lengths: Any, layout: str) -> list[slice]:
        if layout == "TND":
            return spans(torch.as_tensor(lengths))
        counts = [x.shape[1]] * len(x) if lengths is None else torch.as_tensor(lengths).tolist()
        return [slice(at * x.shape[1], at * x.shape[1] + count) for at, count in enumerate(counts)]

    @property
    def queries(self) -> list[slice]:
        """Among the rows that `tokens` gives."""
        return self._rows(self.query, self.query_lengths, self.layout_query)

    def tokens(self, x: Tensor) -> Tensor:
        return x if self.layout_query == "TND" else x.flatten(0, 1)

    def as_queries(self, x: Tensor) -> Tensor:
        return x if self.layout_query == "TND" else x.unflatten(0, self.query.shape[:2])

    def keys(self, x: Tensor) -> list[Tensor]:
        if self.block_table is not None:
            return [paged(x, *row) for row in zip(self.block_table, self.key_lengths.tolist(), strict=True)]
        tokens = x if self.layout_key == "TND" else x.flatten(0, 1)
        return [tokens[rows] for rows in self._rows(x, self.key_lengths, self.layout_key)]

    def blocks(self) -> Iterator[tuple[int, slice, Tensor]]:
        """A sequence's number, some of its queries, and the keys that they may see."""
        if self.sparse_mode not in (0, 3):
            raise Unsupported(f"the reference does not cover sparse_mode {self.sparse_mode}")
        for number, (rows, keys) in enumerate(zip(self.queries, self.keys(self.key[..., :0]), strict=True)):
            for start in range(rows.start, rows.stop, BLOCK_ROWS):
                stop = min(start + BLOCK_ROWS, rows.stop)
                visible = keys.new_ones(stop - start, len(keys), dtype=torch.bool)
                if self.sparse_mode == 3:  # causal, from the last key
                    visible.tril_(len(keys) - rows.stop + start)
                yield number, slice(start, stop), visible

    def make_valid(self, generator: Generator) -> None:
        """No sequence has more queries than keys."""
        if isinstance(self.query_lengths, Tensor) and self.layout_query == "TND":
            share_out(self.query_lengths, len(self.query), generator, least=1)
        elif isinstance(self.query_lengths, Tensor):
            self.query_lengths.clamp_(1, self.query.shape[1])
        counts = torch.tensor([rows.stop - rows.start for rows in self.queries])
        if self.block_table is not None:
            fit_pages(generator, self.key, self.block_table, self.key_lengths, counts)
        elif isinstance(self.key_lengths, Tensor) and self.layout_key == "TND":
            share_out(self.key_lengths, len(self.key) - int(counts.sum()), generator)
            self.key_lengths += counts.cumsum(0)
        elif isinstance(self.key_lengths, Tensor):
            self.key_lengths.copy_(self.key_lengths.maximum(counts).clamp(max=self.key.shape[1]))


def times_named(indices: Tensor, count: int, block_size: int = 1) -> Tensor:
    """(queries, count): how often a row of indices names each key."""
    blocks = -(-count // block_size)
    places = indices.long().masked_fill((indices < 0) | (indices >= blocks), blocks)
    hits = places.new_zeros(len(places), blocks + 1).scatter_add_(1, places, torch.ones_like(places))
    return hits[:, :blocks].repeat_interleave(block_size, 1)[:, :count]


_WHERE = Sequences.__dataclass_fields__.keys()


def valid_sequences(generator: Generator, indices: Tensor | None = None, block_size: int = 1, **named: Any) -> None:
    """Distinct keys that each query may see, then -1."""
    sequences = Sequences(**{name: named[name] for name in _WHERE & named.keys()})
    sequences.make_valid(generator)
    if indices is None:
        return
    indices.fill_(-1)
    for _, rows, visible in sequences.blocks():
        blocks = visible[:, ::block_size]
        draws = torch.rand(blocks.shape, generator=generator).masked_fill(~blocks, -1)
        best, places = draws.topk(min(indices.shape[-1], draws.shape[1]))
        sequences.tokens(indices)[rows, 0, : places.shape[1]] = places.masked_fill(best < 0, -1).to(indices.dtype)


def joined(x: Tensor, rope: Tensor | None) -> Tensor:
    return x if rope is None else torch.cat([x, rope], -1)


def sparse_attention(
    query: Tensor,
    key: Tensor,
    indices: Tensor,
    scale: float,
    value: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    block_size: int = 1,
    return_softmax_lse: bool = False,
    **where: Any,
) -> tuple[Open, ...]:
    """With the row maximum and the row sum, as (batch, 1, queries, heads) or (1, tokens, heads)."""
    sequences = Sequences(query, key, **where)
    keys, values = sequences.keys(key), sequences.keys(key if value is None else value)
    if key_rope is not None:
        keys = list(map(joined, keys, sequences.keys(key_rope)))
    call = packed_call(sequences.tokens(joined(query, query_rope)), keys, values, sequences.queries, scale)
    masks: list[list[Tensor]] = [[] for _ in keys]
    for number, rows, visible in sequences.blocks():
        picked = times_named(sequences.tokens(indices)[rows, 0], len(keys[number]), block_size) > 0
        masks[number].append(~(visible & picked))
    for segment, pieces in zip(call.segments, masks, strict=True):
        segment.mask = torch.cat(pieces)[None] if pieces else None
    output, peaks, totals, undefined = (
        sequences.as_queries(x[0].transpose(0, 1)) for x in (*attend(call), undefined_rows(call))
    )
    if not return_softmax_lse:
        return partly(output, ~undefined), *[unjudged(peaks.new_empty(0))] * 2
    peaks, totals, defined = (x[..., 0].unsqueeze(-3) for x in (peaks, totals, ~undefined))
    return partly(output, ~undefined), partly(peaks, defined), partly(totals, defined)


def _valid_attention(generator: Generator, key: Tensor, value: Tensor | None = None, **named: Any) -> None:
    """The kernel takes the values to be the keys."""
    valid_sequences(generator, key=key, **named)
    if value is not None and value.shape == key.shape:
        value.copy_(key)


def _cache_fields(query: Tensor, key: Tensor, rope_head_dim: int) -> tuple[Tensor, ...]:
    """A token's bytes: the levels, the rotated part in half precision, and a float32 scale for each tile."""
    size = query.shape[-1] - rope_head_dim
    return key.tensor_split([size, size + 2 * rope_head_dim], -1)


def quantised_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    half: str,
    outputs: int = 3,
    tile_size: int = 128,
    rope_head_dim: int = 64,
    **named: Any,
) -> tuple[Open, ...]:
    """`half` is the dumped dtype of the query. The values are read from the keys."""
    if key.dtype != torch.int8:
        raise Unsupported("the reference covers int8 caches")
    levels, rope, scales = (field.contiguous() for field in _cache_fields(query, key, rope_head_dim))
    latent = (levels * scales.view(torch.float32).repeat_interleave(tile_size, -1)).to(query.dtype)
    keys = joined(latent, rope.view(getattr(torch, half)).to(query.dtype))
    return sparse_attention(query, keys, value=latent, **named)[:outputs]


def _valid_packed_cache(
    generator: Generator, query: Tensor, key: Tensor, rope_head_dim: int = 64, **named: Any
) -> None:
    """Random bytes are no numbers, so the rotated part and the scales are drawn anew."""
    _, rope, scales = _cache_fields(query, key, rope_head_dim)
    rope.copy_(torch.randn(*rope.shape[:-1], rope_head_dim, generator=generator).to(query.dtype).view(key.dtype))
    sizes = (1 + torch.rand(*scales.shape[:-1], scales.shape[-1] // 4, generator=generator)) / 128
    scales.copy_(sizes.view(key.dtype))
    _valid_attention(generator, query=query, key=key, **named)


def _with_dumped_half(signature: str) -> Api:
    """The bytes of the cache hold numbers of the query's dtype, which the bench raises."""

    def row(half: str) -> Api:
        return open_row(quantised_sparse_attention, f"{signature}, half={half!r}", valid=_valid_packed_cache, **FLASH)

    return overloaded(lambda call: call.get(0, "query").dtype == torch.float16, row("float16"), row("bfloat16"))


WINDOW = "pre_tokens: ignored, next_tokens: ignored"  # only their defaults are implemented
_FIRST = "query, key, value, sparse_indices as indices, scale_value as scale"
_KEYWORDS = f"""actual_seq_lengths_query as query_lengths, actual_seq_lengths_kv as key_lengths,
    layout_kv as layout_key, sparse_block_size as block_size, {WINDOW}, attention_mode: ignored,
    sinks: unsupported"""
_QUANTISED = f"""{_FIRST}, key_quant_mode: ignored, value_quant_mode: ignored, *, {_KEYWORDS},
    quant_scale_repo_mode: ignored, key_dequant_scale: unsupported, value_dequant_scale: unsupported,
    key_dtype: unsupported, value_dtype: unsupported"""
_ATTENTION = open_row(sparse_attention, f"{_FIRST}, *, {_KEYWORDS}", valid=_valid_attention, **FLASH)

TABLE: Table = {
    "NPU.npu_sparse_flash_attention": _ATTENTION,
    "NPU.npu_kv_quant_sparse_flash_attention": _with_dumped_half(f"{_QUANTISED}, outputs=1"),
    **of_vllm(npu_sparse_flash_attention=_ATTENTION, npu_kv_quant_sparse_flash_attention=_with_dumped_half(_QUANTISED)),
}
