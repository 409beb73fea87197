"""Whatever a user points at (a file, a folder of steps and ranks, an archive), as a list of dumps."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from checker.dump.archives import archive_kind, members, unpack
from checker.dump.files import TENSOR_FOLDER
from checker.dump.limits import MAX_JSON_BYTES, MAX_UNPACKED_BYTES
from checker.dump.model import Dump
from checker.dump.names import natural_order, printable
from checker.dump.reader import FRAMEWORKS, infer_framework, read_stream
from checker.dump.scratch import scratch_folder
from checker.dump.stream import open_bytes, open_json
from checker.errors import InputError

_DUMP_NAMES = ("dump.json", "dump.json.gz", "debug.json")  # in order of preference
_COMPANIONS = ("stack.json", "construct.json", "summary.json")
_BESIDE_A_DUMP = {TENSOR_FOLDER, "stack.json", "construct.json"}
_NUMBERED = re.compile(r"(step|rank|proc)_?[0-9]*", re.IGNORECASE)
_DUMP_PART = re.compile(rf"{_NUMBERED.pattern}|pynative|dump\.json(\.gz)?", re.IGNORECASE)
_HEAD = 2**16

Source = str | os.PathLike[str] | list[Dump]  # dumps that are open already pass through


@contextmanager
def open_dumps(
    path: Source, scratch: str | Path | None = None, max_unpacked: int = MAX_UNPACKED_BYTES
) -> Iterator[list[Dump]]:
    """An archive is unpacked under `scratch`, by default the system's temporary folder, and removed on exit.

    `max_unpacked` bounds, in bytes, what an archive unpacks to, and the JSON text of all dumps together.
    """
    if isinstance(path, list):
        yield path
        return
    with _open(Path(path), scratch, max_unpacked) as dumps:
        for dump in dumps:
            dump.source = printable(os.fspath(path))
        yield dumps


@contextmanager
def _open(path: Path, scratch: str | Path | None, max_unpacked: int) -> Iterator[list[Dump]]:
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist")
    if path.is_dir():
        yield _read_folder(path, max_unpacked)
    elif path.name == "statistic.csv":
        yield _read_folder(path.parent, max_unpacked)
    elif archive_kind(path) is None:
        yield _read_all([path], max_unpacked)
    else:
        with scratch_folder(scratch) as folder:
            unpack(path, folder, max_unpacked)
            try:
                dumps = _read_folder(folder, max_unpacked)
            except InputError as error:
                raise type(error)(str(error).replace(str(folder), str(path))) from None
            yield dumps


def peek(path: str | Path) -> tuple[str | None, str | None]:
    """The framework and task in the head of the first dump, to start imports early; None where it shows none."""
    head = ""
    with suppress(Exception):  # whatever is wrong with the dump, reading it will say
        head = _head(Path(path)).decode(errors="replace")
    named = dict(re.findall(r'"(framework|task)":\s*"(\w+)"', head))
    framework = named.get("framework")
    if framework not in FRAMEWORKS:
        types = re.findall(r'"type":\s*"((?:mindspore|torch)\.Tensor)"', head)
        framework = infer_framework(types, re.findall(r'"(\w+)\.[\w.]{1,200}\.forward', head)) if types else None
    return framework, named.get("task")


def _head(path: Path) -> bytes:
    if path.is_dir():
        path = next(_walk(path))
    elif archive_kind(path):
        # Later members of a compressed tar cannot be reached without unpacking the earlier ones.
        for member in islice(members(path, MAX_UNPACKED_BYTES), 100):
            if PurePosixPath(member.name).name == "dump.json" and member.content:
                return member.content.read(_HEAD)
            if member.size > 2**20:
                break
        return b""
    with open_bytes(path) as file:
        return file.read(_HEAD)


def _read_all(paths: list[Path], max_bytes: int) -> list[Dump]:
    dumps = []
    for path, label in zip(paths, _labels(paths), strict=True):
        with open_json(path, min(max_bytes, MAX_JSON_BYTES)) as stream:
            dumps.append(read_stream(stream, path, label))
        max_bytes -= stream.size
    return dumps


def _labels(paths: list[Path]) -> list[str]:
    """The same ranks get the same labels, whether their step, the whole dump or an archive of it was named."""
    if len(paths) == 1:
        return [""]
    folders = [Path(os.path.abspath(path)).parent for path in paths]
    common = Path(os.path.commonpath(folders))
    if re.fullmatch("step_?[0-9]+", common.name, re.IGNORECASE):
        common = common.parent
    return [printable("".join(f"{part}/" for part in folder.relative_to(common).parts)) for folder in folders]


def _read_folder(root: Path, max_bytes: int) -> list[Dump]:
    if paths := list(_walk(root)):
        _require_every_rank(root, paths)
        return _read_all(paths, max_bytes)
    return _kernel_dumps(root) or _read_all(_renamed_dump(root), max_bytes)


def _kernel_dumps(root: Path) -> list[Dump]:
    from checker.dump.kernels import read_kernel_dumps  # it loads NumPy
    from checker.dump.kernels.launches import holds_kernels

    folders = [folder for folder, _, names in _folders(root) if holds_kernels(names)]
    if not folders:
        return []
    _require_every_rank(root, [folder / "kernels" for folder in folders], "kernel's tensors")
    return read_kernel_dumps(folders)


def _renamed_dump(root: Path) -> list[Path]:
    """Such as api_info.json. It counts when it is the only candidate."""
    renamed = [
        folder / name
        for folder, _, names in _folders(root)
        for name in names
        if name.lower().endswith((".json", ".json.gz")) and name.lower() not in _COMPANIONS and name[0] != "."
    ]
    if len(renamed) == 1 and not renamed[0].is_symlink():
        _require_every_rank(root, renamed)
        return renamed
    raise InputError(
        f"{root} holds no dump.json. Pass the dump's own folder or file. Of level L2, only MindSpore's "
        "dumps of a graph as .npy files or statistic.csv can be read; otherwise dump at level L1."
    )


def _require_every_rank(root: Path, paths: list[Path], content: str = "dump.json") -> None:
    """A verdict on the other ranks would pass for one on the whole step."""
    filled = {folder for path in paths for folder in (path.parent.resolve() / path.name).parents}
    missing = []
    for folder, subfolders, names in _folders(root):
        if folder.resolve() not in filled and not _BESIDE_A_DUMP.isdisjoint((*subfolders, *names)):
            missing.append(folder)
        kinds = {folder / name: match[1].lower() for name in subfolders if (match := _NUMBERED.fullmatch(name))}
        dumped = {kind for path, kind in kinds.items() if path.resolve() in filled}
        missing += [path for path, kind in kinds.items() if kind in dumped and path.resolve() not in filled]
    if missing:
        first, *others = sorted({str(folder) for folder in missing}, key=natural_order)
        also = f", nor do {len(others):,} more, such as {printable(others[0])}" if others else ""
        raise InputError(
            f"{printable(first)} has no {content}{also}. Its process may have crashed, or the copy is incomplete. "
            "Put what is missing there under its own name, or move the folder away to check the rest."
        )


def _walk(root: Path) -> Iterator[Path]:
    for folder, _, names in _folders(root):
        found = {name.lower(): name for name in names}
        yield from islice((folder / found[name] for name in _DUMP_NAMES if name in found), 1)


def _folders(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Each folder with its subfolders and files, in natural order. A part that cannot be reached is an error."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {printable(str(error.filename))}: {error.strerror}")

    for folder, subfolders, names in os.walk(root, onerror=refuse):
        for path in (Path(folder, name) for name in (*subfolders, *filter(_DUMP_PART.fullmatch, names))):
            if _leads_to_other_dumps(path, root):
                raise InputError(f"{path} is a link out of the dump's folder. Pass what it points to, or copy it in.")
        yield Path(folder), subfolders, names
        subfolders[:] = sorted(set(subfolders) - {TENSOR_FOLDER, "__MACOSX"}, key=natural_order)


def _leads_to_other_dumps(path: Path, root: Path) -> bool:
    """Links are not followed. One to something else than a part of a dump, such as a data set, does no harm."""
    if not path.is_symlink():
        return False
    target = Path(os.path.realpath(path))
    if target.is_relative_to(root.resolve()) and target.exists():
        return False
    names = [path.name]
    with suppress(OSError):
        names += os.listdir(target)
    return any(map(_DUMP_PART.fullmatch, names))
