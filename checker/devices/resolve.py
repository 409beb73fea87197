"""Finds a catalogued API in its framework. Names reach here only after the catalogue has accepted them."""

import operator
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from bench_functions.api import Api
from checker.devices.base import Skip, method
from checker.records import SkipReason

# Where each prefix of a dumped name is looked up.
NAMESPACES: dict[str, dict[str, tuple[str, ...]]] = {
    "mindspore": {
        "Mint": ("mindspore.mint",),
        "MintFunctional": ("mindspore.mint.nn.functional",),
        "Functional": ("mindspore.ops", "mindspore.ops.auto_generate", "mindspore.ops.functional"),
        "Primitive": (
            "mindspore.ops",
            "mindspore.ops.operations",
            "mindspore.ops.auto_generate",
            "mindspore.ops.operations._grad_ops",
        ),
    },
    "pytorch": {
        "Torch": ("torch",),
        "Functional": ("torch.nn.functional",),
        "VF": ("torch._VF",),
        "Aten": ("torch.ops.aten",),
        "NPU": ("torch_npu",),
        "VllmAscend": ("torch.ops._C_ascend",),
    },
}
# The module and the function that load a prefix's kernels.
LOADERS = {"VllmAscend": ("vllm_ascend.utils", "enable_custom_op")}
_imported = cache(pkgutil.resolve_name)  # it searches the disk for each part of a name that is no module


def candidate_paths(name: str, api: Api | None, namespaces: Mapping[str, Sequence[str]]) -> list[str]:
    if api and isinstance(api.path, str):
        return [api.path]
    prefix, _, bare = name.partition(".")
    return [f"{namespace}.{bare}" for namespace in namespaces.get(prefix, ())]


def resolve(name: str, api: Api | None, namespaces: Mapping[str, Sequence[str]]) -> Callable[..., Any]:
    if api and callable(api.path):
        return api.path
    if name == "Tensor.__setitem__" and not (api and api.path):
        return operator.setitem  # its receiver is judged: MindSpore's method returns, on Ascend, the part that it wrote
    if name.startswith("Tensor.") and not (api and api.path):
        return method(name.removeprefix("Tensor."))
    if loader := LOADERS.get(name.partition(".")[0]):
        with suppress(ImportError):
            pkgutil.resolve_name(":".join(loader))()
    paths = candidate_paths(name, api, namespaces)
    for path in paths:
        with suppress(ImportError, AttributeError):
            owner, _, attribute = path.replace(":", ".").rpartition(".")
            if owner and callable(function := getattr(_imported(owner), attribute)):
                return function
    if not paths:
        raise Skip(SkipReason.NO_KERNEL, f"the reference for {name} gives no `path` to the device's function")
    raise Skip(SkipReason.NO_KERNEL, f"{paths[0]} is not installed here")
