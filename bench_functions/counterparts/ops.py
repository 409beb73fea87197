"""What `mint` lacks and `mindspore.ops` has with torch's meaning."""

from bench_functions.api import Arguments
from bench_functions.signatures import Signature

# The parameters after the first, in torch's order, and the functions that take them.
_SIGNATURES = {
    "": """angle argwhere atleast_1d atleast_2d atleast_3d bessel_j0 bessel_j1 bessel_y0 bessel_y1 column_stack conj
        deg2rad det digamma eig eigvals fliplr flipud geqrf i0 i0e isposinf isreal lgamma logdet matrix_exp msort
        positive rad2deg sgn signbit slogdet softsign tanhshrink view_as_real vstack""",
    "other": """bitwise_left_shift bitwise_right_shift copysign fmax fmin hypot igamma igammac inner kron lcm ldexp
        nextafter zeta""",
    "sections as indices_or_sections": "dsplit hsplit vsplit",
    "sections as indices_or_sections, dim as axis": "tensor_split",
    "source, destination": "moveaxis movedim",
    "n, dim, norm": "fft hfft ifft ihfft irfft rfft",
    "s, dim, norm": "fft2 fftn hfft2 hfftn ifft2 ifftn ihfft2 ihfftn irfft2 irfftn rfft2 rfftn",
    "dim": "fftshift ifftshift",
    "upper": "cholesky cholesky_inverse",
    "input2, upper": "cholesky_solve",
    "LU_data, LU_pivots": "lu_solve",
    "LU_pivots, unpack_data, unpack_pivots": "lu_unpack",
    "input2 as tau, input3 as other, left, transpose": "ormqr",
    "input2": "householder_product orgqr",
    "rtol": "pinv",
    "n": "matrix_power",
    "p": "cond mvlgamma pdist",
    "p, training": "dropout1d dropout3d",
    "tau, hard, dim": "gumbel_softmax",
    "eps": "logit",
    "alpha": "celu",
    "values": "heaviside",
    "groups": "channel_shuffle",
    "downscale_factor": "pixel_unshuffle",
    "offset": "diagflat",
    "offset, dim1, dim2": "diag_embed diagonal",
    "src, offset, dim1, dim2": "diagonal_scatter",
    "src, dim as axis, index": "select_scatter",
    "src, dim as axis, start, end, step": "slice_scatter",
    "vec1, vec2, beta, alpha": "addr",
    "mask, value": "masked_fill",
    "dim as axis, index, value": "index_fill",
    "p, dim as axis, maxnorm": "renorm",
    "r, with_replacement": "combinations",
    "correction, fweights, aweights": "cov",
    "other, p": "dist",
    "y, dim as axis": "vecdot",
    "x, dx, dim": "trapezoid trapz",
    "dim as axis": "logcumsumexp",
    "dim as axis, keepdim as keepdims, dtype": "nanmean",
    "q, dim as axis, keepdim as keepdims": "nanquantile quantile",
    "end, steps, base, dtype": "logspace",
    "col, offset, dtype": "tril_indices triu_indices",
    "size, align_corners": "affine_grid",
    "input2, weight, bias": "bilinear",
    "x2, dim, eps": "cosine_similarity",
    "output_size, return_indices": "adaptive_max_pool3d",
    "kernel_size, stride, padding, dilation, ceil_mode, return_indices": "max_pool3d",
    "indices, kernel_size, stride, padding, output_size": "max_unpool1d max_unpool3d",
    "norm_type, kernel_size, stride, ceil_mode": "lp_pool1d lp_pool2d",
    "target, var, full, eps, reduction": "gaussian_nll_loss",
    "target as targets, margin, reduction": "hinge_embedding_loss",
    "target, reduction, delta": "huber_loss",
    "input2, target, margin, reduction": "margin_ranking_loss",
    "target, p, margin, weight, reduction": "multi_margin_loss",
    "target, reduction": "multilabel_margin_loss",
    "target, weight, reduction": "multilabel_soft_margin_loss",
    "positive, negative, margin, p, eps, swap, reduction": "triplet_margin_loss",
}
_RENAMED = {"bilinear": "bidense", "householder_product": "orgqr", "i0e": "bessel_i0e", "trapezoid": "trapz"}
_INTEGERS = {"logspace": "base", "multi_margin_loss": "margin"}  # torch takes a float there
SIGNATURES = {name: f"input, /, {text}" for text, names in _SIGNATURES.items() for name in names.split()}


def in_ops(name: str, call: Arguments) -> tuple[str, Arguments] | None:
    signature = Signature(SIGNATURES[name])
    args, named = signature.translate(call.args, call.kwargs)
    if not args or not named.keys() <= set(signature.our_names.values()):
        return None
    if name.endswith(("fft2", "fftn", "shift")) and isinstance(named.get("dim"), int):
        named["dim"] = (named["dim"],)
    if (key := _INTEGERS.get(name, "")) in named and named[key] % 1 == 0:
        named[key] = int(named[key])
    return f"Functional.{_RENAMED.get(name, name)}", Arguments(args, named)
