"""Tokens on their way to experts and back, by a routing map or by the experts' numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.api import Kind, Table, Unsupported
from bench_functions.arguments import at_least_single
from bench_functions.ascend.formats import per_token, quantised
from bench_functions.ascend.rows import Open, leading, open_row, partly, signed_row, unjudged
from bench_functions.constraints import wrapped
from bench_functions.variants import overloaded


def _routes(routing_map: Tensor, count: int, drop_and_pad: bool) -> tuple[Tensor, Tensor]:
    """The token and the expert of each permuted row. Padding fills an expert's share with its first other tokens."""
    if not drop_and_pad:
        owners, tokens = routing_map.T.nonzero().unbind(1)
        return tokens, owners
    capacity = count // routing_map.shape[1]
    tokens = routing_map.T.int().argsort(dim=1, descending=True, stable=True)[:, :capacity]
    return tokens.flatten(), torch.arange(len(tokens), device=tokens.device).repeat_interleave(capacity)


def _sources(indices: Tensor, tokens: int, drop_and_pad: bool) -> Tensor:
    """The token of each permuted row. With padding the indices say just that; without, where each choice went."""
    return indices.long() if drop_and_pad else indices.argsort() // (len(indices) // tokens)


def permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    drop_and_pad: bool = False,
) -> tuple[Any, ...]:
    count = len(tokens) if num_out_tokens is None else num_out_tokens
    if not drop_and_pad and (routing_map.count_nonzero(1) != count // len(tokens)).any():
        raise Unsupported("the kernel is defined only where every token has num_out_tokens / tokens experts")
    sources, owners = _routes(routing_map, count, drop_and_pad)
    indices = sources if drop_and_pad else sources.argsort(stable=True)
    return tokens[sources], None if probs is None else probs[sources, owners], indices.int()


def permute_gradient(
    gradient: Tensor,
    indices: Tensor,
    routing_map: Tensor,
    tokens_num: int,
    probs_grad: Tensor | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor | None, ...]:
    tokens = unpermute(gradient, indices, (tokens_num, gradient.shape[1]), drop_and_pad=drop_and_pad)
    if probs_grad is None:
        return tokens, None
    places = _sources(indices, tokens_num, drop_and_pad), _routes(routing_map, len(indices), drop_and_pad)[1]
    return tokens, probs_grad.new_zeros(routing_map.shape).index_put(places, probs_grad)


def _places(indices: Tensor, probs: Tensor, routing_map: Tensor | None, drop_and_pad: bool) -> tuple[Tensor, Tensor]:
    """Of each permuted row's probability."""
    sources = _sources(indices, len(probs), drop_and_pad)
    if drop_and_pad:
        return sources, torch.arange(len(indices), device=indices.device) // (len(indices) // probs.shape[1])
    if routing_map is None:
        raise Unsupported("probabilities need a routing map")
    return sources, routing_map.nonzero()[:, 1][indices.argsort()]


def unpermute(
    rows: Tensor,
    indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool = False,
) -> Tensor:
    weighted = at_least_single(rows)
    if probs is not None:
        weighted = weighted * probs[_places(indices, probs, routing_map, drop_and_pad)][:, None]
    sources = _sources(indices, restore_shape[0], drop_and_pad)
    return weighted.new_zeros(tuple(restore_shape)).index_add(0, sources, weighted).to(rows.dtype)


def unpermute_and_save(indices: Tensor, probs: Tensor | None = None, **named: Any) -> tuple[Any, ...]:
    """With what its gradient takes: the rows in the order of their tokens, those tokens, and the probabilities used."""
    padded, routing_map = named.get("drop_and_pad", False), named.get("routing_map")
    tokens, order = indices.sort(stable=True)
    saved = (order.to(indices.dtype), tokens) if padded else (unjudged(indices), unjudged(indices))
    used = None
    if probs is not None:
        used = probs.detach()[_places(indices, probs, routing_map, padded)]
        used = used if padded else used[indices.long()]
    return unpermute(indices=indices, probs=probs, **named), *saved, used


def unpermute_gradient(
    gradient: Tensor,
    order: Tensor,
    tokens: Tensor,
    routing_map: Tensor | None = None,
    rows: Tensor | None = None,
    probs: Tensor | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor | None, ...]:
    """Without padding, `order` is the forward call's indices."""
    indices = tokens[order.argsort()] if drop_and_pad else order
    arriving = at_least_single(gradient)[_sources(indices, len(gradient), drop_and_pad)]
    if probs is None or rows is None:
        return arriving.to(gradient.dtype), None
    places = _places(indices, probs, routing_map, drop_and_pad)
    of_probs = arriving.new_zeros(probs.shape).index_put(places, (arriving * rows).sum(1))
    return (arriving * probs[places][:, None]).to(gradient.dtype), of_probs.to(gradient.dtype)


def _even_map(routing_map: Tensor, count: int, generator: Generator) -> None:
    """The same number of experts for each token."""
    choices = min(max(count // len(routing_map), 1), routing_map.shape[1])
    chosen = torch.rand(routing_map.shape, generator=generator).topk(choices).indices
    routing_map.zero_().scatter_(1, chosen, 1)


def _valid_map(generator: Generator, routing_map: Tensor, num_out_tokens: int = 0, **_: Any) -> None:
    _even_map(routing_map, num_out_tokens, generator)


def _valid_indices(generator: Generator, indices: Tensor, drop_and_pad: bool = False, **named: Any) -> None:
    """Those that permuting by the map gives. Where the call has no map, any will do."""
    if (routing_map := named.get("routing_map")) is None:
        tokens = named["restore_shape"][0] if "restore_shape" in named else len(named["gradient"])
        width = named["probs"].shape[1] if "probs" in named else len(indices) // (1 if drop_and_pad else tokens)
        routing_map = torch.zeros(tokens, width, dtype=torch.bool)
    _even_map(routing_map, len(indices), generator)
    indices.copy_(permute(routing_map, routing_map, None, len(indices), drop_and_pad)[2])


def _valid_saved(generator: Generator, order: Tensor, tokens: Tensor, **named: Any) -> None:
    _valid_indices(generator, tokens, **named)
    ordered, places = tokens.sort(stable=True)
    order.copy_(places if named.get("drop_and_pad") else tokens)
    tokens.copy_(ordered if named.get("drop_and_pad") else order)


def init_routing(
    x: Tensor,
    expert_idx: Tensor,
    scale: Any = None,
    offset: Any = 0,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
) -> tuple[Any, ...]:
    """The tokens by expert, where each choice went or came from, the experts' counts, and the tokens' scales."""
    if quant_mode > 1 or (scale is not None and quant_mode < 0 and scale.dim() > 1):
        raise Unsupported("of quantised routing the reference covers int8")
    first, stop = active_expert_range or (0, expert_num if expert_num > 0 else int(expert_idx.max()) + 1)
    owners, choices = expert_idx.flatten().long() - first, expert_idx.numel()
    owners, order = owners.masked_fill((owners < 0) | (owners >= stop - first), stop - first).sort(stable=True)
    counts = owners.bincount(minlength=stop - first + 1)
    places, kept = torch.arange(choices, device=x.device), owners < stop - first
    size = min(active_num, choices) if active_num > 0 else choices
    if drop_pad_mode:
        ranks = places - (counts.cumsum(0) - counts)[owners]
        places, size = owners * expert_capacity + ranks, expert_num * expert_capacity
        kept &= ranks < expert_capacity
    went = torch.empty_like(order).scatter_(0, order, places.masked_fill(~kept, -1)).int()
    indices = partly(order.int(), kept) if row_idx_type else went

    def expanded(by_choice: Tensor) -> Tensor:
        inside = kept & (places < size)
        result = by_choice.new_zeros(size, *by_choice.shape[1:])
        result[places[inside]] = by_choice[inside]
        return result

    sources, filled = order // expert_idx.shape[1], expanded(kept)
    rows: Any = expanded(x[sources])
    scales: Any = unjudged(x.new_zeros(size, dtype=torch.float32))
    shape = (expert_num, expert_capacity, -1) if drop_pad_mode else rows.shape
    if quant_mode == 1:
        smooth = 1 if scale is None else expanded(scale[owners.clamp(max=len(scale) - 1)])
        rows, scales = per_token((at_least_single(rows) * smooth).view(shape))
        scales = partly(scales.flatten(), filled)
    elif quant_mode == 0:
        rows = quantised(((at_least_single(rows) * scale + offset) * filled[:, None]).view(shape), size=abs(offset))
    else:
        rows = rows.view(shape)
        scales = scales if scale is None else partly(expanded(scale[sources]), filled)
    counted = _counted(counts[:-1], first, expert_num, 1 if drop_pad_mode else expert_tokens_num_type)
    counted = counted if expert_tokens_num_flag else unjudged(counted.usual)
    return rows if drop_pad_mode else partly(rows, filled), indices, counted, scales


def _counted(counts: Tensor, first: int, expert_num: int, form: int) -> Open:
    """As running totals, as they are, or as pairs of an expert and its count for the experts that have tokens."""
    if form < 2:
        return leading(counts if form else counts.cumsum(0), len(counts))
    used = counts.nonzero()[:, 0]
    pairs = torch.stack([used + first, counts[used]], 1)
    return leading(functional.pad(pairs, (0, 0, 0, expert_num - len(used))), len(used))


def known_experts(_: Generator, expert_idx: Tensor, expert_num: int = -1, **__: Any) -> None:
    expert_idx.copy_(wrapped(expert_idx, expert_num) if expert_num > 0 else expert_idx.abs())


_UNPERMUTE = "permuted_tokens as rows, sorted_indices as indices, restore_shape"
_INIT_ROUTING = open_row(init_routing, "x, expert_idx, *, x_dtype: unsupported", Kind.EXACT, known_experts)

TABLE: Table = {
    "NPU.npu_moe_init_routing_v2": overloaded(
        lambda call: call.get(None, "quant_mode", default=-1) >= 0,
        _INIT_ROUTING.derive(kind=Kind.POINTWISE),
        _INIT_ROUTING,
    ),
    "NPU.npu_moe_token_permute_with_routing_map": signed_row(
        permute, "tokens, routing_map", Kind.EXACT, _valid_map, gradient=Kind.SUMMING
    ),
    "NPU.npu_moe_token_permute_with_routing_map_grad": signed_row(
        permute_gradient,
        "permuted_token_out_grad as gradient, probs_grad, sorted_indices as indices, routing_map, "
        "experts_num: ignored, tokens_num, drop_and_pad",
        valid=_valid_indices,
    ),
    "NPU.npu_moe_token_unpermute_with_routing_map": signed_row(unpermute, _UNPERMUTE, valid=_valid_indices),
    "NPU._npu_moe_token_unpermute_with_routing_map": open_row(unpermute_and_save, _UNPERMUTE, valid=_valid_indices),
    "NPU.npu_moe_token_unpermute_with_routing_map_grad": signed_row(
        unpermute_gradient,
        "unpermuted_tokens_grad as gradient, out_index as order, permuted_token_id as tokens, routing_map, "
        "permuted_tokens as rows, probs, drop_and_pad, restore_shape: ignored",
        valid=_valid_saved,
    ),
}
