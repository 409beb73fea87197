"""Holds each reference against a second formulation, on valid calls and on calls made from statistics."""

import pytest
import torch

from bench_functions.ascend.table import TABLE
from bench_functions.catalogue import lookup
from bench_functions.primitives import ascend
from bench_functions.trees import leaves
from bench_functions.written import WRITTEN
from tests.operators.calls import all_calls, framework_of
from tests.operators.formulas import FORMULAS


def widened(arguments):
    """A copy in float64."""
    tensors = [x.double() if x.is_floating_point() else x for x in arguments.tensors]
    return arguments.with_tensors([x.clone(memory_format=torch.contiguous_format) for x in tensors])


def test_every_row_has_a_formula():
    assert {*TABLE, *(f"Primitive.{name}" for name in ascend.TABLE)} == FORMULAS.keys() <= all_calls().keys()


def test_what_updates_its_arguments_says_so_in_its_row():
    assert all(lookup(framework_of(name), name).mutates for name in WRITTEN)


@pytest.mark.parametrize(("name", "number"), [(name, at) for name in FORMULAS for at in range(len(all_calls()[name]))])
def test_the_reference_agrees_with_the_formula(name, number):
    call, row = all_calls()[name][number], lookup(framework_of(name), name)
    row = next(iter(row.readings(call, []))).api or row
    given, own = widened(call), widened(call)
    ours, theirs = leaves(row.reference(*given.args, **given.kwargs)), leaves(FORMULAS[name](*own.args, **own.kwargs))
    assert all(map(torch.equal, given.tensors, widened(call).tensors)), "the reference changed its arguments"
    theirs = [y if stated is None else stated.to(y.dtype) for y, stated in zip(ours, theirs, strict=True)]
    if row.canonical:
        ours, theirs = row.canonical(given, ours), row.canonical(given, theirs)
    for y, stated in zip(ours, theirs, strict=True):
        rounded = y is not None and y.is_floating_point() and y.dtype.itemsize == 2
        torch.testing.assert_close(y, stated, rtol=0.01 if rounded else 1e-6, atol=1e-6)
