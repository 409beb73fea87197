"""What the names and values of training settings mean, across tools and frameworks."""

import re
from decimal import Decimal, InvalidOperation

from checker.analysis.snapshots import hidden

_OUTPUTS = "out|output|save|log|logging|tensorboard|tb|cache|work|results?|snapshot"
_BOOKKEEPING = re.compile(
    rf"(^|_)({_OUTPUTS})_(dir|path|file|folder)$|(^|_)(port(_range)?|addr|hostname|ifname|timeout)$"
    r"|(^|_)((node|local|global|machine)_rank|rank_id|(run|job|exp|experiment)_(name|id))$|(^|_)(wandb|rdzv)(_|$)"
    r"|^torchelastic|^ms_(node_id|role)$|^(ascend|torchinductor)_.*(_id|_dir|log_path)$"
)
_BOOKKEEPING_AS_TEXT = re.compile(rf"^({_OUTPUTS}|error)$|(^|_)host$")  # `output: 16` is a size, and no path
NUMERIC_SETTINGS = re.compile(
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


def meaning(text: str) -> tuple[object, ...]:
    """1e-4 is 0.0001, `True` is `true` and 1, and `[0.9, 0.95]` is `0.9,0.95`."""
    words = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0, "none": None, "null": None, "~": None}
    items: list[object] = []
    for item in re.split(r"[,\s]+", text.strip("[] ")):
        try:
            items.append(Decimal(item) if Decimal(item).is_finite() else item.lower())
        except InvalidOperation:
            items.append(words.get(item.lower(), item))
    return tuple(items)


def spelling(name: str) -> str:
    return name.lower().replace("-", "_")


def leaf(name: str) -> str:
    last = re.sub(r" #\d+$", "", spelling(name)).rpartition(".")[2]
    return _ALIASES.get(last, last)


def same_value(a: str, b: str) -> bool:
    """A text may be hidden under one name and shown under another."""
    return meaning(a) == meaning(b) or a == hidden(b) or b == hidden(a)


def is_bookkeeping(name: str, *values: str) -> bool:
    """Whether a setting only says where things go. `name` is spelt as `leaf` gives it."""
    if _BOOKKEEPING.search(name):
        return True
    are_text = all(isinstance(item, str) or item is None for value in values for item in meaning(value))
    return are_text and bool(_BOOKKEEPING_AS_TEXT.search(name))
