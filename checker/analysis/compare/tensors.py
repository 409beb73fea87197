"""Compares two tensor files."""

import math
from pathlib import Path

import torch

from bench_functions.arguments import widened
from checker.dump.masks import MASK_LEVEL
from checker.dump.model import TensorSpec
from checker.inputs.files import load_tensor
from checker.scoring.blocks import as_matrix, blocks
from checker.scoring.metrics import Tally
from checker.scoring.precision import precision_of


def compare_files(
    target: TensorSpec, golden: TensorSpec, folders: tuple[Path, Path], masked: bool
) -> tuple[float, float, float, tuple[float, ...], str]:
    """The fields of a `Distance`."""
    ours, theirs = as_matrix(load_tensor(folders[0], target)), as_matrix(load_tensor(folders[1], golden))
    tally = Tally(precision_of(torch.float64))
    largest, unmatched, within = 0.0, 0, [0, 0]
    for block in blocks(theirs):
        left, right = widened(ours[block]), widened(theirs[block])
        if masked and not left.is_complex() and not right.is_complex():
            hidden = (left <= MASK_LEVEL) & (right <= MASK_LEVEL)
            left, right = left.masked_fill(hidden, 0), right.masked_fill(hidden, 0)
        difference = tally.add(left, right)
        largest = max(largest, difference.magnitude.max().item())
        wrong = 0 if difference.unmatched is None else int(difference.unmatched.sum())
        unmatched += wrong
        for index, share in enumerate((0.001, 0.005)):
            within[index] += int((difference.error <= share * difference.magnitude).sum()) - wrong
    metrics = tally.metrics()
    euclidean, norm = math.sqrt(tally.error_squares), math.sqrt(max(tally.bench_squares, tally.tested_squares))
    ratios = (number / tally.count for number in within)
    columns = (metrics.cosine, euclidean, metrics.max_abs_error, metrics.max_relative_error, *ratios)
    if unmatched:
        return math.inf, math.inf, 0.0, columns, f"NaN or infinity on one side only, in {unmatched:,} elements"
    if not euclidean:
        return 0.0, 0.0, 0.0, columns, ""
    peak = metrics.max_abs_error / max(largest, metrics.max_abs_error)
    return euclidean / norm, peak, norm / math.sqrt(tally.count), columns, ""
