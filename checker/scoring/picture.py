"""Where the errors of a finding lie, and how large they are."""

import math

import torch

from checker.records import SHARE_EDGES, ErrorPicture
from checker.scoring.blocks import blocks
from checker.scoring.evidence import Evidence

GRID = (20, 48)


def draw_picture(evidence: Evidence) -> ErrorPicture:
    width = next((size for size in reversed(evidence.share.shape) if size > 1), 1)
    share, tested, bench = (tensor.reshape(-1, width) for tensor in (evidence.share, evidence.tested, evidence.bench))
    edges = torch.tensor(SHARE_EDGES)
    histogram = torch.zeros(len(edges) + 2, dtype=torch.int64)
    cells = [min(size, most) for size, most in zip(share.shape, GRID, strict=True)]
    grid = torch.zeros(cells)
    for rows, columns in blocks(share):
        # An exact result has no limit, so any error in it is infinitely over: that is not a NaN.
        piece = share[rows, columns].nan_to_num(math.inf).clamp_max(4 * SHARE_EDGES[-1])
        special = (piece > 1) & ~(_finite(tested[rows, columns]) & _finite(bench[rows, columns]))
        bins = torch.bucketize(piece, edges).masked_fill_(special, len(edges) + 1)
        histogram += bins.flatten().bincount(minlength=len(histogram))
        down = torch.arange(rows.start, rows.start + piece.shape[0]) * cells[0] // share.shape[0]
        across = torch.arange(columns.start, columns.start + piece.shape[1]) * cells[1] // share.shape[1]
        cell = (down[:, None] * cells[1] + across).flatten()
        grid.view(-1).scatter_reduce_(0, cell, piece.masked_fill_(special, math.inf).flatten(), "amax")
    return ErrorPicture(grid.tolist(), histogram.tolist())


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.float() if tensor.dtype.itemsize == 1 else tensor).isfinite()
