"""Intercepts PyTorch's calls with a function mode, which also sees functions that were imported before it began."""

import io
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial, wraps
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import overrides
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _disable_current_modes

from checker.training.frameworks.pytorch import has_values, local, memory_of
from checker.training.patches import Patches
from checker.training.recorder.instrument import NOT_COMPUTING, OPERATORS, RECEIVE_BUFFERS, Edge, Instrument, newest
from checker.training.recorder.tracer import Tracer

_functorch = torch._C._functorch
_is_transformed = _functorch.is_functorch_wrapped_tensor
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_CLASSIC_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.bool)
# After one of these, other code can write to the tensor without a trace, as a Triton kernel does.
_HANDING_OVER = frozenset(
    ("data_ptr", "numpy", "untyped_storage", "storage", "set_", "__set__", "__array__", "__dlpack__")
)
_NAMESPACES = {"aten": "Aten", "npu": "NPU"}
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
            key=lambda item: getattr(item[1], "__name__", "") != item[0],
        )
        for name, function in own_name_first:
            special = name.startswith("__") and name not in (*OPERATORS, "__getitem__", "__setitem__", "__bool__")
            silent = name in NOT_COMPUTING or (special and name != "__rdiv__")
            names.setdefault(id(function), (function, None if silent else f"{prefix}.{name}"))
    names[id(torch._VF.lstm)] = (torch._VF.lstm, "VF.lstm")  # type: ignore[attr-defined]
    return names


def _name_of(function: Any) -> str | None:
    """None for a function that gets no record."""
    if known := _public_names().get(id(function)):
        return known[1]
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        space, _, name = getattr(function, "overloadpacket", function)._qualified_op_name.partition("::")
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
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, kinds: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or not self._tracer.observes():
            return function(*args, **kwargs)
        if (api := _name_of(function)) is None:
            if getattr(function, "__name__", "") in _HANDING_OVER:
                self._tracer.encoder.forget_statistics()
            return function(*args, **kwargs)
        if api == "Functional.multi_head_attention_forward" and all(kind is torch.Tensor for kind in kinds):
            with self:  # a whole layer, not an operator
                return _opened(function)(*args, **kwargs)
        return self._tracer.call(api, function, args, kwargs)

    @property
    def is_on(self) -> bool:
        return self in overrides._get_current_function_mode_stack()


class _Unobserved:
    """Hides our work from autograd, from function transforms, and from modes that count the calls they see."""

    __slots__ = ("_gradients", "_guards")

    def __enter__(self) -> None:
        self._guards: list[Any] = [torch._C.DisableTorchFunction()]
        if torch._C._len_torch_dispatch_stack():
            self._guards.append(_disable_current_modes())
        if _functorch.peek_interpreter_stack() is not None:
            self._guards.append(torch._C._DisableFuncTorch())
        for guard in self._guards:
            guard.__enter__()
        self._gradients = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: Any) -> None:
        torch._C._set_grad_enabled(self._gradients)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


