"""How a graph hands a Primitive its arguments. Imports no framework, since the dump reader uses it.

A Primitive's attributes follow the `*`. A graph gives them as further inputs, or for the older Primitives by name.
Only those are listed that have attributes, an input that the graph encodes as a number, or one whose absence
from a dump would pass for its default.
"""

from functools import cache

from bench_functions.signatures import Signature

_WINDOW = "kernel_size, strides, pad_mode, data_format"
_CONVOLUTION = "out_channel, kernel_size, pad_mode, pad, stride, dilation, group, data_format"
_SLICE_MASKS = "begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask"
_FLASH = "head_num, keep_prob, scale_value, pre_tokens, next_tokens, inner_precise, input_layout, sparse_mode"
_PAGES = "query, key_cache, value_cache, block_tables, context_lens, antiquant_scale, antiquant_offset"
_QUANTISATION = "deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2"
_GROUPS = "x, weight, bias, scale, offset, antiquant_scale, antiquant_offset"

_SIGNATURES = {
    "Adam": "var, m, v, beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad, *, use_locking, use_nesterov",
    "AdamWeightDecay": "var, m, v, lr, beta1, beta2, epsilon, decay, gradient, *, use_locking",
    "AdaptiveAvgPool2D AdaptiveAvgPool3D AdaptiveMaxPool2D": "x, *, output_size",
    "ApplyAdagrad": "var, accum, lr, grad, *, update_slots",
    "ApplyAdagradV2": "var, accum, lr, grad, *, epsilon, update_slots",
    "ApplyCenteredRMSProp": "var, mean, squares, moment, grad, lr, decay, momentum, epsilon, *, use_locking",
    "ApplyMomentum": "variable, accumulation, lr, gradient, momentum, *, use_nesterov",
    "ApplyRMSProp": "var, mean_square, moment, lr, grad, decay, momentum, epsilon, *, use_locking",
    "ApplyRotaryPosEmb": "query, key, cos, sin, position_ids, *, cos_format",
    "Arange": "start, end, step, dtype",
    "ArgMaxWithValue ArgMinWithValue": "x, *, axis, keep_dims",
    "Argmax Argmin": "x, *, axis, output_type",
    "AvgPool MaxPool": f"x, *, {_WINDOW}",
    "AvgPoolGrad MaxPoolGrad": f"x, y, dy, *, {_WINDOW}",
    "BCEWithLogitsLoss": "x, target, weight, pos_weight, *, reduction",
    "BatchMatMul MatMul": "x, y, *, transpose_a, transpose_b",
    "BatchNorm": "x, scale, bias, mean, variance, *, is_training, epsilon, momentum, data_format",
    "BatchNormGrad": "dy, x, scale, mean, variance, reserve, *, is_training, epsilon, data_format",
    "BiasAdd": "x, bias, *, data_format",
    "BiasAddGrad": "dy, *, data_format",
    "BinaryCrossEntropy": "x, target, weight, *, reduction",
    "BinaryCrossEntropyGrad": "x, target, dy, weight, *, reduction",
    "BroadcastTo": "x, *, shape",
    "Cast OnesLikeExt ZerosLikeExt Ones Zeros": "x, dtype",
    "CeLU Elu EluExt": "x, *, alpha",
    "Concat GLU LogSoftmax ReverseV2 Softmax Squeeze Stack Unstack": "x, *, axis",
    "Conv2D Conv3D": f"x, weight, *, {_CONVOLUTION}",
    "Conv2DBackpropInput Conv2DTranspose": f"dy, weight, shape, *, {_CONVOLUTION}",
    "Conv2DBackpropFilter": f"dy, x, shape, *, {_CONVOLUTION}",
    "Conv2DPadding": "x, weight, bias, stride, pad_mode, dilation, groups",
    "CumProd CumSum": "x, axis, *, exclusive, reverse",
    "CumsumExt LogSoftmaxExt": "x, dim, dtype",
    "DivMod": "x, y, rounding_mode",
    "Dropout": "x, *, keep_prob, Seed0, Seed1",
    "DropoutGrad": "dy, mask, *, keep_prob",
    "Eye": "n, m, dtype",
    "FlashAttentionScore": f"""query, key, value, real_shift, drop_mask, padding_mask, attn_mask, prefix,
        actual_seq_qlen, actual_seq_kvlen, *, {_FLASH}""",
    "FlashAttentionScoreGrad": f"""query, key, value, dy, real_shift, drop_mask, padding_mask, attn_mask, softmax_max,
        softmax_sum, softmax_in, attention_in, prefix, actual_seq_qlen, actual_seq_kvlen, *, {_FLASH}""",
    "FullLike": "x, value, dtype",
    "Gather": "x, indices, axis, *, batch_dims",
    "GeluExt": "x, approximate",
    "GeluGradExt": "dy, x, approximate",
    "GroupedMatmul": f"{_GROUPS}, group_list, *, split_item, group_type, transpose_a, transpose_b",
    "GroupedMatmulV4": f"""{_GROUPS}, pre_token_scale, group_list, activation_input, activation_quant_scale,
        activation_quant_offset, split_item, group_type, group_list_type, act_type, dtype""",
    "HShrink SoftShrink": "x, *, lambd",
    "IncreFlashAttention": f"""query, key, value, attn_mask, actual_seq_lengths, pse_shift, {_QUANTISATION},
        antiquant_scale, antiquant_offset, block_table, kv_padding_size, *, num_heads, input_layout, scale_value,
        num_key_value_heads, block_size, inner_precise""",
    "L1LossExt MSELossExt": "x, target, reduction",
    "KLDivLoss": "x, target, *, reduction",
    "KLDivLossGrad": "dy, x, target, *, reduction",
    "L2NormalizeGrad": "x, y, dy, *, axis, epsilon",
    "L2Normalize": "x, *, axis, epsilon",
    "LayerNorm LayerNormV3": "x, gamma, beta, *, begin_norm_axis, begin_params_axis, epsilon",
    "LayerNormGrad": "x, dy, variance, mean, gamma, *, begin_norm_axis, begin_params_axis, epsilon",
    "LayerNormGradV3": "x, dy, rstd, mean, gamma, *, begin_norm_axis, begin_params_axis",
    "LogSoftmaxGrad": "y, dy, *, axis",
    "MaxPool3DWithArgmax": "x, *, ksize, strides, pads, dilation, ceil_mode",
    "MaxPool3DGradWithArgmax": "x, dy, argmax, *, ksize, strides, pads, dilation, ceil_mode",
    "MaximumGrad MinimumGrad": "x, y, dy, *, grad_x, grad_y",
    "MSELossGradExt": "dy, x, target, reduction",
    "MeanExt ProdExt SumExt": "x, dim, keepdim, dtype",
    "MirrorPad": "x, paddings, *, mode",
    "NLLLoss": "logits, labels, weight, *, reduction, ignore_index",
    "NLLLossGrad": "logits, dy, labels, weight, total_weight, *, reduction, ignore_index",
    "OneHot OneHotExt": "indices, depth, on_value, off_value, *, axis",
    "Pad": "x, *, paddings",
    "PadV3": "x, paddings, constant_value, *, mode, paddings_contiguous",
    "PagedAttention": f"""{_PAGES}, attn_mask, q_seq_lens, alibi_mask, *, head_num, scale_value, kv_head_num,
        kv_cache_quant_mode, mask_mode, mla_v_dim""",
    "PagedAttentionMask": f"{_PAGES}, alibi_mask, *, head_num, scale_value, kv_head_num, kv_cache_quant_mode",
    "PromptFlashAttention": f"""query, key, value, attn_mask, actual_seq_lengths, actual_seq_lengths_kv, pse_shift,
        {_QUANTISATION}, *, num_heads, scale_value, pre_tokens, next_tokens, input_layout, num_key_value_heads,
        sparse_mode, inner_precise""",
    "ReduceAll ReduceAny ReduceMax ReduceMean ReduceMin ReduceProd": "x, axis, *, keep_dims",
    "ReduceSum": "x, axis, *, keep_dims, skip_mode",
    "ResizeBilinearV2": "x, size, *, align_corners, half_pixel_centers",
    "ResizeBilinearGrad": "dy, x, *, align_corners, half_pixel_centers",
    "ResizeNearestNeighborV2 ResizeNearestNeighborV2Grad": "x, size, *, align_corners, half_pixel_centers",
    "RmsNorm": "x, gamma, *, epsilon",
    "Roll": "x, *, shifts, dims",
    "SGD": "parameters, gradient, lr, accum, momentum, stat, *, dampening, weight_decay, nesterov",
    "Scatter": "x, dim, index, src, reduce",
    "SmoothL1Loss": "x, target, *, beta, reduction",
    "SmoothL1LossGrad": "x, target, dy, *, beta, reduction",
    "Sort": "x, *, axis, descending",
    "SparseSoftmaxCrossEntropyWithLogits": "logits, labels, *, is_grad",
    "Split": "x, *, axis, output_num",
    "StackExt": "x, *, dim",
    "StridedSlice": f"x, begin, end, strides, *, {_SLICE_MASKS}",
    "StridedSliceGrad": f"dy, shape, begin, end, strides, *, {_SLICE_MASKS}",
    "TensorScatterElements": "x, indices, updates, *, axis, reduce as reduction",
    "TopK": "x, k, *, sorted",
    "Transpose": "x, permutation",
    "Tril Triu": "x, *, diagonal",
    "AllGather": "x, *, group",
    "AllReduce ReduceScatter": "x, *, op, group",
}
SIGNATURES = {name: text for names, text in _SIGNATURES.items() for name in names.split()}

