"""Pairs each rank's record of a collective with the other ranks' records of the same call."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from bench_functions.signatures import Signature
from checker.dump.model import Call, Dump, ProcessGroup, TensorSpec, Value, tensor_specs


class Operation(NamedTuple):
    reduces: bool = False
    scatters: bool = False  # each rank gets its own part of what is sent
    from_root: bool = False
    to_root: bool = False


_OPERATIONS = {
    "all_reduce": Operation(reduces=True),
    "reduce": Operation(reduces=True, to_root=True),
    "reduce_scatter": Operation(reduces=True, scatters=True),
    "broadcast": Operation(from_root=True),
    "scatter": Operation(from_root=True, scatters=True),
    "all_gather": Operation(),
    "gather": Operation(to_root=True),
    "all_to_all": Operation(scatters=True),
}
# By API: its operation and signature. Where no buffer is `received`, the result is returned.
_IN_PLACE = {
    "all_reduce": ("all_reduce", "tensor: sent and received, op, group, async_op"),
    "reduce": ("reduce", "tensor: sent and received, dst, op, group, async_op"),
    "reduce_scatter": ("reduce_scatter", "output: received, input_list: sent, op, group, async_op"),
    "reduce_scatter_tensor": ("reduce_scatter", "output: received, input: sent, op, group, async_op"),
    "_reduce_scatter_base": ("reduce_scatter", "output: received, input: sent, op, group, async_op"),
    "broadcast": ("broadcast", "tensor: sent and received, src, group, async_op, group_src"),
    "scatter": ("scatter", "tensor: received, scatter_list: sent, src, group, async_op, group_src"),
    "scatter_tensor": ("scatter", "output_tensor: received, input_tensor: sent, src, group, async_op"),
    "all_gather": ("all_gather", "tensor_list: received, tensor: sent, group, async_op"),
    "all_gather_into_tensor": ("all_gather", "output_tensor: received, input_tensor: sent, group, async_op"),
    "_all_gather_base": ("all_gather", "output_tensor: received, input_tensor: sent, group, async_op"),
    "gather": ("gather", "tensor: sent, gather_list: received, dst, group, async_op, group_dst"),
    "gather_into_tensor": ("gather", "output_tensor: received, input_tensor: sent, dst, group, async_op"),
    "all_to_all": ("all_to_all", "output_tensor_list: received, input_tensor_list: sent, group, async_op"),
    "all_to_all_single": (
        "all_to_all",
        "output: received, input: sent, output_split_sizes, input_split_sizes, group, async_op",
    ),
}
_RETURNING = {
    "Distributed.all_reduce": ("all_reduce", "tensor: sent, op, group, async_op"),
    "Distributed.reduce": ("reduce", "tensor: sent, dst, op, group"),
    "Distributed.reduce_scatter_tensor": ("reduce_scatter", "tensor: sent, op, group, async_op"),
    "Distributed.broadcast": ("broadcast", "tensor: sent, src, group"),
    "Distributed.scatter_tensor": ("scatter", "tensor: sent, src, group"),
    "Distributed.all_gather_into_tensor": ("all_gather", "tensor: sent, group, async_op"),
    "Distributed.gather_into_tensor": ("gather", "tensor: sent, dst, group"),
    "Distributed.all_to_all_with_output_shape": (
        "all_to_all",
        "output_shape_list, input_tensor_list: sent, group, async_op",
    ),
    "Distributed.all_to_all_single_with_output_shape": (
        "all_to_all",
        "output_shape, tensor: sent, output_split_sizes, input_split_sizes, group, async_op",
    ),
    "Primitive.AllReduce": ("all_reduce", "x: sent"),
    "Primitive.AllGather": ("all_gather", "x: sent"),
    "Primitive.ReduceScatter": ("reduce_scatter", "x: sent"),
}
_WORLD, _UNKNOWN = "the default group", "a group that the dump does not name"
_WITNESSES = 3  # of each sort: one may itself be wrong, and each costs the reading of all its ranks' tensors


@dataclass(slots=True)
class Part:
    """One rank's record of a collective."""

    rank: int | None
    folder: Path
    operation: Operation
    named: dict[str, Value]  # the arguments
    sent: list[TensorSpec]
    received: list[TensorSpec]
    is_primitive: bool
    may_be_unfinished: bool  # it is asynchronous, and the dumper may have read its buffers too early

    @property
    def group(self) -> tuple[int, ...] | str:
        group = self.named.get("group", _UNKNOWN if self.is_primitive else None)
        if isinstance(group, ProcessGroup) and group.ranks:
            return group.ranks
        if group is None or (isinstance(group, str) and group.endswith("ccl_world_group")):
            return _WORLD
        return group if isinstance(group, str) else _UNKNOWN

    @property
    def implied_size(self) -> int | None:
        """The number of ranks, where lists or shapes show it."""
        sent, received = (sum(math.prod(spec.shape) for spec in specs) for specs in (self.sent, self.received))
        splits = self.named.get("input_split_sizes")
        if (listed := max(len(self.sent), len(self.received), len(splits) if isinstance(splits, tuple) else 0)) > 1:
            return listed
        gathers_evenly = not self.operation.scatters or self.operation.reduces or self.operation.from_root
        if gathers_evenly and sent and received and sent != received:
            return max(sent, received) // min(sent, received)
        return None


