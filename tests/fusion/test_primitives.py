"""Primitives against MindSpore's own, with their attributes given and with them inferred from the outputs."""

import inspect
import pkgutil
from importlib import import_module

import pytest
import torch

from bench_functions.api import Arguments, Draw, Reading, Recorded, Unsupported
from bench_functions.arguments import tensors
from bench_functions.guesses import Guess
from bench_functions.primitives import TABLE
from bench_functions.written import giving_written
from checker.devices.resolve import NAMESPACES

ms = pytest.importorskip("mindspore")
GENERATOR = torch.Generator().manual_seed(0)


def x(*shape):
    return torch.randn(shape, generator=GENERATOR)


def index(high, *shape):
    return torch.randint(high, shape, generator=GENERATOR, dtype=torch.int32)


def convolution(kernel, **attributes):
    return {"out_channel": 6, "kernel_size": kernel, **attributes}


IMAGE, CUBE, ONE = x(2, 4, 12, 12), x(3, 3, 3), torch.tensor(1.0)
STATE = [x(5), x(5), x(5).abs()]
CASES = [
    ("MatMul", {"transpose_a": True}, [x(3, 3), x(3, 3)]),
    ("BatchMatMul", {"transpose_b": True}, [x(2, 3, 4), x(2, 5, 4)]),
    *[(f"Reduce{name}", {"keep_dims": True}, [CUBE, (0, 2)]) for name in ("Sum", "Mean", "Max", "Min", "Prod")],
    *[(f"Reduce{name}", {}, [CUBE]) for name in ("Sum", "Mean", "Max", "Prod")],
    ("ReduceAny", {}, [CUBE > 1, 1]),
    ("CumSum", {"exclusive": True, "reverse": True}, [CUBE, 1]),
    ("CumProd", {"exclusive": True}, [CUBE, 0]),
    *[(name, {"axis": 1}, [x(2, 4, 4)]) for name in ("Softmax", "LogSoftmax", "GLU", "Unstack", "Argmax", "Argmin")],
    *[(name, {"axis": 1}, [(CUBE, CUBE + 1, CUBE + 2)]) for name in ("Concat", "Stack")],
    *[(name, {"axis": 1, "keep_dims": True}, [CUBE]) for name in ("ArgMaxWithValue", "ArgMinWithValue")],
    ("Split", {"axis": 2, "output_num": 3}, [IMAGE]),
    ("Squeeze", {"axis": 2}, [x(1, 3, 1, 2)]),
    ("BroadcastTo", {"shape": (2, -1, 3)}, [x(4, 1)]),
    ("StridedSlice", {}, [CUBE, (0, 1, 0), (3, 3, 3), (1, 1, 2)]),
    ("StridedSlice", {"shrink_axis_mask": 2, "end_mask": 4}, [CUBE, (0, 1, 0), (3, 2, 0), (1, 1, 1)]),
    ("Pad", {"paddings": ((0, 0), (1, 1), (0, 2))}, [CUBE]),
    *[
        ("MirrorPad", {"mode": mode}, [CUBE, torch.tensor([[0, 0], [1, 2], [2, 0]])])
        for mode in ("REFLECT", "SYMMETRIC")
    ],
    *[("PadV3", {"mode": mode}, [IMAGE, (1, 2, 3, 0), None]) for mode in ("edge", "reflect", "circular")],
    ("PadV3", {"mode": "constant"}, [IMAGE, torch.tensor([1, 2, 3, 0]), ONE]),
    ("SameTypeShape", {}, [CUBE, CUBE + 1]),
    *[
        (
            "Conv3DTranspose",
            {"in_channel": 2, **convolution(kernel, **more)},
            [x(1, 2, 3, 3, 3), x(2, 6, *[kernel] * 3)],
        )
        for kernel, more in (
            (2, {"stride": 2}),
            (3, {"stride": 2, "pad_mode": "same"}),
            (4, {"stride": 2, "pad_mode": "pad", "pad": 1}),
        )
    ],
    ("Gather", {}, [x(5, 4), index(5, 2, 3), 0]),
    ("Gather", {"batch_dims": 1}, [x(2, 5), index(5, 2, 3), 1]),
    ("OneHot", {"axis": 0}, [index(3, 3), 3, ONE, ONE * 0]),
    ("TopK", {"sorted": True}, [CUBE, 2]),
    ("Sort", {"axis": 0, "descending": True}, [CUBE]),
    ("ReverseV2", {"axis": [1]}, [CUBE]),
    ("Triu", {"diagonal": 1}, [CUBE]),
    ("BiasAdd", {}, [IMAGE, x(4)]),
    ("L2Normalize", {"axis": 1}, [CUBE]),
    *[(name, {}, [CUBE]) for name in ("Elu", "CeLU", "HShrink", "SoftShrink")],
    ("Conv2D", convolution(3, pad_mode="same", stride=2), [IMAGE, x(6, 4, 3, 3)]),
    ("Conv2D", convolution(3, pad_mode="pad", pad=1, stride=2, group=2), [IMAGE, x(6, 2, 3, 3)]),
    ("Conv2D", convolution(3, pad_mode="pad", pad=2, dilation=2), [IMAGE, x(6, 4, 3, 3)]),
    ("Conv2D", convolution(7, pad_mode="pad", pad=3, stride=2), [IMAGE, x(6, 4, 7, 7)]),
    ("Conv2D", convolution(4, stride=4), [IMAGE, x(6, 4, 4, 4)]),
    ("Conv2D", convolution(1, stride=(2, 1)), [IMAGE, x(6, 4, 1, 1)]),
    ("Conv2D", convolution((1, 3), pad_mode="pad", pad=(0, 0, 1, 1), stride=(1, 2)), [x(2, 4, 1, 9), x(6, 4, 1, 3)]),
    ("Conv3D", convolution(3, pad_mode="same"), [x(1, 2, 4, 4, 4), x(6, 2, 3, 3, 3)]),
    (
        "Conv2DTranspose",
        convolution(4, pad_mode="pad", pad=1, stride=2),
        [x(2, 6, 5, 5), x(6, 3, 4, 4), (2, 3, 10, 10)],
    ),
    *[
        (name, {"kernel_size": kernel, "strides": stride, "pad_mode": mode}, [IMAGE])
        for name in ("MaxPool", "AvgPool")
        for kernel, stride, mode in ((2, 2, "valid"), (3, 2, "same"), (3, 2, "valid"), (12, 1, "valid"), (5, 1, "same"))
    ],
    ("MaxPool", {"kernel_size": 1, "strides": 2}, [IMAGE]),
    ("MaxPool3D", {"kernel_size": 2, "strides": 2}, [x(1, 2, 4, 4, 4)]),
    ("MaxPool3DWithArgmax", {"ksize": (1, 3, 3), "strides": (1, 2, 2), "pads": (0, 1, 1)}, [IMAGE[:, :, None]]),
    (
        "AvgPool3D",
        {
            "kernel_size": (1, 3, 3),
            "strides": 1,
            "pad_mode": "pad",
            "pad": (0, 0, 1, 1, 1, 1),
            "count_include_pad": False,
        },
        [IMAGE[:, :, None]],
    ),
    ("AdaptiveAvgPool2D", {"output_size": (5, None)}, [IMAGE]),
    ("AdaptiveAvgPool3D", {"output_size": (1, 2, 2)}, [x(1, 2, 4, 4, 4)]),
    ("AdaptiveMaxPool2D", {"output_size": (5, 5)}, [IMAGE]),
    ("ResizeBilinearV2", {"align_corners": False}, [IMAGE, (7, 20)]),
    ("ResizeBilinearV2", {"align_corners": True}, [IMAGE, (7, 20)]),
    ("BatchNorm", {"is_training": True}, [IMAGE, x(4), x(4), x(4), x(4).abs()]),
    ("BatchNorm", {"is_training": False, "epsilon": 1e-3}, [IMAGE, x(4), x(4), x(4), x(4).abs()]),
    ("LayerNorm", {"begin_norm_axis": 1, "begin_params_axis": 2, "epsilon": 1e-5}, [CUBE / 99, x(3), x(3)]),
    ("SoftmaxCrossEntropyWithLogits", {}, [x(3, 4), x(3, 4).softmax(-1)]),
    *[("SparseSoftmaxCrossEntropyWithLogits", {"is_grad": grad}, [x(3, 4), index(4, 3)]) for grad in (False, True)],
    ("NLLLoss", {"reduction": "sum"}, [x(3, 4), index(4, 3), x(4).abs()]),
    ("BinaryCrossEntropy", {"reduction": "sum"}, [CUBE.sigmoid(), CUBE.cos().abs(), CUBE.abs()]),
    ("BCEWithLogitsLoss", {"reduction": "none"}, [CUBE, CUBE.cos().abs(), x(3).abs(), x(3).abs()]),
    ("SmoothL1Loss", {}, [CUBE, x(3, 3, 3)]),
    ("Dropout", {"keep_prob": 0.7}, [IMAGE]),
    ("Dropout2D", {"keep_prob": 0.8}, [IMAGE]),
    ("Adam", {"use_nesterov": True}, [*STATE, 0.9, 0.999, 0.1, 0.9, 0.999, 1e-8, x(5)]),
    ("AdamWeightDecay", {}, [*STATE, 0.1, 0.9, 0.999, 1e-8, 0.01, x(5)]),
    ("ApplyMomentum", {}, [x(5), x(5), ONE / 9, x(5), ONE / 2]),
    ("SGD", {"nesterov": True}, [x(5), x(5), ONE / 9, x(5), ONE / 2, x(5).gt(0).float()]),
    ("ApplyAdagrad", {}, [*STATE[::2], ONE / 9, x(5)]),
    ("ApplyGradientDescent", {}, [x(5), ONE / 9, x(5)]),
    ("SquareSumAll", {}, [CUBE, CUBE.cos()]),
    ("DivNoNan", {}, [CUBE, CUBE.round()]),
    ("FillV2", {}, [(2, 3), ONE]),
    ("Flatten", {}, [CUBE]),
    ("Slice", {}, [CUBE, (0, 1, 1), (2, 2, 1)]),
    ("Tile", {}, [CUBE, (2, 1, 1, 2)]),
    ("Transpose", {}, [CUBE, (2, 0, 1)]),
    ("PReLU", {}, [IMAGE, x(4)]),
    ("Dense", {}, [CUBE, x(5, 3), x(5)]),
    ("SumExt", {}, [CUBE, (1,), True]),
    ("SplitWithSize", {}, [CUBE, (1, 2), 1]),
    ("SliceExtView", {}, [CUBE, -1, 0, 3, 2]),
    ("ClampScalar", {}, [CUBE, None, 0.5]),
    *[(name, {}, [CUBE, x(3) + 5]) for name in ("Mod", "FloorMod", "RealDiv", "SquaredDifference", "AddExt", "Xlogy")],
    *[(name, {}, [CUBE]) for name in ("GeLU", "FastGeLU", "HSigmoid", "HSwish", "SeLU", "Softplus", "Inv", "Round")],
]


