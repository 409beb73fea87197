"""The comparisons of a script: the error budget of each failing output, in a form that needs no apicheck."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import torch

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.records import Failure, Score
from checker.repro.search import Example
from checker.repro.source import tensor_source
from checker.scoring.blocks import finite_magnitude, peak
from checker.scoring.budget import ELEMENT_FACTOR, assess
from checker.scoring.evidence import Expectation
from checker.scoring.precision import is_inexact, precision_of

_MSPROBE_LIMIT = 0.001


def checks(seen: Example, directions: list[str], per_element: bool) -> Iterator[str]:
    """Of what failed in an example, or of everything in those directions where it has no verdict."""
    bench = seen.bench
    for direction in directions:
        verdict = seen.verdicts.get(direction)
        failed = {score.index: score for score in verdict.scores if score.status.is_finding} if verdict else {}
        if verdict and not verdict.status.is_finding:
            continue
        if any(score.failure is Failure.CHANGED_INPUT for score in failed.values()):
            yield '*(compare("an input after the call", *pair) for pair in zip(inputs_after, inputs()))'
        elif direction == "forward":
            if not seen.trial.api.canonical:
                count = len(bench.first.outputs)
                if verdict and len(seen.tested.outputs) != count:
                    yield f'len(outputs) != {count} and f"{{len(outputs)}} outputs, expected {count}"'
                    continue
            for at, form in enumerate(seen.comparison.forms(bench.first)):
                if (at in failed or not failed) and isinstance(form, (torch.Tensor, int, float)):
                    sides, looks = (
                        f'"output {at}", outputs[{at}], right_outputs[{at}]',
                        seen.comparison.output_looks(at),
                    )
                    yield _check(seen, sides, looks, _output_dtype(seen, at), failed.get(at), per_element)
        else:
            # A record may lack some gradients, which then have no score.
            recorded = seen.tested.gradients if verdict and len(verdict.scores) < len(bench.wanted) else None
            for index, at in enumerate(at for at in bench.wanted if not recorded or recorded[at] is not None):
                if index in failed or not failed:
                    sides = f'"the gradient of x{at}", gradients[{at}], right_gradients[{at}]'
                    looks, dtype = seen.comparison.gradient_looks(at), bench.tensors[at].dtype
                    yield _check(seen, sides, looks, dtype, failed.get(index), per_element)


def _output_dtype(seen: Example, at: int) -> torch.dtype:
    """The precision that an inexact output is judged at."""
    outputs = seen.tested.outputs or (seen.bench.native.outputs if seen.bench.native else [])
    candidates = filter(is_inexact, (*outputs[at : at + 1], *outputs, *seen.bench.tensors))
    return next((tensor.dtype for tensor in candidates), torch.float64)


def _check(
    seen: Example, sides: str, looks: Iterator[Expectation], dtype: torch.dtype, score: Score | None, per_element: bool
) -> str:
    if score and score.failure is Failure.DTYPE:
        return f"compare({sides}, atol=inf, dtype=torch.{score.bench_dtype})"
    if score and score.failure is Failure.BIAS:
        return f"compare_rounding({sides})"
    if seen.trial.api.kind is Kind.SHAPE_ONLY:
        return f"compare({sides}, atol=inf)"
    if seen.trial.is_random:
        return f"compare_distribution({sides})"
    (expected,) = deque(looks, maxlen=1)
    if not (dtype.is_floating_point or dtype.is_complex) or not is_inexact(expected.bench):
        return f"compare({sides})"
    if expected.kind in (Kind.EXACT, Kind.RANKING) and torch.equal(expected.bench.to(dtype), expected.bench):
        return f"compare({sides})"
    precision = precision_of(dtype)
    rtol = ELEMENT_FACTOR * precision.slack * precision.eps
    metrics = score.metrics if score else None
    if metrics and metrics.budget_share <= 1:  # another standard failed it
        limit = _MSPROBE_LIMIT if metrics.max_abs_error > _MSPROBE_LIMIT else math.inf
        return f"compare({sides}, atol={limit})"
    # The limits of a product follow how it rounds, so a script holds it to those of one that rounds once.
    exact = _limits(replace(expected, product=False, plain_sum=expected.plain_sum or expected.product), dtype)
    if per_element:
        limits = {"atol": tensor_source(exact.float())}
    else:
        atol = peak((exact - rtol * finite_magnitude(expected.bench)).clamp_min(0))
        limits = {"rtol": f"{rtol:.3g}", "atol": f"{1.01 * atol:.3g}"}
    if metrics and score and score.failure is Failure.SPREAD:
        limits["rms"] = f"{metrics.rms_error / metrics.budget_share:.4g}"
    return f"compare({sides}, {', '.join(f'{name}={value}' for name, value in limits.items())})"


def _limits(expected: Expectation, dtype: torch.dtype) -> torch.Tensor:
    """Each element's limit, from the share of it that a known error uses."""
    bench = widened(expected.bench)
    size = min(64 * max(map(peak, (bench, *expected.operands))) or 1.0, precision_of(dtype).largest)
    wrong = torch.where(bench.real > 0, -size, torch.tensor(size, dtype=torch.float64)).to(dtype)
    share = assess(wrong, expected, keep_shares=True).share
    limits = torch.full(bench.shape, size) if share is None else finite_magnitude((widened(wrong) - bench) / share)
    if expected.control is not None and (expected.steps or expected.kind in (Kind.EXACT, Kind.RANKING)):
        limits = limits + finite_magnitude(widened(expected.control) - bench)  # either is right
    return limits
