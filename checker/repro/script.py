"""Puts one call into a script, and runs that script's functions to see that it does what it should."""

import sys
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch

from bench_functions.api import Kind
from bench_functions.arguments import widened
from checker.devices.base import writes_arguments
from checker.judge.bench import default_dtype, raise_dtype
from checker.judge.session import DeviceRaised, Session
from checker.records import Environment, Failure
from checker.reports.repro import Script, render_script
from checker.repro import ReproTask, manner, shows_only_in_statistics
from checker.repro.calls import named, placing_lines, tested_lines, torch_lines
from checker.repro.checks import checks
from checker.repro.search import LAUNCHES_OF_A_RACE, Example
from checker.repro.source import Drawings, literal, sample_source, tensor_source, traced
from checker.scoring.blocks import peak
from checker.scoring.precision import is_inexact


def write_script(
    seen: Example, task: ReproTask, session: Session, drawings: Drawings, origin: str, per_element: bool = False
) -> str:
    """`origin` says where the inputs are from. With `per_element`, each element has a limit of its own."""
    trial, bench = seen.trial, seen.bench
    seen_here = task.case.replay and not shows_only_in_statistics(task.result)
    environment = session.device.environment if session.device and seen_here else None
    framework = "pytorch" if (task.framework or trial.framework) == "pytorch" else "mindspore"
    tested, module = tested_lines(trial, framework, installed=environment is not None)
    if framework == "pytorch":
        tested = placing_lines(trial) + tested
    script = Script(
        about={"Call": f"{trial.name}({task.result.signature})", **_about(task, environment), "Inputs": origin},
        framework=framework,
        device=environment.device if environment else "auto",
        inputs=[drawings.source(tensor) for tensor in bench.tensors],
        incoming=[literal(g, drawings.source) for g in trial.incoming(bench.first.outputs)] if bench.wanted else [],
        wanted=bench.wanted,
        writes=writes_arguments(trial.api, trial.arguments),
        tested=tested,
        module=module,
    )
    if task.symptom.failure is Failure.HUNG:
        script.timeout = task.symptom.seconds
    if task.symptom.intermittent:
        script.launches = LAUNCHES_OF_A_RACE
    if not task.case.replay and seen.verdicts:
        script.recorded = literal((seen.tested.outputs, _by_place(seen.tested.gradients)), tensor_source)
    directions = [name for name, verdict in task.result.verdicts.items() if verdict.status.is_finding]
    script.checks = list(checks(seen, directions, per_element))
    if script.checks:
        _add_reference(script, seen)
    return render_script(script)


def _about(task: ReproTask, environment: Environment | None) -> dict[str, str]:
    """The finding's message is left out: it quotes real values, and an exception may quote paths."""
    how = manner(task.verdict)
    finding = f"{task.verdict.status.value} in the {task.direction} pass" + (f" ({how})" if how else "")
    if environment is None:
        return {"Finding": finding, "Seen on": "the device that made the dump, in the outputs that it recorded"}
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    versions += "".join(f", {name}={value}" for name, value in environment.variables.items())
    return {"Finding": finding, "Seen on": f"{environment.device} ({environment.device_name}) with {versions}"}


def _by_place(gradients: list[Any]) -> dict[int, torch.Tensor]:
    return {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}


def _add_reference(script: Script, seen: Example) -> None:
    """As torch calls where they give the bench's results, and otherwise as those results."""
    bench, api, exact = seen.bench, seen.trial.api, seen.bench.exact
    if canonical := api.canonical:
        arguments = bench.arguments_at(torch.float64)
        outputs = [y.to(raise_dtype(y.dtype, torch.float64), copy=True) if is_inexact(y) else y for y in exact.outputs]
        parameters = named(arguments.tensors) | named(outputs, "y")
        script.canonical, script.outputs = traced(lambda: canonical(arguments, outputs), parameters), len(outputs)
    results = exact.outputs, _by_place(exact.gradients)
    script.widened = bench.precision is not None
    precision = torch.float64 if script.widened else None
    with suppress(Exception):
        with default_dtype(precision):
            script.reference = torch_lines(api.reference, bench.arguments_at(precision), script.writes)
        outputs, gradients = _functions(render_script(script))["expected"]()
        pairs = [*zip(outputs, exact.outputs, strict=True), *((gradients[at], g) for at, g in results[1].items())]
        if seen.trial.is_random or api.kind is Kind.SHAPE_ONLY or all(_agree(*pair) for pair in pairs):
            return
    forms = zip_longest(
        seen.comparison.canonical(exact.outputs),
        seen.comparison.canonical(seen.tested.outputs) if seen.tested.outputs else (),
    )
    sources = ", ".join(sample_source(*pair) for pair in forms)
    tested = _by_place(seen.tested.gradients)
    gradient_sources = ", ".join(f"{at}: {sample_source(g, tested.get(at))}" for at, g in results[1].items())
    script.reference, script.expected = [], f"[{sources}], {{{gradient_sources}}}"


def _agree(left: Any, right: Any) -> bool:
    if not is_inexact(right):
        return bool(torch.equal(left, right) if isinstance(right, torch.Tensor) else left == right)
    left, right = widened(left), widened(right)
    return left.shape == right.shape and torch.allclose(left, right, 1e-10, 1e-14 * peak(right), equal_nan=True)


def _functions(script: str) -> dict[str, Any]:
    functions: dict[str, Any] = {"__name__": "repro"}
    if "mindspore" not in sys.modules:  # no device is open, so the script's device part is not run
        script = script.replace("\nimport mindspore\n", "\n", 1)
    exec(script, functions)  # our own text, in which the dump's is only ever a literal
    return functions


def shows_failure(script: str, task: ReproTask, session: Session) -> bool:
    functions = _functions(script)
    if session.device is None or not session.task.case.replay:
        return bool(functions["complaints"](*functions["recorded"](), functions["inputs"]()))
    for _ in range(LAUNCHES_OF_A_RACE if task.symptom.intermittent else 1):
        try:
            with session.watched(None, session.time_limit(0)):
                results = functions["run_device"](session.device.environment.device)
        except DeviceRaised as raised:
            return type(raised.error).__name__ == task.symptom.detail
        if functions["complaints"](*results):
            return True
    return False
