"""RMSNorm, rotary embedding, SwiGLU and AdamW."""

import numpy as np

from tests.rig.kernels.elementwise import sigmoid, silu_slope
from tests.rig.signatures import kernel

HALVES, INTERLEAVED = 0, 1


def summed_to(shape, x):
    """Undoes broadcasting."""
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


@kernel("RmsNorm", "tensor tensor double out out")
def rms_norm(x, gain, epsilon):
    scale = (np.square(x).mean(tuple(range(-gain.ndim, 0)), keepdims=True) + epsilon) ** -0.5
    return x * scale * gain, scale


@kernel("AddRmsNorm", "tensor tensor tensor double out out out")
def add_rms_norm(x, residual, gain, epsilon):
    return *rms_norm(x + residual, gain, epsilon), x + residual


@kernel("RmsNormGrad", "tensor tensor tensor tensor out out")
def rms_norm_gradient(dy, x, scale, gain):
    unit = x * scale
    along = (dy * gain * unit).mean(tuple(range(-gain.ndim, 0)), keepdims=True)
    return scale * (dy * gain - unit * along), summed_to(gain.shape, dy * unit)


def _quarter_turn(width, mode):
    """The matrix that turns each pair of features by a right angle."""
    turn = np.array([[0, 1], [-1, 0]])
    return {HALVES: np.kron(turn, np.eye(width // 2)), INTERLEAVED: np.kron(np.eye(width // 2), turn)}[mode]


@kernel("RotaryPositionEmbedding", "tensor tensor tensor int out")
@kernel("RotaryPositionEmbeddingV2", "tensor tensor tensor int tensor out")
def rotary(x, cos, sin, mode, matrix=None):
    return x * cos + x @ (_quarter_turn(x.shape[-1], mode) if matrix is None else matrix) * sin


@kernel("RotaryPositionEmbeddingGrad", "tensor tensor tensor tensor int out out out")
def rotary_gradient(dy, cos, sin, x, mode):
    turn = _quarter_turn(dy.shape[-1], mode)
    dx = dy * cos + (dy * sin) @ turn.T
    return dx if x is None else (dx, summed_to(cos.shape, dy * x), summed_to(sin.shape, dy * (x @ turn)))


@kernel("SwiGlu", "tensor int out")
def swiglu(x, axis):
    gate, value = np.split(x, 2, axis)
    return gate * sigmoid(gate) * value


@kernel("SwiGluGrad", "tensor tensor int out")
def swiglu_gradient(dy, x, axis):
    gate, value = np.split(x, 2, axis)
    return np.concatenate([dy * value * silu_slope(gate), dy * gate * sigmoid(gate)], axis)


@kernel("ApplyAdamWV2", "inout inout inout inout tensor tensor float float float float float bool bool")
def adamw(weight, mean, square, peak, gradient, steps_before, rate, beta1, beta2, decay, epsilon, amsgrad, maximize):
    gradient, step = -gradient if maximize else gradient, steps_before.item() + 1
    mean, square = mean + (1 - beta1) * (gradient - mean), square + (1 - beta2) * (gradient**2 - square)
    peak = np.maximum(peak, square) if amsgrad else None
    spread = np.sqrt((peak if amsgrad else square) / (1 - beta2**step))
    return weight - rate * (decay * weight + mean / (1 - beta1**step) / (spread + epsilon)), mean, square, peak