def primitive(name):
    if isinstance(path := TABLE[f"Primitive.{name}"].path, str):
        return pkgutil.resolve_name(path)
    return next(
        getattr(at, name) for at in map(import_module, NAMESPACES["mindspore"]["Primitive"]) if hasattr(at, name)
    )


def on_device(name, args, attributes):
    def upload(value):
        if isinstance(value, tuple):
            return tuple(map(upload, value))
        if isinstance(value, torch.dtype):
            return getattr(ms, str(value).removeprefix("torch."))
        return ms.Tensor(value.contiguous().numpy().copy()) if torch.is_tensor(value) else value

    ms.runtime.launch_blocking()
    call = primitive(name)(**{key: upload(value) for key, value in attributes.items()})
    result = giving_written(f"Primitive.{name}", call)(*map(upload, args))
    return [torch.tensor(y.asnumpy()) for y in (result if isinstance(result, (tuple, list)) else [result])]


def agrees(row, arguments, outputs):
    if row.randomness and row.randomness.applies(arguments):
        return row.randomness.forward(Draw(arguments, outputs)) is None
    arguments = arguments.with_tensors([tensor.clone() for tensor in arguments.tensors])  # it may update them
    sides = list(tensors(row.reference(*arguments.args, **arguments.kwargs))), outputs
    expected, tested = (row.canonical(arguments, side) if row.canonical else side for side in sides)
    pairs = [(a, b) for a, b in zip(expected, tested, strict=not row.canonical) if a is not None]
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-4, 2e-5) for a, b in pairs)


