"""Each fusion operator against another formulation of it: torch's own layer, a loop, or a closed form."""

import math

import pytest
import torch
from torch.nn import functional

from bench_functions.api import Arguments, Unsupported
from bench_functions.fusion import TABLES

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def npu(name):
    return TABLES["pytorch"][f"NPU.npu_{name}"].reference


def ops(name):
    return TABLES["mindspore"][f"Functional.{name}"].reference


def same_with_gradients(tested, expected, *leaves):
    grad = torch.randn_like(expected)
    close(*((y, *torch.autograd.grad(y, leaves, grad, retain_graph=True)) for y in (tested, expected)))


@pytest.mark.parametrize("covered", [(5,), (4, 5)])
def test_rms_norms(covered):
    x, other, gamma = normal(3, 4, 5), normal(3, 4, 5), normal(*covered)
    for function in (npu("rms_norm"), ops("rms_norm")):
        y, factor = function(x, gamma)
        same_with_gradients(y, functional.rms_norm(x, covered, gamma, 1e-6), x, gamma)
        close(x * factor * gamma, y)
    close(npu("rms_norm_backward")(other, x, gamma, factor), torch.autograd.grad(y, (x, gamma), other))
    close(npu("gemma_rms_norm")(x, gamma, 0.1)[0], functional.rms_norm(x, covered, gamma + 1, 0.1))
    y, _, total = ops("add_rms_norm")(x, other, gamma, 0.1)
    same_with_gradients(y + total, functional.rms_norm(x + other, covered, gamma, 0.1) + x + other, x, other, gamma)


def test_statistics_stay_float32_and_the_sum_may_be_rounded_first():
    x, other, gamma = (torch.randn(shape).half() for shape in ((3, 8), (3, 8), 8))
    row = TABLES["pytorch"]["NPU.npu_add_rms_norm"]
    assert [y.dtype for y in row.reference(x, other, gamma)] == [torch.half, torch.float, torch.half]
    rounding = row.restore(Arguments([x, other, gamma]), [])[1].api.reference
    close(rounding(x.double(), other.double(), gamma.double())[1], npu("rms_norm")((x + other).double(), gamma)[1])


def test_layer_and_group_norms():
    x, other, gamma, beta = normal(2, 6, 6), normal(2, 6, 6), normal(6), normal(6)
    close(ops("add_layer_norm")(x, other, gamma, beta)[:3], torch.native_layer_norm(x + other, (6,), gamma, beta, 1e-5))
    y, mean, factor = torch.native_layer_norm(0.3 * x + other, (6,), gamma, beta, 1e-6)
    close(npu("deep_norm")(x, other, beta, gamma), (mean, factor, y))
    close(
        npu("layer_norm_eval")(x, (6,), gamma, beta, 0.5),
        (x - x.mean(-1, True)) / (x.var(-1, False, True) + 0.5).sqrt() * gamma + beta,
    )
    y, mean, factor = torch.native_group_norm(x, gamma, beta, 2, 6, 6, 3, 1e-5)
    close(npu("group_norm_silu")(x, gamma, beta, 3), (functional.silu(y), mean, factor))
    close(npu("group_norm_swish")(x, 3, gamma, beta, swish_scale=2.0)[0], functional.silu(2 * y) / 2)


def test_rotary_embedding_is_a_complex_product():
    x, angle, grad = normal(2, 3, 8), normal(3, 4), normal(2, 3, 8)
    turn = torch.polar(torch.ones_like(angle), angle)
    halves = torch.complex(x[..., :4], x[..., 4:]) * turn
    cos, sin = angle.cos().repeat(1, 2), angle.sin().repeat(1, 2)
    same_with_gradients(npu("rotary_mul")(x, cos, sin), torch.cat([halves.real, halves.imag], -1), x, angle)
    pairs = torch.view_as_real(torch.view_as_complex(x.view(2, 3, 4, 2)) * turn).flatten(-2)
    paired = angle.cos().repeat_interleave(2, -1), angle.sin().repeat_interleave(2, -1)
    close(npu("rotary_mul")(x, *paired, rotary_mode="interleave"), pairs)
    close(ops("rotary_position_embedding")(x, *paired, 1), pairs)
    matrix = (torch.eye(8).roll(4, 1).triu() - torch.eye(8).roll(4, 1).tril()).double()
    close(npu("rotary_mul")(x, cos, sin, rotate=matrix), npu("apply_rotary_pos_emb")(grad, x, cos, sin)[1])
    expected = grad * cos - (grad * sin) @ matrix, (grad * x).sum(0), (grad * (x @ matrix)).sum(0)
    close(npu("rotary_mul_backward")(grad, x, cos, sin), expected)


