"""Measures the effect of each suspect, or searches for the APIs that have one."""

from collections.abc import Sequence

from checker.errors import OptionError
from checker.reports.text import count
from checker.training.impact.changes import LEAST_TOLERANCE, Change, Rounding, coarsest, measure
from checker.training.impact.report import Effect, workaround
from checker.training.impact.runs import Stepper, StepResult
from checker.training.impact.search import fewest

_NOISY = 0.1  # a step whose gradients differ by this much from run to run does not repeat itself


class Experiment:
    def __init__(self, stepper: Stepper, globs: Sequence[str], module_globs: Sequence[str], tolerance: float | None):
        self._stepper, self._globs, self._module_globs = stepper, globs, module_globs
        self._plain, again, self._together = stepper.run(), stepper.run(), stepper.run(globs)
        self._rounding = Rounding(tolerance or LEAST_TOLERANCE, {})
        if tolerance is None:
            dtypes = self._together.dtypes | {weight.dtype for weight in stepper.weights.values()}
            nudged = stepper.run(globs, nudge=coarsest(dtypes))
            self._rounding = Rounding.shown_by(self._measure(nudged, self._together))
        self._noise = self._measure(again, self._plain)
        replaced = stepper.of_every_rank(list(self._together.tally.replaced))
        self._apis = list(dict.fromkeys(api for apis in replaced for api in apis))

    def refuse_idle_globs(self) -> None:
        tally = self._together.tally
        tally.used.update(*self._stepper.of_every_rank(tally.used))
        if idle := tally.idle():
            raise OptionError(idle)

    def each(self) -> list[Effect]:
        return self._effects(self._apis)

    def search(self) -> list[Effect]:
        """Of the fewest APIs whose substitution gives the same step as that of all."""
        if not self._differ(self._plain, self._together):
            return []
        # A fault on strided inputs also goes when the API before it is substituted, since the bench's results are
        # contiguous. So the APIs that are themselves wrong come first, and are preferred.
        flagged = {api for apis in self._stepper.of_every_rank(self._stepper.apis_with_findings()) for api in apis}
        candidates = sorted(self._apis, key=lambda api: api not in flagged)
        return self._effects(fewest(candidates, lambda apis: not self._differ(self._run(apis), self._together)))

    def totals(self, label: str) -> list[Effect]:
        noise = self._effect("(the plain step, run twice)", 0, self._noise)
        together = self._measure(self._plain, self._together)
        if len(self._apis) < 2:
            return [noise]
        return [self._effect(label, self._together.tally.replaced.total(), together), noise]

    def notes(self) -> list[str]:
        tally = self._together.tally
        notes = [
            f"A change below {self._rounding.usual:.1e} counts as rounding. The step ran {self._stepper.runs} times."
        ]
        notes += [f"Not measured: {line}." for line in (*tally.left_lines(), *tally.idle().splitlines())]
        if self._noise.gradient > _NOISY:
            notes.append("The plain step does not repeat itself, which hides every effect. Give it one fixed batch.")
        if not self._plain.gradients:
            notes.append("The step gives no gradients, so their change was not measured.")
        if not self._plain.weights:
            notes.append("The step moves no weight, so no update was measured. Pass `optimizer` for that.")
        if compiled := sum(calls for api, calls in self._plain.tally.seen.items() if api.startswith("Jit.")):
            notes.append(f"{count(compiled, 'call')} of compiled code stayed on the device.")
        return notes

    def _run(self, apis: list[str]) -> StepResult:
        return self._together if set(apis) == set(self._apis) else self._stepper.run(self._globs, apis)

    def _measure(self, tested: StepResult, bench: StepResult) -> Change:
        return measure(tested, bench, self._stepper.weights, self._rounding.usual)

    def _differ(self, tested: StepResult, bench: StepResult) -> bool:
        change = self._measure(tested, bench)
        return any(self._stepper.of_every_rank(change.beyond(self._noise, self._rounding)))

    def _effects(self, apis: list[str]) -> list[Effect]:
        ranked = []
        for api in apis:
            result = self._run([api])
            change = self._measure(self._plain, result)
            effect = self._effect(api, result.tally.replaced[api], change)
            effect.workaround = workaround([api], self._module_globs)
            size = change.beyond(self._noise, self._rounding), max(change.loss, change.gradient), change.update
            ranked.append((size, effect))
        return [effect for _, effect in sorted(ranked, key=lambda pair: pair[0], reverse=True)]

    def _effect(self, name: str, calls: int, change: Change) -> Effect:
        largest = change.beyond(self._noise, self._rounding)
        by_update = not change.gradient or (largest and largest in change.own_updates.values())
        changes = change.updates if by_update else change.gradients
        parameter = max((name for name in changes if changes[name]), key=changes.__getitem__, default="")
        update = change.update if self._plain.weights or change.updates else None
        within_noise = not change.beyond(self._noise, None)
        return Effect(name, calls, change.loss, change.gradient, update, parameter, bool(largest), within_noise)
