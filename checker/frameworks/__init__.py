"""One interface to the frameworks that a training process may use. Each is imported only when it is in use."""

import sys
from functools import cache
from typing import Any

from checker.errors import OptionError
from checker.frameworks.base import Framework
from checker.versions import require_supported_torch

NAMES = ("pytorch", "mindspore", "mindtorch")
_ADAPTERS = ("msadapter", "mindtorch", "torch")  # `torch` may be a mere proxy for one of the others


def adapter_module() -> Any:
    """The imported package that offers PyTorch's interface on MindSpore's tensors, or None."""
    return next((sys.modules[name] for name in _ADAPTERS if _is_adapter(name)), None)


def _is_adapter(package: str) -> bool:
    own, mindspores = (getattr(sys.modules.get(name), "Tensor", None) for name in (package, "mindspore"))
    return mindspores in getattr(own, "__mro__", ())


@cache
def named(name: str) -> Framework:
    if name == "pytorch":
        require_supported_torch()
        from checker.frameworks.pytorch import PyTorch

        return PyTorch()
    if name not in NAMES:
        raise OptionError(f"framework must be one of {', '.join(NAMES)}, not {name!r}")
    from checker.frameworks.mindspore import MindSpore, MSAdapter

    if name == "mindspore":
        return MindSpore()
    if adapter_module() is None:
        raise OptionError("the framework 'mindtorch' needs MSAdapter to be imported first")
    return MSAdapter(adapter_module())


def imported() -> list[Framework]:
    """The frameworks that this process has imported so far; MSAdapter comes before MindSpore, which it runs on."""
    present = {
        "pytorch": "torch" in sys.modules and not _is_adapter("torch"),
        "mindtorch": adapter_module() is not None,
        "mindspore": "mindspore" in sys.modules,
    }
    return [named(name) for name, found in present.items() if found]


def framework_of(value: Any) -> Framework:
    """The framework of a model, a list of models or a tensor."""
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    for framework in imported():
        if framework.is_module(first) or framework.is_tensor(first):
            return framework
    raise OptionError(f"expected a PyTorch, MindSpore or MSAdapter model, not {type(first).__name__}")
