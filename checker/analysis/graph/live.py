"""The backward graph behind a PyTorch or Paddle tensor.

Autograd keeps few of the forward values, so one backward pass is run to see the gradients. It keeps the graph
and writes to no `.grad`.
"""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from bench_functions.trees import leaves_of
from checker.analysis.graph.autograd import Autograd
from checker.analysis.graph.model import Edge, Graph, Node
from checker.analysis.overflow.search import MASK, symptoms, symptoms_of
from checker.dump.model import TensorSpec
from checker.errors import OptionError


def graph_of_tensor(autograd: Autograd, output: Any, model: Any, gradients: bool) -> Graph:
    root = autograd.port(output)
    if root is None:
        raise OptionError(
            "the tensor has no backward graph: compute it with gradients on, from a tensor that needs one"
        )
    functions = _in_forward_order(autograd, root[0])
    parameters = dict(model.named_parameters()) if model is not None else {}
    names: dict[Hashable, str] = {}
    tensors: dict[tuple[Hashable, int], Any] = {}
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
        try:
            if gradients:
                for function in functions:
                    if handle := autograd.listen(function, partial(hear, autograd.key(function))):
                        hooks.callback(handle.remove)
                for key, gradient in zip(leaves, autograd.run_backward(output, list(leaves.values())), strict=True):
                    hear(key, [], [gradient])
        except Exception as error:  # Paddle raises many types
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
            gradient = made[slot] if len(made) == len(ports) else autograd.choose(received, number)
            form = gradient and TensorSpec(gradient.dtype, gradient.shape, device=gradient.device)
            value = values.get((key, number)) or form or autograd.form(port)
            nodes[key].shape = value.shape if value else ()
            is_numbered = nodes[key].function and (autograd.name == "pytorch" or len(received) == 1)
            name = f"{nodes[key].name} output {number}" if is_numbered else nodes[key].name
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
    made = {node: leaves_of(TensorSpec, sides[0]) for node, sides in heard.items()}
    candidates += [node for node in reversed(graph.functions) if symptoms_of(made.get(node, ()))]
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
