"""Small, valid calls of Ascend's fused operators, in the dtypes and spellings that their callers use."""

from functools import cache

import torch

from bench_functions.api import Arguments

BF16, FP8, E8M0, FP4 = torch.bfloat16, torch.float8_e4m3fn, 293, 296  # the last two as torch_npu numbers them


def x(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def single(*shape):
    return torch.randn(shape)


def scales(*shape, size=0.01):
    return (torch.rand(shape) + 0.5) * size


def levels(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def nibbles(*shape, dtype=torch.int32):
    return torch.randint(-(2**31), 2**31, shape).to(dtype)


def exponents(*shape):
    return torch.randint(122, 128, shape, dtype=torch.uint8)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def longs(*values):
    return torch.tensor(values)


def call(*args, **kwargs):
    return Arguments(list(args), kwargs)


def packed_scale(scale, offset=0):
    return scale.view(torch.int32).long() & 0xFFFFE000 | 1 << 46 | (offset & 511) << 37


def training():
    state = [single(4, 8), single(4, 8), single(4, 8).abs()]
    statistics = [x.expand(-1, -1, -1, 8).clone() for _ in "ab" for x in (single(2, 2, 5, 1), scales(2, 2, 5, 1) * 300)]
    packed = [x[0].transpose(0, 1).contiguous() for x in statistics]
    return {
        "NPU._npu_matmul_add_fp32": [call(x(6, 4), x(6, 8), single(4, 8))],
        "MindSpeed.npu_matmul_add_fp32": [call(x(6, 4), x(6, 8), single(8, 4))],
        "MindSpeed.npu_groupmatmul_add_fp32": [call(x(6, 4), x(6, 8), longs(2, 2, 6), single(4, 24))],
        "NPU.npu_grouped_matmul_add_": [
            call(single(3, 4, 8), x(6, 4), x(6, 8), longs(2, 2, 6)),
            call(single(3, 4, 8), x(6, 4), x(6, 8), longs(2, 0, 4), group_list_type=1),
        ],
        "MindSpeed.npu_ring_attention_update": [
            call(x(5, 2, 16), *statistics[:2], x(5, 2, 16), *statistics[2:]),
            call(x(5, 2, 8), *packed[:2], x(5, 2, 8), *packed[2:], longs(0, 2, 5), "TND"),
        ],
        "MindSpeed.npu_apply_fused_adamw_v2": [
            call(state[0], single(4, 8), *state[1:], None, longs(3), lr=0.1, weight_decay=0.1),
            call(state[0], x(4, 8), *state[1:], single(4, 8).abs(), longs(1), 0.1, amsgrad=True, maximize=True),
        ],
        "MindSpeed.npu_apply_fused_ema_adamw": [
            call(
                single(4, 8),
                *state,
                single(4, 8),
                longs(3),
                0.1,
                0.9,
                mode=mode,
                bias_correction=mode,
                weight_decay=0.1,
            )
            for mode in (1, 0)
        ],
        "Primitive.AdamW": [call(*state, state[2].clone(), single(4, 8), longs(2), 0.1, 0.9, 0.99, 0.1, 1e-8)],
        "Torch._amp_foreach_non_finite_check_and_unscale_": [
            call([single(4), single(2, 3) * factor], torch.zeros(1), torch.full((1,), 0.25))
            for factor in (1, torch.inf)
        ],
        "Torch._amp_update_scale_": [
            call(torch.full((1,), 1024.0), ints(count), torch.full((1,), found), 2.0, 0.5, 3)
            for count, found in ((0, 0.0), (2, 0.0), (1, 1.0))
        ],
        "NPU._npu_dtype_cast": [call(x(4, 4), torch.float32)],
        "NPU.npu_dtype_cast": [call(single(4, 4), BF16)],
        "Primitive.InplaceCopy": [call(x(4, 4), single(4))],
        "Primitive.Scatter": [call(single(4, 2), 0, longs([3, 0], [1, 2]), single(2, 2))],
        "Primitive.LRN": [call(single(1, 6, 2, 2), depth_radius=2)],
    }


def routing():
    chosen = longs([0, 2], [1, 2], [0, 3], [2, 3], [0, 2])
    routes = torch.zeros(5, 4, dtype=torch.bool).scatter(1, chosen, True)
    went, padded, probs = ints(0, 4, 3, 5, 1, 8, 6, 9, 2, 7), ints(0, 2, 1, 0, 0, 1, 2, 3), x(5, 4).abs()
    ordered, order = padded.sort(stable=True)
    unpermute = [
        call(x(10, 8), went, [5, 8], probs=probs, routing_map=routes),
        call(x(8, 8), padded, [5, 8], probs=probs, routing_map=routes, drop_and_pad=True),
        call(x(10, 8), went, [5, 8]),
    ]
    tokens, experts, counted = x(5, 32), chosen.int(), {"expert_num": 4, "expert_tokens_num_flag": True}
    gate = {"k_group": 2, "group_count": 4, "group_select_mode": 1, "norm_type": 1, "routed_scaling_factor": 2.5}
    return {
        "NPU.npu_moe_token_permute_with_routing_map": [
            call(x(5, 8), routes, probs=probs, num_out_tokens=10),
            call(x(5, 8), routes, probs=probs, num_out_tokens=8, drop_and_pad=True),
        ],
        "NPU.npu_moe_token_permute_with_routing_map_grad": [
            call(x(10, 8), x(10), went, routes, 4, 5, False),
            call(x(8, 8), x(8), padded, routes, 4, 5, True),
        ],
        "NPU.npu_moe_token_unpermute_with_routing_map": unpermute,
        "NPU._npu_moe_token_unpermute_with_routing_map": unpermute,
        "NPU.npu_moe_token_unpermute_with_routing_map_grad": [
            call(x(5, 8), went, went.clone(), routes, x(10, 8), probs, False, [5, 8]),
            call(x(5, 8), order.int(), ordered, routes, x(8, 8), probs, True, [5, 8]),
        ],
        "NPU.npu_moe_init_routing_v2": [
            call(tokens, experts, expert_tokens_num_type=1, active_expert_range=[1, 3], **counted),
            call(tokens, experts, scale=scales(5), row_idx_type=1, active_expert_range=[0, 3], **counted),
            call(tokens, experts, scale=scales(4, 32), quant_mode=1, expert_tokens_num_type=2, **counted),
            call(tokens, experts, scale=scales(1, size=30), offset=single(1), quant_mode=0, active_num=7, **counted),
            call(tokens, experts, drop_pad_mode=1, expert_capacity=2, expert_tokens_num_type=1, **counted),
        ],
        "Primitive.MoeInitRoutingV2": [
            call(tokens, experts, 0, 0, 4, 0, 1, False),
            call(tokens, experts, 0, 2, 4, 1, 0, True),
        ],
        "Primitive.MoeInitRouting": [call(tokens, torch.arange(10).view(2, 5).T.contiguous().int(), experts, 5)],
        "Primitive.MoeGatingTopKSoftmax": [call(x(5, 8), None, 2)],
        "Primitive.MoeComputeExpertTokens": [call(ints(0, 0, 1, 3), 4)],
        "Primitive.MoeFinalizeRouting": [call(x(10, 8), x(5, 8), None, x(4, 8), x(5, 2), went, experts)],
        "NPU.npu_moe_gating_top_k": [call(x(6, 32), 3, bias=x(32), **gate), call(single(6, 32), 3, out_flag=True)],
        "VllmAscend.moe_gating_top_k": [call(x(6, 32), 3, 2, 4, 0, 1, 0, False, 1.0, 1e-20, x(32))],
        "Primitive.FusedAddTopKDiv": [call(x(6, 32), x(32).abs(), 4, 2, 2, 3)],
        "NPU._npu_group_topk": [call(x(6, 32), k=2, group_num=4, n=2)],
        "Primitive.GroupTopk": [call(x(6, 32), torch.arange(1024).int(), 4, 2, 2)],
        "NPU.npu_top_k_top_p": [
            call(single(3, 40), scales(3, size=0.6), ints(5, 40, 12)),
            call(x(3, 40), k=ints(5, 1, 9)),
        ],
    }


def serving():
    keys, values, table, lengths = x(6, 16, 2, 16), x(6, 16, 2, 16), ints([4, 1], [0, 5], [3, 2]), ints(20, 7, 32)
    rows, slots, heads = [x(3, 2, 16), x(3, 2, 16)], ints(17, -1, 80), {"head_num": 4, "kv_head_num": 2}
    unpadded = [x(7, 4, 16), x(7, 2, 16), x(7, 2, 16), ints(3, 4), 0.25, 4, 2]
    causal = torch.cat([torch.ones(2, 32).triu(length - 1) for length in lengths.tolist()]).to(BF16)
    angles, positions = [x(2, 1, 3, 16), x(2, 1, 3, 16)], torch.randint(20, (3, 5))
    latent, caches = [x(2, 1, 3, 48), x(32), *angles], [x(4, 16, 1, 16), x(4, 16, 1, 32)]
    scattered = [x(5, 4, 3), longs([1, 2], [4, 0]), x(2, 3)]
    weights = [x(64, 32) / 8, x(32, 96) / 6, x(2, 32, 32) / 6, x(64, 48) / 8, x(32), x(32), x(3, 16), x(3, 16)]
    int8 = [levels(3, 64), levels(64, 32), levels(32, 96), weights[2], levels(64, 48), *weights[4:]]
    dequantising = {"dequant_scale_x": scales(3, 1), "dequant_scale_w_dq": scales(1, 32)}
    dequantising |= {"dequant_scale_w_uq_qr": scales(1, 96), "dequant_scale_w_dkv_kr": scales(1, 48)}
    unit = torch.nn.functional.normalize
    delta = [unit(x(5, 2, 16), dim=-1), unit(x(5, 2, 16), dim=-1), x(5, 4, 16)]
    gates = {"beta": torch.rand(5, 4).to(BF16), "g": -torch.rand(5, 4), "actual_seq_lengths": ints(2, 3), "scale": 0.25}
    adapters, shrink, expand = longs(1, -1, 0, 1), [x(4, 16), x(2, 8, 16)], [single(4, 8), x(2, 16, 8)]
    return {
        "NPU._npu_reshape_and_cache": [call(*rows, keys, values, slot_indices=slots)],
        "NPU.npu_scatter_pa_kv_cache": [
            call(*rows, key_cache=keys, value_cache=values, slot_mapping=slots, cache_mode="Norm"),
            call(*rows, x(6, 2, 16, 16), x(6, 2, 16, 16), slots),
        ],
        "NPU.npu_scatter_pa_cache": [call(rows[0], slots, key_cache=keys)],
        "Primitive.ReshapeAndCache": [call(x(3, 32), x(3, 32), keys, values, slots)],
        "NPU.npu_gather_pa_kv_cache": [
            call(keys, values, table, ints(20, 7, 3), key=x(30, 2, 16), value=x(30, 2, 16), seq_offset=ints(0, 16, 0))
        ],
        "NPU.npu_scatter_nd_update_": [call(*scattered), call(x(5, 3), longs([4], [1]), x(2, 3))],
        "VllmAscend.npu_scatter_nd_update_v2": [call(*scattered)],
        "NPU._npu_paged_attention": [call(x(3, 4, 16), keys, values, 2, 4, 0.25, table, lengths, out=x(3, 4, 16))],
        "Primitive.PagedAttention": [
            call(x(3, 64), keys, values, table, lengths, **heads, scale_value=0.25),
            call(x(6, 64), keys, values, table, lengths, None, None, causal, ints(2, 2, 2), **heads, scale_value=0.25),
            call(x(3, 64), keys, keys.clone(), table, lengths, **heads, scale_value=0.25, mla_v_dim=8),
        ],
        "Primitive.PagedAttentionMask": [
            call(x(3, 64), keys, values, table, lengths, None, None, x(3, 4, 1, 32), **heads, scale_value=0.25)
        ],
        "NPU._npu_flash_attention_unpad": [call(*unpadded, x(7, 4, 16))],
        "NPU._npu_flash_attention_unpad_v2": [call(*unpadded, out=x(7, 4, 16), kernel_type=2)],
        "NPU.npu_attention_update": [
            call([single(6), single(6)], [single(6, 8), single(6, 8)], kind) for kind in (1, 0)
        ],
        "NPU.npu_interleave_rope": [call(x(2, 4, 3, 16), *angles)],
        "NPU.npu_mrope": [
            call(positions[0], x(5, 64), x(5, 32), x(20, 16), 32, rotary_mode="interleave"),
            call(positions, x(5, 64), x(5, 32), x(20, 32), 32, mrope_section=[4, 6, 6]),
            call(positions, x(5, 64), x(5, 32), x(20, 32), 32, mrope_section=[6, 5, 5], cache_mode="interleave"),
        ],
        "NPU._npu_rotary_embedding": [
            call(positions[0], x(5, 64), x(5, 32), 32, x(20, 32), neox) for neox in (True, False)
        ],
        "Primitive.ApplyRotaryPosEmb": [
            call(x(2, 3, 64), x(2, 3, 32), x(6, 16), x(6, 16), ints(3, 3), cos_format=form) for form in (2, 3)
        ],
        "VllmAscend.inplace_partial_rotary_mul": [call(x(2, 4, 3, 24), *angles, "interleave", partial_slice=[8, 24])],
        "NPU.npu_kv_rmsnorm_rope_cache": [
            call(*latent, longs(5, 6, 7, 40, -1, 63), *caches, cache_mode="PA", is_output_kv=True),
            call(*latent, longs(5, 6, 7, 40, 41, 63), *caches, cache_mode="PA_NZ", epsilon=0.1),
            call(*latent, longs([0, 1, 2], [7, 2, 4]), x(2, 1, 8, 16), x(2, 1, 8, 32)),
        ],
        "NPU.npu_mla_prolog_v2": [
            call(x(3, 64), *weights, longs(5, 40, 9), *caches[::-1]),
            call(*int8, longs(5, 40, 9), *caches[::-1], cache_mode="PA_NZ", **dequantising),
        ],
        "NPU.npu_mla_prolog_v3": [
            call(x(3, 64), *weights, *caches[::-1], cache_index=longs(5, 40, 9), query_norm_flag=True, kc_scale=2.0),
            call(*int8, *caches[::-1], cache_index=longs(5, 40, 9), weight_quant_mode=2, **dequantising),
        ],
        "NPU.npu_transpose_batchmatmul": [
            call(x(3, 4, 16), x(4, 16, 16), perm_x1=(1, 0, 2), perm_y=(1, 0, 2)),
            call(x(4, 3, 16), x(4, 16, 16), perm_y=(1, 0, 2), batch_split_factor=2),
        ],
        "VllmAscend.batch_matmul_transpose": [call(x(3, 4, 16), x(4, 16, 8), x(3, 4, 8))],
        "NPU.npu_recurrent_gated_delta_rule": [
            call(
                *delta, x(7, 4, 16, 16), ssm_state_indices=ints(6, 0, 3, 1, 4), num_accepted_tokens=ints(1, 2), **gates
            )
        ],
        "VllmAscend.npu_recurrent_gated_delta_rule": [
            call(
                *delta,
                x(7, 4, 16, 16),
                ssm_state_indices=ints(6, 0, 3, 1, 4),
                **gates | {"actual_seq_lengths": ints(0, 2, 3)},
            )
        ],
        "NPU.npu_chunk_gated_delta_rule": [call(*delta, initial_state=x(2, 4, 16, 16), **gates)],
        "VllmAscend.bgmv_shrink": [call(*shrink, adapters, torch.zeros(4, 8), 0.5)],
        "VllmAscend.sgmv_shrink": [call(*shrink, longs(1, 0), longs(3, 1), torch.zeros(4, 8), 0.5)],
        "VllmAscend.bgmv_expand": [call(*expand, adapters, x(4, 24), 8, 16)],
        "VllmAscend.sgmv_expand": [call(*expand, longs(1, 0), longs(3, 1), x(4, 24), 0, 16)],
    }


def sparse():
    pages = {"block_table": ints([3, 0], [1, 2]), "actual_seq_lengths_query": ints(2, 5), "layout_query": "TND"}
    indexer = [
        call(x(2, 6, 4, 16), x(2, 9, 1, 16), x(2, 6, 4), sparse_count=5, return_value=True),
        call(
            x(5, 4, 16),
            x(4, 16, 1, 16),
            x(5, 4),
            actual_seq_lengths_key=ints(20, 4),
            layout_key="PA_BSND",
            sparse_count=6,
            **pages,
        ),
    ]
    int8 = [
        levels(5, 4, 16),
        levels(4, 16, 1, 16),
        x(5, 4, dtype=torch.half),
        scales(5, 4).half(),
        scales(4, 16, 1).half(),
    ]
    paging = {"actual_seq_lengths_key": ints(20, 4), "layout_key": "PA_BSND", "sparse_count": 6, **pages}
    picked = ints([[[0, 3, -1]], [[4, 1, 2]]], [[[2, 1, 0]], [[0, 4, -1]]])
    packed = ints([[18, 3, 7]], [[19, 0, -1]], [[1, -1, -1]], [[2, 0, 1]], [[3, 1, -1]])
    key, cache = x(2, 5, 1, 16), x(4, 16, 1, 16)
    rope = {"query_rope": x(2, 2, 4, 8), "key_rope": x(2, 5, 1, 8)}
    pages = {**pages, "actual_seq_lengths_kv": ints(20, 4), "layout_kv": "PA_BSND", "attention_mode": 2}
    attention = [
        call(x(2, 2, 4, 16), key, key.clone(), picked, 0.2, attention_mode=2, return_softmax_lse=True, **rope),
        call(x(5, 4, 16), cache, cache.clone(), packed, 0.2, query_rope=x(5, 4, 8), key_rope=x(4, 16, 1, 8), **pages),
    ]
    fields = levels(4, 16, 1, 512), x(4, 16, 1, 64).view(torch.int8), scales(4, 16, 1, 4).view(torch.int8)
    index = [x(2, 2, 3, 8), x(2, 5, 1, 8), x(2, 2, 3)]
    statistics = [single(2, 1, 2, 4), scales(2, 1, 2, 4, size=3)]
    return {
        "NPU.npu_lightning_indexer": indexer,
        "VllmAscend.npu_lightning_indexer": indexer,
        "NPU.npu_quant_lightning_indexer": [call(*int8, 0, 0, **paging)],
        "VllmAscend.npu_lightning_indexer_quant": [call(*int8, **paging)],
        "NPU.npu_sparse_flash_attention": attention,
        "VllmAscend.npu_sparse_flash_attention": attention,
        "NPU.npu_kv_quant_sparse_flash_attention": [
            call(x(5, 4, 576), torch.cat(fields, -1), torch.cat(fields, -1), packed, 0.05, 2, 2, **pages)
        ],
        "VllmAscend.npu_kv_quant_sparse_flash_attention": [
            call(x(5, 4, 576), torch.cat(fields, -1), torch.cat(fields, -1), packed, 0.05, **pages)
        ],
        "NPU.npu_sparse_lightning_indexer_grad_kl_loss": [
            call(x(2, 2, 4, 16), key, *index, picked, *statistics, 0.2, **rope)
        ],
    }


def quantised():
    tokens, norm, half = x(6, 64), [x(6, 64), x(6, 64), x(64)], torch.float16
    a, b, by_token, by_column = levels(6, 32), levels(32, 16), scales(6), scales(16)
    experts, ends, expert_scales = levels(3, 32, 64), longs(2, 2, 5), scales(3, 64)
    grouped = {"group_list": ends, "split_item": 2, "group_type": 0}
    in_strips = experts.view(3, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()
    sums = torch.randint(-9999, 9999, (6, 64), dtype=torch.int32)
    swiglu = {"weight_scale": expert_scales, "activation_scale": scales(6, 1, size=0.1), "quant_mode": 1}
    return {
        "NPU.npu_quantize": [
            call(tokens, scales(64, size=30).to(BF16), x(64), torch.qint8, -1, False),
            call(single(6, 64), scales(6, size=0.03), ints(*range(6)), torch.qint8, 0),
            call(tokens, scales(64, size=3).to(BF16), None, torch.quint4x2, -1, False),
        ],
        "NPU.npu_dynamic_quant": [
            call(tokens),
            call(x(2, 3, 64), smooth_scales=x(2, 64), group_index=ints(4, 6)),
            call(tokens, smooth_scales=x(64), dst_type=torch.quint4x2),
        ],
        "NPU.npu_dynamic_block_quant": [call(x(3, 200))],
        "NPU.npu_kronecker_quant": [call(x(3, 4, 16), x(4, 4), x(16, 16), clip_ratio=0.9, dst_dtype=torch.int32)],
        "NPU.npu_convert_weight_to_int4pack": [call(torch.randint(-8, 8, (4, 16), dtype=torch.int32))],
        "NPU.npu_add_rms_norm_quant": [
            call(*norm, scales(64, size=0.05).to(BF16), x(64), beta=x(64)),
            call(*norm, scales(64, size=20).to(BF16), None, epsilon=0.1, div_mode=False),
        ],
        "NPU.npu_add_rms_norm_dynamic_quant": [
            call(*norm, output_mask=[True, False], beta=x(64)),
            call(*norm, smooth_scale1=x(64), smooth_scale2=x(64)),
        ],
        "VllmAscend.npu_gemma_rms_norm": [call(*norm[1:], 1e-6)],
        "VllmAscend.npu_add_rms_norm_bias": [call(*norm, x(64), 1e-6)],
        "VllmAscend.npu_rms_norm_dynamic_quant": [call(*norm[1:], epsilon=1e-6)],
        "NPU.npu_dequant_swiglu_quant": [
            call(sums, group_index=longs(2, 0, 3), **swiglu),
            call(sums, group_index=longs(2, 1, 3), swiglu_mode=1, clamp_limit=3.0, **swiglu),
            call(sums, group_index=longs(2, 1, 3), swiglu_mode=2, activate_left=True, **swiglu),
        ],
        "VllmAscend.npu_dequant_swiglu_quant": [
            call(sums, group_index=longs(2, 0, 3), **swiglu),
            call(sums, group_index=longs(2, 1, 3), swiglu_mode=1, clamp_limit=3.0, **swiglu),
        ],
        "NPU.npu_quant_matmul": [
            call(a, b, by_column.to(BF16), pertoken_scale=by_token, bias=x(16), output_dtype=BF16),
            call(a, b, packed_scale(by_column), bias=sums[0, :16].clone(), output_dtype=half),
            call(a, b, by_column / 10, offset=single(16) * 9),
            call(a, b, packed_scale(by_column / 10, -7)),
            call(a, b, by_column, output_dtype=torch.int32),
            call(nibbles(6, 4), nibbles(32, 2), by_column, pertoken_scale=by_token, output_dtype=half),
            call(nibbles(6, 4), nibbles(16, 4).T, by_column, pertoken_scale=by_token, output_dtype=half),
            call(a, b, by_column, output_dtype=BF16),
        ],
        "NPU.npu_weight_quant_batchmatmul": [
            call(x(6, 32), b, by_column.to(BF16), x(16), bias=single(16)),
            call(x(6, 64, dtype=half), nibbles(64, 2), scales(2, 16).half(), antiquant_group_size=32),
        ],
        "NPU.npu_grouped_matmul": [
            call(
                [a], [experts], scale=[expert_scales.to(BF16)], per_token_scale=[by_token], output_dtype=BF16, **grouped
            ),
            call([a], [experts], output_dtype=torch.int32, **grouped),
            call(
                [x(6, 32)], [experts], antiquant_scale=[expert_scales.to(BF16)], antiquant_offset=[x(3, 64)], **grouped
            ),
            call([x(6, 32)], [x(3, 32, 16)], **grouped),
        ],
        "NPU.npu_grouped_matmul_swiglu_quant": [call(a, in_strips, ends, expert_scales, by_token)],
        "NPU.npu_grouped_matmul_swiglu_quant_v2": [call(a, [in_strips], [expert_scales], by_token, ends)],
        "VllmAscend.grouped_matmul_swiglu_quant_v2": [call(a, [experts], [expert_scales], by_token, ends)],
        "VllmAscend.grouped_matmul_swiglu_quant_weight_nz": [call(a, experts, expert_scales, by_token, ends)],
        "VllmAscend.grouped_matmul_swiglu_quant_weight_nz_tensor_list": [
            call(a, list(experts), list(expert_scales), by_token, ends)
        ],
    }


def of_ascend_950():
    rows, norm = x(70, 96) * torch.logspace(-3, 3, 96).to(BF16), [x(6, 96), x(6, 96), x(96)]
    a, b, by_row, by_column = x(6, 128, dtype=FP8), x(128, 16, dtype=FP8), exponents(6, 2, 2), exponents(2, 16, 2)
    mx = {"pertoken_scale_dtype": E8M0, "scale_dtype": E8M0, "group_sizes": [1, 1, 32], "output_dtype": BF16}
    accumulating = {"x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}
    grouped = {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0, "output_dtype": BF16, "split_item": 3}
    transposed, ends = (x(128, 6, dtype=FP8).T, exponents(4, 6, 2).transpose(0, 1)), longs(40, 128)
    fours = nibbles(6, 64, dtype=torch.uint8), nibbles(16, 64, dtype=torch.uint8).T, exponents(16, 2, 2).transpose(0, 1)
    as_scales = [part.view(torch.float8_e8m0fnu) for part in (exponents(6, 2, 2, 2), exponents(2, 2, 16, 2))]
    return {
        "NPU.npu_dynamic_mx_quant": [
            call(rows, dst_type=FP8),
            call(rows, axis=0, dst_type=torch.float8_e5m2, scale_alg=1),
            call(rows, dst_type=FP4, round_mode="round"),
        ],
        "NPU.npu_dynamic_mx_quant_with_dual_axis": [call(rows, dst_type=FP8)],
        "NPU.npu_dynamic_block_mx_quant": [call(rows, dst_type=FP8)],
        "NPU.npu_grouped_dynamic_mx_quant": [call(rows, ints(3, 3, 70), dst_type=FP8, blocksize=32)],
        "NPU.npu_rms_norm_dynamic_mx_quant": [call(*norm[1:], dst_type=FP8), call(*norm[1:], beta=x(96))],
        "NPU.npu_add_rms_norm_dynamic_mx_quant": [call(*norm, dst_type=FP8)],
        "NPU.npu_dynamic_quant": [call(rows, dst_type=FP8, quant_mode="pertensor")],
        "NPU.npu_dynamic_block_quant": [call(rows, dst_type=FP8, row_block_size=128)],
        "NPU.npu_quant_matmul": [
            call(a, b, by_column, pertoken_scale=by_row, **mx),
            call(*fours, pertoken_scale=by_row, x1_dtype=FP4, x2_dtype=FP4, **mx),
            call(a, b, scales(1, 1), pertoken_scale=scales(6, 1), output_dtype=BF16, group_sizes=[1, 128, 128]),
        ],
        "NPU.npu_transpose_quant_batchmatmul": [
            call(
                *(x(6, 2, 128, dtype=FP8), x(2, 128, 16, dtype=FP8), BF16),
                **{"x1_scale": as_scales[0], "x2_scale": as_scales[1], "group_sizes": (0, 0, 32)},
                **{"perm_x1": (1, 0, 2), "perm_x2": (0, 1, 2), "perm_y": (1, 0, 2)},
            )
        ],
        "NPU.npu_grouped_matmul_swiglu_quant_v2": [
            call(
                *(a, [x(2, 128, 128, dtype=FP8)], [exponents(2, 2, 128, 2)], by_row, longs(2, 6)),
                **{"dequant_mode": 2, "quant_mode": 2, "quant_dtype": FP8, "dequant_dtype": torch.float32},
                **{"weight_scale_dtype": E8M0, "x_scale_dtype": E8M0},
            )
        ],
        "NPU.npu_add_quant_matmul_": [
            call(
                single(6, 16),
                transposed[0],
                b,
                by_column,
                x1_scale=transposed[1][:, :2],
                group_sizes=[1, 1, 32],
                **accumulating,
            )
        ],
        "NPU.npu_add_quant_gmm_": [
            call(single(2, 6, 16), transposed[0], b, exponents(4, 16, 2), ends, x1_scale=transposed[1], **accumulating)
        ],
        "NPU.npu_grouped_matmul": [
            call(
                [a],
                [x(2, 128, 16, dtype=FP8)],
                scale=[exponents(2, 2, 16, 2)],
                per_token_scale=[by_row],
                group_list=longs(2, 6),
                group_type=0,
                **grouped,
            ),
            call(
                [transposed[0]],
                [b],
                scale=[exponents(4, 16, 2)],
                per_token_scale=[transposed[1]],
                group_list=ends,
                group_type=2,
                **grouped,
            ),
        ],
    }


def older_rows():
    """Of bench_functions/fusion, where no usual call fits. tests/fusion has their formulas."""
    heads, layout = [x(1, 2, 4, 16) for _ in range(3)], {"num_heads": 2, "input_layout": "BNSD"}
    one_query, scaled = [x(1, 2, 1, 16), *heads[1:]], {**layout, "scale_value": 0.25}
    listed, state = [one_query[0], [heads[1]], [heads[2]]], [single(4), single(4), single(4).abs()]
    gradient = call(*heads, x(1, 2, 4, 16), 2, "BNSD", scale_value=0.25)
    return {
        "Functional.flash_attention_score": [call(*heads, 2, input_layout="BNSD", scalar_value=0.25)],
        "Primitive.FlashAttentionScore": [call(*heads, head_num=2, input_layout="BNSD", scale_value=0.25)],
        "Primitive.PromptFlashAttention": [call(*heads, **scaled)],
        "Primitive.IncreFlashAttention": [call(*listed, **scaled)],
        "NPU.npu_incre_flash_attention": [call(*one_query, **scaled)],
        "NPU.npu_fused_infer_attention_score": [call(*heads, **layout, scale=0.25, softmax_lse_flag=True)],
        "NPU.npu_fused_infer_attention_score_v2": [call(*heads, num_query_heads=2, input_layout="BNSD")],
        "NPU.npu_fusion_attention_grad": [gradient],
        "NPU.npu_fusion_attention_grad_v2": [gradient],
        "NPU.npu_swiglu_backward": [call(x(4, 4), x(4, 8), -1)],
        "NPU.matmul_backward": [call(x(2, 4), x(2, 3), x(3, 4), [True, True])],
        "NPU.npu_confusion_transpose": [call(x(2, 6), (1, 0, 2), (2, 2, 3), False)],
        "NPU.npu_confusion_transpose_backward": [call(x(2, 2, 3), (1, 0, 2), (2, 3, 2), True)],
        "NPU.npu_moe_finalize_routing": [call(x(4, 8), x(2, 8), None, None, x(2, 2), ints(2, 0, 3, 1), None)],
        "NPU.npu_group_norm_silu": [call(x(2, 4, 6), x(4), x(4), 2)],
        "NPU.npu_apply_adam": [call(0.9, 0.99, 0.1, 0.9, 0.99, 1e-8, single(4), False, False, out=state)],
        "NPU.npu_apply_adam_w": [call(0.9, 0.99, 0.1, 0.1, 0.9, 0.99, 1e-8, single(4), None, False, False, out=state)],
    }


@cache
def all_calls():
    """By dumped name."""
    found = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for family in (training, routing, serving, sparse, quantised, of_ascend_950):
            for name, calls in family().items():
                found[name] = found.get(name, []) + calls
    return found


def framework_of(name):
    return "mindspore" if name.startswith(("Primitive.", "Functional.")) else "pytorch"
