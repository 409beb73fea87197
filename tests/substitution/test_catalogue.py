"""Every row that writes to its arguments, as a substitution runs it."""

import pytest
import torch

from bench_functions.api import Unsupported
from bench_functions.catalogue import table
from checker.scoring.blocks import identical
from checker.training.substitution.reference import compute
from tests.catalogue.samples import bare, calls_by_bare_name, record_of, usual_calls

pytestmark = pytest.mark.filterwarnings("ignore")


def fitting_call(name, row, usual):
    for arguments in (*calls_by_bare_name()[bare(name)], *usual):
        try:
            outputs, *_ = record_of(row, arguments)
        except Exception:
            continue
        if arguments.tensors and arguments.tensors[0].numel() and outputs[0] is not NotImplemented:
            return arguments
    return None


@pytest.mark.parametrize("framework", ["mindspore", "pytorch"])
def test_each_row_tells_which_arguments_get_its_results(framework):
    torch.manual_seed(0)
    rows = {name: row for name, row in table(framework).items() if row.mutates and not row.randomness}
    usual, writing = usual_calls(), set()
    for name, row in rows.items():
        if arguments := fitting_call(name, row, usual):
            before = [tensor.clone() for tensor in arguments.tensors]
            try:
                computed = compute(framework, name, row, arguments, (), raised=True)
            except Unsupported:  # the sample lacks an attribute, or the call reshapes its input
                continue
            assert identical(before, arguments.tensors), name
            assert computed.written or row.stored_in == (), name
            assert all(old.is_floating_point() >= new.is_floating_point() for old, new in computed.written), name
            writing.add(name)
    assert len(writing) > 0.8 * len(rows)  # test_mindspore.py has the optimizers' kernels
