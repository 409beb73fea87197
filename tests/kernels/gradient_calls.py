"""A call of each gradient kernel, with what torch's autograd gives for it."""

import torch
from torch.nn import functional

from bench_functions.api import Arguments

GENERATOR = torch.Generator().manual_seed(0)


def random(*shape):
    return torch.randn(shape, generator=GENERATOR, dtype=torch.float64)


X, CHANNELS, COLUMNS = random(2, 4, 6, 6), random(4), random(6)
FILTER, LABELS = random(3, 4, 3, 3), torch.tensor([1, 0, 3, 1, -100, 2])
ROWS, TARGET = random(6, 4), random(2, 4, 6, 6).sigmoid()
HEADS = [random(1, 2, 16, 8) for _ in range(3)]


def saved(x, axes, epsilon=1e-5):
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return mean, variance, (variance + epsilon).rsqrt()


MEAN, VARIANCE, RSTD = saved(X, -1)
GROUP_MEAN, _, GROUP_RSTD = saved(X.reshape(2, 2, -1), -1)
BATCH_MEAN, BATCH_VARIANCE, _ = (x.flatten() for x in saved(X, (0, 2, 3)))
AXES = {"begin_norm_axis": -1, "begin_params_axis": -1}
LAYER_NORM = lambda x, gamma, beta: functional.layer_norm(x, (6,), gamma, beta), [X, COLUMNS, COLUMNS]
ATTENTION = {"head_num": 2, "input_layout": "BNSD", "scale_value": 8**-0.5, "keep_prob": 1.0}
ATTENTION |= {"pre_tokens": 2**31 - 1, "next_tokens": 2**31 - 1, "inner_precise": 0, "sparse_mode": 0}
ROW_STATISTICS = [torch.ones(1, 2, 16, 8, dtype=torch.float64)] * 2
MASK, INDEX = (X > 0).double(), torch.tensor([[0, 0], [3, 1]])
BOTH = {"grad_x": True, "grad_y": True}
WINDOW = {"kernel_size": (3, 3), "strides": (2, 2), "pad_mode": "valid", "data_format": "NCHW"}
NO_MASKS = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)

