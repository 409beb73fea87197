"""Primitives without attributes: each is a function of `ops` or `mint` under another name."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench_functions import fusion, mindspore_ops, mindspore_tensor, mint
from bench_functions.adapters import respelled
from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import plain
from bench_functions.canonical import only
from bench_functions.pytorch import TORCH
from bench_functions.trees import map_leaves

FUNCTIONS = mindspore_ops.TABLE | mint.TABLE | mindspore_tensor.TABLE | fusion.TABLES["mindspore"]
FUNCTIONAL = {
    name.removeprefix("Functional."): row for name, row in FUNCTIONS.items() if name.startswith("Functional.")
}

# A class is named as its function is, but for case, underscores and words at the end that tell overloads apart.
_OVERLOAD = re.compile(r"(Dim|Ext|Int|Padding|Scalar|Tensor|View|WithSize)+$")
_OTHER_NAMES = {
    "BatchMatMulExt": "Mint.bmm",
    "HSigmoid": "Functional.hardsigmoid",
    "HSwish": "Functional.hardswish",
    "Mod": "Functional.fmod",
    "Muls": "Mint.mul",
    "RealDiv": "Functional.div",
    **dict.fromkeys(("DivMod", "Divs"), "Mint.div"),
    "ConstantPadND": "MintFunctional.pad",
    "EqScalar": "Mint.eq",
    "GreaterEqualScalar": "Mint.greater_equal",
    "LessScalar": "Mint.less",
    "MaskedFillScalar": "Tensor.masked_fill",
    "Repeat": "Tensor.repeat",
    "ScatterAddExt": "Mint.scatter_add",
    "SelectV2": "Mint.where",
    "UnstackExtView": "Mint.unbind",
    "View": "Tensor.view",
    **dict.fromkeys(("InplaceAddExt", "InplaceAddsExt"), "Tensor.add_"),
    **dict.fromkeys(("InplaceSubExt", "InplaceSubScalar"), "Tensor.sub_"),
    **dict.fromkeys(("InplaceMul", "InplaceMuls"), "Tensor.mul_"),
    **dict.fromkeys(("InplaceDiv", "InplaceDivs"), "Tensor.div_"),
    "InplaceFillScalar": "Tensor.fill_",
    "InplaceZero": "Tensor.zero_",
}
# A graph gives a Primitive every argument by position, also those that its function takes by keyword.
_SIGNATURES = {
    "Addmm": "input, mat1, mat2, /, beta, alpha",
    "Arange": "start, end, step, /, dtype",
    "Baddbmm": "input, batch1, batch2, /, beta, alpha",
    "ConstantPadND": "input, padding, /, value",
    "DivMod": "input, other, /, rounding_mode",
    "FullLike": "input, fill_value, /, dtype",
    "GeluExt": "input, /, approximate",
    "InplaceAddExt InplaceAddsExt InplaceSubExt InplaceSubScalar": "input, other, /, alpha",
    "MeanExt ProdExt SumExt": "input, dim, /, keepdim, dtype",
    "OnesLikeExt ZerosLikeExt": "input, /, dtype",
    "RepeatInterleaveInt RepeatInterleaveTensor": "input, repeats, /, dim, output_size",
    "Round": "input, /, decimals",
    "Scatter": "input, dim, index, src, /, reduce",
    "SortExt": "input, /, dim, descending, stable",
}
_AS_OPS = """ACos Abs Acosh Add AddN AddRmsNorm Addcdiv Addcmul Angle Asin Asinh Assign Atan Atan2
    Atanh BitwiseAnd BitwiseOr BitwiseXor BroadcastToView Cast Ceil Conj Cos Cosh Dense Diag Digamma Div Equal Erf Erfc
    Erfinv Exp ExpandDims ExpandDimsView Expm1 Eye FastGeLU Fill Flatten Floor FloorDiv FloorMod GatherD GatherNd
    Greater GreaterEqual GroupedMatmulV4 Hypot Identity Imag Inv Invert IsFinite IsInf IsNan Lerp Less LessEqual Lgamma
    Log Log1p LogicalAnd LogicalNot LogicalOr LogicalXor MaskedFill MaskedSelect Maximum Minimum Mish MoeTokenPermute
    MoeTokenUnpermute Mul Neg NonZero NotEqual Ones OnesLike Pow Rank ReLU ReLU6 Real Reciprocal Reshape
    RotaryPositionEmbedding Round Rsqrt ScatterNd SeLU Select Shape SiLU Sigmoid Sign Sin Sinh Size Slice Softplus
    Softsign Sqrt Square Sub Swiglu Tan Tanh TensorScatterAdd TensorScatterSub TensorScatterUpdate Tile Transpose
    TransposeView Trunc Unique UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum Xdivy Xlogy Zeros ZerosLike"""
_AS_MINT = """AcosExt AddExt AddScalar Addmm Arange ArgMaxExt ArgMinExt ArgSort AsinExt Atan2Ext AtanExt Baddbmm Chunk
    ChunkView ClampScalar ClampTensor Clone CumsumExt FlattenExt FmodScalar FmodTensor FullLike IndexSelect Log10 Log2
    LogSumExp MatMulExt Max MaxDim MeanExt Min MinDim Mm Narrow NarrowView OnesLikeExt Outer PowScalarTensor
    PowTensorScalar ProdExt RemainderTensorScalar RemainderTensorTensor RepeatInterleaveInt RepeatInterleaveTensor
    SelectExtView SortExt SplitTensor SplitTensorView SplitWithSize SplitWithSizeView Std SubExt SubScalar SumExt
    TopkExt TransposeExtView TrilExt Var ZerosLikeExt"""
_AS_MINT_LAYERS = """AdaptiveAvgPool2DExt AvgPool2D Conv2DExt Conv2DPadding Conv3DExt ConvTranspose2D Embedding GeluExt
    Hardtanh L1LossExt LeakyReLUExt LogSoftmaxExt MSELossExt MishExt SeLUExt SoftplusExt"""


def _named(prefix: str, classes: str) -> Table:
    rows = {
        name.removeprefix(prefix).replace("_", ""): row
        for name, row in FUNCTIONS.items()
        if name.startswith(prefix) and not name.endswith("_")
    }
    return {name: rows[_OVERLOAD.sub("", name).lower()] for name in classes.split()}


def _divide_or_zero(x: Tensor, y: Any) -> Tensor:
    y = torch.as_tensor(y, device=x.device)
    return (x / y.masked_fill(y == 0, 1)).masked_fill(y == 0, 0)


def _slice(input: Tensor, dim: int, start: int, end: int, step: int) -> Tensor:
    return input[(slice(None),) * (dim % input.dim()) + (slice(start, end, step),)]


def _cast_floats(dtype: torch.dtype, data: Any) -> Any:
    return map_leaves(lambda x: x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, data)


def _accumulator(row: Api, sign: int) -> Api:
    """A kernel dump may have lost the variable's value before the call, which is then None."""

    def restore(call: Arguments, recorded: Sequence[Recorded]) -> Iterable[Reading]:
        if call.get(0, "variable") is not None:
            return row.readings(call, recorded)
        after, value = recorded[0].values, call.args[1]
        if after is None or not (after == sign * value).all():
            raise Unsupported("the dump holds the variable only as it was after the call")
        return [Reading(Arguments([torch.zeros_like(after), value]), "the variable is taken to start at 0")]

    return row.derive(restore=restore)


