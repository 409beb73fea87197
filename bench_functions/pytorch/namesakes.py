"""A dump drops `linalg` from a name, and some of its functions have a namesake with another meaning."""

from collections.abc import Sequence

import torch

from bench_functions.api import Api, Arguments, Reading, Recorded
from bench_functions.arguments import INPUT
from bench_functions.guesses import Guess

# With the defaults of the `linalg` function that differ, which make its reading plain to see in the arguments.
NAMES: dict[str, dict[str, int]] = {
    "cross": {"dim": -1},
    "diagonal": {"dim1": -2, "dim2": -1},
    "lu": {},
    "lu_solve": {},
    "norm": {},
    "qr": {},
    "svd": {},
    "vander": {},
}
_ONLY_LINALG = {"A", "adjoint", "driver", "full_matrices", "left", "mode", "ord"}
_ONLY_PLAIN = {"compute_uv", "get_infos", "increasing", "input", "p", "some"}


def _agree(name: str, arguments: Arguments) -> bool:
    """Whether both functions give the same result for these arguments."""
    if name != "norm":
        return name == "qr" or (name == "cross" and "dim" in arguments.kwargs)
    order, dim = arguments.get(1, "p", "ord"), arguments.get(2, "dim")
    axes = INPUT(arguments).ndim if dim is None else len(dim) if isinstance(dim, tuple) else 1
    return isinstance(order, str) or order is None or axes != 2 or abs(order) not in (1, 2, torch.inf)


def readings(name: str, plain: Api, namespaced: Api, arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
    """The checker drops a reading that the reference refuses, or whose outputs are not of the recorded shapes."""
    explicit = Arguments(list(arguments.args), NAMES[name] | arguments.kwargs)
    if name == "norm":
        named = dict(zip(("ord", "dim", "keepdim"), arguments.args[1:], strict=False))
        explicit = Arguments(arguments.args[:1], {"ord": None} | named | arguments.kwargs)
    if arguments.kwargs.keys() & _ONLY_LINALG or (name == "qr" and isinstance(arguments.get(1), str)):
        return [Reading(explicit, api=namespaced)]
    if arguments.kwargs.keys() & _ONLY_PLAIN or _agree(name, arguments):
        return [Reading(arguments)]
    return [
        Reading(arguments, f"read as {name}, though it may be linalg.{name}", Guess(0, complete=True), plain),
        Reading(explicit, f"read as linalg.{name}, since dumps drop `linalg`", Guess(1, complete=True), namespaced),
    ]
