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
    """Each framework imports only its own rows."""
    from bench_functions import fusion

    if framework == "mindspore":
        from bench_functions import mindspore_ops, mindspore_tensor, mint, primitives
        from bench_functions.random_apis import mindspore_rows

        own = mint.TABLE | mindspore_ops.TABLE | mindspore_tensor.TABLE
        return own | primitives.TABLE | fusion.TABLES["mindspore"] | mindspore_rows.TABLE
    if framework in ("pytorch", "mindtorch"):
        from bench_functions.ascend import table as ascend
        from bench_functions.pytorch import spellings
        from bench_functions.random_apis import torch_rows

        return spellings.TABLE | fusion.TABLES["pytorch"] | ascend.TABLE | torch_rows.TABLE
    return {}
