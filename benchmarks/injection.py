"""A seeded fault-injection suite: honest kernels written apart from the references, and broken versions of them.

A fault is scored only where it is material: against float64, its error is at least 8 times the honest kernel's
and one rounding at some element, or 4 times in RMS (16 times more for float32). Labels follow from construction.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from bench_functions.api import Arguments
from bench_functions.catalogue import lookup
from benchmarks.accuracy import Tally
from benchmarks.corpus import print_table
from checker.devices.autograd import TorchExecution
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Comparison
from checker.judge.trial import Trial

Tensor = torch.Tensor
Kernel = Callable[..., Tensor]  # works in float32; the suite rounds its result
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SMALL, MODEL_SIZED = ((37, 129), (5, 1000)), ((1024, 2048),)


def tf32(x: Tensor) -> Tensor:
    return x + ((x.detach().view(torch.int32) & ~0x1FFF).view(torch.float32) - x.detach())


def split_matmul(a: Tensor, b: Tensor, carry: torch.dtype = torch.float32) -> Tensor:
    total = torch.zeros(len(a), b.shape[1], device=a.device)
    for left, right in zip(a.chunk(32, 1), b.chunk(32, 0), strict=True):
        total = (total + left @ right).to(carry).float()
    return total


def chunked_sum(x: Tensor, carry: torch.dtype = torch.float32) -> Tensor:
    total = torch.zeros(len(x), device=x.device)
    for piece in x.flip(-1).chunk(64, -1):
        total = (total + piece.sum(-1)).to(carry).float()
    return total


def softmax(x: Tensor, stray: float = 0.0) -> Tensor:
    powers = torch.exp2((x - x.detach().amax(-1, keepdim=True)) * math.log2(math.e))
    return powers * (1 / (powers.sum(-1, keepdim=True) + stray))


def layer_norm(x: Tensor, _shape: object, weight: Tensor, eps: float = 1e-5, lost: int = 0) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.square().sum(-1, keepdim=True) / (x.shape[-1] - lost) + eps) * weight


def attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, reach: int = 0, scale: float = 1.0) -> Tensor:
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1 + reach)
    return softmax((q * (scale / math.sqrt(q.shape[-1])) @ k.mT).masked_fill(hidden, -math.inf)) @ v


@dataclass
class Operator:
    name: str
    arguments: Callable[[Callable[..., Tensor], int, int], Arguments]  # from a maker of tensors, rows and width
    honest: Kernel
    wrong: dict[str, Kernel] = field(default_factory=dict)


def _unary(make: Callable[..., Tensor], rows: int, width: int) -> Arguments:
    return Arguments([make(rows, width)])


def _along_rows(make: Callable[..., Tensor], rows: int, width: int) -> Arguments:
    return Arguments([make(rows, width), -1])


OPERATORS = [
    Operator(
        "Functional.gelu",
        _unary,
        lambda x: x * torch.erfc(x * -math.sqrt(0.5)) / 2,
        {"sigmoid approximation": lambda x: x * torch.sigmoid(1.702 * x)},
    ),
    Operator(
        "Torch.tanh",
        _unary,
        lambda x: x.double().tanh().float(),
        {"clamped input": lambda x: x.clamp(-2, 2).tanh(), "cancellation": lambda x: 1 - 2 / (1 + (2 * x).exp())},
    ),
    Operator(
        "Torch.mul",
        lambda make, rows, width: Arguments([make(rows, width), make(width)]),
        lambda a, b: b * a,
        {"broadcast shifted": lambda a, b: a * b.roll(1)},
    ),
    Operator(
        "Torch.sum",
        _along_rows,
        lambda x, _: chunked_sum(x),
        {
            "last term dropped": lambda x, _: x[:, :-1].sum(-1),
            "narrow accumulator": lambda x, _: chunked_sum(x, torch.bfloat16),
        },
    ),
    Operator(
        "Torch.matmul",
        lambda make, rows, width: Arguments([make(rows, width), make(width, min(rows, 512) + 3)]),
        split_matmul,
        {
            "tf32": lambda a, b: tf32(a) @ tf32(b),
            "narrow accumulator": lambda a, b: split_matmul(a, b, torch.bfloat16),
            "last term dropped": lambda a, b: a[:, :-1] @ b[:-1],
        },
    ),
    Operator(
        "Functional.softmax", _along_rows, lambda x, _: softmax(x), {"stray epsilon": lambda x, _: softmax(x, 0.1)}
    ),
    Operator(
        "Functional.layer_norm",
        lambda make, rows, width: Arguments([make(rows, width), (width,), make(width)]),
        layer_norm,
        {"unbiased variance": lambda *a: layer_norm(*a, lost=1), "wrong epsilon": lambda *a: layer_norm(*a, eps=1e-2)},
    ),
    Operator(
        "Functional.scaled_dot_product_attention",
        lambda make, rows, _: Arguments([make(1, 2, rows, 64, tame=True) for _ in "qkv"], {"is_causal": True}),
        attention,
        {
            "mask off by one": lambda *a, **k: attention(*a, **k, reach=1),
            "wrong scale": lambda *a, **k: attention(*a, **k, scale=1.1),
        },
    ),
    Operator("Tensor.t", _unary, lambda x: x.mT, {"strides ignored": lambda x: x.reshape(x.mT.shape)}),
]

# Each scales standard normal values.
DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "small": lambda x: x / 64,
    "offset": lambda x: x + 3,
    "heavy tails": lambda x: x * (x.abs() / 2).exp(),
    "uneven rows": lambda x: x * torch.logspace(-2, 0.5, x.shape[-2])[:, None] if x.dim() > 1 else x,
}


def damaged(honest: Tensor, random: torch.Generator) -> dict[str, Tensor]:
    def changed(places: slice | int, change: Callable[[Tensor], Tensor | float]) -> Tensor:
        flat = honest.flatten().clone()
        flat[places] = change(flat[places])
        return flat.reshape(honest.shape)

    count = honest.numel()
    place = int(torch.randint(count, (), generator=random))
    narrower = torch.bfloat16 if honest.dtype == torch.float16 else torch.float16
    return {
        "one NaN": changed(place, lambda _: math.nan),
        "one element wrong": changed(place, lambda x: x * 1.5),
        "tail not written": changed(slice(-(count % 16 or 16), None), lambda _: 0.0),
        "first half zero": changed(slice(count // 2), lambda _: 0.0),
        "negated": -honest,
        "scaled": honest * (1 + 8 * torch.finfo(honest.dtype).eps * (16 if honest.dtype == torch.float32 else 1)),
        "narrower dtype inside": honest.to(narrower).to(honest.dtype),
        "saturated": honest.clamp(max=honest.abs().max().item() / 2),
    }


def is_material(faulty: Tensor, honest: Tensor, others: list[Tensor], exact: Tensor) -> bool:
    info = torch.finfo(honest.dtype)
    margin = 16 if honest.dtype == torch.float32 else 1
    error = (faulty.double() - exact).abs().nan_to_num(math.inf)
    explained = torch.stack([(side.double() - exact).abs() for side in (honest, *others)]).amax(0)
    rounding = exact.abs().clamp_min(info.tiny) * info.eps
    typical = exact.square().mean().sqrt() * info.eps / 2
    at_an_element = error > 8 * margin * rounding.clamp_min(max(explained.max(), typical))
    return bool(at_an_element.any() or error.norm() > 4 * margin * torch.maximum(explained, rounding / 2).norm())


def _results(kernel: Kernel, trial: Trial, device: str, widen: bool = True) -> list[Tensor]:
    """The output, then the gradients, in the dumped dtype."""
    tensors = trial.arguments.tensors
    dtype = tensors[0].dtype
    arguments = trial.arguments.with_tensors([x.to(device, torch.float32 if widen else dtype) for x in tensors])
    execution = TorchExecution(kernel, arguments, trial.wanted, False)
    return [x.to(dtype) for x in execution.forward() + execution.backward(trial.slots)]


def _trials(shapes: tuple[tuple[int, int], ...], seed: int) -> Iterator[tuple[str, Operator, Trial]]:
    random = torch.Generator().manual_seed(seed)
    for operator, dtype, shape in itertools.product(OPERATORS, DTYPES, shapes):
        names = list(DISTRIBUTIONS)
        for name in names if shape in SMALL else [names[int(torch.randint(len(names), (), generator=random))]]:

            def make(*size: int, tame: bool = False, name: str = name, dtype: torch.dtype = dtype) -> Tensor:
                spread = DISTRIBUTIONS["normal" if tame and name == "heavy tails" else name]
                return spread(torch.randn(size, generator=random)).to(dtype)

            arguments, api = operator.arguments(make, *shape), lookup("pytorch", operator.name)
            assert api is not None
            leaves = range(len(arguments.tensors))
            floats = arguments.with_tensors([x.float() for x in arguments.tensors])
            incoming = make(*operator.honest(*floats.args, **floats.kwargs).shape)
            trial = Trial("pytorch", operator.name, api, arguments, seed, (), leaves, leaves, [incoming])
            yield f"{operator.name} {dtype} {shape} {name}", operator, trial


def inject(shapes: tuple[tuple[int, int], ...], seed: int = 0, device: str = "cpu") -> Tally:
    """On an accelerator its own kernels are scored too, as correct ones."""
    tally, random = Tally(), torch.Generator().manual_seed(seed)
    for label, operator, trial in _trials(shapes, seed):
        bench = Bench(trial)
        judge, exact = Comparison(bench, "budget"), bench.exact.outputs + bench.exact.gradients
        honest = _results(operator.honest, trial, device)
        native = _results(trial.api.reference, trial, device, widen=False) if device != "cpu" else None
        controls = [x.to(honest[0].dtype) for x in bench.control.outputs + bench.control.gradients]

        def score(name: str, results: list[Tensor], at: int, faulty: bool) -> None:
            tested = Outcome(results[:1], results[1:])
            verdict = judge.observe_backward(tested, [at - 1]) if at else judge.observe_forward(tested)  # noqa: B023
            tally.add(f"{label}, result {at}, {name}: {verdict.message}", faulty, verdict.status)  # noqa: B023

        wrong = {name: _results(kernel, trial, device) for name, kernel in operator.wrong.items()}
        for at, result in enumerate(honest):
            score("honest", honest, at, False)
            if native:
                score(f"{device} kernel", native, at, False)
            faults = damaged(result, random) | {name: results[at] for name, results in wrong.items()}
            for name, faulty in faults.items():
                if is_material(faulty, result, [controls[at]], exact[at].double()):
                    score(name, [*honest[:at], faulty, *honest[at + 1 :]], at, True)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--small-only", action="store_true")
    args = parser.parse_args()
    sets = {"injected faults, small tensors": SMALL, "injected faults, 2M elements": MODEL_SIZED}
    tallies = {
        name: inject(shapes, args.seed, args.device) for name, shapes in list(sets.items())[: 2 - args.small_only]
    }
    print_table(["Set", "Caught", "False alarms"], [[name, *tally.cells()] for name, tally in tallies.items()])
    for tally in tallies.values():
        print(*(f"missed: {name}" for name in tally.missed), sep="\n")
        print(*(f"false alarm: {name}" for name in tally.false_alarms), sep="\n")


if __name__ == "__main__":
    main()
