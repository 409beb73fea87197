"""PyTorch measurements on an accelerator, where launching kernels costs more than running them.

Tensors of one shape are stacked and measured together, and the step's results leave in one transfer that nobody waits
for. Shards are measured where they lie, and their statistics are combined across ranks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from checker.frameworks.base import Framework
from checker.frameworks.pytorch import has_values, local
from checker.training.monitor.config import Config
from checker.training.monitor.measurements import Figures, Key, Measurements, Reader, StepRows

STACK_ELEMENTS = 1 << 26  # bounds the extra device memory
_COPIED_ELEMENTS = 1 << 23  # a larger tensor is worth its own kernels
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Item = tuple[Key, torch.Tensor]


def is_batched(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


class Batches(Measurements):
    def __init__(self, framework: Framework, config: Config) -> None:
        super().__init__(framework, config)
        self._copies: list[Item] = []
        self._copied = 0
        self._blocks: list[tuple[Sequence[Key], torch.Tensor, Reader]] = []  # a matrix has a row for each key
        self._arrival: Any = None

    def add(self, key: Key, tensor: torch.Tensor) -> None:
        tensor = _plain(tensor)
        if not is_batched(tensor) or tensor.dtype not in _FLOATS or not has_values(tensor):
            super().add(key, tensor)
        elif tensor.numel() > _COPIED_ELEMENTS:
            self._measure([(key, tensor)])
        else:
            self._copies.append((key, tensor.clone()))
            self._copied += tensor.numel()
            if self._copied > STACK_ELEMENTS:
                self._measure_copies()

    def add_all(self, items: Iterable[tuple[Key, Any]]) -> None:
        present = [(key, _plain(tensor)) for key, tensor in items if tensor is not None]
        if all(is_batched(tensor) and tensor.dtype in _FLOATS for _, tensor in present):
            self._measure(present)
        else:
            super().add_all(present)

    def add_shards(self, items: list[tuple[Key, Any]], groups: Sequence[Any], device: torch.device) -> None:
        """Every rank of the `groups` calls this with the same keys; one that holds nothing of a tensor gives None."""
        rows: dict[Key, torch.Tensor] = {}
        for keys, block in self._stacks((key, _plain(tensor)) for key, tensor in items if tensor is not None):
            rows.update(zip(keys, block.to(device, torch.float32), strict=True))
        nothing = torch.zeros(7, device=device, dtype=torch.float32)
        nothing[:2].fill_(-math.inf)
        block = torch.stack([rows.get(key, nothing) for key, _ in items])
        block[:, 3].square_()
        extremes, sums = block[:, :2].clone(), block[:, 2:].clone()
        for group in groups:
            torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
            torch.distributed.all_reduce(sums, group=group)
        sums[:, 1].sqrt_()
        self._blocks.append(([key for key, _ in items], torch.cat([extremes, sums], 1), _read))

    def add_vector(self, key: Key, vector: torch.Tensor, read: Reader) -> None:
        self._blocks.append(([key], vector[None], read))

    def start_transfer(self) -> None:
        self._measure_copies()
        if not self._blocks:
            return
        device = max((block.device for _, block, _ in self._blocks), key=lambda one: one.type != "cpu")
        joined = torch.cat([block.to(device).view(-1) for _, block, _ in self._blocks])
        self._host = joined.to("cpu", non_blocking=True)
        self.is_asynchronous = is_batched(joined)
        if not joined.is_cpu:
            self._arrival = torch.get_device_module(device).current_stream(device).record_event()

    def _fetch(self) -> StepRows:
        if self._arrival is not None:
            self._arrival.synchronize()
        rows, numbers = super()._fetch(), iter(self._host.tolist() if self._blocks else ())
        for keys, block, read in self._blocks:
            width = block.shape[1]
            rows += [(key, read(list(itertools.islice(numbers, width)))) for key in keys]
        return rows

    def _measure_copies(self) -> None:
        copies, self._copies, self._copied = self._copies, [], 0
        self._measure(copies)

    def _measure(self, items: Iterable[Item]) -> None:
        self._blocks += [(keys, block, _read) for keys, block in self._stacks(items)]

    def _stacks(self, items: Iterable[Item]) -> Iterator[tuple[Sequence[Key], torch.Tensor]]:
        alike = defaultdict(list)
        for key, tensor in items:
            alike[tensor.shape, tensor.dtype, tensor.device].append((key, tensor))
        for (shape, dtype, _), members in alike.items():
            if shape.numel() and dtype in _FLOATS:
                height = max(1, STACK_ELEMENTS // shape.numel())
                for start in range(0, len(members), height):
                    keys, tensors = zip(*members[start : start + height], strict=True)
                    stack = torch.stack(tensors) if len(tensors) > 1 else tensors[0]
                    yield keys, self._statistics(stack.reshape(len(keys), -1))

    def _statistics(self, rows: torch.Tensor) -> torch.Tensor:
        """For each row: -min, max, sum, norm, NaN count, zero count, length."""
        wide = torch.promote_types(rows.dtype, torch.float32)
        low, high = torch.aminmax(rows, dim=1)
        total = rows.sum(1, dtype=wide)
        nans = zeros = length = torch.full_like(total, rows.shape[1])  # what is not asked for is never shown
        if "nans" in self.config.ops:
            nans = rows.isnan().sum(1, dtype=wide)
        if "zeros" in self.config.ops:
            zeros = length - torch.linalg.vector_norm(torch.hardshrink(rows, self.config.eps), 0, dim=1, dtype=wide)
        norm = torch.linalg.vector_norm(rows, dim=1, dtype=wide)
        return torch.stack([-low.to(wide), high.to(wide), total, norm, nans, zeros, length], 1)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = local(tensor)
    return tensor.to_dense() if tensor.is_sparse else tensor


def _read(row: Sequence[float]) -> Figures:
    low, high, total, norm, nans, zeros, length = row
    if not length:
        return {}
    if math.isnan(norm):  # collectives and some kernels drop NaN from their extremes
        low = high = math.nan
    return {"min": -low, "max": high, "mean": total / length, "norm": norm, "zeros": zeros / length, "nans": int(nans)}
