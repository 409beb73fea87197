"""Runs at the start of each Python in a launched command, so it is quick, and old versions can read it too."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.normpath(os.path.join(_FOLDER, "../../../.."))
_FRAMEWORKS = ("torch", "mindspore", "msadapter", "mindtorch")
_PYTHON, _FAILED = 1, 7  # of `Stage`


def _tell(stage: int, text: str, status: int = 0) -> None:
    for launch in json.loads(os.environ["APICHECK_LAUNCH"]):
        with suppress(OSError), open(os.open(launch["notes"], os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(json.dumps([stage, text, status]) + "\n")


def _attach() -> None:
    try:
        found = find_spec("checker")
        if found is None:
            sys.path.append(_ROOT)
        elif not os.path.isdir(os.path.join(os.path.dirname(found.origin or ""), "training", "launch")):
            raise ImportError(f"{found.origin or 'a folder named checker'} hides apicheck's package `checker`")
        import_module("checker.training.launch").attach()
    except Exception as error:  # the command's own `import` must not fail
        text = f"cannot start in {sys.executable}: {type(error).__name__}: {error}"
        print(f"apicheck: {text}", file=sys.stderr)
        _tell(_FAILED, text, 2)


class _AfterImport:
    """A finder that finds nothing of its own. A library may look a framework up without importing it."""

    def __init__(self) -> None:
        self._importing = 0  # one framework may import another, and is not complete until then

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _FRAMEWORKS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        execute = spec.loader.exec_module  # type: ignore[union-attr]

        def execute_and_attach(module: ModuleType) -> None:
            self._importing += 1
            try:
                execute(module)
            finally:
                self._importing -= 1
            if module.__name__ == name and not self._importing:
                _attach()

        spec.loader.exec_module = execute_and_attach  # type: ignore[union-attr, method-assign]
        return spec


def _run_users_own() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        if find_spec("sitecustomize"):
            import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if os.environ.get("APICHECK_LAUNCH"):
        _tell(_PYTHON, "the command's Python imported neither torch nor mindspore")
        sys.meta_path.insert(0, _AfterImport())
        if any(name in sys.modules for name in _FRAMEWORKS):  # a .pth file has imported it
            _attach()
    _run_users_own()
