"""Products by group. Only groups along the summed axis compute, since CANN wants a certain layout for them."""

import numpy as np

from tests.rig.signatures import kernel

ALONG_THE_SUM = 2


@kernel("GroupedMatmulV4", "raws tensors - - - - - - tensor - - - - int int - raws - -")
@kernel("GroupedMatmulV5", "raws tensors - - - - - - tensor - - - - int int - - raws - -")
def grouped_product(lefts, rights, groups, group_type, groups_are_sizes, outputs):
    if group_type != ALONG_THE_SUM:
        return
    if lefts[0].strides[0] != 1:
        raise ValueError("x must be transposed")
    ends = (groups.cumsum() if groups_are_sizes else groups)[:-1]
    pairs = zip(np.split(lefts[0].values(), ends, 1), np.split(rights[0], ends), strict=True)
    outputs[0].assign(np.stack([left @ right for left, right in pairs]))
