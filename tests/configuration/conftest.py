import os
import sys
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    """`seed_all` sets variables and waits for imports."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with mock.patch.dict(os.environ):
        yield
