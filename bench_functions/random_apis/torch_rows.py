"""PyTorch's random APIs. Each reference draws from the right distribution, and is run for its shape and dtype."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.adapters import spelled
from bench_functions.api import Api, Arguments, Kind, Randomness, Table
from bench_functions.arguments import INPUT, Arg
from bench_functions.canonical import only
from bench_functions.constraints import all_of, mapped, non_negative, probabilities
from bench_functions.random_apis import choices, laws, layers
from bench_functions.random_apis.dropout import Dropout, mask_bytes
from bench_functions.random_apis.laws import Law, no_gradient, sampled


def sampler(reference: Callable[..., Any], law: Callable[..., Law], differentiable: bool = False, **facts: Any) -> Api:
    return Api(reference, Kind.RANDOM, randomness=sampled(law, differentiable), **facts)


def chooser(reference: Callable[..., Any], forward: Callable[..., str | None], **facts: Any) -> Api:
    return Api(reference, Kind.RANDOM, randomness=Randomness(forward, no_gradient), **facts)


def _fill(method: str, law: Callable[..., Law], **facts: Any) -> Api:
    """A method that overwrites its tensor."""

    def reference(x: Tensor, *args: Any, generator: None = None, **kwargs: Any) -> Tensor:
        return getattr(x, method)(*args, **{"from" if name == "from_" else name: v for name, v in kwargs.items()})

    return sampler(reference, law, mutates=True, **facts)


def _limits(*args: Any, **kwargs: Any) -> Law:
    """Of `randint`, whose lower limit may be left out."""
    numbers = [x for x in args if isinstance(x, int)]
    high = kwargs["high"] if "high" in kwargs else numbers.pop()
    return laws.whole_numbers(numbers[0] if numbers else kwargs.get("low", 0), high)


def _uniform_fill(*args: Any, **kwargs: Any) -> Law:
    given = Arguments(list(args), kwargs).get
    return laws.uniform(given(1, "from", "from_", default=0), given(2, "to", default=1))


def _random_fill(x: Tensor, *args: Any, **kwargs: Any) -> Law:
    given = Arguments(list(args), kwargs).get
    low, high = given(0, "from", "from_", default=0), given(1, "to")
    if len(args) == 1 and "to" not in kwargs:
        low, high = 0, low
    if high is None and x.is_floating_point():
        high = 2 / torch.finfo(x.dtype).eps + 1  # up to which the dtype holds every integer
    elif high is None:
        high = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
    return laws.whole_numbers(low, high)


def positive(argument: Arg) -> Callable[..., None]:
    def change(x: Tensor) -> Tensor:
        return x.abs().nan_to_num(1, 1).clamp(min=torch.finfo(x.dtype).tiny) if x.is_floating_point() else x.abs() + 1

    return mapped(argument, change)


def _bernoulli(input: Tensor, p: Any = None, **_: Any) -> Law:
    return laws.bernoulli(input if p is None else p)


def _by_channel(batched_rank: int) -> Dropout:
    return Dropout(mask_axes=lambda rank: 2 if rank == batched_rank else 1)


_FEATURES = Dropout(mask_axes=lambda _: 2)
_OFF_BY_DEFAULT = Arg(2, "training", "train", default=False)
_ALPHA = Dropout(training=_OFF_BY_DEFAULT, alpha=True)
DROPOUTS = {
    "dropout": Dropout(),
    "dropout1d": _by_channel(3),
    "dropout2d": _FEATURES,
    "dropout3d": _by_channel(5),
    "feature_dropout": _FEATURES,
    "alpha_dropout": _ALPHA,
    "feature_alpha_dropout": replace(_ALPHA, mask_axes=lambda _: 2),
}
_RRELU_TRAINING = Arg(3, "training", default=False)
_MULTINOMIAL = chooser(torch.multinomial, choices.multinomial(Arg(2, "replacement")), constrain=positive(INPUT))
_BERNOULLI = sampler(torch.bernoulli, _bernoulli, constrain=probabilities())

FILLS = {
    "normal_": _fill("normal_", lambda _, mean=0, std=1, **__: laws.normal(mean, std)),
    "uniform_": _fill("uniform_", _uniform_fill),
    "random_": _fill("random_", _random_fill),
    "exponential_": _fill("exponential_", lambda _, lambd=1, **__: laws.gamma(1, 1 / lambd)),
    "bernoulli_": _fill("bernoulli_", lambda _, p=0.5, **__: laws.bernoulli(p), constrain=probabilities(Arg(1, "p"))),
    "cauchy_": _fill("cauchy_", lambda _, median=0, sigma=1, **__: laws.cauchy(median, sigma)),
    "geometric_": _fill("geometric_", lambda _, p, **__: laws.geometric(p)),
    "log_normal_": _fill("log_normal_", lambda _, mean=1, std=2, **__: laws.log_normal(mean, std)),
}
FACTORIES = {
    **{name: sampler(getattr(torch, name), lambda *_, **__: laws.uniform()) for name in ("rand", "rand_like")},
    **{name: sampler(getattr(torch, name), lambda *_, **__: laws.normal()) for name in ("randn", "randn_like")},
    **{name: sampler(getattr(torch, name), _limits) for name in ("randint", "randint_like")},
    "randperm": chooser(torch.randperm, choices.permutation),
    "normal": sampler(
        spelled(torch.normal, "mean=0.0, std=1.0, size"),
        lambda mean=0.0, std=1.0, *_, **__: laws.normal(mean, std),
        constrain=non_negative(Arg(1, "std")),
    ),
    "bernoulli": _BERNOULLI,
    "multinomial": _MULTINOMIAL,
}


TABLE: Table = {
    **{f"Torch.{name}": row for name, row in FACTORIES.items()},
    **{f"Tensor.{name}": row for name, row in FILLS.items()},
    **{
        f"{prefix}.{name}{suffix}": tests.row(getattr(namespace, name + suffix), mutates=bool(suffix))
        for prefix, namespace in (("Torch", torch), ("VF", torch), ("Functional", functional))
        for name, tests in DROPOUTS.items()
        for suffix in ("", "_")
        if hasattr(namespace, name + suffix)
    },
    **{
        f"{prefix}.{name}": layers.rrelu(getattr(namespace, name), _RRELU_TRAINING, mutates=name.endswith("_"))
        for prefix, namespace in (("Torch", torch), ("Functional", functional))
        for name in ("rrelu", "rrelu_")
    },
    "Tensor.bernoulli": _BERNOULLI,
    "Tensor.multinomial": _MULTINOMIAL,
    "Torch.poisson": sampler(torch.poisson, lambda input, *_, **__: laws.poisson(input), constrain=non_negative()),
    "Torch.binomial": sampler(
        torch.binomial,
        lambda count, prob, *_, **__: laws.binomial(count, prob),
        constrain=all_of(mapped(Arg(0, "count"), lambda x: x.abs().round()), probabilities(Arg(1, "prob"))),
    ),
    "Torch.native_dropout": Dropout(training=lambda given: given.get(2, "train") is not False).row(
        torch.native_dropout, canonical=only(0)
    ),
    "Functional.gumbel_softmax": Api(
        functional.gumbel_softmax, Kind.RANDOM, randomness=choices.gumbel_softmax(Arg(4, "dim", default=-1))
    ),
    "Functional.multi_head_attention_forward": layers.MULTI_HEAD_ATTENTION,
    "NPU._npu_dropout": Dropout(training=lambda _: True).row(
        lambda x, p: (functional.dropout(x, p), x.new_zeros(mask_bytes(x.numel()), dtype=torch.uint8)),
        canonical=only(0),
    ),
    "NPU.npu_sim_exponential_": FILLS["exponential_"],
}
TABLE |= {f"Aten.{name}": TABLE[f"Torch.{name}"] for name in ("native_dropout", "rand", "randn", "randperm")}
TABLE["Aten.bernoulli"] = TABLE["Tensor.bernoulli"]
