"""One call under torch's autograd: the bench, the control and the PyTorch device all run this way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench_functions.api import Arguments
from bench_functions.trees import leaves
from checker.devices.base import Gradients


def strided_copy(tensor: torch.Tensor, device: torch.device | str = "cpu") -> torch.Tensor:
    """Unlike `clone` and `to`, this keeps the gaps between elements."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).copy_(tensor)


def _plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    value = value.clone() if value._is_zerotensor() else value  # autograd's zeros that have no memory
    return value.detach().cpu().to_dense().resolve_conj().resolve_neg()


class TorchExecution:
    def __init__(self, function: Callable[..., Any], arguments: Arguments, wanted: Sequence[int], writes: bool) -> None:
        self._leaves = [leaf.detach().requires_grad_(at in wanted) for at, leaf in enumerate(arguments.tensors)]
        self._wanted = wanted
        # Autograd refuses to write to a leaf.
        call = arguments.with_tensors([leaf.clone() for leaf in self._leaves] if writes else self._leaves)
        result = function(*call.args, **call.kwargs)
        self._results = leaves(call.args[0] if result is None and writes and call.args else result)
        self.outputs = [_plain(output) for output in self._results]

    def backward(self, incoming: Gradients) -> Gradients:
        pairs = [
            (output, strided_copy(gradient, output.device) if output.device != gradient.device else gradient)
            for output, gradient in zip(self._results, incoming, strict=False)
            if gradient is not None and isinstance(output, torch.Tensor) and output.requires_grad
        ]
        found = {}
        if pairs:
            outputs, seeds = [output for output, _ in pairs], tuple(seed.to(output.dtype) for output, seed in pairs)
            found = dict(
                zip(self._wanted, _pull(outputs, seeds, [self._leaves[at] for at in self._wanted]), strict=True)
            )
        return [_plain(found.get(at)) for at in range(len(self._leaves))]

    def arguments_after(self) -> list[torch.Tensor]:
        return [_plain(leaf) for leaf in self._leaves]


class _Seed(torch.autograd.Function):
    """A scalar whose gradients are the seeds. Passing them to `autograd.grad` would import sympy, at 0.5 s a worker."""

    @staticmethod
    def forward(context: Any, seeds: tuple[torch.Tensor, ...], *outputs: torch.Tensor) -> torch.Tensor:
        context.seeds = seeds
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *context.seeds


def _pull(
    outputs: list[torch.Tensor], seeds: tuple[torch.Tensor, ...], leaves: list[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    return torch.autograd.grad(_Seed.apply(seeds, *outputs), leaves, allow_unused=True)
