"""A MindSpore job."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import mindspore as ms
import numpy as np

from checker.frameworks.base import Framework
from checker.training.hooks import Hook
from checker.training.monitor.job import TrainingJob
from checker.training.monitor.measurements import Key
from checker.training.patches import Patches
from checker.training.recorder.mindspore_jit import jit_module, open_compiled_code

_MOMENTS = {"exp_avg": ("exp_avg", "moment1", "moments1"), "exp_avg_sq": ("exp_avg_sq", "moment2", "moments2")}


def _unchanged(gradient: Any) -> Any:
    return gradient


class MindSporeJob(TrainingJob):
    xp = ms.mint

    def __init__(self, framework: Framework, chunks: Sequence[Any]) -> None:
        super().__init__(framework, chunks)
        self.is_all_compiled = ms.get_context("mode") == ms.GRAPH_MODE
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

    def adopt(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = self.loop.those_updating(self.chunks, list(filter(self.framework.is_module, optimizers)))

    def open_compiled_code(self) -> None:
        patches, is_open = Patches(), [True]
        self.hooks.callback(patches.restore)
        self.hooks.callback(is_open.clear)  # someone else may have wrapped the patches
        open_compiled_code(patches, lambda: bool(is_open), lambda _, run, args, kwargs: run(*args, **kwargs))

    def watch_optimizers(self) -> None:
        def enter(optimizer: Any, args: tuple, kwargs: dict) -> None:
            self._gradients = next(iter((*args, *kwargs.values())))
            self.before_update(optimizer)
            self._gradients = ()

        def leave(optimizer: Any, *_: Any) -> None:
            self.after_update(optimizer)

        for optimizer in self.optimizers:
            before, after = (Hook(partial(observe, optimizer), self.framework) for observe in (enter, leave))
            self.hooks.callback(optimizer.register_forward_pre_hook(before, with_kwargs=True).remove)
            self.hooks.callback(optimizer.register_forward_hook(after).remove)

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

    def measure(self, kind: str, optimizer: Any) -> None:
        parameters = list(self._weights.values()) if optimizer is None else optimizer.parameters
        tensors = self._gradients if kind == "grad_reduced" else parameters
        if kind in _MOMENTS:
            tensors = next((getattr(optimizer, name) for name in _MOMENTS[kind] if hasattr(optimizer, name)), ())
        of = dict(zip(map(id, parameters), tensors, strict=False))
        own = ((name, of[id(weight)]) for name, weight in self._weights.items() if id(weight) in of)
        self.measured.add_all((self.measured.key(kind, name), one) for name, one in own if self.is_due(kind, name))

    def is_recomputing(self) -> bool:
        return getattr(jit_module._pynative_executor, "get_current_autodiff_engine_id", lambda: -1)() != -1

    def arange(self, like: Any, length: int) -> Any:
        return ms.Tensor(np.arange(length, dtype=np.float32))
