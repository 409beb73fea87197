"""Shortens a call on lists of tensors, as an optimizer makes on all of a model's weights at once.

Its layers repeat within the call, where merging cannot reach them. The lists keep their length, since kernels take
them in batches and can lose the last one.
"""

import itertools
import math
from dataclasses import replace

from bench_functions.traits import Trait, has_trait
from bench_functions.trees import map_leaves
from checker.dump.model import TensorSpec, Value, tensor_specs
from checker.plan.case import Case

_WHOLE_ELEMENTS = 2**23  # so many at the start of a list are never cut
_SHORT_ELEMENTS = 2**12
_NOTE = "tensors that repeat a shape in its long lists were replayed with fewer rows; --no-merge replays all rows"


def shorten_lists(case: Case) -> None:
    """For a case whose inputs are synthesised. The first tensor of each shape stays whole."""
    call = case.call
    if not has_trait(call.api, Trait.ON_LISTS) or case.has_backward:
        return
    lists = [specs for x in (*call.args, *call.kwargs.values()) if isinstance(x, tuple) and (specs := tensor_specs(x))]
    if not (places := _repeats(lists)):
        return

    def shortened(value: Value) -> Value:
        place = itertools.count()
        return map_leaves(lambda x: _first_rows(x) if isinstance(x, TensorSpec) and next(place) in places else x, value)

    args, kwargs = tuple(map(shortened, call.args)), {name: shortened(x) for name, x in call.kwargs.items()}
    case.call, case.note = replace(call, args=args, kwargs=kwargs, outputs=shortened(call.outputs)), _NOTE
    if case.narrowest:
        inputs = zip(case.narrowest, tensor_specs((args, kwargs)), strict=True)
        case.narrowest = [spec if spec.shape == cut.shape else _first_rows(spec) for spec, cut in inputs]


def _repeats(lists: list[list[TensorSpec]]) -> set[int]:
    """The places whose tensors may be cut: they neither broadcast nor have a layout that a cut would change."""
    places, seen, whole = set(), set(), 0
    for place, specs in enumerate(zip(*lists, strict=False)):
        shape = specs[0].shape
        is_plain = all(x.shape in (shape, ()) and x.strides is None and x.npu_format is None for x in specs)
        form = tuple((x.shape, x.dtype) for x in specs)
        if is_plain and form in seen and whole >= _WHOLE_ELEMENTS and math.prod(shape) > _SHORT_ELEMENTS:
            places.add(place)
        elif is_plain:
            seen.add(form)
            whole += math.prod(shape)
    return places


def _first_rows(spec: TensorSpec) -> TensorSpec:
    if (count := math.prod(spec.shape)) <= _SHORT_ELEMENTS:
        return spec
    rows = math.ceil(spec.shape[0] * _SHORT_ELEMENTS / count)
    norm = spec.norm and spec.norm * math.sqrt(rows / spec.shape[0])
    return replace(spec, shape=(rows, *spec.shape[1:]), norm=norm)
