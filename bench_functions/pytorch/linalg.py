"""Matrix functions, and the namespaces `torch.linalg`, `torch.fft` and `torch.special`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from bench_functions import canonical
from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table
from bench_functions.arguments import INPUT, Arg, widened
from bench_functions.constraints import (
    all_of,
    dominant_diagonal,
    mapped,
    pivots,
    positive_definite,
    well_conditioned,
    when,
)
from bench_functions.pytorch.rows import Rows

rows = Rows(torch, torch.Tensor)
linalg = Rows(torch.linalg)
special = Rows(torch.special)

_REGULAR = well_conditioned()
_DEFINITE = positive_definite()


def _uses_singular_values(arguments: Arguments) -> bool:
    return arguments.get(1, "ord") in ("nuc", 2, -2)


def _with_positive_determinant(matrix: torch.Tensor) -> torch.Tensor:
    sign = torch.linalg.slogdet(widened(matrix)).sign.conj()
    return torch.cat([matrix[..., :1, :] * sign[..., None, None], matrix[..., 1:, :]], -2)


def with_fixed_signs(row: Api, transposed: bool = False) -> Api:
    """The sign of an eigenvector or a singular vector is open and its gradient follows it, so both sides fix it."""

    def decompose(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        factors = row.reference(*args, **kwargs)
        if len(factors) == 2:
            return factors[0], factors[1] * canonical.column_phases(factors[1].detach()).conj()
        left, values, right = factors
        rank, right = values.shape[-1], right.mH if transposed else right
        phases = canonical.column_phases(left[..., :rank].detach()).conj()
        left, right = (torch.cat([side[..., :rank] * phases, side[..., rank:]], -1) for side in (left, right))
        return left, values, right.mH if transposed else right

    return row.derive(decompose, path=decompose)


def _explicit_cutoff(cutoff: Arg, arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
    """Which singular values count as zero depends on the dtype by default, and the bench has another."""
    matrix = INPUT(arguments)
    if cutoff(arguments) is None and arguments.get(None, "atol") is None:
        cutoff.set(arguments, torch.finfo(matrix.dtype).eps * max(matrix.shape[-2:]))
    return [Reading(arguments)]


TABLE: Table = {
    **rows.summing("det inverse lu matrix_power pinverse slogdet", constrain=_REGULAR),
    **rows.summing("logdet", constrain=all_of(_REGULAR, mapped(INPUT, _with_positive_determinant))),
    **rows.summing("geqrf matrix_exp orgqr ormqr"),
    **rows.summing("cholesky", constrain=_DEFINITE),
    **rows.summing("cholesky_inverse", constrain=dominant_diagonal(INPUT, Arg(1, "upper"))),
    **rows.summing("cholesky_solve", constrain=dominant_diagonal(Arg(1, "input2"), Arg(2, "upper"))),
    **rows.summing("triangular_solve", constrain=dominant_diagonal(Arg(1, "A"))),
    **rows.summing("lu_solve", constrain=all_of(dominant_diagonal(Arg(1, "LU_data")), pivots(Arg(2, "LU_pivots")))),
    **rows.exact("lu_unpack", constrain=pivots(Arg(1, "LU_pivots"))),
    **rows.summing("qr", constrain=_REGULAR, canonical=canonical.qr_factors),
    **rows.summing("svd", constrain=_REGULAR, canonical=canonical.svd_factors()),
}

LINALG: Table = {
    **linalg.exact("diagonal"),
    **linalg.exact("matrix_rank", constrain=when(Arg(None, "hermitian"), _DEFINITE, _REGULAR)),
    **linalg.pointwise("vander", gradient=Kind.SUMMING),
    **linalg.accumulating("matmul", autocast=True),
    **linalg.summing("multi_dot vecdot", autocast=True),
    **linalg.summing("cross householder_product matrix_exp norm tensorinv tensorsolve vector_norm"),
    **linalg.summing("matrix_norm", constrain=when(_uses_singular_values, _REGULAR)),
    **linalg.summing("cond det inv inv_ex lu lu_factor lu_factor_ex matrix_power slogdet", constrain=_REGULAR),
    **linalg.summing("solve solve_ex svdvals", constrain=_REGULAR),
    **linalg.summing(
        "pinv",
        constrain=when(Arg(None, "hermitian"), _DEFINITE, _REGULAR),
        restore=partial(_explicit_cutoff, Arg(1, "rtol", "rcond")),
    ),
    **linalg.summing("cholesky cholesky_ex eigvalsh ldl_factor ldl_factor_ex", constrain=_DEFINITE),
    **linalg.summing("solve_triangular", constrain=dominant_diagonal()),
    **linalg.summing("lu_solve", constrain=all_of(dominant_diagonal(Arg(0, "LU")), pivots(Arg(1, "pivots")))),
    **linalg.summing(
        "lstsq", constrain=_REGULAR, canonical=canonical.only(0), restore=partial(_explicit_cutoff, Arg(2, "rcond"))
    ),
    **linalg.summing("qr", constrain=_REGULAR, canonical=canonical.qr_factors),
    **linalg.summing("svd", constrain=_REGULAR, canonical=canonical.svd_factors(transposed=True)),
    **linalg.summing("eigh", constrain=_DEFINITE, canonical=canonical.hermitian_eigenpairs),
    **linalg.summing("eig eigvals", constrain=_DEFINITE, canonical=canonical.eigenpairs),
}

FFT: Table = {
    **Rows(torch.fft).exact("fftshift ifftshift"),
    **Rows(torch.fft).pointwise("fftfreq rfftfreq"),
    **Rows(torch.fft).summing(
        " ".join(f"{form}fft{rank}" for form in ("", "i", "r", "ir", "h", "ih") for rank in ("", "2", "n"))
    ),
}

SPECIAL: Table = {
    **special.pointwise(
        """digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln i0 i0e i1 i1e log1p log_ndtr
        logit modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 ndtr ndtri polygamma psi
        scaled_modified_bessel_k0 scaled_modified_bessel_k1 sinc xlog1py xlogy zeta"""
    ),
    **special.pointwise("softmax", gradient=Kind.ROWWISE),
    **special.rowwise("airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 log_softmax multigammaln spherical_bessel_j0"),
    **special.rowwise(" ".join(name for name in vars(torch.special) if "_polynomial_" in name)),
    **special.summing("logsumexp"),
    **special.exact("round"),
}
