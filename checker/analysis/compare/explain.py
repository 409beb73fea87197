"""Words for each difference, at the call that is most to blame."""

import math
from collections.abc import Iterator

from bench_functions.traits import Trait, has_trait, is_communication, operation
from checker.analysis.compare.arguments import changed_formula, describe_argument, missing_constant
from checker.analysis.compare.compared import ComparedDumps
from checker.analysis.compare.comparer import CHECKSUM_ERROR
from checker.analysis.compare.distance import AGREE, is_data
from checker.analysis.compare.pairs import RecordPair, TensorPair, Twin
from checker.analysis.compare.parameters import parameter_name
from checker.analysis.dataflow import fingerprint, makers_of_gradient
from checker.analysis.differences import grouped
from checker.analysis.findings import Culprit, describe_tensors
from checker.analysis.timeline import Record, elements
from checker.dump.describing import describe_arguments
from checker.dump.model import TensorSpec
from checker.reports.text import count

_KINDS = {"origin": "outputs", "arrival": "inputs", "setting": "argument"}
_NAMED = 3  # records in a list


def explain(trace: ComparedDumps) -> Iterator[Culprit]:
    """The first difference comes first."""
    findings = map(_Explainer(trace).explain, trace.suspects)
    if trace.wrong_updates:
        if trace.suspects and trace.first_record() is trace.suspects[0].record:
            yield next(findings)
        yield _explain_updates(trace)
    yield from findings


def pass_over_excluded(trace: ComparedDumps) -> None:
    """A difference may show at one call and be blamed on another, which is the one that the user excludes."""
    names = {record.call.name for record in trace.excluded}
    while names and trace.suspects and _Explainer(trace).explain(trace.suspects[0]).call in names:
        trace.pass_over(trace.suspects[0])


