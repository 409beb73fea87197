"""The attention operators under their vendors' signatures."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.adapters import spelled
from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import Arg
from bench_functions.canonical import only
from bench_functions.constraints import all_of, rewrite
from bench_functions.fusion.attention import AttentionApi, repair_masks, statistics_layout
from bench_functions.fusion.attention_calls import ascend_call, torch_call
from bench_functions.fusion.attention_inference import inference_call
from bench_functions.fusion.blocked import Attention, backward, forward
from bench_functions.fusion.layouts import from_heads, is_packed, to_heads

_FLASH_OPTIONS = """real_shift as pse, drop_mask, padding_mask: ignored, attn_mask as atten_mask, prefix,
    actual_seq_qlen, actual_seq_kvlen"""
_flash = spelled(
    ascend_call,
    f"""query, key, value, head_num, {_FLASH_OPTIONS}, keep_prob, scalar_value as scale, pre_tokens, next_tokens,
    inner_precise: ignored, input_layout, sparse_mode""",
)
_flash_primitive = spelled(
    ascend_call, f"query, key, value, {_FLASH_OPTIONS}, scale_value as scale, inner_precise: ignored"
)
_fusion = spelled(
    ascend_call,
    """query, key, value, head_num, input_layout, pse, padding_mask: ignored, atten_mask, scale, keep_prob,
    pre_tockens as pre_tokens, next_tockens as next_tokens, inner_precise: ignored, prefix, actual_seq_qlen,
    actual_seq_kvlen, sparse_mode, gen_mask_parallel: ignored, sync: ignored, softmax_layout: ignored, sink,
    dropout_mask as drop_mask, seed: ignored, offset: ignored""",
)
_fusion_of_gradient = spelled(
    _fusion,
    """query, key, value, dy: ignored, head_num, input_layout, scale_value as scale, softmax_max: ignored,
    softmax_sum: ignored, softmax_in: ignored, attention_in: ignored, numels: ignored, query_rope: unsupported,
    key_rope: unsupported""",
)

_prompt = spelled(
    partial(inference_call, prompt=True),
    """query, key, value, attn_mask as atten_mask, actual_seq_lengths as query_lengths,
    actual_seq_lengths_kv as key_lengths, pse_shift, deq_scale1: unsupported, quant_scale1: unsupported,
    deq_scale2: unsupported, quant_scale2: unsupported, quant_offset2: unsupported, num_heads, scale_value as scale,
    pre_tokens, next_tokens=0, input_layout, num_key_value_heads, sparse_mode, inner_precise: ignored,
    padding_mask: ignored""",
)
_QUANTISED = """dequant_scale1: unsupported, quant_scale1: unsupported, dequant_scale2: unsupported,
    quant_scale2: unsupported, quant_offset2: unsupported"""
_INCREMENTAL_TENSORS = f"""query, key, value, attn_mask as atten_mask, actual_seq_lengths as key_lengths, pse_shift,
    {_QUANTISED}, antiquant_scale, antiquant_offset, block_table"""
_INCREMENTAL_OPTIONS = """num_heads, input_layout, scale_value as scale, num_key_value_heads, block_size: ignored,
    inner_precise: ignored, kv_padding_size, padding_mask: ignored"""
_incremental = spelled(inference_call, f"{_INCREMENTAL_TENSORS}, {_INCREMENTAL_OPTIONS}")
_incremental_primitive = spelled(inference_call, f"{_INCREMENTAL_TENSORS}, kv_padding_size, {_INCREMENTAL_OPTIONS}")


def _separate_scales(**given: Any) -> Attention:
    for name in ("antiquant_scale", "antiquant_offset"):
        if f"key_{name}" in given:
            given[name] = given.pop(f"key_{name}"), given.pop(f"value_{name}")
    if given.pop("key_antiquant_mode", 0) | given.pop("value_antiquant_mode", 0):
        given["antiquant_mode"] = 1
    return inference_call(**given)


_fused_infer = spelled(
    _separate_scales,
    f"""query, key, value, *, actual_seq_lengths as query_lengths, actual_seq_lengths_kv as key_lengths, {_QUANTISED},
    key_shared_prefix: unsupported, value_shared_prefix: unsupported, actual_shared_prefix_len: unsupported,
    key_rope_antiquant_scale: unsupported, inner_precise: ignored, block_size: ignored, softmax_lse_flag: ignored""",
)
_fused_infer_v2 = spelled(
    _separate_scales,
    """query, key, value, *, actual_seq_qlen as query_lengths, actual_seq_kvlen as key_lengths,
    num_query_heads as num_heads, softmax_scale as scale, dequant_scale_key as key_antiquant_scale,
    dequant_offset_key as key_antiquant_offset, dequant_scale_value as value_antiquant_scale,
    dequant_offset_value as value_antiquant_offset, query_quant_mode: ignored, key_quant_mode as key_antiquant_mode,
    value_quant_mode as value_antiquant_mode, dequant_scale_query: unsupported, quant_scale_p: unsupported,
    dequant_scale_key_rope: unsupported, quant_scale_out: unsupported, quant_offset_out: unsupported,
    inner_precise: ignored, block_size: ignored, return_softmax_lse: ignored""",
)


def _page_numbers(table: Tensor, arguments: Arguments, _: Generator) -> Tensor:
    cache = arguments.get(1, "key")
    return table.abs() % len(cache if isinstance(cache, Tensor) else cache[0])


def _inference(describe: Callable[..., Attention], *more_outputs: str) -> Api:
    api = AttentionApi(describe, ("output", *more_outputs), open_bias=True)
    return api.row().derive(constrain=all_of(rewrite(Arg(13, "block_table"), _page_numbers), api.constrain))


def _row_values(call: Attention, x: Tensor, token_first: bool) -> Tensor:
    """Undoes `statistics_layout`."""
    rows = call.query.shape[:-1]
    if not is_packed(call.layout):
        return x[..., :1].to(call.work_dtype)
    places = torch.arange(rows.numel(), device=x.device).view(*rows, 1)
    order = statistics_layout(call, places, token_first)[..., 0].flatten().argsort()
    return x[..., 0].flatten()[order].view(*rows, 1).to(call.work_dtype)


def _fusion_gradient(*args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
    """From the saved output and statistics where the call has them: in ring attention they cover other keys too."""
    call, given = _fusion_of_gradient(*args, **kwargs), Arguments(list(args), kwargs).get
    if call.keep_prob < 1:
        raise Unsupported("the dropout mask comes from the device's own generator")
    heads, saved = call.query.shape[1], [given(None, name) for name in ("attention_in", "softmax_max", "softmax_sum")]
    if any(x is None for x in saved):
        state = forward(call)
    else:
        peaks, totals = (_row_values(call, x, given(None, "softmax_layout") == "TND") for x in saved[1:])
        state = to_heads(saved[0], call.layout, heads), peaks, totals
    *gradients, _, d_sink = backward(call, to_heads(given(3, "dy"), call.layout, heads), *state)
    return *(from_heads(d, call.layout) for d in gradients if d is not None), call.query.new_empty(0), d_sink


def _consistent_forward(arguments: Arguments, _: Generator) -> None:
    call = _fusion_of_gradient(*arguments.args, **arguments.kwargs)
    repair_masks(call)
    output, *statistics = forward(call)
    token_first = arguments.get(None, "softmax_layout") == "TND"
    values = from_heads(output, call.layout), *(statistics_layout(call, x, token_first) for x in statistics)
    for name, value in zip(("attention_in", "softmax_max", "softmax_sum"), values, strict=True):
        if (saved := arguments.get(None, name)) is not None:
            saved.detach().copy_(value.reshape(saved.shape))


def _gradient_row(outputs: int) -> Api:
    def reference(*args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        *gradients, empty, d_sink = _fusion_gradient(*args, **kwargs)
        reserved = [empty] * (outputs - len(gradients) - 1)  # for the bias and the rotated parts
        return *gradients, *reserved, empty if d_sink is None else d_sink

    def canonical(arguments: Arguments, results: list[Any]) -> list[Any]:
        sink = () if arguments.get(None, "sink") is None else (outputs - 1,)
        return only(0, 1, 2, *sink)(arguments, results)

    return Api(reference, Kind.SUMMING, constrain=_consistent_forward, canonical=canonical)


def _masks_that_keep(arguments: Arguments, generator: Generator) -> None:
    """torch's boolean mask means the opposite of the core's, so the core only sees a copy of it."""
    repair_masks(torch_call(*arguments.args, **arguments.kwargs))
    mask = arguments.get(3, "attn_mask")
    if mask is not None and not mask.is_floating_point():
        mask[..., :1] |= ~mask.any(-1, keepdim=True)


def _cpu_flash(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **named: Any
) -> Attention:
    """What a compiled graph calls for torch's attention on the CPU."""
    return torch_call(query, key, value, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=True, **named)


