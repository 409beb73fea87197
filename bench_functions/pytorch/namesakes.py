"""A dump drops `linalg` from a name, and some of its functions have a namesake with another meaning."""

from collections.abc import Sequence

import torch

from bench_functions.api import Api, Arguments, Reading, Recorded
from bench_functions.arguments import INPUT

NAMES = ("cross", "diagonal", "norm", "qr", "svd", "vander")


def _norms(arguments: Arguments) -> tuple[bool, bool, bool]:
    """Whether a call can be `torch.norm`, whether it can be `linalg.norm`, and whether the two then agree."""
    order, dim = arguments.get(1, "p", "ord"), arguments.get(2, "dim")
    axes = INPUT(arguments).ndim if dim is None else len(dim) if isinstance(dim, tuple) else 1
    is_vector_order = not isinstance(order, str) and order is not None
    refused = is_vector_order and (axes not in (1, 2) or (axes == 2 and abs(order) not in (1, 2, torch.inf)))
    names = arguments.kwargs.keys()
    return not names & {"ord", "A"}, not (refused or names & {"p", "input"}), not (is_vector_order and axes == 2)


def readings(name: str, plain: Api, namespaced: Api, arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
    names, positional = arguments.kwargs.keys(), len(arguments.args)
    if name == "norm":
        can_be_plain, can_be_namespaced, alike = _norms(arguments)
    else:
        keywords = {"A", "mode", "full_matrices", "driver"}
        can_be_plain = not (names & keywords or any(isinstance(value, str) for value in arguments.args))
        can_be_namespaced = not names & {"some", "compute_uv", "increasing"} and (
            positional <= (2 if name in ("cross", "svd") else 1) or not can_be_plain
        )
        alike = name == "qr" or (name == "cross" and "dim" in names)
    if not can_be_plain:
        return [Reading(arguments, api=namespaced)]
    if alike or not can_be_namespaced:
        return [Reading(arguments)]
    return [
        Reading(arguments, f"read as {spelling}, since the dump drops the namespace", certain=False, api=api)
        for spelling, api in ((name, plain), (f"linalg.{name}", namespaced))
    ]
