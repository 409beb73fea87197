"""What a drawing needs from the autograd of PyTorch and of Paddle."""

import gc
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from bench_functions.trees import leaves
from checker.dump.model import TensorSpec
from checker.frameworks import named
from checker.frameworks.statistics import Statistics, of_array

Port = tuple[Any, int]  # an autograd function and the number of one of its forward outputs


class Autograd(ABC):
    name: str

    @abstractmethod
    def key(self, function: Any) -> Hashable: ...

    @abstractmethod
    def port(self, tensor: Any) -> Port | None:
        """None for a tensor that needs no gradient."""

    @abstractmethod
    def following(self, function: Any) -> list[Port | None]:
        """Where each of the function's gradients goes."""

    @abstractmethod
    def known_tensors(self, functions: Sequence[Any]) -> Iterator[Any]:
        """The leaves, and the forward values that can still be reached."""

    @abstractmethod
    def describe(self, tensor: Any) -> TensorSpec: ...

    @abstractmethod
    def listen(self, function: Any, hear: Callable[[list[Any], list[Any]], None]) -> Any:
        """Calls `hear(gradients made, gradients received)` when the function has run; returns the hook's handle."""

    @abstractmethod
    def run_backward(self, output: Any, leaves: list[Any]) -> Sequence[Any]: ...

    def form(self, port: Port) -> TensorSpec | None:
        return None

    def choose(self, received: list[Any], number: int) -> Any:
        """Of the gradients that a function received, the one for its output of that number."""
        return received[number] if number < len(received) else None


class _Torch(Autograd):
    name = "pytorch"

    def key(self, function: Any) -> Hashable:
        return function

    def port(self, tensor: Any) -> Port | None:
        edge = sys.modules["torch"].autograd.graph.get_gradient_edge(tensor) if tensor.requires_grad else None
        return edge and (edge.node, edge.output_nr)

    def following(self, function: Any) -> list[Port | None]:
        return [port if port[0] is not None else None for port in function.next_functions]

    def known_tensors(self, functions: Sequence[Any]) -> Iterator[Any]:
        for function in functions:
            for name in dir(function):
                if name.startswith("_saved_") or name in ("variable", "saved_tensors"):
                    with suppress(RuntimeError):  # freed by a backward pass, or overwritten
                        value = getattr(function, name)
                        yield from filter(sys.modules["torch"].is_tensor, value if type(value) is tuple else [value])

    def describe(self, tensor: Any) -> TensorSpec:
        torch = named("pytorch")
        with torch.quietly():
            (found,) = torch.fetch([torch.summarise(tensor)])
        return _spec(torch.dtype_name(tensor), tensor.shape, found, str(tensor.device))

    def listen(self, function: Any, hear: Callable[[list[Any], list[Any]], None]) -> Any:
        return function.register_hook(hear)

    def run_backward(self, output: Any, leaves: list[Any]) -> Sequence[Any]:
        torch = sys.modules["torch"]
        return torch.autograd.grad(output, leaves, torch.ones_like(output), retain_graph=True, allow_unused=True)

    def form(self, port: Port) -> TensorSpec | None:
        with suppress(AttributeError, IndexError, RuntimeError):
            metadata = port[0]._input_metadata[port[1]]
            return TensorSpec(str(metadata.dtype).removeprefix("torch."), tuple(metadata.shape))
        return None


class _Paddle(Autograd):
    """Its functions do not say which of a function's outputs a gradient goes to, so that is always 0 here."""

    name = "paddle"

    def __init__(self) -> None:
        # A hook must hand the gradients back, and Paddle refuses those of a list argument. Others are learnt.
        self._unhookable = {"ConcatGradNode", "StackGradNode", "EinsumGradNode", "AddNGradNode"}
        self._hooks: list[tuple[str, Any]] = []

    def key(self, function: Any) -> Hashable:
        return function.node_ptr()

    def port(self, tensor: Any) -> Port | None:
        return None if tensor.stop_gradient or tensor.grad_fn is None else (tensor.grad_fn, 0)

    def following(self, function: Any) -> list[Port | None]:
        functions = () if function.name() == "GradNodeAccumulation" else function.next_functions
        return [None if each is None else (each, 0) for each in functions]

    def known_tensors(self, functions: Sequence[Any]) -> Iterator[Any]:
        """No function leads to its tensor. A tensor is not tracked by the collector, but what holds it is."""
        tensor_type, leaves = sys.modules["paddle"].Tensor, {self.key(f) for f in functions if not self.following(f)}
        frame, holders = sys._getframe(), gc.get_objects()
        while frame.f_back:
            frame = frame.f_back
            holders.append(list(frame.f_locals.values()))
        for value in gc.get_referents(*holders):
            if issubclass(type(value), tensor_type) and (port := self.port(value)) and self.key(port[0]) in leaves:
                yield value

    def describe(self, tensor: Any) -> TensorSpec:
        dtype = str(tensor.dtype).removeprefix("paddle.")
        values = tensor.detach().astype("float32") if dtype == "bfloat16" or "float8" in dtype else tensor
        return _spec(dtype, tensor.shape, of_array(values.numpy()), str(tensor.place)[len("Place(") : -1])

    def listen(self, function: Any, hear: Callable[[list[Any], list[Any]], None]) -> Any:
        def hook(made: Sequence[Any], received: Sequence[Any]) -> Any:
            hear(*([t for t in leaves(side) if t is not None and t._is_initialized()] for side in (made, received)))
            if any(isinstance(slot, (list, tuple)) for slot in made):
                self._unhookable.add(function.name())
                return [None] * len(made)  # the pass stops here, and is run again without this hook
            return made

        if not self.following(function) or function.name() in self._unhookable:
            return None
        self._hooks.append((function.name(), function._register_post_hook(hook)))
        return self._hooks[-1][1]

    def choose(self, received: list[Any], number: int) -> Any:
        return received[0] if len(received) == 1 else None

    def run_backward(self, output: Any, leaves: list[Any]) -> Sequence[Any]:
        paddle = sys.modules["paddle"]
        while True:
            known = len(self._unhookable)
            try:
                gradients = paddle.grad([output], leaves, retain_graph=True, allow_unused=True)
            except Exception:
                # A failed pass keeps our hooks until the next one, which would abort the process by freeing them.
                with paddle.set_grad_enabled(True):
                    spare = paddle.to_tensor(0.0, stop_gradient=False)
                    paddle.grad([spare * 1], [spare])
                raise
            if len(self._unhookable) == known:
                return gradients
            for name, handle in self._hooks:
                if name in self._unhookable:
                    handle.remove()


def _spec(dtype: str, shape: Sequence[int], found: Statistics, device: str) -> TensorSpec:
    numbers = found.min, found.max, found.mean, found.norm, found.finite_range
    return TensorSpec(dtype, tuple(shape), *numbers, device=device)


def autograd_of(value: Any) -> Autograd | None:
    for module, autograd in (("torch", _Torch), ("paddle", _Paddle)):
        if isinstance(value, getattr(sys.modules.get(module), "Tensor", ())):
            return autograd()
    return None
