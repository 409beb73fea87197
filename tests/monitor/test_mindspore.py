from contextlib import ExitStack

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from checker import Monitor, snapshot
from tests.monitor import helpers
from tests.monitor.helpers import check, table

EVERYTHING = {f"{kind}_distribution": True for kind in ("xy", "wg", "param", "mv")} | {"recording_l2_features": True}


class Core(nn.Cell):
    def construct(self, query, key):
        return ops.matmul(query, key.swapaxes(2, 3)).sum((1, 2))


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        ms.set_seed(0)
        self.first, self.act, self.core, self.last = nn.Dense(5, 8), nn.Tanh(), Core(), nn.Dense(4, 1)

    def construct(self, x):
        heads = self.act(self.first(x)).reshape(1, 4, 2, 4).swapaxes(1, 2)
        return self.last(self.core(heads, heads * 2)).sum()


@pytest.fixture(autouse=True)
def blocking():
    ms.runtime.launch_blocking()


def batch(*identity):
    return ms.Tensor(helpers.batch(*identity).numpy())


def train(net, optimizer, step):
    """Two micro-batches, then a stand-in for a reducer. Gives the gradients before and after it."""
    own = [ms.grad(net, None, optimizer.parameters)(batch(step, micro)) for micro in range(2)]
    summed = tuple(a + b for a, b in zip(*own, strict=True))
    reduced = tuple(gradient / 4 for gradient in summed)
    optimizer(reduced)
    return summed, reduced


@pytest.mark.parametrize(
    ("make", "moments"),
    [
        (nn.Adam, ("moment1", "moment2")),
        (nn.AdamWeightDecay, ("moments1", "moments2")),
        (ms.experimental.optim.AdamW, ("exp_avg", "exp_avg_sq")),
    ],
)
def test_every_kind_against_an_unmonitored_twin(tmp_path, make, moments):
    net, twin = Net(), Net()
    optimizer, twin_optimizer = (make(one.trainable_params(), 0.01) for one in (net, twin))
    keys = {"l2_targets": {"attention_hook": ["core"]}, "sa_order": "b,h,s,d", "causal": True}
    with Monitor(net, optimizer, EVERYTHING, out=tmp_path, format=["csv", "tensorboard"], **keys) as monitor:
        for step in range(2):
            net(batch(9))  # validation
            train(net, optimizer, step)
    train(twin, twin_optimizer, 0)
    before, hidden = [ms.Tensor(p.asnumpy().copy()) for p in twin.trainable_params()], twin.first(batch(1, 1))
    rows = {path.stem: table(monitor.folder, path.stem) for path in monitor.folder.glob("*.csv")}
    check(rows["actv"]["first.output", 1, 1], hidden)
    check(rows["actv_grad"]["core.output", 1, 1], before[2])
    assert {micro for _, _, micro in rows["actv"]} == {0, 1}
    heads = np.tanh(hidden.asnumpy()).reshape(4, 2, 4).swapaxes(0, 1)
    summed, reduced = train(twin, twin_optimizer, 1)
    for index, (name, parameter) in enumerate(twin.parameters_and_names()):
        check(rows["grad_unreduced"][name, 1, 1], summed[index])
        check(rows["grad_reduced"][name, 1, None], reduced[index])
        check(rows["param_origin"][name, 1, None], before[index])
        check(rows["param_updated"][name, 1, None], parameter)
        for kind, attribute in zip(("exp_avg", "exp_avg_sq"), moments, strict=True):
            check(rows[kind][name, 1, None], getattr(twin_optimizer, attribute)[index])
        assert np.array_equal(parameter.asnumpy(), net.trainable_params()[index].asnumpy())
    spectral_norm = np.linalg.norm(before[0].asnumpy(), 2)
    assert float(rows["linear"]["first", 1, None]["kernel_norm"]) == pytest.approx(spectral_norm, rel=1e-4)
    weights = np.tril(np.exp(heads @ heads.swapaxes(1, 2)))
    largest = (weights / weights.sum(-1, keepdims=True)).max(-1).mean()
    assert float(rows["attention"]["core", 1, 1]["softmax_max"]) == pytest.approx(largest, rel=1e-4)
    assert list(monitor.folder.glob("events.out.tfevents.*"))


def test_nan_under_train_one_step_cell_with_recomputation(tmp_path):
    net = Net()
    net.first.recompute()
    optimizer = nn.SGD(net.trainable_params(), 0.01)
    one_step = nn.TrainOneStepCell(net, optimizer)
    with Monitor(net, optimizer, out=tmp_path) as monitor:
        one_step(batch(0))
        net.act.construct = ops.log
        one_step(batch(1))
    first = monitor.alerts[0]
    assert (first.step, first.rule, first.kind, first.name) == (1, "nan", "actv", "act.output")
    assert {micro for _, _, micro in table(monitor.folder, "actv")} == {0}
    assert ("first.weight", 0, 0) in table(monitor.folder, "grad_unreduced")


def test_a_compiled_backward_pass_trains_as_before(tmp_path):
    def run(watched):
        ms.set_seed(0)
        net = nn.Dense(5, 2)
        optimizer = nn.SGD(net.trainable_params())
        differentiate = ms.grad(net, None, optimizer.parameters)

        @ms.jit
        def gradients(x):
            return differentiate(x)

        with ExitStack() as stack:
            if watched:
                stack.enter_context(Monitor(net, optimizer, out=tmp_path))
                stack.enter_context(snapshot(tmp_path / "snapshot.json", net, optimizer))
            optimizer(gradients(batch(0)))
        return net.weight

    weight = run(False)
    assert np.array_equal(run(True).asnumpy(), weight.asnumpy())
    check(table(tmp_path / "rank0", "param_updated")["weight", 0, None], weight)
