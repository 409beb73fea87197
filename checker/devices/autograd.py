"""One call under torch's autograd: the bench, the control and the PyTorch device all run this way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench_functions.api import Arguments
from bench_functions.trees import leaves
from checker.devices.base import Gradients
from checker.devices.guards import Guards


def strided_copy(tensor: torch.Tensor, device: torch.device | str = "cpu") -> torch.Tensor:
    """Unlike `clone` and `to`, this keeps the gaps between elements."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).copy_(tensor)


def _plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    value = value.clone() if value._is_zerotensor() else value  # autograd's zeros that have no memory
    return value.detach().cpu().to_dense().resolve_conj().resolve_neg()


class TorchExecution:
    """The tensors must be the call's own to write to. `buffers` are those that they lie in, where they are guarded."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        wanted: Sequence[int],
        writes: bool,
        buffers: Sequence[tuple[Guards, torch.Tensor]] = (),
    ) -> None:
        self._leaves = [leaf.detach().requires_grad_(at in wanted) for at, leaf in enumerate(arguments.tensors)]
        self.notes: list[str] = []
        self._function, self._wanted, self._writes, self._buffers = function, wanted, writes, buffers
        # Autograd refuses to write to a leaf.
        self._given = [leaf.clone() if writes and leaf.requires_grad else leaf for leaf in self._leaves]
        self._call = arguments.with_tensors(self._given)

    def forward(self) -> list[Any]:
        call = self._call
        result = self._function(*call.args, **call.kwargs)
        self._results = leaves(call.args[0] if result is None and self._writes and call.args else result)
        return [_plain(output) for output in self._results]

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
        return [_plain(leaf) for leaf in self._given]

    def guards_intact(self) -> bool:
        return all(guards.intact(buffer.cpu()) for guards, buffer in self._buffers)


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
