"""Lists what differs between two snapshots, the most suspicious first."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from checker.analysis.checkpoints.names import plain_name
from checker.analysis.conclusion import Conclusion
from checker.analysis.differences import conclude_with_table, pair_up
from checker.analysis.snapshots import GPU_VARIABLES, NUMERIC_VARIABLES, RandomSite, Rank, Tensor, read_snapshot
from checker.errors import InputError
from checker.reports.text import count

HEADER = ("Suspicion", "Area", "Name", "A", "B", "Ranks")
LEVELS = ("high", "medium", "low", "none")  # "none" is bookkeeping, and counts only with --strict
AREAS = ("hyperparameter", "layer", "switch", "environment", "weight", "batch", "random", "package")  # causes first
ABSENT = "(not set)"
_HIGH_TENSORS = 3  # tensors differ by the hundred when a seed does, so only the first few rank high

_CORE_PACKAGES = re.compile(
    r"python|cann|driver|numpy|torch.*|mindspore|mindspeed.*|mindformers|msadapter|megatron.*|deepspeed|transformers"
    r"|tokenizers|datasets|peft|accelerate|apex|triton.*|flash-attn.*|transformer-engine.*|nvidia-(cudnn|cublas|nccl).*"
)
_BOOKKEEPING = re.compile(
    r"(^|_)(out|output|save|log|logging|tensorboard|tb|cache|work|results?|snapshot)(_(dir|path|file|folder))?$"
    r"|(^|_)(port|addr|host|hostname|ifname|rank|wandb|rdzv|(run|job|exp|experiment)_(name|id))(_|$)"
    r"|^torchelastic|^ms_(node_id|role)$|^(ascend|torchinductor)_.*(_id|_dir|log_path)$"
)
_NUMERIC_SETTINGS = re.compile(
    r"(^|_)(lr|seed|batch|accumulation|eps|beta\d?s?|decay|momentum|dropout|clip|warmup|[bf][fp](8|16|32)|dtype|precision"
    r"|scale|optimizer|init|seq|norm|shuffle|layers|hidden|heads|parallel|rope|rotary|loss|data|dataset|tokenizer)(_|$)"
)
_ALIASES = {
    alias: names.split()[0]
    for names in (
        "lr learning_rate base_lr max_lr",
        "min_lr lr_end end_lr min_learning_rate",
        "weight_decay wd",
        "micro_batch_size mbs per_device_train_batch_size train_micro_batch_size_per_gpu",
        "global_batch_size gbs train_batch_size",
        "batch_size bs",
        "gradient_accumulation_steps grad_acc_steps grad_accum_steps",
        "clip_grad max_grad_norm gradient_clipping grad_clip",
        "seq_length seq_len max_seq_length max_seq_len sequence_length",
        "num_layers num_hidden_layers n_layer",
        "hidden_size n_embd d_model",
        "num_attention_heads num_heads n_head",
        "ffn_hidden_size intermediate_size",
        "num_query_groups num_key_value_heads n_kv_heads",
        "norm_epsilon rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon",
        "rotary_base rope_theta",
        "eps adam_eps adam_epsilon",
        "beta1 adam_beta1",
        "beta2 adam_beta2",
        "lr_warmup_iters warmup_steps warmup_iters",
        "train_iters max_steps",
        "lr_decay_style lr_scheduler_type",
        "tensor_model_parallel_size tp model_parallel",
        "pipeline_model_parallel_size pp pipeline_stage",
        "seed random_seed",
    )
    for alias in names.split()
}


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
    for rank in common:
        for row in dict.fromkeys(_compare(a.ranks[rank], b.ranks[rank])):
            ranks_of[row].append(rank)
    several = max(a.world_size, b.world_size) > 1
    rows = [row._replace(ranks=" ".join(map(str, ranks))) if several else row for row, ranks in ranks_of.items()]
    rows.sort(key=lambda row: (LEVELS.index(row.suspicion), AREAS.index(row.area)))
    findings = [row for row in rows if strict or row.suspicion != "none"]
    notes = [
        f"Neither snapshot holds {what}, so they were not compared."
        for what in ("weights", "batches")
        if not any(getattr(rank, what) for side in (a, b) for rank in side.ranks.values())
    ]
    if others := rows[len(findings) :]:
        notes.append(f"Not counted: {count(len(others), 'difference')} in output paths, addresses and run names.")
    verdict = f"The set-ups have {count(len(findings), 'difference')}." if findings else "The set-ups agree."
    return conclude_with_table("config", out, (first, second), verdict, notes, HEADER, findings, others)


def _compare(a: Rank, b: Rank) -> Iterator[SettingRow]:
    yield from _hyperparameters(a, b)
    for name, x, y in _changed(a.layers, b.layers, plain_name):
        if ABSENT not in (x, y):
            yield SettingRow("high", "layer", name, x, y)
    for name, x, y in _changed(a.switches, b.switches):
        is_mild = ABSENT in (x, y) or name in ("machine", "torch.num_threads")
        yield SettingRow("low" if is_mild else "high", "switch", name, x, y)
    for name, x, y in _changed(a.environment, b.environment, lambda name: GPU_VARIABLES.get(name, name)):
        level = "none" if _BOOKKEEPING.search(name.lower()) else "low"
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
        if x != y and (is_text or _meaning(x) != _meaning(y)):
            yield " / ".join(dict.fromkeys(filter(None, (ours, theirs)))), x, y


def _meaning(text: str) -> tuple[object, ...]:
    """1e-4 is 0.0001, `True` is `true` and 1, and `[0.9, 0.95]` is `0.9,0.95`."""
    words = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0, "none": None, "null": None, "~": None}
    items: list[object] = []
    for item in re.split(r"[,\s]+", text.strip("[] ")):
        try:
            items.append(Decimal(item) if Decimal(item).is_finite() else item.lower())
        except InvalidOperation:
            items.append(words.get(item.lower(), item))
    return tuple(items)


def _spelling(name: str) -> str:
    return name.lower().replace("-", "_")


def _leaf(name: str) -> str:
    last = re.sub(r" #\d+$", "", _spelling(name)).rpartition(".")[2]
    return _ALIASES.get(last, last)


def _hyperparameters(a: Rank, b: Rank) -> Iterator[SettingRow]:
    """Settings pair up by source and name, then by name in any source, then by the meaning of the name's last part."""
    x, y = ({(s, name): v for s, values in r.hyperparameters.items() for name, v in values.items()} for r in (a, b))
    held_by_a, held_by_b = (
        {(_leaf(name), _meaning(value), source) for (source, name), value in side.items()} for side in (x, y)
    )
    keys = (
        lambda key: key,
        lambda key: _spelling(key[1]),
        lambda key: (key[0], _leaf(key[1])),
        lambda key: _leaf(key[1]),
    )
    for ours, theirs in pair_up(x, y, *keys):
        source, name = ours or theirs or ("", "")
        values = ABSENT if ours is None else x[ours], ABSENT if theirs is None else y[theirs]
        if ours and theirs:
            if _meaning(values[0]) == _meaning(values[1]):
                continue
        else:  # no difference if the other run has the same setting from another source
            other, held, value = (b, held_by_b, values[0]) if ours else (a, held_by_a, values[1])
            if any((_leaf(name), _meaning(value), s) in held for s in other.hyperparameters if s != source):
                continue
        if _NUMERIC_SETTINGS.search(_leaf(name)) or source == "optimizer":
            level = "high" if ours and theirs else "medium"
        elif (_BOOKKEEPING.search(_leaf(name)) or "wandb" in name.lower()) and "lora" not in name.lower():
            level = "none"
        else:
            level = "medium" if ours and theirs else "low"
        label = " / ".join(dict.fromkeys(f"{key[0]}: {key[1]}" for key in (ours, theirs) if key))
        yield SettingRow(level, "hyperparameter", label, *values)


