"""Launches a call again and again, for faults that come and go: races, stale memory, a generator that stands still."""

import time
from dataclasses import replace

from bench_functions.registry import registered
from checker.devices.base import Skip, is_seeded
from checker.judge.bench import Bench
from checker.judge.observations import FORWARD, Observation
from checker.judge.replay import Replay, Variation
from checker.judge.session import rebuilding
from checker.records import Failure, Score, Status
from checker.scoring.blocks import identical

# A fault that strikes one launch in twenty strikes a step of twenty calls more often than not. Five launches for each
# call then catch it 99 times in 100.
_LAUNCHES_PER_CALL = 5
_MOST_LAUNCHES = 100
_LEAST_REPEATS = 2
# What repeats may take: so much for each call, and as long as the bench took.
_SECONDS_PER_CALL = 0.002
# A framework's own CPU kernels run on one thread here, and stand in for a device that is absent.
_SECONDS_PER_CALL_OF_A_CPU_KERNEL = 0.00005
# After a finding: enough to tell a steady fault from one that comes and goes.
_REPEATS_OF_A_FINDING = 4
_SECONDS_FOR_A_FINDING = 1.0
# If the reference draws this many different results and the device as many equal ones, that is no chance.
_DRAWS = 12


def is_device_kernel(replay: Replay) -> bool:
    """An accelerator's kernel or a user's own, which is worth more launches than a framework's CPU kernel."""
    return replay.session.on_accelerator or replay.trial.name in registered(replay.trial.framework)


def repeat(replay: Replay, probed: bool) -> None:
    """As often as the case's calls ask for, and its time allows. `probed`: a probe launches the same values again."""
    case = replay.session.task.case
    most = min(_MOST_LAUNCHES, _LAUNCHES_PER_CALL * case.calls) - 1
    if is_device_kernel(replay):
        _launch_decoy(replay)
        _repeat(replay, _LEAST_REPEATS, most, case.calls * _SECONDS_PER_CALL + replay.comparison.bench.seconds)
    elif case.is_small:
        _repeat(replay, 0 if probed else 1, most, case.calls * _SECONDS_PER_CALL_OF_A_CPU_KERNEL)


def repeat_finding(replay: Replay) -> None:
    _repeat(replay, 1, _REPEATS_OF_A_FINDING, _SECONDS_FOR_A_FINDING)


def _repeat(replay: Replay, least: int, most: int, seconds: float) -> None:
    """Time is counted by the fastest repeat, so that a busy host makes no fewer."""
    done, fastest = 0, replay.fastest
    while done < least or (done < most and (done + 1) * fastest <= seconds):
        if any(observation.is_fault for observation in replay.observations):
            return
        started = time.perf_counter()
        replay.launch(keep_right=False)
        took = time.perf_counter() - started
        done, fastest = done + 1, min(fastest, took) if done else took
    for observation in replay.observations if done else ():
        if observation.status is Status.PASS:
            replay.session.keep(observation)


def _launch_decoy(replay: Replay) -> None:
    """A launch on other values, so that what the next one finds in old memory is not the right answer by luck."""
    trial = replay.trial
    tensors = trial.arguments.tensors
    if not any(tensor.is_floating_point() for tensor in tensors):
        return
    try:
        with rebuilding():
            halved = trial.constrained([tensor / 2 if tensor.is_floating_point() else tensor for tensor in tensors])
    except Skip:
        return
    slots = [None if slot is None else slot / 2 for slot in trial.slots]
    variation = Variation(replace(halved, slots=slots), "decoy", "with its values halved")
    Replay(replay.session, replay.comparison, variation).launch_unjudged()


def require_new_draws(replay: Replay) -> None:
    """Two calls of a random API must not draw the same values."""
    trial, first = replay.trial, replay.tested.outputs
    if is_seeded(trial.api, trial.arguments):
        return
    for _ in range(_DRAWS):
        if not replay.launch_unjudged() or not identical(replay.tested.outputs, first):
            return
    draws = [Bench(replace(trial, wanted=())).first.outputs for _ in range(_DRAWS)]
    if not any(identical(draw, other) for at, draw in enumerate(draws) for other in draws[:at]):
        message = f"{_DRAWS + 1} launches in a row drew the same values"
        score = Score(0, Status.ERROR, "", "", (), message=message, cause=Failure.SAME_DRAW.value)
        launch = replay.last_launch._replace(number=0, probe="draws")
        replay.session.keep(Observation(FORWARD, launch, trial.basis, [replace(score, failure=Failure.SAME_DRAW)]))
