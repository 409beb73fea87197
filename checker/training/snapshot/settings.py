"""Names and values from files and objects, all as text."""

import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import yaml

from checker.analysis.snapshots import SECRET, UNREAD, WHOLE_FILE, hidden
from checker.dump.files import decoded
from checker.errors import InputError, LimitError
from checker.training.snapshot.secrets import is_secret
from checker.training.snapshot.shell import of_script
from checker.training.snapshot.source import Source

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 50

_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch", ".env", "")
# Bytes of another encoding, such as GBK, as characters for private use: YAML takes those, and they stay apart.
_STRAY_BYTES = {0xDC00 + byte: 0xE000 + byte for byte in range(0x80, 0x100)}


class _TextLoader(yaml.BaseLoader):
    """Builds only text, lists and dicts, whatever the tags say, and follows merge keys."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        own = super().construct_mapping(node, deep)
        bases, merged = own.pop("<<", []), {}
        for base in reversed(bases if isinstance(bases, list) else [bases]):
            merged.update(base)
        return merged | own


def read_settings(path: Path) -> Source:
    """A file that cannot be parsed must not stop a training job: it is compared as a whole."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise LimitError(f"it is over {MAX_FILE_BYTES >> 20} MiB, too large for a file of settings")
        text = decoded(content).translate(_STRAY_BYTES)
        source = _parse(text, path.suffix.lower())
    except LimitError as error:
        raise LimitError(f"cannot read {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        cause = getattr(error, "problem", None) or error  # YAML's whole message quotes the file, secrets and all
        warnings.warn(f"apicheck cannot parse {path} ({cause}), and will compare it as a whole", stacklevel=3)
        return Source(further=[(WHOLE_FILE, hidden("\n".join(text.strip().splitlines())))])
    if not set(_STRAY_BYTES.values()).isdisjoint(map(ord, "".join(name + value for name, value in source.named))):
        warnings.warn(
            f"{path} is not UTF-8, so some of its values will differ from those of a copy that is", stacklevel=3
        )
    return source


def _parse(text: str, suffix: str) -> Source:
    if suffix == ".json":
        return flatten(json.loads(text))
    if suffix in (".yaml", ".yml"):
        documents = list(yaml.load_all(text, _TextLoader))
        return flatten(documents[0] if len(documents) == 1 else documents)
    if suffix not in _SCRIPTS:
        raise ValueError("it is no shell script, YAML or JSON file")
    return of_script(text)


def flatten(root: Any) -> Source:
    """Dicts, lists and objects such as a Namespace or a dataclass, under dotted names."""
    source = Source()
    pending: list[tuple[tuple[str, ...], Any, list]] = [((), root, source.named)]
    for _ in range(MAX_VALUES):
        if not pending:
            return source
        path, value, settings = pending.pop()
        if len(path) > MAX_DEPTH:
            break
        name, children = ".".join(path), _children(value, is_root=not path)
        if children is None:
            settings.append((name, _text(value)))
            if is_dataclass(value) and hasattr(value, "__dict__"):
                children, settings = _children(value, is_root=True), source.further
            elif not _is_shown(value):
                source.further.append((f"{name} content", _content(value)))
        pending += [((*path, str(key)), child, settings) for key, child in reversed(children or [])]
    raise LimitError(f"the settings have over {MAX_VALUES:,} values or {MAX_DEPTH} levels")


def _children(value: Any, is_root: bool) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        if "value" in value and is_secret(_text(value.get("name", value.get("key", "")))):  # as Kubernetes has them
            value = {**value, "value": SECRET}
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
    if _is_plain(value):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)  # its repr could hold anything, an address too


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float | Path) or type(value).__name__ in ("dtype", "device")


def _is_shown(value: Any) -> bool:
    """Whether `_text` gives more than the name of its class."""
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_shown, value))
    is_named = isinstance(value, Enum) or hasattr(value, "__name__")
    return _is_plain(value) or is_named or getattr(value, "shape", None) in ((), (1,))


def _content(value: Any) -> str:
    """A digest of an array, such as a table of learning rates."""
    with suppress(Exception):  # it may be any object
        if math.prod(value.shape) <= MAX_VALUES:
            return hidden(str(value.tolist()))
    return UNREAD
