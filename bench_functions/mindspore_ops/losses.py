"""Losses. Torch's take `size_average` and `reduce` among their positional arguments; MindSpore's do not."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions import canonical, mint
from bench_functions.adapters import DETACHED_WEIGHTS, Conversion, adapted, as_int64, detached, respelled
from bench_functions.api import Api, Kind, Table
from bench_functions.arguments import INPUT, TARGET, Arg, plain
from bench_functions.constraints import class_targets
from bench_functions.pytorch import TORCH, redefined, same
from bench_functions.variants import complex_if_recorded, either

_LOG_GUARD = 1e-12
_GUARD_SHOWS_BELOW = 1e-5  # of a larger probability it is less than float32 resolves


def _reordered(name: str, signature: str, *conversions: Conversion) -> Table:
    """Torch's loss, given MindSpore's order of parameters."""
    return {name: respelled(adapted(TORCH[name], *conversions), signature)}


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if not target.is_floating_point():
        return nll_loss(
            input.log_softmax(min(1, input.ndim - 1)), target, weight, ignore_index, reduction, label_smoothing
        )
    return functional.cross_entropy(input, target, weight, reduction=reduction, label_smoothing=label_smoothing)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    scores = input.movedim(min(1, input.ndim - 1), -1)
    target = target.reshape(scores.shape[:-1]).long()
    kept = target != ignore_index
    classes = target.where(kept, 0)
    weight = scores.new_ones(scores.shape[-1]) if weight is None else weight
    losses = -scores.gather(-1, classes.unsqueeze(-1)).squeeze(-1) * weight[classes]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * (scores * weight).mean(-1)
    losses = losses.where(kept, 0)
    return losses.sum() / (weight[classes] * kept).sum() if reduction == "mean" else _reduced(losses, reduction)


def kl_div(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """A target that is not positive adds nothing."""
    positive = target.detach().where(target > 0, 1)
    losses = (positive * (positive.log() - input)).where(target > 0, 0)
    return losses.sum() / len(input) if reduction == "batchmean" else _reduced(losses, reduction)


def binary_cross_entropy(input: Tensor, target: Tensor, weight: Any = None, reduction: str = "mean") -> Tensor:
    """The CPU kernel keeps a logarithm finite by adding a constant; its gradient is torch's."""
    guarded = -target * (input + _LOG_GUARD).log() - (1 - target) * (1 - input + _LOG_GUARD).log()
    plain_losses = functional.binary_cross_entropy(input, target, reduction="none")
    losses = guarded.detach() + (plain_losses - plain_losses.detach())
    return _reduced(losses if weight is None else losses * weight.detach(), reduction)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`eps` bounds the product of the norms, where torch bounds each."""
    return (x1 * x2).sum(dim) / (x1.norm(dim=dim) * x2.norm(dim=dim)).clamp(min=eps)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: Any = 1.0,
    p: int = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    anchor, positive, negative = (point.movedim(min(1, point.ndim - 1), -1) for point in (anchor, positive, negative))
    return functional.triplet_margin_loss(anchor, positive, negative, plain(margin), p, eps, swap, reduction=reduction)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    """The second output is the forward pass's table, of which only a part is defined."""
    input_lengths, target_lengths = list(plain(input_lengths)), list(plain(target_lengths))
    loss = functional.ctc_loss(
        log_probs, targets.long(), input_lengths, target_lengths, blank, reduction, zero_infinity
    )
    return loss, log_probs.new_zeros(log_probs.shape[1], len(log_probs), 2 * max(target_lengths) + 1)


def ctc_greedy_decoder(inputs: Tensor, sequence_length: Tensor, merge_repeated: bool = True) -> tuple[Tensor, ...]:
    """The labels as a sparse matrix (indices, values, shape), then the best path's negated score."""
    scores, labels = inputs.transpose(0, 1).max(-1)
    running = torch.arange(len(inputs), device=inputs.device) < sequence_length.unsqueeze(1)
    kept = running & (labels != inputs.shape[-1] - 1)
    if merge_repeated:
        kept[:, 1:] &= labels[:, 1:] != labels[:, :-1]
    places = torch.stack([kept.nonzero()[:, 0], kept.cumsum(1)[kept] - 1], 1)
    shape = labels.new_tensor([len(labels), int(kept.sum(1).max())])
    return places, labels[kept], shape, -scores.where(running, 0).sum(1, keepdim=True)


_CLASSES = class_targets(ignore_index=Arg(3, "ignore_index", default=-100))

TABLE: Table = {
    "ctc_greedy_decoder": Api(ctc_greedy_decoder, Kind.SUMMING, composite=True, data_shaped=True),
    "ctc_loss": TORCH["ctc_loss"].derive(ctc_loss, canonical=canonical.only(0), data_shaped=True),
    **same("gaussian_nll_loss huber_loss"),
    "binary_cross_entropy": either(
        TORCH["binary_cross_entropy"].derive(binary_cross_entropy, composite=True),
        mint.TABLE["MintFunctional.binary_cross_entropy"],
        lambda call: ((INPUT(call) < _GUARD_SHOWS_BELOW) | (INPUT(call) >= 1)).any(),
        "the logarithm of 0 counts as -100, as in torch",
    ),
    **_reordered("binary_cross_entropy_with_logits", "input, target, weight, pos_weight, reduction", DETACHED_WEIGHTS),
    **_reordered(
        "multi_margin_loss", "input, target, p, margin, weight, reduction", DETACHED_WEIGHTS, as_int64(TARGET)
    ),
    **_reordered("multilabel_margin_loss", "input, target, reduction", as_int64(TARGET)),
    **_reordered("cosine_embedding_loss", "input1, input2, target, margin, reduction"),
    **_reordered("hinge_embedding_loss", "input, target, margin, reduction"),
    "l1_loss": complex_if_recorded(mint.TABLE["MintFunctional.l1_loss"]),
    **_reordered("margin_ranking_loss", "input1, input2, target, margin, reduction"),
    **_reordered("mse_loss", "input, target, reduction"),
    **_reordered("multilabel_soft_margin_loss", "input, target, weight, reduction"),
    **_reordered("smooth_l1_loss", "input, target, beta, reduction='none'"),
    **_reordered("soft_margin_loss", "input, target, reduction", detached(TARGET)),
    **redefined(cosine_similarity=cosine_similarity, kl_div=kl_div, triplet_margin_loss=triplet_margin_loss),
    "cross_entropy": TORCH["cross_entropy"].derive(cross_entropy, constrain=_CLASSES),
    "nll_loss": TORCH["nll_loss"].derive(nll_loss, constrain=_CLASSES),
}