class _Explainer:
    def __init__(self, trace: ComparedDumps) -> None:
        self._trace, self._lineup = trace, trace.lineup
        self._pairs = trace.pairs

    def explain(self, found: RecordPair) -> Culprit:
        trace, record, kind = self._trace, found.record, _KINDS.get(found.role, "drift")
        leaf = _worst(found.inputs if kind == "inputs" else found.outputs)
        is_first = found is trace.suspects[0]
        if is_first and (given := self._model_input(found)):
            record, leaf, message = given
            kind = "inputs"
        elif kind == "outputs":
            record, message = self._origin(found, leaf)
        elif kind == "inputs":
            record, message = self._arrival(found, leaf)
        elif kind == "argument":
            message = f"{describe_argument(found)} Here {leaf.slot} differs by {leaf.error:.2g}."
        else:
            message = f"No single call stands out, but the errors grow from call to call: here {_how_far(leaf)}."
        finding = Culprit.at(trace.target, record, kind, message)
        if other := found if found.twin and record in found.twin.parts else self._pairs.get(record):
            finding.facts["against"] = trace.golden.label + other.golden.name
        if kind == "outputs" and len(found.uncompared) < len(found.inputs):
            finding.facts["inputs"] = f"differ by {found.input_error:.2g}" if found.input_error else "no difference"
            finding.facts["inputs"] += " where they were compared" if found.uncompared else ""
        if kind == "outputs" and other and not record.is_module and not record.backward:
            theirs = found.twin.fused if found.twin and not found.twin.is_fused_in_target else other.golden
            if found.twin and found.twin.is_fused_in_target:
                theirs = _main_part(found.twin, leaf)
            if record.call.api != theirs.call.api:
                calls = (f"{each.call.api}({describe_arguments(each.call)})" for each in (record, theirs))
                finding.facts["calls"] = " against ".join(calls)
        finding.facts["target"] = describe_tensors([leaf.target] if leaf.target else [])
        finding.facts["golden"] = describe_tensors([leaf.golden] if leaf.golden else [])
        if is_first:
            later = [other for other in trace.compared if other.record.position > found.record.position]
            differing = sum(other.differs for other in later)
            finding.facts["then"] = f"{differing:,} of {count(len(later), 'later record')} differ"
        return finding

    def _model_input(self, found: RecordPair) -> tuple[Record, TensorPair, str] | None:
        """An input of the outermost module that differs, at the first call that takes it."""
        if changed_formula(found):
            return None
        is_settled = all(leaf.distance and not leaf.distance.is_partial for leaf in found.inputs)
        if (found.role == "origin" and is_settled and not found.record.is_module) or self._weight_name(found):
            return None
        for model, leaf in self._trace.model_inputs(found):
            taker = (leaf.target and self._first_taker(leaf.target)) or model.record
            index = self._trace.compared.index(found)
            is_elsewhere = not taker.is_module and taker is not found.record
            if is_elsewhere and taker.position > found.record.position:
                continue
            if is_elsewhere and self._trace.detours.vanishes(taker, index, is_given=True):
                continue
            name = leaf.slot.removeprefix("input.")
            message = f"The model's input {name} differs ({_how_far(leaf)}): the two runs were given other data."
            if taker is not model.record:
                message += " This call is the first to take it."
            if taker is not found.record:
                message += f" The results differ from {found.record.name} on."
            return taker, leaf, message
        return None

    def _first_taker(self, given: TensorSpec) -> Record | None:
        def is_given(spec: TensorSpec) -> bool:
            if spec.identity is not None and given.identity is not None:
                return spec.identity == given.identity
            return (spec.dtype, elements(spec), spec.min, spec.max) == (
                given.dtype,
                elements(given),
                given.min,
                given.max,
            )

        takers = (each for each in self._lineup.records if not each.backward and any(map(is_given, each.inputs)))
        return next((record for record in takers if not record.is_module), None)

    def _weight_name(self, found: RecordPair) -> str:
        """Of the input that differs most, if a module says that it is its parameter."""
        leaf = _worst(found.inputs) if found.role == "arrival" and not found.record.backward else None
        for module in (found, *self._trace.modules_around(found.record)[:1]) if leaf and leaf.target else ():
            for name, spec in (module.record.call.parameters or {}).items():
                if (
                    leaf
                    and leaf.target
                    and isinstance(spec, TensorSpec)
                    and fingerprint(spec) == fingerprint(leaf.target)
                ):
                    return parameter_name(module.record.call, name)
        return ""

    def _origin(self, found: RecordPair, leaf: TensorPair) -> tuple[Record, str]:
        record = found.record
        sentences = [
            _inputs_and_output(
                found, f"{leaf.slot} does not: {_how_far(leaf)}", f"{leaf.slot} differs: {_how_far(leaf)}"
            )
        ]
        if record.backward and self._trace.blind_from:
            sentences = [
                f"The gradients that it receives agree and {leaf.slot} does not: {_how_far(leaf)}.",
                "Its forward inputs were not compared, since fully masked rows blur their statistics.",
            ]
        cause = describe_argument(found) or _layout(found) or _chance(found)
        if twin := found.twin:
            sentences.append(_describe_twin(twin))
            record = record if twin.is_fused_in_target else _main_part(twin, leaf)
            if not cause and not record.backward and (constant := missing_constant(twin)):
                record, cause = record if twin.is_fused_in_target else constant[0], constant[1]
            elif not cause and twin.mask and not twin.mask.distance:
                sentences.append("Look at the mask, and at whether both are causal.")
        elif record.is_module and not record.backward:
            index = self._trace.compared.index(found)
            ours, theirs = self._trace.detours.one_sided(index - 1, index)
            if maker := self._lone_maker(record, leaf, [each for each in ours if not each.is_module]):
                result = f"It gives the result of {record.name}, which differs ({_how_far(leaf)})."
                return maker, f"Only the target dump has this call. {result}{_instead(theirs)}"
        return record, " ".join(filter(None, (*sentences, cause or self._doubt(found, leaf))))

    def _doubt(self, found: RecordPair, leaf: TensorPair) -> str:
        """What else may be behind a difference."""
        trace = self._trace
        if trace.padding and not trace.padding.is_harmless and trace.may_be_masked_rows(found):
            return (
                "Rows that are fully masked depend on the mask's fill, and here they get gradients: look at the labels."
            )
        if trace.mode == "statistics" and trace.may_be_masked_rows(found):
            return (
                "The masks may differ, or left padding may mask whole rows, which does no harm. The loss or the "
                "gradients differ too: dump with the task `tensor` to see where that starts."
            )
        if trace.mode == "statistics" and leaf.error > AGREE and found.inputs:
            return "Statistics do not show a wrong order of elements; tensor dumps do."
        return ""

    def _arrival(self, found: RecordPair, leaf: TensorPair) -> tuple[Record, str]:
        record, what = found.record, f"{leaf.name} differs ({_how_far(leaf)})"
        if twin := found.twin:
            record = next((part for part in twin.parts if any(s is leaf.target for s in part.inputs)), record)
            what = f"{leaf.name.partition(' of ')[0]} differs ({_how_far(leaf)})"
            if leaf is twin.mask:
                return record, f"Its mask, {what.replace(' differs', ', differs', 1)}. {_describe_twin(twin)}"
        if name := self._weight_name(found):
            return record, f"Its {what}. That is the parameter {name}: the two runs have other weights."
        if record.backward and (cut := self._without_gradient(found)):
            return cut[0], f"{cut[1]} So at {record.name}, {what}."
        source = self._lineup.maker(record, leaf.target) if leaf.target and not record.backward else None
        is_result = source and leaf.target and fingerprint(leaf.target) in map(fingerprint, source.outputs)
        if source and is_result and source in self._pairs and not self._pairs[source].differs and not found.twin:
            wiring = f"It is the result of {source.name}, which agrees, so the golden call takes another tensor."
            return record, f"Its {what}. {wiring}"
        index = self._trace.compared.index(found)
        ours, theirs = self._trace.detours.one_sided(index - 1, index)
        if maker := self._lone_maker(record, leaf, ours):
            return maker, f"Only the target dump has this call. It feeds {record.name}, whose {what}.{_instead(theirs)}"
        if record.backward and leaf.target and (maker := self._unseen_maker(record, leaf.target.shape)):
            return maker, (
                f"At {record.name}, which takes its gradient, {what}. "
                "The dumps do not hold this call's own gradients, so it is inferred."
            )
        if record.is_module and not record.backward and not ours and not theirs:
            for module in self._trace.modules_around(record)[:1]:
                if not any(each.differs for each in module.inputs) and len(module.uncompared) < len(module.inputs):
                    return module.record, (
                        f"The difference starts in this module's own code, before {record.name}, whose {what}. "
                        "Compare at level mix or L1 to see the call."
                    )
        extra = [
            f"only the {side} dump ran {_names(each)}" for side, each in (("target", ours), ("golden", theirs)) if each
        ]
        look = "the weights, the data, the random seed, or a call that was not dumped"
        ending = f"Just before it, {'; '.join(extra)}." if extra else f"Look at {look}."
        return record, f"Its {what}, and no compared call made that difference. {ending}"

    def _without_gradient(self, found: RecordPair) -> tuple[Record, str] | None:
        """The last call after this one whose result gets a gradient on one side only."""
        if not (self._lineup.target.is_own and self._lineup.golden.is_own):
            return None
        for other in reversed(self._trace.comparisons):
            ours, theirs = other.record.call, other.golden.call
            if other.record.backward or other.record.is_module or other.record.is_view:
                continue
            if (ours.forward_position or 0) <= (found.record.call.forward_position or 0):
                break
            if (ours.grad_outputs is None) != (theirs.grad_outputs is None) and any(map(is_data, other.record.outputs)):
                has, lacks = ("target", "golden dump") if ours.grad_outputs else ("golden dump", "target")
                return other.record, f"Its result gets a gradient in the {has} and none in the {lacks}: is it detached?"
        return None

    def _lone_maker(self, record: Record, leaf: TensorPair, lone: list[Record]) -> Record | None:
        """The call that only the target has and that made this input. Views pass the blame on."""
        if leaf.target is None:
            return None
        given = fingerprint(leaf.target)
        maker = next((each for each in reversed(lone) if given in map(fingerprint, each.outputs)), None)
        if maker is None and not record.backward and not record.is_module:
            maker = self._lineup.maker(record, leaf.target)
        if maker is None and record.backward and not record.is_module:
            # Its gradient is a sum, or came through a view that was not dumped.
            senders = {call.name for call, _ in makers_of_gradient(record.call, self._lineup.target.calls)}
            maker = next((each for each in lone if each.backward and each.call.name in senders), None)
        found = source = maker if maker not in self._pairs else None
        while source and source.is_view and not source.backward and source.inputs:
            source = self._lineup.maker(source, source.inputs[0])
            if source in self._pairs:
                break
            found = source if source and not source.is_view else found
        return found

    def _unseen_maker(self, record: Record, shape: tuple[int, ...]) -> Record | None:
        """The call that sent a gradient to this record, if that gradient could not be compared there."""
        backward = {found.record.call.name: found for found in self._trace.comparisons if found.record.backward}
        for call, _ in makers_of_gradient(record.call, self._lineup.target.calls):
            found = backward.get(call.name)
            if found and not any(
                leaf.distance and leaf.target and leaf.target.shape == shape for leaf in found.outputs
            ):
                return found.record
        return None


