"""Under `vmap` a dump holds each operand's whole batch, but not which axes of the result its own axes are."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice, product

import torch

from bench_functions.api import Arguments, Reading, Recorded
from bench_functions.guesses import Guess

_MOST_AXES = 8  # the placements grow exponentially with them
_MOST_READINGS = 4  # each costs a run of the bench


def _placements(shape: Sequence[int], result: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The shapes of the result's rank that keep the axes in order. Plain broadcasting comes first."""
    for axes in reversed(list(combinations(range(len(result)), len(shape)))):
        sizes = dict(zip(axes, shape, strict=True))
        if all(size in (1, result[axis]) for axis, size in sizes.items()):
            yield tuple(sizes.get(axis, 1) for axis in range(len(result)))


def align_operands(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
    """An `Api.restore` for elementwise operators on two tensors."""
    operands = arguments.args
    if len(recorded) != 1 or len(operands) != 2 or not all(map(torch.is_tensor, operands)):
        return [Reading(arguments)]
    result, rank = recorded[0].shape, max(operand.ndim for operand in operands)
    padded = [(1,) * (rank - operand.ndim) + tuple(operand.shape) for operand in operands]
    if len(result) > _MOST_AXES or 0 in result or tuple(map(max, *padded)) == result:
        return [Reading(arguments)]
    pairs = product(*(_placements(operand.shape, result) for operand in operands))
    note = "the operands' axes are placed as the output's shape suggests, as under vmap"
    fitting = islice((shapes for shapes in pairs if tuple(map(max, *shapes)) == result), _MOST_READINGS)
    return [
        Reading(Arguments([x.reshape(shape) for x, shape in zip(operands, shapes, strict=True)]), note, Guess(rank))
        for rank, shapes in enumerate(fitting)
    ] or [Reading(arguments)]
