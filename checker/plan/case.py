"""The unit of work that a worker is sent. It holds specs and paths, never tensors."""

import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from bench_functions.traits import Trait, has_trait
from checker.dump.dtypes import ITEM_SIZES
from checker.dump.files import tensor_stamps
from checker.dump.model import Call, CompositeKind, TensorSpec, Value, tensor_specs
from checker.dump.shared_memory import Region
from checker.plan.collectives import Exchange

_SMALL_COST = 1e6
# A tensor of so many elements takes a GiB in float64, and a closer look holds several such.
HUGE_ELEMENTS = 2**27
_MEMORY_OF_BLOCKS = 2**29
_REGISTRABLE = (CompositeKind.FUNCTION, CompositeKind.NAMED)


@dataclass(slots=True)
class Case:
    name: str  # of the row that stands in for the others
    call: Call  # the first of the merged calls, at the widest range among them
    framework: str  # the dump's
    folder: Path  # the dump's
    seed: int
    replay: bool  # False: the recorded outputs are judged
    all_real: bool = False  # a tensor without a file is missing, and is not synthesised
    exchange: Exchange | None = None  # of a collective: the other ranks' records
    calls: int = 1  # that were merged into it
    # Each input at the narrowest range among them, where that differs enough from the widest to be tried too.
    narrowest: list[TensorSpec] | None = None
    regions: dict[str, Region] | None = None  # by their names: the tensors that are in memory, and not in files
    in_blocks: bool = False  # its results are scored block by block, and the bench never holds them whole
    note: str = ""  # how it differs from the dumped call

    @property
    def is_huge(self) -> bool:
        """And of an operator that can be judged within little more than its tensors' own memory."""
        call = self.call
        largest = max(_sizes((call.args, call.kwargs, call.outputs)), default=0)
        return largest >= HUGE_ELEMENTS and (has_trait(call.api, Trait.SEPARABLE) or has_trait(call.api, Trait.VIEW))

    @property
    def has_backward(self) -> bool:
        return self.call.grad_outputs is not None or self.call.backward_problem is not None

    @property
    def has_operator(self) -> bool:
        """Whether one function may stand for the call, if only a user's reference."""
        composite = self.call.composite
        return composite is None or (composite.kind in _REGISTRABLE and bool(composite.forward.gap))

    @property
    def recorded_device(self) -> str | None:
        """Its kind. Few dumps say."""
        return next((spec.device.partition(":")[0] for spec in tensor_specs(self.call.outputs) if spec.device), None)

    def stamp(self) -> int:
        """Changes when one of its tensor files does."""
        call = self.call
        values = (call.args, call.kwargs, call.outputs, call.grad_outputs, call.grad_inputs, call.leaf_gradients)
        stamps = tensor_stamps(self.folder, tensor_specs(values))
        for sender in self.exchange.senders if self.exchange else ():
            stamps += tensor_stamps(sender.folder, sender.sent)
        return zlib.crc32(repr((self.name, stamps)).encode())

    @property
    def is_small(self) -> bool:
        """Its time is that of Python, not of its kernels."""
        return self.cost < _SMALL_COST

    @property
    def memory(self) -> int:
        """An estimate in bytes: the tensors on the device, the bench and the control, and their gradients."""
        call = self.call
        copies = len(self.exchange.senders) if self.exchange else 1 if call.grad_outputs is None else 2
        specs = tensor_specs((call.args, call.kwargs, call.outputs))
        sizes = [(math.prod(spec.shape), ITEM_SIZES.get(spec.dtype, 8)) for spec in specs]
        if self.in_blocks:
            return copies * sum(count * item for count, item in sizes) + _MEMORY_OF_BLOCKS
        return copies * sum(count * (3 * item + 8) for count, item in sizes)

    @property
    def cost(self) -> float:
        """A rough measure of time. A product of matrices is the root of the product of its three sizes."""
        inputs, outputs = _sizes((self.call.args, self.call.kwargs)), _sizes(self.call.outputs)
        cost = float(sum(inputs) + sum(outputs))
        if len(inputs) > 1 and outputs and outputs[0] not in inputs[:1]:
            cost += math.sqrt(float(inputs[0]) * inputs[1] * outputs[0]) / 500
        return cost if self.call.grad_outputs is None else 3 * cost


@dataclass(slots=True)
class LikeCalls:
    """Calls that differ only in their tensors' values."""

    framework: str
    calls: list[Call] = field(default_factory=list)
    specs: list[TensorSpec] = field(default_factory=list)  # every tensor of the first call, then of the next


def _sizes(value: Value) -> list[int]:
    return sorted((min(math.prod(spec.shape), 2**62) for spec in tensor_specs(value)), reverse=True)
