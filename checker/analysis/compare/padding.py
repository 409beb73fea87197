"""The tokens whose rows of attention are fully masked, as under left padding.

What such a row gives depends on the mask's fill and on the kernel. It flows through every later layer, and
never reaches the loss.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from bench_functions.traits import Trait, has_trait
from checker.analysis.timeline import Record, attention_masks, elements
from checker.dump.masks import MASK_LEVEL
from checker.dump.model import tensor_specs
from checker.errors import InputError
from checker.inputs.files import load_tensor

_MOST_MASKS = 4  # that are read; the layers of a model share theirs


@dataclass
class Padding:
    tokens: torch.Tensor  # by sample and position
    is_harmless: bool = True  # False: these tokens get a gradient, so their values count

    def positions(self, shape: Sequence[int], is_scores: bool = False) -> torch.Tensor | None:
        """Where a tensor of this shape may hold padded tokens, in a form that broadcasts to it."""
        found = None
        # A causal loss drops the last position.
        for tokens in (self.tokens, self.tokens[:, :-1]):
            for layout in _layouts(tokens, shape, len(shape) - is_scores):
                found = layout if found is None else found | layout
        return found


def _layouts(tokens: torch.Tensor, shape: Sequence[int], axes: int) -> Iterator[torch.Tensor]:
    """Samples and positions have an axis each, or share one in either order. Heads may share the samples' axis."""
    samples, length = tokens.shape
    for axis, size in enumerate(shape[:axes]):
        sizes = [size if each == axis else 1 for each in range(len(shape))]
        if size == samples * length:
            yield from (tokens.reshape(sizes), tokens.T.reshape(sizes))
        elif size == length:
            others = [each for each in range(len(shape) - 1) if each != axis and shape[each] % samples == 0]
            for other in [each for each in others if shape[each] == samples] or others:
                spread = tokens.repeat_interleave(shape[other] // samples, 0)
                both = [shape[each] if each in (axis, other) else 1 for each in range(len(shape))]
                yield (spread if other < axis else spread.T).reshape(both)


def find_padding(records: Sequence[Record], folder: Path) -> Padding | None:
    """None if no row is fully masked."""
    masks = ((record, mask) for record in records for mask in attention_masks(record))
    readable = ((record, mask) for record, mask in masks if mask.data_name and len(mask.shape) > 2 and elements(mask))
    for record, spec in islice(readable, _MOST_MASKS):
        with suppress(InputError):
            mask = load_tensor(folder, spec)
            if mask.is_floating_point():
                hidden = mask <= MASK_LEVEL
            else:
                hidden = (mask != 0) != has_trait(record.call.api, Trait.MASK_KEEPS)
            tokens = hidden.all(-1).reshape(len(mask), -1, mask.shape[-2]).all(1)
            if tokens.any() and not tokens.all():
                return Padding(tokens, not _get_gradients(tokens, record, folder))
    return None


def _get_gradients(tokens: torch.Tensor, record: Record, folder: Path) -> bool:
    for spec in tensor_specs(record.call.grad_outputs)[:1]:
        if spec.data_name:
            reached = load_tensor(folder, spec) != 0
            layouts = list(_layouts(tokens, spec.shape, len(spec.shape)))
            return bool(layouts) and all((reached & layout).any() for layout in layouts)
    return False