def readings(name, args, outputs):
    row = TABLE[f"Primitive.{name}"]
    return list(row.restore(Arguments(list(args)), [Recorded(tuple(y.shape), y.dtype, y) for y in outputs]))


@pytest.mark.parametrize(("name", "attributes", "args"), CASES, ids=[case[0] for case in CASES])
def test_a_primitive_is_judged_with_and_without_its_attributes(name, attributes, args):
    row, outputs = TABLE[f"Primitive.{name}"], on_device(name, args, attributes)
    known = row.readings(Arguments(args, attributes), []) if attributes else [Reading(Arguments(args))]
    assert any(agrees(reading.api or row, reading.arguments, outputs) for reading in known)
    if row.restore:
        found = readings(name, args, outputs)
        assert any(agrees(reading.api or row, reading.arguments, outputs) for reading in found)
        likeliest = found[0].arguments
        replayed = on_device(name, args, likeliest.kwargs)
        assert [y.shape for y in replayed] == [y.shape for y in outputs]
        assert any(agrees(r.api or row, likeliest, replayed) for r in found if r.guess == found[0].guess)


def test_every_row_names_a_primitive_and_no_attribute_goes_unnoticed():
    for key, row in TABLE.items():
        if key == "Primitive.TensorMove":  # only the compiler makes it
            continue
        kind = primitive(key.removeprefix("Primitive."))
        attributes = set(inspect.signature(kind.__init__).parameters) - {"self", "use_locking", "Seed0", "Seed1"}
        assert issubclass(kind, ms.ops.Primitive)
        assert row.restore or not attributes, key


