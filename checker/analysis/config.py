"""Lists what differs between two snapshots, the most suspicious first."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from checker.analysis.checkpoints.names import plain_name
from checker.analysis.conclusion import Conclusion
from checker.analysis.differences import conclude_with_table, pair_up
from checker.analysis.settings import NUMERIC_SETTINGS, is_bookkeeping, leaf, meaning, same_value, spelling
from checker.analysis.snapshots import (
    COMPUTED_TENSORS,
    GPU_VARIABLES,
    NUMERIC_VARIABLES,
    OTHER_TEXT,
    OTHER_WORDS,
    SECRET,
    UNREAD,
    WHOLE_FILE,
    RandomSite,
    Rank,
    SnapshotFile,
    Tensor,
    read_snapshot,
)
from checker.errors import InputError
from checker.reports.text import count

Key = tuple[str, str]  # a setting's source and name
Unseen = dict[str, set[str]]  # the settings that could not be compared, by their kind

HEADER = ("Suspicion", "Area", "Name", "A", "B", "Ranks")
LEVELS = ("high", "medium", "low", "none")  # "none" is bookkeeping, and counts only with --strict
AREAS = ("hyperparameter", "layer", "switch", "environment", "weight", "batch", "random", "package")  # causes first
ABSENT = "(not set)"
_MOST_NAMED = 5
_HIGH_TENSORS = 3  # tensors differ by the hundred when a seed does, so only the first few rank high

_CORE_PACKAGES = re.compile(
    r"python|cann|driver|numpy|torch.*|mindspore|mindspeed.*|mindformers|msadapter|megatron.*|deepspeed|transformers"
    r"|tokenizers|datasets|peft|accelerate|apex|triton.*|flash-attn.*|transformer-engine.*|nvidia-(cudnn|cublas|nccl).*"
)
_DIGESTS = (OTHER_WORDS, OTHER_TEXT, WHOLE_FILE)

# What a port to another framework changes, though it is right.
_SAME_SWITCHES = {"mindspore.seed": "torch.initial_seed", "mindspore.deterministic": "torch.deterministic_algorithms"}
_PLAIN_SWITCHES = {"torch.default_dtype": "torch.float32", "torch.backends.cuda.matmul.allow_tf32": "False"}
_PLAIN_OPTIMIZER = {"loss_scale": "1", "decoupled_weight_decay": "true"}  # besides any that is off or None
_COMPUTED_TOLERANCE = 1e-6  # a few roundings of float32
_ADAMW = {"AdamW", "AdamWeightDecay"}


class SettingRow(NamedTuple):
    suspicion: str
    area: str
    name: str
    a: str
    b: str
    ranks: str = ""


def compare_snapshots(first: Path, second: Path, out: Path | None = None, *, strict: bool = False) -> Conclusion:
    a, b = read_snapshot(first), read_snapshot(second)
    if not (common := sorted(a.ranks.keys() & b.ranks.keys())):
        raise InputError(f"{first} and {second} have no rank in common")
    ranks_of: dict[SettingRow, list[int]] = defaultdict(list)
    if a.world_size != b.world_size:
        ranks_of[SettingRow("high", "hyperparameter", "world size", str(a.world_size), str(b.world_size))] = []
    else:
        for rank in sorted(a.ranks.keys() ^ b.ranks.keys()):
            presence = ("in the snapshot" if rank in side.ranks else "missing" for side in (a, b))
            ranks_of[SettingRow("low", "switch", "rank", *presence)].append(rank)
    unseen: Unseen = defaultdict(set)
    for rank in common:
        for row in dict.fromkeys(_compare(a.ranks[rank], b.ranks[rank], unseen)):
            ranks_of[row].append(rank)
    several = max(a.world_size, b.world_size) > 1
    rows = [row._replace(ranks=" ".join(map(str, ranks))) if several else row for row, ranks in ranks_of.items()]
    rows.sort(key=lambda row: (LEVELS.index(row.suspicion), AREAS.index(row.area)))
    findings = [row for row in rows if strict or row.suspicion != "none"]
    notes = [*_gaps({"A": a, "B": b}, unseen), *_explanations(findings)]
    if others := rows[len(findings) :]:
        kinds = "output paths, addresses, run names and the frameworks' own defaults"
        notes.append(f"Not counted: {count(len(others), 'difference')} in {kinds}.")
    verdict = f"The set-ups have {count(len(findings), 'difference')}." if findings else "The set-ups agree."
    return conclude_with_table("config", out, (first, second), verdict, notes, HEADER, findings, others)


def _gaps(sides: dict[str, SnapshotFile], unseen: Unseen) -> Iterator[str]:
    for what in ("weights", "batches"):
        if not any(getattr(rank, what) for side in sides.values() for rank in side.ranks.values()):
            yield f"Neither snapshot holds {what}, so they were not compared."
    for label, side in sides.items():
        if any(rank.further is None for rank in side.ranks.values()):
            yield (
                f"{label} is from apicheck 0.1.0, which passed over lists of words, other text of scripts and some "
                "epsilons. Take it again to compare those too."
            )
    for kind, labels in unseen.items():
        names = sorted(labels)
        listed = ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
        yield f"Could not compare {count(len(names), kind)}: {listed}."


def _explanations(findings: list[SettingRow]) -> Iterator[str]:
    if any(row.name.endswith(_DIGESTS) or " continued" in row.name for row in findings):
        yield "A snapshot has only a digest of text that it cannot parse. Compare that text itself to see what differs."
    if any({row.a, row.b} == _ADAMW for row in findings):
        yield "MindSpore's AdamWeightDecay has no bias correction, so its steps differ from AdamW's early in training."


def _compare(a: Rank, b: Rank, unseen: Unseen) -> Iterator[SettingRow]:
    yield from _hyperparameters(a, b, unseen)
    for name, x, y in _changed(a.layers, b.layers, plain_name):
        if ABSENT not in (x, y):
            yield SettingRow("high", "layer", name, x, y)
    yield from _switches(a.switches, b.switches)
    for name, x, y in _changed(a.environment, b.environment, lambda name: GPU_VARIABLES.get(name, name)):
        level = "none" if is_bookkeeping(name.lower(), x, y) else "low"
        yield SettingRow("high" if name.split()[0] in NUMERIC_VARIABLES else level, "environment", name, x, y)
    yield from _tensors("weight", a.weights, b.weights)
    yield from _tensors("batch", a.batches, b.batches)
    yield from _random(a.random, b.random)
    for name, x, y in _changed(a.packages, b.packages, is_text=True):
        yield SettingRow("medium" if _CORE_PACKAGES.fullmatch(name) else "low", "package", name, x, y)


def _changed(
    a: Mapping[Any, str], b: Mapping[Any, str], plain: Callable[[str], str] = str, is_text: bool = False
) -> Iterator[tuple[str, Any, Any]]:
    for ours, theirs in pair_up(a, b, str, plain):
        x, y = a.get(ours, ABSENT), b.get(theirs, ABSENT)
        if x != y and (is_text or not same_value(x, y)):
            yield " / ".join(dict.fromkeys(filter(None, (ours, theirs)))), x, y


def _switches(a: dict[str, str], b: dict[str, str]) -> Iterator[SettingRow]:
    is_port = {name.partition(".")[0] for name in a} != {name.partition(".")[0] for name in b}
    for name, x, y in _changed(a, b, lambda name: _SAME_SWITCHES.get(name, name)):
        level = "low" if is_port or ABSENT in (x, y) or name in ("machine", "torch.num_threads") else "high"
        if is_port and ABSENT in (x, y) and _PLAIN_SWITCHES.get(name, ABSENT) in (x, y):
            level = "none"
        yield SettingRow(level, "switch", name, x, y)


def _paired_settings(a: Rank, b: Rank) -> Iterator[tuple[Key | None, Key | None, str, str]]:
    """Settings pair up by source and name, then by name in any source, then by the meaning of the name's last part."""
    has_further = a.further is not None and b.further is not None
    x, y = (_settings_of(rank, has_further) for rank in (a, b))
    held_by_a, held_by_b = (
        {(leaf(name), meaning(value), source) for (source, name), value in side.items()} for side in (x, y)
    )
    keys = (
        lambda key: key,
        lambda key: spelling(key[1]),
        lambda key: (key[0], leaf(key[1])),
        lambda key: leaf(key[1]),
    )
    for ours, theirs in pair_up(x, y, *keys):
        values = ABSENT if ours is None else x[ours], ABSENT if theirs is None else y[theirs]
        if not (ours and theirs):  # no difference if the other run has the same setting from another source
            source, name = ours or theirs or ("", "")
            other, held, value = (b, held_by_b, values[0]) if ours else (a, held_by_a, values[1])
            if any((leaf(name), meaning(value), s) in held for s in other.hyperparameters if s != source):
                continue
        yield ours, theirs, *values


