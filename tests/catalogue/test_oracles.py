"""Holds every elementwise reference, in each of its spellings, against mpmath: its values and its slopes."""

import itertools
import math
import re
from contextlib import suppress
from functools import cache

import pytest
import torch

from bench_functions.api import Arguments, Kind, Reading, Unsupported
from bench_functions.catalogue import table
from bench_functions.trees import leaves
from checker.judge.bench import default_dtype
from tests.catalogue.oracles import ORACLES, PlainOracle
from tests.kernels.gradient_calls import CASES as GRADIENT_KERNELS
from tests.operators.formulas import FORMULAS

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_thread")]


def of_both_signs(*sizes):
    """All are float32 numbers."""
    return (math.nan, *(sign * torch.tensor(float(size)).item() for size in (*sizes, math.inf) for sign in (1, -1)))


USUAL_POINTS = {
    1: of_both_signs(0, 1e-30, 1e-10, 1e-4, 0.01, 0.1, 0.5, 0.9, 0.999, 1, 1.001, 1.5, 2, 2.5, 3, 4, 5, 6, 9, 12, 14)
    + of_both_signs(19, 25, 40, 80, 100, 500, 5e3, 1e5, 1e10, 1e30),
    2: of_both_signs(0, 1e-30, 1e-4, 0.5, 1, 2, 3, 40, 1e30),
}
# Beyond, the last bit of an argument moves a slope too far, or the terms of its formula overflow or cancel.
SLOPES_WITHIN = {torch.float64: (0, 1e10), torch.float32: (1e-3, 80)}
# These have sums, indices or no tensor among their work. test_gradients.py holds their gradients.
NOT_ELEMENTWISE = re.compile(
    "(?i)softm|fftfreq|logspace|ger$|kron|outer|vander|clipped_swiglu|swiglu_backward|loss|entropy|kl_div|isin$|norm"
    "|where|select|dim$"
)
REFUSALS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def oracles_of(framework, name):
    if name in ORACLES and (framework == "mindspore" or "polygamma" in name):
        return ORACLES[name]
    decoration = r"^_foreach|^Inplace|(?<=Add|Mul|Div)s(Ext)?$|(Ext|Scalar|Tensor)+$|^npu_|_"
    bare = re.sub(decoration, "", name.rpartition(".")[2]).lower()
    is_variant = re.search(r"__(i(?!nvert)|r(?!shift|ound))", name)  # an operator in place, or reflected
    return ORACLES.get(bare[1:] if is_variant else bare, [])


def as_function(name, row):
    """Of tensors that it leaves alone, under the usual reading."""

    def call(*args, **kwargs):
        args = [x.clone() if torch.is_tensor(x) else x for x in args]
        if re.search("__r(?!shift|ound)", name):
            args.reverse()
        if "_foreach" in name:
            args = [[x] if torch.is_tensor(x) else x for x in args]
        usual = Reading(Arguments(args, kwargs))
        with suppress(Unsupported):  # a Primitive's attributes then have their defaults
            usual = next(reading for reading in row.readings(usual.arguments, []) if not reading.note)
        result = (usual.api or row).reference(*usual.arguments.args, **usual.arguments.kwargs)
        if name.startswith(("Torch.", "Functional.")) and row.mutates and result is not None and "assign" not in name:
            torch.testing.assert_close(leaves(args[0])[0], leaves(result)[0], rtol=0, atol=0, equal_nan=True)
        return leaves(args[0] if result is None else result)[0]

    return call


@cache
def answers(oracle, integers):
    """Each point with the value and the slopes there."""
    axes = oracle.points or [USUAL_POINTS[oracle.arity]] * oracle.arity
    if integers:
        axes = [[int(x) for x in axis if abs(x) < 100 and x == int(x)] for axis in axes]
    return [(p, oracle.value(p), [oracle.slope(at, p) for at in range(len(p))]) for p in itertools.product(*axes)]


def is_right(found, right, dtype, oracle, terms=1.0, conditioning=0.0):
    """float64 keeps nine digits in a tail, and all else. float32 may cancel to its rounding of the `terms`."""
    if right is None:
        return True
    if not dtype.is_floating_point:
        return found == right or not (isinstance(oracle, PlainOracle) or (abs(right) < 2**53 and right % 1 == 0))
    right, info = torch.tensor(float(right), dtype=dtype).item(), torch.finfo(dtype)
    if not math.isfinite(right) or not math.isfinite(found):
        return found == right or (math.isnan(right) and math.isnan(found))
    error = abs(found - right) - 8 * info.eps * conditioning - info.tiny
    if dtype == torch.float32:
        return error <= 1e-4 * abs(right) + 16 * info.eps * terms
    cancels = error <= 16 * info.eps * terms and (error <= 1e-9 * abs(right) or right == 0)
    return cancels or error <= (oracle.accuracy or 1e-12) * abs(right)


