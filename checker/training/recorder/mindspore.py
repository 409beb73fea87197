"""Intercepts the calls of MindSpore and of MSAdapter by replacing their functions and methods."""

import inspect
import re
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint, ops
from mindspore.communication import comm_func

from checker.dump.dtypes import parse_dtype, spell_dtype
from checker.frameworks.mindspore import current_device
from checker.training.patches import Patches
from checker.training.recorder.instrument import (
    NOT_COMPUTING,
    OPERATORS,
    RECEIVE_BUFFERS,
    GradientEdge,
    newest,
)
from checker.training.recorder.listener import Interceptor, Listener
from checker.training.recorder.mindspore_jit import jit_module, open_compiled_code

_pynative_executor = jit_module._pynative_executor

_METHODS = (*OPERATORS, "__getitem__", "__setitem__", "__bool__")
_METHOD_TYPES = (types.FunctionType, types.MethodDescriptorType)
_NOT_OPERATORS = ("mindspore.ops.function.grad", "mindspore.ops.function.vmap", "mindspore.ops.primitive")
_ALIAS = re.compile(r"Mint\w*\.(inplace_\w+|\w+_(func|ext|op))")  # what `mint` imports for its own use
_SILENT_PRIMITIVES = frozenset(
    "Shape TensorShape Rank Size DType Depend StopGradient Load UpdateState MakeTuple MakeList TupleGetItem Partial "  # noqa: SIM905
    "HookBackward CellBackwardHook InsertGradientOf Empty EmptyLike NewEmpty ScalarToTensor TupleToTensor Print "
    "IsInstance IsConstant ProxyOp CompileOp typeof".split()
)


