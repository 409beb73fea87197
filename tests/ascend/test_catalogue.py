"""Walks every row of the catalogue on the rig. A new row that no call suits needs one in tests/catalogue/samples.py."""

import pytest

from bench_functions.catalogue import table
from tests.ascend.walk import walk

pytestmark = pytest.mark.filterwarnings("ignore")

# The vendors' code is at fault in these, and a user should get the finding. The first shows on every call.
FAULTS = {
    "pytorch": {
        "an int64 window": "Torch.bartlett_window Torch.hamming_window Torch.hann_window",
        "a complex logarithm of the modulus": "Torch.slogdet Tensor.slogdet",
        "keepdim is ignored without a dim": "Aten.argmax",
    },
    "mindspore": {
        "a complex modulus": "Mint.abs",
        "keepdim is ignored without a dim": "Mint.argmax Primitive.ArgMaxExt",
        "the gradients have one axis too many": "Mint.cdist Functional.cdist",
        "the gradient of a 0-d input raises": "Functional.mvlgamma Tensor.mvlgamma",
        "the gradient of a broadcast input raises": "Functional.nextafter Tensor.nextafter",
        "the gradient of this gradient raises": "Primitive.SoftmaxBackward",
        "the gradient of a batch raises": "Functional.cholesky_inverse Tensor.cholesky_inverse",
    },
}
# MindSpore 2.10 raises on every call of these.
BROKEN = {"pytorch": set(), "mindspore": {"Tensor.eigvals", "Tensor.triangular_solve"}}
# The rest say that the framework has no such function or no kernel for Ascend, or belong to MindSpeed.
LEAST_TAKEN = 0.93


@pytest.mark.parametrize("framework", ["pytorch", "mindspore"])
def test_every_row_agrees_with_the_vendors_code(rig, framework):
    faulty = {name for names in FAULTS[framework].values() for name in names.split()}
    rows = walk(rig, framework, list(table(framework)), known=faulty)

    complaints = {name: row.complaints for name, row in rows.items() if row.complaints}
    assert {name: found for name, found in complaints.items() if name not in faulty} == {}
    assert complaints.keys() >= set(next(iter(FAULTS[framework].values())).split())
    untried = {name: row.refusals[:1] for name, row in rows.items() if not row.taken and not row.has_no_kernel}
    assert {name: refusals for name, refusals in untried.items() if name not in BROKEN[framework]} == {}
    assert sum(bool(row.taken) for row in rows.values()) > LEAST_TAKEN * len(rows)