class PyTorchInstrument(Instrument):
    suffix = ".pt"

    @contextmanager
    def installed(self, tracer: Tracer) -> Iterator[None]:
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
            tracer.encoder.forget_statistics()  # its kernels may overwrite a gradient without a trace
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
            if torch.distributed.is_available():
                for name in RECEIVE_BUFFERS.keys() & vars(torch.distributed):
                    collective = getattr(torch.distributed, name)
                    patches.set(
                        torch.distributed, name, tracer.wrap(f"Distributed.{name}", collective, tracer.call_collective)
                    )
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

    def unobserved(self) -> AbstractContextManager:
        return _Unobserved()

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor:
        """Under `vmap`, the last sample: the call on it is an ordinary one."""
        if not _is_transformed(tensor):
            return tensor
        axis, inner = _functorch.maybe_get_bdim(tensor), self.unwrap(_functorch.get_unwrapped(tensor))
        return inner.select(axis, -1) if axis >= 0 and inner.size(axis) else inner

    def describe(self, tensor: torch.Tensor) -> dict[str, Any]:
        shard = tensor if type(tensor) is torch.Tensor else local(tensor)
        entry = {
            "type": "torch.Tensor" if shard is tensor else "torch.distributed.tensor.DTensor",
            "dtype": str(shard.dtype),
            "shape": () if shard.is_nested or type(shard) in _LAZY else tuple(shard.shape),
            "requires_grad": tensor.requires_grad,
            "device": str(shard.device),
        }
        if _is_plain(shard) and not shard.is_contiguous():
            entry["strides"] = shard.stride()
        return entry

    def encode(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, (torch.dtype, torch.device)):
            return {"type": f"torch.{type(value).__name__}", "value": str(value)}
        if isinstance(value, torch.Size):
            return {"type": "torch.Size", "value": [int(size) for size in value]}
        if isinstance(value, torch.memory_format):
            return {"type": "torch.memory_format", "format": str(value).removeprefix("torch.")}
        kind = type(value).__name__
        if kind == "ProcessGroup":
            ranks = torch.distributed.get_process_group_ranks(value)
            return {"type": "torch.ProcessGroup", "group_ranks": ranks, "group_id": f"{crc32(str(ranks).encode()):08x}"}
        if kind in ("RedOpType", "ReduceOp"):
            return {"type": "torch.distributed.ReduceOp", "value": str(getattr(value, "op", value))}
        return None

    has_values = staticmethod(has_values)

    def copy(self, tensor: torch.Tensor, to_host: bool) -> torch.Tensor:
        return tensor.detach().to("cpu" if to_host else tensor.device, copy=True, memory_format=torch.contiguous_format)

    def save(self, values: Any, path: str) -> None:
        tensor = torch.from_numpy(values.copy()) if isinstance(values, np.ndarray) else values.detach()
        tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        with open(path, "wb") as file:
            if tensor.dtype in _CLASSIC_DTYPES and tensor.numel():
                file.write(_file_head(tensor.dtype, tensor.shape))
                file.write(memory_of(tensor))
            else:
                torch.save(tensor.clone(), file)

    def reference(self, tensor: torch.Tensor) -> Callable[[], Any] | None:
        # `Module.to` and `load_state_dict` may swap a parameter, which fails if it has a weak reference.
        return (lambda: tensor) if isinstance(tensor, torch.nn.Parameter) else None

    def settled_version(self, tensor: torch.Tensor, is_gradient: bool) -> Hashable | None:
        # Extensions fill buffers without a trace, but not tensors that autograd tracks.
        if (is_gradient or tensor.requires_grad) and _is_plain(tensor) and not tensor.is_inference():
            return tensor._version, tensor.data_ptr()
        return None

    def same_elements(self, tensor: torch.Tensor, other: Any) -> bool:
        if tensor is other or not isinstance(other, torch.Tensor):
            return tensor is other
        base = tensor._base
        return base is _base(other) and not tensor.is_neg() and _covers(tensor, base) and _covers(other, base)

    def records_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def edges_before(self, inputs: Sequence[Any]) -> list[Any]:
        # Asking for a view's node may make one, which would change the order of the backward pass: that must wait.
        with torch._C.DisableTorchFunction():
            return [
                (_edge(_base(tensor)), tensor._version) if getattr(tensor, "requires_grad", False) else None
                for tensor in inputs
            ]

    def edges_after(
        self, inputs: Sequence[Any], before: list[Any], outputs: Sequence[Any]
    ) -> tuple[list[Edge | None], list[Edge | None], int]:
        with torch._C.DisableTorchFunction():
            if not any(getattr(tensor, "requires_grad", False) for tensor in outputs):
                return [], [], -1
            entering: list[Edge | None] = []
            written, bases = set(), set()
            for tensor, known in zip(inputs, before, strict=True):
                if isinstance(tensor, torch.Tensor):
                    bases.add(id(_base(tensor)))
                if known is None or not tensor._is_view():
                    entering.append(known and known[0])
                elif tensor._version == known[1] or known[0] is None:
                    entering.append(_edge(tensor))
                else:  # writing to a view rewires its base
                    entering.append(known[0]._replace(convert=_part(tensor)))
                    written.add(id(tensor))
            leaving: list[Edge | None] = []
            for tensor in outputs:
                if not getattr(tensor, "requires_grad", False):
                    leaving.append(None)
                    continue
                base = _base(tensor)
                # A later write in place bypasses a view's node, but never its base's.
                private = base is not tensor and id(base) not in bases and _covers(tensor, base)
                edge = _edge(base) if private or id(tensor) in written else None
                leaving.append(edge._replace(convert=_part(tensor)) if edge else _edge(tensor))
            nodes = (known[0].node for known in before if known and known[0])
            return entering, leaving, newest(node for node in nodes if not isinstance(node, _Leaf))

    def node_key(self, node: Any) -> Hashable:
        return id(node.variable if isinstance(node, (_Leaf, _AccumulateGrad)) else node)

    def shared_cast(self, node: Any) -> Edge | None:
        """Autocast casts each weight once."""
        if node.name() != "ToCopyBackward0" or not torch._C._is_any_autocast_enabled():
            return None
        source, index = node.next_functions[0]
        if not isinstance(source, _AccumulateGrad):
            return None
        with torch._C.DisableTorchFunction():
            return Edge(source, index, partial(torch.Tensor.to, dtype=source.variable.dtype))


_AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


class _Leaf:
    """Stands in for a leaf's node, which exists only while a graph holds it."""

    next_functions = ()

    def __init__(self, variable: torch.Tensor) -> None:
        self.variable = variable


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _edge(tensor: torch.Tensor) -> Edge | None:
    if node := tensor.grad_fn:
        return Edge(node, tensor.output_nr)
    return Edge(_Leaf(tensor), 0) if tensor.requires_grad else None


def _covers(view: torch.Tensor, base: torch.Tensor) -> bool:
    """The view shows each element of its base once."""
    return _is_plain(view) and view.numel() == base.numel() and view.dtype == base.dtype and 0 not in view.stride()


def _is_plain(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return plain and torch._C._has_storage(tensor) and not _is_transformed(tensor)


@lru_cache(maxsize=1024)
def _file_head(dtype: torch.dtype, shape: torch.Size) -> bytes:
    """What precedes the elements in the unzipped format of `torch.save`, which itself takes several times as long."""
    tensor, file = torch.empty(shape, dtype=dtype, device="cpu"), io.BytesIO()
    torch.save(tensor, file, _use_new_zipfile_serialization=False)
    return bytes(file.getbuffer()[: -tensor.nbytes])


def _part(view: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Takes a view's gradient from its base's."""
    base = _base(view)
    layout = base.shape, base.stride()
    window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def convert(gradient: torch.Tensor) -> torch.Tensor:
        if gradient.stride() != layout[1]:
            gradient = gradient.new_empty_strided(*layout).copy_(gradient)
        return gradient.as_strided(*window[:2], gradient.storage_offset() + window[2])

    return convert
