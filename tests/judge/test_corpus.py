import pytest

from benchmarks.accuracy import score_dump
from checker import check
from checker.records import Status
from checker.reports.summary import summarise


def test_labelled_kernels(corpus, pool):
    tally = score_dump(corpus / "labelled-kernels", pool=pool)
    assert (tally.faulty, tally.missed, tally.false_alarms) == (475, [], [])


def test_hard_kernels(corpus, pool):
    tally = score_dump(corpus / "hard-kernels", pool=pool)
    assert (tally.faulty, tally.correct, tally.false_alarms) == (432, 474, [])
    assert len(tally.missed) <= 2 and not tally.skipped


def test_real_defects_are_caught_although_one_hangs(corpus, pool):
    tally = score_dump(corpus / "ms-real-defects", pool=pool, replay=True, timeout=3)
    assert (tally.faulty, tally.missed, tally.false_alarms) == (10, [], [])


def test_a_gpus_own_kernels_raise_no_flag(corpus, pool):
    tally = score_dump(corpus / "pt-llama-gpu-tensor", pool=pool)
    assert (tally.correct, tally.false_alarms) == (52, [])


MODELS = [
    *(f"ms-llama-{kind}" for kind in ("stats", "stats-fp16", "tensor", "mix")),
    *(f"ms-cnn-{kind}" for kind in ("stats", "md5", "8.2.1", "1.3.0")),
    *(f"pt-resnet-{kind}" for kind in ("tensor", "mix", "8.2.1", "1.3.0")),
    "pt-gpt2-stats",
]
DEFECTS = {"ms-llama-stats-fp16": {("MintFunctional.silu", Status.WARNING)}}  # shown in docs/reference/findings.md


@pytest.mark.parametrize("name", MODELS)
def test_every_call_of_a_model_gets_a_verdict(corpus, pool, tmp_path, name):
    run = check(corpus / name, tmp_path, pool=pool, device="cpu")
    assert {(row.api, row.result.status) for row in run.rows if row.result.status != "pass"} == DEFECTS.get(name, set())
    assert summarise(run).exit_status == 0


def test_verdicts_do_not_depend_on_the_worker_count(corpus, pool, tmp_path):
    runs = [check(corpus / "ms-llama-mix", tmp_path, device="cpu", **how) for how in ({"pool": pool}, {"workers": 1})]
    two, one = ([(row.name, row.result.status, row.stand_in) for row in run.rows] for run in runs)
    assert two == one
