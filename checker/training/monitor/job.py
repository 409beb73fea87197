"""The hooks on a model and its optimizer, as far as they are the same in every framework."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from bench_functions.trees import leaves_of
from checker.errors import OptionError
from checker.frameworks.base import Framework
from checker.training.hooks import Hook
from checker.training.loop import loop_of
from checker.training.monitor import features
from checker.training.monitor.config import Config, is_selected
from checker.training.monitor.measurements import Key, Measurements

_WRAPPERS = re.compile(r"\.?\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\b")


class TrainingJob(ABC):
    """While attached, its hooks fill `measured` for the current step."""

    xp: Any  # the framework's functions under torch's names
    measurements_type = Measurements
    groups: Sequence[Any] = ()  # the process groups that parameters are sharded over
    measured: Measurements
    is_loss_scaled = False
    has_copies = False  # the optimizers update master copies of the weights
    is_all_compiled = False  # no hook runs unless compiled code is opened
    optimizers: Sequence[Any] = ()  # with those that wrap them
    passes = 0  # the training passes of this step so far

    def __init__(self, framework: Framework, chunks: Sequence[Any]) -> None:
        self.framework, self.chunks, self.loop = framework, chunks, loop_of(framework)
        self._wrapper_paths = [self._path_to(self.loop.unwrapped(chunk), chunk) for chunk in chunks]
        self.paths = {
            id(module): self.name_of(index, path)
            for index, chunk in enumerate(chunks)
            for path, module in framework.named_modules(chunk)
        }
        # A wrapper has the name of what it wraps, which comes later and stays.
        self.modules = {
            self.paths[id(module)]: module for chunk in chunks for _, module in framework.named_modules(chunk)
        }
        self.hooks = ExitStack()
        self.step_hooks = ExitStack()
        self.calls: Counter[tuple[str, str]] = Counter()
        self._in_training_pass = False

    def name_of(self, chunk: int, path: str) -> str:
        """Without the wrappers, so that names are the same on one device and on many."""
        outer = f"{self._wrapper_paths[chunk]}."
        inner = "" if outer.startswith(f"{path}.") else path.removeprefix(outer)
        return f"{chunk}:{_WRAPPERS.sub('', inner).lstrip('.')}"

    def _path_to(self, module: Any, model: Any) -> str:
        return next(path for path, one in self.framework.named_modules(model) if one is module)

    @abstractmethod
    def adopt(self, optimizers: Sequence[Any]) -> None:
        """Sets `optimizers` to those that update the model."""

    @abstractmethod
    def watch_optimizers(self) -> None:
        """Calls `before_update` and `after_update`."""

    @abstractmethod
    def weight_names(self) -> list[str]: ...

    @abstractmethod
    def watch_gradients(self) -> None:
        """Measures `grad_unreduced` in the backward passes."""

    @abstractmethod
    def end_backward(self) -> None:
        """The step has no more backward passes."""

    @abstractmethod
    def measure(self, kind: str, optimizer: Any) -> None:
        """Measures `grad_reduced`, `param_origin`, `param_updated`, `exp_avg` or `exp_avg_sq` of its chosen weights."""

    @abstractmethod
    def is_recomputing(self) -> bool: ...

    @abstractmethod
    def arange(self, like: Any, length: int) -> Any: ...

    def in_float32(self, like: Any) -> AbstractContextManager:
        return self.framework.quietly()

    def watch_scaler(self, hooks: ExitStack) -> None:  # noqa: B027
        """Sets `is_loss_scaled`, where the framework scales the loss."""

    def open_compiled_code(self) -> None:  # noqa: B027
        """Until `detach`, compiled code runs as Python, where the framework allows that, and so calls the hooks."""

    def watch_fused_attention(self) -> None:  # noqa: B027
        """Finds attention calls without being told their modules, where the framework has one function for it."""

    def agree(self, value: Any) -> Any:
        """The first rank's value, among the ranks that share parameters."""
        return value

    def check_targets(self, config: Config) -> None:
        names = [*self.modules, *self.weight_names()]
        for label, targets in (("targets", config.targets), *config.l2_targets.items()):
            # One pipeline stage holds only some of the targets, and perhaps none.
            if targets and self.framework.rank() is None and not any(is_selected(name, targets) for name in names):
                raise OptionError(f"no module or parameter matches the monitor's {label}; one is named {names[-1]}")

    def begin_step(self, config: Config) -> None:
        self.step_hooks.close()
        self.calls.clear()
        self.passes = 0
        self._tapped: set[tuple[str, int | None]] = set()  # activations whose gradient is awaited
        self._answered: set[Key] = set()  # those whose gradient has come
        self.measured = self.measurements_type(self.framework, config)

    def attach(self, config: Config, *, local: bool) -> None:
        """Without `local`, this rank only adds its shards to what other ranks write."""
        self.config = config
        self.chosen = {name for name in self.weight_names() if not config.targets or is_selected(name, config.targets)}
        self.watch_optimizers()
        if not local:
            return
        for chunk in self.chunks:
            self._before(chunk, self._enter_model)
        if config.wg_distribution:
            self.watch_gradients()
        attention, linear = (config.l2_targets.get(hook) for hook in ("attention_hook", "linear_hook"))
        for name, module in self.modules.items():
            if config.xy_distribution and (config.all_xy or not config.targets or is_selected(name, config.targets)):
                stem = name if name.endswith(":") else f"{name}."
                self._before(module, partial(self._activations, f"{stem}input"))
                self.after(module, partial(self._activations, f"{stem}output"))
            if config.recording_l2_features and attention and is_selected(name, attention, inside=False):
                self._before(module, partial(self._attention_inputs, name))
            is_linear = re.search("Linear|Dense|Conv1D$", type(module).__name__)
            if config.recording_l2_features and is_linear and (not linear or is_selected(name, linear)):
                self._before(module, partial(self._spectrum, name, module))
        if config.recording_l2_features and not attention:
            self.watch_fused_attention()
        for chunk in self.chunks:
            self.after(chunk, self._leave_model)

    def detach(self) -> None:
        self.hooks.close()
        self.step_hooks.close()

    def before_update(self, optimizer: Any) -> None:
        self._measure(optimizer, param_origin=self.config.param_distribution, grad_reduced=self.config.wg_distribution)

    def after_update(self, optimizer: Any) -> None:
        moments = self.config.mv_distribution
        self._measure(optimizer, exp_avg=moments, exp_avg_sq=moments, param_updated=self.config.param_distribution)

    def _measure(self, optimizer: Any, **kinds: bool) -> None:
        with self.framework.quietly():
            for kind, is_wanted in kinds.items():
                if is_wanted:
                    self.measure(kind, optimizer)

    def is_due(self, kind: str, name: str) -> bool:
        """True once a step for a chosen weight: one optimizer's update may lie inside another's."""
        self.calls[kind, name] += 1
        return name in self.chosen and self.calls[kind, name] == 1

    def next_key(self, kind: str, name: str) -> Key:
        self.calls[kind, name] += 1
        return self.measured.key(kind, name, self.calls[kind, name] - 1)

    def is_training_pass(self) -> bool:
        """Parts of a training pass run without gradients, but validation as a whole does."""
        counts = self._in_training_pass or self.loop.is_differentiating() or not self.optimizers  # inference
        return counts and not self.is_recomputing()

    def measure_attention(self, name: str, query: Any, key: Any, **how: Any) -> None:
        vector = features.attention(self.xp, partial(self.arange, query), query.float(), key.float(), **how)
        self.measured.add_vector(self.next_key("attention", name), vector, features.read_attention)

    def _before(self, module: Any, observe: Callable[[Any], None]) -> None:
        hook = Hook(lambda args, kwargs: observe((args, kwargs)), self.framework)
        self.hooks.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)

    def after(self, module: Any, observe: Callable[[Any], None]) -> None:
        hook = Hook(lambda _, output: observe(output), self.framework)
        self.hooks.callback(module.register_forward_hook(hook).remove)

    def _enter_model(self, _: Any) -> None:
        self._in_training_pass = self.loop.is_differentiating() or not self.optimizers
        if self._in_training_pass:
            self.passes += 1

    def _leave_model(self, _: Any) -> None:
        self._in_training_pass = False

    def _activations(self, stem: str, value: Any) -> None:
        # Reentrant checkpointing makes gradients only for the activations that it computes again.
        recomputing = self.is_recomputing()
        if not (recomputing or self.is_training_pass()):
            return
        tensors = leaves_of(self.framework.tensor_type, value)
        tensors = [one for one in tensors if "float" in self.framework.dtype_name(one)]
        for index, tensor in enumerate(tensors):
            key = self.next_key("recomputed" if recomputing else "actv", f"{stem}.{index}" if index else stem)
            if not self.config.forward_only and (key.name, key.micro_step) not in self._tapped:
                is_leaf = getattr(tensor, "is_leaf", False)
                handle = self.framework.on_gradient(tensor, partial(self._activation_gradient, key, is_leaf))
                if handle:
                    self._tapped.add((key.name, key.micro_step))
                    self.step_hooks.callback(handle.remove)
            if not (recomputing or self.config.backward_only):
                with self.framework.quietly():
                    self.measured.add(key, tensor)

    def _activation_gradient(self, forward: Key, is_leaf: bool, gradient: Any) -> None:
        # A leaf, such as the bias that Megatron's layers return, also takes part in the later passes.
        if is_leaf and forward in self._answered:
            return
        self._answered.add(forward)
        self.measured.add(self.measured.key("actv_grad", forward.name, forward.micro_step), gradient)

    def _attention_inputs(self, name: str, inputs: Any) -> None:
        if not self.is_training_pass():
            return
        tensors = leaves_of(self.framework.tensor_type, inputs)[:2]
        if [tensor.ndim for tensor in tensors] != [4, 4]:
            raise OptionError(f"the attention_hook target {name} must take a query and a key of 4 axes first")
        axes = tuple(self.config.sa_order.split(",").index(axis) for axis in "bhsd")
        with self.in_float32(tensors[0]):
            query, key = (self.xp.permute(tensor, axes)[0] for tensor in tensors)
            self.measure_attention(name, query, key, causal=self.config.causal)

    def _spectrum(self, name: str, module: Any, _: Any) -> None:
        """In the forward pass, when FSDP has gathered the weight."""
        if not self.is_training_pass() or self.calls["linear", name]:
            return
        self.calls["linear", name] += 1
        # A parametrised weight is computed on each access, which may change its state.
        weight: Any = None if hasattr(module, "parametrizations") else getattr(module, "weight", None)
        weight = getattr(weight, "_local_tensor", weight)
        if self.framework.is_tensor(weight) and weight.ndim == 2 and "float" in self.framework.dtype_name(weight):
            with self.in_float32(weight):
                vector = features.spectrum(self.xp, partial(self.arange, weight), weight.float())
            self.measured.add_vector(self.measured.key("linear", name), vector, features.read_spectrum)
