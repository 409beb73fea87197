"""Repairs torch's functions where they are no bench. The tests of oracles and gradients find these."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from bench_functions import special
from bench_functions.adapters import adapted
from bench_functions.api import Api, Arguments, Function, Reading, Recorded
from bench_functions.arguments import INPUT, OTHER, Arg, is_integer
from bench_functions.variants import either

Region = Callable[[Tensor], Tensor]


def _delivered(result: Tensor, returned: Tensor, copies: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """If a function wrote to the copy of a tensor, as in-place forms and `out` do, that tensor takes the result."""
    written = next((tensor for copy, tensor in zip(copies, tensors, strict=True) if copy is returned), None)
    if written is None:
        return result
    return (written if written.shape == result.shape else written.resize_as_(result)).copy_(result)


def _patched(function: Function, region: Region, exact: Function) -> Function:
    """A function of one tensor, with `exact` for the elements in a region."""

    @wraps(function)
    def reference(*args: Any, **kwargs: Any) -> Tensor:
        call = Arguments(list(args), kwargs)
        input, *others = call.tensors
        if not (inside := region(input)).any():
            return function(*args, **kwargs)
        at = inside.flatten().nonzero().squeeze(1)
        # `function` must not see those elements: a slope of NaN stays NaN when it is multiplied by 0.
        copies = [input.put(at, input.new_ones(len(at))), *(other.clone() for other in others)]
        outside = call.with_tensors(copies)
        returned = function(*outside.args, **outside.kwargs)
        options = [value for value in args if value is not input]
        named = {name: value for name, value in kwargs.items() if not isinstance(value, Tensor)}
        values = exact(input.flatten()[at].to(returned.dtype), *options, **named)
        result = returned.put(at, values if returned.requires_grad else values.detach())
        return _delivered(result, returned, copies, call.tensors)

    return reference


def _in_float64(exact: Function, row: Api) -> Api:
    """At a lower precision the reference is the control, which must cancel as honest kernels do."""

    @wraps(row.reference)
    def reference(*args: Any, **kwargs: Any) -> Tensor:
        input = Arguments(list(args), kwargs).tensors[0]
        dtype = torch.get_default_dtype() if is_integer(input) else input.dtype
        return (exact if dtype == torch.float64 else row.reference)(*args, **kwargs)

    return row.derive(reference)


def _overruled(function: Function, exact: Function, only_nans: bool = False) -> Function:
    """`function` only checks the arguments and gives the dtype, or with `only_nans` all but those elements."""

    @wraps(function)
    def reference(*args: Any, **kwargs: Any) -> Tensor:
        call = Arguments(list(args), kwargs)
        copies = [tensor.clone() for tensor in call.tensors]
        given = call.with_tensors([tensor.clone() for tensor in call.tensors])
        given.kwargs.pop("out", None)
        tensors_first = sorted(given.args, key=lambda value: not isinstance(value, Tensor))
        result, trial = exact(*tensors_first, **given.kwargs), call.with_tensors(copies)
        returned = function(*trial.args, **trial.kwargs)
        result = torch.where(returned.isnan(), result.detach(), returned) if only_nans else result
        return _delivered(result.to(returned.dtype), returned, copies, call.tensors)

    return reference


def with_limits(limit: Function, row: Api) -> Api:
    """At an infinite input the usual formula gives NaN, as in `inf * 0`, where the function has a limit."""

    def restore(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
        tensors = [tensor for tensor in arguments.tensors if tensor.is_floating_point()]
        if all(tensor.sum().isfinite() or not tensor.isinf().any() for tensor in tensors):  # a sum is far quicker
            return [Reading(arguments)]
        in_values = row.derive(_overruled(row.reference, limit, only_nans=True))
        in_both = row.derive(_patched(row.reference, torch.isinf, limit)) if len(tensors) == 1 else in_values
        return [
            Reading(arguments, api=in_both),
            Reading(arguments, "the gradient at an infinite input is NaN, as its formula gives", api=in_values),
            Reading(arguments, "an infinite input gives NaN, as the formula does, and not the limit", api=row),
        ]

    return row.derive(restore=restore)


def _with_zero_factor(pole: float, row: Api) -> Api:
    """Of `x * log(y)`, which is 0 for every y where x is 0."""

    def at_pole(call: Arguments) -> Tensor:
        return torch.as_tensor((INPUT(call) == 0) & (OTHER(call) == pole))

    def off_the_pole(call: Arguments) -> None:
        if torch.is_tensor(other := OTHER(call)) and other.requires_grad and at_pole(call).any():
            OTHER.set(call, other.where(~at_pole(call), pole + 1))

    note = "where the factor is 0 at the logarithm's pole, the gradient is NaN, as in 0 / 0"
    return either(adapted(row, off_the_pole), row, lambda call: at_pole(call).any(), note)


def _ignoring_options(function: Callable[[Tensor], Tensor]) -> Function:
    return lambda input, *_, **__: function(input)


def _elu_tail(input: Tensor, alpha: float = 1.0, *_: Any, **__: Any) -> Tensor:
    return alpha * (input.exp() - 1)


def _celu_tail(input: Tensor, alpha: float = 1.0, *_: Any, **__: Any) -> Tensor:
    return alpha * ((input / alpha).exp() - 1)


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Torch's slope is the float32 nearest to 1/6."""
    result = (torch.nn.functional.hardtanh(input.clone() if inplace else input, -3, 3) + 3) / 6
    return input.copy_(result) if inplace else result


