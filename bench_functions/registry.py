"""Users' own operators. They come from installed packages and from files that the user names, never from a dump."""

import runpy
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bench_functions.api import Api, Table

FRAMEWORKS = ("mindspore", "pytorch", "mindtorch")
ENTRY_POINTS = "apicheck.references"

_registered: dict[str, Table] = {framework: {} for framework in FRAMEWORKS}


class RegistryError(Exception):
    """A user's references cannot be loaded; the text names the file or package and the cause."""


def register(framework: str, name: str, api: Api) -> None:
    """Adds a row under its dumped name, such as `Custom.my_gelu`. It takes the place of a built-in row."""
    if framework not in FRAMEWORKS:
        raise ValueError(f"framework must be one of {', '.join(FRAMEWORKS)}, not {framework!r}")
    if not all(name.partition(".")):
        raise ValueError(f"name must be a prefix and an API, as in 'Custom.my_gelu', not {name!r}")
    if not isinstance(api, Api):
        raise TypeError(f"api must be a bench_functions.api.Api, not {type(api).__name__}")
    _registered[framework][name] = api


def registered(framework: str) -> Table:
    _load_packages()
    return _registered.get(framework, {})


def load_references(files: Sequence[str]) -> None:
    """Runs Python files that call `register`, each once in a process unless it changes."""
    _load_packages()  # first, so that a file overrides a package
    for file in files:
        try:
            path = Path(file).resolve()
            _run(path, path.stat().st_mtime_ns)
        except (Exception, SystemExit) as error:
            raise RegistryError(f"cannot load the references in {file}: {type(error).__name__}: {error}") from error


@cache
def _run(path: Path, _version: int) -> None:
    runpy.run_path(str(path), run_name=f"apicheck_references_{path.stem}")


@cache
def _load_packages() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            if callable(loaded := entry.load()):
                loaded()
        except Exception as error:
            raise RegistryError(f"cannot load the references in {entry.value}: {error}") from error
