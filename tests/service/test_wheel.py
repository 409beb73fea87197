"""The wheel, built and run beside a user's own modules."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.service.servers import negations, serving, without_mindspore

ROOT = Path(__file__).parents[2]
PACKAGES = ("api", "bench_functions", "checker")
SCRIPT = [sys.executable, "-c", "import sys, apicheck_launcher; sys.exit(apicheck_launcher.main())"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("apicheck_launcher.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


def test_the_wheel_has_the_whole_service_and_no_top_level_api(installed):
    top_level = {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} - {"__pycache__"}
    assert top_level == {"apicheck_launcher.py", "bench_functions", "checker"}
    assert files_under(installed / "checker/service") == files_under(ROOT / "api")
    assert files_under(installed / "checker") >= files_under(ROOT / "checker")


@pytest.mark.parametrize("place", ["wheel", "checkout"])
def test_the_service_runs_beside_a_users_api_and_checker(installed, tmp_path, monkeypatch, place):
    (project := tmp_path / "project").mkdir()
    for name in ("api.py", "checker.py"):
        (project / name).write_text("raise SystemExit(1)")
    (tmp_path / "api.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    path = f"{project}:{without_mindspore(tmp_path)['PYTHONPATH']}:{installed if place == 'wheel' else ROOT}"
    with serving(tmp_path / "data", apicheck=SCRIPT, PYTHONPATH=path) as server:
        assert server.get("/static/page.js").status_code == 200
        assert server.rows(server.send_dump(negations(tmp_path / "dump", 1)))[0][:2] == ["Torch.neg.0", "pass"]
