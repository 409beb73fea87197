"""Pairs the outputs and gradients of a trial with the bench's, and has each pair scored."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from bench_functions.api import Arguments, Draw, Kind
from checker.devices.base import Gradients, Skip
from checker.judge.bench import UNROUNDED_KINDS, Bench, Outcome, raise_dtype
from checker.records import Score, SkipReason, Status, Verdict
from checker.scoring.budget import assess
from checker.scoring.evidence import Expectation
from checker.scoring.precision import dtype_name, is_inexact
from checker.scoring.score import MSPROBE_RULES, score_output
from checker.scoring.ties import equal_up_to_ties

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Judge:
    def __init__(self, bench: Bench, standard: str, control_is_device: bool = False) -> None:
        self.bench, self.trial, self.api = bench, bench.trial, bench.trial.api
        self.standard = MSPROBE_RULES[self.trial.framework == "pytorch"] if standard == "msprobe" else standard
        self.control_is_device = control_is_device
        self._canonical_forms: dict[int, list[Any]] = {}

    def on(self, bench: Bench) -> "Judge":
        return Judge(bench, self.standard, self.control_is_device)

    def forward(self, outputs: list[Any]) -> Verdict:
        expected = self.bench.first.outputs
        if len(outputs) != len(expected) and not self.api.canonical:
            return Verdict(Status.ERROR, f"{len(outputs)} outputs, expected {len(expected)}")
        try:
            forms = self._canonical(outputs)
        except Exception as error:
            wrong = [score for at, output in enumerate(outputs[: len(expected)]) if (score := self._misfit(at, output))]
            return Verdict.of(wrong) if wrong else Verdict(Status.ERROR, f"the outputs are not valid: {error}")
        scores = []
        for at, bench in enumerate(self._forms(self.bench.first)):
            if bench is None:
                continue
            if at >= len(forms):
                return Verdict(Status.ERROR, f"{len(outputs)} outputs, expected {len(expected)}")
            misfit = self._misfit(at, outputs[at]) if at < min(len(outputs), len(expected)) else None
            scores.append(misfit or self._score_output(at, forms[at], bench, outputs))
        if not scores and expected:
            raise Skip(SkipReason.CANNOT_REBUILD, "the call returns nothing that can be compared")
        verdict = Verdict.of(scores)
        if self.trial.is_random and self.api.randomness and verdict.status is Status.PASS:
            return _with_complaint(verdict, self.api.randomness.forward(Draw(self.trial.arguments, outputs)))
        return verdict

    def backward(self, outputs: list[Any], gradients: Gradients, known: list[int] | None = None) -> Verdict:
        """`known` names the gradients that were recorded, where not all were."""
        if (incoming := self._incoming_for_other_signs(outputs)) is not None:
            flipped = self.on(Bench(replace(self.trial, slots=incoming)))
            return flipped.backward(flipped.bench.first.outputs, gradients, known)
        bench, scores = self.bench, []
        wanted = [at for at in bench.wanted if known is None or at in known]
        for index, at in enumerate(wanted):
            tested, expected = gradients[at], bench.first.gradients[at]
            if expected is None:  # the reference does not depend on it
                if tested is None or not tested.any():
                    scores.append(_unmeasured(index, bench.tensors[at], bench.tensors[at]))
                continue
            tested = torch.zeros_like(bench.tensors[at]) if tested is None else tested
            if tested.shape != expected.shape:
                scores.append(_unmeasured(index, tested, expected, _shape_message(tested, expected)))
            elif self.trial.is_random:
                scores.append(_unmeasured(index, tested, expected))
            else:
                scores.append(score_output(index, tested, self.gradient_looks(at), self.standard))
        if not scores:
            raise Skip(SkipReason.NO_REFERENCE, "the reference has no gradient for this call")
        verdict = Verdict.of(scores)
        if self.trial.is_random and verdict.status is Status.PASS:
            if not (self.api.randomness and self.api.randomness.backward):
                raise Skip(SkipReason.NO_REFERENCE, "the gradient of this random API has no test")
            draw = Draw(self.trial.arguments, outputs, self.trial.incoming(outputs), gradients)
            return _with_complaint(verdict, self.api.randomness.backward(draw))
        if verdict.status.is_finding and Kind.RANKING in (self.api.kind, self.api.gradient):
            sides = [(bench.tensors[at], gradients[at], bench.first.gradients[at]) for at in wanted]
            if equal_up_to_ties(sides):
                note = "equal once the gradients of tied inputs are added up"
                return Verdict.of(
                    [replace(s, status=Status.PASS, message=note, cause="", picture=None) for s in scores]
                )
        return verdict

    def _incoming_for_other_signs(self, outputs: list[Any]) -> Gradients | None:
        """The signs of a decomposition's factors are open. Where they differ, so must the bench's incoming gradient."""
        if not self.api.canonical or self.api.kind in UNROUNDED_KINDS or self.trial.is_random:
            return None
        incoming, differ = self.trial.incoming(self.bench.first.outputs), False
        for at, (gradient, ours, theirs) in enumerate(zip(incoming, self.bench.first.outputs, outputs, strict=False)):
            if gradient is None or not is_inexact(theirs) or ours.is_complex() or ours.shape != theirs.shape:
                continue
            opposite = ours * theirs < 0
            if ours[opposite].norm() > ours.norm() / 100 > (ours.abs() - theirs.abs()).norm():
                incoming[at], differ = gradient.where(~opposite, -gradient), True
        return incoming if differ else None

    def gradient_looks(self, at: int) -> Iterator[Expectation]:
        outputs = self.bench.first.outputs
        kind = self.bench.gradient_kind(at, sum(output.numel() for output in outputs if is_inexact(output)))
        incoming = tuple(gradient for gradient in self.trial.incoming(outputs) if gradient is not None)
        return self._looks(lambda outcome: outcome.gradients[at], kind, incoming)

    def fits_gradient(self, at: int, tested: torch.Tensor) -> float:
        """How far a recorded gradient is from the bench's for one argument."""
        return assess(tested, next(self.gradient_looks(at))).metrics.rms_error

    def _looks(
        self, pick: Callable[[Outcome], Any], kind: Kind, operands: tuple[torch.Tensor, ...]
    ) -> Iterator[Expectation]:
        bench = self.bench
        first = _as_tensor(pick(bench.first))
        look = Expectation(first, kind, operands, None, self.control_is_device, None, self.api.steps)
        yield look

        def picked(outcome: Outcome | None) -> torch.Tensor | None:
            value = None if outcome is None else _as_tensor(pick(outcome))
            return value if isinstance(value, torch.Tensor) and value.shape == first.shape else None

        if (exact := picked(bench.exact)) is None:
            return
        control = picked(bench.native if self.control_is_device and bench.native else bench.control)
        look = replace(look, bench=exact, control=exact if control is None else control)
        yield look
        if kind in (Kind.ROWWISE, Kind.SUMMING) and is_inexact(first):
            yield replace(look, sensitivity=picked(bench.sensitivity))

    def _score_output(self, at: int, tested: Any, expected: Any, outputs: list[Any]) -> Score:
        given, expected = _as_tensor(tested), _as_tensor(expected)
        if not isinstance(expected, torch.Tensor) or not isinstance(given, torch.Tensor):
            same = _plain_name(tested) == _plain_name(expected)
            message = "" if same else f"is {str(tested)[:80]}, expected {str(expected)[:80]}"
            names = type(expected).__name__, type(tested).__name__
            return Score(at, Status.PASS if same else Status.ERROR, *names, (), message=message)
        if self.trial.is_random or self.api.kind is Kind.SHAPE_ONLY:
            return _unmeasured(at, given, expected)
        if given.shape != expected.shape:
            return _unmeasured(at, given, expected, _shape_message(given, expected))
        operands = tuple(filter(is_inexact, self.bench.tensors))
        if is_inexact(given) and (self.api.canonical or not isinstance(tested, torch.Tensor)):
            # A canonical form or a Python number has the precision of what it was made from.
            source = next(filter(is_inexact, (*outputs[at : at + 1], *outputs, *operands)), given).dtype
            if given.is_complex() == source.is_complex or source.is_complex:
                given = given.to(source if given.is_complex() else source.to_real())
            elif source.itemsize <= 4:
                given = given.to(torch.complex64)
        kind = Kind.POINTWISE if self.api.kind is Kind.RANDOM else self.api.kind

        def pick(outcome: Outcome) -> Any:
            is_sensitivity = outcome is vars(self.bench).get("sensitivity")
            forms = outcome.outputs if is_sensitivity else self._forms(outcome)
            return forms[at] if at < len(forms) else None

        return score_output(at, given, self._looks(pick, kind, operands or tuple(self.bench.tensors)), self.standard)

    def _misfit(self, at: int, tested: Any) -> Score | None:
        """The score of an output whose shape or dtype is wrong."""
        expected = self.bench.first.outputs[at]
        if not isinstance(tested, torch.Tensor) or not isinstance(expected, torch.Tensor):
            return None
        if tested.shape != expected.shape and not (self.api.data_shaped and self.trial.is_random):
            return _unmeasured(at, tested, expected, _shape_message(tested, expected))
        if _category(tested.dtype) == _category(expected.dtype):
            inexact = {dtype for dtype in self.bench.named_dtypes if _category(dtype) == _category(tested.dtype)}
            if not is_inexact(tested) or inexact == {tested.dtype}:
                return None
        # Only the dumped precision shows what the promotion rules give.
        native = self.bench.native.outputs[at] if self.bench.native else None
        if isinstance(native, torch.Tensor) and native.dtype != tested.dtype:
            message = f"has dtype {dtype_name(tested.dtype)}, expected {dtype_name(native.dtype)}"
            return _unmeasured(at, tested, native, message)
        return None

    @cached_property
    def _wide_arguments(self) -> Arguments:
        return self.bench.arguments_at(None if self.api.kind in UNROUNDED_KINDS else torch.float64)

    def _canonical(self, outputs: list[Any]) -> list[Any]:
        if not self.api.canonical:
            return outputs
        if self.api.kind not in UNROUNDED_KINDS:
            outputs = [x.to(raise_dtype(x.dtype, torch.float64)) if is_inexact(x) else x for x in outputs]
        return self.api.canonical(self._wide_arguments, list(outputs))

    def _forms(self, outcome: Outcome) -> list[Any]:
        if id(outcome) not in self._canonical_forms:
            self._canonical_forms[id(outcome)] = self._canonical(outcome.outputs)
        return self._canonical_forms[id(outcome)]


