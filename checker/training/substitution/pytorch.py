"""PyTorch's tensors, from any device."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from checker.frameworks.pytorch import has_values
from checker.training.patches import Patches
from checker.training.substitution.bridge import Bridge, Pull
from checker.training.wrapping import wrap


class _Sealed(torch.autograd.Function):
    """Keeps the reference's own backward pass out of the user's, where their modes and our hooks would see it."""

    @staticmethod
    def forward(context: Any, pull: Pull, results: Sequence[torch.Tensor], *_: torch.Tensor) -> Any:
        context.pull = pull
        context.set_materialize_grads(False)
        outputs = [result.detach().clone() for result in results]  # the user may write to them
        context.mark_non_differentiable(*(y for y, x in zip(outputs, results, strict=True) if not x.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *incoming: torch.Tensor) -> Any:
        return None, None, *context.pull(list(incoming))


class PyTorchBridge(Bridge):
    def records_gradients(self) -> bool:
        return torch.is_grad_enabled()

    has_values = staticmethod(has_values)

    def to_host(self, tensor: torch.Tensor, gradients: bool) -> torch.Tensor:
        return (tensor if gradients else tensor.detach()).to("cpu", copy=True)

    def to_device(self, tensor: torch.Tensor, device: Any) -> torch.Tensor:
        return tensor.to(device)

    def device_of(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))

    def joined(
        self, inputs: Sequence[Any], hosts: Sequence[torch.Tensor], results: Sequence[torch.Tensor], pull: Pull
    ) -> list[Any]:
        return list(_Sealed.apply(pull, results, *hosts))

    def keeps_graph(self) -> bool:
        return torch._C._autograd._get_current_graph_task_keep_graph()

    def differentiates_twice(self) -> bool:
        return torch.is_grad_enabled()

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.alias(tensor)

    def write(self, target: torch.Tensor, value: torch.Tensor) -> None:
        if target.shape != value.shape and not target.numel():  # an `out` that the call is to size
            target.resize_(value.shape)
        # Kernels update running statistics and embedding tables behind autograd's back.
        is_state = target.is_leaf and not value.requires_grad and torch.is_grad_enabled()
        (target.data if is_state else target).copy_(value)

    def mixes_precision(self, tensors: Sequence[Any]) -> bool:
        return torch._C._is_any_autocast_enabled()

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Importing the compiler takes a second, so that is left to a job that uses it."""
        with ExitStack() as undo:

            def compile_idly(compile_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
                return compile_model(*args, **kwargs)

            if "torch._dynamo" in sys.modules:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            else:
                undo.callback((patches := Patches()).restore)
                wrap(patches, torch, "compile", compile_idly)
            yield