def evaluated(function, oracle, points, dtype):
    """The values, and the slopes by as many arguments as torch has them for. None if the call is refused."""
    columns = [
        torch.tensor(xs, dtype=dtype if type(xs[0]) is float else torch.int64) for xs in zip(*points, strict=True)
    ]
    for count in (len(columns), 1, 0) if points else ():
        inputs = [x.clone().requires_grad_(x.is_floating_point() and at < count) for at, x in enumerate(columns)]
        with suppress(*REFUSALS), default_dtype(dtype if dtype.is_floating_point else torch.float64):
            y = oracle.call(function, *inputs)
            if y.requires_grad:
                y.backward(torch.ones_like(y))
            gradients = [None if x.grad is None else x.grad.clone().tolist() for x in inputs]
            return (y, gradients) if y.shape == columns[0].shape else None


def faults(name, row, oracle, dtype):
    """None if the row does not take the oracle's call."""
    known, found, function = answers(oracle, dtype == torch.int64), [], as_function(name, row)
    finite = [answer for answer in known if all(map(math.isfinite, answer[0]))]
    for batch in (finite, known) if len(finite) < len(known) else (known,):  # an infinity brings other readings
        points = [point for point, *_ in batch]
        if not (results := evaluated(function, oracle, points, dtype)):
            return None if batch == finite else ["refuses infinite values"]
        y, gradients = results
        if dtype == torch.float64 and not any(gradients):
            plain = evaluated(function, oracle, [point for point in points if max(map(abs, point)) < 2], torch.float32)
            found += ["has no gradient in float64"] if plain and any(plain[1]) else []
        for at, ((point, value, slopes), result) in enumerate(zip(batch, y.tolist(), strict=True)):
            terms = max(1, *(abs(x) for x in point if math.isfinite(x))) if all(map(math.isfinite, point)) else 1
            moved = sum(abs(x * slope) for x, slope in zip(point, slopes, strict=True) if slope)
            if not is_right(result, value, y.dtype, oracle, terms, moved):
                found.append(f"at {point} is {result}, not {value}")
            low, high = SLOPES_WITHIN.get(dtype, (0, 0))
            has_slope = math.isfinite(result) and all(x == 0 or low <= abs(x) <= high for x in point)
            for which, (gradient, slope) in enumerate(zip(gradients, slopes, strict=True)):
                if gradient and has_slope and not is_right(gradient[at], slope, dtype, oracle, terms):
                    found.append(f"at {point} has the slope {gradient[at]} by argument {which}, not {slope}")
    return found


def acts_elementwise(name, row):
    """And does more than copy, cast or fill."""
    order = torch.tensor([4, 1, 1, 2, 5])
    for count, dtype in itertools.product((1, 2, 3), (torch.float64, torch.int64)):
        tensors = [(torch.randn(12, dtype=torch.float64) * 9).to(dtype) for _ in range(count)]
        with suppress(Exception):
            y, picked = (as_function(name, row)(*(x[index] for x in tensors)) for index in (slice(None), order))
            copies = any(torch.equal(y, x.to(y.dtype)) for x in tensors) or len(y.unique()) == 1
            if y.shape == (12,) and torch.allclose(y[order], picked, equal_nan=True) and not copies:
                return True
    return False


@pytest.mark.parametrize("framework", ["mindspore", "pytorch"])
def test_every_elementwise_reference_is_right(framework):
    torch.manual_seed(0)
    wrong, unaudited = {}, []
    held_to_autograd = {f"Primitive.{name}" for name in GRADIENT_KERNELS}  # in tests/kernels
    for name, row in table(framework).items():
        if row.randomness or row.kind is Kind.SHAPE_ONLY or name in FORMULAS or name in held_to_autograd:
            continue
        audited = False
        for oracle, dtype in itertools.product(
            oracles_of(framework, name), (torch.float64, torch.float32, torch.int64)
        ):
            is_in_place = row.mutates and (name.endswith("_") or ".Inplace" in name)
            if dtype == torch.int64 and is_in_place and not isinstance(oracle, PlainOracle):
                continue
            found = faults(name, row, oracle, dtype)
            audited |= found is not None
            if found:
                wrong[f"{name} {dtype}"] = found
        if (
            not audited
            and not NOT_ELEMENTWISE.search(name)
            and (row.kind is Kind.POINTWISE or acts_elementwise(name, row))
        ):
            unaudited.append(name)
    assert {name: found[:3] for name, found in wrong.items()} == {}
    assert unaudited == [], f"each needs an entry in oracles.py: {unaudited}"