# The forward function and its inputs, the kernel's arguments from the gradient and the result, and its attributes.
CASES = {
    "SiLUGrad": (functional.silu, [X], lambda dy, y: [dy, X]),
    "FastGeLUGrad": (lambda x: x * torch.sigmoid(1.702 * x), [X], lambda dy, y: [dy, X]),
    "GeLUGrad": (lambda x: functional.gelu(x, approximate="tanh"), [X], lambda dy, y: [dy, X, y]),
    "HSigmoidGrad": (lambda x: functional.relu6(x + 3) / 6, [X], lambda dy, y: [dy, X]),
    "HSwishGrad": (functional.hardswish, [X], lambda dy, y: [dy, X]),
    "SoftplusGrad": (functional.softplus, [X], lambda dy, y: [dy, X]),
    "ReluGrad": (torch.relu, [X], lambda dy, y: [dy, y]),
    "ReLU6Grad": (functional.relu6, [X * 4], lambda dy, y: [dy, X * 4]),
    "AbsGrad": (torch.abs, [X], lambda dy, y: [X, dy]),
    "ACosGrad": (torch.acos, [TARGET], lambda dy, y: [TARGET, dy]),
    "AsinGrad": (torch.asin, [TARGET], lambda dy, y: [TARGET, dy]),
    "AtanGrad": (torch.atan, [X], lambda dy, y: [X, dy]),
    "InvGrad": (torch.reciprocal, [X], lambda dy, y: [y, dy]),
    "DropoutGrad": (lambda x: x * MASK / 0.75, [X], lambda dy, y: [dy, MASK], {"keep_prob": 0.75}),
    "PReLUGrad": (functional.prelu, [X, CHANNELS], lambda dy, y: [dy, X, CHANNELS]),
    "MaximumGrad": (torch.maximum, [X, COLUMNS], lambda dy, y: [X, COLUMNS, dy], BOTH),
    "MinimumGrad": (torch.minimum, [X, COLUMNS], lambda dy, y: [X, COLUMNS, dy], BOTH),
    "BiasAddGrad": (lambda bias: X + bias[:, None, None], [CHANNELS], lambda dy, y: [dy], {"data_format": "NCHW"}),
    "Conv2DBackpropFilter": (
        lambda weight: functional.conv2d(X, weight, None, 2, 1),
        [FILTER],
        lambda dy, y: [dy, X, (3, 4, 3, 3)],
        {"out_channel": 3, "kernel_size": (3, 3), "pad_mode": "pad", "pad": (1, 1, 1, 1), "stride": (1, 1, 2, 2)}
        | {"dilation": (1, 1, 1, 1), "group": 1, "data_format": "NCHW"},
    ),
    "AvgPoolGrad": (lambda x: functional.avg_pool2d(x, 3, 2), [X], lambda dy, y: [X, y, dy], WINDOW),
    "MaxPoolGrad": (lambda x: functional.max_pool2d(x, 3, 2), [X], lambda dy, y: [X, y, dy], WINDOW),
    "MaxPool3DGradWithArgmax": (
        lambda x: functional.max_pool3d(x, 2, 1),
        [X[None]],
        lambda dy, y: [X[None], dy, functional.max_pool3d_with_indices(X[None], 2, 1)[1]],
        {"ksize": (2, 2, 2), "strides": (1, 1, 1), "pads": (0, 0, 0), "dilation": (1, 1, 1), "ceil_mode": False},
    ),
    "AdaptiveAvgPool2DGrad": (lambda x: functional.adaptive_avg_pool2d(x, 4), [X], lambda dy, y: [dy, (2, 4, 6, 6)]),
    "ResizeBilinearGrad": (
        lambda x: functional.interpolate(x, 9, mode="bilinear"),
        [X],
        lambda dy, y: [dy, X],
        {"align_corners": False, "half_pixel_centers": True},
    ),
    "ResizeNearestNeighborV2Grad": (
        lambda x: functional.interpolate(x, 9),
        [X],
        lambda dy, y: [dy, (6, 6)],
        {"align_corners": False, "half_pixel_centers": False},
    ),
    "StridedSliceGrad": (lambda x: x[1:5:2, :3], [ROWS], lambda dy, y: [dy, (6, 4), (1, 0), (5, 3), (2, 1)], NO_MASKS),
    "GatherDGradV2": (lambda x: x.gather(1, INDEX), [ROWS], lambda dy, y: [ROWS, 1, INDEX, dy]),
    "L2NormalizeGrad": (functional.normalize, [X], lambda dy, y: [X, y, dy], {"axis": 1, "epsilon": 1e-4}),
    "KLDivLossGrad": (
        lambda x: functional.kl_div(x, TARGET, reduction="sum"),
        [X],
        lambda dy, y: [dy, X, TARGET],
        {"reduction": "sum"},
    ),
    "SmoothL1LossGrad": (
        lambda x: functional.smooth_l1_loss(x, TARGET, beta=0.5),
        [X],
        lambda dy, y: [X, TARGET, dy],
        {"beta": 0.5, "reduction": "mean"},
    ),
    "BinaryCrossEntropyGrad": (
        lambda x: functional.binary_cross_entropy(x, MASK),
        [TARGET],
        lambda dy, y: [TARGET, MASK, dy, None],
        {"reduction": "mean"},
    ),
    "MishGradExt": (functional.mish, [X], lambda dy, y: [dy, X]),
    "GeluGradExt": (functional.gelu, [X], lambda dy, y: [dy, X, "none"]),
    "SoftplusGradExt": (lambda x: functional.softplus(x, 2, 3), [X], lambda dy, y: [dy, X, 2, 3]),
    "HardtanhGrad": (lambda x: functional.hardtanh(x, -1, 0.5), [X], lambda dy, y: [dy, X, -1, 0.5]),
    "LeakyReLUGradExt": (lambda x: functional.leaky_relu(x, 0.2), [X], lambda dy, y: [dy, X, 0.2, False]),
    "EluGrad": (functional.elu, [X], lambda dy, y: [dy, y]),
    "SigmoidGrad": (torch.sigmoid, [X], lambda dy, y: [y, dy]),
    "TanhGrad": (torch.tanh, [X], lambda dy, y: [y, dy]),
    "SqrtGrad": (torch.sqrt, [TARGET], lambda dy, y: [y, dy]),
    "RsqrtGrad": (torch.rsqrt, [TARGET], lambda dy, y: [y, dy]),
    "ReciprocalGrad": (torch.reciprocal, [X], lambda dy, y: [y, dy]),
    "SwigluGrad": (lambda x: functional.silu(x[..., :3]) * x[..., 3:], [X], lambda dy, y: [dy, X, -1]),
    "SoftmaxBackward": (lambda x: x.softmax(1), [X], lambda dy, y: [dy, y, 1]),
    "LogSoftmaxGrad": (lambda x: x.log_softmax(1), [X], lambda dy, y: [y, dy], {"axis": 1}),
    "MSELossGradExt": (lambda x: functional.mse_loss(x, TARGET), [X], lambda dy, y: [dy, X, TARGET, "mean"]),
    "NLLLossGrad": (
        lambda x: functional.nll_loss(x, LABELS, CHANNELS),
        [ROWS],
        lambda dy, y: [ROWS, dy, LABELS, CHANNELS, CHANNELS[LABELS[LABELS >= 0]].sum()],
        {"reduction": "mean", "ignore_index": -100},
    ),
    "EmbeddingDenseBackward": (
        lambda weight: functional.embedding(LABELS[:4], weight, 3),
        [ROWS],
        lambda dy, y: [dy, LABELS[:4], 6, 3, False],
    ),
    "ConvolutionGrad": (
        lambda x, weight, bias: functional.conv2d(x, weight, bias, 2, 1),
        [X, FILTER, CHANNELS[:3]],
        lambda dy, y: [dy, X, FILTER, None, (2, 2), (1, 1), (1, 1), False, (0, 0), 1, (1, 1, 1)],
    ),
    "AvgPool2DGrad": (
        lambda x: functional.avg_pool2d(x, 3, 2, 1),
        [X],
        lambda dy, y: [dy, X, (3, 3), (2, 2), (1, 1), False, True, None],
    ),
    "AdaptiveAvgPool2DGradExt": (lambda x: functional.adaptive_avg_pool2d(x, 4), [X], lambda dy, y: [dy, X]),
    "LayerNormGrad": (*LAYER_NORM, lambda dy, y: [X, dy, VARIANCE, MEAN, COLUMNS], AXES | {"epsilon": 1e-5}),
    "LayerNormGradV3": (*LAYER_NORM, lambda dy, y: [X, dy, RSTD, MEAN, COLUMNS], AXES),
    "LayerNormGradExt": (*LAYER_NORM, lambda dy, y: [dy, X, (6,), MEAN, RSTD, COLUMNS, COLUMNS, (1, 1, 1)]),
    "RmsNormGrad": (
        lambda x, gamma: functional.rms_norm(x, (6,), gamma, 1e-5),
        [X, COLUMNS],
        lambda dy, y: [dy, X, (X.square().mean(-1, keepdim=True) + 1e-5).rsqrt(), COLUMNS],
    ),
    "GroupNormGrad": (
        lambda x, gamma, beta: functional.group_norm(x, 2, gamma, beta),
        [X, CHANNELS, CHANNELS],
        lambda dy, y: [dy, X, GROUP_MEAN[..., 0], GROUP_RSTD[..., 0], CHANNELS, 2, True, True, True],
    ),
    "BatchNormGrad": (
        lambda x, gamma, beta: functional.batch_norm(x, BATCH_MEAN, BATCH_VARIANCE, gamma, beta),
        [X, CHANNELS, CHANNELS],
        lambda dy, y: [dy, X, CHANNELS, BATCH_MEAN, BATCH_VARIANCE, CHANNELS],
        {"is_training": False, "epsilon": 1e-5, "data_format": "NCHW"},
    ),
    "RotaryPositionEmbeddingGrad": (
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin,
        HEADS,
        lambda dy, y: [dy, *HEADS[1:], HEADS[0], 0],
    ),
    "FlashAttentionScoreGrad": (
        functional.scaled_dot_product_attention,
        HEADS,
        lambda dy, y: [*HEADS, dy, *[None] * 4, *ROW_STATISTICS, None, y, None, None, None],
        ATTENTION,
    ),
}


