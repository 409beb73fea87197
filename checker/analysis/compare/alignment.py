"""Lines up the calls of two dumps when calls are inserted, missing, renamed or numbered differently."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from bench_functions.traits import RELATED, operation
from checker.analysis.timeline import arguments_of, elements
from checker.dump.model import Call, TensorSpec, tensor_specs

Pair = tuple[int, int]
_WINDOW = 2048
_NEAR = 32
_ROUNDED = "%.5g %.5g %.5g %.2g"


def align(targets: Sequence[Call], goldens: Sequence[Call]) -> list[Pair]:
    """Indices of calls that do the same thing, rising on both sides.

    Layers repeat, so names and shapes alone could slip by a layer. Calls whose values are unique and agree
    are pinned first; what lies between them is matched by ever looser descriptions.
    """
    candidates: dict[int, int] = {}
    for values in (_by_weight, _by_result):
        candidates |= _unique_matches([values(call) for call in targets], [values(call) for call in goldens])
    pairs = _anchors(sorted(candidates.items()))
    for describe in (_by_shapes, _by_sizes, _by_operation):
        gaps = pairwise([(-1, -1), *pairs, (len(targets), len(goldens))])
        for (left, right), (left_end, right_end) in gaps:
            if left + 1 < left_end and right + 1 < right_end:
                pairs += _match(targets, goldens, range(left + 1, left_end), range(right + 1, right_end), describe)
        pairs.sort()
    return pairs


def _by_operation(call: Call) -> Hashable:
    """A module goes by its path, so that its class may differ."""
    if call.api.startswith(("Cell.", "Module.")):
        parts = call.name.split(".")
        is_gradient = "parameters_grad" in parts
        class_position = parts.index("parameters_grad") - 1 if is_gradient else -2
        return is_gradient, *parts[1:class_position][-2:]
    return _family(call.api)


@lru_cache(maxsize=4096)
def _family(api: str) -> str:
    name = operation(api)
    return RELATED.get(name, name)


def _by_sizes(call: Call) -> Hashable:
    return _by_operation(call), *map(elements, tensor_specs(call.outputs)[:1])


def _by_shapes(call: Call) -> Hashable:
    shapes = sorted(spec.shape for spec in tensor_specs((call.args, call.kwargs)))
    return _by_operation(call), *shapes, *(spec.shape for spec in tensor_specs(call.outputs)[:1])


def _by_result(call: Call) -> Hashable:
    return _by_values(call, tensor_specs(call.outputs)[:1])


def _by_weight(call: Call) -> Hashable:
    """Weights stay equal where results have drifted apart."""
    return _by_values(call, arguments_of(call)[1:2])


def _by_values(call: Call, specs: list[TensorSpec]) -> Hashable:
    for spec in specs:
        if spec.checksum and spec.max is None:
            return _by_operation(call), spec.checksum
        if spec.min is not None and spec.max is not None and spec.min < spec.max and spec.mean and spec.norm:
            return _by_operation(call), spec.shape, _ROUNDED % (spec.min, spec.max, spec.norm, spec.mean)
    return None


def _unique_matches(left: list[Hashable], right: list[Hashable]) -> dict[int, int]:
    on_left, on_right = Counter(left), Counter(right)
    places = {key: index for index, key in enumerate(right) if key is not None and on_right[key] == on_left[key] == 1}
    return {index: places[key] for index, key in enumerate(left) if key in places}


def _anchors(candidates: list[Pair]) -> list[Pair]:
    """The longest rising chain. Statistics can agree by chance, so a match needs another one near it."""
    near = [(a, b) for a, b in pairwise(candidates) if b[0] - a[0] <= _NEAR and 0 < b[1] - a[1] <= _NEAR]
    candidates = list(dict.fromkeys(pair for both in near for pair in both))
    tails: list[int] = []
    lengths = []
    for _, place in candidates:
        length = bisect_left(tails, place)
        lengths.append(length)
        tails[length : length + 1] = [place]
    chain: list[Pair] = []
    for candidate, length in zip(reversed(candidates), reversed(lengths), strict=True):
        if length == len(tails) - len(chain) - 1:
            chain.append(candidate)
    return chain[::-1]


def _match(
    targets: Sequence[Call], goldens: Sequence[Call], rows: range, columns: range, describe: Callable[[Call], Hashable]
) -> Iterator[Pair]:
    """A common subsequence, found window by window so that the time is linear."""
    left, right = {i: describe(targets[i]) for i in rows}, {j: describe(goldens[j]) for j in columns}
    shared = set(left.values()) & set(right.values())
    ours, theirs = ([index for index, key in side.items() if key in shared] for side in (left, right))
    row = column = 0
    while row < len(ours) and column < len(theirs):
        these, those = ours[row : row + _WINDOW], theirs[column : column + _WINDOW]
        pairs = common_subsequence([left[i] for i in these], [right[j] for j in those])
        pairs = pairs[: _WINDOW // 4]  # matches near a window's end may be forced by that end
        yield from ((these[i], those[j]) for i, j in pairs)
        if pairs:
            row, column = row + pairs[-1][0] + 1, column + pairs[-1][1] + 1
        elif len(ours) - row > len(theirs) - column:
            row += _WINDOW // 2
        else:
            column += _WINDOW // 2


def common_subsequence(left: list[Hashable], right: list[Hashable]) -> list[Pair]:
    """A longest one that matches as early as it can. Each row of the usual table is the bits of one integer."""
    places: dict[Hashable, int] = {}
    for bit, key in enumerate(reversed(right)):
        places[key] = places.get(key, 0) | 1 << bit
    everything = (1 << len(right)) - 1
    rows = [everything]
    for key in reversed(left):
        matched = rows[-1] & places.get(key, 0)
        rows.append(((rows[-1] + matched) | (rows[-1] - matched)) & everything)
    pairs, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if left[i] == right[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
            continue
        # A clear bit marks a column that lengthens the subsequence.
        below = (1 << (len(right) - j)) - 1
        if rows[len(left) - i] >> (len(right) - j - 1) & 1 == 0:
            i += 1
        elif (rows[len(left) - i - 1] & below).bit_count() > (rows[len(left) - i] & below).bit_count():
            j += 1
        else:  # either side may be skipped: take the one whose next match is nearer
            left_is_next = left[i + 1 : i + 2] == [right[j]]
            right_is_next = right[j + 1 : j + 2] == [left[i]]
            skip_left = left_is_next or (not right_is_next and len(left) - i > len(right) - j)
            i, j = (i + 1, j) if skip_left else (i, j + 1)
    return pairs
