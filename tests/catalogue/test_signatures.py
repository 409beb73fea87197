import pytest
import torch

from bench_functions.adapters import respelled, spelled
from bench_functions.api import Api, Arguments, Kind, Unsupported
from bench_functions.signatures import Signature
from bench_functions.variants import either, switched

TEXT = "x, /, axis as dim, mode='sum', *, seed: ignored, scale: unsupported"


@pytest.mark.parametrize(
    ("text", "args", "kwargs", "expected"),
    [
        (TEXT, [1, 2], {}, ([1], {"dim": 2, "mode": "sum"})),
        (TEXT, [None, None, "max"], {"seed": 3, "more": 4}, ([None], {"mode": "max", "more": 4})),
        (TEXT, [], {"x": 1, "axis": 2, "mode": None}, ([], {"x": 1, "dim": 2, "mode": "sum"})),
        ("*args, axis as dim", [1, 2, 3], {"axis": None}, ([1, 2, 3], {"dim": None})),
    ],
)
def test_a_call_is_translated(text, args, kwargs, expected):
    assert Signature(text).translate(args, kwargs) == expected


def test_what_a_signature_refuses():
    with pytest.raises(TypeError, match="at most 3"):
        spelled(print, TEXT)(1, 2, 3, 4)
    with pytest.raises(Unsupported, match="does not cover scale"):
        spelled(print, TEXT)(1, scale=2)
    with pytest.raises(ValueError, match="comma"):
        Signature("x axis")


def test_a_reading_keeps_the_vendors_keywords_and_its_row_takes_them():
    row = switched({"sum": Api(torch.sum, Kind.EXACT)}, lambda call: "dim" in call.kwargs, kind=Kind.SUMMING)["sum"]
    (reading,) = respelled(row, "*args, axis as dim").readings(Arguments([torch.ones(2, 3)], {"axis": 1}), [])
    assert reading.arguments.kwargs == {"axis": 1} and reading.api.kind is Kind.SUMMING
    assert reading.api.reference(torch.ones(2, 3), axis=1).tolist() == [3, 3]


def test_readings_follow_a_derived_row_in_what_they_shared_with_it():
    row = either(Api(torch.floor, Kind.EXACT), Api(torch.trunc, Kind.EXACT), lambda _: True, "towards 0")
    usual, other = (reading.api for reading in row.derive(torch.ceil, steps=True).readings(Arguments([]), []))
    assert (usual.reference, usual.steps, other.reference, other.steps) == (torch.ceil, True, torch.trunc, True)
