import math
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from checker.errors import OptionError
from checker.frameworks import framework_of, named
from checker.training.hooks import Hook
from checker.training.patches import Patches
from checker.training.sites import call_site

ms.runtime.launch_blocking()


def on_mindspore_device(array, zeros):
    with mock.patch("mindspore.mint.stack", ms.ops.stack):  # mint's has no CPU kernel
        return named("mindspore")._on_device(ms.Tensor(array), zeros)


# The accelerators' arithmetic runs here on the CPU.
ROUTES = {
    "pytorch host": lambda array, zeros: named("pytorch").summarise(torch.from_numpy(array).T, zeros),
    "pytorch device": lambda array, zeros: named("pytorch")._on_device(torch.from_numpy(array).flatten(), zeros),
    "mindspore host": lambda array, zeros: named("mindspore").summarise(ms.Tensor(array), zeros),
    "mindspore device": on_mindspore_device,
}
ELEMENTS = st.integers(-4000, 4000).map(lambda n: n / 8) | st.sampled_from([0.0, math.inf, -math.inf, math.nan])


@pytest.mark.parametrize("route", ROUTES)
@given(array=arrays(st.sampled_from([np.float32, np.float16]), (2, 3), elements=ELEMENTS.map(np.float16)))
def test_statistics_agree_with_numpy(route, array):
    integers = np.array([[2**40 + 1, -3]])
    pending = [ROUTES[route](array, 0.0), ROUTES[route](integers, None), ROUTES[route](array, None)]
    found, whole, again = named(route.split()[0]).fetch(pending)
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        expected = [wide.min(), wide.max(), wide.mean(), np.linalg.norm(wide)]
    np.testing.assert_allclose([found.min, found.max, found.mean, found.norm], expected, rtol=1e-6)
    assert (found.count, found.nans, found.zeros, again.zeros) == (6, np.isnan(wide).sum(), (wide == 0).sum(), None)
    finite = wide[np.isfinite(wide)]
    assert found.finite_range == ((finite.min(), finite.max()) if 0 < finite.size < 6 else None)
    assert (whole.min, whole.max) == (-3, 2**40 + 1)


@pytest.mark.parametrize("value", [1e-30, 1e30])
def test_a_norm_outlives_the_range_of_its_squares(value):
    assert named("pytorch").summarise(torch.full((4,), value)).norm == pytest.approx(2 * value, abs=0, rel=1e-6)


def test_autocast_does_not_round_the_statistics():
    with torch.autocast("cpu"):
        assert named("pytorch").summarise(torch.full((300, 300), 1.001)).norm == pytest.approx(300.3, rel=1e-4)


def test_tensors_without_values_have_no_statistics():
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    for tensor in (torch.ones(0), torch.ones(2, device="meta"), torch.eye(2).to_sparse(), freed):
        assert named("pytorch").summarise(tensor).max is None


def test_hooks_observe_both_frameworks():
    def watch(model):
        framework, seen = framework_of(model), []
        model.register_forward_hook(Hook(lambda _, output: framework.on_gradient(output, seen.append), framework))
        assert [name for name, _ in framework.named_parameters(model)] == ["weight", "bias"]
        assert framework.rank() is None
        return framework, seen

    framework, seen = watch(linear := torch.nn.Linear(2, 1))
    (3 * linear(torch.ones(1, 2))).sum().backward()
    assert (framework.to_numpy(seen[0]).tolist(), framework.dtype_name(seen[0])) == ([[3]], "float32")

    framework, seen = watch(dense := ms.nn.Dense(2, 1))
    ms.grad(lambda x: (3 * dense(x)).sum())(ms.ops.ones((1, 2)))
    assert (framework.to_numpy(seen[0]).tolist(), framework.dtype_name(seen[0])) == ([[3]], "float32")


def test_something_else_is_no_model():
    with pytest.raises(OptionError, match="not str"):
        framework_of("model")


def test_the_call_site_is_the_callers():
    assert call_site().function == "test_the_call_site_is_the_callers"


def test_an_inherited_attribute_is_inherited_again():
    class Child(dict):
        pass

    patches = Patches()
    patches.set(Child, "get", len)
    patches.restore()
    assert "get" not in vars(Child)