def test_gated_activations():
    x, grad = normal(4, 6), normal(2, 6)
    a, b = x[:2], x[2:]
    close(ops("swiglu")(x, dim=0), a / (1 + (-a).exp()) * b)
    s = a.sigmoid()
    close(npu("swiglu_backward")(grad, x, 0), torch.cat([grad * b * s * (1 + a * (1 - s)), grad * a * s]))
    exact = x * (1 + (x / math.sqrt(2)).erf()) / 2
    close(npu("geglu")(x, 0, 0), (a * exact[2:], exact[2:]))
    close(npu("gelu_mul")(x), exact[:, :3] * x[:, 3:])
    gate = x[:, ::2].clamp(max=0.5)
    close(npu("clipped_swiglu")(x, limit=0.5), ops("fast_gelu")(gate) * (x[:, 1::2].clamp(-0.5, 0.5) + 1))


def test_fast_gelu():
    x, grad = normal(50) * 20, normal(50)
    close(npu("fast_gelu")(x), x * (0.851 * (x - x.abs())).exp() / (1 + (-1.702 * x.abs()).exp()))
    s = (1.702 * x).sigmoid()
    close(npu("fast_gelu_backward")(grad, x), grad * s * (1 + 1.702 * x * (1 - s)))


def test_masked_softmax():
    x, grad, mask = normal(2, 3, 4, 4), normal(2, 3, 4, 4), torch.ones(1, 1, 4, 4).triu(1).bool()
    y = npu("scaled_masked_softmax")(x, mask, 0.5)
    weights = (x / 2).exp().tril()
    close(y, weights / weights.sum(-1, keepdim=True))
    close(npu("scaled_masked_softmax_backward")(grad, y, mask, 0.5, False), torch.autograd.grad(y, x, grad)[0])
    row, hidden = TABLES["pytorch"]["NPU.npu_scaled_masked_softmax"], Arguments([x, ~mask])
    assert row.canonical(hidden, [x * 0 + 1])[0].sum(-1)[0, 0].tolist() == [4, 4, 4, 0]


def test_products_transposes_and_losses():
    x, weight, grad = normal(3, 4), normal(5, 4), normal(3, 5)
    close(npu("linear_backward")(grad, x, weight), (grad @ weight, grad.T @ x))
    close(TABLES["pytorch"]["NPU.matmul_backward"].reference(grad, x, weight.T, (False, True)), (None, x.T @ grad))
    cube = normal(2, 3, 4)
    y = npu("confusion_transpose")(cube, (2, 0, 1), (8, 3), True)
    close(y, torch.einsum("abc->cab", cube).reshape(8, 3))
    close(npu("confusion_transpose_backward")(y, (2, 0, 1), (2, 3, 4), False), cube)
    y = npu("confusion_transpose")(cube, (1, 0), (6, 4), False)
    close(npu("confusion_transpose_backward")(y, (1, 0), (2, 3, 4), True), cube)
    target = torch.tensor([0, 3, 1])
    losses = x.logsumexp(-1) - x[range(3), target]
    close(npu("cross_entropy_loss")(x, target)[0], losses.mean()[None])
    close(npu("softmax_cross_entropy_with_logits")(x, functional.one_hot(target, 4)), losses)
    close(npu("sort_v2")(x, 0, True)[0], x.amax(0))


def test_tokens_go_to_their_experts_and_back():
    tokens, probs, experts = normal(5, 3), normal(5, 2), torch.tensor([[1, 0], [2, 1], [0, 2], [1, 0], [0, 1]])
    permuted, places = ops("moe_token_permute")(tokens, experts)
    close(permuted, torch.cat([tokens[(experts == expert).any(1)] for expert in range(3)]))
    same_with_gradients(ops("moe_token_unpermute")(permuted, places, probs), tokens * probs.sum(1, True), tokens, probs)
    permuted, places = npu("moe_token_permute")(tokens, experts, 8)
    close(npu("moe_token_unpermute")(permuted, places, probs), tokens * (probs * (experts < 2)).sum(1, True))


