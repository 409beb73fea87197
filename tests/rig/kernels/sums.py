"""Products, reductions, softmax and the loss."""

import numpy as np

from tests.rig.signatures import kernel

NO_REDUCTION, MEAN = 0, 1


def _axes(x, dims):
    return dims if dims and x.ndim else None


kernel("Matmul Mm BatchMatMul MatmulWeightNz", "tensor tensor out -", np.matmul)
kernel("Addmm", "tensor tensor tensor scalar scalar out -", lambda c, a, b, beta, alpha: beta * c + alpha * (a @ b))
kernel("ReduceSum", "tensor array - - out", lambda x, dims: x.sum(_axes(x, dims)))
kernel("Mean", "tensor array - - out", lambda x, dims: x.mean(_axes(x, dims)))
kernel("All", "tensor array - out", lambda x, dims: x.all(_axes(x, dims)))
kernel("Any", "tensor array - out", lambda x, dims: x.any(_axes(x, dims)))
kernel("Equal", "tensor tensor out", np.array_equal)  # torch's own checks of values branch on it
kernel("Max", "tensor out", np.max)
kernel("Min", "tensor out", np.min)
kernel("Aminmax", "tensor array - out out", lambda x, dims: (x.min(_axes(x, dims)), x.max(_axes(x, dims))))


@kernel("LinalgVectorNorm", "tensor scalar array - - out")
def vector_norm(x, order, dims):
    axes, sizes = _axes(x, dims), np.abs(x)
    if np.isinf(order):
        return sizes.max(axes) if order > 0 else sizes.min(axes)
    return (sizes**order).sum(axes) ** (1 / order) if order else (x != 0).sum(axes)


@kernel("UnfoldGrad", "tensor array int int int out")
def add_windows(windows, shape, axis, size, step):
    shape = shape or (1,)
    total = np.zeros(shape, windows.dtype)
    windows = windows.reshape(*shape[: axis % len(shape)], -1, *shape[axis % len(shape) + 1 :], size)
    for offset in range(size):
        along = np.moveaxis(windows[..., offset], axis, 0)
        np.moveaxis(total, axis, 0)[offset::step][: len(along)] += along
    return total


@kernel("LogSoftmax", "tensor int out")
def log_softmax(x, axis):
    lowered = x - x.max(axis, keepdims=True, initial=-np.inf)
    return lowered - np.log(np.exp(lowered).sum(axis, keepdims=True))


@kernel("SoftmaxBackward", "tensor tensor int out")
def softmax_gradient(dy, y, axis):
    return y * (dy - (dy * y).sum(axis, keepdims=True))


kernel("Softmax", "tensor int out", lambda x, axis: np.exp(log_softmax(x, axis)))
kernel("LogSoftmaxBackward", "tensor tensor int out", lambda dy, y, at: dy - np.exp(y) * dy.sum(at, keepdims=True))


def _picks(x, labels, weights, ignored):
    """Like x: each sample's weight at its label, and zero elsewhere."""
    labels = labels[..., None]
    return ((labels == np.arange(x.shape[-1])) & (labels != ignored)) * weights


@kernel("NLLLoss", "tensor tensor tensor int int out out")
def likelihood_loss(x, labels, weights, reduction, ignored):
    picks = _picks(x, labels, weights, ignored)
    losses = -np.where(picks != 0, picks * x, 0).sum(-1)
    if reduction == NO_REDUCTION:
        return losses, 0
    return losses.sum() / (picks.sum() if reduction == MEAN else 1), picks.sum()


@kernel("NLLLossBackward", "tensor tensor tensor tensor int int tensor out")
def likelihood_gradient(dy, x, labels, weights, reduction, ignored, total):
    return -dy[..., None] * _picks(x, labels, weights, ignored) / (total if reduction == MEAN else 1)
