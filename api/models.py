"""What clients send and what they get back."""

from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from checker.analysis.compare.selection import parse_mapping
from checker.errors import OptionError
from checker.options import STANDARDS, TARGETS, Options

JobKind = Literal["check", "overflow", "compare", "graph"]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]

_OF_COMPARE_ALONE = {"level", "map", "tolerance"}
_OPTIONS_OF_KIND = {
    "overflow": {"device", "replay"},
    "compare": {"device", "exclude", *_OF_COMPARE_ALONE},
    "graph": {"device"},
}


def now() -> datetime:
    return datetime.now(timezone.utc)


class Submission(BaseModel):
    """The query of POST /jobs."""

    model_config = ConfigDict(extra="forbid")

    kind: JobKind = "check"
    label: str = Field("", max_length=200, description="Any text that tells this job from others")
    path: list[str] = Field(
        [], max_length=2, description="A dump under --dump-root, in place of an upload. To compare: target, then golden"
    )
    device: str = Field("auto", description="auto, cpu, npu, cuda, or a list such as npu:0,1")
    target: str | None = Field(None, description="The framework to replay on", json_schema_extra={"enum": [*TARGETS]})
    replay: bool = Field(False, description="Run a tensor dump's calls again instead of judging their recorded outputs")
    merge: bool = Field(True, description="Replay calls with the same signature once")
    seed: int = Field(0, ge=0)
    standard: str = Field("budget", json_schema_extra={"enum": [*STANDARDS]})
    probe: str = Field("layout", description="all, none, or a list of values and shapes")
    include: list[str] = Field([], max_length=100, description="Only calls that match one of these globs")
    exclude: list[str] = Field([], max_length=100, description="No call that matches one of these globs")
    timeout: float | None = Field(None, gt=0, le=3600, description="Seconds after which a device call counts as hung")
    strict: bool = Field(False, description="Count warnings as findings")
    tolerance: float | None = Field(None, ge=0, lt=1, description="To compare: the relative error that is agreement")
    level: Literal["mix", "L0", "L1"] = Field("mix", description="To compare: L0 for modules only, L1 for API calls")
    map: list[str] = Field([], max_length=100, description="To compare: TARGET_NAME=GOLDEN_NAME, of a module or an API")

    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults, checked."""
        chosen = self.model_dump(exclude={"kind", "label", "path"}, exclude_defaults=True)
        Options(**{name: value for name, value in chosen.items() if name not in _OF_COMPARE_ALONE})
        parse_mapping(self.map)
        if unused := chosen.keys() - _OPTIONS_OF_KIND.get(self.kind, chosen.keys() - _OF_COMPARE_ALONE):
            raise OptionError(f"a job of kind {self.kind} takes no {', '.join(sorted(unused))}")
        return chosen


class Progress(BaseModel):
    done: int = 0
    total: int = Field(
        default=0, description="API calls; 0 until the dump has been read, and for other kinds than check"
    )


class JobResult(BaseModel):
    exit_status: int = Field(description="As on the command line: 0 nothing found, 1 found, 2 no verdict")
    verdict: str = Field(default="", description="The same in a sentence, which also names any internal error")
    unmatched: list[str] = Field([], description="The globs of `include` and `exclude` that match no call")
    counts: dict[str, int] = Field({}, description="Calls by status")
    tested: str = Field(default="", description="The device and versions that a check ran on")
    files: list[str] = Field(description="What can be fetched at /jobs/{id}/{name}")


class Job(BaseModel):
    id: str
    state: JobState = "queued"
    kind: JobKind
    label: str = ""
    dumps: list[str] = Field(description="The uploaded files' names, or the paths under --dump-root")
    uploaded: bool
    options: dict[str, Any]
    created: datetime = Field(default_factory=now)
    started: datetime | None = None
    finished: datetime | None = None
    progress: Progress = Field(default_factory=Progress)
    error: str | None = Field(default=None, description="Why the job failed")
    result: JobResult | None = None
    key: str = Field(description="/shared/{id}/{key}/{name} serves this job's files without the token")


class Problem(BaseModel):
    detail: str
