"""Random numbers. The framework passes a seed and its place in the stream, and advances that itself."""

import numpy as np

from tests.rig.signatures import kernel


@kernel("InplaceUniform", "inout double double int int")
def uniform(x, low, high, seed, offset):
    return np.random.default_rng([seed % 2**64, offset]).uniform(low, high, x.shape)