def _ldexp(row: Api) -> Api:
    """Torch's gradient is 0 for a negative exponent of an integer dtype."""
    exact = _overruled(row.reference, special.ldexp)

    def reference(input: Tensor, other: Tensor, **out: Tensor) -> Tensor:
        return (exact if is_integer(other) else row.reference)(input, other, **out)

    return row.derive(reference)


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value * _patched(torch.sigmoid, *_TAILS["sigmoid"])(gate)


def _with_sign_of_nan(row: Api) -> Api:
    kept = row.derive(_patched(row.reference, torch.isnan, _ignoring_options(torch.clone)))
    return either(
        row, kept, lambda call: any(x.isnan().any() for x in call.tensors), "the sign of NaN is NaN, as in NumPy"
    )


def _with_triangular(factor: Arg, upper: Arg, row: Api) -> Api:
    """A Cholesky factor's other triangle is never read, so its gradient is 0."""

    def triangle(call: Arguments) -> None:
        factor.set(call, factor(call).triu() if upper(call) else factor(call).tril())

    return either(adapted(row, triangle), row, lambda _: True, "the unused triangle has a gradient too, as in torch")


def _turn_towards_dropped_values(call: Arguments) -> None:
    """Adds a term of value 0 to the matrix. Its slope is how far the dropped singular values turn the kept vectors."""
    matrix, atol, rtol = INPUT(call), call.get(None, "atol"), call.get(1, "rtol", "rcond")
    if not matrix.requires_grad or (atol is None and rtol is None):
        return
    fixed = matrix.detach()
    left, values, right = torch.linalg.svd(fixed, full_matrices=False)
    absolute, relative = (torch.as_tensor(0 if x is None else x, dtype=values.dtype)[..., None] for x in (atol, rtol))
    kept = values > torch.maximum(absolute, relative * values[..., :1])
    across = kept[..., :, None] != kept[..., None, :]
    small = torch.minimum(values[..., :, None], values[..., None, :])
    large = torch.maximum(values[..., :, None], values[..., None, :])
    ratio = torch.where(across, small / large, 0)
    change = left.mH @ (matrix - fixed) @ right.mH
    INPUT.set(call, matrix + left @ (ratio * (ratio * change + change.mH) / (1 - ratio**2)) @ right)


def _with_cutoff(row: Api) -> Api:
    """Torch's gradient of the pseudo-inverse is right only if the singular values below the cutoff are 0."""
    note = "the gradient takes the singular values below the cutoff as 0, as in torch"
    return either(adapted(row, _turn_towards_dropped_values), row, lambda _: True, note)


