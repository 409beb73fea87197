"""Where a framework's training loops call their model and their optimizer."""

import gc
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from checker.frameworks.base import Framework, thread
from checker.training.patches import Patches
from checker.training.wrapping import wrap


class Updates(Protocol):
    """What a framework tells of its optimizers."""

    def updated(self, optimizer: Any) -> None: ...

    def around(self, optimizer: Any, update: Callable[[], Any]) -> Any:
        """Runs code that updates with this optimizer, perhaps several times, or that skips the update."""


def live(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The objects of this process whose type is wanted. It takes about a tenth of a second."""
    everything = gc.get_objects()
    wanted = {id(kind) for kind in {id(kind): kind for kind in map(type, everything)}.values() if is_wanted(kind)}
    return [item for item in everything if id(type(item)) in wanted]


class Trap:
    """Calls `notify(module)` just before the next call of a model, and is gone from then on."""

    def __init__(self, loop: "Loop", notify: Callable[[Any], None], accepts: Callable[[Any], bool] | None = None):
        self._patches, self._is_set = Patches(), True
        kind = loop.framework.module_type
        call_module = kind.__call__

        def spring(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if loop.is_compiling() or not self._is_set or thread.unobserved or not (accepts or loop.runs_model)(module):
                return call_module(module, *args, **kwargs)
            self.remove()
            before = kind.__call__
            notify(module)
            # A recording that has begun or ended just now has its own idea of a module's call.
            return (call_module if kind.__call__ is before else kind.__call__)(module, *args, **kwargs)

        self._patches.set(kind, "__call__", spring)

    def remove(self) -> None:
        self._is_set = False
        self._patches.restore()


class Loop(ABC):
    optimizer_types: tuple[type, ...]

    def __init__(self, framework: Framework) -> None:
        self.framework = framework

    def is_compiling(self) -> bool:
        return False

    def whole_graph_test(self) -> Callable[[], bool]:
        """A function that tells whether a compiler is reading it that allows no call of Python."""
        return bool

    def in_data_loader(self) -> bool:
        return False

    @abstractmethod
    def is_differentiating(self) -> bool: ...

    @abstractmethod
    def optimizers(self) -> list[Any]:
        """Those of this process that update weights themselves, and those that keep master weights for one."""

    @abstractmethod
    def parameters_of(self, optimizer: Any) -> Sequence[Any]: ...

    @abstractmethod
    def watch_updates(self, hooks: ExitStack, updates: Updates) -> None: ...

    def before_calls(self, patches: Patches, notify: Callable[[Any], None]) -> None:
        """Of any module. Unlike a hook, `notify(module)` may add and remove the module's hooks."""

        def call(call_module: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not (self.is_compiling() or thread.unobserved):
                notify(module)
            return call_module(module, *args, **kwargs)

        wrap(patches, self.framework.module_type, "__call__", call)

    def watch_wrappers(self, hooks: ExitStack, updates: Updates, optimizers: Sequence[Any]) -> None:  # noqa: B027
        """Of the libraries that call an optimizer on the user's behalf."""

    def watch_compiled(self, patches: Patches, updates: Updates, optimizers: Iterable[Any]) -> None:  # noqa: B027
        """Of compiled code, in which the optimizer runs no Python."""

    @abstractmethod
    def before_unseen_model(self, patches: Patches, notify: Callable[[], None]) -> None:
        """Of code in which a model's call would show too late or never, such as compiled code."""

    def unwrapped(self, model: Any) -> Any:
        """The user's own model, inside what a library has put around it."""
        return model

    def drives(self, wrapper: Any, optimizer: Any) -> bool:
        """Whether an update by the first includes one by the second."""
        return wrapper is optimizer

    def is_model(self, module: Any) -> bool:
        if isinstance(module, self.optimizer_types):
            return False
        return next(self.framework.named_parameters(module), None) is not None

    def is_trainable(self, model: Any) -> bool:
        return any(parameter.requires_grad for _, parameter in self.framework.named_parameters(model))

    def runs_model(self, module: Any) -> bool:
        """Whether this call of a module is the job's own, and not one that prepares data."""
        if self.in_data_loader() or not self.is_model(module):
            return False
        if threading.current_thread() is threading.main_thread():
            return True
        return self.is_differentiating() and self.is_trainable(module)

    def roots(self) -> list[Any]:
        """The models of this process that are no part of another."""
        modules = live(lambda kind: issubclass(kind, self.framework.module_type))
        # One whose constructor has not got that far has no table of parameters.
        modules = [module for module in modules if "_parameters" in vars(module) or "_params" in vars(module)]
        inner = {id(child) for module in modules for child in self._children(module)}
        return [module for module in modules if id(module) not in inner and self.is_model(module)]

    @abstractmethod
    def _children(self, module: Any) -> Sequence[Any]: ...

    def models(self, called: Any = None) -> list[Any]:
        """The roots that an optimizer updates, in its order of their weights, and the one around a called module."""
        updated = (parameter for optimizer in self.optimizers() for parameter in self.parameters_of(optimizer))
        places = {id(parameter): place for place, parameter in enumerate(updated)}
        ranked = []
        for root in self.roots():
            weights = (weight for _, weight in self.framework.named_parameters(root))
            own = [places[key] for weight in weights if (key := id(self.master_of(weight))) in places]
            is_called = any(module is called for _, module in self.framework.named_modules(root))
            if own or is_called:
                ranked.append((min(own, default=len(places)), not is_called, root))
        # Two wrappers may hold one model, as MindSpore's for training and for evaluation do.
        by_model: dict[int, Any] = {}
        for *_, root in sorted(ranked, key=lambda entry: entry[:2]):
            by_model.setdefault(id(self.unwrapped(root)), root)
        return list(by_model.values()) or ([] if called is None else [called])

    def those_updating(self, models: Sequence[Any], optimizers: Sequence[Any]) -> list[Any]:
        weights = (weight for model in models for _, weight in self.framework.named_parameters(model))
        masters = {id(self.master_of(weight)) for weight in weights}
        return [one for one in optimizers if not masters.isdisjoint(map(id, self.parameters_of(one)))]

    def master_of(self, weight: Any) -> Any:
        return weight

    def after_next_optimizer(self, patches: Patches, notify: Callable[[], None]) -> None:
        """Calls `notify` when the next optimizer has been made, and restores the patches."""
        is_waiting = True

        def construct(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            nonlocal is_waiting
            original(*args, **kwargs)
            if is_waiting and not self.in_data_loader():
                is_waiting = False
                patches.restore()
                notify()

        for kind in self.optimizer_types:
            wrap(patches, kind, "__init__", construct)

    def before_training(self, notify: Callable[[Any], None], has_optimizer: bool = False) -> None:
        """Calls `notify` once, with the first model that is called, or with None where no call of one will show."""
        patches, is_waiting = Patches(), True

        def begin(module: Any = None) -> None:
            nonlocal is_waiting
            if is_waiting:
                is_waiting = False
                trap.remove()
                patches.restore()
                notify(module)

        def with_optimizer() -> None:
            if self.roots():
                self.before_unseen_model(patches, begin)
            else:  # the weights are plain tensors
                begin()

        trap = Trap(self, begin)
        if has_optimizer:
            with_optimizer()
        else:
            self.after_next_optimizer(patches, with_optimizer)
