"""The gradient of a maximum or a sort may go to any of several equal inputs that compete for one output."""

from collections.abc import Sequence

import numpy as np
import torch

from checker.scoring.budget import ELEMENT_FACTOR
from checker.scoring.precision import precision_of


def contests(shape: Sequence[int], picks: Sequence[torch.Tensor]) -> torch.Tensor:
    """A number for each input element, which it shares with those that compete with it: its row, or its window.

    Each of `picks` holds, for every output, the flat index of one element that can win it. Together they must
    reach the first and the last such element.
    """
    places = [np.unravel_index(pick.reshape(-1).long().numpy(), tuple(shape) or (1,)) for pick in picks]
    numbers = torch.zeros((), dtype=torch.int64)
    for axis, size in enumerate(shape):
        along = torch.from_numpy(np.stack([place[axis] for place in places]))
        first, last = along.amin(0), along.amax(0)
        # A contest begins where an output's span begins and no earlier span reaches.
        reach = torch.full((size,), -1).scatter_reduce_(0, first, last, "amax")
        earlier = torch.cat([torch.tensor([-1]), reach.cummax(0).values[:-1]])
        begins = (reach >= 0) & (earlier < torch.arange(size))
        numbers = numbers[..., None] * size + (begins.cumsum(0) - 1).clamp_min(0)
    return numbers


def equal_up_to_ties(
    sides: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor]], contest: Sequence[torch.Tensor]
) -> bool:
    """From (input, tested gradient, bench gradient): whether each value gets the same total in each contest."""
    values, tested, bench = (torch.cat([x.double().flatten() for x in group]) for group in zip(*sides, strict=True))
    ranks = values.nan_to_num(torch.inf).unique(return_inverse=True)[1]
    numbers = torch.cat([each.flatten() for each in contest])
    distinct, groups = (numbers * len(values) + ranks).unique(return_inverse=True)

    def totals(gradient: torch.Tensor) -> torch.Tensor:
        return gradient.new_zeros(len(distinct)).index_add_(0, groups, gradient)

    precision = precision_of(sides[0][1].dtype)
    # Roundings are independent, so they add up as squares.
    rounding = totals(precision.ulp(torch.maximum(tested.abs(), bench.abs())).square()).sqrt()
    return bool((totals(tested - bench).abs() <= ELEMENT_FACTOR * precision.slack * rounding).all())
