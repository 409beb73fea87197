"""What was seen of a call, as plain data. `verdict.py` alone says what it means. Imports no framework."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bench_functions.guesses import Guess
from checker.records import Failure, Score, SkipReason, Status

FORWARD, BACKWARD = "forward", "backward"


class Launch(NamedTuple):
    """One run of a call on the device."""

    probe: str = ""  # empty for the call as it was dumped
    variation: str = ""  # what the probe changed, in words
    number: int = 0  # among the launches of this variation
    strided: bool = False  # a tensor was not contiguous
    process: int = 0  # a finding is run again in other processes
    after: str = ""  # the calls that came before it, where a fresh process does not go wrong


RECORD = Launch(number=-1)  # the launch that the dump recorded
STATISTICS = Launch("statistics", "in the dump's statistics")  # the same launch, where only those are known of it


@dataclass(frozen=True, slots=True)
class Basis:
    """The reading of the record that the bench followed."""

    reading: int = 0
    note: str = ""
    guess: Guess | None = None
    unlikely: bool = False


@dataclass(slots=True)
class Observation:
    """One direction of one launch, held against one reading."""

    direction: str
    launch: Launch = RECORD
    basis: Basis = Basis()
    scores: list[Score] = field(default_factory=list)
    fault: Failure | None = None  # the device raised, crashed or hung
    skip: SkipReason | None = None  # why there is nothing, or nothing more, to score
    message: str = ""  # of the fault or the skip
    detail: str = ""  # the exception's type, or the signal
    seconds: float = 0.0  # that a hang was waited for
    notes: list[str] = field(default_factory=list)
    doubt: str = ""  # why a mismatch may be the dump's doing, not the kernel's
    # Why the bench's values are not what the call was meant to give, unless they turn out to be.
    inapplicable: tuple[SkipReason, str] | None = None
    # Of recorded outputs that differ: the share of elements that are close all the same, and whether the others are
    # beyond anything that another attribute could give.
    agreement: float = 0.0
    impossible: bool = False

    @property
    def mismatches(self) -> list[Score]:
        """The worst first."""
        return sorted((score for score in self.scores if score.status.is_finding), key=lambda s: -s.status.severity)

    @property
    def failure(self) -> Failure | None:
        return self.fault or next((score.failure or Failure.VALUES for score in self.mismatches), None)

    @property
    def is_fault(self) -> bool:
        return self.fault is not None or any(score.failure and score.failure.is_fault for score in self.scores)

    @property
    def status(self) -> Status:
        """Before any excuse."""
        if self.fault:
            return Status.ERROR
        if mismatches := self.mismatches:
            return mismatches[0].status
        return Status.SKIP if self.skip else Status.PASS


def skipped(direction: str, reason: SkipReason, message: str) -> Observation:
    return Observation(direction, skip=reason, message=message)
