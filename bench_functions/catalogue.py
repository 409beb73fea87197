"""Every API that can be replayed. A name outside these tables is never resolved: a dump is untrusted."""

from functools import cache

from bench_functions.api import Api, Table
from bench_functions.registry import registered


def lookup(framework: str, name: str) -> Api | None:
    return registered(framework).get(name) or _built_in(framework).get(name)


def table(framework: str) -> Table:
    return _built_in(framework) | registered(framework)


@cache
def _built_in(framework: str) -> Table:
    from bench_functions import fusion, random_apis

    if framework == "mindspore":
        from bench_functions import mindspore_ops, mindspore_tensor, mint, primitives

        own = mint.TABLE | mindspore_ops.TABLE | mindspore_tensor.TABLE
        return own | primitives.TABLE | fusion.MINDSPORE | random_apis.MINDSPORE
    if framework in ("pytorch", "mindtorch"):
        from bench_functions import pytorch

        return pytorch.table() | fusion.PYTORCH | random_apis.PYTORCH
    return {}
