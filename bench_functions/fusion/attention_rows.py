"""The attention operators under their vendors' signatures."""

from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.api import Api, Arguments, Kind, Table, Unsupported
from bench_functions.arguments import Arg
from bench_functions.canonical import only
from bench_functions.constraints import all_of, rewrite
from bench_functions.fusion.attention import Operator, repair_masks, statistics_layout
from bench_functions.fusion.attention_calls import ascend_call, torch_call
from bench_functions.fusion.attention_inference import inference_call
from bench_functions.fusion.blocked import Attention, backward, forward
from bench_functions.fusion.layouts import from_heads, is_packed, to_heads
from bench_functions.fusion.signatures import spelled

_MASKS = "real_shift:pse drop_mask padding_mask: attn_mask:atten_mask prefix actual_seq_qlen actual_seq_kvlen"
_flash = spelled(
    ascend_call,
    f"query key value head_num {_MASKS} keep_prob scalar_value:scale pre_tokens next_tokens inner_precise: "
    "input_layout sparse_mode",
)
_flash_primitive = spelled(ascend_call, f"query key value {_MASKS} scale_value:scale inner_precise:")
_fusion = spelled(
    ascend_call,
    "query key value head_num input_layout pse padding_mask: atten_mask scale keep_prob pre_tockens:pre_tokens "
    "next_tockens:next_tokens inner_precise: prefix actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel: "
    "sync: softmax_layout: sink dropout_mask:drop_mask seed: offset:",
)
_fusion_of_gradient = spelled(
    _fusion,
    "query key value dy: head_num input_layout scale_value:scale softmax_max: softmax_sum: softmax_in: attention_in: "
    "numels: query_rope! key_rope!",
)

_QUANTISED = "quant_scale1! dequant_scale2! quant_scale2! quant_offset2!"
_prompt = spelled(
    inference_call,
    "query key value attn_mask:atten_mask actual_seq_lengths:query_lengths actual_seq_lengths_kv:key_lengths pse_shift "
    "deq_scale1! quant_scale1! deq_scale2! quant_scale2! quant_offset2! num_heads scale_value:scale pre_tokens "
    "next_tokens input_layout num_key_value_heads sparse_mode inner_precise: padding_mask:",
    next_tokens=0,
    prompt=True,
)
_INCREMENTAL = (
    f"query key value attn_mask:atten_mask actual_seq_lengths:key_lengths pse_shift dequant_scale1! {_QUANTISED} "
    "antiquant_scale antiquant_offset block_table {} num_heads input_layout scale_value:scale num_key_value_heads "
    "block_size: inner_precise: kv_padding_size padding_mask:"
)
_incremental = spelled(inference_call, _INCREMENTAL.format(""))
_incremental_primitive = spelled(inference_call, _INCREMENTAL.format("kv_padding_size"))


def _separate_scales(**given: Any) -> Attention:
    for name in ("antiquant_scale", "antiquant_offset"):
        if f"key_{name}" in given:
            given[name] = given.pop(f"key_{name}"), given.pop(f"value_{name}")
    if given.pop("key_antiquant_mode", 0) | given.pop("value_antiquant_mode", 0):
        given["antiquant_mode"] = 1
    return inference_call(**given)


_fused_infer = spelled(
    _separate_scales,
    f"query key value actual_seq_lengths:query_lengths actual_seq_lengths_kv:key_lengths dequant_scale1! {_QUANTISED} "
    "key_shared_prefix! value_shared_prefix! actual_shared_prefix_len! key_rope_antiquant_scale! inner_precise: "
    "block_size: softmax_lse_flag:",
)
_fused_infer_v2 = spelled(
    _separate_scales,
    "query key value actual_seq_qlen:query_lengths actual_seq_kvlen:key_lengths num_query_heads:num_heads "
    "softmax_scale:scale dequant_scale_key:key_antiquant_scale dequant_offset_key:key_antiquant_offset "
    "dequant_scale_value:value_antiquant_scale dequant_offset_value:value_antiquant_offset query_quant_mode: "
    "key_quant_mode:key_antiquant_mode value_quant_mode:value_antiquant_mode dequant_scale_query! quant_scale_p! "
    "dequant_scale_key_rope! quant_scale_out! quant_offset_out! inner_precise: block_size: return_softmax_lse:",
)


def _page_numbers(table: Tensor, arguments: Arguments, _: Generator) -> Tensor:
    cache = arguments.get(1, "key")
    return table.abs() % len(cache if isinstance(cache, Tensor) else cache[0])


def _inference(operator: Operator) -> Api:
    row = operator.api()
    return replace(row, constrain=all_of(rewrite(Arg(13, "block_table"), _page_numbers), operator.constrain))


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
        *first, empty, d_sink = _fusion_gradient(*args, **kwargs)
        return *first, *[empty] * (outputs - 4), empty if d_sink is None else d_sink

    return Api(reference, Kind.SUMMING, constrain=_consistent_forward, canonical=only(0, 1, 2))


def _masks_that_keep(arguments: Arguments, generator: Generator) -> None:
    """torch's boolean mask means the opposite of the core's, so the core only sees a copy of it."""
    repair_masks(torch_call(*arguments.args, **arguments.kwargs))
    mask = arguments.get(3, "attn_mask")
    if mask is not None and not mask.is_floating_point():
        mask[..., :1] |= ~mask.any(-1, keepdim=True)


FLASH_PRIMITIVE = Operator(_flash_primitive, "MLeO", open_bias=True)
PROMPT = Operator(_prompt, open_bias=True)
INCREMENTAL_PRIMITIVE = _inference(Operator(_incremental_primitive, open_bias=True))
_FUSED_INFER = _inference(Operator(_fused_infer, "OS", open_bias=True))
_INCREMENTAL_ROW = _inference(Operator(_incremental, open_bias=True))
_TYPED_BIAS = Operator(_fusion, "OMLeiii").api()  # `pse_type` says how the bias is added

MINDSPORE: Table = {
    "Functional.flash_attention_score": Operator(_flash, open_bias=True).api(),
    "Functional.speed_fusion_attention": _TYPED_BIAS,
    "Functional.prompt_flash_attention": PROMPT.api(),
    "Functional.incre_flash_attention": _INCREMENTAL_ROW,
    "Functional.fused_infer_attention_score": _FUSED_INFER,
}
PYTORCH: Table = {
    "Functional.scaled_dot_product_attention": replace(
        Operator(torch_call).api(), constrain=_masks_that_keep, autocast=True
    ),
    "NPU.npu_fusion_attention": Operator(_fusion, "OMLeiii", open_bias=True).api(),
    "NPU.npu_fusion_attention_v2": _TYPED_BIAS,
    "NPU.npu_fusion_attention_v3": Operator(_fusion, "OMLeii", open_bias=True).api(),
    "NPU.npu_fusion_attention_grad": _gradient_row(5),
    "NPU.npu_fusion_attention_grad_v2": _gradient_row(7),
    "NPU.npu_prompt_flash_attention": PROMPT.api(),
    "NPU.npu_incre_flash_attention": _INCREMENTAL_ROW,
    "NPU.npu_fused_infer_attention_score": _FUSED_INFER,
    "NPU.npu_fused_infer_attention_score_v2": _inference(Operator(_fused_infer_v2, "OS", open_bias=True)),
    "MindSpeed.npu_fusion_attention": replace(
        _TYPED_BIAS, path="mindspeed.ops.fusion_attention_v2.npu_fusion_attention"
    ),
}
