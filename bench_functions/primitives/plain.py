"""Primitives without attributes: each is a function of `ops` or `mint` under another name."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench_functions import fusion, mindspore_ops, mindspore_tensor, mint
from bench_functions.api import Api, Kind, Table
from bench_functions.fusion.signatures import spelled
from bench_functions.mindspore_ops.rows import like, plain
from bench_functions.primitives.attributes import bound
from bench_functions.pytorch.rows import derive

FUNCTIONS = mindspore_ops.TABLE | mint.TABLE | mindspore_tensor.TABLE | fusion.MINDSPORE
OPS = {name.removeprefix("Functional."): row for name, row in FUNCTIONS.items() if name.startswith("Functional.")}

# `Class` is the function of that name but for case and underscores; `Class=function` names another.
_AS_OPS = """
    ACos Abs Acosh Add AddN AddRmsNorm Addcdiv Addcmul Angle Asin Asinh Assign AssignAdd AssignSub Atan Atan2 Atanh
    BitwiseAnd BitwiseOr BitwiseXor Cast Ceil Conj Cos Cosh Dense Diag Digamma Div Equal Erf Erfc Erfinv Exp ExpandDims
    Expm1 Eye FastGeLU Fill Flatten Floor FloorDiv FloorMod GatherD GatherNd Greater GreaterEqual HSigmoid=hardsigmoid
    HSwish=hardswish Hypot Identity Imag Inv Invert IsFinite IsInf IsNan Lerp Less LessEqual Lgamma Log Log1p LogicalAnd
    LogicalNot LogicalOr LogicalXor MaskedFill MaskedSelect Maximum Minimum Mish Mod=fmod MoeTokenPermute
    MoeTokenUnpermute Mul Neg NonZero NotEqual Ones OnesLike Pow Rank ReLU ReLU6 Real RealDiv=div Reciprocal
    Reshape RotaryPositionEmbedding Round Rsqrt ScatterNd SeLU Select Shape SiLU Sigmoid Sign Sin Sinh Size Slice
    Softplus Softsign Sqrt Square Sub Swiglu Tan Tanh TensorScatterAdd TensorScatterSub TensorScatterUpdate Tile
    Transpose Trunc Unique UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum Xdivy Xlogy Zeros ZerosLike
    GroupedMatmulV4 TransposeView=transpose BroadcastToView=broadcast_to ExpandDimsView=expand_dims
"""
_AS_MINT = """
    AcosExt=acos AddExt=add AddScalar=add Addmm Arange ArgMaxExt=argmax ArgMinExt=argmin ArgSort AsinExt=asin
    Atan2Ext=atan2 AtanExt=atan Baddbmm BatchMatMulExt=bmm Chunk ChunkView=chunk ClampScalar=clamp ClampTensor=clamp
    Clone CumsumExt=cumsum DivMod=div Divs=div FlattenExt=flatten FmodScalar=fmod FmodTensor=fmod FullLike IndexSelect
    Log2 Log10 LogSumExp MatMulExt=matmul Max MaxDim=max MeanExt=mean Min MinDim=min Mm Muls=mul Narrow
    NarrowView=narrow OnesLikeExt=ones_like Outer PowScalarTensor=pow PowTensorScalar=pow ProdExt=prod
    RemainderTensorScalar=remainder RemainderTensorTensor=remainder RepeatInterleaveInt=repeat_interleave
    RepeatInterleaveTensor=repeat_interleave SelectExtView=select SortExt=sort SplitTensor=split SplitTensorView=split
    SplitWithSize=split SplitWithSizeView=split Std SubExt=sub SubScalar=sub SumExt=sum TopkExt=topk
    TransposeExtView=transpose TrilExt=tril Var ZerosLikeExt=zeros_like
"""
_AS_MINT_LAYERS = """
    AdaptiveAvgPool2DExt=adaptive_avg_pool2d AvgPool2D Conv2DExt=conv2d Conv2DPadding=conv2d Conv3DExt=conv3d
    ConvTranspose2D Embedding GeluExt=gelu GroupNorm Hardtanh L1LossExt=l1_loss LeakyReLUExt=leaky_relu
    LogSoftmaxExt=log_softmax MSELossExt=mse_loss MishExt=mish SeLUExt=selu SoftplusExt=softplus
"""


def _named(prefix: str, entries: str) -> Table:
    rows = {
        name.removeprefix(prefix).replace("_", ""): row
        for name, row in FUNCTIONS.items()
        if name.startswith(prefix) and not name.endswith("_")
    }
    pairs = (entry.split("=") for entry in entries.split())
    return {pair[0]: rows[pair[-1].lower().replace("_", "")] for pair in pairs}


def _divide_or_zero(x: Tensor, y: Any) -> Tensor:
    y = torch.as_tensor(y, device=x.device)
    return (x / y.masked_fill(y == 0, 1)).masked_fill(y == 0, 0)


def _slice(input: Tensor, dim: int, start: int, end: int, step: int) -> Tensor:
    return input[(slice(None),) * (dim % input.dim()) + (slice(start, end, step),)]


_FIRST_ARGUMENT = Api(lambda value, *_: value, Kind.EXACT)

TABLE: Table = {
    **_named("Functional.", _AS_OPS),
    **_named("Mint.", _AS_MINT),
    **_named("MintFunctional.", _AS_MINT_LAYERS),
    **dict.fromkeys(("SliceExt", "SliceExtView"), Api(_slice, Kind.EXACT)),
    **dict.fromkeys(("Depend", "Contiguous"), _FIRST_ARGUMENT),
    "SameTypeShape": replace(_FIRST_ARGUMENT, path="mindspore.ops.operations._inner_ops.SameTypeShape"),
    "AddLayerNormV2": replace(
        OPS["add_layer_norm"],
        reference=spelled(OPS["add_layer_norm"].reference, "x1 x2 gamma beta epsilon additionalOut:additional_output"),
    ),
    "DType": Api(lambda x: x.dtype, Kind.EXACT),
    "DivNoNan": like("div", _divide_or_zero, restore=None),
    "FillV2": Api(lambda shape, value: torch.as_tensor(value).expand(plain(shape)), Kind.EXACT),
    "GeLU": bound(OPS["gelu"], lambda input: (input, "tanh")),
    "PReLU": derive(OPS["prelu"], autocast=True),
    "SquaredDifference": like("sub", lambda x, y: (x - y) ** 2, composite=True),
}
