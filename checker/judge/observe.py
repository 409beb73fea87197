"""Observes one case, inside a worker."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from checker.devices.base import Skip
from checker.judge.bench import Bench
from checker.judge.blockwise import comparison_for
from checker.judge.chain_comparison import ChainComparison
from checker.judge.comparison import Comparison
from checker.judge.composites import composite_trials, observe_unjudged
from checker.judge.observations import FORWARD, Launch, Observation
from checker.judge.probes import probe_one_block, run_probes
from checker.judge.programs import Chain
from checker.judge.received import observe_exchange
from checker.judge.recorded import observe_record, recorded_outputs
from checker.judge.remedies import add_remedies
from checker.judge.replay import Replay
from checker.judge.session import Session, as_skip, rebuilding
from checker.judge.trial import Trial, build_trials
from checker.records import Status


def observe_case(session: Session) -> None:
    """Gives each observation to `session.keep`."""
    case = session.task.case
    try:
        if case.exchange:
            observe_exchange(session, case.exchange)
        else:
            (_observe_replay if case.replay else _observe_record)(session)
    except Exception as error:
        session.keep(_skipped(error))
    if case.call.composite:
        for observation in observe_unjudged(case, session.kept):
            session.keep(observation)
    framework = session.task.framework if case.replay else None
    for observation in session.kept:
        add_remedies(observation, framework or case.framework, _tested_device(session))


def run_bench_alone(session: Session) -> None:
    """All that the bench may do for a case, to see whether that alone ends the process."""
    with suppress(Exception):
        for trial in next(trials_of(session)):
            bench = compare_with(session, trial).bench
            _ = bench.exact, bench.native, bench.control, bench.sensitivity(1)


def trials_of(session: Session) -> Iterator[list[Trial]]:
    case = session.task.case
    return (composite_trials if case.call.composite else build_trials)(case, _tested_device(session))


def _tested_device(session: Session) -> str | None:
    """The kind that runs the call, or that ran it if the dump says."""
    if not session.task.case.replay:
        return session.task.case.recorded_device
    return session.device.environment.device if session.device else None


def compare_with(session: Session, trial: Trial) -> Comparison:
    """Runs the bench."""
    case = session.task.case
    if case.replay:
        bench_kernels = session.device is not None and session.device.shares_bench_kernels
    else:
        bench_kernels = case.framework == "pytorch" and case.recorded_device == "cpu"
    # How near a guess comes to a record is measured on whole outputs.
    in_blocks = case.in_blocks and (case.replay or not (trial.basis.guess or trial.replay_only))
    with rebuilding():
        if isinstance(trial.api.reference, Chain):
            return ChainComparison(Bench(trial), case)
        return comparison_for(trial, session.task.options.standard, bench_kernels, in_blocks)


def _skipped(error: Exception, trial: Trial | None = None, launch: Launch | None = None) -> Observation:
    skip = as_skip(error)
    observation = Observation(FORWARD, skip=skip.reason, message=str(skip))
    if trial is None:  # no reading's own, so that none can hide it
        return replace(observation, launch=Launch(process=-2))
    return replace(observation, basis=trial.basis, launch=launch or observation.launch)


def _is_right(observations: list[Observation]) -> bool:
    forward_passed = any(o.direction == FORWARD and o.status is Status.PASS for o in observations)
    return forward_passed and not any(o.status.is_finding for o in observations)


def _observe_record(session: Session) -> None:
    """Under each reading, until one fits."""
    outputs = None
    for trial in (trial for alternatives in trials_of(session) for trial in alternatives):
        outputs = outputs or recorded_outputs(session.task.case, trial)
        try:
            observations, _ = observe_record(session.task.case, compare_with(session, trial), outputs)
        except Skip as skip:
            observations = [_skipped(skip, trial)]
        for observation in observations:
            session.keep(observation)
        if _is_right(observations) and not trial.basis.unlikely:
            return


def _observe_replay(session: Session) -> None:
    """Of the likeliest call that the bench and the device take, and that gives what the dump has."""
    for alternatives in trials_of(session):
        replay = None
        for trial in alternatives:
            try:
                comparison = compare_with(session, trial)
            except Skip as skip:
                session.keep(_skipped(skip, trial, Launch()))
                continue
            if replay is None:
                replay = Replay(session, comparison)
                replay.launch()
            else:
                replay.try_alternative(comparison)
            if not any(o.mismatches and not o.is_fault for o in replay.observations):
                break
        if replay and any(o.status is not Status.SKIP for o in replay.observations):
            if isinstance(replay.comparison, ChainComparison):  # its calls are probed in rows of their own
                return None
            return probe_one_block(replay) if session.task.case.in_blocks else run_probes(replay)
