"""Intercepts PyTorch's calls with a function mode, which also sees functions that were imported before it began."""

import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, update_wrapper, wraps
from typing import Any

import torch
from torch import overrides
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling

from checker.training.patches import Patches
from checker.training.recorder.instrument import NOT_COMPUTING, OPERATORS, RECEIVE_BUFFERS
from checker.training.recorder.listener import Listener

# After one of these, other code can write to the tensor without a trace, as a Triton kernel does.
_HANDING_OVER = frozenset(
    ("data_ptr", "numpy", "untyped_storage", "storage", "set_", "__set__", "__array__", "__dlpack__")
)
_NAMESPACES = {"aten": "Aten", "npu": "NPU", "atb": "NPU", "_C_ascend": "VllmAscend"}
_SILENT_NAMESPACES = ("profiler", "c10d", "_c10d_functional", "c10d_functional", "fsdp", "_dtensor", "prim")


@cache
def _public_names() -> dict[int, tuple[Any, str | None]]:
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


def _name_of(function: Any) -> str | None:
    """None for a function that gets no record."""
    if known := _public_names().get(id(function)):
        return known[1]
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        space, _, name = str(getattr(function, "overloadpacket", function)).partition(".")
        # In a backward pass these come from a dispatch mode or a compiled graph, and belong to a backward record.
        inner = space == "aten" and torch._C._current_graph_task_id() != -1
        silent = inner or space in _SILENT_NAMESPACES or name in NOT_COMPUTING
        return None if silent else f"{_NAMESPACES.get(space, space)}.{name}"
    name = getattr(function, "__name__", "__")
    module = getattr(function, "__module__", None) or ""
    if name.startswith("__") or name in NOT_COMPUTING or module.startswith(("torch.autograd", "torch.distributed")):
        return None
    if module == "torch.nn.init":  # `uniform_` and the like
        return f"Torch.nn.init.{name}"
    return f"{'Functional' if module.startswith(('torch._C._nn', 'torch.nn')) else 'Torch'}.{name}"


def _opened(function: Any) -> Callable:
    """A copy of a Python function that does not hand itself to the mode, so the calls in it are seen instead."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


class _Mode(overrides.TorchFunctionMode):
    def __init__(self, tracer: Listener) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, kinds: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or not self._tracer.observes():
            return function(*args, **kwargs)
        if (api := _name_of(function)) is None:
            if (name := getattr(function, "__name__", "")) in _HANDING_OVER or name in RECEIVE_BUFFERS:
                self._tracer.note_unseen_writes()
            return function(*args, **kwargs)
        if api == "Functional.multi_head_attention_forward" and all(kind is torch.Tensor for kind in kinds):
            with self:  # a whole layer, not an operator
                return _opened(function)(*args, **kwargs)
        return self._tracer.call(api, function, args, kwargs)

    @property
    def is_on(self) -> bool:
        return self in overrides._get_current_function_mode_stack()


class _Collective:
    """Equal to the function that it stands in for, since `P2POp` accepts no other."""

    def __init__(self, tracer: Listener, name: str) -> None:
        self._function = getattr(torch.distributed, name)
        self._recorded = tracer.wrap(f"Distributed.{name}", self._function, tracer.call_collective)
        update_wrapper(self, self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A coalesced call runs later, together with others.
        unseen = is_compiling() or torch.distributed.distributed_c10d._world.pg_coalesce_state
        return (self._function if unseen else self._recorded)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)


def _with_plain_function(construct: Callable) -> Callable:
    """For `P2POp`: a batch tells sending from receiving by the function's identity."""

    def plain(operation: Any, op: Any, *args: Any, **kwargs: Any) -> None:
        construct(operation, op._function if isinstance(op, _Collective) else op, *args, **kwargs)

    return plain


def _patch_mindspeed(tracer: Listener, patches: Patches) -> None:
    """These call C++ directly, where the mode does not see them. Its other operators go through torch."""
    if "mindspeed" not in sys.modules:
        return
    from bench_functions.ascend.table import TABLE

    wrappers = {}
    for api, row in TABLE.items():
        if api.startswith("MindSpeed."):
            with suppress(ImportError, AttributeError):
                function = pkgutil.resolve_name(str(row.path))
                wrappers[id(function)] = tracer.wrap(api, function)
    for module in list(sys.modules.values()):  # its callers import them by name
        for name, value in list(vars(module).items()) if type(module) is types.ModuleType else ():
            if id(value) in wrappers:
                patches.set(module, name, wrappers[id(value)])


@contextmanager
def intercepting(tracer: Listener) -> Iterator[None]:
    _public_names()
    mode, patches = _Mode(tracer), Patches()
    call_module, run_backward = torch.nn.Module.__call__, torch.autograd._engine_run_backward
    has_torch_function, custom_backward = overrides.has_torch_function, BackwardCFunction.apply

    def named_operator(name: str) -> Callable:
        """The mode would be told of `a + b` as `add`."""
        operator = getattr(torch.Tensor, name)

        @wraps(operator)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not tracer.observes() or not torch._C._is_torch_function_mode_enabled():
                return operator(*args, **kwargs)
            return tracer.call(f"Tensor.{name.replace('rtruediv', 'rdiv')}", operator, args, kwargs)

        return recorded

    def recorded_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not tracer.observes():
            return call_module(module, *args, **kwargs)
        return tracer.call_module(call_module, module, args, kwargs)

    def recorded_backward(*args: Any, **kwargs: Any) -> Any:
        # The mode is off while it handles `backward`, but recomputation and custom functions make calls in there.
        with tracer.backward_pass(), mode if tracer.observes() and not mode.is_on else nullcontext():
            return run_backward(*args, **kwargs)

    def recorded_custom_backward(node: Any, *gradients: Any) -> Any:
        tracer.note_unseen_writes()  # its kernels may overwrite a gradient without a trace
        return custom_backward(node, *gradients)

    def has_other_torch_function(values: Any) -> bool:
        # Transformer layers ask this, and would leave their fused inference kernels because of the mode.
        ours = not is_compiling() and overrides._get_current_function_mode() is mode
        with overrides._pop_mode_temporarily() if ours else nullcontext():
            return has_torch_function(values)

    try:
        for name in OPERATORS:
            if hasattr(torch.Tensor, name):
                patches.set(torch.Tensor, name, named_operator(name))
        patches.set(torch.nn.Module, "__call__", recorded_module)
        patches.set(torch.autograd, "_engine_run_backward", recorded_backward)
        patches.set(BackwardCFunction, "apply", recorded_custom_backward)
        patches.set(overrides, "has_torch_function", has_other_torch_function)
        _patch_mindspeed(tracer, patches)
        if torch.distributed.is_available():
            for name in RECEIVE_BUFFERS.keys() & vars(torch.distributed):
                patches.set(torch.distributed, name, _Collective(tracer, name))
            patches.set(torch.distributed.P2POp, "__init__", _with_plain_function(torch.distributed.P2POp.__init__))
            patches.set(torch.distributed.Work, "wait", tracer.wrap_wait(torch.distributed.Work.wait))
        torch._C._push_on_torch_function_stack(mode)
        yield
    finally:
        patches.restore()
        # A step may end inside another mode, such as `with torch.device(...)`, or may have set a default device.
        modes = [overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        for other in reversed(modes):
            if other is not mode:
                overrides._push_mode(other)
