"""A backward graph, wherever it came from."""

from dataclasses import dataclass, field

from checker.analysis.dataflow import Provenance
from checker.dump.model import TensorSpec

# In rising order of what the user needs to see. `affected` holds what an overflow elsewhere made.
STATUSES = ("", "SKIP", "pass", "affected", "warning", "error", "overflow")
FINDINGS = ("error", "overflow")


@dataclass(slots=True, eq=False)
class Node:
    name: str
    function: str = ""  # empty for a leaf tensor
    module: str = ""
    status: str = ""
    shape: tuple[int, ...] = ()  # of its first output, to tell layers apart
    folded: int = 0  # the functions that it stands for


@dataclass(slots=True)
class Edge:
    """A tensor. Its gradient flows from the function that took it to the one that made it."""

    consumer: Node
    producer: Node
    name: str
    value: TensorSpec | None
    gradient: TensorSpec | None = None
    provenance: Provenance = Provenance.RECORDED


@dataclass
class Graph:
    title: str
    functions: list[Node]  # in the order of the forward pass
    edges: list[Edge]
    notes: list[str] = field(default_factory=list)
    first: Node | None = None  # the finding to name


def worst(*statuses: str) -> str:
    return max(statuses, key=STATUSES.index)
