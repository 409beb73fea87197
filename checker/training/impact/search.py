"""Finds the few among many that are needed for something."""

from collections.abc import Callable, Sequence


def fewest(candidates: Sequence[str], suffice: Callable[[list[str]], bool]) -> list[str]:
    """A subset that suffices and can spare no member, given that all suffice and none do not.

    Earlier candidates are preferred. Each member costs about log2(len(candidates)) questions.
    """
    needed: list[str] = []
    rest = list(candidates)
    while rest and not (needed and suffice(needed)):
        low, high = 0, len(rest)  # with `needed`, the first `high` suffice and the first `low` do not
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if suffice(needed + rest[:middle]) else (middle, high)
        needed.append(rest[high - 1])
        rest = rest[: high - 1]
    return needed