def _settings_of(rank: Rank, with_further: bool) -> dict[Key, str]:
    sources = [*rank.hyperparameters.items(), *((rank.further or {}).items() if with_further else ())]
    return {(source, name): value for source, values in sources for name, value in values.items()}


def _hyperparameters(a: Rank, b: Rank, unseen: Unseen) -> Iterator[SettingRow]:
    for ours, theirs, x, y in _paired_settings(a, b):
        source, name = ours or theirs or ("", "")
        label = " / ".join(dict.fromkeys(f"{key[0]}: {key[1]}" for key in (ours, theirs) if key))
        if ours and theirs and SECRET in (x, y):
            unseen["secret"].add(label)
        elif UNREAD in (x, y):
            unseen["object"].add(label)
        elif name == OTHER_TEXT and not (ours and theirs) and not _both_have_scripts(a, b):
            unseen["digest"].add(label)
        elif not same_value(x, y):
            yield SettingRow(_suspicion(source, name, x, y), "hyperparameter", label, x, y)


def _both_have_scripts(*ranks: Rank) -> bool:
    return all(any(OTHER_TEXT in values for values in (rank.further or {}).values()) for rank in ranks)


def _suspicion(source: str, name: str, x: str, y: str) -> str:
    is_one_sided, last = ABSENT in (x, y), leaf(name)
    if source == "optimizer" and is_one_sided:
        plain = (_PLAIN_OPTIMIZER[last],) if last in _PLAIN_OPTIMIZER else ("off", "none")
        return "none" if any(same_value(value, each) for value in (x, y) for each in plain) else "medium"
    if source == "optimizer" or NUMERIC_SETTINGS.search(last.partition(" ")[0]):
        return "medium" if is_one_sided or {x, y} == _ADAMW else "high"
    if (is_bookkeeping(last, x, y) or "wandb" in name.lower()) and not re.search("lora| continued", name.lower()):
        return "none"
    return "low" if is_one_sided else "medium"


