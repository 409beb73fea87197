"""Values and torch computations as Python source. Whatever came from a dump appears only as a literal."""

import base64
import keyword
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, resolve_name

from bench_functions.arguments import widened
from bench_functions.trees import leaves
from checker.scoring.blocks import same_bits

MOST_LISTED = 1024  # elements that are written out as numbers
MOST_PACKED = 4 << 20  # bytes of one compressed tensor
_MOST_STEPS = 400
_POOL = 251


class Unwritable(Exception):
    """A script cannot hold this."""


def literal(value: Any, tensor: Callable[[torch.Tensor], str], dtype: Callable[[torch.dtype], str] = str) -> str:
    def inner(item: Any) -> str:
        return literal(item, tensor, dtype)

    if isinstance(value, torch.Tensor):
        return tensor(value)
    if isinstance(value, torch.dtype):
        return dtype(value)
    if isinstance(value, list):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, tuple):
        return f"({inner(value[0])},)" if len(value) == 1 else f"({', '.join(map(inner, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
    if isinstance(value, slice):
        return f"slice({inner(value.start)}, {inner(value.stop)}, {inner(value.step)})"
    if isinstance(value, (torch.memory_format, torch.layout)):
        return str(value)
    if isinstance(value, torch.device):
        return "None"  # the script sets the default device
    if isinstance(value, complex):
        return f"complex({value.real}, {value.imag})"
    if value is None or value is ... or type(value) in (bool, int, float, str):
        return ascii(value)
    raise Unwritable(f"an argument of type {type(value).__name__} has no literal")


def argument_list(args: Sequence[Any], kwargs: dict[str, Any], write: Callable[[Any], str]) -> list[str]:
    def named(name: str, value: Any) -> str:
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{name}={write(value)}" if plain else f"**{write({name: value})}"

    return [*map(write, args), *(named(name, value) for name, value in kwargs.items())]


def _picks(pool_size: int, count: int, seed: int) -> torch.Tensor:
    """As the script's `drawn` makes them. NumPy never changes RandomState's streams."""
    return torch.from_numpy(np.random.RandomState(seed).randint(pool_size, size=count))


class Drawings:
    """Stand-ins for large tensors, which a script can draw from a short list of their values."""

    def __init__(self) -> None:
        self._made: list[tuple[torch.Tensor, str]] = []

    def __len__(self) -> int:
        return len(self._made)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() <= MOST_LISTED or not tensor.is_floating_point() or _packed(tensor, 1 << 16):
            return tensor  # masks and other patterns pack well
        flat, seed = tensor.reshape(-1), len(self._made)
        sample = flat[_picks(len(flat), 64 * _POOL, seed)].double().sort().values
        pool = sample[torch.linspace(0, len(sample) - 1, _POOL).long()].to(tensor.dtype)
        drawn = pool[_picks(_POOL, len(flat), seed)].reshape(tensor.shape)
        self._made.append((drawn, f"drawn({tuple(tensor.shape)}, {tensor.dtype}, {seed}, {_numbers(pool)})"))
        return drawn

    def source(self, tensor: torch.Tensor) -> str:
        return tensor_source(tensor, next((text for made, text in self._made if same_bits(made, tensor)), None))


def _packed(tensor: torch.Tensor, most: int) -> bytes | None:
    raw = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data
    packer, packed = zlib.compressobj(), b""
    for start in range(0, len(raw), most):
        packed += packer.compress(raw[start : start + most])
        if len(packed) > most:
            return None
    return packed + packer.flush()


def _numbers(tensor: torch.Tensor) -> str:
    """The shortest digits that give the same values back."""
    flat = tensor.reshape(-1)
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        return f"[{', '.join(map(str, (flat if flat.dtype == torch.float16 else flat.float()).numpy()))}]"
    return literal(flat.tolist(), str)


def tensor_source(tensor: torch.Tensor, drawing: str | None = None) -> str:
    """An expression in the script's helpers."""
    tensor, form = tensor.detach(), f"{tuple(tensor.shape)}, {tensor.dtype}"
    if drawing:
        source = drawing
    elif tensor.numel() <= MOST_LISTED:
        source = f"listed({form}, {_numbers(tensor)})"
    elif packed := _packed(tensor, MOST_PACKED):
        source = f"unpacked({form}, {base64.b85encode(packed)!r})"
    else:
        raise Unwritable("its tensors are too large for a script")
    return source if tensor.is_contiguous() else f"laid_out({tensor.stride()}, {source})"


def sample_source(right: Any, tested: Any) -> str:
    """Expected values. Of a large tensor: those where `tested` is furthest off, and some from all over."""
    if not isinstance(right, torch.Tensor) or right.numel() <= MOST_LISTED:
        return literal(right, tensor_source)
    flat = right.reshape(-1)
    places = _picks(len(flat), MOST_LISTED // 2, 0)
    if isinstance(tested, torch.Tensor) and tested.shape == right.shape:
        error = (widened(tested).reshape(-1) - widened(flat)).abs().nan_to_num(math.inf)
        places = torch.cat([places, error.topk(MOST_LISTED // 8).indices])
    return f"sampled({tuple(right.shape)}, {places.tolist()}, {tensor_source(flat[places])})"


def _name_of(function: Any) -> str:
    """torch's own `resolve_name` first spends a twentieth of a second on a table."""
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return f"torch.ops.{function}"
    name = function.__name__
    if name == "__get__":
        return f"torch.Tensor.{function.__self__.__name__}.__get__"
    if getattr(torch.Tensor, name, None) is function or function.__qualname__.startswith(("Tensor.", "TensorBase.")):
        return f"torch.Tensor.{name}"
    homes = (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft)
    for home in homes:
        for spelling in (name, name.partition("_")[2]):  # linalg_qr is torch.linalg.qr
            if vars(home).get(spelling) is function:
                return f"{home.__name__}.{spelling}"
    return resolve_name(function) or f"{function.__module__}.{name}"


class _Tracer(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names, self.lines = names, list[str]()
        self._alive: list[Any] = []  # or an id could pass to another tensor

    def write(self, value: Any) -> str:
        return literal(value, lambda tensor: self.names.get(id(tensor)) or tensor_source(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = _name_of(func)
        tensors = {at: leaf for at, leaf in enumerate(leaves(result)) if isinstance(leaf, torch.Tensor)}
        if not tensors and not name.endswith("__setitem__"):
            return result  # sizes and numbers reach later calls as constants
        if len(self.lines) >= _MOST_STEPS:
            raise Unwritable("the reference is too long")
        words = argument_list(args, kwargs, self.write)
        if name.startswith("torch.Tensor.") and name.endswith(".__get__"):
            call = f"{words[0]}.{name.split('.')[2]}"
        elif name.startswith("torch.Tensor.") and args:
            call = f"{words[0]}.{name.split('.')[2]}({', '.join(words[1:])})"
        else:
            call = f"{name}({', '.join(words)})"
        target = f"t{len(self.lines)}"
        self.lines.append(f"{target} = {call}" if tensors else call)
        for at, tensor in tensors.items():
            self.names[id(tensor)] = target if tensor is result else f"{target}[{at}]"
        self._alive.append(result)
        return result


def traced(function: Callable[[], Any], parameters: dict[str, Any]) -> list[str]:
    """The torch calls that a function makes on its parameters, as lines that end by returning its flat results."""
    with _Tracer({id(value): name for name, value in parameters.items()}) as tracer:
        results = leaves(function())
    return [*tracer.lines, f"return {tracer.write(results)}"]
