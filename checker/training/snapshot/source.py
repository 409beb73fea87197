"""The settings of one command line, file or object."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from checker.analysis.snapshots import hidden

Setting = tuple[str, str]


@dataclass
class Source:
    """Its two lists become `hyperparameters` and `further` of a snapshot."""

    named: list[Setting] = field(default_factory=list)
    further: list[Setting] = field(default_factory=list)

    def continues(self, name: str, text: str) -> None:
        """Notes a part of a setting that its value does not show."""
        if text:
            self.further.append((f"{name} continued", hidden(text)))


def numbered(settings: Iterable[Setting]) -> list[Setting]:
    """A name that is set again, as in a branch, becomes `name #2`."""
    seen: Counter[str] = Counter()
    unique = []
    for name, value in settings:
        seen[name] += 1
        unique.append((name if seen[name] == 1 else f"{name} #{seen[name]}", value))
    return unique
