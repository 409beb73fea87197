"""Wording and escaping that every output shares."""

import re

from checker.dump.model import Site
from checker.dump.names import printable

_LINE_BREAKS = re.compile(r"[\t\n\r]+")


def one_line(text: str) -> str:
    """Text from a dump or a kernel with no line breaks, terminal escapes or characters that XML forbids."""
    if text.isprintable():
        return text
    return printable(_LINE_BREAKS.sub(" ", text), limit=len(text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_site(site: Site | None) -> str:
    """`model.py:12 in forward: y = x.exp() (module Cell.block.0)`, as far as it is known."""
    if site is None:
        return ""
    place = site.file or ""
    place += f":{site.line}" if site.file and site.line else ""
    place += f" in {site.function}" if site.function else ""
    place += f": {site.code}" if site.code else ""
    if site.module:
        return f"{place} (module {site.module})" if place else f"module {site.module}"
    return place
