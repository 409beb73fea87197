"""The form of a catalogue row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import torch

from bench_functions.guesses import Guess
from bench_functions.trees import leaves_of, map_leaves

Function = Callable[..., Any]


class Kind(Enum):
    """How an output is judged."""

    EXACT = "exact"
    POINTWISE = "pointwise"
    ROWWISE = "row-wise"
    SUMMING = "summing"
    RANKING = "ranking"
    RANDOM = "random"
    SHAPE_ONLY = "shape only"


class Unsupported(Exception):
    """Raised by a row's functions for a call that they cannot express; its text is the reason of the SKIP."""


@dataclass
class Arguments:
    """A call's arguments as torch objects on the CPU. Dumped lists and tuples are both tuples."""

    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def get(self, position: int | None, *names: str, default: Any = None) -> Any:
        """An argument given by position or under any of its names."""
        if position is not None and position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def set(self, value: Any, position: int | None, *names: str) -> None:
        """Replace an argument where it was given, or add it under its first name."""
        if position is not None and position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[next((name for name in names if name in self.kwargs), names[0])] = value

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Depth first."""
        return leaves_of(torch.Tensor, (self.args, self.kwargs))

    def with_tensors(self, tensors: Sequence[Any], other: Callable[[Any], Any] = lambda x: x) -> "Arguments":
        """A copy with these in place of its tensors, and `other` applied to every other leaf."""
        supply = iter(tensors)

        def convert(leaf: Any) -> Any:
            return next(supply) if isinstance(leaf, torch.Tensor) else other(leaf)

        return Arguments(*map_leaves(convert, (self.args, self.kwargs)))


class Recorded(NamedTuple):
    """What the dump says of one output tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: torch.Tensor | None = None  # where the recorded output is what is judged


@dataclass
class Reading:
    """One way to complete a call whose record lacks something.

    `Api.restore` gives the known call as one reading; or alternatives, which are documented meanings of the same
    arguments; or guesses at what the dump lost. Their order changes no verdict.
    """

    arguments: Arguments
    note: str = ""  # shown in the row. Every guess has one, and every alternative but the usual meaning.
    guess: Guess | None = None
    api: "Api | None" = None  # where one dumped name stands for several functions
    unlikely: bool = False  # an output that fits only this reading is a warning
    cpu_only: bool = False  # a quirk of the CPU's kernel, which must not excuse an NPU's
    npu_only: bool = False  # a documented trait of the NPU's, which must not excuse another device
    replay_only: bool = False  # it fixes what the recorded call drew at random, so their values cannot be compared


@dataclass
class Draw:
    """One call of a random API on the device, with everything in its dumped dtype."""

    arguments: Arguments
    outputs: Sequence[Any]  # flat
    grad_outputs: Sequence[torch.Tensor | None] = ()  # one per output
    gradients: Sequence[torch.Tensor | None] = ()  # one per tensor among the arguments, depth first


@dataclass(frozen=True)
class Randomness:
    """The tests of a random API. Each returns what is wrong in a sentence, or None."""

    forward: Callable[[Draw], str | None]
    backward: Callable[[Draw], str | None] | None = None
    applies: Callable[[Arguments], bool] = lambda _: True  # where it does not, the row's kind decides


@dataclass(frozen=True)
class Api:
    """One API. The checker raises the precision, takes gradients by autograd and flattens the outputs.

    `reference` has the dumped API's signature and returns its outputs in the same order. It computes in the dtype
    and on the device of its inputs. A Primitive's attributes are its keyword arguments. Outputs that are not
    floating point are always judged as exact.
    """

    reference: Callable[..., Any]
    kind: Kind
    # Of the gradients. None: as `kind`, but summing for an argument with fewer elements than the outputs.
    gradient: Kind | None = None
    # Makes synthesised arguments valid, in place: indices in range, a positive-definite matrix, a causal mask.
    constrain: Callable[[Arguments, torch.Generator], None] | None = None
    # Completes a call from its recorded output tensors.
    restore: Callable[[Arguments, Sequence[Recorded]], Iterable[Reading]] | None = None
    # Maps the flat outputs of either side to a form that is unique: indices to the values that they point at,
    # factors to their product. It may drop an output that has no defined value by putting None in its place.
    canonical: Callable[[Arguments, list[Any]], list[Any]] | None = None
    randomness: Randomness | None = None
    # An honest half-precision kernel works in float32 and rounds once, so the control does too.
    composite: bool = False
    # The result or its gradient jumps (floor_divide, threshold), so a rounding can move an element across a step.
    steps: bool = False
    # Its reference also rounds as other honest kernels do, where `rounding.ROUNDS_EARLY` is set.
    two_controls: bool = False
    # An output is one of its inputs plus an update, which is judged however small it is beside that input.
    updates: bool = False
    # A loss on logits. Where a class is nearly certain, it and its gradient are differences of terms near 1.
    saturates: bool = False
    # Autocast runs it in half precision (matmul, convolution, attention).
    autocast: bool = False
    # It may write to its arguments. If it returns None, its first argument is judged.
    mutates: bool = False
    # Per output of such a row: the argument whose new values it is, picked as an `Arg` does. None: the first output
    # is the first argument, unless the reference writes to arguments itself. See also `written.WRITTEN`.
    stored_in: tuple[Callable[[Arguments], Any] | None, ...] | None = None
    # The output's shape depends on the input's values (nonzero, unique).
    data_shaped: bool = False
    # Where the device finds the function, when not under its dumped name: a full dotted path, or the function.
    path: str | Callable[..., Any] | None = None
    # The outputs that are saved statistics, whose dtype and shape differ between devices. Their values are judged.
    statistics: tuple[int, ...] = ()
    # Devices differ in the width of its integer outputs.
    any_integer_width: bool = False
    # The result is meant to depend on how the input lies in memory (as_strided), so no probe changes that.
    reads_layout: bool = False
    # Its kernels take contiguous tensors only, as those of optimizers do, so no probe gives it others.
    contiguous_only: bool = False
    # The arguments that must stay in the host's memory, such as sequence lengths. Each is picked as an `Arg` does.
    on_host: tuple[Callable[[Arguments], Any], ...] = ()
    # The weights that its kernel takes only in Ascend's NZ format, which msprobe does not record. Picked likewise.
    in_nz: tuple[Callable[[Arguments], Any], ...] = ()
    # Changing the dtype is its own work, so its output's dtype shows no mixed precision.
    casts: bool = False

    def readings(self, arguments: Arguments, recorded: Sequence[Recorded]) -> Iterable[Reading]:
        return self.restore(arguments, recorded) if self.restore else [Reading(arguments)]

    def derive(self, reference: Function | None = None, **facts: Any) -> "Api":
        """This row with another reference or other facts. A reading's row follows in each that it shared with it."""
        if reference:
            facts["reference"] = reference

        def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> Iterator[Reading]:
            for reading in self.readings(arguments, recorded):
                if row := reading.api:
                    shared = {name: new for name, new in facts.items() if getattr(row, name) == getattr(self, name)}
                    reading = replace(reading, api=replace(row, **shared))
                yield reading

        changes: dict[str, Any] = {"restore": restore, **facts} if self.restore else facts
        return Api(**vars(self) | changes)  # twice as fast as `replace`, and every run derives a thousand rows


Table = dict[str, Api]  # by dumped name, such as Mint.add; inside a package by bare name
