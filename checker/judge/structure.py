"""The `structure` probe: a synthesised call again, on inputs that are shaped as those of real training are."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from bench_functions.api import Kind
from bench_functions.traits import Trait, has_trait
from checker.dump.model import TensorSpec, tensor_specs
from checker.inputs.structure import fill_of, padding_first, with_infinities, with_masked_row, with_odd_rows
from checker.judge.bench import Bench
from checker.judge.replay import Variation
from checker.judge.trial import Trial
from checker.plan.case import Case
from checker.scoring.precision import is_inexact

_INFINITIES = "with infinities beside its NaN"


def structures(case: Case, trial: Trial, thorough: bool) -> Iterator[Variation]:
    """`thorough` is for a kernel that is worth more launches."""
    dumped, kind = tensor_specs((case.call.args, case.call.kwargs)), trial.api.kind
    if any(spec.data_name for spec in dumped):
        return
    specs = {at: dumped[origin] for at, origin in enumerate(trial.origins) if origin is not None}
    by_rows = kind is Kind.ROWWISE or has_trait(trial.name, Trait.NORMALISES)
    if not by_rows and kind is not Kind.SUMMING:  # where elements mix, an infinity only makes more NaN
        yield from _infinities(trial, specs)
    affordable = (case.is_small or thorough) if by_rows else (case.is_small and thorough)
    if not affordable or kind in (Kind.EXACT, Kind.RANKING):
        return
    if mask := _mask(trial):
        at, fill = mask
        if at not in specs or not _is_causal(specs[at], fill):
            yield _left_padded(trial, at, fill)
    # A softmax does not scale by a row's size, and a large product costs too much for what it may show.
    elif (case.is_small if kind is Kind.SUMMING else by_rows) and not has_trait(trial.name, Trait.EXPONENTIAL):
        yield from _odd_rows(trial)


def masked_rows(trial: Trial) -> Iterator[Variation]:
    """With a finite fill such a row has a defined result. But many models take care to have none."""
    if has_trait(trial.name, Trait.NORMALISES) and (mask := _mask(trial)):
        at, fill = mask
        if not isinstance(fill, bool) and math.isfinite(fill):
            tensors = _replaced(trial, at, with_masked_row(trial.arguments.tensors[at], fill))
            varied = replace(trial, arguments=trial.arguments.with_tensors(tensors))
            yield Variation(varied, "values", "with a row that is masked throughout")


def is_defined(variation: Variation, bench: Bench, plain: Bench) -> bool:
    """Not if a result that was finite no longer is, as when a zero row is divided by its norm."""
    if variation.description == _INFINITIES:
        return True
    # In float16 an epsilon may round to 0, which is then what the call says.
    outcomes = [bench.first, bench.native] if torch.float16 in bench.named_dtypes else [bench.first]
    before = plain.first.outputs + plain.first.gradients
    return not any(
        is_inexact(now) and is_inexact(then) and _finite(now) < _finite(then)
        for outcome in filter(None, outcomes)
        for now, then in zip(outcome.outputs + outcome.gradients, before, strict=False)
    )


def _finite(x: torch.Tensor) -> int:
    return int((x.float() if x.itemsize == 1 else x).isfinite().sum())  # torch cannot ask this of float8


def _infinities(trial: Trial, specs: dict[int, TensorSpec]) -> Iterator[Variation]:
    """Gradients at such values are a matter of convention."""
    at = next((at for at, spec in specs.items() if math.isnan(spec.max or 0)), None)
    if at is not None and (varied := with_infinities(trial.arguments.tensors[at])) is not None:
        forward = replace(trial, wanted=()).with_values(_replaced(trial, at, varied), trial.slots)
        yield Variation(forward, "structure", _INFINITIES)


def _odd_rows(trial: Trial) -> Iterator[Variation]:
    """The gradient at a row of zeros is a matter of convention, unless the operator is known to be smooth."""
    at = next((at for at, x in enumerate(trial.arguments.tensors) if x.is_floating_point()), None)
    if at is not None and (varied := with_odd_rows(trial.arguments.tensors[at])) is not None:
        trial = trial if has_trait(trial.name, Trait.NORMALISES) else replace(trial, wanted=())
        odd = trial.with_values(_replaced(trial, at, varied), trial.slots)
        yield Variation(odd, "structure", "with a zero row, a quiet row and an outlier channel")


def _left_padded(trial: Trial, at: int, fill: float) -> Variation:
    """The gradient of masked scores moves with them, so that nothing but their place has changed."""
    mask = trial.arguments.tensors[at]
    order = padding_first(mask, fill)
    slots = [g.gather(-1, order) if g is not None and g.shape == mask.shape else g for g in trial.slots]
    padded = trial.with_values(_replaced(trial, at, mask.gather(-1, order)), slots)
    return Variation(padded, "structure", "with left padding")


def _replaced(trial: Trial, at: int, tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor if place == at else x for place, x in enumerate(trial.arguments.tensors)]


def _mask(trial: Trial) -> tuple[int, float] | None:
    """The place of the first tensor that masks, and the value in it that hides an element."""
    for at, x in enumerate(trial.arguments.tensors):
        if x.dtype == torch.bool and x.dim() > 1 and has_trait(trial.name, Trait.NORMALISES) and x.any() != x.all():
            return at, not has_trait(trial.name, Trait.MASK_KEEPS)
        if (fill := fill_of(x)) is not None:
            return at, fill
    return None


def _is_causal(spec: TensorSpec, fill: float) -> bool:
    """The Mean of a square mask tells how much of it is masked. If that is the triangle, there is no padding."""
    rows, width = (1, *spec.shape)[-2:]
    if rows != width or spec.mean is None or isinstance(fill, bool) or not math.isfinite(fill):
        return False
    return math.isclose(spec.mean / fill, (width - 1) / (2 * width), rel_tol=0.01)
