"""`checker.impact` on PyTorch steps with planted faults."""

import copy
import itertools
import json
import math
import random

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import checker
from checker.errors import InputError, OptionError
from checker.training.impact.search import fewest
from tests.substitution.test_pytorch import Faulty, aten, transformer

TOKENS = torch.arange(18).reshape(2, 9) % 9


def stepping(model, *kernels, optimizer=None, scheduler=None, tokens=lambda: TOKENS):
    def step():
        with Faulty(*kernels):
            loss = functional.cross_entropy(model(tokens()).flatten(0, 1).float(), TOKENS.flatten())
            loss.backward()
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()
            if scheduler:
                scheduler.step()
        return loss

    return step


def test_suspects_are_ranked_and_reported(tmp_path, capsys):
    model = transformer()
    effects = checker.impact(stepping(model, aten.threshold_backward), model, ["layer_norm", "relu"], out=tmp_path)
    assert [(x.api, x.calls, x.matters) for x in effects] == [
        ("Functional.relu", 2, True),
        ("Functional.layer_norm", 2, False),
    ]
    assert effects[0].gradients == pytest.approx(0.21, rel=1e-4) and effects[0].loss == 0  # it passes through two
    assert effects[1].gradients < 1e-5 and effects[0].update is None
    line = 'with checker.substitute("Functional.relu"):'
    assert effects[0].workaround == line and line in capsys.readouterr().out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["found"] and summary["effects"][0]["parameter"].startswith("1.linear1.")
    assert "apicheck substitute Functional.relu -- COMMAND" in (tmp_path / "report.html").read_text()
    assert len(next(tmp_path.glob("impact_result_*.csv")).read_text().splitlines()) == 5


def test_all_state_is_left_as_it_was_found(tmp_path):
    model = transformer().append(torch.nn.BatchNorm1d(9))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = stepping(model, optimizer=optimizer, scheduler=scheduler)

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        groups = optimizer.state_dict()
        counts = [groups["param_groups"][0]["lr"], scheduler.last_epoch]
        return copy.deepcopy([model.state_dict(), groups["state"], counts, gradients, torch.get_rng_state()])

    for prepare in (lambda: None, step, stepping(model)):  # before there is any state, with it, and with gradients
        prepare()
        before = state()
        (effect,) = checker.impact(step, model, "linear", out=tmp_path)
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        assert 0 < effect.gradients < 1e-4 and effect.update is not None and not effect.matters


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_search_finds_nothing_in_a_right_step(tmp_path, capsys, dtype):
    model = transformer().to(dtype)
    assert checker.impact(stepping(model), model, optimizer=torch.optim.AdamW(model.parameters()), out=tmp_path) == []
    assert "No substitution changes the step" in capsys.readouterr().out


def test_the_search_finds_a_forward_a_backward_and_an_optimizers_fault(tmp_path):
    model = transformer()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    step = stepping(model, aten.embedding, aten.nll_loss_backward, aten.sqrt, optimizer=optimizer)
    effects = checker.impact(step, model, out=tmp_path)
    assert {x.api for x in effects} == {"Functional.embedding", "Functional.cross_entropy", "Tensor.sqrt"}


def test_an_effect_within_the_steps_noise_is_shown_as_that(tmp_path, capsys):
    model, source = transformer(), itertools.count()
    step = stepping(model, aten.threshold_backward, tokens=lambda: TOKENS.roll(next(source)))
    (effect,) = checker.impact(step, model, ["relu"], out=tmp_path)
    assert effect.within_noise and not effect.matters
    assert "does not repeat itself" in capsys.readouterr().out


def test_suspects_from_a_check(tmp_path):
    model = transformer().eval()
    step = stepping(model, aten.embedding)
    with checker.record(tmp_path / "dump", model, task="tensor", include="embedding"):
        step()
    run = checker.check(tmp_path / "dump", tmp_path / "results", workers=1)
    for suspects in (run, tmp_path / "results", str(tmp_path / "results")):
        assert [x.api for x in checker.impact(step, model, suspects, out=tmp_path / "impact")] == [
            "Functional.embedding"
        ]


def test_bad_input(tmp_path):
    model = transformer()
    with pytest.raises(OptionError, match="gelu replaced no call"):
        checker.impact(stepping(model), model, ["gelu"], out=tmp_path)
    with pytest.raises(OptionError, match="must return the loss"):
        checker.impact(lambda: None, model, out=tmp_path)
    with pytest.raises(OptionError, match="gave no gradient"):
        checker.impact(lambda: model(TOKENS).sum(), model, out=tmp_path)
    with pytest.raises(InputError, match="missing"):
        checker.impact(stepping(model), model, tmp_path / "missing", out=tmp_path)


def test_the_search_is_minimal_and_logarithmic():
    source = random.Random(0)
    for _ in range(200):
        candidates = [str(number) for number in range(source.randrange(1, 65))]
        needed, asked = set(source.sample(candidates, source.randint(1, min(4, len(candidates))))), []

        def suffice(chosen, needed=needed, asked=asked):
            asked.append(chosen)
            return needed <= set(chosen)

        assert sorted(fewest(candidates, suffice)) == sorted(needed) and len(asked) <= 7 * len(needed)


def test_under_autocast_a_right_float32_call_does_not_matter(tmp_path):
    model = transformer()
    step = torch.autocast("cpu")(stepping(model))
    assert not any(effect.matters for effect in checker.impact(step, model, ["layer_norm", "linear"], out=tmp_path))


def test_the_search_finds_the_source_of_a_nan(tmp_path):
    class Spoiling(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result.fill_(math.nan) if function.overloadpacket is aten.threshold_backward else result

    def step():
        with Spoiling():
            return stepping(model)()

    model = transformer()
    (effect,) = checker.impact(step, model, out=tmp_path)
    assert (effect.api, effect.loss, effect.gradients) == ("Functional.relu", 0, math.inf)