def _with_tensor_lengths(api: AttentionApi) -> Api:
    """Its sequences' ends are tensors on the host. Synthesised ones must rise to the number of tokens."""
    lengths = Arg(14, "actual_seq_qlen"), Arg(15, "actual_seq_kvlen")

    def rising(tokens: Arg) -> Callable[[Tensor, Arguments, Generator], Tensor]:
        def change(ends: Tensor, arguments: Arguments, _: Generator) -> Tensor:
            return torch.arange(1, len(ends) + 1) * min(int(ends.max()), len(tokens(arguments))) // len(ends)

        return change

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        try:
            return api.restore(arguments, recorded)
        except Unsupported:  # the ends are made valid only afterwards
            return [Reading(arguments)]

    valid = all_of(
        rewrite(lengths[0], rising(Arg(0, "query"))), rewrite(lengths[1], rising(Arg(1, "key"))), api.constrain
    )
    return api.row().derive(constrain=valid, restore=restore, on_host=lengths)


_AND_STATISTICS = ("output", "max", "sum", "empty")
_AND_DROPOUT_STATE = (*_AND_STATISTICS, "integer", "integer", "integer")  # the seed, the offset and a count

FLASH_PRIMITIVE = AttentionApi(_flash_primitive, ("max", "sum", "empty", "output")).row()
PROMPT = AttentionApi(_prompt, open_bias=True).row().derive(contiguous_only=True)
INCREMENTAL_PRIMITIVE = _inference(_incremental_primitive)
_FUSED_INFER = _inference(_fused_infer, "logsumexp").derive(contiguous_only=True)
_INCREMENTAL = _inference(_incremental)
_FUSION = AttentionApi(_fusion, _AND_DROPOUT_STATE).row()
_TORCH = AttentionApi(torch_call).row().derive(constrain=_masks_that_keep, autocast=True)
_CPU_FLASH = AttentionApi(_cpu_flash, ("output", "empty")).row().derive(contiguous_only=True)

