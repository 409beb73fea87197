"""Names and values from launch scripts, command lines, YAML, JSON and objects, all as text. Nothing is run."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import yaml

from checker.errors import InputError, LimitError
from checker.training.snapshot.secrets import is_numeric, is_secret

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 50
_MOST_WORDS = 16  # in the value of one option

Setting = tuple[str, str]

_QUOTED = r""" "(?:\\.|[^"\\])*" | '[^']*' """
_SHELL_WORD = re.compile(
    rf"""\#[^\n]* | \d?>&?\d? | [\n;&|<>()]
    | (?: {_QUOTED} | \$\(\(?[^()]{{0,200}}\)\)? | \$\{{[^}}]{{0,200}}\}} | \\. | [^\s;&|<>()\\])+""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\]|:?[-=]([^}]{0,200}))?\}")
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)\+?=(.*)", re.DOTALL)
_OPTION = re.compile(r"(--[A-Za-z][\w.-]*|-[a-z]{1,3})(?:=(.*))?", re.DOTALL)
_SEPARATORS = frozenset("\n;&|<>()")


class _TextLoader(yaml.BaseLoader):
    """Builds only text, lists and dicts, whatever the tags say, and follows merge keys."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        own = super().construct_mapping(node, deep)
        bases, merged = own.pop("<<", []), {}
        for base in reversed(bases if isinstance(bases, list) else [bases]):
            merged.update(base)
        return merged | own


def read_settings(path: Path) -> list[Setting]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise LimitError(f"it is over {MAX_FILE_BYTES >> 20} MiB, too large for a file of settings")
        if path.suffix.lower() == ".json":
            return flatten(json.loads(content))
        if path.suffix.lower() in (".yaml", ".yml"):
            documents = list(yaml.load_all(content, _TextLoader))
            return flatten(documents[0] if len(documents) == 1 else documents)
        if path.suffix.lower() not in (".sh", ".bash", ".slurm", ".sbatch", ".env", ""):
            raise ValueError("it is no shell script, YAML or JSON file; give its values as `hyperparameters`")
        return of_script(content.decode("utf-8-sig", errors="replace"))
    except LimitError as error:
        raise LimitError(f"cannot read {path}: {error}") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def flatten(root: Any) -> list[Setting]:
    """Dicts, lists and objects such as a Namespace or a dataclass, under dotted names."""
    settings: list[Setting] = []
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    for _ in range(MAX_VALUES):
        if not pending:
            return settings
        path, value = pending.pop()
        if len(path) > MAX_DEPTH:
            break
        if (children := _children(value, is_root=not path)) is None:
            settings.append((".".join(path), _text(value)))
        else:
            pending += [((*path, str(key)), child) for key, child in reversed(children)]
    raise LimitError(f"the settings have over {MAX_VALUES:,} values or {MAX_DEPTH} levels")


def _children(value: Any, is_root: bool) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value)) if any(isinstance(item, Mapping | list | tuple) for item in value) else None
    if hasattr(value, "__dict__") and (is_root or re.search("(Namespace|Config|Arguments)$", type(value).__name__)):
        return [item for item in vars(value).items() if not item[0].startswith("_")]
    return None


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    if isinstance(value, set | frozenset):
        return ",".join(sorted(map(_text, value)))
    if isinstance(value, Enum):
        return value.name
    if getattr(value, "shape", None) in ((), (1,)):  # a tensor, such as a learning rate
        return f"{float(value):.7g}"
    if value is None or isinstance(value, str | int | float | Path) or type(value).__name__ in ("dtype", "device"):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)  # its repr could hold anything, an address too


def of_arguments(words: Sequence[str]) -> Iterator[Setting]:
    """`--name value`, `--name=value`, `--flag` and `name=value`. Other words are passed over."""
    for index, word in enumerate(words):
        previous = words[index - 1] if index else ""
        if option := _OPTION.fullmatch(word):
            name, following = option[1].lstrip("-"), words[index + 1 : index + 1 + _MOST_WORDS]
            value = _value_among(following) if option[2] is None else option[2]
            # Any command's short options pass here, and -p is as often a password as not.
            if word.startswith("--") or (is_numeric(value) and not re.match("[pu]|(eq|ne|gt|ge|lt|le)$", name)):
                yield name, value
        elif (assignment := _ASSIGNMENT.fullmatch(word)) and not (previous.startswith("-") and is_secret(previous)):
            yield assignment[1], assignment[2]


def _value_among(following: Sequence[str]) -> str:
    """An option's value: the next word and any numbers after it. A flag has none, and is true."""
    values: list[str] = []
    for word in following:
        starts_another = word in _SEPARATORS or word.startswith("-") or _ASSIGNMENT.fullmatch(word)
        if not is_numeric(word) and (values or starts_another):
            break
        values.append(word)
    return ",".join(values) if values else "true"


def of_script(text: str) -> list[Setting]:
    """Variables and options, with variables expanded. A name that is set again, as in a branch, is numbered."""
    variables: dict[str, str] = {}
    found = dict.fromkeys(of_arguments(list(_words(re.sub(r"\r\n?", "\n", text), variables))))
    seen: Counter[str] = Counter()
    settings = []
    for name, value in found:
        seen[name] += 1
        settings.append((name if seen[name] == 1 else f"{name} #{seen[name]}", value))
    return settings


def _words(text: str, variables: dict[str, str], depth: int = 0) -> Iterator[str]:
    def expand(match: re.Match[str]) -> str:
        return variables.get(match[1] or match[2], match[0] if match[3] is None else match[3])

    for word in _SHELL_WORD.findall(text):
        if re.match(r"#|\d?>", word):  # a comment or a redirection
            yield "\n"
            continue
        if not (word := word.replace("\\\n", "")):  # the line goes on
            continue
        word = re.sub(_QUOTED, lambda quoted: quoted[0][1:-1], word, flags=re.VERBOSE | re.DOTALL)
        assignment = _ASSIGNMENT.fullmatch(word)
        name, value = assignment.groups() if assignment else ("", word)
        if depth < 3 and re.search(r"(^\s*|\s)--[A-Za-z]", value) and (name or " " in value) and not is_secret(name):
            variables[name] = "\n"  # a group of options: it is read here, and ends an option where it is used
            yield from ("\n", *_words(value, variables, depth + 1), "\n")
            continue
        value = _VARIABLE.sub(expand, value)[:1000]
        if not name:
            yield value
        elif value:
            variables[name] = value
            yield f"{name}={value}"
        else:
            variables[name] = "\n"  # an array, whose words follow it
