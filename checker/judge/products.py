"""Gives the bench's large float32 products to oneDNN, which uses AVX-512 on every processor that has it.

torch gives them to MKL, which does so only on Intel's, and takes twice the time on others. Both work in float32.
"""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_LARGE_TENSOR = 2**17  # below this, watching every operator costs more than the products gain
_LARGE_PRODUCT = 2**23  # multiplications; oneDNN compiles a kernel for each shape
aten = torch.ops.aten


class BenchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports torch's compiler, for a second


class _FastProducts(BenchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.mm.default and _is_large(*args):
            return _product(*args)
        if func is aten.bmm.default and _is_large(*args):
            return torch.stack(list(map(_product, *args)))
        if func is aten.addmm.default and not kwargs and _is_large(*args[1:]) and args[0].dtype == torch.float32:
            return _product(*args[1:]).add_(args[0])
        return func(*args, **(kwargs or {}))


def fast_products(tensors: Sequence[torch.Tensor]) -> AbstractContextManager:
    """Around a reference that is given these tensors."""
    worthwhile = any(tensor.numel() >= _LARGE_TENSOR for tensor in tensors) and _has_fast_kernel()
    return _FastProducts() if worthwhile else nullcontext()


@cache
def _has_fast_kernel() -> bool:
    # This variable lets oneDNN round the operands.
    rounds = any(os.environ.get(f"{prefix}_DEFAULT_FPMATH_MODE") for prefix in ("ONEDNN", "DNNL"))
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512" and not rounds


def _is_large(left: torch.Tensor, right: torch.Tensor) -> bool:
    plain = all(x.dtype == torch.float32 and x.is_cpu and x.layout is torch.strided for x in (left, right))
    fit = left.dim() == right.dim() > 1 and (*left.shape[:-2], left.shape[-1]) == right.shape[:-1]
    return plain and fit and len(left) > 0 and math.prod(left.shape[-2:]) * right.shape[-1] >= _LARGE_PRODUCT


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")
