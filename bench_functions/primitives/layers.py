"""Primitives of norms, losses, dropout and attention."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.adapters import respelled
from bench_functions.api import Api, Arguments, Draw, Kind, Randomness, Table
from bench_functions.arguments import Arg, at_least_single, plain
from bench_functions.canonical import only
from bench_functions.constraints import class_targets, non_negative, normalised
from bench_functions.fusion import attention_rows, experts, norms
from bench_functions.fusion.attention import STATISTIC_COPIES
from bench_functions.fusion.attention_calls import unpack_bits
from bench_functions.mindspore_ops.layers import batch_norm_with_statistics
from bench_functions.primitives.attributes import Attributes, Outputs, guessed, inferred
from bench_functions.primitives.fitting import fitted_epsilons, fitted_keep_prob, has_unusual_epsilon
from bench_functions.primitives.plain import FUNCTIONAL
from bench_functions.pytorch import TORCH
from bench_functions.random_apis.dropout import Dropout, mask_bytes
from bench_functions.random_apis.significance import rate_differs, resolution
from bench_functions.variants import either

_USUAL_EPSILON = 1e-5
_IS_TRAINING = Arg(None, "is_training")
_KEEP_PROBS = (0.9, 0.5, 0.8, 0.95)  # the commonest first
_HEAD_SIZES = (128, 64, 32, 16)
_COMPRESSED_MASK = (2048, 2048)  # the triangle that Ascend takes for a causal mask of any length


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, is_training: bool = False, **others: Any
) -> tuple[Tensor, ...]:
    """The batch's mean and variance come twice: as results, and saved for the backward pass."""
    axis, epsilon = -1 if others.get("data_format") == "NHWC" else 1, others.get("epsilon", _USUAL_EPSILON)
    state = mean, variance, scale, bias, is_training, others.get("momentum", 0.1)
    y, mean, variance = batch_norm_with_statistics(x.movedim(axis, 1), *state, epsilon)
    saved = (variance + epsilon).rsqrt() if others.get("saves_rstd") else variance
    return y.movedim(1, axis), mean, variance, mean, saved


def _saved_statistics(call: Arguments, outputs: list[Any]) -> list[Any]:
    """The CPU writes only the saved pair, and that only in training."""
    return (only(0, 3, 4) if _IS_TRAINING(call) else only(0))(call, outputs)


def _norm(row: Api, names: str, settings: Callable[[Arguments, Outputs], list[Attributes]], at: int = 0) -> Api:
    """`settings` gives the attributes but epsilon, which is fitted to the output `at` where the usual one fails."""

    def candidates(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
        choices = settings(arguments, outputs)
        yield from (choice | {"epsilon": _USUAL_EPSILON} for choice in choices)
        for choice in choices:
            chosen = Arguments(arguments.args, arguments.kwargs | choice)
            yield from (choice | {"epsilon": eps} for eps in fitted_epsilons(row.reference, chosen, outputs, at))

    return inferred(row, names, candidates, unlikely=has_unusual_epsilon)


def _batch_norm_settings(arguments: Arguments, _: Outputs) -> list[Attributes]:
    x, scale = arguments.args[:2]
    layouts: list[Attributes] = [{}] if x.shape[1] == len(scale) else []
    if x.dim() == 4 and x.shape[-1] == len(scale):
        layouts.append({"data_format": "NHWC"})
    return [{"is_training": mode, **layout} for layout, mode in product(layouts, (True, False))]


def _layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    begin_norm_axis: int = 1,
    begin_params_axis: int = 1,
    epsilon: float = 1e-7,
    *,
    saves_variance: bool = False,
) -> tuple[Tensor, ...]:
    wide, axes = at_least_single(x), tuple(range(begin_norm_axis % x.dim(), x.dim()))
    variance, mean = torch.var_mean(wide.detach(), axes, correction=0, keepdim=True)
    y = functional.layer_norm(wide, x.shape[begin_norm_axis:], eps=epsilon) * gamma + beta
    return y.to(x.dtype), mean, variance if saves_variance else (variance + epsilon).rsqrt()


