"""Fusion operators of MindSpore, torch_npu and MindSpeed. Each module has its tables by framework."""

from bench_functions.api import Table
from bench_functions.fusion import attention_rows, elementwise, experts, norms, optimizers

_MODULES = (attention_rows, elementwise, experts, norms, optimizers)
TABLES: dict[str, Table] = {
    framework: {name: row for module in _MODULES for name, row in module.TABLES.get(framework, {}).items()}
    for framework in ("mindspore", "pytorch")
}
