"""Walks nested tuples, lists and dicts, always depth first. Imports no framework."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Leaf = TypeVar("Leaf")
_BRANCHES = (tuple, list, dict)


def leaves_of(kind: type[Leaf], value: Any) -> list[Leaf]:
    """The leaves that are of one type. A large dump calls this millions of times."""
    if type(value) is not tuple:
        value = value.values() if isinstance(value, dict) else value if isinstance(value, _BRANCHES) else (value,)
    found: list[Leaf] = []
    for item in value:
        if type(item) is kind:
            found.append(item)
        elif isinstance(item, _BRANCHES):
            if item:
                found += leaves_of(kind, item)
        elif isinstance(item, kind):
            found.append(item)
    return found


def leaves(value: Any) -> list[Any]:
    return leaves_of(object, value)


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `input.0.1` for the name `input`."""
    if not isinstance(value, _BRANCHES):
        yield name, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, _BRANCHES):
            yield from named_leaves(f"{name}.{key}", item)
        else:
            yield f"{name}.{key}", item


def with_leaves(kind: type, value: Any, replacements: Iterator[Any]) -> Any:
    """The next replacement for each leaf of one type. Other leaves become None, as do branches that hold only None."""
    if isinstance(value, kind):
        return next(replacements)
    if not isinstance(value, _BRANCHES):
        return None
    items = [with_leaves(kind, item, replacements) for item in (value.values() if isinstance(value, dict) else value)]
    if all(item is None for item in items):
        return None
    return dict(zip(value, items, strict=True)) if isinstance(value, dict) else items


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """A value of the same structure with each leaf converted."""
    if isinstance(value, (tuple, list)):
        items = [map_leaves(convert, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(convert, item) for key, item in value.items()}
    return convert(value)
