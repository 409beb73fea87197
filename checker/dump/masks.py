"""Masks fill with -inf, or with a finite number that stands for it."""

MASK_LEVEL = -9984.0  # BERT's -10000 in bfloat16, the mildest mask in common use


def is_masked(low: float | None, high: float | None) -> bool:
    """Whether a tensor with these extremes holds such a fill."""
    return low is not None and high is not None and low <= MASK_LEVEL and (low == high or low < -30 * abs(high))
