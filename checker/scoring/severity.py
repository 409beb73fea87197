"""Tells precision that is evenly lower, which is a warning, from a part of the output that is plainly wrong."""

import torch
from torch.nn import functional

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.scoring.blocks import as_matrix, blocks, finite_magnitude, peak
from checker.scoring.causes import Cause
from checker.scoring.evidence import Evidence
from checker.scoring.floors import Floors
from checker.scoring.masks import without_fill
from checker.scoring.precision import precision_of

GROSS_ERROR = 0.1  # of an element's own size, or of its row's RMS if that is larger
_UNRELATED = 0.25  # of an element's own size
_FEW, _FAR_OVER = 0.01, 4  # a product in lower precision is over its limits nearly everywhere
_CHANCE = 1e-4
_LOST_RUN = 8  # so many unrelated neighbours are a lost or stale piece, however small beside the rest
# The errors of lower precision thin out from the limit upwards. Those of a fault leave a gap around it.
_WRONG_FOR_EACH_NEAR = 8
_FAR_OVER_ALONE = 16  # for fewer elements than show such a gap
_PEERS_FOR_EACH, _FEWEST_PEERS = 4, 32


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


def is_fault(evidence: Evidence, cause: Cause | None) -> bool:
    """Whether errors that are small in size still cannot come from lower precision."""
    return cause.is_fault if cause else _stand_apart(evidence)


def _stand_apart(evidence: Evidence) -> bool:
    """Some elements are far over their limits, while most others of their size are well within."""
    shares, bench = as_matrix(evidence.share), as_matrix(evidence.bench)
    wrong = sum(int((shares[block] > 1).count_nonzero()) for block in blocks(bench))
    near = sum(int((shares[block] > 0.5).count_nonzero()) for block in blocks(bench)) - wrong
    if not wrong or near * _WRONG_FOR_EACH_NEAR > wrong or wrong * _PEERS_FOR_EACH > bench.numel():
        return False
    if wrong < _WRONG_FOR_EACH_NEAR and shares.amax() < _FAR_OVER_ALONE:
        return False
    tested = as_matrix(evidence.tested)
    seen, expected = (
        torch.cat([widened(side[block])[shares[block] > 1] for block in blocks(bench)]) for side in (tested, bench)
    )
    rounding = precision_of(tested.dtype).eps * max((peak(without_fill(x)) for x in evidence.operands), default=0.0)
    if (seen - expected).abs().median() <= rounding:  # only these elements may cancel, as in a remainder
        return False
    size = expected.abs().median()
    peers = sum(int((widened(bench[block]).abs() >= size).count_nonzero()) for block in blocks(bench))
    return peers >= max(wrong * _PEERS_FOR_EACH, _FEWEST_PEERS)
