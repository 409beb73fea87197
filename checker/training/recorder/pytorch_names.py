"""The names under which PyTorch's functions are recorded."""

import types
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from checker.training.recorder.instrument import NOT_COMPUTING, OPERATORS

_NAMESPACES = {"aten": "Aten", "npu": "NPU", "atb": "NPU", "_C_ascend": "VllmAscend"}
_SILENT_NAMESPACES = ("profiler", "c10d", "_c10d_functional", "c10d_functional", "fsdp", "_dtensor", "prim")


@cache
def public_names() -> dict[int, tuple[Any, str | None]]:
    """By the function's id. One that has two homes, as `conv2d` has, goes by the one that layers call it through."""
    homes = {
        "Functional": torch.nn.functional,
        **{f"Torch.{space}": getattr(torch, space) for space in ("linalg", "fft", "special")},
        "Torch": torch,
    }
    methods = {name: value for kind in (torch._C.TensorBase, torch.Tensor) for name, value in vars(kind).items()}
    names: dict[int, tuple[Any, str | None]] = {}
    for prefix, members in (*((prefix, vars(home)) for prefix, home in homes.items()), ("Tensor", methods)):
        own_name_first = sorted(
            (item for item in members.items() if callable(item[1]) and not isinstance(item[1], type)),
            key=lambda item: (_is_private(item[0]), getattr(item[1], "__name__", "") != item[0]),
        )
        for name, function in own_name_first:
            special = name.startswith("__") and name not in (*OPERATORS, "__getitem__", "__setitem__", "__bool__")
            silent = name in NOT_COMPUTING or (special and name != "__rdiv__")
            names.setdefault(id(function), (function, None if silent else f"{prefix}.{name}"))
    names[id(torch._VF.lstm)] = (torch._VF.lstm, "VF.lstm")
    return names


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__")


def name_of(function: Any) -> str | None:
    """None for a function that gets no record."""
    if known := public_names().get(id(function)):
        return known[1]
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        space, _, name = str(getattr(function, "overloadpacket", function)).partition(".")
        # In a backward pass these come from a dispatch mode or a compiled graph, and belong to a backward record.
        inner = space == "aten" and torch._C._current_graph_task_id() != -1
        silent = inner or space in _SILENT_NAMESPACES or name in NOT_COMPUTING
        return None if silent else f"{_NAMESPACES.get(space, space)}.{name}"
    name = getattr(function, "__name__", "__")
    if name in OPERATORS:  # torch looks some up by name, and so hands the mode their stand-in
        return f"Tensor.{name}"
    module = getattr(function, "__module__", None) or ""
    if name.startswith("__") or name in NOT_COMPUTING or module.startswith(("torch.autograd", "torch.distributed")):
        return None
    if module == "torch.nn.init":  # `uniform_` and the like
        return f"Torch.nn.init.{name}"
    return f"{'Functional' if module.startswith(('torch._C._nn', 'torch.nn')) else 'Torch'}.{name}"


def opened(function: Any) -> Callable:
    """A copy of a Python function that does not hand itself to the mode, so the calls in it are seen instead."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


def silent_name(function: Any) -> str:
    """Of a function that gets no record, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name.partition(".")[0]


def never_compiled(function: Callable) -> Callable:
    """Between two graphs, torch.compile takes each function that begins for one to compile. It leaves this one alone,
    and all that it calls. A graph that calls it is still traced through it."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
