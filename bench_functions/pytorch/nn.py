"""What the functions of `torch.nn.functional` mean, by bare name."""

from functools import partial

import torch
from torch.nn import functional

from bench_functions import canonical, constraints
from bench_functions.api import Kind, Table
from bench_functions.arguments import INPUT, TARGET, Arg
from bench_functions.constraints import all_of, class_targets, indices_in_range, probabilities, signs, size_along
from bench_functions.pytorch.rows import rows

_rows = partial(rows, (functional, torch))
exact = partial(_rows, kind=Kind.EXACT)
pointwise = partial(_rows, kind=Kind.POINTWISE)
rowwise = partial(_rows, kind=Kind.ROWWISE, composite=True)
summing = partial(_rows, kind=Kind.SUMMING, composite=True)

_PRODUCTS = """bilinear conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d linear"""
_POOLS = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d lp_pool1d
    lp_pool2d lp_pool3d"""
_LOSSES = """huber_loss l1_loss mse_loss multilabel_soft_margin_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
    binary_cross_entropy_with_logits triplet_margin_loss triplet_margin_with_distance_loss"""
_CLASSES = class_targets(ignore_index=Arg(4, "ignore_index", default=-100))

FACTS: Table = {
    **exact("channel_shuffle hardshrink hardtanh pixel_shuffle pixel_unshuffle relu relu6 threshold"),
    **exact("pad unfold", gradient=Kind.SUMMING),
    **exact("one_hot", constrain=constraints.non_negative(Arg(0, "tensor"))),
    **exact("embedding", gradient=Kind.SUMMING, constrain=indices_in_range(INPUT, size_along(0, Arg(1, "weight")))),
    **pointwise("celu elu gelu glu leaky_relu logsigmoid mish prelu selu sigmoid silu softsign tanh"),
    **pointwise("hardsigmoid hardswish softplus softshrink tanhshrink"),
    **pointwise("softmax softmin", gradient=Kind.ROWWISE, composite=True),
    **rowwise("group_norm layer_norm local_response_norm log_softmax normalize rms_norm"),
    **rowwise("batch_norm", mutates=True, constrain=constraints.non_negative(Arg(2, "running_var"))),
    **rowwise("instance_norm", mutates=True, constrain=constraints.non_negative(Arg(2, "running_var"))),
    **summing(_PRODUCTS, autocast=True),
    **summing(_POOLS),
    **summing(_LOSSES),
    **summing("affine_grid cosine_similarity fold pairwise_distance pdist"),
    **summing("grid_sample interpolate upsample upsample_bilinear upsample_nearest"),
    **summing("cross_entropy nll_loss", constrain=_CLASSES),
    **summing("multi_margin_loss", constrain=class_targets()),
    **summing("binary_cross_entropy", constrain=all_of(probabilities(), probabilities(TARGET))),
    **summing("kl_div"),
    **summing("gaussian_nll_loss", constrain=constraints.non_negative(Arg(2, "var"))),
    **summing("hinge_embedding_loss", constrain=signs(TARGET)),
    **summing("cosine_embedding_loss margin_ranking_loss", constrain=signs(Arg(2, "target"))),
}
for _n in (1, 2, 3):
    FACTS |= _rows(
        f"max_pool{_n}d max_pool{_n}d_with_indices adaptive_max_pool{_n}d adaptive_max_pool{_n}d_with_indices",
        Kind.RANKING,
        gradient=Kind.SUMMING,
        canonical=canonical.pooled(_n),
    )
