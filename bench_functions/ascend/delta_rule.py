"""The gated delta rule of linear attention. A state is (heads, value size, key size)."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.api import Table
from bench_functions.arguments import at_least_single
from bench_functions.ascend.caches import written
from bench_functions.ascend.rows import Open, of_vllm, open_row, partly, share_out, signed_row, spans
from bench_functions.constraints import distinct


def _steps(
    state: Tensor,
    rows: slice,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    scale: float = 1,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The output and the state after each token.

    The chunked kernel multiplies in the inputs' dtype, so the control rounds the state that it reads, and the change.
    """
    state, group = at_least_single(state), value.shape[1] // key.shape[1]
    for token in range(rows.start, rows.stop):
        q, k = (at_least_single(x[token]).repeat_interleave(group, 0)[..., None] for x in (query, key))
        if g is not None:
            state = state * g[token].exp()[:, None, None]
        if gk is not None:
            state = state * gk[token].exp()[:, None]
        change = beta[token, :, None, None] * (value[token, ..., None] - at_least_single(state.to(key.dtype)) @ k)
        state = state + at_least_single(change.to(key.dtype)) * k.mT
        yield (scale * at_least_single(state.to(key.dtype)) @ q)[..., 0], state


def recurrent(
    state: Tensor,
    value: Tensor,
    lengths: Tensor,
    slots: Tensor,
    accepted: Tensor | None = None,
    skips: int = 0,
    **named: Any,
) -> tuple[Open, Open]:
    """A sequence starts from the state of its last accepted token, and each token leaves its state in its slot.

    With `skips`, the first length counts tokens that belong to no sequence.
    """
    output, used, states = torch.zeros_like(value), value.new_zeros(len(value), dtype=torch.bool), []
    for number, rows in enumerate(spans(lengths, counts=True)[skips:]):
        if rows.stop > rows.start:
            first = state[slots[rows.start + (0 if accepted is None else accepted[number] - 1)]]
            for token, (y, after) in enumerate(_steps(first, rows, value=value, **named), rows.start):
                output[token], used[token] = y, True
                states.append(after)
    return partly(output, used), written(state, torch.stack(states), slots[used.nonzero()[:, 0]])


def chunked(initial_state: Tensor, value: Tensor, lengths: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
    output, final = torch.zeros_like(value), initial_state.clone()
    for number, rows in enumerate(spans(lengths, counts=True)):
        for token, (y, after) in enumerate(_steps(initial_state[number], rows, value=value, **named), rows.start):
            output[token], final[number] = y, after
    return output, final


def _stable(generator: Generator, key: Tensor, beta: Tensor, lengths: Tensor, **named: Any) -> None:
    """Keys of length 1, gates that decay, and a slot for each token."""
    key.copy_(functional.normalize(at_least_single(key), dim=-1))
    beta.clamp_(0, 1)
    for gate in named.keys() & {"g", "gk"}:
        named[gate].clamp_(max=0)
    if "slots" not in named:
        return share_out(lengths, len(key), generator, counts=True, least=1)
    # Even lengths, since the recurrent kernel takes at most 8 tokens of a sequence.
    lengths = lengths.zero_()[named.get("skips", 0) :]
    lengths.copy_((torch.arange(len(key)) % len(lengths)).bincount(minlength=len(lengths)))
    named["slots"].copy_(distinct(named["slots"], len(named["state"]), None, generator))
    if "accepted" in named:
        named["accepted"].copy_(named["accepted"].minimum(lengths).clamp(min=1))


_RECURRENT = """query, key, value, state, *, actual_seq_lengths as lengths, ssm_state_indices as slots,
    num_accepted_tokens as accepted"""

TABLE: Table = {
    "NPU.npu_recurrent_gated_delta_rule": open_row(recurrent, _RECURRENT, valid=_stable, mutates=True),
    "NPU.npu_chunk_gated_delta_rule": signed_row(
        chunked, "query, key, value, *, actual_seq_lengths as lengths", valid=_stable, composite=False
    ),
    **of_vllm(
        npu_recurrent_gated_delta_rule=open_row(recurrent, f"{_RECURRENT}, skips=1", valid=_stable, mutates=True)
    ),
}
