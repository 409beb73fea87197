import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench_functions import constraints
from bench_functions.api import Arguments
from bench_functions.catalogue import lookup

TIED = torch.tensor([5.0, 1.0, 5.0, 3.0])


def same(name, arguments, left, right):
    forms = [lookup("pytorch", name).canonical(arguments, [torch.as_tensor(x) for x in side]) for side in (left, right)]
    return all(torch.allclose(a, b, atol=1e-5, equal_nan=True) for a, b in zip(*forms, strict=True))


@pytest.mark.parametrize(
    ("indices", "right"), [([2, 0], True), ([0, 0], False), ([0, 3], False), ([0, 9], False), ([0, -2], False)]
)
@pytest.mark.parametrize("source", [TIED, TIED.int()])
def test_topk_takes_any_order_of_ties_but_no_repeat(source, indices, right):
    assert same("Torch.topk", Arguments([source, 2]), [[5, 5], [0, 2]], [[5, 5], indices]) == right


def test_an_index_out_of_range_does_not_pass_for_a_nan():
    assert not same("Torch.argmax", Arguments([torch.tensor([1.0, torch.nan])]), [1], [7])


def test_a_stable_sort_fixes_its_indices():
    assert same("Torch.argsort", Arguments([TIED]), [[1, 3, 0, 2]], [[1, 3, 2, 0]])
    assert not same("Torch.argsort", Arguments([TIED], {"stable": True}), [[1, 3, 0, 2]], [[1, 3, 2, 0]])


def test_only_an_unsorted_topk_may_come_in_any_order():
    sides = [[5, 5, 3], [0, 2, 3]], [[3, 5, 5], [3, 2, 0]]
    assert same("Torch.topk", Arguments([TIED, 3], {"sorted": False}), *sides)
    assert not same("Torch.topk", Arguments([TIED, 3]), *sides)


def test_a_running_maximum_cannot_point_ahead():
    values = [5, 5, 5, 5]
    assert same("Torch.cummax", Arguments([TIED, 0]), [values, [0, 0, 2, 2]], [values, [0, 0, 0, 0]])
    assert not same("Torch.cummax", Arguments([TIED, 0]), [values, [0, 0, 2, 2]], [values, [2, 2, 2, 2]])


def test_either_write_to_a_repeated_index_may_win():
    call = Arguments([torch.zeros(3), 0, torch.tensor([0, 0, 2]), torch.tensor([1.0, 2.0, 3.0])])
    assert same("Torch.scatter", call, [[1, 0, 3]], [[2, 0, 3]])
    assert not same("Torch.scatter", call, [[1, 0, 3]], [[1, 0, 2]])


def test_factors_may_differ_in_sign_only_together():
    matrix = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    u, s, v = torch.svd(matrix)
    q, r = torch.linalg.qr(matrix)
    assert same("Torch.svd", Arguments([matrix]), [u, s, v], [-u, s, -v])
    assert not same("Torch.svd", Arguments([matrix]), [u, s, v], [-u, s, v])
    assert same("Torch.qr", Arguments([matrix]), [q, r], [-q, -r])
    assert not same("Torch.qr", Arguments([matrix]), [q, r], [q, -r])


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 4), st.data())
def test_distinct_indices_are_in_range_and_never_repeat(shape, spare, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    size = shape[dim] + spare
    index = constraints.distinct(torch.full(shape, 99), size, dim, torch.Generator())
    assert list(index.shape) == shape and index.min() >= 0 and index.max() < size
    assert (index.sort(dim).values.diff(dim=dim) > 0).all()