@dataclass(slots=True)
class Exchange:
    """What one rank received, and from whom."""

    receiver: Part
    position: int  # the receiver's, in the group
    size: int
    senders: list[Part]
    # Why the group's ranks may be other than those assumed. A mismatch then counts only if a witness matches.
    doubt: str = ""
    witnesses: Sequence["Exchange"] = ()


@cache
def collective_apis(framework: str) -> dict[str, tuple[str, str]]:
    """The operation and signature of each, by dumped name."""
    prefixes = {"mindspore": ["MintDistributed"], "pytorch": ["Distributed"]}.get(
        framework, ["Distributed", "MintDistributed"]
    )
    in_place = {f"{prefix}.{name}": signature for prefix in prefixes for name, signature in _IN_PLACE.items()}
    return in_place | _RETURNING if framework == "mindspore" else in_place


def _part(dump: Dump, call: Call) -> Part | None:
    if not (known := collective_apis(dump.framework).get(call.api)):
        return None
    operation, signature = known[0], Signature(known[1])
    names = [*signature.positional[: len(call.args)], *call.kwargs]
    named, outputs = dict(zip(names, (*call.args, *call.kwargs.values()), strict=False)), call.outputs or ()
    # In place, the record's outputs are the arguments as they were after the call.
    after = dict(zip(names, outputs, strict=False))
    sent = [named.get(name) for name in signature.annotated("sent")]
    buffers = [after.get(name) for name in signature.annotated("received")] or outputs
    given, received = (tensor_specs(tuple(values)) for values in (sent, buffers))
    is_primitive = call.api.startswith("Primitive.")
    # `checker.record` reads them at `wait()`, and writes no output without one.
    unfinished = bool(named.get("async_op")) and not dump.is_own
    return Part(dump.rank, dump.path.parent, _OPERATIONS[operation], named, given, received, is_primitive, unfinished)


