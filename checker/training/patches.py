"""Replaced attributes of modules and classes, put back exactly as they were."""

from typing import Any

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._entries: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        original = vars(owner).get(name, _INHERITED)
        setattr(owner, name, value)
        self._entries.append((owner, name, original, value))

    def restore(self) -> None:
        """Something that others have replaced in the meantime stays theirs."""
        for owner, name, original, value in reversed(self._entries):
            if vars(owner).get(name) is not value:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def reapply(self) -> None:
        for owner, name, original, value in self._entries:
            if vars(owner).get(name, _INHERITED) is original:
                setattr(owner, name, value)
