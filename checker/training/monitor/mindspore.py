"""A MindSpore job in PyNative mode."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any

import mindspore as ms
import numpy as np

from checker.errors import OptionError
from checker.frameworks.base import Framework
from checker.training.hooks import Hook
from checker.training.monitor.job import TrainingJob
from checker.training.monitor.measurements import Key

_pynative_executor = sys.modules[ms.jit.__module__]._pynative_executor  # it moved in MindSpore 2.9
_MOMENTS = {"exp_avg": ("exp_avg", "moment1", "moments1"), "exp_avg_sq": ("exp_avg_sq", "moment2", "moments2")}


def _unchanged(gradient: Any) -> Any:
    return gradient


class MindSporeJob(TrainingJob):
    xp = ms.mint

    def __init__(self, framework: Framework, chunks: Sequence[Any], optimizer: Any) -> None:
        super().__init__(framework, chunks)
        if ms.get_context("mode") != ms.PYNATIVE_MODE:
            raise OptionError("the monitor needs MindSpore's PyNative mode; a compiled graph runs no Python hooks")
        if not (framework.is_module(optimizer) and isinstance(getattr(optimizer, "parameters", None), Sequence)):
            raise OptionError(f"expected a MindSpore optimizer, not {type(optimizer).__name__}")
        self._optimizer = optimizer
        self._weights = {
            self.name_of(index, path): parameter
            for index, chunk in enumerate(chunks)
            for path, parameter in framework.named_parameters(chunk)
            if parameter.requires_grad
        }
        self._gradients: Sequence[Any] = ()
        self._sums: dict[str, tuple[Key, Any]] = {}

    def weight_names(self) -> list[str]:
        return list(self._weights)

    def watch_optimizer(self, hooks: ExitStack, before: Callable[[], None], after: Callable[[], None]) -> None:
        def enter(args: tuple, kwargs: dict) -> None:
            self._gradients = next(iter((*args, *kwargs.values())))
            before()
            self._gradients = ()

        hooks.callback(self._optimizer.register_forward_pre_hook(Hook(enter, self.framework), with_kwargs=True).remove)
        hooks.callback(self._optimizer.register_forward_hook(Hook(lambda *_: after(), self.framework)).remove)

    def watch_gradients(self) -> None:
        for name in self.chosen:
            self.hooks.callback(self._weights[name].register_hook(self._gradient_hook(name)).remove)

    def _gradient_hook(self, name: str) -> Callable[[Any], None]:
        @wraps(_unchanged)  # what `jit` compiles in its place
        def hook(gradient: Any) -> None:
            with self.framework.quietly():
                self._on_gradient(name, gradient)

        return hook

    def _on_gradient(self, name: str, gradient: Any) -> None:
        """MindSpore leaves accumulation to the user's code, so we keep a sum of our own."""
        key = self.next_key("grad_unreduced", name)
        if self.config.monitor_mbs_grad:
            self.measured.add(key, gradient)
        else:
            self._sums[name] = key, gradient + self._sums[name][1] if name in self._sums else gradient.copy()

    def end_backward(self) -> None:
        self.measured.add_all(self._sums.values())
        self._sums = {}

    def measure(self, kind: str) -> None:
        parameters = self._optimizer.parameters
        tensors = self._gradients if kind == "grad_reduced" else parameters
        if kind in _MOMENTS:
            tensors = next((getattr(self._optimizer, n) for n in _MOMENTS[kind] if hasattr(self._optimizer, n)), ())
        of = dict(zip(map(id, parameters), tensors, strict=False))
        chosen = [(name, weight) for name, weight in self._weights.items() if name in self.chosen]
        self.measured.add_all((self.measured.key(kind, name), of.get(id(weight))) for name, weight in chosen)

    def is_differentiating(self) -> bool:
        return _pynative_executor.requires_grad()

    def is_recomputing(self) -> bool:
        return getattr(_pynative_executor, "get_current_autodiff_engine_id", lambda: -1)() != -1

    def arange(self, like: Any, length: int) -> Any:
        return ms.Tensor(np.arange(length, dtype=np.float32))
