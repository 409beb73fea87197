"""Holds a composite call against its program on the bench, and its gradients against the derivative of that."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from checker.devices.base import Skip
from checker.dump.model import CompositeKind, tensor_specs
from checker.inputs.files import torch_dtype
from checker.judge.bench import Bench, Outcome
from checker.judge.comparison import Comparison, misshapen
from checker.judge.observations import BACKWARD, FORWARD, Observation
from checker.judge.programs import Chain
from checker.plan.case import Case
from checker.records import Score, SkipReason, Status
from checker.scoring.blocks import peak
from checker.scoring.chain import Honest, score_chain
from checker.scoring.precision import is_inexact, precision_of

_UNEXPLAINED = "its recorded calls do not give its output: one of them is wrong, or a kernel that is not seen took part"
_NOT_THE_DERIVATIVE = "its backward is not its forward's derivative, and need not be: {}"
_STRAIGHT_THROUGH = "it hands the incoming gradient on unchanged, which a straight-through estimator does on purpose"
_SYNTHESISED = "this is on synthesised inputs; check=True or the task tensor judges the real ones"
_RELATED_INPUTS = (
    "on synthesised inputs its backward is not its forward's derivative, but it may rely on what its constant inputs "
    "hold, as with rotary tables; use check=True or the task tensor"
)
_OUTSIDE_DOMAIN = "its calls give NaN on synthesised inputs; use check=True or the task tensor"


class ChainComparison(Comparison):
    """Errors add up along a chain, so the limits come from the error of the same chain at the recorded dtypes."""

    def __init__(self, bench: Bench, case: Case) -> None:
        super().__init__(bench, "budget")
        assert case.call.composite is not None
        self._case, self._composite = case, case.call.composite
        self._narrowest = torch_dtype(self._composite.forward.narrowest)
        self._is_compiled = self._composite.kind is CompositeKind.COMPILED

    def observe_forward(self, tested: Outcome) -> Observation:
        observation = self._observe(FORWARD, lambda _: self._outputs(tested))
        if not self._is_compiled:
            observation.inapplicable = SkipReason.OPAQUE, _UNEXPLAINED
        self._explains_outputs = self._is_compiled or not observation.mismatches
        return observation

    def observe_backward(self, tested: Outcome, known: Sequence[int] | None = None) -> Observation:
        wanted = [at for at in self.bench.wanted if known is None or at in known]
        observation = self._observe(BACKWARD, lambda notes: self._gradients(tested, wanted, notes))
        if not observation.mismatches:
            return observation
        is_straight = self._is_straight_through([tested.gradients[at] for at in wanted])
        if departure := self._departure(is_straight):
            observation.inapplicable = SkipReason.NO_REFERENCE, _NOT_THE_DERIVATIVE.format(departure)
        elif self._composite.kind is CompositeKind.SUBCLASS:
            observation.inapplicable = SkipReason.OPAQUE, _NOT_THE_DERIVATIVE.format("the subclass may have its own")
        elif self._case.replay and self._has_constant_inputs:
            observation.inapplicable = SkipReason.OPAQUE, _RELATED_INPUTS
        elif is_straight:
            observation.doubt = _STRAIGHT_THROUGH
        elif self._case.replay:
            observation.doubt = _SYNTHESISED
        return observation

    def _outputs(self, tested: Outcome) -> Iterator[Score]:
        expected = self.bench.first.outputs
        pairs = [(at, y) for at, y in enumerate(expected) if y is not None]
        for (at, output), spec in zip(pairs, tensor_specs(self._case.call.outputs), strict=True):
            if self._case.replay and output.isnan().any() and spec.max == spec.max:
                raise Skip(SkipReason.OPAQUE, _OUTSIDE_DOMAIN)
            yield self._score(at, tested.outputs[at], partial(_output, at=at))

    def _gradients(self, tested: Outcome, wanted: list[int], notes: list[str]) -> Iterator[Score]:
        if not self._explains_outputs:
            raise Skip(SkipReason.OPAQUE, _UNEXPLAINED)
        needing = sum(bool(spec.requires_grad) for spec in tensor_specs(self._case.call.args))
        if self._composite.kind is CompositeKind.FUNCTION and needing > len(wanted):
            notes.append(f"not judged: it gives no gradient for {needing - len(wanted)} of the tensors that need one")
        judged = [at for at in wanted if self._is_compiled or self._has_derivative(at, tested.gradients[at])]
        if not judged:
            flat = "the derivative is zero, as that of rounding is"
            raise Skip(SkipReason.NO_REFERENCE, _NOT_THE_DERIVATIVE.format(flat))
        if left := len(wanted) - len(judged):
            notes.append(f"not judged: the gradient of {left} of the tensors, for which the derivative is zero")
        for index, at in enumerate(judged):
            yield self._score(index, self._gradient(tested, at), partial(self._gradient, at=at), at)

    def _has_derivative(self, at: int, tested: torch.Tensor | None) -> bool:
        """Where the forward does not move with a tensor, any other gradient than zero is a surrogate."""
        return bool(self._gradient(self.bench.first, at).any()) or tested is None or not tested.any()

    def _score(self, index: int, tested: torch.Tensor, pick: Callable[[Outcome], Any], at: int | None = None) -> Score:
        """`at` is the tensor whose gradient it is. Costlier evidence is gathered only while it is over its limit."""
        expected, bench = pick(self.bench.first), self.bench
        if tested.shape != expected.shape:
            return misshapen(index, tested, expected)
        if self._is_compiled and self._has_blanks and is_inexact(tested):
            tested = tested.masked_fill(expected.isnan(), math.nan)
        honest = Honest(self._narrowest, self._composite.forward.has_kinks)
        if (score := score_chain(index, tested, expected, honest)).status is Status.PASS:
            return score
        honest.control = pick(bench.native) if bench.native else None
        honest.own_roundings = None if at is None else self._own_roundings.get(at)
        if (score := score_chain(index, tested, expected, honest)).status is Status.PASS:
            return score
        honest.nudged = [pick(outcome) for outcome in self._nudged]
        return score_chain(index, tested, expected, honest)

    @cached_property
    def _own_roundings(self) -> dict[int, torch.Tensor]:
        """A backward may lose digits where its forward's derivative does not, as 1 - tanh(x)^2 does in bfloat16."""
        chain, bench = self.api.reference, self.bench
        assert isinstance(chain, Chain)
        incoming = [
            torch.zeros_like(output) if gradient is None and output is not None else gradient
            for output, gradient in zip(bench.first.outputs, self.trial.incoming(bench.first.outputs), strict=True)
        ]
        rounded, exact = (chain.own_gradients(bench.tensors, incoming, each) for each in (None, bench.precision))
        pairs = enumerate(zip(rounded, exact, strict=False))
        return {at: one.to(other.dtype) - other for at, (one, other) in pairs if is_inexact(one) and is_inexact(other)}

    @cached_property
    def _nudged(self) -> list[Outcome]:
        """The bench on inputs that are a rounding away, to either side, so that each tie is broken both ways."""
        precision, arguments = precision_of(self._narrowest), self.bench.arguments_at(self.bench.precision)
        outcomes = []
        for sign in (1, -1):
            generator = torch.Generator().manual_seed(self.trial.seed)

            def nudged(tensor: Any, sign: int = sign, generator: torch.Generator = generator) -> Any:
                if not is_inexact(tensor):
                    return tensor
                noise = torch.rand(tensor.shape, generator=generator).sub_(0.5).mul_(sign * precision.eps)
                size = tensor.abs().clamp_min(min(peak(tensor), 1.0) * precision.accumulator_eps)
                return (tensor + noise * size.nan_to_num(0, 0, 0) * precision.slack).to(tensor.dtype)

            tensors = list(map(nudged, arguments.tensors))
            slots = [g if g is None else nudged(g.to(self.bench.precision or g.dtype)) for g in self.trial.slots]
            moved = replace(self.trial, arguments=self.trial.arguments.with_tensors(tensors), slots=slots)
            outcomes.append(Bench(moved).first)
        return outcomes

    def _departure(self, is_straight: bool) -> str:
        forward, backward = self._composite.forward, self._composite.backward
        if departure := forward.departure or (backward and backward.departure):
            return departure
        if self._is_compiled:
            return ""
        outputs = [output for output in self.bench.first.outputs if is_inexact(output)]
        if all(any(_same(output, tensor) for tensor in self.bench.tensors) for output in outputs):
            return "its forward changes nothing, so it exists to change the gradient"
        return _STRAIGHT_THROUGH if is_straight and forward.has_kinks else ""

    def _is_straight_through(self, gradients: list[Any]) -> bool:
        incoming = [slot for slot in self.trial.slots if slot is not None]
        handed_on = (g is not None and any(_same(g, slot) for slot in incoming) for g in gradients)
        return not self._is_compiled and all(handed_on)

    @cached_property
    def _has_blanks(self) -> bool:
        """A program has NaN for the memory that `empty` leaves unset."""
        fills = (step.args[-1] for step in self._composite.forward.steps if step.api == "Torch.full" and step.args)
        return any(isinstance(fill, float) and math.isnan(fill) for fill in fills)

    @property
    def _has_constant_inputs(self) -> bool:
        tensors = enumerate(self.bench.tensors)
        return any(is_inexact(tensor) and tensor.numel() > 1 and at not in self.bench.wanted for at, tensor in tensors)


def _output(outcome: Outcome, at: int) -> Any:
    return outcome.outputs[at]


def _same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and is_inexact(right) and torch.equal(left.to(right.dtype), right)
