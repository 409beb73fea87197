"""Where calls were made: stack.json and construct.json. Both are optional, so a damaged one gives what it can."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from checker.dump.files import file_inside
from checker.dump.model import Dump, Site
from checker.dump.names import module_path, parse_name, printable, record_name
from checker.dump.stream import open_json
from checker.errors import InputError

_FRAME = re.compile(r"File (.{1,1000}?), line ([0-9]{1,9}), in ([^,\n]*),?\s*(.*)", re.DOTALL)
_FRAMEWORK = re.compile(
    r"/(?:site|dist)-packages/(?:torch|torch_npu|mindspore|mindtorch|msadapter)/|/msprobe/|/checker/training/"
)


def is_framework_file(path: str) -> bool:
    return bool(_FRAMEWORK.search(path.replace("\\", "/")))


def read_sites(dump: Dump, names: Iterable[str]) -> dict[str, Site]:
    """By call name, without the dump's label. Calls of which nothing is known are left out."""
    wanted = set(names)
    if not wanted:
        return {}
    if dump.sites is not None:
        return {name: dump.sites[name] for name in wanted & dump.sites.keys()}
    stacks, parents = read_stacks(dump, wanted), read_parents(dump)
    sites = {}
    for name in wanted:
        frames = [frame for text in stacks.get(name, ()) if (frame := _FRAME.match(text))]
        own = (frame for frame in frames if not is_framework_file(frame[1]))
        frame = next(own, frames[0] if frames else None)
        parent = parents.get(name)
        module = parent and (module_path(parent) or parent)
        if frame:
            code = printable(" ".join(frame[4].split()), 300) or None
            sites[name] = Site(printable(frame[1]), int(frame[2]), printable(frame[3]), code, module)
        elif module:
            sites[name] = Site(module=module)
    return sites


def read_stacks(dump: Dump, names: Iterable[str]) -> dict[str, list[str]]:
    """The frames of each call as they were written, innermost first."""
    wanted = {record_name(name): name for name in names}
    stacks = {}
    for key, entry in _entries(dump, "stack.json"):
        match entry:
            case [list(records), list(frames)]:
                pass
            case list(frames):
                records = [key]
            case _:
                continue
        frames = [frame for frame in frames if isinstance(frame, str)]
        stacks.update({wanted[record]: frames for record in records if isinstance(record, str) and record in wanted})
    return stacks


def read_parents(dump: Dump) -> dict[str, str]:
    """Call name to the name of the module call around it, or to `optimizer` or `clip_grad`."""
    parents = {}
    for key, parent in _entries(dump, "construct.json"):
        if isinstance(parent, list) and parent:  # under Megatron: [parent, micro step]
            parent = parent[0]
        name = parse_name(key)
        if name and name.kind != "backward" and parent and isinstance(parent, str):
            module = parse_name(parent)
            parents[name.call] = module.call if module else printable(parent)
    return parents


def _entries(dump: Dump, file_name: str) -> Iterator[tuple[str, Any]]:
    with suppress(InputError):
        if path := file_inside(dump.path.parent, file_name) or file_inside(dump.path.parent, file_name + ".gz"):
            with open_json(path) as stream:
                for key in stream.members():
                    yield key, stream.value()
