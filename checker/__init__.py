"""The Python API. Each name is imported on first use, so `import checker` loads no framework."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "check": "checker.pipeline",
    "record": "checker.training.record",
    "substitute": "checker.training.substitution",
    "impact": "checker.training.impact",
    "Monitor": "checker.training.monitor",
    "snapshot": "checker.training.snapshot",
    "seed_all": "checker.training.seed",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'checker' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
