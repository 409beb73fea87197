"""The narrow number formats, and the rule for values that may fall either side of a rounding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Api, Arguments, Reading, Recorded, Unsupported
from bench_functions.arguments import Arg
from bench_functions.ascend.rows import Open

# Of a value's size. Ascend's kernels take up to three steps in float16 on the way to an integer.
KERNEL_PRECISION = 3 * 2.0**-11


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype  # of the tensor that holds it
    lowest: float
    highest: float
    bits: int = 8
    mantissa: int | None = None  # the bits after the point, if it is floating
    least_exponent: int = 0

    def rounded(self, x: Tensor) -> Tensor:
        """To the nearest value, or the even one of two. Large values saturate."""
        x = x.clamp(self.lowest, self.highest)
        if self.mantissa is None:
            return x.round()
        step = torch.exp2((x.frexp().exponent - 1).clamp(min=self.least_exponent).to(x.dtype) - self.mantissa)
        return (x / step).round() * step

    def encoded(self, values: Tensor) -> Tensor:
        """Four-bit values are packed along the last axis, the first one lowest."""
        if self.bits > 4:
            return values.to(self.dtype)
        codes = values.long() & 15
        if self.mantissa is not None:
            codes = torch.bucketize(values.abs().contiguous(), self._magnitudes(values)) + 8 * (values < 0)
        shifts = self._shifts(values)
        return (codes.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).to(self.dtype)

    def decoded(self, stored: Tensor, axis: int = -1) -> Tensor:
        """In float64. `axis` is the packed one."""
        if self.bits > 4:
            return stored.double()
        codes = (stored.movedim(axis, -1).long()[..., None] >> self._shifts(stored) & 15).flatten(-2).movedim(-1, axis)
        if self.mantissa is None:
            return ((codes ^ 8) - 8).double()
        return self._magnitudes(stored.double())[codes & 7] * (1 - 2 * (codes >> 3))

    def _shifts(self, beside: Tensor) -> Tensor:
        return torch.arange(0, 8 * self.dtype.itemsize, 4, device=beside.device)

    def _magnitudes(self, like: Tensor) -> Tensor:
        return self.rounded(torch.arange(25, dtype=like.dtype, device=like.device) / 4).unique()


INT8 = Format(torch.int8, -128, 127)
INT4 = Format(torch.int32, -8, 7, bits=4)
E2M1 = Format(torch.uint8, -6, 6, bits=4, mantissa=1)
_FORMATS = {
    "int8": INT8,
    "uint8": Format(torch.uint8, 0, 255),
    "int32": Format(torch.int32, -(2**31), 2**31 - 1, bits=32),
    "int4": INT4,
    "float8_e4m3fn": Format(torch.float8_e4m3fn, -448, 448, mantissa=3, least_exponent=-6),
    "float8_e5m2": Format(torch.float8_e5m2, -57344, 57344, mantissa=2, least_exponent=-14),
    "float4_e2m1fn_x2": E2M1,
}
# torch_npu takes a dtype or a number: torch's own, or 256 more than CANN's.
_SPELLINGS = {
    "int8": (1, 12, 258, "qint8"),
    "uint8": (0, 13, 260, "quint8"),
    "int32": (3, 14, 259, "qint32"),
    "int4": (16, 285, "quint4x2"),
    "float16": (5, 257),
    "float32": (6, 256),
    "int16": (2, 262),
    "int64": (4, 265),
    "bool": (11, 268),
    "bfloat16": (15, 283),
    "float8_e5m2": (23, 291),
    "float8_e4m3fn": (24, 292),
    "float8_e8m0fnu": (44, 293),
    "float4_e2m1fn_x2": (45, 296),
    "float4_e1m2fn_x2": (297,),
    "hifloat8": (290,),
}


def dtype_named(dtype: Any) -> str:
    given = dtype if isinstance(dtype, int) else str(dtype).removeprefix("torch.")
    return next((name for name, spellings in _SPELLINGS.items() if given in spellings), str(given))


def with_numbered_dtype(row: Api, argument: Arg) -> Api:
    """A row of torch's own dtypes, for an API that also takes a number for one."""

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> Iterable[Reading]:
        if isinstance(number := argument(arguments), int):
            if not isinstance(dtype := getattr(torch, dtype_named(number), None), torch.dtype):
                raise Unsupported(f"the dtype number {number} is not known")
            argument.set(arguments, dtype)
        return row.readings(arguments, recorded)

    return row.derive(restore=restore)


def format_of(dtype: Any) -> Format:
    if (name := dtype_named(dtype)) not in _FORMATS:
        raise Unsupported(f"the reference does not cover the format {name}")
    return _FORMATS[name]


def quantised(values: Tensor, to: Format = INT8, size: Any = 0, precision: float = KERNEL_PRECISION) -> Open:
    """The values, rounded to a format.

    A device's element may be the next one up or down, but only where the unrounded value lies within `precision` of
    the boundary between the two. That is relative to the value plus `size`, which stands for terms that cancel in it.
    """
    usual = to.rounded(values.nan_to_num(0))

    def settle(given: Tensor) -> Tensor:
        found, reach = to.decoded(given), precision * (values.abs() + size)
        if to.mantissa is None:
            reach = reach.clamp(max=0.5)
        right = (to.rounded(values - reach) <= found) & (found <= to.rounded(values + reach))
        form = usual.to(found.dtype).where(right | ~values.isfinite(), found)
        if to.mantissa is None:
            return form.to(to.dtype)
        # As integers, since the budget of a floating-point output would allow several steps.
        return to.encoded(form + 0.0).view(torch.uint8)

    return Open(to.encoded(usual), settle)


def scaled_to_fit(
    x: Tensor, peaks: Tensor, to: Format = INT8, size: Any = 0, precision: float = KERNEL_PRECISION
) -> tuple[Open, Tensor]:
    """Dynamic quantisation: the values and their scales. `peaks` broadcast to `x`, and become the format's highest."""
    scales = peaks / to.highest
    divisors = scales.where(scales != 0, 1)
    return quantised(x / divisors, to, size / divisors, precision), scales


def per_token(x: Tensor, to: Format = INT8, size: Any = 0) -> tuple[Open, Tensor]:
    values, scales = scaled_to_fit(x, x.abs().amax(-1, keepdim=True), to, size)
    return values, scales[..., 0]
