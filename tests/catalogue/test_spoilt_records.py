"""Walks the catalogue with a right record of each row, then spoils its outputs and gradients, and demands a finding."""

import pytest
import torch

from bench_functions import fusion
from bench_functions.api import Kind
from bench_functions.ascend import table as ascend
from bench_functions.catalogue import table
from checker.records import Status
from tests.catalogue.samples import bare, calls_by_bare_name, record_of, usual_calls
from tests.kernels.gradient_calls import kernel_calls

pytestmark = pytest.mark.filterwarnings("ignore")


def spoilt(value):
    """With one element wrong."""
    if not torch.is_tensor(value):
        return (not value if isinstance(value, bool) else value + 3) if isinstance(value, (int, float)) else value
    flat = value.flatten().clone()
    if value.itemsize == 1 and value.dtype != torch.bool:  # a larger value would wrap round
        flat.view(torch.uint8)[:1] ^= 64
    elif len(flat):
        flat[0] = not flat[0] if value.dtype == torch.bool else 2 * value.abs().nan_to_num(0, 0, 0).max() + 7
    return flat.reshape(value.shape)


def can_be_spoilt(value):
    return value.numel() > 0 if torch.is_tensor(value) else isinstance(value, (int, float))


@pytest.mark.parametrize("framework", ["mindspore", "pytorch"])
def test_a_spoilt_output_or_gradient_is_a_finding(framework, judge):
    calls_by_name, of_kernels = calls_by_bare_name(), kernel_calls()
    torch.manual_seed(0)
    # Random APIs have tests of their own, which spoil their distributions.
    rows = {name: row for name, row in table(framework).items() if not row.randomness or "tention" in name}
    rows = {name: row for name, row in rows.items() if row.kind is not Kind.SHAPE_ONLY}
    usual, walked, escaped = usual_calls(), set(), []
    for name, row in rows.items():
        for arguments in of_kernels.get(name) or (*calls_by_name[bare(name)], *usual):
            try:
                outputs, incoming, gradients = record_of(row, arguments)
            except Exception:
                continue
            if not any(map(can_be_spoilt, outputs)) or (row.randomness and row.randomness.applies(arguments)):
                continue
            right = judge(framework, name, arguments, outputs, incoming, gradients)
            if right.forward.status is not Status.PASS:
                continue
            walked.add(name)
            for at in (score.index for score in right.forward.scores if can_be_spoilt(outputs[score.index])):
                wrong = [spoilt(y) if place == at else y for place, y in enumerate(outputs)]
                if not judge(framework, name, arguments, wrong, [], []).forward.status.is_finding:
                    escaped.append(f"{name} output {at}")
            for at, gradient in enumerate(gradients if right.status is Status.PASS else ()):
                if can_be_spoilt(gradient):
                    wrong = [spoilt(g) if place == at else g for place, g in enumerate(gradients)]
                    if not judge(framework, name, arguments, outputs, incoming, wrong).backward.status.is_finding:
                        escaped.append(f"{name} gradient {at}")
            break
    assert escaped == []
    unreached = sorted(set(rows) - walked)
    assert (fusion.TABLES[framework].keys() | ascend.TABLE.keys()).isdisjoint(unreached), unreached
    assert len(walked) >= 0.985 * len(rows), f"no call here fits {unreached}"
