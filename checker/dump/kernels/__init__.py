"""MindSpore's dumps of a compiled graph's kernels, which msprobe's level L2 also makes, as dumps of Primitives.

rank_0/{net}/{graph}/{step}/{type}.{name}.{task}.{stream}.{time}.{input|output}.{slot}.{format}.{dtype}.npy
rank_0/{net}/{graph}/{step}/statistic.csv
rank_0/graphs/ms_output_trace_code_graph_{graph}.ir
rank_0/execution_order/ms_execution_order_graph_{graph}.csv
"""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bench_functions.traits import Trait, has_trait
from checker.dump.files import file_inside, read_json
from checker.dump.kernels.calls import Memory, call_of
from checker.dump.kernels.ir import Graph, Node, read_graph
from checker.dump.kernels.launches import NOT_KERNELS, STATISTICS, Launch, read_launches, text_of
from checker.dump.kernels.pairing import numbered_through, pair_nodes
from checker.dump.kernels.tensors import Tensors
from checker.dump.model import Call, Dump
from checker.dump.names import printable
from checker.dump.reader import collector_paused
from checker.errors import InputError

_RANK = re.compile(r"rank_?([0-9]{1,9})")
_NUMBER = re.compile(r"[0-9]{1,9}")
_DEVICES = {"CPU": "cpu", "Ascend": "npu", "GPU": "cuda"}
_ONLY_OVERFLOWS = 3  # an `op_debug_mode`
_NOT_DUMPED = "the graph has this kernel, but the dump has none of its tensors; the run or the copy was cut short"


class _Kernel(NamedTuple):
    call: Call
    node: Node | None
    name: str
    time: int


@dataclass
class _GraphRun:
    """One graph in one step."""

    number: str
    graph: Graph
    nodes: dict[str, Node]  # by the names of the launches
    launches: list[Launch]
    tensors: Tensors
    kernels: list[_Kernel] = field(default_factory=list)

    @property
    def not_launched(self) -> list[Node]:
        launched = {node.source for node in self.nodes.values()}
        return [node for node in self.graph.nodes.values() if node.source not in launched]

    @property
    def written_unseen(self) -> set[Hashable]:
        """The memory that kernels without a dump may have changed."""
        return {operand.source for node in self.not_launched if node.has_side_effect for operand in node.operands}


