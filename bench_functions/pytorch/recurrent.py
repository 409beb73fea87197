"""Recurrent layers and their packed sequences, which have one more leading argument: the batch sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions import constraints
from bench_functions.api import Api, Arguments, Kind, Reading, Recorded, Table
from bench_functions.arguments import Arg, is_integer


def _is_packed(arguments: Arguments) -> bool:
    return is_integer(arguments.get(1, "batch_sizes"))


def _falling_sizes(batch: int, steps: int, rows: int) -> Tensor:
    """They start at the whole batch and add up to the number of rows."""
    share, extra = divmod(rows - batch, max(steps - 1, 1))
    return torch.tensor([batch, *(share + 1 if step < extra else share for step in range(steps - 1))])


def _batch_sizes(sizes: Tensor, arguments: Arguments, _: Generator) -> Tensor:
    state = arguments.args[2]
    return _falling_sizes((state if torch.is_tensor(state) else state[0]).shape[1], len(sizes), len(arguments.args[0]))


def _sizes_to_pad(sizes: Tensor, arguments: Arguments, _: Generator) -> Tensor:
    return _falling_sizes(int(sizes.max()), len(sizes), len(arguments.args[0]))


def _with_sizes_on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lengths and batch sizes stay on the CPU, whatever the device."""

    def call(data: Tensor, sizes: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(data, sizes.cpu().contiguous(), *args, **kwargs)

    return call


def _recurrent(layer: Callable[..., Any]) -> Api:
    packed = _with_sizes_on_host(layer)

    def restore(arguments: Arguments, _: Sequence[Recorded]) -> list[Reading]:
        first = 5 if _is_packed(arguments) else 4
        layers, dropout, training = (arguments.get(position) for position in range(first, first + 3))
        api = row.derive(packed, path=packed) if _is_packed(arguments) else None
        if not (dropout and training and layers > 1):
            return [Reading(arguments, api=api)]
        arguments.set(0.0, first + 1)
        return [Reading(arguments, "replayed without the dropout between layers", api=api, replay_only=True)]

    constrain = constraints.when(_is_packed, constraints.rewrite(Arg(1), _batch_sizes))
    row = Api(layer, Kind.SUMMING, constrain=constrain, restore=restore, autocast=True)
    return row


def _repacking(function: Callable[..., Any], constrain: constraints.Constraint) -> Api:
    call = _with_sizes_on_host(function)
    return Api(call, Kind.EXACT, constrain=constrain, data_shaped=True, path=call)


TABLE: Table = {
    "_pack_padded_sequence": _repacking(
        torch._pack_padded_sequence, constraints.mapped(Arg(1), lambda lengths: lengths.sort(descending=True).values)
    ),
    "_pad_packed_sequence": _repacking(torch._pad_packed_sequence, constraints.rewrite(Arg(1), _sizes_to_pad)),
    **{name: _recurrent(getattr(torch, name)) for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")},
}
