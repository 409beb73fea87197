"""Each operator a second time: its documented formula, token by token, with none of the references' code.

A formula takes the call with float64 tensors, and gives None for an output that it does not state.
"""

import math
from itertools import accumulate, pairwise, product

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

FORMULAS = {}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FLOATS = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, 296: 6}


def formula(*names):
    def register(function):
        FORMULAS.update(dict.fromkeys((name if "." in name else f"NPU.{name}" for name in names), function))
        return function

    return register


def runs(lengths, are_ends=False):
    lengths = [int(length) for length in lengths]
    return [range(*ends) for ends in pairwise([0, *(lengths if are_ends else accumulate(lengths))])]


def rms(x, gamma, epsilon=1e-6):
    return x / ((x * x).mean(-1, keepdim=True) + epsilon).sqrt() * gamma


# Training

formula("npu_dtype_cast", "_npu_dtype_cast")(lambda x, dtype: torch.empty(x.shape, dtype=dtype).copy_(x))


@formula("_npu_matmul_add_fp32")
def matmul_add(x, weight, total):
    return total + sum(torch.outer(a, b) for a, b in zip(x, weight, strict=True))


formula("MindSpeed.npu_matmul_add_fp32")(lambda inputs, gradient, total: matmul_add(gradient, inputs, total))


@formula("npu_grouped_matmul_add_")
def grouped_add(total, x, weight, groups, group_list_type=0):
    parts = zip(runs(groups, not group_list_type), total.view(3, 4, 8), strict=True)
    return torch.stack([matmul_add(x[rows], weight[rows], part) for rows, part in parts]).view(total.shape)


formula("MindSpeed.npu_groupmatmul_add_fp32")(lambda x, dy, groups, total: grouped_add(total, x, dy, groups))


@formula("MindSpeed.npu_ring_attention_update")
def ring(first, peak1, sum1, second, peak2, sum2, ends=None, layout="SBH"):
    mass1, mass2, peak = sum1 * peak1.exp(), sum2 * peak2.exp(), torch.max(peak1, peak2)
    share, output = (mass1 / (mass1 + mass2))[..., 0], torch.empty_like(first)
    if layout == "SBH":
        places = [(s, b, slice(8 * n, 8 * n + 8)) for b, n, s in product(*map(range, share.shape))]
    else:
        places = [(token, head) for rows in runs(ends[1:], True) for head in range(2) for token in rows]
    for place, weight in zip(places, share.flatten(), strict=True):
        output[place] = torch.lerp(second[place], first[place], weight)
    return output, peak, (mass1 + mass2) / peak.exp()


def torch_adam(kind, var, grad, m, v, step, peak=None, betas=(0.9, 0.999), **settings):
    var = var.clone()
    var.grad = grad
    optimizer = kind([var], betas=tuple(torch.tensor(betas).tolist()), **settings)
    state = {"step": torch.tensor(float(step) - 1), "exp_avg": m.clone(), "exp_avg_sq": v.clone()}
    optimizer.state[var] = state | ({} if peak is None else {"max_exp_avg_sq": peak.clone()})
    optimizer.step()
    return var, state["exp_avg"], state["exp_avg_sq"], optimizer.state[var].get("max_exp_avg_sq")


@formula("MindSpeed.npu_apply_fused_adamw_v2")
def adam_w(var, grad, m, v, peak, step, lr, weight_decay=0, **flags):
    return torch_adam(torch.optim.AdamW, var, grad, m, v, step, peak, lr=lr, weight_decay=weight_decay, **flags)


@formula("MindSpeed.npu_apply_fused_ema_adamw")
def ema_adam(grad, var, m, v, average, step, lr, kept, mode, bias_correction, weight_decay):
    kind, step = torch.optim.AdamW if mode else torch.optim.Adam, step if bias_correction else 1e9
    new, m, v, _ = torch_adam(kind, var, grad, m, v, step, lr=lr, weight_decay=weight_decay)
    return new, m, v, new.lerp(average, kept)


@formula("Primitive.AdamW")
def primitive_adam(var, m, v, _, grad, step, lr, beta1, beta2, decay, eps):
    state = torch_adam(torch.optim.AdamW, var, grad, m, v, step + 1, None, (beta1, beta2), lr=lr, weight_decay=decay)
    return None, None, None, *state[:3]


@formula("Torch._amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients, found, factor):
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found := found.float(), factor.float())
    return *gradients, found


@formula("Torch._amp_update_scale_")
def update_scale(scale, tracker, found, *rule):
    return torch._amp_update_scale_(scale.float(), tracker, found.float(), *rule), tracker


# Routing


