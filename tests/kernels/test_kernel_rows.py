"""The rows of gradient kernels against torch's autograd, and the kernels' signatures against MindSpore's."""

import inspect
import pkgutil
import re
from contextlib import suppress

import pytest
import torch

from bench_functions.api import Arguments, Unsupported
from bench_functions.arguments import tensors
from bench_functions.kernel_inputs import ENUMERATIONS, SIGNATURES, kernel_attributes, kernel_signature
from bench_functions.primitives import TABLE, gradients, norm_gradients
from checker.devices.resolve import NAMESPACES
from tests.kernels.gradient_calls import call_and_gradients


@pytest.mark.parametrize("name", gradients.TABLE | norm_gradients.TABLE)
def test_a_gradient_kernel_is_the_derivative_of_its_function(name):
    call, expected = call_and_gradients(name)
    reading = next(iter(TABLE[f"Primitive.{name}"].readings(call, [])))
    found = (reading.api or TABLE[f"Primitive.{name}"]).reference(*call.args, **call.kwargs)
    torch.testing.assert_close(tensors(found), expected)


def test_a_tie_in_a_window_may_go_either_way_but_not_elsewhere():
    x, row = torch.tensor([[[[1.0, 1.0], [0.0, -1.0]]]]), TABLE["Primitive.MaxPoolGrad"]
    first, second, elsewhere = (row.canonical(Arguments([x]), [dx.reshape(x.shape)])[0] for dx in torch.eye(4)[:3])
    assert torch.equal(first, second) and not torch.equal(first, elsewhere)


def test_a_gradient_kernels_attributes_are_never_assumed():
    with pytest.raises(Unsupported, match="data_format"):
        TABLE["Primitive.BiasAddGrad"].readings(Arguments([torch.ones(2, 2)]), [])


def primitive(name):
    for namespace in NAMESPACES["mindspore"]["Primitive"]:
        with suppress(AttributeError):
            return pkgutil.resolve_name(f"{namespace}.{name}")
    return pkgutil.resolve_name(f"mindspore.ops.operations.nn_ops.{name}")


def test_the_signatures_are_mindspores():
    generated = pytest.importorskip("mindspore.ops.auto_generate.gen_ops_prim")
    for name in {key.removeprefix("Primitive.") for key in TABLE} | SIGNATURES.keys():
        signature = kernel_signature(name)
        attributes = [signature.our_names[each] for each in kernel_attributes(name)]
        if name == "LayerNormGrad":
            attributes.remove("epsilon")
        if attributes:
            assert set(attributes) <= inspect.signature(primitive(name).__init__).parameters.keys(), name
        if kind := vars(generated).get(name):  # a graph gives these their attributes by position
            theirs = list(inspect.signature(kind.__init__).parameters)[1:]
            inputs = list(inspect.signature(kind.__call__).parameters)[1:]
            encoded = re.findall(r"(?:str_to_enum|dtype_to_type_id)\('\w+', '(\w+)'", inspect.getsource(kind.__call__))
            if theirs or encoded or name in SIGNATURES:
                assert len(signature.our_names) - (name == "LayerNormGrad") == len(inputs) + len(theirs), name
                assert not theirs or kernel_attributes(name)[: len(theirs)] == theirs, name


def test_the_enumerations_are_mindspores():
    handlers = pytest.importorskip("mindspore.ops._utils.arg_handler")
    owners = {"input_layout": "FlashAttentionScore", "reduce": "Scatter", "rounding_mode": "DivMod"}
    for name, words in ENUMERATIONS.items():
        for number, word in words.items():
            assert number < 0 or handlers.str_to_enum(owners.get(name, "Any"), name, word) == number, (name, word)


X = torch.tensor([[1.0, 4.0], [3.0, 2.0]])


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("SumExt", [X, (1,), True, torch.float64], X.sum(1, keepdim=True).double()),
        ("SumExt", [X, None, False, None], X.sum()),
        ("MeanExt", [X, None, False, None], X.mean()),
        ("ProdExt", [X, 0, False, None], X.prod(0)),
        ("Addmm", [X, X, X, 2, 3], 2 * X + 3 * X @ X),
        ("Arange", [1, 7, 2, torch.int32], torch.tensor([1, 3, 5], dtype=torch.int32)),
        ("DivMod", [X, X.T, "floor"], (X / X.T).floor()),
        ("ConstantPadND", [X, (0, 1), 9.0], torch.cat([X, torch.full((2, 1), 9.0)], 1)),
        ("InplaceAddExt", [X.clone(), X, 2], 3 * X),
        ("RepeatInterleaveInt", [X, 2, 0, None], X.repeat_interleave(2, 0)),
        ("Round", [X / 3, 1], (X / 3).round(decimals=1)),
        ("Scatter", [X, 1, torch.tensor([[1]]), X, "add"], X + torch.tensor([[0, 1], [0, 0]])),
        ("SortExt", [X, 0, True, False], torch.tensor([[3.0, 4.0], [1.0, 2.0]])),
    ],
)
def test_a_primitive_takes_all_its_arguments_by_position_as_a_graph_gives_them(name, args, expected):
    row = TABLE[f"Primitive.{name}"]
    reading = next(iter(row.readings(Arguments(args), [])))
    found = (reading.api or row).reference(*reading.arguments.args, **reading.arguments.kwargs)
    torch.testing.assert_close(tensors(found)[0], expected)
