"""The backward graph behind a PyTorch or Paddle tensor.

Autograd keeps few of the forward values, so one backward pass is run to see the gradients. It keeps the graph
and writes to no `.grad`.
"""

import gc
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from checker.analysis.graph.model import Edge, Graph, Node
from checker.analysis.overflow.search import MASK, symptoms, symptoms_of
from checker.dump.model import TensorSpec
from checker.errors import OptionError
from checker.training.statistics import Statistics, of_array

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
        from checker.training.frameworks import named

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
        def hook(made: Sequence[Any], received: Sequence[Any]) -> None:
            hear(*([t for t in _flat(side) if t._is_initialized()] for side in (made, received)))

        return function._register_post_hook(hook) if self.following(function) else None

    def run_backward(self, output: Any, leaves: list[Any]) -> Sequence[Any]:
        return sys.modules["paddle"].grad([output], leaves, retain_graph=True, allow_unused=True)


def _flat(values: Sequence[Any]) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, (list, tuple)) else [value]) if x is not None]


def _spec(dtype: str, shape: Sequence[int], found: Statistics, device: str) -> TensorSpec:
    numbers = found.min, found.max, found.mean, found.norm, found.finite_range
    return TensorSpec(dtype, tuple(shape), *numbers, device=device)


def autograd_of(value: Any) -> Autograd | None:
    for module, autograd in (("torch", _Torch), ("paddle", _Paddle)):
        if isinstance(value, getattr(sys.modules.get(module), "Tensor", ())):
            return autograd()
    return None


def graph_of_tensor(autograd: Autograd, output: Any, model: Any, gradients: bool) -> Graph:
    root = autograd.port(output)
    if root is None:
        raise OptionError(
            "the tensor has no backward graph: compute it with gradients on, from a tensor that needs one"
        )
    functions = _in_forward_order(autograd, root[0])
    parameters = dict(model.named_parameters()) if model is not None else {}
    names, tensors = {}, {}
    for name, tensor in (*parameters.items(), *(("", t) for t in (output, *autograd.known_tensors(functions)))):
        if port := autograd.port(tensor):
            tensors.setdefault((autograd.key(port[0]), port[1]), tensor)
            names.setdefault(autograd.key(port[0]), name)
    values = {place: autograd.describe(tensor) for place, tensor in tensors.items()}
    nodes = {}
    for number, function in enumerate(functions):
        key, kind = autograd.key(function), function.name().rpartition("::")[2]
        name = names.get(key) or "leaf"
        is_leaf = not autograd.following(function)
        nodes[key] = Node(name, module=name.rpartition(".")[0]) if is_leaf else Node(f"{kind} {number}", kind)
    graph = Graph(f"Backward graph ({autograd.name})", [node for node in nodes.values() if node.function], [])

    heard: dict[Hashable, list[list[Any]]] = {}

    def hear(key: Hashable, *sides: list[Any]) -> None:
        heard[key] = [[None if tensor is None else autograd.describe(tensor) for tensor in side] for side in sides]

    leaves = {key: tensor for (key, _), tensor in tensors.items() if key in nodes and not nodes[key].function}
    with ExitStack() as hooks:
        for function in functions if gradients else ():
            if handle := autograd.listen(function, partial(hear, autograd.key(function))):
                hooks.callback(handle.remove)
        try:
            results = autograd.run_backward(output, list(leaves.values())) if gradients else ()
            for key, gradient in zip(leaves, results, strict=False):
                hear(key, [], [gradient])
        except (RuntimeError, OSError, ValueError) as error:
            graph.notes.append(f"No gradients are shown. Draw before backward(), or retain the graph ({error!s:.80}).")

    start = Node("output")
    sources = [(start, None, [root])] + [
        (nodes[autograd.key(f)], autograd.key(f), autograd.following(f)) for f in functions
    ]
    for consumer, source, ports in sources:
        made = heard.get(source, [[]])[0]
        for slot, port in enumerate(ports):
            if port is None:
                continue
            key, number = autograd.key(port[0]), port[1]
            received = heard.get(key, [[], []])[1]
            gradient = made[slot] if len(made) == len(ports) else next(iter(received[number:]), None)
            form = gradient and TensorSpec(gradient.dtype, gradient.shape, device=gradient.device)
            value = values.get((key, number)) or form or autograd.form(port)
            nodes[key].shape = value.shape if value else ()
            name = f"{nodes[key].name} output {number}" if nodes[key].function else nodes[key].name
            graph.edges.append(Edge(consumer, nodes[key], name, value and replace(value, requires_grad=True), gradient))
    _mark_overflow(graph, {nodes[key]: sides for key, sides in heard.items()})
    _spread_modules(graph)
    graph.notes.append("Values are shown where autograd has kept them.")
    return graph


def _in_forward_order(autograd: Autograd, root: Any) -> list[Any]:
    """Each function after those that it sends gradients to. A graph can be deeper than Python's stack."""
    ordered, seen, stack = [], set(), [(root, False)]
    while stack:
        function, finished = stack.pop()
        if finished:
            ordered.append(function)
        elif autograd.key(function) not in seen:
            seen.add(autograd.key(function))
            stack += [(function, True), *((port[0], False) for port in reversed(autograd.following(function)) if port)]
    return ordered


def _mark_overflow(graph: Graph, heard: dict[Node, list[list[Any]]]) -> None:
    """The first finding is the earliest bad forward value, or else the first function that makes a bad gradient."""
    spoiled = {edge.producer for edge in graph.edges if edge.value and symptoms(edge.value) & ~MASK}
    candidates = [edge.producer for edge in graph.edges if edge.producer in spoiled and not edge.producer.function]
    candidates += [node for node in graph.functions if node in spoiled]
    candidates += [node for node in reversed(graph.functions) if symptoms_of(_flat(heard.get(node, [[]])[0]))]
    for node in candidates:
        node.status = "affected"
    if candidates:
        graph.first = candidates[0]
        graph.first.status = "overflow"


def _spread_modules(graph: Graph) -> None:
    """A function is in the module whose weight it takes, as it is or transposed or cast."""
    inputs: dict[Node, list[Node]] = {}
    for edge in graph.edges:
        inputs.setdefault(edge.consumer, []).append(edge.producer)
    weights = {edge.producer for edge in graph.edges if edge.producer.module}
    for node in graph.functions:
        node.module = next((each.module for each in inputs.get(node, ()) if each in weights), "")
        if len(inputs.get(node, ())) == 1 and node.module and node.function.startswith(("T", "Cast", "Permute")):
            weights.add(node)
    # What lies between two modules is in the one around both.
    before, waiting = "", []
    for node in graph.functions:
        if not node.module:
            waiting.append(node)
            continue
        parts = zip(before.split("."), node.module.split("."), strict=False)
        shared = ".".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], parts))
        for each in waiting:
            each.module = shared
        before, waiting = node.module, []
