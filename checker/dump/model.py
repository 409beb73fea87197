"""A dump as typed data.

An argument or output is a `Value`: None, bool, int, float, str, slice, Ellipsis, one of the classes below, or a
tuple or dict of values. Dtypes everywhere have torch's bare spelling (`float32`, `bfloat16`, `bool`).
"""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from bench_functions.trees import leaves_of

Value = Any


@dataclass(slots=True)
class TensorSpec:
    """A dumped tensor. A statistic is None where the dump has none; a bool tensor's extremes are 0 and 1."""

    dtype: str
    shape: tuple[int, ...]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float | None = None
    finite_range: tuple[float, float] | None = None  # beside a min or max that is not finite
    requires_grad: bool | None = None  # None: not recorded
    strides: tuple[int, ...] | None = None  # only when known and not contiguous
    checksum: str | None = None
    data_name: str | None = None  # set when the real values are meant to be used
    of_kernel: bool = False  # its file is from a kernel dump, whose headers can be wrong
    is_array: bool = False  # a NumPy array, not a framework tensor
    device: str | None = None
    npu_format: int | None = None  # CANN's number for how it lay in memory, if not in rows: 29 is FRACTAL_NZ
    identity: int | None = None  # the same number wherever one tensor appears in the dump
    # False: the statistics were written by hand, or are of a shard or a wrapped tensor.
    is_measured: bool = field(default=True, compare=False)


@dataclass(frozen=True, slots=True)
class DType:
    name: str


@dataclass(frozen=True, slots=True)
class DeviceName:
    name: str


@dataclass(frozen=True, slots=True)
class MemoryFormat:
    name: str


@dataclass(frozen=True, slots=True)
class ProcessGroup:
    ranks: tuple[int, ...] | None


@dataclass(frozen=True, slots=True)
class Omitted:
    """A positional torch dtype or device, which msprobe writes as `{}`."""


@dataclass(frozen=True, slots=True)
class Opaque:
    """An object that cannot be rebuilt."""

    type: str


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor of a program, by its number."""

    number: int


@dataclass(frozen=True, slots=True)
class Step:
    """One API call of a program."""

    api: str
    args: tuple[Value, ...]
    kwargs: dict[str, Value]
    results: tuple[int, ...]  # the numbers that its tensors get
    autocast: str | None = None  # the dtype, where it ran under autocast
    no_grad: bool = False


@dataclass(frozen=True, slots=True)
class Program:
    """The API calls that one direction of a composite call is made of. A backward one continues the numbers."""

    inputs: tuple[int | None, ...] = ()  # per tensor among the arguments; backward: per output
    steps: tuple[Step, ...] = ()
    results: tuple[int | None, ...] = ()  # per output; backward: per tensor among the arguments
    narrowest: str = "float64"  # of the floating-point dtypes in it
    has_kinks: bool = False  # a rounding can change which branch an element takes
    gap: str = ""  # why the steps are not known
    departure: str = ""  # why the gradient need not be the derivative of the forward steps


class CompositeKind(str, Enum):
    FUNCTION = "function"  # a torch.autograd.Function
    COMPILED = "compiled"  # a graph of torch.compile
    SUBCLASS = "subclass"  # an API call on a tensor that is not plain memory
    NAMED = "named"  # a function that the user asked for
    OVERWRITE = "overwrite"  # what changed a tensor between two calls


@dataclass(slots=True)
class Composite:
    """What is known of a call that is no single operator."""

    kind: CompositeKind
    forward: Program
    backward: Program | None = None  # of a Function
    written: tuple[int, ...] = ()  # the tensors among its arguments that it changed, which are its last outputs

    @property
    def has_records_inside(self) -> bool:
        """Whether all that its forward computes is in the records of its own calls."""
        return self.kind is not CompositeKind.COMPILED and not self.forward.gap


@dataclass(slots=True)
class Call:
    """The forward and backward records of one API, module or jit call."""

    name: str  # Mint.add.0, Primitive.conv2d.Conv2D.0, Cell.layers.0.Block.0
    api: str  # the catalogue's key: Mint.add, Primitive.Conv2D
    args: tuple[Value, ...] = ()
    kwargs: dict[str, Value] = field(default_factory=dict)  # a Primitive's recorded attributes too
    outputs: tuple[Value, ...] | None = None  # None: no output was written
    grad_outputs: tuple[Value, ...] | None = None  # the gradients that arrive; None: no backward record
    grad_inputs: tuple[Value, ...] | None = None  # the backward record's `output`, as written
    # One entry per leaf of `tensor_specs((args, kwargs))`, when the dump holds true input gradients.
    leaf_gradients: tuple[TensorSpec | None, ...] | None = None
    parameters: dict[str, Value] | None = None  # modules only
    forward_position: int | None = None  # the record's place in the file; None: there is no such record
    backward_position: int | None = None
    problem: str | None = None  # why the forward record cannot be used
    backward_problem: str | None = None
    flagged: tuple[str, ...] = ()  # the directions that set the device's overflow flag, under task nan_check
    composite: Composite | None = None
    within: str | None = None  # the record of the composite call that made this one


@dataclass(frozen=True, slots=True)
class Site:
    """Where in the user's model a call was made."""

    file: str | None = None
    line: int | None = None
    function: str | None = None
    code: str | None = None
    module: str | None = None


@dataclass(slots=True)
class Dump:
    """One dump.json, or the kernels of one step of one rank."""

    path: Path
    label: str  # what row names start with: "step0/rank1/", or "" for a dump that stands alone
    framework: str  # mindspore, mindtorch or pytorch
    task: str
    level: str | None
    step: int | None
    rank: int | None
    digest: str  # of the file's content
    calls: list[Call]  # API calls, in the order of their first record
    modules: list[Call]  # module calls and parameter gradients
    is_own: bool = False  # `checker.record` wrote it
    sites: dict[str, Site] | None = None  # by call name, where no stack.json holds them
    source: str = ""  # the file, folder or archive that the user named


def tensor_specs(value: Value) -> list[TensorSpec]:
    return leaves_of(TensorSpec, value)
