"""All the metrics of one output, gathered in one pass over its blocks."""

import math
from dataclasses import dataclass

import torch

from checker.records import Metrics
from checker.scoring.blocks import as_matrix, blocks, widened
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
    if bench.is_complex():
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
    product: float = 0.0
    tested_squares: float = 0.0
    bench_squares: float = 0.0
    error_squares: float = 0.0
    max_error: float = 0.0
    max_relative: float = 0.0
    max_ulp: float = 0.0
    unmatched: bool = False

    def add(self, tested: torch.Tensor, bench: torch.Tensor) -> Difference:
        if bench.dtype not in (torch.float32, torch.float64) or tested.dtype.itemsize > bench.dtype.itemsize:
            bench = widened(bench)
        tested, unmatched = tested.to(bench.dtype), None
        sums = squares(tested), squares(bench)
        if not (1e-20 < sums[1] < 1e30 and sums[0] < 1e30):  # float32 squares leave their range early
            tested, bench = widened(tested), widened(bench)
            sums = squares(tested), squares(bench)
            if not math.isfinite(sum(sums)):
                tested, bench, unmatched = _without_non_finite(tested, bench, self.precision)
                sums = squares(tested), squares(bench)
                unmatched = unmatched if unmatched.any() else None
                self.unmatched |= unmatched is not None
        error, magnitude = (tested - bench).abs(), bench.abs()
        ulp = self.precision.ulp(magnitude)
        largest, ulp_error, error_squares = error.max().item(), 0.0, 0.0
        if largest:
            error_squares = squares(error)
            ulp_error = (error / ulp).max().item()
            self.max_relative = max(self.max_relative, (error / magnitude).nan_to_num_(0.0, 0.0).max().item())
        self.count += bench.numel()
        self.product += _dot(tested, bench) if largest else sums[1]
        self.tested_squares += sums[0]
        self.bench_squares += sums[1]
        self.error_squares += error_squares
        self.max_error = max(self.max_error, largest)
        self.max_ulp = max(self.max_ulp, ulp_error)
        return Difference(error, magnitude, ulp, ulp_error, unmatched)

    @property
    def relative_rms(self) -> float:
        return math.sqrt(self.error_squares / self.bench_squares) if self.bench_squares else math.inf

    def metrics(self, budget_share: float = 0.0) -> Metrics:
        norms = math.sqrt(self.tested_squares) * math.sqrt(self.bench_squares)
        cosine = 1.0 if not self.max_error else max(-1.0, min(1.0, self.product / norms)) if norms else 0.0
        rms = math.sqrt(self.error_squares / max(self.count, 1))
        return Metrics(cosine, self.max_error, self.max_relative, rms, self.max_ulp, budget_share)


def measure(tested: torch.Tensor, bench: torch.Tensor) -> Metrics:
    """The metrics of two tensors of one shape, with no verdict."""
    tally = Tally(precision_of(tested.dtype))
    tested, bench = as_matrix(tested), as_matrix(bench)
    for block in blocks(bench):
        tally.add(tested[block], bench[block])
    return tally.metrics()
