"""What the functions of `torch` and the methods of `Tensor` mean, by bare name."""

import re
from collections.abc import Sequence

import torch

from bench_functions import canonical, constraints
from bench_functions.api import Arguments, Kind, Reading, Recorded, Table
from bench_functions.arguments import LAST_DIM, OTHER, Arg
from bench_functions.guesses import Guess
from bench_functions.pytorch.rows import Rows
from bench_functions.variants import switched

rows = Rows(torch, torch.Tensor)

_VIEWS = """adjoint atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to
    cat channel_shuffle chunk clone column_stack concat concatenate conj conj_physical constant_pad_nd contiguous
    detach diag diag_embed diagflat diagonal diagonal_scatter dsplit dstack expand expand_as flatten flip fliplr flipud
    hsplit hstack imag moveaxis movedim narrow narrow_copy permute pixel_shuffle pixel_unshuffle ravel real reshape
    reshape_as resolve_conj resolve_neg roll rot90 row_stack select select_scatter slice_scatter split split_with_sizes
    squeeze stack swapaxes swapdims t transpose tril triu unbind unflatten unsafe_chunk unsafe_split
    unsafe_split_with_sizes unsqueeze view_as view_as_complex view_as_real vsplit vstack complex"""
_CASTS = "bfloat16 bool byte cdouble cfloat char double float half int long short type_as view"
_TESTS = """all allclose any count_nonzero eq equal ge greater greater_equal gt is_complex is_floating_point is_nonzero
    is_signed isclose isfinite isin isinf isnan isneginf isposinf isreal le less less_equal logical_and logical_not
    logical_or logical_xor lt ne not_equal signbit dim item nelement numel size"""
_BITS = "bitwise_and bitwise_not bitwise_or bitwise_xor gcd lcm"
_SELECTIONS = """ceil clamp clamp_max clamp_min clip copysign fix floor fmax fmin frexp heaviside maximum minimum
    nan_to_num neg negative nextafter positive relu sign trunc"""
_FACTORIES = """eye full full_like new_full new_ones new_zeros ones ones_like scalar_tensor tril_indices triu_indices
    zeros zeros_like"""
_ELEMENTARY = """abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh
    atan atan2 atanh cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 float_power frac hypot i0 igamma
    igammac ldexp lgamma log log10 log1p log2 logit mul multiply polar polygamma pow rad2deg reciprocal rsqrt rsub
    sgn sigmoid sin sinc sinh sqrt square tan tanh true_divide xlogy"""
_PRODUCTS = """addbmm addmm addmv addr baddbmm bmm chain_matmul dsmm einsum inner matmul mm mv spmm tensordot"""
_SUMS = "cumsum dot mean nanmean nansum sum sum_to_size trace vdot"
_CHAINS = """cdist corrcoef cov cross cumprod cumulative_trapezoid diff dist frobenius_norm gradient istft logcumsumexp
    logsumexp norm norm_except_dim nuclear_norm prod std std_mean stft trapezoid trapz var var_mean"""

_DEVICE_NAME = re.compile(r"(cpu|cuda|gpu|npu|ascend|meta)(:\d+)?", re.IGNORECASE)
_STABLE = Arg(None, "stable")
_REPEATS = Arg(1, "repeats")
_SPLIT_POINTS = Arg(1, "tensor_indices_or_sections")
_DIVISOR = constraints.nonzero_divisor()


