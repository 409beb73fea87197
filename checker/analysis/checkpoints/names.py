"""What parameter names mean across wrappers, frameworks and Megatron's generations."""

import re

# Wrappers and containers, then Megatron's legacy and Transformer Engine names, then MindSpore's.
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
        (r"^((module|model|state_dict|model_state(_dict)?|net|network|_?backbone)\.)+", ""),
        (r"^language_model\.encoder\.", "decoder."),
        (r"^language_model\.(?=embedding\.|output_layer\.)", ""),
        (r"^word_embeddings_for_head\.", "output_layer."),
        (r"\.self_attention\.query_key_value\.", ".self_attention.linear_qkv."),
        (r"\.self_attention\.dense\.", ".self_attention.linear_proj."),
        (r"\.dense_h_to_4h\.", ".linear_fc1."),
        (r"\.dense_4h_to_h\.", ".linear_fc2."),
        (r"\.mlp\.local_experts\.", ".mlp.experts.local_experts."),
        (r"\.(input_norm\.|self_attention\.linear_qkv\.layer_norm_)", ".input_layernorm."),
        (r"\.(post_attention_(layer)?norm\.|mlp\.linear_fc1\.layer_norm_)", ".pre_mlp_layernorm."),
        (r"\.final_norm\.", ".final_layernorm."),
        (r"(?<![^.])(gamma|embedding_table)$", "weight"),
        (r"(?<![^.])beta$", "bias"),
        (r"(?<![^.])moving_mean$", "running_mean"),
        (r"(?<![^.])moving_variance$", "running_var"),
    )
]
_TRAINING_STATE = re.compile(
    r"(optimizers?|optimizer_state\w*|optim|(lr_)?schedulers?|\w*rng_states?|callbacks|moment[12]|moments|adam_[mv])\."
    r"|(\w*rng_state|global_step|learning_rate|beta[12]_power|momentum|epoch_num|step_num|loss_scale)$"
    r"|.*\._extra_state"
)


def plain_name(name: str) -> str:
    for pattern, plain in _SPELLINGS:
        name = pattern.sub(plain, name)
    return name


def is_training_state(name: str) -> bool:
    """Optimizer, scheduler and generator state, and Transformer Engine's serialised bookkeeping."""
    return bool(_TRAINING_STATE.match(name))
