"""Ends a step when the optimizer has updated the weights, or has skipped that."""

import dis
import gc
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

from checker.training.loop.base import Loop, Trap
from checker.training.patches import Patches

_open: list["Steps"] = []  # a recording and a monitor may follow one loop


class Steps:
    """Calls `end_step` after each step. Updates by several optimizers with no call of a model between are one step.

    end_step: returns whether `is_between_steps` is wanted of the step that begins.
    optimizers: only these count. By default all of this process do.
    models: if some optimizers are known to update these, only those count.
    """

    def __init__(
        self,
        loop: Loop,
        end_step: Callable[[], bool | None],
        optimizers: Sequence[Any] | None = None,
        models: Sequence[Any] = (),
    ) -> None:
        self.count = 0  # of the steps that have ended
        self.is_between_steps = False  # no model has been called since the last step ended
        self._loop, self._end_step, self._models = loop, end_step, models
        self._is_fixed = optimizers is not None
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._of_models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._idle: weakref.WeakSet[Any] = weakref.WeakSet()  # were waited for in vain
        self._updated: weakref.WeakSet[Any] = weakref.WeakSet()  # in this step
        self._inside: list[Any] | None = None  # those that have updated within the wrapper that is running
        self._owner: threading.Thread | None = threading.current_thread()
        self._hooks, self._wrappers, self._graphs = ExitStack(), ExitStack(), Patches()
        self._trap: Trap | None = None
        _open.append(self)
        loop.watch_updates(self._hooks, self)
        self._follow(optimizers if optimizers is not None else self._find())
        if not self._is_fixed:  # a trainer makes its optimizer late
            self._trap = Trap(loop, lambda _: self._follow(self._find()))

    def close(self) -> None:
        self._owner = None
        self._remove_trap()
        with _graphs_unwatched():
            _open.remove(self)
        self._wrappers.close()
        self._hooks.close()

    def updated(self, optimizer: Any) -> None:
        if not self._counts(optimizer):
            return
        if self._inside is not None:
            self._inside.append(optimizer)
        else:
            self._after_update([optimizer])

    def around(self, optimizer: Any, update: Callable[[], Any]) -> Any:
        """`optimizer` is None for code that is a whole step if it updates, such as a graph."""
        if self._inside is not None or not self._counts(optimizer):
            result = update()
            if optimizer is not None:
                self.updated(optimizer)
            return result
        inside = self._inside = [] if optimizer is None else [optimizer]
        try:
            result = update()
        finally:
            self._inside = None
        if inside:
            self._after_update(inside, is_whole_step=optimizer is None)
        return result

    def _counts(self, optimizer: Any) -> bool:
        if self._owner and self._is_fixed and optimizer is not None:
            return bool(self._driven_by([optimizer]))
        return threading.current_thread() is self._owner

    def _driven_by(self, wrappers: Sequence[Any]) -> list[Any]:
        return [one for one in self._optimizers if any(self._loop.drives(wrapper, one) for wrapper in wrappers)]

    def _after_update(self, optimizers: Sequence[Any], is_whole_step: bool = False) -> None:
        if not all(self._driven_by([optimizer]) for optimizer in optimizers):
            self._remove_trap()
            self._follow([*self._find(), *optimizers])
        counted, driven = set(self._of_models or self._optimizers), self._driven_by(optimizers)
        if counted.isdisjoint(driven):
            return
        self._remove_trap()
        self.is_between_steps = False
        is_again = any(optimizer in self._updated for optimizer in driven)
        self._updated.update(driven)
        awaited = counted.difference(self._updated, self._idle)
        if is_again:  # no call of a model has shown where the last step ended
            self._idle.update(awaited)
        if awaited and not is_again and not is_whole_step:
            self._trap = Trap(self._loop, lambda _: self._end(is_model_called=True), self._is_own_call)
        else:
            self._end()

    def _is_own_call(self, module: Any) -> bool:
        return threading.current_thread() is self._owner and self._loop.is_model(module)

    def _on_next_call(self, _: Any) -> None:
        self.is_between_steps = False

    def _find(self) -> list[Any]:
        found = [weakref.ref(optimizer) for optimizer in self._loop.optimizers()]
        if len(found) > 1:  # one that is garbage would be waited for
            gc.collect()
        return [optimizer for reference in found if (optimizer := reference()) is not None]

    def _follow(self, optimizers: Sequence[Any]) -> None:
        with _graphs_unwatched():
            self._optimizers = weakref.WeakSet(optimizers)
        self._of_models = weakref.WeakSet(self._loop.those_updating(self._models, optimizers))
        self._wrappers.close()
        self._loop.watch_wrappers(self._wrappers, self, optimizers)

    def _end(self, is_model_called: bool = False) -> None:
        self._updated.clear()
        self.is_between_steps = not is_model_called
        self.count += 1
        with _graphs_unwatched():
            is_watched = self._end_step()
        if is_watched and self.is_between_steps:
            self._trap = Trap(self._loop, self._on_next_call, self._is_own_call)

    def _remove_trap(self) -> None:
        if self._trap:
            self._trap.remove()
            self._trap = None


@contextmanager
def _graphs_unwatched() -> Iterator[None]:
    """A recorded step replaces the same functions. Ours stay outermost, so that no step ends inside one of its own."""
    for steps in reversed(_open):
        steps._graphs.restore()
    try:
        yield
    finally:
        for steps in reversed(_open):  # this block may lie inside another
            steps._graphs.restore()
        for steps in _open:
            steps._graphs = Patches()
            steps._loop.watch_compiled(steps._graphs, steps, steps._optimizers)


def caller_ends_steps(owner: object) -> bool:
    """Whether the code that is running calls `owner.step` anywhere, under a name that it has for `owner` now.

    A loop may update many times before it first does, and by then the steps would have been cut in the wrong places.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    frames = [frame for frame in frames if not frame.f_globals.get("__name__", "").startswith("checker.")]
    scopes = [scope for frame in frames for scope in (frame.f_locals, frame.f_globals)]
    scopes += [getattr(frame.f_locals.get("self"), "__dict__", {}) for frame in frames]
    names = [name for scope in scopes for name, value in list(scope.items()) if value is owner]
    return bool(names) and any(
        first.argval in names and second.argval == "step"
        for frame in frames
        for code in _with_inner_code(frame.f_code)
        if "step" in code.co_names
        for first, second in itertools.pairwise(dis.get_instructions(code))
    )


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
