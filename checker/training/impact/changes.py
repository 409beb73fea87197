"""How far two runs of one step lie apart, and whether that is more than noise and rounding explain."""

import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from checker.scoring.precision import precision_of
from checker.training.impact.runs import StepResult, Tensors

LEAST_TOLERANCE = 1e-4  # right float32 kernels change a gradient by 1e-7 to 1e-5
_ROUNDING_MARGIN = 2
_NOISE_MARGIN = 3  # one pair of plain runs is a rough measure of the noise
_SAFE_NORMS = (1e-15, 1e18)  # between them, float32 holds the squares
_VANISHING = 1e-5  # of a typical gradient


@dataclass
class Change:
    """Relative changes: of the loss, and of each parameter's gradient and update, by their norms."""

    loss: float
    gradients: dict[str, float] = field(default_factory=dict)
    updates: dict[str, float] = field(default_factory=dict)
    # The part of that which is the optimizer's own: where both runs gave it the same gradient, beyond one rounding.
    own_updates: dict[str, float] = field(default_factory=dict)

    @property
    def gradient(self) -> float:
        return max(self.gradients.values(), default=0.0)

    @property
    def update(self) -> float:
        return max(self.updates.values(), default=0.0)

    def beyond(self, noise: "Change", rounding: "Rounding | None") -> float:
        """The largest change that neither the step's noise nor rounding explains; 0 if there is none."""
        usual, own = rounding or (0.0, {})
        limits = [(self.loss, noise.loss, usual)]
        for name, change in self.gradients.items():
            limits.append((change, noise.gradients.get(name, 0.0), max(usual, own.get(name, 0.0))))
        for name, change in (self.own_updates if rounding else self.updates).items():
            limits.append((change, noise.updates.get(name, 0.0), usual))
        return max((change for change, noisy, allowed in limits if change > _NOISE_MARGIN * noisy + allowed), default=0)


class Rounding(NamedTuple):
    """The changes that count as rounding."""

    usual: float
    gradients: dict[str, float]  # of those that are more sensitive

    @classmethod
    def shown_by(cls, nudged: Change) -> "Rounding":
        """From what one rounding of every weight does to the step."""
        limits = {name: _ROUNDING_MARGIN * change for name, change in nudged.gradients.items() if change < math.inf}
        return cls(max(LEAST_TOLERANCE, statistics.median(limits.values() or [0.0])), limits)


def coarsest(dtypes: set[torch.dtype]) -> float:
    """8-bit results are quantised on purpose, and are scaled so that the error stays small."""
    return max((precision_of(dtype).eps for dtype in dtypes if dtype.itemsize > 1), default=0.0)


def measure(tested: StepResult, bench: StepResult, start: Tensors, tolerance: float) -> Change:
    """Relative to `bench`, which is the run with more on the bench. `start` has the weights before the step."""
    change = Change(_relative(tested.loss, bench.loss, _norm(bench.loss)))
    names = list({**bench.gradients, **tested.gradients})
    pairs = {name: _pair(tested.gradients.get(name), bench.gradients.get(name)) for name in names}
    sizes = {name: max(map(_norm, pair)) / math.sqrt(max(pair[0].numel(), 1)) for name, pair in pairs.items()}
    typical = statistics.median([size for size in sizes.values() if size] or [0.0])
    # The true gradient of a key's bias, or of a bias before a norm, is 0. All that a run gives for it is rounding.
    dtypes = tested.dtypes | bench.dtypes | {gradient.dtype for gradient, _ in pairs.values()}
    floor = typical * max(_VANISHING, coarsest(dtypes))
    vanishing = {name for name, size in sizes.items() if 0 < size < floor}
    for name, (ours, theirs) in pairs.items():
        scale = typical * math.sqrt(ours.numel()) if name in vanishing else _norm(theirs)
        change.gradients[name] = _relative(ours, theirs, scale)
    for name in {**bench.weights, **tested.weights}:
        ours, theirs = (run.weights.get(name, start[name]) for run in (tested, bench))
        moved = _norm(_wide(theirs) - _wide(start[name])) or _norm(_wide(ours) - _wide(start[name]))
        alike = ours
        if name in pairs and pairs[name][0].shape == ours.shape:
            # Adam divides a gradient by its size, and so makes a full step of one that is only rounding.
            gradient, right = map(_wide, pairs[name])
            distance = (gradient - right).abs()
            ours = ours.where((distance == 0) | ~(gradient.abs().maximum(right.abs()) < floor), theirs)
            alike = ours.where(distance <= tolerance / 2 * right.abs(), theirs)
        change.updates[name] = _relative(ours, theirs, moved)
        rounding = precision_of(ours.dtype).eps * _norm(theirs) / moved if moved else 0.0
        change.own_updates[name] = max(_relative(alike, theirs, moved) - rounding, 0.0)
    return change


def _pair(ours: torch.Tensor | None, theirs: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """A gradient that one run lacks is 0 there."""
    known = theirs if ours is None else ours
    assert known is not None
    return torch.zeros_like(known) if ours is None else ours, torch.zeros_like(known) if theirs is None else theirs


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _norm(tensor: torch.Tensor) -> float:
    """Of the finite elements."""
    if _SAFE_NORMS[0] < (norm := torch.linalg.vector_norm(_wide(tensor)).item()) < _SAFE_NORMS[1]:
        return norm
    return torch.linalg.vector_norm(tensor.abs().double().nan_to_num(0, 0, 0)).item()


def _relative(ours: torch.Tensor, theirs: torch.Tensor, scale: float) -> float:
    """Infinite where only one run has a NaN or an infinity. Against a result of 0, anything else is a change of 1."""
    if ours.shape != theirs.shape:
        return math.inf
    if torch.equal(ours, theirs):
        return 0.0
    difference = _wide(ours) - _wide(theirs)
    if not difference.sum().isfinite() and not torch.equal(ours.isfinite(), theirs.isfinite()):
        return math.inf
    distance = _norm(difference)
    return distance / (scale or distance) if distance else 0.0
