"""Which call made each input. Only our own recorder says so; in other dumps it is inferred from the statistics."""

from collections import deque
from collections.abc import Hashable
from enum import Enum
from typing import NamedTuple

from checker.analysis.timeline import arguments_of, elements
from checker.dump.dtypes import EPSILONS
from checker.dump.model import Call, TensorSpec, tensor_specs

_RECENT = 24  # outputs among which a loose match is sought
_NORM_SHARE = 0.02  # by which a norm may change in a cast, since devices also sum it in another precision


class Provenance(Enum):
    RECORDED = "recorded"
    STATISTICS = "inferred from equal statistics"
    VIEW = "inferred, through an unrecorded view or cast"
    PART = "guessed, through an unrecorded slice or join"


class Maker(NamedTuple):
    call: Call
    slot: int
    spec: TensorSpec


class Link(NamedTuple):
    source: Maker
    provenance: Provenance


def fingerprint(spec: TensorSpec) -> Hashable:
    return values_key(spec) if spec.identity is None else spec.identity


def values_key(spec: TensorSpec) -> Hashable:
    return spec.dtype, spec.shape, spec.checksum, *_numbers(spec.min, spec.max, spec.mean, spec.norm)


def _numbers(*values: float | None) -> list[float | str | None]:
    return [value if value == value else "nan" for value in values]


def _view_key(spec: TensorSpec) -> Hashable:
    return elements(spec), *_numbers(spec.min, spec.max)


def trace(calls: list[Call]) -> dict[str, list[Link | None]]:
    """By call name, the maker of each tensor among its arguments: the latest call with such an output."""
    exact: dict[Hashable, Maker] = {}
    views: dict[Hashable, Maker] = {}
    recent: deque[Maker] = deque(maxlen=_RECENT)
    used: set[int] = set()
    links: dict[str, list[Link | None]] = {}
    for call in calls:
        found = links[call.name] = []
        for spec in arguments_of(call):
            if source := exact.get(fingerprint(spec)):
                found.append(Link(source, Provenance.STATISTICS if spec.identity is None else Provenance.RECORDED))
            elif spec.min is None or spec.min == spec.max or (spec.identity is not None and not spec.requires_grad):
                found.append(None)
            else:
                source = views.get(_view_key(spec))
                found.append(Link(source, Provenance.VIEW) if source else _loose_match(spec, recent, used))
        used.update(id(link.source.spec) for link in found if link)
        for slot, spec in enumerate(tensor_specs(call.outputs)):
            source = Maker(call, slot, spec)
            if spec.min is not None or spec.checksum or spec.identity is not None:
                exact[fingerprint(spec)] = views[_view_key(spec)] = source
                recent.append(source)
    return links


def _loose_match(spec: TensorSpec, recent: deque[Maker], used: set[int]) -> Link | None:
    if spec.dtype not in EPSILONS or spec.min is None or spec.max is None:
        return None
    part = None
    for source in reversed(recent):
        made = source.spec
        if made.dtype not in EPSILONS or made.min is None or made.max is None:
            continue
        if made.dtype != spec.dtype and elements(made) == elements(spec):
            rounding = max(EPSILONS[made.dtype], EPSILONS[spec.dtype])
            pairs = (spec.min, made.min, rounding), (spec.max, made.max, rounding), (spec.norm, made.norm, _NORM_SHARE)
            if all(a is None or b is None or a == b or abs(a - b) <= share * abs(b) for a, b, share in pairs):
                return Link(source, Provenance.VIEW)
        # A slice or a join keeps an extreme. Half types have so few values that this alone is weak evidence,
        # so the output must also have received a gradient that no known consumer can have sent.
        elif part is None and spec.requires_grad is not False and source.call.grad_outputs is not None:
            shared = {abs(spec.min), abs(spec.max)} & {abs(made.min), abs(made.max)} - {0, 1}
            if shared and (spec.dtype in ("float32", "float64") or id(made) not in used or len(spec.shape) > 2):
                part = Link(source, Provenance.PART)
    return part


def makers_of_gradient(call: Call, calls: list[Call]) -> list[tuple[Call, TensorSpec]]:
    """The calls that took this one's outputs and ran backward before it, latest first, with the argument.

    Where none is known, as behind a call that was not dumped: the last to run backward, if it took such a tensor.
    """
    links = trace(calls)
    earlier = [
        c for c in calls if c.backward_position is not None and c.backward_position < (call.backward_position or 0)
    ]
    earlier.sort(key=lambda each: -(each.backward_position or 0))
    makers = [
        (consumer, argument)
        for consumer in earlier
        for argument, link in zip(arguments_of(consumer), links[consumer.name], strict=True)
        if link and link.source.call is call
    ]
    if makers or not earlier:
        return makers
    shapes = {spec.shape for spec in tensor_specs(call.outputs)}
    return [(earlier[0], spec) for spec in arguments_of(earlier[0])[:1] if spec.shape in shapes]
