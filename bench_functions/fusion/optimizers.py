"""Fused Adam steps. Scalars reach a kernel as float32, which `1 - beta` magnifies, so they are rounded here too."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench_functions.adapters import spelled
from bench_functions.api import Arguments, Table
from bench_functions.arguments import Arg
from bench_functions.constraints import all_of, non_negative
from bench_functions.fusion.norms import fused

State = tuple[Tensor, ...]
optimizer = partial(fused, mutates=True, contiguous_only=True, updates=True)


def scalars(beside: Tensor, *values: Any) -> list[Tensor]:
    dtype = torch.promote_types(beside.dtype, torch.float32)
    return [torch.as_tensor(value, device=beside.device).float().to(dtype).reshape(()) for value in values]


def _moments(m: Tensor, v: Tensor, grad: Tensor, beta1: Tensor, beta2: Tensor) -> State:
    grad = grad.to(beta1.dtype)
    return beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad * grad


def _stored(state: Sequence[Tensor], *values: Tensor) -> State:
    return tuple(value.to(old.dtype) for old, value in zip(state, values, strict=True))


def adam(state: Sequence[Tensor], grad: Tensor, numbers: Sequence[Any], nesterov: bool | None) -> State:
    """`state` is the variable and both moments. The powers of beta are used as given."""
    power1, power2, lr, beta1, beta2, epsilon = scalars(grad, *numbers)
    m, v = _moments(state[1], state[2], grad, beta1, beta2)
    direction = beta1 * m + (1 - beta1) * grad if nesterov else m
    return _stored(state, state[0] - lr * (1 - power2).sqrt() / (1 - power1) * direction / (v.sqrt() + epsilon), m, v)


def adam_w(state: Sequence[Tensor], grad: Tensor, numbers: Sequence[Any], peak: Tensor | None, maximize: Any) -> State:
    """The powers of beta are advanced by one step first."""
    power1, power2, lr, decay, beta1, beta2, epsilon = scalars(grad, *numbers)
    m, v = _moments(state[1], state[2], -grad if maximize else grad, beta1, beta2)
    spread = ((v if peak is None else v.maximum(peak)) / (1 - power2 * beta2)).sqrt() + epsilon
    return _stored(state, state[0] * (1 - lr * decay) - lr * m / (1 - power1 * beta1) / spread, m, v)


def adam_weight_decay(
    var: Tensor, m: Tensor, v: Tensor, lr: Any, beta1: Any, beta2: Any, epsilon: Any, decay: Any, grad: Tensor, **_: Any
) -> State:
    """MindSpore's, which has no bias correction."""
    lr, beta1, beta2, epsilon, decay = scalars(var, lr, beta1, beta2, epsilon, decay)
    first, second = _moments(m, v, grad, beta1, beta2)
    return _stored((var, m, v), var - lr * (first / (second.sqrt() + epsilon) + decay * var), first, second)


def _apply_adam(*, out: Sequence[Tensor], grad: Tensor, use_nesterov: bool = False, **named: Any) -> State:
    names = ("beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon")
    return adam(out, grad, [named[name] for name in names], use_nesterov)


def _apply_adam_w(*, out: Sequence[Tensor], grad: Tensor, **named: Any) -> State:
    names = ("beta1_power", "beta2_power", "lr", "weight_decay", "beta1", "beta2", "epsilon")
    peak = named.get("max_grad_norm") if named.get("amsgrad") else None
    return adam_w(out, grad, [named[name] for name in names], peak, named.get("maximize"))


def _second_moment_not_negative(arguments: Arguments, _: torch.Generator) -> None:
    arguments.get(None, "out")[2].detach().abs_()


_ADAM = "beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad, use_locking: ignored, use_nesterov"
_ADAM_W = "beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon, grad, max_grad_norm, amsgrad, maximize"
TABLES: dict[str, Table] = {
    "pytorch": {
        "NPU.npu_apply_adam": optimizer(spelled(_apply_adam, _ADAM), constrain=_second_moment_not_negative),
        "NPU.npu_apply_adam_w": optimizer(
            spelled(_apply_adam_w, _ADAM_W),
            constrain=all_of(_second_moment_not_negative, non_negative(Arg(8, "max_grad_norm"))),
        ),
    }
}
