"""The references of `Functional.*` and `Tensor.*` against MindSpore's CPU kernels, or else its documentation."""

import contextlib
import doctest
import inspect
import io
import re
from pathlib import Path

import mindspore as ms
import pytest
import torch
from mindspore import ops

from bench_functions import mindspore_ops, mindspore_tensor
from bench_functions.api import Arguments, Kind, Recorded
from bench_functions.catalogue import lookup
from bench_functions.trees import leaves
from tests.mindspore_rows import compare

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = [line for line in Path(__file__).with_name("calls.txt").read_text().splitlines() if line[:1] not in ("", "#")]
NO_GRADIENT = re.compile("bprop not defined|unregistered|Unsupported op|must be a type of|SliceGrad|InplaceCopy")
NUMBER = re.compile(r"(?<![\w.])(?:-?\d+\.?\d*(?:e[+-]\d+)?|True|False|nan|-?inf)")
# Examples that show a defect listed in docs/reference/findings.md, take minutes, misplace their output, print a
# dtype's name, or belong to older versions.
LEFT_OUT = {"Tensor.repeat_interleave", "Functional.aminmax", "Functional.conv3d", "Tensor.type", "Tensor.__imatmul__"}


@pytest.mark.parametrize("line", CALLS)
def test_a_call_means_the_same_to_the_reference(line):
    name, function, args, kwargs = compare.parse(line)
    arguments = Arguments(list(compare.to_torch(args)), compare.to_torch(kwargs))
    result = function(*args, **kwargs)
    compare.assert_same_outputs(name, arguments, compare.to_torch(args[0] if result is None else result))
    if name.endswith(("__setitem__", ".qr", ".copy_")):
        return
    try:
        torch.manual_seed(0)
        tested, expected = compare.gradients(*compare.parse(line), weights=torch.randn_like)
    except (RuntimeError, TypeError) as error:
        assert NO_GRADIENT.search(str(error))
        return
    for given, bench in zip(tested, expected, strict=True):
        if bench is not None:
            compare.assert_close(given, bench, "gradient")


def _by_keyword(function, args, kwargs):
    """The same call with every argument named, defaults included; None where Python does not know the signature."""
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(function)
        if all(one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in signature.parameters.values()):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            named = compare.to_torch(dict(bound.arguments))
            return Arguments([named.pop("self")] if "self" in named else [], named)


def _run_examples(name, monkeypatch):
    """Runs the examples in an API's docstring. Returns what was compared: "kernel", "text", both or neither."""
    family, bare = name.split(".")
    owner = ops if family == "Functional" else ms.Tensor
    original = getattr(owner, bare)
    calls, stood_in = [], []

    def spy(*args, **kwargs):
        spellings = [
            Arguments(list(compare.to_torch(args)), compare.to_torch(kwargs)),
            _by_keyword(original, args, kwargs),
        ]
        setattr(owner, bare, original)
        try:
            result = getattr(args[0], bare)(*args[1:], **kwargs) if family == "Tensor" else original(*args, **kwargs)
            calls.extend((arguments, compare.to_torch(result)) for arguments in spellings if arguments)
        except (RuntimeError, TypeError, ValueError, NotImplementedError):
            row, arguments = compare.reading(name, spellings[0])
            result = compare.to_mindspore(row.reference(*arguments.args, **arguments.kwargs))
            stood_in.append(result)
            if bare.endswith("_"):
                args[0].assign_value(result)
        finally:
            setattr(owner, bare, spy)
        return result

    compared, names = set(), compare.namespace() | {"mindspore": ms}
    with monkeypatch.context() as patch:
        patch.setattr(owner, bare, spy)
        for example in _examples(original):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                try:
                    exec(compile(example.source, name, "single"), names)
                except Exception:
                    break  # the example needs some other kernel that the CPU lacks
            if stood_in and example.want and "rand" not in original.__doc__.partition("Examples:")[2]:
                assert _numbers(printed.getvalue()) == pytest.approx(_numbers(example.want), 2e-3, 2e-4, True), name
                compared.add("text")
    for arguments, outputs in calls if lookup("mindspore", name).kind is not Kind.SHAPE_ONLY else ():
        compare.assert_same_outputs(name, arguments, outputs)
        compared.add("kernel")
    return compared


