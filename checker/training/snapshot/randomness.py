"""Counts the calls of random generators and seed setters, by the place that makes them."""

import linecache
import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from checker.analysis.snapshots import fingerprint
from checker.frameworks import imported
from checker.training.patches import Patches
from checker.training.sites import Frame, call_site
from checker.training.wrapping import wrap

_DROPOUT = "dropout dropout1d dropout2d dropout3d alpha_dropout"
_SAMPLERS = "rand rand_like randn randn_like randint randint_like randperm normal bernoulli multinomial poisson"
_IN_PLACE = "bernoulli bernoulli_ multinomial normal_ uniform_ random_ exponential_ geometric_ cauchy_ log_normal_"
_FUNCTIONS = {
    "pytorch": {
        "torch": f"{_SAMPLERS} manual_seed seed",
        "torch.Tensor": _IN_PLACE,
        "torch.nn.functional": f"{_DROPOUT} gumbel_softmax",
    },
    "mindspore": {
        "mindspore": "set_seed manual_seed",
        "mindspore.Tensor": _IN_PLACE,
        "mindspore.ops": f"{_SAMPLERS} {_DROPOUT} uniform standard_normal shuffle gumbel_softmax",
        "mindspore.mint": _SAMPLERS,
        "mindspore.mint.nn.functional": _DROPOUT,
    },
}


class RandomCalls:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, Frame]] = Counter()
        self._patches, self._thread = Patches(), threading.local()
        self._frameworks: set[str] = set()
        self._is_counting = True
        for module in (random, np.random):
            for name in module.__all__:
                if name.islower() and not name.replace("_", "").endswith(("getstate", "setstate", "generator")):
                    self._wrap(module, module.__name__, name)
        self.follow_frameworks()

    def follow_frameworks(self) -> None:
        """Also those that have been imported since the start."""
        for framework in {one.name for one in imported()} - self._frameworks:
            self._frameworks.add(framework)
            for path, names in _FUNCTIONS.get(framework, {}).items():
                package, *attributes = path.split(".")
                owner = sys.modules[package]
                for attribute in attributes:
                    owner = getattr(owner, attribute)
                for name in names.split():
                    self._wrap(owner, path, name)

    def stop(self) -> None:
        self._is_counting = False
        self._patches.restore()

    def records(self) -> list[dict[str, Any]]:
        """A line of code is kept only as a fingerprint, and a file only by its name."""
        return [
            {
                "api": api,
                "file": os.path.basename(site.file),
                "function": site.function,
                "line": site.line,
                "code": fingerprint("".join(linecache.getline(site.file, site.line).partition("#")[0].split())),
                "count": count,
            }
            for (api, site), count in sorted(self._counts.items())
        ]

    def _wrap(self, owner: Any, path: str, name: str) -> None:
        wrap(self._patches, owner, name, partial(self._count, f"{path}.{name}"))

    def _count(self, api: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compiler = sys.modules.get("torch.compiler")
        if (compiler and compiler.is_compiling()) or not self._is_counting or getattr(self._thread, "inside", False):
            return original(*args, **kwargs)
        if site := call_site():
            self._counts[api, site] += 1
        self._thread.inside = True
        try:
            return original(*args, **kwargs)
        finally:
            self._thread.inside = False
