"""Training loops of MindSpore: by hand or by `Model.train`, compiled or not."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import mindspore as ms
from mindspore.experimental import optim

from checker.frameworks.base import thread
from checker.training.loop.base import Loop, Updates, live
from checker.training.patches import Patches
from checker.training.wrapping import wrap

_jit = sys.modules[ms.jit.__module__]  # it moved in MindSpore 2.9
_WRAPPED = ("network", "_network", "_backbone")  # what MindSpore's cells for a loss and for a step call their model


class MindSporeLoop(Loop):
    optimizer_types = (ms.nn.Optimizer, optim.Optimizer)

    def is_differentiating(self) -> bool:
        return _jit._pynative_executor.requires_grad()

    def optimizers(self) -> list[Any]:
        found = live(lambda kind: issubclass(kind, self.optimizer_types))
        inner = {id(child) for optimizer in found for child in self._children(optimizer)}
        return [optimizer for optimizer in found if id(optimizer) not in inner and self.parameters_of(optimizer)]

    def parameters_of(self, optimizer: Any) -> Sequence[Any]:
        return getattr(optimizer, "parameters", ())

    def unwrapped(self, model: Any) -> Any:
        if isinstance(model, ms.nn.TrainOneStepCell) or type(model).__module__.startswith("mindspore."):
            for name in model._cells.keys() & _WRAPPED:
                return self.unwrapped(model._cells[name])
        return model

    def _children(self, module: Any) -> Sequence[Any]:
        return list(vars(module).get("_cells", {}).values())

    def watch_updates(self, hooks: ExitStack, updates: Updates) -> None:
        patches = Patches()
        hooks.callback(patches.restore)

        def updating(kind: type) -> Callable[..., Any]:
            earlier = vars(kind).get("__call__")

            def call(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
                # Looked up now, since each recorded step replaces it.
                return updates.around(optimizer, partial(earlier or ms.nn.Cell.__call__, optimizer, *args, **kwargs))

            return call

        for kind in self.optimizer_types:
            patches.set(kind, "__call__", updating(kind))

    def watch_compiled(self, patches: Patches, updates: Updates, optimizers: Iterable[Any]) -> None:
        """An update in a graph shows only in the optimizer's count of its steps."""

        def counts() -> list[Any]:
            with self.framework.quietly():
                return [hasattr(one, "global_step") and one.global_step.asnumpy().tolist() for one in optimizers]

        def run(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            def counted() -> Any:
                before = counts()
                result = call(*args, **kwargs)
                for optimizer, old, new in zip(optimizers, before, counts(), strict=False):
                    if old != new:
                        updates.updated(optimizer)
                return result

            return call(*args, **kwargs) if thread.unobserved else updates.around(None, counted)

        def call_cell(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return run(call, *args, **kwargs) if ms.context._get_mode() == ms.GRAPH_MODE else call(*args, **kwargs)

        wrap(patches, _jit._JitExecutor, "__call__", run)
        wrap(patches, ms.nn.Cell, "__call__", call_cell)

    def before_compiled_code(self, patches: Patches, notify: Callable[[], None]) -> None:
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            notify()
            now = _jit._JitExecutor.__call__
            return (original if now is waiting else now)(*args, **kwargs)

        wrap(patches, _jit._JitExecutor, "__call__", call)
        waiting = _jit._JitExecutor.__call__
