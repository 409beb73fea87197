"""Reaches the callers that hold a Python function in a list, a closure or a local variable, by exchanging its code."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_PLACEHOLDER = "the stand-in"


def original_of(function: FunctionType) -> FunctionType:
    """A copy that no exchange affects."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def forwarding_code(function: FunctionType, stand_in: Callable[..., Any]) -> CodeType:
    """Code that hands each call on. Python demands that it has as many free variables as the function."""
    free = "".join(f"free{number}, " for number in range(len(function.__code__.co_freevars)))
    source = (
        f"def outer({free}):\n"
        f"    def forward(*args, **kwargs):\n"
        f"        stand_in, _ = {_PLACEHOLDER!r}, lambda: ({free})\n"
        f"        return stand_in(*args, **kwargs)\n"
    )
    outer = next(item for item in compile(source, __file__, "exec").co_consts if isinstance(item, CodeType))
    code = next(item for item in outer.co_consts if isinstance(item, CodeType))
    return code.replace(co_consts=tuple(stand_in if item == _PLACEHOLDER else item for item in code.co_consts))
