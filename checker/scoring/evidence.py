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
    steps: bool = False


@dataclass
class Evidence:
    """An output that is over budget. The tensors have one shape."""

    tested: torch.Tensor  # in the device's dtype
    bench: torch.Tensor
    share: torch.Tensor  # float32: each error over its limit; above 1 is wrong, and infinite where none is allowed
    kind: Kind
    operands: tuple[torch.Tensor, ...]  # of any shape: the inputs, or for a gradient the incoming one
