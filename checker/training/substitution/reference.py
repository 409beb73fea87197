"""Runs a row's reference on a live call's arguments, and tells its results from what it wrote to them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from bench_functions.api import Api, Arguments, Reading, Recorded, Unsupported
from bench_functions.trees import leaves, leaves_of
from bench_functions.written import WRITTEN, without_written, written_arguments
from checker.devices.base import writes_arguments
from checker.judge.bench import UNROUNDED_KINDS, default_dtype, precision_above, raise_dtype, with_dtypes_raised
from checker.judge.mixed_precision import implicit_cast
from checker.scoring.blocks import identical
from checker.scoring.precision import is_inexact


@dataclass
class Computed:
    results: list[Any]  # flat. An argument that was written to and is returned is that argument itself.
    structure: TreeSpec
    written: list[tuple[torch.Tensor, torch.Tensor]]  # an argument, and its new values
    is_view: bool = False  # a result shows the memory of an argument

    def nested(self, results: Sequence[Any]) -> Any:
        return tree_unflatten(list(results), self.structure)


def usual_reading(row: Api, arguments: Arguments, recorded: Sequence[Recorded]) -> Reading:
    """The documented meaning of the call. A live call has lost nothing, so it needs no guess."""
    readings = (one for one in row.readings(arguments.with_tensors(arguments.tensors), recorded) if not one.cpu_only)
    reading = min(readings, key=lambda one: (one.guess.rank if one.guess else -1, bool(one.note)), default=None)
    if reading is None or (reading.guess and reading.arguments.kwargs.keys() != arguments.kwargs.keys()):
        raise Unsupported("the reference would have to guess an attribute")
    return reading


def compute(
    framework: str, name: str, row: Api, arguments: Arguments, recorded: Sequence[Recorded], raised: bool
) -> Computed:
    """At the bench's precision if `raised`, and otherwise in the call's own dtypes. The arguments stay as they are."""
    reading = usual_reading(row, arguments, recorded)
    row, call = reading.api or row, reading.arguments
    cast = implicit_cast(framework, name, row, call, recorded)
    precision = _precision(row, call, recorded) if raised else None
    writes = writes_arguments(row, call)

    def prepared(tensor: torch.Tensor) -> torch.Tensor:
        if cast and cast.certain and tensor.is_floating_point():
            tensor = tensor.to(cast.dtype)
        return tensor.to(raise_dtype(tensor.dtype, precision), copy=writes)

    originals = {id(tensor): tensor for tensor in call.tensors}
    working = {key: prepared(tensor) for key, tensor in originals.items()}
    layouts = {key: (tensor.shape, tensor.stride()) for key, tensor in working.items()}
    given = with_dtypes_raised(call, [working[id(tensor)] for tensor in call.tensors], precision)
    # The default dtype is the whole process's, so it is changed only for a call that has no other.
    with nullcontext() if any(map(is_inexact, call.tensors)) else default_dtype(precision):
        result = row.reference(*given.args, **given.kwargs)
    if result is NotImplemented:
        raise Unsupported("its other operand is of a type that computes the result itself")
    results, structure = tree_flatten(result)
    if not writes:
        memory = {_memory(tensor) for tensor in working.values() if tensor.numel()}
        return Computed(results, structure, [], any(torch.is_tensor(y) and _memory(y) in memory for y in results))

    if any(layouts[key] != (x.shape, x.stride()) and originals[key].numel() for key, x in working.items()):
        raise Unsupported("it changes the shape or the strides of its input")
    # Kernels that keep running statistics do not count their writes in the version.
    values = {key: x for key, x in working.items() if x._version or not identical([x], [prepared(originals[key])])}
    stored = list(zip((pick and pick(call) for pick in row.stored_in or ()), results, strict=False))
    if name in WRITTEN:
        targets = leaves(written_arguments(name, call.args, call.kwargs))
        stored += zip(targets, leaves(result)[-len(targets) :], strict=True)
        results, structure = tree_flatten(without_written(name, result))
    elif call.kwargs.get("out") is not None:
        stored = list(zip(leaves(call.kwargs["out"]), results, strict=False))
    elif row.stored_in is None and not values:
        stored = [(call.tensors[0], results[0])]
    values |= {id(target): new for target, new in stored if torch.is_tensor(target) and torch.is_tensor(new)}
    if any(new.shape != originals[key].shape and originals[key].numel() for key, new in values.items()):
        raise Unsupported("its result has another shape than the argument that it is written to")
    stands_for = {id(new): originals[key] for key, new in values.items()}
    results = [stands_for.get(id(result), result) for result in results]
    return Computed(results, structure, [(originals[key], new) for key, new in values.items()])


def _memory(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else None


def _precision(row: Api, call: Arguments, recorded: Sequence[Recorded]) -> torch.dtype | None:
    """An exact operator's gradient may still be a sum."""
    if row.kind in UNROUNDED_KINDS and not any(tensor.requires_grad for tensor in call.tensors):
        return None
    named = leaves_of(torch.dtype, (call.args, call.kwargs))
    return precision_above({*named, *(x.dtype for x in call.tensors), *(y.dtype for y in recorded)})
