"""MindSpore in PyNative mode, and MSAdapter, whose tensors are MindSpore's.

MSAdapter replaces most methods of `Tensor`, so the arithmetic here uses functions.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint, ops
from mindspore.communication import GlobalComm, get_group_size, get_rank

from checker.dump.dtypes import parse_dtype
from checker.frameworks.base import Framework, Handle
from checker.frameworks.statistics import OnDevice, Pending, Statistics, of_array


@cache
def _dtype_name(spelling: str) -> str:
    return parse_dtype(spelling) or spelling.lower()


def current_device() -> str:
    """In torch's spelling. Asking a tensor for its own would wait until its kernel has been launched."""
    target = ms.get_context("device_target")
    return f"npu:{ms.get_context('device_id')}" if target == "Ascend" else target.lower()


class MindSpore(Framework):
    name = "mindspore"
    tensor_type = ms.Tensor
    module_type = ms.nn.Cell

    def dtype_name(self, tensor: Any) -> str:
        return _dtype_name(str(tensor.dtype))

    def requires_grad(self, tensor: Any) -> bool:
        if isinstance(tensor, ms.Parameter):
            return tensor.requires_grad
        # In 2.7 the flag does not follow the graph; a hook on a tensor without a gradient is simply never called.
        return tensor._requires_grad if hasattr(ms.Tensor, "_grad_node") else True

    def rank(self) -> int | None:
        return get_rank() if GlobalComm.INITED else None

    def world_size(self) -> int:
        return get_group_size()

    def named_modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        return model.cells_and_names()

    def named_parameters(self, model: Any, recurse: bool = True) -> Iterator[tuple[str, Any]]:
        return model.parameters_and_names(expand=recurse)

    def no_grad(self) -> AbstractContextManager:
        return ms._no_grad()

    def to_numpy(self, tensor: Any) -> np.ndarray:
        if self.dtype_name(tensor).startswith(("bfloat", "float8", "hifloat")):
            tensor = ops.cast(tensor, ms.float32)
        return tensor.asnumpy()

    def summarise(self, tensor: Any, zeros_below: float | None = None) -> Pending:
        if not math.prod(tensor.shape) or self.dtype_name(tensor) == "int4":
            return Statistics(math.prod(tensor.shape))
        if ms.get_context("device_target") == "CPU" or "complex" in self.dtype_name(tensor):
            return of_array(self.to_numpy(tensor), zeros_below)
        return self._on_device(tensor, zeros_below)

    def _on_device(self, tensor: Any, zeros_below: float | None) -> OnDevice:
        count = math.prod(tensor.shape)
        if "float" not in self.dtype_name(tensor):
            wide = ops.cast(tensor, ms.int64)
            return OnDevice(count, mint.stack([mint.min(wide), mint.max(wide)]))
        wide = ops.cast(tensor, ms.float32)
        finite = mint.isfinite(wide)
        values = [
            mint.min(wide),
            mint.max(wide),
            mint.mean(wide),
            mint.sqrt(mint.sum(mint.square(wide))),
            mint.sum(ops.cast(mint.ne(wide, wide), ms.float32)),
            mint.min(mint.where(finite, wide, ms.Tensor(math.inf, ms.float32))),
            mint.max(mint.where(finite, wide, ms.Tensor(-math.inf, ms.float32))),
        ]
        if zeros_below is not None:
            values.append(mint.sum(ops.cast(mint.le(mint.abs(wide), zeros_below), ms.float32)))
        return OnDevice(count, mint.stack(values))

    def concatenate(self, vectors: list[Any]) -> Any:
        return mint.cat(vectors)


class MSAdapter(MindSpore):
    name = "mindtorch"
    named_modules = Framework.named_modules
    named_parameters = Framework.named_parameters

    def __init__(self, package: Any) -> None:
        self.package = package
        self.module_type = package.nn.Module

    def requires_grad(self, tensor: Any) -> bool:
        return True  # the adapter's own flag does not follow the graph

    def _register_hook(self, tensor: Any, hook: Callable) -> Handle:
        """The adapter replaces the method of `Tensor`, but not that of its base class."""
        native = ms.Tensor.__base__
        return SimpleNamespace(remove=partial(native.remove_hook, native.register_hook(tensor, hook)))
