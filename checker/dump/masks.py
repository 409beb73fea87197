"""Masks fill with -inf, or with a finite number that stands for it."""

MASK_LEVEL = -9984.0  # BERT's -10000 in bfloat16, the mildest mask in common use
_FAR_BELOW = 30  # times the largest value; real values that are large are so on both sides of 0


def is_masked(low: float | None, high: float | None) -> bool:
    """Whether a tensor with these extremes holds such a fill."""
    return low is not None and high is not None and low <= MASK_LEVEL and (low == high or low < -_FAR_BELOW * abs(high))
