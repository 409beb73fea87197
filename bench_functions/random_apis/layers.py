"""Layers with noise inside: randomised ReLU, and multi-head attention with dropout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from bench_functions.api import Api, Arguments, Draw, Kind, Randomness
from bench_functions.arguments import INPUT, Arg, tensors
from bench_functions.random_apis import laws
from bench_functions.random_apis.significance import first_fault, resolution

_LOWER, _UPPER = Arg(1, "lower", default=1 / 8), Arg(2, "upper", default=1 / 3)


def _slopes(draw: Draw) -> str | None:
    x, y = INPUT(draw.arguments).detach(), draw.outputs[0].detach()
    if fault := first_fault((x >= torch.finfo(x.dtype).tiny) & (y != x), y, "positive elements are changed"):
        return fault
    usable = x.isfinite() & (x < -64 * torch.finfo(x.dtype).tiny)
    slopes = (y[usable].double() / x[usable]).to(y.dtype)
    fault = laws.departs(laws.uniform(_LOWER(draw.arguments), _UPPER(draw.arguments)), slopes)
    return fault and f"of the slopes, {fault}"


def _with_drawn_slopes(arguments: Arguments, y: Tensor) -> Tensor:
    x = INPUT(arguments)
    slopes = (y / x).detach()
    return x * slopes.where(x.abs() > 1e-3 * x.abs().nan_to_num(0, 0).mean(), torch.nan)  # NaN: not judged


def rrelu(reference: Callable[..., Tensor], training: Callable[[Arguments], Any], mutates: bool = False) -> Api:
    tests = Randomness(_slopes, laws.follows_noise(_with_drawn_slopes), training)
    return Api(reference, Kind.POINTWISE, randomness=tests, steps=True, mutates=mutates)


_RATE, _TRAINING = Arg(10, "dropout_p"), Arg(13, "training", default=True)
_DRAWS = 16
_STUDENT_LIMIT = 16  # with 15 degrees of freedom, passed with a probability of 8e-11
_LEAST_SLACK = 0.01  # for results that dropout hardly moves
_FEWEST_ELEMENTS = 256  # the measures of fewer are far from normally distributed
_MOST_NOISE = 4  # times the mean; beyond it the mean has cancelled, and has no scale


def _attention_results(given: Arguments, incoming: Sequence[Tensor | None], training: bool) -> list[Tensor | None]:
    """The outputs or, given their gradients, the gradients of the call's tensors."""
    leaves = given.tensors
    copies = {id(x): x.detach().float().requires_grad_(bool(incoming)) for x in leaves if x.is_floating_point()}
    call = given.with_tensors([copies.get(id(x), x) for x in leaves])
    _TRAINING.set(call, training)
    with torch.enable_grad():
        outputs = functional.multi_head_attention_forward(*call.args, **call.kwargs)
        if not incoming:
            return list(outputs)
        pairs = zip(outputs, incoming, strict=False)
        torch.stack([(y * g).sum() for y, g in pairs if y is not None and g is not None]).sum().backward()
    return [copies[id(x)].grad if id(x) in copies else None for x in leaves]


def _unlike_the_bench(given: Arguments, found: Sequence[Any], incoming: Sequence[Tensor | None] = ()) -> str | None:
    """Compares the scale and the noise of each result with those of the bench's own draws."""
    means = _attention_results(given, incoming, training=False)
    pairs = enumerate(zip(means, found, strict=False))
    judged = {at: mean for at, (mean, x) in pairs if mean is not None and x is not None and mean.isfinite().all()}

    def measures(results: Sequence[Any]) -> Tensor:
        rows = []
        for at, mean in judged.items():
            x, size = results[at].detach().float(), mean.norm() + 1e-30
            rows.append([float((x * mean).sum() / size**2), float((x - mean).norm() / size)])
        return torch.tensor(rows).reshape(-1, 2)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        draws = torch.stack([measures(_attention_results(given, incoming, training=True)) for _ in range(_DRAWS)])
    tested, usual = measures(found), draws.mean(0)
    slack = _LEAST_SLACK + 8 * max(resolution(found[at].dtype) for at in judged) if judged else 0.0
    off = ~((tested - usual).abs() <= _STUDENT_LIMIT * draws.std(0) + slack)
    for row, at in enumerate(judged):
        telling = found[at].numel() >= _FEWEST_ELEMENTS and usual[row, 1] < _MOST_NOISE
        if off[row].any() and (telling or not found[at].isfinite().all()):
            (scale, noise), (usual_scale, usual_noise) = tested[row].tolist(), usual[row].tolist()
            return (
                f"result {at} has the scale {scale:.3g} and the noise {noise:.3g}, "
                f"where this dropout gives {usual_scale:.3g} and {usual_noise:.3g}"
            )
    return None


def _open_first_key(arguments: Arguments, _: Generator) -> None:
    padding, mask = arguments.get(14, "key_padding_mask"), arguments.get(16, "attn_mask")
    if mask is not None and arguments.get(24, "is_causal"):
        mask.detach().fill_(-torch.inf if mask.is_floating_point() else True).triu_(1)
    for hiding in tensors([padding, mask]):
        hiding.detach()[..., :1] = 0


MULTI_HEAD_ATTENTION = Api(
    functional.multi_head_attention_forward,
    Kind.SUMMING,
    constrain=_open_first_key,
    autocast=True,
    randomness=Randomness(
        lambda draw: _unlike_the_bench(draw.arguments, draw.outputs),
        lambda draw: _unlike_the_bench(draw.arguments, draw.gradients, draw.grad_outputs),
        lambda arguments: bool(_TRAINING(arguments)) and 0 < _RATE(arguments) < 1,
    ),
)
