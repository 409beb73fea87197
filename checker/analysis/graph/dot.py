"""A graph as DOT, and as SVG through graphviz-pure, a port of `dot` that pip installs as one static program."""

import math
import subprocess
from collections import defaultdict
from importlib.metadata import distribution

import graphviz

from checker.analysis.dataflow import Provenance
from checker.analysis.findings import describe_values
from checker.analysis.graph.model import Edge, Graph, Node
from checker.dump.model import TensorSpec
from checker.dump.names import printable
from checker.errors import ApicheckError

_FILLS = {
    "": ("#e8f0fe", ""),
    "SKIP": ("#eceff3", "grey: not judged"),
    "pass": ("#cdeed8", "green: pass"),
    "affected": ("#ffdcb8", "orange: holds what an overflow made"),
    "warning": ("#fff1a8", "yellow: warning"),
    "error": ("#ffb3b8", "pink: error"),
    "overflow": ("#ff6b6b", "red: overflow starts here"),
}
_STYLES = {
    Provenance.RECORDED: "solid",
    Provenance.STATISTICS: "dashed",
    Provenance.VIEW: "dashed",
    Provenance.PART: "dotted",
}
_FONT = "Helvetica"  # the layout knows the widths of its letters without a font file
_PROGRAM = "graphviz-pure"
_MAX_DEPTH = 6
_SECONDS = 120


def legend(graph: Graph) -> list[str]:
    statuses = {node.status for node in graph.functions}
    styles = {_STYLES[edge.provenance] for edge in graph.edges}
    lines = ["Arrows follow the gradient."]
    if "dashed" in styles:
        lines.append("A dashed edge is not recorded in the dump: it is inferred from the tensors' statistics.")
    if "dotted" in styles:
        lines.append("A dotted edge is a guess across a slice or join that was not dumped.")
    if colours := [words for status, (_, words) in _FILLS.items() if words and status in statuses]:
        lines.append("; ".join(colours))
    return lines + graph.notes


def to_dot(graph: Graph) -> str:
    dot = graphviz.Digraph(
        "backward",
        graph_attr={"fontname": _FONT, "fontsize": "12", "labelloc": "t", "labeljust": "l", "newrank": "true"},
        node_attr={"fontname": _FONT, "fontsize": "11", "shape": "box", "style": "filled,rounded", "height": "0.3"},
        edge_attr={"fontname": _FONT, "fontsize": "8", "color": "#5b6577", "fontcolor": "#39414f"},
    )
    dot.attr(label=_text(graph.title, *legend(graph)), ranksep="0.2", nodesep="0.25", nslimit="4", mclimit="0.5")
    ends = (node for edge in graph.edges for node in (edge.consumer, edge.producer))
    ids = {node: f"n{number}" for number, node in enumerate(dict.fromkeys((*graph.functions, *ends)))}
    _add_module(dot, [(node.module.split(".", _MAX_DEPTH) if node.module else [], node) for node in ids], [], ids)
    for edge in graph.edges:
        look = {"color": "#b4bac6"} if edge.value and edge.value.requires_grad is False else {}
        dot.edge(ids[edge.consumer], ids[edge.producer], _edge_label(edge), style=_STYLES[edge.provenance], **look)
    return dot.source


def _add_module(
    dot: graphviz.Digraph, members: list[tuple[list[str], Node]], path: list[str], ids: dict[Node, str]
) -> None:
    children = defaultdict(list)
    for parts, node in members:
        if len(parts) > len(path):
            children[parts[len(path)]].append((parts, node))
        else:
            _add_node(dot, node, ids[node])
    for name, inner in children.items():
        if all(len(parts) > len(path) + 1 for parts, _ in inner) and not name.isdigit():  # a mere container
            _add_module(dot, inner, [*path, name], ids)
            continue
        with dot.subgraph(name=f"cluster_{ids[inner[0][1]]}_{len(path)}") as cluster:
            cluster.attr(
                label=_text(".".join((*path, name))), style="filled,rounded", color="#9aa5b8", fillcolor="#00204008"
            )
            _add_module(cluster, inner, [*path, name], ids)


def _add_node(dot: graphviz.Digraph, node: Node, name: str) -> None:
    fill = _FILLS[node.status][0]
    status = [] if node.status in ("", "pass", "SKIP") else [node.status]
    if node.folded:
        label = _text(node.name, node.function, *status, end="\\n")
        dot.node(name, label, peripheries="2", margin="0.3,0.2", fillcolor=fill if node.status else "#eceff3")
    elif node.function:
        dot.node(name, _text(node.name, *status, end="\\n"), fillcolor=fill)
    else:
        dot.node(name, _text(node.name, end=""), fontsize="9", color="#9aa5b8", fillcolor=fill if status else "white")


def _edge_label(edge: Edge) -> str:
    value = edge.value
    if value is None:
        return _text(edge.name)
    needs = {True: "needs gradient", False: "no gradient", None: ""}[value.requires_grad]
    form = ", ".join(filter(None, (f"{value.dtype}{list(value.shape)}", value.device, needs)))
    how = edge.provenance.value if edge.provenance in (Provenance.VIEW, Provenance.PART) else ""
    lines = (edge.name, form, _statistics("value", value), _statistics("grad", edge.gradient), how)
    return _text(*(f" {line}" for line in lines if line))


def _statistics(title: str, spec: TensorSpec | None) -> str:
    if spec is None or not (extremes := describe_values(spec, 3)):
        return ""
    parts = [f"{title} {extremes}"]
    if spec.shape and not math.isnan(spec.min or 0):
        parts += [f"{name} {x:.3g}" for name, x in (("mean", spec.mean), ("norm", spec.norm)) if x is not None]
    return ", ".join(parts)


def _text(*lines: str, end: str = "\\l") -> str:
    """Graphviz reads backslashes, entities and a leading `<` in a label; text from a dump gets none of that."""
    return graphviz.nohtml("".join(graphviz.escape(printable(line, 200).replace("&", "&amp;")) + end for line in lines))


def to_svg(source: str) -> str:
    # pip puts it beside its other scripts, which need not be on PATH.
    program = next(file.locate() for file in distribution(_PROGRAM).files or () if file.name == _PROGRAM)
    try:
        done = subprocess.run(
            [program, "-Tsvg"], input=source.encode(), capture_output=True, timeout=_SECONDS, check=True
        )
    except OSError as error:
        problem = f"cannot run {program}: {error.strerror}; install {_PROGRAM} again"
    except subprocess.TimeoutExpired:
        problem = f"the layout took over {_SECONDS} s; expand less"
    except subprocess.CalledProcessError as error:
        problem = f"the layout failed: {error.stderr.decode(errors='replace')[:300]}"
    else:
        return done.stdout.decode()
    raise ApicheckError(f"cannot draw graph.svg: {problem}")