def _as_strided_scatter(input: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Torch gives the input the gradient of the elements that are overwritten, and not of those that are kept."""
    written = torch.as_strided_scatter(torch.zeros_like(input), torch.ones_like(src), *args, **kwargs) != 0
    return torch.as_strided_scatter(input.detach(), src, *args, **kwargs).where(written, input)


def _without_gradient(name: str, row: Api) -> Api:
    """Torch's in-place form hands its incoming gradient on."""
    return row.derive(_overruled(row.reference, getattr(torch, name))) if row.mutates else row


def _everywhere(input: Tensor) -> Tensor:
    return input.isfinite()


# By bare name: where cancellation or a coarse series leaves fewer than nine digits of the value or of the slope, and
# a form that keeps them.
_TAILS: dict[str, tuple[Region, Function]] = {
    "gelu": (lambda x: (x < -5) & (x > -math.inf), special.gelu),
    "ndtr": (lambda x: x < -5, special.ndtr),
    "log_ndtr": (lambda x: x < -100, special.log_ndtr),
    "erfcx": (lambda x: x > 100, special.far_erfcx),
    **dict.fromkeys(("sigmoid", "expit"), (lambda x: x > 15, lambda x: 1 - (-x).sigmoid())),
    "tanh": (lambda x: x.abs() > 8, lambda x: x.sign() * (1 - 2 * (-2 * x.abs()).sigmoid())),
    "expm1": (lambda x: x < -15, _elu_tail),
    # In place, torch takes these slopes from the output.
    "elu": (lambda x: x < -15, _elu_tail),
    "celu": (lambda x: x < -15, _celu_tail),
    "selu": (lambda x: x < -15, _ignoring_options(partial(_elu_tail, alpha=special.SELU_LIMIT))),
    "softsign": (lambda x: (x.abs() > 1e4) & x.isfinite(), lambda x: x.sign() * (1 - 1 / (1 + x.abs()))),
    "tanhshrink": (lambda x: x.abs() < 1e-3, lambda x: x**3 / 3 - 2 * x**5 / 15),
    "sinc": (lambda x: x.abs() < 1e-3, special.near_sinc),
    **dict.fromkeys(("digamma", "psi"), (_everywhere, special.digamma)),
    "polygamma": (_everywhere, special.polygamma),
    **{f"i{n}e": (lambda x: x.abs() > special.FAR, partial(special.far_bessel_ie, n)) for n in (0, 1)},
    **{f"bessel_j{n}": (_everywhere, partial(special.bessel_j, n)) for n in (0, 1)},
    **{f"bessel_y{n}": (lambda x: (x > 0) & x.isfinite(), partial(special.bessel_y, n)) for n in (0, 1)},
}
# What each function tends to at both infinities, in value and slope.
LIMITS: dict[str, Function] = {
    **dict.fromkeys(("gelu", "hardswish", "mish", "silu", "fast_gelu"), _ignoring_options(torch.relu)),
    **dict.fromkeys(("i0", "modified_bessel_i0"), torch.cosh),
    **dict.fromkeys(("i1", "modified_bessel_i1"), torch.sinh),
    **dict.fromkeys(("airy_ai", "bessel_j0", "bessel_j1", "sinc", "spherical_bessel_j0"), torch.zeros_like),
    **dict.fromkeys(("bessel_y0", "bessel_y1"), lambda x: torch.where(x > 0, torch.zeros_like(x), torch.nan)),
    "polygamma": lambda input, n: input.log() if n == 0 else input.rsqrt(),
    "softsign": torch.sign,
    "lerp": lambda input, end, weight: input * (1 - weight) + end * weight,
}
_OTHERS: dict[str, Callable[[Api], Api]] = {
    "ldexp": _ldexp,
    "hardsigmoid": partial(_in_float64, _hardsigmoid),
    # Torch's stops at the largest finite number.
    "_add_relu": lambda row: row.derive(
        _overruled(row.reference, lambda *args, **named: torch.add(*args, **named).relu())
    ),
    "as_strided_scatter": lambda row: row.derive(_as_strided_scatter),
    "cholesky_inverse": partial(_with_triangular, INPUT, Arg(1, "upper")),
    "cholesky_solve": partial(_with_triangular, Arg(1, "input2"), Arg(2, "upper")),
    **{f"logical_{name}": partial(_without_gradient, f"logical_{name}") for name in ("and", "not", "or", "xor")},
    **dict.fromkeys(("pinv", "pinverse"), _with_cutoff),
    "glu": partial(_in_float64, _glu),
    "sign": _with_sign_of_nan,
    "sgn": _with_sign_of_nan,
    "xlogy": partial(_with_zero_factor, 0.0),
    "xlog1py": partial(_with_zero_factor, -1.0),
}
CORRECTED = {*_TAILS, *LIMITS, *_OTHERS}


def corrected(name: str, row: Api) -> Api:
    """A row whose reference is one of torch's spellings of the function with this bare name."""
    if name in _TAILS:
        row = _in_float64(_patched(row.reference, *_TAILS[name]), row)
    if name in LIMITS:
        row = with_limits(LIMITS[name], row)
    return _OTHERS[name](row) if name in _OTHERS else row
