"""What the rows of all attention operators share: their outputs, valid synthetic masks, and the points left open."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bench_functions.api import Api, Arguments, Kind, Reading, Recorded
from bench_functions.arguments import Arg
from bench_functions.fusion.attention_dropout import AttentionDropout
from bench_functions.fusion.blocked import Attention, Segment, attend, part, shifted
from bench_functions.fusion.layouts import from_heads, is_packed

HIDING_BIAS = -1e4  # a bias this low stands for a mask
STATISTIC_COPIES = 8  # Ascend writes each row's value to a whole block of 32 bytes
_PREFIX_MASK_ROWS = 3072  # the compressed prefix mask: half a rectangle below the triangle
_FLATTEST_SLOPE, _DISTINCT_SLOPES = 2**-14, 8  # of a synthetic ALiBi; the former is float16's least normal number
_wants_logsumexp = Arg(None, "softmax_lse_flag", "return_softmax_lse")


def _blind_rows(call: Attention) -> Iterator[tuple[Segment, slice, Tensor]]:
    """Per block of rows, (heads or 1, rows): the queries that see no key."""
    for segment in call.segments:
        for rows in segment.row_blocks():
            hidden = segment.discarded(rows, call.query.device)
            if call.bias is not None:
                place = shifted(rows, segment.queries), slice(segment.keys.start, segment.keys.stop)
                hidden = hidden | (part(call.bias, segment.batch, slice(None), *place) <= HIDING_BIAS)
            yield segment, rows, hidden.all(-1)


def undefined_rows(call: Attention) -> Tensor:
    """(batch, heads, queries, 1): rows of padding, and those that see no key."""
    undefined = call.query.new_ones(*call.query.shape[:-1], 1, dtype=torch.bool)
    for segment, rows, blind in _blind_rows(call):
        undefined[segment.batch, :, shifted(rows, segment.queries), 0] = blind
    return undefined


def repair_masks(call: Attention) -> None:
    """Makes synthetic masks agree with the window, and gives each query a key where the window allows one."""
    if (token := call.mask_token) is not None:
        width = token.shape[-1]
        token.fill_(1).triu_(1)
        if token.shape[-2] == _PREFIX_MASK_ROWS:
            token[..., width:, width // 2 :] = 1
    for segment in call.segments:
        mask, height, width = segment.mask, len(segment.queries), len(segment.keys)
        windowed = segment.low > 1 - height or segment.high < width - 1
        if mask is not None and windowed and mask.shape[1:] == (height, width):
            mask.copy_(segment.outside(slice(0, height), slice(0, width), mask.device))
    for segment, rows, blind in _blind_rows(call):
        head, row = blind.nonzero().unbind(1)
        row = row + rows.start
        diagonal = max(segment.low, min(segment.high, len(segment.keys) - len(segment.queries)))
        column = (row + diagonal).clamp(0, len(segment.keys) - 1)
        if segment.mask is not None:
            _clear(segment.mask, head, row, column)
        if call.bias is not None:
            _clear(part(call.bias, segment.batch), head, row + segment.queries.start, column + segment.keys.start)


def _clear(x: Tensor, *index: Tensor) -> None:
    x[tuple(positions.clamp(max=size - 1) for positions, size in zip(index, x.shape, strict=True))] = 0


def _make_alibi(bias: Tensor) -> None:
    """Fills a compressed bias with ALiBi of about the same range; slopes are powers of two."""
    heads, height, width = bias.shape[1:]
    steepest = (bias.abs().max().float() / width).clamp(_FLATTEST_SLOPE, 1).log2().floor()
    slopes = 2 ** (steepest - torch.arange(heads) % _DISTINCT_SLOPES)
    distance = torch.arange(width) - torch.arange(width - height, width)[:, None]
    for head, slope in enumerate(slopes):
        bias[:, head] = -slope * distance.abs()


def statistics_layout(call: Attention, x: Tensor, token_first: bool = False) -> Tensor:
    """A value per row as Ascend returns it: in copies, and in packed layouts head by head within each sequence."""
    x = x.expand(-1, -1, -1, STATISTIC_COPIES)
    if not is_packed(call.layout):
        return x
    if token_first:
        return from_heads(x, "TND")
    ends = [segment.queries.stop for segment in call.segments]
    packed = torch.cat([piece.flatten(0, 1) for piece in x[0].tensor_split(ends, 1)]).unflatten(0, (-1, x.shape[1]))
    return packed.flatten(1) if call.layout == "TH" else packed


@dataclass(frozen=True)
class AttentionApi:
    """An attention API. `describe` takes its arguments."""

    describe: Callable[..., Attention]
    outputs: tuple[str, ...] = ("output",)  # or "max", "sum", "logsumexp", "empty" and "integer"
    open_bias: bool = False  # the vendors do not say whether its bias is scaled
    changes: tuple[tuple[str, Any], ...] = ()  # to the call, for another reading of the sources

    def call(self, arguments: Arguments) -> Attention:
        return replace(self.describe(*arguments.args, **arguments.kwargs), **dict(self.changes))

    def arrange(self, call: Attention, arguments: Arguments, name: str, x: Tensor) -> Tensor:
        if name == "output":
            return from_heads(x, call.layout) if call.output_shape is None else x.reshape(call.output_shape)
        if name == "logsumexp":
            return from_heads(x, "TND") if is_packed(call.layout) else x
        return statistics_layout(call, x, arguments.get(19, "softmax_layout") == "TND")

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(list(args), kwargs)
        call = self.call(arguments)
        output, peaks, totals = attend(call)
        values = {"output": output, "max": peaks, "sum": totals, "logsumexp": peaks + totals.log()}
        fixed = {"empty": output.new_empty(0), "integer": 0}
        if not _wants_logsumexp(arguments):
            fixed["logsumexp"] = peaks.new_empty(0)
        results = [
            fixed[name] if name in fixed else self.arrange(call, arguments, name, values[name]) for name in self.outputs
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def canonical(self, arguments: Arguments, outputs: list[Any]) -> list[Any]:
        """Rows without a defined value become 0. Only max + log(sum) is unique, so it takes the max's place."""
        call = self.call(arguments)
        undefined = undefined_rows(call)
        named = dict(zip(self.outputs, outputs, strict=False))
        judged = {"output": named.get("output")}
        # A compressed bias is defined up to a constant per row, which moves the max.
        if call.alibi_rows is None:
            if named.get("max") is not None and named.get("sum") is not None:
                judged["max"] = both = named["max"] + named["sum"].log()
                if is_packed(call.layout):  # "head first" is all that the vendors say of the order
                    judged["max"] = None if undefined.any() else both.flatten().sort().values.view_as(both)
            if _wants_logsumexp(arguments):
                judged["logsumexp"] = named.get("logsumexp")
        for name, x in judged.items():
            if x is not None and undefined.any():
                rows = undefined.expand(-1, -1, -1, call.value.shape[-1]) if name == "output" else undefined
                rows = self.arrange(call, arguments, name, rows).to(x.device)
                judged[name] = x.masked_fill(rows.reshape(x.shape), 0) if rows.numel() == x.numel() else x
        return [judged.get(name) for name in self.outputs[: len(outputs)]] + outputs[len(self.outputs) :]

    def constrain(self, arguments: Arguments, generator: torch.Generator) -> None:
        call = self.call(arguments)
        repair_masks(call)
        if call.alibi_rows is not None:
            _make_alibi(call.alibi_rows)

    def restore(self, arguments: Arguments, recorded: Sequence[Recorded]) -> list[Reading]:
        call = self.call(arguments)
        others: dict[str, AttentionApi] = {}
        if self.open_bias and call.scale != 1 and (call.bias is not None or call.alibi_rows is not None):
            note = f"the bias is added {'after' if call.scales_bias else 'before'} scaling"
            others[note] = replace(self, changes=(("scales_bias", not call.scales_bias),))
        if any(blind.any() for _, _, blind in _blind_rows(call)):
            for rule in ("uniform", "unmasked"):
                others[f"wholly masked rows are {rule}"] = replace(self, changes=(("empty_rows", rule),))
        return [Reading(arguments), *(Reading(arguments, note, api=other.row()) for note, other in others.items())]

    def row(self) -> Api:
        dropout = AttentionDropout(self.call, self.outputs.index("output"), undefined_rows).tests()
        row = Api(self.reference, Kind.SUMMING, None, self.constrain, self.restore, self.canonical, dropout)
        return row.derive(two_controls=True)
