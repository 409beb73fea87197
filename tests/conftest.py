import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "dumps"


@pytest.fixture(scope="session")
def corpus():
    """The folder of real dumps that lies beside the checkout."""
    if not CORPUS.is_dir():
        pytest.skip("the sample dumps are not beside this checkout")
    return CORPUS


@pytest.fixture(scope="session")
def pool():
    """Warm workers, so that a test does not pay for importing the frameworks."""
    from checker.workers.pool import WorkerPool

    with WorkerPool(workers=2) as workers:
        yield workers


@pytest.fixture(scope="session")
def compiled_rig(tmp_path_factory):
    from tests.rig.build import what_is_missing
    from tests.rig.running import Rig

    if missing := what_is_missing():
        (pytest.fail if os.environ.get("APICHECK_REQUIRE_RIG") else pytest.skip)(missing)
    return Rig(tmp_path_factory.mktemp("rig"))


@pytest.fixture(scope="module")
def built_rig(compiled_rig):
    """Its workers end with the module: on Ascend, MindSpore's idle threads spin, and would slow every later test."""
    with compiled_rig.start_pool():
        yield compiled_rig


@pytest.fixture
def rig(built_rig):
    """Two stand-in NPUs, with no fault planted and an empty log."""
    built_rig.reset()
    return built_rig


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(autouse=True)
def subnormals():
    """MindSpore's CPU norm kernels leave the thread flushing them to zero."""
    yield
    if "torch" in sys.modules:
        sys.modules["torch"].set_flush_denormal(False)
