"""A seeded fault-injection suite: the kernels of `kernels.py`, and damage to their results.

A fault is scored only where it is material. Against float64, some element's error is at least 8 times what rounding
and the honest kernels explain in its row, or the RMS error is 4 times theirs (for float32, mostly 16 times more).
Truncation counts in half precision, from 512 different results that no honest kernel gives.
Labels follow from construction.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from bench_functions.api import Arguments
from bench_functions.catalogue import lookup
from benchmarks.accuracy import Tally
from benchmarks.corpus import print_table
from benchmarks.kernels import OPERATORS, Kernel, Operator
from checker.devices.autograd import TorchExecution
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Comparison
from checker.judge.trial import Trial

Tensor = torch.Tensor
Sample = tuple[str, Operator, Arguments, Tensor | None]  # a label, the call and its incoming gradient
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SMALL, MODEL_SIZED = ((37, 129), (5, 1000)), ((1024, 2048),)

# Each scales standard normal values.
DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "small": lambda x: x / 64,
    "offset": lambda x: x + 3,
    "heavy tails": lambda x: x * (x.abs() / 2).exp(),
    "uneven rows": lambda x: x * torch.logspace(-2, 0.5, x.shape[-2])[:, None] if x.dim() > 1 else x,
    "outlier channels": lambda x: x * (1 + 30 * (torch.arange(x.shape[-1]) % 50 == 7)),
}


def damaged(honest: Tensor, random: torch.Generator) -> dict[str, Tensor]:
    def changed(places: slice | int, change: Callable[[Tensor], Tensor | float]) -> Tensor:
        flat = honest.flatten().clone()
        flat[places] = change(flat[places])
        return flat.reshape(honest.shape)

    count = honest.numel()
    place = int(torch.randint(count, (), generator=random))
    width = honest.shape[-1] if honest.dim() else 1
    norms = honest.reshape(-1, width).double().norm(dim=1)
    quietest = int(norms.masked_fill(norms == 0, math.inf).argmin())
    narrower = torch.bfloat16 if honest.dtype == torch.float16 else torch.float16
    return {
        "one NaN": changed(place, lambda _: math.nan),
        "one element wrong": changed(place, lambda x: x * 1.5),
        "tail not written": changed(slice(-(count % 16 or 16), None), lambda _: 0.0),
        "first half zero": changed(slice(count // 2), lambda _: 0.0),
        "quietest row lost": changed(slice(quietest * width, (quietest + 1) * width), lambda _: 0.0),
        "stale piece": changed(slice(place // 2, place // 2 + 16), lambda x: honest.flatten().flip(0)[: len(x)]),
        "negated": -honest,
        "scaled": honest * (1 + 8 * torch.finfo(honest.dtype).eps * (16 if honest.dtype == torch.float32 else 1)),
        "narrower dtype inside": honest.to(narrower).to(honest.dtype),
        "saturated": honest.clamp(max=honest.abs().max().item() / 2),
    }


def truncated(unrounded: Tensor, dtype: torch.dtype) -> Tensor | None:
    """None where too few results are rounded for that to show."""
    nearest = unrounded.to(dtype)
    inexact = (nearest != unrounded) & (unrounded.abs() >= torch.finfo(dtype).tiny)
    if len(unrounded[inexact].unique()) < 512:
        return None
    return (nearest.view(torch.int16) - (nearest.abs() > unrounded.abs()).short()).view(dtype)


def is_material(faulty: Tensor, honest: list[Tensor], exact: Tensor, float32_margin: int) -> bool:
    info, margin = torch.finfo(faulty.dtype), float32_margin if faulty.dtype == torch.float32 else 1
    faulty, exact, *honest = (torch.atleast_1d(side).double() for side in (faulty, exact, *honest))
    error = (faulty - exact).abs().nan_to_num(math.inf)
    explained = torch.stack([(side - exact).abs() for side in honest]).amax(0)
    rounding = exact.abs().clamp_min(info.tiny) * info.eps
    in_row = torch.maximum(explained.amax(-1, True), exact.square().mean(-1, True).sqrt() * info.eps / 2)
    at_an_element = error > 8 * margin * rounding.maximum(in_row)
    return bool(at_an_element.any() or error.norm() > 4 * margin * torch.maximum(explained, rounding / 2).norm())


def _results(kernel: Kernel, trial: Trial, device: str, emulated: bool = True) -> list[Tensor]:
    """The output, then the gradients. Those of an emulated kernel are not yet rounded."""
    tensors = [x.to(device) for x in trial.arguments.tensors]
    arguments = trial.arguments.with_tensors([x.float() if emulated and x.is_floating_point() else x for x in tensors])
    if emulated:
        arguments.kwargs["half"] = next(x.dtype for x in tensors if x.is_floating_point())
    execution = TorchExecution(kernel, arguments, trial.wanted, False)
    return _judged(Outcome(execution.forward(), execution.backward(trial.slots)), trial)


def _judged(outcome: Outcome, trial: Trial) -> list[Tensor]:
    return [outcome.outputs[0], *(outcome.gradients[at] for at in trial.wanted)]


def synthetic(shapes: tuple[tuple[int, int], ...], seed: int = 0) -> Iterator[Sample]:
    random = torch.Generator().manual_seed(seed)
    for operator, dtype, shape in itertools.product(OPERATORS, DTYPES, shapes):
        names = list(DISTRIBUTIONS)
        for name in names if shape in SMALL else [names[int(torch.randint(len(names), (), generator=random))]]:

            def make(*size: int, tame: bool = False, name: str = name, dtype: torch.dtype = dtype) -> Tensor:
                spread = DISTRIBUTIONS["normal" if tame and name in ("heavy tails", "outlier channels") else name]
                return spread(torch.randn(size, generator=random)).to(dtype)

            arguments = operator.arguments(make, *shape)
            result = lookup("pytorch", operator.name).reference(*arguments.args, **arguments.kwargs)
            incoming = make(*result.shape) if result.dim() else torch.tensor(1024.0, dtype=dtype)
            yield f"{operator.name} {dtype} {shape} {name}", operator, arguments, incoming


def pretrained() -> Iterator[Sample]:
    from benchmarks.pretrained import real_calls

    operators = {operator.name: operator for operator in OPERATORS}
    for (number, (name, arguments, incoming)), dtype in itertools.product(enumerate(real_calls()), DTYPES):
        cast = arguments.with_tensors([x.to(dtype) if x.is_floating_point() else x for x in arguments.tensors])
        yield f"{name}.{number} {dtype}", operators[name], cast, incoming.to(dtype)


def _inject_into(sample: Sample, tally: Tally, random: torch.Generator, device: str) -> None:
    label, operator, arguments, incoming = sample
    places = range(len(arguments.tensors))
    wanted = [at for at in places if operator.backward and arguments.tensors[at].is_floating_point()]
    trial = Trial("pytorch", operator.name, lookup("pytorch", operator.name), arguments, 0, (), places, wanted)
    trial = replace(trial, slots=[incoming])
    bench, dtype = Bench(trial), incoming.dtype
    comparison, exact = Comparison(bench, "budget"), _judged(bench.exact, trial)

    def run(kernels: dict[str, Kernel]) -> dict[str, list[Tensor]]:
        return {name: _results(kernel, trial, device) for name, kernel in kernels.items()}

    honest, wrong = run(operator.honest), run(operator.wrong)
    if device != "cpu":
        honest[f"{device} kernel"] = _results(trial.api.reference, trial, device, emulated=False)
    first = next(iter(honest.values()))

    def score(name: str, result: Tensor, at: int, faulty: bool) -> None:
        if at:
            gradients = [result if place == wanted[at - 1] else None for place in places]
            seen = comparison.observe_backward(Outcome([first[0].to(dtype)], gradients), [wanted[at - 1]])
        else:
            seen = comparison.observe_forward(Outcome([result]))
        words = "; ".join(score.message for score in seen.mismatches) or seen.message
        tally.add(f"{label}, result {at}, {name}: {words}", faulty, seen.status)

    for at, unrounded in enumerate(first):
        variants = {name: results[at].to(dtype) for name, results in honest.items()}
        for name, result in variants.items():
            score(name, result, at, False)
        explained = [*variants.values(), _judged(bench.control, trial)[at].to(dtype)]
        if operator.name == "Functional.cross_entropy" and not at:  # a float32 logsumexp is no finer than its logits
            explained.append(exact[at] + arguments.tensors[0].abs().max().item() * 2.0**-24)
        faults = damaged(unrounded.to(dtype), random) | {name: found[at].to(dtype) for name, found in wrong.items()}
        for name, faulty in faults.items():
            if is_material(faulty, explained, exact[at], operator.float32_margin):
                score(name, faulty, at, True)
        faulty = truncated(unrounded, dtype) if dtype.itemsize == 2 else None
        if faulty is not None and all((faulty != result).float().mean() > 0.1 for result in variants.values()):
            score("truncation", faulty, at, True)


def inject(samples: Iterable[Sample], seed: int = 0, device: str = "cpu") -> Tally:
    """On an accelerator its own kernels are scored too, as correct ones."""
    tally, random = Tally(), torch.Generator().manual_seed(seed)
    for sample in samples:
        _inject_into(sample, tally, random, device)
    return tally


def main() -> None:
    sets = {
        "small": lambda seed: synthetic(SMALL, seed),
        "model-sized": lambda seed: synthetic(MODEL_SIZED, seed),
        "pretrained": lambda _: pretrained(),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=sets, default=list(sets))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    tallies = {name: inject(sets[name](args.seed), args.seed, args.device) for name in args.sets}
    rows = [[f"injected faults, {name}", *tally.cells()] for name, tally in tallies.items()]
    print_table(["Set", "Caught", "False alarms"], rows)
    for tally in tallies.values():
        print(*(f"missed: {name}" for name in tally.missed), sep="\n")
        print(*(f"false alarm: {name}" for name in tally.false_alarms), sep="\n")


if __name__ == "__main__":
    main()
