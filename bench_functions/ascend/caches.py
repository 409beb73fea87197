"""Writes to the paged caches of keys and values, and reads from them.

A cache is (blocks, block size, heads, head size), and a slot counts its tokens across the blocks. In the NZ form a
block holds strips of 32 bytes: (blocks, strips, block size, strip width).
"""

from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.api import Api, Function, Kind, Table, Unsupported
from bench_functions.arguments import Arg
from bench_functions.ascend.rows import Open, leading, of_vllm, open_row, partly, share_out
from bench_functions.constraints import distinct


def written(cache: Tensor, rows: Tensor, slots: Tensor, strip: int = 0) -> Open:
    """A cache with a row in each slot; `strip` is the width of the NZ form. A negative slot is padding.

    A slot that is given twice may hold either row.
    """
    slots = slots.flatten().long()
    rows, slots = rows.reshape(len(slots), -1)[slots >= 0], slots[slots >= 0]
    width = rows.shape[1]
    result, defined = cache.clone(memory_format=torch.contiguous_format), cache.new_ones(cache.shape, dtype=torch.bool)

    def by_token(x: Tensor) -> Tensor:
        return x.view(len(x), width // (strip or width), -1, strip or width).transpose(1, 2)

    size = by_token(result).shape[1]
    by_token(result)[slots // size, slots % size] = rows.unflatten(1, (-1, strip or width)).to(cache.dtype)
    repeated = (slots.bincount() > 1).nonzero()[:, 0]
    by_token(defined)[repeated // size, repeated % size] = False
    return partly(result, defined)


def free_slots(slots: Tensor, count: int, generator: Generator) -> None:
    """Distinct slots. Padding stays."""
    slots.copy_(distinct(slots, count, None, generator).where(slots >= 0, slots))


def write_caches(
    key: Tensor,
    key_cache: Tensor,
    slots: Tensor,
    value: Tensor | None = None,
    value_cache: Tensor | None = None,
    cache_mode: str = "PA_NZ",
) -> tuple[Open | None, ...]:
    """The shapes tell the form, but for a cache whose last two axes fit both."""

    def write(cache: Tensor, rows: Tensor) -> Open:
        width = rows.numel() // max(slots.numel(), 1)
        is_plain, is_nz = cache.shape[2:].numel() == width, cache.dim() == 4 and cache.shape[1::2].numel() == width
        if not (is_plain or is_nz):
            raise Unsupported("the rows fit neither a plain cache nor the NZ form")
        in_strips = not is_plain or (is_nz and cache_mode == "PA_NZ" and cache.shape[-1] <= 32)
        return written(cache, rows, slots, cache.shape[-1] if in_strips else 0)

    return write(key_cache, key), None if value is None or value_cache is None else write(value_cache, value)


def _distinct_slots(generator: Generator, key: Tensor, key_cache: Tensor, slots: Tensor, **_: Any) -> None:
    if key.numel():
        free_slots(slots, key_cache.numel() * slots.numel() // key.numel(), generator)


def scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> Open:
    """Each row of `indices` names a slice. vllm-ascend pads with negative ones."""
    axes, indices = x.shape[: indices.shape[-1]], indices.long()
    strides = indices.new_tensor([axes[at + 1 :].numel() for at in range(len(axes))])
    slots = (indices * strides).sum(-1).masked_fill((indices < 0).any(-1), -1)
    return written(x, updates, slots)


def _distinct_indices(generator: Generator, x: Tensor, indices: Tensor, **_: Any) -> None:
    axes = x.shape[: indices.shape[-1]]
    flat = distinct(indices[..., 0], axes.numel(), None, generator)
    indices.copy_(torch.stack([flat // axes[at + 1 :].numel() % size for at, size in enumerate(axes)], -1))


def paged(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """The first tokens of one sequence, from its row of the block table."""
    return cache[blocks[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]


def fit_pages(generator: Generator, cache: Tensor, table: Tensor, lengths: Tensor, least: Any = 1) -> None:
    """Blocks that exist, and lengths that the table has room for."""
    table.copy_(distinct(table, len(cache), -1, generator))
    lengths.copy_(lengths.clamp(min=least).clamp(max=table.shape[-1] * cache.shape[1]))


def gather_caches(
    key_cache: Tensor,
    value_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    key: Tensor,
    value: Tensor,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> tuple[Open, ...]:
    """The sequences, one after another. An offset counts in whole blocks."""
    if key_cache.shape[2:] != key.shape[1:]:
        raise Unsupported("the reference does not cover a cache in the NZ form")
    counts = (lengths.diff() if is_seq_lens_cumsum else lengths).tolist()
    starts = [0] * len(counts) if seq_offset is None else (seq_offset // key_cache.shape[1]).tolist()

    def gather(cache: Tensor, into: Tensor) -> Open:
        rows = torch.cat([paged(cache, table[at, starts[at] :], count) for at, count in enumerate(counts)])
        return leading(torch.cat([rows, into[len(rows) :]])[: len(into)], len(rows))

    return gather(key_cache, key), gather(value_cache, value)


def _sequences_in_table(
    generator: Generator, key_cache: Tensor, table: Tensor, lengths: Tensor, key: Tensor, **named: Any
) -> None:
    counts = lengths.new_zeros(len(table))
    share_out(counts, len(key), generator, counts=True)
    fit_pages(generator, key_cache, table, counts, least=0)
    lengths.copy_(torch.cat([counts.new_zeros(1), counts.cumsum(0)]) if named.get("is_seq_lens_cumsum") else counts)
    if (offsets := named.get("seq_offset")) is not None:
        size = key_cache.shape[1]
        offsets.copy_(offsets.clamp(min=0).minimum(table.shape[1] * size - counts) // size * size)


def cache_writer(function: Function, signature: str) -> Api:
    return open_row(function, signature, Kind.EXACT, _distinct_slots, mutates=True)


_BOTH = "key, value, key_cache, value_cache"
_COMPRESSED = "compress_lens: unsupported, compress_seq_offsets: unsupported, seq_lens: unsupported"

TABLE: Table = {
    "NPU._npu_reshape_and_cache": cache_writer(write_caches, f"{_BOTH}, slot_indices as slots, *, cache_mode='Norm'"),
    "NPU.npu_scatter_pa_kv_cache": cache_writer(write_caches, f"{_BOTH}, slot_mapping as slots, *, {_COMPRESSED}"),
    "NPU.npu_scatter_pa_cache": cache_writer(
        lambda **named: write_caches(cache_mode="Norm", **named)[0], f"key, slot_mapping as slots, *, {_COMPRESSED}"
    ).derive(stored_in=(Arg(None, "key_cache"),)),
    "NPU.npu_gather_pa_kv_cache": open_row(
        gather_caches,
        "key_cache, value_cache, block_tables as table, seq_lens as lengths, key, value",
        Kind.EXACT,
        _sequences_in_table,
        mutates=True,
    ),
    "NPU.npu_scatter_nd_update_": open_row(
        scatter_nd_update, "input as x, indices, updates", Kind.EXACT, _distinct_indices, mutates=True
    ),
    **of_vllm(
        npu_scatter_nd_update_v2=open_row(
            scatter_nd_update, "var as x, indices, update as updates", Kind.EXACT, _distinct_indices, mutates=True
        )
    ),
}
