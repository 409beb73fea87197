"""What rounding to a dtype can explain."""

from dataclasses import dataclass
from functools import cache

import torch

_EXPONENT_BITS = {torch.float32: (torch.int32, 0x7F800000), torch.float64: (torch.int64, 0x7FF0000000000000)}


@dataclass(frozen=True)
class Precision:
    eps: float
    largest: float
    smallest: float  # the magnitude below which the spacing stops shrinking
    slack: int  # honest kernels of this dtype make this many times the error of one rounding
    accumulator_eps: float

    def ulp(self, magnitude: torch.Tensor) -> torch.Tensor:
        """The dtype's spacing at each magnitude."""
        integer, mask = _EXPONENT_BITS[magnitude.dtype]
        return (magnitude.view(integer) & mask).view(magnitude.dtype).clamp_min_(self.smallest).mul_(self.eps)


@cache
def precision_of(dtype: torch.dtype) -> Precision:
    if not (dtype.is_floating_point or dtype.is_complex):
        return Precision(1.0, float("inf"), 1.0, 1, 1.0)
    info = torch.finfo(dtype)
    # Accelerators flush float32 and bfloat16 subnormals. Those of float16 are ordinary gradient values.
    smallest = info.tiny / info.eps if info.tiny < 1e-30 else info.tiny
    # Half types are computed in float32 and rounded once. A float64 bench is no better than a float64 kernel.
    slack = {32: 8, 64: 1024}.get(info.bits, 1)
    return Precision(info.eps, info.max, smallest, slack, min(info.eps, 2.0**-23))


def is_inexact(value: object) -> bool:
    """Whether a value is a real or complex floating-point tensor."""
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
