import csv

import numpy as np
import pytest
import torch
from torch import nn


def table(folder, kind):
    """Rows by (name, step, micro step)."""
    with (folder / f"{kind}.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    keyed = {
        (row["name"], int(row["step"]), int(row["micro_step"]) if row["micro_step"] else None): row for row in rows
    }
    assert len(keyed) == len(rows)
    return keyed


def check(row, tensor):
    values = np.asarray(tensor.detach().double().cpu() if torch.is_tensor(tensor) else tensor.asnumpy(), np.float64)
    expected = [values.min(), values.max(), values.mean(), np.linalg.norm(values), np.mean(abs(values) <= 1e-8)]
    measured = [float(row[op]) for op in ("min", "max", "mean", "norm", "zeros")]
    assert measured == pytest.approx(expected, rel=1e-4, abs=1e-5 * np.nanmax(abs(values)), nan_ok=True), row
    assert int(row["nans"]) == np.isnan(values).sum(), row


def network():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True))
    return nn.Sequential(first, nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1))


def batch(*identity):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(hash(identity) % 2**32))