TABLES: dict[str, Table] = {
    "mindspore": {
        "Functional.flash_attention_score": AttentionApi(_flash).row(),
        "Functional.speed_fusion_attention": _FUSION,
        "Functional.prompt_flash_attention": PROMPT,
        "Functional.incre_flash_attention": _INCREMENTAL,
        "Functional.fused_infer_attention_score": _FUSED_INFER,
    },
    "pytorch": {
        "Functional.scaled_dot_product_attention": _TORCH,
        "Aten._scaled_dot_product_flash_attention_for_cpu": _CPU_FLASH,
        "NPU.npu_fusion_attention": _FUSION,
        "NPU.npu_fusion_attention_v2": _FUSION,
        "NPU.npu_fusion_attention_v3": _with_tensor_lengths(AttentionApi(_fusion, _AND_DROPOUT_STATE[:-1])),
        "NPU.npu_fusion_attention_grad": _gradient_row(5),
        "NPU.npu_fusion_attention_grad_v2": _gradient_row(7),
        "NPU.npu_prompt_flash_attention": PROMPT,
        "NPU.npu_incre_flash_attention": _INCREMENTAL,
        "NPU.npu_fused_infer_attention_score": _FUSED_INFER,
        "NPU.npu_fused_infer_attention_score_v2": _inference(_fused_infer_v2, "logsumexp").derive(contiguous_only=True),
        "MindSpeed.npu_fusion_attention": _FUSION.derive(path="mindspeed.ops.fusion_attention_v2.npu_fusion_attention"),
    },
}
