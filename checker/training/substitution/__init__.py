"""`checker.substitute`: runs chosen APIs on the bench inside a live training step."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from checker.errors import OptionError
from checker.frameworks import framework_of, imported
from checker.frameworks.base import Framework
from checker.training.substitution.choice import Tally, refuse_unknown

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


class Substitution:
    """Inside its `with` block the chosen APIs run on the bench, forward and backward, and are rounded once.

    globs: on a call's name or its API, as for `apicheck run --include`. One that replaces no call is an error.
    module: replace only the calls inside it: a module, a glob on a module's path or class, or a list of these.
    exclude: globs of calls that stay on the device.
    references: Python files that register references.
    """

    def __init__(
        self,
        *globs: str,
        module: Any = None,
        exclude: Iterable[str] | str = (),
        references: Iterable[str | os.PathLike] | str | os.PathLike = (),
    ) -> None:
        self._frameworks = imported()  # before the bench imports torch
        refuse_adapter(self._frameworks)
        if not self._frameworks:
            raise OptionError("import torch or mindspore before `substitute`")
        self._globs, self._exclude = as_list(globs[0]) if len(globs) == 1 else list(globs), as_list(exclude)
        self._modules = [] if module is None else as_list(module)
        for one in self._modules:
            if not isinstance(one, str):
                framework_of(one)
        prepare_bench(self._globs, as_list(references), self._frameworks)
        self.replaced: Counter[str] = Counter()  # the calls so far, by API
        self._undo = ExitStack()

    def __enter__(self) -> "Substitution":
        from checker.training.substitution.substituter import Substituter

        self._tally = Tally(self._globs)
        self.replaced = self._tally.replaced
        with ExitStack() as undo:
            for framework in self._frameworks:
                undo.enter_context(Substituter(framework, self._tally, self._exclude, self._modules).installed())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._undo.close()
        for line in self._tally.lines():
            print(f"apicheck: {line}", file=sys.stderr)
        if kind is None and (idle := self._tally.idle()):
            raise OptionError(idle)


substitute = Substitution


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]


def refuse_adapter(frameworks: Sequence[Framework]) -> None:
    if any(framework.name == "mindtorch" for framework in frameworks):
        raise OptionError("substitution works with PyTorch and MindSpore, and not with MSAdapter")


def load_user_references(files: Sequence[Any]) -> None:
    from bench_functions.registry import RegistryError, load_references

    try:
        load_references([os.fspath(file) for file in files])
    except RegistryError as error:
        raise OptionError(str(error)) from error


def prepare_bench(globs: Sequence[Any] | None, references: Sequence[Any], frameworks: Sequence[Framework]) -> None:
    # First of all, since a launcher attaches itself to torch as soon as that has been imported.
    if "torch" not in sys.modules:
        is_unset = _AUTOLOAD not in os.environ
        os.environ.setdefault(_AUTOLOAD, "0")  # or torch loads an installed torch_npu into MindSpore's process
        try:
            import_module("torch")
        finally:
            if is_unset:
                del os.environ[_AUTOLOAD]
    load_user_references(references)
    if globs is not None:
        refuse_unknown(globs, [framework.name for framework in frameworks])
