"""MindSpore's optimizer kernels. Each reference gives the new state, in the order of `written.OPTIMIZER_KERNELS`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from bench_functions.api import Api, Arguments, Function, Reading, Recorded, Table, Unsupported
from bench_functions.arguments import Arg, store, widened
from bench_functions.canonical import only
from bench_functions.constraints import all_of, non_negative
from bench_functions.fusion.optimizers import State, adam, adam_weight_decay, optimizer, scalars
from bench_functions.guesses import Guess
from bench_functions.primitives.attributes import guessed
from bench_functions.written import OPTIMIZER_KERNELS

_MOMENTS_LOST = "the dump lacks the moments before this step, so the variable is judged against those after it"
_NUDGE, _LEAST_NUDGE = 1e-4, 1e-30  # to measure a slope in float64
_LEAST_SLOPE = 1e-3  # below it, the old moment has no part in the new one


def _adam(var: Tensor, m: Tensor, v: Tensor, *args: Any, use_nesterov: bool = False, **_: Any) -> State:
    return adam((var, m, v), args[-1], args[:-1], use_nesterov)


def _amsgrad(var: Tensor, m: Tensor, v: Tensor, peak: Tensor, *args: Any, **_: Any) -> State:
    power1, power2, lr, beta1, beta2, epsilon = scalars(var, *args[:-1])
    grad = args[-1]
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad * grad
    peak = peak.maximum(v)
    return var - lr * (1 - power2).sqrt() / (1 - power1) * m / (peak.sqrt() + epsilon), m, v, peak


def _adamax(var: Tensor, m: Tensor, v: Tensor, *args: Any) -> State:
    power1, lr, beta1, beta2, epsilon = scalars(var, *args[:-1])
    grad = args[-1]
    m, v = beta1 * m + (1 - beta1) * grad, (beta2 * v).maximum(grad.abs())
    return var - lr / (1 - power1) * m / (v + epsilon), m, v


def _adadelta(var: Tensor, squares: Tensor, steps: Tensor, lr: Any, rho: Any, epsilon: Any, grad: Tensor) -> State:
    lr, rho, epsilon = scalars(var, lr, rho, epsilon)
    squares = rho * squares + (1 - rho) * grad * grad
    step = (steps + epsilon).sqrt() * grad / (squares + epsilon).sqrt()
    return var - lr * step, squares, rho * steps + (1 - rho) * step * step


def _adagrad(
    var: Tensor, squares: Tensor, lr: Any, grad: Tensor, update_slots: bool = True, epsilon: float = 0.0
) -> State:
    lr, floor = scalars(var, lr, epsilon)
    squares = squares + grad * grad if update_slots else squares
    return var - lr * grad / (squares.sqrt() + floor), squares


def _proximal_adagrad(var: Tensor, squares: Tensor, lr: Any, l1: Any, l2: Any, grad: Tensor, **_: Any) -> State:
    """Each element's own rate also scales the penalties, as in the FOBOS paper."""
    lr, l1, l2 = scalars(var, lr, l1, l2)
    squares = squares + grad * grad
    rate = lr / squares.sqrt()
    moved = var - rate * grad
    return moved.sign() * (moved.abs() - rate * l1).clamp(min=0) / (1 + rate * l2), squares


def _ftrl(var: Tensor, squares: Tensor, linear: Tensor, grad: Tensor, *numbers: Any, **_: Any) -> State:
    lr, l1, l2, power = scalars(var, *numbers)
    grown = squares + grad * grad
    linear = linear + grad - (grown**-power - squares**-power) / lr * var
    return (linear.clamp(-l1, l1) - linear) / (grown**-power / lr + 2 * l2), grown, linear


def _rms_prop(var: Tensor, squares: Tensor, velocity: Tensor, lr: Any, grad: Tensor, *numbers: Any, **_: Any) -> State:
    lr, decay, momentum, epsilon = scalars(var, lr, *numbers)
    squares = decay * squares + (1 - decay) * grad * grad
    velocity = momentum * velocity + lr * grad / (squares + epsilon).sqrt()
    return var - velocity, squares, velocity


def _centered_rms_prop(
    var: Tensor, mean: Tensor, squares: Tensor, velocity: Tensor, grad: Tensor, *numbers: Any, **_: Any
) -> State:
    lr, decay, momentum, epsilon = scalars(var, *numbers)
    mean, squares = decay * mean + (1 - decay) * grad, decay * squares + (1 - decay) * grad * grad
    velocity = momentum * velocity + lr * grad / (squares - mean * mean + epsilon).sqrt()
    return var - velocity, mean, squares, velocity


def _gradient_descent(var: Tensor, lr: Any, grad: Tensor) -> State:
    return (var - scalars(var, lr)[0] * grad,)


def _momentum(var: Tensor, velocity: Tensor, lr: Any, grad: Tensor, momentum: Any, **attributes: Any) -> State:
    lr, momentum = scalars(var, lr, momentum)
    velocity = velocity * momentum + grad
    return var - lr * (grad + velocity * momentum if attributes.get("use_nesterov") else velocity), velocity