class _Group:
    """The collectives of one step on one group: per operation and rank, in the order of their calls."""

    def __init__(self, key: tuple[int, ...] | str, known_ranks: set[int]) -> None:
        self.key, self.known_ranks = key, known_ranks
        self.calls: dict[Operation, dict[int | None, list[Part]]] = defaultdict(lambda: defaultdict(list))

    @cached_property
    def members(self) -> tuple[Sequence[int], str]:
        """The ranks, and why they are in doubt."""
        if isinstance(self.key, tuple):
            return self.key, ""
        parts = [part for ranks in self.calls.values() for calls in ranks.values() for part in calls]
        size = next(filter(None, (part.implied_size for part in parts)), None) if self.key != _UNKNOWN else None
        if self.key == _WORLD:
            ranks: Sequence[int] = range(max(size or 0, max(self.known_ranks, default=0) + 1))
        else:
            ranks = sorted({part.rank for part in parts if part.rank is not None})
        return ranks, "" if size == len(ranks) else f"the dump does not say which ranks are in {self.key}"

    def exchange(self, part: Part, index: int) -> Exchange | str:
        (ranks, doubt), operation, calls = self.members, part.operation, self.calls[part.operation]
        if part.rank is None or part.rank not in ranks or (doubt and len(ranks) < 2):
            return "a collective is judged from the dumps of all its ranks; check the step's folder, which holds them"
        if (part.implied_size or len(ranks)) != len(ranks):
            return f"this call has {part.implied_size} ranks, and the dump shows {len(ranks)} in its group"
        root = _root(part, ranks)
        if operation.to_root and root != part.rank:
            return f"this rank only sends; the result is judged on rank {root}"
        senders = [root] if operation.from_root else ranks
        if (missing := next((rank for rank in senders if rank not in calls), None)) is not None:
            return f"rank {missing} takes part in this call, and its record is not in the dump"
        if any(len(calls[rank]) != len(calls[part.rank]) for rank in senders):
            return "the ranks recorded different numbers of this collective, so the calls cannot be paired"
        parts = [calls[rank][index] for rank in senders]
        if not part.received or not all(sender.sent for sender in parts):
            return "the dump lacks what was sent or received in this call"
        # A broadcast depends on its root alone.
        doubt = "" if operation == _OPERATIONS["broadcast"] and self.key == _WORLD else doubt
        return Exchange(part, ranks.index(part.rank), len(ranks), parts, doubt)

    def witnesses(self, part: Part, index: int) -> list[Exchange]:
        """Reductions whose match would show that no rank is missing: this one on other ranks, and the smallest."""
        if self.key == _UNKNOWN:
            return []
        others = [(calls[index], index) for calls in self.calls[part.operation].values() if index < len(calls)]
        candidates = [pair for pair in others if pair[0] is not part][:_WITNESSES] + self._smallest_sums
        found = (self.exchange(*pair) for pair in candidates if pair[0].operation.reduces)
        return [exchange for exchange in found if isinstance(exchange, Exchange)]

    @cached_property
    def _smallest_sums(self) -> list[tuple[Part, int]]:
        calls = next(iter(self.calls.get(_OPERATIONS["all_reduce"], {}).values()), [])
        pairs = [(part, index) for index, part in enumerate(calls)]
        return sorted(pairs, key=lambda pair: sum(math.prod(spec.shape) for spec in pair[0].sent))[:_WITNESSES]


def _root(part: Part, ranks: Sequence[int]) -> int:
    for name in ("src", "dst"):
        if isinstance(local := part.named.get(f"group_{name}"), int) and 0 <= local < len(ranks):
            return ranks[local]
        if isinstance(rank := part.named.get(name), int):
            return rank
    return 0


class Collectives:
    """The collectives among some dumps."""

    def __init__(self, dumps: Sequence[Dump]) -> None:
        self._places: dict[int, tuple[_Group, Part, int]] = {}
        ranks_by_step: dict[Hashable, set[int]] = defaultdict(set)
        groups: dict[Hashable, _Group] = {}
        for dump in dumps:
            step = dump.path.parent.parent, dump.step
            known_ranks = ranks_by_step[step]
            known_ranks.update([] if dump.rank is None else [dump.rank])
            for call in dump.calls:
                if part := _part(dump, call):
                    known_ranks.update(part.group if isinstance(part.group, tuple) else ())
                    group = groups.setdefault((step, part.group), _Group(part.group, known_ranks))
                    earlier = group.calls[part.operation][dump.rank]
                    self._places[id(call)] = group, part, len(earlier)
                    earlier.append(part)

    def exchange(self, call: Call) -> Exchange | str | None:
        """None for any other API; a string says why the call cannot be judged."""
        if id(call) not in self._places:
            return None
        group, part, index = self._places[id(call)]
        if not all(spec.data_name or 0 in spec.shape for spec in (*part.sent, *part.received)):
            return 'a collective is not replayed; it is judged from the tensors of all ranks, dumped with task "tensor"'
        found = group.exchange(part, index)
        if isinstance(found, Exchange) and found.doubt:
            return replace(found, witnesses=group.witnesses(part, index))
        return found
