import pytest

ms = pytest.importorskip("mindspore")


@pytest.fixture(autouse=True)
def errors_at_their_call():
    ms.runtime.launch_blocking()
    ms.ms_memory_recycle()  # some kernels keep state from an earlier call
