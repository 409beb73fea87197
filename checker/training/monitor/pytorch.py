"""A PyTorch job: on one device, or under DDP, FSDP, FSDP2, Megatron or DeepSpeed."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from checker.errors import OptionError
from checker.frameworks.base import Framework
from checker.training.loop.pytorch import PyTorchLoop, keeps_masters, nested, runs_hooks
from checker.training.monitor.batches import Batches
from checker.training.monitor.job import TrainingJob
from checker.training.monitor.masters import Master, accumulated, find_masters, is_placeholder
from checker.training.monitor.measurements import Key
from checker.training.monitor.sharding import GradientLeaf, Weight, find_weights
from checker.training.patches import Patches
from checker.training.wrapping import wrap


class PyTorchJob(TrainingJob):
    xp = torch
    measurements_type = Batches
    measured: Batches
    loop: PyTorchLoop

    def __init__(self, framework: Framework, chunks: Sequence[Any], micro_batches: int) -> None:
        super().__init__(framework, chunks)
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.modules.values()):
            raise OptionError("the monitor cannot watch a TorchScript module, which takes no hooks")
        self._micro_batches = micro_batches
        self._weights, self._leaves = find_weights(chunks, self.name_of, self.paths)
        self.groups = list(dict.fromkeys(group for weight in self._weights for group in weight.groups))
        self._masters: dict[int, Master] = {}  # by the parameter's id
        self._latest: dict[str, Key] = {}
        self._waiting: dict[str, tuple[Key, torch.Tensor]] = {}
        self._backward_pass = -1
        self._takes_gradients = False  # the optimizer empties `grad` in the backward pass, as DeepSpeed's does

    def weight_names(self) -> list[str]:
        return [weight.name for weight in self._weights]

    def adopt(self, optimizers: Sequence[Any]) -> None:
        parameters = [weight.parameter for weight in self._weights]
        adopted: dict[int, Any] = {}
        for optimizer in optimizers:
            members = [one for one in nested(optimizer) if runs_hooks(one) or keeps_masters(one)]
            updated = [tensor for one in members for tensor in self.loop.parameters_of(one)]
            if masters := find_masters(parameters, updated, filter(keeps_masters, members)):
                self._masters |= masters
                adopted |= {id(one): one for one in members}
        self.optimizers = list(adopted.values())
        self.has_copies = any(key != id(master.tensor) for key, master in self._masters.items())
        if keepers := list(filter(keeps_masters, self.optimizers)):
            self.is_loss_scaled = any(parameter.dtype == torch.float16 for parameter in parameters)
            self._takes_gradients = any(type(keeper).__module__.startswith("deepspeed.") for keeper in keepers)

    def watch_optimizers(self) -> None:
        def enter(optimizer: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            if closure is None:
                self.before_update(optimizer)
                return None

            def evaluate() -> Any:  # the gradients do not exist until the closure has run
                loss = closure()
                self.before_update(optimizer)
                return loss

            return args[:1], kwargs | {"closure": evaluate}

        def leave(optimizer: Any, *_: Any) -> None:
            self.after_update(optimizer)

        for optimizer in filter(runs_hooks, self.optimizers):
            self.hooks.callback(optimizer.register_step_pre_hook(enter).remove)
            self.hooks.callback(optimizer.register_step_post_hook(leave).remove)

    def watch_scaler(self, hooks: ExitStack) -> None:
        def step(scaled_step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if any(self.loop.drives(optimizer, one) for one in self.optimizers):
                self.is_loss_scaled = scaler.is_enabled()
            return scaled_step(scaler, optimizer, *args, **kwargs)

        for kind in self.loop.scaler_types():
            _wrap(hooks, kind, "step", step)

    def watch_gradients(self) -> None:
        for leaf in self._leaves:
            if not self.chosen.isdisjoint(leaf.parts):
                leaf.when_made(self.hooks, partial(self._watch_leaf, leaf))

    def _watch_leaf(self, leaf: GradientLeaf, tensor: torch.Tensor) -> None:
        if self.config.monitor_mbs_grad or self._takes_gradients:
            handle: Any = self.framework.on_gradient(tensor, partial(self._on_micro_gradient, leaf))
        else:
            handle = tensor.register_post_accumulate_grad_hook(partial(self._on_accumulated, leaf))
        self.hooks.callback(handle.remove)

    def _parts(self, leaf: GradientLeaf, gradient: torch.Tensor) -> Iterator[tuple[Key, torch.Tensor]]:
        for name, part in leaf.parts.items():
            if name in self.chosen:
                yield self.next_key("grad_unreduced", name), gradient if part is None else gradient[part]

    def _on_micro_gradient(self, leaf: GradientLeaf, gradient: torch.Tensor) -> None:
        if not is_placeholder(leaf.tensor):
            for key, part in self._parts(leaf, gradient):
                self.measured.add(key, part)

    def _on_accumulated(self, leaf: GradientLeaf, tensor: torch.Tensor) -> None:
        """DDP and FSDP start their reduction right after this hook, and may reduce in place."""
        with self.framework.quietly():
            if (gradient := accumulated(tensor)) is None:
                return
        reduces = leaf.reduces()
        parts = list(self._parts(leaf, leaf.whole_gradient(gradient) if reduces else gradient))
        if reduces is False or (reduces is None and 0 < self.passes < self._micro_batches):
            return
        for key, part in parts:
            if reduces is None:  # any pass may be the step's last
                if key.name in self._latest:
                    self.measured.dropped.add(self._latest[key.name])
                self._latest[key.name] = key
            if reduces or self.framework.rank() is not None or gradient is not tensor.grad:
                with self.framework.quietly():
                    self.measured.add(key, part)
                continue
            self._waiting[key.name] = key, part
            if self._backward_pass != (current := torch._C._current_graph_task_id()):
                self._backward_pass = current
                torch.autograd.Variable._execution_engine.queue_callback(self._measure_waiting)

    def _measure_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        with self.framework.quietly():
            self.measured.add_all(waiting.values())

    def end_backward(self) -> None:
        self._latest.clear()

    def measure(self, kind: str, optimizer: Any) -> None:
        by_groups = defaultdict(list)
        for weight in self._updated_by(optimizer):
            if self.is_due(kind, weight.name):
                tensor: Any = weight.parameter
                if kind == "grad_reduced":
                    tensor = getattr(tensor, "decoupled_grad", tensor.grad)  # Megatron's, where the dtypes differ
                elif kind.startswith("exp_avg"):
                    tensor = optimizer.state.get(tensor, {}).get(kind) if optimizer else None
                tensor = tensor if tensor is None or weight.part is None else tensor[weight.part]
                by_groups[weight.groups, weight.device].append((self.measured.key(kind, weight.name), tensor))
        for (groups, device), items in by_groups.items():
            if groups and device:
                self.measured.add_shards(items, groups, device)
            else:
                self.measured.add_all(items)

    def _updated_by(self, optimizer: Any) -> Iterator[Weight]:
        """As it holds them just now: DeepSpeed hands it one group after the other."""
        held = {id(tensor) for tensor in self.loop.parameters_of(optimizer)}
        for weight in self._weights:
            master = self._masters.get(id(weight.parameter))
            if master is None:
                if not self.has_copies:  # else it is another rank's
                    yield weight
            elif id(master.tensor) in held:
                is_own = master.tensor is weight.parameter
                yield weight if is_own else weight._replace(parameter=master.tensor, part=master.part)

    def agree(self, value: Any) -> Any:
        box = [value]
        for group in self.groups:
            torch.distributed.broadcast_object_list(box, torch.distributed.get_global_rank(group, 0), group)
        return box[0]

    def is_recomputing(self) -> bool:
        return torch._C._current_graph_task_id() != -1

    def arange(self, like: torch.Tensor, length: int) -> torch.Tensor:
        return torch.arange(length, dtype=torch.float32, device=like.device)

    @contextmanager
    def in_float32(self, like: torch.Tensor) -> Iterator[None]:
        with self.framework.quietly(), torch.autocast(like.device.type, enabled=False):
            yield

    def watch_fused_attention(self) -> None:
        observers = [self.framework.outside_graphs(self._fused_attention)]

        def attend(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
            output = original(*args, **kwargs)
            for observe in observers:
                observe(*args, **kwargs)
            return output

        _wrap(self.hooks, torch.nn.functional, "scaled_dot_product_attention", attend)
        self.hooks.callback(observers.clear)  # someone else may have wrapped our wrapper

    def _fused_attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> None:
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self.paths:
            frame = frame.f_back
        if frame and self.is_training_pass() and type(query) is torch.Tensor and not query.is_nested and query.numel():
            with self.in_float32(query):
                bias = None if attn_mask is None else _first_sample(attn_mask)
                if bias is not None and bias.dtype == torch.bool:
                    bias = torch.where(bias, 0.0, -math.inf)
                name, query, key = self.paths[id(frame.f_locals["self"])], _first_sample(query), _first_sample(key)
                self.measure_attention(name, query, key, causal=is_causal, scale=scale, bias=bias)


def _first_sample(tensor: torch.Tensor) -> torch.Tensor:
    """With three axes: leading ones are dropped or added."""
    return tensor[(0,) * (tensor.ndim - 3)] if tensor.ndim > 3 else tensor[(None,) * (3 - tensor.ndim)]


def _wrap(hooks: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    patches = Patches()
    wrap(patches, owner, name, around)
    hooks.callback(patches.restore)
