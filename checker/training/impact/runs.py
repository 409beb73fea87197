"""Runs the user's step from the same state, again and again."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bench_functions.trees import leaves
from checker.dump.dtypes import is_floating
from checker.errors import OptionError
from checker.frameworks.base import Framework
from checker.inputs.files import torch_dtype
from checker.scoring.blocks import identical
from checker.training.impact.listener import Draws, RunListener
from checker.training.impact.state import State, optimizers_of, put, values_of
from checker.training.impact.suspects import flagged_in
from checker.training.loop import loop_of
from checker.training.patches import Patches
from checker.training.record import Recording
from checker.training.substitution.bridge import on_bench
from checker.training.substitution.choice import Tally
from checker.training.substitution.substituter import bridge_of
from checker.training.wrapping import wrap

Tensors = dict[str, torch.Tensor]  # on the host, by the parameter's name
_EXPECTED = {
    "pytorch": "`step()` must return the loss, and leave the gradients on the model",
    "mindspore": "`step()` must return the loss and the gradients, as a function from `value_and_grad` does",
}


@dataclass
class StepResult:
    loss: torch.Tensor
    gradients: Tensors
    weights: Tensors  # those that the step has changed
    tally: Tally
    dtypes: set[torch.dtype]  # that gradients pass through


class Stepper:
    def __init__(
        self, step: Callable[[], Any], framework: Framework, models: list[Any], optimizer: Any, modules: Sequence[Any]
    ) -> None:
        self._step, self.framework, self._optimizer, self._modules = step, framework, optimizer, modules
        self._bridge, self._models = bridge_of(framework), models
        self._parameters = {
            f"{number}.{name}" if len(models) > 1 else name: parameter
            for number, model in enumerate(models)
            for name, parameter in framework.named_parameters(model)
            if parameter.requires_grad
        }
        if not self._parameters:
            raise OptionError("the model has no parameter that needs a gradient")
        optimizers = optimizers_of(framework, self._parameters.values())
        self._state = State(self._bridge, models, optimizers if optimizer is None else [optimizer, *optimizers])
        self._draws: Draws = {}
        self.weights = self._on_host(self._parameters)
        self.runs = 0

    def run(self, globs: Sequence[str] = (), apis: Sequence[str] | None = None, nudge: float = 0.0) -> StepResult:
        """With the calls substituted that match `globs` and, if it is given, are of one of `apis`.

        `nudge` is the eps of a dtype: each weight is first moved by up to one step of that dtype.
        """
        tally = Tally(globs)
        listener = RunListener(self.framework, tally, self._draws, modules=self._modules, apis=apis)
        self.runs += 1
        try:
            if nudge:
                self._nudge(nudge)
            with listener.installed(), self._gradients_before_update() as early:
                loss, gradients = self._read(self._step())
                found = early or self._on_host(gradients)
                if self._optimizer is not None and not nudge and not self._changed_weights():
                    self._update(gradients)
            changed = self._changed_weights()
        finally:
            self._state.restore()
        if not found and not changed:
            raise OptionError(f"the step gave no gradient and moved no weight; {_EXPECTED[self.framework.name]}")
        return StepResult(
            loss, found, changed, tally, {torch_dtype(name) for name in listener.dtypes if is_floating(name)}
        )

    def apis_with_findings(self) -> list[str]:
        """Checks each call of one plain step."""
        self.runs += 1
        with TemporaryDirectory(prefix="apicheck-impact-") as folder, ExitStack() as stack:
            stack.callback(self._state.restore)
            stack.enter_context(self._gradients_before_update())
            silence = stack.enter_context(ExitStack())
            with Recording(folder, self._models, check=True) as recording:
                self._step()
                silence.enter_context(redirect_stderr(StringIO()))  # its summary names files that will be gone
        return flagged_in(recording.run) if recording.run else []

    def of_every_rank(self, value: Any) -> list[Any]:
        """All ranks must run the same steps, or their collectives would wait for ever."""
        if self.framework.rank() is None:
            return [value]
        values: list[Any] = [None] * self.framework.world_size()
        package = torch if self.framework.name == "pytorch" else sys.modules["mindspore.mint"]
        package.distributed.all_gather_object(values, value)
        return values

    def _nudge(self, eps: float) -> None:
        generator, bridge = torch.Generator().manual_seed(0), self._bridge
        for name, weight in self.weights.items():
            with on_bench(gradients=False):
                factor = 1 + eps * (torch.rand(weight.shape, generator=generator, dtype=torch.float64) - 0.5) * 1.5
                nudged = (weight * factor).to(weight.dtype)
            put(bridge, self._parameters[name], nudged)

    @contextmanager
    def _gradients_before_update(self) -> Iterator[Tensors]:
        """A step that makes its own update may clear its gradients, or never show them. PyTorch's starts with none."""
        early: Tensors = {}
        names = {id(weight): name for name, weight in self._parameters.items()}

        def keep_first(gradients: Mapping[str, Any]) -> None:
            early.update(self._on_host(gradients) | early)

        def call_cell(call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            if args and issubclass(type(cell), loop_of(self.framework).optimizer_types):
                pairs = zip(cell.parameters, args[0], strict=False)
                keep_first({names[id(weight)]: gradient for weight, gradient in pairs if id(weight) in names})
            return call(cell, *args, **kwargs)

        with ExitStack() as hooks:
            if self.framework.name == "pytorch":
                for parameter in self._parameters.values():
                    parameter.grad = None
                hooks.callback(register_optimizer_step_pre_hook(lambda *_: keep_first(self._on_model())).remove)
            else:
                hooks.callback((patches := Patches()).restore)
                wrap(patches, self.framework.module_type, "__call__", call_cell)
            yield early

    def _on_model(self) -> dict[str, Any]:
        return {name: getattr(weight, "main_grad", weight.grad) for name, weight in self._parameters.items()}

    def _read(self, returned: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        gradients = self._on_model() if self.framework.name == "pytorch" else {}
        if self.framework.name == "mindspore" and isinstance(returned, (tuple, list)) and len(returned) == 2:
            returned, gradients = returned[0], self._named(returned[1])
        first = next(iter(leaves(returned)), None)
        loss = values_of(self._bridge, first) if self.framework.is_tensor(first) else first
        if loss is None or isinstance(loss, str):
            raise OptionError(_EXPECTED[self.framework.name])
        return torch.as_tensor(loss, dtype=None if torch.is_tensor(loss) else torch.float64), gradients

    def _named(self, gradients: Any) -> dict[str, Any]:
        """MindSpore gives them in the order of the weights that were asked for, after those of any inputs."""
        if isinstance(gradients, Mapping):
            return {str(name): gradient for name, gradient in gradients.items()}
        tensors = [leaf for leaf in leaves(gradients) if self.framework.is_tensor(leaf)]
        last = tensors[-len(self._parameters) :]
        if [gradient.shape for gradient in last] == [weight.shape for weight in self._parameters.values()]:
            return dict(zip(self._parameters, last, strict=True))
        return {f"gradient {number}": gradient for number, gradient in enumerate(tensors)}

    def _update(self, gradients: dict[str, Any]) -> None:
        if self.framework.name == "pytorch":
            self._optimizer.step()
            return
        by_weight = {id(self._parameters[name]): gradients[name] for name in gradients.keys() & self._parameters}
        in_order = [by_weight.get(id(weight)) for weight in self._optimizer.parameters]
        self._optimizer(tuple(gradients.values() if any(one is None for one in in_order) else in_order))

    def _changed_weights(self) -> Tensors:
        now = self._on_host(self._parameters)
        return {name: weight for name, weight in now.items() if not identical([weight], [self.weights[name]])}

    def _on_host(self, tensors: Mapping[str, Any]) -> Tensors:
        copies = {
            name: values_of(self._bridge, tensor)
            for name, tensor in tensors.items()
            if self.framework.is_tensor(tensor)
        }
        return {name: copy for name, copy in copies.items() if copy is not None}