class MindSporeInstrument(Interceptor):
    module_prefix = "Cell"
    suffix = ".npy"
    has_graph = hasattr(ms.Tensor, "_grad_node")
    _internal = "mindspore."
    _layers = ("mindspore.nn.", "mindspore.mint.nn.layer.", "mindspore.mint.optim.", "mindspore.experimental.optim.")

    def _namespaces(self) -> dict[str, Any]:
        """A function that was imported by name goes by the first of its homes."""
        return {
            "MintFunctional": mint.nn.functional,
            "Mint": mint,
            "Mint.linalg": mint.linalg,
            "Mint.special": mint.special,
            "Functional": ops,
            "Distributed": comm_func,
        }

    def _collectives(self) -> tuple[str, Any]:
        return "MintDistributed", mint.distributed

    def _is_operator(self, function: Any) -> bool:
        return not function.__module__.startswith(_NOT_OPERATORS) and not self._is_stand_in(function)

    def _is_stand_in(self, function: Any) -> bool:
        """A script's own function in the place of MindSpore's. A replay would run the kernel that it avoids."""
        home = getattr(function, "__module__", None)  # a method written in C has none
        return self.is_for_replay and home is not None and home.partition(".")[0] != "mindspore"

    @contextmanager
    def installed(self, tracer: Listener) -> Iterator[None]:
        self._device = current_device()
        patches = Patches()
        run_backward = _pynative_executor.grad

        def recorded_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not tracer.observes():
                return call_module(module, *args, **kwargs)
            return tracer.call_module(call_module, module, args, kwargs)

        def recorded_backward(*args: Any) -> Any:
            with tracer.backward_pass():
                return run_backward(*args)

        try:
            self._patch_functions(tracer, patches)
            self._patch_primitives(tracer, patches)
            self._patch_compiled_code(tracer, patches)
            call_module = self.framework.module_type.__call__
            patches.set(self.framework.module_type, "__call__", recorded_module)
            patches.set(_pynative_executor, "grad", recorded_backward)
            yield
        finally:
            patches.restore()

    def _patch_functions(self, tracer: Listener, patches: Patches) -> None:
        wrappers: dict[int, Callable] = {}
        homes = self._namespaces()
        for prefix, home in homes.items():
            for name, function in list(vars(home).items()):
                public = isinstance(function, types.FunctionType) and name[0] != "_" and name not in NOT_COMPUTING
                if public and not _ALIAS.fullmatch(f"{prefix}.{name}") and self._is_operator(function):
                    patches.set(home, name, wrapper := tracer.wrap(f"{prefix}.{name}", function))
                    wrappers.setdefault(id(function), wrapper)
        prefix, home = self._collectives()
        for name in RECEIVE_BUFFERS.keys() & vars(home):
            function = getattr(home, name)
            wrappers[id(function)] = tracer.wrap(f"{prefix}.{name}", function, tracer.call_collective)
            # Also where it is defined: `P2POp` accepts only the `isend` and `irecv` that it finds there.
            for holder in {home, sys.modules[function.__module__]}:
                patches.set(holder, name, wrappers[id(function)])
        patches.set(comm_func.CommHandle, "wait", tracer.wrap_wait(comm_func.CommHandle.wait))
        for name in dir(ms.Tensor):
            method = inspect.getattr_static(ms.Tensor, name)
            public = name in _METHODS or (name[0] != "_" and name not in NOT_COMPUTING)
            if public and isinstance(method, _METHOD_TYPES) and not self._is_stand_in(method):
                patches.set(ms.Tensor, name, tracer.wrap(f"Tensor.{name}", method))
        # `from mindspore.mint import add` and `self.activation = ops.relu` still hold the original functions.
        for holder in (*self._importers(), *tracer.modules):
            for name, value in list(vars(holder).items()):
                if id(value) in wrappers:
                    patches.set(holder, name, wrappers[id(value)])

    def _importers(self) -> Iterable[Any]:
        for name, module in list(sys.modules.items()):
            inner = name.startswith(("checker.", "mindspore.", self._internal)) and not name.startswith(self._layers)
            if type(module) is types.ModuleType and not inner:
                yield module

    def _patch_compiled_code(self, tracer: Listener, patches: Patches) -> None:
        def call_compiled(api: str, run: Callable, args: tuple, kwargs: dict) -> Any:
            return tracer.call(api, run, args, kwargs) if tracer.observes() else run(*args, **kwargs)

        open_compiled_code(patches, lambda: tracer.observes() and not self.keeps_compiled, call_compiled)

    def _patch_primitives(self, tracer: Listener, patches: Patches) -> None:
        def recorded_primitive(call: Callable) -> Callable:
            @wraps(call)
            def recorded(primitive: Any, *args: Any, **kwargs: Any) -> Any:
                kind = primitive.name if type(primitive) is ops.Primitive else type(primitive).__name__
                if kind in _SILENT_PRIMITIVES or not tracer.observes():
                    return call(primitive, *args, **kwargs)
                held = vars(tracer.module).items() if tracer.module is not None else ()
                name = next((name for name, value in held if value is primitive), kind.lower())
                api, bound = f"Primitive.{name}.{kind}", types.MethodType(call, primitive)
                attributes = {key: value for key, value in primitive.init_attrs.items() if key != "name"}
                return tracer.call(api, bound, args, kwargs, attributes)

            return recorded

        kinds = [ops.Primitive]
        for kind in kinds:
            kinds += kind.__subclasses__()
        for kind in set(kinds):
            if "__call__" in vars(kind):
                patches.set(kind, "__call__", recorded_primitive(kind.__call__))

    def describe(self, tensor: Any) -> dict[str, Any]:
        entry = {"type": "mindspore.Tensor", "dtype": _spell(str(tensor.dtype)), "shape": list(tensor.shape)}
        entry["device"] = self._device
        if not tensor.is_contiguous():
            entry["strides"] = list(tensor.stride())
        return entry

    def encode(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, ms.Type):
            return {"type": "mindspore.dtype", "value": _spell(str(value))}
        return {"type": "torch.device", "value": str(value)} if type(value).__name__ == "device" else None

    def copy(self, tensor: Any, to_host: bool) -> np.ndarray:
        return np.array(self.framework.to_numpy(tensor), order="C")

    def save(self, values: Any, path: str) -> None:
        np.save(path, values if isinstance(values, np.ndarray) else self.framework.to_numpy(values))

    def records_gradients(self) -> bool:
        return _pynative_executor.requires_grad()

    def edges_before(self, inputs: Sequence[Any]) -> list[Any]:
        return [_edge(tensor) for tensor in inputs] if self.has_graph else []

    def edges_after(
        self, inputs: Sequence[Any], before: list[Any], outputs: Sequence[Any]
    ) -> tuple[list[GradientEdge | None], list[GradientEdge | None], int]:
        return before, [_edge(tensor) for tensor in outputs], newest(edge.node for edge in before if edge)

    def node_key(self, node: Any) -> Hashable:
        return node._unique_id()


class MSAdapterInstrument(MindSporeInstrument):
    module_prefix = "Module"

    def __init__(self, framework: Any) -> None:
        super().__init__(framework)
        self._package = framework.package
        self._internal = f"{self._package.__name__}."
        self._layers = (f"{self._internal}nn.modules.", f"{self._internal}optim.")  # type: ignore[assignment]

    def _namespaces(self) -> dict[str, Any]:
        names = {
            "Functional": f"{self._internal}nn.functional",
            "Torch": self._package.__name__,
            **{f"Torch.{space}": self._internal + space for space in ("linalg", "fft", "special")},
            "NPU": "torch_npu",
        }
        return {prefix: sys.modules[name] for prefix, name in names.items() if name in sys.modules}

    def _collectives(self) -> tuple[str, Any]:
        return "Distributed", sys.modules.get(f"{self._internal}distributed", types.SimpleNamespace())

    def _is_operator(self, function: Any) -> bool:
        return "autograd" not in function.__module__

    def _is_stand_in(self, function: Any) -> bool:
        return False  # the adapter's methods take the places of MindSpore's

    def _patch_primitives(self, tracer: Listener, patches: Patches) -> None:
        """The adapter's dump has PyTorch's names only."""


@cache
def _spell(dtype: str) -> str:
    """MSAdapter changes how dtypes print."""
    return spell_dtype(parse_dtype(dtype) or dtype, "mindspore")


def _edge(tensor: Any) -> GradientEdge | None:
    node = getattr(tensor, "_grad_node", None)
    return None if node is None else GradientEdge(node, tensor._output_index)
