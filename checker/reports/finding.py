"""A finding, as every summary shows it."""

from dataclasses import dataclass

from checker.dump.model import Site
from checker.records import CaseResult, Row, Status, Verdict


def cause_of(verdict: Verdict) -> str:
    return next((score.cause for score in verdict.scores if score.cause and score.status.is_finding), "")


@dataclass(slots=True)
class Finding:
    """One direction of one case that failed, with every call that shares the case."""

    api: str
    direction: str
    verdict: Verdict
    result: CaseResult
    rows: list[Row]
    known: bool = False  # the baseline has it

    @property
    def status(self) -> Status:
        return self.verdict.status

    @property
    def cause(self) -> str:
        return cause_of(self.verdict)

    @property
    def site(self) -> Site | None:
        return next((row.site for row in self.rows if row.site), None)

    @property
    def budget_share(self) -> float:
        shares = (score.metrics.budget_share for score in self.verdict.scores if score.metrics)
        return max((share for share in shares if share > 0), default=0.0)

    @property
    def key(self) -> str:
        """Names the finding without its call numbers, which shift whenever the model changes."""
        failed = (score for score in self.verdict.scores if score.status.is_finding)
        outputs = (f"{score.index}:{score.tested_dtype}{list(score.shape)}{score.probe}" for score in failed)
        return " ".join((f"{self.api}({self.result.signature})", self.direction, *outputs))

    def fails(self, strict: bool) -> bool:
        return not self.known and (strict or self.status is Status.ERROR)
