"""A vendor's parameters, written as in Python. Imports no framework.

    "input, /, axis as dim, reduction='none', *, seed: ignored, scale: unsupported"

`as` gives our name for a parameter, and an annotation says what it is to us.
"""

import re
from ast import literal_eval
from collections.abc import Mapping, Sequence
from typing import Any

_PARAMETER = re.compile(r"(\w+)(?: as (\w+))?(?:: ([a-z ]+))?(?:=(.+))?")


class Signature:
    def __init__(self, text: str) -> None:
        words = [word.strip() for word in text.split(",") if word.strip()]
        self.takes_any_args = "*args" in words
        self.before_slash = words.index("/") if "/" in words else 0
        self.positional: list[str] = []
        self.our_names: dict[str, str] = {}
        self.annotations: dict[str, str] = {}
        self.defaults: dict[str, Any] = {}
        keyword_only = False
        for word in words:
            if word in ("/", "*", "*args"):
                keyword_only = word != "/"
                continue
            if not (parameter := _PARAMETER.fullmatch(word)):
                raise ValueError(f"{word!r} is not a parameter; is a comma missing?")
            name, ours, annotation, default = parameter.groups()
            self.our_names[name] = ours or name
            if not keyword_only:
                self.positional.append(name)
            if annotation:
                self.annotations[name] = annotation
            if default:
                self.defaults[name] = literal_eval(default)

    def annotated(self, word: str) -> list[str]:
        return [name for name, annotation in self.annotations.items() if word in annotation.split()]

    def renamed(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {self.our_names.get(name, name): value for name, value in named.items()}

    def translate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The same call in our spelling. A keyword that is not listed passes as it is.

        With `*args`, only the keywords are renamed. Otherwise what follows any `/` is passed by keyword, and left
        out if it is None or `ignored`.
        """
        if self.takes_any_args:
            return list(args), self.renamed(kwargs)
        if len(args) > len(self.positional):
            raise TypeError(f"{len(args)} positional arguments, where at most {len(self.positional)} are known")
        named = [*zip(self.positional, args, strict=False), *kwargs.items()][min(self.before_slash, len(args)) :]
        given = {name: value for name, value in named if value is not None and self.annotations.get(name) != "ignored"}
        return list(args[: self.before_slash]), self.renamed(self.defaults | given)