def test_what_mixed_precision_casts_is_flagged():
    names = {kind.__name__ for kind in ms.train.amp.AMP_AUTO_WHITE_LIST}
    assert not [name for name in names if f"Primitive.{name}" in TABLE and not TABLE[f"Primitive.{name}"].autocast]
    promoted = readings("BiasAdd", [IMAGE.half(), x(4)], [IMAGE])[0].arguments.args
    assert [tensor.dtype for tensor in promoted] == [torch.float32] * 2


def test_only_a_complete_search_makes_a_mismatch_certain():
    softmax = readings("Softmax", [CUBE], [CUBE])
    assert [reading.guess for reading in softmax] == [Guess(rank, complete=True) for rank in range(3)]
    assert softmax[0].note == "attributes inferred: axis=-1"
    assert not any(reading.guess.complete for reading in readings("Conv2D", [IMAGE, x(4, 4, 3, 3)], [IMAGE]))
    assert readings("Conv2D", [IMAGE, x(4, 4, 1, 1)], [IMAGE])[0].guess.complete
    assert not readings("MatMul", [x(2, 3), x(3, 4)], [x(9, 9)])
    with pytest.raises(Unsupported, match="nor an output"):
        readings("Softmax", [CUBE], [])


def test_recorded_attributes_are_not_guessed_again():
    given = Arguments([CUBE], {"axis": 0})
    (reading,) = TABLE["Primitive.Softmax"].restore(given, [])
    assert reading.arguments.kwargs == {"axis": 0} and reading.guess is None


@pytest.mark.parametrize(
    ("shape", "rows", "mask", "expected"),
    [
        ((2, 8, 64), (2, 4, 8, 8), None, ("BSH", 0)),
        ((8, 2, 64), (2, 4, 8, 8), (2048, 2048), ("SBH", 3)),
        ((2, 4, 8, 16), (2, 4, 8, 8), (8, 8), ("BNSD", 0)),
    ],
)
def test_flash_attention_attributes(shape, rows, mask, expected):
    args = [x(*shape), x(*shape), x(*shape), None, None, None, mask and torch.ones(mask).triu(1).bool()]
    attributes = readings("FlashAttentionScore", args, [x(*rows), x(*rows), x(1), x(*shape)])[0].arguments.kwargs
    assert (attributes["input_layout"], attributes["sparse_mode"]) == expected
    assert (attributes["head_num"], attributes["scale_value"]) == (4, 0.25)
    outputs = TABLE["Primitive.FlashAttentionScore"].reference(*args, **attributes)
    assert (outputs[0].shape, outputs[3].shape) == (rows, shape)
