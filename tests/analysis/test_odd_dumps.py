"""Whatever a dump holds, an analysis answers or says why it cannot."""

import math
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from checker.analysis.compare import compare
from checker.analysis.graph.dot import to_dot
from checker.analysis.graph.from_dump import graph_of_dump
from checker.analysis.overflow import SearchedDump, find_overflow
from checker.dump.reader import read_dump
from checker.errors import InputError
from tests.dumps import tensor, write_dump

NUMBERS = st.sampled_from([None, 0, 1, -1.0, 5e-324, 65504.0, -1e308, 1e308, 2**64, math.inf, -math.inf, math.nan])
TENSORS = st.builds(
    tensor,
    st.sampled_from([[], [0], [4], [4, 4], [2**62] * 20]),
    NUMBERS,
    NUMBERS,
    st.sampled_from(["Float16", "torch.float32", "Int64", "Bool"]),
    Mean=NUMBERS,
    Norm=NUMBERS,
    md5=st.sampled_from([None, None, "a", "b"]),
)
VALUES = st.lists(TENSORS | st.sampled_from([None, {}, {"type": "int", "value": 10**400}]), max_size=2)
RECORDS = st.fixed_dictionaries({"output": VALUES}, optional={"input_args": VALUES, "input": VALUES})
APIS = ("Mint.mean", "Mint.div", "Mint.full", "Mint.log", "Distributed.all_reduce", "Cell.a.A")
NAMES = [f"{api}.0.{direction}" for direction in ("forward", "backward") for api in APIS] + [
    "Cell.A.parameters_grad",
    "x",
]


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from(NAMES), st.tuples(RECORDS, RECORDS), min_size=1, max_size=5))
def test_nothing_but_an_input_error_escapes(tmp_path_factory, records):
    folder = tmp_path_factory.mktemp("odd")
    sides = [write_dump(folder / str(i), {name: pair[i] for name, pair in records.items()}) for i in (0, 1)]
    with suppress(InputError):
        assert not compare(sides[0], sides[0], folder / "out").found
    with suppress(InputError):
        compare(*sides, folder / "out")
    with suppress(InputError):
        find_overflow(sides[0], folder / "out")
    with suppress(InputError):
        to_dot(graph_of_dump(SearchedDump(read_dump(sides[0])), {}))
