"""Compares how far the two optimizers moved each parameter."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from checker.analysis.compare.comparer import GROWTH, tolerance_of
from checker.analysis.compare.distance import AGREE, Folders, distance, gap
from checker.analysis.compare.pairs import RecordPair, TensorPair
from checker.analysis.compare.parameters import Optimizer, Parameter, parameter_name
from checker.analysis.dataflow import values_key
from checker.analysis.timeline import Record, elements
from checker.dump.dtypes import EPSILONS
from checker.dump.model import TensorSpec
from checker.errors import InputError

# Frameworks add Adam's epsilon before or after the bias correction, which shows where gradients are small.
_TOLERANCE = 0.02
_ROUNDINGS = 1.5  # of a weight, within which a move is lost: the decay and the step are rounded in turn
_QUIET = 1e-4  # gradients that agree this well flip the sign of no step
_WIDESPREAD = 1 / 3  # of the parameters; so many do not differ by chance
_EXPLAINED = 0.3  # of a difference, the most that a cause may leave unexplained


class Move(NamedTuple):
    """Of one element, or of an extreme or the mean."""

    value: float
    target: float
    golden: float
    resolution: float


@dataclass(eq=False)
class Update:
    name: str
    record: Record  # the target's last write of it, or else its first use
    leaf: TensorPair  # the values afterwards
    target: Parameter | None
    golden: Parameter | None
    is_judged: bool = False
    difference: str = ""  # how the target's update differs; empty if it does not
    is_decay: bool = False
    ratio: float | None = None  # where it differs by a factor
    is_certain: bool = True  # else rounding noise in the gradient might have done it


def compare_updates(
    target: Optimizer, golden: Optimizer, comparisons: Sequence[RecordPair], folders: Folders, tolerance: float | None
) -> list[Update]:
    if not target.parameters or not golden.parameters:
        return []
    updates = _pair(target, golden, comparisons)
    both = [(update, update.target, update.golden) for update in updates if update.target and update.golden]
    errors = [_gradient_error(ours, theirs, folders) for _, ours, theirs in both]
    typical = median([error for error in errors if error is not None] or [0.0])
    for (update, ours, theirs), error in zip(both, errors, strict=True):
        noise = max(error or 0.0, typical)
        # Adam makes a full step of a gradient that is rounding noise, such as that of a bias before a norm.
        if noise <= AGREE and gap(ours.before, theirs.before) <= AGREE:
            moves, is_exact = _moves(ours, theirs, folders)
            _judge(update, moves, max(_TOLERANCE, tolerance or 0.0), noise, is_exact, tolerance is None)
            is_sound = _is_matrix(update) and (is_exact or noise <= _QUIET)
            update.is_certain = update.is_certain and (is_sound or (is_exact and error is not None))
    judged = [update for update in updates if update.is_judged]
    differing = [update for update in judged if update.difference]
    # Weight decay often spares biases and norms, so the matrices also count by themselves.
    is_widespread = any(
        sum(bool(update.difference) for update in group) > max(_WIDESPREAD * len(group), 1)
        for group in (judged, list(filter(_is_matrix, judged)))
    )
    if not is_widespread and not any(update.is_certain for update in differing):
        for update in differing:
            update.is_judged, update.difference = False, ""
    return updates


def _is_matrix(update: Update) -> bool:
    return update.leaf.target is not None and sum(size > 1 for size in update.leaf.target.shape) > 1


def _pair(target: Optimizer, golden: Optimizer, comparisons: Sequence[RecordPair]) -> list[Update]:
    """As the calls that took them were lined up, and then by their values."""
    ours, theirs = ({id(spec): each for each in side.parameters for spec in each.uses} for side in (target, golden))
    partners: dict[Parameter, Parameter] = {}
    lonely: list[tuple[RecordPair, TensorPair, Parameter]] = []
    for found in comparisons:
        for leaf in () if found.record.backward else found.inputs:
            left, right = ours.get(id(leaf.target)), theirs.get(id(leaf.golden))
            if left and right and elements(left.before) == elements(right.before):
                partners.setdefault(left, right)
            elif (either := left or right) and leaf.distance and not leaf.differs:
                lonely.append((found, leaf, either))
    taken = set(partners.values())
    for left in (each for each in target.parameters if each not in partners):
        near = [right for right in golden.parameters if right not in taken and _are_alike(left.before, right.before)]
        if len(near) == 1:
            partners[left] = near[0]
            taken.add(near[0])
    updates = [
        Update(
            left.name or right.name or _unnamed(left.before),
            left.writers[-1],
            TensorPair("update", left.after, right.after, "update"),
            left,
            right,
        )
        for left, right in partners.items()
    ]
    updates.sort(key=lambda update: update.record.position)
    return [*updates, *_left_alone(lonely, taken | set(partners), target, golden)]


def _left_alone(
    lonely: list[tuple[RecordPair, TensorPair, Parameter]], paired: set[Parameter], target: Optimizer, golden: Optimizer
) -> Iterable[Update]:
    """The parameters that one optimizer moved, and the other never wrote."""
    for found, leaf, parameter in lonely:
        is_ours = any(spec is leaf.target for spec in parameter.uses)
        idle, written = (leaf.golden, golden.written) if is_ours else (leaf.target, target.written)
        if parameter in paired or idle is None or values_key(parameter.before) == values_key(parameter.after):
            continue
        paired.add(parameter)
        if not any(_are_alike(idle, each.before) for each in written if each not in paired):
            name = parameter.name or _unnamed(parameter.before)
            if found.record.is_module and leaf.slot.startswith("parameters."):
                name = parameter_name(found.record.call, leaf.slot.partition(".")[2])
            moved, still = ("target", "golden dump") if is_ours else ("golden dump", "target")
            difference = f"is updated in the {moved} and never in the {still}: is it frozen, or not in the optimizer?"
            if is_ours:
                after = TensorPair("update", parameter.after, idle, "update")
                yield Update(name, parameter.writers[-1], after, parameter, None, True, difference)
            else:
                after = TensorPair("update", idle, parameter.after, "update")
                yield Update(name, found.record, after, None, parameter, True, difference)


def _unnamed(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def _are_alike(ours: TensorSpec, theirs: TensorSpec) -> bool:
    limit = max(tolerance_of(ours.dtype), tolerance_of(theirs.dtype))
    return elements(ours) == elements(theirs) and gap(ours, theirs) <= limit


def _gradient_error(ours: Parameter, theirs: Parameter, folders: Folders) -> float | None:
    found = ours.gradient and theirs.gradient and distance(ours.gradient, theirs.gradient, folders, False)
    return (found.error if found.metrics else found.worst) if found else None


def _moves(ours: Parameter, theirs: Parameter, folders: Folders) -> tuple[list[Move], bool]:
    """Also says whether they are those of elements."""
    specs = ours.before, ours.after, theirs.before, theirs.after
    rounding = _ROUNDINGS * max(EPSILONS.get(spec.dtype, 0.0) for spec in specs)

    def move(values: Sequence[float], least: float = 0.0) -> Move:
        size = max(least, *map(abs, values))
        return Move(values[0], values[1] - values[0], values[3] - values[2], rounding * size)

    if all(spec.data_name for spec in specs) and elements(ours.before):
        from checker.analysis.compare.tensors import sample_elements

        try:
            return [move(values) for values in sample_elements(specs, folders)], True
        except InputError:
            pass
    typical = (ours.before.norm or 0.0) / math.sqrt(elements(ours.before) or 1)
    columns = (([getattr(spec, name) for spec in specs], least) for name, least in _statistics(typical))
    return [move(values, least) for values, least in columns if None not in values], False


def _statistics(typical: float) -> Iterable[tuple[str, float]]:
    """A mean is rounded on the scale of its terms."""
    return ("min", 0.0), ("max", 0.0), ("mean", typical)


def _judge(update: Update, moves: list[Move], tolerance: float, noise: float, is_exact: bool, decay: bool) -> None:
    if any(math.isfinite(move.target) != math.isfinite(move.golden) for move in moves):
        update.is_judged, update.difference = True, "holds NaN or infinity after the update on one side only."
        return
    seen = [move for move in moves if max(abs(move.target), abs(move.golden)) > move.resolution]
    if len(seen) < (1 if is_exact else 2):
        return
    update.is_judged = True
    sizes = [max(abs(move.target), abs(move.golden)) for move in seen]
    blur = GROWTH * noise * (median(sizes) if is_exact else max(sizes))
    apart = [
        move
        for move, size in zip(seen, sizes, strict=True)
        if abs(move.target - move.golden) > move.resolution + tolerance * size + blur
    ]
    differs = 2 * len(apart) > len(seen)
    if (decay or differs) and (share := _decay(seen if is_exact else moves[:2], blur)):
        update.is_decay, update.is_certain = True, is_exact  # two extremes may fit by chance
        more = "more" if share < 0 else "less"
        update.difference = f"shrinks by {abs(share):.2g} of its values {more} than in the golden dump. "
        update.difference += "Look at the weight decay."
    elif differs:
        update.ratio = _ratio(apart)
        update.difference = _describe(apart, update.ratio)


def _decay(moves: list[Move], blur: float) -> float:
    """The share of the weights by which the updates differ, if that is all that they differ by; else 0."""
    moves = [move for move in moves if move.value]
    if len(moves) < 2 or len({move.value for move in moves}) < 2:
        return 0.0
    share = median((move.target - move.golden) / move.value for move in moves)
    fits = [
        abs(move.target - move.golden - share * move.value) <= _EXPLAINED * abs(share * move.value)
        and abs(share * move.value) > 2 * move.resolution + blur
        for move in moves
    ]
    ratios = sorted(move.target / move.golden for move in moves if move.golden)
    is_scaled = len(ratios) > 1 and math.isclose(ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4], rel_tol=1e-3)
    is_scaled = is_scaled and not math.isclose(median(ratios), 1, rel_tol=_TOLERANCE)
    return share if sum(fits) > 0.6 * len(fits) and not is_scaled else 0.0


def _ratio(moves: list[Move]) -> float | None:
    ratio = median([move.target / move.golden for move in moves if move.golden] or [1.0])
    fitting = sum(abs(move.target - ratio * move.golden) <= _EXPLAINED * abs(move.target) for move in moves)
    return ratio if 2 * fitting > len(moves) and not math.isclose(ratio, 1, rel_tol=_TOLERANCE) else None


def _describe(moves: list[Move], ratio: float | None) -> str:
    ours, theirs = (median(abs(move[side]) for move in moves) for side in (1, 2))
    sizes = f"typically by {ours:.3g} against {theirs:.3g}"
    if not ours or not theirs:
        return f"moved on one side only, {sizes}."
    if ratio is None:
        return f"moved in another way than in the golden dump, {sizes}. Look at the optimizer's kind and its state."
    if ratio < 0:
        return f"moved the opposite way to the golden dump's, {sizes}."
    look = "Look at the learning rate, Adam's bias correction and epsilon, the momentum, and gradient clipping."
    return f"moved {ratio:.3g} times as far as in the golden dump, {sizes}. {look}"
