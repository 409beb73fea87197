"""Where the errors of a finding lie."""

import torch

from checker.records import ErrorPicture
from checker.scoring.blocks import as_matrix
from checker.scoring.evidence import Evidence


def draw_picture(evidence: Evidence) -> ErrorPicture:
    share = as_matrix(evidence.share)
    grid = torch.nn.functional.adaptive_max_pool2d(share[None], [min(size, 32) for size in share.shape])[0]
    return ErrorPicture(grid.tolist(), [int((share <= 1).sum()), int((share > 1).sum())])
