"""What the functions of `torch` and the methods of `Tensor` mean, by bare name."""

from functools import partial

import torch

from bench_functions import canonical, constraints
from bench_functions.api import Kind, Table
from bench_functions.arguments import DIM, INDEX, INPUT, LAST_DIM, OTHER, Arg
from bench_functions.constraints import indices_in_range, size_along, unique_indices, when
from bench_functions.pytorch.rows import rows

_rows = partial(rows, (torch, torch.Tensor))
exact = partial(_rows, kind=Kind.EXACT)
pointwise = partial(_rows, kind=Kind.POINTWISE)
rowwise = partial(_rows, kind=Kind.ROWWISE)
summing = partial(_rows, kind=Kind.SUMMING)
ranking = partial(_rows, kind=Kind.RANKING)

_VIEWS = """adjoint alias_copy as_strided atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to
    cat channel_shuffle chunk clone column_stack concat concatenate conj conj_physical constant_pad_nd contiguous
    detach diag diag_embed diagflat diagonal diagonal_scatter dsplit dstack expand expand_as flatten flip fliplr flipud
    hsplit hstack imag moveaxis movedim narrow narrow_copy permute pixel_shuffle pixel_unshuffle ravel real reshape
    reshape_as resolve_conj resolve_neg roll rot90 row_stack select select_scatter slice_scatter split split_with_sizes
    squeeze stack swapaxes swapdims t transpose tril triu unbind unflatten unsafe_chunk unsafe_split
    unsafe_split_with_sizes unsqueeze view view_as view_as_complex view_as_real vsplit vstack complex"""
_CASTS = "bfloat16 bool byte cdouble cfloat char double float half int long short type type_as to"
_TESTS = """all allclose any count_nonzero eq equal ge greater greater_equal gt is_complex is_floating_point is_nonzero
    is_signed isclose isfinite isin isinf isnan isneginf isposinf isreal le less less_equal logical_and logical_not
    logical_or logical_xor lt ne not_equal signbit dim item nelement numel size stride"""
_BITS = "bitwise_and bitwise_not bitwise_or bitwise_xor gcd lcm"
_SELECTIONS = """ceil clamp clamp_max clamp_min clip copysign fix floor fmax fmin frexp heaviside maximum minimum
    nan_to_num neg negative nextafter positive relu sign trunc where"""
_FACTORIES = """eye full full_like new_full new_ones new_zeros ones ones_like scalar_tensor tril_indices triu_indices
    zeros zeros_like"""
_ELEMENTARY = """abs absolute acos acosh add angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh
    atan atan2 atanh cos cosh deg2rad digamma div divide erf erfc erfinv exp exp2 expm1 float_power frac hypot i0 igamma
    igammac ldexp lgamma log log10 log1p log2 logit mul multiply polar polygamma pow rad2deg reciprocal rsqrt rsub
    sgn sigmoid sin sinc sinh sqrt square sub subtract tan tanh true_divide xlogy"""
_PRODUCTS = """addbmm addmm addmv addr baddbmm bmm chain_matmul einsum inner matmul mm mv tensordot"""
_SUMS = """corrcoef cov cross cumsum cumulative_trapezoid diff dist dot frobenius_norm logcumsumexp logsumexp mean
    nanmean nansum norm norm_except_dim std std_mean sum sum_to_size trace trapezoid trapz var var_mean vdot cdist"""

_STABLE = Arg(None, "stable")
_REDUCE = Arg(4, "reduce")
_IN_RANGE = indices_in_range()
_REPEATS = Arg(1, "repeats")

