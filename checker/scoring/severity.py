"""Tells precision that is evenly lower, which is a warning, from a part of the output that is plainly wrong."""

import torch
from torch.nn import functional

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.scoring.blocks import blocks, finite_magnitude
from checker.scoring.floors import Floors

GROSS_ERROR = 0.1  # of an element's own size, or of its row's RMS if that is larger
_UNRELATED = 0.25  # of an element's own size
_FEW, _FAR_OVER = 0.01, 4  # a product in lower precision is over its limits nearly everywhere
_CHANCE = 1e-4
_LOST_RUN = 8  # so many unrelated neighbours are a lost or stale piece, however small beside the rest


def is_gross(tested: torch.Tensor, floors: Floors, shares: torch.Tensor) -> bool:
    """Of matrices. The errors of an update count against that update."""
    bench, before, terms = floors.bench, floors.before, floors.sensitivity
    density = sum(int((shares[block] > 1).count_nonzero()) for block in blocks(bench)) / shares.numel()
    # A sum that is right everywhere else has lost terms in a tile whose errors stand side by side.
    tile_stands_out = floors.expected.kind is Kind.SUMMING and density**_LOST_RUN * shares.numel() < _CHANCE
    for block in blocks(bench):
        wrong = shares[block] > 1
        if not wrong.any():
            continue
        error = (widened(tested[block]) - bench[block]).abs()
        size = finite_magnitude(widened(bench[block]) if before is None else bench[block] - widened(before[block]))
        scale = size.square().mean(1, keepdim=True).sqrt()
        if terms is not None and before is None:  # a row that cancels whole has no scale of its own
            scale = scale.maximum(GROSS_ERROR * terms[block].square().mean(1, keepdim=True).sqrt())
        if (wrong & (error > GROSS_ERROR * size.maximum(scale))).any():
            return True
        if floors.expected.product and density < _FEW and shares[block].amax() > _FAR_OVER:  # a lost partial sum
            return True
        lost = wrong if tile_stands_out else wrong & (error > _UNRELATED * size)
        if _has_run(lost) or _has_run(lost.T):
            return True
    return False


def _has_run(flags: torch.Tensor) -> bool:
    if flags.shape[1] < _LOST_RUN:
        return False
    return bool((functional.avg_pool1d(flags.float()[None], _LOST_RUN, 1) > 1 - 0.5 / _LOST_RUN).any())
