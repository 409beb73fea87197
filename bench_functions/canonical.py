"""Factories of `Api.canonical`, for outputs that have more than one right answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Arguments
from bench_functions.arguments import DIM, INPUT, Arg, is_integer, widened

Canonical = Callable[[Arguments, list[Any]], list[Any]]


def pointed_at(source: Tensor, index: Tensor, dim: int | None, distinct: bool = False, running: bool = False) -> Tensor:
    """The values that indices point at. A bad index gives a value that no right answer holds."""
    source = source.detach().to(index.device)
    if not source.is_floating_point():
        source = source.long()
    if dim is None or source.ndim == 0:
        source, dim, lines = source.reshape(-1), 0, index.reshape(-1).long()
    else:
        lines = (index if index.ndim == source.ndim else index.unsqueeze(dim)).long()
    valid = (lines >= 0) & (lines < source.shape[dim])
    if running:
        valid &= lines < torch.ones_like(lines).cumsum(dim)
    if distinct:
        ordered, order = lines.sort(dim=dim, stable=True)
        repeated = ordered.diff(dim=dim, prepend=ordered.narrow(dim, 0, min(1, lines.shape[dim])) - 1) == 0
        valid &= ~torch.zeros_like(valid).scatter(dim, order, repeated)
    values = source.gather(dim, lines.where(valid, 0))
    if not valid.all():
        if not source.is_floating_point():
            impossible: float = torch.iinfo(torch.int64).min
        else:
            impossible = torch.finfo(source.dtype).tiny if source.isnan().any() else torch.nan
        values = values.masked_fill(~valid, impossible)
    return values.reshape(index.shape)


def ranked(
    dim: Arg | int | None = DIM,
    *,
    source: Arg = INPUT,
    output: int = 1,
    distinct: bool = False,
    running: bool = False,
    stable: Arg | None = None,
    ordered: Arg | None = None,
) -> Canonical:
    """Replaces the indices in one output, where the call has it, with the values that they point at.

    `distinct`: no index may repeat. `running`: none may point past its own position.
    `stable`: the argument that fixes the order of ties, and so the indices.
    `ordered`: the argument that, when false, leaves the order of the results open.
    """

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        if len(outputs) <= output or not is_integer(outputs[output]) or (stable and stable(arguments)):
            return outputs
        axis = dim(arguments) if isinstance(dim, Arg) else dim
        outputs = list(outputs)
        if ordered and not ordered(arguments):
            order = outputs[0].argsort(dim=-1 if axis is None else axis)
            outputs = [tensor.gather(-1 if axis is None else axis, order) for tensor in outputs]
        outputs[output] = pointed_at(source(arguments), outputs[output], axis, distinct, running)
        return outputs

    return canonical


def pooled(dimensions: int, source: Arg = INPUT) -> Canonical:
    """Max pooling's indices count within each channel's flattened plane."""

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        if len(outputs) < 2:
            return outputs
        values, index = outputs
        picked = pointed_at(source(arguments).flatten(-dimensions), index.flatten(-dimensions), -1)
        return [values, picked.reshape(index.shape)]

    return canonical


def unique_values(ordered: Arg) -> Canonical:
    """Sorts the values where the call leaves their order open; the inverse and the counts follow."""

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        values, *others = outputs
        if ordered(arguments) or values.ndim != 1:
            return outputs
        order = values.argsort()
        if others and arguments.get(2, "return_inverse"):
            return [values[order], pointed_at(values, others[0], None), *(counts[order] for counts in others[1:])]
        return [values[order], *(counts[order] for counts in others)]

    return canonical


def uncontested(read: Callable[[Tensor, Arguments], Tensor], source: Arg) -> Canonical:
    """Blanks the elements that an overwriting call writes twice, since either value may win.

    `read` picks from a tensor of the destination's shape the elements that the call writes.
    """

    def canonical(arguments: Arguments, outputs: list[Any]) -> list[Any]:
        result, written = outputs[0], source(arguments)
        if not torch.is_tensor(written) or written.numel() < 2 or result.shape != INPUT(arguments).shape:
            return outputs
        targets = read(torch.arange(result.numel()).reshape(result.shape), arguments)
        contested = targets.flatten().bincount(minlength=result.numel()).reshape(result.shape) > 1
        return [result.masked_fill(contested.to(result.device), 0)] if contested.any() else outputs

    return canonical


def only(*kept: int) -> Canonical:
    """Drops the other outputs: workspaces, and by-products whose meaning depends on the device."""
    return lambda _, outputs: [output if position in kept else None for position, output in enumerate(outputs)]


def _phase(values: Tensor) -> Tensor:
    return torch.where(values == 0, 1, values.sgn())


def column_phases(vectors: Tensor) -> Tensor:
    """Of each column's sum under fixed, uneven weights: unlike its largest element, that does not jump at a tie."""
    weights = torch.arange(1, vectors.shape[-2] + 1, device=vectors.device).sqrt().unsqueeze(-1)
    return _phase((vectors * weights).sum(-2, keepdim=True)).to(vectors.dtype)


def qr_factors(_: Arguments, outputs: list[Any]) -> list[Any]:
    """Makes R's diagonal positive. The columns that only complete Q are open, so they are dropped."""
    q, r = outputs
    rank = min(r.shape[-2:])
    phase = _phase(r.diagonal(0, -2, -1))
    r = torch.cat([r[..., :rank, :] * phase.conj().unsqueeze(-1), r[..., rank:, :]], -2)
    return [q[..., :rank] * phase.unsqueeze(-2) if q.ndim > 1 else q, r]


def svd_factors(u: int = 0, s: int = 1, v: int = 2, transposed: bool = False) -> Canonical:
    """U becomes the product of the factors, and V its Gram matrix. Both stay unique when singular values repeat."""

    def canonical(_: Arguments, outputs: list[Any]) -> list[Any]:
        if len(outputs) < 3 or outputs[u] is None or outputs[u].ndim < 2:
            return outputs
        rank = outputs[s].shape[-1]
        left, right = widened(outputs[u]), widened(outputs[v].mH if transposed else outputs[v])
        forms = list(outputs)
        forms[u] = ((left[..., :rank] * outputs[s].unsqueeze(-2)) @ right[..., :rank].mH).to(outputs[u].dtype)
        forms[v] = (right.mH @ right).to(outputs[v].dtype)
        return forms

    return canonical


def hermitian_eigenpairs(_: Arguments, outputs: list[Any]) -> list[Any]:
    """The vectors become the matrix that the pairs rebuild."""
    values, vectors = outputs
    return [values, ((widened(vectors) * values.unsqueeze(-2)) @ widened(vectors).mH).to(vectors.dtype)]


def eigenpairs(_: Arguments, outputs: list[Any]) -> list[Any]:
    """Orders the values of a general matrix, and fixes the phase of each vector."""
    values, *vectors = outputs
    order = (values.real + values.imag / torch.pi).argsort(dim=-1)  # a slanted axis keeps conjugates apart
    vectors = [matrix.take_along_dim(order.unsqueeze(-2), -1) for matrix in vectors]
    return [values.gather(-1, order), *(matrix * column_phases(matrix).conj() for matrix in vectors)]
