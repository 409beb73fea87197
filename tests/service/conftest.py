import pytest

from tests.service.servers import negations, serving


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Holds the shared server's `data` and its dump `root`."""
    folder = tmp_path_factory.mktemp("service")
    (folder / "root").mkdir()
    return folder


@pytest.fixture(scope="session")
def shared_server(home):
    limits = {"APICHECK_MAX_UPLOAD": "8MB", "APICHECK_MAX_QUEUE": "4", "APICHECK_MAX_RUNNING": "1"}
    with serving(home / "data", "--dump-root", home / "root", "--device", "cpu", **limits) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    for job in shared_server.get("/jobs").json():
        shared_server.delete(f"/jobs/{job['id']}")


@pytest.fixture(scope="session")
def small(home):
    return negations(home / "root" / "small", 3, "mindspore")


@pytest.fixture(scope="session")
def huge(home):
    return negations(home / "root" / "huge", 20_000)
