"""Tests of APIs that choose or reorder: multinomial, permutations, Gumbel softmax and their kin."""

from collections.abc import Callable

import torch
from torch import Tensor

from bench_functions.api import Arguments, Draw, Randomness
from bench_functions.arguments import INPUT, Arg
from bench_functions.random_apis.laws import follows_noise, real, spread_over, unfair
from bench_functions.random_apis.significance import first_fault, gradient_of, not_uniform, rate_differs, resolution

DEPENDENT_DRAWS = 32  # of a row drawn without replacement, whose chances are tested


def unfair_choice(weights: Tensor, chosen: Tensor, replacement: bool, slack: float) -> str | None:
    """Of indices drawn from each row of weights."""
    weights, chosen = real(weights.detach()).reshape(-1, weights.shape[-1]), chosen.cpu().long()
    if not chosen.numel() or not weights.isfinite().all():
        return None
    chosen = chosen.reshape(len(weights), -1)
    if fault := first_fault((chosen < 0) | (chosen >= weights.shape[1]), chosen, "indices are out of range"):
        return fault
    if not replacement and (chosen.sort().values.diff() == 0).any():
        return "an index is drawn twice without replacement"
    # Without replacement a row may run out of positive weights.
    available = (weights > 0).sum(1, keepdim=True) > (0 if replacement else torch.arange(chosen.shape[1]))
    if fault := first_fault((weights.gather(1, chosen) == 0) & available, chosen, "indices have the weight 0"):
        return fault
    # In order of weight, a sampler that ignores the weights stands out most.
    weights, order = weights.sort()
    ranks, points = order.argsort().gather(1, chosen), []
    for drawn in [ranks] if replacement else ranks[:, :DEPENDENT_DRAWS].split(1, 1):
        total = weights.sum(1, keepdim=True)
        high = weights.cumsum(1).gather(1, drawn) / total
        points.append(torch.stack([high - weights.gather(1, drawn) / total, high]))
        weights = weights.scatter(1, drawn, 0.0)
    point = spread_over(*torch.cat(points, -1))
    return unfair(point.nan_to_num(0.0), point.nan_to_num(1.0), slack)


def multinomial(replacement: Arg, logits: bool = False) -> Callable[[Draw], str | None]:
    def forward(draw: Draw) -> str | None:
        weights = draw.arguments.get(0, "input", "x", "logits")
        slack = resolution(weights.dtype)
        weights = real(weights).softmax(-1) if logits else weights
        return unfair_choice(weights, draw.outputs[0], bool(replacement(draw.arguments)), slack)

    return forward


def _unshuffled(order: Tensor) -> str | None:
    pairs = order[: len(order) // 2 * 2].view(-1, 2)
    rising = int((pairs[:, 0] < pairs[:, 1]).sum())
    return f"{rising} of {len(pairs)} pairs keep their order" if rate_differs(rising, len(pairs), 0.5, 0) else None


def permutation(draw: Draw) -> str | None:
    order = draw.outputs[0].cpu()
    if not order.sort().values.equal(torch.arange(len(order)).to(order.dtype)):
        return f"the values are not a permutation of 0 to {len(order) - 1}"
    return _unshuffled(order)


def shuffled_rows(draw: Draw) -> str | None:
    both = [torch.atleast_1d(x.detach().cpu()) for x in (INPUT(draw.arguments), draw.outputs[0])]
    if not both[0].numel():
        return None
    rows = torch.cat(both).contiguous().view(2 * len(both[0]), -1).view(torch.uint8)
    before, after = rows.unique(dim=0, return_inverse=True)[1].chunk(2)
    if not before.sort().values.equal(after.sort().values):
        return "the rows are not a permutation of the input's"
    return _unshuffled(before.argsort()[after]) if len(before.unique()) == len(before) else None


def chosen_from_mask(draw: Draw) -> str | None:
    mask, (index, valid) = INPUT(draw.arguments), draw.outputs[:2]
    index, wanted = index[valid.bool()].long(), min(int(mask.sum()), len(valid))
    inside = ((index >= 0) & (index < torch.tensor(mask.shape))).all()
    if len(index) != wanted or not inside or not mask[index.unbind(1)].all():
        return f"the valid indices are not {wanted} true elements of the mask"
    return "an index is drawn twice" if wanted and len(index.unique(dim=0)) < wanted else None


_LOGITS, _TAU, _HARD = Arg(0, "logits"), Arg(1, "tau", default=1.0), Arg(2, "hard", default=False)


def gumbel_softmax(dim: Arg) -> Randomness:
    def forward(draw: Draw) -> str | None:
        given, step = draw.arguments, resolution(draw.outputs[0].dtype)
        logits, y = (
            torch.atleast_1d(real(x.detach())).movedim(dim(given), -1) for x in (_LOGITS(given), draw.outputs[0])
        )
        usable = logits.amax(-1).isfinite()
        logits, y, tiny = logits[usable], y[usable], torch.finfo(draw.outputs[0].dtype).tiny
        right = ((y.sum(-1) - 1).abs() <= 8 * step + 1e-5) & (y >= -step).all(-1)
        if _HARD(given):
            right &= ((y - y.round()).abs() <= 2 * step).all(-1)
        if fault := first_fault(~right, y.sum(-1), "rows are not a distribution of the right kind, by their sum"):
            return fault
        if _HARD(given):
            coarse = step * (8 + float(logits.nan_to_num(neginf=0).abs().max())) if len(y) else 0.0
            return unfair_choice(logits.softmax(-1), y.argmax(-1), True, coarse * max(1, _TAU(given)))
        # The difference of two elements' Gumbel noise is logistic, and the softmax keeps it.
        (first, second), (a, b) = (x[:, : x.shape[1] // 2 * 2].reshape(-1, 2).unbind(1) for x in (logits, y))
        blur = 2 * step * (first.abs() + second.abs() + 16 + _TAU(given))
        low = _TAU(given) * ((a - tiny).clamp(min=0) / (b + tiny)).log() - first + second - blur
        high = _TAU(given) * ((a + tiny) / (b - tiny).clamp(min=0)).log() - first + second + blur
        # That law is symmetric. With the likelier element first, a wrong temperature shifts it.
        low, high = low.where(first > second, -high), high.where(first > second, -low)
        return not_uniform(low.sigmoid().nan_to_num(0.0), high.sigmoid().nan_to_num(1.0), step)

    def rebuild(given: Arguments, y: Tensor) -> Tensor:
        logits = _LOGITS(given)
        return ((logits - logits.detach()).nan_to_num() / _TAU(given) + y.log()).softmax(dim(given))

    def backward(draw: Draw) -> str | None:
        if not _HARD(draw.arguments):
            return follows_noise(rebuild)(draw)
        gradient, incoming = gradient_of(draw, _LOGITS(draw.arguments)), draw.grad_outputs[0]
        if gradient is None or incoming is None:
            return None
        # The soft sample is lost, but a softmax's gradient adds up to 0 whatever it was.
        sums, size = (real(x).sum(dim(draw.arguments)) for x in (gradient, incoming.abs() / _TAU(draw.arguments)))
        wrong = ~(sums.abs() <= 16 * resolution(gradient.dtype) * size + torch.finfo(gradient.dtype).tiny)
        return first_fault(wrong & size.isfinite(), sums, "rows of the gradient do not add up to 0")

    return Randomness(forward, backward)