def _sgd(
    var: Tensor, grad: Tensor, lr: Tensor, velocity: Tensor, momentum: Tensor, first: Tensor, **attributes: Any
) -> State:
    """Without momentum the velocity stays as it is, and so does the mark of the first step."""
    grad = grad + attributes.get("weight_decay", 0.0) * var
    moved = grad.where(first > 0, velocity * momentum + grad * (1 - attributes.get("dampening", 0.0)))
    step = grad + moved * momentum if attributes.get("nesterov") else moved
    return (
        var - lr * step.where(momentum > 0, grad),
        moved.where(momentum > 0, velocity),
        first.masked_fill((momentum > 0) & (first > 0), 0),
    )


def _outputs_may_be_unwritten(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
    """msprobe records what these kernels return. A dump that has their attributes has their state instead."""
    if "use_locking" in arguments.kwargs:
        return [Reading(arguments)]
    return [Reading(arguments, "the outputs are taken to be the updated state", Guess(telling=True))]


def _variance_not_negative(arguments: Arguments, _: torch.Generator) -> None:
    mean, squares = arguments.args[1:3]
    store(squares, squares.abs() + 2 * mean * mean)


def _row(reference: Function, *squares: int, **facts: Any) -> Api:
    """`squares` are the places of the arguments that hold sums of squares."""
    facts.setdefault("constrain", all_of(*(non_negative(Arg(at)) for at in squares)))
    return optimizer(reference, **facts)


def _with_lost_moments(name: str, row: Api) -> Api:
    """A kernel dump of a first step has the moments only as they were afterwards, and None in their places.

    They are worked back from that, so that the variable's update can still be judged.
    """
    places = list(OPTIMIZER_KERNELS[f"Primitive.{name}"])

    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> Iterator[Reading]:
        lost = {output: at for output, at in enumerate(places) if arguments.get(at, default=...) is None}
        if not lost:
            yield from row.readings(arguments, recorded)
            return
        if any(output.values is None for output in recorded):
            raise Unsupported("the dump holds the optimizer's moments only as they were after the call")
        judged = only(*(output for output in range(len(places)) if output not in lost))
        for reading in row.readings(arguments, recorded):
            earlier = _worked_back(row.reference, reading.arguments, recorded, lost)
            note = "; ".join(filter(None, (_MOMENTS_LOST, reading.note)))
            yield replace(reading, arguments=earlier, note=note, api=row.derive(canonical=judged))

    return row.derive(restore=restore)


def _worked_back(step: Function, call: Arguments, after: Sequence[Recorded], lost: dict[int, int]) -> Arguments:
    """`lost` has the argument's place for each output. Every new moment is piecewise linear in the old one."""
    args = [widened(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in call.args]
    targets = {output: widened(cast(Tensor, after[output].values)) for output in lost}
    for output, at in lost.items():
        args[at] = targets[output]
    for output, at in [*lost.items()] * 2:  # again, in case the first move crossed a bend
        old = args[at]
        nudge = (old.abs() + targets[output].abs()) * _NUDGE + _LEAST_NUDGE
        new = step(*args, **call.kwargs)[output]
        slope = (step(*args[:at], old + nudge, *args[at + 1 :], **call.kwargs)[output] - new) / nudge
        args[at] = old + ((targets[output] - new) / slope).where(slope > _LEAST_SLOPE, 0)
    earlier = list(call.args)
    for output, at in lost.items():
        earlier[at] = args[at].to(after[output].dtype)
    return Arguments(earlier, call.kwargs)


_UNWRITTEN: dict[str, Any] = {"restore": _outputs_may_be_unwritten}

_ROWS: Table = {
    "Adam": guessed(_row(_adam, 2, **_UNWRITTEN), "use_nesterov", False, True, telling=True),
    "AdamWeightDecay": _row(adam_weight_decay, 2, **_UNWRITTEN),
    "ApplyAdaMax": _row(_adamax, 2),
    "ApplyAdadelta": _row(_adadelta, 1, 2),
    "ApplyAdagrad": guessed(_row(_adagrad, 1), "update_slots", True, False, complete=True),
    "ApplyAdagradV2": guessed(_row(_adagrad, 1), "epsilon", 1e-10, 1e-6),
    "ApplyAdamWithAmsgradV2": _row(_amsgrad, 2, 3),
    "ApplyCenteredRMSProp": _row(_centered_rms_prop, constrain=_variance_not_negative, **_UNWRITTEN),
    "ApplyFtrl": _row(_ftrl, 1, updates=False),  # it computes the variable anew
    "ApplyGradientDescent": _row(_gradient_descent),
    "ApplyMomentum": guessed(_row(_momentum), "use_nesterov", False, True, complete=True),
    "ApplyProximalAdagrad": _row(_proximal_adagrad, 1),
    "ApplyRMSProp": _row(_rms_prop, 1, **_UNWRITTEN),
    "SGD": guessed(_row(_sgd), "nesterov", False, True, telling=True),
}
TABLE: Table = {name: _with_lost_moments(name, row) for name, row in _ROWS.items()}
