"""Products, factorisations, banded matrices and Fourier transforms."""

from typing import Any

import torch
from torch import Tensor, linalg

from bench_functions import canonical, constraints
from bench_functions.adapters import adapted, converted, respelled
from bench_functions.api import Api, Arguments, Kind, Table
from bench_functions.arguments import Arg, axes, beside, cast, is_integer, plain, spread
from bench_functions.constraints import ascending, well_conditioned
from bench_functions.pytorch import TORCH, redefined, same
from bench_functions.pytorch.linalg import FFT, LINALG
from bench_functions.variants import complex_if_recorded


def _scaled_sum(input: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """For integers the factors are cut to integers too."""
    return int(beta) * input + int(alpha) * product if is_integer(input) else beta * input + alpha * product


def cond(input: Tensor, p: Any = None) -> Tensor:
    return linalg.matrix_norm(input, p or 2) * linalg.matrix_norm(input.inverse(), p or 2)


def dot(input: Tensor, other: Tensor) -> Tensor:
    """As NumPy's."""
    return torch.tensordot(input, other, ([-1], [max(other.ndim - 2, 0)]))


def batch_dot(x1: Tensor, x2: Tensor, axes: Any = None) -> Tensor:
    first, second = spread((-1, max(x2.ndim - 2, 1)) if axes is None else axes, 2)
    left, right = x1.movedim(first, -1), x2.movedim(second, 1)
    product = left.reshape(len(left), -1, left.shape[-1]) @ right.reshape(*right.shape[:2], -1)
    return product.reshape(len(left), *(left.shape[1:-1] + right.shape[2:] or (1,)))


def tensor_dot(x1: Tensor, x2: Tensor, axes: Any) -> Tensor:
    return torch.tensordot(x1, x2, axes if isinstance(axes, int) else [list(spread(side)) for side in axes])


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    return linalg.cross(input, other, dim=input.shape.index(3) if dim is None else dim)


def norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """Of a matrix, an order means the matrix norm."""
    if ord in (torch.inf, -torch.inf) and len(dims := axes(dim) or range(input.ndim)) == 1:
        pick = torch.max if ord > 0 else torch.min  # unlike in `amax`, a tie has one winner
        return pick(cast(input, dtype).abs(), dims[0], keepdim).values
    return linalg.norm(cast(input, dtype), plain(ord), axes(dim), keepdim)


def vector_norm(input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return linalg.vector_norm(cast(input, dtype), ord, axes(dim), keepdim)


def matrix_norm(input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, **dtype: Any) -> Tensor:
    return norm(input, ord, dim, keepdim, **dtype)


def svd(input: Tensor, full_matrices: bool = False, compute_uv: bool = True) -> Any:
    if full_matrices and compute_uv and input.shape[-1] != input.shape[-2]:
        input = input.detach()  # the vectors that complete a basis are open, and so is their gradient
    u, s, v_transposed = linalg.svd(input, full_matrices=full_matrices)
    return (s, u, v_transposed.mH) if compute_uv else s


def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    permutation, lower, upper = torch.lu_unpack(LU_data, LU_pivots.int())
    factors = (lower, upper) if unpack_data else (None, None)
    return (permutation if unpack_pivots else None, *factors)


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "REFLECT",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Tensor:
    window = input.real.new_ones(win_length or n_fft) if window is None else window
    output = input.stft(n_fft, hop_length, win_length, window, center, pad_mode.lower(), normalized, onesided, True)
    if return_complex is None:
        return_complex = input.is_complex() or window.is_complex()
    return output if return_complex else torch.view_as_real(output)


def _as_complex(_: Arguments, outputs: list[Any]) -> list[Any]:
    """A part that is 0 by symmetry has the error of the whole number."""
    return [output if output.is_complex() else torch.view_as_complex(output.contiguous()) for output in outputs]


def _offsets(input: Tensor) -> Tensor:
    """Of each element of a matrix: the diagonal that it lies on."""
    rows, columns = (torch.arange(size, device=input.device) for size in input.shape[-2:])
    return columns - rows.unsqueeze(1)


def matrix_band_part(input: Tensor, lower: Any, upper: Any) -> Tensor:
    offsets = _offsets(input)
    return input.where(((lower < 0) | (offsets >= -lower)) & ((upper < 0) | (offsets <= upper)), 0)


def _band(input: Tensor, k: Any, align: str) -> tuple[list[tuple[int, int, int]], int]:
    """From the highest diagonal down: its offset, length and place in its packed row. Then the length of those rows."""
    low, high = spread(k, 2)
    lengths = {offset: input.diagonal(offset, -2, -1).shape[-1] for offset in range(high, low - 1, -1)}
    longest, (above, below) = max(lengths.values()), align.split("_")
    return [
        (offset, length, longest - length if (above if offset >= 0 else below) == "RIGHT" else 0)
        for offset, length in lengths.items()
    ], longest


def matrix_diag_part(input: Tensor, k: Any, padding_value: Any, align: str = "RIGHT_LEFT") -> Tensor:
    band, longest = _band(input, k, align)
    packed = beside(input, padding_value).detach().expand(*input.shape[:-2], len(band), longest).clone()
    for row, (offset, length, start) in enumerate(band):
        packed[..., row, start : start + length] = input.diagonal(offset, -2, -1)
    return packed.squeeze(-2)


def matrix_set_diag(input: Tensor, diagonal: Tensor, k: Any = 0, align: str = "RIGHT_LEFT") -> Tensor:
    band, longest = _band(input, k, align)
    packed = diagonal.to(input.dtype).reshape(*input.shape[:-2], len(band), longest)
    for row, (offset, length, start) in enumerate(band):
        input = input.diagonal_scatter(packed[..., row, start : start + length], offset, -2, -1)
    return input


def matrix_diag(
    input: Tensor, k: Any = 0, num_rows: Any = -1, num_cols: Any = -1, padding_value: Any = 0, align: str = "RIGHT_LEFT"
) -> Tensor:
    low, high = spread(k, 2)
    least = input.shape[-1] - min(high, 0), input.shape[-1] + max(low, 0)
    given = plain((num_rows, num_cols))
    if given == (-1, -1):
        given = max(least), max(least)
    sizes = [fewest if size == -1 else size for size, fewest in zip(given, least, strict=True)]
    blank = beside(input, padding_value).detach().expand(*input.shape[: -1 if low == high else -2], *sizes).clone()
    return matrix_set_diag(blank, input, k, align)


_SCALED_SUMS = redefined(
    addbmm=lambda input, batch1, batch2, beta=1, alpha=1: beta * input + alpha * (batch1 @ batch2).sum(0),
    addmm=lambda input, mat1, mat2, beta=1, alpha=1: beta * input + alpha * (mat1 @ mat2),
    addmv=lambda input, mat, vec, beta=1, alpha=1: _scaled_sum(input, mat @ vec, beta, alpha),
    addr=lambda input, vec1, vec2, beta=1, alpha=1: _scaled_sum(input, vec1.outer(vec2), beta, alpha),
    baddbmm=lambda input, batch1, batch2, beta=1, alpha=1: beta * input + alpha * (batch1 @ batch2),
)

TABLE: Table = {
    # MindSpore composes these from a product and a sum, and rounds each.
    **{name: row.derive(composite=False) for name, row in _SCALED_SUMS.items()},
    **same(
        """cdist cholesky cholesky_inverse cholesky_solve det einsum geqrf ger inner inverse
        kron matmul matrix_exp matrix_power mm orgqr outer pdist"""
    ),
    **redefined(
        bmm=lambda input, mat2: input @ mat2,
        cross=cross,
        dot=dot,
        mv=lambda mat, vec: mat.mv(vec),
        norm=norm,
        ormqr=lambda input, tau, other, left=True, transpose=False: input.ormqr(tau, other, left, transpose),
        qr=lambda input, mode="reduced": linalg.qr(input, mode),
        trace=lambda input: input.diagonal().sum(),
    ),
    "batch_dot": TORCH["bmm"].derive(batch_dot),
    "cond": LINALG["cond"].derive(cond),
    "eig": LINALG["eig"],
    "eigvals": LINALG["eigvals"],
    "log_matrix_determinant": TORCH["slogdet"],
    "logdet": TORCH["logdet"].derive(
        constrain=constraints.positive_definite()
    ),  # of a negative determinant there is no gradient to judge
    "lstsq": Api(lambda input, A: linalg.pinv(input) @ A, Kind.SUMMING, constrain=well_conditioned()),
    "lu_solve": TORCH["lu_solve"].derive(lambda b, LU_data, LU_pivots: linalg.lu_solve(LU_data, LU_pivots.int(), b)),
    "lu_unpack": TORCH["lu_unpack"].derive(lu_unpack),
    "matrix_band_part": Api(matrix_band_part, Kind.EXACT),
    "matrix_determinant": TORCH["det"],
    "matrix_diag": Api(matrix_diag, Kind.EXACT, constrain=ascending(Arg(1, "k"))),
    "matrix_diag_part": Api(matrix_diag_part, Kind.EXACT, constrain=ascending(Arg(1, "k"))),
    "matrix_norm": TORCH["norm"].derive(matrix_norm),
    "matrix_set_diag": Api(matrix_set_diag, Kind.EXACT, constrain=ascending(Arg(2, "k"))),
    "matrix_solve": Api(
        lambda matrix, rhs, adjoint=False: linalg.solve(matrix.mH if adjoint else matrix, rhs),
        Kind.SUMMING,
        constrain=well_conditioned(Arg(0, "matrix")),
    ),
    "pinv": adapted(LINALG["pinv"], converted(plain, Arg(None, "atol"), Arg(None, "rtol"))),
    "slogdet": complex_if_recorded(TORCH["slogdet"]),
    "stft": Api(stft, Kind.SUMMING, composite=True, canonical=_as_complex),
    "svd": complex_if_recorded(TORCH["svd"].derive(svd, canonical=canonical.svd_factors(u=1, s=0))),
    "tensor_dot": TORCH["tensordot"].derive(tensor_dot),
    "vecdot": TORCH["dot"].derive(lambda input, other, *, dim=-1: (input.conj() * other).sum(dim)),
    "vector_norm": TORCH["norm"].derive(vector_norm),
    **FFT,
    **{name: respelled(FFT[name], "n, d, dtype") for name in ("fftfreq", "rfftfreq")},
}
