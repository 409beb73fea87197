"""Creating, reshaping, joining and splitting."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench_functions.api import Api, Function, Kind, Table
from bench_functions.arguments import Arg, axes, cast, plain, spread
from bench_functions.constraints import indices_in_range, non_negative
from bench_functions.pytorch import TORCH, redefined, same


def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: torch.dtype | None = None) -> Tensor:
    bounds = (0, start, step) if end is None else (start, end, step)
    given = next((bound.dtype for bound in bounds if isinstance(bound, Tensor) and bound.is_floating_point()), None)
    return cast(torch.arange(*plain(bounds), dtype=given), dtype)


def linspace(start: Any, end: Any, steps: Any) -> Tensor:
    return torch.linspace(*plain((start, end, steps)), dtype=start.dtype if isinstance(start, Tensor) else None)


def logspace(start: Any, end: Any, steps: int, base: int = 10, *, dtype: torch.dtype | None = None) -> Tensor:
    return torch.logspace(plain(start), plain(end), steps, base, dtype=dtype)


def full(size: Any, fill_value: Any, *, dtype: torch.dtype | None = None) -> Tensor:
    """Integers unless told otherwise, whatever the value."""
    value = fill_value if isinstance(fill_value, Tensor) else torch.tensor(fill_value, dtype=_widest(fill_value))
    return value.to(dtype or torch.int64).expand(spread(size)).clone()


def _widest(number: Any) -> torch.dtype | None:
    return torch.float64 if isinstance(number, float) else None


def full_like(input: Tensor, fill_value: Any, *, dtype: torch.dtype | None = None) -> Tensor:
    return full(tuple(input.shape), fill_value, dtype=dtype or input.dtype).to(input.device)


def _window(make: Function, default: torch.dtype | None, *parameters: tuple[str, float]) -> Function:
    def window(window_length: Any, periodic: bool = True, *given: float, dtype: Any = None, **named: float) -> Tensor:
        values = [*given, *(named.get(name, value) for name, value in parameters[len(given) :])]
        return make(spread(window_length)[0], periodic, *values, dtype=dtype or default)

    return window


def one_hot(indices: Tensor, depth: int, on_value: Any = 1, off_value: Any = 0, dim: int = -1) -> Tensor:
    """An index out of range leaves its whole line off."""
    hot = indices.unsqueeze(-1) == torch.arange(depth, device=indices.device)
    return torch.where(hot, on_value, off_value).movedim(-1, dim)


def sequence_mask(lengths: Tensor, maxlen: int | None = None) -> Tensor:
    return torch.arange(maxlen or int(lengths.max()), device=lengths.device) < lengths.unsqueeze(-1)


def flatten(input: Tensor, order: str = "C", *, start_dim: int = 1, end_dim: int = -1) -> Tensor:
    if input.ndim < 2:
        return input.reshape(-1)
    return (transpose(input) if order == "F" else input).flatten(start_dim, end_dim)


def transpose(input: Tensor, dims: Any = None) -> Tensor:
    return input.permute(axes(dims) or tuple(reversed(range(input.ndim))))


def squeeze(input: Tensor, dim: Any = None) -> Tensor:
    return input.squeeze(axes(dim) or tuple(range(input.ndim)))


def broadcast_to(input: Tensor, shape: Any) -> Tensor:
    return input.expand(spread(shape))


def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Tensor:
    return input.repeat_interleave(torch.as_tensor(repeats, device=input.device).long(), dim)


def pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    amounts = plain(pad)
    if mode == "constant":
        return functional.pad(input, amounts, value=plain(value))
    for dim, before, after in zip(range(-1, -input.ndim - 1, -1), amounts[::2], amounts[1::2], strict=False):
        input = _extended(input, dim, before, after, mode)
    return input


def _extended(input: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    if mode == "circular":  # what is cut off does not wrap around
        input = input.narrow(dim, max(-before, 0), input.shape[dim] + min(before, 0) + min(after, 0))
        before, after = max(before, 0), max(after, 0)
    size = input.shape[dim]
    places = torch.arange(-before, size + after, device=input.device)
    sources = {
        "replicate": places.clamp(0, size - 1),
        "circular": places % size,
        "reflect": size - 1 - (size - 1 - places.abs()).abs(),
        "symmetric": torch.minimum(places % (2 * size), (-1 - places) % (2 * size)),
    }
    return input.index_select(dim, sources["replicate" if mode == "edge" else mode])


def _last_axis_first(pairs: Any) -> list[int]:
    return [side for pair in reversed(plain(pairs)) for side in pair]


def pad_by_axis(input: Tensor, paddings: Any, mode: str = "constant") -> Tensor:
    return pad(input, _last_axis_first(paddings), mode.lower())


def space_to_batch_nd(input: Tensor, block_size: Any, paddings: Any) -> Tensor:
    blocks = spread(block_size, len(paddings))
    output = pad_by_axis(input, paddings)
    for back, block in enumerate(reversed(blocks), 1):
        output = output.unflatten(-back, (-1, block)).movedim(-back, 0).flatten(0, 1)
    return output


def batch_to_space_nd(input: Tensor, block_shape: Any, crops: Any) -> Tensor:
    blocks = spread(block_shape, len(crops))
    for dim, block in enumerate(blocks, -len(blocks)):
        input = input.unflatten(0, (block, -1)).movedim(0, dim).flatten(dim - 1, dim)
    return functional.pad(input, [-amount for amount in _last_axis_first(crops)])


def reverse_sequence(input: Tensor, seq_lengths: Tensor, seq_dim: int, batch_dim: int = 0) -> Tensor:
    lines = input.movedim((batch_dim, seq_dim), (0, 1))
    places, lengths = torch.arange(lines.shape[1], device=input.device), seq_lengths.unsqueeze(1)
    sources = torch.where(places < lengths, lengths - 1 - places, places)
    batches = torch.arange(len(lines), device=input.device).unsqueeze(1)
    return lines[batches, sources].movedim((0, 1), (batch_dim, seq_dim))


def diag(input: Tensor) -> Tensor:
    """Always builds: a matrix gives four axes."""
    return input.flatten().diag().reshape(*input.shape, *input.shape)


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    chosen = torch.combinations(input, r, with_replacement)
    return chosen if len(chosen) else chosen.flatten()


_REVERSIBLE = indices_in_range(
    Arg(1, "seq_lengths"), lambda call: call.get(0, "input").shape[call.get(2, "seq_dim", default=0)] + 1
)

TABLE: Table = {
    **same(
        """adjoint argwhere block_diag cat channel_shuffle chunk column_stack concat
        diag_embed diagflat diagonal diagonal_scatter dstack fliplr flipud hstack moveaxis movedim narrow nonzero numel
        ones_like pixel_shuffle pixel_unshuffle ravel rot90 row_stack select_scatter slice_scatter stack swapaxes
        swapdims t tril tril_indices triu triu_indices unbind unsqueeze vstack zeros_like"""
    ),
    **redefined(
        arange=arange,
        atleast_1d=lambda inputs: torch.atleast_1d(inputs),
        atleast_2d=lambda inputs: torch.atleast_2d(inputs),
        atleast_3d=lambda inputs: torch.atleast_3d(inputs),
        bartlett_window=_window(torch.bartlett_window, None),
        blackman_window=_window(torch.blackman_window, None),
        broadcast_to=broadcast_to,
        cartesian_prod=lambda *inputs: torch.cartesian_prod(*inputs).reshape(-1, len(inputs)),
        combinations=combinations,
        diag=diag,
        dsplit=lambda input, indices_or_sections: input.tensor_split(indices_or_sections, 2),
        expand=lambda input, size: broadcast_to(input, size),
        expand_as=lambda input, other: input.expand_as(other),
        eye=lambda n, m=None, dtype=None: torch.eye(n, n if m is None else m, dtype=dtype),
        flatten=flatten,
        flip=lambda input, dims: input.flip(spread(dims)),
        full=full,
        full_like=full_like,
        hamming_window=_window(torch.hamming_window, None, ("alpha", 0.54), ("beta", 0.46)),
        hann_window=_window(torch.hann_window, torch.float64),
        hsplit=lambda input, indices_or_sections: input.tensor_split(indices_or_sections, min(1, input.ndim - 1)),
        kaiser_window=_window(torch.kaiser_window, torch.float64, ("beta", 12.0)),
        linspace=linspace,
        logspace=logspace,
        meshgrid=lambda *inputs, indexing="xy": torch.meshgrid(*inputs, indexing=indexing),
        ones=lambda size, dtype=None: torch.ones(spread(size), dtype=dtype),
        pad=pad,
        permute=transpose,
        range=lambda start, end, step, maxlen=None: arange(start, end, step),
        repeat_interleave=repeat_interleave,
        reshape=lambda input, shape: input.reshape(spread(shape)),
        roll=lambda input, shifts, dims=None: input.roll(shifts, () if dims is None else dims),
        split=lambda input, split_size_or_sections, dim=0: input.split(split_size_or_sections, dim),
        squeeze=squeeze,
        tensor_split=lambda input, indices_or_sections, dim=0: input.tensor_split(plain(indices_or_sections), dim),
        tile=lambda input, dims: input.tile(spread(dims)),
        transpose=transpose,
        type_as=lambda input, other: input.to(other.dtype),
        vander=lambda input, N=None: (
            input.unsqueeze(1) ** torch.arange(len(input) if N is None else N, device=input.device).flip(0)
        ),
        view_as=lambda input, other: input.reshape(other.shape),
        vsplit=lambda input, indices_or_sections: input.tensor_split(indices_or_sections, 0),
        zeros=lambda size, dtype=None: torch.zeros(spread(size), dtype=dtype),
    ),
    "batch_to_space_nd": Api(batch_to_space_nd, Kind.EXACT),
    "cast": Api(lambda input, dtype: torch.as_tensor(input, dtype=_widest(input)).to(dtype), Kind.EXACT, casts=True),
    "deepcopy": TORCH["clone"],
    "dyn_shape": Api(lambda input: torch.tensor(input.shape, dtype=torch.int64, device=input.device), Kind.EXACT),
    "expand_dims": TORCH["unsqueeze"],
    "fill": Api(lambda type, shape, value: full(shape, value, dtype=type), Kind.EXACT),
    "fills": Api(lambda input, value: full_like(input, value), Kind.EXACT),
    "identity": TORCH["clone"],
    "is_tensor": Api(lambda obj: isinstance(obj, Tensor), Kind.EXACT),
    "mirror_pad": TORCH["pad"].derive(pad_by_axis),
    "one_hot": TORCH["one_hot"].derive(one_hot, constrain=None),
    "padding": TORCH["pad"].derive(lambda input, pad_dim_size=8: functional.pad(input, (0, pad_dim_size - 1))),
    "rank": Api(lambda input: input.ndim, Kind.EXACT),
    "repeat_elements": Api(
        lambda input, rep, dim=0: input.repeat_interleave(rep, dim), Kind.EXACT, gradient=Kind.SUMMING
    ),
    "reverse": TORCH["flip"].derive(lambda input, dims: input.flip(spread(dims))),
    "reverse_sequence": Api(reverse_sequence, Kind.EXACT, constrain=_REVERSIBLE),
    "scalar_cast": Api(lambda input, input_y: torch.tensor(plain(input), dtype=input_y).item(), Kind.EXACT),
    "scalar_to_tensor": Api(lambda input, dtype=torch.float32: full((), input, dtype=dtype), Kind.EXACT),
    "sequence_mask": Api(sequence_mask, Kind.EXACT, constrain=non_negative(Arg(0, "lengths")), data_shaped=True),
    "shape": Api(lambda input: tuple(input.shape), Kind.EXACT),
    "size": Api(lambda input: input.numel(), Kind.EXACT),
    "space_to_batch_nd": Api(space_to_batch_nd, Kind.EXACT),
    "stop_gradient": Api(lambda value: value.detach() if isinstance(value, Tensor) else value, Kind.EXACT),
    "tuple_to_array": Api(
        lambda input: torch.tensor(plain(input), dtype=torch.int32 if type(input[0]) is int else torch.float32),
        Kind.EXACT,
    ),
    "unstack": TORCH["unbind"],
}
