"""The arguments of two calls, other than tensors, that differ."""

import math
from typing import Any, NamedTuple

from bench_functions.traits import IMPLIED_SETTINGS, Trait, has_trait, operation
from bench_functions.trees import named_leaves
from checker.analysis.compare.distance import is_data
from checker.analysis.compare.pairs import RecordPair, Twin
from checker.analysis.timeline import Record, arguments_of
from checker.dump.model import Call, DeviceName, Omitted, TensorSpec

_KEYWORDS = {"axis": "dim", "epsilon": "eps", "is_training": "training", "keep_dims": "keepdim", "keepdims": "keepdim"}
_KEYWORDS |= dict.fromkeys(("scalar_value", "scale_value"), "scale")
# They change the formula, yet often by less than the tolerance.
_FORMULA_SETTINGS = ("approximate", "eps", "label_smoothing")
_UNAMBIGUOUS = ("approximate", "training")
_NEUTRAL = (None, False, "none", "mean")  # what an argument that one side leaves out usually is
_ROUNDING = 1e-6  # one side may have passed through float32


class Argument(NamedTuple):
    slot: str
    target: Any
    golden: Any


def differing_arguments(found: RecordPair) -> list[Argument]:
    """Those that both calls have in the same place or under the same name."""
    ours, theirs = found.record.call, found.golden.call
    if found.record.backward or (found.twin and len(found.twin.parts) > 1) or _are_alike(ours, theirs):
        return []
    left, right = _settings(ours), _settings(theirs)
    if ours.api == theirs.api:
        left, right = _positional(ours) | left, _positional(theirs) | right
    elif not found.record.is_module:
        # Across APIs a size may be a number or a tuple, and an axis may count from either end.
        left = {slot: value for slot, value in left.items() if isinstance(value, float) or slot in _UNAMBIGUOUS}
    both = (Argument(slot, value, right[slot]) for slot, value in left.items() if slot in right)
    return [argument for argument in both if not _same(argument.target, argument.golden)]


def _are_alike(ours: Call, theirs: Call) -> bool:
    """A quick test that settles most calls."""
    if ours.api != theirs.api or len(ours.args) != len(theirs.args) or ours.kwargs != theirs.kwargs:
        return False
    return all(type(left) is TensorSpec or left == right for left, right in zip(ours.args, theirs.args, strict=True))


def changed_formula(found: RecordPair) -> Argument | None:
    if found.record.is_module or found.record.backward:
        return None
    arguments = (argument for argument in differing_arguments(found) if argument.slot in _FORMULA_SETTINGS)
    return next((argument for argument in arguments if None not in argument), None)


def describe_argument(found: RecordPair) -> str:
    """A sentence on the argument that most likely made the difference; empty if there is none."""
    if found.record.backward:
        return ""
    ours, theirs = found.record.call, found.golden.call
    for slot, left, right in (*differing_arguments(found), *([] if found.twin else _unmatched(ours, theirs))):
        return f"Its argument {slot} is {_shown(left)} in the target and {_shown(right)} in the golden dump."
    return ""


def _shown(value: Any) -> str:
    return "not given" if isinstance(value, Omitted) else f"{value!r:.100}"


def _unmatched(ours: Call, theirs: Call) -> list[Argument]:
    """Fractions that the other call has nowhere, then keywords that it lacks or spells otherwise."""
    left, right = _positional(ours) | _settings(ours), _positional(theirs) | _settings(theirs)

    def spare(side: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        unlike = {slot: value for slot, value in side.items() if not any(_same(value, x) for x in other.values())}
        return {slot: value for slot, value in unlike.items() if value not in _NEUTRAL}

    left_over, right_over = spare(left, right), spare(right, left)
    found = []
    for kind in (float, int):
        these, those = ([item for item in side.items() if type(item[1]) is kind] for side in (left_over, right_over))
        if len(these) == len(those) == 1:
            found.append(Argument(min(these[0][0], those[0][0], key=_is_positional), these[0][1], those[0][1]))
    named = [slot for slot in left_over | right_over if not _is_positional(slot)]
    named.sort(key=lambda slot: not isinstance(left.get(slot, right.get(slot)), float))
    for slot in named:
        argument = Argument(slot, left.get(slot, Omitted()), right.get(slot, Omitted()))
        if ours.api == theirs.api or (slot in left and slot in right) or float in map(type, argument):
            found.append(argument)
    return found


def missing_constant(twin: Twin) -> tuple[Record, str] | None:
    """A scale or an epsilon of the fused call that its twin lacks: the part with the nearest number, and a sentence."""
    fused = twin.fused.call
    wanted = _fractions(fused)
    if _settings(fused).get("scale") == 1:
        wanted["scale"] = 1.0
    if has_trait(fused.api, Trait.MASK_KEEPS) and "scale" not in wanted:
        wanted["scale"] = next(filter(is_data, arguments_of(fused))).shape[-1] ** -0.5
    used = [(part, number) for part in twin.parts for number in _fractions(part.call).values()]
    side = "golden" if twin.is_fused_in_target else "target"
    for slot, number in wanted.items():
        if (number == 1 and not used) or any(_same(number, other) or _same(number, 1 / other) for _, other in used):
            continue
        sentence = f"The fused call's argument {slot} is {number:.6g}"
        if not used:
            return twin.parts[-1], f"{sentence}, and the {side} dump's calls have no such number."
        part, other = min(used, key=lambda each: abs(abs(math.log(each[1])) - abs(math.log(number))))
        return part, f"{sentence}, where {part.name} in the {side} dump has {other:.6g}."
    return None


def _fractions(call: Call) -> dict[str, float]:
    values = (_positional(call) | _settings(call)).items()
    return {slot: value for slot, value in values if type(value) is float and 0 < value < math.inf and value != 1}


def _is_positional(slot: str) -> bool:
    return slot.startswith("input.")


def _positional(call: Call) -> dict[str, Any]:
    return {slot: value for slot, value in named_leaves("input", call.args) if _is_setting(value)}


def _settings(call: Call) -> dict[str, Any]:
    """By keyword."""
    given = {_KEYWORDS.get(key, key): value for key, value in call.kwargs.items() if not key.startswith("_")}
    settings = {slot[1:]: value for slot, value in named_leaves("", given) if _is_setting(value)}
    implied = IMPLIED_SETTINGS.get(call.api) or IMPLIED_SETTINGS.get(operation(call.api), {})
    if implied and not call.api.startswith(("Cell.", "Module.")):
        return implied | dict(zip(implied, call.args[1:], strict=False)) | settings
    return settings


def _is_setting(value: Any) -> bool:
    return not isinstance(value, (TensorSpec, DeviceName, Omitted))


def _same(left: Any, right: Any) -> bool:
    if type(left) is float and type(right) is float and math.isclose(left, right, rel_tol=_ROUNDING):
        return True
    return left == right or repr(left) == repr(right)
