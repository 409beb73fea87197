"""MindSpore's random APIs. `mint` follows torch; the samplers of `ops` take a seed, and sizes may be tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.api import Api, Arguments, Draw, Kind, Randomness, Table
from bench_functions.arguments import INPUT, Arg, packed, plain
from bench_functions.canonical import only
from bench_functions.constraints import all_of, non_negative, probabilities, rewrite
from bench_functions.random_apis import choices, laws, layers, torch_rows
from bench_functions.random_apis.laws import Law
from bench_functions.random_apis.torch_rows import DROPOUTS, FACTORIES, FILLS, chooser, positive, sampler


def _shape(*size: Any) -> tuple[int, ...]:
    return packed(plain(size))


def _laplace(shape: Any, mean: Any = 0.0, lambda_param: Any = 1.0, seed: Any = None) -> Tensor:
    return (torch.rand(_shape(shape)) / torch.rand(_shape(shape))).log() * lambda_param + mean


def _uniform(shape: Any, minval: Tensor, maxval: Tensor, seed: Any = None, dtype: Any = torch.float32) -> Tensor:
    values = torch.rand(_shape(shape), dtype=torch.float64) * (maxval - minval) + minval
    return (values if dtype.is_floating_point else values.floor()).to(dtype)


def _uniform_law(shape: Any, minval: Tensor, maxval: Tensor, *_: Any, **__: Any) -> Law:
    return (laws.uniform if minval.is_floating_point() else laws.whole_numbers)(minval, maxval)


def _above_minimum(arguments: Arguments, _: torch.Generator) -> None:
    low, high = arguments.get(1, "minval"), arguments.get(2, "maxval")
    high.detach().copy_(high.where(high > low.max(), low.max() + 1))


def _per_parameter(shape: Any, parameter: Tensor) -> Tensor:
    return parameter.double().expand(*_shape(shape), *parameter.shape)


def _gamma(alpha: Tensor) -> Tensor:
    return torch.distributions.Gamma(alpha.double(), 1.0).sample()


def _choice_with_mask(input_x: Tensor, count: int = 256, seed: Any = None) -> tuple[Tensor, Tensor]:
    found = input_x.nonzero()[torch.randperm(int(input_x.sum()))[:count]]
    return functional.pad(found, (0, 0, 0, count - len(found))).int(), torch.arange(count) < len(found)


def _candidates(weights_of: Callable[[int], Tensor]) -> Api:
    """A candidate sampler; `weights_of` gives the classes' weights."""
    count, classes = Arg(2, "num_sampled", default=5), Arg(4, "range_max", default=5)
    unique = Arg(3, "unique", default=True)

    def reference(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        given = Arguments(list(args), kwargs)
        labels, weights = given.get(0, "true_classes"), weights_of(classes(given))
        drawn = weights.multinomial(count(given), not unique(given))
        expected = (weights / weights.sum() * count(given)).float()
        return drawn.to(labels.dtype), expected[labels.cpu().long()], expected[drawn]

    def forward(draw: Draw) -> str | None:
        given = draw.arguments
        slack = 1.0 if unique(given) else 1e-6  # a set comes in any order, so only its members are tested
        return choices.unfair_choice(weights_of(classes(given)), draw.outputs[0], not unique(given), slack)

    in_range = rewrite(Arg(0, "true_classes"), lambda x, given, _: x.abs() % classes(given))
    return chooser(reference, forward, constrain=in_range, canonical=only(0))


def _ops_dropout(name: str) -> Api:
    return DROPOUTS[name].row(
        lambda input, p=0.5, training=True, seed=None: getattr(functional, name)(input, p, training)
    )


_SIZES = non_negative(Arg(0, "shape"))
_OPS_MULTINOMIAL = chooser(
    lambda input, num_samples, replacement=True, seed=None: input.float().multinomial(num_samples, replacement).int(),
    choices.multinomial(Arg(2, "replacement", default=True)),
    constrain=positive(INPUT),
)
_OPS_BERNOULLI = sampler(
    lambda input, p=0.5, seed=None: (torch.rand(input.shape, device=input.device) < p).to(input.dtype),
    lambda input, p=0.5, seed=None: laws.bernoulli(p),
    constrain=probabilities(Arg(1, "p")),
)
_OPS: Table = {
    **{name: _ops_dropout(name) for name in ("dropout", "dropout1d", "dropout2d", "dropout3d")},
    "bernoulli": _OPS_BERNOULLI,
    "multinomial": _OPS_MULTINOMIAL,
    "rand": FACTORIES["rand"].derive(lambda *size, dtype=None, seed=None: torch.rand(_shape(*size), dtype=dtype)),
    "randn": FACTORIES["randn"].derive(lambda *size, dtype=None, seed=None: torch.randn(_shape(*size), dtype=dtype)),
    "rand_like": FACTORIES["rand"].derive(lambda input, seed=None, dtype=None: torch.rand_like(input, dtype=dtype)),
    "randn_like": FACTORIES["randn"].derive(
        lambda input, seed=None, dtype=None: torch.randn_like(input, dtype=dtype or torch.float32),
    ),
    "standard_normal": FACTORIES["randn"].derive(lambda shape, seed=None: torch.randn(_shape(shape)), constrain=_SIZES),
    "standard_laplace": sampler(
        lambda shape, seed=None: _laplace(shape), lambda *_, **__: laws.laplace(), constrain=_SIZES
    ),
    "randint": sampler(
        lambda low, high, size, seed=None, dtype=None: torch.randint(low, high, size, dtype=dtype),
        lambda low, high, *_, **__: laws.whole_numbers(low, high),
    ),
    "randint_like": sampler(
        lambda input, low, high, seed=None, dtype=None: torch.randint_like(input, low, high, dtype=dtype),
        lambda input, low, high, *_, **__: laws.whole_numbers(low, high),
    ),
    "randperm": chooser(
        lambda n, seed=0, offset=0, dtype=torch.int64: torch.randperm(int(n)).to(dtype), choices.permutation
    ),
    "shuffle": Api(
        lambda x, seed=None: x[torch.randperm(len(x))] if x.dim() else x,
        Kind.RANDOM,
        randomness=Randomness(choices.shuffled_rows),
    ),
    "normal": sampler(
        lambda shape, mean, stddev, seed=None: torch.randn(_shape(shape)) * stddev + mean,
        lambda shape, mean, stddev, seed=None: laws.normal(mean, stddev),
        differentiable=True,
    ),
    "laplace": sampler(
        _laplace, lambda shape, mean, lambda_param, seed=None: laws.laplace(mean, lambda_param), differentiable=True
    ),
    "uniform": sampler(_uniform, _uniform_law, differentiable=True, constrain=_above_minimum),
    "gamma": sampler(
        lambda shape, alpha, beta, seed=None: (_gamma(alpha + beta.new_zeros(_shape(shape)) * beta) / beta).float(),
        lambda shape, alpha, beta, seed=None: laws.gamma(alpha, 1 / laws.real(beta)),
        constrain=all_of(positive(Arg(1, "alpha")), positive(Arg(2, "beta"))),
    ),
    "random_gamma": sampler(
        lambda shape, alpha, seed=None: _gamma(_per_parameter(shape, alpha)).to(alpha.dtype),
        lambda shape, alpha, seed=None: laws.gamma(alpha),
        constrain=all_of(_SIZES, positive(Arg(1, "alpha"))),
        data_shaped=True,
    ),
    "random_poisson": sampler(
        lambda shape, rate, seed=None, dtype=torch.float32: torch.poisson(_per_parameter(shape, rate)).to(dtype),
        lambda shape, rate, *_, **__: laws.poisson(rate),
        constrain=all_of(_SIZES, non_negative(Arg(1, "rate"))),
        data_shaped=True,
    ),
    "random_categorical": chooser(
        lambda logits, num_sample, seed=0, dtype=torch.int64: (
            logits.double().softmax(-1).multinomial(num_sample, True).to(dtype)
        ),
        choices.multinomial(Arg(None, default=True), logits=True),
    ),
    "multinomial_with_replacement": chooser(
        lambda x, seed, offset, numsamples, replacement=False: x.float().multinomial(numsamples, replacement),
        choices.multinomial(Arg(4, "replacement")),
        constrain=positive(INPUT),
    ),
    "choice_with_mask": chooser(_choice_with_mask, choices.chosen_from_mask),
    "uniform_candidate_sampler": _candidates(torch.ones),
    "log_uniform_candidate_sampler": _candidates(lambda classes: torch.arange(1, classes + 2).double().log().diff()),
    "rrelu": layers.rrelu(
        lambda input, lower=1 / 8, upper=1 / 3: functional.rrelu(input, lower, upper, True), lambda _: True
    ),
    "gumbel_softmax": Api(
        lambda logits, tau=1.0, hard=False, dim=-1: functional.gumbel_softmax(logits, tau, hard, dim=dim),
        Kind.RANDOM,
        randomness=choices.gumbel_softmax(Arg(3, "dim", default=-1)),
    ),
}

TABLE: Table = {
    **{f"Functional.{name}": row for name, row in _OPS.items()},
    **{f"Mint.{name}": row for name, row in FACTORIES.items()},
    **{f"Tensor.{name}": FILLS[name] for name in ("normal_", "uniform_", "random_", "exponential_", "bernoulli_")},
    **{f"MintFunctional.{name}": torch_rows.TABLE[f"Functional.{name}"] for name in ("dropout", "dropout2d")},
    # Where older versions had them.
    "Mint.dropout": torch_rows.TABLE["Functional.dropout"],
    "MintFunctional.normal": FACTORIES["normal"],
    "Tensor.bernoulli": FACTORIES["bernoulli"],
    "Tensor.uniform": FILLS["uniform_"].derive(
        lambda x, *args, **kwargs: FILLS["uniform_"].reference(x.clone(), *args, **kwargs)
    ),
    "Tensor.multinomial": _OPS_MULTINOMIAL,
}