_FIRST_ARGUMENT = Api(lambda value, *_: value, Kind.EXACT)

TABLE: Table = {
    **_named("Functional.", _AS_OPS),
    **_named("Mint.", _AS_MINT),
    **_named("MintFunctional.", _AS_MINT_LAYERS),
    "GroupNorm": FUNCTIONS["MintFunctional.group_norm"].derive(canonical=only(0)),  # it adds its statistics
    **{name: FUNCTIONS[function] for name, function in _OTHER_NAMES.items()},
    **dict.fromkeys(("SliceExt", "SliceExtView"), Api(_slice, Kind.EXACT)),
    **dict.fromkeys(("Depend", "Contiguous", "TensorMove"), _FIRST_ARGUMENT),
    "SameTypeShape": _FIRST_ARGUMENT.derive(path="mindspore.ops.operations._inner_ops.SameTypeShape"),
    "AddLayerNormV2": respelled(FUNCTIONAL["add_layer_norm"], "*args, additionalOut as additional_output"),
    "AssignAdd": _accumulator(FUNCTIONAL["assign_add"], 1),
    "AssignSub": _accumulator(FUNCTIONAL["assign_sub"], -1),
    "InplaceCopy": FUNCTIONS["Tensor.copy_"],
    "Scatter": FUNCTIONS["Tensor.scatter"],
    "DType": Api(lambda x: x.dtype, Kind.EXACT),
    "DivNoNan": TORCH["div"].derive(_divide_or_zero, restore=None),
    "FillV2": Api(lambda shape, value: torch.as_tensor(value).expand(plain(shape)), Kind.EXACT),
    "GeLU": respelled(FUNCTIONAL["gelu"], "input, *, approximate='tanh'"),
    "MixedPrecisionCast": Api(
        _cast_floats, Kind.EXACT, casts=True, path="mindspore.ops.operations._inner_ops.MixedPrecisionCast"
    ),
    "PReLU": FUNCTIONAL["prelu"].derive(autocast=True),
    "SquareSumAll": TORCH["sum"].derive(lambda x, y: (x.square().sum(), y.square().sum())),
    "SquaredDifference": Api(lambda x, y: (x - y) ** 2, Kind.POINTWISE, composite=True),
}
TABLE |= {name: respelled(TABLE[name], signature) for names, signature in _SIGNATURES.items() for name in names.split()}
