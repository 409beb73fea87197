"""Turns observations into a verdict. Every excuse is here, and nothing changes a verdict afterwards.

A mismatch that was seen never ends as `pass` or `SKIP`, unless the same launch fits another reading of the record,
or the bench computed something that the call never claimed to.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from checker.judge.observations import BACKWARD, FORWARD, RECORD, STATISTICS, Launch, Observation
from checker.records import CaseResult, Failure, Score, SkipReason, Status, Symptom, Verdict

LAYOUT_CAUSE = "only when non-contiguous"
UNSTEADY_CAUSE = "differs between launches, as from a race or stale memory"
STATE_CAUSE = "state left by an earlier call"
_NO_GUESS_FITS = "no guess at what the dump lost explains it; --replay and checker.record need none"
_MOST_QUOTED = 3  # outputs in one message
_CHANCE_AGREEMENT = 0.2  # so many elements may be close under any guess
_FIT_ORDER = {Status.PASS: 0, Status.WARNING: 1, Status.ERROR: 2, Status.SKIP: 3}


def decide(observations: Sequence[Observation], has_backward: bool, case: CaseResult | None = None) -> CaseResult:
    """With `case`, the observations are of one call's statistics, and add to what was decided for its case."""
    if case:
        return _with_statistics(case, observations)
    by_launch: dict[Launch, list[Observation]] = defaultdict(list)
    for observation in map(_if_applicable, observations):
        by_launch[observation.launch].append(observation)
    standing = [observation for launch in by_launch.values() for observation in _under_best_reading(launch)]

    forward = _verdict([o for o in standing if o.direction == FORWARD], Verdict.skip(SkipReason.INTERNAL, "not run"))
    unreached = Verdict.skip(SkipReason.CANNOT_REBUILD, "the forward pass failed")
    backward = _verdict([o for o in standing if o.direction == BACKWARD], forward if forward.skip_reason else unreached)
    judged = [o for o in standing if o.status is not Status.SKIP]
    shown = max(judged, key=lambda o: (o.status.severity, o.basis.note), default=None)
    notes = [note for o in judged for note in (o.basis.note, *o.notes) if note]
    if shown:
        notes += [_not_looked_at(o) for o in standing if o.skip and (o.launch.probe or o.scores)]
    return CaseResult(
        forward,
        backward if has_backward else None,
        list(dict.fromkeys(notes)),
        replayed=any(o.launch != RECORD for o in judged),
        reading=shown.basis.reading if shown else 0,
    )


def _if_applicable(observation: Observation) -> Observation:
    """A straight-through estimator is not wrong for differing from the derivative, which it never meant to be."""
    if observation.inapplicable is None or observation.is_fault or not observation.mismatches:
        return observation
    reason, message = observation.inapplicable
    return replace(observation, scores=[], skip=reason, message=message)


def _with_statistics(case: CaseResult, observations: Sequence[Observation]) -> CaseResult:
    verdicts, notes = case.verdicts, list(case.notes)
    for observation in observations:
        before = verdicts[observation.direction]
        if not (before.skip_reason or case.replayed):  # the recorded tensors were judged, and they say more
            continue
        found = _finding(observation, [observation], before.scores)
        if before.status.is_finding:
            # Unless it is worse now, it keeps the scores by which a baseline knows it.
            worse = max(before, found, key=lambda verdict: verdict.status.severity)
            first, second = (before, found) if before.is_as_dumped else (found, before)
            symptom = replace(before.symptom or Symptom(Failure.VALUES), recorded=True)
            found = replace(worse, message=f"{first.message}; also {second.message}", symptom=symptom)
        elif before.status is Status.PASS:
            found.message += "; the replay did not show it"
        else:
            notes.append(f"not replayed: {before.message}")
        verdicts[observation.direction] = found
    return replace(case, forward=verdicts[FORWARD], backward=verdicts.get(BACKWARD), notes=list(dict.fromkeys(notes)))


def _not_looked_at(observation: Observation) -> str:
    return f"not judged {observation.launch.variation or 'in full'}: {observation.message}"


def _under_best_reading(launch: list[Observation]) -> list[Observation]:
    """One launch was held against several readings. The best one's observations stand, and so does every fault."""
    faults: list[Observation] = []
    readings: dict[int, list[Observation]] = defaultdict(list)
    for observation in launch:
        (faults if observation.is_fault else readings[observation.basis.reading]).append(observation)
    if not readings:
        return faults
    best = best_reading(list(readings.values()))
    doubt = _doubt(best, list(readings.values()))
    return faults + [replace(o, doubt=o.doubt or doubt) if doubt else o for o in best]


def best_reading(readings: Sequence[list[Observation]]) -> list[Observation]:
    """One without a mismatch of its own may win only if it passed where the others did not."""
    contested = {o.direction for reading in readings for o in reading if o.mismatches}

    def may_win(reading: list[Observation]) -> bool:
        passed = {o.direction for o in reading if o.status is Status.PASS and not o.basis.unlikely}
        return any(o.mismatches for o in reading) or FORWARD in passed or contested <= passed

    return min(filter(may_win, readings), key=_misfit)


def _status(reading: list[Observation], direction: str) -> Status:
    statuses = (o.status for o in reading if o.direction == direction)
    return max(statuses, key=lambda status: status.severity, default=Status.SKIP)


