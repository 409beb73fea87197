"""Verdicts on recorded calls of fusion operators and Primitives."""

import numpy as np
import torch
from torch.nn import functional

from tests.dumps import call, write_dump


def statuses(found):
    return {name: [verdict.status.value for verdict in result.verdicts.values()] for name, result in found.items()}


def arrays(*values):
    return [value.detach().numpy() for value in values]


def test_primitives_without_their_attributes(results, tmp_path):
    torch.manual_seed(0)
    x, weight, grads = torch.randn(2, 3, 6, 6), torch.randn(3, 3, 3, 3), torch.randn(3, 2, 3, 6, 2)
    convolved, joined = functional.conv2d(x, weight, None, 2, 1), torch.cat(tuple(grads), -1)
    parts, arrived = arrays(*x.chunk(3, -1)), arrays(*grads[[1, 2, 0]])
    dump = write_dump(
        tmp_path,
        call("Primitive.p.Softmax.0", arrays(x), arrays(x.softmax(1))),
        call("Primitive.p.Softmax.1", arrays(x), arrays(x.softmax(1) * 2)),
        call("Primitive.p.Conv2D.0", arrays(x, weight), arrays(convolved)),
        call("Primitive.p.Conv2D.1", arrays(x, weight), arrays(convolved * 2)),
        call("Primitive.p.Split.0", arrays(x), parts, grads=arrived, gradients=arrays(joined)),
        call("Primitive.p.Split.1", arrays(x), parts, grads=arrived, gradients=arrays(joined * 2)),
    )
    found = results(dump)
    expected = [["pass"], ["error"], ["pass"], ["warning"], ["pass"] * 2, ["pass", "error"]]
    assert list(statuses(found).values()) == expected
    assert "attributes inferred: axis=1" in found["Primitive.p.Softmax.0"].notes


def test_attentions_bias_passes_only_if_added_before_scaling(results, tmp_path):
    torch.manual_seed(0)
    q, k, v, bias = (torch.randn(1, 2, 16, 16).half() for _ in range(4))
    options = {"scalar_value": 0.25, "input_layout": "BNSD"}
    outputs = [functional.scaled_dot_product_attention(q, k, v, bias * factor) for factor in (0.25, 1, 0)]
    records = [
        call(f"Functional.flash_attention_score.{n}", [*arrays(q, k, v), 2, *arrays(bias)], arrays(y), options)
        for n, y in enumerate(outputs)
    ]
    assert list(statuses(results(write_dump(tmp_path, *records))).values()) == [["pass"], ["error"], ["error"]]


def test_recorded_dropout_and_its_gradient(results, tmp_path):
    random = np.random.default_rng(0)
    x, grad = random.normal(size=(2, 50, 40)).astype(np.float32)
    mask, other = (random.random((2, 50, 40)) > 0.2) * np.float32(1.25)
    records = [
        call(f"Functional.dropout.{n}", [x.clip(0), 0.2], [x.clip(0) * ahead], grads=[grad], gradients=[grad * back])
        for n, (ahead, back) in enumerate([(mask, mask), (mask, other), (mask.clip(0, 1), mask.clip(0, 1))])
    ]
    found = statuses(results(write_dump(tmp_path, *records)))
    assert list(found.values()) == [["pass", "pass"], ["pass", "error"], ["error", "error"]]
