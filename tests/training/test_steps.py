"""`checker.record(steps=...)` around a loop that does not call `step()`."""

import json

import pytest
import torch
from torch import nn

from checker import record


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))


def batches(folder):
    """By step, the batch size of each pass through the model."""
    found = {}
    for path in sorted(folder.glob("step*/rank0/dump.json")):
        records = json.loads(path.read_text())["data"]
        passes = [body for name, body in records.items() if name.startswith("Module.Sequential.forward")]
        found[int(path.parts[-3].removeprefix("step"))] = [body["input_args"][0]["shape"][0] for body in passes]
    return found


def train(model, *optimizers, steps=3, passes=1, after=lambda: None):
    """The batches of step N have N + 1 rows."""
    for step in range(steps):
        for _ in range(passes):
            loss = model(torch.ones(step + 1, 2)).sum()
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        loss.exp()
        after()


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1)


def test_an_update_ends_a_step_and_the_hooks_go_afterwards(tmp_path, model):
    before = nn.Module.__call__, torch.amp.GradScaler.step
    with record(tmp_path, model, steps=[0, 2, 3]) as recording:
        train(model, sgd(model), passes=2)
    assert batches(tmp_path) == {0: [1, 1], 2: [3, 3]}
    assert len(recording.dumps) == 2
    assert before == (nn.Module.__call__, torch.amp.GradScaler.step)


def test_optimizers_that_update_together_end_one_step(tmp_path, model):
    with record(tmp_path, model, steps=range(9)):
        train(model, sgd(model[0]), sgd(model[1]))
    assert batches(tmp_path) == {0: [1], 1: [2], 2: [3]}


def test_an_optimizer_that_never_updates_holds_no_step_up(tmp_path, model):
    idle = sgd(model)
    with record(tmp_path, model, steps=range(9)):
        train(model, sgd(model))
    assert batches(tmp_path) == {0: [1], 1: [2], 2: [3]}
    assert not idle.state


def test_only_the_optimizer_of_the_given_model_ends_steps(tmp_path, model):
    critic, optimizer = nn.Linear(2, 1), sgd(model)
    critics = sgd(critic)
    with record(tmp_path, model, steps=range(9)):
        train(model, optimizer, after=lambda: train(critic, critics, steps=2), steps=2)
    assert batches(tmp_path) == {0: [1], 1: [2], 2: []}


def test_an_update_that_the_scaler_skips_ends_a_step(tmp_path, model):
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    with record(tmp_path, model, steps=range(9)):
        for step, value in enumerate((1.0, torch.inf, 1.0)):
            optimizer.zero_grad()
            scaler.scale(model(torch.full((step + 1, 2), value)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert batches(tmp_path) == {0: [1], 1: [2], 2: [3]}


def test_the_step_that_raises_is_kept(tmp_path, model):
    with pytest.raises(RuntimeError), record(tmp_path, model, steps=[1]):
        train(model, sgd(model), steps=1)
        torch.ones(2) @ torch.ones(3)
    assert list(batches(tmp_path)) == [1]


def test_a_loop_that_calls_step_keeps_its_own_steps(tmp_path, model):
    with record(tmp_path, model, steps=[1]) as recording:
        for _ in range(2):
            train(model, sgd(model), steps=2)
            recording.step()
    assert batches(tmp_path) == {1: [1, 2]}


def test_a_callback_that_calls_step_does_not_count_twice(tmp_path, model):
    with record(tmp_path, model, steps=[1, 2]) as recording:
        train(model, sgd(model), after=lambda given=recording: given.step())
    assert batches(tmp_path) == {1: [2], 2: [3]}


def test_without_steps_the_block_is_one_step(tmp_path, model):
    with record(tmp_path, model):
        train(model, sgd(model))
    assert batches(tmp_path) == {0: [1, 2, 3]}


@pytest.mark.parametrize(
    ("updates", "options", "cause"),
    [
        (True, {"steps": 3}, "only steps 0 to 2 ran"),
        (False, {"steps": 1}, "only step 0 ran.* the optimizer's update"),
        (True, {"steps": 1, "include": "conv*"}, "no selected pytorch call ran"),
    ],
)
def test_a_recording_that_wrote_nothing_says_why(tmp_path, model, updates, options, cause):
    with pytest.warns(match=f"nothing was recorded: {cause}"), record(tmp_path, model, level="L1", **options):
        train(model, *([sgd(model)] if updates else []))
