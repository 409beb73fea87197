"""What an instrument sends a framework's calls to: the recorder's tracer, or a substitution."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

from checker.frameworks.base import thread
from checker.training.recorder.instrument import Inside, Instrument


class _OpenModules(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[str, Any]] = []  # a name and the module, outermost first


class Listener(ABC):
    """Whatever a subclass has no use for runs as it would without a listener."""

    needs_programs = False  # of compiled graphs, whose eager code takes time to follow

    def __init__(self, modules: Sequence[Any] = ()) -> None:
        self.modules = modules  # they may hold functions that were bound before the instrument was installed
        self._modules = _OpenModules()
        self._is_active = True
        self._passes = 0
        self._owner = threading.current_thread()

    def observes(self) -> bool:
        return not thread.unobserved and self._follows_thread()

    def _follows_thread(self) -> bool:
        """Data loaders' threads are not followed; an autograd engine's, which Python did not start, are."""
        if not self._is_active:
            return False
        current = threading.current_thread()
        return current is self._owner or (self._passes > 0 and isinstance(current, threading._DummyThread))

    @property
    def module(self) -> Any:
        """The innermost module that is running."""
        return self._modules.open[-1][1] if self._modules.open else None

    def wrap(self, api: str, function: Callable, call: Callable | None = None) -> Callable:
        """A stand-in for a function. One that takes a function, as `grad` does, is not a call of its own."""
        call = call or self.call

        @wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if not self.observes() or (args and callable(args[0])):
                return function(*args, **kwargs)
            return call(api, function, args, kwargs)

        return recorded

    @abstractmethod
    def call(self, api: str, function: Callable, args: tuple, kwargs: dict, attributes: Mapping | None = None) -> Any:
        """`attributes` are a Primitive's."""

    @abstractmethod
    def call_module(self, function: Callable, module: Any, args: tuple, kwargs: dict) -> Any: ...

    def call_composite(self, api: str, function: Callable, args: tuple, kwargs: dict, inside: Inside) -> Any:
        """A call that is no single operator, such as an autograd Function or a compiled graph."""
        return function(*args, **kwargs)

    def recheck(self, value: Any) -> None:  # noqa: B027
        """Of what a composite call returns: an unseen kernel may have written to it since it was last seen."""

    def call_collective(self, api: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        return function(*args, **kwargs)

    def wrap_wait(self, wait: Callable) -> Callable:
        return wait

    def note_unseen_writes(self) -> None:  # noqa: B027
        """Code that makes no call that is seen may have written to any tensor."""

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        self._passes += 1
        try:
            yield
        finally:
            self._passes -= 1

    def deactivate(self) -> None:
        self._is_active = False

    @contextmanager
    def _inside(self, name: str, module: Any) -> Iterator[None]:
        self._modules.open.append((name, module))
        try:
            yield
        finally:
            self._modules.open.pop()


class Interceptor(Instrument):
    """An instrument that can also send its framework's calls to a listener."""

    keeps_compiled = False  # compiled code stays one call, where it could be run uncompiled
    is_for_replay = False  # no tensors are kept, so the calls will be run again
    functions: Sequence[str] = ()  # the import paths of further functions to record

    @abstractmethod
    def installed(self, tracer: Listener) -> AbstractContextManager:
        """While it lasts, API calls, module calls and backward passes go through the listener."""
