"""What a check finds, as small plain data: workers return it, the journal stores it, reports render it."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from checker.dump.model import Site
from checker.options import Options


class Status(str, Enum):
    """In rising order of what the user needs to know."""

    SKIP = "SKIP"
    PASS = "pass"
    WARNING = "warning"
    ERROR = "error"

    @property
    def severity(self) -> int:
        return _SEVERITY[self]

    @property
    def is_finding(self) -> bool:
        return self in (Status.WARNING, Status.ERROR)


_SEVERITY = {status: severity for severity, status in enumerate(Status)}


class SkipReason(str, Enum):
    NOT_SELECTED = "not selected"
    NO_REFERENCE = "no reference"
    NO_KERNEL = "no kernel on this device"
    NO_COUNTERPART = "no counterpart in the target framework"
    CANNOT_REBUILD = "the call cannot be rebuilt"
    MISSING_TENSOR = "a tensor file is missing or unreadable"
    NEEDS_REPLAY = "not recorded; needs --replay"
    OPAQUE = "compiled or opaque code"
    RESOURCES = "out of time or memory"
    INTERNAL = "an internal error of apicheck"


TANH_GELU = "the tanh form of GELU, where the exact one was asked for"  # a `Score.cause` that has a remedy


class Failure(str, Enum):
    """The ways in which a call goes wrong."""

    VALUES = "wrong values"
    SPREAD = "too large an RMS error"
    BIAS = "biased rounding"
    SHAPE = "wrong shape"
    DTYPE = "wrong dtype"
    COUNT = "wrong number of outputs"
    DISTRIBUTION = "wrong distribution"
    SAME_DRAW = "the same draw each time"
    CHANGED_INPUT = "changes its input"
    OVERRUN = "writes outside its tensors"
    RAISED = "the device raised"
    CRASHED = "the device crashed"
    HUNG = "the device hung"

    @property
    def is_fatal(self) -> bool:
        return self in (Failure.CRASHED, Failure.HUNG)

    @property
    def is_fault(self) -> bool:
        """No reading of the call excuses it, and the process may be damaged."""
        return self.is_fatal or self in (Failure.RAISED, Failure.CHANGED_INPUT, Failure.OVERRUN)


@dataclass(slots=True)
class Symptom:
    """How a finding showed, for a script that is to show it again."""

    failure: Failure
    detail: str = ""  # the exception's type, or the signal
    seconds: float = 0.0  # that a hang was waited for
    probe: str = ""
    variation: str = ""  # of the probe
    after: str = ""  # the calls that must come first
    intermittent: bool = False  # other launches of the same call were right
    recorded: bool = False  # the statistics that the dump recorded for this very call show it


@dataclass(slots=True)
class Metrics:
    """Matching NaN and infinities are left out."""

    cosine: float
    max_abs_error: float
    max_relative_error: float
    rms_error: float
    max_ulp_error: float
    budget_share: float  # above 1 is over budget


# The bins of an ErrorPicture: their upper edges, as shares of an element's limit. One more bin holds what is larger,
# and the last what is not finite.
SHARE_EDGES = tuple(4.0**power for power in range(-2, 8))


@dataclass(slots=True)
class ErrorPicture:
    """Where the errors of an output lie, and how large they are."""

    grid: list[list[float]]  # the output as a matrix, pooled: each cell's largest error as a share of its limit
    histogram: list[int]  # elements by that share, in the bins of SHARE_EDGES


@dataclass(slots=True)
class Score:
    """One output or gradient: a row of the details CSV."""

    index: int
    status: Status
    bench_dtype: str
    tested_dtype: str
    shape: tuple[int, ...]
    metrics: Metrics | None = None
    message: str = ""  # for a finding: how many elements, the worst one, both values and the limit
    cause: str = ""  # the likely cause, where the pattern shows one
    probe: str = ""  # the probe that showed it; empty for the plain call
    picture: ErrorPicture | None = None
    failure: Failure | None = None


_INVENTING_PROBES = {"layout", "shapes", "structure", "values"}


@dataclass(slots=True)
class Verdict:
    """One direction of one call."""

    status: Status
    message: str = ""
    scores: list[Score] = field(default_factory=list)
    skip_reason: SkipReason | None = None
    symptom: Symptom | None = None

    @classmethod
    def skip(cls, reason: SkipReason, message: str) -> "Verdict":
        return cls(Status.SKIP, message, skip_reason=reason)

    @property
    def is_recorded(self) -> bool:
        return self.symptom is not None and self.symptom.recorded

    @property
    def is_as_dumped(self) -> bool:
        """Of a finding: it needs no inputs that only a probe gives the call."""
        probes = {score.probe for score in self.scores if score.status.is_finding}
        return self.is_recorded or not probes or not probes <= _INVENTING_PROBES


@dataclass(slots=True)
class CaseResult:
    """The outcome of one replay; the calls that were merged into the case share it."""

    forward: Verdict
    backward: Verdict | None = None  # None: the call has no backward record
    notes: list[str] = field(default_factory=list)  # such as inferred attributes
    replayed: bool = False  # the device ran; otherwise recorded outputs were judged, or nothing was
    signature: str = ""  # for a finding: the arguments in one line, without their statistics
    repro: str | None = None  # the script's path, relative to the results folder
    reading: int = 0  # which of the ways to read the record was judged

    @property
    def verdicts(self) -> dict[str, Verdict]:
        return {"forward": self.forward, **({"backward": self.backward} if self.backward else {})}

    @property
    def status(self) -> Status:
        """SKIP only when neither direction was judged."""
        if self.backward is None or self.forward.status.severity >= self.backward.status.severity:
            return self.forward.status
        return self.backward.status


@dataclass(slots=True)
class Row:
    """One API call of the dump."""

    name: str  # with the dump's label: step0/rank1/Mint.add.0
    api: str
    result: CaseResult
    stand_in: str | None = None  # the call that was replayed in its place
    site: Site | None = None  # looked up for findings only


@dataclass(slots=True)
class Environment:
    """What the calls ran on."""

    framework: str  # the one that was replayed: mindspore, mindtorch or pytorch
    device: str  # cpu, npu or cuda
    device_name: str  # as its maker calls it
    versions: dict[str, str]  # of apicheck, torch, MindSpore, CANN and so on
    variables: dict[str, str] = field(default_factory=dict)  # of the environment: those set that change kernels


@dataclass(slots=True)
class Run:
    """A finished check."""

    dump: str  # its file or folder name
    framework: str  # the dump's
    options: Options
    environment: Environment | None  # None: only recorded outputs were judged
    bench_versions: dict[str, str]
    rows: list[Row]
    cases: int
    seconds: float
    folder: Path
    timestamp: str  # YYYYmmddHHMMSS, as in the names of the CSV files
    unmatched: list[str] = field(default_factory=list)  # the globs of `include` and `exclude` that match no call
    bounded: int = 0  # calls whose recorded statistics were held against their inputs'