def _misfit(reading: list[Observation]) -> tuple[object, ...]:
    """The forward pass chooses the reading, and the backward pass only among those that fit it alike."""
    basis, forward = reading[0].basis, _status(reading, FORWARD)
    judged = any(o.status is not Status.SKIP for o in reading)
    agreement = max(o.agreement for o in reading)
    return (
        not judged,
        basis.unlikely,
        _FIT_ORDER[forward],
        -agreement if agreement > _CHANCE_AGREEMENT else 0,
        _FIT_ORDER[_status(reading, BACKWARD)] if forward is Status.PASS else 0,
        basis.guess.rank if basis.guess else 0,
        bool(basis.note),
        basis.reading,
    )


def _doubt(best: list[Observation], readings: list[list[Observation]]) -> str:
    """Why the best reading's mismatch may be no fault. In a replay both sides follow the same guess, right or not."""
    wrong = next((o for o in best if o.direction == FORWARD and o.mismatches), None)
    if wrong is None or wrong.launch != RECORD:
        return ""
    if fits := [reading[0].basis.note for reading in readings if _status(reading, FORWARD) is Status.PASS]:
        return f"it fits only an unlikely reading ({min(fits)})"
    guess = wrong.basis.guess
    if guess is None or guess.complete:
        return ""
    if all(o.impossible for reading in readings for o in reading if o.direction == FORWARD and o.mismatches):
        return ""
    explains_an_output = any(score.status is Status.PASS for score in wrong.scores)
    return "" if explains_an_output or (guess.telling and wrong.agreement > 0.5) else _NO_GUESS_FITS


def _weight(observation: Observation) -> Status:
    """The dumped call never meets the special values of the `values` probe, and may lack another's structure."""
    excused = observation.doubt or (observation.launch.probe in ("values", "structure") and not observation.is_fault)
    return Status.WARNING if excused and observation.status.is_finding else observation.status


def _verdict(observations: list[Observation], unobserved: Verdict) -> Verdict:
    plain = [o for o in observations if not o.launch.probe]
    scores = next((o.scores for o in plain if o.scores and not o.is_fault), [])
    if wrong := [o for o in observations if o.status.is_finding]:
        worst = max(wrong, key=lambda o: (_weight(o).severity, o.is_fault, not o.launch.probe, o.launch.process))
        return _finding(worst, observations, scores)
    skips = [o for o in observations if o.skip is SkipReason.INTERNAL]
    if not skips and any(o.status is Status.PASS for o in plain):
        return Verdict(Status.PASS, scores=scores)
    if first := next(iter(skips or plain), None):
        return Verdict.skip(first.skip or SkipReason.INTERNAL, first.message)
    return unobserved


def _finding(worst: Observation, observations: list[Observation], plain_scores: list[Score]) -> Verdict:
    launch, status = worst.launch, _weight(worst)
    wrong, launches = _frequency(worst, observations)
    remarks, cause = [], ""
    if launch.after:
        remarks, cause = [f"only after {launch.after}"], STATE_CAUSE
    elif _only_when_strided(worst, observations):
        cause = LAYOUT_CAUSE
    elif wrong < launches:
        cause = UNSTEADY_CAUSE
    if wrong < launches:
        remarks.append(f"wrong in {wrong} of {launches} launches")
    prefix = f"{launch.variation}, " if launch.variation else ""

    def reported(score: Score) -> Score:
        if not score.status.is_finding:
            return score
        capped = min(score.status, status, key=lambda each: each.severity)
        own_cause = score.cause if worst.is_fault else cause or score.cause
        return replace(score, status=capped, message=prefix + score.message, cause=own_cause, probe=launch.probe)

    scores = [reported(score) for score in worst.scores]
    if launch.probe or worst.is_fault:  # the details show the call as it was dumped too
        failed = scores or [reported(Score(0, status, "", "", (), message=worst.message, failure=worst.fault))]
        scores = plain_scores + [
            score for score in failed if score.status.is_finding and (launch.probe or worst.scores)
        ]
    quoted = [f"output {score.index}: {score.message}" for score in worst.mismatches[:_MOST_QUOTED]]
    message = prefix + "; ".join(filter(None, [*([worst.message] if worst.fault else quoted), *remarks, worst.doubt]))
    assert worst.failure is not None
    symptom = Symptom(worst.failure, worst.detail, worst.seconds, launch.probe, launch.variation, launch.after)
    symptom.intermittent, symptom.recorded = wrong < launches, launch == STATISTICS
    return Verdict(status, message, scores, symptom=symptom)


def _frequency(worst: Observation, observations: list[Observation]) -> tuple[int, int]:
    """Of the launches that were like the worst one: how many went wrong, and how many there were."""
    if worst.launch == RECORD:
        return 1, 1
    alike = [
        o for o in observations if (o.launch.variation, o.launch.after) == (worst.launch.variation, worst.launch.after)
    ]
    # Of many right launches in a row only the last is observed.
    by_process: dict[int, int] = defaultdict(int)
    for observation in alike:
        launch = observation.launch
        by_process[launch.process] = max(by_process[launch.process], launch.number + 1)
    return len({o.launch for o in alike if o.status.is_finding}), sum(by_process.values())


def _only_when_strided(worst: Observation, observations: list[Observation]) -> bool:
    """Every launch with these strides went wrong, and none on the same values in contiguous tensors."""
    wrong, launches = _frequency(worst, observations)
    contiguous = [o for o in observations if o.launch.probe in ("", "layout") and not o.launch.strided and not o.skip]
    right = bool(contiguous) and not any(o.status.is_finding for o in contiguous)
    return worst.launch.strided and worst.launch.probe in ("", "layout") and wrong == launches and right
