"""docs/reference/findings.md says what MindSpore really returns, and leaves out nothing that the sweep flags."""

import re
from pathlib import Path

import mindspore as ms
import pytest
import torch

from bench_functions.api import Arguments, Kind
from bench_functions.catalogue import lookup
from bench_functions.trees import leaves, map_leaves
from checker import check
from checker.records import Status
from tests.mindspore_rows import compare

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "findings.md").read_text()
ROWS = re.findall(r"^\| [^|]+ \| `([^`]+)` \| (value|grad \d) \| ([^|]+) \| ([^|]+) \|", PAGE, re.MULTILINE)

pytestmark = pytest.mark.filterwarnings("ignore")


def results(call, of):
    """MindSpore's, and the reference's in float64."""
    name, function, args, kwargs = compare.parse(call)
    if of != "value":
        return [side[int(of[-1])] for side in compare.gradients(name, function, args, kwargs, dtype=torch.float64)]
    rounds = lookup("mindspore", name).kind is not Kind.EXACT
    given = map_leaves(
        lambda leaf: leaf.double() if rounds and torch.is_tensor(leaf) and leaf.is_floating_point() else leaf,
        (list(compare.to_torch(args)), compare.to_torch(kwargs)),
    )
    row, arguments = compare.reading(name, Arguments(*given))
    expected = row.reference(*arguments.args, **arguments.kwargs)
    return leaves(compare.to_torch(function(*args, **kwargs)))[0], leaves(expected)[0].detach()


def as_written(tensor, text):
    """The tensor in the form that a cell of the table has."""
    if text.startswith("shape"):
        return f"shape {tuple(tensor.shape)}"
    values = tensor.flatten()[-1:] if text.startswith("last") else tensor.flatten()
    return "last " * text.startswith("last") + ", ".join(f"{value + 0:.7g}" for value in values.tolist())


def _agrees(tensor, text):
    if text.startswith("shape"):
        return as_written(tensor, text) == text
    found, written = (
        [complex(n) for n in t.removeprefix("last ").split(", ")] for t in (as_written(tensor, text), text)
    )
    return torch.allclose(
        *(torch.tensor(side, dtype=torch.complex128) for side in (found, written)), rtol=1e-6, atol=0, equal_nan=True
    )


@pytest.mark.skipif(not ms.__version__.startswith("2.10."), reason="the page is about MindSpore 2.10")
@pytest.mark.parametrize(("call", "of", "theirs", "right"), [row for row in ROWS if row[2] != "hangs"])
def test_a_listed_call_gives_the_listed_values(call, of, theirs, right):
    if theirs == "raises":
        with pytest.raises((RuntimeError, TypeError, ValueError), match=r"For '|Grad|proposed_shape|less than 0|null"):
            results(call, of)
        return
    tested, expected = results(call, of)
    assert _agrees(expected, right)
    if theirs != "garbage":  # stray memory can hold the right values
        assert _agrees(tested, theirs)
        assert not _agrees(tested, right)


def test_the_sweep_is_judged_and_only_listed_apis_are_flagged(corpus, tmp_path):
    listed = {name for cell in re.findall(r"^\| ([^|]+) \| `", PAGE, re.MULTILINE) for name in re.findall(r"\w+", cell)}
    run = check(corpus / "ms-api-sweep", tmp_path, workers=1, exclude=tuple(listed), probe="none")
    rows = [row for row in run.rows if row.api.partition(".")[2] not in listed]
    assert [row.name for row in rows if row.result.status.is_finding] == []
    judged = [row for row in rows if all(one.status is Status.PASS for one in row.result.verdicts.values())]
    assert len(judged) >= 0.97 * len(rows) > 600
