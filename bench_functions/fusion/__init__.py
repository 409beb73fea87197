"""Fusion operators of MindSpore, torch_npu and MindSpeed."""

from bench_functions.api import Table
from bench_functions.fusion import attention_rows

MINDSPORE: Table = {**attention_rows.MINDSPORE}
PYTORCH: Table = {**attention_rows.PYTORCH}
