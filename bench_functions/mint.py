"""`mindspore.mint` and `mint.nn.functional`. They follow torch, but for the spellings listed here."""

from functools import partial
from typing import Any

import torch

from bench_functions.adapters import DETACHED_WEIGHTS, adapted, as_int64, detached, respelled, tensor_operands
from bench_functions.api import Arguments, Table
from bench_functions.arguments import INDEX, INPUT, OTHER, TARGET, Arg
from bench_functions.cell_dtype import following_the_cell
from bench_functions.pytorch import TORCH, layers, linalg, namesakes, nn, redefined, same

_AS_IN_TORCH = """abs acos acosh addbmm addcdiv addcmul addmm addmv allclose amax amin arccos arccosh arcsinh arctan
    arctan2 arctanh argmax argmin asin asinh atan atan2 atanh baddbmm bitwise_not bmm broadcast_to cat ceil chunk clamp
    clip clone concat cos cosh count_nonzero cross cummax cummin diag diff dstack einsum empty empty_like erf erfc
    erfinv exp exp2 expm1 fix flatten flip float_power floor frac full full_like gcd histc hstack imag index_add
    index_select inverse isclose isfinite isinf isneginf item kthvalue lerp linspace log log10 log1p log2 logaddexp
    logaddexp2 logical_not logsumexp masked_select matmul max mean meshgrid min mm mv nan_to_num nansum narrow neg
    negative nonzero ones ones_like outer permute polar ravel real reciprocal reshape round rsqrt
    select sigmoid sign sin sinc sinh softmax sort split sqrt square stack std std_mean sum swapaxes t tan tanh tile
    topk trace transpose tril triu trunc unbind unique unique_consecutive unsqueeze var var_mean vdot where xlogy zeros
    zeros_like conv_tbc norm"""
_NUMBER_FIRST = """add bitwise_and bitwise_or bitwise_xor div divide eq floor_divide fmod ge greater greater_equal gt le
    less less_equal lt mul ne not_equal remainder sub"""