FACTS: Table = {
    **exact(" ".join((_VIEWS, _CASTS, _TESTS, _BITS, _SELECTIONS, _FACTORIES))),
    **exact("round"),
    **exact("bitwise_left_shift bitwise_right_shift", constrain=constraints.within(OTHER, 0)),
    **exact("cartesian_prod combinations masked_fill meshgrid repeat tile unfold", gradient=Kind.SUMMING),
    **exact("tensor_split", constrain=constraints.ascending(Arg(1, "tensor_indices_or_sections"))),
    **exact("argwhere masked_select nonzero unique unique_consecutive", data_shaped=True),
    **exact("repeat_interleave", gradient=Kind.SUMMING, constrain=constraints.non_negative(_REPEATS), data_shaped=True),
    **exact("searchsorted", constrain=constraints.ascending(Arg(0, "sorted_sequence"), Arg(None, "sorter"))),
    **exact("bucketize", constrain=constraints.ascending(Arg(1, "boundaries"))),
    **exact("gather index_select", gradient=Kind.SUMMING, constrain=_IN_RANGE),
    **exact("index_fill", gradient=Kind.SUMMING, constrain=indices_in_range(negative=True)),
    **exact("index_copy", constrain=unique_indices()),
    **exact("scatter", constrain=when(_REDUCE, _IN_RANGE, unique_indices(INDEX, along=DIM))),
    **exact("take", gradient=Kind.SUMMING, constrain=indices_in_range(Arg(1, "index"), size_along(Arg(None)), True)),
    **exact(
        "take_along_dim",
        gradient=Kind.SUMMING,
        constrain=indices_in_range(Arg(1, "indices"), size_along(Arg(2, "dim"))),
    ),
    **exact("masked_scatter", constrain=constraints.mask_fits_source(Arg(1, "mask"), Arg(2, "source", "tensor"))),
    **pointwise(_ELEMENTARY),
    **pointwise("ger kron outer vander", gradient=Kind.SUMMING),
    **pointwise("floor_divide fmod remainder", steps=True, constrain=constraints.nonzero_divisor()),
    # These add terms of either sign, so the error follows the terms and not the result.
    **rowwise("addcdiv addcmul lerp logaddexp logaddexp2 mvlgamma", composite=True),
    **rowwise("arange bartlett_window blackman_window hamming_window hann_window kaiser_window linspace range"),
    **pointwise("logspace"),
    **pointwise("softmax", gradient=Kind.ROWWISE, composite=True),
    **rowwise("log_softmax renorm _softmax_backward_data", composite=True),
    **summing(_PRODUCTS, composite=True, autocast=True),
    **summing(_SUMS, composite=True),
    **summing("cumprod prod", composite=True),
    **summing("index_add index_reduce scatter_add scatter_reduce", composite=True, constrain=_IN_RANGE),
    **summing("bincount", constrain=constraints.non_negative(), data_shaped=True),
    **summing("histc histogram histogramdd", steps=True),
    **summing("nanquantile quantile", constrain=constraints.probabilities(Arg(1, "q"))),
    **ranking("_aminmax amax amin aminmax msort"),
    **ranking("cummax cummin max median min nanmedian", canonical=canonical.ranked()),
    **ranking("argmax argmin", canonical=canonical.ranked(output=0)),
    **ranking("mode", canonical=canonical.ranked(LAST_DIM)),
    **ranking("kthvalue", canonical=canonical.ranked(Arg(2, "dim", default=-1))),
    **ranking("sort", canonical=canonical.ranked(LAST_DIM, distinct=True, stable=_STABLE)),
    **ranking("argsort", canonical=canonical.ranked(LAST_DIM, output=0, distinct=True, stable=_STABLE)),
    **ranking(
        "topk",
        canonical=canonical.ranked(Arg(2, "dim", default=-1), distinct=True, ordered=Arg(4, "sorted", default=True)),
    ),
    **_rows("empty empty_like empty_strided new_empty new_empty_strided", Kind.SHAPE_ONLY),
    **summing("det inverse logdet matrix_power pinverse slogdet", constrain=constraints.well_conditioned(INPUT)),
    **summing("matrix_exp geqrf orgqr ormqr"),
    **summing("cholesky", constrain=constraints.positive_definite()),
    **summing("cholesky_inverse", constrain=constraints.dominant_diagonal(INPUT, Arg(1, "upper"))),
    **summing("cholesky_solve", constrain=constraints.dominant_diagonal(Arg(1, "input2"), Arg(2, "upper"))),
    **summing("triangular_solve", constrain=constraints.dominant_diagonal(Arg(1, "A"))),
    **summing("qr", constrain=constraints.well_conditioned(), canonical=canonical.qr_factors),
    **summing("svd", constrain=constraints.well_conditioned(), canonical=canonical.svd_factors()),
}
