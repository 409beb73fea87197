"""Keeps a large graph readable: one of the repeated layers is drawn, and so is every layer with a finding."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby

from checker.analysis.graph.model import Edge, Graph, Node, worst

SMALL = 60  # functions that are drawn as they are
LARGE = 240  # functions beyond which runs of unlike calls are folded too
_GRAM = 4  # functions in a row whose return suggests a period
_PERIODS_TRIED = 12
_MAX_NESTING = 8  # of the search for further repeats
_NEIGHBOURS = 20  # functions that stay open on each side of a finding
_BOXES = 30  # that unlike calls are folded into
_MOST_FINDINGS = 3
_MOST_EDGES = 3  # between a fold and one other function
_LAYER = re.compile(r"(?:[^.]*\.)*?[0-9]+(?=\.|$)")


def fold(graph: Graph, expand: Sequence[str] = ()) -> Graph:
    """`expand` holds globs on the names of modules and calls that stay open."""
    nodes = graph.functions
    if len(nodes) <= SMALL:
        return graph
    asked = {i for i, node in enumerate(nodes) if any(_matches(node, glob) for glob in expand)}
    firsts = {(node.status, node.function): i for i, node in reversed(list(enumerate(nodes)))}
    findings = [i for (status, _), i in firsts.items() if status in ("overflow", "error", "warning")]
    focus = {i for i, node in enumerate(nodes) if node is graph.first} | set(sorted(findings)[:_MOST_FINDINGS])

    numbers: dict[Hashable, int] = {}
    keys = [numbers.setdefault((node.function, node.shape), len(numbers)) for node in nodes]
    folds: list[tuple[int, int] | None] = [None] * len(nodes)  # per node: its fold's number, and the period
    for run, (start, end, period) in enumerate(repeats(keys, 0, len(keys))):
        offsets = range(start, min(start + period, end - 2 * period + 1))
        start = next((i for i in offsets if i and _layer(nodes[i]) not in ("", _layer(nodes[i - 1]))), start)
        for first in range(start + period, end - period + 1, period):
            if all(i not in focus and i not in asked for i in range(first, first + period)):
                folds[first : first + period] = [(run, period)] * period
    if folds.count(None) - len(asked) > LARGE:
        near = {i + offset for i in (0, len(nodes) - 1, *focus) for offset in range(-_NEIGHBOURS, _NEIGHBOURS + 1)}
        size = len(nodes) // _BOXES + 1
        folds = [None if i in asked or i in near else (i // size, 0) for i in range(len(nodes))]

    standing: dict[Node, Node] = {}
    for key, pairs in groupby(zip(folds, nodes, strict=True), lambda pair: pair[0]):
        members = [node for _, node in pairs]
        if key and len(members) > 1:
            standing |= dict.fromkeys(members, _folded(members, key[1]))
    functions = list(dict.fromkeys(standing.get(node, node) for node in nodes))
    notes = ["Grey double boxes fold calls away; --expand GLOB opens a module or call."] if standing else []
    return replace(graph, functions=functions, edges=_outer_edges(graph.edges, standing), notes=graph.notes + notes)


def repeats(keys: Sequence[int], start: int, end: int, depth: int = 0) -> Iterator[tuple[int, int, int]]:
    """The start, end and period of stretches that repeat, the one that saves most first."""
    last: dict[Hashable, int] = {}
    distances: Counter[int] = Counter()
    for index in range(start, end - _GRAM):
        gram = tuple(keys[index : index + _GRAM])
        distances[index - last.get(gram, index)] += 1
        last[gram] = index
    best, most_saved = (0, 0, 0), 0
    for period in sorted(period for period, _ in distances.most_common(_PERIODS_TRIED) if period):
        index = start
        for equal, run in groupby(a == b for a, b in zip(keys[start:end], keys[start + period : end], strict=False)):
            length = sum(1 for _ in run)
            if equal and (saved := length - length % period) > most_saved:
                best, most_saved = (length, index, period), saved
            index += length
    length, first, period = best
    if length >= SMALL // 4 and depth < _MAX_NESTING:
        yield first, first + period + length, period
        # The first round stays open, so a long one is searched for repeats of its own.
        yield from repeats(keys, start, first + period if period > LARGE // 2 else first, depth + 1)
        yield from repeats(keys, first + period + length, end, depth + 1)


def _matches(node: Node, glob: str) -> bool:
    return fnmatchcase(node.name, glob) or fnmatchcase(node.module, glob) or fnmatchcase(node.module, glob + ".*")


def _layer(node: Node) -> str:
    """`layers.3` for `layers.3.attn`."""
    found = _LAYER.match(node.module)
    return found[0] if found else ""


def _folded(members: list[Node], period: int) -> Node:
    layers = list(dict.fromkeys(filter(None, map(_layer, members))))
    ends = dict.fromkeys((layers[0], layers[-1]) if layers else (members[0].name, members[-1].name))
    size = (
        f"{len(members) // period:,} more of the same {period} functions" if period else f"{len(members):,} functions"
    )
    return Node(" to ".join(ends), size, status=worst(*(node.status for node in members)), folded=len(members))


def _outer_edges(edges: list[Edge], standing: dict[Node, Node]) -> list[Edge]:
    """A fold keeps its first few edges to each other function, and none to the leaves inside it."""
    kept, seen, counts = [], set(), Counter[tuple[Node, Node]]()
    for edge in edges:
        ends = standing.get(edge.consumer, edge.consumer), standing.get(edge.producer, edge.producer)
        if ends == (edge.consumer, edge.producer):
            kept.append(edge)
            continue
        is_new = (*ends, edge.name) not in seen and counts[ends] < _MOST_EDGES
        if is_new and ends[0] is not ends[1] and edge.producer.function:
            seen.add((*ends, edge.name))
            counts[ends] += 1
            kept.append(replace(edge, consumer=ends[0], producer=ends[1]))
    return kept
