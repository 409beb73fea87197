"""In a checkout, makes `api/` importable as `checker.service`. The wheel has the files of `api/` here instead.

A top-level package named `api` would collide with users' own folders of that name.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "api")]
