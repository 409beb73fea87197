"""Where torch_npu gives torch's own APIs another meaning by design. A call that fits it passes, and its row says so."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Api, Arguments, Reading, Recorded, Table

Trait = Callable[[Api, Arguments], Api | None]  # the row under torch_npu's meaning, where that differs for the call


def _with_trait(row: Api, trait: Trait, note: str) -> Api:
    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        readings = list(row.readings(arguments, recorded))
        others = [(reading, trait(reading.api or row, reading.arguments)) for reading in readings]
        return readings + [replace(reading, note=note, api=api, npu_only=True) for reading, api in others if api]

    return row.derive(restore=restore)


def _single_for_double(row: Api, arguments: Arguments) -> Api | None:
    if any(tensor.dtype == torch.float64 for tensor in arguments.tensors):
        return None
    return row.derive(lambda *args, **kwargs: _narrowed(row.reference(*args, **kwargs)))


def _narrowed(result: Tensor) -> Tensor:
    return result.float() if result.dtype == torch.float64 else result


def _cast_to_double(row: Api, arguments: Arguments) -> Api | None:
    return _single_for_double(row, arguments) if arguments.get(1, "dtype") is torch.float64 else None


def _mask_for_indices(row: Api, _: Arguments) -> Api:
    def reference(*args: Any, **kwargs: Any) -> Any:
        result = row.reference(*args, **kwargs)
        return (result[0], result[1].char()) if isinstance(result, tuple) else result

    def canonical(_: Arguments, outputs: list[Any]) -> list[Any]:
        return [outputs[0], *(mask.dtype for mask in outputs[1:])]

    return row.derive(reference, canonical=canonical, statistics=(1,))


def _packs_with_padding(row: Api, _: Arguments) -> Api:
    def reference(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        sizes = row.reference(input, lengths, batch_first)[1]
        return (input.transpose(0, 1) if batch_first else input)[: len(sizes)].flatten(0, 1), sizes

    return row.derive(reference)


def _unpacks_with_padding(row: Api, _: Arguments) -> Api:
    def reference(data: Tensor, sizes: Tensor, batch_first: bool, *_: Any) -> tuple[Tensor, Tensor]:
        padded = data.unflatten(0, (len(sizes), int(sizes[0])))
        lengths = (sizes > torch.arange(int(sizes[0]))[:, None]).sum(1)
        return padded.transpose(0, 1) if batch_first else padded, lengths

    return row.derive(reference)


_NO_DOUBLE = "torch_npu gives float32 where float64 is asked for"
_MASK = "torch_npu returns a bit mask, which is not judged, for the indices; TORCH_NPU_USE_COMPATIBLE_IMPL=1 gives them"
_PADDING = "torch_npu keeps the padding in a packed sequence"
_POOLS = """Functional.max_pool1d Functional.max_pool2d Functional.max_pool1d_with_indices
    Functional.max_pool2d_with_indices Torch.max_pool1d_with_indices Aten.max_pool2d_with_indices"""
_TRAITS: list[tuple[str, Trait, str]] = [
    ("Tensor.double Tensor.float_power Torch.float_power", _single_for_double, _NO_DOUBLE),
    ("Tensor.to Tensor.type", _cast_to_double, _NO_DOUBLE),
    (_POOLS, _mask_for_indices, _MASK),
    ("Torch._pack_padded_sequence", _packs_with_padding, _PADDING),
    ("Torch._pad_packed_sequence", _unpacks_with_padding, _PADDING),
]


def with_traits(table: Table) -> Table:
    return table | {
        name: _with_trait(table[name], trait, note) for names, trait, note in _TRAITS for name in names.split()
    }
