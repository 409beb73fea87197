"""AdamW that counts its own steps, and the two kernels of torch's GradScaler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.api import Kind, Table
from bench_functions.arguments import INPUT, Arg, at_least_single
from bench_functions.ascend.rows import near, of_mindspeed, open_row, signed_row, unjudged
from bench_functions.fusion.optimizers import adam_w, scalars

_POWER_ERROR = 2.0**-23


def counted_adam_w(
    var: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    step: Any,
    peak: Tensor | None = None,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0,
    eps: float = 1e-8,
    amsgrad: bool = False,
    maximize: bool = False,
) -> tuple[Any, ...]:
    """`step` counts this one too. Gives the variable, both moments and the second one's peak.

    The kernel has the powers of beta in float32. In the first steps `1 - power` magnifies their error.
    """
    betas = scalars(var.double(), beta1, beta2)
    numbers = *(beta ** (float(step) - 1) for beta in betas), lr, weight_decay, beta1, beta2, eps
    new, m, second = adam_w(
        (var, m, v), grad.to(at_least_single(var).dtype), numbers, peak if amsgrad else None, maximize
    )
    reach = (new - var).abs() * sum(_POWER_ERROR / (1 - beta ** float(step)) for beta in betas)
    return near(new, reach), m, second, peak.maximum(second).to(peak.dtype) if amsgrad and peak is not None else peak


def ema_adam_w(
    grad: Tensor,
    var: Tensor,
    m: Tensor,
    v: Tensor,
    average: Tensor,
    step: Tensor,
    lr: float = 1e-3,
    ema_decay: float = 0.9999,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    mode: int = 1,
    bias_correction: bool = True,
    weight_decay: float = 0,
) -> tuple[Any, ...]:
    """Mode 0 adds the decay to the gradient, as Adam does."""
    grad, decay = (grad, weight_decay) if mode else (grad + weight_decay * var, 0)
    count = step if bias_correction else torch.inf
    new, m, v, _ = counted_adam_w(var, grad, m, v, count, None, lr, beta1, beta2, decay, eps)
    (kept,) = scalars(var, ema_decay)
    return new, m, v, (kept * average + (1 - kept) * new.usual).to(average.dtype)


def valid_state(_: Generator, v: Tensor, step: Any, peak: Tensor | None = None, **__: Any) -> None:
    for tensor in (v, peak, step):
        if isinstance(tensor, Tensor):
            tensor.abs_()


def unscale(gradients: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> tuple[Any, ...]:
    """After an overflow the gradients are thrown away, and torch_npu may leave them as they are."""
    overflows = not all(gradient.isfinite().all() for gradient in gradients)
    unscaled = [(at_least_single(gradient) * inv_scale.reshape(())).to(gradient.dtype) for gradient in gradients]
    return (list(map(unjudged, unscaled)), torch.ones_like(found_inf)) if overflows else (unscaled, found_inf)


def update_scale(
    scale: Tensor, tracker: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> tuple[Tensor, Tensor]:
    if found_inf:
        return scale * backoff, torch.zeros_like(tracker)
    if tracker + 1 != interval:
        return scale, tracker + 1
    grown = scale * growth
    return grown if grown.float().isfinite() else scale, torch.zeros_like(tracker)


TABLE: Table = {
    "Torch._amp_foreach_non_finite_check_and_unscale_": open_row(
        unscale, "self as gradients, found_inf, inv_scale", Kind.POINTWISE, mutates=True
    ),
    "Torch._amp_update_scale_": signed_row(
        update_scale,
        "input as scale, growth_tracker as tracker, found_inf, scale_growth_factor as growth, "
        "scale_backoff_factor as backoff, growth_interval as interval",
        Kind.POINTWISE,
        mutates=True,
        stored_in=(INPUT,),
    ),
    **of_mindspeed(
        "npu_apply_fused_adamw_v2",
        "npu_apply_fused_adamw_v2",
        open_row(
            counted_adam_w,
            "param as var, grad, exp_avg as m, exp_avg_sq as v, max_exp_avg_sq as peak, state_step as step, lr, beta1, "
            "beta2, weight_decay, eps, amsgrad, maximize",
            Kind.ROWWISE,
            valid_state,
            mutates=True,
            updates=True,
        ),
    ),
    **of_mindspeed(
        "npu_apply_fused_ema_adamw",
        "npu_apply_fused_ema_adamw",
        open_row(
            ema_adam_w,
            "grad, var, m, v, s as average, step, lr, ema_decay, beta1, beta2, eps, mode, bias_correction, "
            "weight_decay",
            Kind.ROWWISE,
            valid_state,
            mutates=True,
            stored_in=(Arg(1, "var"), Arg(2, "m"), Arg(3, "v"), Arg(4, "s")),
            updates=True,
        ),
    ),
}
