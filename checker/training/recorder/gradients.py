"""Finds the gradients that enter and leave one call, by listening to the autograd nodes that the call made.

Nothing is added to the graph, so its order of accumulation, its views and its in-place operations stay as they are.
A hook on an input tensor would not do: it sees the sum over all uses of the tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from checker.training.recorder.instrument import LEAF_NUMBERS, GradientEdge, Instrument


class Flow(NamedTuple):
    position: int  # among the node's incoming or outgoing gradients
    leaf: int  # among the call's output or input tensors
    convert: Callable[[Any], Any] | None


@dataclass(slots=True)
class Flows:
    """What passes through one node."""

    incoming: list[Flow] = field(default_factory=list)
    outgoing: list[Flow] = field(default_factory=list)


@dataclass(slots=True)
class Wiring:
    nodes: list[tuple[Any, Flows]]
    # The outgoing gradients follow from the incoming ones and from nothing else.
    closed: bool


def find_wiring(
    instrument: Instrument,
    inputs: Sequence[GradientEdge | None],
    outputs: Sequence[GradientEdge | None],
    oldest: int,
    is_module: bool,
) -> Wiring:
    """Walks from the outputs' edges back to the inputs'. Nodes numbered up to `oldest` are not the call's."""
    key_of = instrument.node_key
    leaves_at: dict[tuple[Hashable, int], list[int]] = defaultdict(list)
    for leaf, edge in enumerate(inputs):
        if edge:
            leaves_at[key_of(edge.node), edge.slot].append(leaf)

    found: dict[Hashable, tuple[Any, Flows]] = {}
    exits, closed = set(), True
    for leaf, edge in enumerate(outputs):
        if edge and (place := (key_of(edge.node), edge.slot)) not in leaves_at and place not in exits:
            exits.add(place)
            if edge.node.next_functions:
                flows = found.setdefault(place[0], (edge.node, Flows()))[1]
                flows.incoming.append(Flow(edge.slot, leaf, edge.convert))

    queue = list(found.values())
    for node, flows in queue:
        edges = node.next_functions
        for position, (following, index) in enumerate(edges):
            if following is None:
                continue
            key, cast = key_of(following), None
            if (key, index) not in leaves_at and (cast := instrument.shared_cast(following)):
                cast = cast if (key_of(cast.node), cast.slot) in leaves_at else None
            if leaves := leaves_at.get((key_of(cast.node), cast.slot) if cast else (key, index)):
                if len(leaves) > 1 and not is_module:
                    leaves = _by_position(key_of, inputs, edges, position) if len(queue) == 1 else []
                for leaf in leaves:
                    flows.outgoing.append(Flow(position, leaf, (cast or inputs[leaf]).convert))  # type: ignore[union-attr]
            elif key in found:
                closed &= (key, index) not in exits  # one output was computed from another
            elif oldest < following._sequence_nr() < LEAF_NUMBERS:
                queue.append(found.setdefault(key, (following, Flows())))
            else:
                closed = False
    nodes = [(node, flows) for node, flows in queue if flows.incoming or flows.outgoing]
    return Wiring(nodes, closed or is_module)


def _by_position(
    key_of: Callable, inputs: Sequence[GradientEdge | None], edges: Sequence[tuple], position: int
) -> list[int]:
    """A tensor that is passed twice has one edge. Its uses can be told apart if a lone node lists all in order."""
    leaves = [leaf for leaf, edge in enumerate(inputs) if edge]
    positions = [place for place, (node, _) in enumerate(edges) if node is not None]
    given = [(key_of(edge.node), edge.slot) for edge in inputs if edge]
    if given != [(key_of(node), index) for node, index in edges if node is not None]:
        return []
    return [leaves[positions.index(position)]]