def _layer_norm_ext(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return torch.native_layer_norm(input, normalized_shape, weight, bias, eps)


def _group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    sizes = len(input), input.shape[1], input.shape[2:].numel()
    return torch.native_group_norm(input.contiguous(), weight, bias, *sizes, num_groups, eps)


def _layer_norm_settings(arguments: Arguments, outputs: Outputs) -> list[Attributes]:
    x, gamma = arguments.args[:2]
    begin = parameters = x.dim() - gamma.dim()
    if len(outputs) > 1:  # the mean has size 1 along the normalised axes
        reduced = zip(x.shape, outputs[1].shape, strict=False)
        begin = next((axis for axis, (size, left) in enumerate(reduced) if size != left), begin)
    return [{"begin_norm_axis": begin, "begin_params_axis": parameters}]


def _softmax_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """With the loss's gradient."""
    return -(labels.detach() * logits.log_softmax(-1)).sum(-1), (logits.softmax(-1) - labels).detach()


def _sparse_cross_entropy(logits: Tensor, labels: Tensor, is_grad: bool = False) -> Tensor:
    if is_grad:
        return (logits.softmax(-1) - functional.one_hot(labels.long(), logits.shape[-1])) / len(logits)
    return functional.cross_entropy(logits, labels.long())


def _nll_loss(logits: Tensor, labels: Tensor, weight: Tensor, reduction: str = "mean", ignore_index: int = -100) -> Any:
    weight = weight.detach().to(logits.dtype)
    loss = functional.nll_loss(logits, labels.long(), weight, ignore_index=ignore_index, reduction=reduction)
    return loss, weight[labels[labels != ignore_index].long()].sum()


def _total_weight_if_reduced(_: Arguments, outputs: list[Any]) -> list[Any]:
    """Without a reduction, some devices leave it 0."""
    return outputs if outputs[0].ndim == 0 else [outputs[0], None]


def _loss(row: Api, complete: bool = True) -> Api:
    def guess(_: Arguments, outputs: Outputs) -> list[Attributes]:
        return [{"reduction": reduction} for reduction in (["none"] if outputs[0].shape else ["mean", "sum"])]

    return inferred(row, "reduction", guess, complete=complete)


_KEEP_PROB = Arg(None, "keep_prob", default=0.5)


def _dropout(function: Any, mask_axes: int | None = None) -> Api:
    tests = Dropout(lambda given: 1 - _KEEP_PROB(given), lambda _: True, lambda rank: mask_axes or rank)
    row = tests.row(lambda x, keep_prob=0.5, **_: function(x, 1 - keep_prob), canonical=only(0))

    def candidates(arguments: Arguments, outputs: Outputs) -> list[Attributes]:
        return [{"keep_prob": value} for value in (_KEEP_PROBS[0], *fitted_keep_prob(arguments, outputs))]

    return inferred(row, "keep_prob", candidates, complete=False)


def _dropout_with_mask(input: Tensor, p: float, seed: Any, offset: Any) -> tuple[Tensor, Tensor]:
    return functional.dropout(input, p), input.new_zeros(mask_bytes(input.numel()), dtype=torch.uint8)


def _mask_bits(shape: Any, keep_prob: Any, **_: Any) -> Tensor:
    kept = torch.rand(mask_bytes(math.prod(plain(shape))), 8) < float(keep_prob)
    return (kept * 2 ** torch.arange(8)).sum(1).to(torch.uint8)


def _bit_rate(draw: Draw) -> str | None:
    shape, keep_prob = draw.arguments.args
    bits = unpack_bits(draw.outputs[0])[
        : math.prod(plain(shape)) // 8 * 8
    ]  # whole bytes, whatever the order of their bits
    kept, slack = int(bits.count_nonzero()), resolution(torch.as_tensor(keep_prob).dtype)
    wrong = rate_differs(kept, len(bits), float(keep_prob), slack)
    return f"{kept} of {len(bits)} bits are set, where keep_prob is {float(keep_prob):.3g}" if wrong else None


def _attention_attributes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    query, key = arguments.get(0, "query").shape, arguments.get(1, "key").shape
    mask, rows = arguments.get(6, "attn_mask"), outputs[0].shape  # (batch, heads, queries, 8) or (tokens, heads, 8)
    if len(rows) == 2:  # under TH the heads and their copies share an axis
        rows = (rows[0], rows[1] // STATISTIC_COPIES, STATISTIC_COPIES)
    if len(rows) < 3:
        return
    batch, heads, length = rows[0], rows[1], rows[-2]
    shapes = {
        "BNSD": (batch, heads, length),
        "BSND": (batch, length, heads),
        "BSH": (batch, length),
        "SBH": (length, batch),
    }
    packed = arguments.get(8, "actual_seq_qlen") is not None
    layouts = ["TND" if len(query) == 3 else "TH"] if packed else [n for n, x in shapes.items() if x == query[:-1]]
    for layout in layouts:
        size = query[-1] // heads if "H" in layout else query[-1]
        keys = key[{"BNSD": 2, "SBH": 0}.get(layout, 1)]
        compressed = mask is not None and mask.shape == _COMPRESSED_MASK and (packed or (length, keys) != mask.shape)
        keep_probs = (1.0,) if arguments.get(4, "drop_mask") is None else _KEEP_PROBS
        for scale, mode, keep_prob in product((size**-0.5, 1.0), (3, 2) if compressed else (0,), keep_probs):
            yield {
                "head_num": heads,
                "input_layout": layout,
                "scale_value": scale,
                "sparse_mode": mode,
                "keep_prob": keep_prob,
            }


def _inference_attributes(arguments: Arguments, _: Outputs) -> Iterator[Attributes]:
    """The shapes of layout BSH do not tell the heads, so the usual head sizes are tried."""
    query, key = arguments.get(0, "query").shape, arguments.get(1, "key")
    key = (key if isinstance(key, Tensor) else key[0]).shape
    heads = [(query[1], key[1], query[3])] if len(query) == 4 else []
    if len(query) == 3:
        heads = [
            (query[2] // size, key[2] // size, size) for size in _HEAD_SIZES if not (query[2] % size or key[2] % size)
        ]
    for count, key_count, size in heads:
        layout = "BNSD" if len(query) == 4 else "BSH"
        yield {"num_heads": count, "num_key_value_heads": key_count, "input_layout": layout, "scale_value": size**-0.5}


def _group_attributes(arguments: Arguments, outputs: Outputs) -> Iterator[Attributes]:
    group_types = (-1,) if arguments.get(7, "group_list") is None else (0, 2)
    split_item = 3 if len(outputs) == 1 else 0  # one joined output, or one for each group
    for group_type, a, b in product(group_types, (False, True), (False, True)):
        yield {"split_item": split_item, "group_type": group_type, "transpose_a": a, "transpose_b": b}


_attention = partial(inferred, complete=False)  # another window leaves the first rows as they are
_SAVING_RSTD = TORCH["layer_norm"].derive(_layer_norm, statistics=(1, 2))
_LAYER_NORM = _norm(
    either(
        _SAVING_RSTD,
        _SAVING_RSTD.derive(partial(_layer_norm, saves_variance=True)),
        lambda _: True,
        "the third output is the variance",
    ),
    "epsilon",
    _layer_norm_settings,
)
_BATCH_NORM = TORCH["batch_norm"].derive(
    _batch_norm, canonical=_saved_statistics, constrain=non_negative(Arg(4)), statistics=(3, 4)
)
_BATCH_NORM_WITH_RSTD = _BATCH_NORM.derive(partial(_batch_norm, saves_rstd=True))

TABLE: Table = {
    "BatchNorm": _norm(
        either(_BATCH_NORM, _BATCH_NORM_WITH_RSTD, _IS_TRAINING, "the last output is the reciprocal of the deviation"),
        "is_training",
        _batch_norm_settings,
    ),
    "LayerNorm": _LAYER_NORM,
    "LayerNormV3": _LAYER_NORM,
    "LayerNormExt": TORCH["layer_norm"].derive(_layer_norm_ext, statistics=(1, 2)),
    "GroupNorm": TORCH["group_norm"].derive(_group_norm, statistics=(1, 2)),
    "LRN": guessed(FUNCTIONAL["lrn"], "depth_radius", 5, 2, telling=True),
    "RmsNorm": _norm(norms.RMS_NORM, "epsilon", lambda *_: [{}], at=1),
    "SoftmaxCrossEntropyWithLogits": TORCH["cross_entropy"].derive(
        _softmax_cross_entropy, constrain=normalised(Arg(1, "labels"))
    ),
    "SparseSoftmaxCrossEntropyWithLogits": inferred(
        TORCH["cross_entropy"].derive(_sparse_cross_entropy, constrain=class_targets()),
        "is_grad",
        lambda _, outputs: [{"is_grad": len(outputs[0].shape) == 2}],
    ),
    "NLLLoss": _loss(
        TORCH["nll_loss"].derive(
            _nll_loss, canonical=_total_weight_if_reduced, statistics=(1,), constrain=class_targets()
        ),
        complete=False,
    ),
    "BinaryCrossEntropy": _loss(FUNCTIONAL["binary_cross_entropy"].derive(restore=None)),
    "BCEWithLogitsLoss": _loss(
        respelled(FUNCTIONAL["binary_cross_entropy_with_logits"], "*args, posWeight as pos_weight")
    ),
    "KLDivLoss": _loss(FUNCTIONAL["kl_div"].derive(restore=None), complete=False),
    "SmoothL1Loss": _loss(FUNCTIONAL["smooth_l1_loss"], complete=False),
    "Dropout": _dropout(functional.dropout),
    "Dropout2D": _dropout(functional.dropout2d, 2),
    "Dropout3D": _dropout(functional.dropout3d, 2),
    "DropoutExt": Dropout(training=lambda _: True).row(_dropout_with_mask, canonical=only(0)),
    "DropoutGenMask": Api(_mask_bits, Kind.RANDOM, randomness=Randomness(_bit_rate)),
    "FlashAttentionScore": _attention(attention_rows.FLASH_PRIMITIVE, "head_num", _attention_attributes),
    "PromptFlashAttention": _attention(attention_rows.PROMPT, "num_heads", _inference_attributes),
    "IncreFlashAttention": _attention(attention_rows.INCREMENTAL_PRIMITIVE, "num_heads", _inference_attributes),
    "GroupedMatmul": inferred(experts.GROUPED_MATMUL, "split_item", _group_attributes, tried=True),
}
