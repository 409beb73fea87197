"""Attention's tensor layouts. The letters are batch, sequence, heads (N), head size, hidden size and total tokens."""

from torch import Tensor

from bench_functions.api import Unsupported

_SPLIT = {"BSH": "BSND", "SBH": "SBND", "TH": "TND"}
_AXES = {"BSND": (0, 2, 1, 3), "SBND": (1, 2, 0, 3), "BNSD": (0, 1, 2, 3), "NBSD": (1, 0, 2, 3)}
_PACKED = {"TND": "BSND", "NTD": "BNSD"}


def is_packed(layout: str) -> bool:
    return "T" in layout


def head_size(query: Tensor, layout: str, heads: int) -> int:
    return query.shape[-1] // heads if layout in _SPLIT else query.shape[-1]


def head_count(key: Tensor, layout: str, size: int) -> int:
    return key.shape[-1] // size if layout in _SPLIT else to_heads(key, layout, 0).shape[1]


def to_heads(x: Tensor, layout: str, heads: int) -> Tensor:
    """A view as (batch, heads, tokens, head size); packed sequences are one batch entry."""
    if layout in _SPLIT:
        x, layout = x.unflatten(-1, (heads, -1)), _SPLIT[layout]
    if layout in _PACKED:
        x, layout = x[None], _PACKED[layout]
    if layout not in _AXES:
        raise Unsupported(f"the attention layout {layout!r} is not known")
    return x.permute(_AXES[layout])


def from_heads(x: Tensor, layout: str) -> Tensor:
    if layout in _SPLIT:
        return from_heads(x, _SPLIT[layout]).flatten(-2)
    if layout in _PACKED:
        return from_heads(x, _PACKED[layout])[0]
    return x.movedim((0, 1, 2, 3), _AXES[layout])


def split_heads(query: Tensor, key: Tensor, value: Tensor, layout: str, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    key_heads = head_count(key, layout, head_size(query, layout, heads))
    return to_heads(query, layout, heads), to_heads(key, layout, key_heads), to_heads(value, layout, key_heads)
