"""What real tensors have and evenly drawn ones lack: padding, rows without signal, outlier channels, infinities."""

import math

import torch

from checker.dump.masks import is_masked

_LEAST_ROWS = 4  # so that most rows stay as they are
_QUIET = 1e-3  # of the other rows: its variance is then near a norm's epsilon


def with_odd_rows(x: torch.Tensor) -> torch.Tensor | None:
    """With a row of zeros, a quiet row and an outlier channel, in the same range and with about the same norm."""
    if x.dim() < 2 or x.itemsize < 2 or not x.numel() or x.numel() // x.shape[-1] < _LEAST_ROWS:
        return None
    rows = x.reshape(-1, x.shape[-1]).to(torch.promote_types(x.dtype, torch.float32), copy=True)
    low, high = (extreme.item() for extreme in rows.aminmax())
    norm, peak = rows.norm().item(), max(-low, high)
    # Otherwise the range excludes 0, or the norm says that nearly every element is at an extreme.
    if not (low <= 0 <= high and 0 < norm < 0.7 * peak * math.sqrt(x.numel())):
        return None
    outlier = min(peak, norm / math.sqrt(2 * len(rows)))  # the channel takes up to half of the squared norm
    rows *= math.sqrt(1 - len(rows) * (outlier / norm) ** 2)
    rows[:, rows.shape[1] // 3] = math.copysign(outlier, high + low)
    rows[len(rows) // 2] *= _QUIET
    rows[-1] = 0
    return rows.to(x.dtype).reshape(x.shape)


def fill_of(x: torch.Tensor) -> float | None:
    """The value that marks the masked elements of scores or of an additive mask."""
    if not x.is_floating_point() or x.itemsize < 2 or x.dim() < 2 or x.shape[-1] < 2 or not x.numel():
        return None
    low, high = (extreme.item() for extreme in x.aminmax())
    return low if low < high and is_masked(low, high) else None


def padding_first(x: torch.Tensor, fill: float) -> torch.Tensor:
    """The order of each row that puts its masked elements on the left, and so keeps the statistics."""
    return (x != fill).argsort(dim=-1, stable=True)


def with_masked_row(x: torch.Tensor, fill: float) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]).clone()
    rows[0] = fill
    return rows.reshape(x.shape)


def with_infinities(x: torch.Tensor) -> torch.Tensor | None:
    """A NaN hides them from Max and Min, and mostly comes from an overflow that left some."""
    if not x.is_floating_point() or not x.isnan().any():
        return None
    flat = x.clone(memory_format=torch.contiguous_format).view(-1)
    free = flat.isfinite().nonzero().flatten()
    if len(free) < 3:
        return None
    flat[free[0]], flat[free[-1]] = math.inf, -math.inf
    return flat.view(x.shape)
