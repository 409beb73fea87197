"""What the recorder needs from a framework, beyond what it shares with the monitor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from checker.dump.model import CompositeKind
from checker.dump.shared_memory import Lease, Region, SharedMemory
from checker.frameworks.base import Framework

LEAF_NUMBERS = 2**63  # the sequence numbers of leaves' nodes lie above this

# The positional argument that a collective only writes to, by function name.
RECEIVE_BUFFERS = {
    **dict.fromkeys(("send", "isend", "broadcast", "all_reduce", "reduce", "batch_isend_irecv")),
    **dict.fromkeys(("recv", "irecv", "scatter", "all_to_all", "all_to_all_single"), 0),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "_all_gather_base"), 0),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "_reduce_scatter_base"), 0),
    "gather": 1,
}

# Functions and methods that compute nothing: they describe, wrap or hand over a tensor, or leave it unset.
NOT_COMPUTING = frozenset(
    """
    size shape dim ndimension numel nelement stride storage_offset element_size data_ptr get_device rank is_contiguous
    is_floating_point is_complex is_signed is_tensor is_pinned is_shared is_conj is_neg is_inference is_init result_type
    storage untyped_storage item tolist numpy asnumpy value get_bytes to_dlpack from_dlpack from_numpy frombuffer tensor
    as_tensor asarray new_tensor new as_subclass empty empty_like empty_strided empty_permuted new_empty
    new_empty_strided resize_ resize_as_ set_ set_dtype init_data assign_value assign_value_cpp data_sync share_memory_
    pin_memory record_stream detach detach_ requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook
    backward grad stop_gradient depend load save manual_seed seed get_rng_state set_rng_state
    """.split()  # noqa: SIM905
)
OPERATORS = tuple(
    f"__{form}{name}__"
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
    for form in ("", "r", "i")
) + tuple(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"))


class GradientEdge(NamedTuple):
    """Where in the autograd graph a tensor's gradient flows: one input of one node."""

    node: Any
    slot: int
    # Takes the tensor's own gradient from the edge's, where those differ in shape or dtype.
    convert: Callable[[Any], Any] | None = None


class Outside(NamedTuple):
    """What the recorder does for a composite call's `Inside`."""

    knows: Callable[[Any], bool]  # whether an earlier record holds a tensor
    capture: Callable[[Any], bool]  # adds a tensor to the record's inputs
    in_backward: Callable[[], AbstractContextManager]  # around the call's own backward code


class Inside(ABC):
    """What an instrument sees inside one call that is no single operator."""

    kind: CompositeKind
    is_recorded = False
    backward_program: dict[str, Any] | None = None
    placeholders: frozenset[int] = frozenset()  # the inputs for which its backward returns no real gradient

    @abstractmethod
    def watching(self, inputs: Sequence[Any], outside: Outside) -> AbstractContextManager:
        """Around the call, given the tensors among its arguments."""

    @abstractmethod
    def written(self, inputs: Sequence[Any]) -> list[int]:
        """Those that the call has changed."""

    def miss_a_write(self) -> None:  # noqa: B027
        """A tensor has changed, and no recorded call wrote to it."""

    @abstractmethod
    def program(self, outputs: Sequence[Any], encode: Callable[[Any], Any]) -> dict[str, Any]:
        """As the dump holds it."""


class Instrument(ABC):
    module_prefix = "Module"
    suffix: str  # of tensor files
    has_graph = True  # nodes with `next_functions` and `register_hook`

    def __init__(self, framework: Framework) -> None:
        self.framework = framework

    def unobserved(self) -> AbstractContextManager:
        """Around the recorder's own work on tensors."""
        return self.framework.no_grad()

    def unwrap(self, tensor: Any) -> Any:
        """The tensor that holds the values of a function transform's wrapper."""
        return tensor

    @abstractmethod
    def describe(self, tensor: Any) -> dict[str, Any]:
        """A tensor's entry, without statistics."""

    @abstractmethod
    def encode(self, value: Any) -> dict[str, Any] | None:
        """The entry of a dtype, a device or the like; None for any other value."""

    def has_values(self, tensor: Any) -> bool:
        """Whether a call could be replayed from a copy of the tensor."""
        return True

    @abstractmethod
    def copy(self, tensor: Any, to_host: bool) -> Any:
        """The present values, for `save`."""

    @abstractmethod
    def save(self, values: Any, path: str) -> None:
        """Takes a tensor, a copy or a NumPy array."""

    def share(self, tensor: Any, memory: SharedMemory) -> Lease:
        """Copies the present values of a tensor or a NumPy array."""
        array = tensor if isinstance(tensor, np.ndarray) else self.framework.to_numpy(tensor)
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
        return memory.put(flat.view(np.uint8).data, array.dtype.name)

    def shared_values(self, region: Region, shape: Sequence[int]) -> Any:
        """What `share` copied, for `save`."""
        return np.frombuffer(region.read(), region.dtype).reshape(shape)

    def reference(self, tensor: Any) -> Callable[[], Any] | None:
        """Stands in for a weak reference, for a tensor that must not have one."""
        return None

    def version(self, tensor: Any) -> Hashable | None:
        """Something that changes whenever the framework changes the tensor; None where there is nothing to rely on."""
        return None

    def seal(self, tensor: Any, may_wait: bool) -> Hashable | None:
        """A cheap digest of the memory of a tensor that has a version. None if that needs a wait for its device."""
        return None

    def checksum(self, tensor: Any) -> str | None:
        """What msprobe calls md5: a CRC-32 of the elements."""
        return f"{crc32(np.ascontiguousarray(self.framework.to_numpy(tensor)).tobytes()):08x}"

    def is_view(self, tensor: Any) -> bool:
        return False

    def same_elements(self, tensor: Any, other: Any) -> bool:
        """True only if both show the same memory, in whatever order."""
        return False

    @abstractmethod
    def records_gradients(self) -> bool: ...

    @abstractmethod
    def edges_before(self, inputs: Sequence[Any]) -> list[Any]:
        """What `edges_after` must know of the inputs, since the call may change them in place."""

    @abstractmethod
    def edges_after(
        self, inputs: Sequence[Any], before: list[Any], outputs: Sequence[Any]
    ) -> tuple[list[GradientEdge | None], list[GradientEdge | None], int]:
        """The edges of the inputs and of the outputs, and a sequence number below that of every node of the call."""

    @abstractmethod
    def node_key(self, node: Any) -> Hashable:
        """Equal for one node, for as long as a reference to it is held."""

    def may_overwrite_gradients(self, node: Any) -> bool:
        """Whether a node's incoming gradients must be read before it runs, with `register_prehook`."""
        return False

    def shared_cast(self, node: Any) -> GradientEdge | None:
        """If the node is a cast that several calls may share: the edge that it leads to."""
        return None


def newest(nodes: Iterable[Any]) -> int:
    """The highest sequence number, apart from those of leaves."""
    return max((number for node in nodes if (number := node._sequence_nr()) < LEAF_NUMBERS), default=-1)
