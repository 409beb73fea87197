"""Faults that show only on inputs with the structure of real ones."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checker import check
from checker.inputs.structure import with_odd_rows
from checker.reports.summary import summarise
from checker.reports.terminal import format_summary
from tests.dumps import call, tensor, write_dump

KERNELS = """
import math, torch
from torch.nn import functional
from bench_functions.api import Api, Kind
from bench_functions.catalogue import lookup
from bench_functions.registry import register

def blind_start(x):
    return x.softmax(-1) + 0 * (x[..., :16] - x[..., :16].amax(-1, keepdim=True)).exp().sum(-1, keepdim=True)

def as_if_contiguous(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride()).clone()

unit, softmax = (lambda x: functional.normalize(x, dim=-1)), (lambda x: x.softmax(-1))
by_norm = lambda x: x / x.norm(dim=-1, keepdim=True)
layer_norm = lambda eps: lambda x: functional.layer_norm(x, x.shape[-1:], eps=eps)
for name, reference, kind, kernel in [
    ("no_epsilon", unit, Kind.ROWWISE, by_norm),
    ("undefined_at_zero", by_norm, Kind.ROWWISE, by_norm),
    ("other_epsilon", layer_norm(1e-5), Kind.ROWWISE, layer_norm(1e-12)),
    ("blind_start", softmax, Kind.POINTWISE, blind_start),
    ("right_softmax", softmax, Kind.POINTWISE, softmax),
    ("saturates", torch.neg, Kind.POINTWISE, lambda x: -x.clamp(-1e38, 1e38)),
    ("ignores_strides", torch.clone, Kind.EXACT, as_if_contiguous),
]:
    register("pytorch", f"Custom.{name}", Api(reference, kind, path=kernel))
embedding = lookup("pytorch", "Functional.embedding")
register("pytorch", "Functional.embedding", embedding.derive(path=lambda i, w, _: functional.embedding(i, w)))
"""
FLOAT = "torch.float32"
ROWS = tensor([8, 64], -9.0, 9.0, FLOAT, Mean=0.0, Norm=68.0)
SCORES = tensor([8, 64], -math.inf, 3.0, FLOAT)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("structure") / "kernels.py"
    path.write_text(KERNELS)
    return path


@pytest.fixture(scope="module")
def pool():
    """Of its own, since one of the kernels replaces a built-in row."""
    from checker.workers.pool import WorkerPool

    with WorkerPool(workers=1) as workers:
        yield workers


@pytest.mark.parametrize(
    ("name", "x", "words"),
    [
        ("no_epsilon", ROWS, "with a zero row"),
        ("no_epsilon", tensor([8, 64], 1.0, 9.0, FLOAT), ""),
        ("undefined_at_zero", ROWS, ""),
        ("other_epsilon", ROWS, "with a zero row, a quiet row"),
        ("blind_start", SCORES, "with left padding"),
        ("right_softmax", SCORES, ""),
        ("saturates", tensor([8, 64], math.nan, math.nan, FLOAT), "with infinities"),
        ("saturates", ROWS, ""),
    ],
)
def test_what_the_statistics_allow_is_tried(judged, kernels, name, x, words):
    (result,) = judged(call(f"Custom.{name}.0", [x], [x]), framework="pytorch", references=[kernels]).values()
    assert result.status == ("warning" if words else "pass")
    assert result.forward.message.startswith(words)


@pytest.mark.parametrize(("padding", "status"), [(700, "error"), (999, "pass")])
def test_an_index_is_the_padding_rows_if_the_range_has_it(judged, kernels, padding, status):
    indices, table = tensor([8], 0, 900, "torch.int64"), tensor([1000, 4], dtype=FLOAT, requires_grad=True)
    y = tensor([8, 4], dtype=FLOAT)
    record = call("Functional.embedding.0", [indices, table, padding], [y], grads=[y])
    assert judged(record, framework="pytorch", references=[kernels])["Functional.embedding.0"].backward.status == status


def test_a_probe_follows_the_reading_that_fitted_the_plain_call(judged):
    x, gamma, statistic = tensor([8, 64], -9.0, 9.0, Mean=0.0, Norm=68.0), tensor([64]), tensor([8, 1])
    (result,) = judged(call("Primitive.p.LayerNorm.0", [x, gamma, gamma], [x, statistic, statistic])).values()
    assert result.status == "pass"


def test_the_call_that_fails_as_dumped_is_shown_and_scripted_first(pool, kernels, tmp_path):
    small, strided = tensor([3, 4], dtype=FLOAT), tensor([16, 32], dtype=FLOAT, strides=[1, 16])
    calls = [call(f"Custom.ignores_strides.{number}", [x], [x]) for number, x in enumerate((small, strided))]
    run = check(
        write_dump(tmp_path / "dump", *calls, framework="pytorch"), tmp_path / "out", pool=pool, references=[kernels]
    )
    summary = summarise(run)
    assert [finding.rows[0].name[-1] for finding in summary.all_findings] == ["1", "0"]
    assert format_summary(summary).splitlines()[1].startswith("  Custom.ignores_strides.1 forward")
    assert {row.result.repro for row in run.rows} == {"repro/Custom.ignores_strides.1.py"}


@given(st.integers(4, 40), st.integers(8, 40), st.sampled_from([torch.float16, torch.float32]), st.booleans())
def test_odd_rows_stay_within_the_range_and_near_the_norm(rows, width, dtype, signed):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)).to(dtype)
    x = x if signed else x.relu()
    odd = with_odd_rows(x)
    assert x.min() <= odd.min() <= odd.max() <= x.max()
    assert not odd[-1].any()
    assert 0.5 < odd.norm() / x.norm() < 1.05
