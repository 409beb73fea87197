"""PyTorch's APIs. `FACTS` and `NN_FACTS`, by bare name, are also what other frameworks' rows derive from."""

from dataclasses import replace

import torch
from torch.nn import functional

from bench_functions.api import Table
from bench_functions.pytorch.core import FACTS
from bench_functions.pytorch.nn import FACTS as NN_FACTS

TABLE: Table = {
    f"{prefix}.{name}": replace(row, reference=getattr(namespace, name))
    for prefix, namespace, facts in (
        ("Torch", torch, NN_FACTS | FACTS),
        ("Tensor", torch.Tensor, NN_FACTS | FACTS),
        ("Functional", functional, NN_FACTS),
    )
    for name, row in facts.items()
    if callable(getattr(namespace, name, None))
}
