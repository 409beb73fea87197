"""`mindspore.mint` and `mint.nn.functional`. They follow torch, but for the spellings listed here."""

from functools import partial
from typing import Any

import torch

from bench_functions.api import Arguments, Table
from bench_functions.arguments import INDEX, INPUT, OTHER, TARGET, Arg
from bench_functions.constraints import class_targets
from bench_functions.mint.adapters import adapted, by_keyword, constant, renamed, tensor_operands, wide
from bench_functions.pytorch import FACTS, NN_FACTS, layers, linalg, namesakes
from bench_functions.pytorch.rows import derive

_AS_IN_TORCH = """abs acos acosh addbmm addcdiv addcmul addmm addmv allclose amax amin arccos arccosh arcsinh arctan
    arctan2 arctanh argmax argmin asin asinh atan atan2 atanh baddbmm bitwise_not bmm broadcast_to cat ceil chunk clamp
    clip clone concat cos cosh count_nonzero cross cummax cummin diag diff dstack einsum empty empty_like erf erfc
    erfinv exp exp2 expm1 fix flatten flip float_power floor frac full full_like gcd histc hstack imag index_add
    index_select inverse isclose isfinite isinf isneginf item kthvalue lerp linspace log log10 log1p log2 logaddexp
    logaddexp2 logical_not logsumexp masked_select matmul max mean meshgrid min mm mv nan_to_num nansum narrow neg
    negative nonzero ones ones_like outer permute polar ravel real reciprocal reshape round rsqrt
    select sigmoid sign sin sinc sinh softmax sort split sqrt square stack std std_mean sum swapaxes t tan tanh tile
    topk trace transpose tril triu trunc unbind unique unique_consecutive unsqueeze var var_mean vdot where xlogy zeros
    zeros_like"""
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
LOSS_PARAMETERS = {
    "binary_cross_entropy": "input target weight reduction",
    "binary_cross_entropy_with_logits": "input target weight reduction pos_weight",
    "cosine_embedding_loss": "input1 input2 target margin reduction",
    "cross_entropy": "input target weight ignore_index reduction label_smoothing",
    "kl_div": "input target reduction log_target",
    "l1_loss": "input target reduction",
    "mse_loss": "input target reduction",
    "nll_loss": "input target weight ignore_index reduction",
    "smooth_l1_loss": "input target reduction beta",
    "soft_margin_loss": "input target reduction",
}
_WEIGHTS = constant(Arg(None, "weight"), Arg(None, "pos_weight"))
_CLASSES = class_targets(ignore_index=Arg(3, "ignore_index", default=-100))


def _squeeze(input: torch.Tensor, dim: Any = ()) -> torch.Tensor:
    return input.squeeze() if dim in (None, ()) else input.squeeze(dim)


