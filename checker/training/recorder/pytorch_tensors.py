"""Tells PyTorch's plain tensors from those whose values are not simply their memory."""

from typing import Any

import torch

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_FAKE = "torch._subclasses.fake_tensor"


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Of a subclass that takes over every operator, as quantised weights do."""
    kind = type(tensor)
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and kind.__module__ != _FAKE


def is_dense(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and (type(value) in PLAIN_TYPES or not is_wrapper(value))
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized)
        and torch._C._has_storage(value)
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def has_own_functions(kind: type) -> bool:
    """Whether a subclass may give torch's functions another meaning."""
    owner = next((base for base in kind.__mro__ if "__torch_function__" in vars(base)), torch.Tensor)
    is_disabled = vars(owner)["__torch_function__"] is torch._C._disabled_torch_function_impl
    return not is_disabled and not _is_torchs(owner)


def can_be_opened(value: Any) -> bool:
    """Of a subclass whose own Python code carries out its calls. Torch's own, such as DTensor, stay closed."""
    if type(value) in PLAIN_TYPES or not isinstance(value, torch.Tensor):
        return False
    return (is_wrapper(value) and not _is_torchs(type(value))) or has_own_functions(type(value))


def oddity(tensor: torch.Tensor) -> str | None:
    """What a tensor is, if a dense one cannot stand in for it."""
    kind = type(tensor)
    if kind not in PLAIN_TYPES and (is_wrapper(tensor) or has_own_functions(kind)):
        return f"{kind.__module__}.{kind.__qualname__}"
    if tensor.is_quantized or tensor.is_nested:
        return "quantised" if tensor.is_quantized else "nested"
    return None if tensor.layout is torch.strided else str(tensor.layout).removeprefix("torch.")


def inner_tensors(value: Any) -> list[torch.Tensor]:
    """The dense tensors that a subclass holds, such as integers and their scales."""
    if not can_be_opened(value):
        return []
    names = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else list(vars(value))
    parts = [getattr(value, name) for name in names]
    return [inner for part in parts for inner in ([part] if is_dense(part) else inner_tensors(part))]


def _is_torchs(kind: type) -> bool:
    module = kind.__module__
    return module.partition(".")[0] == "torch" and not module.startswith("torch.testing")
