import pytest

from checker import check
from tests.dumps import write_dump


@pytest.fixture
def judged(pool, tmp_path):
    """Checks a dump of these calls and gives each call's result by name."""

    def run(*calls, framework="mindspore", **settings):
        dump = write_dump(tmp_path / "dump", *calls, framework=framework)
        return {row.name: row.result for row in check(dump, tmp_path / "out", pool=pool, **settings).rows}

    return run
