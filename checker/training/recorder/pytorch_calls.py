"""Intercepts PyTorch's calls with a function mode, which also sees functions that were imported before it began."""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import update_wrapper, wraps
from typing import Any

import torch
from torch import overrides
from torch.compiler import is_compiling

from bench_functions.trees import leaves_of
from checker.training.patches import Patches
from checker.training.recorder.instrument import OPERATORS, RECEIVE_BUFFERS
from checker.training.recorder.listener import Listener
from checker.training.recorder.pytorch_compiled import record_compiled_graphs
from checker.training.recorder.pytorch_composites import Subclasses, record_functions, record_named, replace_everywhere
from checker.training.recorder.pytorch_names import name_of, never_compiled, opened, public_names, silent_name
from checker.training.recorder.pytorch_tensors import can_be_opened, is_wrapper
from checker.training.recorder.transcripts import listening, only, transcribe

# After one of these, other code can write to the tensor without a trace, as a Triton kernel does.
_HANDING_OVER = frozenset(("data_ptr", "numpy", "untyped_storage", "storage", "__array__", "__dlpack__"))
_REPOINTING = frozenset(("set_", "__set__", "resize_", "resize_as_"))
_IN_PLACE_COLLECTIVES = ("all_reduce", "broadcast", "reduce")
_USUAL_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, int, float, bool, tuple, type(None)))
_OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


class _Mode(overrides.TorchFunctionMode):
    def __init__(self, tracer: Listener) -> None:
        super().__init__()
        self._tracer = tracer
        self._subclasses = Subclasses(tracer, self)

    @never_compiled
    def __torch_function__(self, function: Any, kinds: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or not self._tracer.observes():
            return function(*args, **kwargs)
        if (api := name_of(function)) is None:
            return self._call_silently(function, args, kwargs)
        if api == "Functional.multi_head_attention_forward" and all(kind is torch.Tensor for kind in kinds):
            with self:  # a whole layer, not an operator
                return opened(function)(*args, **kwargs)
        if _has_subclass(args, kwargs):
            return self._subclasses.call(api, function, kinds, args, kwargs)
        if not isinstance(function, _OPERATOR_TYPES) or api.startswith("Aten."):
            return _call(self._tracer, api, function, args, kwargs)
        if self._subclasses.decomposes(function, args):
            with self:
                return overrides.redispatch_function(function, kinds, args, kwargs)
        try:
            return _call(self._tracer, api, function, args, kwargs)
        finally:
            self._tracer.note_unseen_writes()  # an extension's operator may write to any argument

    def _call_silently(self, function: Any, args: tuple, kwargs: dict) -> Any:
        name = silent_name(function)
        if name in _HANDING_OVER or name in _REPOINTING or name in RECEIVE_BUFFERS or type(function) in _OPERATOR_TYPES:
            self._tracer.note_unseen_writes()
        if not listening.transcripts:
            return function(*args, **kwargs)
        if name in RECEIVE_BUFFERS:  # the caller imported it by name before the recording began
            return _transcribe_collective(name, function, args, kwargs)
        for transcript in listening.transcripts:
            if name in _HANDING_OVER:
                transcript.miss()
            elif type(function) in _OPERATOR_TYPES and "c10d" in str(function):
                transcript.add_collective((), is_finished=False)
        return transcribe(None, name, args, kwargs, lambda: function(*args, **kwargs))

    @property
    def is_on(self) -> bool:
        return self in overrides._get_current_function_mode_stack()


def _has_subclass(args: tuple, kwargs: dict) -> bool:
    """One that has handed the call back to torch, by turning subclasses off, counts as its memory."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) in _USUAL_TYPES or not can_be_opened(value):
            continue
        if is_wrapper(value) or torch._C._is_torch_function_enabled():
            return True
    return False


def _call(tracer: Listener, api: str, function: Callable, args: tuple, kwargs: dict) -> Any:
    if not listening.transcripts:
        return tracer.call(api, function, args, kwargs)
    return transcribe(api, "", args, kwargs, lambda: tracer.call(api, function, args, kwargs))


def _transcribe_collective(name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
    transcripts = listening.transcripts
    with only():
        work = function(*args, **kwargs)
    groups = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.distributed.ProcessGroup))
    if name in _IN_PLACE_COLLECTIVES and torch.distributed.get_world_size(next(groups, None)) == 1:
        return work
    position = 0 if name in _IN_PLACE_COLLECTIVES else RECEIVE_BUFFERS[name]
    is_known = position is None or position < len(args)
    buffers = leaves_of(torch.Tensor, args[position : position + 1]) if position is not None else []
    with torch._C.DisableTorchFunction():
        for transcript in transcripts:
            transcript.add_collective(
                buffers, is_finished=is_known and not isinstance(work, (torch.distributed.Work, list))
            )
    return work


class _Collective:
    """Equal to the function that it stands in for, since `P2POp` accepts no other."""

    def __init__(self, tracer: Listener, name: str) -> None:
        self._name, self._function = name, getattr(torch.distributed, name)
        self._recorded = tracer.wrap(f"Distributed.{name}", self._function, tracer.call_collective)
        update_wrapper(self, self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A coalesced call runs later, together with others.
        unseen = is_compiling() or torch.distributed.distributed_c10d._world.pg_coalesce_state
        function = self._function if unseen else self._recorded
        if not is_compiling() and listening.transcripts:
            return _transcribe_collective(self._name, function, args, kwargs)
        return function(*args, **kwargs)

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
    replace_everywhere(patches, wrappers)


@contextmanager
def intercepting(tracer: Listener, functions: Sequence[str] = ()) -> Iterator[None]:
    public_names()
    mode, patches = _Mode(tracer), Patches()
    call_module, run_backward = torch.nn.Module.__call__, torch.autograd._engine_run_backward
    has_torch_function = overrides.has_torch_function

    def named_operator(name: str) -> Callable:
        """The mode would be told of `a + b` as `add`."""
        operator, api = getattr(torch.Tensor, name), f"Tensor.{name.replace('rtruediv', 'rdiv')}"

        @wraps(operator)
        @never_compiled
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not tracer.observes() or not torch._C._is_torch_function_mode_enabled():
                return operator(*args, **kwargs)
            if _has_subclass(args, kwargs):  # the mode opens it
                return operator(*args, **kwargs)
            return _call(tracer, api, operator, args, kwargs)

        return recorded

    def recorded_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not tracer.observes():
            return call_module(module, *args, **kwargs)
        return tracer.call_module(call_module, module, args, kwargs)

    def recorded_backward(*args: Any, **kwargs: Any) -> Any:
        # The mode is off while it handles `backward`, but recomputation and custom functions make calls in there.
        with tracer.backward_pass(), mode if tracer.observes() and not mode.is_on else nullcontext():
            return run_backward(*args, **kwargs)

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
        patches.set(overrides, "has_torch_function", has_other_torch_function)
        record_functions(tracer, patches)
        record_compiled_graphs(tracer, patches)
        record_named(tracer, patches, functions)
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
