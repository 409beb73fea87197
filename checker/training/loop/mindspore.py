"""Training loops of MindSpore: by hand or by `Model.train`, compiled or not."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import mindspore as ms
from mindspore.experimental import optim

from checker.frameworks.base import Framework, thread
from checker.training.loop.base import Loop, Updates, live
from checker.training.patches import Patches
from checker.training.recorder.mindspore_jit import jit_module
from checker.training.wrapping import wrap

_MOST_SCALARS = 4  # of an optimizer's own, such as its count of steps and the powers of Adam's betas
_WRAPPED = ("network", "_network", "_backbone")  # what MindSpore's cells for a loss and for a step call their model


class MindSporeLoop(Loop):
    optimizer_types = (ms.nn.Optimizer, optim.Optimizer)

    def __init__(self, framework: Framework) -> None:
        super().__init__(framework)
        self._graph_watchers: set[Updates] = set()  # those under which compiled code is running, if uncompiled
        self._called_by_python: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers that no graph holds
        self._witnesses: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()

    def is_differentiating(self) -> bool:
        return jit_module._pynative_executor.requires_grad()

    def optimizers(self) -> list[Any]:
        found = live(lambda kind: issubclass(kind, self.optimizer_types))
        inner = {id(child) for optimizer in found for child in self._children(optimizer)}
        return [optimizer for optimizer in found if id(optimizer) not in inner and self.parameters_of(optimizer)]

    def parameters_of(self, optimizer: Any) -> Sequence[Any]:
        return getattr(optimizer, "parameters", ())

    def unwrapped(self, model: Any) -> Any:
        if self._holds_optimizer(model) or type(model).__module__.startswith("mindspore."):
            for name in _WRAPPED:
                if name in model._cells:
                    return self.unwrapped(model._cells[name])
        if self._holds_optimizer(model):
            inner = [child for child in self._children(model) if self.is_model(child)]
            return self.unwrapped(inner[0]) if len(inner) == 1 else model
        return model

    def _children(self, module: Any) -> Sequence[Any]:
        return [child for child in vars(module).get("_cells", {}).values() if child is not None]

    def _holds_optimizer(self, cell: Any) -> bool:
        return any(isinstance(child, self.optimizer_types) for child in self._children(cell))

    def watch_updates(self, hooks: ExitStack, updates: Updates) -> None:
        def update(call: Callable[[], Any], optimizer: Any) -> Any:
            if not self._graph_watchers:
                self._called_by_python.add(optimizer)
            return updates.around(optimizer, call)

        _around_calls(hooks, self.optimizer_types, update)

    def watch_wrappers(self, hooks: ExitStack, updates: Updates, optimizers: Sequence[Any]) -> None:
        """A cell such as `TrainOneStepCell` finishes its own call before the step ends."""
        cells = live(lambda kind: issubclass(kind, ms.nn.Cell)) if optimizers else ()
        kinds = {type(cell) for cell in cells if self._holds_optimizer(cell)}
        _around_calls(hooks, kinds, lambda call, _: updates.around(None, call))

    def watch_compiled(self, patches: Patches, updates: Updates, optimizers: Iterable[Any]) -> None:
        """An update in a graph shows only in what it has changed. Reading that waits for the device."""
        if all(optimizer in self._called_by_python for optimizer in optimizers):
            return

        def watched(call: Callable[[], Any]) -> Any:
            before = [(optimizer, self._progress(optimizer)) for optimizer in optimizers]
            self._graph_watchers.add(updates)
            try:
                result = call()
            finally:
                self._graph_watchers.discard(updates)
            for optimizer, progress in before:
                now = self._progress(optimizer)
                if not now.items() <= progress.items():
                    updates.updated(optimizer)
                if "global_step" in now and now["global_step"] != progress.get("global_step"):  # it counts its steps
                    self._witnesses[optimizer] = {"global_step": optimizer.global_step}
            return result

        def run(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            is_needless = all(optimizer in self._called_by_python for optimizer in optimizers)
            if is_needless or thread.unobserved or updates in self._graph_watchers or self.is_differentiating():
                return call(*args, **kwargs)
            return updates.around(None, partial(watched, partial(call, *args, **kwargs)))

        def call_cell(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return run(call, *args, **kwargs) if ms.context._get_mode() == ms.GRAPH_MODE else call(*args, **kwargs)

        wrap(patches, jit_module._JitExecutor, "__call__", run)
        wrap(patches, ms.nn.Cell, "__call__", call_cell)

    def _progress(self, optimizer: Any) -> dict[str, bytes]:
        """Not every optimizer counts its steps, and not every step moves a weight."""
        if optimizer not in self._witnesses:
            scalars = [(name, one) for name, one in optimizer.parameters_and_names() if one.size == 1]
            smallest = min(optimizer.parameters, key=lambda one: one.size)
            self._witnesses[optimizer] = dict(scalars[:_MOST_SCALARS], smallest_weight=smallest)
        with self.framework.quietly():
            return {name: self.framework.to_numpy(one).tobytes() for name, one in self._witnesses[optimizer].items()}

    def before_unseen_model(self, patches: Patches, notify: Callable[[], None]) -> None:
        executor_type, is_waiting = jit_module._JitExecutor, True

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_waiting
            if not is_waiting:  # another's wrapper has kept this one in place
                return original(*args, **kwargs)
            is_waiting = False
            notify()
            return executor_type.__call__(*args, **kwargs)  # as whatever has begun now wants it

        def begin_forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            notify()
            return original(*args, **kwargs)

        wrap(patches, executor_type, "__call__", call)
        # In `mint.sum(model(x))` Python has looked `sum` up before the model is called, too early to replace it.
        wrap(patches, jit_module._pynative_executor, "new_graph", begin_forward)


def _around_calls(hooks: ExitStack, kinds: Iterable[type], around: Callable[[Callable[[], Any], Any], Any]) -> None:
    """A call of such a cell goes to `around(call, cell)`."""

    def replacement(kind: Any) -> Callable[..., Any]:
        earlier = vars(kind).get("__call__")

        def call(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            # The base class's is looked up now, since each recorded step replaces it.
            bound = partial(earlier, cell) if earlier else super(kind, cell).__call__
            return around(partial(bound, *args, **kwargs), cell)

        return call

    patches = Patches()
    hooks.callback(patches.restore)
    for kind in kinds:
        patches.set(kind, "__call__", replacement(kind))
