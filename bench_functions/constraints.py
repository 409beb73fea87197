"""Factories of `Api.constrain`. Each keeps what is valid already, so the dumped range survives where it can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.api import Arguments
from bench_functions.arguments import DIM, INDEX, INPUT, OTHER, TARGET, Arg, is_integer, tensors, widened

Constraint = Callable[[Arguments, Generator], None]
Size = Callable[[Arguments], int]
_IGNORED_SHARE = 0.1  # of the class targets: about the padding of a batch of sentences
_CONDITION_NUMBER = 4  # keeps singular values apart, and costs a result only two bits


def all_of(*constraints: Constraint) -> Constraint:
    def constrain(arguments: Arguments, generator: Generator) -> None:
        for constraint in constraints:
            constraint(arguments, generator)

    return constrain


def rewrite(argument: Arg, change: Callable[[Tensor, Arguments, Generator], Tensor]) -> Constraint:
    """Overwrites each tensor in an argument with `change(tensor, arguments, generator)`."""

    def constrain(arguments: Arguments, generator: Generator) -> None:
        for tensor in tensors(argument(arguments)):
            if tensor.numel():
                tensor.detach().copy_(change(tensor.detach(), arguments, generator))

    return constrain


def mapped(argument: Arg, change: Callable[[Tensor], Tensor]) -> Constraint:
    return rewrite(argument, lambda tensor, *_: change(tensor))


# Values


def within(argument: Arg, low: float | None = None, high: float | None = None) -> Constraint:
    return mapped(argument, lambda tensor: tensor.clamp(low, high))


def probabilities(argument: Arg = INPUT) -> Constraint:
    return within(argument, 0, 1)


def non_negative(argument: Arg = INPUT) -> Constraint:
    return mapped(argument, lambda tensor: tensor.abs() if tensor.is_signed() else tensor)


def signs(argument: Arg) -> Constraint:
    """Labels that are 1 or -1."""
    return mapped(argument, lambda tensor: torch.where(tensor > 0, 1, -1))


def nonzero_divisor(divisor: Arg = OTHER) -> Constraint:
    """An integer divided by zero has no value; a float has."""
    return mapped(divisor, lambda tensor: tensor if tensor.is_floating_point() else tensor.masked_fill(tensor == 0, 1))


def ascending(argument: Arg = INPUT, sorter: Arg | None = None) -> Constraint:
    """Sorts along the last axis, or sets the argument that holds the sorting order where the call has one."""
    sort = mapped(argument, lambda tensor: tensor.sort().values)
    if sorter is None:
        return sort
    order = rewrite(sorter, lambda _, arguments, __: argument(arguments).argsort())
    return when(lambda arguments: sorter(arguments) is None, sort, order)


def normalised(argument: Arg, dim: int = -1, log: bool = False) -> Constraint:
    """Probabilities that add up to 1 along an axis, or their logarithms."""
    return mapped(argument, lambda tensor: (torch.log_softmax if log else torch.softmax)(tensor.double(), dim))


# Indices


def size_along(dim: Arg | int = DIM, of: Arg = INPUT) -> Size:
    """The length of an axis; with no axis, the number of elements."""

    def size(arguments: Arguments) -> int:
        tensor, axis = of(arguments), dim if isinstance(dim, int) else dim(arguments)
        return tensor.numel() if axis is None or tensor.ndim == 0 else tensor.shape[int(axis)]

    return size


def wrapped(index: Tensor, size: int, negative: bool = False) -> Tensor:
    """Moves indices that are out of range into it."""
    index = index.long()
    return torch.where((index >= (-size if negative else 0)) & (index < size), index, index % max(size, 1))


def distinct(index: Tensor, size: int, dim: int | None, generator: Generator) -> Tensor:
    """Indices below `size` with no repeat along `dim`, or anywhere when that is None. Too many are only wrapped."""
    lines = index.reshape(-1) if dim is None or index.ndim == 0 else index.movedim(dim, -1)
    count = lines.shape[-1]
    if count == 1 or count > size:
        return wrapped(index, size)
    # Sorted draws plus their ranks rise strictly, and need no permutation of the whole axis for each line.
    rising = torch.randint(size - count + 1, lines.shape, generator=generator).sort().values + torch.arange(count)
    chosen = rising[..., torch.randperm(count, generator=generator)]
    return chosen.reshape(index.shape) if dim is None or index.ndim == 0 else chosen.movedim(-1, dim)


def indices_in_range(index: Arg = INDEX, size: Size | None = None, negative: bool = False) -> Constraint:
    limit = size or size_along()
    return rewrite(index, lambda tensor, arguments, _: wrapped(tensor, limit(arguments), negative))


def with_padding(index: Arg) -> Constraint:
    """For an embedding: every eighth index is that of the padding row, if their range has it."""

    def change(tensor: Tensor, arguments: Arguments, _: Generator) -> Tensor:
        padding = arguments.get(2, "padding_idx")
        if padding is None or not tensor.min() <= padding <= tensor.max():
            return tensor
        return tensor.masked_fill(torch.arange(tensor.numel()).reshape(tensor.shape) % 8 == 1, padding)

    return rewrite(index, change)


def unique_indices(index: Arg = INDEX, size: Size | None = None, along: Arg | int | None = None) -> Constraint:
    """For writes that overwrite, where a repeated index leaves the winner open. `along` is for `scatter`."""
    limit = size or size_along()

    def change(tensor: Tensor, arguments: Arguments, generator: Generator) -> Tensor:
        return distinct(tensor, limit(arguments), along(arguments) if isinstance(along, Arg) else along, generator)

    return rewrite(index, change)


def class_targets(
    target: Arg = TARGET, scores: Callable[[Arguments], Tensor] = INPUT, ignore_index: Arg | None = None
) -> Constraint:
    """Class numbers, among which the ignored one keeps a share; or probabilities, where the target is floating."""

    def change(tensor: Tensor, arguments: Arguments, generator: Generator) -> Tensor:
        if tensor.is_floating_point():
            return tensor.clamp(0, 1)
        logits = scores(arguments)
        classes = logits.shape[min(1, logits.ndim - 1)] if logits.ndim else 1
        labels = wrapped(tensor, classes)
        ignored = ignore_index(arguments) if ignore_index else None
        if ignored is None or 0 <= ignored < classes or not (tensor == ignored).any():
            return labels
        drawn = torch.rand(tensor.shape, generator=generator) < _IGNORED_SHARE
        return labels.masked_fill((tensor == ignored) | drawn, ignored)

    return rewrite(target, change)


def with_count(mask: Tensor, count: int, generator: Generator) -> Tensor:
    """A mask of the same shape with that many true elements."""
    return (torch.randperm(mask.numel(), generator=generator) < count).reshape(mask.shape)


def mask_fits_source(mask: Arg, source: Arg, destination: Arg = INPUT) -> Constraint:
    """`masked_scatter` needs a source element for every true element of the broadcast mask."""

    def change(tensor: Tensor, arguments: Arguments, generator: Generator) -> Tensor:
        repeats = max(torch.broadcast_tensors(destination(arguments), tensor)[0].numel() // tensor.numel(), 1)
        room = source(arguments).numel() // repeats
        return tensor if tensor.count_nonzero() <= room else with_count(tensor, room, generator)

    return rewrite(mask, change)


def adds_up_to(argument: Arg, total: Callable[[Arguments], int | None]) -> Constraint:
    """Non-negative counts with a given sum."""

    def change(tensor: Tensor, arguments: Arguments, generator: Generator) -> Tensor:
        wanted = total(arguments)
        if wanted is None or tensor.sum() == wanted:
            return tensor.abs()
        owners = torch.randint(tensor.numel(), (wanted,), generator=generator)
        return owners.bincount(minlength=tensor.numel()).reshape(tensor.shape)

    return rewrite(argument, change)


# Matrices


def _matrices(argument: Arg, change: Callable[[Tensor], Tensor], square: bool = False) -> Constraint:
    def changed(tensor: Tensor) -> Tensor:
        if tensor.ndim < 2 or is_integer(tensor) or (square and tensor.shape[-1] != tensor.shape[-2]):
            return tensor
        return change(widened(tensor).nan_to_num(0, 1, -1))

    return mapped(argument, changed)


def _spectrum(matrix: Tensor) -> Tensor:
    """Evenly spaced values from the size of the largest element downwards."""
    largest = matrix.abs().amax((-2, -1)).unsqueeze(-1)
    shares = torch.linspace(1, 1 / _CONDITION_NUMBER, min(matrix.shape[-2:]), dtype=torch.float64)
    return torch.where(largest > 0, largest, 1) * shares


def well_conditioned(matrix: Arg = INPUT) -> Constraint:
    """Full rank, with singular values that are well apart: otherwise the problem, not the kernel, sets the error."""

    def change(tensor: Tensor) -> Tensor:
        left, _, right = torch.linalg.svd(tensor, full_matrices=False)
        return (left * _spectrum(tensor).unsqueeze(-2)) @ right

    return _matrices(matrix, change)


def positive_definite(matrix: Arg = INPUT) -> Constraint:
    def change(tensor: Tensor) -> Tensor:
        basis = torch.linalg.qr(tensor).Q
        product = (basis * _spectrum(tensor).unsqueeze(-2)) @ basis.mH
        return (product + product.mH) / 2

    return _matrices(matrix, change, square=True)


def dominant_diagonal(matrix: Arg = INPUT, upper: Arg | None = None) -> Constraint:
    """For triangular and packed LU factors. With `upper`, the other triangle is zero, as in a Cholesky factor."""

    def change(tensor: Tensor) -> Tensor:
        scale = _spectrum(tensor)
        small = tensor / (scale[..., :1, None].clamp(min=1) * max(tensor.shape[-2:]))
        return small.diagonal_scatter(scale.to(small.dtype), 0, -2, -1)

    dominant = _matrices(matrix, change)
    if upper is None:
        return dominant
    return all_of(dominant, rewrite(matrix, lambda x, arguments, _: x.triu() if upper(arguments) else x.tril()))


def pivots(argument: Arg) -> Constraint:
    """LAPACK's row swaps: counted from 1, and never with an earlier row."""

    def change(tensor: Tensor) -> Tensor:
        count = tensor.shape[-1]
        return torch.maximum(tensor.clamp(max=count), torch.arange(1, count + 1))

    return mapped(argument, change)


def when(
    applies: Callable[[Arguments], Any], constraint: Constraint, otherwise: Constraint | None = None
) -> Constraint:
    def constrain(arguments: Arguments, generator: Generator) -> None:
        if chosen := constraint if applies(arguments) else otherwise:
            chosen(arguments, generator)

    return constrain