# The words that a graph writes as numbers, by the parameter's name. MindSpore's headers fix these.
ENUMERATIONS: dict[str, dict[int, str]] = {
    "approximate": {0: "none", 1: "tanh"},
    "data_format": {-1: "NCHW", 0: "NCHW", 1: "NHWC", 14: "NCDHW"},
    "input_layout": {0: "BSH", 1: "BNSD", 2: "SBH", 3: "BSND", 4: "TND", 5: "TH"},
    "kv_cache_quant_mode": {0: "DEFAULT", 1: "PERTOKEN"},
    "mask_mode": {0: "MASK_DEFAULT", 1: "TRAPEZOIDAL"},
    "pad_mode": {0: "pad", 1: "same", 2: "valid"},
    "reduce": {0: "none", 1: "add", 2: "multiply"},
    "reduction": {0: "sum", 1: "mean", 2: "none"},
    "rounding_mode": {1: "trunc", 2: "floor"},
}
# The outputs that hold nothing. MindSpore dumps them as they lay in memory, or not at all.
UNWRITTEN_OUTPUTS = {"AdamW": (0, 1, 2), "FlashAttentionScore": (2,), "GroupTopk": (0,), "ReshapeAndCache": (0,)}
DTYPE_PARAMETERS = ("dtype", "output_type")  # each names the result's dtype


@cache
def kernel_signature(primitive: str) -> Signature:
    return Signature(SIGNATURES.get(primitive, ""))


def kernel_attributes(primitive: str) -> list[str]:
    signature = kernel_signature(primitive)
    return list(signature.our_names)[len(signature.positional) :]