def test_gating_routing_and_combining_make_a_mixture():
    x, logits, weight, bias, skip = normal(6, 4), normal(6, 3), normal(3, 4, 5), normal(3, 5), normal(6, 5)
    scales, experts, rows = npu("moe_gating_top_k_softmax")(logits, None, 2)
    close((scales, experts.long()), tuple(logits.softmax(-1).topk(2)))
    expanded, places, ordered = npu("moe_init_routing")(x, rows, experts, 6)
    ends = npu("moe_compute_expert_tokens")(ordered, 3)
    (products,) = npu("grouped_matmul")([expanded], [weight], group_list=ends, split_item=3, group_type=0)
    gates = torch.zeros_like(logits).scatter(1, experts.long(), scales)
    expected = skip + torch.einsum("te,tk,ekn->tn", gates, x, weight) + gates @ bias
    same_with_gradients(
        npu("moe_finalize_routing")(products, skip, None, bias, scales, places, experts), expected, x, weight
    )


def test_tied_experts_are_equally_right_and_finished_rows_are_marked():
    row, given = (
        TABLES["pytorch"]["NPU.npu_moe_gating_top_k_softmax"],
        Arguments([torch.tensor([[1.0, 1.0, 0.0]] * 2), None, 1]),
    )
    values, _, rows = row.reference(*given.args)
    forms = [row.canonical(given, [values, torch.full((2, 1), expert), rows])[1] for expert in range(3)]
    assert forms[0].equal(forms[1]) and not forms[0].equal(forms[2])
    assert row.reference(given.args[0], torch.tensor([False, True]))[1].tolist() == [[0], [3]]


def test_grouped_matmul_forms():
    x, weight, bias, sizes = normal(6, 4), normal(3, 4, 5), normal(3, 5), torch.tensor([2, 0, 4])
    owner = torch.arange(3).repeat_interleave(sizes)
    expected = torch.einsum("tk,tkn->tn", x, weight[owner]) + bias[owner]
    close(TABLES["pytorch"]["MindSpeed.npu_gmm_v2"].reference(x, weight, bias=bias, group_list=sizes), expected)
    close(torch.cat(npu("grouped_matmul")(x.split([2, 0, 4]), tuple(weight), bias=tuple(bias))), expected)
    by_sum = ops("grouped_matmul")([x], [expected], group_list=[2, 2, 6], split_item=3, group_type=2, transpose_a=True)
    close(by_sum[0], torch.einsum("te,tk,tn->ekn", functional.one_hot(owner).double(), x, expected))
    given = Arguments([[x], [weight]], {"group_list": torch.tensor([9, 1, 3]), "split_item": 2})
    TABLES["pytorch"]["NPU.npu_grouped_matmul"].constrain(given, torch.Generator())
    assert given.kwargs["group_list"].diff().min() >= 0 and given.kwargs["group_list"][-1] == 6
    with pytest.raises(Unsupported, match="scale"):
        npu("grouped_matmul")([x], [weight], scale=[bias])


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_steps_follow_torchs_optimizers(amsgrad):
    betas, start = (0.75, 0.875), normal(7).detach()
    weights = [start.clone().requires_grad_() for _ in range(2)]
    optimizers = (
        torch.optim.AdamW(weights[:1], 0.25, betas, 2**-10, 0.5, amsgrad, maximize=amsgrad),
        torch.optim.Adam(weights[1:], 0.25, betas, 0.0),
    )
    decayed = plain = (start, start * 0, start * 0)
    peak = start * 0
    for step in range(3):
        grad = weights[0].grad = weights[1].grad = normal(7).detach() / 3**step
        powers, later = [beta**step for beta in betas], [beta ** (step + 1) for beta in betas]
        decayed = npu("apply_adam_w")(*powers, 0.25, 0.5, *betas, 2**-10, grad, peak, amsgrad, amsgrad, out=decayed)
        plain = npu("apply_adam")(*later, 0.25, *betas, 0.0, grad, False, False, out=plain)
        peak = peak.maximum(decayed[2])
        for optimizer in optimizers:
            optimizer.step()
    close([decayed[0], plain[0]], weights)
