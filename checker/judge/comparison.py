"""Pairs the outputs and gradients of a trial with the bench's, and has each pair scored."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from bench_functions.api import Arguments, Draw, Kind
from bench_functions.arguments import is_integer
from bench_functions.traits import Trait, has_trait
from bench_functions.trees import leaves, leaves_of
from checker.devices.base import Gradients, Skip
from checker.judge.bench import UNROUNDED_KINDS, Bench, Outcome, raise_dtype
from checker.judge.observations import BACKWARD, FORWARD, Observation
from checker.judge.session import as_skip
from checker.records import Failure, Score, SkipReason, Status
from checker.scoring.blocks import identical, peak
from checker.scoring.budget import assess
from checker.scoring.evidence import Expectation
from checker.scoring.precision import dtype_name, is_inexact
from checker.scoring.score import MSPROBE_RULES, score_output
from checker.scoring.ties import contests, equal_up_to_ties

# Among millions of elements, some barely move in three random nudges. More are drawn only if a few elements fail.
_NUDGES = (3, 12)
_TELLING_ELEMENTS = 64
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Comparison:
    def __init__(self, bench: Bench, standard: str, control_is_device: bool = False) -> None:
        self.bench, self.trial, self.api = bench, bench.trial, bench.trial.api
        self.standard = MSPROBE_RULES[self.trial.framework == "pytorch"] if standard == "msprobe" else standard
        self.control_is_device = control_is_device
        self._canonical_forms: dict[int, list[Any]] = {}

    def on(self, bench: Bench) -> "Comparison":
        return Comparison(bench, self.standard, self.control_is_device)

    def observe_forward(self, tested: Outcome) -> Observation:
        return self._observe(FORWARD, lambda notes: self._forward_scores(tested, notes))

    def observe_backward(self, tested: Outcome, known: Sequence[int] | None = None) -> Observation:
        """`known` names the gradients that were recorded, where not all were."""
        wanted = [at for at in self.bench.wanted if known is None or at in known]
        return self._observe(BACKWARD, lambda notes: self._backward_scores(tested, wanted, notes))

    def _observe(self, direction: str, scores: Callable[[list[str]], Iterator[Score]]) -> Observation:
        """An error of ours ends the scoring, and leaves the scores so far."""
        observation = Observation(direction, basis=self.trial.basis)
        try:
            for score in scores(observation.notes):
                observation.scores.append(score)
        except Exception as error:
            skip = as_skip(error)
            observation.skip, observation.message = skip.reason, str(skip)
        return observation

    def _forward_scores(self, tested: Outcome, notes: list[str]) -> Iterator[Score]:
        outputs, expected = tested.outputs, self.bench.first.outputs
        wrong_count = _complaint(0, Failure.COUNT, f"there are {len(outputs)} outputs, expected {len(expected)}")
        if len(outputs) != len(expected) and not self.api.canonical:
            yield wrong_count
            return
        right_forms = self.forms(self.bench.first)
        try:
            forms = self.canonical(outputs)
        except Exception as error:  # it has just taken the bench's outputs
            wrong = [score for at, output in enumerate(outputs[: len(expected)]) if (score := self._misfit(at, output))]
            yield from wrong or [_complaint(0, Failure.VALUES, f"the outputs are not valid: {error}")]
            return
        judged = [at for at, form in enumerate(right_forms) if form is not None]
        if not judged and expected:
            raise Skip(SkipReason.CANNOT_REBUILD, "the call returns nothing that can be compared")
        if judged and judged[-1] >= len(forms):
            yield wrong_count
            return
        if left := [str(at) for at, y in enumerate(outputs) if at not in judged and is_inexact(y) and y.numel()]:
            notes.append(f"not judged, since devices differ in what they hold: output {', '.join(left)}")
        right = True
        for at in judged:
            misfit = self._misfit(at, outputs[at]) if at < min(len(outputs), len(expected)) else None
            score = misfit or self._score_output(at, forms[at], right_forms[at], outputs)
            right &= score.status is Status.PASS
            yield score
        if not self.trial.is_random:
            yield from self._state_scores(tested)
        elif right and self.api.randomness:
            yield from _distribution(self.api.randomness.forward(Draw(self.trial.arguments, outputs)))

    def _state_scores(self, tested: Outcome) -> Iterator[Score]:
        """Of what the call updates and does not return, such as running statistics. They count as further outputs."""
        bench = self.bench
        returned = {y.untyped_storage().data_ptr() for y in bench.first.outputs if isinstance(y, torch.Tensor)}
        states = zip(bench.tensors, bench.first.state, tested.state, strict=False)
        for at, (before, right, after) in enumerate(states):
            unchanged = identical([before.to(right.dtype)], [right])
            if unchanged or right.untyped_storage().data_ptr() in returned or after.shape != right.shape:
                continue
            kind = Kind.ROWWISE if self.api.kind is Kind.POINTWISE else self.api.kind
            looks = self._looks(lambda outcome: outcome.state[at], kind, (before,), None)  # noqa: B023
            score = score_output(len(tested.outputs) + at, after, looks, self.standard)
            yield replace(score, message=score.message and f"(input tensor {at} after the call) {score.message}")

    def _backward_scores(self, tested: Outcome, wanted: list[int], notes: list[str]) -> Iterator[Score]:
        if (incoming := self._incoming_for_other_signs(tested.outputs)) is not None:
            notes.append("the factors have other signs than the bench's, so its incoming gradients follow them")
            flipped = self.on(Bench(replace(self.trial, slots=incoming)))
            yield from flipped._backward_scores(Outcome(flipped.bench.first.outputs, tested.gradients), wanted, notes)
            return
        bench = self.bench
        gradients = {
            at: torch.zeros_like(bench.tensors[at]) if (gradient := tested.gradients[at]) is None else gradient
            for at in wanted
        }
        # The reference may detach a tensor that the device differentiates.
        unknown = [
            at for at in wanted if bench.first.gradients[at] is None and gradients[at].any() and bench.depends_on(at)
        ]
        if left := len(self.trial.wanted) - len(bench.wanted) + len(unknown):
            notes.append(f"the reference has no gradient for {left} of the arguments")
        if len(unknown) == len(wanted):
            raise Skip(SkipReason.NO_REFERENCE, "the reference has no gradient for this call")
        tied = self._differ_by_ties_alone(gradients, wanted)
        if tied:
            notes.append("the gradient goes to other tied inputs than the bench's")
        right = True
        for index, at in enumerate(wanted):
            if at not in unknown:
                score = self._score_gradient(index, at, gradients[at], measured=not (tied or self.trial.is_random))
                right &= score.status is Status.PASS
                yield score
        if self.trial.is_random and right:
            if not (self.api.randomness and self.api.randomness.backward):
                raise Skip(SkipReason.NO_REFERENCE, "the gradient of this random API has no test")
            draw = Draw(self.trial.arguments, tested.outputs, self.trial.incoming(tested.outputs), tested.gradients)
            yield from _distribution(self.api.randomness.backward(draw))

    def _score_gradient(self, index: int, at: int, tested: torch.Tensor, measured: bool) -> Score:
        argument = self.bench.tensors[at]
        if tested.shape != argument.shape:
            return misshapen(index, tested, argument)
        if tested.dtype.itemsize < argument.dtype.itemsize and tested.dtype not in self.trial.uncast[at : at + 1]:
            return _mistyped(index, tested, argument)
        if not measured:
            return _unmeasured(index, tested, argument)
        if tested.dtype.itemsize > argument.dtype.itemsize:  # it is used at the argument's precision
            tested = tested.to(argument.dtype)
        return self._measure_gradient(index, at, tested)

    def _measure_gradient(self, index: int, at: int, tested: torch.Tensor) -> Score:
        return score_output(index, tested, self.gradient_looks(at), self.standard)

    def _measure_output(self, at: int, tested: torch.Tensor) -> Score:
        return score_output(at, tested, self.output_looks(at), self.standard)

    def _differ_by_ties_alone(self, gradients: dict[int, torch.Tensor], wanted: list[int]) -> bool:
        bench = self.bench
        if Kind.RANKING not in (self.api.kind, self.api.gradient) or self.trial.is_random:
            return False
        sides = [(bench.tensors[at], gradients[at], self._gradient(bench.first, at)) for at in wanted]
        if any(x.shape != tested.shape or x.is_complex() or not x.numel() for x, tested, _ in sides):
            return False
        if all(assess(gradients[at], next(self.gradient_looks(at))).status is Status.PASS for at in wanted):
            return False
        if len(sides) > 1:  # an elementwise choice between tensors
            shapes = {x.shape for x, _, _ in sides}
            numbers = [
                torch.arange(x.numel()) if len(shapes) == 1 else torch.zeros(x.numel()).long() for x, _, _ in sides
            ]
            return equal_up_to_ties(sides, numbers)
        return equal_up_to_ties(sides, [contests(sides[0][0].shape, bench.winners(wanted[0]))])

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

    def _gradient(self, outcome: Outcome, at: int) -> torch.Tensor:
        gradient = outcome.gradients[at]
        return torch.zeros_like(self.bench.tensors[at]) if gradient is None else gradient

    def gradient_looks(self, at: int) -> Iterator[Expectation]:
        outputs = self.bench.first.outputs
        kind = self.bench.gradient_kind(at, sum(output.numel() for output in outputs if is_inexact(output)))
        if self.bench.first.gradients[at] is None:  # it must be zero
            kind = Kind.EXACT
        incoming = tuple(gradient for gradient in self.trial.incoming(outputs) if gradient is not None)
        return self._looks(
            lambda outcome: self._gradient(outcome, at), kind, incoming, lambda moved: moved.gradients[at]
        )

    def output_looks(self, at: int) -> Iterator[Expectation]:
        def form(outcome: Outcome) -> Any:
            forms = self.forms(outcome)
            return forms[at] if at < len(forms) else None

        def moved(sensitivity: Outcome) -> Any:
            return sensitivity.outputs[at] if at < len(sensitivity.outputs) else None

        kind = Kind.POINTWISE if self.api.kind is Kind.RANDOM else self.api.kind
        tensors = self._tensors_behind(at)
        operands = tuple(filter(is_inexact, tensors)) or tuple(tensors)
        return self._looks(form, kind, operands, moved, tensors)

    def _tensors_behind(self, output: int) -> list[torch.Tensor]:
        if not has_trait(self.trial.name, Trait.ON_LISTS):
            return self.bench.tensors
        given = (*self.trial.arguments.args, *self.trial.arguments.kwargs.values())
        return leaves_of(torch.Tensor, [x[output : output + 1] if isinstance(x, (tuple, list)) else x for x in given])

    def distance_of_gradient(self, at: int, tested: torch.Tensor) -> float:
        """How far a recorded gradient is from the bench's for one argument."""
        return assess(tested, next(self.gradient_looks(at))).metrics.rms_error

    def _looks(
        self,
        pick: Callable[[Outcome], Any],
        kind: Kind,
        operands: tuple[torch.Tensor, ...],
        pick_sensitivity: Callable[[Outcome], Any] | None,
        inputs: Sequence[torch.Tensor] = (),
    ) -> Iterator[Expectation]:
        """`inputs` are the tensors that the result comes from, if not all of the call's."""
        bench = self.bench
        first = _as_tensor(pick(bench.first))
        look = Expectation(first, kind, operands, control_is_device=self.control_is_device, steps=self.api.steps)
        look.inputs = tuple(filter(is_inexact, inputs or bench.tensors))
        of_gradient = not any(operand is tensor for operand in operands for tensor in bench.tensors)
        look.product = self.api.autocast and self.api.composite and (of_gradient or len(operands) == 2)
        look.plain_sum = self.api.composite and not of_gradient and len(operands) == 1
        numbers = [
            x for x in leaves((self.trial.arguments.args, self.trial.arguments.kwargs)) if type(x) in (int, float)
        ]
        look.has_constant = kind is not Kind.POINTWISE or bool(numbers) or any(x.numel() == 1 for x in look.inputs)
        if self.api.updates and not of_gradient:
            look.before = _updated(first, operands)
        yield look

        def picked(outcome: Outcome | None, pick: Callable[[Outcome], Any] = pick) -> torch.Tensor | None:
            value = None if outcome is None else _as_tensor(pick(outcome))
            return value if isinstance(value, torch.Tensor) and value.shape == first.shape else None

        if (exact := picked(bench.exact)) is None:
            return
        control = picked(bench.native if self.control_is_device and bench.native else bench.control)
        if control is not None and (second := picked(bench.second_control)) is not None:
            control = control.where((control - exact).abs() >= (second - exact).abs(), second)
        look = replace(look, bench=exact, control=exact if control is None else control)
        yield look
        if kind in (Kind.ROWWISE, Kind.SUMMING) and is_inexact(first) and pick_sensitivity:
            look = replace(look, terms=_terms(look), hidden_terms=picked(bench.hidden_terms, pick_sensitivity))
            for draws in _NUDGES:
                yield replace(look, sensitivity=picked(bench.sensitivity(draws), pick_sensitivity))

    def _score_output(self, at: int, tested: Any, expected: Any, outputs: list[Any]) -> Score:
        given, expected = _as_tensor(tested), _as_tensor(expected)
        if not isinstance(expected, torch.Tensor) or not isinstance(given, torch.Tensor):
            score = Score(at, Status.PASS, type(expected).__name__, type(tested).__name__, ())
            if _plain_name(tested) == _plain_name(expected):
                return score
            message = f"is {str(tested)[:80]}, expected {str(expected)[:80]}"
            return replace(score, status=Status.ERROR, message=message, failure=Failure.VALUES)
        if self.trial.is_random or self.api.kind is Kind.SHAPE_ONLY:
            return _unmeasured(at, given, expected)
        if at in self.api.statistics and given.numel() == expected.numel():
            given = given.reshape(expected.shape)
        if given.shape != expected.shape:
            return misshapen(at, given, expected)
        if is_inexact(given) and (self.api.canonical or not isinstance(tested, torch.Tensor)):
            # A canonical form or a Python number has the precision of what it was made from.
            source = next(filter(is_inexact, (*outputs[at : at + 1], *outputs, *self.bench.tensors)), given).dtype
            if given.is_complex() == source.is_complex or source.is_complex:
                given = given.to(source if given.is_complex() else source.to_real())
            elif source.itemsize <= 4:
                given = given.to(torch.complex64)
        score = self._measure_output(at, given)
        if score.status is Status.PASS and at < min(len(outputs), len(self.bench.first.outputs)):
            return self._narrow_integers(at, outputs[at]) or score
        return score

    def _misfit(self, at: int, tested: Any) -> Score | None:
        """The score of an output whose shape or dtype is wrong."""
        expected = self.bench.first.outputs[at]
        if not isinstance(tested, torch.Tensor) or not isinstance(expected, torch.Tensor) or at in self.api.statistics:
            return None
        if tested.shape != expected.shape and not (self.api.data_shaped and self.trial.is_random):
            return misshapen(at, tested, expected)
        if _category(tested.dtype) == _category(expected.dtype):
            named = {dtype for dtype in self.bench.named_dtypes if _category(dtype) == _category(tested.dtype)}
            # A further output may be a statistic, which stays in float32 beside half-precision inputs.
            may_be_wider = tested.dtype.itemsize < 4 and len(self.bench.first.outputs) > 1 and self._is_reduced(tested)
            if not is_inexact(tested) or (named == {tested.dtype} and not may_be_wider and not self.api.casts):
                return None
        # Only the dumped precision shows what the promotion rules give.
        native = self.bench.native.outputs[at] if self.bench.native else None
        return (
            _mistyped(at, tested, native) if isinstance(native, torch.Tensor) and native.dtype != tested.dtype else None
        )

    def _is_reduced(self, output: torch.Tensor) -> bool:
        return output.numel() < max(y.numel() for y in self.bench.first.outputs if isinstance(y, torch.Tensor))

    def _narrow_integers(self, at: int, tested: Any) -> Score | None:
        """They are right here, and wrap round on larger tensors."""
        expected = self.bench.first.outputs[at]
        if self.api.any_integer_width or not (is_integer(tested) and is_integer(expected)):
            return None
        narrow = tested.dtype.itemsize < expected.dtype.itemsize
        return replace(_mistyped(at, tested, expected), status=Status.WARNING) if narrow else None

    @cached_property
    def _wide_arguments(self) -> Arguments:
        return self.bench.arguments_at(None if self.api.kind in UNROUNDED_KINDS else torch.float64)

    def canonical(self, outputs: list[Any]) -> list[Any]:
        if not self.api.canonical:
            return outputs
        if self.api.kind not in UNROUNDED_KINDS:
            outputs = [x.to(raise_dtype(x.dtype, torch.float64)) if is_inexact(x) else x for x in outputs]
        return self.api.canonical(self._wide_arguments, list(outputs))

    def forms(self, outcome: Outcome) -> list[Any]:
        """The canonical outputs of one of the bench's own outcomes."""
        if id(outcome) not in self._canonical_forms:
            self._canonical_forms[id(outcome)] = self.canonical(outcome.outputs)
        return self._canonical_forms[id(outcome)]


