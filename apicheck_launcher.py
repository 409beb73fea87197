"""The `apicheck` script. It lies outside `checker`, since a user's own `checker.py` on PYTHONPATH hides that."""

import os
import sys
from importlib.machinery import PathFinder


def _hides_checker(folder: str) -> bool:
    found = PathFinder.find_spec("checker", [folder])
    return found is not None and not os.path.exists(os.path.join(folder, "checker", "cli", "main.py"))


def main() -> int:
    sys.path[:] = [folder for folder in sys.path if not _hides_checker(folder)]
    from checker.cli.main import main

    return main()
