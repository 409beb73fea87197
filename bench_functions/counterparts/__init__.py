"""The MindSpore call that computes what a PyTorch call does."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.api import Arguments
from bench_functions.arguments import INPUT, packed
from bench_functions.catalogue import lookup
from bench_functions.counterparts import ops
from bench_functions.counterparts.fused import FUSED, Counterpart, call_of
from bench_functions.mint import LOSS_SIGNATURES
from bench_functions.pytorch import OPERATORS, namesakes, nn
from bench_functions.signatures import Signature

_ALIASES = {
    "absolute": "abs",
    "concatenate": "cat",
    "ger": "outer",
    "multiply": "mul",
    "narrow_copy": "narrow",
    "split_with_sizes": "split",
    "subtract": "sub",
    "swapdims": "transpose",
    "true_divide": "div",
    "unsafe_chunk": "chunk",
    "unsafe_split": "split",
    "unsafe_split_with_sizes": "split",
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "split_size": "split_size_or_sections"}
_PLACEMENT = ("device", "inplace", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad")
_UNLIKE_IN_PLACE = """bernoulli eq ge greater greater_equal gt le less less_equal logical_and logical_not logical_or
    logical_xor lt ne normal not_equal""".split()  # noqa: SIM905
_METHODS = """__bool__ __getitem__ __setitem__ bfloat16 bool byte contiguous double float half index_put int long
    masked_scatter short sum_to_size to type_as""".split()  # noqa: SIM905


def to_mindspore(name: str, arguments: Arguments) -> Counterpart:
    """The dumped name and arguments of a call with the same outputs, which holds the same tensor objects."""
    prefix, _, bare = name.partition(".")
    kwargs = {key: value for key, value in arguments.kwargs.items() if key not in _PLACEMENT and key != "out"}
    call = Arguments(list(arguments.args), {_KEYWORDS.get(key, key): value for key, value in kwargs.items()})
    translate = {"Torch": _function, "Tensor": _method, "Functional": _layer}.get(prefix)
    try:
        if bare in FUSED:
            found = FUSED[bare](*call.args, **call.kwargs)
        else:
            found = translate(bare, call) if translate else None
    except TypeError:  # a form that the counterpart's signature does not take
        return None
    return found if found and lookup("mindspore", found[0]) else None


def _with_sizes(name: str) -> Callable[..., Counterpart]:
    return lambda input, *sizes, **named: call_of(name, input, packed(sizes, named))


def _filled(name: str) -> Callable[..., Counterpart]:
    return lambda *sizes, dtype=None, **named: call_of(name, packed(sizes, named), dtype=dtype)


def _filled_like(name: str) -> Callable[..., Counterpart]:
    return lambda input, *sizes, dtype=None, **named: call_of(name, packed(sizes, named), dtype=dtype or input.dtype)


def _deviation(name: str) -> Callable[..., Counterpart]:
    def translate(
        input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
    ) -> Counterpart:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = unbiased if correction is None else correction
        return call_of(name, input, dim, correction=int(correction), keepdim=keepdim) if correction % 1 == 0 else None

    return translate


def _view(input: Tensor, *sizes: Any, **named: Any) -> Counterpart:
    shape = packed(sizes, named)
    return call_of("Tensor.view" if shape and isinstance(shape[0], torch.dtype) else "Mint.reshape", input, shape)


def _expand(input: Tensor, *sizes: Any, **named: Any) -> Counterpart:
    shape = packed(sizes, named)
    kept = (1,) * (len(shape) - input.ndim) + tuple(input.shape)
    return call_of("Mint.broadcast_to", input, tuple(old if new == -1 else new for new, old in zip(shape, kept)))  # noqa: B905


def _squeeze(input: Tensor, *dims: Any, **named: Any) -> Counterpart:
    axes = packed(dims, named) if dims or named else tuple(range(input.ndim))
    return call_of("Mint.squeeze", input, axes) if axes else call_of("Mint.reshape", input, tuple(input.shape))


def _unflatten(input: Tensor, dim: int, sizes: tuple[int, ...]) -> Counterpart:
    return call_of("Mint.reshape", input, tuple(input.unflatten(dim, sizes).shape))


def _scatter(input: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None) -> Counterpart:
    return call_of("Mint.scatter", input, dim, index, value if src is None else src)


def _norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Counterpart:
    return call_of("Mint.norm", input, 2 if p is None else p, dim, keepdim, dtype=dtype)


def _sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Counterpart:
    return call_of("Mint.sort", input, dim=dim, descending=descending, stable=bool(stable))


def _softmax(name: str) -> Callable[..., Counterpart]:
    def translate(input: Tensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Counterpart:
        implicit = 0 if input.ndim in (0, 1, 3) else 1  # torch's rule for a missing axis
        return call_of(name, input, implicit if dim is None else dim, dtype=dtype)

    return translate


_FUNCTIONS: dict[str, Callable[..., Counterpart]] = {
    **{name: _with_sizes(f"Mint.{name}") for name in ("flip", "permute", "reshape", "tile")},
    **{name: _filled(f"Mint.{name}") for name in ("empty", "ones", "zeros")},
    **{f"new_{name}": _filled_like(f"Mint.{name}") for name in ("empty", "ones", "zeros")},
    **{name: _deviation(f"Mint.{name}") for name in ("std", "std_mean", "var", "var_mean")},
    **{name: _softmax(f"MintFunctional.{name}") for name in ("log_softmax", "softmax")},
    **dict.fromkeys(("reshape_as", "view_as"), lambda input, other: call_of("Mint.reshape", input, tuple(other.shape))),
    **dict.fromkeys(("broadcast_to", "expand"), _expand),
    "clamp_max": lambda input, max: call_of("Mint.clamp", input, None, max),
    "clamp_min": lambda input, min: call_of("Mint.clamp", input, min, None),
    "block_diag": partial(call_of, "Functional.block_diag"),
    "cartesian_prod": partial(call_of, "Functional.cartesian_prod"),
    "dot": lambda input, tensor: call_of("Mint.dot", input, tensor),
    "einsum": lambda equation, *operands: call_of("Mint.einsum", equation, *packed(operands)),
    "embedding": lambda weight, indices, padding_idx=-1, *_: call_of(
        "MintFunctional.embedding", indices, weight, None if padding_idx < 0 else padding_idx
    ),
    "expand_as": lambda input, other: _expand(input, tuple(other.shape)),
    "constant_pad_nd": lambda input, pad, value=0: call_of("MintFunctional.pad", input, pad, "constant", value),
    "new_full": lambda input, size, fill_value, dtype=None: call_of(
        "Mint.full", size, fill_value, dtype=dtype or input.dtype
    ),
    "nansum": lambda input, dim=None, keepdim=False, dtype=None: call_of(
        "Mint.nansum", input, dim, keepdim, dtype=dtype
    ),
    "norm": _norm,
    "polygamma": lambda n, input: call_of("Functional.polygamma", torch.tensor(n), input),
    "qr": lambda input, some=True, mode=None: call_of(
        "Mint.linalg.qr", input, mode or {True: "reduced", False: "complete"}.get(some, some)
    ),
    "rot90": lambda input, k=1, dims=(0, 1): call_of("Functional.rot90", input, k, dims),
    "tensordot": lambda a, b, dims=2: call_of("Functional.tensor_dot", a, b, dims),
    "repeat": _with_sizes("Mint.tile"),
    "rsub": lambda input, other, alpha=1: call_of("Mint.sub", other, input, alpha=alpha),
    "scatter": _scatter,
    "sort": _sort,
    "squeeze": _squeeze,
    "unflatten": _unflatten,
    "view": _view,
}
# Functions of `torch` that share so many leading parameters with their namesake in `functional`.
_LAYERS = {
    **dict.fromkeys(("gelu", "relu", "selu"), 1),
    **dict.fromkeys(("hardshrink", "pixel_shuffle", "prelu"), 2),
    **dict.fromkeys(("dropout", "threshold"), 3),
    **dict.fromkeys(("group_norm", "layer_norm"), 5),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), 7),
    "conv_transpose2d": 8,
}


def _function(name: str, call: Arguments) -> Counterpart:
    if name.startswith("_"):
        return None
    if name.endswith("_"):
        return _in_place(name[:-1], call)
    space, _, name = name.rpartition(".")
    name = _ALIASES.get(name, name)
    if name in namesakes.NAMES and (space or "ord" in call.kwargs):
        return (f"Mint.linalg.{name}", call)
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*call.args, **call.kwargs)
    if name in _LAYERS:
        return f"MintFunctional.{name}", Arguments(call.args[: _LAYERS[name]], call.kwargs)
    if name in ops.SIGNATURES:
        return ops.in_ops(name, call)
    if lookup("mindspore", f"Mint.linalg.{name}"):
        return f"Mint.linalg.{name}", call
    namesake = name in nn.TABLE and name not in ("sigmoid", "tanh")  # such as `batch_norm`, with another signature
    return None if namesake else (f"Mint.{name}", call)


def _in_place(name: str, call: Arguments) -> Counterpart:
    """The plain function gives the same values, unless it has another dtype or, if random, other arguments."""
    receiver, operands = INPUT(call), call.args[1:]
    dtypes = {torch.result_type(receiver, x) for x in operands if torch.is_tensor(x) and x.is_floating_point()}
    differs = name in _UNLIKE_IN_PLACE or (name.startswith("cum") and not receiver.is_floating_point())
    found = None if differs or dtypes - {receiver.dtype} else _method(name, call)
    return found if found and lookup("mindspore", found[0]) else (f"Tensor.{name}_", call)


def _method(name: str, call: Arguments) -> Counterpart:
    if name in _METHODS:
        return f"Tensor.{name}", call
    if name == "where":
        condition, other = call.get(1, "condition"), call.get(2, "other")
        return call_of("Mint.where", condition, call.args[0], other)
    if name == "polygamma":
        return _function(name, Arguments(call.args[::-1], call.kwargs))
    if not name.startswith("__"):
        return _function(name, call)
    operator = name.strip("_")
    if operator in OPERATORS:
        return _function(OPERATORS[operator], call)
    if operator[1:] not in OPERATORS:
        return None
    if operator[0] == "i":
        return _in_place(OPERATORS[operator[1:]], call)
    commutes = operator[1:] in ("add", "and", "mul", "or", "xor")
    return _function(OPERATORS[operator[1:]], call if commutes else Arguments(call.args[::-1]))


def _layer(name: str, call: Arguments) -> Counterpart:
    function = getattr(functional, name, None) if lookup("pytorch", f"Functional.{name}") else None
    if function is None:
        return None
    name = name.rstrip("_")
    if "max_pool" in name or not inspect.isfunction(function):
        return _function(name, call) if name in ops.SIGNATURES else (f"MintFunctional.{name}", call)
    bound = inspect.signature(function).bind(*call.args, **call.kwargs)
    defaults = {key: parameter.default for key, parameter in bound.signature.parameters.items()}
    required = [value for key, value in bound.arguments.items() if defaults[key] is inspect.Parameter.empty]
    given = {
        key: value
        for key, value in list(bound.arguments.items())[len(required) :]
        if key not in ("inplace", "sparse") and (torch.is_tensor(value) or value != defaults[key])
    }
    if name in ("log_softmax", "softmax") or name in ops.SIGNATURES:
        return _function(name, Arguments(required, given))
    if name in LOSS_SIGNATURES and not given.keys() <= set(Signature(LOSS_SIGNATURES[name]).positional):
        return None
    return None if "antialias" in given else (f"MintFunctional.{name}", Arguments(required, given))