def _examples(function):
    with contextlib.suppress(ValueError):  # a few docstrings are indented unevenly
        found = doctest.DocTestParser().get_examples(function.__doc__ or "")
        return [example for example in found if not re.search("set_context|set_device", example.source)]
    return []


def _numbers(text):
    text = re.sub(r"shape=\[[\d, ]*\]", "", text)
    return [float({"True": 1, "False": 0}.get(number, number)) for number in NUMBER.findall(text)]


def test_the_documented_examples_agree_with_the_references(monkeypatch):
    names = {f"Functional.{name}" for name in mindspore_ops.OPS} | mindspore_tensor.TABLE.keys()
    compared, failures = [], []
    for name in sorted(names - LEFT_OUT):
        ms.ms_memory_recycle()
        try:
            compared += _run_examples(name, monkeypatch)
        except Exception as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    assert compared.count("kernel") > 500
    assert compared.count("text") > 20


@pytest.mark.parametrize(
    ("name", "kwargs", "on_cpu", "on_ascend"),
    [
        ("std", {"dim": 1}, [1.0, 2.0], [2**0.5, 8**0.5]),
        ("median", {}, [1.0, 2.0], 2.0),
        ("diag", {}, [[[[1.0, 0], [0, 0]], [[0, 3], [0, 0]]], [[[0, 0], [2, 0]], [[0, 0], [0, 6]]]], [1.0, 6.0]),
        ("argmax", {"keepdim": True}, 3, [[3]]),
    ],
)
def test_a_method_that_differs_by_backend_has_a_reading_for_each(name, kwargs, on_cpu, on_ascend):
    arguments = Arguments([torch.tensor([[1.0, 3], [2, 6]])], kwargs)
    readings = sorted(lookup("mindspore", f"Tensor.{name}").restore(arguments, []), key=lambda r: not r.cpu_only)
    results = [leaves(reading.api.reference(*arguments.args, **kwargs))[0] for reading in readings]
    torch.testing.assert_close(results, [torch.tensor(on_cpu), torch.tensor(on_ascend)])


def test_trigamma_has_the_digits_of_float64():
    result = lookup("mindspore", "Functional.polygamma").reference(1, torch.ones((), dtype=torch.float64))
    assert result.item() == pytest.approx(torch.pi**2 / 6, rel=1e-14)


@pytest.mark.parametrize("recorded", [torch.float16, torch.float32])
def test_an_in_place_form_promotes_only_where_the_dump_shows_that_it_did(recorded):
    arguments = Arguments([torch.ones(2).half(), torch.ones(2)])
    (reading,) = lookup("mindspore", "Tensor.add_").restore(arguments, [Recorded((2,), recorded)])
    torch.testing.assert_close(reading.api.reference(*arguments.args), torch.full((2,), 2, dtype=recorded))


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [  # on both sides of the switch between two series
        ("bessel_j0", [5.0, 15.0], [-0.1775967713143383, -0.0142244728267808]),
        ("bessel_j1", [-5.0, 15.0], [0.3275791376, 0.2051040386]),
        ("bessel_y0", [5.0, 15.0], [-0.3085176252, 0.2054642960]),
        ("bessel_y1", [5.0, 15.0], [0.1478631434, 0.0210736280]),
    ],
)
def test_bessel_references_are_far_more_accurate_than_float32(name, x, expected):
    result = lookup("mindspore", f"Functional.{name}").reference(torch.tensor(x, dtype=torch.float64))
    assert result.tolist() == pytest.approx(expected, abs=1e-10)
