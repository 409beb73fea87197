"""PyTorch's APIs. `FACTS` and `NN_FACTS`, by bare name, are also what other frameworks' rows derive from."""

from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

from bench_functions import constraints
from bench_functions.api import Api, Kind, Table
from bench_functions.arguments import INPUT
from bench_functions.pytorch import batched, core, indexing, layers, linalg, namesakes, nn, recurrent
from bench_functions.pytorch.rows import derive

FACTS = core.FACTS | indexing.FACTS | linalg.FACTS
NN_FACTS = nn.FACTS

OPERATORS = {
    **{name: name for name in ("abs", "add", "div", "eq", "ge", "gt", "le", "lt", "matmul", "mul", "ne", "neg")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "floordiv": "floor_divide",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "mod": "remainder",
    "pos": "positive",
    "pow": "pow",
    "rshift": "bitwise_right_shift",
    "sub": "sub",
    "truediv": "div",
}
# Operators that libraries call through `torch.ops.aten`, where they have the signature of the function.
_ATEN = """abs add addmm amax baddbmm bmm cat clamp clone convolution cos cumsum div embedding eq exp gather ge gt
    index_put index_put_ index_select le log lt masked_fill matmul mean mm mul native_layer_norm ne neg permute pow relu
    reshape rsqrt scatter_add select sigmoid sin sqrt squeeze stack sub sum t tanh transpose unsqueeze where"""


def _bound(namespace: Any, facts: Table) -> Table:
    """The rows that a namespace has, with their in-place forms."""
    table = {}
    for name, row in facts.items():
        if callable(function := getattr(namespace, name, None)):
            table[name] = row if function is row.reference else derive(row, reference=function)
        if function := getattr(namespace, f"{name}_", None):
            table[f"{name}_"] = derive(row, reference=function, mutates=True, autocast=False)
        if function := getattr(namespace, f"{name}_copy", None):
            table.setdefault(f"{name}_copy", derive(row, reference=function))
    return table


def _operators() -> Table:
    facts = {f"__{name}__": FACTS["item"] for name in ("bool", "float", "index", "int", "len", "nonzero")}
    for operator, name in OPERATORS.items():
        row = facts[f"__{operator}__"] = derive(
            FACTS[name], restore=None if name == "matmul" else batched.align_operands
        )
        facts[f"__i{operator}__"] = derive(row, mutates=True)
        facts[f"__r{operator}__"] = derive(row, constrain=constraints.nonzero_divisor(INPUT) if row.steps else None)
    return facts


def _foreach() -> Table:
    known = FACTS | {"copy": FACTS["copy_"], "zero": FACTS["zero_"]}
    facts = {}
    for name in vars(torch):
        if name.startswith("_foreach_") and (row := known.get(name[9:].rstrip("_"))):
            facts[name] = derive(row, restore=None, canonical=None, mutates=name.endswith("_"))
    return facts


def _functions() -> Table:
    table = _bound(torch, NN_FACTS | FACTS | _foreach()) | layers.FACTS | recurrent.FACTS
    table["svd"] = linalg.with_fixed_signs(table["svd"])
    for space, facts in (("linalg", linalg.LINALG), ("fft", linalg.FFT), ("special", linalg.SPECIAL)):
        for name, row in facts.items():
            row = derive(row, path=f"torch.{space}.{name}")
            if name in ("eig", "eigh", "svd"):
                row = linalg.with_fixed_signs(row, transposed=name == "svd")
            table[f"{space}.{name}"] = row
            table.setdefault(name, row)
    for name in namesakes.NAMES:
        table[name] = derive(
            table[name], restore=partial(namesakes.readings, name, table[name], table[f"linalg.{name}"])
        )
    return table


def _methods() -> Table:
    def as_array(tensor: torch.Tensor, force: bool = False) -> torch.Tensor:
        return torch.from_numpy(tensor.numpy(force=True))

    table = _bound(torch.Tensor, NN_FACTS | FACTS | _operators())

    def moved(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return tensor.clone()

    # A replay copies every tensor to the device and back, whichever device the dump names.
    table |= dict.fromkeys(("cpu", "cuda", "npu"), Api(moved, Kind.EXACT, path=moved))
    return table | {"numpy": Api(lambda tensor, force=False: tensor.detach(), Kind.EXACT, path=as_array)}


@cache
def table() -> Table:
    functions = _functions()
    groups = {
        "Torch": functions,
        "Tensor": _methods(),
        "Functional": _bound(functional, NN_FACTS) | {n: row for n, row in NN_FACTS.items() if row.restore},
        "Aten": {name: functions[name] for name in _ATEN.split()} | {"index": indexing.ATEN_INDEX},
        "VF": {name: row for name, row in functions.items() if name.startswith(("gru", "lstm", "rnn_"))},
    }
    return {f"{prefix}.{name}": row for prefix, rows in groups.items() for name, row in rows.items()}
