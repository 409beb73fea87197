"""Attention, forward and backward, in blocks: the score matrix is never held whole.

Given half-precision tensors it behaves as an honest flash kernel does. It works in float32, rounds the probabilities
and the scores' gradient before their products, takes the backward row sum from the rounded output, and rounds each
result once. For the second control it normalises the probabilities before it rounds them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench_functions.rounding import ROUNDS_EARLY

UNLIMITED = 2**31 - 1
BLOCK_ROWS = 128  # few enough for a causal mask to skip nearly half of the keys
BLOCK_SCORES = 2**19  # a block of them stays in the processor's cache


@dataclass
class Segment:
    """One sequence. Its query i sees its key j when low <= j - i <= high, or when j < prefix."""

    batch: int
    queries: range
    keys: range
    low: int = -UNLIMITED
    high: int = UNLIMITED
    prefix: int = 0
    mask: Tensor | None = None  # (heads or 1, queries or 1, keys or 1), nonzero where a score is discarded
    by_distance: Tensor | None = None  # (heads, queries + keys - 1): a bias by j - i, from its lowest value up
    kept: Tensor | None = None  # dropout: (heads, queries, keys), true where a probability stays

    def outside(self, rows: slice, columns: slice, device: torch.device) -> Tensor:
        """Where the window hides a key."""
        j = torch.arange(columns.start, columns.stop, device=device)
        i = torch.arange(rows.start, rows.stop, device=device)[:, None]
        return ((j < i + self.low) | (j > i + self.high)) & (j >= self.prefix)

    def discarded(self, rows: slice, device: torch.device) -> Tensor:
        """(heads or 1, rows, keys): where the window or the mask hides a key."""
        outside = self.outside(rows, slice(0, len(self.keys)), device)[None]
        return outside if self.mask is None else outside | part(self.mask, slice(None), rows).bool()

    def row_blocks(self) -> list[slice]:
        count = len(self.queries) if self.keys else 0
        return [slice(start, min(start + BLOCK_ROWS, count)) for start in range(0, count, BLOCK_ROWS)]


@dataclass
class Attention:
    """One call, with its tensors seen as (batch, heads, tokens, head size)."""

    query: Tensor
    key: Tensor
    value: Tensor
    segments: list[Segment]
    scale: float
    layout: str = "BNSD"  # of the output
    output_shape: tuple[int, ...] | None = None  # where the layout alone does not give it
    bias: Tensor | None = None  # broadcasts to the scores
    scales_bias: bool = False
    sink: Tensor | None = None  # one more logit per head
    keep_prob: float = 1.0
    empty_rows: str = "zero"  # what a query that sees no key attends to: "zero", "uniform" or "unmasked"
    mask_token: Tensor | None = None  # a compressed mask, which the device wants and the mathematics ignores
    alibi_rows: Tensor | None = None  # the last rows of an ALiBi bias, which stand for all of it

    @property
    def work_dtype(self) -> torch.dtype:
        return torch.promote_types(self.query.dtype, torch.float32)

    @property
    def bias_factor(self) -> float:
        return self.scale if self.scales_bias else 1.0

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.query.dtype).to(x.dtype)


class ScoreBlock(NamedTuple):
    """Some query rows of some heads, against all the keys that they see.

    Query heads that share a key head are stacked along the rows, so that one product serves them all.
    """

    rows: tuple[int, slice, slice]  # indexes what is shaped like the query
    columns: tuple[int, slice, slice]  # indexes what is shaped like the key
    scores: Tensor  # (key heads, group * rows, columns), -inf where discarded
    dropout: Tensor | None  # the factor of each probability

    def of_rows(self, x: Tensor) -> Tensor:
        return x[self.rows].to(self.scores.dtype).reshape(*self.scores.shape[:2], x.shape[-1])

    def of_columns(self, x: Tensor) -> Tensor:
        return x[self.columns].to(self.scores.dtype)

    def by_head(self, x: Tensor) -> Tensor:
        return x.reshape(self.rows[1].stop - self.rows[1].start, self.rows[2].stop - self.rows[2].start, x.shape[-1])

    def probabilities(self, peak: Tensor, total: Tensor) -> Tensor:
        """Overwrites the scores."""
        return self.scores.sub_(self.of_rows(peak)).exp_().div_(self.of_rows(total))


def part(x: Tensor, *index: int | slice) -> Tensor:
    """x[index], where an axis of size 1 broadcasts."""
    whole = [0 if isinstance(item, int) else slice(None) for item in index]
    return x[tuple(whole[axis] if x.shape[axis] == 1 else item for axis, item in enumerate(index))]


def shifted(local: slice, positions: range) -> slice:
    return slice(positions.start + local.start, positions.start + local.stop)


def _span(flags: Tensor) -> slice:
    found = flags.nonzero()
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)


def blocks(call: Attention) -> Iterator[ScoreBlock]:
    key = call.key.to(call.work_dtype)
    for segment in call.segments:
        for rows in segment.row_blocks():
            yield from _blocks_of_rows(call, key, segment, rows)


def _blocks_of_rows(call: Attention, key: Tensor, segment: Segment, rows: slice) -> Iterator[ScoreBlock]:
    discarded = segment.discarded(rows, key.device)
    if call.empty_rows != "zero":
        empty = discarded.all(-1, keepdim=True)
        discarded = discarded & ~empty
    columns = _span(~discarded.flatten(0, 1).all(0))
    height, width = rows.stop - rows.start, columns.stop - columns.start
    if not width:
        return
    edge = _span(discarded[..., columns].flatten(0, 1).any(0))
    discarded = discarded[..., columns][..., edge]
    if segment.by_distance is not None:
        i, j = (torch.arange(axis.start, axis.stop, device=key.device) for axis in (rows, columns))
        distance = j - i[:, None] + len(segment.queries) - 1
    group = call.query.shape[1] // key.shape[1]
    step = max(1, BLOCK_SCORES // (group * height * width))
    for first in range(0, key.shape[1], step):
        key_heads = slice(first, min(first + step, key.shape[1]))
        heads = slice(key_heads.start * group, key_heads.stop * group)
        at_rows = (segment.batch, heads, shifted(rows, segment.queries))
        at_columns = (segment.batch, key_heads, shifted(columns, segment.keys))
        query = call.query[at_rows].to(key.dtype).reshape(key_heads.stop - first, group * height, key.shape[-1])
        stacked = (query @ key[at_columns].mT).mul_(call.scale)
        scores = stacked.view(-1, height, width)
        if call.bias is not None:
            scores.add_(part(call.bias, *at_rows, at_columns[2]), alpha=call.bias_factor)
        if segment.by_distance is not None:
            scores.add_(segment.by_distance[heads][:, distance], alpha=call.bias_factor)
        scores[..., edge].masked_fill_(part(discarded, heads), -math.inf)
        if call.empty_rows == "uniform":
            scores.masked_fill_(part(empty, heads), 0.0)
        kept = segment.kept
        dropout = None if kept is None else kept[heads, rows, columns].reshape(stacked.shape).to(key.dtype)
        yield ScoreBlock(at_rows, at_columns, stacked, None if dropout is None else dropout / call.keep_prob)


def forward(call: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """The output, each row's largest score, and its sum of exponentials. A row that sees nothing has 0, 0 and 1."""
    query, value = call.query, call.value.to(call.work_dtype)
    same_size = query.shape[-1] == value.shape[-1]
    output = torch.zeros_like(query) if same_size else query.new_zeros(*query.shape[:-1], value.shape[-1])
    peaks = value.new_zeros(*query.shape[:-1], 1)
    totals = torch.ones_like(peaks)
    sinks = None if call.sink is None else call.sink.view(-1, 1, 1).expand_as(peaks)
    for block in blocks(call):
        peak = block.scores.amax(-1, keepdim=True)
        if sinks is not None:
            peak = peak.maximum(block.of_rows(sinks))
        peak.masked_fill_(peak == -math.inf, 0.0)
        weights = block.scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        if sinks is not None:
            total += (block.of_rows(sinks) - peak).exp()
        total.masked_fill_(total == 0, 1.0)
        if block.dropout is not None:
            weights *= block.dropout
        if ROUNDS_EARLY.get():
            output[block.rows] = block.by_head(call.rounded(weights / total) @ block.of_columns(value))
        else:
            output[block.rows] = block.by_head(call.rounded(weights) @ block.of_columns(value) / total)
        peaks[block.rows], totals[block.rows] = block.by_head(peak), block.by_head(total)
    return output, peaks, totals


