import csv

import pytest

from checker.cli.main import main


@pytest.fixture
def compared(tmp_path):
    """Runs the command; gives its exit status and the rows of its table by parameter, worst first."""

    def run(first, second, *options):
        status = main(["checkpoints", str(first), str(second), "-o", str(tmp_path / "out"), *options])
        if status == 2:
            return status, {}
        with (tmp_path / "out" / "checkpoints.csv").open(encoding="utf-8-sig") as file:
            return status, {row["Parameter"]: row for row in csv.DictReader(file)}

    return run