def read_kernel_dumps(folders: Sequence[Path]) -> list[Dump]:
    """A dump for each step of each rank."""
    steps: dict[Path, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for folder in (Path(os.path.abspath(folder)) for folder in folders):
        step = int(folder.name) if _NUMBER.fullmatch(folder.name) else 0
        steps[_rank_folder(folder)][step].append(folder)
    with collector_paused():
        dumps = [dump for base, by_step in steps.items() for dump in _Rank(base).dumps(by_step)]
    labels = Counter((dump.step, dump.rank) for dump in dumps)
    common = Path(os.path.commonpath([base.parent for base in steps]))
    for dump in dumps if len(dumps) > 1 else ():
        dump.label = f"step{dump.step}/rank{dump.rank or 0}/"
        if labels[dump.step, dump.rank] > 1:  # several runs lie side by side
            dump.label = printable(f"{dump.path.parent.relative_to(common)}/step{dump.step}/")
    return sorted(dumps, key=lambda dump: (dump.step, dump.rank or 0))


def _rank_folder(folder: Path) -> Path:
    """It may lie above what the user named. A step's folder that was copied elsewhere stands for itself."""
    if len(folder.parents) > 2 and _NUMBER.fullmatch(folder.name) and _NUMBER.fullmatch(folder.parent.name):
        rank = folder.parents[2]
        if _RANK.fullmatch(rank.name) or (rank / "graphs").is_dir():
            return rank
    return folder


class _Rank:
    def __init__(self, base: Path) -> None:
        self._base = base
        self._memory = Memory()
        self._graphs: dict[str, Graph] = {}
        self._device = _DEVICES.get(str(self._metadata("config.json").get("device_target")))
        settings = self._metadata("data_dump.json")
        common, e2e = (_mapping(settings.get(part)) for part in ("common_dump_settings", "e2e_dump_settings"))
        self._only_overflows = common.get("op_debug_mode") == _ONLY_OVERFLOWS
        self._is_selection = bool(common.get("dump_mode") or common.get("op_debug_mode"))
        self._has_settings = bool(settings)
        self._is_sampled = bool(e2e.get("sample_mode"))

    def dumps(self, steps: dict[int, list[Path]]) -> Iterator[Dump]:
        for step, folders in sorted(steps.items()):
            runs = [self._run(folder, launches) for folder in folders if (launches := read_launches(folder))]
            if not runs:
                continue
            runs.sort(key=lambda run: run.launches[0].time)
            self._memory.begin_step(step - 1 in steps, {source for run in runs for source in run.written_unseen})
            # The memory must see the launches of all graphs in the order of time.
            timed = sorted(((launch, run) for run in runs for launch in run.launches), key=lambda pair: pair[0].time)
            for launch, run in timed:
                self._add(launch, run)
            has_files = any(dumped.file for launch, _ in timed for dumped in launch.tensors)
            yield self._dump(step, [kernel for run in runs for kernel in self._in_order(run)], has_files)

    def _run(self, folder: Path, launches: list[Launch]) -> _GraphRun:
        graph = Graph() if folder == self._base else self._graph(folder.parent.name)
        inside = "".join(f"{part}/" for part in folder.relative_to(self._base).parts)
        tensors = Tensors(self._base, inside, self._device)
        nodes = pair_nodes(launches, graph, lambda: self._nodes_of_process, tensors.fingerprint)
        return _GraphRun(folder.parent.name, graph, nodes, launches, tensors)

    def _add(self, launch: Launch, run: _GraphRun) -> None:
        node = run.nodes.get(launch.name)
        if node is None or node.results:  # others compute with shapes and numbers
            call = call_of(launch, node, run.tensors, self._memory)
            if self._is_sampled:
                call.problem = "the dump holds only samples of its tensors; dump with sample_mode 0"
            run.kernels.append(_Kernel(call, node, launch.name, launch.time))

    def _in_order(self, run: _GraphRun) -> list[_Kernel]:
        """The graph's order is the same in every run, which that of time is not. Undumped kernels get their place."""
        own = {node.source for node in run.graph.nodes.values()}
        sources = [kernel.node and kernel.node.source for kernel in run.kernels]
        if run.graph.branches or len(set(sources)) < len(sources) or not own.issuperset(sources):
            return run.kernels
        undumped, planned = [], self._planned(run.number)
        # Ascend may not store the dump's settings. Then a dump of a minority of the kernels is taken as meant.
        if self._is_selection or (not self._has_settings and 2 * len(run.kernels) < len(planned)):
            return sorted(run.kernels, key=_position)
        for node in run.not_launched:
            if node.scope in planned and node.results and node.primitive not in NOT_KERNELS:
                call = Call("", f"Primitive.{printable(node.primitive, 100)}", problem=_NOT_DUMPED)
                if not has_trait(call.api, Trait.VIEW):  # which may need no launch
                    undumped.append(_Kernel(call, node, node.scope, 0))
        return sorted(run.kernels + undumped, key=_position)

    def _dump(self, step: int, kernels: list[_Kernel], has_files: bool) -> Dump:
        counts: Counter[str] = Counter()
        sites, digest = {}, hashlib.sha256()
        for position, (call, node, name, time) in enumerate(kernels):
            primitive = call.api.removeprefix("Primitive.")
            # Such as `MatMul-op3`, which the files' names end in. Each scope counts for itself.
            own_name = printable(name[max(name.rfind(primitive), 0) :][-100:])
            call.name, call.forward_position = f"Primitive.{own_name}.{primitive}.{counts[primitive]}", position
            counts[primitive] += 1
            if node:
                sites[call.name] = node.site
            digest.update(repr((call.name, time, call.kwargs, call.problem)).encode())
        task = "statistics" if not has_files else "overflow_check" if self._only_overflows else "tensor"
        rank = int(found[1]) if (found := _RANK.fullmatch(self._base.name)) else None
        calls = [kernel.call for kernel in kernels]
        path = self._base / ("kernels" if has_files else STATISTICS)
        return Dump(path, "", "mindspore", task, "L2", step, rank, digest.hexdigest(), calls, [], sites=sites)

    def _graph(self, number: str) -> Graph:
        if number not in self._graphs:
            with text_of(self._base, f"graphs/ms_output_trace_code_graph_{number}.ir") as text:
                self._graphs[number] = read_graph(text or (), int(number))
        return self._graphs[number]

    @cached_property
    def _nodes_of_process(self) -> dict[str, Node]:
        names = (path.stem.rpartition("_")[2] for path in self._base.glob("graphs/ms_output_trace_code_graph_*.ir"))
        return numbered_through(map(self._graph, sorted(filter(_NUMBER.fullmatch, names), key=int)))

    def _planned(self, number: str) -> set[str]:
        with text_of(self._base, f"execution_order/ms_execution_order_graph_{number}.csv") as text:
            return {line.strip() for line in text or ()}

    def _metadata(self, name: str) -> dict[str, Any]:
        with suppress(InputError):
            if path := file_inside(self._base, f".dump_metadata/{name}"):
                return _mapping(read_json(path, "the dump's settings", 2**24))
        return {}


def _position(kernel: _Kernel) -> int:
    return kernel.node.position if kernel.node else 0


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
