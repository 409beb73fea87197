"""Keeps a mask's fill, such as -1e9, from setting the scale on which the other elements are judged."""

from dataclasses import replace

import torch

from bench_functions.api import Kind
from checker.dump.masks import MASK_LEVEL, is_masked
from checker.scoring.evidence import Expectation
from checker.scoring.precision import precision_of


def filled(tensor: torch.Tensor) -> torch.Tensor | None:
    """Where a tensor is masked; None if it holds no mask."""
    if not (tensor.is_floating_point() and tensor.dtype.itemsize > 1 and tensor.numel() > 1):
        return None
    return tensor <= MASK_LEVEL if is_masked(*(bound.item() for bound in torch.aminmax(tensor))) else None


def without_fill(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (fill := filled(tensor)) is None else tensor.masked_fill(fill, 0)


def set_fill_aside(tested: torch.Tensor, expected: Expectation, roundings: float) -> tuple[torch.Tensor, Expectation]:
    """Both sides with 0 wherever an operand's mask has passed through, and is right within so many roundings."""
    if expected.kind is Kind.POINTWISE or (fill := filled(expected.bench)) is None:
        return tested, expected
    if all(filled(operand) is None for operand in expected.operands):
        return tested, expected
    precision = precision_of(tested.dtype)
    fill &= torch.isclose(tested.to(expected.bench.dtype), expected.bench, roundings * precision.slack * precision.eps)

    def cleared(side: torch.Tensor | None) -> torch.Tensor | None:
        return None if side is None else side.masked_fill(fill, 0)

    return tested.masked_fill(fill, 0), replace(
        expected,
        bench=expected.bench.masked_fill(fill, 0),
        control=cleared(expected.control),
        sensitivity=cleared(expected.sensitivity),
        hidden_terms=cleared(expected.hidden_terms),
        before=cleared(expected.before),
    )