def _tensors(area: str, a: dict[Any, Tensor], b: dict[Any, Tensor]) -> Iterator[SettingRow]:
    def describe(tensor: Tensor | None) -> str:
        if tensor is None:
            return "(missing)"
        return f"{tensor.dtype}{tensor.shape} norm {tensor.norm:.7g} mean {tensor.mean:.4g} #{tensor.digest[:6]}"

    pairs = [(str(ours or theirs), a.get(ours), b.get(theirs)) for ours, theirs in pair_up(a, b, str, plain_name)]
    changed = [
        (name, x, y)
        for name, x, y in pairs
        if not (x and y and (x.digest, x.shape, x.dtype) == (y.digest, y.shape, y.dtype))
    ]
    for index, (name, x, y) in enumerate(changed):
        if index + 1 == _HIGH_TENSORS and len(changed) > _HIGH_TENSORS:
            name += f" (and {len(changed) - _HIGH_TENSORS:,} more of {len(pairs):,})"
        yield SettingRow("high" if index < _HIGH_TENSORS else "low", area, name, describe(x), describe(y))


def _random(a: list[RandomSite], b: list[RandomSite]) -> Iterator[SettingRow]:
    """Sites pair up by what stays when code is moved or edited; those alike pair up in the order of their lines."""
    kept = ("api file function code", "api function code", "api file function", "api function", "api code")
    for ours, theirs in pair_up(a, b, *(attrgetter(*fields.split()) for fields in kept)):
        counts = ours.count if ours else 0, theirs.count if theirs else 0
        if counts[0] != counts[1]:
            sites = [site for site in (ours, theirs) if site]
            places = " / ".join(dict.fromkeys(f"{site.file}:{site.line} in {site.function}" for site in sites))
            yield SettingRow("medium", "random", f"{sites[0].api} at {places}", *(count(n, "call") for n in counts))