_NUMBER_ANYWHERE = "logical_and logical_or logical_xor maximum minimum"
_NN_AS_IN_TORCH = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    avg_pool1d avg_pool2d avg_pool3d conv1d conv2d conv3d conv_transpose2d elu embedding fold gelu glu grid_sample
    group_norm hardshrink hardsigmoid hardswish hardtanh interpolate layer_norm leaky_relu linear log_softmax logsigmoid
    max_pool2d mish normalize pad pixel_shuffle prelu relu relu6 selu sigmoid silu softplus softshrink tanh threshold
    unfold upsample"""
# Older versions had these in `mint` itself.
_ALSO_IN_MINT = """avg_pool2d batch_norm binary_cross_entropy_with_logits conv2d conv_transpose2d embedding fold gelu
    grid_sample group_norm interpolate layer_norm leaky_relu linear max_pool2d one_hot pad relu silu softplus unfold"""

# mint's losses lack torch's `size_average` and `reduce`, so their later parameters have other positions.
LOSS_SIGNATURES = {
    "binary_cross_entropy": "input, target, weight, reduction",
    "binary_cross_entropy_with_logits": "input, target, weight, reduction, pos_weight",
    "cosine_embedding_loss": "input1, input2, target, margin, reduction",
    "cross_entropy": "input, target, weight, ignore_index, reduction, label_smoothing",
    "kl_div": "input, target, reduction, log_target",
    "l1_loss": "input, target, reduction",
    "mse_loss": "input, target, reduction",
    "nll_loss": "input, target, weight, ignore_index, reduction",
    "smooth_l1_loss": "input, target, reduction, beta",
    "soft_margin_loss": "input, target, reduction",
}
# The other functions whose parameters have other names than torch's, or are keyword-only there.
_SIGNATURES = {
    "addr_": "input, vec1, vec2, /, beta, alpha",
    "all": "input, /, dim, keepdim",
    "any": "input, /, dim, keepdim",
    "arcsin": "*args, x as input",
    "argsort": "input, /, dim, descending, stable",
    "cumprod": "input, /, dim, dtype",
    "cumsum": "input, /, dim, dtype",
    "dot": "*args, other as tensor",
    "eye": "n, m, dtype",
    "isnan": "*args, tensor as input",
    "median": "input, /, dim, keepdim",
    "npu_gelu": "input, /, approximate",
    "roll": "input, /, shifts, dims",
    "searchsorted": "*args, values as input",
    "triangular_solve": "*args, b as input",
}


def _squeeze(input: torch.Tensor, dim: Any = ()) -> torch.Tensor:
    return input.squeeze() if dim in (None, ()) else input.squeeze(dim)


def _equal(input: torch.Tensor, other: torch.Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


# On Ascend their integer results have the width of the input.
_KEEPS_WIDTH = {name: TORCH[name].derive(any_integer_width=True) for name in ("cumsum", "one_hot")}


def _whole_median(arguments: Arguments) -> None:
    if "dim" not in arguments.kwargs:
        arguments.kwargs.pop("keepdim", None)


def _number_source(arguments: Arguments) -> None:
    if "src" in arguments.kwargs and not torch.is_tensor(arguments.kwargs["src"]):
        arguments.kwargs["value"] = arguments.kwargs.pop("src")


def _listed_repeats(arguments: Arguments) -> None:
    if isinstance(repeats := arguments.get(1, "repeats"), (tuple, list)):
        arguments.set(torch.tensor(repeats, device=INPUT(arguments).device), 1, "repeats")


def _arange(start: float = 0, end: float | None = None, step: float = 1, *, dtype: Any = None) -> torch.Tensor:
    start, end = (0, start) if end is None else (start, end)
    return torch.arange(start, end, step, dtype=dtype)


def _prod(input: torch.Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> torch.Tensor:
    if dim is not None:
        return input.prod(dim, keepdim, dtype=dtype)
    return input.prod(dtype=dtype).reshape([1] * input.ndim if keepdim else [])


_NN: Table = {
    **same(_NN_AS_IN_TORCH, nn.TABLE),
    **{f"{name}_": nn.TABLE[name].derive(mutates=True) for name in ("elu", "hardtanh", "relu", "sigmoid", "threshold")},
    **same("broadcast_to clamp flatten"),
    "batch_norm": adapted(TORCH["batch_norm"], detached(Arg(1, "running_mean"), Arg(2, "running_var"))),
    "max_unpool2d": adapted(TORCH["max_unpool2d"], as_int64(Arg(1, "indices"))),
    "one_hot": respelled(adapted(_KEEPS_WIDTH["one_hot"], as_int64(INPUT)), "tensor as input, num_classes"),
    "softmax": respelled(nn.TABLE["softmax"], "input, /, dim, dtype"),
}
_NN |= following_the_cell(_NN, "softmax")
for _name, _signature in LOSS_SIGNATURES.items():
    _targets = [as_int64(TARGET)] if _name in ("cross_entropy", "nll_loss") else []
    _NN[_name] = respelled(adapted(TORCH[_name], DETACHED_WEIGHTS, *_targets), _signature)

_MINT: Table = {
    **same(_AS_IN_TORCH),
    **same(_ALSO_IN_MINT, _NN),
    **{name: row for name, row in layers.TABLE.items() if name.endswith(("_elemt", "_stats", "_with_counts"))},
    **{name: adapted(TORCH[name], tensor_operands(INPUT, OTHER)) for name in _NUMBER_FIRST.split()},
    **{name: adapted(TORCH[name], tensor_operands(INPUT, OTHER, both=True)) for name in _NUMBER_ANYWHERE.split()},
    **{name: adapted(TORCH[name], as_int64(INDEX)) for name in ("gather", "scatter_add")},
    **redefined(arange=_arange, equal=_equal, prod=_prod, squeeze=_squeeze),
    "addr_": TORCH["addr"],  # despite its name, it writes to nothing
    "cumsum": _KEEPS_WIDTH["cumsum"],
    "bincount": adapted(TORCH["bincount"], detached(Arg(1, "weights"))),
    "cdist": adapted(TORCH["cdist"], lambda call: call.set("donot_use_mm_for_euclid_dist", 3, "compute_mode")),
    "median": adapted(TORCH["median"], _whole_median),
    "npu_gelu": TORCH["gelu"],
    "pow": adapted(TORCH["pow"], tensor_operands(INPUT, Arg(1, "exponent"))),
    "repeat_interleave": adapted(TORCH["repeat_interleave"], _listed_repeats),
    "scatter": adapted(TORCH["scatter"], as_int64(INDEX), _number_source),
    "searchsorted": adapted(TORCH["searchsorted"], as_int64(Arg(None, "sorter"))),
    "take": adapted(TORCH["take"], as_int64(Arg(1, "index"))),
}
_MINT |= {name: respelled(_MINT.get(name) or TORCH[name], signature) for name, signature in _SIGNATURES.items()}
_SPACES = {
    "linalg": same("inv matrix_norm norm qr vector_norm", linalg.LINALG),
    "special": same("erfc exp2 expm1 log1p round sinc", linalg.SPECIAL) | same("log_softmax", nn.TABLE),
}
for _space, _rows in _SPACES.items():
    for _name, _row in _rows.items():
        _MINT[f"{_space}.{_name}"] = _row.derive(path=f"mindspore.mint.{_space}.{_name}")
        _MINT.setdefault(_name, _MINT[f"{_space}.{_name}"])
_MINT["norm"] = _MINT["norm"].derive(restore=partial(namesakes.readings, "norm", _MINT["norm"], _MINT["linalg.norm"]))

TABLE: Table = {
    **{f"Mint.{name}": row for name, row in _MINT.items()},
    **{f"MintFunctional.{name}": row for name, row in _NN.items()},
}
