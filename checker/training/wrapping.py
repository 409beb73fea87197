"""Wraps a framework's functions so that the framework's compilers still accept code that calls them."""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from checker.training.patches import Patches

_registered: list[Any] = []  # TorchScript knows them by id, which must never be reused


def wrap(patches: Patches, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Calls go to `around(original, *args, **kwargs)`. A name that this version lacks is left alone."""
    if (original := getattr(owner, name, None)) is None:
        return

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if isinstance(owner, ModuleType):
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name  # where pickle looks for it
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins and getattr(owner, "__name__", "").startswith("torch"):
        wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        if operator := builtins._find_builtin(original):
            builtins._register_builtin(wrapper, operator)
            _registered.append(wrapper)
            # torch.compile lists torch's functions by name on first use, and would not know the original.
            sys.modules["torch"].compiler.allow_in_graph(original)
    patches.set(owner, name, wrapper)
