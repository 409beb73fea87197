import pytest

from benchmarks.accuracy import score_dump
from checker import check
from checker.records import Status
from checker.reports.summary import summarise


def test_labelled_kernels(corpus, pool):
    tally = score_dump(corpus / "labelled-kernels", pool=pool)
    assert (tally.faulty, tally.missed, tally.false_alarms) == (475, [], [])


def test_real_defects_are_caught_although_one_hangs(corpus, pool):
    tally = score_dump(corpus / "ms-real-defects", pool=pool, replay=True, timeout=3)
    assert (tally.faulty, tally.missed, tally.false_alarms) == (10, [], [])


def test_a_gpus_own_kernels_raise_no_flag(corpus, pool):
    tally = score_dump(corpus / "pt-llama-gpu-tensor", pool=pool)
    assert (tally.correct, tally.false_alarms) == (52, [])


@pytest.mark.parametrize(
    "name",
    "ms-llama-stats ms-llama-stats-fp16 ms-llama-tensor ms-llama-mix ms-cnn-stats ms-cnn-md5 ms-cnn-8.2.1 ms-cnn-1.3.0 "
    "pt-resnet-tensor pt-resnet-mix pt-resnet-8.2.1 pt-resnet-1.3.0".split(),  # noqa: SIM905
)
def test_every_call_of_a_model_gets_a_verdict(corpus, pool, tmp_path, name):
    run = check(corpus / name, tmp_path, pool=pool, device="cpu")
    assert [row.name for row in run.rows if row.result.status is Status.SKIP] == []
    assert [row.name for row in run.rows if row.result.status.is_finding] == []
    assert summarise(run).exit_status == 0


def test_verdicts_do_not_depend_on_the_worker_count(corpus, pool, tmp_path):
    runs = [check(corpus / "ms-llama-mix", tmp_path, device="cpu", **how) for how in ({"pool": pool}, {"workers": 1})]
    two, one = ([(row.name, row.result.status, row.stand_in) for row in run.rows] for run in runs)
    assert two == one
