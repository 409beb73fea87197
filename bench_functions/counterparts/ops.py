"""What `mint` lacks and `mindspore.ops` has with torch's meaning."""

from bench_functions.api import Arguments

_FFT = " ".join(f"{form}fft{{0}}" for form in ("", "i", "r", "ir", "h", "ih"))
# The parameters after the first, in torch's order, and the functions that take them. `dim:axis` is a renaming.
_SIGNATURES = {
    "": """angle argwhere atleast_1d atleast_2d atleast_3d bessel_j0 bessel_j1 bessel_y0 bessel_y1 column_stack conj
        deg2rad det digamma eig eigvals fliplr flipud geqrf i0 i0e isposinf isreal lgamma logdet matrix_exp msort
        positive rad2deg sgn signbit slogdet softsign tanhshrink view_as_real vstack""",
    "other": """bitwise_left_shift bitwise_right_shift copysign fmax fmin hypot igamma igammac inner kron lcm ldexp
        nextafter zeta""",
    "sections:indices_or_sections": "dsplit hsplit vsplit",
    "sections:indices_or_sections dim:axis": "tensor_split",
    "source destination": "moveaxis movedim",
    "n dim norm": _FFT.format(""),
    "s dim norm": f"{_FFT.format(2)} {_FFT.format('n')}",
    "dim": "fftshift ifftshift",
    "upper": "cholesky cholesky_inverse",
    "input2 upper": "cholesky_solve",
    "LU_data LU_pivots": "lu_solve",
    "LU_pivots unpack_data unpack_pivots": "lu_unpack",
    "input2:tau input3:other left transpose": "ormqr",
    "input2": "householder_product orgqr",
    "rtol": "pinv",
    "n": "matrix_power",
    "p": "cond mvlgamma pdist",
    "p training": "dropout1d dropout3d",
    "tau hard dim": "gumbel_softmax",
    "eps": "logit",
    "alpha": "celu",
    "values": "heaviside",
    "groups": "channel_shuffle",
    "downscale_factor": "pixel_unshuffle",
    "offset": "diagflat",
    "offset dim1 dim2": "diag_embed diagonal",
    "src offset dim1 dim2": "diagonal_scatter",
    "src dim:axis index": "select_scatter",
    "src dim:axis start end step": "slice_scatter",
    "vec1 vec2 beta alpha": "addr",
    "mask value": "masked_fill",
    "dim:axis index value": "index_fill",
    "p dim:axis maxnorm": "renorm",
    "r with_replacement": "combinations",
    "correction fweights aweights": "cov",
    "other p": "dist",
    "y dim:axis": "vecdot",
    "x dx dim": "trapezoid trapz",
    "dim:axis": "logcumsumexp",
    "dim:axis keepdim:keepdims dtype": "nanmean",
    "q dim:axis keepdim:keepdims": "nanquantile quantile",
    "end steps base dtype": "logspace",
    "col offset dtype": "tril_indices triu_indices",
    "size align_corners": "affine_grid",
    "input2 weight bias": "bilinear",
    "x2 dim eps": "cosine_similarity",
    "output_size return_indices": "adaptive_max_pool3d",
    "kernel_size stride padding dilation ceil_mode return_indices": "max_pool3d",
    "indices kernel_size stride padding output_size": "max_unpool1d max_unpool3d",
    "norm_type kernel_size stride ceil_mode": "lp_pool1d lp_pool2d",
    "target var full eps reduction": "gaussian_nll_loss",
    "target:targets margin reduction": "hinge_embedding_loss",
    "target reduction delta": "huber_loss",
    "input2 target margin reduction": "margin_ranking_loss",
    "target p margin weight reduction": "multi_margin_loss",
    "target reduction": "multilabel_margin_loss",
    "target weight reduction": "multilabel_soft_margin_loss",
    "positive negative margin p eps swap reduction": "triplet_margin_loss",
}
_RENAMED = {"bilinear": "bidense", "householder_product": "orgqr", "i0e": "bessel_i0e", "trapezoid": "trapz"}
_INTEGERS = {"logspace": ["base"], "multi_margin_loss": ["margin"]}  # torch takes a float there
PARAMETERS = {name: signature.split() for signature, names in _SIGNATURES.items() for name in names.split()}


def in_ops(name: str, call: Arguments) -> tuple[str, Arguments] | None:
    theirs = {parameter.partition(":")[0]: parameter.rpartition(":")[2] for parameter in PARAMETERS[name]}
    named = dict(zip(theirs, call.args[1:], strict=False)) | call.kwargs
    named = {key: value for key, value in named.items() if value is not None}
    if not call.args or len(call.args) > len(theirs) + 1 or not named.keys() <= theirs.keys():
        return None
    if name.endswith(("fft2", "fftn", "shift")) and isinstance(named.get("dim"), int):
        named["dim"] = (named["dim"],)
    named |= {key: int(named[key]) for key in _INTEGERS.get(name, ()) if named.get(key, 0.5) % 1 == 0}
    renamed = {theirs[key]: value for key, value in named.items()}
    return f"Functional.{_RENAMED.get(name, name)}", Arguments(call.args[:1], renamed)
