"""What one rank receives from a collective: a piece of what each rank sent, and for a reduction their combination."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from bench_functions.api import Api, Kind

_OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "product": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
REDUCTIONS = tuple(_OPERATORS)


def share(sent: Tensor, receiver: int, ranks: int, sizes: Sequence[int] = ()) -> Tensor:
    """The part of a scattered tensor that goes to one rank: an equal one, or so many rows."""
    return (sent.split(list(sizes)) if sizes else sent.reshape(ranks, sent.numel() // ranks))[receiver]


def reduction(operator: str) -> Api:
    """Rank by rank and in the data's own dtype, so that the control rounds as often as a ring does."""

    def reference(*pieces: Tensor) -> Tensor:
        total = reduce(_OPERATORS[operator], pieces)
        return (total / len(pieces)).to(total.dtype) if operator == "avg" else total

    return Api(reference, Kind.SUMMING if operator in ("sum", "avg", "product") else Kind.EXACT)


def delivery(shapes: Sequence[torch.Size]) -> Api:
    """The pieces in the order of their ranks, filling buffers of these shapes."""

    def reference(*pieces: Tensor) -> list[Tensor]:
        joined = torch.cat([piece.reshape(-1) for piece in pieces])
        buffers = joined.split([shape.numel() for shape in shapes])
        return [buffer.view(shape) for buffer, shape in zip(buffers, shapes, strict=True)]

    return Api(reference, Kind.EXACT)
