"""What the recorder, the monitor, the snapshot and a live graph need from a framework."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from checker.frameworks.statistics import OnDevice, Pending, Statistics


class Handle(Protocol):
    def remove(self) -> None: ...


class _ThreadState(threading.local):
    unobserved = False  # calls that this thread makes now are ours, or lie inside a recorded one
    in_users_call = False  # the latter, so a substitution still applies to them


thread = _ThreadState()


class Framework(ABC):
    """Nothing here changes a tensor, the autograd graph or a random generator."""

    name: str  # as a dump spells it
    tensor_type: type[Any]
    module_type: type

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self.tensor_type)

    def is_module(self, value: Any) -> bool:
        return isinstance(value, self.module_type)

    @abstractmethod
    def dtype_name(self, tensor: Any) -> str:
        """In torch's bare spelling: float32."""

    @abstractmethod
    def requires_grad(self, tensor: Any) -> bool: ...

    @abstractmethod
    def rank(self) -> int | None:
        """None without a process group."""

    @abstractmethod
    def world_size(self) -> int:
        """Only with a process group."""

    def outside_graphs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function as one that a compiler calls rather than traces."""
        return function

    def named_modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        """The model itself comes first, named ""."""
        return model.named_modules()

    def named_parameters(self, model: Any, recurse: bool = True) -> Iterator[tuple[str, Any]]:
        return model.named_parameters(recurse=recurse)

    def on_gradient(self, tensor: Any, observe: Callable[[Any], object]) -> Handle | None:
        """Calls `observe(gradient)` in each backward pass, perhaps in another thread. None: there will be none."""

        def hook(gradient: Any) -> None:
            if gradient is not None:
                with self.quietly():
                    observe(gradient)

        return self._register_hook(tensor, hook) if self.requires_grad(tensor) else None

    def _register_hook(self, tensor: Any, hook: Callable) -> Handle:
        return tensor.register_hook(hook)

    @contextmanager
    def quietly(self, gradients: bool = False) -> Iterator[None]:
        """For our own arithmetic: no recording sees it, and unless `gradients`, neither does autograd."""
        before, thread.unobserved = thread.unobserved, True
        try:
            if gradients:
                yield
            else:
                with self.no_grad():
                    yield
        finally:
            thread.unobserved = before

    @abstractmethod
    def no_grad(self) -> AbstractContextManager: ...

    @abstractmethod
    def to_numpy(self, tensor: Any) -> np.ndarray:
        """It may share the tensor's memory. Types that NumPy lacks, such as bfloat16, are widened to float32."""

    @abstractmethod
    def summarise(self, tensor: Any, zeros_below: float | None = None) -> Pending:
        """Starts the statistics of the tensor as it is now, without waiting for an accelerator. Call it `quietly`."""

    def fetch(self, pending: Sequence[Pending]) -> list[Statistics]:
        """Finishes many statistics with one transfer per device, and one more if there are integer tensors."""
        groups: dict[Hashable, list[OnDevice]] = defaultdict(list)
        finished = {}
        with self.quietly():
            for item in pending:
                if isinstance(item, OnDevice):
                    groups[str(item.values.device), str(item.values.dtype)].append(item)
            for items in groups.values():
                values = iter(self.to_numpy(self.concatenate([item.values for item in items])).tolist())
                for item in items:
                    finished[id(item)] = item.read([next(values) for _ in range(item.values.shape[0])])
        return [finished[id(item)] if isinstance(item, OnDevice) else item for item in pending]

    @abstractmethod
    def concatenate(self, vectors: list[Any]) -> Any: ...
