"""What the user chose to compare, and under which names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from checker.analysis.timeline import ancestors
from checker.dump.model import Call, Dump
from checker.dump.names import MODULE_PREFIXES, module_path, parse_name, record_name
from checker.errors import InputError, OptionError

LEVELS = ("mix", "L0", "L1")
_DIRECTIONS = ("forward", "backward")
_NAME = re.compile(r"[^.\s=]+(\.[^.\s=]+)*")
_LARGEST_MAPPING = 2**20  # bytes


@dataclass
class Selection:
    exclude: tuple[str, ...] = ()
    level: str = "mix"
    mapping: Mapping[str, str] = field(default_factory=dict)  # parts of the target's names, and the golden dump's
    used: set[str] = field(default_factory=set)  # the globs and names that have matched

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise OptionError(f"level must be L0 for modules, L1 for API calls or mix for both, not {self.level!r}")
        _check_names(self.mapping)
        longest_first = sorted(self.mapping, key=len, reverse=True)
        self._pattern = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, longest_first))})(?![^.])")

    def renamed(self, calls: list[Call]) -> list[Call]:
        """Copies under the golden dump's names, to line them up by."""
        if not self.mapping:
            return calls
        return [replace(call, name=self._rename(call.name), api=self._rename(call.api)) for call in calls]

    def _rename(self, name: str) -> str:
        self.used.update(self._pattern.findall(name))
        return self._pattern.sub(lambda match: self.mapping[match[1]], name)

    def excludes(self, *names: str) -> bool:
        matched = {glob for glob in self.exclude for name in names if fnmatchcase(name, glob)}
        self.used |= matched
        return bool(matched)

    def excluded_calls(self, dump: Dump, parents: dict[str, str]) -> set[str]:
        """Globs match as for `run`, and also a module's path, which takes in all that ran inside it."""
        calls = (*dump.calls, *dump.modules)
        modules = {
            name for name in {*parents.values(), *(call.name for call in dump.modules)} if self._has_module(name)
        }
        return {
            call.name
            for call in calls
            if self.excludes(dump.label + call.name, call.name, call.api, call.api.rpartition(".")[2])
            or self.excludes(*(prefix + record_name(call, each) for each in _DIRECTIONS for prefix in ("", dump.label)))
            or not modules.isdisjoint(ancestors(call.name, parents))
        }

    def _has_module(self, name: str) -> bool:
        parsed = parse_name(record_name(name))
        if parsed is None or name.partition(".")[0] not in MODULE_PREFIXES:
            return self.excludes(name)
        path = name.partition(".parameters_grad")[0] + ".0" if parsed.kind == "parameters_grad" else name
        parts = module_path(path).split(".")
        around = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        return self.excludes(name, parsed.api, parsed.api.partition(".")[2], *around)

    def unused(self) -> list[str]:
        return [name for name in dict.fromkeys((*self.exclude, *self.mapping)) if name not in self.used]


def _check_names(mapping: Mapping[str, str]) -> None:
    for name in (*mapping, *mapping.values()):
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise OptionError(f"a mapping pairs dotted names, such as blocks=model.layers; not {name!r:.100}")


def parse_mapping(entries: Iterable[str]) -> dict[str, str]:
    """Of entries such as `decoder.blocks=model.layers`."""
    mapping = {}
    for entry in entries:
        ours, equals, theirs = entry.partition("=")
        if not equals:
            raise OptionError(f"a mapping is TARGET_NAME=GOLDEN_NAME, not {entry!r:.100}")
        mapping[ours.strip()] = theirs.strip()
    _check_names(mapping)
    return mapping


def read_mapping(path: Path) -> dict[str, str]:
    """A YAML or JSON file of `target name: golden name`."""
    import yaml

    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_MAPPING:
            raise InputError(f"{path} is not a file of at most 1 MiB")
        # This loader makes text of every value, so that a layer's number stays a name.
        mapping = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read the mapping {path}: {error}") from None
    if not isinstance(mapping, dict) or not all(isinstance(name, str) for name in mapping.values()):
        raise InputError(f"{path} must hold lines such as `decoder.blocks: model.layers`, with the target's name first")
    return mapping