def call_and_gradients(name):
    forward, inputs, arguments, *attributes = CASES[name]
    leaves = [x.clone().requires_grad_() for x in inputs]
    y = forward(*leaves)
    dy = random(*y.shape)
    return Arguments(arguments(dy, y.detach()), dict(*attributes)), list(torch.autograd.grad(y, leaves, dy))


def _optimizer_calls():
    def state(count):
        return [random(8).abs() + 1 for _ in range(count)]

    def numbers(*values):
        return [torch.tensor(value) for value in values]

    gradient, powers = random(8), numbers(0.9, 0.99)
    arguments = {
        "ApplyAdaMax": [*state(3), *numbers(0.9, 0.1, 0.9, 0.99, 1e-8), gradient],
        "ApplyAdadelta": [*state(3), *numbers(0.1, 0.9, 1e-6), gradient],
        "ApplyAdamWithAmsgradV2": [*state(4), *powers, *numbers(0.1, 0.9, 0.99, 1e-8), gradient],
        "ApplyCenteredRMSProp": [random(8), random(8) / 9, *state(2), gradient, *numbers(0.1, 0.9, 0.5, 1e-6)],
        "ApplyFtrl": [*state(3), gradient, *numbers(0.1, 0.01, 0.01, -0.5)],
        "ApplyProximalAdagrad": [*state(2), *numbers(0.1, 0.01, 0.01), gradient],
        "ApplyRMSProp": [*state(3), *numbers(0.1), gradient, 0.9, 0.5, 1e-6],
    }
    return {name: Arguments(args) for name, args in arguments.items()}


def kernel_calls():
    """By dumped name and in single precision, for the tests that walk the catalogue."""
    calls = {name: call_and_gradients(name)[0] for name in CASES} | _optimizer_calls()
    calls["ApplyAdagradV2"] = Arguments([COLUMNS, COLUMNS.abs(), torch.tensor(0.1), COLUMNS.cos()], {"epsilon": 1e-6})
    calls["ResizeNearestNeighborV2"] = Arguments([X, (9, 9)], {"align_corners": False, "half_pixel_centers": False})
    return {
        f"Primitive.{name}": [call.with_tensors([x.float() if x.is_floating_point() else x for x in call.tensors])]
        for name, call in calls.items()
    }