def _tensors(area: str, a: dict[Any, Tensor], b: dict[Any, Tensor]) -> Iterator[SettingRow]:
    def describe(tensor: Tensor | None) -> str:
        if tensor is None:
            return "(missing)"
        return f"{tensor.dtype}{tensor.shape} norm {tensor.norm:.7g} mean {tensor.mean:.4g} #{tensor.digest[:6]}"

    pairs = [(str(ours or theirs), a.get(ours), b.get(theirs)) for ours, theirs in pair_up(a, b, str, plain_name)]
    changed = []
    for name, x, y in pairs:
        if x and y and (x.digest, x.shape, x.dtype) == (y.digest, y.shape, y.dtype):
            continue
        if area == "weight" and name.endswith(COMPUTED_TENSORS) and (not (x and y) or _same_frequencies(name, x, y)):
            yield SettingRow("none", area, name, describe(x), describe(y))
        else:
            changed.append((name, x, y))
    for index, (name, x, y) in enumerate(changed):
        if index + 1 == _HIGH_TENSORS and len(changed) > _HIGH_TENSORS:
            name += f" (and {len(changed) - _HIGH_TENSORS:,} more of {len(pairs):,})"
        yield SettingRow("high" if index < _HIGH_TENSORS else "low", area, name, describe(x), describe(y))


def _same_frequencies(name: str, x: Tensor, y: Tensor) -> bool:
    """Frameworks round the powers of a rotary embedding differently. In other tensors the order could differ."""
    statistics = ((x.norm, y.norm), (x.mean, y.mean))
    is_close = all(math.isclose(*pair, rel_tol=_COMPUTED_TOLERANCE) for pair in statistics)
    return name.endswith("inv_freq") and is_close and (x.shape, x.dtype) == (y.shape, y.dtype)


def _random(a: list[RandomSite], b: list[RandomSite]) -> Iterator[SettingRow]:
    """Sites pair up by what stays when code is moved or ported; those alike pair up in the order of their lines."""

    def ported(site: RandomSite) -> tuple[str, str]:
        return re.sub(r"^(torch|mindspore)\..*?(\w+)$", r"\2", site.api), site.function.replace("construct", "forward")

    kept = ("api file function code", "api function code", "api file function", "api function", "api code")
    for ours, theirs in pair_up(a, b, *(attrgetter(*fields.split()) for fields in kept), ported):
        counts = ours.count if ours else 0, theirs.count if theirs else 0
        if counts[0] != counts[1]:
            sites = [site for site in (ours, theirs) if site]
            places = " / ".join(dict.fromkeys(f"{site.file}:{site.line} in {site.function}" for site in sites))
            yield SettingRow("medium", "random", f"{sites[0].api} at {places}", *(count(n, "call") for n in counts))
