"""MindSpore's tensors, from the CPU or an Ascend NPU."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
import torch
from mindspore import mint
from mindspore._c_expression import amp
from mindspore.common._grad_function import _Function

from checker.devices.mindspore import download, hand_over, plain_argument
from checker.dump.dtypes import parse_dtype
from checker.inputs.files import torch_dtype
from checker.scoring.precision import is_inexact
from checker.training.recorder.mindspore_jit import jit_module
from checker.training.substitution.bridge import Bridge, Pull, unseen

_CELL_DTYPES = (ms.float16, ms.bfloat16, ms.float32)  # what `to_float` casts between


def _uploaded(tensor: torch.Tensor) -> Any:
    return hand_over(tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format))


class _Joined(_Function):
    @staticmethod
    def forward(context: Any, pull: Pull, results: "_Results", *_: Any) -> Any:
        context.pull = pull
        return tuple(map(_uploaded, results.tensors))

    @staticmethod
    def backward(context: Any, *incoming: Any) -> Any:
        with unseen():
            gradients = context.pull([download(gradient) for gradient in incoming])
            return None, None, *(None if gradient is None else _uploaded(gradient) for gradient in gradients)


class _Results:
    """MindSpore would look into a list among a function's inputs."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors


class MindSporeBridge(Bridge):
    def records_gradients(self) -> bool:
        return jit_module._pynative_executor.requires_grad()

    def has_values(self, tensor: Any) -> bool:
        return not self.framework.dtype_name(tensor).startswith(("int4", "qint", "float8", "hifloat", "string"))

    def to_host(self, tensor: Any, gradients: bool) -> torch.Tensor:
        host = download(tensor).clone()
        return host.requires_grad_(gradients and is_inexact(host) and self.framework.requires_grad(tensor))

    def to_device(self, tensor: Any, device: Any) -> Any:
        return _uploaded(tensor) if isinstance(tensor, torch.Tensor) else tensor

    def plain_to_bench(self, value: Any) -> Any:
        if isinstance(value, ms.Type) and (name := parse_dtype(str(value))):
            return torch_dtype(name)
        return download(value)  # NumPy's arrays and scalars

    def plain_from_bench(self, value: Any) -> Any:
        return plain_argument(value)

    def joined(
        self, inputs: Sequence[Any], hosts: Sequence[torch.Tensor], results: Sequence[torch.Tensor], pull: Pull
    ) -> list[Any]:
        outputs = _Joined.apply(pull, _Results(results), *inputs)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    def alias(self, tensor: Any) -> Any:
        return mint.broadcast_to(tensor, tensor.shape)

    def mixes_precision(self, tensors: Sequence[Any]) -> bool:
        """Only an operator can tell whether it runs in a cell under `to_float`."""
        dtypes = {tensor.dtype for tensor in tensors}.intersection(_CELL_DTYPES)
        if dtypes and amp.get_curr_amp_strategy() is not None:
            return True
        return any(mint.neg(ms.Tensor([0], dtype)).dtype != dtype for dtype in dtypes)

    def leaves_open(self, inputs: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype | None]) -> bool:
        """Some kernels give indices as int32, and some give real results in their input's complex dtype."""
        makes_indices = torch.int64 in dtypes and (len(dtypes) > 1 or not inputs or inputs[0].dtype is not torch.int64)
        return makes_indices or any(tensor.is_complex() for tensor in inputs)

    def meaning(self, api: str) -> str:
        name = api.removeprefix("Tensor.")
        is_augmented = name.startswith("__i") and hasattr(operator, plain := name.replace("__i", "__", 1))
        return f"Tensor.{plain}" if is_augmented and not _assigns_in_place(name) else api


@cache
def _assigns_in_place(name: str) -> bool:
    """On the CPU, `x += y` makes a new tensor."""
    with ms._no_grad():
        tensor = ms.Tensor(np.ones((1, 1), np.int32 if name in ("__iand__", "__ior__", "__ixor__") else np.float32))
        return getattr(operator, name)(tensor, tensor) is tensor