def routes(routing_map, count, padded):
    """(token, expert) of each permuted row."""
    pairs = []
    for expert, column in enumerate(routing_map.T.tolist()):
        own, others = ([(token, expert) for token, flag in enumerate(column) if flag == want] for want in (True, False))
        pairs += (own + others)[: count // 4] if padded else own
    return pairs


@formula("npu_moe_token_permute_with_routing_map")
def permute(tokens, routing_map, probs, num_out_tokens, drop_and_pad=False):
    pairs = routes(routing_map, num_out_tokens, drop_and_pad)
    indices = [token for token, _ in pairs] if drop_and_pad else [pairs.index(pair) for pair in sorted(pairs)]
    return torch.stack([tokens[t] for t, _ in pairs]), torch.stack([probs[p] for p in pairs]), torch.tensor(indices)


@formula("npu_moe_token_permute_with_routing_map_grad")
def permute_gradient(of_rows, of_probs, _, routing_map, experts, tokens, padded):
    def forward(x, probs):
        return permute(x, routing_map, probs, len(of_rows), padded)[:2]

    return torch.func.vjp(forward, of_rows[:tokens], routing_map.double())[1]((of_rows, of_probs))


@formula("npu_moe_token_unpermute_with_routing_map")
def unpermute(rows, indices, shape, probs=None, routing_map=None, drop_and_pad=False):
    if probs is None:
        return rows[indices].view(5, 2, -1).sum(1)
    pairs = routes(routing_map, len(rows), drop_and_pad)
    weighted = [row * probs[pair] for row, pair in zip(rows, pairs, strict=True)]
    return torch.stack([sum(y * (t == token) for y, (t, _) in zip(weighted, pairs, strict=True)) for token in range(5)])


@formula("_npu_moe_token_unpermute_with_routing_map")
def unpermute_and_save(rows, indices, shape, probs=None, routing_map=None, drop_and_pad=False):
    output = unpermute(rows, indices, shape, probs, routing_map, drop_and_pad)
    if not drop_and_pad:
        return output, None, None, None if probs is None else probs[routing_map]
    tokens, order = zip(*sorted((token, row) for row, token in enumerate(indices.tolist())), strict=True)
    return output, torch.tensor(order), torch.tensor(tokens), permute(output, routing_map, probs, 8, True)[1]


@formula("npu_moe_token_unpermute_with_routing_map_grad")
def unpermute_gradient(gradient, _, __, routing_map, rows, probs, padded, shape):
    return torch.func.vjp(lambda x, p: unpermute(x, None, shape, p, routing_map, padded), rows, probs)[1](gradient)


@formula("npu_moe_init_routing_v2")
def init_routing(x, experts, scale=None, offset=None, active_expert_range=(0, 4), quant_mode=-1, **how):
    queues = {e: [at for at, own in enumerate(experts.flatten()) if own == e] for e in range(*active_expert_range)}
    counts, capacity = [len(queue) for queue in queues.values()], how.get("expert_capacity")
    if capacity:
        queues = {e: (queue + [None] * capacity)[:capacity] for e, queue in queues.items()}
    choices = [at for queue in queues.values() for at in queue]
    went = [choices.index(at) if at in choices else -1 for at in range(10)]
    choices += [None] * (0 if capacity else 10 - len(choices))
    rows = torch.stack([0 * x[0] if at is None else x[at // 2] for at in choices])[: how.get("active_num")]
    scales = None
    if quant_mode == 0:
        rows = stored(rows * scale + offset)
    elif quant_mode == 1:
        rows, scales = by_token(rows * scale[experts.flatten()[choices]])
    elif scale is not None:
        scales = scale[[(at or 0) // 2 for at in choices]]
    pairs = [(e, count) for e, count in zip(queues, counts, strict=True) if count]
    counted = [list(accumulate(counts)), counts, (pairs + [(0, 0)] * 4)[:4]][how.get("expert_tokens_num_type", 0)]
    indices = [at or 0 for at in choices] if how.get("row_idx_type") else went
    return rows.view(4, capacity, -1) if capacity else rows, torch.tensor(indices), torch.tensor(counted), scales


@formula("Primitive.MoeInitRoutingV2")
def primitive_init_routing(x, experts, _, capacity, *__):
    rows, went, counts, _ = init_routing(x, experts, expert_capacity=capacity, expert_tokens_num_type=1)
    return rows, went, counts.cumsum(0), counts


@formula("Primitive.MoeInitRouting")
def first_init_routing(x, _, experts, active):
    rows, went, *_ = init_routing(x, experts)
    return rows, went.view(5, 2).T.flatten(), experts.flatten().sort().values


@formula("Primitive.MoeFinalizeRouting")
def finalize(rows, skip, _, bias, scales, went, experts):
    parts = [[scales[i, k] * (rows[went[i + 5 * k]] + bias[experts[i, k]]) for k in range(2)] for i in range(5)]
    return skip + torch.stack(list(map(sum, parts)))


formula("Primitive.MoeComputeExpertTokens")(lambda experts, count: (experts <= torch.arange(count)[:, None]).sum(1))
formula("Primitive.MoeGatingTopKSoftmax")(lambda x, _, k: (*x.softmax(-1).topk(k), None))


def in_best_groups(scores, count, kept, summed):
    groups = runs([len(scores) // count] * count)
    groups.sort(key=lambda group: -sum(sorted(scores[group].tolist())[-summed:]))
    return sorted(expert for group in groups[:kept] for expert in group)


@formula("npu_moe_gating_top_k")
def gate(x, k, bias=0, k_group=1, group_count=1, group_select_mode=0, norm_type=0, renorm=0, **how):
    shares = 1 / (1 + (-x).exp()) if norm_type else x.exp() / x.exp().sum(1, keepdim=True)
    chosen = [
        sorted(in_best_groups(row, group_count, k_group, 1 + group_select_mode), key=lambda e, row=row: -row[e])[:k]
        for row in shares + bias
    ]
    weights = shares.gather(1, torch.tensor(chosen))
    weights = weights / weights.sum(1, keepdim=True) if norm_type or renorm else weights
    return weights * how.get("routed_scaling_factor", 1), torch.tensor(chosen), shares


@formula("VllmAscend.moe_gating_top_k")
def vllm_gate(x, k, kept, count, mode, renorm, norm_type, _, __, ___, bias):
    return gate(x, k, bias, kept, count, mode, norm_type, renorm)


@formula("Primitive.FusedAddTopKDiv")
def sigmoid_gate(x, bias, count, kept, summed, k):
    return gate(x, k, bias, kept, count, summed - 1, 1, routed_scaling_factor=2.5)[:2]


@formula("_npu_group_topk")
def group_top_k(x, k, group_num, n):
    kept = [[expert in in_best_groups(row, group_num, k, n) for expert in range(len(row))] for row in x]
    return x * torch.tensor(kept)


formula("Primitive.GroupTopk")(lambda x, _, count, kept, summed: (None, group_top_k(x, kept, count, summed)))


@formula("npu_top_k_top_p")
def nucleus(logits, p=(2, 2, 2), k=None):
    """As samplers state it: a token stays while the likelier ones have less than p."""
    for row, mass, count in zip(logits, p, k, strict=True):
        row[row < row.topk(count).values[-1]] = -math.inf
        row[(row.softmax(0) * (row > row[:, None])).sum(1) >= mass] = -math.inf
    return logits


# Serving


def store(cache, rows, slots, in_strips=False):
    cache, size = cache.clone(), 16
    for row, slot in zip(rows.reshape(slots.numel(), -1), slots.flatten().tolist(), strict=True):
        if slot >= 0 and in_strips:
            cache.view(len(cache), -1, size, 16)[slot // size, :, slot % size] = row.view(-1, 16)
        elif slot >= 0:
            cache.view(-1, len(row))[slot] = row
    return cache


@formula("npu_scatter_pa_kv_cache")
def store_both(key, value, key_cache, value_cache, slot_mapping, cache_mode="PA_NZ"):
    return [store(*pair, slot_mapping, cache_mode == "PA_NZ") for pair in ((key_cache, key), (value_cache, value))]


formula("_npu_reshape_and_cache")(lambda *tensors, slot_indices: store_both(*tensors, slot_indices, "Norm"))
formula("Primitive.ReshapeAndCache")(lambda *tensors: (None, *store_both(*tensors, "Norm")))
formula("npu_scatter_pa_cache")(lambda key, slots, key_cache: store(key_cache, key, slots))
formula("npu_scatter_nd_update_", "VllmAscend.npu_scatter_nd_update_v2")(
    lambda x, indices, updates: x.index_put(tuple(indices.T), updates)
)


def context(cache, pages, length, start=0):
    return torch.stack([cache[pages[token // 16], token % 16] for token in range(start, start + length)])


@formula("npu_gather_pa_kv_cache")
def gather(keys, values, table, lengths, key, value, seq_offset):
    sequences = list(zip(table, lengths, seq_offset, strict=True))
    return [torch.cat([context(cache, *sequence) for sequence in sequences]) for cache in (keys, values)]


def attention(query, key, value, scale, seen=None):
    heads = (x.transpose(0, 1) for x in (query, key, value))
    return scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True).transpose(0, 1)


@formula("Primitive.PagedAttention")
def paged(query, keys, values, table, lengths, *more, scale_value, mla_v_dim=16, **_):
    results = []
    for queries, pages, length in zip(query.view(3, -1, 4, 16), table, lengths, strict=True):
        key, value = context(keys, pages, length), context(values, pages, length)[..., :mla_v_dim]
        causal = torch.arange(length) <= torch.arange(length - len(queries), length)[:, None]
        results.append(attention(queries, key, value, scale_value, causal))
    return torch.cat(results).flatten(1)


@formula("Primitive.PagedAttentionMask")
def paged_with_alibi(query, keys, values, table, lengths, _, __, alibi, scale_value, **___):
    results = [
        attention(heads, context(keys, pages, length), context(values, pages, length), scale_value, bias[..., :length])
        for heads, pages, length, bias in zip(query.view(3, 1, 4, 16), table, lengths, alibi, strict=True)
    ]
    return torch.cat(results).flatten(1)


@formula("_npu_paged_attention")
def paged_into(query, keys, values, _, __, scale, table, lengths, out):
    return paged(query, keys, values, table, lengths, scale_value=scale).view(out.shape)


@formula("_npu_flash_attention_unpad", "_npu_flash_attention_unpad_v2")
def unpadded(query, key, value, lengths, scale, *_, **__):
    return attention(query, key, value, scale, torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool())


@formula("npu_attention_update")
def merge(logs, outputs, kind):
    total = sum(log.exp() for log in logs)
    output = sum(y * (log.exp() / total)[:, None] for log, y in zip(logs, outputs, strict=True))
    return output, total.log() if kind else None


def turned(x, cos, sin, in_pairs):
    """With an angle for each element."""
    size = x.shape[-1]
    partner = [at ^ 1 if in_pairs else (at + size // 2) % size for at in range(size)]
    return x * cos + x[..., partner] * torch.tensor([1 if other < at else -1 for at, other in enumerate(partner)]) * sin


@formula("npu_interleave_rope")
def interleave_rope(x, cos, sin):
    return turned(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin, False)


@formula("npu_mrope")
def mrope(positions, query, key, cache, size, rotary_mode="half", mrope_section=None, cache_mode="default"):
    """A pair of elements is a complex number, and turns by a product."""
    turns = torch.complex(*cache[torch.atleast_2d(positions)].chunk(2, -1))
    turn, width = turns[0].clone(), cache.shape[1]
    for axis in (1, 2) if mrope_section else ():
        own = slice(axis, 3 * mrope_section[axis], 3) if cache_mode == "interleave" else runs(mrope_section)[axis]
        turn[:, own] = turns[axis][:, own]
    parts = (
        (slice(0, width // 2), slice(width // 2, width))
        if rotary_mode == "half"
        else (slice(0, width, 2), slice(1, width, 2))
    )
    for heads in (query.view(5, -1, size), key.view(5, -1, size)):
        pairs = torch.complex(heads[..., parts[0]], heads[..., parts[1]]) * turn[:, None]
        heads[..., parts[0]], heads[..., parts[1]] = pairs.real, pairs.imag
    return query, key


@formula("_npu_rotary_embedding")
def rotary_embedding(positions, query, key, size, cache, neox):
    return mrope(positions, query, key, cache, size, "half" if neox else "interleave")


@formula("Primitive.ApplyRotaryPosEmb")
def primitive_rope(query, key, cos, sin, _, cos_format):
    return [turned(x.view(6, -1, 16), cos[:, None], sin[:, None], cos_format == 3).view(x.shape) for x in (query, key)]


@formula("VllmAscend.inplace_partial_rotary_mul")
def partial_rope(x, cos, sin, _, partial_slice):
    x[..., slice(*partial_slice)] = turned(x[..., slice(*partial_slice)], cos, sin, True)
    return x


@formula("npu_kv_rmsnorm_rope_cache")
def norm_rope_cache(kv, gamma, cos, sin, slots, *caches, cache_mode="Norm", epsilon=1e-5, is_output_kv=False):
    rows = interleave_rope(kv[..., 32:], cos, sin), rms(kv[..., :32], gamma, epsilon)
    slots = slots + torch.tensor([[0], [8]]) if cache_mode == "Norm" else slots
    return *(store(*pair, slots, cache_mode == "PA_NZ") for pair in zip(caches, rows, strict=True)), *rows


@formula("npu_mla_prolog_v3")
def prolog(x, down, up, absorbed, down_kv, gamma_q, gamma_kv, sin, cos, latents, ropes, cache_index, **how):
    def scale(name):
        return how.get(f"dequant_scale_{name}", 1)

    x = x.double() * scale("x")
    compressed = norm = rms(x @ down.double() * scale("w_dq"), gamma_q, 1e-5)
    if "dequant_scale_x" in how:
        levels, steps = by_token(compressed)
        compressed = levels * steps[:, None]
    heads, kv = (compressed @ up.double() * scale("w_uq_qr")).view(3, 2, 48), x @ down_kv.double() * scale("w_dkv_kr")
    query = torch.stack([heads[:, head, :32] @ absorbed[head] for head in range(2)], 1)
    rows = rms(kv[:, :32], gamma_kv, 1e-5) * how.get("kc_scale", 1), interleave_rope(kv[:, 32:], cos, sin)
    caches = (
        store(*pair, cache_index, how.get("cache_mode") == "PA_NZ") for pair in zip((latents, ropes), rows, strict=True)
    )
    return query, interleave_rope(heads[..., 32:], cos[:, None], sin[:, None]), None, norm, None, *caches


@formula("npu_mla_prolog_v2")
def second_prolog(*tensors, **how):
    results = prolog(*tensors[:9], *tensors[10:], tensors[9], **how)
    return *results[:2], *results[5:], None


@formula("npu_transpose_batchmatmul")
def transposed(x, weight, perm_y, perm_x1=None, batch_split_factor=1):
    y = torch.einsum("mbk,bkn->mbn" if perm_x1 else "bmk,bkn->mbn", x, weight)
    return y if batch_split_factor == 1 else torch.stack(y.flatten(1).chunk(batch_split_factor, 1))


formula("VllmAscend.batch_matmul_transpose")(lambda x, weight, _: transposed(x, weight, None, True))


def delta_rule(query, key, value, beta, g, scale, state, tokens, states):
    for token, head in product(tokens, range(4)):
        k, strength, before = key[token, head // 2], beta[token, head], state[head]
        forgetting = g[token, head].exp() * (torch.eye(16) - strength * torch.outer(k, k))
        state[head] = before @ forgetting + strength * torch.outer(value[token, head], k)
        value[token, head], states[token][head] = state[head] @ query[token, head // 2] * scale, state[head]


@formula("npu_recurrent_gated_delta_rule")
def recurrent(query, key, value, state, ssm_state_indices, num_accepted_tokens, actual_seq_lengths, **gates):
    slots = [state[slot] for slot in ssm_state_indices]
    for tokens, accepted in zip(runs(actual_seq_lengths), num_accepted_tokens, strict=True):
        delta_rule(query, key, value, **gates, state=slots[tokens[accepted - 1]].clone(), tokens=tokens, states=slots)
    return value, state


@formula("VllmAscend.npu_recurrent_gated_delta_rule")
def vllm_recurrent(*tensors, actual_seq_lengths, **how):
    return recurrent(*tensors, num_accepted_tokens=[1, 1], actual_seq_lengths=actual_seq_lengths[1:], **how)


@formula("npu_chunk_gated_delta_rule")
def chunked(query, key, value, initial_state, actual_seq_lengths, **gates):
    for tokens, state in zip(runs(actual_seq_lengths), initial_state, strict=True):
        delta_rule(query, key, value, **gates, state=state, tokens=tokens, states=[state] * 5)
    return value, initial_state


@formula("VllmAscend.bgmv_expand")
def lora(x, weight, adapters, y, start=0, _=None):
    for token, adapter in enumerate(adapters):
        y[token, start : start + weight.shape[1]] += (adapter >= 0) * weight[adapter] @ x[token]
    return y


formula("VllmAscend.bgmv_shrink")(lambda x, weight, adapters, y, scale: lora(x * scale, weight, adapters, y))
formula("VllmAscend.sgmv_shrink")(lambda x, weight, _, __, y, scale: lora(x * scale, weight, [1, 1, 1, 0], y))
formula("VllmAscend.sgmv_expand")(lambda x, weight, _, __, y, *place: lora(x, weight, [1, 1, 1, 0], y, *place))


# Sparse attention


def visible(query, keys, block_table=None, actual_seq_lengths_query=None, **how):
    """For each query token, the keys up to its own."""
    lengths = how.get("actual_seq_lengths_key", how.get("actual_seq_lengths_kv"))
    if block_table is None:
        sequences = [(sequence, query.shape[1]) for sequence in keys]
    else:
        rows = zip(block_table, lengths, runs(actual_seq_lengths_query, True), strict=True)
        sequences = [(context(keys, pages, length), len(tokens)) for pages, length, tokens in rows]
    return [sequence[: len(sequence) - later, 0] for sequence, count in sequences for later in range(count)[::-1]]


@formula("npu_lightning_indexer", "VllmAscend.npu_lightning_indexer")
def indexer(query, key, weights, sparse_count, **how):
    best = []
    for heads, gains, keys in zip(
        query.flatten(0, -3), weights.flatten(0, -2), visible(query, key, **how), strict=True
    ):
        ranked = sorted(((float(gains @ (heads @ k).relu()), at) for at, k in enumerate(keys)), reverse=True)
        best.append((ranked + [(0, -1)] * sparse_count)[:sparse_count])
    values, indices = torch.tensor(best, dtype=torch.float64).view(*query.shape[:-2], 1, -1, 2).unbind(-1)
    return indices.int(), values


@formula("npu_quant_lightning_indexer", "VllmAscend.npu_lightning_indexer_quant")
def int8_indexer(query, key, weights, query_scale, key_scale, *_, **how):
    return indexer(query * query_scale[..., None], key * key_scale[..., None], weights, **how)[0]


def picked(query, keys, indices, **how):
    rows = zip(visible(query, keys, **how), indices.flatten(0, -2).tolist(), strict=True)
    return [seen[[at for at in chosen if 0 <= at < len(seen)]] for seen, chosen in rows]


@formula("npu_sparse_flash_attention", "VllmAscend.npu_sparse_flash_attention")
def sparse(query, key, _, indices, scale, query_rope, key_rope, **how):
    keys, results = picked(query, torch.cat([key, key_rope], -1), indices, **how), []
    for heads, chosen in zip(torch.cat([query, query_rope], -1).flatten(0, -3), keys, strict=True):
        scores = heads @ chosen.T * scale
        results.append((scores.softmax(1) @ chosen[:, : key.shape[-1]], scores.amax(1), 1 / scores.softmax(1).amax(1)))
    output, *statistics = map(torch.stack, zip(*results, strict=True))
    return output.view(query.shape), *(x.view(query.shape[:-1]).unsqueeze(-3) for x in statistics)


@formula("npu_kv_quant_sparse_flash_attention")
def int8_sparse(query, cache, _, indices, scale, *modes, **how):
    key = (cache[..., :512].unflatten(-1, (4, 128)) * cache[..., 640:].view(torch.float32)[..., None]).flatten(-2)
    rope = cache[..., 512:640].view(torch.bfloat16).double()
    return sparse(query[..., :512], key.double(), None, indices, scale, query[..., 512:], rope, **how)[0]


formula("VllmAscend.npu_kv_quant_sparse_flash_attention")(lambda *args, **how: (int8_sparse(*args, **how), None, None))


@formula("npu_sparse_lightning_indexer_grad_kl_loss")
def indexer_loss(query, key, index_query, index_key, weights, indices, peaks, totals, scale, query_rope, key_rope):
    queries, keys = (
        torch.cat([query, query_rope], -1).view(4, 4, -1),
        picked(query, torch.cat([key, key_rope], -1), indices),
    )

    def loss(index_query, index_key, weights):
        total = 0
        for at, chosen in enumerate(picked(query, index_key, indices)):
            shares = (queries[at] @ keys[at].T * scale - peaks.view(4, 4, 1)[at]).exp() / totals.view(4, 4, 1)[at]
            target = shares.sum(0) / shares.sum()
            predicted = (weights.view(4, 3)[at] @ (index_query.view(4, 3, 8)[at] @ chosen.T).relu()).softmax(0)
            total = total + (target * (target / predicted).log()).sum()
        return total

    gradients, total = torch.func.grad_and_value(loss, (0, 1, 2))(index_query, index_key, weights)
    return *gradients, total[None]


# Quantised


def packed(codes, dtype):
    """As bytes with two codes each."""
    return ((codes[..., ::2] & 15) + 16 * (codes[..., 1::2] & 15)).to(torch.uint8).contiguous().view(dtype)


def unpacked(words, values=(*range(8), *range(-8, 0))):
    data = words.contiguous().view(torch.uint8).long()
    return torch.tensor(values, dtype=torch.float64)[torch.stack([data % 16, data // 16], -1).flatten(-2)]


def stored(x, dtype=None):
    if dtype == 296:  # of two that are equally near, the larger
        distances = (x.abs()[..., None] - torch.tensor(E2M1[::-1])).abs()
        return packed(7 - distances.argmin(-1) + 8 * (x < 0), torch.uint8)
    if dtype in FLOATS:
        return x.clamp(-FLOATS[dtype], FLOATS[dtype]).to(dtype)
    if dtype == torch.quint4x2:
        return packed(x.round().clamp(-8, 7).long(), torch.int32)
    return x.round().clamp(-128, 127).to(torch.int8)


def by_token(x, dtype=None):
    scale = x.abs().amax(-1) / {torch.quint4x2: 7, **FLOATS}.get(dtype, 127)
    return stored((x / scale[..., None]).nan_to_num(0), dtype), scale


@formula("npu_quantize")
def quantize(x, scales, zero_points, dtype, axis, div_mode=True):
    lines = x.movedim(axis, -1) * (1 / scales if div_mode else scales) + (0 if zero_points is None else zero_points)
    return stored(lines.movedim(-1, axis), dtype)


@formula("npu_dynamic_quant")
def dynamic_quant(x, smooth_scales=1, group_index=None, dst_type=None, quant_mode=None):
    if quant_mode == "pertensor":
        values, scale = by_token(x.view(1, -1), dst_type)
        return values.view(x.shape), scale
    smooth = smooth_scales if group_index is None else smooth_scales[[0, 0, 0, 0, 1, 1]].view(x.shape)
    return by_token(x * smooth, dst_type)


@formula("npu_dynamic_block_quant")
def block_quant(x, dst_type=None, row_block_size=1):
    bands = [
        [dynamic_quant(block.contiguous(), dst_type=dst_type, quant_mode="pertensor") for block in band.split(128, 1)]
        for band in x.split(row_block_size)
    ]
    values = torch.cat([torch.cat([block for block, _ in band], 1) for band in bands])
    return values, torch.stack([torch.cat([scale for _, scale in band]) for band in bands])


@formula("npu_kronecker_quant")
def kronecker(x, left, right, clip_ratio, dst_dtype):
    y = x.flatten(1) @ torch.kron(left.T.contiguous(), right)
    scale = y.abs().amax(1) / (7 / clip_ratio)
    return stored((y / scale[:, None]).view(x.shape), torch.quint4x2), scale


formula("npu_convert_weight_to_int4pack")(lambda weight: packed(weight, torch.int32))
formula("VllmAscend.npu_gemma_rms_norm")(lambda x, gamma, epsilon: (rms(x, 1 + gamma), rms(x, 1 / x)[:, :1]))
formula("VllmAscend.npu_add_rms_norm_bias")(lambda a, b, gamma, beta, _: (rms(a + b, gamma) + beta, None, a + b))
formula("VllmAscend.npu_rms_norm_dynamic_quant")(lambda x, gamma, epsilon: by_token(rms(x, gamma)))


@formula("npu_add_rms_norm_quant")
def add_norm_quant(a, b, gamma, scales, zero_points, beta=0, epsilon=1e-6, div_mode=True):
    return quantize(rms(a + b, gamma, epsilon) + beta, scales, zero_points, None, -1, div_mode), None, a + b


@formula("npu_add_rms_norm_dynamic_quant")
def add_norm_dynamic_quant(a, b, gamma, beta=0, smooth_scale1=1, smooth_scale2=1, output_mask=None):
    first, second = (by_token((rms(a + b, gamma) + beta) * smooth) for smooth in (smooth_scale1, smooth_scale2))
    return first[0], second[0], a + b, first[1], second[1]


def owners(lengths, are_ends=False):
    """Of six rows. Those after the last group go to the first."""
    return ([group for group, rows in enumerate(runs(lengths, are_ends)) for _ in rows] + [0])[:6]


@formula("VllmAscend.npu_dequant_swiglu_quant")
def swiglu_quant(x, group_index, weight_scale, activation_scale, clamp_limit=math.inf, **_):
    gate, value = (x * weight_scale[owners(group_index)] * activation_scale).split(32, 1)
    return by_token(silu(gate.clamp(max=clamp_limit)) * value.clamp(-clamp_limit, clamp_limit))


@formula("npu_dequant_swiglu_quant")
def cann_swiglu_quant(
    x, group_index, weight_scale, activation_scale, swiglu_mode=0, activate_left=False, clamp_limit=7.0, **_
):
    x = x * weight_scale[owners(group_index)] * activation_scale
    gate, value = x.split(32, 1) if activate_left else reversed(x.split(32, 1))
    if swiglu_mode == 0:
        return by_token(silu(gate) * value)
    if swiglu_mode == 1:
        gate, value = x.view(-1, 32, 2).unbind(2)
    gate = gate.clamp(max=clamp_limit)
    return by_token(gate / (1 + (-1.702 * gate).exp()) * (value.clamp(-clamp_limit, clamp_limit) + 1))


def mx_values(x, scales):
    """(rows, depth), from scales of (rows, depth / 64, 2)."""
    x = unpacked(x, [*E2M1, *(-value for value in E2M1)]) if x.dtype == torch.uint8 else x
    factors = scales if scales.is_floating_point() else 2.0 ** (scales.double() - 127)
    return x * factors.flatten(1)[:, torch.arange(x.shape[1]) // 32]


def mx_product(a, b, a_scales, b_scales):
    return mx_values(a, a_scales) @ mx_values(b.T, b_scales.transpose(0, 1)).T


@formula("npu_quant_matmul")
def quant_matmul(a, b, scale, pertoken_scale=None, bias=None, offset=0, output_dtype=None, **_):
    if scale.dim() == 3:
        return mx_product(a, b, pertoken_scale, scale)
    if a.dtype == torch.int32:
        a, b = unpacked(a), unpacked(b) if len(b) == 32 else unpacked(b.T).T
    y = a.double() @ b.double()
    if output_dtype == torch.int32:
        return y
    if pertoken_scale is not None:
        return y * scale * pertoken_scale.view(-1, 1) + (0 if bias is None else bias)
    if output_dtype == torch.bfloat16:
        return y * scale
    if scale.dtype == torch.int64:
        scale, offset = scale.view(torch.float32)[::2].double(), -7
    fraction, exponent = scale.frexp()
    y = (y + (0 if bias is None else bias)) * ((fraction * 2048).floor() / 2048).ldexp(exponent)
    return y if output_dtype else stored(y + torch.as_tensor(offset).round())


@formula("npu_weight_quant_batchmatmul")
def weight_quant(x, weight, scale, offset=0, bias=0, antiquant_group_size=0):
    if antiquant_group_size:
        return sum(a @ b * s for a, b, s in zip(x.split(32, 1), unpacked(weight).split(32), scale, strict=True))
    return x @ ((weight + offset) * scale) + bias


def along_sum(a, b, a_scales, b_scales):
    """Of the groups that end at 40 and 128, whose scales start at the pairs 0 and 1."""
    parts = (slice(0, 40), slice(0, 1)), (slice(40, 128), slice(1, 3))
    return torch.stack([mx_product(a[:, k], b[k], a_scales[:, at], b_scales[at]) for k, at in parts])


@formula("npu_grouped_matmul")
def grouped(x, weight, group_list, group_type, scale=None, per_token_scale=None, **how):
    if group_type == 2:
        return along_sum(x[0], weight[0], per_token_scale[0], scale[0])
    rows = []
    for at, group in enumerate(owners(group_list, True)):
        row, matrix = x[0][at, None].double(), weight[0][group].double()
        if "antiquant_scale" in how:
            rows.append(weight_quant(row, matrix, how["antiquant_scale"][0][group], how["antiquant_offset"][0][group]))
        else:
            rows.append(
                quant_matmul(row, matrix, scale[0][group], per_token_scale[0][at, None]) if scale else row @ matrix
            )
    return torch.cat(rows)


@formula(*(f"VllmAscend.grouped_matmul_swiglu_quant_weight_nz{form}" for form in ("", "_tensor_list")))
def grouped_swiglu(x, weight, scale, token_scale, ends, quant_mode=0, **_):
    if weight[0].dim() == 4:
        weight = [torch.cat([strip.view(32, 32) for strip in expert], 1) for expert in weight]
    gate, value = grouped([x], [weight], ends, 0, [scale], [token_scale]).chunk(2, 1)
    if quant_mode:
        values, codes = mx_quant(silu(gate) * value, dst_type=torch.float8_e4m3fn)
        return values, codes.view(torch.float8_e8m0fnu)
    return *by_token(silu(gate) * value), None


formula("npu_grouped_matmul_swiglu_quant")(lambda x, w, ends, *scales: grouped_swiglu(x, w, *scales, ends))
formula("npu_grouped_matmul_swiglu_quant_v2", "VllmAscend.grouped_matmul_swiglu_quant_v2")(
    lambda x, w, s, *more, **how: grouped_swiglu(x, w[0], s[0], *more, **how)[:2]
)
formula("npu_add_quant_matmul_")(lambda total, a, b, scale, x1_scale, **_: total + mx_product(a, b, x1_scale, scale))
formula("npu_add_quant_gmm_")(lambda total, a, b, scale, _, x1_scale, **__: total + along_sum(a, b, x1_scale, scale))


@formula("npu_transpose_quant_batchmatmul")
def transposed_mx(a, b, _, x1_scale, x2_scale, **__):
    return torch.stack([mx_product(a[:, at], b[at], x1_scale[:, at], x2_scale[at]) for at in range(2)], 1)


def mx_blocks(x, height, width, dtype, scale_alg=0):
    """The values, and the stored scale of each block."""
    x, largest, codes = x.clone(), FLOATS[dtype], []
    for band in x.split(height):
        codes.append([])
        for block in band.split(width, 1):
            peak = float(block.abs().max())
            power = (
                math.ceil(math.log2(peak / largest))
                if scale_alg
                else math.floor(math.log2(peak)) - int(math.log2(largest))
            )
            block /= 2.0**power
            codes[-1].append(power + 127)
    return stored(x, dtype), torch.tensor(codes, dtype=torch.uint8)


def in_pairs(codes, axis):
    if axis == 0:
        return in_pairs(codes.T, -1).transpose(0, 1)
    return torch.cat([codes, 0 * codes[:, : codes.shape[1] % 2]], 1).view(len(codes), -1, 2)


@formula("npu_dynamic_mx_quant")
def mx_quant(x, axis=-1, dst_type=296, scale_alg=0, **_):
    values, codes = mx_blocks(x, *((1, 32) if axis else (32, 1)), dst_type, scale_alg)
    return values, in_pairs(codes, axis)


formula("npu_dynamic_mx_quant_with_dual_axis")(lambda x, **how: (*mx_quant(x, -1, **how), *mx_quant(x, 0, **how)))
formula("npu_rms_norm_dynamic_mx_quant")(lambda x, gamma, beta=0, **how: (*mx_quant(rms(x, gamma) + beta, **how), None))


@formula("npu_add_rms_norm_dynamic_mx_quant")
def add_norm_mx_quant(a, b, gamma, **how):
    values, scales = mx_quant(rms(a + b, gamma), **how)
    return values, a + b, scales, None


@formula("npu_dynamic_block_mx_quant")
def block_mx_quant(x, dst_type):
    values, codes = mx_blocks(x, 32, 32, dst_type)
    return values, in_pairs(codes[torch.arange(70) // 32], -1), in_pairs(codes[:, torch.arange(96) // 32], 0)


@formula("npu_grouped_dynamic_mx_quant")
def grouped_mx_quant(x, ends, dst_type, blocksize):
    """Of the groups that end at 3, 3 and 70. The empty one has a pair that nothing fills."""
    (first, first_scales), (last, last_scales) = mx_quant(x[:3], 0, dst_type), mx_quant(x[3:], 0, dst_type)
    return torch.cat([first, last]), torch.cat([first_scales, first_scales, last_scales])
