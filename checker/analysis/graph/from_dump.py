"""The backward graph of a dump."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from checker.analysis.dataflow import Link, Provenance, fingerprint, trace
from checker.analysis.graph.model import FINDINGS, Edge, Graph, Node, worst
from checker.analysis.overflow import SearchedDump
from checker.analysis.timeline import ancestors, arguments_of
from checker.dump.dtypes import is_floating
from checker.dump.model import Call, Dump, TensorSpec, tensor_specs
from checker.dump.names import module_path
from checker.dump.sites import read_parents
from checker.errors import InputError


def graph_of_dump(search: SearchedDump, verdicts: Mapping[str, str]) -> Graph:
    dump, parents = search.dump, read_parents(search.dump)
    containers = set(parents.values())
    calls = dump.calls or [m for m in dump.modules if m.name not in containers and ".parameters_grad" not in m.name]
    if not calls:
        raise InputError(f"{dump.label or dump.path.name} has no records to draw")
    links = trace(calls)
    graph = Graph(f"{dump.label or 'Backward graph'} ({dump.framework})", [], [])
    drawn = _differentiated(calls, links)
    if not drawn:
        graph.notes.append("The dump has no backward records, so every forward call is drawn.")
    statuses = dict(verdicts)
    blamed, origin = search.explain(search.events[0]) if search.events else (None, None)
    for event in search.events:
        record = blamed if blamed and event is search.events[0] else search.records[event.index]
        status = "affected" if event.role == "follows" else "overflow"
        statuses[record.call.name] = worst(status, statuses.get(record.call.name, ""))
    nodes = {}
    for call in calls:
        status, parent = statuses.get(call.name, ""), parents.get(call.name)
        if not drawn or call.name in drawn or status in FINDINGS:
            module = (module_path(parent) or parent) if parent else ""
            shape = next((spec.shape for spec in tensor_specs(call.outputs)), ())
            nodes[call.name] = Node(call.name, call.api, module, status, shape)
    graph.functions = list(nodes.values())
    graph.first = next((node for node in graph.functions if node.status in FINDINGS), None)
    if origin:
        graph.first = nodes.get(origin.call, graph.first)

    parameters = _Parameters(dump, parents)
    leaves: dict[str, Node] = {}
    for call in (call for call in calls if call.name in nodes):
        consumer = nodes[call.name]
        for slot, (spec, link) in enumerate(zip(arguments_of(call), links[call.name], strict=True)):
            if link and (producer := nodes.get(link.source.call.name)):
                source = link.source
                arriving = [each for each in tensor_specs(source.call.grad_outputs) if each.shape == source.spec.shape]
                gradient = arriving[min(source.slot, len(arriving) - 1)] if arriving else None
                name, provenance = f"{source.call.name} output {source.slot}", link.provenance
            else:
                name, gradient = parameters.find(call, spec) or ("", None)
                gradient, provenance = _gradient_of(call, slot) or gradient, Provenance.RECORDED
                producer = Node(
                    name or (link.source.call.name if link else "leaf or unrecorded"), module=consumer.module
                )
                if name:  # a tied weight is one node
                    producer = leaves.setdefault(name, producer)
                name = name or f"input {slot}"
            if spec.requires_grad is None and drawn and (gradient or link or not is_floating(spec.dtype)):
                spec = replace(spec, requires_grad=gradient is not None)
            graph.edges.append(Edge(consumer, producer, name, spec, gradient, provenance))
    if not any(edge.value and edge.value.device for edge in graph.edges):
        graph.notes.append("The dump does not record devices.")
    return graph


def _differentiated(calls: list[Call], links: Mapping[str, list[Link | None]]) -> set[str]:
    """The calls with a backward record, and those without one that lie between two such calls."""
    drawn = {call.name for call in calls if call.backward_position is not None}
    downstream = set(drawn)
    for call in calls:
        makers = (link.source.call.name for link in links[call.name] if link)
        floats = (spec for spec in tensor_specs(call.outputs) if is_floating(spec.dtype))
        if any(spec.requires_grad is not False for spec in floats) and not downstream.isdisjoint(makers):
            downstream.add(call.name)
    for call in reversed(calls):
        if call.name in drawn:
            drawn.update(downstream.intersection(link.source.call.name for link in links[call.name] if link))
    return drawn


def _gradient_of(call: Call, slot: int) -> TensorSpec | None:
    if call.leaf_gradients is not None:
        return call.leaf_gradients[slot] if slot < len(call.leaf_gradients) else None
    arguments, gradients = arguments_of(call), tensor_specs(call.grad_inputs)
    spec = arguments[slot]
    rivals = [other for other in arguments if other.shape == spec.shape and other.requires_grad is not False]
    fitting = [gradient for gradient in gradients if gradient.shape == spec.shape]
    pairs = zip(rivals, fitting, strict=True) if len(rivals) == len(fitting) and is_floating(spec.dtype) else ()
    return next((gradient for rival, gradient in pairs if rival is spec), None)


class _Parameters:
    """Names weights from the records of the modules around a call."""

    def __init__(self, dump: Dump, parents: dict[str, str]) -> None:
        self._parents = parents
        self._names: dict[tuple[str, Hashable, bool | None], str] = {}
        self._gradients: dict[str, TensorSpec] = {}
        for module in dump.modules:
            owner, is_gradient, _ = module.name.partition(".parameters_grad")
            path = ".".join(owner.split(".")[1 : -1 if is_gradient else -2])
            for name, value in (module.parameters or {}).items():
                for spec in tensor_specs(value):
                    if is_gradient:
                        self._gradients[f"{path}.{name}".lstrip(".")] = spec
                    else:
                        self._names[module.name, fingerprint(spec), spec.requires_grad] = f"{path}.{name}".lstrip(".")

    def find(self, call: Call, spec: TensorSpec) -> tuple[str, TensorSpec | None] | None:
        for module in ancestors(call.name, self._parents):
            if name := self._names.get((module, fingerprint(spec), spec.requires_grad)):
                return name, self._gradients.get(name)
        return None
