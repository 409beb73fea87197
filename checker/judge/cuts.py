"""Cuts a large call into blocks that can be computed alone: rows of a softmax, or some outputs of a layer.

An operator's traits say whether it may be cut. Along which axes depends on arguments that each framework spells in
its own way, so the reference is asked: a cut holds if a thin sample gives the same results whole and in two pieces.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from bench_functions.api import Arguments, Function, Kind, Recorded
from bench_functions.arguments import TARGET, Arg
from bench_functions.traits import Trait, has_trait
from bench_functions.trees import leaves
from checker.devices.base import writes_arguments
from checker.judge.bench import raise_dtype
from checker.judge.trial import Trial
from checker.scoring.blocks import SHORTEST_ROW, peak

# The allocator hands out a block's memory again and again, where a whole tensor's must be fetched from the system.
BLOCK_ELEMENTS = 2**21
_MOST_TENSORS, _MOST_TRIES = 4, 16
_SAMPLE = (slice(0, 2), slice(2, 5))  # no piece is one thick, which would broadcast
_SAMPLED = _SAMPLE[-1].stop
_SAME = 1e-9  # of the results' peak, in float64
_CLASS_WEIGHTS = Arg(2, "weight")

Axis = int | None


@dataclass(frozen=True)
class Cut:
    length: int  # of each axis that is cut
    thickness: int  # of a block, at least
    axes: Sequence[Axis]  # per tensor among the arguments. None: every block gets it whole, and adds to its gradient
    output_axes: Sequence[Axis] = ()  # None: every block adds to it
    summand: Function | None = None  # a block's reference, where that is not the call's

    @property
    def blocks(self) -> list[slice]:
        count = max(1, self.length // self.thickness)
        return [slice(n * self.length // count, (n + 1) * self.length // count) for n in range(count)]

    def of_tensors(self, tensors: Sequence[torch.Tensor], block: slice) -> list[torch.Tensor]:
        return [part_of(tensor, axis, block) for tensor, axis in zip(tensors, self.axes, strict=True)]

    def of_trial(self, trial: Trial, block: slice) -> Trial:
        """The same API on one block of the tensors."""
        whole = [torch.empty(output.shape, dtype=output.dtype, device="meta") for output in trial.recorded]
        outputs, slots = (
            [None if y is None else part_of(y, axis, block) for y, axis in zip(values, self.output_axes, strict=True)]
            for values in (whole, trial.incoming(whole))
        )
        return replace(
            trial,
            arguments=trial.arguments.with_tensors(self.of_tensors(trial.arguments.tensors, block)),
            recorded=[Recorded(tuple(y.shape), y.dtype) for y in outputs if y is not None],
            slots=slots if trial.slots else [],
        )


def part_of(tensor: torch.Tensor, axis: Axis, block: slice) -> torch.Tensor:
    return tensor if axis is None else tensor.narrow(axis, block.start, block.stop - block.start)


def largest_tensor(trial: Trial) -> int:
    shapes = [x.shape for x in trial.arguments.tensors] + [y.shape for y in trial.recorded]
    return max(map(math.prod, shapes), default=0)


def find_cut(trial: Trial) -> Cut | None:
    api, arguments = trial.api, trial.arguments
    plain = not (api.canonical or api.reads_layout or api.data_shaped or writes_arguments(api, arguments))
    plain &= api.kind not in (Kind.RANKING, Kind.RANDOM, Kind.SHAPE_ONLY) and api.gradient is not Kind.RANKING
    if not (plain and trial.recorded and has_trait(trial.name, Trait.SEPARABLE)):
        return None
    if len(arguments.tensors) > _MOST_TENSORS:
        return None
    for cut in itertools.islice(_candidates(trial), _MOST_TRIES):
        with suppress(Exception):  # the reference refuses the shapes of most wrong cuts
            if confirmed := _confirmed(trial, cut):
                return confirmed
    return None


def _candidates(trial: Trial) -> Iterator[Cut]:
    """First those that leave least whole, then those with thin blocks, then those along leading axes."""
    tensors, largest = trial.arguments.tensors, largest_tensor(trial)
    ranked = []
    for length in {size for tensor in tensors for size in tensor.shape if size >= 2 * SHORTEST_ROW}:
        choices = ([None, *(axis for axis, size in enumerate(x.shape) if size == length)] for x in tensors)
        for axes in itertools.product(*choices):
            whole = sum(x.numel() for x, axis in zip(tensors, axes, strict=True) if axis is None)
            cut_axes = [axis for axis in axes if axis is not None]
            if cut_axes and 2 * whole <= largest:
                # What stays whole is worked on again for each block, so a block is at least as large.
                thickness = math.ceil(max(BLOCK_ELEMENTS, whole) * length / largest)
                cut = Cut(length, max(thickness, SHORTEST_ROW), axes)
                ranked.append(((whole, cut.thickness / thickness, cut_axes), cut))
    return (cut for _, cut in sorted(ranked, key=lambda pair: pair[0]))


def _confirmed(trial: Trial, cut: Cut) -> Cut | None:
    reference, is_loss = trial.api.reference, _is_reduced_loss(trial)
    picks = _counted(trial.arguments).reshape(cut.length, -1).sum(1).topk(_SAMPLED).indices if is_loss else None
    sample = _sample(trial.arguments, cut, torch.arange(_SAMPLED) if picks is None else picks)
    whole = leaves(reference(*sample.args, **sample.kwargs))
    axes = [_axis_of(y, recorded, cut.length) for y, recorded in zip(whole, trial.recorded, strict=True)]
    if None in axes and not is_loss:
        return None
    of_piece = _summand(reference, sample) if is_loss else reference
    calls = (sample.with_tensors(cut.of_tensors(sample.tensors, piece)) for piece in _SAMPLE)
    pieces = [leaves(of_piece(*call.args, **call.kwargs)) for call in calls]
    for result, axis, *parts in zip(whole, axes, *pieces, strict=True):
        joined = torch.stack(parts).sum(0) if axis is None else torch.cat(parts, axis)
        if joined.shape != result.shape or not torch.allclose(joined, result, 0, _SAME * peak(result)):
            return None
    return replace(cut, output_axes=axes, summand=_summand(reference, trial.arguments) if is_loss else None)


def _sample(arguments: Arguments, cut: Cut, picks: torch.Tensor) -> Arguments:
    """With values that every operator takes, since real ones such as zeros could hide what the pieces share."""
    random, tensors = torch.Generator().manual_seed(0), []
    for tensor, axis in zip(arguments.tensors, cut.axes, strict=True):
        tensor = tensor if axis is None else torch.cat([tensor.narrow(axis, at, 1) for at in picks.tolist()], axis)
        if tensor.is_floating_point():
            tensor = _drawn(tensor.shape, random)
        tensors.append(tensor)
    return arguments.with_tensors(tensors, lambda x: raise_dtype(x, torch.float64) if isinstance(x, torch.dtype) else x)


def _drawn(shape: torch.Size, random: torch.Generator) -> torch.Tensor:
    period = torch.empty(min(shape.numel(), 10007), dtype=torch.float64).uniform_(0.25, 0.75, generator=random)
    return period.repeat(math.ceil(shape.numel() / max(len(period), 1)))[: shape.numel()].reshape(shape)


def _axis_of(sampled: torch.Tensor, recorded: Recorded, length: int) -> Axis:
    sizes = list(zip(sampled.shape, recorded.shape, strict=True))
    others = [pair for pair in sizes if pair[0] != pair[1]]
    return sizes.index(others[0]) if others == [(_SAMPLED, length)] else None


def _is_reduced_loss(trial: Trial) -> bool:
    return has_trait(trial.name, Trait.CLASS_LOSS) and [output.shape for output in trial.recorded] == [()]


def _counted(arguments: Arguments) -> torch.Tensor:
    """What each target adds to the divisor of a mean."""
    target, weights = TARGET(arguments), _CLASS_WEIGHTS(arguments)
    if target.is_floating_point():  # the probabilities of the classes
        return torch.ones(target.select(1, 0).shape, dtype=torch.float64)
    given = (value for value in arguments.args if type(value) is int)
    kept = target != arguments.kwargs.get("ignore_index", next(given, -100))
    return kept.double() if weights is None else weights.double()[target.long() * kept] * kept


def _summand(loss: Function, whole: Arguments) -> Function:
    """The loss on a block of rows, such that the blocks add up to the loss on all of them."""
    position = next((at for at, value in enumerate(whole.args) if isinstance(value, str)), None)
    reduction = Arg(position, "reduction", default="mean")
    divisor = _counted(whole).sum().item() if reduction(whole) == "mean" else 1.0

    def summand(*args: Any, **kwargs: Any) -> torch.Tensor:
        reduction.set(call := Arguments(list(args), kwargs), "sum")
        return loss(*call.args, **call.kwargs) / divisor

    return summand
