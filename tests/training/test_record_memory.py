"""Memory that changes between calls, checksums, and calls that take a generator."""

import json
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checker.analysis.compare import compare
from checker.analysis.overflow import find_overflow
from checker.dump.reader import read_dump
from checker.frameworks.pytorch import bit_sum
from tests.training.autograd_functions import unseen
from tests.training.test_record_composites import judge, record, statuses

overwrite = unseen(lambda tensor, value: tensor.data.view(-1)[:3].fill_(value))


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(("size", "requires_grad"), [(8, True), (20_000, False)])
def test_a_change_between_two_calls_is_reported_and_neither_is_blamed(tmp_path, pool, task, size, requires_grad):
    x = torch.randn(size, requires_grad=requires_grad)
    results, _ = judge(record(tmp_path, lambda: (y := x.tanh(), overwrite(y, 7.0), y.neg()), task=task), pool)
    found = {name: statuses(result) for name, result in results.items()}
    assert found == {"Tensor.tanh": ["pass"], "Memory.overwritten": ["warning"], "Tensor.neg": ["pass"]}
    assert "between Tensor.tanh.0.forward and Tensor.neg.0.forward" in results["Memory.overwritten"].forward.message


def test_overflow_names_the_change_that_brought_nan(tmp_path):
    x = torch.randn(8, requires_grad=True)
    dump = record(tmp_path, lambda: (y := x.tanh(), overwrite(y, torch.nan), y.neg()))
    assert [finding.name for finding in find_overflow(dump, tmp_path / "out").findings] == [
        "Memory.overwritten.0.forward"
    ]


def test_buffers_that_are_meant_to_be_filled_are_not_reported(tmp_path):
    def step():
        overwrite(blank := torch.zeros(8), 1.0)
        (handed := torch.randn(8)).numpy()[0] = 9
        state.neg()
        overwrite(state, 5.0)
        return blank.exp(), handed.exp(), state.exp()

    state = torch.randn(8)
    calls = read_dump(record(tmp_path, step)).calls
    assert [call.args[0].max for call in calls[-3:]] == [1, 9, 5]
    assert not any(call.api.startswith("Memory") for call in calls)


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]), st.integers(1, 20_000), st.data())
def test_any_changed_element_changes_the_seal_and_no_view_does(dtype, size, data):
    tensor = torch.arange(3 * size + 1).remainder(100).to(dtype)[1:].view(3, size)
    before = bit_sum(tensor)
    assert bit_sum(tensor.T) == bit_sum(tensor.view(-1)) == before
    tensor.view(-1)[data.draw(st.integers(0, 3 * size - 1))] += 1
    assert bit_sum(tensor) != before


def test_checksums_show_a_difference_that_statistics_do_not(tmp_path):
    x = torch.tensor([1.0, 2.0, 3.0, 4.0])

    def dump(name, shift):
        return record(tmp_path / name, lambda: x.neg().roll(shift).abs(), task="md5", exclude="roll")

    golden, same, other = dump("golden", 1), dump("same", 1), dump("other", 2)
    assert read_dump(golden).calls[0].args[0].checksum == f"{zlib.crc32(x.numpy().tobytes()):08x}"
    assert not compare(same, golden, tmp_path / "alike").found
    assert compare(other, golden, tmp_path / "unlike").first.name == "Tensor.abs.0.forward"


def test_the_overflow_flag_is_read_from_each_tensor(tmp_path):
    def call(given, made):
        first, second = (
            {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "is_nan": x} for x in (given, made)
        )
        return {"input_args": [first], "output": [[second]]}

    data = {"Torch.neg.0.forward": call(0, 0), "Torch.sqrt.0.forward": call(0, 1), "Torch.neg.1.forward": call(1, 1)}
    (path := tmp_path / "dump.json").write_text(json.dumps({"task": "nan_check", "framework": "pytorch", "data": data}))
    assert [finding.name for finding in find_overflow(path, tmp_path / "out").findings] == ["Torch.sqrt.0.forward"]


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_calls_that_take_a_generator_are_judged(tmp_path, pool, task):
    def step():
        generator = torch.Generator().manual_seed(0)
        torch.randperm(64, generator=generator)
        torch.empty(500).normal_(generator=generator).abs().multinomial(3, generator=generator)

    results, _ = judge(record(tmp_path, step, task=task), pool)
    assert [statuses(result) for result in results.values()] == [["pass"]] * 4
