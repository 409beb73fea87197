"""A job that goes on after a restart."""

import tempfile

import pytest
from checker.service.work import Order, carry_out

from checker.errors import OutputError
from checker.reports import files
from tests.service.servers import negations


@pytest.fixture
def interrupted(tmp_path, pool, monkeypatch):
    """Carries out a job whose first try ended before its summary was written."""
    monkeypatch.setattr(tempfile, "tempdir", tempfile.gettempdir())  # a job process sets its own
    (tmp_path / "job").mkdir()
    order = Order("check", [negations(tmp_path / "dump", 2)], {"device": "cpu"}, tmp_path / "job", 2**20)
    carry_out(order, pool, print)
    (tmp_path / "job/results/summary.json").unlink()
    return lambda: carry_out(order, pool, print)


def test_a_full_disk_does_not_cost_the_journal(interrupted, tmp_path, monkeypatch):
    def full(_):
        raise OutputError("no space left on device")

    journal = tmp_path / "job/results/journal.jsonl"
    (tmp_path / "link").hardlink_to(journal)
    monkeypatch.setattr(files, "write_csvs", full)
    with pytest.raises(OutputError, match="no space"):
        interrupted()
    assert journal.samefile(tmp_path / "link")


def test_a_job_whose_dump_changed_starts_again(interrupted, tmp_path):
    negations(tmp_path / "dump", 3)
    result = interrupted()
    assert (result["counts"]["pass"], result["verdict"]) == (3, "No errors in 3 judged calls.")
