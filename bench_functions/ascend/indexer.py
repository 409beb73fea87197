"""The indexer that picks the keys for sparse attention, and the loss that trains it."""

from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.api import Table
from bench_functions.arguments import at_least_single
from bench_functions.ascend.rows import Open, of_vllm, open_row, partly, unjudged
from bench_functions.ascend.sparse_attention import (
    WINDOW,
    Sequences,
    joined,
    sparse_attention,
    times_named,
    valid_sequences,
)

_RANKING_PRECISION = 2.0**-8  # of a row's largest score: some chips rank the scores in bfloat16
_LEAST_PROBABILITY = 1e-8  # the loss of the dense indexer clips there, and its sparse twin may


def _index_scores(query: Tensor, key: Tensor, weights: Tensor) -> Tensor:
    """(queries, keys), from (queries, heads, size), (keys, 1, size) and (queries, heads)."""
    return torch.einsum("qh,qhk->qk", weights, (query.to(weights.dtype) @ key[:, 0].to(weights.dtype).T).relu())


def lightning_indexer(
    weights: Tensor,
    query_scale: Any = 1,
    key_scale: Tensor | None = None,
    sparse_count: int = 2048,
    return_value: bool | None = None,
    **where: Any,
) -> Any:
    """The best keys of each query, then -1. They may come in any order, and keys that nearly tie are equally right."""
    sequences = Sequences(**where)
    query, weights = sequences.tokens(sequences.query), sequences.tokens(at_least_single(weights) * query_scale)
    keys = sequences.keys(sequences.key)
    if key_scale is not None:
        keys = [
            key * at_least_single(scale)[..., None] for key, scale in zip(keys, sequences.keys(key_scale), strict=True)
        ]
    indices = query.new_full((len(query), sparse_count), -1, dtype=torch.int32)
    values, scored = weights.new_zeros(indices.shape), []
    for number, rows, visible in sequences.blocks():
        scores = _index_scores(query[rows], keys[number], weights[rows]).masked_fill(~visible, -torch.inf)
        best, places = scores.topk(min(sparse_count, scores.shape[1]))
        indices[rows, : best.shape[1]] = places.int().masked_fill(best == -torch.inf, -1)
        values[rows, : best.shape[1]] = best.masked_fill(best == -torch.inf, 0)
        scored.append((rows, scores))

    def settle(given: Tensor) -> Tensor:
        form, found = indices.clone(), given.reshape(indices.shape)
        for rows, scores in scored:
            hits, visible = times_named(found[rows], scores.shape[1]), scores > -torch.inf
            taken, reach = (hits > 0) & visible, _RANKING_PRECISION * values[rows].abs().amax(1, keepdim=True)
            weakest = functional.pad(scores.masked_fill(~taken, torch.inf), (0, 1), value=torch.inf).amin(1, True)
            right = (taken | (scores <= weakest + reach)).all(1) & (taken.sum(1) == (indices[rows] >= 0).sum(1))
            right &= (hits <= 1).all(1) & (found[rows] >= -1).all(1) & (found[rows] < scores.shape[1]).all(1)
            form[rows] = indices[rows].where(right[:, None], found[rows])
        return form.view(given.shape)

    chosen = Open(sequences.as_queries(indices[:, None]), settle)
    if return_value is None:
        return chosen
    if not return_value:
        return chosen, unjudged(query.new_empty(0))
    return chosen, partly(sequences.as_queries(values[:, None]).to(query.dtype), chosen.usual >= 0)


def indexer_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale: float,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    layout_query: str = "BSND",
    **where: Any,
) -> tuple[Any, ...]:
    """The indexer's three gradients, then its loss: how far its softmax is from attention's, averaged over heads."""
    sequences = Sequences(query, key, layout_query=layout_query, layout_key=layout_query, **where)
    queries = sequences.tokens(at_least_single(joined(query, query_rope)))
    keys = sequences.keys(at_least_single(joined(key, key_rope)))
    logs = (at_least_single(softmax_max) + at_least_single(softmax_sum).log()).reshape(len(queries), -1, 1)
    trained = [at_least_single(x).detach().requires_grad_() for x in (query_index, key_index, weights)]
    gradients, total, clipped = [torch.zeros_like(x) for x in trained], queries.new_zeros(1), False
    for number, rows, visible in sequences.blocks():
        hidden = ~visible | (times_named(sequences.tokens(indices)[rows, 0], visible.shape[1]) == 0)
        attention = (scale * queries[rows] @ keys[number][:, 0].T - logs[rows]).masked_fill(hidden[:, None], -torch.inf)
        target = functional.normalize(attention.exp().sum(1), p=1, eps=torch.finfo(attention.dtype).tiny).detach()
        with torch.enable_grad():
            index_query, index_weights = (sequences.tokens(x)[rows] for x in trained[::2])
            scores = _index_scores(index_query, sequences.keys(trained[1])[number], index_weights)
            predicted = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).log_softmax(-1)
            loss = functional.kl_div(predicted.masked_fill(hidden, 0), target, reduction="sum")
            for gradient, part in zip(gradients, torch.autograd.grad(loss, trained), strict=True):
                gradient += part
        total += loss.detach()
        clipped |= bool((predicted.exp() < _LEAST_PROBABILITY)[~hidden].any())
    gradients = [d.to(x.dtype) for d, x in zip(gradients, (query_index, key_index, weights), strict=True)]
    return *gradients, unjudged(total) if clipped else total


def _consistent_statistics(generator: Generator, softmax_max: Tensor, softmax_sum: Tensor, **named: Any) -> None:
    named["layout_key"] = named.get("layout_query", "BSND")
    valid_sequences(generator, **named)
    attention = {name: value for name, value in named.items() if name not in ("query_index", "key_index", "weights")}
    _, peaks, totals = sparse_attention(return_softmax_lse=True, **attention)
    softmax_max.copy_(peaks.usual)
    softmax_sum.copy_(totals.usual)


_KEYWORDS = f"actual_seq_lengths_query as query_lengths, actual_seq_lengths_key as key_lengths, {WINDOW}"
_INDEXER = open_row(
    lightning_indexer, f"query, key, weights, *, {_KEYWORDS}, return_value=False", valid=valid_sequences
)
_QUANTISED_INDEXER = open_row(
    lightning_indexer,
    f"""query, key, weights, query_dequant_scale as query_scale, key_dequant_scale as key_scale,
    query_quant_mode: ignored, key_quant_mode: ignored, *, {_KEYWORDS}, query_dtype: unsupported,
    key_dtype: unsupported""",
    valid=valid_sequences,
)

TABLE: Table = {
    "NPU.npu_lightning_indexer": _INDEXER,
    "NPU.npu_quant_lightning_indexer": _QUANTISED_INDEXER,
    "NPU.npu_sparse_lightning_indexer_grad_kl_loss": open_row(
        indexer_loss,
        f"""query, key, query_index, key_index, weights, sparse_indices as indices, softmax_max, softmax_sum,
        scale_value as scale, *, actual_seq_qlen as query_lengths, actual_seq_klen as key_lengths,
        layout as layout_query, {WINDOW}, sinks: unsupported""",
        valid=_consistent_statistics,
    ),
    **of_vllm(npu_lightning_indexer=_INDEXER, npu_lightning_indexer_quant=_QUANTISED_INDEXER),
}
