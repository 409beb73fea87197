import pytest

from checker import check
from checker.records import SkipReason
from checker.workers.pool import WorkerPool


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """Checks the calls of a dump that match some patterns, and gives their results by name."""
    with WorkerPool(1) as pool:

        def run(dump, *include):
            rows = check(dump, tmp_path_factory.mktemp("results"), pool=pool, include=include).rows
            selected = (row for row in rows if row.result.forward.skip_reason is not SkipReason.NOT_SELECTED)
            return {row.name.rpartition("step0/")[2]: row.result for row in selected}

        yield run
