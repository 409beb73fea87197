"""A record of each dump side by side, and which of their tensors belong together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from bench_functions.trees import named_leaves
from checker.analysis.checkpoints.names import plain_name
from checker.analysis.compare.distance import Distance
from checker.analysis.timeline import Record, elements, gradients_of
from checker.dump.dtypes import EPSILONS
from checker.dump.model import TensorSpec, Value

Slot = tuple[str, TensorSpec]
_INPUTS, _OUTPUTS = (tuple(f"{name}.{number}" for number in range(16)) for name in ("input", "output"))
_HOLDERS = (TensorSpec, tuple, dict)


@dataclass(slots=True)
class TensorPair:
    """A tensor of a record and its counterpart; either may be missing."""

    slot: str
    target: TensorSpec | None
    golden: TensorSpec | None
    golden_slot: str = ""
    distance: Distance | None = None
    error: float = 0.0  # the larger of the distance's two
    differs: bool = False

    @property
    def name(self) -> str:
        return self.slot or f"the golden call's {self.golden_slot}"


@dataclass(slots=True)
class Twin:
    """A fused call, and the calls that do its work in the other dump. The last of them gives the result."""

    fused: Record
    parts: list[Record]
    is_fused_in_target: bool
    inputs: list[TensorPair]
    mask: TensorPair | None = None  # also among the inputs
    gradients: list[TensorPair] = field(default_factory=list)  # of the inputs, where each side has one for them


@dataclass(slots=True, eq=False)
class RecordPair:
    record: Record
    golden: Record
    inputs: list[TensorPair]
    outputs: list[TensorPair] = field(default_factory=list)
    twin: Twin | None = None
    input_error: float = 0.0
    output_error: float | None = None  # None: no output could be compared
    # origin: the inputs agree and the outputs do not. arrival: an input differs that no compared call made.
    role: str = ""
    is_swapped: bool = False  # inputs agree only with each other's counterpart

    @property
    def differs(self) -> bool:
        return any(leaf.differs for leaf in self.outputs)

    @property
    def uncompared(self) -> list[TensorPair]:
        return [leaf for leaf in self.inputs if leaf.distance is None]


def tensor_slots(record: Record, outputs: bool) -> list[Slot]:
    """Under msprobe's names for them: `input.0.1`."""
    call = record.call
    if outputs:
        return _slots("output", gradients_of(call) if record.backward else call.outputs)
    if record.backward:
        return _slots("input", call.grad_outputs)
    slots = _slots("input", call.args)
    if call.kwargs or call.parameters:
        slots += _slots("input", call.kwargs) + _slots("parameters", call.parameters)
    return slots


def _slots(name: str, tree: Value) -> list[Slot]:
    return [leaf for leaf in named_leaves(name, tree) if type(leaf[1]) is TensorSpec]


def pair_slots(record: Record, golden: Record, outputs: bool) -> list[TensorPair]:
    """The inputs or the outputs of two records."""
    ours, theirs = _flat(record, outputs), _flat(golden, outputs)
    # Most calls hold the same shapes in the same places.
    if ours and theirs and len(ours) == len(theirs) <= len(_INPUTS):
        leaves = []
        for slot, left, right in zip(_OUTPUTS if outputs else _INPUTS, ours, theirs):  # noqa: B905
            if type(left) is type(right) is TensorSpec and left.shape == right.shape:
                leaves.append(TensorPair(slot, left, right, slot))
            elif isinstance(left, _HOLDERS) or isinstance(right, _HOLDERS):
                break
        else:
            return leaves
    return _pair(tensor_slots(record, outputs), tensor_slots(golden, outputs), not (outputs and record.backward))


def _flat(record: Record, outputs: bool) -> tuple[Value, ...] | None:
    """Where all the values are in one tuple."""
    call = record.call
    if record.is_module or (call.kwargs and not outputs and not record.backward):
        return None
    if record.backward:
        return gradients_of(call) if outputs else call.grad_outputs
    return call.outputs if outputs else call.args


def _is_keyword(slot: str) -> bool:
    return not slot.split(".")[1].isdigit()


@lru_cache(maxsize=4096)
def _plain(slot: str) -> str:
    """MindSpore's `gamma` is PyTorch's `weight`."""
    return ".".join(map(plain_name, slot.split(".")))


def _same_kind(ours: Slot, theirs: Slot) -> bool:
    return (ours[1].dtype in EPSILONS) == (theirs[1].dtype in EPSILONS)


# Frameworks order their arguments and gradients differently, and flatten their tensors at different places.
_FITS: tuple[Callable[[Slot, Slot], bool], ...] = (
    lambda ours, theirs: _is_keyword(ours[0]) and _plain(ours[0]) == _plain(theirs[0]),
    lambda ours, theirs: ours[1].shape == theirs[1].shape and _same_kind(ours, theirs),
    lambda ours, theirs: ours[1].shape == theirs[1].shape,
    lambda ours, theirs: sorted(ours[1].shape) == sorted(theirs[1].shape),
    lambda ours, theirs: elements(ours[1]) == elements(theirs[1]) and _same_kind(ours, theirs),
)


def _in_same_place(ours: Slot, theirs: Slot) -> bool:
    """For what is left. A scalar or a keyword that only one side has is no counterpart of any other tensor."""
    if _is_keyword(ours[0]) and _is_keyword(theirs[0]):
        return False
    return ours[0] == theirs[0] or (_same_kind(ours, theirs) and bool(ours[1].shape) == bool(theirs[1].shape))


def _pair(targets: list[Slot], goldens: list[Slot], by_place: bool) -> list[TensorPair]:
    """By keyword, then by shape; `by_place` pairs what is left."""
    if [(slot, spec.shape) for slot, spec in targets] == [(slot, spec.shape) for slot, spec in goldens]:
        return [
            TensorPair(slot, ours, theirs, slot) for (slot, ours), (_, theirs) in zip(targets, goldens, strict=True)
        ]
    spare = dict(enumerate(goldens))
    leaves = [TensorPair(slot, spec, None) for slot, spec in targets]
    for fits in (*_FITS, _in_same_place) if by_place else _FITS:
        for leaf, ours in zip(leaves, targets, strict=True):
            if leaf.golden is None:
                index = next((index for index, theirs in spare.items() if fits(ours, theirs)), None)
                if index is not None:
                    leaf.golden_slot, leaf.golden = spare.pop(index)
        if not spare:
            break
    return leaves + [TensorPair("", None, spec, slot) for slot, spec in spare.values()]
