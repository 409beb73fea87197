"""What the functions of `torch.nn.functional` mean, by bare name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions import canonical, constraints
from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table
from bench_functions.arguments import INPUT, TARGET, Arg
from bench_functions.constraints import (
    Constraint,
    all_of,
    class_targets,
    indices_in_range,
    non_negative,
    probabilities,
    rewrite,
    signs,
    size_along,
)
from bench_functions.guesses import Guess
from bench_functions.pytorch.rows import Rows
from bench_functions.variants import switched

rows = Rows(functional)

_PRODUCTS = "bilinear conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d linear"
_POOLS = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d"""
_LOSSES = """binary_cross_entropy_with_logits huber_loss l1_loss mse_loss multilabel_soft_margin_loss poisson_nll_loss
    smooth_l1_loss soft_margin_loss triplet_margin_loss triplet_margin_with_distance_loss"""
_TABLE_ROWS = indices_in_range(INPUT, size_along(0, Arg(1, "weight")))
_RUNNING_VARIANCE = non_negative(Arg(2, "running_var"))


def bag_offsets(indices: Arg, include_last: Arg) -> Constraint:
    def change(offsets: Tensor, arguments: Arguments, _: Generator) -> Tensor:
        count = indices(arguments).numel()
        offsets = offsets.clamp(0, count).sort().values
        if include_last(arguments):
            offsets[-1] = count
        offsets[0] = 0
        return offsets

    return rewrite(Arg(2, "offsets"), change)


def _labels_but_blank(labels: Tensor, arguments: Arguments, _: Generator) -> Tensor:
    classes, blank = Arg(0, "log_probs")(arguments).shape[-1], arguments.get(4, "blank", default=0)
    labels = constraints.wrapped(labels, classes)
    return labels.masked_fill(labels == blank, (blank + 1) % classes)


def _joined_labels(arguments: Arguments) -> int | None:
    labels = Arg(1, "targets")(arguments)
    return labels.numel() if labels.ndim == 1 else None


def _label_sets(labels: Tensor, _: Arguments, generator: Generator) -> Tensor:
    classes = labels.shape[-1] if labels.ndim else 1
    return constraints.distinct(labels, classes, -1, generator).masked_fill(labels < 0, -1)


def _unpool_indices(unpool: Callable[..., Tensor], dimensions: int) -> Constraint:
    def change(indices: Tensor, arguments: Arguments, generator: Generator) -> Tensor:
        indices.zero_()
        plane = unpool(*arguments.args, **arguments.kwargs).shape[-dimensions:].numel()
        return constraints.distinct(indices.flatten(-dimensions), plane, -1, generator).reshape(indices.shape)

    return rewrite(Arg(1, "indices"), change)


RANDOM_SAMPLES = Arg(5, "_random_samples")
_FIXED_SAMPLE = 0.3125  # any share that every dtype holds exactly
_LARGEST_SAMPLE = 0.99  # stays below 1 in bfloat16


