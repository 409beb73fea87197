"""Fusion operators of MindSpore, torch_npu and MindSpeed."""

from bench_functions.api import Table
from bench_functions.fusion import attention_rows, elementwise, experts, norms, optimizers

MINDSPORE: Table = attention_rows.MINDSPORE | elementwise.MINDSPORE | experts.MINDSPORE | norms.MINDSPORE
PYTORCH: Table = attention_rows.PYTORCH | elementwise.PYTORCH | experts.PYTORCH | norms.PYTORCH | optimizers.PYTORCH
