"""Puts one call into a script, and runs that script's functions to see that it does what it should."""

import re
import sys
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch

from bench_functions.api import Kind
from checker.devices.base import writes_arguments
from checker.judge.bench import default_dtype, raise_dtype
from checker.judge.session import DEFAULT_TIMEOUT, FIRST_CALL_ALLOWANCE, Session
from checker.records import Environment
from checker.reports.repro import Script, render_script
from checker.repro import Request, symptom, worst_score
from checker.repro.calls import named, tested_lines, torch_lines
from checker.repro.checks import checks
from checker.repro.search import Sighting
from checker.repro.source import Drawings, literal, sample_source, tensor_source, traced
from checker.scoring.blocks import peak, widened
from checker.scoring.precision import is_inexact


def write_script(seen: Sighting, session: Session, drawings: Drawings, origin: str, per_element: bool = False) -> str:
    """`origin` says where the inputs are from. With `per_element`, each element has a limit of its own."""
    task, trial, bench = session.task, seen.trial, seen.bench
    request: Request = task.extra
    environment = session.device.environment if session.device and task.case.replay else None
    framework = "pytorch" if (task.framework or trial.framework) == "pytorch" else "mindspore"
    tested, module = tested_lines(trial, framework, installed=environment is not None)
    script = Script(
        about={"Call": f"{trial.name}({request.result.signature})", **_about(request, environment), "Inputs": origin},
        framework=framework,
        device=environment.device if environment else "auto",
        inputs=[drawings.source(tensor) for tensor in bench.tensors],
        incoming=[literal(g, drawings.source) for g in trial.incoming(bench.first.outputs)] if bench.wanted else [],
        wanted=bench.wanted,
        writes=writes_arguments(trial.api, trial.arguments),
        tested=tested,
        module=module,
    )
    if hang := re.search(r"no answer in ([\d.e+]+) s", request.verdict.message):
        script.timeout = float(hang[1])
    if not task.case.replay and seen.verdicts:
        script.recorded = literal((seen.outputs, _by_place(seen.gradients)), tensor_source)
    directions = [name for name, verdict in request.result.verdicts.items() if verdict.status.is_finding]
    script.checks = list(checks(seen, directions, per_element))
    if script.checks:
        _add_reference(script, seen)
    return render_script(script)


def _about(request: Request, environment: Environment | None) -> dict[str, str]:
    """The finding's message is left out: it quotes real values, and an exception may quote paths."""
    score = worst_score(request.verdict)
    how = score.cause.partition(":")[0] if score else symptom(request.verdict)
    finding = f"{request.verdict.status.value} in the {request.direction} pass" + (f" ({how})" if how else "")
    if environment is None:
        return {"Finding": finding, "Seen on": "the device that made the dump, in the outputs that it recorded"}
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    return {"Finding": finding, "Seen on": f"{environment.device} ({environment.device_name}) with {versions}"}


def _by_place(gradients: list[Any]) -> dict[int, torch.Tensor]:
    return {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}


def _add_reference(script: Script, seen: Sighting) -> None:
    """As torch calls where they give the bench's results, and otherwise as those results."""
    bench, api, exact = seen.bench, seen.api, seen.bench.exact
    if canonical := api.canonical:
        arguments = bench.arguments_at(torch.float64)
        outputs = [y.to(raise_dtype(y.dtype, torch.float64), copy=True) if is_inexact(y) else y for y in exact.outputs]
        parameters = named(arguments.tensors) | named(outputs, "y")
        script.canonical, script.outputs = traced(lambda: canonical(arguments, outputs), parameters), len(outputs)
    results = exact.outputs, _by_place(exact.gradients)
    script.widened = bench._precision is not None
    precision = torch.float64 if script.widened else None
    with suppress(Exception):
        with default_dtype(precision):
            script.reference = torch_lines(api.reference, bench.arguments_at(precision), script.writes)
        outputs, gradients = _functions(render_script(script))["expected"]()
        pairs = [*zip(outputs, exact.outputs, strict=True), *((gradients[at], g) for at, g in results[1].items())]
        if seen.trial.is_random or api.kind is Kind.SHAPE_ONLY or all(_agree(*pair) for pair in pairs):
            return
    forms = zip_longest(seen.forms(exact.outputs), seen.forms(seen.outputs) if seen.outputs else ())
    sources = ", ".join(sample_source(*pair) for pair in forms)
    tested = _by_place(seen.gradients)
    gradient_sources = ", ".join(f"{at}: {sample_source(g, tested.get(at))}" for at, g in results[1].items())
    script.reference, script.expected = [], f"[{sources}], {{{gradient_sources}}}"


def _agree(left: Any, right: Any) -> bool:
    if not is_inexact(right):
        return bool(torch.equal(left, right) if isinstance(right, torch.Tensor) else left == right)
    left, right = widened(left), widened(right)
    return left.shape == right.shape and torch.allclose(left, right, 1e-10, 1e-14 * peak(right), equal_nan=True)


def _functions(script: str) -> dict[str, Any]:
    functions: dict[str, Any] = {"__name__": "repro"}
    script = script.replace("\nimport mindspore\n", "\n", "mindspore" not in sys.modules)  # no device: no need
    exec(script, functions)  # our own text, in which the dump's is only ever a literal
    return functions


def shows_failure(script: str, session: Session) -> bool:
    functions = _functions(script)
    if session.device is None or not session.task.case.replay:
        return bool(functions["complaints"](*functions["recorded"](), functions["inputs"]()))
    device = session.device.environment.device
    allowance = 0 if device == "cpu" else FIRST_CALL_ALLOWANCE
    session.announce(("", "forward"), (session.task.options.timeout or DEFAULT_TIMEOUT) + allowance)
    try:
        results = functions["run_device"](device)
    except Exception as error:
        return type(error).__name__ in session.task.extra.verdict.message
    finally:
        session.announce(None, 0.0)
    return bool(functions["complaints"](*results))