def _fractional_pool(pool: Callable[..., Any], dimensions: int) -> Api:
    """The pooling regions are drawn at random unless the call says where they lie, so a replay says it."""

    def restore(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
        if RANDOM_SAMPLES(arguments) is not None:
            return [Reading(arguments)]
        input, fixed = INPUT(arguments), Arguments(list(arguments.args), dict(arguments.kwargs))
        batch = len(input) if input.ndim > dimensions + 1 else 1
        RANDOM_SAMPLES.set(fixed, input.new_full((batch, input.shape[-dimensions - 1], dimensions), _FIXED_SAMPLE))
        return [Reading(fixed, "the random pooling regions are fixed", replay_only=True)]

    constrain = constraints.within(RANDOM_SAMPLES, 0, _LARGEST_SAMPLE)
    return Api(pool, Kind.RANKING, Kind.SUMMING, constrain, restore, canonical.pooled(dimensions), steps=True)


def _explicit_epsilon(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
    """`rms_norm`'s default epsilon follows the dtype: float32's for half types, or in older torch their own."""
    if arguments.get(3, "eps") is not None:
        return [Reading(arguments)]

    def with_epsilon_of(dtype: torch.dtype) -> Arguments:
        return Arguments(arguments.args[:3], arguments.kwargs | {"eps": torch.finfo(dtype).eps})

    dtype = INPUT(arguments).dtype
    if dtype.itemsize > 2:
        return [Reading(with_epsilon_of(dtype))]
    return [
        Reading(with_epsilon_of(torch.float32), guess=Guess(0, complete=True)),
        Reading(with_epsilon_of(dtype), "eps is that of the half type, as in older torch", Guess(1, complete=True)),
    ]


_CLASS_TARGETS = class_targets(ignore_index=Arg(4, "ignore_index", default=-100))
_LINEAR_TARGETS = class_targets(
    Arg(2, "target"), lambda call: call.get(1, "linear_weight")[None], Arg(None, "ignore_index", default=-100)
)
_KEEPS_INPUT: dict[str, Any] = {"mutates": True, "stored_in": ()}  # it updates statistics or a table

TABLE: Table = {
    **rows.exact("channel_shuffle hardshrink hardtanh pixel_shuffle pixel_unshuffle relu relu6 threshold"),
    **rows.exact("pad unfold", gradient=Kind.SUMMING),
    **rows.exact("one_hot", constrain=non_negative(Arg(0, "input", "tensor"))),
    **switched(
        rows.exact(
            "embedding",
            gradient=Kind.SUMMING,
            composite=True,
            constrain=all_of(_TABLE_ROWS, constraints.with_padding(INPUT)),
        ),
        Arg(3, "max_norm"),
        kind=Kind.ROWWISE,
        **_KEEPS_INPUT,
    ),
    **rows.pointwise("celu elu gelu glu leaky_relu logsigmoid mish prelu selu sigmoid silu softsign tanh"),
    **rows.pointwise("hardsigmoid hardswish softplus softshrink"),
    **rows.pointwise("softmax softmin", gradient=Kind.ROWWISE),
    **rows.rowwise("local_response_norm log_softmax normalize tanhshrink"),
    **rows.normalising("layer_norm"),
    # Their gradients add up over the batch or the image, and honest half-precision kernels round those sums.
    **rows.normalising("group_norm", gradient=Kind.SUMMING),
    # Its MindSpore counterpart has a second output.
    **rows.normalising("rms_norm", restore=_explicit_epsilon, canonical=canonical.only(0)),
    **rows.normalising("batch_norm instance_norm", gradient=Kind.SUMMING, constrain=_RUNNING_VARIANCE, **_KEEPS_INPUT),
    **rows.accumulating(_PRODUCTS, autocast=True),
    **rows.accumulating(_POOLS),
    **rows.summing(_LOSSES),
    **rows.summing("affine_grid cosine_similarity kl_div lp_pool1d lp_pool2d lp_pool3d pairwise_distance pdist"),
    **rows.accumulating("fold grid_sample interpolate upsample upsample_bilinear upsample_nearest"),
    **rows.accumulating(
        "embedding_bag",
        constrain=all_of(_TABLE_ROWS, bag_offsets(INPUT, Arg(9, "include_last_offset"))),
        **_KEEPS_INPUT,
    ),
    **rows.summing("nll_loss", constrain=_CLASS_TARGETS),
    **rows.summing("cross_entropy", constrain=_CLASS_TARGETS, saturates=True),
    **rows.summing("linear_cross_entropy", constrain=_LINEAR_TARGETS),
    **rows.summing("multi_margin_loss", constrain=class_targets()),
    **rows.summing("multilabel_margin_loss", constrain=rewrite(TARGET, _label_sets)),
    **rows.summing("binary_cross_entropy", constrain=all_of(probabilities(), probabilities(TARGET))),
    **rows.summing("gaussian_nll_loss", constrain=non_negative(Arg(2, "var"))),
    **rows.summing("hinge_embedding_loss", steps=True, constrain=signs(TARGET)),
    **rows.summing("cosine_embedding_loss margin_ranking_loss", constrain=signs(Arg(2, "target"))),
    **rows.summing(
        "ctc_loss",
        constrain=all_of(
            constraints.normalised(Arg(0, "log_probs"), log=True),
            rewrite(Arg(1, "targets"), _labels_but_blank),
            constraints.adds_up_to(Arg(3, "target_lengths"), _joined_labels),
        ),
    ),
}
for _n in (1, 2, 3):
    _names = f"max_pool{_n}d max_pool{_n}d_with_indices adaptive_max_pool{_n}d adaptive_max_pool{_n}d_with_indices"
    # On Ascend their indices are int32.
    TABLE |= rows.ranking(_names, gradient=Kind.SUMMING, canonical=canonical.pooled(_n), any_integer_width=True)
    TABLE |= rows.exact(f"max_unpool{_n}d", constrain=_unpool_indices(getattr(functional, f"max_unpool{_n}d"), _n))
for _n in (2, 3):
    for _name in (f"fractional_max_pool{_n}d", f"fractional_max_pool{_n}d_with_indices"):
        TABLE[_name] = _fractional_pool(getattr(functional, _name), _n)