def _add_product(call: Attention, total: Tensor, left: Tensor, right: Tensor) -> None:
    """Some kernels round each query head's part of a shared key's gradient before they add the parts up."""
    if not ROUNDS_EARLY.get():
        total += left.mT @ right
        return
    group = call.query.shape[1] // call.key.shape[1]
    for head_left, head_right in zip(left.chunk(group, 1), right.chunk(group, 1), strict=True):
        total += call.rounded(head_left.mT @ head_right)


def backward(
    call: Attention, grad: Tensor, output: Tensor, peaks: Tensor, totals: Tensor, of_bias: bool = False
) -> list[Tensor | None]:
    """The gradients of the query, key, value, bias and sink."""
    key, value = call.key.to(call.work_dtype), call.value.to(call.work_dtype)
    d_query, d_key, d_value = torch.zeros_like(call.query), torch.zeros_like(key), torch.zeros_like(value)
    d_bias = torch.zeros_like(call.bias, dtype=key.dtype) if of_bias and call.bias is not None else None
    row_sums = torch.zeros_like(peaks)
    early = min(abs(call.scale), 1.0) or 1.0  # the part of the scale that is applied before the rounding
    for block in blocks(call):
        incoming = block.of_rows(grad)
        row_sum = (incoming * block.of_rows(output)).sum(-1, keepdim=True)
        row_sums[block.rows] = block.by_head(row_sum)
        weights = applied = block.probabilities(peaks, totals)
        d_weights = incoming @ block.of_columns(value).mT
        if block.dropout is not None:
            applied, d_weights = weights * block.dropout, d_weights * block.dropout
        _add_product(call, d_value[block.columns], call.rounded(applied), incoming)
        # Kernels scale before or after they round; before loses more to underflow.
        d_scores = call.rounded(d_weights.sub_(row_sum).mul_(weights).mul_(early))
        d_query[block.rows] = block.by_head(d_scores @ block.of_columns(key)) * (call.scale / early)
        _add_product(call, d_key[block.columns], d_scores, block.of_rows(call.query))
        if d_bias is not None:
            target = part(d_bias, *block.rows, block.columns[2])
            target += block.by_head(d_scores).sum_to_size(target.shape) * (call.bias_factor / early)
    d_sink = None
    if call.sink is not None:
        d_sink = -((call.sink.view(-1, 1, 1) - peaks).exp() / totals * row_sums).sum((0, 2, 3))
    gradients = (d_query, d_key.mul_(call.scale / early), d_value, d_bias, d_sink)
    inputs = (call.query, call.key, call.value, call.bias, call.sink)
    return [None if d is None or x is None else d.to(x.dtype) for d, x in zip(gradients, inputs, strict=True)]


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Attention, *_inputs: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        results = forward(call)
        ctx.call = call
        ctx.save_for_backward(*results)
        ctx.mark_non_differentiable(*results[1:])
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        output, peaks, totals = ctx.saved_tensors
        return None, *backward(ctx.call, grad, output, peaks, totals, of_bias=ctx.needs_input_grad[4])


def attend(call: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """`forward`, for autograd."""
    return _Blocked.apply(call, call.query, call.key, call.value, call.bias, call.sink)
