"""Which calls a substitution replaces, and the count of what it did."""

import fnmatch
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from checker.dump.model import Call
from checker.dump.names import catalogued
from checker.errors import OptionError
from checker.plan.merging import names_of
from checker.reports.text import count

_MOST_LISTED = 12


class Globs:
    """As for `apicheck run --include`: on a call's name, its API, or the API's last word."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._patterns = {glob: re.compile(fnmatch.translate(glob)) for glob in globs}

    def matching(self, api: str, number: int = 0) -> list[str]:
        names = names_of("", Call(f"{api}.{number}", catalogued(api)))
        return [glob for glob, pattern in self._patterns.items() if any(map(pattern.match, names))]


def refuse_unknown(globs: Sequence[Any], frameworks: Sequence[str]) -> None:
    """Before the training starts, not hours into it."""
    from bench_functions.catalogue import table  # it imports torch

    if not globs or not all(isinstance(glob, str) and glob for glob in globs):
        raise OptionError('name the APIs to substitute as globs, such as "selu" or "Mint.split"')
    for glob in globs:
        # Only a running model can tell whether it has a call of some number, or a Primitive in some attribute.
        if re.search(r"\.[\d*?\[][^.]*$|^Primitive\..*\.", glob):
            continue
        pattern = Globs([glob])
        tables = (table(name) for name in dict.fromkeys((*frameworks, "pytorch", "mindspore")))
        if not any(pattern.matching(api) for rows in tables for api in rows):
            known = [name for one in frameworks for api in table(one) for name in (api, api.rpartition(".")[2])]
            hint = "".join(f"; did you mean {close}?" for close in get_close_matches(glob, known, 1))
            raise OptionError(f"{glob} matches no API that has a reference{hint or '; `apicheck apis` lists them'}")


@dataclass
class Tally:
    globs: Sequence[str]
    replaced: Counter[str] = field(default_factory=Counter)  # by API
    left: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by API and reason
    used: set[str] = field(default_factory=set)  # the globs that replaced a call
    seen: Counter[str] = field(default_factory=Counter)  # every call, chosen or not

    def as_text(self) -> str:
        return json.dumps([self.replaced, self.left, sorted(self.used), self.seen])

    def add_text(self, text: str) -> None:
        """Another process's tally."""
        replaced, left, used, seen = json.loads(text)
        for ours, theirs in ((self.replaced, replaced), (self.used, used), (self.seen, seen)):
            ours.update(theirs)
        for api, reasons in left.items():
            self.left[api].update(reasons)

    def lines(self) -> list[str]:
        return [f"replaced {count(self.replaced.total(), 'call')}{_listed(self.replaced)}", *self.left_lines()]

    def left_lines(self) -> list[str]:
        by_reason: dict[str, Counter[str]] = defaultdict(Counter)
        for api, reasons in self.left.items():
            for reason, calls in reasons.items():
                by_reason[reason][api] += calls
        return [
            f"left {count(apis.total(), 'call')} on the device, since {reason}{_listed(apis)}"
            for reason, apis in by_reason.items()
        ]

    def idle(self) -> str:
        """What to tell the user of the globs that replaced nothing."""
        problems = []
        for glob in (glob for glob in self.globs if glob not in self.used):
            reasons = {why: None for api, left in self.left.items() if Globs([glob]).matching(api) for why in left}
            names = {name.lower(): api for api in self.seen for name in (api, api.rpartition(".")[2])}
            close = [names[name] for name in get_close_matches(glob.rpartition(".")[2].lower(), names, 1, 0.8)]
            why = "; ".join(reasons) or "no such call ran" + "".join(f" there, but {api} did" for api in close)
            problems.append(f"{glob} replaced no call: {why}")
        return "\n".join(problems)


def _listed(apis: Counter[str]) -> str:
    named = [f"{api} {calls:,}" for api, calls in apis.most_common(_MOST_LISTED)]
    if len(apis) > _MOST_LISTED:
        named.append(f"{count(len(apis) - _MOST_LISTED, 'more API')}")
    return f": {', '.join(named)}" if named else ""
