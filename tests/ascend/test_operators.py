"""Ascend's fused operators, through the vendors' own code and `checker.record`."""

import json

import pytest

from bench_functions.catalogue import lookup
from bench_functions.trees import leaves
from checker.dump.dtypes import parse_dtype
from checker.dump.names import parse_name
from checker.scoring.precision import dtype_name
from tests.ascend.operators import calls_of


@pytest.mark.parametrize("framework", ["pytorch", "mindspore"])
def test_each_call_is_recorded_with_the_outputs_that_its_reference_gives(framework, rig, tmp_path):
    rig.python("-m", "tests.ascend.operators", framework, tmp_path, "statistics")
    records = json.loads(next(tmp_path.rglob("dump.json")).read_text())["data"]

    def forms(outputs):
        for y in outputs:
            yield from forms(y) if isinstance(y, list) else [y and (parse_dtype(y["dtype"]), y["shape"])]

    for (name, call), (key, record) in zip(calls_of(framework), records.items(), strict=True):
        outputs = leaves(lookup(framework, name).reference(*call.args, **call.kwargs))
        expected = [None if y is None else (dtype_name(y.dtype), list(y.shape)) for y in outputs]
        assert (parse_name(key).api, list(forms(record["output"]))) == (name, expected)
