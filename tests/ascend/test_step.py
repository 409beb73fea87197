"""A Llama step on the rig, from its record to the results."""

import pytest

from checker.records import Status


@pytest.fixture(scope="module", params=["pytorch", "mindspore"])
def trained(request, built_rig):
    """The folder that tests/ascend/train.py has filled."""
    built_rig.reset()
    folder = built_rig.new_folder()
    losses = list(map(float, built_rig.python("-m", "tests.ascend.train", request.param, folder).split()))
    assert losses == sorted(losses, reverse=True) and losses[-1] > 0
    assert built_rig.launched(idle=True) == []
    return folder


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_right_kernels_give_no_finding(rig, trained, task):
    rows = rig.check(trained / task, exclude="Primitive.AdamW").rows
    assert len(rows) > 45
    verdicts = [verdict for row in rows if row.api != "Primitive.AdamW" for verdict in row.result.verdicts.values()]
    assert [verdict.message for verdict in verdicts if verdict.status is not Status.PASS] == []
