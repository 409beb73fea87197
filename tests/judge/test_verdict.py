"""The rules of `decide`, over all observations."""

from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from bench_functions.guesses import Guess
from checker.judge.observations import BACKWARD, FORWARD, RECORD, Basis, Launch, Observation
from checker.judge.verdict import LAYOUT_CAUSE, UNSTEADY_CAUSE, decide
from checker.records import Failure, Score, SkipReason, Status

RIGHT = Score(0, Status.PASS, "float32", "float32", (2,))
WRONG = Score(0, Status.ERROR, "float32", "float32", (2,), message="is wrong", failure=Failure.VALUES)
FAULTS = (Failure.RAISED, Failure.CRASHED, Failure.HUNG)

scores = st.just(RIGHT) | st.builds(
    lambda status, failure: Score(0, status, "", "", (), message="is wrong", failure=failure),
    st.sampled_from([Status.WARNING, Status.ERROR]),
    st.sampled_from([failure for failure in Failure if failure not in FAULTS]),
)
launches = st.just(RECORD) | st.builds(
    lambda probe, number, strided, process: Launch(probe, probe and f"with {probe}", number, strided, process),
    st.sampled_from(["", "", "layout", "values", "shapes"]),
    st.integers(0, 1),
    st.booleans(),
    st.integers(0, 1),
)
guesses = st.none() | st.builds(Guess, st.integers(0, 2), st.booleans(), st.booleans())


@st.composite
def observations(draw):
    bases = [Basis(n, f"reading {n}" if n else "", draw(guesses), draw(st.booleans())) for n in range(3)]
    found = {}
    for launch in draw(st.lists(launches, min_size=1, max_size=3)):
        for basis in draw(st.lists(st.sampled_from(bases), min_size=1, max_size=3)):
            for direction in draw(st.sets(st.sampled_from([FORWARD, BACKWARD]), min_size=1)):
                found[launch, basis.reading, direction] = Observation(
                    direction,
                    launch,
                    basis,
                    draw(st.lists(scores, max_size=2)),
                    fault=draw(st.sampled_from([None] * 12 + list(FAULTS))),
                    skip=draw(st.sampled_from([None] * 20 + list(SkipReason))),
                    message="words",
                    doubt=draw(st.sampled_from(["", "", "a doubt"])),
                    agreement=draw(st.sampled_from([0, 0.4, 0.9])),
                    impossible=draw(st.booleans()),
                )
    return list(found.values())


@settings(max_examples=600)
@given(observations())
def test_a_mismatch_ends_as_a_finding_unless_the_same_launch_fits_a_reading_that_the_row_names(seen):
    result, by_launch = decide(seen, True), defaultdict(list)
    for observation in seen:
        by_launch[observation.launch].append(observation)
    for wrong in (observation for observation in seen if observation.status.is_finding):
        if result.status.is_finding:
            return
        assert not wrong.is_fault
        fitting = [o for o in by_launch[wrong.launch] if o.status is Status.PASS and not o.basis.unlikely]
        fitting = [o for o in fitting if o.basis != wrong.basis and o.direction in (wrong.direction, FORWARD)]
        assert any(not o.basis.note or o.basis.note in result.notes for o in fitting)


@given(observations(), st.randoms())
def test_the_order_of_observations_changes_no_status(seen, random):
    shuffled = random.sample(seen, len(seen))
    assert [v.status for v in decide(seen, True).verdicts.values()] == [
        v.status for v in decide(shuffled, True).verdicts.values()
    ]


@given(observations())
def test_a_fault_of_the_device_is_always_an_error(seen):
    assert decide([*seen, Observation(BACKWARD, Launch("values"), fault=Failure.CRASHED)], True).status is Status.ERROR


@given(observations())
def test_only_a_finding_that_was_seen_is_reported(seen):
    assert decide([o for o in seen if not o.status.is_finding], True).status in (Status.PASS, Status.SKIP)


def launched(*statuses, **launch):
    return [Observation(FORWARD, Launch(number=n, **launch), scores=[score]) for n, score in enumerate(statuses)]


def test_strides_are_blamed_only_for_what_they_alone_show():
    strided = {"probe": "layout", "variation": "with strides", "strided": True}
    steady = decide(launched(RIGHT, RIGHT) + launched(WRONG, WRONG, **strided), False).forward
    assert (steady.message, steady.scores[-1].cause) == ("with strides, output 0: is wrong", LAYOUT_CAUSE)
    race = decide(launched(RIGHT, RIGHT, WRONG) + launched(WRONG, WRONG, **strided), False).forward
    assert (race.message, race.scores[-1].cause) == ("output 0: is wrong; wrong in 1 of 3 launches", UNSTEADY_CAUSE)


def test_an_error_of_ours_keeps_what_was_found_and_is_never_a_pass():
    broken = Observation(FORWARD, Launch("layout", "with strides"), skip=SkipReason.INTERNAL, message="KeyError")
    assert decide([*launched(WRONG), broken], False).status is Status.ERROR
    assert decide([*launched(RIGHT), broken], False).forward.skip_reason is SkipReason.INTERNAL
