"""Choices by score: experts within the best groups, and the tokens that sampling keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.adapters import spelled
from bench_functions.api import Api, Arguments, Kind, Table, Unsupported
from bench_functions.arguments import at_least_single
from bench_functions.ascend.rows import Open, of_vllm, open_row, signed_row

_TIE = 2.0**-19  # of a row's largest score: a few roundings in float32
_SUM_PRECISION = 2.0**-14  # of probabilities that are added up in float32 over a vocabulary


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _marked(places: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.bool).scatter_(-1, places, True)


@dataclass
class Groups:
    """Experts in equal groups, of which some are kept. A group's score is the sum of its best experts'."""

    scores: Tensor  # (tokens, experts)
    count: int
    kept: int
    summed: int

    @cached_property
    def totals(self) -> Tensor:
        return self.scores.unflatten(-1, (self.count, -1)).topk(self.summed).values.sum(-1)

    @property
    def reach(self) -> Tensor:
        return _TIE * self.scores.abs().amax(-1, keepdim=True)

    def best(self) -> Tensor:
        return _marked(_best(self.totals, self.kept), self.totals)

    def members(self, groups: Tensor) -> Tensor:
        return groups.repeat_interleave(self.scores.shape[-1] // self.count, -1)

    def with_certain(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """These groups and all that no tie could leave out; and for each token, whether they can all be kept."""
        ordered = self.totals.sort(descending=True).values
        beaten = ordered[:, self.kept, None] if self.kept < self.count else -torch.inf
        groups = groups | (self.totals > beaten + self.reach)
        good_enough = self.totals >= ordered[:, self.kept - 1, None] - self.reach
        return groups, (good_enough | ~groups).all(-1) & (groups.sum(-1) <= self.kept)


@dataclass
class Gate:
    groups: Groups
    k: int
    weights: Callable[[Tensor], Tensor]  # of chosen experts
    others: tuple[Tensor, ...] = ()  # outputs after the weights and the experts
    judges_others: bool = False

    def choices(self) -> Tensor:
        groups = self.groups
        return _best(groups.scores.masked_fill(~groups.members(groups.best()), -torch.inf), self.k)

    def is_right(self, experts: Tensor) -> Tensor:
        """For each token: whether ties allow these experts, in this order."""
        groups, scores = self.groups, self.groups.scores
        own = _marked(experts // (scores.shape[-1] // groups.count), groups.totals)
        kept, possible = groups.with_certain(own)
        best = scores.masked_fill(~groups.members(kept), -torch.inf).topk(self.k).values
        distinct = _marked(experts, scores).sum(-1) == self.k
        return possible & distinct & ((scores.gather(-1, experts) - best).abs() <= groups.reach).all(-1)


def gating_row(describe: Callable[..., Gate], signature: str) -> Api:
    def reference(**named: Any) -> tuple[Tensor, ...]:
        gate = describe(**named)
        experts = gate.choices()
        return gate.weights(experts), experts.int(), *gate.others

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        """Experts that tie become the bench's, and their weights keep their own error."""
        gate = spelled(describe, signature)(*arguments.args, **arguments.kwargs)
        weights, given, *others = outputs
        usual, experts = gate.choices(), given.long().clamp(0, gate.groups.scores.shape[-1] - 1)
        tied = (gate.is_right(experts) & (experts == given).all(-1))[:, None]
        weights = weights + (gate.weights(usual) - gate.weights(experts)) * tied
        return [weights, usual.to(given.dtype).where(tied, given), *(others if gate.judges_others else ())]

    return signed_row(reference, signature, Kind.ROWWISE, canonical=canonical)


def top_k_gate(
    x: Tensor,
    k: int,
    bias: Any = 0,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1,
    eps: float = 1e-20,
) -> Gate:
    """The bias steers the choice, and is no part of the weights."""
    if norm_type not in (0, 1):
        raise Unsupported(f"the reference does not cover norm_type {norm_type}")
    shares = at_least_single(x).sigmoid() if norm_type else at_least_single(x).softmax(-1)

    def weights(experts: Tensor) -> Tensor:
        chosen = shares.gather(-1, experts)
        chosen = chosen / (chosen.sum(-1, keepdim=True) + eps) if norm_type or renorm else chosen
        return (chosen * routed_scaling_factor).to(x.dtype)

    return Gate(Groups(shares + bias, group_count, k_group, 1 + group_select_mode), k, weights, (shares,), out_flag)


def group_top_k(scores: Tensor, count: int = 1, kept: int = 0, summed: int = 1) -> Open:
    """The scores of the other groups become 0."""
    groups = Groups(at_least_single(scores), count, kept, summed)
    usual = scores.masked_fill(~groups.members(groups.best()), 0)

    def settle(given: Tensor) -> Tensor:
        chosen, possible = groups.with_certain((given != 0).unflatten(-1, (count, -1)).any(-1))
        right = possible & (chosen.sum(-1) == kept) & (given == scores * groups.members(chosen)).all(-1)
        return usual.where(right[:, None], given)

    return Open(usual, settle)


def top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Open:
    """Drops what is below the kth logit, then the least likely tokens up to a probability of 1 - p."""
    ordered, order = logits.double().sort(stable=True)
    if k is not None:
        ordered = ordered.masked_fill(ordered < ordered.gather(1, ordered.shape[1] - k.long()[:, None]), -torch.inf)
    margin = torch.ones_like(ordered) if p is None else ordered.softmax(-1).cumsum(-1) - (1 - p.double()[:, None])
    margin[:, -1] = 1
    margin = torch.empty_like(margin).scatter_(1, order, margin.masked_fill(ordered == -torch.inf, -1))
    usual, either = logits.masked_fill(margin <= 0, -torch.inf), margin.abs() <= _SUM_PRECISION
    return Open(usual, lambda given: usual.where(either & ((given == logits) | (given == -torch.inf)), given))


def _valid_limits(_: Generator, logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> None:
    if p is not None:
        p.clamp_(0, 1)
    if k is not None:
        k.clamp_(1, logits.shape[1])


TABLE: Table = {
    "NPU.npu_moe_gating_top_k": gating_row(top_k_gate, "x, k, *, input_ids: unsupported, tid2eid: unsupported"),
    "NPU._npu_group_topk": open_row(
        group_top_k, "self as scores, k as kept, group_num as count, n as summed", Kind.EXACT, mutates=True
    ),
    "NPU.npu_top_k_top_p": open_row(top_k_top_p, "logits, p, k", Kind.EXACT, _valid_limits),
    **of_vllm(
        moe_gating_top_k=gating_row(
            top_k_gate,
            "x, k, k_group, group_count, group_select_mode, renorm, norm_type, out_flag, routed_scaling_factor, eps, "
            "bias_opt as bias",
        )
    ),
}
