"""Runs a trial's reference at each precision that the verdict may ask for, and each only when it is asked for."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from bench_functions.api import Arguments, Kind
from bench_functions.rounding import ROUNDS_EARLY
from bench_functions.trees import leaves
from checker.devices.autograd import TorchExecution
from checker.devices.base import Gradients, Skip, writes_arguments
from checker.devices.messages import gist, is_out_of_memory
from checker.dump.model import TensorSpec
from checker.inputs.synthesis import synthesise
from checker.judge.products import BenchMode, fast_products
from checker.judge.trial import Trial
from checker.records import SkipReason
from checker.scoring.blocks import finite_magnitude, identical, peak
from checker.scoring.masks import filled, without_fill
from checker.scoring.precision import is_inexact, precision_of

UNROUNDED_KINDS = (Kind.EXACT, Kind.RANKING, Kind.SHAPE_ONLY)
_NUDGE = 2.0**-40  # the relative change of the inputs that measures sensitivity
_JUMP = 2.0**-24  # of the tensors' size: a nudge that moves an element this far has crossed a step


@dataclass
class Outcome:
    outputs: list[Any]  # flat
    gradients: Gradients = field(default_factory=list)  # per tensor among the arguments; empty without a backward
    state: list[torch.Tensor] = field(default_factory=list)  # those tensors afterwards, if the call may write to them


# Of a tensor and its place among the arguments, which an incoming gradient does not have.
Change = Callable[[torch.Tensor, int | None], torch.Tensor]


def unchanged(tensor: torch.Tensor, _place: int | None) -> torch.Tensor:
    return tensor


def raise_dtype(dtype: torch.dtype, least: torch.dtype | None) -> torch.dtype:
    if least is None or not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    least = least.to_complex() if dtype.is_complex else least
    return least if least.itemsize > dtype.itemsize else dtype


def precision_above(dtypes: set[torch.dtype]) -> torch.dtype:
    sizes = [dtype.to_real().itemsize for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return torch.float32 if max(sizes, default=4) < 4 else torch.float64


@contextmanager
def default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    """Raises what is computed from integers or from no tensor at all."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _WideLogSoftmax(BenchMode):
    """torch's CPU kernel rounds its sum to half precision, and so loses a class that is nearly certain."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._log_softmax.default:
            return func(args[0].float(), *args[1:]).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class Bench:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.wanted = trial, list(trial.wanted)
        self.tensors = trial.arguments.tensors
        self._streams, self._draws = itertools.count(), 0
        self._moved: list[Any] = []
        self._gradient_error: Exception | None = None
        self.precision = self._raised_precision()
        started = time.monotonic()
        self.first = self._first()
        self.seconds = time.monotonic() - started

    def require_gradients(self) -> None:
        if self.trial.backward_skip:
            raise self.trial.backward_skip
        if self._gradient_error and not self.wanted:
            raise Skip(SkipReason.NO_REFERENCE, f"the reference has no gradient: {gist(self._gradient_error)}")
        if not self.wanted or all(gradient is None for gradient in self.trial.incoming(self.first.outputs)):
            raise Skip(SkipReason.CANNOT_REBUILD, "no floating-point gradient passes through this call")

    def depends_on(self, at: int) -> bool:
        """Whether the outputs move with a tensor for which the reference gives no gradient."""
        moved = self._attempt(self.precision, (), lambda x, place: x * 0.75 + 0.125 if place == at else x)
        return moved is None or not identical(moved.outputs, self.first.outputs)

    def winners(self, at: int) -> list[torch.Tensor]:
        """Of an operator that picks among one tensor's elements: the flat indices that win, if they rise or fall."""
        shape, count = self.tensors[at].shape, self.tensors[at].numel()
        rising = torch.arange(count, dtype=torch.float64).reshape(shape)
        picks = []
        for sign in (1, -1):
            arguments = self.arguments_at(torch.float64)
            tensors = [sign * rising if place == at else x for place, x in enumerate(arguments.tensors)]
            outputs = TorchExecution(self.trial.api.reference, arguments.with_tensors(tensors), (), False).forward()
            picked = torch.cat([sign * y.reshape(-1) for y in outputs if is_inexact(y)])
            picks.append(picked.nan_to_num(0).clamp(0, count - 1))
        return picks

    def gradient_kind(self, at: int, output_elements: int) -> Kind:
        api = self.trial.api
        if api.gradient is not None:
            return Kind.SUMMING if api.gradient is Kind.RANKING else api.gradient
        if api.kind is Kind.RANKING or self.tensors[at].numel() < output_elements:
            return Kind.SUMMING
        return Kind.POINTWISE if api.kind is Kind.RANDOM else api.kind

    @cached_property
    def named_dtypes(self) -> set[torch.dtype]:
        """Of the tensors and the dtype arguments."""
        given = leaves((self.trial.arguments.args, self.trial.arguments.kwargs))
        return {leaf for leaf in given if isinstance(leaf, torch.dtype)} | {tensor.dtype for tensor in self.tensors}

    def _raised_precision(self) -> torch.dtype | None:
        trial = self.trial
        elements = sum(math.prod(output.shape) for output in trial.recorded) if trial.recorded else 2**62
        kinds = {trial.api.kind, *(self.gradient_kind(at, elements) for at in self.wanted)}
        if kinds <= set(UNROUNDED_KINDS):
            return None
        return precision_above(self.named_dtypes | {output.dtype for output in trial.recorded})

    def _first(self) -> Outcome:
        try:
            return self._run(self.precision, self.wanted)
        except Exception as error:
            if not self.wanted or is_out_of_memory(error):
                raise
            self._gradient_error = error
        # torch refuses to differentiate some arguments, such as a loss's weights.
        self.wanted = [at for at in self.wanted if self._attempt(self.precision, [at])]
        return self._run(self.precision, self.wanted)

    @cached_property
    def exact(self) -> Outcome:
        if self.precision is not torch.float32:
            return self.first
        return self._attempt(torch.float64, self.wanted) or self.first

    @cached_property
    def native(self) -> Outcome | None:
        """At the dumped dtypes; None where torch has no such kernel."""
        return self.first if self.precision is None else self._attempt(None, self.wanted)

    @cached_property
    def control(self) -> Outcome | None:
        """What an honest kernel would give, but for the last rounding."""
        api = self.trial.api
        if not api.composite and self.precision is torch.float32 and (api.saturates or api.kind is Kind.ROWWISE):
            with _WideLogSoftmax():
                return self._attempt(None, self.wanted) or self.first
        if not api.composite and self.native:
            return self.native
        return self.first if self.precision is torch.float32 else self._attempt(torch.float32, self.wanted)

    @cached_property
    def second_control(self) -> Outcome | None:
        if not self.trial.api.two_controls:
            return None
        token = ROUNDS_EARLY.set(True)
        try:
            return self._attempt(None, self.wanted)
        finally:
            ROUNDS_EARLY.reset(token)

    def sensitivity(self, draws: int) -> Outcome | None:
        """How far each element moves per relative change of the inputs: the size of the terms that cancel in it.

        It is the largest move in so many random draws, and the tensors of an earlier answer are updated in place.
        """
        streams = self._streams

        def nudged(tensor: torch.Tensor, _place: int | None = None) -> torch.Tensor:
            if not is_inexact(tensor):
                return tensor
            noise = synthesise(TensorSpec("float64", tuple(tensor.shape)), (self.trial.seed, 1, next(streams)))
            if tensor.numel() <= 2:  # these would be the extremes every time
                noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(next(streams))).double()
            if (fill := filled(tensor)) is not None:  # equal fills cancel exactly, and a nudge would make them differ
                noise.masked_fill_(fill, 0)
            return tensor * noise.mul_(_NUDGE).add_(1)

        exact = self.exact.outputs + self.exact.gradients
        if not self._draws:
            self._moved = [
                torch.zeros(x.shape, dtype=torch.float64) if is_inexact(x) and not x.is_meta else None for x in exact
            ]
        moved = self._moved
        operands = [x for x in self.tensors + self.trial.slots if x is not None and is_inexact(x)]
        terms = max((peak(without_fill(x)) for x in operands), default=0.0)
        while self._draws < draws:
            # What a kernel saves for its gradient is rounded too, as softmax's output is.
            saved = saved_tensors_hooks(lambda x: nudged(x.detach()), lambda x: x)
            with nullcontext() if self.trial.api.composite else saved:
                if not (draw := self._attempt(torch.float64, self.wanted, nudged)):
                    return None
            self._draws += 1
            for total, before, after in zip(moved, exact, draw.outputs + draw.gradients, strict=False):
                if total is not None and is_inexact(after) and after.shape == before.shape:
                    change = finite_magnitude(after - before)
                    change.masked_fill_(change > _JUMP * max(terms, peak(before)), 0)
                    torch.maximum(total, change.div_(_NUDGE), out=total)
        count = len(self.exact.outputs)
        return Outcome(moved[:count], moved[count:])

    @cached_property
    def hidden_terms(self) -> Outcome | None:
        """No nudge shows what cancels in p - 1. On flat logits nothing cancels, so the results there have its size."""
        if not self.trial.api.saturates:
            return None
        flat = self._attempt(torch.float64, self.wanted, lambda x, place: torch.zeros_like(x) if place == 0 else x)
        if not flat:
            return None
        # A probability is as precise as the logsumexp that it is taken from. That is its worst error, with no slack.
        logits = max(1.0, peak(without_fill(self.tensors[0]))) / precision_of(self.tensors[0].dtype).slack

        axis = min(1, self.tensors[0].dim() - 1)
        flat_loss = math.log(max(self.tensors[0].shape[axis], 3))
        outputs = [finite_magnitude(y) * (logits / flat_loss) if is_inexact(y) else None for y in flat.outputs]
        gradients: Gradients = [None] * len(flat.gradients)
        if flat.gradients and flat.gradients[0] is not None and not flat.gradients[0].is_meta:
            size = finite_magnitude(flat.gradients[0])
            gradients[0] = size.where(2 * size >= size.amax(axis, keepdim=True), 0) * logits  # only at the targets
        return Outcome(outputs, gradients)

    def arguments_at(self, precision: torch.dtype | None) -> Arguments:
        tensors = [self._raised(at, tensor, precision) for at, tensor in enumerate(self.tensors)]
        return with_dtypes_raised(self.trial.arguments, tensors, precision)

    def _raised(
        self, at: int | None, tensor: torch.Tensor, precision: torch.dtype | None, change: Change = unchanged
    ) -> torch.Tensor:
        tensor = tensor if self.trial.api.reads_layout and at is not None else tensor.contiguous()
        return change(tensor.to(raise_dtype(tensor.dtype, precision)), at)

    def _attempt(
        self, precision: torch.dtype | None, wanted: Sequence[int], change: Change = unchanged
    ) -> Outcome | None:
        try:
            return self._run(precision, wanted, change)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None

    def _run(self, precision: torch.dtype | None, wanted: Sequence[int], change: Change = unchanged) -> Outcome:
        tensors = [self._raised(at, tensor, precision, change) for at, tensor in enumerate(self.tensors)]
        return self._execute(self.trial, tensors, wanted, precision, change)

    def _execute(
        self,
        trial: Trial,
        tensors: list[torch.Tensor],
        wanted: Sequence[int],
        precision: torch.dtype | None,
        change: Change,
    ) -> Outcome:
        """The tensors are the trial's, raised and changed."""
        api, arguments = trial.api, with_dtypes_raised(trial.arguments, tensors, precision)
        writes = writes_arguments(api, arguments)
        if writes:
            arguments = arguments.with_tensors([tensor.clone() for tensor in arguments.tensors])
        # Where float32 is the dumped precision, its control is to be torch's own kernel.
        with default_dtype(precision), fast_products(tensors if self.precision is torch.float32 else ()):
            execution = TorchExecution(api.reference, arguments, wanted, writes)
            outcome = Outcome(execution.forward(), state=execution.arguments_after() if writes else [])
            if wanted:
                incoming = trial.incoming(outcome.outputs)
                outcome.gradients = execution.backward(
                    [g if g is None else self._raised(None, g, precision, change) for g in incoming]
                )
            return outcome


def with_dtypes_raised(arguments: Arguments, tensors: list[torch.Tensor], precision: torch.dtype | None) -> Arguments:
    # An 8-bit dtype names a format to quantise to.
    return arguments.with_tensors(
        tensors, lambda x: raise_dtype(x, precision) if isinstance(x, torch.dtype) and x.itemsize > 1 else x
    )
