"""Records whose meaning has to be restored, through the whole checker."""

import pytest
import torch
from torch.nn import functional

from bench_functions.api import Arguments
from bench_functions.catalogue import lookup
from bench_functions.counterparts import to_mindspore
from checker import check, record
from tests.dumps import call, tensor, write_dump


def t(*shape, dtype="float32", low=-2, high=2):
    return tensor(shape, low, high, f"torch.{dtype}")


def mask(*shape):
    return t(*shape, dtype="bool", low=False, high=True)


def index(*shape, high):
    return t(*shape, dtype="int64", low=0, high=high)


X, ALL, DOTS = t(4, 6), {"type": "slice", "value": [None, None, None]}, {"type": "ellipsis", "value": "..."}
MATRIX = torch.tensor([[1.0, 5, 3], [4, 2, 6]])
SMALL = torch.tensor([[1e-4, 2e-4]])
STATE, WEIGHTS = [t(1, 3, 2), t(1, 3, 2)], [t(8, 4), t(8, 2), t(8), t(8)]
LISTS = [[t(5)], [t(5)], [t(5)], [t(5, low=0)], [], [t(low=3, high=3)]]
ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": False, "maximize": False}
REPLAYED = [
    ("Tensor.to", [X, "npu"], [X]),
    ("Tensor.to", [X, {}, {}], [t(4, 6, dtype="bfloat16")]),
    ("Tensor.to", [X, "cuda:1", {}, True], [t(4, 6, dtype="float16")]),
    ("Tensor.to", [X, t(1, dtype="float16")], [t(4, 6, dtype="float16")]),
    ("Tensor.type", [X, "torch.npu.HalfTensor"], [t(4, 6, dtype="float16")]),
    ("Tensor.__getitem__", [X, [1, 2]], [t()]),
    ("Tensor.__getitem__", [X, [1, 2]], [t(2, 6)]),
    ("Tensor.__getitem__", [X, [0, 1, 3]], [t(3, 6)]),
    ("Tensor.__getitem__", [X, [DOTS, None, index(9, high=50)]], [t(4, 1, 9)]),
    ("Tensor.__getitem__", [X, mask(4)], [t(1, 6)]),
    ("Tensor.__setitem__", [X, [ALL, index(5, high=5)], t(4, 5)], [None]),
    ("Tensor.__setitem__", [X, mask(4, 6), t(7)], [None]),
    ("Tensor.__setitem__", [X, mask(4), t(3, 6)], [None]),
    ("Tensor.masked_scatter_", [X, mask(6), t(8)], [X]),
    ("Tensor.__le__", [index(5, high=4), index(5, high=4)], [mask(5, 5)]),
    ("Tensor.__rfloordiv__", [index(40, high=1), 7], [index(40, high=7)]),
    ("Aten.index", [X, [None, index(9, high=50)]], [t(4, 9)]),
    ("Aten.addmm", [t(4), X, t(6, 4)], [t(4, 4)]),
    ("Tensor.stride", [X], [6, 1]),
    ("Tensor.numpy", [X], [X]),
    ("Tensor.__bool__", [mask()], [True]),
    ("Torch.vector_norm", [X], [t()]),
    ("Torch.linalg.norm", [X, 2], [t()]),
    ("Torch.diagonal", [t(2, 3, 4)], [t(2, 3)]),
    ("Torch._foreach_norm", [[X, t(3)], 2], [t(), t()]),
    ("Torch._foreach_mul_", [[X, t(3)], 0.5], [None]),
    ("Torch._fused_adamw_", LISTS, [None], ADAM),
    ("VF.lstm", [t(5, 3, 4), STATE, WEIGHTS, True, 1, 0.0, True, False, False], [t(5, 3, 2), *STATE]),
    ("VF.lstm", [t(9, 4), index(4, high=3), STATE, WEIGHTS, True, 1, 0.0, True, False], [t(9, 2), *STATE]),
    (
        "Torch._pack_padded_sequence",
        [t(5, 3, 4), t(3, dtype="int64", low=2, high=5), False],
        [t(10, 4), index(5, high=3)],
    ),
    ("Torch._pad_packed_sequence", [t(10, 4), index(5, high=3), False, 0.0, 5], [t(5, 3, 4), index(3, high=5)]),
    ("Torch._grouped_mm", [t(70, 8), t(3, 8, 4)], [t(70, 4)], {"offs": t(3, dtype="int32", low=20, high=70)}),
    ("Torch._weight_norm", [X, t(4, 1), 0], [X]),
    ("Torch._softmax", [X, 1, False], [X]),
    ("Tensor.cuda", [X, 3], [X]),
    ("Functional.fractional_max_pool2d", [t(1, 2, 8, 8), 2, 3], [t(1, 2, 3, 3)]),
]
FLAT = torch.tensor([[0.1], [0.7], [0.3]]) @ torch.tensor([[0.3, 1.1, 0.9]])  # of rank 1, but for rounding
RECORDED = [
    ("Torch.linalg.pinv", [FLAT], torch.linalg.pinv(FLAT), "pass"),
    ("Torch.linalg.pinv", [FLAT], torch.linalg.pinv(FLAT) * 2, "error"),
    ("Torch.as_strided", [MATRIX[1], [2], [1], 0], MATRIX[1].as_strided([2], [1], 0), "warning"),
    ("Torch.norm", [MATRIX, 1], torch.tensor(21.0), "pass"),
    ("Torch.norm", [MATRIX, 1], torch.tensor(9.0), "pass"),  # linalg.norm
    ("Torch.norm", [MATRIX, 1], torch.tensor(12.0), "error"),
    ("Functional.rms_norm", [SMALL, [2]], functional.rms_norm(SMALL, [2]), "pass"),
    ("Functional.rms_norm", [SMALL, [2]], functional.rms_norm(SMALL, [2], eps=0.0), "error"),
]


