"""All the metrics of one output, gathered in one pass over its blocks."""

import math
from dataclasses import dataclass

import torch

from bench_functions.arguments import widened
from checker.records import Metrics
from checker.scoring.blocks import as_matrix, blocks
from checker.scoring.precision import Precision, precision_of


@dataclass
class Difference:
    """One block. Elements that are not finite have a magnitude of 0, and an error of 0 unless `unmatched`."""

    error: torch.Tensor
    magnitude: torch.Tensor  # of the bench
    ulp: torch.Tensor
    ulp_error: float  # the largest
    unmatched: torch.Tensor | None  # NaN or infinity on one side only


def squares(tensor: torch.Tensor) -> float:
    return _dot(tensor, tensor)


def _dot(left: torch.Tensor, right: torch.Tensor) -> float:
    return torch.vdot(left.reshape(-1), right.reshape(-1)).item().real


def _without_non_finite(
    tested: torch.Tensor, bench: torch.Tensor, precision: Precision
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Both sides with 0 wherever either is not finite, and the places where that is a mismatch."""
    if bench.is_complex() or tested.is_complex():
        agreed = ~tested.isfinite() & ~bench.isfinite()
    else:
        # A result within a few roundings of the largest value may fall on either side of it.
        edge = precision.largest * (1 - 2 * precision.slack * precision.eps) if precision.eps < 1 else math.inf
        overflowed = tested.isinf() & (bench * tested.sign() >= edge)
        agreed = overflowed | (tested.isnan() & bench.isnan())
    finite = tested.isfinite() & bench.isfinite()
    return tested.where(finite, 0), bench.where(finite, 0), ~(finite | agreed)


@dataclass
class Tally:
    precision: Precision
    count: int = 0
    error_by_bench: float = 0.0  # their dot product
    bench_squares: float = 0.0
    error_squares: float = 0.0
    max_error: float = 0.0
    max_relative: float = 0.0
    max_ulp: float = 0.0
    unmatched: bool = False

    def add(self, tested: torch.Tensor, bench: torch.Tensor) -> Difference:
        unmatched, ordinary = None, False
        if bench.dtype in (torch.float32, torch.float64) and tested.is_floating_point() and tested.dtype.itemsize <= 4:
            # Only the subtraction needs the bench's precision; float32 is twice as fast for the rest.
            signed, near = tested.to(bench.dtype, copy=True).sub_(bench).float(), bench.float()
            bench_squares, error_squares = squares(near), squares(signed)
            ordinary = 1e-18 < bench_squares < 1e30 and error_squares < 1e30  # and so all is finite
        if not ordinary:
            tested, near = widened(tested), widened(bench)
            if not math.isfinite(squares(tested) + squares(near)):
                tested, near, unmatched = _without_non_finite(tested, near, self.precision)
                unmatched = unmatched if unmatched.any() else None
            signed = tested - near
            near = near.to(signed.dtype)
            bench_squares, error_squares = squares(near), squares(signed)
        error, magnitude = signed.abs(), near.abs()
        ulp, ulp_error = self.precision.ulp(magnitude), 0.0
        if largest := error.amax().item():
            shares = error / ulp
            ulp_error = shares.amax().item()
            relative = torch.div(error, magnitude, out=shares).nan_to_num_(0.0, 0.0)
            self.max_relative = max(self.max_relative, relative.amax().item())
            self.error_by_bench += _dot(signed, near)
        self.count += near.numel()
        self.bench_squares += bench_squares
        self.error_squares += error_squares
        self.max_error = max(self.max_error, largest)
        self.max_ulp = max(self.max_ulp, ulp_error)
        self.unmatched |= unmatched is not None
        return Difference(error, magnitude, ulp, ulp_error, unmatched)

    def include(self, other: "Tally") -> None:
        """Of another part of the same output."""
        self.count += other.count
        self.error_by_bench += other.error_by_bench
        self.bench_squares += other.bench_squares
        self.error_squares += other.error_squares
        self.max_error = max(self.max_error, other.max_error)
        self.max_relative = max(self.max_relative, other.max_relative)
        self.max_ulp = max(self.max_ulp, other.max_ulp)
        self.unmatched |= other.unmatched

    @property
    def tested_squares(self) -> float:
        return max(0.0, self.bench_squares + 2 * self.error_by_bench + self.error_squares)

    @property
    def relative_rms(self) -> float:
        return math.sqrt(self.error_squares / self.bench_squares) if self.bench_squares else math.inf

    def metrics(self, budget_share: float = 0.0) -> Metrics:
        product = self.bench_squares + self.error_by_bench
        norms = math.sqrt(self.tested_squares) * math.sqrt(self.bench_squares)
        cosine = 1.0 if not self.max_error else max(-1.0, min(1.0, product / norms)) if norms else 0.0
        rms = math.sqrt(self.error_squares / max(self.count, 1))
        return Metrics(cosine, self.max_error, self.max_relative, rms, self.max_ulp, budget_share)


def unmatched_metrics() -> Metrics:
    """For a NaN or infinity on one side only, where the other elements alone could read as a perfect match."""
    return Metrics(math.nan, *[math.inf] * 5)


def measure(tested: torch.Tensor, bench: torch.Tensor) -> Metrics:
    """The metrics of two tensors of one shape, with no verdict."""
    tally = Tally(precision_of(tested.dtype))
    tested, bench = as_matrix(tested), as_matrix(bench)
    for block in blocks(bench):
        tally.add(tested[block], bench[block])
    return unmatched_metrics() if tally.unmatched else tally.metrics()