def _as_tensor(value: Any) -> Any:
    dtype = _NUMBER_DTYPES.get(type(value))
    return (
        value if dtype is None or (dtype == torch.int64 and abs(value) >= 2**63) else torch.tensor(value, dtype=dtype)
    )


def _plain_name(value: Any) -> str:
    """Dtypes of both frameworks compare by name."""
    return str(getattr(value, "name", value)).lower().removeprefix("torch.")


def _category(dtype: torch.dtype) -> str:
    return "complex" if dtype.is_complex else "real" if dtype.is_floating_point else str(dtype == torch.bool)


def _shape_message(tested: torch.Tensor, expected: torch.Tensor) -> str:
    return f"has shape {tuple(tested.shape)}, expected {tuple(expected.shape)}"


def _unmeasured(index: int, tested: torch.Tensor, expected: torch.Tensor, complaint: str = "") -> Score:
    dtypes = dtype_name(expected.dtype), dtype_name(tested.dtype)
    return Score(index, Status.ERROR if complaint else Status.PASS, *dtypes, tuple(tested.shape), message=complaint)


def _with_complaint(verdict: Verdict, complaint: str | None) -> Verdict:
    if complaint is None:
        return verdict
    first, *others = verdict.scores
    return Verdict.of([replace(first, status=Status.ERROR, message=complaint), *others])
