import copy
import csv
import io
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from checker import Monitor
from checker.errors import OptionError, OutputError
from checker.frameworks import named
from checker.training.monitor import batches, features
from tests.monitor.helpers import batch, check, network, table

EVERYTHING = {f"{kind}_distribution": True for kind in ("xy", "wg", "param", "mv")} | {"recording_l2_features": True}


@pytest.fixture(params=["cpu", "batched", "cuda"])
def device(request, monkeypatch):
    """`batched` sends CPU tensors down the path of an accelerator."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if request.param == "batched":
        monkeypatch.setattr(batches, "is_batched", lambda tensor: True)
        monkeypatch.setattr(batches, "STACK_ELEMENTS", 60)
    return "cuda" if request.param == "cuda" else "cpu"


def start(tmp_path, model=None, config=None, **keys):
    model = network() if model is None else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return model, optimizer, Monitor(model, optimizer, config, out=tmp_path / "out", **keys)


def train(model, optimizer, steps, scale=lambda step: 1.0):
    for step in steps:
        optimizer.zero_grad()
        (model(batch(step).to(next(model.parameters()).device)).square().mean() * scale(step)).backward()
        optimizer.step()


def test_every_kind_under_accumulation_and_clipping(tmp_path, device):
    model, optimizer, monitor = start(tmp_path, network().to(device))
    twin = network().to(device)
    twin_optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    expected = {}

    def note(kind, step, micro, value):
        expected.update({(kind, name, step, micro): value(p).clone() for name, p in twin.named_parameters()})

    for step in range(2):
        for micro in range(3):
            x = batch(step, micro).to(device)
            model(x).sum().backward()
            (hidden := twin[:2](x)).retain_grad()
            twin[2:](hidden).sum().backward()
            expected["actv", "input", step, micro] = x
            expected["actv", "0.0.output", step, micro] = twin[0][0](x)  # as it was before the in-place ReLU
            expected["actv", "1.output", step, micro] = hidden
            expected["actv_grad", "1.output", step, micro] = hidden.grad
        with torch.no_grad():
            model(x)  # validation
        note("grad_unreduced", step, 2, lambda p: p.grad)
        for one in (model, twin):
            nn.utils.clip_grad_norm_(one.parameters(), 0.1)
        note("grad_reduced", step, None, lambda p: p.grad)
        note("param_origin", step, None, lambda p: p)
        for one in (optimizer, twin_optimizer):
            one.step()
            one.zero_grad(set_to_none=False)
        note("param_updated", step, None, lambda p: p)
        for kind in ("exp_avg", "exp_avg_sq"):
            note(kind, step, None, lambda p, kind=kind: twin_optimizer.state[p][kind])
    monitor.close()
    tables = {kind: table(monitor.folder, kind) for kind in {key[0] for key in expected}}
    for (kind, *key), tensor in expected.items():
        check(tables[kind][tuple(key)], tensor)
    assert len(tables["grad_unreduced"]) == 2 * 6
    assert {micro for _, _, micro in tables["actv"]} == {0, 1, 2}
    assert not monitor.alerts


def test_training_is_bit_identical_and_the_hooks_go(tmp_path, device):
    def run(monitored):
        torch.manual_seed(1)
        model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        monitor = monitored and Monitor(model, optimizer, EVERYTHING, out=tmp_path)
        for _ in range(3):
            with torch.autocast(device, torch.bfloat16):
                model(torch.randn(2, 5, 8, device=device)).square().sum().backward()
            optimizer.step()
        if monitor:
            torch.save(copy.deepcopy(model), io.BytesIO())
            monitor.close()
            assert len(table(monitor.folder, "attention")) == 3
            assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        return [*model.parameters(), torch.get_rng_state()]

    attend = functional.scaled_dot_product_attention
    assert all(map(torch.equal, run(False), run(True)))
    assert functional.scaled_dot_product_attention is attend


def test_a_step_makes_one_transfer(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "is_batched", lambda tensor: True)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    reads = []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"):
                reads.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with Reads(), Monitor(model, optimizer, EVERYTHING, out=tmp_path):
        train(model, optimizer, range(4))
    assert reads == ["tolist"] * 4


def test_micro_batch_gradients(tmp_path, device):
    model, optimizer, monitor = start(tmp_path, network().to(device), wg_distribution=True, monitor_mbs_grad=True)
    twin = network().to(device)
    with monitor:
        for micro in range(2):
            model(batch(micro).to(device)).sum().backward()
        optimizer.step()
    (own,) = torch.autograd.grad(twin(batch(1).to(device)).sum(), twin[1].weight)
    check(table(monitor.folder, "grad_unreduced")["1.weight", 0, 1], own)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_activations_are_recorded_once(tmp_path, reentrant):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            return self[3](checkpoint(self[1:3].forward, self[0](x), use_reentrant=reentrant))

    Recomputing.__getitem__ = lambda self, index: nn.Sequential(*self)[index]
    tables = []
    for model in (Recomputing(*network()), network()):
        model, optimizer, monitor = start(tmp_path, model)
        with monitor:
            train(model, optimizer, range(2))
        tables.append([table(monitor.folder, kind) for kind in ("actv", "grad_unreduced", "actv_grad")])
    assert tables[0] == tables[1]


def test_an_optimizer_with_a_closure(tmp_path):
    model, optimizer, monitor = start(tmp_path, wg_distribution=True)
    with monitor:
        optimizer.step(lambda: model(batch(0)).sum().backward())
    check(table(monitor.folder, "grad_reduced")["1.weight", 0, None], model[1].weight.grad)


@pytest.mark.parametrize(
    ("direction", "place"), [("forward", ("actv", "2.output")), ("backward", ("actv_grad", "1.output"))]
)
def test_nan_is_traced_to_its_first_layer_and_step(tmp_path, device, direction, place, caplog):
    model, optimizer, monitor = start(tmp_path, network().to(device))
    train(model, optimizer, range(3))
    faults = {"forward": lambda x: x * math.nan, "backward": lambda x: x + torch.where(x > 99, (x - 99).sqrt(), 0)}
    model[2].forward = faults[direction]
    with monitor:
        train(model, optimizer, range(3, 6))
    first = monitor.alerts[0]
    assert (first.step, first.rank, first.rule, first.kind, first.name) == (3, 0, "nan", *place)
    assert f"step 3, rank 0, {place[1]}" in caplog.text
    assert table(monitor.folder, "grad_reduced")["1.weight", 3, None]["nans"] == "49"
    with (tmp_path / "out" / "first_alerts.csv").open(encoding="utf-8-sig") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [place[1]]


def test_a_job_that_dies_before_its_step_still_leaves_the_alert(tmp_path):
    model, _, monitor = start(tmp_path)
    model(batch(0) * math.inf)
    monitor.close()
    assert (monitor.alerts[0].name, monitor.alerts[0].message) == ("input", "infinity")


def test_spikes_alert_and_healthy_training_does_not(tmp_path):
    model, optimizer, monitor = start(tmp_path)
    with monitor:
        train(model, optimizer, range(60), lambda step: 1000.0 if step == 59 else 1.0)
    assert {(alert.step, alert.rule) for alert in monitor.alerts} == {(59, "spike")}
    assert monitor.alerts[0].name == "3.output"


def test_steps_that_the_loss_scaler_skips(tmp_path):
    model, optimizer, monitor = start(tmp_path)
    scaler = torch.amp.GradScaler("cpu")
    with monitor:
        for step in range(25):
            optimizer.zero_grad()
            scaler.scale(model(batch(0)).sum() * (math.inf if step == 1 or step > 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert {step for _, step, _ in table(monitor.folder, "grad_reduced")} == {0, 2, 3}
    assert {alert.step for alert in monitor.alerts} == {23}  # only overflow that scaling down does not cure


class Attention(nn.Module):
    def __init__(self, **how):
        super().__init__()
        self.how, self.weight = how, nn.Parameter(torch.ones(1))

    def forward(self, query, key):
        return functional.scaled_dot_product_attention(query, key, key, enable_gqa=True, **self.how) * self.weight


@pytest.mark.parametrize("way", ["causal", "mask", "target"])
def test_attention_entropy_with_grouped_queries(tmp_path, device, way):
    torch.manual_seed(0)
    query, key = torch.randn(2, 4, 6, 8, device=device), torch.randn(2, 2, 6, 8, device=device)
    mask = torch.ones(6, 6, dtype=torch.bool, device=device).tril()
    mask[0] = way != "mask" and mask[0]
    inner = Attention(attn_mask=mask) if way == "mask" else Attention(is_causal=True)
    keys = {"l2_targets": {"attention_hook": ["0:core"]}, "sa_order": "b, h, s, d"} if way == "target" else {}
    _, optimizer, monitor = start(
        tmp_path, nn.ModuleDict({"core": inner.to(device)}), recording_l2_features=True, **keys
    )
    with monitor:
        inner(query, key)
        optimizer.step()
    scores = (query[0] @ key[0].repeat_interleave(2, 0).mT / 8**0.5).masked_fill(~mask, -math.inf)
    shares = scores[:, mask.any(1)].softmax(-1)
    row = table(monitor.folder, "attention")["core", 0, 0]
    assert float(row["entropy"]) == pytest.approx(torch.special.entr(shares).sum(-1).mean().item(), rel=1e-4)
    assert float(row["softmax_max"]) == pytest.approx(shares.amax(-1).mean().item(), rel=1e-4)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([1, 2, 300]), st.sampled_from([1e-6, 1.0, 1e4]))
def test_spectral_norm_and_stable_rank_match_the_svd(rows, columns, rank, scale):
    torch.manual_seed(rows)
    weight = torch.randn(rows, rank) @ torch.randn(rank, columns) * scale
    found = features.read_spectrum(features.spectrum(torch, lambda n: torch.arange(n).float(), weight).tolist())
    singular = torch.linalg.svdvals(weight.double())
    assert found["kernel_norm"] == pytest.approx(singular[0].item(), rel=1e-3)
    assert found["sr"] == pytest.approx((singular.square().sum() / singular[0] ** 2).item(), rel=2e-3)


def test_an_msprobe_configuration(tmp_path):
    config = {
        "targets": {"module.1": {}},
        "wg_distribution": True,
        "xy_distribution": True,
        "forward_only": True,
        "mv_distribution": False,
        "cc_distribution": {"enable": False},
        "ur_distribution": True,
        "ops": ["norm"],
        "format": "csv",
        "ndigits": 3,
        "start_step": 1,
        "step_interval": 2,
        "collect_times": 2,
        "step_count_per_record": 5,
        "alert": {"rules": [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}], "dump": True},
    }
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    with pytest.warns(UserWarning, match="ur_distribution"):
        model, optimizer, monitor = start(tmp_path, config=tmp_path / "config.json")
    with monitor:
        train(model, optimizer, range(7), lambda step: 4.0**step)
    assert {path.stem for path in monitor.folder.glob("*.csv")} == {"actv", "grad_unreduced", "grad_reduced", "alerts"}
    rows = table(monitor.folder, "grad_reduced")
    assert set(rows) == {(name, step, None) for name in ("1.weight", "1.bias") for step in (1, 3)}
    assert {op for row in rows.values() for op in ("min", "norm", "nans") if row[op]} == {"norm"}
    assert (monitor.alerts[0].step, monitor.alerts[0].rule) == (3, "spike")


def test_editing_the_file_switches_a_running_job(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DYNAMIC_MONITOR", "True")
    path = tmp_path / "config.json"
    path.write_text("{}")
    model, optimizer, monitor = start(tmp_path, config=path)
    edits = {1: '{"dynamic_on": true, "wg_distribution": true}', 3: '{"dynamic_on": tr', 5: '{"dynamic_on": false}'}
    with monitor:
        for step in range(8):
            assert bool(model._forward_hooks) == (2 <= step <= 5)
            if step in edits:
                path.write_text(edits[step])
            train(model, optimizer, [step])
        monitor.configure(dynamic_on=True)
        train(model, optimizer, [8])
    assert {step for _, step, _ in table(monitor.folder, "grad_unreduced")} == {2, 3, 4, 5, 8}
    assert caplog.text.count("keeping the previous configuration") == 1


def test_tensorboard_has_the_values_of_the_csv(tmp_path):
    model, optimizer, monitor = start(tmp_path, wg_distribution=True, format=["csv", "tensorboard"])
    with monitor:
        train(model, optimizer, range(2))
    events = EventAccumulator(str(monitor.folder)).Reload().Scalars("0:1.weight/rank0/grad_reduced_norm")
    rows = table(monitor.folder, "grad_reduced")
    expected = {step: float(rows["1.weight", step, None]["norm"]) for step in range(2)}
    assert {event.step: event.value for event in events} == pytest.approx(expected, rel=1e-5)


def test_results_are_never_overwritten(tmp_path):
    model, optimizer, first = start(tmp_path)
    with first, start(tmp_path)[2] as second:
        train(model, optimizer, range(1))
    assert second.folder == tmp_path / "out-2" / "rank0"
    content = (first.folder / "actv.csv").read_bytes()
    start(tmp_path)[2].close()
    assert [path.read_bytes() for path in tmp_path.glob("out/earlier/*/actv.csv")] == [content]
    (tmp_path / "rank0").mkdir()
    (tmp_path / "rank0" / "dump.json").touch()
    with pytest.raises(OutputError, match="not the monitor's"):
        Monitor(model, optimizer, out=tmp_path)


@pytest.mark.parametrize(
    "keys",
    [{"wg_distrbution": True}, {"ops": ["median"]}, {"step_interval": 0}, {"targets": ["typo"]}, {"config": "none"}],
)
def test_mistakes_are_refused_by_name(tmp_path, keys):
    with pytest.raises(OptionError, match=next(iter(keys))):
        start(tmp_path, **keys)


def test_statistics_of_a_large_tensor_are_accurate():
    tensor = torch.full([2**23], 0.1)
    tensor[-1], tensor[2**22] = -3.0, 0.0
    found = named("pytorch").summarise(tensor, 0.0)
    assert (found.min, found.zeros) == (-3.0, 1)
    assert found.norm == pytest.approx(tensor.double().norm().item(), rel=1e-4)
    tensor.zero_()[-1] = math.nan
    assert named("pytorch").summarise(tensor).nans == 1
