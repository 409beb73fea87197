"""Each row under all the names that dumps give it: as a function, a method, an operator, in place and on lists."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from bench_functions import constraints
from bench_functions.adapters import wrapped
from bench_functions.api import Api, Function, Kind, Table
from bench_functions.arguments import INPUT
from bench_functions.corrections import CORRECTED, corrected
from bench_functions.pytorch import (
    OPERATORS,
    TORCH,
    aten,
    batched,
    histograms,
    layers,
    linalg,
    namesakes,
    nn,
    recurrent,
)
from bench_functions.pytorch.on_npu import with_traits


def _bound(namespace: Any, rows: Table) -> Table:
    """The rows that a namespace has, with their in-place forms."""
    table = {}
    for name, row in rows.items():
        plain = row.derive(restore=None) if name in CORRECTED else row  # each spelling gets readings of its own
        if callable(function := getattr(namespace, name, None)):
            is_ready = function is row.reference or name in histograms.TABLE
            table[name] = row if is_ready else corrected(name, plain.derive(function))
        if function := getattr(namespace, f"{name}_", None):
            table[f"{name}_"] = corrected(name, plain.derive(function, mutates=True, autocast=False))
        if function := getattr(namespace, f"{name}_copy", None):
            table.setdefault(f"{name}_copy", row.derive(function))
    return table


def _operators() -> Table:
    rows = {f"__{name}__": TORCH["item"] for name in ("bool", "float", "index", "int", "len", "nonzero")}
    for operator, name in OPERATORS.items():
        row = rows[f"__{operator}__"] = TORCH[name].derive(restore=None if name == "matmul" else batched.align_operands)
        rows[f"__i{operator}__"] = row.derive(mutates=True)
        rows[f"__r{operator}__"] = row.derive(constrain=constraints.nonzero_divisor(INPUT) if row.steps else None)
    return rows


def _on_lists(method: Function) -> Function:
    """An argument that is no list is the same for every tensor."""

    def reference(*args: Any, **kwargs: Any) -> list[Any]:
        given = (*args, *kwargs.values())
        columns = (value if isinstance(value, (tuple, list)) else [value] * len(given[0]) for value in given)
        return [method(*row) for row in zip(*columns, strict=True)]

    return reference


def _foreach() -> Table:
    known = TORCH | {"copy": TORCH["copy_"], "zero": TORCH["zero_"]}
    rows = {}
    for name in [name for name in vars(torch) if name.startswith("_foreach_")]:
        method = name.removeprefix("_foreach_")
        if method.rstrip("_") in CORRECTED:
            rows[name] = wrapped(_METHODS[method], _on_lists)
        elif row := known.get(method.rstrip("_")):
            rows[name] = row.derive(getattr(torch, name), restore=None, canonical=None, mutates=name.endswith("_"))
    return rows


def _functions() -> Table:
    table = _bound(torch, TORCH) | _foreach() | layers.TABLE | recurrent.TABLE
    table["svd"] = linalg.with_fixed_signs(table["svd"])
    for space, rows in (("linalg", linalg.LINALG), ("fft", linalg.FFT), ("special", linalg.SPECIAL)):
        for name, row in rows.items():
            row = row.derive(path=f"torch.{space}.{name}")
            if name in ("eig", "eigh", "svd"):
                row = linalg.with_fixed_signs(row, transposed=name == "svd")
            table[f"{space}.{name}"] = row
            table.setdefault(name, row)
    for name in namesakes.NAMES:
        table[name] = table[name].derive(
            restore=partial(namesakes.readings, name, table[name], table[f"linalg.{name}"])
        )
    return table


def _as_array(tensor: torch.Tensor, force: bool = False) -> torch.Tensor:
    return torch.from_numpy(tensor.numpy(force=True))


def _moved(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return tensor.clone()


def _methods() -> Table:
    table = _bound(torch.Tensor, TORCH | _operators())
    # A replay copies every tensor to the device and back, whichever device the dump names.
    table |= dict.fromkeys(("cpu", "cuda", "npu"), Api(_moved, Kind.EXACT, path=_moved))
    return table | {"numpy": Api(lambda tensor, force=False: tensor.detach(), Kind.EXACT, path=_as_array)}


_METHODS = _methods()
_FUNCTIONS = _functions()
_BY_PREFIX = {
    "Torch": _FUNCTIONS,
    "Tensor": _METHODS,
    "Functional": _bound(functional, nn.TABLE) | nn.TABLE,
    "Aten": aten.table(_FUNCTIONS, _METHODS),
    "VF": {name: row for name, row in _FUNCTIONS.items() if name.startswith(("gru", "lstm", "rnn_"))},
}
TABLE = with_traits({f"{prefix}.{name}": row for prefix, rows in _BY_PREFIX.items() for name, row in rows.items()})
