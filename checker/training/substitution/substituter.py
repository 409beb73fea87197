"""Listens to one framework's calls, and sends the chosen ones to the bench."""

import fnmatch
import os
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from types import CodeType, FunctionType
from typing import Any

from bench_functions.api import Unsupported
from bench_functions.catalogue import lookup
from bench_functions.trees import leaves_of
from checker.devices.messages import gist
from checker.dump.names import catalogued
from checker.frameworks.base import Framework, thread
from checker.training.recorder.instrument import Inside
from checker.training.recorder.interceptors import interceptor_of
from checker.training.recorder.listener import Listener
from checker.training.substitution.bridge import Bridge, unseen
from checker.training.substitution.choice import Globs, Tally
from checker.training.substitution.early_bindings import forwarding_code, original_of
from checker.training.substitution.replacement import LiveCall, Replacer


class _Depth(threading.local):
    in_call = False  # as in a record, only the outermost call counts


def bridge_of(framework: Framework) -> Bridge:
    if framework.name == "pytorch":
        from checker.training.substitution.pytorch import PyTorchBridge

        return PyTorchBridge(framework)
    from checker.training.substitution.mindspore import MindSporeBridge

    return MindSporeBridge(framework)


class Substituter(Listener):
    """`modules` are modules, or globs on a module's path or class. They and `apis` narrow the tally's globs."""

    def __init__(
        self,
        framework: Framework,
        tally: Tally,
        exclude: Sequence[str] = (),
        modules: Sequence[Any] = (),
        apis: Container[str] | None = None,
    ) -> None:
        super().__init__()
        self.framework, self._tally = framework, tally
        self._globs, self._excluded = Globs(tally.globs), Globs(exclude)
        self._apis = apis
        self._bridge = bridge_of(framework)
        self._replacer = Replacer(self._bridge)
        self._depth, self._process = _Depth(), os.getpid()  # a data loader's forked worker inherits the hooks
        self._counts: Counter[str] = Counter()
        self._exchanged: dict[FunctionType, CodeType] = {}
        self._is_narrowed = bool(modules)
        self._module_globs = [one for one in modules if isinstance(one, str)]
        # By id, with the module itself to keep the id its own. A part counts too: checkpointing calls it again alone.
        self._chosen: dict[int, Any] = {}
        self._named: dict[int, Any] = {}
        for module in filter(framework.is_module, modules):
            self._choose(module)

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with interceptor_of(self.framework).installed(self), self._bridge.uncompiled():
                yield
        finally:
            self.deactivate()
            self._exchange_codes()
            self._exchanged.clear()

    def observes(self) -> bool:
        is_users = not thread.unobserved or thread.in_users_call
        return is_users and not self._depth.in_call and self._follows_thread() and os.getpid() == self._process

    def wrap(self, api: str, function: Callable, call: Callable | None = None) -> Callable:
        is_new = isinstance(function, FunctionType) and function not in self._exchanged
        if is_new and not api.startswith("Tensor.") and self._globs.matching(api) and lookup(self.framework.name, api):
            assert isinstance(function, FunctionType)
            stand_in = super().wrap(api, wraps(function)(original_of(function)), call)
            self._exchanged[function], function.__code__ = function.__code__, forwarding_code(function, stand_in)
        return super().wrap(api, function, call)

    def _exchange_codes(self) -> None:
        for function, code in self._exchanged.items():
            self._exchanged[function], function.__code__ = function.__code__, code

    def call(self, api: str, function: Callable, args: tuple, kwargs: dict, attributes: Mapping | None = None) -> Any:
        name, number = catalogued(api), self._counts[api]
        self._counts[api] += 1
        self._tally.seen[name] += 1
        self._depth.in_call = True
        try:
            globs = self._globs.matching(api, number)
            is_chosen = globs and self._is_chosen(api, number)
            if is_chosen and (deliver := self._prepare(name, function, args, kwargs, attributes or {})):
                self._tally.replaced[name] += 1
                self._tally.used.update(globs)
                return deliver()
            return self._on_device(api, function, args, kwargs, attributes or {})
        finally:
            self._depth.in_call = False

    def call_composite(self, api: str, function: Callable, args: tuple, kwargs: dict, inside: Inside) -> Any:
        """Without a reference of the user's, it is the calls inside it that can be replaced."""
        return self.call(api, function, args, kwargs) if lookup(self.framework.name, api) else function(*args, **kwargs)

    def _on_device(self, api: str, function: Callable, args: tuple, kwargs: dict, attributes: Mapping) -> Any:
        if not api.startswith("Jit."):
            return function(*args, **kwargs)
        self._exchange_codes()  # the compiler reads each function that it meets
        try:
            return function(*args, **kwargs)
        finally:
            self._exchange_codes()

    def _is_chosen(self, api: str, number: int) -> bool:
        in_module = not self._is_narrowed or any(id(module) in self._chosen for _, module in self._modules.open)
        is_allowed = self._apis is None or catalogued(api) in self._apis
        return in_module and is_allowed and not self._excluded.matching(api, number)

    def _prepare(
        self, name: str, function: Callable, args: tuple, kwargs: dict, attributes: Mapping
    ) -> Callable[[], Any] | None:
        """None for a call that must run on the device. If its arguments are wrong, the device says so in its words."""
        try:
            with unseen():
                meaning = self._bridge.meaning(name)
            if not (row := lookup(self.framework.name, meaning)):
                if not leaves_of(self.framework.tensor_type, (args, kwargs)):  # a switch, such as that of autograd
                    return None
                raise Unsupported("it has no reference")
            return self._replacer.prepare(LiveCall(meaning, row, function, args, kwargs, attributes))
        except Unsupported as refusal:
            self._tally.left[name][str(refusal)] += 1
        except Exception as error:
            self._tally.left[name][f"the reference raised {type(error).__name__}: {gist(error)}"] += 1
        return None

    def call_module(self, function: Callable, module: Any, args: tuple, kwargs: dict) -> Any:
        if self._module_globs and id(module) not in self._named:
            self._choose_by_name(module)
        with self._inside("", module):
            return function(module, *args, **kwargs)

    def _choose_by_name(self, root: Any) -> None:
        """A path may begin anywhere, since wrappers put names of their own before those that the user knows."""
        for path, module in self.framework.named_modules(root):
            self._named[id(module)] = module
            kind = type(module).__name__
            names = (f".{path}", f".{kind}", f".{path}.{kind}")
            if any(fnmatch.filter(names, f"*.{glob}") for glob in self._module_globs):
                self._choose(module)

    def _choose(self, module: Any) -> None:
        self._chosen.update((id(part), part) for _, part in self.framework.named_modules(module))
