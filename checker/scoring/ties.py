"""The gradient of a maximum or a sort may go to any of several equal inputs."""

from collections.abc import Sequence

import torch

from checker.scoring.budget import ELEMENT_FACTOR
from checker.scoring.precision import precision_of


def equal_up_to_ties(sides: Sequence[tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]]) -> bool:
    """From (input, tested gradient, bench gradient): whether each distinct input value gets the same total."""
    complete = [(x, a, b) for x, a, b in sides if a is not None and b is not None and a.shape == b.shape == x.shape]
    if len(complete) < len(sides) or any(x.is_complex() for x, _, _ in complete):
        return False
    values, tested, bench = (
        torch.cat([side.double().flatten() for side in group]) for group in zip(*complete, strict=True)
    )
    distinct, groups = values.nan_to_num(torch.inf).unique(return_inverse=True)

    def totals(gradient: torch.Tensor) -> torch.Tensor:
        return gradient.new_zeros(len(distinct)).index_add_(0, groups, gradient)

    precision = precision_of(complete[0][1].dtype)
    # Roundings are independent, so they add up as squares.
    rounding = totals(precision.ulp(torch.maximum(tested.abs(), bench.abs())).square()).sqrt()
    return bool((totals(tested - bench).abs() <= ELEMENT_FACTOR * precision.slack * rounding).all())
