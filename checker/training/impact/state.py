"""Everything that a training step may change, saved so that it can be put back."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from checker.frameworks.base import Framework
from checker.frameworks.pytorch import local
from checker.scoring.blocks import identical
from checker.training.loop import loop_of
from checker.training.loop.base import live
from checker.training.substitution.bridge import Bridge, on_bench, unseen

_HELPERS = ("LRScheduler", "GradScaler", "LossScaler")  # these belong to several libraries, so they are known by name


def optimizers_of(framework: Framework, parameters: Iterable[Any]) -> list[Any]:
    loop = loop_of(framework)
    ours = {id(weight) for parameter in parameters for weight in (parameter, loop.master_of(parameter))}
    return [one for one in loop.optimizers() if not ours.isdisjoint(map(id, loop.parameters_of(one)))]


class State:
    """Of the models, of what holds or updates them, and of the random generators."""

    def __init__(self, bridge: Bridge, models: list[Any], optimizers: list[Any]) -> None:
        self._bridge, self._framework = bridge, bridge.framework
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        ours = set(map(id, models))
        wrappers = [
            root
            for root in loop_of(self._framework).roots()
            if any(id(part) in ours for _, part in self._framework.named_modules(root))
        ]
        helpers = live(lambda kind: any(base.__name__ in _HELPERS for base in type.mro(kind)))
        for holder in (*models, *wrappers, *optimizers, *helpers):
            self._save(vars(holder))
        self._undo += _random_states(self._framework)

    def restore(self) -> None:
        with unseen():
            for undo in self._undo:
                undo()

    def _save(self, value: Any) -> None:
        """Objects of other kinds are put back in their places, but their insides are not followed."""
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if self._framework.is_tensor(value):
            self._save_tensor(value)
        elif self._framework.is_module(value):
            self._save(vars(value))
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, dict):
            self._undo.append(partial(_refill_dict, value, list(value.items())))
            for item in list(value.values()):
                self._save(item)
        elif isinstance(value, (list, tuple)):
            if isinstance(value, list):
                self._undo.append(partial(value.__setitem__, slice(None), list(value)))
            for item in value:
                self._save(item)

    def _save_tensor(self, tensor: Any) -> None:
        if self._framework.name == "pytorch" and tensor.is_leaf and tensor.requires_grad:
            self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
            self._save(tensor.grad)
            self._save(getattr(tensor, "main_grad", None))  # Megatron's
        if (saved := values_of(self._bridge, tensor)) is not None:
            self._undo.append(partial(self._put_back, tensor, saved))

    def _put_back(self, tensor: Any, saved: torch.Tensor) -> None:
        if not identical([values_of(self._bridge, tensor)], [saved]):
            put(self._bridge, tensor, saved)


def put(bridge: Bridge, tensor: Any, values: torch.Tensor) -> None:
    with unseen(), bridge.framework.no_grad():
        target = local(tensor)
        bridge.write(target, bridge.to_device(values, bridge.device_of([target])))


def values_of(bridge: Bridge, tensor: Any) -> torch.Tensor | None:
    """A copy on the host, of this rank's shard. None for a tensor whose values cannot be read."""
    with on_bench(gradients=False):
        tensor = local(tensor)
        if getattr(tensor, "is_sparse", False):
            tensor = tensor.to_dense()
        return bridge.to_host(tensor, gradients=False) if bridge.has_values(tensor) else None


def _refill_dict(mapping: dict, items: list[tuple[Any, Any]]) -> None:
    if len(mapping) != len(items) or any(mapping.get(key, mapping) is not value for key, value in items):
        mapping.clear()
        mapping.update(items)


def _random_states(framework: Framework) -> Iterator[Callable[[], object]]:
    yield partial(random.setstate, random.getstate())
    yield partial(np.random.set_state, np.random.get_state())
    yield partial(torch.set_rng_state, torch.get_rng_state())
    if framework.name == "mindspore":
        mindspore = sys.modules["mindspore"]
        yield partial(mindspore.set_rng_state, mindspore.get_rng_state())
        return
    for kind in ("cuda", "npu"):
        if (devices := getattr(torch, kind, None)) and devices.is_initialized():
            yield partial(devices.set_rng_state, devices.get_rng_state())
