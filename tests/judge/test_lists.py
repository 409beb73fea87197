import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checker.dump.model import Call, TensorSpec, tensor_specs
from checker.dump.reader import read_dump
from checker.options import Options
from checker.plan.case import Case
from checker.plan.lists import shorten_lists
from checker.plan.merging import plan_cases
from checker.records import Status
from tests.dumps import call, tensor, write_dump

PLANTED = {"framework": "pytorch", "references": str(Path(__file__).with_name("kernels.py")), "device": "cpu"}
WEIGHT, FIRST_ROWS = (1024, 1024), (4, 1024)


def weights(count, **statistics):
    return [tensor(WEIGHT, dtype="torch.float32", **statistics)] * count


def shapes(value):
    return [spec.shape for spec in tensor_specs(value)]


def planned(tmp_path, *calls, **options):
    (case,) = plan_cases([read_dump(write_dump(tmp_path, *calls, framework="pytorch"))], Options(**options)).cases
    return case


def test_an_optimizers_step_on_a_billion_weights_is_judged(judged):
    many, positive = weights(1000), weights(1000, low=1.0)
    step = call("Torch._foreach_addcdiv_.0", [many, many, positive, [-0.001] * 1000], [many])
    (result,) = judged(step, framework="pytorch", device="cpu").values()
    assert result.status is Status.PASS and len(result.forward.scores) == 1000
    assert "fewer rows" in result.notes[0]


def test_a_kernel_that_loses_its_last_batch_of_tensors_is_still_caught(judged):
    many = weights(100)
    (result,) = judged(call("Planted.foreach_loses_last_batch.0", [many], many), **PLANTED).values()
    wrong = [score.index for score in result.forward.scores if score.status is Status.ERROR]
    assert wrong == [96, 97, 98, 99]


def test_a_shortened_tensor_keeps_its_range_and_its_typical_size(tmp_path):
    wide, narrow = weights(10, Norm=1024.0), weights(10, low=-1.0, high=1.0, Norm=512.0)
    offset = [{**spec, "Min": 1.0, "Max": 2.0} for spec in wide], [{**spec, "Min": 1.0, "Max": 1.01} for spec in wide]
    calls = [call(f"Torch._foreach_mul.{n}", x, wide) for n, x in enumerate(zip((wide, narrow), offset, strict=True))]
    case = planned(tmp_path, *calls)
    assert shapes(case.call.args[0]) == shapes(case.call.outputs) == [WEIGHT] * 8 + [FIRST_ROWS] * 2
    assert shapes(case.narrowest) == shapes(case.call.args)
    last = case.call.args[0][-1]
    assert (last.min, last.max, last.norm, case.narrowest[9].norm) == (-2, 2, 64, 32)


@pytest.mark.parametrize(
    ("api", "members", "options"),
    [
        ("Torch._foreach_abs", weights(10), {"merge": False}),
        ("Torch._foreach_abs", weights(8), {}),
        ("Torch._foreach_abs", weights(10, strides=[1, 1024]), {}),
        ("Torch._foreach_abs", [np.ones(WEIGHT, np.int8)] * 10, {"replay": True}),
        ("Torch.broadcast_tensors", weights(10), {}),
    ],
)
def test_what_stays_whole(tmp_path, api, members, options):
    case = planned(tmp_path, call(f"{api}.0", [members], members), **options)
    assert set(shapes(case.call.args)) == {WEIGHT} and not case.note


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from([(), (7,), (5000,), (2, 2**22), (4096, 1025), (2048, 3, 3, 512)]), min_size=1))
def test_the_lists_keep_their_length_their_agreement_and_one_whole_tensor_of_each_shape(sizes):
    members = tuple(TensorSpec("float32", shape) for shape in sizes)
    counts = (TensorSpec("float32", ()),) * len(sizes)
    step = Call("step", "Torch._fused_adam_", (members, members, (), counts), outputs=(members,))
    shorten_lists(case := Case("step", step, "pytorch", Path(), 0, True))
    after = shapes(case.call.args[0])
    assert after == shapes(case.call.args[1]) == shapes(case.call.outputs) and case.call.args[2:] == ((), counts)
    assert set(sizes) <= set(after)
    assert all(
        new[1:] == old[1:] and 0 < math.prod(new) <= math.prod(old) for new, old in zip(after, sizes, strict=True)
    )
