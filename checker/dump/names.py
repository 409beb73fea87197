"""The grammar of record names."""

import re
from typing import NamedTuple

from checker.dump.limits import MAX_NAME_CHARACTERS
from checker.dump.model import Call

MODULE_PREFIXES = ("Cell", "Module")
_DIRECTIONS = ("forward", "backward")


class RecordName(NamedTuple):
    call: str
    api: str
    kind: str  # forward, backward, parameters_grad or debug
    is_module: bool


def parse_name(name: str) -> RecordName | None:
    """None for a name outside the grammar."""
    parts = name.split(".")
    if len(parts) < 3 or len(name) > MAX_NAME_CHARACTERS or not name.isprintable():
        return None
    prefix, last = parts[0], parts[-1]
    if prefix in MODULE_PREFIXES:
        if "parameters_grad" in parts[-2:]:
            return RecordName(name, f"{prefix}.{parts[-3 if last.isdigit() else -2]}", "parameters_grad", True)
        direction, count = (last, parts[-2]) if last in _DIRECTIONS else (parts[-2], last)
        if direction in _DIRECTIONS and count.isdigit() and len(parts) > 3:
            return RecordName(".".join((*parts[:-2], count)), f"{prefix}.{parts[-3]}", direction, True)
    elif last in _DIRECTIONS and parts[-2].isdigit() and len(parts) > 3 and all(parts):
        return RecordName(name[: -len(last) - 1], catalogued(name.rsplit(".", 2)[0]), last, False)
    if last == "debug" and parts[-2].isdigit():
        return RecordName(name, ".".join(parts[:-2]), "debug", True)
    return None


def catalogued(api: str) -> str:
    """A Primitive's dumped name also holds that of the attribute that it was called through."""
    return f"Primitive.{api.rpartition('.')[2]}" if api.startswith("Primitive.") else api


def record_name(call: Call | str, direction: str = "forward") -> str:
    """The key that one direction of a call has in dump.json, stack.json and construct.json."""
    name = call if isinstance(call, str) else call.name
    if name.endswith(".debug") or ".parameters_grad" in name:
        return name
    if name.partition(".")[0] in MODULE_PREFIXES:
        path, _, count = name.rpartition(".")
        return f"{path}.{direction}.{count}"
    return f"{name}.{direction}"


def module_path(call_name: str) -> str:
    """`Cell.layers.0.attn.GQA.3` is a call of the module `layers.0.attn`; a root module goes by its class."""
    parts = call_name.split(".")[1:-1]
    return ".".join(parts[:-1] or parts)


def printable(text: str, limit: int = MAX_NAME_CHARACTERS) -> str:
    """Text from a dump, cut to length, with control characters and lone surrogates written as escapes."""
    text = text if len(text) <= limit else text[: limit - 3] + "..."
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts `rank2` before `rank10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]{1,18})", text))]
