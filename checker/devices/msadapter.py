"""MSAdapter: PyTorch's API on MindSpore's tensors and autograd."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from bench_functions.api import Api, Arguments
from bench_functions.written import giving_written
from checker.devices.mindspore import MindSporeDevice
from checker.devices.resolve import resolve


def installed_adapter() -> str | None:
    return next((package for package in ("msadapter", "mindtorch") if find_spec(package)), None)


def _import_beside_torch(package: str) -> ModuleType:
    """The adapter redirects `import torch` to itself, but the bench needs the real one."""
    real = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"}
    finders = list(sys.meta_path)
    try:
        adapter = import_module(package)
        return adapter if hasattr(adapter, "Tensor") else import_module(f"{package}.torch")
    finally:
        sys.meta_path[:] = finders
        sys.modules.update(real)


class AdapterDevice(MindSporeDevice):
    def __init__(self, package: str, kind: str, index: int) -> None:
        super().__init__(kind, index)
        self._adapter = _import_beside_torch(package)
        root = self._adapter.__name__
        self._namespaces = {"Torch": (root,), "Functional": (f"{root}.nn.functional",), "NPU": ("torch_npu",)}
        self.environment.framework = "mindtorch"
        self.environment.versions[package] = str(getattr(sys.modules[package], "__version__", "unknown"))

    def _adapted(self, tensor: Any) -> Any:
        return tensor if isinstance(tensor, self._adapter.Tensor) else self._adapter.Tensor(tensor)

    def _function(self, framework: str, name: str, api: Api, arguments: Arguments) -> Callable[..., Any]:
        if isinstance(api.path, str) and api.path.startswith("torch."):  # never the real torch
            return resolve(api.path.replace("torch", "Torch", 1), None, self._namespaces)
        return giving_written(name, resolve(name, None if callable(api.path) else api, self._namespaces))
