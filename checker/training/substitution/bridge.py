"""How a framework's live tensors reach the bench, and how results and gradients come back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from checker.devices.base import Gradients
from checker.frameworks import named
from checker.frameworks.base import Framework, thread
from checker.training.recorder.interceptors import interceptor_of

Pull = Callable[[Gradients], Gradients]  # on the host: from a gradient per result to one per input


@contextmanager
def unseen() -> Iterator[None]:
    """No recording or substitution follows the calls that are made here."""
    before = thread.unobserved, thread.in_users_call
    thread.unobserved, thread.in_users_call = True, False
    try:
        yield
    finally:
        thread.unobserved, thread.in_users_call = before


@contextmanager
def on_bench(gradients: bool) -> Iterator[None]:
    """Free of what the user has set up for their own torch calls: autocast, modes, checkpointing, a default device."""
    with (
        unseen(),
        torch.inference_mode(False),
        interceptor_of(named("pytorch")).unobserved(),
        torch.set_grad_enabled(gradients),
        torch._C._DisableAutocast(),
        saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        yield


class Bridge(ABC):
    def __init__(self, framework: Framework) -> None:
        self.framework = framework

    @abstractmethod
    def records_gradients(self) -> bool: ...

    @abstractmethod
    def has_values(self, tensor: Any) -> bool:
        """Whether a plain tensor on the host could stand for it."""

    @abstractmethod
    def to_host(self, tensor: Any, gradients: bool) -> torch.Tensor:
        """A copy. With `gradients`, it needs a gradient if the tensor does."""

    @abstractmethod
    def to_device(self, tensor: torch.Tensor, device: Any) -> Any: ...

    def device_of(self, tensors: Sequence[Any]) -> Any:
        """Where a call on these tensors puts its results."""
        return None

    def plain_to_bench(self, value: Any) -> Any:
        """An argument or a result that is no tensor."""
        return value

    def plain_from_bench(self, value: Any) -> Any:
        return value

    @abstractmethod
    def joined(
        self, inputs: Sequence[Any], hosts: Sequence[torch.Tensor], results: Sequence[torch.Tensor], pull: Pull
    ) -> list[Any]:
        """The results in the framework's autograd graph, with `pull` as their backward pass. `to_device` follows."""

    def keeps_graph(self) -> bool:
        """During a backward pass: whether another one may follow."""
        return True

    def differentiates_twice(self) -> bool:
        return False

    @abstractmethod
    def alias(self, tensor: Any) -> Any:
        """The same memory, with a place of its own in the autograd graph."""

    def write(self, target: Any, value: Any) -> None:
        target.copy_(value)

    @abstractmethod
    def mixes_precision(self, tensors: Sequence[Any]) -> bool:
        """Whether the framework may cast these inputs of a call that is made now."""

    def leaves_open(self, inputs: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype | None]) -> bool:
        """Whether the device may give other dtypes than these, which the reference gives."""
        return False

    def uncompiled(self) -> AbstractContextManager:
        """Opens the compiled code that the instrument leaves closed."""
        return nullcontext()

    def meaning(self, api: str) -> str:
        """The API whose row describes this one on the present device."""
        return api
