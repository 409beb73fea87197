"""The blocked core against dense attention, whose masks are spelled out element by element."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from bench_functions.api import Arguments, Unsupported
from bench_functions.fusion import TABLES, blocked

FLASH = TABLES["mindspore"]["Functional.flash_attention_score"]
FUSION = TABLES["pytorch"]["NPU.npu_fusion_attention"]
SDPA = TABLES["pytorch"]["Functional.scaled_dot_product_attention"]
INFER = TABLES["pytorch"]["NPU.npu_fused_infer_attention_score"]
TOKEN = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
TO_LAYOUT = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked, "BLOCK_ROWS", 4)
        patch.setattr(blocked, "BLOCK_SCORES", 40)
        yield


def normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def inputs(batch=2, rows=7, columns=9, heads=4, key_heads=2, size=8):
    shared = (batch, key_heads, columns, size)
    return normal(batch, heads, rows, size), normal(*shared, seed=1), normal(*shared, seed=2)


def scores_of(q, k, scale=1.0, keep=None, bias=0):
    scores = torch.einsum("bhid,bhjd->bhij", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale + bias
    return scores if keep is None else scores.masked_fill(~keep, -torch.inf)


def dense(q, k, v, scale=1.0, keep=None, bias=0, dropout=1):
    scores = scores_of(q, k, scale, keep, bias)
    blind = scores.isinf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1) * ~blind * dropout
    return weights @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


def table(rows, columns, rule):
    return torch.tensor([[bool(rule(i, j)) for j in range(columns)] for i in range(rows)]).reshape(rows, columns).bool()


def assert_same(tested, expected, leaves=()):
    torch.testing.assert_close(tested, expected)
    if leaves:
        grad = normal(*expected.shape, seed=9).detach()
        torch.testing.assert_close(*(torch.autograd.grad(x, leaves, grad) for x in (tested, expected)))


@given(
    st.sampled_from(sorted(TO_LAYOUT)),
    st.integers(0, 6),
    st.tuples(st.integers(1, 11), st.integers(1, 11)),
    st.tuples(st.integers(-2, 12), st.integers(2, 12)),
    st.sampled_from([1, 2, 4]),
)
def test_every_layout_and_sparse_mode(layout, mode, lengths, window, key_heads):
    (rows, columns), (pre, after), prefix = lengths, window, [1, 3]
    q, k, v = inputs(2, rows, columns, key_heads=key_heads)
    shift = columns - rows
    free = normal(rows, columns) > -1
    rules = [
        lambda i, j, _: free[i, j] and -pre <= j - i <= after,
        lambda i, j, _: free[i, j],
        lambda i, j, _: j <= i,
        lambda i, j, _: j <= i + shift,
        lambda i, j, _: -pre <= j - i - shift <= after,
        *[lambda i, j, batch: j <= i + shift or j < prefix[batch]] * 2,
    ]
    keep = torch.stack([table(rows, columns, lambda i, j, b=b: rules[mode](i, j, b)) for b in range(2)])[:, None]
    mask = ~free if mode < 2 else ~keep if mode == 5 else TOKEN
    arranged = [TO_LAYOUT[layout](x) for x in (q, k, v)]
    output, peaks, totals, *_ = FUSION.reference(
        *arranged, 4, layout, None, None, mask, 0.3, 1.0, pre, after, prefix=prefix, sparse_mode=mode
    )
    assert_same(output, TO_LAYOUT[layout](dense(q, k, v, 0.3, keep)), (q, k, v))
    assert peaks.shape == totals.shape == (2, 4, rows, 8)
    assert_same((peaks + totals.log())[..., 5], scores_of(q, k, 0.3, keep).logsumexp(-1).nan_to_num(neginf=0))


def test_without_a_mask_tensor_nothing_is_discarded_and_the_scale_is_one():
    q, k, v = inputs()
    assert_same(FLASH.reference(q, k, v, 4, input_layout="BNSD", next_tokens=0, sparse_mode=2), dense(q, k, v))


@pytest.mark.parametrize(
    ("mode", "highs"), [(2, [0, 0, 0]), (3, [1, 0, 2]), (7, [1, 0, 2 - 1]), (8, [1 - 1, 0, 0])], ids=str
)
def test_packed_sequences_attend_to_themselves(mode, highs):
    sizes = [(5, 6), (0, 0), (6, 8)]
    parts = [inputs(1, rows, columns) for rows, columns in sizes]
    q, k, v = (torch.cat([x[0].transpose(0, 1) for x in side]) for side in zip(*parts, strict=True))
    q_ends, k_ends = (list(accumulate(side)) for side in zip(*sizes, strict=True))
    options = {"actual_seq_qlen": q_ends, "actual_seq_kvlen": k_ends, "sparse_mode": mode, "next_tockens": -1}
    output, peaks, *others = FUSION.reference(q, k, v, 4, "TND", atten_mask=TOKEN, **options)
    keeps = [table(*size, lambda i, j, high=high: j - i <= high) for size, high in zip(sizes, highs, strict=True)]
    filled = [(parts[0], keeps[0]), (parts[2], keeps[2])]
    expected = torch.cat([dense(*part, keep=keep)[0].transpose(0, 1) for part, keep in filled])
    assert_same(output, expected, (*parts[0], *parts[2]))
    maxima = [scores_of(*part[:2], keep=keep)[0].amax(-1) for part, keep in filled]
    assert_same(peaks[..., 0].flatten(), torch.cat([x.flatten() for x in maxima]))
    token_first = FUSION.reference(q, k, v, 4, "TND", atten_mask=TOKEN, softmax_layout="TND", **options)
    assert_same(token_first[1][..., 0], torch.cat(maxima, 1).T)
    arguments = Arguments([q, k, v, 4, "TND"], {"atten_mask": TOKEN, **options})
    assert_same(*(FUSION.canonical(arguments, list(x)) for x in (token_first, (output, peaks, *others))))


def test_the_bias_is_added_before_scaling():
    (q, k, v), bias = inputs(), normal(1, 4, 7, 9)
    arguments = Arguments([q, k, v, 4, bias], {"scalar_value": 0.5, "input_layout": "BNSD"})
    results = [
        (r.api or FLASH).reference(*r.arguments.args, **r.arguments.kwargs) for r in FLASH.restore(arguments, [])
    ]
    assert_same(results, [dense(q, k, v, 0.5, bias=bias * 0.5)])


@pytest.mark.parametrize("pse_type", [2, 3])
def test_alibi_from_slopes(pse_type):
    (q, k, v), slopes = inputs(), torch.tensor([0.5, 0.25, 0.125, 1.0])
    steps = (torch.arange(7)[:, None] + 3 - torch.arange(9)).abs().double()
    bias = -slopes[:, None, None] * steps ** (1 if pse_type == 2 else 0.5)
    speed = TABLES["mindspore"]["Functional.speed_fusion_attention"].reference
    tested = speed(q, k, v, 4, "BNSD", pse=slopes, scale=0.5, pse_type=pse_type, q_start_idx=(3,))[0]
    assert_same(tested, dense(q, k, v, 0.5, bias=bias), (q, k, v))


def test_compressed_alibi_stands_for_all_rows(monkeypatch):
    monkeypatch.setattr(blocked, "BLOCK_ROWS", 256)
    q, k, v = inputs(1, 1030, 1030, heads=2, key_heads=1)
    arguments = Arguments([q, k, v, 2, "BNSD", normal(1, 2, 1024, 1030).detach(), None, TOKEN.clone()])
    arguments.kwargs["sparse_mode"] = 2
    FUSION.constrain(arguments, torch.Generator())
    slopes = -arguments.args[5][0, :, -1, -2, None, None]
    bias = slopes * (torch.arange(1030) - torch.arange(1030)[:, None])
    assert slopes.min() > 0
    assert_same(FUSION.reference(*arguments.args, sparse_mode=2)[0], dense(q, k, v, 1.0, ~TOKEN[:1030, :1030], bias))


def test_sink_joins_the_softmax():
    (q, k, v), sink = inputs(key_heads=4), normal(4)
    logits = torch.cat([scores_of(q, k), sink.view(4, 1, 1).expand(2, 4, 7, 1)], -1)
    assert_same(FUSION.reference(q, k, v, 4, "BNSD", sink=sink)[0], logits.softmax(-1)[..., :-1] @ v, (q, k, v, sink))


def test_a_given_dropout_mask_is_applied_from_its_lowest_bit():
    q, k, v = inputs(columns=8)
    kept = normal(2, 4, 7, 8) > -0.5
    packed = (kept * 2 ** torch.arange(8)).sum(-1, keepdim=True).to(torch.uint8)
    arguments = Arguments([q, k, v, 4], {"drop_mask": packed, "keep_prob": 0.75, "input_layout": "BNSD"})
    assert not FLASH.randomness.applies(arguments)
    assert len(list(FLASH.restore(arguments, []))) == 1
    tested = FLASH.reference(*arguments.args, **arguments.kwargs)
    assert_same(tested, dense(q, k, v, dropout=kept.double() / 0.75), (q, k, v))


def test_wholly_masked_rows_are_not_judged_and_have_readings():
    q, k, v = inputs()
    mask = table(7, 9, lambda i, j: i == 2 or j > 5)
    arguments = Arguments([q, k, v, 4], {"attn_mask": mask, "input_layout": "BNSD"})
    results = [(r.api or FLASH).reference(*arguments.args, **arguments.kwargs) for r in FLASH.restore(arguments, [])]
    rows = [torch.zeros(2, 4, 8).double(), v.mean(2).repeat_interleave(2, 1), dense(q, k, v)[:, :, 2]]
    assert_same([x[:, :, 2] for x in results], rows)
    for result in results:
        assert_same(FLASH.canonical(arguments, [result])[0], dense(q, k, v, keep=~mask))


@pytest.mark.parametrize(
    ("shape", "options", "rule"),
    [
        ((2, 1, 7, 9), {"pre_tokens": 65536, "next_tokens": 0}, lambda i, j: j > i),
        ((7, 9), {"pre_tokens": 2, "next_tokens": 1}, lambda i, j: not -2 <= j - i <= 1),
        ((2048, 2048), {"sparse_mode": 3}, None),
    ],
)
def test_synthetic_masks_are_rebuilt_from_the_window(shape, options, rule):
    mask = (torch.rand(shape) < 0.5).to(torch.uint8)
    FLASH.constrain(Arguments([*inputs(), 4], {"attn_mask": mask, "input_layout": "BNSD", **options}), None)
    assert (mask.bool() == (table(7, 9, rule) if rule else TOKEN)).all()


def test_synthetic_masks_leave_every_query_a_key():
    hiding, keeping, additive = torch.ones(7, 9).bool(), torch.zeros(2, 1, 7, 9).bool(), torch.full((7, 9), -torch.inf)
    FLASH.constrain(Arguments([*inputs(), 4], {"attn_mask": hiding, "input_layout": "BNSD"}), None)
    for mask in (keeping, additive):
        SDPA.constrain(Arguments([*inputs(key_heads=4), mask]), None)
    assert (~hiding).any(-1).all() and keeping.any(-1).all() and additive.isfinite().any(-1).all()


@pytest.mark.parametrize(
    ("shapes", "mask", "options"),
    [
        ([(2, 4, 7, 8), (2, 2, 9, 8), (2, 2, 9, 3)], None, {"is_causal": True, "enable_gqa": True}),
        ([(2, 4, 7, 8), (2, 2, 9, 8), (2, 1, 9, 8)], None, {"enable_gqa": True, "scale": 0.1}),
        ([(7, 8), (9, 8), (9, 8)], (7, 9), {}),
        ([(7, 8), (9, 8), (9, 8)], None, {"dropout_p": 1.0}),
        ([(3, 7, 8), (1, 9, 8), (3, 9, 8)], (3, 1, 9), {}),
        ([(2, 1, 7, 8), (1, 3, 9, 8), (3, 9, 8)], (2, 1, 7, 9), {}),
        ([(2, 3, 2, 7, 8), (2, 3, 2, 9, 8), (2, 3, 2, 9, 8)], (3, 1, 7, 9), {}),
        ([(2, 2, 0, 8), (2, 2, 9, 8), (2, 2, 9, 8)], None, {}),
    ],
)
@pytest.mark.parametrize("additive", [False, True])
def test_torch_attention_with_any_leading_axes(shapes, mask, options, additive):
    leaves = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    if mask:
        options = {**options, "attn_mask": normal(*mask) if additive else normal(*mask) > -1}
    expected = functional.scaled_dot_product_attention(*leaves, **options)
    assert_same(
        SDPA.reference(*leaves, **options), expected, leaves + [options["attn_mask"]] * additive if mask else leaves
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_half_precision_it_errs_as_a_flash_kernel_does(dtype):
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs(1, 24, 24, 4, 4, 16)]
    grad = normal(1, 4, 24, 16).detach().to(dtype)

    def results(function, precision):
        output = function(*(x.to(precision) for x in leaves), is_causal=True)
        return output, *torch.autograd.grad(output, leaves, grad.to(precision))

    exact = [x.double() for x in results(SDPA.reference, torch.float64)]
    pairs = zip(results(SDPA.reference, dtype), results(functional.scaled_dot_product_attention, dtype), strict=True)
    for (control, kernel), truth in zip(pairs, exact, strict=True):
        assert control.dtype == dtype
        assert 0.4 < (control - truth).norm() / (kernel - truth).norm() < 2.5


@pytest.mark.parametrize("layout", ["SBH", "TND"])
def test_the_explicit_gradient_is_autograds(layout):
    packed = {"actual_seq_qlen": [3, 7], "actual_seq_kvlen": [4, 9]} if layout == "TND" else {}
    arrange = TO_LAYOUT.get(layout, lambda x: x[0].transpose(0, 1))
    leaves = [arrange(x).detach().requires_grad_() for x in inputs()]
    options = {"atten_mask": TOKEN, "sparse_mode": 3, **packed}
    output, peaks, totals, *_ = FUSION.reference(*leaves, 4, layout, scale=0.4, **options)
    grad = normal(*output.shape).detach()
    saved = {"attention_in": output * 0, "softmax_max": peaks * 0, "softmax_sum": totals * 0}
    row = TABLES["pytorch"]["NPU.npu_fusion_attention_grad"]
    arguments = Arguments([*(x.detach() for x in leaves), grad, 4, layout], {"scale_value": 0.4, **options, **saved})
    row.constrain(arguments, None)
    assert_same(row.reference(*arguments.args, **arguments.kwargs)[:3], torch.autograd.grad(output, leaves, grad))


def test_prompt_attention_is_causal_only_with_a_mask_and_heeds_lengths():
    q, k, v = inputs()
    row = TABLES["mindspore"]["Functional.prompt_flash_attention"]
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD"}
    assert_same(row.reference(q, k, v, **options), dense(q, k, v))
    tested = row.reference(q, k, v, TOKEN, [7, 4], [9, 5], sparse_mode=3, **options)
    short = dense(q[1:, :, :4], k[1:, :, :5], v[1:, :, :5], keep=table(4, 5, lambda i, j: j <= i + 1))
    assert_same(tested[1:, :, :4], short)
    arguments = Arguments([q, k, v, TOKEN, [7, 4], [9, 5]], {"sparse_mode": 3, **options})
    assert not row.canonical(arguments, [torch.ones_like(q)])[0][1, :, 4:].any()


def test_incremental_attention_reads_pages_padding_and_quantised_caches():
    q, k, v = inputs(rows=1, columns=8)
    row = TABLES["mindspore"]["Functional.incre_flash_attention"]
    options = {"num_heads": 4, "num_key_value_heads": 2, "scale_value": 0.3}
    flat_q, flat_k, flat_v = (TO_LAYOUT["BSH"](x) for x in (q, k, v))

    def expected(keep, k=k, v=v):
        return TO_LAYOUT["BSH"](dense(q, k, v, 0.3, keep[:, None, None]))

    pages, order = torch.tensor([[3, 0], [1, 2]]), torch.tensor([1, 2, 3, 0])
    paged = [[x.reshape(4, 4, 16)[order]] for x in (flat_k, flat_v)]
    tested = row.reference(flat_q, *paged, None, [8, 5], block_table=pages, block_size=4, **options)
    assert_same(tested, expected(table(2, 8, lambda b, j: j < [8, 5][b])))
    tested = row.reference(flat_q, [flat_k], [flat_v], None, [6, 3], kv_padding_size=torch.tensor(1), **options)
    assert_same(tested, expected(table(2, 8, lambda b, j: [1, 4][b] <= j < 7)))
    mask, scales = normal(2, 8) > 0.5, normal(2, 16).detach()
    small_k, small_v = ((x * 20).to(torch.int8) for x in (k, v))
    caches = [[TO_LAYOUT["BSH"](x)] for x in (small_k, small_v)]
    tested = row.reference(flat_q, *caches, mask, antiquant_scale=scales, antiquant_offset=scales * 0 + 2, **options)
    restored = [(x + 2.0) * scale.view(2, 1, 8) for x, scale in zip((small_k, small_v), scales, strict=True)]
    assert_same(tested, expected(~mask, *restored))


def test_fused_inference_changes_layout_and_returns_the_logsumexp():
    q, k, v = inputs()
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD_BSND", "softmax_lse_flag": True}
    output, logsumexp = INFER.reference(
        q[..., :5], k[..., :5], v, query_rope=q[..., 5:], key_rope=k[..., 5:], **options
    )
    assert_same(output, dense(q, k, v).transpose(1, 2))
    assert_same(logsumexp, scores_of(q, k).logsumexp(-1, keepdim=True))
    with pytest.raises(Unsupported, match="quant_scale2"):
        INFER.reference(q, k, v, quant_scale2=torch.ones(1), **options)