def results(folder, calls):
    return check(write_dump(folder, *calls, framework="pytorch"), folder / "out", workers=1).rows


def test_lossy_records_are_replayed(tmp_path):
    rows = results(tmp_path, [call(f"{name}.{at}", *rest) for at, (name, *rest) in enumerate(REPLAYED)])
    assert len(rows) == len(REPLAYED)
    assert {row.name: row.result.forward.message for row in rows if row.result.status != "pass"} == {}


def test_a_recorded_output_must_fit_one_meaning(tmp_path):
    calls = [
        call(f"{name}.{at}", [args[0].numpy(), *args[1:]], [output.numpy()])
        for at, (name, args, output, _) in enumerate(RECORDED)
    ]
    assert [row.result.status for row in results(tmp_path, calls)] == [status for *_, status in RECORDED]


@pytest.mark.parametrize("shapes", [((48, 8), (3, 8, 4)), ((3, 4, 8), (8, 48)), ((4, 48), (48, 8))])
def test_a_grouped_product_agrees_with_torchs_kernel(shapes):
    torch.manual_seed(0)
    operands, offs = [torch.randn(shape) for shape in shapes], torch.tensor([16, 16, 48], dtype=torch.int32)
    result = lookup("pytorch", "Torch._grouped_mm").reference(*operands, offs)
    torch.testing.assert_close(result, torch._grouped_mm(*operands, offs))


def test_synchronised_batch_norm_adds_up_to_batch_norm():
    def reference(name):
        return lookup("pytorch", f"Torch.batch_norm_{name}").reference

    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).double().requires_grad_() for shape in ((5, 3, 4), 3, 3))
    whole, incoming = functional.batch_norm(x, None, None, weight, bias, True), torch.randn(5, 3, 4).double()
    means, invstds = map(torch.stack, zip(*(reference("stats")(part, 1e-5) for part in x.split(3)), strict=True))
    counts = torch.tensor([12, 8])
    stats = reference("gather_stats_with_counts")(x, means, invstds, None, None, 0.1, 1e-5, counts)
    *sums, dweight, dbias = reference("backward_reduce")(incoming, x, *stats, weight, True, True, True)
    dx = reference("backward_elemt")(incoming, x, *stats, weight, *sums, counts)
    torch.testing.assert_close(reference("elemt")(x, weight, bias, *stats, 1e-5), whole)
    torch.testing.assert_close((dx, dweight, dbias), torch.autograd.grad(whole, (x, weight, bias), incoming))


@pytest.mark.parametrize("named", [{}, {"is_causal": True}, {"attn_mask": torch.eye(4, 6).bool(), "scale": 0.5}])
def test_attention_has_a_counterpart(named):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, length, 16) for length in (4, 6, 6)]
    name, theirs = to_mindspore("Functional.scaled_dot_product_attention", Arguments(inputs, named))
    result = lookup("mindspore", name).reference(*theirs.args, **theirs.kwargs)
    torch.testing.assert_close(result, functional.scaled_dot_product_attention(*inputs, **named))


@pytest.mark.parametrize(
    ("name", "args", "named", "counterpart"),
    [
        ("Torch.flatten", [MATRIX, 1], {}, "Mint.flatten"),
        ("Torch.norm", [MATRIX, 1], {}, "Mint.norm"),
        ("Torch.norm", [MATRIX], {"ord": 1}, "Mint.linalg.norm"),
        ("Tensor.__iadd__", [MATRIX, MATRIX], {}, "Mint.add"),
        ("Tensor.__iadd__", [MATRIX.half(), MATRIX], {}, "Tensor.add_"),
        ("Tensor.normal_", [MATRIX], {}, "Tensor.normal_"),
        ("Tensor.unfold", [MATRIX, 1, 2, 1], {}, None),
        ("Torch.save", [MATRIX, "file"], {}, None),
    ],
)
def test_the_choice_of_counterpart(name, args, named, counterpart):
    assert (to_mindspore(name, Arguments(args, named)) or [None])[0] == counterpart


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(("dtype", "status"), [(torch.float32, "pass"), (torch.bfloat16, "error")])
def test_fused_sgd_whose_cpu_kernel_leaves_most_half_precision_weights_as_they_were(
    tmp_path, pool, task, dtype, status
):
    torch.manual_seed(0)
    weight = torch.randn(10, 70, dtype=dtype, requires_grad=True)
    settings = {}, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {"momentum": 0.8, "dampening": 0.3}
    optimizers = [torch.optim.SGD([weight], 0.1, fused=True, maximize=not own, **own) for own in settings]
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, enabled=dtype is torch.float32)
    with record(tmp_path / "dump", framework="pytorch", task=task):
        for optimizer in optimizers * 2:
            optimizer.zero_grad()
            scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    rows = check(tmp_path / "dump", tmp_path / "out", pool=pool, device="cpu").rows
    assert [row.result.status.value for row in rows if "_fused_sgd_" in row.name] == [status] * 6