def _equal(input: torch.Tensor, other: torch.Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


def _whole_median(arguments: Arguments) -> None:
    if "dim" not in arguments.kwargs:
        arguments.kwargs.pop("keepdim", None)


def _number_source(arguments: Arguments) -> None:
    if "src" in arguments.kwargs and not torch.is_tensor(arguments.kwargs["src"]):
        renamed(src="value")(arguments)


def _listed_repeats(arguments: Arguments) -> None:
    if isinstance(repeats := arguments.get(1, "repeats"), (tuple, list)):
        arguments.set(torch.tensor(repeats, device=INPUT(arguments).device), 1, "repeats")


def _arange(start: float = 0, end: float | None = None, step: float = 1, *, dtype: Any = None) -> torch.Tensor:
    start, end = (0, start) if end is None else (start, end)
    return torch.arange(start, end, step, dtype=dtype)


def _prod(input: torch.Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> torch.Tensor:
    if dim is not None:
        return input.prod(dim, keepdim, dtype=dtype)
    return input.prod(dtype=dtype).reshape([1] * input.ndim * keepdim)


_NN: Table = {
    **{name: NN_FACTS[name] for name in _NN_AS_IN_TORCH.split()},
    **{
        f"{name}_": derive(NN_FACTS[name], mutates=True) for name in ("elu", "hardtanh", "relu", "sigmoid", "threshold")
    },
    **{name: adapted(NN_FACTS[name], by_keyword(0, names), _WEIGHTS) for name, names in LOSS_PARAMETERS.items()},
    **{name: FACTS[name] for name in ("broadcast_to", "clamp", "flatten")},
    "batch_norm": adapted(NN_FACTS["batch_norm"], constant(Arg(1, "running_mean"), Arg(2, "running_var"))),
    "max_unpool2d": adapted(NN_FACTS["max_unpool2d"], wide(Arg(1, "indices"))),
    "one_hot": adapted(NN_FACTS["one_hot"], by_keyword(0, "tensor num_classes"), renamed(tensor="input"), wide(INPUT)),
    "softmax": adapted(NN_FACTS["softmax"], by_keyword(1, "dim dtype")),
}
for _name in ("cross_entropy", "nll_loss"):
    _NN[_name] = adapted(_NN[_name], wide(TARGET), constrain=_CLASSES)

_MINT: Table = {
    **{name: FACTS[name] for name in _AS_IN_TORCH.split()},
    **{name: _NN[name] for name in _ALSO_IN_MINT.split()},
    **{name: row for name, row in layers.FACTS.items() if name.endswith(("_elemt", "_stats", "_with_counts"))},
    **{name: adapted(FACTS[name], tensor_operands(INPUT, OTHER)) for name in _NUMBER_FIRST.split()},
    **{name: adapted(FACTS[name], tensor_operands(INPUT, OTHER, both=True)) for name in _NUMBER_ANYWHERE.split()},
    **{name: adapted(FACTS[name], by_keyword(1, "dim keepdim")) for name in ("all", "any")},
    **{name: adapted(FACTS[name], by_keyword(1, "dim dtype")) for name in ("cumprod", "cumsum")},
    **{name: adapted(FACTS[name], wide(INDEX)) for name in ("gather", "scatter_add")},
    "addr_": adapted(FACTS["addr"], by_keyword(3, "beta alpha")),  # despite its name, it writes to nothing
    "arange": derive(FACTS["arange"], reference=_arange),
    "arcsin": adapted(FACTS["arcsin"], renamed(x="input")),
    "argsort": adapted(FACTS["argsort"], by_keyword(1, "dim descending stable")),
    "bincount": adapted(FACTS["bincount"], constant(Arg(1, "weights"))),
    "cdist": adapted(FACTS["cdist"], lambda call: call.set("donot_use_mm_for_euclid_dist", 3, "compute_mode")),
    "conv_tbc": NN_FACTS["conv_tbc"],
    "dot": adapted(FACTS["dot"], renamed(other="tensor")),
    "equal": derive(FACTS["equal"], reference=_equal),
    "eye": adapted(FACTS["eye"], by_keyword(0, "n m dtype")),
    "isnan": adapted(FACTS["isnan"], renamed(tensor="input")),
    "median": adapted(FACTS["median"], by_keyword(1, "dim keepdim"), _whole_median),
    "norm": FACTS["norm"],
    "npu_gelu": adapted(NN_FACTS["gelu"], by_keyword(1, "approximate")),
    "pow": adapted(FACTS["pow"], tensor_operands(INPUT, Arg(1, "exponent"))),
    "prod": derive(FACTS["prod"], reference=_prod),
    "repeat_interleave": adapted(FACTS["repeat_interleave"], _listed_repeats),
    "roll": adapted(FACTS["roll"], by_keyword(1, "shifts dims")),
    "scatter": adapted(FACTS["scatter"], wide(INDEX), _number_source),
    "searchsorted": adapted(FACTS["searchsorted"], renamed(values="input"), wide(Arg(None, "sorter"))),
    "squeeze": derive(FACTS["squeeze"], reference=_squeeze),
    "take": adapted(FACTS["take"], wide(Arg(1, "index"))),
    "triangular_solve": adapted(FACTS["triangular_solve"], renamed(b="input")),
}
_SPACES = {
    "linalg": {name: linalg.LINALG[name] for name in ("inv", "matrix_norm", "norm", "qr", "vector_norm")},
    "special": {name: linalg.SPECIAL[name] for name in ("erfc", "exp2", "expm1", "log1p", "round", "sinc")}
    | {"log_softmax": NN_FACTS["log_softmax"]},
}
for _space, _rows in _SPACES.items():
    for _name, _row in _rows.items():
        _MINT[f"{_space}.{_name}"] = derive(_row, path=f"mindspore.mint.{_space}.{_name}")
        _MINT.setdefault(_name, _MINT[f"{_space}.{_name}"])
_MINT["norm"] = derive(_MINT["norm"], restore=partial(namesakes.readings, "norm", _MINT["norm"], _MINT["linalg.norm"]))

TABLE: Table = {
    **{f"Mint.{name}": row for name, row in _MINT.items()},
    **{f"MintFunctional.{name}": row for name, row in _NN.items()},
}