def _only_the_cast(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
    """`to` and `type` take devices and dtypes in many spellings. Only the cast computes."""
    source, given = arguments.args[0], [*arguments.args[1:], *arguments.kwargs.values()]
    if any(map(torch.is_tensor, given)) or not (given or recorded):
        return [Reading(Arguments(arguments.args[:2], {k: v for k, v in arguments.kwargs.items() if k == "other"}))]
    dtype, note = next((value for value in given if isinstance(value, torch.dtype)), source.dtype), ""
    names = [value for value in given if isinstance(value, str) and not _DEVICE_NAME.fullmatch(value)]
    if names and isinstance(named := vars(torch).get(names[0].lower()), torch.dtype):
        dtype = named
    elif names and recorded:  # such as "torch.npu.FloatTensor"
        dtype, note = recorded[0].dtype, "the dtype is taken from the recorded output"
    formats = {k: v for k, v in arguments.kwargs.items() if k == "memory_format"}
    return [Reading(Arguments([source, dtype], formats), note)]


def _from_the_start(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
    """An offset counts from the start of the storage, and a dump does not say where in it the input lies."""
    if arguments.get(3, "storage_offset") is None:
        return [Reading(arguments)]
    return [Reading(arguments, "the input is taken to start its storage", Guess())]


def _repeated_length(arguments: Arguments) -> int | None:
    return arguments.get(None, "output_size") if torch.as_tensor(_REPEATS(arguments)).numel() > 1 else None


def _is_lone_condition(arguments: Arguments) -> bool:
    return len(arguments.args) + len(arguments.kwargs) == 1


def _has_tensor_repeats(arguments: Arguments) -> bool:
    return _REPEATS(arguments) is None or torch.is_tensor(_REPEATS(arguments))


TABLE: Table = {
    **rows.exact(" ".join((_VIEWS, _TESTS, _BITS, _SELECTIONS, _FACTORIES))),
    **rows.exact(_CASTS, casts=True),
    **rows.exact("to type", restore=_only_the_cast, casts=True),
    **switched(rows.exact("round"), Arg(None, "decimals"), kind=Kind.POINTWISE, steps=True),
    **switched(rows.exact("where"), _is_lone_condition, data_shaped=True),
    **rows.exact("bitwise_left_shift bitwise_right_shift", constrain=constraints.within(OTHER, 0)),
    **rows.exact("cartesian_prod combinations masked_fill meshgrid repeat tile unfold", gradient=Kind.SUMMING),
    **rows.exact("copy_ fill_diagonal_ zero_", mutates=True),
    **rows.exact("fill nonzero_static"),
    **rows.exact("as_strided", gradient=Kind.SUMMING, restore=_from_the_start, reads_layout=True),
    **rows.exact("as_strided_scatter", gradient=Kind.SUMMING, reads_layout=True),
    **rows.exact(
        "tensor_split", constrain=constraints.ascending(_SPLIT_POINTS), data_shaped=True, on_host=(_SPLIT_POINTS,)
    ),
    **rows.exact("argwhere masked_select nonzero unique_consecutive", data_shaped=True),
    **rows.exact("unique", data_shaped=True, canonical=canonical.unique_values(Arg(1, "sorted", default=True))),
    **switched(
        rows.exact(
            "repeat_interleave", gradient=Kind.SUMMING, constrain=constraints.adds_up_to(_REPEATS, _repeated_length)
        ),
        _has_tensor_repeats,
        data_shaped=True,
    ),
    **rows.exact("searchsorted", constrain=constraints.ascending(Arg(0, "sorted_sequence"), Arg(None, "sorter"))),
    **rows.exact("bucketize", constrain=constraints.ascending(Arg(1, "boundaries"))),
    **rows.pointwise(_ELEMENTARY),
    **rows.pointwise("add sub subtract", updates=True),
    **rows.pointwise("logspace _add_relu"),
    **rows.pointwise("ger kron outer vander", gradient=Kind.SUMMING),
    **rows.pointwise("floor_divide fmod remainder", steps=True, constrain=_DIVISOR),
    **switched(
        rows.pointwise("div divide", constrain=constraints.when(Arg(None, "rounding_mode"), _DIVISOR)),
        Arg(None, "rounding_mode"),
        steps=True,
    ),
    **rows.pointwise("softmax", gradient=Kind.ROWWISE),
    # These add terms of either sign, so the error follows the terms and not the result.
    **rows.rowwise("addcdiv addcmul lerp", updates=True),
    **rows.rowwise("logaddexp logaddexp2 mvlgamma"),
    **rows.normalising(
        "arange bartlett_window blackman_window hamming_window hann_window kaiser_window linspace range"
    ),
    **rows.rowwise("log_softmax renorm _softmax_backward_data"),
    **rows.accumulating(_PRODUCTS, autocast=True),
    **rows.accumulating(_SUMS),
    **rows.summing(_CHAINS),
    **rows.accumulating("bincount", constrain=constraints.non_negative(), data_shaped=True),
    **rows.summing("nanquantile quantile", constrain=constraints.probabilities(Arg(1, "q"))),
    **rows.ranking("_aminmax amax amin aminmax msort"),
    **rows.ranking("max median min nanmedian", canonical=canonical.ranked()),
    **rows.ranking("cummax cummin", gradient=Kind.SUMMING, canonical=canonical.ranked(running=True)),
    **rows.ranking("argmax argmin", canonical=canonical.ranked(output=0)),
    **rows.ranking("mode", canonical=canonical.ranked(LAST_DIM)),
    **rows.ranking("kthvalue", canonical=canonical.ranked(Arg(2, "dim", default=-1))),
    **rows.ranking("sort", canonical=canonical.ranked(LAST_DIM, distinct=True, stable=_STABLE)),
    **rows.ranking("argsort", canonical=canonical.ranked(LAST_DIM, output=0, distinct=True, stable=_STABLE)),
    **rows.ranking(
        "topk",
        canonical=canonical.ranked(Arg(2, "dim", default=-1), distinct=True, ordered=Arg(4, "sorted", default=True)),
    ),
    **rows("empty empty_like empty_strided new_empty new_empty_strided", Kind.SHAPE_ONLY),
    # A dump has no strides, and what a resized tensor holds depends on them and on its storage.
    **rows("stride", Kind.SHAPE_ONLY, reads_layout=True),
    **rows("resize_ resize_as_", Kind.SHAPE_ONLY, mutates=True, reads_layout=True),
}