def _updated(result: torch.Tensor, operands: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
    """The operand that a result is nearest to."""
    start = result.reshape(-1)[:_TELLING_ELEMENTS]
    alike = (operand for operand in operands if operand.shape == result.shape and operand.is_floating_point())
    return min(alike, key=lambda x: peak(x.reshape(-1)[:_TELLING_ELEMENTS] - start), default=None)


def _terms(look: Expectation) -> int:
    """About how many terms each element adds up, from the sizes alone."""
    results = max(look.bench.numel(), 1)
    factors = {id(x): x for x in (*look.operands, *look.inputs)}.values()
    largest, *others = sorted((x.numel() for x in factors), reverse=True) or [1]
    if look.product and others:
        return math.isqrt(largest * others[0] // results)
    return largest // results if largest > results else max(look.bench.shape, default=1)


def _as_tensor(value: Any) -> Any:
    dtype = _NUMBER_DTYPES.get(type(value))
    if dtype is None or (dtype == torch.int64 and abs(value) >= 2**63):
        return value
    return torch.tensor(value, dtype=dtype)


def _plain_name(value: Any) -> str:
    """Dtypes of both frameworks compare by name."""
    return str(getattr(value, "name", value)).lower().removeprefix("torch.")


def _category(dtype: torch.dtype) -> str:
    if dtype.is_complex or dtype.is_floating_point:
        return "complex" if dtype.is_complex else "real"
    return "bool" if dtype == torch.bool else "integer"


def _unmeasured(index: int, tested: torch.Tensor, expected: torch.Tensor) -> Score:
    return Score(index, Status.PASS, dtype_name(expected.dtype), dtype_name(tested.dtype), tuple(tested.shape))


def misshapen(index: int, tested: torch.Tensor, expected: torch.Tensor, why: str = "") -> Score:
    message = f"has shape {tuple(tested.shape)}, " + (f"but {why}" if why else f"expected {tuple(expected.shape)}")
    return replace(_unmeasured(index, tested, expected), status=Status.ERROR, message=message, failure=Failure.SHAPE)


def _mistyped(index: int, tested: torch.Tensor, expected: torch.Tensor) -> Score:
    message = f"has dtype {dtype_name(tested.dtype)}, expected {dtype_name(expected.dtype)}"
    return replace(_unmeasured(index, tested, expected), status=Status.ERROR, message=message, failure=Failure.DTYPE)


def _complaint(index: int, failure: Failure, message: str) -> Score:
    return Score(index, Status.ERROR, "", "", (), message=message, failure=failure)


def _distribution(complaint: str | None) -> list[Score]:
    return [] if complaint is None else [_complaint(0, Failure.DISTRIBUTION, complaint)]
