"""Runs the bench of a large call block by block, and scores a huge one so too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from checker.judge.bench import Bench, Change, Outcome, unchanged
from checker.judge.comparison import Comparison
from checker.judge.cuts import BLOCK_ELEMENTS, Axis, Cut, find_cut, largest_tensor, part_of
from checker.judge.trial import Trial
from checker.records import Score
from checker.scoring.evidence import Expectation
from checker.scoring.score import score_in_blocks

_FEWEST_BLOCKS = 4  # with fewer, joining them costs more than they save


def comparison_for(trial: Trial, standard: str, control_is_device: bool, is_huge: bool) -> Comparison:
    """Runs the bench."""
    cut = find_cut(trial) if largest_tensor(trial) >= _FEWEST_BLOCKS * BLOCK_ELEMENTS else None
    if cut and is_huge:
        return BlockwiseComparison(BlockwiseBench(trial, cut, joins=False), standard, control_is_device)
    return Comparison(BlockwiseBench(trial, cut, joins=True) if cut else Bench(trial), standard, control_is_device)


class BlockwiseBench(Bench):
    """Never holds a large input at a raised precision, nor the reference's intermediate tensors.

    Unless it `joins` them, the results that are cut have no values, only their shape and dtype.
    """

    def __init__(self, trial: Trial, cut: Cut, joins: bool) -> None:
        self.cut, self.joins = cut, joins
        super().__init__(trial)
        if not joins:  # it may have run one block only
            self.seconds *= len(cut.blocks) / self._blocks_run

    def block_trial(self, block: slice, wanted: Sequence[int]) -> Trial:
        trial = self.cut.of_trial(self.trial, block)
        return replace(trial, api=trial.api.derive(self.cut.summand), wanted=wanted)

    def _run(self, precision: torch.dtype | None, wanted: Sequence[int], change: Change = unchanged) -> Outcome:
        cut, blocks = self.cut, self.cut.blocks
        if self.joins and precision is None:  # nothing is widened, and a control must round as the whole call does
            return super()._run(precision, wanted, change)
        axes, summed = [*cut.output_axes, *cut.axes], [at for at in wanted if cut.axes[at] is None]
        if not (self.joins or summed or None in cut.output_axes):
            blocks = blocks[:1]
        self._blocks_run = len(blocks)
        shared = {
            at: self._raised(at, x, precision, change) for at, x in enumerate(self.tensors) if cut.axes[at] is None
        }
        totals: list[Any] = []
        for block in blocks:
            trial = self.block_trial(block, wanted if self.joins or not totals else summed)
            tensors = [
                shared[at] if at in shared else self._raised(at, x, precision, change)
                for at, x in enumerate(trial.arguments.tensors)
            ]
            outcome = self._execute(trial, tensors, trial.wanted, precision, change)
            parts = outcome.outputs + outcome.gradients
            if not totals:
                dtypes = [None if part is None else part.dtype for part in parts]
                totals = [self._room_for(part, axis) for part, axis in zip(parts, axes, strict=False)]
            for total, part, axis in zip(totals, parts, axes, strict=False):
                if part is not None and axis is None:
                    total.add_(part)
                elif part is not None and self.joins:
                    part_of(total, axis, block).copy_(part)
        results = [total if total is None else total.to(dtype) for total, dtype in zip(totals, dtypes, strict=True)]
        return Outcome(results[: len(cut.output_axes)], results[len(cut.output_axes) :])

    def _room_for(self, part: torch.Tensor | None, axis: Axis) -> torch.Tensor | None:
        if part is None:
            return None
        if axis is None:
            return torch.zeros(part.shape, dtype=torch.promote_types(part.dtype, torch.float32))
        shape = (*part.shape[:axis], self.cut.length, *part.shape[axis + 1 :])
        return torch.empty(shape, dtype=part.dtype, device="cpu" if self.joins else "meta")


class BlockwiseComparison(Comparison):
    """Each block of a result that is cut is judged as a call of its own would be. The others are judged whole."""

    bench: BlockwiseBench

    def _measure_output(self, at: int, tested: torch.Tensor) -> Score:
        if (axis := self.bench.cut.output_axes[at]) is None:
            return super()._measure_output(at, tested)
        looks = self._by_block((), lambda block: block.output_looks(at))
        return score_in_blocks(at, tested, axis, looks, self.standard)

    def _measure_gradient(self, index: int, at: int, tested: torch.Tensor) -> Score:
        if (axis := self.bench.cut.axes[at]) is None:
            return super()._measure_gradient(index, at, tested)
        looks = self._by_block([at], lambda block: block.gradient_looks(at))
        return score_in_blocks(index, tested, axis, looks, self.standard)

    def distance_of_gradient(self, at: int, tested: torch.Tensor) -> float:
        metrics = self._measure_gradient(0, at, tested).metrics
        assert metrics is not None
        return metrics.rms_error

    def _by_block(
        self, wanted: Sequence[int], looks: Callable[[Comparison], Iterator[Expectation]]
    ) -> Iterator[tuple[slice, Iterator[Expectation]]]:
        for block in self.bench.cut.blocks:
            yield block, looks(self.on(Bench(self.bench.block_trial(block, wanted))))
