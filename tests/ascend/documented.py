"""The calls in the examples of MindSpore's own documentation."""

import doctest
import inspect
import io
import pkgutil
from contextlib import redirect_stdout, suppress
from unittest import mock

import mindspore as ms
import numpy as np

from bench_functions.api import Arguments
from checker.devices.resolve import NAMESPACES, candidate_paths
from tests.mindspore_rows.compare import to_torch


class _Caught(BaseException):
    """Ends an example at the call, which need have no kernel here."""


def _home(name):
    bare = name.rpartition(".")[2]
    if name.startswith("Tensor."):
        return ms.Tensor if hasattr(ms.Tensor, bare) else None
    for path in candidate_paths(name, None, NAMESPACES["mindspore"]):
        with suppress(ImportError, AttributeError):
            if hasattr(home := pkgutil.resolve_name(path.rpartition(".")[0]), bare):
                return home
    return None


def documented_calls(name):
    """The first call in the example of this API, if it has one. A Primitive's attributes become keywords."""
    home, bare, calls = _home(name), name.rpartition(".")[2], []
    if home is None:
        return []
    api = getattr(home, bare)

    def catch(*args, **kwargs):
        calls.append(Arguments(list(to_torch(args)), to_torch(kwargs)))
        raise _Caught

    def construct(*args, **kwargs):
        attributes = dict(zip(list(inspect.signature(api.__init__).parameters)[1:], args, strict=False)) | kwargs
        return lambda *inputs, **named: catch(*inputs, **named, **attributes)

    scope = {"mindspore": ms, "ms": ms, "np": np, "Tensor": ms.Tensor, "ops": ms.ops, "mint": ms.mint}
    replaced = mock.patch.object(home, bare, construct if inspect.isclass(api) else catch)
    with replaced, redirect_stdout(io.StringIO()), suppress(Exception, _Caught):
        for example in doctest.DocTestParser().get_examples(api.__doc__ or ""):
            if "set_context" not in example.source and "set_device" not in example.source:
                exec(example.source, scope)
    return calls
