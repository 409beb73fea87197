"""One function under several vendors' signatures."""

from collections.abc import Callable
from typing import Any, TypeVar

from bench_functions.api import Unsupported

Result = TypeVar("Result")


def spelled(function: Callable[..., Result], signature: str, **defaults: Any) -> Callable[..., Result]:
    """`function` with the parameters that `signature` lists in order; other keywords pass as they are.

    `theirs:ours` renames a parameter, `theirs:` drops one that has no effect on the mathematics, and `theirs!` marks
    one that the reference lacks, so that a call which uses it is unsupported.
    """
    words = signature.split()
    order = [word.rstrip("!").partition(":")[0] for word in words]
    renamed = dict(word.split(":") for word in words if ":" in word)
    lacking = {word[:-1] for word in words if word.endswith("!")}

    def call(*args: Any, **kwargs: Any) -> Result:
        if len(args) > len(order):
            raise TypeError(f"{len(args)} positional arguments, where at most {len(order)} are known")
        given = {name: value for name, value in [*zip(order, args, strict=False), *kwargs.items()] if value is not None}
        if used := sorted(lacking & given.keys()):
            raise Unsupported(f"the reference does not cover {', '.join(used)}")
        ours = {renamed.get(name, name): value for name, value in given.items()}
        ours.pop("", None)
        return function(**{**defaults, **ours})

    return call
