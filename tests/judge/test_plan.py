import math

import numpy as np
import pytest

from checker.dump.reader import read_dump
from checker.errors import OptionError
from checker.options import Options
from checker.plan.merging import plan_cases
from tests.dumps import call, tensor, write_dump


@pytest.fixture
def planned(tmp_path):
    def plan(*arguments, **settings):
        calls = [call(f"Mint.mul.{number}", args, [tensor([3])]) for number, args in enumerate(arguments)]
        return plan_cases([read_dump(write_dump(tmp_path, *calls))], Options(**settings))

    return plan


def test_merged_calls_are_replayed_at_their_widest_range(planned):
    plan = planned([tensor([3], -1, 5), 2], [tensor([3], -4, 2), 2])
    assert (plan.assignments, [case.name for case in plan.cases]) == ([0, 0], ["Mint.mul.0"])
    assert (plan.cases[0].call.args[0].min, plan.cases[0].call.args[0].max) == (-4, 5)


@pytest.mark.parametrize(
    "other",
    [
        [tensor([3], -2, 2), 1.0],
        [tensor([3], -2, 2), True],
        [tensor([3], -2, 200), 1],
        [tensor([3], 1, 2), 1],
        [tensor([3], -math.inf, 2), 1],
        [tensor([3], math.nan, math.nan), 1],
        [tensor([3], dtype="Float16"), 1],
    ],
)
def test_calls_that_could_behave_differently_stay_apart(planned, other):
    assert planned([tensor([3], -2, 2), 1], other).assignments == [0, 1]


def test_real_tensors_never_merge_and_merging_can_be_switched_off(planned):
    assert planned([np.ones(3), 1], [np.ones(3), 1]).assignments == [0, 1]
    assert planned([tensor([3]), 1], [tensor([3]), 1], merge=False).assignments == [0, 1]


def test_a_cases_seed_depends_on_the_case_and_not_on_its_place(planned):
    first, second = [tensor([3]), 1], [tensor([3]), 2]
    assert (
        planned(first, second).cases[1].seed == planned(second).cases[0].seed != planned(second, seed=1).cases[0].seed
    )


@pytest.mark.parametrize("settings", [{"device": "gpu"}, {"device": "npu:0,0"}, {"probe": "all,"}, {"workers": 0}])
def test_a_bad_option_is_named(settings):
    with pytest.raises(OptionError, match=next(iter(settings))):
        Options(**settings)
