"""What the scorer is given, and what it knows of a finding."""

from dataclasses import dataclass

import torch

from bench_functions.api import Kind


@dataclass
class Expectation:
    """What an output should be, and what is known of the error that an honest kernel makes."""

    bench: torch.Tensor
    kind: Kind
    operands: tuple[torch.Tensor, ...] = ()  # what it scales with: the inputs, or for a gradient the incoming one
    control: torch.Tensor | None = None  # the reference at the dumped precision
    control_is_device: bool = False  # the same kernels made it, so it is believed only within fixed limits
    sensitivity: torch.Tensor | None = None  # how far each element moves for a relative change of the inputs
    hidden_terms: torch.Tensor | None = None  # the size of terms that cancel inside, where no input shows them
    steps: bool = False
    before: torch.Tensor | None = None  # the value that it updates
    terms: int = 1  # about how many are added up in each element
    product: bool = False  # of two matrices, and nothing else
    plain_sum: bool = False  # over one tensor, by one kernel with a wide accumulator
    has_constant: bool = True  # a scalar argument or a count may scale the whole result
    inputs: tuple[torch.Tensor, ...] = ()  # the call's own, also for a gradient


@dataclass
class Evidence:
    """An output that is over budget. The tensors have one shape."""

    tested: torch.Tensor  # in the device's dtype
    bench: torch.Tensor
    share: torch.Tensor  # float32: each error over its limit; above 1 is wrong, and infinite where none is allowed
    kind: Kind
    operands: tuple[torch.Tensor, ...]  # of any shape: the inputs, or for a gradient the incoming one
    inputs: tuple[torch.Tensor, ...] = ()
    before: torch.Tensor | None = None  # the value that it updates
    lean: str = ""  # the side to which its roundings lean, if they do
