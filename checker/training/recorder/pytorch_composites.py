"""Intercepts PyTorch's autograd Functions, calls on tensor subclasses, and the functions that the user names."""

import inspect
import pkgutil
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.compiler import is_compiling

from bench_functions.trees import leaves_of
from checker.dump.model import CompositeKind
from checker.errors import OptionError
from checker.training.patches import Patches
from checker.training.recorder.listener import Listener
from checker.training.recorder.pytorch_inside import InsideFunction, Transcribed
from checker.training.recorder.pytorch_names import never_compiled
from checker.training.recorder.pytorch_tensors import can_be_opened, has_own_functions, is_wrapper
from checker.training.recorder.transcripts import only

_LAUNCH_OPTIONS = ("grid", "warmup", "num_warps", "num_stages", "num_ctas")


def record_functions(tracer: Listener, patches: Patches) -> None:
    """`Function.apply` calls its base's, also where a module took hold of it before the recording began."""
    apply_natively, run_backward = vars(torch._C._FunctionBase)["apply"], BackwardCFunction.apply
    waiting: weakref.WeakKeyDictionary[Any, InsideFunction] = weakref.WeakKeyDictionary()  # by the node

    @never_compiled
    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        run = apply_natively.__get__(None, function)
        if is_compiling() or not tracer.observes() or _is_plumbing(function, args):
            return run(*args, **kwargs)
        inside = InsideFunction(args)
        result = tracer.call_composite(f"Function.{function.__name__}", run, args, kwargs, inside)
        with torch._C.DisableTorchFunction():
            nodes = [output.grad_fn for output in leaves_of(torch.Tensor, [result])] if inside.is_recorded else []
        for node in nodes:
            if getattr(node, "_forward_cls", None) is function:
                waiting.setdefault(node, inside)
        return result

    def backward(node: Any, *incoming: Any) -> Any:
        inside = waiting.pop(node, None)
        try:
            if inside and tracer.observes():
                return inside.run_backward(partial(run_backward, node, *incoming), incoming, tracer.recheck)
            tracer.note_unseen_writes()
            with only():
                return run_backward(node, *incoming)
        finally:
            tracer.note_unseen_writes()  # its kernels may overwrite a gradient without a trace

    patches.set(_SingleLevelFunction, "apply", classmethod(apply))
    patches.set(BackwardCFunction, "apply", backward)


def _is_plumbing(function: type, args: tuple) -> bool:
    """Torch's own carry hooks and compiled graphs. One that takes a function, as checkpointing does, only runs it."""
    return function.__module__.startswith("torch.") or (bool(args) and callable(args[0]))


class _Opened(threading.local):
    depth = 0


class Subclasses:
    """Runs a subclass's own code with the mode on, so that its calls on plain tensors are recorded."""

    def __init__(self, tracer: Listener, mode: AbstractContextManager) -> None:
        self._tracer, self._mode, self._opened = tracer, mode, _Opened()

    def call(self, api: str, function: Callable, kinds: Iterable[type], args: tuple, kwargs: dict) -> Any:
        run = partial(self._run, function, kinds)
        if self._opened.depth:  # the subclass is still at work on the call that has the record
            return run(*args, **kwargs)
        return self._tracer.call_composite(api, run, args, kwargs, Transcribed(CompositeKind.SUBCLASS))

    def decomposes(self, function: Any, args: tuple) -> bool:
        """Of an operator that a subclass's library has registered with nothing but Python code, as torchao does."""
        if not self._opened.depth or not hasattr(torch.overrides, "redispatch_function"):
            return False
        operator = getattr(function, "default", function)
        if not isinstance(operator, torch._ops.OpOverload) or operator.namespace == "aten":
            return False
        keys = [torch._C._dispatch_key_for_device(x.device.type) for x in args if isinstance(x, torch.Tensor)]
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
        return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, keys))

    def _run(self, function: Callable, kinds: Iterable[Any], /, *args: Any, **kwargs: Any) -> Any:
        patches, owners = Patches(), [kind for kind in kinds if has_own_functions(kind)]
        wrappers = {type(x) for x in (*args, *kwargs.values()) if can_be_opened(x) and is_wrapper(x)}
        self._opened.depth += 1
        try:
            for kind in wrappers:
                self._open_dispatch(kind, patches)
            if len(owners) == 1 and torch._C._is_torch_function_enabled():
                with self._mode:
                    result = owners[0].__torch_function__(function, tuple(kinds), args, kwargs)
                if result is not NotImplemented:
                    return result
            return function(*args, **kwargs)
        finally:
            self._opened.depth -= 1
            patches.restore()

    def _open_dispatch(self, kind: type, patches: Patches) -> None:
        method = inspect.getattr_static(kind, "__torch_dispatch__")
        if not isinstance(method, (classmethod, staticmethod)) or getattr(method.__func__, "is_opened", False):
            return

        def dispatch(owner: type, *args: Any, **kwargs: Any) -> Any:
            with self._mode if self._opened.depth else nullcontext():
                return method.__get__(None, owner)(*args, **kwargs)

        dispatch.is_opened = True  # type: ignore[attr-defined]
        patches.set(kind, "__torch_dispatch__", classmethod(dispatch))


def _resolve(path: str) -> Any:
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise OptionError(f"cannot import {path!r}, which `functions` names: {error}") from error
    if not (callable(function) or _is_kernel(function)) or isinstance(function, type):
        raise OptionError(f"`functions` names {path!r}, which is not a function")
    return function


def _is_kernel(function: Any) -> bool:
    """Triton's `kernel[grid](...)` calls `run`."""
    return hasattr(function, "run") and hasattr(function, "__getitem__")


def record_named(tracer: Listener, patches: Patches, paths: Iterable[str]) -> None:
    """Each is recorded as `Custom.` and its name."""
    stand_ins = {}
    for path in paths:
        function, (owner, _, name) = _resolve(path), path.replace(":", ".").rpartition(".")
        api = f"Custom.{name}"
        if _is_kernel(function):
            patches.set(function, "run", _stand_in(tracer, api, function.run, _LAUNCH_OPTIONS))
        elif isinstance(home := pkgutil.resolve_name(owner), type):
            member = inspect.getattr_static(home, name)
            is_bound = isinstance(member, (classmethod, staticmethod))
            stand_in = _stand_in(tracer, api, function)
            patches.set(home, name, staticmethod(stand_in) if is_bound else stand_in)
        else:
            stand_ins[id(function)] = _stand_in(tracer, api, function)
    replace_everywhere(patches, stand_ins)


def _stand_in(tracer: Listener, api: str, function: Callable, unrecorded: Iterable[str] = ()) -> Callable:
    @wraps(function)
    @never_compiled
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not tracer.observes():
            return function(*args, **kwargs)
        run = partial(function, **{name: kwargs.pop(name) for name in unrecorded if name in kwargs})
        return tracer.call_composite(api, run, args, kwargs, Transcribed(CompositeKind.NAMED))

    return recorded


def replace_everywhere(patches: Patches, stand_ins: dict[int, Callable]) -> None:
    """By the id of each function, in every module: their callers import them by name."""
    for module in list(sys.modules.values()) if stand_ins else ():
        for name, value in list(vars(module).items()) if type(module) is types.ModuleType else ():
            if id(value) in stand_ins:
                patches.set(module, name, stand_ins[id(value)])
