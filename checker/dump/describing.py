"""A call's arguments in words."""

from typing import Any

from checker.dump.model import Call, DeviceName, DType, MemoryFormat, TensorSpec


def describe_arguments(call: Call) -> str:
    """One short line, without statistics."""

    def describe(value: Any) -> str:
        if isinstance(value, TensorSpec):
            return f"{value.dtype}{list(value.shape)}"
        if isinstance(value, tuple):
            return f"({', '.join(map(describe, value))})"
        if isinstance(value, dict):
            return ", ".join(f"{name}={describe(item)}" for name, item in value.items())
        return value.name if isinstance(value, (DType, DeviceName, MemoryFormat)) else repr(value)

    return ", ".join(map(describe, (*call.args, call.kwargs) if call.kwargs else call.args))[:400]
