"""Runs the recorded program of a composite call. Each step is a row of the catalogue, and nothing else is called."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from bench_functions.api import Api, Arguments, Function, Kind, Unsupported
from bench_functions.catalogue import lookup
from bench_functions.trees import leaves, leaves_of, map_leaves
from bench_functions.written import giving_written
from checker.devices.base import Skip, writes_arguments
from checker.devices.messages import gist, is_out_of_memory
from checker.devices.resolve import NAMESPACES, resolve
from checker.dump.model import Call, Composite, Program, Ref, Step
from checker.errors import InputError
from checker.inputs.arguments import build_arguments
from checker.inputs.files import torch_dtype
from checker.judge.bench import default_dtype, raise_dtype
from checker.records import SkipReason

Tensors = dict[int | None, Any]  # by their number in the program
# No eager step has a record of these: the first computes nothing, and the second is the compiler's `addcmul`.
_ONLY_IN_PROGRAMS = {
    "Torch.tensor": Api(torch.tensor, Kind.EXACT),
    "prims.fma": Api(lambda a, b, c: a * b + c, Kind.ROWWISE),
}


class Steps:
    """A program that is ready to run. Raises Skip if the catalogue cannot express it."""

    def __init__(self, framework: str, program: Program) -> None:
        self.program = program
        self._calls = [(step, *_prepared(framework, step)) for step in program.steps]
        self.writes = any(writes_arguments(row, arguments) for _, row, arguments in self._calls)

    def run(
        self,
        tensors: Tensors,
        given: Sequence[Any],
        function_of: Callable[[str, Api], Function],
        precision: torch.dtype | None = None,
    ) -> list[Any]:
        """Adds to `tensors`. With `precision`, no step casts to a narrower dtype."""

        def bound(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return tensors[leaf.number]
            # An 8-bit dtype names a format to quantise to.
            return raise_dtype(leaf, precision) if isinstance(leaf, torch.dtype) and leaf.itemsize > 1 else leaf

        tensors.update(zip(self.program.inputs, given, strict=True))
        device = next((tensor.device.type for tensor in given if tensor is not None and not tensor.is_cpu), "cpu")
        for step, row, arguments in self._calls:
            call = Arguments(*map_leaves(bound, (arguments.args, arguments.kwargs)))
            if row.randomness and row.randomness.applies(call):
                raise Skip(SkipReason.OPAQUE, f"it draws at random ({step.api}), and the draw cannot be repeated")
            casting = step.autocast and precision is None
            with (
                torch.autocast(device, torch_dtype(str(step.autocast))) if casting else nullcontext(),
                torch.no_grad() if step.no_grad else nullcontext(),
            ):
                results = leaves_of(torch.Tensor, [_call(function_of(step.api, row), call)])
            tensors.update(zip(step.results, results, strict=False))
        return [None if number is None else tensors[number] for number in self.program.results]


def _prepared(framework: str, step: Step) -> tuple[Api, Arguments]:
    if (row := _ONLY_IN_PROGRAMS.get(step.api) or lookup(framework, step.api)) is None:
        raise Skip(SkipReason.OPAQUE, f"it calls {step.api}, for which the catalogue has no reference")
    try:
        arguments = build_arguments(Call(step.api, step.api, step.args, step.kwargs), lambda _: torch.empty(0))
    except InputError as error:
        raise Skip(SkipReason.CANNOT_REBUILD, f"in its call of {step.api}, {error}") from error
    if step.api.endswith(".view") and any(isinstance(leaf, torch.dtype) for leaf in leaves(arguments.args)):
        raise Skip(SkipReason.OPAQUE, "it reads the bits of a tensor as another dtype, which no wider bench can")
    return row, arguments


def _call(function: Function, call: Arguments) -> Any:
    """Autograd refuses `out`, but follows a copy into it."""
    out = call.kwargs.pop("out", None)
    result = function(*call.args, **call.kwargs)
    if out is None:
        return result
    for target, values in zip(leaves([out]), leaves([result]), strict=True):
        if target.shape != values.shape:
            raise Unsupported("a call resizes its `out`")
        target.copy_(values)
    return out


class Chain:
    """The reference of a composite call: its forward steps, whose derivative autograd takes."""

    def __init__(self, framework: str, composite: Composite) -> None:
        self._framework = framework
        self._forward = Steps(framework, composite.forward)
        self._backward: Steps | None = None
        self.backward_skip: Skip | None = None  # why a Function's own backward steps cannot be run
        if composite.backward and not composite.backward.gap:
            try:
                self._backward = Steps(framework, composite.backward)
            except Skip as skip:
                self.backward_skip = skip
        self._narrowest = torch_dtype(composite.forward.narrowest)

    def __call__(self, *given: torch.Tensor, narrowest: torch.dtype) -> list[Any]:
        """The bench raises `narrowest` as it does any dtype argument, and so tells at which precision it works."""
        precision = None if narrowest is self._narrowest else narrowest
        # Code that autograd never saw may overwrite what a derivative needs.
        with saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x) if self._forward.writes else nullcontext():
            return self._forward.run({}, given, _reference, precision)

    def own_gradients(self, given: Sequence[Any], incoming: Sequence[Any], precision: torch.dtype | None) -> list[Any]:
        """What a Function's own backward steps give on the bench. Empty if they are not known, or do not run there."""
        if self._backward is None:
            return []
        tensors: Tensors = {}
        with suppress(Skip, RuntimeError, Unsupported), default_dtype(precision):
            self._forward.run(tensors, _copies(given, precision), _reference, precision)
            return self._backward.run(tensors, _copies(incoming, precision), _reference, precision)
        return []

    def on_device(self, *given: torch.Tensor, narrowest: torch.dtype) -> Any:
        if self._backward is None:
            return self._launch(self._forward, {}, given)
        tensors: Tensors = {}
        backward = self._backward
        return _WithOwnBackward.apply(
            lambda given: self._launch(self._forward, tensors, given),
            lambda incoming: self._launch(backward, tensors, incoming),
            *given,
        )

    def _launch(self, steps: Steps, tensors: Tensors, given: Sequence[Any]) -> list[Any]:
        """Each step is replayed in a row of its own too, and a device that raises is reported there."""

        def function_of(name: str, row: Api) -> Function:
            return giving_written(name, resolve(name, row, NAMESPACES[self._framework]))

        try:
            return steps.run(tensors, given, function_of)
        except Exception as error:
            if isinstance(error, Skip) or is_out_of_memory(error):
                raise
            raise Skip(
                SkipReason.CANNOT_REBUILD, f"its calls do not run on synthesised inputs: {gist(error)}"
            ) from error


class _WithOwnBackward(torch.autograd.Function):
    """Both directions work on copies, since the steps may write to anything."""

    @staticmethod
    def forward(context: Any, forward: Function, backward: Function, *given: torch.Tensor) -> tuple[Any, ...]:
        context.run_backward = backward
        return _copies(forward(_copies(given)))

    @staticmethod
    def backward(context: Any, *incoming: Any) -> tuple[Any, ...]:
        return None, None, *context.run_backward(_copies(incoming))


def _reference(_name: str, row: Api) -> Function:
    return row.reference


def _copies(tensors: Sequence[Any], precision: torch.dtype | None = None) -> tuple[Any, ...]:
    return tuple(None if x is None else x.to(raise_dtype(x.dtype, precision), copy=True) for x in tensors)
