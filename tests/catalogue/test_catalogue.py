"""Walks the catalogue: every row's form, and every row that torch's OpInfo has a sample for."""

import pkgutil
import re
from contextlib import suppress

import pytest
import torch
from torch.utils._pytree import tree_leaves

from bench_functions.api import Kind
from bench_functions.arguments import tensors
from bench_functions.catalogue import lookup, table
from bench_functions.counterparts import to_mindspore
from benchmarks.opinfo import copied, torch_samples, write_dump
from checker import check
from checker.records import Status

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def samples():
    pytest.importorskip("expecttest")
    return [sample for sample in torch_samples(torch.float32, 2) if lookup("pytorch", sample[0])]


def evaluate(framework, name, arguments):
    """The canonical outputs of the first reading that the reference takes."""
    row, arguments = lookup(framework, name), copied(arguments)
    readings = [(r.api or row, r.arguments) for r in row.restore(arguments, [])] if row.restore else [(row, arguments)]
    for api, given in readings:
        with suppress(*([RuntimeError, TypeError] if given is not readings[-1][1] else [])):
            result = api.reference(*given.args, **given.kwargs)
            outputs = tree_leaves(given.args[0] if result is None else result)
            return api.canonical(given, outputs) if api.canonical else outputs


@pytest.mark.parametrize("framework", ["mindspore", "pytorch", "mindtorch"])
def test_every_row_is_well_formed(framework):
    rows = table(framework)
    assert len(rows) > 1000
    for name, row in rows.items():
        assert re.fullmatch(r"[A-Z]\w+(\.\w+){1,2}", name)
        assert callable(row.reference) and isinstance(row.kind, Kind), name
        assert row.kind is not Kind.RANDOM or row.randomness, name
        if isinstance(row.path, str) and row.path.startswith("torch."):
            assert callable(pkgutil.resolve_name(row.path)), name


@pytest.mark.parametrize(
    "name",
    """Torch.save Torch.load Torch.from_file Torch.compile Torch.manual_seed Torch.set_default_dtype Tensor.apply_
    Tensor.map_ Tensor.backward Tensor.register_hook Tensor.share_memory_ Tensor.__class__ Tensor.__reduce_ex__
    Functional.torch Mint.constexpr Torch.float Torch.os.system""".split(),  # noqa: SIM905
)
def test_what_is_no_operator_is_never_resolved(name):
    assert not any(lookup(framework, name) for framework in ("mindspore", "pytorch", "mindtorch", "other"))


def test_constraints_make_wild_arguments_valid(samples):
    """Indices and labels far out of range, and values of either sign."""
    generator, checked = torch.Generator().manual_seed(0), set()
    for name, sample in samples:
        row, wild = lookup("pytorch", name), copied(sample)
        # Lengths and repeats are taken as dumped, and which `lu_solve` a name means is settled by the runner.
        if not row.constrain or row.randomness or re.search("ctc|interleave|Torch.lu_solve", name):
            continue
        for tensor in tensors([wild.args, list(wild.kwargs.values())]):
            if tensor.dtype != torch.bool and tensor.ndim:
                tensor.copy_(torch.randn(tensor.shape, generator=generator) * 30)
        row.constrain(wild, generator)
        try:
            evaluate("pytorch", name, wild)
        except Exception as error:
            pytest.fail(f"{name}: {error}")
        checked.add(name)
    assert len(checked) > 100


def test_counterparts_compute_the_same(samples):
    checked = set()
    for name, sample in samples:
        row, found = lookup("pytorch", name), to_mindspore(name, sample)
        # In MindSpore `cosine_similarity` takes its norms before it broadcasts, and `addr` keeps a NaN times 0.
        # Which norm a name means is settled by the runner.
        if not found or row.randomness or row.kind is Kind.SHAPE_ONLY or re.search(r"cosine_sim|addr|Torch.norm", name):
            continue
        ours, theirs = evaluate("pytorch", name, sample), evaluate("mindspore", *found)
        torch.testing.assert_close(
            theirs[: len(ours)], ours, equal_nan=True, check_dtype=False, atol=1e-4, rtol=1e-4, msg=name
        )
        checked.add(name)
    assert len(checked) > 600


def test_every_sampled_api_passes_a_right_output(samples, tmp_path, pool):
    one_of_each = {re.sub(r"^Tensor\.(?!__)|^Torch\.|(?<!_)_$", "", sample[0]): sample for sample in samples[::-1]}
    rows = check(write_dump(tmp_path, "pytorch", one_of_each.values(), real=True), tmp_path / "out", pool=pool).rows
    assert {row.name: row.result.forward.message for row in rows if row.result.status is Status.ERROR} == {}
    assert sum(row.result.status is Status.SKIP for row in rows) < 0.03 * len(rows)
