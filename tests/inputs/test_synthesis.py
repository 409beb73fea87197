import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checker.dump.model import TensorSpec
from checker.inputs.layouts import transposed, with_strides_like
from checker.inputs.synthesis import synthesise

INF = math.inf
SHAPES = st.lists(st.integers(1, 9), max_size=4).map(tuple)


def spec_of(tensor, dtype="float32"):
    wide = tensor.double()
    statistics = (wide.min(), wide.max(), wide.mean(), wide.norm())
    return TensorSpec(dtype, tuple(tensor.shape), *(value.item() for value in statistics))


@given(SHAPES, st.sampled_from(["float16", "bfloat16", "float32", "float64"]), st.integers(-4, 4), st.integers(0, 99))
def test_the_extremes_are_hit_and_never_passed(shape, dtype, exponent, seed):
    original = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent).to(
        vars(torch)[dtype]
    )
    made = synthesise(spec_of(original, dtype), (seed,))
    assert (made.shape, made.dtype) == (original.shape, original.dtype)
    assert (made.min(), made.max()) == (original.min(), original.max())


@pytest.mark.parametrize("count", [4096, 300_000])
@pytest.mark.parametrize("shaping", [lambda x: x, lambda x: x * 0.01 + 5, torch.relu, torch.exp, torch.sign])
def test_mean_and_norm_are_matched(shaping, count):
    original = shaping(torch.randn(count, generator=torch.Generator().manual_seed(0)))
    made = synthesise(spec_of(original), (1,))
    assert made.norm() == pytest.approx(original.norm().item(), rel=0.05)
    assert made.mean() == pytest.approx(original.mean().item(), abs=0.05 * original.std().item())


@given(st.sampled_from(["int8", "uint8", "int32", "int64"]), st.integers(0, 100), st.integers(0, 27))
def test_integers_stay_in_range(dtype, low, span):
    made = synthesise(TensorSpec(dtype, (50,), float(low), float(low + span)), (0,))
    assert (made.min(), made.max()) == (low, low + span)


@pytest.mark.parametrize("shape", [(9,), (4, 4), (2, 3, 5, 7), (7, 5), (2, 1, 6)])
@pytest.mark.parametrize("fill", [-INF, torch.finfo(torch.float32).min])
def test_a_mask_holds_two_values_and_every_row_keeps_an_element(shape, fill):
    mask = synthesise(TensorSpec("float32", shape, fill, 0.0, -INF, INF), (0,))
    assert set(mask.unique().tolist()) == {fill, 0.0}
    assert (mask.amax(-1) == 0).all()


def test_a_nan_does_not_swamp_the_tensor():
    made = synthesise(TensorSpec("float32", (100,), math.nan, math.nan, finite_range=(2.0, 3.0)), (0,))
    assert made.isnan().sum() == 1
    assert (made[made.isfinite()].min(), made[made.isfinite()].max()) == (2, 3)


def test_operands_with_equal_statistics_differ_and_repeat():
    spec = TensorSpec("float32", (64,), -1.0, 1.0)
    assert torch.equal(synthesise(spec, (5, 0)), synthesise(spec, (5, 0)))
    assert not torch.equal(synthesise(spec, (5, 0)), synthesise(spec, (5, 1)))


@given(SHAPES)
def test_another_layout_keeps_the_values(shape):
    tensor = torch.arange(math.prod(shape)).reshape(shape).float()
    other = transposed(tensor)
    assert torch.equal(other, tensor)
    assert other.is_contiguous() == (tensor.numel() < 2)
    assert with_strides_like(tensor, other.stride()).is_contiguous() == other.is_contiguous()