def _explain_updates(trace: ComparedDumps) -> Culprit:
    """One finding for them all, by a typical parameter."""
    wrong = trace.wrong_updates
    kinds = grouped(wrong, lambda each: (each.is_decay, each.ratio is None))
    commonest = max(kinds.values(), key=len)
    commonest.sort(key=lambda each: each.ratio or 0.0)
    update = commonest[0 if commonest[0].ratio is None else len(commonest) // 2]
    finding = Culprit.at(trace.target, update.record, "update", f"The parameter {update.name} {update.difference}")
    if update.golden:
        finding.facts["against"] = trace.golden.label + update.golden.writers[-1].name
    judged = sum(each.is_judged for each in trace.updates)
    finding.facts["updates"] = f"{len(wrong):,} of {judged:,} differ: {', '.join(each.name for each in wrong[:_NAMED])}"
    finding.facts["updates"] += " and others" if len(wrong) > _NAMED else ""
    return finding


def _worst(leaves: list[TensorPair]) -> TensorPair:
    return max(leaves, key=lambda each: (each.differs, each.distance is not None, each.error))


def _names(records: list[Record]) -> str:
    """The last few, and views only if there is nothing else."""
    computing = [record for record in records if not record.is_view]
    return ", ".join(record.name for record in (computing or records)[-_NAMED:])


def _instead(records: list[Record]) -> str:
    return f" The golden dump ran {_names(records)} there." if records else ""


def _main_part(twin: Twin, result: TensorPair) -> Record:
    """The part that gave a wrong gradient, or that is the fused call less its bias; otherwise the last."""
    for part in twin.parts:
        is_namesake = operation(part.call.api) == operation(twin.fused.call.api)
        gave_it = part.backward and not part.is_view and any(spec is result.target for spec in part.outputs)
        if is_namesake or gave_it:
            return part
    return twin.parts[-1]


def _how_far(leaf: TensorPair) -> str:
    remark = leaf.distance.remark if leaf.distance else ""
    size = f"relative error {leaf.error:.2g}" if CHECKSUM_ERROR < leaf.error < math.inf else ""
    return remark if remark.startswith("the masks") else "; ".join(filter(None, (size, remark)))


def _inputs_and_output(found: RecordPair, after_agreement: str, alone: str) -> str:
    """Says that inputs agree only of those that were compared, and in full."""
    partial = [leaf for leaf in found.inputs if leaf.distance and (leaf.distance.is_partial or leaf.distance.unread)]
    unknown = found.uncompared
    if len(unknown) == len(found.inputs):
        is_known = not found.inputs and not found.record.backward and not found.record.call.problem
        return f"Its {alone}. " + ("It takes no tensors." if is_known else "None of its inputs could be compared.")
    if not unknown and not partial:
        return f"Its inputs agree and {after_agreement}."
    gaps = [f"{', '.join(leaf.name for leaf in unknown[:_NAMED])} could not be compared"] if unknown else []
    if partial:
        gaps.append(f"{', '.join(leaf.name for leaf in partial[:_NAMED])} could be compared only in part")
    return f"Its {alone}. No input is known to differ, but {' and '.join(gaps)}."


def _describe_twin(twin: Twin) -> str:
    computing = [part for part in twin.parts if not part.is_view]
    calls = computing[0].name if len(computing) == 1 else f"{computing[0].name} to {computing[-1].name}"
    fused, other = ("target", "golden dump") if twin.is_fused_in_target else ("golden dump", "target")
    return f"The {fused} has {twin.fused.name} where the {other} has {calls}."


def _layout(found: RecordPair) -> str:
    if found.is_swapped and (len(found.inputs) == 2 or found.record.call.api == found.golden.call.api):
        return "Its inputs have changed places."
    for leaf in found.inputs:
        # A fused call may well want another layout than its twin.
        is_expected = found.twin and leaf.target and leaf.golden and leaf.target.shape != leaf.golden.shape
        if leaf.distance and leaf.distance.is_permuted and not is_expected:
            return f"Its {leaf.name} holds the same values with the axes in another order: is a transpose missing?"
    return ""


def _chance(found: RecordPair) -> str:
    call = found.record.call
    if is_communication(call.api):
        return "It received other values from another rank, or summed them in another way."
    drops = (call.kwargs.get("dropout_p") or 0) != 0 or call.kwargs.get("keep_prob", 1) != 1
    if drops or has_trait(call.api, Trait.RANDOM):
        return "It draws random numbers: seed both runs alike, or turn dropout off (checker.seed_all)."
    return ""
