"""Training loops of PyTorch, with or without Megatron and DeepSpeed, and those of MSAdapter."""

import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from checker.frameworks.base import Framework
from checker.training.loop.base import Loop, Updates, live
from checker.training.patches import Patches
from checker.training.wrapping import wrap

# These libraries are optional, so their classes are known by name.
_MASTER_KEEPERS = ("MegatronOptimizer", "DeepSpeedOptimizer")
_KEEPERS_MEMBERS = ("chained_optimizers", "float16_groups", "fp16_groups", "bit16_groups", "bf16_groups")
_INNER_OPTIMIZERS = ("optim", "base_optimizer", "backup_optimizer")
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "Float16Module": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
}


def _descends_from(kind: type, names: Sequence[str]) -> bool:
    return any(base.__name__ in names for base in type.mro(kind))


def keeps_masters(optimizer: Any) -> bool:
    """Whether it is Megatron's or DeepSpeed's wrapper of PyTorch's optimizers, or one that is built like them."""
    members = getattr(optimizer, "__dict__", {})
    return _descends_from(type(optimizer), _MASTER_KEEPERS) or any(name in members for name in _KEEPERS_MEMBERS)


def nested(optimizer: Any) -> list[Any]:
    """The optimizer and all that it wraps, outermost first. Accelerate and Lightning wrap one too."""
    members = getattr(optimizer, "__dict__", {})
    inner = [*members.get("chained_optimizers", ()), *map(members.get, _INNER_OPTIMIZERS)]
    if "chained_optimizers" not in members:
        inner.append(getattr(optimizer, "optimizer", None))
    return [optimizer, *(each for one in inner if one is not None and one is not optimizer for each in nested(one))]


def runs_hooks(optimizer: Any) -> bool:
    """A wrapper may derive from PyTorch's optimizer and lack its hooks, or share those of what it wraps."""
    members = getattr(optimizer, "__dict__", {})
    return "_optimizer_step_post_hooks" in members and members.keys().isdisjoint(("optimizer", "_optimizer"))


def _forbids_breaks() -> bool:
    """torch.compile runs this while it reads a function."""
    tracing = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    if is_whole := tracing is not None and tracing.one_graph:
        warnings.warn("apicheck cannot watch modules inside torch.compile(fullgraph=True)", stacklevel=1)
    return is_whole


class PyTorchLoop(Loop):
    def __init__(self, framework: Framework) -> None:
        super().__init__(framework)
        self._torch: Any = getattr(framework, "package", None) or sys.modules["torch"]
        self._optim = import_module(f"{self._torch.__name__}.optim.optimizer")
        self.optimizer_types = (self._optim.Optimizer,)
        if framework.name == "pytorch":
            self.is_compiling = self._torch.compiler.is_compiling  # type: ignore[method-assign]

    def whole_graph_test(self) -> Callable[[], bool]:
        if self.framework.name != "pytorch":
            return bool
        forbids_breaks, is_compiling = self._torch.compiler.assume_constant_result(_forbids_breaks), self.is_compiling
        return lambda: is_compiling() and forbids_breaks()

    def in_data_loader(self) -> bool:
        worker = sys.modules.get(f"{self._torch.__name__}.utils.data._utils.worker")
        return worker is not None and worker.get_worker_info() is not None

    def is_differentiating(self) -> bool:
        return self._torch.is_grad_enabled()

    def optimizers(self) -> list[Any]:
        found = live(lambda kind: issubclass(kind, self.optimizer_types) or _descends_from(kind, _MASTER_KEEPERS))
        return [optimizer for optimizer in found if runs_hooks(optimizer) or keeps_masters(optimizer)]

    def parameters_of(self, optimizer: Any) -> Sequence[Any]:
        groups = optimizer.param_groups if runs_hooks(optimizer) else ()
        return [parameter for group in groups for parameter in group["params"]]

    def master_of(self, weight: Any) -> Any:
        master = getattr(weight, "main_param", None)  # Megatron's
        return weight if master is None else master

    def unwrapped(self, model: Any) -> Any:
        attribute = next((_WRAPPERS[kind.__name__] for kind in type(model).__mro__ if kind.__name__ in _WRAPPERS), "")
        inner = model._modules.get(attribute)
        return model if inner is None else self.unwrapped(inner)

    def drives(self, wrapper: Any, optimizer: Any) -> bool:
        return any(inner is optimizer for inner in nested(wrapper))

    def _children(self, module: Any) -> Sequence[Any]:
        return list(vars(module).get("_modules", {}).values())

    def watch_updates(self, hooks: ExitStack, updates: Updates) -> None:
        running_hooks = self._optim.Optimizer.profile_hook_step(print).__code__

        def after_step(optimizer: Any, *_: Any) -> None:
            # One optimizer's `step` may call that of its base class, or of another optimizer.
            if sum(frame.f_code is running_hooks for frame, _ in traceback.walk_stack(sys._getframe())) <= 1:
                updates.updated(optimizer)

        def remove() -> None:
            # We may be inside the loop over these hooks, which only the last can leave. A closed `updates` is idle.
            if next(reversed(self._optim._global_optimizer_post_hooks)) == handle.id:
                handle.remove()

        handle = self._optim.register_optimizer_step_post_hook(self.framework.outside_graphs(after_step))
        hooks.callback(remove)

    def watch_wrappers(self, hooks: ExitStack, updates: Updates, optimizers: Sequence[Any]) -> None:
        def keeper_step(step: Callable[..., Any], keeper: Any, *args: Any, **kwargs: Any) -> Any:
            return updates.around(keeper, partial(step, keeper, *args, **kwargs))

        def scaler_step(step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            return updates.around(optimizer, partial(step, scaler, optimizer, *args, **kwargs))

        patches = Patches()
        hooks.callback(patches.restore)
        for kind in {type(optimizer) for optimizer in optimizers if keeps_masters(optimizer)}:
            wrap(patches, kind, "step", keeper_step)
        for kind in self.scaler_types():
            wrap(patches, kind, "step", scaler_step)

    def scaler_types(self) -> list[type]:
        """Those with a `step` of their own, as torch_npu's has."""
        kinds = [self._torch.amp.GradScaler] if self.framework.name == "pytorch" else []
        for kind in kinds:
            kinds += kind.__subclasses__()
        return [kind for kind in dict.fromkeys(kinds) if "step" in vars(kind)]

    def before_unseen_model(self, patches: Patches, notify: Callable[[], None]) -> None:
        def set_compiler(original: Callable[[Any], Any], compiler: Any) -> Any:
            if compiler:
                notify()
            return original(compiler)

        wrap(patches, sys.modules.get("torch._dynamo.eval_frame"), "_maybe_set_eval_frame", set_compiler)
