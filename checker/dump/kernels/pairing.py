"""Which node of a graph each launch is.

A name such as `Default/MatMul-op3` ends in a number that counts within one scope and type. After MindSpore 2.10 has
written a graph's text, it numbers the nodes again: in the text's order, and going on from the graphs before. So one
name may stand for different nodes in the text and in the files. Older versions keep the names.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from checker.dump.kernels.ir import Graph, Node
from checker.dump.kernels.launches import Dumped, Launch
from checker.dump.names import natural_order

Nodes = dict[str, Node]  # by the name of a launch


def numbered_through(graphs: Iterable[Graph]) -> Nodes:
    """Of all graphs of a process, in the order in which they were compiled."""
    counts: Counter[str] = Counter()
    nodes = {}
    for graph in graphs:
        for name, node in graph.nodes.items():
            nodes[f"{_stem(name)}-op{counts[_stem(name)]}"] = node
            counts[_stem(name)] += 1
    return nodes


def pair_nodes(
    launches: Sequence[Launch], graph: Graph, of_process: Callable[[], Nodes], fingerprint: Callable[[Dumped], Hashable]
) -> Nodes:
    """Launches that have no node are left out."""
    launched = {launch.name for launch in launches}
    as_written = {name: graph.nodes[name] for name in launched & graph.nodes.keys()}
    renumbered = _renumbered(launched, graph, of_process)
    if len(renumbered) != len(as_written) or all(as_written.get(name) is node for name, node in renumbered.items()):
        return max(renumbered, as_written, key=len)
    return min(renumbered, as_written, key=lambda nodes: _broken_links(launches, nodes, fingerprint))


def _stem(name: str) -> str:
    return name.rpartition("-op")[0]


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[_stem(name)].append(name)
    return groups


def _renumbered(launched: set[str], graph: Graph, of_process: Callable[[], Nodes]) -> Nodes:
    written, nodes = _by_stem(graph.nodes), Nodes()
    for stem, names in _by_stem(launched).items():
        if len(names) == len(written[stem]):  # then it does not matter where the count began
            ordered = zip(sorted(names, key=natural_order), written[stem], strict=True)
            nodes |= {name: graph.nodes[in_text] for name, in_text in ordered}
        elif all(name in of_process() for name in names):
            nodes |= {name: of_process()[name] for name in names}
    return nodes


def _broken_links(
    launches: Sequence[Launch], nodes: Mapping[str, Node], fingerprint: Callable[[Dumped], Hashable]
) -> int:
    """The inputs that differ from the output that the graph says they are."""
    paired = [(launch, nodes[launch.name]) for launch in launches if launch.name in nodes]
    made = {(node.source, slot): dumped for launch, node in paired for slot, dumped in launch.outputs.items()}
    return sum(
        fingerprint(launch.inputs[slot]) != fingerprint(made[operand.source])
        for launch, node in paired
        for slot, operand in enumerate(node.operands)
        if slot in launch.inputs and operand.source in made
    )
