"""Most of mint has kernels only on Ascend, so its references are held against MindSpore's own documentation."""

import doctest
import io
import re
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from bench_functions.catalogue import lookup
from bench_functions.mint import TABLE

ms = pytest.importorskip("mindspore")
mint = pytest.importorskip("mindspore.mint")
ms.runtime.launch_blocking()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODULES = [
    ("Mint", mint),
    ("MintFunctional", mint.nn.functional),
    ("Mint.linalg", mint.linalg),
    ("Mint.special", mint.special),
]
FUNCTIONS = {
    f"{prefix}.{name}": (module, name)
    for prefix, module in MODULES
    for name in dir(module)
    if f"{prefix}.{name}" in TABLE
}
NUMBER = re.compile(r"(?<![a-zA-Z\d])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)|True|False")
DTYPE = re.compile(r"\b(?:Bool|B?Float\d+|U?Int\d+|Complex\d+)\b")


def to_torch(value):
    if isinstance(value, ms.Tensor):
        return torch.from_numpy(value.asnumpy().copy())
    return getattr(torch, str(value).lower()) if isinstance(value, ms.Type) else value


def on_the_bench(reference):
    def call(*args, **kwargs):
        result = reference(*tree_map(to_torch, args), **tree_map(to_torch, kwargs))
        result = tuple(result) if isinstance(result, tuple) else result
        return tree_map(lambda x: ms.Tensor(x.contiguous().numpy()) if torch.is_tensor(x) else x, result)

    return call


def numbers(text):
    return [float({"True": 1, "False": 0}.get(word, word)) for word in NUMBER.findall(text)]


def documented_results(api):
    """Runs a function's examples on its reference, and yields what they print beside what they should."""
    module, name = FUNCTIONS[api]
    called = re.compile(rf"\b(?:mindspore|ms|ops|mint)(?:\.\w+)*\.{name}(?:_ext)?\(")
    scope = {"mindspore": ms, "ms": ms, "mint": mint, "np": np, "Tensor": ms.Tensor}
    scope["reference"], used = on_the_bench(TABLE[api].reference), False
    for example in doctest.DocTestParser().get_examples(getattr(module, name).__doc__ or ""):
        source, calls = called.subn("reference(", example.source)
        if re.search("set_context|set_device", source):
            continue
        if re.search(r"rand|normal\(", source):
            return
        try:
            with redirect_stdout(io.StringIO()) as printed:
                exec(compile(source, "example", "single"), scope)
        except Exception as error:
            if calls and not re.search("unregistered|Unsupported data type|BFloat16|'Half'", str(error)):
                raise
            return  # the rest of the example needs Ascend
        used = used or calls
        if example.want and used:
            yield printed.getvalue(), example.want


def agree(printed, wanted):
    given, expected = numbers(printed), numbers(wanted)
    close = len(given) == len(expected) and np.allclose(given, expected, 2e-3, 1e-4, equal_nan=True)
    return close and DTYPE.findall(printed) == DTYPE.findall(wanted)


def test_references_print_what_the_documentation_shows():
    results = {api: list(documented_results(api)) for api in FUNCTIONS if not re.search("_$|empty", api)}
    wrong = {api: pair for api, pairs in results.items() for pair in pairs if not agree(*pair)}
    assert not wrong
    assert sum(map(bool, results.values())) > 200


def test_every_public_function_has_a_row():
    exported = [(prefix, name) for prefix, module in MODULES[:2] for name in module.__all__ if name.islower()]
    public = {f"{prefix}.{name}" for prefix, name in exported if hasattr(dict(MODULES)[prefix], name)}
    assert len(public) > 200
    assert sorted(api for api in public if not lookup("mindspore", api)) == []
