"""PyTorch's tensors, files and autograd graph, as the recorder needs them."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from checker.dump.shared_memory import Lease, Region, SharedMemory
from checker.frameworks.pytorch import bit_sum, has_values, local, memory_of, npu_format
from checker.frameworks.torch_files import CLASSIC_DTYPES, file_head
from checker.training.recorder.instrument import GradientEdge, newest
from checker.training.recorder.listener import Interceptor, Listener
from checker.training.recorder.pytorch_calls import intercepting
from checker.training.recorder.pytorch_tensors import oddity

_functorch = torch._C._functorch
_is_transformed = _functorch.is_functorch_wrapped_tensor
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)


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


class PyTorchInstrument(Interceptor):
    suffix = ".pt"

    def installed(self, tracer: Listener) -> AbstractContextManager:
        return intercepting(tracer, self.functions)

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
        entry: dict[str, Any] = {
            "type": "torch.Tensor" if shard is tensor else "torch.distributed.tensor.DTensor",
            "dtype": str(shard.dtype),
            "shape": [] if shard.is_nested or type(shard) in _LAZY else list(shard.shape),
            "requires_grad": tensor.requires_grad,
            "device": str(shard.device),
        }
        if not _is_plain(shard) or shard.is_quantized:
            if kind := oddity(shard):
                entry["subclass"] = kind
        elif not shard.is_contiguous():
            entry["strides"] = list(shard.stride())
        if not shard.is_cpu and has_values(shard) and (number := npu_format(shard)) is not None:
            entry["npu_format"] = number
        return entry

    def encode(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, (torch.dtype, torch.device)):
            return {"type": f"torch.{type(value).__name__}", "value": str(value)}
        if isinstance(value, torch.Size):
            return {"type": "torch.Size", "value": [int(size) for size in value]}
        if isinstance(value, torch.memory_format):
            return {"type": "torch.memory_format", "format": str(value).removeprefix("torch.")}
        if value is torch.strided:  # the default, which compiled graphs spell out
            return {"type": "NoneType", "value": None}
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
        tensor = _on_host(values)
        with open(path, "wb") as file:
            if tensor.dtype in CLASSIC_DTYPES and tensor.numel():
                file.write(file_head(tensor.dtype, tuple(tensor.shape)))
                file.write(memory_of(tensor))
            else:
                torch.save(tensor.clone(), file)

    def share(self, tensor: Any, memory: SharedMemory) -> Lease:
        tensor = _on_host(tensor)
        return memory.put(memory_of(tensor) if tensor.numel() else memoryview(b""), self.framework.dtype_name(tensor))

    def shared_values(self, region: Region, shape: Sequence[int]) -> torch.Tensor:
        dtype = getattr(torch, region.dtype)
        if not region.nbytes:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(region.read(), dtype=dtype).view(shape)

    def reference(self, tensor: torch.Tensor) -> Callable[[], Any] | None:
        # `Module.to` and `load_state_dict` may swap a parameter, which fails if it has a weak reference.
        return (lambda: tensor) if isinstance(tensor, torch.nn.Parameter) else None

    def version(self, tensor: torch.Tensor) -> Hashable | None:
        if not _is_plain(tensor) or tensor.is_quantized:
            return None
        return tensor.is_inference() or tensor._version, tensor.data_ptr()

    def seal(self, tensor: torch.Tensor, may_wait: bool) -> Hashable | None:
        # FSDP frees a weight's storage, and keeps its shape.
        is_there = (tensor.is_cpu or (may_wait and not tensor.is_meta)) and tensor.untyped_storage().nbytes()
        return bit_sum(tensor) if is_there and tensor.data_ptr() else None

    def checksum(self, tensor: torch.Tensor) -> str | None:
        if not has_values(tensor := local(tensor)):
            return None
        elements = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return f"{crc32(memory_of(elements) if elements.numel() else b''):08x}"

    def is_view(self, tensor: torch.Tensor) -> bool:
        return tensor._is_view()

    def same_elements(self, tensor: torch.Tensor, other: Any) -> bool:
        if tensor is other or not isinstance(other, torch.Tensor):
            return tensor is other
        base = tensor._base
        return base is _base(other) and _covers(tensor, base) and _covers(other, base)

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
    ) -> tuple[list[GradientEdge | None], list[GradientEdge | None], int]:
        with torch._C.DisableTorchFunction():
            if not any(getattr(tensor, "requires_grad", False) for tensor in outputs):
                return [], [], -1
            entering: list[GradientEdge | None] = []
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
            leaving: list[GradientEdge | None] = []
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
            return entering, leaving, newest(node for node in nodes if not isinstance(node, _LeafNode))

    def node_key(self, node: Any) -> Hashable:
        return id(node.variable if isinstance(node, (_LeafNode, _AccumulateGrad)) else node)

    def may_overwrite_gradients(self, node: Any) -> bool:
        return isinstance(node, torch.autograd.function.BackwardCFunction)

    def shared_cast(self, node: Any) -> GradientEdge | None:
        """Autocast casts each weight once."""
        if node.name() != "ToCopyBackward0" or not torch._C._is_any_autocast_enabled():
            return None
        source, index = node.next_functions[0]
        if not isinstance(source, _AccumulateGrad):
            return None
        with torch._C.DisableTorchFunction():
            return GradientEdge(source, index, partial(torch.Tensor.to, dtype=source.variable.dtype))


_AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


class _LeafNode:
    """Stands in for a leaf's node, which exists only while a graph holds it."""

    next_functions = ()

    def __init__(self, variable: torch.Tensor) -> None:
        self.variable = variable


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _edge(tensor: torch.Tensor) -> GradientEdge | None:
    if node := tensor.grad_fn:
        return GradientEdge(node, tensor.output_nr)
    return GradientEdge(_LeafNode(tensor), 0) if tensor.requires_grad else None


def _covers(view: torch.Tensor, base: torch.Tensor) -> bool:
    """The view shows each element of its base once, and as it is."""
    if not _is_plain(view) or view.is_conj() or view.is_neg():
        return False
    return view.numel() == base.numel() and view.dtype == base.dtype and 0 not in view.stride()


def _on_host(values: Any) -> torch.Tensor:
    """Of a tensor or a NumPy array, with its elements in their order in memory."""
    tensor = torch.from_numpy(values.copy()) if isinstance(values, np.ndarray) else values.detach()
    return tensor.cpu().resolve_conj().resolve_neg().contiguous()


def _is_plain(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return plain and torch._C._has_storage(tensor) and not _is_transformed(tensor)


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
